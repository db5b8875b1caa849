//! What a problem learns and earns from a job that was timed.

use super::problem::ProblemTuner;
use crate::message::{DeviceId, Sample, Standing};
use crate::selector::budgeting::{Account, UpkeepFunds, value_of_jobs};
use crate::selector::context::Context;
use crate::selector::measuring::{CandidateRecord, SPIKE_FACTOR};
use crate::selector::predicting::roofline;

/// The sample counts at which a serving time is passed to other shapes and devices. Each count
/// halves the error of the one before, and passing on every sample would be slow.
const SHARED_AT_SAMPLES: [usize; 3] = [1, 4, 16];

impl ProblemTuner {
    /// Records a sample, which may be a nearby problem's. Returns what the jobs that it stands for
    /// took, saved and earned.
    pub fn record_sample(&mut self, sample: &Sample, context: &Context) -> Account {
        let seconds = sample.time.as_secs_f64();
        let seconds = self.scale_to_own_size(seconds, sample.device, &sample.kernel, context);
        let device = &mut self.devices[sample.device.0];
        let served =
            |record: &CandidateRecord| record.kernel.fingerprint == sample.kernel.fingerprint;
        let index = match device.candidates.records.iter().position(served) {
            Some(index) if seconds > 0.0 => index,
            _ => return Account::default(),
        };
        let record = &mut device.candidates[index];
        device.rechecks.has_spikes |=
            record.time().is_some_and(|time| seconds > SPIKE_FACTOR * time);
        record.add_sample(seconds);
        (self.active, self.replay_on_cpu) = (Some(sample.device), sample.replay_on_cpu);
        self.samples += 1;

        let is_shared = SHARED_AT_SAMPLES.contains(&record.samples.len());
        if !context.is_frozen() {
            device.race.follow_job(&mut device.candidates, index, seconds, context.max_trial());
            if is_shared && context.may_predict(&self.task.problem) {
                device.share_timing(self.task.source(context, sample.device), index);
            }
        }
        if is_shared {
            self.lower_estimates(sample.device, context);
        }
        if self.trials.is_tuning() { Account::default() } else { self.earn(sample, index, context) }
    }

    /// If one device has shown that a job does far less work than its problem declares, lowers the
    /// predictions for the devices that have not run it.
    fn lower_estimates(&mut self, timed: DeviceId, context: &Context) {
        let timed = &self.devices[timed.0];
        let share = roofline::max_share_of_work(timed.time() / timed.candidates.roofline);
        if share >= 1.0 {
            return;
        }
        for (device, info) in self.devices.iter_mut().zip(&context.devices) {
            let Some(index) = device.candidates.serving else { continue };
            let record = &mut device.candidates[index];
            if record.time().is_none() {
                let estimate = roofline::estimate_for_share(&self.task.problem, info, share);
                record.predicted = Some(record.predicted.map_or(estimate, |it| it.min(estimate)));
            }
        }
    }

    /// Credits the budget with a sample's jobs, which the candidate at `index` served.
    fn earn(&mut self, sample: &Sample, index: usize, context: &Context) -> Account {
        let (device, budget) = (&self.devices[sample.device.0], context.settings.budget);
        let served = &device.candidates[index];
        let baseline =
            if device.baseline == Some(index) { None } else { self.fastest_baseline(context) };
        let value = value_of_jobs(sample.jobs, served, baseline, budget, context.max_trial());
        self.account += value;

        let income = UpkeepFunds::income(value.serving, budget);
        // A reference needs no audits, so its jobs do not pay for any.
        if served.standing != Standing::Reference {
            self.upkeep.audits += income;
        }
        if self.trials.is_settled {
            self.upkeep.reviews += income;
        }
        value
    }

    /// The candidate that `frozen` mode would serve with, on the device that it would choose.
    fn fastest_baseline(&self, context: &Context) -> Option<&CandidateRecord> {
        let reachable = self.devices.iter().filter(|it| self.is_within_reach(it.id, context));
        let baselines = reachable.filter_map(|device| {
            let record = &device.candidates[device.baseline?];
            Some((record.expected_time()?, record))
        });
        baselines.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, record)| record)
    }
}
