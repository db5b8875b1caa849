//! What changes every study of an operation: new kernels, quarantines, and a fresh start.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::{Context, Effect, Lane, Learner, Study};
use crate::kernel::{ComputeKernel, Fingerprint, Implementations};
use crate::message::{Brief, DeviceId, Evidence, Runner};

impl Learner {
    /// Makes these an operation's kernels. With none, the operation is gone.
    pub fn set_kernels(&mut self, all: Arc<Implementations>) {
        let name = all.operation.name();
        let earlier = match all.kernels.is_empty() {
            true => self.operations.remove(name),
            false => self.operations.insert(name.into(), all.clone()),
        };
        let Some(earlier) = earlier else { return };
        let is_same = Arc::ptr_eq(&earlier.operation, &all.operation);
        // Another reference may compute something else, so queued jobs keep the route they have.
        self.change_studies(&earlier, earlier.trust != all.trust, |study, context| {
            study.subject.family.roaming.trial.lock().take();
            is_same.then(|| study.revise(&all, context)).map(|()| true)
        });
    }

    /// Forgets every study, since a panic may have left any of them half changed. Each begins again
    /// from the profile, and from the proofs and times that its family has.
    pub fn start_over(&mut self) {
        self.studies.clear();
        self.hosts.clear();
        self.held_stages.clear();
        self.inquiries.clear();
        self.trial_allowed = false;
        self.context.families.iter().for_each(|family| _ = family.roaming.trial.lock().take());
        self.effects.retain(|effect| matches!(effect, Effect::Quarantined(..)));
    }

    /// Bars the candidate of a proof that a caller has waited for.
    pub fn refute(&mut self, brief: &Brief, why: &str) {
        let Runner { device, kernel, .. } = &brief.candidate;
        self.quarantine(*device, kernel, brief.reference.kernel.identity(), why);
    }

    /// Bars a kernel that did not return, unless it is a reference: then nothing could serve.
    pub fn hung(&mut self, device: DeviceId, kernel: &ComputeKernel, why: &str) {
        let witnesses = self.kernels(kernel.problem()).map_or(&[][..], |all| &all.witnesses);
        if let Some(&against) =
            witnesses.first().filter(|_| !witnesses.contains(&kernel.identity()))
        {
            self.quarantine(device, kernel, against, why);
        }
    }

    /// Bars a kernel from a device at every shape, for as long as the witness `against` it stands.
    pub(super) fn quarantine(
        &mut self,
        device: DeviceId,
        kernel: &ComputeKernel,
        against: Fingerprint,
        why: &str,
    ) {
        let identity = kernel.identity();
        let Ok(all) = self.kernels(kernel.problem()).cloned() else { return };
        if self.context.evidence(device, identity, &all).is_some() {
            return;
        }
        let (ledger, info) =
            (self.context.ledger(device, identity, kernel), &self.context.devices[device.0]);
        let evidence = Evidence {
            operation: all.operation.name().into(),
            candidate: ledger.candidate.clone(),
            why: why.into(),
            against,
        };
        *ledger.evidence.lock() = Some(evidence.clone());
        ledger.is_suspect.store(true, Ordering::Relaxed);
        self.unsaved.device_mut(info).quarantines.insert(identity, evidence);
        self.has_news = true;

        // What was barred on a wrong reference's word is free again, and what it vouched for is not
        // proven.
        let is_reference = all.witnesses.contains(&identity);
        for other in
            self.context.ledgers.iter().filter(|other| is_reference && other.key().0 == device)
        {
            if other.evidence.lock().as_ref().is_some_and(|evidence| evidence.against == identity) {
                other.is_suspect.store(false, Ordering::Relaxed);
            }
        }
        self.change_studies(&all, false, |study, context| {
            if is_reference {
                study.revise(&all, context);
            }
            Some(is_reference || study.bar(device, identity, why))
        });
        // After the new plans, so that no later job is missed in its report.
        self.effects.push(Effect::Quarantined(device, ledger));
    }

    /// Applies a change to each study of an operation. It says whether it changed the study, or
    /// with nothing, that the study is void. One that can no longer serve is forgotten.
    fn change_studies(
        &mut self,
        of: &Implementations,
        reroute: bool,
        change: impl Fn(&mut Study, &Context) -> Option<bool>,
    ) {
        self.studies.retain(|problem, entry| {
            let changed = match Arc::ptr_eq(problem.operation(), &of.operation) {
                true => change(&mut entry.study, &self.context),
                false => Some(false),
            };
            if changed == Some(false) {
                return true;
            }
            let route = changed.and_then(|_| entry.study.route(&self.context).ok());
            entry.published = entry.study.lanes.iter().map(Lane::time).collect();
            entry.study.agenda.reopen();
            self.effects.push(Effect::Withdraw(problem.clone()));
            self.effects
                .extend((reroute || route.is_none()).then(|| Effect::Forget(problem.clone())));
            let is_served = route.is_some();
            self.effects.extend(route.map(Arc::new).map(Effect::Publish));
            is_served
        });
    }
}
