//! Random weights that depend only on a seed and a tensor's name. seeded.py gives the same ones.

use kernelyard::{DType, bf16};
use rayon::prelude::*;

use crate::language::Result;
use crate::language::checkpoint::Values;

/// SplitMix64's increment.
const GAMMA: u64 = 0x9E37_79B9_7F4A_7C15;

/// Each value comes from one random byte, and is exact in bf16 and f16.
pub fn values(seed: u64, name: &str, shape: &[usize]) -> Result<Values> {
    let value = |byte: i8| match *shape {
        // About 1 / √inputs, so that a product keeps the size of its input.
        [_, inputs] => f32::from(byte | 1) / (64u32 << (inputs.ilog2() / 2)) as f32,
        _ if name.ends_with("bias") => f32::from(byte | 1) / 512.0,
        _ => 1.0 + f32::from(byte >> 1) / 128.0,
    };
    let table: [[u8; 2]; 256] =
        std::array::from_fn(|byte| bf16::from_f32(value(byte as i8)).to_le_bytes());

    let size = shape.iter().fold(2usize, |size, &axis| size.saturating_mul(axis));
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(size).map_err(|error| format!("`{name}` of {shape:?}: {error}"))?;
    bytes.resize(size, 0);
    let key = name.bytes().fold(seed, |key, byte| mix(key.wrapping_add(GAMMA) ^ u64::from(byte)));
    bytes.par_chunks_mut(16).enumerate().for_each(|(index, eight)| {
        let random = mix(key.wrapping_add(GAMMA.wrapping_mul(index as u64)));
        for (value, byte) in eight.as_chunks_mut().0.iter_mut().zip(random.to_le_bytes()) {
            *value = table[usize::from(byte)];
        }
    });
    Ok(Values { shape: shape.into(), dtype: DType::BF16, bytes })
}

/// SplitMix64's output function.
fn mix(mut bits: u64) -> u64 {
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    bits ^ (bits >> 31)
}
