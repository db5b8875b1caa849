//! The registry's records.

use std::fmt;
use std::sync::Arc;

use indexmap::IndexMap;
use serde::Serialize;

use super::schema::KernelTable;
use super::{
    ComputeKernel, DType, DeviceInfo, Draft, Fingerprint, KernelTemplate, Operation, Target,
};
use crate::error::{ErrorKind, Result};

/// A kernel's number within its runtime. It stays the same when the kernel is replaced.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub struct KernelId(pub(crate) u64);

impl fmt::Display for KernelId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The registry's record of one implementation of an operation. Clones are cheap.
#[derive(Clone)]
pub struct KernelDescriptor(Arc<Record>);

struct Record {
    id: KernelId,
    template: Arc<KernelTemplate>,
    precisions: Vec<DType>,
    targets: Vec<Target>,
    /// The file that it came from, and its position there.
    draft: Arc<Draft>,
    position: usize,
    /// The oldest version that may go on serving. Those after it were saved edits.
    oldest_in_use: u32,
}

impl KernelDescriptor {
    /// The kernel at `position` in a file. It takes over the id of `earlier`, with the next version
    /// if it differs or if `always_new`.
    pub(crate) fn read(
        draft: &Arc<Draft>,
        position: usize,
        operation: &Arc<Operation>,
        id: KernelId,
        earlier: Option<&Self>,
        always_new: bool,
    ) -> Result<Self> {
        let table = &draft.table.kernel[position];
        let mut template = KernelTemplate::parse(table, operation, &draft.materials)?;
        if let Some(earlier) = earlier.map(Self::template) {
            template.follow(earlier, always_new);
        }
        let runs_on = template.target();
        let targets = match (table.target, runs_on) {
            (None, _) => vec![runs_on],
            (Some(label), _) if label == runs_on => vec![runs_on],
            (Some(label @ Target::Generic), _) | (Some(label @ Target::Simd), Target::Cpu) => {
                vec![runs_on, label]
            }
            (Some(label), _) => {
                return Err(draft.mistake(
                    position,
                    format!("a {runs_on} kernel cannot have the target {label}"),
                ));
            }
        };
        let precisions = template.precisions();
        let oldest_in_use = earlier
            .filter(|_| !always_new)
            .map_or(template.version, |earlier| earlier.0.oldest_in_use);
        Ok(Self(Arc::new(Record {
            id,
            oldest_in_use,
            template: template.into(),
            precisions,
            targets,
            draft: draft.clone(),
            position,
        })))
    }

    /// Its number, which no other kernel of this runtime has.
    pub fn id(&self) -> KernelId {
        self.0.id
    }

    /// Its name, which is unique within its operation.
    pub fn name(&self) -> &str {
        self.template().name()
    }

    /// The operation that it implements.
    pub fn operation(&self) -> &Arc<Operation> {
        &self.template().operation
    }

    /// 1 when it is registered, and one more each time that it is replaced.
    pub fn version(&self) -> u32 {
        self.template().version
    }

    /// The types that the first tensor which it writes can have.
    pub fn precisions(&self) -> &[DType] {
        &self.0.precisions
    }

    /// [`Target::Cpu`] or [`Target::Gpu`], then any narrower target that its file gives.
    pub fn targets(&self) -> &[Target] {
        &self.0.targets
    }

    /// The operations for each element of its first output: a number or an expression.
    pub fn flops_per_element(&self) -> &str {
        &self.operation().flops_per_element.text
    }

    /// Its author's labels.
    pub fn tags(&self) -> &[String] {
        &self.table().tags
    }

    /// Whether its author vouches for it, with its parameters at their defaults.
    pub fn is_reference(&self) -> bool {
        self.template().is_reference
    }

    /// The name of the kernel file that it came from.
    pub fn file(&self) -> &str {
        self.0.draft.name()
    }

    /// Its source, parameters and constraints.
    pub fn template(&self) -> &Arc<KernelTemplate> {
        &self.0.template
    }

    /// The narrowest float that a variant computes in, as far as its file and its parameters say.
    pub(super) fn precision_of(&self, variant: &ComputeKernel) -> DType {
        let chosen = variant
            .parameters()
            .filter_map(|(_, value)| value.as_dtype())
            .filter(|dtype| dtype.is_float());
        let written = self.operation().outputs().map(|arg| variant.problem().dtype(arg)).next();
        chosen
            .chain(self.table().precision)
            .min_by_key(|dtype| dtype.size())
            .or(written)
            .unwrap_or(DType::F32)
    }

    /// Whether both are the very same record.
    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Whether an earlier version, where it is proven and serves, may stay until it is beaten.
    pub(crate) fn tolerates(&self, earlier: &ComputeKernel, device: &DeviceInfo) -> bool {
        let template = self.template();
        // An edit that rules a variant out for a problem is meant to stop it.
        let point = template.space.point_of(earlier.tuned());
        let is_meant = |point| {
            !template
                .at(point, earlier.problem(), device)
                .is_err_and(|error| error.kind() == ErrorKind::Call)
        };
        earlier.template().version >= self.0.oldest_in_use && point.is_some_and(is_meant)
    }

    pub(crate) fn origin(&self) -> (&Arc<Draft>, usize) {
        (&self.0.draft, self.0.position)
    }

    fn table(&self) -> &KernelTable {
        &self.0.draft.table.kernel[self.0.position]
    }
}

impl fmt::Debug for KernelDescriptor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "KernelDescriptor({}, id {}, version {})",
            self.template(),
            self.id(),
            self.version()
        )
    }
}

/// An operation and its kernels.
pub(crate) struct Implementations {
    pub operation: Arc<Operation>,
    /// By name, in the order that they were registered.
    pub kernels: IndexMap<Arc<str>, KernelDescriptor>,
    pub references: Vec<KernelDescriptor>,
    /// The identity of each.
    pub witnesses: Vec<Fingerprint>,
    /// Identifies the references, in whatever order they were registered. A proof is only as good
    /// as they are.
    pub trust: Fingerprint,
}

impl Implementations {
    /// The operation and kernels of one file, with no registry.
    #[cfg(any(test, feature = "cli"))]
    pub fn of(file: &super::KernelFile) -> Result<Self> {
        let draft = Arc::new(file.read(&Default::default(), &mut Default::default())?);
        let operation =
            Arc::new(draft.operation()?.ok_or_else(|| draft.error("it has no operation"))?);
        let read = |(position, name): (usize, &str)| {
            let id = KernelId(position as u64);
            Ok((
                name.into(),
                KernelDescriptor::read(&draft, position, &operation, id, None, false)?,
            ))
        };
        Self::new(
            operation.clone(),
            draft.kernel_names().enumerate().map(read).collect::<Result<_>>()?,
        )
    }

    /// Fails if two references could be meant for one job.
    pub fn new(
        operation: Arc<Operation>,
        kernels: IndexMap<Arc<str>, KernelDescriptor>,
    ) -> Result<Self> {
        let mut references: Vec<KernelDescriptor> = Vec::new();
        for kernel in kernels.values().filter(|kernel| kernel.is_reference()) {
            if let Some(other) =
                references.iter().find(|other| other.template().overlaps(kernel.template()))
            {
                let (name, target) = (other.name(), other.template().target());
                return Err(kernel.0.draft.mistake(
                    kernel.0.position,
                    format!("`{name}` is already the {target} reference"),
                ));
            }
            references.push(kernel.clone());
        }
        let witnesses =
            Vec::from_iter(references.iter().map(|kernel| kernel.template().default_fingerprint()));
        let trust = witnesses.iter().fold(0, |all, witness| all ^ witness.0);
        Ok(Self { operation, kernels, references, witnesses, trust: Fingerprint(trust) })
    }
}
