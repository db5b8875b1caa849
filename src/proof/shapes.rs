//! The other problems at which a proof runs its two kernels.

use std::sync::Arc;

use fastrand::Rng;

use super::forecast::{scaled_seconds, size_bound};
use super::{Flow, Lab, MIN_SMALL_SHAPES};
use crate::kernel::Problem;
use crate::message::{Brief, Runner};

/// Small shapes in a proof, and the draws to find them.
const SMALL_SHAPES: usize = 12;
const MAX_DRAWS: usize = 256;

/// Their extents: tiny, ragged and aligned, on both sides of where tiles end.
const EXTENTS: [i64; 24] = [
    1, 2, 3, 4, 7, 12, 16, 31, 32, 33, 36, 63, 64, 65, 100, 126, 128, 132, 255, 256, 261, 1020,
    1024, 4099,
];

/// A miniature keeps each extent's remainder by this, so that it is as ragged as the problem.
const MODULUS: i64 = 64;

/// What a small shape takes as a rule. It may take four times that, if a compile admits no less.
pub(super) const SMALL_BYTES: u64 = 1 << 20;
const SMALL_FLOPS: f64 = 8e6;

/// What a tiny shape takes, and the sides that it can have.
const TINY_BYTES: u64 = 16 << 10;
const TINY_FLOPS: f64 = 2e5;
const TINY_SIDES: [i64; 6] = [131, 37, 13, 7, 5, 3];

/// A long shape has one axis of this length, and the others of this. Up to so many axes get one.
const LONG: i64 = 4099;
const SHORT: i64 = 5;
const LONG_AXES: usize = 3;

/// Which kernels must keep their compiles at another shape.
#[derive(Clone, Copy, PartialEq)]
enum Keep {
    Both,
    Candidate,
    Neither,
}

impl Lab {
    /// Small shapes for the candidate's own compile: a miniature, its neighbours, and then any.
    /// None is much larger than the problem, unless the candidate is to serve `any_shape`.
    pub(super) fn small_shapes(&self, brief: &Brief, any_shape: bool) -> Vec<Brief> {
        let problem = brief.candidate.kernel.problem();
        let (own, mut random) = (problem.extents(), Rng::with_seed(self.seed));
        let miniature = Vec::from_iter(own.iter().map(|&size| size.min(MODULUS + size % MODULUS)));
        let moved = |extents: &[i64], by: i64| {
            Vec::from_iter(extents.iter().map(|&size| size.saturating_add(by).max(1)))
        };
        let near = [moved(&own, -2), moved(&own, 1), moved(&miniature, -1), vec![1; own.len()]];
        let drawn = (0..MAX_DRAWS)
            .map(|_| Vec::from_iter(own.iter().map(|_| EXTENTS[random.usize(..EXTENTS.len())])));
        let least = if any_shape { SMALL_BYTES / 16 } else { TINY_BYTES / 4 };
        let most = (problem.bytes() / 2).clamp(least, SMALL_BYTES);
        let wishes = [miniature].into_iter().chain(near).chain(drawn).enumerate();
        let wishes = Vec::from_iter(wishes.filter_map(|(index, wish)| {
            let most =
                [SMALL_BYTES, SMALL_BYTES / 16, SMALL_BYTES / 16].get(index).unwrap_or(&most);
            // One that the operation refuses may still lead to one that it takes.
            let is_large = |wished: Problem| wished.bytes() > *most || wished.flops() > SMALL_FLOPS;
            (!problem.resized(&wish).is_ok_and(is_large)).then_some(wish)
        }));

        let mut found: Vec<Brief> = Vec::new();
        for keep in [Keep::Both, Keep::Candidate] {
            for wish in wishes.iter().take(3 * SMALL_SHAPES) {
                let is_new = |brief: &Brief| found.iter().all(|known| shape(known) != shape(brief));
                let next = self.near(brief, wish, keep).filter(is_new);
                found.extend(next.filter(|brief| is_small(shape(brief))));
                if found.len() == SMALL_SHAPES {
                    break;
                }
            }
            if found.len() >= MIN_SMALL_SHAPES {
                break;
            }
        }
        found
    }

    /// A shape with a few thousand numbers, in rows and columns that are ragged.
    pub(super) fn tiny_shape(&self, brief: &Brief) -> Option<Brief> {
        let (problem, axes) = (shape(brief), shape(brief).extents().len() as i64);
        let is_tiny = |tiny: &Problem| tiny.bytes() <= TINY_BYTES && tiny.flops() <= TINY_FLOPS;
        let wishes =
            TINY_SIDES.map(|side| Vec::from_iter((0..axes).map(|axis| side + 2 * (axis % 3))));
        let is_large =
            |wish: &&Vec<i64>| problem.resized(wish).is_ok_and(|wished| !is_tiny(&wished));
        let mut found = None;
        // A built-in kernel is tested enough that no other compile of it is worth the time.
        let last = if brief.candidate.kernel.template().is_built_in {
            Keep::Candidate
        } else {
            Keep::Neither
        };
        for keep in [Keep::Both, last] {
            for wish in wishes.iter().filter(|wish| !is_large(wish)) {
                match self.near(brief, wish, keep).filter(|brief| is_small(shape(brief))) {
                    Some(tiny) if is_tiny(shape(&tiny)) => return Some(tiny),
                    small => found = small.or(found),
                }
            }
        }
        found
    }

    /// For each of the longest axes, a shape where only that one is long.
    pub(super) async fn long_shapes(&self, brief: &Brief) -> Flow<Vec<Brief>> {
        let own = shape(brief).extents();
        let mut axes = Vec::from_iter(0..own.len());
        axes.sort_by_key(|&axis| std::cmp::Reverse(own[axis]));
        let mut shapes = Vec::new();
        for long in axes.into_iter().take(LONG_AXES) {
            let wish =
                Vec::from_iter((0..own.len()).map(|axis| if axis == long { LONG } else { SHORT }));
            let near = self.near(brief, &wish, Keep::Candidate);
            let Some(mut brief) = near.filter(|brief| is_small(shape(brief))) else { continue };
            let mut fits = true;
            for runner in [&mut brief.reference, &mut brief.candidate] {
                if runner.seconds.is_none_or(|seconds| seconds >= self.limit / 4.0) {
                    runner.seconds = self.forecast_unless_short(runner).await?;
                }
                fits &= runner.seconds.is_none_or(|seconds| seconds <= self.limit);
            }
            shapes.extend(fits.then_some(brief));
        }
        Ok(shapes)
    }

    /// The same variant for another problem, whether or not that needs another compile.
    pub(super) fn resized(&self, runner: &Runner, problem: &Problem) -> Option<Runner> {
        let Runner { device, kernel, seconds } = runner;
        let sized = kernel.template().at(kernel.point, problem, self.device(runner)).ok()?;
        let scaled = seconds.map(|seconds| scaled_seconds(seconds, kernel, &sized));
        let seconds = match problem == kernel.problem() {
            true => *seconds,
            // Both are pessimistic, and so no reason to leave out a shape that is this small.
            false if is_small(problem) => {
                let bound = size_bound(&sized, self.device(runner));
                Some(scaled.unwrap_or(f64::MAX).min(bound).min(self.limit / 4.0))
            }
            false => scaled,
        };
        Some(Runner { device: *device, kernel: Arc::new(sized), seconds })
    }

    /// Both kernels at the shape nearest to a wish that they admit.
    fn near(&self, brief: &Brief, wish: &[i64], keep: Keep) -> Option<Brief> {
        let at = |problem: &Problem| {
            let kept = |runner: &Runner, must: bool| {
                let sized = self.resized(runner, problem)?;
                (!must || sized.kernel.fingerprint == runner.kernel.fingerprint).then_some(sized)
            };
            let candidate = kept(&brief.candidate, keep != Keep::Neither)?;
            Some(Brief {
                candidate,
                reference: kept(&brief.reference, keep == Keep::Both)?,
                ..brief.clone()
            })
        };
        at(&approach(shape(brief), wish, |problem| at(problem).is_some()))
    }
}

fn shape(brief: &Brief) -> &Problem {
    brief.candidate.kernel.problem()
}

fn is_small(problem: &Problem) -> bool {
    problem.bytes() <= 4 * SMALL_BYTES && problem.flops() <= 4.0 * SMALL_FLOPS
}

/// The problem nearest to some extents that `admits`, found by moving from one that it does admit.
pub(crate) fn approach(own: &Problem, wish: &[i64], admits: impl Fn(&Problem) -> bool) -> Problem {
    /// One axis may have to move before another can.
    const PASSES: usize = 3;

    let (start, mut best) = (own.extents(), own.clone());
    let admitted = |extents: &[i64]| own.resized(extents).ok().filter(&admits);
    if let Some(wished) = admitted(wish) {
        return wished;
    }
    for _ in 0..PASSES {
        let before = best.extents();
        for axis in 0..start.len() {
            let mut extents = best.extents();
            let present = extents[axis];
            let mut nearer =
                sizes_between(wish[axis], start[axis]).take_while(|&size| size != present);
            best = nearer
                .find_map(|size| {
                    extents[axis] = size;
                    admitted(&extents)
                })
                .unwrap_or(best);
        }
        if best.extents() == before {
            break;
        }
    }
    // Axes that must be equal can only move together.
    let same = || admitted(&vec![wish.iter().copied().min()?; start.len()]);
    let halved =
        |shift: u32| admitted(&Vec::from_iter(start.iter().map(|size| (size >> shift).max(1))));
    let shifts = start.iter().zip(wish).map(|(&own, &wish)| (own / wish.max(1)).max(1).ilog2());
    match best == *own {
        true => same().or_else(|| (1..=shifts.max()?).rev().find_map(halved)).unwrap_or(best),
        false => best,
    }
}

/// Sizes from a wish to an axis's own, the nearest to the wish first. A compile often depends on a
/// remainder, or on a size's power of two, so they keep ever more of those.
fn sizes_between(wish: i64, own: i64) -> impl Iterator<Item = i64> {
    let like_own = |least: i64, modulus: i64| least + (own - least).rem_euclid(modulus);
    let remainders = [1, 4, 16, 64, 256, 1024].map(|modulus| like_own(wish, modulus));
    let halves = (1..63).map(|shift| own >> shift).take_while(|&half| half > wish);
    let mut sizes =
        Vec::from_iter(remainders.into_iter().chain(halves.map(|half| like_own(half, MODULUS))));
    sizes.retain(|&size| if wish > own { size < 2 * wish + 4 } else { size < own });
    sizes.sort_unstable();
    sizes.dedup();
    sizes.into_iter().chain([own])
}
