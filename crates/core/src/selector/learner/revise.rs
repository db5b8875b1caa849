//! Changes that reach every problem of an operation: new kernels, quarantines, and a restart.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::effect::Effect;
use super::state::Learner;
use crate::kernel::{ComputeKernel, Fingerprint, Implementations};
use crate::message::{ComparisonSpec, DeviceId, KernelOnDevice};
use crate::route::{QuarantineRecord, VariantUsage};
use crate::selector::context::Context;
use crate::selector::tuner::ProblemTuner;

/// What a change to an operation means for one of its problems.
#[derive(Clone, Copy, PartialEq)]
enum Impact {
    None,
    /// Its route gets a new plan, which queued jobs use too.
    NewPlan,
    /// It gets a new route. Queued jobs keep the old one.
    NewRoute,
    Forget,
}

impl Learner {
    /// Makes these an operation's kernels. With none, the operation is gone.
    pub fn set_kernels(&mut self, new: Arc<Implementations>) {
        let name = new.operation.name();
        let old = if new.kernels.is_empty() {
            self.operations.remove(name)
        } else {
            self.operations.insert(name.into(), new.clone())
        };
        let Some(old) = old else { return };
        self.change_problems(&old, |tuner, context| {
            tuner.task.family.family_slot.trial.lock().take();
            if !Arc::ptr_eq(&old.operation, &new.operation) {
                return Impact::Forget;
            }
            tuner.revise(&new, context);
            // A new reference may compute something else than what queued jobs asked for.
            if old.reference_identities == new.reference_identities {
                Impact::NewPlan
            } else {
                Impact::NewRoute
            }
        });
    }

    /// Lets a standby device serve every problem from now on.
    pub fn activate(&mut self, device: DeviceId) {
        if !self.context.is_dormant[device.0].swap(false, Ordering::Relaxed) {
            return;
        }
        for implementations in Vec::from_iter(self.operations.values().cloned()) {
            self.set_kernels(implementations);
        }
    }

    /// Forgets every problem, since a panic may have left any of them half changed. Each starts
    /// again from the profile, and from its family's proofs and times.
    pub fn restart(&mut self) {
        self.problems.clear();
        self.proxies.clear();
        self.held_stages.clear();
        self.staged.clear();
        self.is_trial_allowed = false;
        for family in &self.context.families {
            family.family_slot.trial.lock().take();
        }
        self.effects
            .retain(|effect| matches!(effect, Effect::Quarantined(..) | Effect::HoldCompiles(_)));
    }

    /// Quarantines a candidate that was wrong in a proof which a caller ran.
    pub fn quarantine_refuted(&mut self, comparison: &ComparisonSpec, why: &str) {
        let KernelOnDevice { device, kernel, .. } = &comparison.candidate;
        self.quarantine(*device, kernel, comparison.reference.kernel.identity(), why);
    }

    /// Quarantines a kernel that did not return, or that the application rejects. A reference
    /// is exempt, or nothing could serve.
    pub fn reject(&mut self, device: DeviceId, kernel: &ComputeKernel, why: &str) {
        let Ok(implementations) = self.implementations(kernel.problem()) else { return };
        let references = &implementations.reference_identities;
        if let Some(&against) = references.first()
            && !references.contains(&kernel.identity())
        {
            self.quarantine(device, kernel, against, why);
        }
    }

    /// Bars a variant from a device at every shape, for as long as the reference `against` stands.
    pub(super) fn quarantine(
        &mut self,
        device: DeviceId,
        kernel: &ComputeKernel,
        against: Fingerprint,
        why: &str,
    ) {
        let Ok(implementations) = self.implementations(kernel.problem()).cloned() else { return };
        let (identity, table) = (kernel.identity(), &self.context.quarantine_table);
        if table.evidence(device, identity, &implementations).is_some() {
            return;
        }
        let usage = table.usage(device, identity, kernel);
        let evidence = QuarantineRecord {
            operation: implementations.operation.name().into(),
            candidate: usage.candidate.clone(),
            why: why.into(),
            against,
        };
        *usage.evidence.lock() = Some(evidence.clone());
        let saved = self.unsaved.device_mut(&self.context.devices[device.0]);
        saved.quarantines.insert(identity, evidence);
        self.needs_save = true;
        self.enforce_quarantine(device, identity, usage, &implementations, why);
    }

    /// Takes a variant whose quarantine has been recorded out of every plan.
    pub(super) fn enforce_quarantine(
        &mut self,
        device: DeviceId,
        identity: Fingerprint,
        usage: Arc<VariantUsage>,
        implementations: &Arc<Implementations>,
        why: &str,
    ) {
        usage.is_suspect.store(true, Ordering::Relaxed);
        if implementations.reference_identities.contains(&identity) {
            // A wrong reference voids both the quarantines and the proofs that rested on it.
            self.context.quarantine_table.clear_suspects(device, identity);
            self.change_problems(implementations, |tuner, context| {
                tuner.revise(implementations, context);
                Impact::NewPlan
            });
        } else {
            self.change_problems(implementations, |tuner, _| {
                if tuner.reject(device, identity, why) { Impact::NewPlan } else { Impact::None }
            });
        }
        // It comes after the new plans, so that its report includes the variant's last jobs.
        self.effects.push(Effect::Quarantined(device, usage));
    }

    /// Applies a change to each problem of an operation. One that nothing can serve is forgotten.
    fn change_problems(
        &mut self,
        of: &Implementations,
        change: impl Fn(&mut ProblemTuner, &Context) -> Impact,
    ) {
        self.problems.retain(|problem, entry| {
            if !Arc::ptr_eq(problem.operation(), &of.operation) {
                return true;
            }
            let impact = change(&mut entry.tuner, &self.context);
            let route = match impact {
                Impact::None => return true,
                Impact::NewPlan | Impact::NewRoute => entry.tuner.route(&self.context).ok(),
                Impact::Forget => None,
            };
            entry.update_published_times();
            entry.tuner.trials.reset();
            self.effects.push(Effect::WithdrawTrial(problem.clone()));
            if impact == Impact::NewRoute || route.is_none() {
                self.effects.push(Effect::Forget(problem.clone()));
            }
            let Some(route) = route else { return false };
            self.effects.push(Effect::Publish(Arc::new(route)));
            true
        });
    }
}
