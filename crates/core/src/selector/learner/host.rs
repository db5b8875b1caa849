//! Charges the host's time to the budget. The learner has no clock, so its owner measures that time.

use std::sync::atomic::Ordering;
use std::time::Duration;

use super::effect::Effect;
use super::state::Learner;
use crate::kernel::DeviceKind;
use crate::message::DeviceId;
use crate::selector::budgeting::{Account, HostWork};

impl Learner {
    /// Takes the time of the calls since the last one, with any that other threads spent on their
    /// behalf. It is charged if they did more than `frozen` mode would.
    pub fn charge_calls(&mut self, time: Duration) {
        if let Some(work) = self.uncharged.take() {
            self.host.charge(work, time.as_secs_f64());
            self.publish_host_funds();
        }
    }

    /// Charges a compile for a trial. Many problems may have trials on offer, so if that leaves a debt,
    /// the scheduler must not go on to compile for the others.
    pub fn charge_compile(&mut self, time: Duration) {
        self.charge_background(time);
        if !self.host.allows(HostWork::Search) && !self.are_compiles_held {
            self.are_compiles_held = true;
            self.effects.push(Effect::HoldCompiles(true));
        }
    }

    /// Charges work that another thread has done for the search, such as a save.
    pub fn charge_background(&mut self, time: Duration) {
        if !self.context.is_frozen() {
            self.host.charge(HostWork::Search, time.as_secs_f64());
        }
    }

    /// Gives the host its part of what some jobs on a device have earned.
    pub(super) fn fund_host(&mut self, device: DeviceId, jobs: Account) {
        let kind = self.context.devices[device.0].kind;
        let is_on_host = matches!(kind, DeviceKind::Cpu | DeviceKind::SoftwareGpu);
        self.host.record_jobs(self.uptime.as_secs_f64(), jobs.serving, is_on_host);
        let account = &mut self.devices[device.0].account;
        account.earned -= self.host.draw_on_device(account.balance(), jobs.earned);

        self.publish_host_funds();
        if self.are_compiles_held && self.host.allows(HostWork::Search) {
            self.are_compiles_held = false;
            self.effects.push(Effect::HoldCompiles(false));
        }
    }

    /// It writes only a change, since other cores read the context for every job.
    fn publish_host_funds(&self) {
        let (shared, is_allowed) =
            (&self.context.can_pay_for_predictions, self.host.allows(HostWork::Prediction));
        if shared.load(Ordering::Relaxed) != is_allowed {
            shared.store(is_allowed, Ordering::Relaxed);
        }
    }
}
