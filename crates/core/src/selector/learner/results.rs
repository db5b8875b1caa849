//! A trial after its first runs: when its further stages may run, and what its result changes.

use super::effect::Effect;
use super::state::Learner;
use crate::kernel::Problem;
use crate::message::{Drift, Trial, TrialFunding, TrialPurpose};
use crate::proof::Verdict;
use crate::selector::budgeting::HostWork;
use crate::selector::proving::{StagedTrial, TrialProgress, TrialResult};

impl Learner {
    /// Takes a trial that has ended, or one that needs another stage.
    pub fn record_progress(&mut self, progress: TrialProgress) {
        let funding = match &progress {
            TrialProgress::Finished(result) => result.funding,
            TrialProgress::NeedsStage(staged, _) => staged.result.funding,
        };
        if funding == TrialFunding::Budget {
            self.uncharged.get_or_insert(HostWork::Search);
        }
        match progress {
            TrialProgress::Finished(result) => self.record_result(result),
            // The application may be the one that waits for the shutdown, and would never run it.
            TrialProgress::NeedsStage(staged, stage)
                if self.is_stopping && stage.problem.external_device().is_some() =>
            {
                self.record_result(staged.result.abandoned())
            }
            TrialProgress::NeedsStage(staged, stage) => {
                self.staged.insert(stage.id, *staged);
                self.held_stages.push(stage);
                self.release_stages();
            }
        }
    }

    /// The trial that is waiting for this stage, if it is a stage.
    pub fn take_staged(&mut self, stage: &Trial) -> Option<StagedTrial> {
        self.staged.remove(&stage.id)
    }

    /// Whether any trial waits for the outcome of a stage.
    pub fn has_staged_trials(&self) -> bool {
        !self.staged.is_empty()
    }

    /// Whether a problem has offered a trial that has not ended.
    pub fn awaits_trial(&self, problem: &Problem) -> bool {
        self.problems.get(problem).is_some_and(|entry| entry.tuner.trials.is_pending())
    }

    /// Drops a proof's small shapes, if its compiled kernel has passed them since it was planned.
    pub fn skip_passed_rounds(&self, trial: &mut Trial) {
        if let TrialPurpose::Proof(comparison, scope) = &mut trial.purpose
            && let Some(entry) = self.problems.get(&trial.problem)
        {
            let source = entry.tuner.task.source(&self.context, comparison.candidate.device);
            scope.needs_small &= !source.coverage(&comparison.candidate.kernel).long;
        }
    }

    /// Begins the shutdown. From then on, a trial continues only if its verdict will be of use.
    pub fn stop(&mut self) {
        self.is_stopping = true;
        self.staged.retain(|_, it| it.result.problem.external_device().is_none());
        self.release_stages();
    }

    /// Runs each held stage that may run, and abandons the trials whose stage never will.
    ///
    /// A proof's stages count as one trial while they fit in `max_trial` together. Beyond that,
    /// each must be paid for first. An audit never waits, since the kernel in doubt is serving.
    pub(super) fn release_stages(&mut self) {
        for stage in std::mem::take(&mut self.held_stages) {
            let (Some(StagedTrial { result, .. }), TrialPurpose::Stage(seconds)) =
                (self.staged.get(&stage.id), &stage.purpose)
            else {
                continue;
            };
            let cost = result.cost + seconds;
            let tuner = self.problems.get(&result.problem).map(|entry| &entry.tuner);
            let is_paid = match result.funding {
                TrialFunding::Budget => cost <= self.total().balance(),
                TrialFunding::Upgrade => true,
                TrialFunding::Caller => tuner.is_some_and(|tuner| tuner.trials.is_tuning()),
            };
            let fits = cost <= self.context.max_trial();
            // A shutdown waits for a proof that will be saved. Otherwise a series of short
            // processes might never finish one.
            let may_run =
                if self.is_stopping { fits && self.context.is_saved } else { fits || is_paid };
            if may_run || result.is_audit {
                self.effects.push(Effect::RunStage(stage));
            } else if result.funding == TrialFunding::Budget && tuner.is_some() && !self.is_stopping
            {
                self.held_stages.push(stage);
            } else if let Some(staged) = self.take_staged(&stage) {
                self.record_result(staged.result.abandoned());
            }
        }
    }

    fn record_result(&mut self, result: TrialResult) {
        self.statistics.trials += 1;
        self.statistics.audits += u64::from(result.is_audit);
        if result.funding == TrialFunding::Budget {
            self.devices[result.device.0].account.learning += result.cost;
            self.is_trial_allowed = false;
        }
        self.warnings.check_trial(&result, &mut self.effects);

        let mut own_reference = None;
        if let Some(index) = self.problems.get_index_of(&result.problem) {
            self.update_problem(index, &result);
            let candidates = &self.problems[index].tuner.devices[result.device.0].candidates;
            own_reference = candidates.reference().map(|record| record.kernel.clone());
        }
        match (&result.verdict, result.reference, own_reference) {
            (Verdict::Wrong(why), Some(against), _) => {
                self.quarantine(result.device, &result.candidate, against, why)
            }
            (Verdict::ReferenceWrong(why, second), _, Some(reference)) => {
                self.quarantine(result.device, &reference, *second, why)
            }
            _ => {}
        }
        // A quarantine may have moved or removed the problem.
        if let Some(index) = self.problems.get_index_of(&result.problem) {
            self.offer_trial(index);
        }
        self.effects.push(Effect::TrialEnded(result.into()));
    }

    fn update_problem(&mut self, index: usize, result: &TrialResult) {
        let entry = &mut self.problems[index];
        let was_serving = entry.tuner.devices[result.device.0].candidates.serving;
        entry.tuner.record_trial(result, &self.context);
        entry.is_unsaved = true;
        self.needs_save = true;

        let device = &mut entry.tuner.devices[result.device.0];
        if let Some(drift) = device.race.drift.found.take() {
            match drift {
                Drift::Device => self.statistics.device_drifts += 1,
                Drift::Candidate => self.statistics.candidate_drifts += 1,
            }
            self.effects.push(Effect::Drifted(result.device, drift));
        }
        if device.candidates.serving != was_serving {
            self.count_switch(&result.problem, result.device);
        }
        self.publish(index);
    }
}
