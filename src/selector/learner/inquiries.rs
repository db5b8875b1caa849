//! Trials that go on in stages, and when the next stage may run.

use super::{Effect, Learner};
use crate::message::{Purpose, Sponsor, Trial};
use crate::selector::verdict::{Inquiry, Judgement};

impl Learner {
    /// Takes a trial that has ended, or one that needs another stage.
    pub fn receive(&mut self, judgement: Judgement) {
        match judgement {
            Judgement::Closed(finding) => self.conclude(finding),
            Judgement::Open(inquiry, stage) => {
                self.inquiries.insert(stage.id, *inquiry);
                self.held_stages.push(stage);
                self.release_stages();
            }
        }
    }

    /// The inquiry that asked for a trial, if that is a stage.
    pub fn take_inquiry(&mut self, trial: &Trial) -> Option<Inquiry> {
        self.inquiries.remove(&trial.id)
    }

    /// Spares a proof the small shapes, if its compile has passed them since it was planned.
    pub fn narrow(&self, trial: &mut Trial) {
        if let (Purpose::Proof(brief, scope), Some(entry)) =
            (&mut trial.purpose, self.studies.get(&trial.problem))
        {
            let scene = entry.study.subject.scene(&self.context, brief.candidate.device);
            let cover = scene.family.cover(scene.device, &brief.candidate.kernel, scene.trust);
            scope.needs_small &= !cover.long;
        }
    }

    /// From now on, a trial goes on only if its verdict will be of use.
    pub fn stop(&mut self) {
        self.is_stopping = true;
        self.release_stages();
    }

    /// Whether a trial waits for the outcome of a stage.
    pub fn has_inquiries(&self) -> bool {
        !self.inquiries.is_empty()
    }

    /// A proof's stages count as one trial while they fit in `max_trial`. Past that, each must be
    /// paid for first. An audit never waits, since the kernel in doubt is serving.
    pub(super) fn release_stages(&mut self) {
        for stage in std::mem::take(&mut self.held_stages) {
            let (Some(Inquiry { finding, .. }), Purpose::Stage(seconds)) =
                (self.inquiries.get(&stage.id), &stage.purpose)
            else {
                continue;
            };
            let cost = finding.cost + seconds;
            let study = self.studies.get(&finding.problem).map(|entry| &entry.study);
            let is_paid = match finding.sponsor {
                Sponsor::Budget => cost <= self.total().balance(),
                Sponsor::Upgrade => true,
                Sponsor::Caller => study.is_some_and(|study| study.agenda.is_tuning()),
            };
            let fits = cost <= self.context.max_trial();
            // Processes that are each shorter than a proof would else never end one.
            let goes_on =
                if self.is_stopping { fits && self.context.is_saved } else { fits || is_paid };
            if goes_on || finding.is_audit {
                self.effects.push(Effect::Run(stage));
            } else if finding.sponsor == Sponsor::Budget && study.is_some() && !self.is_stopping {
                self.held_stages.push(stage);
            } else if let Some(inquiry) = self.take_inquiry(&stage) {
                self.conclude(inquiry.finding.abandoned());
            }
        }
    }
}
