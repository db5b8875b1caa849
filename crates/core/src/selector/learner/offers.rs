//! Offers a problem's next trial to its jobs.

use std::sync::atomic::Ordering;

use super::effect::Effect;
use super::state::{DeviceBudget, Learner};
use crate::message::{DeviceId, Trial, TrialFunding};
use crate::selector::budgeting::HostWork;
use crate::selector::tuner::TrialPlanner;

/// A device that gave none of this many latest samples is idle. A trial there delays no job, so it
/// may draw on the whole runtime's balance. It is large, so that a lightly used device is not idle.
const IDLE_SAMPLES: u64 = 1000;

impl Learner {
    /// Offers a trial for the problem with this index, if one is due and can be paid for.
    pub(super) fn offer_trial(&mut self, index: usize) {
        let tuner = &self.problems[index].tuner;
        let is_budgeted = !tuner.trials.is_tuning() && tuner.due_upgrade().is_none();
        if is_budgeted {
            if self.context.is_frozen() || !self.host.allows(HostWork::Search) {
                return;
            }
            self.uncharged.get_or_insert(HostWork::Search);
        }
        let balance = self.total().balance();
        self.context.has_spare_budget.store(balance > 0.0, Ordering::Relaxed);
        let funds = |device: DeviceId| {
            let DeviceBudget { account, last_served } = self.devices[device.0];
            let is_idle = last_served.is_none_or(|last| self.samples - last >= IDLE_SAMPLES);
            if is_idle { balance } else { balance.min(account.balance()) }
        };
        self.last_trial_id += 1;
        let tuner = &mut self.problems[index].tuner;
        let mut planner = TrialPlanner { tuner, context: &self.context, random: &mut self.random };
        let trial = planner.next_trial(self.last_trial_id, funds);

        let is_funded = trial.as_ref().is_some_and(|trial| trial.funding == TrialFunding::Budget);
        if let Some(trial) = trial {
            if self.problems[index].tuner.trials.is_roaming {
                self.offer_to_family(index, trial);
            } else {
                self.effects.push(Effect::OfferTrial(trial));
            }
        }
        if !self.is_trial_allowed && (balance > 0.0 || is_funded) {
            self.is_trial_allowed = true;
            self.effects.push(Effect::AllowTrial);
        }
    }

    /// A family has one trial on offer at a time, so this cancels any other.
    fn offer_to_family(&mut self, index: usize, trial: Trial) {
        let displaced =
            self.problems[index].tuner.task.family.family_slot.trial.lock().replace(trial);
        if let Some(displaced) = displaced
            && let Some(entry) = self.problems.get_mut(&displaced.problem)
        {
            entry.tuner.trials.cancel(displaced.id);
        }
    }
}
