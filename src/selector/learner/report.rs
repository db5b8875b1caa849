//! What the learner has to tell: its statistics, and its news for the profile.

use super::Learner;
use crate::message::{ChoiceCount, Statistics};
use crate::profile::Profile;
use crate::selector::explain::duration;

/// The sum of the logarithms of some ratios, without their signs, and their count.
#[derive(Default)]
pub(super) struct Misses(f64, u64);

impl Misses {
    pub fn add(&mut self, miss: f64) {
        *self = Self(self.0 + miss, self.1 + 1);
    }

    fn factor(&self) -> Option<f64> {
        (self.1 > 0).then(|| (self.0 / self.1 as f64).exp())
    }
}

impl Learner {
    pub fn statistics(&self) -> Statistics {
        let counts = self.context.ledgers.iter().map(|entry| ChoiceCount {
            candidate: entry.candidate.clone(),
            device: self.context.devices[entry.key().0.0].name.clone(),
            jobs: entry.jobs(),
        });
        let mut choices = Vec::from_iter(counts.filter(|choice| choice.jobs > 0));
        choices.sort_by(|a, b| b.jobs.cmp(&a.jobs).then_with(|| a.candidate.cmp(&b.candidate)));
        let total = self.total();
        Statistics {
            choices,
            serving_time: duration(total.serving),
            learning_time: duration(total.learning),
            saved_time: duration(total.saved),
            prediction_error: self.misses[0].factor(),
            new_shape_prediction_error: self.misses[1].factor(),
            problems: self.studies.len(),
            ..self.statistics.clone()
        }
    }

    /// What has been learned since this was last called.
    pub fn take_news(&mut self) -> Profile {
        self.set_aside(0);
        let mut news = std::mem::take(&mut self.unsaved);
        if std::mem::take(&mut self.has_news) || !news.is_empty() {
            for (device, info) in self.devices.iter().zip(&self.context.devices) {
                news.device_mut(info).balance = Some(device.account.balance());
            }
        }
        news
    }

    /// The operations that the runtime's constraints name, and that it does not have.
    pub fn unknown_operations(&self) -> impl Iterator<Item = &str> {
        let settings = &self.context.settings;
        let named = settings
            .constraints
            .iter()
            .chain(&settings.pins)
            .filter_map(|rule| rule.operation.as_deref());
        named.filter(|name| !self.operations.contains_key(*name))
    }

    /// Copies what is unsaved of the families, and of the studies from this index on.
    pub(super) fn set_aside(&mut self, first: usize) {
        for entry in self.studies.values_mut().skip(first).filter(|entry| entry.is_unsaved) {
            entry.study.save(&mut self.unsaved, &self.context, self.now);
            entry.is_unsaved = false;
        }
        self.context
            .families
            .iter()
            .for_each(|family| family.save(&mut self.unsaved, &self.context.devices));
    }
}
