//! Seeded tensors for a shape. Any element can be worked out again, so none needs to be kept.

use kernelyard::{DType, Element, Error, ErrorKind, Problem, Result, Runtime, Tensor};
use rayon::prelude::*;

/// Element `index` of the tensor argument at `position`, from -1 up to 1.
pub fn element(position: usize, index: usize) -> f32 {
    let seed = ((position as u64 + 1) << 48 | index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    2.0 * fastrand::Rng::with_seed(seed).f32() - 1.0
}

/// A tensor for each of the operation's: seeded if it is read, and zeros if it is only written.
pub fn tensors(runtime: &Runtime, problem: &Problem) -> Result<Vec<Tensor>> {
    let mut tensors = Vec::new();
    for (position, arg) in problem.operation().tensors().iter().enumerate() {
        let (shape, seed) = (problem.shape(&arg.name)?, arg.access.reads().then_some(position));
        tensors.push(match arg.dtype {
            DType::I32 => tensor(runtime, &shape, seed, |value| (100.0 * value) as i32),
            DType::U32 => tensor(runtime, &shape, seed, |value| (100.0 * value.abs()) as u32),
            _ => tensor(runtime, &shape, seed, |value| value),
        }?);
    }
    Ok(tensors)
}

fn tensor<T: Element>(
    runtime: &Runtime,
    shape: &[usize],
    seed: Option<usize>,
    convert: impl Fn(f32) -> T + Sync,
) -> Result<Tensor> {
    let Some(position) = seed else { return runtime.zeros::<T>(shape) };
    let (count, mut values) = (shape.iter().product(), Vec::new());
    values.try_reserve_exact(count).map_err(|_| {
        Error::new(
            ErrorKind::Device,
            format!("the host has no memory for a tensor of shape {shape:?}"),
        )
    })?;
    values.par_extend((0..count).into_par_iter().map(|index| convert(element(position, index))));
    runtime.tensor(shape, &values)
}
