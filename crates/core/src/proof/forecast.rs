//! Predicts how long an untimed kernel would take, from runs of it at smaller sizes.
//!
//! The sizes rise in steps. Each step is short even if the time grows with the square of the size.

use super::bounds::{scaled_seconds, size_bound, volume};
use super::resize::approach;
use super::verdict::{OrVerdict, Verdict};
use super::verifier::{Run, Verifier};
use crate::data::DataSpec;
use crate::error::ErrorKind;
use crate::message::KernelOnDevice;

/// The most that the first size may take by its size bound. That bound is very pessimistic, so the
/// real time is far shorter.
const MAX_FIRST_SECONDS: f64 = 0.25;

/// A smaller size that has been run.
struct Timed {
    runner: KernelOnDevice,
    seconds: f64,
}

impl Verifier {
    /// The most seconds that a run should take. `None` if no smaller size can be run.
    pub async fn forecast(&self, runner: &KernelOnDevice) -> OrVerdict<Option<f64>> {
        let full = &runner.kernel;
        let (mut last, mut estimate) = (None, None);
        while let Some(next) = self.next_size(runner, last.as_ref()) {
            let Some(seconds) = self.time(&next).await? else { break };
            let bound = scaled_seconds(seconds, &next.kernel, full);
            if bound <= self.limit {
                return Ok(Some(bound));
            }
            // Extrapolates at the rate that the time has been growing, from linear to cubic.
            let size = volume(next.kernel.problem());
            let power = last.as_ref().map_or(1.0, |last: &Timed| {
                (seconds / last.seconds).log(size / volume(last.runner.kernel.problem()))
            });
            let growth = (volume(full.problem()) / size).powf(power.clamp(1.0, 3.0));
            let expected = (seconds * growth).min(bound);
            // This run was long enough to trust, and the full size is clearly over the limit.
            if seconds > self.limit / 16.0 && expected > 2.0 * self.limit {
                return Ok(Some(expected));
            }
            estimate = Some(expected);
            last = Some(Timed { runner: next, seconds });
        }
        Ok(estimate)
    }

    /// The same, but with no runs if the kernel's size alone shows that it fits the limit.
    pub(super) async fn forecast_unless_short(
        &self,
        runner: &KernelOnDevice,
    ) -> OrVerdict<Option<f64>> {
        let bound = size_bound(&runner.kernel, self.device(runner));
        if bound <= self.limit { Ok(Some(bound)) } else { self.forecast(runner).await }
    }

    /// The largest next size that is safe to run, by preference one that needs no other compile.
    fn next_size(&self, runner: &KernelOnDevice, last: Option<&Timed>) -> Option<KernelOnDevice> {
        let longest_axis =
            last.and_then(|it| it.runner.kernel.problem().extents().into_iter().max());
        let caps = match longest_axis {
            Some(longest) => {
                [4.0, 2.0, 1.5, 1.25].map(|step| (longest as f64 * step).ceil() as i64).into()
            }
            None => vec![2048, 512, 128, 32, 8, 2],
        };
        [true, false].into_iter().find_map(|same_compile| {
            caps.iter().find_map(|&cap| self.capped(runner, last, cap, same_compile))
        })
    }

    /// The kernel with no axis longer than `cap`, if that size is safe to run and worth running.
    fn capped(
        &self,
        runner: &KernelOnDevice,
        last: Option<&Timed>,
        cap: i64,
        same_compile: bool,
    ) -> Option<KernelOnDevice> {
        /// A size within this factor of the last or of the full one would tell little.
        const MIN_GROWTH: f64 = 1.5;

        let problem = runner.kernel.problem();
        let target = Vec::from_iter(problem.extents().iter().map(|&size| size.min(cap)));
        let nearest =
            approach(problem, &target, |it| self.resized(runner, it, same_compile).is_some());
        let mut next = self.resized(runner, &nearest, same_compile)?;
        let (bound, max_seconds) = match last {
            Some(Timed { runner, seconds }) => {
                (scaled_seconds(*seconds, &runner.kernel, &next.kernel), self.limit / 2.0)
            }
            None => {
                (size_bound(&next.kernel, self.device(runner)), MAX_FIRST_SECONDS.min(self.limit))
            }
        };
        next.seconds = Some(bound.min(self.limit / 2.0));
        let size = volume(next.kernel.problem());
        let last_size = last.map_or(0.0, |last| volume(last.runner.kernel.problem()));
        let is_between = MIN_GROWTH * last_size < size && MIN_GROWTH * size < volume(problem);
        if bound <= max_seconds && is_between { Some(next) } else { None }
    }

    /// Times a kernel on ordinary data. A short one runs twice, as a driver may compile at the
    /// first.
    async fn time(&self, runner: &KernelOnDevice) -> OrVerdict<Option<f64>> {
        let Ok(data) = self.generate(runner, DataSpec::ORDINARY, None) else { return Ok(None) };
        let is_short = runner.seconds.is_some_and(|seconds| seconds <= MAX_FIRST_SECONDS);
        let run = Run { timings: Some(1 + u32::from(is_short)), ..Run::new(runner, &data) };
        match self.run(&[run]).await?.remove(0) {
            Ok(output) => Ok(output.seconds.filter(|&seconds| seconds > 0.0)),
            Err(error) if error.kind() == ErrorKind::OutOfMemory => Err(Verdict::from(error)),
            // Only a proof can tell whether the kernel or the data is at fault.
            Err(_) => Ok(None),
        }
    }
}
