//! Every kernel by its id. Names and labels are stored inline, so that a full scan is fast.

use std::collections::{BTreeMap, HashMap};

use slotmap::{DefaultKey, SlotMap};
use smallvec::SmallVec;

use crate::kernel::{DType, KernelDescriptor, KernelId, Target};

/// Something that kernels are looked up and counted by.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) enum Label {
    Operation(String),
    Precision(DType),
    Target(Target),
    Tag(String),
}

pub(super) type LabelId = DefaultKey;

pub(super) struct Entry {
    pub kernel: KernelDescriptor,
    /// `operation/kernel` in lower case.
    pub name: SmallVec<[u8; 48]>,
    pub labels: SmallVec<[LabelId; 8]>,
}

#[derive(Default)]
pub(super) struct Catalogue {
    entries: BTreeMap<KernelId, Entry>,
    /// Each label in use, with its reference count.
    labels: SlotMap<LabelId, (Label, usize)>,
    ids: HashMap<Label, LabelId>,
}

impl Catalogue {
    /// In the order of their ids.
    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.entries.values()
    }

    pub fn get(&self, id: KernelId) -> Option<&KernelDescriptor> {
        self.entries.get(&id).map(|entry| &entry.kernel)
    }

    pub fn label(&self, id: LabelId) -> &Label {
        &self.labels[id].0
    }

    pub fn find(&self, label: &Label) -> Option<LabelId> {
        self.ids.get(label).copied()
    }

    /// The kernel's id must not be in the catalogue yet.
    pub fn insert(&mut self, kernel: &KernelDescriptor) {
        let labels = [Label::Operation(kernel.operation().name().into())]
            .into_iter()
            .chain(kernel.precisions().iter().copied().map(Label::Precision))
            .chain(kernel.targets().iter().copied().map(Label::Target))
            .chain(kernel.tags().iter().cloned().map(Label::Tag));
        let labels = labels.map(|label| self.intern(label)).collect();
        let name = kernel.template().to_string().to_lowercase().as_bytes().into();
        self.entries.insert(kernel.id(), Entry { kernel: kernel.clone(), name, labels });
    }

    pub fn remove(&mut self, id: KernelId) {
        for id in self.entries.remove(&id).into_iter().flat_map(|entry| entry.labels) {
            let (label, uses) = &mut self.labels[id];
            *uses -= 1;
            if *uses == 0 {
                self.ids.remove(label);
                self.labels.remove(id);
            }
        }
    }

    fn intern(&mut self, label: Label) -> LabelId {
        let new = |label: &Label| self.labels.insert((label.clone(), 0));
        let id = *self.ids.entry(label).or_insert_with_key(new);
        self.labels[id].1 += 1;
        id
    }
}
