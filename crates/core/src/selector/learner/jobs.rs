//! What the learner does with the time of a job.

use std::sync::Arc;

use super::effect::Effect;
use super::state::Learner;
use crate::kernel::DeviceKind;
use crate::message::Sample;
use crate::selector::budgeting::{Account, HostWork};
use crate::selector::tuner::INITIAL_SAMPLES;

impl Learner {
    /// Returns what the jobs that the sample stands for took and saved.
    pub fn record_sample(&mut self, sample: &Sample) -> Account {
        let problem = sample.kernel.problem();
        let index = match self.find_or_add(problem, |context| context.may_predict(problem)) {
            Some(index) if !sample.time.is_zero() => index,
            _ => return Account::default(),
        };
        self.samples += 1;
        let is_first = self.problems[index].tuner.samples == 0;
        self.compare_with_plan(index, sample);

        self.problems[index].tuner.trials.is_roaming = false;
        let value = self.give_sample(index, sample);
        let device = &mut self.devices[sample.device.0];
        device.account += value;
        device.last_served = Some(self.samples);
        self.fund_host(sample.device, value);
        if value.earned < 0.0 {
            self.fall_back_if_in_debt(index, sample);
        }
        self.offer_trial(index);

        if is_first
            && self.host.allows(HostWork::Search)
            && let Some(proxy) = self.find_proxy(index)
        {
            self.problems[proxy].tuner.trials.is_roaming = true;
            self.give_sample(proxy, sample);
            self.offer_trial(proxy);
        }
        self.release_stages();
        value
    }

    /// Scores the published prediction. If it was far off, has the next few jobs all timed.
    fn compare_with_plan(&mut self, index: usize, sample: &Sample) {
        /// A sample that is off by this factor is more than ordinary noise.
        const SURPRISE_FACTOR: f64 = 1.5;
        /// On a GPU it must also be off by this many seconds, which is what timing a job costs
        /// there.
        const MIN_GPU_SURPRISE: f64 = 10e-6;

        let (entry, device) = (&self.problems[index], sample.device.0);
        let (time, predicted) = (sample.time.as_secs_f64(), entry.published_times[device]);
        let miss = (time / predicted).ln().abs();
        match entry.tuner.devices[device].candidates.serving() {
            Some(record) if record.time().is_some() => self.prediction_error.add(miss),
            Some(record) if record.predicted.is_some() => self.new_shape_prediction_error.add(miss),
            _ => {}
        }
        let is_negligible = self.context.devices[device].kind != DeviceKind::Cpu
            && (time - predicted).abs() < MIN_GPU_SURPRISE;
        if miss > SURPRISE_FACTOR.ln() && !is_negligible && sample.jobs > 1 {
            let problem = sample.kernel.problem().clone();
            self.effects.push(Effect::TimeNext(problem, INITIAL_SAMPLES as u32));
        }
    }

    /// Gives a sample to the problem with this index: the job's own, or its proxy.
    fn give_sample(&mut self, index: usize, sample: &Sample) -> Account {
        /// A problem with only one job is saved only while there are this few. So short processes
        /// add up to a search, but a stream of new shapes does not fill the profile.
        const FEW_PROBLEMS: usize = 16;
        /// A plan is published again once a time has moved by this share. Less would hardly change
        /// where jobs are placed.
        const REPUBLISH_SHARE: f64 = 0.1;

        let are_few = self.problems.len() <= FEW_PROBLEMS;
        let entry = &mut self.problems[index];
        let value = entry.tuner.record_sample(sample, &self.context);
        entry.last_served = self.samples;
        let is_worth_saving = entry.tuner.has_history || entry.tuner.samples > 1 || are_few;
        entry.is_unsaved |= is_worth_saving && !self.context.is_frozen();

        let device = &entry.tuner.devices[sample.device.0];
        let is_new =
            device.candidates.serving().is_some_and(|it| it.samples.len() <= INITIAL_SAMPLES);
        let change = (device.time() / entry.published_times[sample.device.0] - 1.0).abs();
        if is_new || change > REPUBLISH_SHARE {
            self.publish(index);
        }
        value
    }

    /// After a job that lost time, lets a faster candidate take over if no trial can be paid for.
    fn fall_back_if_in_debt(&mut self, index: usize, sample: &Sample) {
        let tuner = &mut self.problems[index].tuner;
        if self.context.is_frozen() || tuner.account.balance() >= 0.0 {
            return;
        }
        let device = &mut tuner.devices[sample.device.0];
        if device.race.fall_back(&mut device.candidates) {
            self.count_switch(sample.kernel.problem(), sample.device);
            self.needs_save = true;
            self.publish(index);
        }
    }

    /// For a problem that has just had its first job, a nearby one that learns on its behalf. If
    /// there is none, this problem becomes such a proxy.
    ///
    /// It is how a workload that never repeats a shape pools enough samples and budget for a
    /// search.
    fn find_proxy(&mut self, index: usize) -> Option<usize> {
        /// Every new shape scans the proxies, so their number is bounded.
        const MAX_PROXIES: usize = 256;

        let own = &self.problems[index].tuner;
        if self.context.is_frozen() || self.context.settings.is_strict() || own.has_history {
            return None;
        }
        for proxy in self.proxies.iter().rev().filter(|proxy| proxy.is_near(own.problem())) {
            let Some((other, _, entry)) = self.problems.get_full(proxy) else { continue };
            // Once a problem's own jobs repeat, it keeps its trials for them.
            let is_available = entry.tuner.trials.is_roaming || entry.tuner.samples == 1;
            let is_same_family = Arc::ptr_eq(&entry.tuner.task.family, &own.task.family);
            if other != index && is_available && is_same_family {
                return Some(other);
            }
        }
        self.proxies.push_back(own.problem().clone());
        if self.proxies.len() > MAX_PROXIES {
            self.proxies.pop_front();
        }
        None
    }
}
