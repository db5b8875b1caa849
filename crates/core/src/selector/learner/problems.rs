//! The set of problems that the learner remembers.

use std::cmp::Reverse;
use std::sync::Arc;

use super::effect::Effect;
use super::state::{Learner, ProblemEntry};
use crate::error::Result;
use crate::kernel::Problem;
use crate::message::KernelSelection;
use crate::selector::budgeting::HostWork;
use crate::selector::context::Context;
use crate::selector::tuner::ProblemTuner;

/// Bounds memory when shapes keep changing. At this many, the half served longest ago is forgotten.
const MAX_PROBLEMS: usize = 8192;

impl Learner {
    /// Takes over a problem whose first route a submitting thread has made. It publishes the plan
    /// again, because that thread may have worked from old knowledge. `may_predict` is what
    /// [`Context::may_predict`] told that thread.
    pub fn add_problem(&mut self, problem: Problem, may_predict: bool) {
        match self.find_or_add(&problem, |_| may_predict) {
            Some(index) => self.publish(index),
            None => self.effects.push(Effect::Forget(problem)),
        }
    }

    /// Records that a `tune` call for a problem has begun or ended.
    pub fn count_tuning_call(&mut self, problem: Problem, begins: bool) {
        let Some(index) = self.find_or_add(&problem, |_| true) else { return };
        self.problems[index].tuner.count_tuning_call(begins, &self.context);
        self.effects.push(Effect::WithdrawTrial(problem));
        self.publish(index);
    }

    pub fn explain(&self, problem: &Problem) -> Result<KernelSelection> {
        if let Some(entry) = self.problems.get(problem) {
            return entry.tuner.explain(&self.context);
        }
        let tuner =
            ProblemTuner::new(problem.clone(), self.implementations(problem)?, &self.context);
        tuner.explain(&self.context)
    }

    /// The index of a problem, which is added if it is new. `None` if nothing can serve it.
    pub(super) fn find_or_add(
        &mut self,
        problem: &Problem,
        may_predict: impl FnOnce(&Context) -> bool,
    ) -> Option<usize> {
        if let Some(index) = self.problems.get_index_of(problem) {
            return Some(index);
        }
        if self.problems.len() == MAX_PROBLEMS {
            self.forget_half();
        }
        let implementations = self.implementations(problem).ok()?;
        let may_predict = may_predict(&self.context);
        let tuner =
            ProblemTuner::start(problem.clone(), implementations, &self.context, may_predict);
        // With proofs from the profile, `frozen` mode would predict too.
        if may_predict && !tuner.task.family.has_saved_proofs && !self.context.is_frozen() {
            self.uncharged = Some(HostWork::Prediction);
        }
        if tuner.devices.iter().all(|device| device.candidates.serving.is_none()) {
            return None;
        }
        let (last_served, published_times) = (self.samples, Vec::new());
        let mut entry = ProblemEntry { tuner, last_served, published_times, is_unsaved: false };
        entry.update_published_times();
        Some(self.problems.insert_full(problem.clone(), entry).0)
    }

    fn forget_half(&mut self) {
        let kept = MAX_PROBLEMS / 2;
        self.problems
            .sort_by_cached_key(|_, it| Reverse((it.tuner.trials.is_tuning(), it.last_served)));
        if self.context.is_saved {
            self.collect_unsaved(kept);
        }
        self.effects
            .extend(self.problems.drain(kept..).map(|(problem, _)| Effect::Forget(problem)));
        if self.context.families.len() > kept {
            // Keeps the families that some problem still uses.
            self.context.families.retain(|_, family| Arc::strong_count(family) > 1);
        }
    }
}
