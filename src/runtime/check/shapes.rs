//! The problems that a check runs: tiny, ragged, and just either side of where tiles end, and
//! large, long and thin.

use std::sync::Arc;

use fastrand::Rng;

use crate::error::{Error, Result};
use crate::kernel::{Operation, Problem};
use crate::proof::approach;

/// Each band gives one problem a round. Round sizes are among them, for kernels that take no others.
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

/// Draws in a band before it is given up.
const DRAWS: usize = 48;

/// What keeps a check to seconds, on a software GPU too.
const MOST_BYTES: u64 = 8 << 20;
const MOST_FLOPS: f64 = 2e7;

/// One axis of a long shape, the longest first: past an f32's whole numbers and 65,535 workgroups
/// of 256, past 65,535 of 16, and past 65,535.
const LENGTHS: [i64; 3] = [(1 << 24) + 3, (1 << 20) + 27, 70_001];

/// The other axes of a long shape, and of a thin one.
const SHORT: [i64; 2] = [3, 1];

/// Every axis of a large shape, the largest first.
const SIDES: [i64; 6] = [2051, 517, 131, 37, 13, 7];

/// What keeps a large shape to a few seconds.
const MOST_LARGE_BYTES: u64 = 256 << 20;
const MOST_LARGE_FLOPS: f64 = 1e9;

/// Problems of each size that `is_meant` admits, or the first reason why there is none.
pub(super) fn draw(
    operation: &Arc<Operation>,
    rounds: usize,
    random: &mut Rng,
    is_meant: impl Fn(&Problem) -> Result<()>,
) -> Result<Vec<Problem>> {
    let (mut problems, mut refusal, mut impossible) = (Vec::new(), None, None);
    for band in (0..BANDS.len()).flat_map(|band| std::iter::repeat_n(band, rounds)) {
        let drawn = (0..DRAWS).find_map(|draw| {
            // Where many axes must be small for one to be large, later draws make them so.
            let extent = |random: &mut Rng| {
                let sizes =
                    BANDS[if random.usize(..DRAWS) < draw { random.usize(..=band) } else { band }];
                sizes[random.usize(..sizes.len())]
            };
            let problem = Problem::draw(operation, random, extent)
                .map_err(|why| _ = impossible.get_or_insert(why))
                .ok()?;
            is_meant(&problem).map_err(|why| _ = refusal.get_or_insert(why)).ok()?;
            (is_quick(&problem) && !problems.contains(&problem)).then_some(problem)
        });
        problems.extend(drawn);
    }
    match problems.is_empty() {
        true => Err(refusal
            .or(impossible)
            .unwrap_or_else(|| Error::call("every problem that it takes is too large to check"))),
        false => Ok(problems),
    }
}

/// The last of the problems of each family, which is its largest, in the order that they came.
pub(super) fn one_of_each_family(problems: &[Problem]) -> Vec<&Problem> {
    let by_family = problems.iter().map(|problem| (problem.family(), problem));
    indexmap::IndexMap::<_, _>::from_iter(by_family).into_values().collect()
}

/// Problems of a family that `is_meant` admits: for each axis a long one and a thin one, and one
/// that is large all round.
pub(super) fn large(problem: &Problem, is_meant: impl Fn(&Problem) -> bool) -> Vec<Problem> {
    let axes = problem.extents().len();
    let fits =
        |large: &Problem| large.bytes() <= MOST_LARGE_BYTES && large.flops() <= MOST_LARGE_FLOPS;
    let first = |wishes: &mut dyn Iterator<Item = Vec<i64>>| {
        let mut able = wishes.filter(|wish| problem.resized(wish).map_or(true, |it| fits(&it)));
        able.find_map(|wish| {
            let near = approach(problem, &wish, &is_meant);
            let is_near = near.extents().iter().zip(&wish).all(|(&got, &wished)| 2 * got > wished);
            (is_near && fits(&near)).then_some(near)
        })
    };
    let mut problems = Vec::from_iter(first(&mut SIDES.iter().map(|&side| vec![side; axes])));
    for long in 0..axes {
        for (lengths, short) in
            [(&LENGTHS[LENGTHS.len() - 1..], SHORT[0]), (&LENGTHS[..], SHORT[1])]
        {
            let wish = |&length| {
                Vec::from_iter((0..axes).map(|axis| if axis == long { length } else { short }))
            };
            let found = first(&mut lengths.iter().map(wish)).filter(|it| !problems.contains(it));
            problems.extend(found);
        }
    }
    problems
}

/// Problems with one extent made smaller, the smallest first: a few tiny ones, then halving the
/// way back up. Taking the first that fails, again and again, ends where a failure begins.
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
    problem.bytes() <= MOST_BYTES && problem.flops() <= MOST_FLOPS
}
