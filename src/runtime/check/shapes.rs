//! The problems that a check runs: tiny, ragged, and just either side of where tiles end.

use std::sync::Arc;

use fastrand::Rng;

use crate::error::{Error, Result};
use crate::kernel::{Operation, Problem};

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
