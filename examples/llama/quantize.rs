//! Rounding weights to 4 bits, as `matmul_quantized` takes them.

use kernelyard::bf16;
use rayon::prelude::*;

/// The most weights that share a scale.
const MAX_GROUP: usize = 32;

pub struct Quantized {
    /// Two weights in each byte. A weight is `(level − 8) × scale`.
    pub levels: Vec<u8>,
    pub scales: Vec<bf16>,
    pub group: usize,
}

/// Rounds rows of an even number of weights. A group's largest weight gets level 0, which is the
/// furthest from zero, so a scale may be negative.
pub fn quantize(weights: &[f32], columns: usize) -> Quantized {
    let group = MAX_GROUP.min(1 << columns.trailing_zeros());
    let mut levels = vec![0; weights.len() / 2];
    let groups = weights.par_chunks(group).zip(levels.par_chunks_mut(group / 2));
    let scales = groups.map(|(weights, levels)| {
        let (low, high) =
            weights.iter().fold((0f32, 0f32), |(low, high), &it| (low.min(it), high.max(it)));
        let scale = bf16::from_f32(if high > -low { high } else { low } / -8.0);
        let step = if scale.to_f32() == 0.0 { 1.0 } else { scale.to_f32() };
        let level = |weight: f32| ((weight / step + 8.5) as u8).min(15);
        for (byte, &[even, odd]) in levels.iter_mut().zip(weights.as_chunks().0) {
            *byte = level(even) | (level(odd) << 4);
        }
        scale
    });
    let scales = scales.collect();
    Quantized { levels, scales, group }
}
