//! Test data for kernels, and the rules for when two results agree.
//!
//! [`generate`] makes arguments, and a [`pattern`] makes them hard, so that bugs show.
//! [`agreement`] compares two results within a fixed tolerance. If they differ by more, the
//! reference is run on perturbed inputs ([`probe`]), and [`rounding`] decides whether rounding
//! explains the difference.

mod advice;
mod agreement;
mod generate;
mod pattern;
mod probe;
mod rounding;
mod spec;
mod views;
mod violations;

pub use agreement::{Outputs, accepts_distance};
pub use generate::{Executor, JobData, Piece, in_order};
pub use pattern::Pattern;
pub use rounding::{Discrepancy, Mismatch, RoundingVerdict};
pub use spec::DataSpec;

/// The word that fills an output before a test, to reveal unwritten elements. As an f16, an f32 or
/// an f64, it is a NaN that no arithmetic produces.
pub const POISON: u32 = 0x7ffd_7ffd;

pub fn poison(bytes: &mut [u8]) {
    bytes.chunks_mut(4).for_each(|word| word.copy_from_slice(&POISON.to_ne_bytes()[..word.len()]));
}

/// A pseudo-random number from 0 to 1 that depends only on `key`.
fn hash_to_unit(key: u64) -> f64 {
    fastrand::Rng::with_seed(key.wrapping_mul(0x9e37_79b9_7f4a_7c15)).f64()
}
