//! The data that kernels are tested on, and when two results of a test agree.
//!
//! [`seeded`] makes arguments, to which a [`pattern`] adds what bugs need in order to show.
//! [`agreement`] holds two results against a fixed tolerance. Where they differ by more, [`probe`]s
//! of the reference tell [`rounding`] whether that is all the difference is.

mod advice;
mod agreement;
mod pattern;
mod probe;
mod promise;
mod recipe;
mod rounding;
mod seeded;

pub(crate) use agreement::Outputs;
pub(crate) use pattern::Pattern;
pub(crate) use recipe::Recipe;
pub(crate) use rounding::{Discrepancy, Mismatch, Ruling};
pub(crate) use seeded::Seeded;

/// The word that fills an output before a test: as an f16, an f32 or an f64, a NaN that no
/// arithmetic makes.
pub(crate) const POISON: u32 = 0x7ffd_7ffd;

pub(crate) fn poison(bytes: &mut [u8]) {
    bytes.chunks_mut(4).for_each(|word| word.copy_from_slice(&POISON.to_ne_bytes()[..word.len()]));
}

/// From 0 to 1, and always the same for one key.
fn chance(key: u64) -> f64 {
    fastrand::Rng::with_seed(key.wrapping_mul(0x9e37_79b9_7f4a_7c15)).f64()
}
