//! What the learner reports: its statistics, and what it has learned for the profile.

use super::state::Learner;
use crate::message::{ChoiceCount, Statistics};
use crate::profile::ProfileData;
use crate::selector::budgeting::HostWork;
use crate::selector::measuring::duration;

impl Learner {
    pub fn statistics(&self) -> Statistics {
        let entries = self.context.quarantine_table.entries().into_iter();
        let counts = entries.map(|((device, _), usage)| ChoiceCount {
            candidate: usage.candidate.clone(),
            device: self.context.devices[device.0].name.clone(),
            jobs: usage.jobs(),
        });
        let mut choices = Vec::from_iter(counts.filter(|choice| choice.jobs > 0));
        choices.sort_by(|a, b| b.jobs.cmp(&a.jobs).then_with(|| a.candidate.cmp(&b.candidate)));
        let total = self.total();
        Statistics {
            choices,
            serving_time: duration(total.serving),
            learning_time: duration(total.learning),
            saved_time: duration(total.saved),
            prediction_error: self.prediction_error.factor(),
            new_shape_prediction_error: self.new_shape_prediction_error.factor(),
            problems: self.problems.len(),
            ..self.statistics.clone()
        }
    }

    /// What has been learned since this was last called.
    pub fn take_unsaved(&mut self) -> ProfileData {
        self.collect_unsaved(0);
        let mut unsaved = std::mem::take(&mut self.unsaved);
        if std::mem::take(&mut self.needs_save) || !unsaved.is_empty() {
            for (device, info) in self.devices.iter().zip(&self.context.devices) {
                unsaved.device_mut(info).balance = Some(device.account.balance());
            }
        }
        unsaved
    }

    /// The operations that the runtime's constraints and pins name, but that are not registered.
    pub fn unknown_operations(&self) -> impl Iterator<Item = &str> {
        let settings = &self.context.settings;
        let rules = settings.constraints.iter().chain(&settings.pins);
        let unused = rules.filter(|rule| !self.operations.keys().any(|name| rule.is_for(name)));
        unused.filter_map(|rule| rule.operation.as_deref())
    }

    /// Copies into `self.unsaved` all new proofs, and the changes to the problems from `first` on.
    pub(super) fn collect_unsaved(&mut self, first: usize) {
        for entry in self.problems.values_mut().skip(first).filter(|entry| entry.is_unsaved) {
            entry.tuner.save(&mut self.unsaved, &self.context, self.unix_time);
            entry.is_unsaved = false;
            self.uncharged.get_or_insert(HostWork::Search);
        }
        for family in &self.context.families {
            family.save(&mut self.unsaved, &self.context.devices);
        }
    }
}
