//! Picks the shapes, besides the problem's own, at which a proof runs its two kernels.

use fastrand::Rng;

use super::resize::{SMALL_BYTES, SMALL_FLOPS, TILE_MODULUS, approach, is_small};
use super::verdict::OrVerdict;
use super::verifier::Verifier;
use crate::device::link::trial_transfer_seconds;
use crate::kernel::Problem;
use crate::message::ComparisonSpec;

/// The small shapes in a proof. Each bug at a tile's edge shows at only some shapes.
const MAX_SMALL_SHAPES: usize = 12;

/// If it has agreed at fewer small shapes than this, a proof is too weak to cover other shapes.
pub(super) const MIN_SMALL_SHAPES: usize = 5;

/// Which kernels must run at another shape without another compile.
#[derive(Clone, Copy, PartialEq)]
enum SameCompile {
    Both,
    Candidate,
    Neither,
}

impl Verifier {
    /// Small shapes that the candidate's own compile can run.
    pub(super) fn small_shapes(
        &self,
        comparison: &ComparisonSpec,
        any_shape: bool,
    ) -> Vec<ComparisonSpec> {
        /// A prime, so that extents which are folded below it are still ragged.
        const SHORT_EXTENT: i64 = 37;

        let targets = small_targets(shape(comparison), any_shape, self.seed);
        let mut found: Vec<ComparisonSpec> = Vec::new();
        // Where a compile fixes a long axis, the others must be shorter than was aimed for. The
        // reference is compiled again only if there is no other way to find enough shapes.
        let ways = [SameCompile::Both, SameCompile::Candidate]
            .map(|same_compile| [i64::MAX, SHORT_EXTENT].map(|limit| (same_compile, limit)));
        for &(same_compile, limit) in ways.as_flattened() {
            for target in targets.iter().take(3 * MAX_SMALL_SHAPES) {
                let target = Vec::from_iter(target.iter().map(|size| (size - 1) % limit + 1));
                if let Some(next) = self.small_shape_near(comparison, &target, same_compile)
                    && found.iter().all(|known| shape(known) != shape(&next))
                {
                    found.push(next);
                }
                if found.len() == MAX_SMALL_SHAPES {
                    break;
                }
            }
            if found.len() >= MIN_SMALL_SHAPES {
                break;
            }
        }
        found
    }

    /// A shape with a few thousand numbers in ragged rows and columns, or failing that a small one.
    pub(super) fn tiny_shape(&self, comparison: &ComparisonSpec) -> Option<ComparisonSpec> {
        /// Hard data takes hundreds of rounds at this shape, so each must cost next to nothing.
        const TINY_BYTES: u64 = 16 << 10;
        const TINY_FLOPS: f64 = 2e5;
        /// They are odd, so that no tile divides them. The largest is tried first.
        const TINY_SIDES: [i64; 6] = [131, 37, 13, 7, 5, 3];

        let (problem, axes) = (shape(comparison), shape(comparison).extents().len() as i64);
        let is_tiny = |it: &Problem| it.bytes() <= TINY_BYTES && it.flops() <= TINY_FLOPS;
        let mut targets = Vec::from_iter(
            TINY_SIDES.map(|side| Vec::from_iter((0..axes).map(|axis| side + 2 * (axis % 3)))),
        );
        targets.retain(|target| problem.resized(target).ok().is_none_or(|it| is_tiny(&it)));
        // A built-in kernel is tested well enough that another compile of it is not worth the time.
        let is_built_in = comparison.candidate.kernel.template().is_built_in;
        let last_resort = if is_built_in { SameCompile::Candidate } else { SameCompile::Neither };
        let mut fallback = None;
        for same_compile in [SameCompile::Both, last_resort] {
            for target in &targets {
                match self.small_shape_near(comparison, target, same_compile) {
                    Some(tiny) if is_tiny(shape(&tiny)) => return Some(tiny),
                    small => fallback = small.or(fallback),
                }
            }
        }
        fallback
    }

    /// For each of the longest axes, a shape in which only that axis is long.
    pub(super) async fn long_shapes(
        &self,
        comparison: &ComparisonSpec,
    ) -> OrVerdict<Vec<ComparisonSpec>> {
        /// Just beyond 4096, and so longer than any usual tile or workgroup.
        const LONG_EXTENT: i64 = 4099;
        /// The other axes, which keep the shape small.
        const SHORT_EXTENT: i64 = 5;
        /// Enough for every axis of a matrix product.
        const MAX_LONG_AXES: usize = 3;

        let own = shape(comparison).extents();
        let mut axes = Vec::from_iter(0..own.len());
        axes.sort_by_key(|&axis| std::cmp::Reverse(own[axis]));
        let mut shapes = Vec::new();
        for axis in axes.into_iter().take(MAX_LONG_AXES) {
            let mut target = vec![SHORT_EXTENT; own.len()];
            target[axis] = LONG_EXTENT;
            let Some(mut comparison) =
                self.small_shape_near(comparison, &target, SameCompile::Candidate)
            else {
                continue;
            };
            let mut fits = true;
            for runner in [&mut comparison.reference, &mut comparison.candidate] {
                if runner.seconds.is_none_or(|seconds| seconds >= self.limit / 4.0) {
                    runner.seconds = self.forecast_unless_short(runner).await?;
                }
                fits &= runner.seconds.is_none_or(|seconds| seconds <= self.limit);
            }
            if fits {
                shapes.push(comparison);
            }
        }
        Ok(shapes)
    }

    /// Both kernels at the shape nearest to `target` that they admit, if that shape is small.
    fn small_shape_near(
        &self,
        comparison: &ComparisonSpec,
        target: &[i64],
        same: SameCompile,
    ) -> Option<ComparisonSpec> {
        let at = |problem: &Problem| {
            let candidate =
                self.resized(&comparison.candidate, problem, same != SameCompile::Neither)?;
            let reference =
                self.resized(&comparison.reference, problem, same == SameCompile::Both)?;
            Some(ComparisonSpec { candidate, reference, ..comparison.clone() })
        };
        let nearest = approach(shape(comparison), target, |problem| at(problem).is_some());
        // Under a frame's slack, even a small shape's transfers may take too long.
        let bytes = nearest.bytes();
        let fits = bytes <= SMALL_BYTES / 4 || 2.0 * trial_transfer_seconds(bytes) <= self.limit;
        if fits && is_small(&nearest) { at(&nearest) } else { None }
    }
}

/// The extents that small shapes aim for: a miniature of the problem, its neighbours, and then
/// random ones. Unless the candidate is to serve `any_shape`, none is much larger than the problem.
fn small_targets(problem: &Problem, any_shape: bool, seed: u64) -> Vec<Vec<i64>> {
    /// Tiny, ragged and aligned extents, on both sides of where tiles end.
    const EXTENTS: [i64; 24] = [
        1, 2, 3, 4, 7, 12, 16, 31, 32, 33, 36, 63, 64, 65, 100, 126, 128, 132, 255, 256, 261, 1020,
        1024, 4099,
    ];
    /// With many axes, most draws are too large to use.
    const DRAWS: usize = 256;

    let (own, mut random) = (problem.extents(), Rng::with_seed(seed));
    let miniature =
        Vec::from_iter(own.iter().map(|&size| size.min(TILE_MODULUS + size % TILE_MODULUS)));
    let moved = |extents: &[i64], by: i64| {
        Vec::from_iter(extents.iter().map(|&size| size.saturating_add(by).max(1)))
    };
    let min_bytes = if any_shape { SMALL_BYTES / 16 } else { SMALL_BYTES / 256 };
    let usual_bytes = (problem.bytes() / 2).clamp(min_bytes, SMALL_BYTES);
    let chosen = [
        (miniature.clone(), SMALL_BYTES),
        (moved(&own, -2), SMALL_BYTES / 16),
        (moved(&own, 1), SMALL_BYTES / 16),
        (moved(&miniature, -1), usual_bytes),
        (vec![1; own.len()], usual_bytes),
    ];
    let drawn = (0..DRAWS).map(|_| {
        (Vec::from_iter(own.iter().map(|_| EXTENTS[random.usize(..EXTENTS.len())])), usual_bytes)
    });
    let fits = |(target, max_bytes): &(Vec<i64>, u64)| match problem.resized(target) {
        Ok(resized) => resized.bytes() <= *max_bytes && resized.flops() <= SMALL_FLOPS,
        // Extents that the operation refuses may still be near some that it takes.
        Err(_) => true,
    };
    chosen.into_iter().chain(drawn).filter(fits).map(|(target, _)| target).collect()
}

fn shape(comparison: &ComparisonSpec) -> &Problem {
    comparison.candidate.kernel.problem()
}
