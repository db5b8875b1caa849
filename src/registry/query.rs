//! Looking kernels up, and counting them.

use std::collections::BTreeMap;
use std::fmt;

use memchr::memmem::Finder;
use serde::Serialize;
use slotmap::SecondaryMap;

use super::catalogue::{Catalogue, Entry, Label};
use super::index::Index;
use crate::kernel::{DType, KernelDescriptor, Target};

/// A query over a runtime's kernels. It starts with all of them, and each method adds a filter.
#[derive(Clone)]
#[must_use = "a query does nothing until it is listed or counted"]
pub struct KernelQuery<'a> {
    index: &'a Index,
    /// Parts of the name, in lower case.
    parts: Vec<String>,
    labels: Vec<Label>,
}

/// How many kernels match a [`KernelQuery`]. A kernel with several tags, precisions or targets
/// counts under each.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct KernelCounts {
    /// The number of matching kernels.
    pub total: usize,
    /// For each operation's name.
    pub by_operation: BTreeMap<String, usize>,
    /// For each of [`KernelDescriptor::precisions`].
    pub by_precision: BTreeMap<DType, usize>,
    /// For each of [`KernelDescriptor::targets`].
    pub by_target: BTreeMap<Target, usize>,
    /// For each tag.
    pub by_tag: BTreeMap<String, usize>,
}

impl<'a> KernelQuery<'a> {
    pub(crate) fn new(index: &'a Index) -> Self {
        Self { index, parts: Vec::new(), labels: Vec::new() }
    }

    /// Keeps kernels whose `operation/kernel` contains this text, ignoring case.
    pub fn named(mut self, part: &str) -> Self {
        self.parts.push(part.to_lowercase());
        self
    }

    /// Keeps kernels that can write this type.
    pub fn precision(self, precision: DType) -> Self {
        self.with_label(Label::Precision(precision))
    }

    /// Keeps kernels written for this target.
    pub fn target(self, target: Target) -> Self {
        self.with_label(Label::Target(target))
    }

    /// Keeps kernels with exactly this tag.
    pub fn tag(self, tag: &str) -> Self {
        self.with_label(Label::Tag(tag.into()))
    }

    /// The matching kernels, in the order of their ids.
    pub fn list(&self) -> Vec<KernelDescriptor> {
        self.matches(&self.index.kernels.read()).map(|entry| entry.kernel.clone()).collect()
    }

    /// Counts the matching kernels: in total, and by operation, precision, target and tag.
    pub fn counts(&self) -> KernelCounts {
        let all = self.index.kernels.read();
        let (mut counts, mut tallies) = (KernelCounts::default(), SecondaryMap::new());
        for entry in self.matches(&all) {
            counts.total += 1;
            for &label in &entry.labels {
                match tallies.get_mut(label) {
                    Some(tally) => *tally += 1,
                    None => _ = tallies.insert(label, 1),
                }
            }
        }
        for (label, tally) in tallies {
            match all.label(label).clone() {
                Label::Operation(name) => counts.by_operation.insert(name, tally),
                Label::Precision(precision) => counts.by_precision.insert(precision, tally),
                Label::Target(target) => counts.by_target.insert(target, tally),
                Label::Tag(tag) => counts.by_tag.insert(tag, tally),
            };
        }
        counts
    }

    fn with_label(mut self, label: Label) -> Self {
        self.labels.push(label);
        self
    }

    fn matches<'c>(&'c self, all: &'c Catalogue) -> impl Iterator<Item = &'c Entry> {
        let parts = Vec::from_iter(self.parts.iter().map(Finder::new));
        let labels = Vec::from_iter(self.labels.iter().map(|label| all.find(label)));
        all.entries().filter(move |entry| {
            labels.iter().all(|label| label.is_some_and(|label| entry.labels.contains(&label)))
                && parts.iter().all(|part| part.find(&entry.name).is_some())
        })
    }
}

impl fmt::Debug for KernelQuery<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("KernelQuery").field(&self.parts).field(&self.labels).finish()
    }
}
