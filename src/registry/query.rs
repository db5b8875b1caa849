//! Looking kernels up, and counting them.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use memchr::memmem::Finder;
use serde::Serialize;

use super::Index;
use crate::kernel::{DType, KernelDescriptor, Target};

/// Some of a runtime's kernels. It starts as all of them, and each condition narrows it.
#[derive(Clone)]
#[must_use = "a query does nothing until it is listed or counted"]
pub struct KernelQuery<'a> {
    index: &'a Index,
    conditions: Vec<Condition<'a>>,
}

#[derive(Debug, Clone)]
enum Condition<'a> {
    Named(Box<Finder<'static>>),
    Precision(DType),
    Target(Target),
    Tag(&'a str),
}

/// How many kernels a [`KernelQuery`] has. One with two tags counts under both, and so on.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct KernelCounts {
    /// In all.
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
        Self { index, conditions: Vec::new() }
    }

    /// Those with this text somewhere in `operation/kernel`, in any letter case.
    pub fn named(self, part: &str) -> Self {
        self.and(Condition::Named(Finder::new(&part.to_lowercase()).into_owned().into()))
    }

    /// Those that can write this type.
    pub fn precision(self, precision: DType) -> Self {
        self.and(Condition::Precision(precision))
    }

    /// Those written for this target.
    pub fn target(self, target: Target) -> Self {
        self.and(Condition::Target(target))
    }

    /// Those with exactly this tag.
    pub fn tag(self, tag: &'a str) -> Self {
        self.and(Condition::Tag(tag))
    }

    /// Their descriptors, in the order of their ids.
    pub fn list(&self) -> Vec<KernelDescriptor> {
        self.index.kernels.read().values().filter(|kernel| self.has(kernel)).cloned().collect()
    }

    /// Their number, in all and by each thing that they can be looked up by.
    pub fn counts(&self) -> KernelCounts {
        let all = self.index.kernels.read();
        let kernels = Vec::from_iter(all.values().filter(|kernel| self.has(kernel)));
        let (mut counts, mut tags) =
            (KernelCounts { total: kernels.len(), ..Default::default() }, BTreeMap::new());
        for run in kernels.chunk_by(|a, b| Arc::ptr_eq(a.operation(), b.operation())) {
            *counts.by_operation.entry(run[0].operation().name().into()).or_default() += run.len();
            for kernel in run {
                tally(&mut counts.by_precision, kernel.precisions().iter().copied());
                tally(&mut counts.by_target, kernel.targets().iter().copied());
                tally(&mut tags, kernel.tags());
            }
        }
        counts.by_tag = tags.into_iter().map(|(tag, count)| (tag.clone(), count)).collect();
        counts
    }

    fn and(mut self, condition: Condition<'a>) -> Self {
        self.conditions.push(condition);
        self
    }

    fn has(&self, kernel: &KernelDescriptor) -> bool {
        self.conditions.iter().all(|condition| match condition {
            Condition::Named(part) => part.find(kernel.key().as_bytes()).is_some(),
            Condition::Precision(precision) => kernel.precisions().contains(precision),
            Condition::Target(target) => kernel.targets().contains(target),
            Condition::Tag(tag) => kernel.tags().iter().any(|own| own == tag),
        })
    }
}

impl fmt::Debug for KernelQuery<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("KernelQuery").field(&self.conditions).finish()
    }
}

fn tally<K: Ord>(counts: &mut BTreeMap<K, usize>, keys: impl IntoIterator<Item = K>) {
    keys.into_iter().for_each(|key| *counts.entry(key).or_default() += 1);
}
