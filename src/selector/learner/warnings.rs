//! What the learner tells a kernel's author, once each.

use super::{Effect, Learner};
use crate::message::Sponsor;
use crate::proof::Verdict;
use crate::selector::verdict::Finding;

impl Learner {
    /// Warns of what keeps a faster kernel from serving a study's problem.
    pub(super) fn warn_of_unproven(&mut self, index: usize) {
        let (study, context) = (&self.studies[index].study, &self.context);
        let problem = study.problem();
        // Otherwise the new proofs are saved, and nothing is left for the user to do.
        let is_outdated = (context.is_frozen() || !context.is_saved) && study.upgrade().is_some();
        let held_back = study.lanes.iter().find_map(|lane| lane.held_back(context));
        let held_back = held_back.map(|record| record.kernel.template().to_string());
        if let Some(kernel) = held_back.filter(|kernel| !self.warned.contains(kernel)) {
            let text = format!(
                "{kernel} looks faster for {problem}, but serves only the shapes where it has been \
                 proven. If it handles every size that its `when` admits, run `kernelyard check` \
                 and give it `any_shape = true`"
            );
            self.warn(kernel, text);
        }
        if is_outdated {
            let text = "the profile's proofs of your own kernels are an earlier release's, so those \
                        kernels are proven again before they serve. Tune the profile again to spare \
                        each process that";
            self.warn("the profile".into(), text.into());
        }
    }

    /// Warns of what a trial has shown about results that callers have had.
    pub(super) fn warn_of(&mut self, finding: &Finding) {
        let (candidate, problem) = (&finding.candidate, finding.candidate.problem());
        if let (Sponsor::Upgrade, Verdict::Wrong(why)) = (finding.sponsor, &finding.verdict) {
            let text = format!(
                "{candidate} was the profile's choice, and is quarantined: {why}. Its results in \
                 earlier processes may be wrong"
            );
            self.warn(candidate.to_string(), text);
        }
        for (argument, complaint) in &finding.broken_promises {
            let text = format!(
                "in a job of {problem}, `{argument}` {complaint}. No proof covers such data, so a \
                 result may be wrong: mend the job's data, or the operation's signature"
            );
            self.warn(format!("{}({argument})", problem.operation().name()), text);
        }
    }

    fn warn(&mut self, subject: String, text: String) {
        if self.warned.insert(subject) {
            self.effects.push(Effect::Warn(text));
        }
    }
}
