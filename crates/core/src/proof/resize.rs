//! Moves a problem to other extents, as far as its operation and its kernels allow.

use std::sync::Arc;

use super::bounds::{scaled_seconds, size_bound};
use super::verifier::Verifier;
use crate::kernel::Problem;
use crate::message::KernelOnDevice;

/// A shrunken extent keeps its remainder by this. Common tile sizes divide it, so the last tile is
/// as ragged as the problem's own.
pub(super) const TILE_MODULUS: i64 = 64;

/// The usual limits of a small shape, at which even a slow reference takes only milliseconds.
pub(super) const SMALL_BYTES: u64 = 1 << 20;
pub(super) const SMALL_FLOPS: f64 = 8e6;

/// It allows four times the usual limits, since a compiled kernel may admit nothing smaller.
pub(super) fn is_small(problem: &Problem) -> bool {
    problem.bytes() <= 4 * SMALL_BYTES && problem.flops() <= 4.0 * SMALL_FLOPS
}

impl Verifier {
    /// The same variant for another problem. If `same_compile`, it must not need another compile.
    pub(super) fn resized(
        &self,
        runner: &KernelOnDevice,
        problem: &Problem,
        same_compile: bool,
    ) -> Option<KernelOnDevice> {
        let KernelOnDevice { device, kernel, seconds } = runner;
        let sized = kernel.template().at(kernel.point, problem, self.device(runner)).ok()?;
        if same_compile && sized.fingerprint != kernel.fingerprint {
            return None;
        }
        let scaled = seconds.map(|seconds| scaled_seconds(seconds, kernel, &sized));
        let seconds = if problem == kernel.problem() {
            *seconds
        } else if is_small(problem) {
            // Both estimates are pessimistic, so they are capped: a small shape is always run.
            let bound = size_bound(&sized, self.device(runner));
            Some(scaled.unwrap_or(f64::MAX).min(bound).min(self.limit / 4.0))
        } else {
            scaled
        };
        Some(KernelOnDevice { device: *device, kernel: Arc::new(sized), seconds })
    }
}

/// The problem nearest to the `target` extents that `admits` accepts. It moves one axis at a time
/// from `own`, which must be accepted.
pub fn approach(own: &Problem, target: &[i64], admits: impl Fn(&Problem) -> bool) -> Problem {
    /// There is more than one, because one axis may have to move before another can.
    const PASSES: usize = 3;

    let (start, mut best) = (own.extents(), own.clone());
    let admitted = |extents: &[i64]| own.resized(extents).ok().filter(&admits);
    if let Some(exact) = admitted(target) {
        return exact;
    }
    for _ in 0..PASSES {
        let before = best.extents();
        for axis in 0..start.len() {
            let mut extents = best.extents();
            let present = extents[axis];
            for size in sizes_between(target[axis], start[axis]).take_while(|&it| it != present) {
                extents[axis] = size;
                if let Some(nearer) = admitted(&extents) {
                    best = nearer;
                    break;
                }
            }
        }
        if best.extents() == before {
            break;
        }
    }
    if best != *own {
        return best;
    }
    // No axis could move alone. Some may have to stay equal or in proportion, so all move together.
    let all_equal = || admitted(&vec![target.iter().copied().min()?; start.len()]);
    let halved =
        |shift: u32| admitted(&Vec::from_iter(start.iter().map(|size| (size >> shift).max(1))));
    let shifts =
        start.iter().zip(target).map(|(&own, &target)| (own / target.max(1)).max(1).ilog2());
    all_equal().or_else(|| (1..=shifts.max()?).rev().find_map(halved)).unwrap_or(best)
}

/// Sizes to try for one axis, from the nearest to `target` back to `own`. A compile often depends
/// on a size's remainder by a power of two, so they keep more and more of `own`'s remainders.
fn sizes_between(target: i64, own: i64) -> impl Iterator<Item = i64> {
    let like_own = |min: i64, modulus: i64| min + (own - min).rem_euclid(modulus);
    let remainders = [1, 4, 16, 64, 256, 1024].map(|modulus| like_own(target, modulus));
    let halves = (1..63).map(|shift| own >> shift).take_while(|&half| half > target);
    let mut sizes = Vec::from_iter(
        remainders.into_iter().chain(halves.map(|half| like_own(half, TILE_MODULUS))),
    );
    sizes.retain(|&size| if target > own { size < 2 * target + 4 } else { size < own });
    sizes.sort_unstable();
    sizes.dedup();
    sizes.into_iter().chain([own])
}
