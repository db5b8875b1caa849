//! The warnings for a kernel's author, each of which is given once.

use std::collections::HashSet;

use super::effect::Effect;
use crate::message::TrialFunding;
use crate::proof::Verdict;
use crate::selector::context::Context;
use crate::selector::proving::TrialResult;
use crate::selector::tuner::ProblemTuner;

/// The subjects that have had their warning.
#[derive(Default)]
pub(super) struct Warnings(HashSet<String>);

impl Warnings {
    /// Warns if a missing proof keeps a faster kernel from serving a problem.
    pub fn check_plan(
        &mut self,
        tuner: &ProblemTuner,
        context: &Context,
        effects: &mut Vec<Effect>,
    ) {
        if let Some(record) = tuner.devices.iter().find_map(|device| device.held_back(context)) {
            let (kernel, problem) = (record.kernel.template().to_string(), tuner.problem());
            if self.0.insert(kernel.clone()) {
                effects.push(Effect::Warn(format!(
                    "{kernel} looks faster for {problem}, but serves only the shapes where it has \
                     been proven. If it handles every size that its `when` admits, give it \
                     `any_shape`. If it is in a kernel file, run `kernelyard check` first"
                )));
            }
        }
        // If the new proofs are saved, the user has nothing to do.
        let saves_proofs = context.is_saved && !context.is_frozen();
        if !saves_proofs && tuner.due_upgrade().is_some() && self.0.insert("the profile".into()) {
            let text = "the profile's proofs of your own kernels are an earlier release's, so those \
                        kernels are proven again before they serve. Tune the profile again to spare \
                        each process that";
            effects.push(Effect::Warn(text.into()));
        }
    }

    /// Warns if a trial casts doubt on results that callers already have.
    pub fn check_trial(&mut self, result: &TrialResult, effects: &mut Vec<Effect>) {
        let (candidate, problem) = (&result.candidate, result.candidate.problem());
        if let (TrialFunding::Upgrade, Verdict::Wrong(why)) = (result.funding, &result.verdict)
            && self.0.insert(candidate.to_string())
        {
            effects.push(Effect::Warn(format!(
                "{candidate} was the profile's choice, and is quarantined: {why}. Its results in \
                 earlier processes may be wrong"
            )));
        }
        for (argument, complaint) in &result.signature_violations {
            if self.0.insert(format!("{}({argument})", problem.operation().name())) {
                effects.push(Effect::Warn(format!(
                    "in a job of {problem}, `{argument}` {complaint}. No proof covers such data, so \
                     a result may be wrong: mend the job's data, or the operation's signature"
                )));
            }
        }
    }
}
