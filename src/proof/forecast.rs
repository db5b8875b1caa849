//! How long a kernel that has not been timed would take, from runs of it at smaller sizes.
//!
//! Declared work is no guide: a plain kernel may do far more, such as a scan that sums each prefix
//! afresh. So sizes rise in steps, each of which is short even if the time goes with the square.

use super::lab::{Lab, Run};
use super::shapes::approach;
use super::{Flow, Verdict};
use crate::error::ErrorKind;
use crate::kernel::data::Recipe;
use crate::kernel::{ComputeKernel, DeviceInfo, DeviceKind, Problem};
use crate::message::Runner;

/// One step of a loop in one thread of a GPU, which is about as slow as any device goes.
const STEP_SECONDS: f64 = 30e-9;

/// One workgroup with barriers on a software GPU, however few of its threads have work.
const SOFTWARE_WORKGROUP_SECONDS: f64 = 100e-6;

/// The first size takes no more than this, even at that speed.
const FIRST_SECONDS: f64 = 0.25;

/// The seconds that a kernel could take however it is written, from its size alone.
pub(crate) fn size_bound(kernel: &ComputeKernel, device: &DeviceInfo) -> f64 {
    let is_software = device.kind == DeviceKind::SoftwareGpu;
    let workgroups = is_software.then(|| kernel.workgroups(&[])).flatten().unwrap_or(0);
    (most_steps(kernel) * STEP_SECONDS).max(workgroups as f64 * SOFTWARE_WORKGROUP_SECONDS)
}

/// The most seconds at another size, given those at one.
pub(super) fn scaled_seconds(seconds: f64, from: &ComputeKernel, to: &ComputeKernel) -> f64 {
    seconds * (volume(to.problem()) / volume(from.problem())).max(most_steps(to) / most_steps(from))
}

/// The steps in a loop over every axis.
fn volume(problem: &Problem) -> f64 {
    let product: f64 = problem.extents().iter().map(|&size| size.max(1) as f64).product();
    product.max(problem.flops() / 2.0).max(problem.bytes() as f64 / 8.0).min(f64::MAX.sqrt())
}

/// A user's kernel may loop over one axis twice. Ours do not.
fn most_steps(kernel: &ComputeKernel) -> f64 {
    let longest = kernel.problem().extents().into_iter().max().unwrap_or(1).max(1);
    volume(kernel.problem()) * if kernel.template().is_built_in { 1.0 } else { longest as f64 }
}

impl Lab {
    /// The seconds that a run should take at most. Nothing, if no smaller size can be run.
    pub async fn forecast(&self, runner: &Runner) -> Flow<Option<f64>> {
        let full = &runner.kernel;
        let mut known: Option<(Runner, f64)> = None;
        let mut estimate = None;
        while let Some(next) = self.next_size(runner, known.as_ref()) {
            let Some(seconds) = self.time(&next).await? else { break };
            let bound = scaled_seconds(seconds, &next.kernel, full);
            if bound <= self.limit {
                return Ok(Some(bound));
            }
            // By how its time has grown, and at least in proportion.
            let rest = volume(full.problem()) / volume(next.kernel.problem());
            let power = known.as_ref().map_or(1.0, |(last, earlier)| {
                (seconds / earlier)
                    .log(volume(next.kernel.problem()) / volume(last.kernel.problem()))
            });
            let expected = (seconds * rest.powf(power.clamp(1.0, 3.0))).min(bound);
            // A run this long is more than a launch, and the next would be dear.
            if seconds > self.limit / 16.0 && expected > 2.0 * self.limit {
                return Ok(Some(expected));
            }
            (estimate, known) = (Some(expected), Some((next, seconds)));
        }
        Ok(estimate)
    }

    pub(super) async fn forecast_unless_short(&self, runner: &Runner) -> Flow<Option<f64>> {
        match size_bound(&runner.kernel, self.device(runner)) {
            bound if bound <= self.limit => Ok(Some(bound)),
            _ => self.forecast(runner).await,
        }
    }

    /// The next size to run, with no axis longer than some cap. It is at most four times as long as
    /// the last along any axis, and at worst takes half of the limit.
    fn next_size(&self, runner: &Runner, last: Option<&(Runner, f64)>) -> Option<Runner> {
        let problem = runner.kernel.problem();
        let (own, longest) = (problem.extents(), |it: &Problem| it.extents().into_iter().max());
        let at = |cap: i64, keeps_compile: bool| {
            let sized = |problem: &Problem| {
                let sized = self.resized(runner, problem)?;
                (!keeps_compile || sized.kernel.fingerprint == runner.kernel.fingerprint)
                    .then_some(sized)
            };
            let wish = Vec::from_iter(own.iter().map(|&size| size.min(cap)));
            let mut next = sized(&approach(problem, &wish, |problem| sized(problem).is_some()))?;
            let (bound, most) = match last {
                Some((last, seconds)) => {
                    (scaled_seconds(*seconds, &last.kernel, &next.kernel), self.limit / 2.0)
                }
                None => {
                    (size_bound(&next.kernel, self.device(runner)), FIRST_SECONDS.min(self.limit))
                }
            };
            let (size, least) = (
                volume(next.kernel.problem()),
                last.map_or(0.0, |it| volume(it.0.kernel.problem())),
            );
            next.seconds = Some(bound.min(self.limit / 2.0));
            (bound <= most && 1.5 * least < size && 1.5 * size < volume(problem)).then_some(next)
        };
        let reached = last.and_then(|(last, _)| longest(last.kernel.problem()));
        let caps = match reached {
            Some(reached) => {
                [4.0, 2.0, 1.5, 1.25].map(|step| (reached as f64 * step).ceil() as i64).into()
            }
            None => vec![2048, 512, 128, 32, 8, 2],
        };
        [true, false].into_iter().find_map(|keeps| caps.iter().find_map(|&cap| at(cap, keeps)))
    }

    /// The faster of two runs on ordinary data, since a driver may compile at the first.
    async fn time(&self, runner: &Runner) -> Flow<Option<f64>> {
        let Ok(data) = self.generate(runner, Recipe::ORDINARY, None) else { return Ok(None) };
        let is_brief = runner.seconds.is_some_and(|seconds| seconds <= FIRST_SECONDS);
        let run = Run { timings: Some(1 + u32::from(is_brief)), ..Run::new(runner, &data) };
        match self.run(&[run]).await?.remove(0) {
            Ok(ran) => Ok(ran.seconds.filter(|&seconds| seconds > 0.0)),
            Err(error) if error.kind() == ErrorKind::OutOfMemory => Err(Verdict::from(error)),
            // Whether that is its fault, or the data's, is for a proof to tell.
            Err(_) => Ok(None),
        }
    }
}
