//! The data that kernels are tested on, and when two results of a test agree.

mod agreement;
mod seeded;

pub(crate) use agreement::Outputs;
pub(crate) use seeded::Seeded;

/// The word that fills an output before a test: as an f16, an f32 or an f64, a NaN that no
/// arithmetic makes.
pub(crate) const POISON: u32 = 0x7ffd_7ffd;

pub(crate) fn poison(bytes: &mut [u8]) {
    bytes.chunks_mut(4).for_each(|word| word.copy_from_slice(&POISON.to_ne_bytes()[..word.len()]));
}
