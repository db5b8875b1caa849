//! The problems that a check runs. Small ones are tiny, ragged, or next to a tile boundary. Large
//! ones are long in one axis, or large in all.

use std::sync::Arc;

use fastrand::Rng;

use crate::error::{Error, Result};
use crate::kernel::{KernelTemplate, Operation, Problem};
use crate::proof::approach;
use crate::view::ViewKind;

/// Ranges of sizes. A round draws one problem from each. They include round numbers, for kernels
/// that accept nothing else.
const BANDS: [&[i64]; 8] = [
    &[1, 2, 3],
    &[4, 5, 7, 8, 13],
    &[16, 17, 31, 32, 33],
    &[48, 63, 64, 65, 67],
    &[96, 127, 128, 129, 131],
    &[255, 256, 257, 384, 389],
    &[1000, 1023, 1024, 1025, 2051],
    &[4096, 4099, 16_411, 65_536, 70_001],
];

/// A band is skipped if this many draws give no usable problem.
const MAX_DRAWS: usize = 48;

/// These limits keep a check to seconds, even on a software GPU.
const MAX_BYTES: u64 = 8 << 20;
const MAX_FLOPS: f64 = 2e7;

/// Lengths for a long axis, longest first. The first exceeds 2²⁴, where f32 stops holding every
/// integer, and 65,535 workgroups of 256. The others exceed 65,535 workgroups of 16, and of 1.
const LENGTHS: [i64; 3] = [(1 << 24) + 3, (1 << 20) + 27, 70_001];

/// The other axes of a long shape, and of a thin one.
const SHORT: [i64; 2] = [3, 1];

/// Every axis of a large shape, the largest first.
const SIDES: [i64; 6] = [2051, 517, 131, 37, 13, 7];

/// These limits keep a large shape to a few seconds.
const MAX_LARGE_BYTES: u64 = 256 << 20;
const MAX_LARGE_FLOPS: f64 = 1e9;

/// Draws problems from each band that the kernel `accepts`. If there is none, returns the first
/// reason why.
pub(super) fn draw(
    operation: &Arc<Operation>,
    rounds: usize,
    random: &mut Rng,
    accepts: impl Fn(&Problem) -> Result<()>,
) -> Result<Vec<Problem>> {
    let (mut problems, mut refusal, mut impossible) = (Vec::new(), None, None);
    for band in (0..BANDS.len()).flat_map(|band| std::iter::repeat_n(band, rounds)) {
        let drawn = (0..MAX_DRAWS).find_map(|draw| {
            // Later draws take more axes from smaller bands, since a problem with many axes only
            // fits if most of them are small.
            let extent = |random: &mut Rng| {
                let sizes = BANDS
                    [if random.usize(..MAX_DRAWS) < draw { random.usize(..=band) } else { band }];
                sizes[random.usize(..sizes.len())]
            };
            let problem = Problem::draw(operation, random, extent)
                .map_err(|why| _ = impossible.get_or_insert(why))
                .ok()?;
            accepts(&problem).map_err(|why| _ = refusal.get_or_insert(why)).ok()?;
            (is_quick(&problem) && !problems.contains(&problem)).then_some(problem)
        });
        problems.extend(drawn);
    }
    if problems.is_empty() {
        Err(refusal
            .or(impossible)
            .unwrap_or_else(|| Error::call("every problem that it takes is too large to check")))
    } else {
        Ok(problems)
    }
}

/// A few tiny problems of a kernel whose `when` is too narrow for [`draw`], such as one for filters of
/// one size.
pub(super) fn rare(
    operation: &Arc<Operation>,
    random: &mut Rng,
    accepts: impl Fn(&Problem) -> bool,
) -> Vec<Problem> {
    /// Enough to meet a condition that holds once in a few thousand draws.
    const DRAWS: usize = 1 << 14;
    const COUNT: usize = 3;

    let extent = |random: &mut Rng| BANDS[0][random.usize(..BANDS[0].len())];
    let drawn = (0..DRAWS).filter_map(|_| Problem::draw(operation, random, extent).ok());
    drawn.filter(accepts).take(COUNT).collect()
}

/// For each band, one of these problems, with its extents moved towards that band and the smaller
/// ones as far as the kernel `accepts`.
pub(super) fn grown(
    problems: &[Problem],
    random: &mut Rng,
    accepts: impl Fn(&Problem) -> bool,
) -> Vec<Problem> {
    let accepted = Vec::from_iter(problems.iter().filter(|problem| accepts(problem)));
    let grow = |(band, problem): (usize, &&Problem)| {
        let target = Vec::from_iter(problem.extents().iter().map(|_| {
            let sizes = BANDS[random.usize(..=band)];
            sizes[random.usize(..sizes.len())]
        }));
        approach(problem, &target, |near| is_quick(near) && accepts(near))
    };
    (0..BANDS.len()).zip(accepted.iter().cycle()).map(grow).collect()
}

/// Some of these problems again, with random kinds of view for the arguments whose strides a kernel
/// reads.
pub(super) fn with_views(
    kernel: &KernelTemplate,
    problems: &[Problem],
    random: &mut Rng,
    accepts: impl Fn(&Problem) -> Result<()>,
) -> Vec<Problem> {
    /// Each may need a compile. The test suite tries far more of a built-in kernel's.
    const COUNTS: [usize; 2] = [8, 1];

    if kernel.strides().next().is_none() || problems.is_empty() {
        return Vec::new();
    }
    let drawn = (0..MAX_DRAWS * COUNTS[0]).map(|_| {
        let mut problem = problems[random.usize(..problems.len())].clone();
        for (position, max_rank) in kernel.strides() {
            let arg = &problems[0].operation().tensors()[position];
            if problem.has(arg) && arg.rank() > 0 && random.u8(..4) > 0 {
                let rank =
                    if arg.folds() { random.usize(arg.rank()..=max_rank) } else { arg.rank() };
                let kind = ViewKind::draw(rank, arg.access.writes(), random);
                problem = problem.with_view(position, kind);
            }
        }
        problem
    });
    let usable = drawn.filter(|it| it.view_kinds().next().is_some() && accepts(it).is_ok());
    usable.take(COUNTS[usize::from(kernel.is_built_in)]).collect()
}

/// The last problem of each family, which is its largest. Families keep their order.
pub(super) fn one_of_each_family(problems: &[Problem]) -> Vec<&Problem> {
    let by_family = problems.iter().map(|problem| (problem.family(), problem));
    indexmap::IndexMap::<_, _>::from_iter(by_family).into_values().collect()
}

/// Large problems of the same family that the kernel `accepts`: one that is large in every axis,
/// and for each axis a long one and a thin one.
pub(super) fn large(problem: &Problem, accepts: impl Fn(&Problem) -> bool) -> Vec<Problem> {
    let axes = problem.extents().len();
    let fits =
        |large: &Problem| large.bytes() <= MAX_LARGE_BYTES && large.flops() <= MAX_LARGE_FLOPS;
    let first = |targets: &mut dyn Iterator<Item = Vec<i64>>| {
        let mut feasible =
            targets.filter(|target| problem.resized(target).map_or(true, |it| fits(&it)));
        feasible.find_map(|target| {
            let near = approach(problem, &target, &accepts);
            let is_near =
                near.extents().iter().zip(&target).all(|(&got, &wanted)| 2 * got > wanted);
            (is_near && fits(&near)).then_some(near)
        })
    };
    let mut problems = Vec::from_iter(first(&mut SIDES.iter().map(|&side| vec![side; axes])));
    for long in 0..axes {
        for (lengths, short) in
            [(&LENGTHS[LENGTHS.len() - 1..], SHORT[0]), (&LENGTHS[..], SHORT[1])]
        {
            let target = |&length| {
                Vec::from_iter((0..axes).map(|axis| if axis == long { length } else { short }))
            };
            let found = first(&mut lengths.iter().map(target)).filter(|it| !problems.contains(it));
            problems.extend(found);
        }
    }
    problems
}

/// Problems with one extent reduced, smallest first. Repeatedly taking the first that fails leads
/// to the smallest failing problem.
pub(super) fn smaller_than(problem: &Problem) -> Vec<Problem> {
    let extents = problem.extents();
    let along = |axis: usize| {
        let (size, extents) = (extents[axis], &extents);
        let listed = BANDS.into_iter().flatten().copied();
        let halving = (1..=size.max(1).ilog2()).map(|step| size - (size >> step));
        let sizes = std::collections::BTreeSet::from_iter(
            listed.chain(halving).filter(|&smaller| smaller < size),
        );
        sizes.into_iter().filter_map(move |smaller| {
            let mut extents = extents.clone();
            extents[axis] = smaller;
            problem.resized(&extents).ok().filter(is_quick)
        })
    };
    (0..extents.len()).flat_map(along).collect()
}

fn is_quick(problem: &Problem) -> bool {
    problem.bytes() <= MAX_BYTES && problem.flops() <= MAX_FLOPS
}
