//! The runs that make up a proof, an audit or an appeal. [`super::verdict`] judges them.
//!
//! Each is some rounds. In a round a reference runs first, so that data which it cannot take
//! either is not held against the candidate, and then the candidate runs on equal inputs.

use std::sync::Arc;

use fastrand::Rng;

use crate::error::Result;
use crate::kernel::data::Seeded;
use crate::kernel::{Access, ComputeKernel, DeviceInfo, Problem};
use crate::message::{DeviceId, Step};

/// A miniature keeps each extent's remainder by this, or by a multiple, so that it is as ragged or
/// as aligned as the problem.
const SMALLEST_MODULUS: i64 = 64;

/// A battery has up to this many problems. With fewer than the least it covers no other shape.
const BATTERY: usize = 14;
pub(super) const LEAST_BATTERY: usize = 5;
const MOST_DRAWS: usize = 256;

/// Its extents: tiny, ragged and aligned, on both sides of where tiles end.
const EXTENTS: [i64; 24] = [
    1, 2, 3, 4, 7, 12, 16, 31, 32, 33, 36, 63, 64, 65, 100, 126, 128, 132, 255, 256, 261, 1020,
    1024, 4099,
];

/// The most that one of its problems takes. Each is also under half the job, or else tiny.
const MOST_BYTES: u64 = 1 << 20;
const MOST_FLOPS: f64 = 8e6;
const TINY_BYTES: u64 = 4096;

/// A kernel on a device.
pub(super) type Runner<'a> = (DeviceId, &'a Arc<ComputeKernel>);

/// The kernels that run in each round: the witness first, and the candidate last.
pub(super) struct Panel<'a> {
    pub runners: Vec<Runner<'a>>,
    pub devices: &'a [DeviceInfo],
}

/// Whether a seeded round must be at the exact shape. Poison cannot show an element that an update
/// in place has skipped, and nor can a real job that adds zero to it.
pub(super) fn needs_full_size(problem: &Problem) -> bool {
    problem.operation().tensors().iter().any(|arg| arg.access == Access::ReadWrite)
}

impl Panel<'_> {
    /// The round on a real job, in which the candidate runs this often, since a race may hide.
    pub fn on_the_job(&self, repeats: usize) -> Vec<Step> {
        let mut steps = self.round(self.runners.iter().map(|&(_, kernel)| kernel.clone()), None);
        let (device, kernel) = self.runners[self.runners.len() - 1];
        steps.extend((1..repeats).map(|_| Step {
            device,
            kernel: kernel.clone(),
            data: None,
            runs: 1,
            witness: false,
        }));
        steps
    }

    /// The rounds on seeded data, which a warm-up's may be too tame to replace: a `battery` of small
    /// problems, a miniature, and where it is needed or `in_full`, the problem itself.
    pub fn seeded(&self, battery: bool, in_full: bool, random: &mut Rng) -> Result<Vec<Step>> {
        let problem = self.runners[0].1.problem();
        let mut problems = vec![self.miniature()];
        if battery {
            self.add_battery(&mut problems, random);
        }
        if in_full || needs_full_size(problem) {
            problems.retain(|(small, _)| small != problem);
            problems.push(self.unchanged());
        }
        let mut steps = Vec::new();
        for (problem, kernels) in problems {
            steps.extend(self.round(kernels, Some(Seeded::new(&problem, random)?)));
        }
        Ok(steps)
    }

    fn round(
        &self,
        kernels: impl IntoIterator<Item = Arc<ComputeKernel>>,
        data: Option<Seeded>,
    ) -> Vec<Step> {
        let runners = self.runners.iter().zip(kernels).enumerate();
        runners
            .map(|(at, (&(device, _), kernel))| Step {
                device,
                kernel,
                data: data.clone(),
                runs: 1,
                witness: at == 0,
            })
            .collect()
    }

    /// The smallest problem of the same raggedness that every kernel admits.
    fn miniature(&self) -> Round {
        let (extents, mut modulus) = (self.runners[0].1.problem().extents(), SMALLEST_MODULUS);
        loop {
            let smaller = Vec::from_iter(
                extents.iter().map(|&size| size.min(modulus.saturating_add(size % modulus))),
            );
            if smaller == extents {
                return self.unchanged();
            }
            if let Some(sized) = self.at(&smaller) {
                return sized;
            }
            modulus = modulus.saturating_mul(4);
        }
    }

    /// The problem's nearest neighbours where it is small, its miniature's, and then any.
    fn add_battery(&self, problems: &mut Vec<Round>, random: &mut Rng) {
        let problem = self.runners[0].1.problem();
        let (own, miniature) = (problem.extents(), problems[0].0.extents());
        let moved = |extents: &[i64], by: i64| {
            Vec::from_iter(extents.iter().map(|&size| size.saturating_add(by).max(1)))
        };
        let near = [moved(&own, -2), moved(&own, 1), moved(&miniature, -1), vec![1; own.len()]];
        let drawn = (0..MOST_DRAWS)
            .map(|_| Vec::from_iter(own.iter().map(|_| EXTENTS[random.usize(..EXTENTS.len())])));
        for (index, extents) in near.into_iter().chain(drawn).enumerate() {
            let most = if index < 2 {
                MOST_BYTES / 16
            } else {
                (problem.bytes() / 2).clamp(TINY_BYTES, MOST_BYTES)
            };
            let is_quick = problem
                .resized(&extents)
                .is_ok_and(|small| small.bytes() <= most && small.flops() <= MOST_FLOPS);
            if is_quick
                && extents != own
                && problems.iter().all(|(known, _)| known.extents() != extents)
            {
                problems.extend(self.at(&extents));
            }
            if problems.len() == BATTERY {
                break;
            }
        }
    }

    /// The same compiled kernels at other extents, so that a proof needs no more compiles.
    fn at(&self, extents: &[i64]) -> Option<Round> {
        let problem = self.runners[0].1.problem().resized(extents).ok()?;
        let kernels = self.runners.iter().map(|(device, kernel)| {
            kernel.resized(&problem, &self.devices[device.0]).map(Arc::new)
        });
        let kernels = kernels.collect::<Option<_>>()?;
        Some((problem, kernels))
    }

    fn unchanged(&self) -> Round {
        (
            self.runners[0].1.problem().clone(),
            self.runners.iter().map(|&(_, kernel)| kernel.clone()).collect(),
        )
    }
}

/// A problem, and each runner's kernel for it.
type Round = (Problem, Vec<Arc<ComputeKernel>>);
