//! The registry's records.

use std::sync::Arc;

use super::{DType, Fingerprint, KernelTemplate, Operation, Point, Target};

/// A kernel's number within its runtime.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct KernelId(pub(crate) u64);

/// The registry's record of one implementation of an operation.
#[derive(Debug, Clone)]
pub struct KernelDescriptor {
    pub(crate) id: KernelId,
    pub(super) version: u32,
    pub(super) reference: bool,
    pub(super) tags: Vec<String>,
    pub(super) template: Arc<KernelTemplate>,
}

impl KernelDescriptor {
    /// Its number, which no other kernel of this runtime has.
    pub fn id(&self) -> KernelId {
        self.id
    }

    /// Its name, which is unique within its operation.
    pub fn name(&self) -> &str {
        self.template.name()
    }

    /// The operation that it implements.
    pub fn operation(&self) -> &Arc<Operation> {
        &self.template.operation
    }

    /// Which registration under this name it is, counted from 1.
    pub fn version(&self) -> u32 {
        self.version
    }

    /// The type of the first tensor that it writes.
    pub fn precision(&self) -> DType {
        let output = self.operation().tensors().iter().find(|arg| arg.access.writes());
        output.map_or(DType::F32, |arg| arg.dtype)
    }

    /// The devices that it is written for.
    pub fn target(&self) -> Target {
        self.template.target()
    }

    /// The operations for each element of its first output: a number or an expression.
    pub fn flops_per_element(&self) -> &str {
        &self.operation().flops_per_element.text
    }

    /// Its author's labels.
    pub fn tags(&self) -> &[String] {
        &self.tags
    }

    /// Whether its author vouches for it, with its parameters at their defaults.
    pub fn is_reference(&self) -> bool {
        self.reference
    }

    /// Its source, parameters and constraints.
    pub fn template(&self) -> &Arc<KernelTemplate> {
        &self.template
    }
}

/// An operation and its kernels, in the order that they were registered.
#[derive(Clone)]
pub(crate) struct Implementations {
    pub operation: Arc<Operation>,
    pub kernels: Vec<KernelDescriptor>,
}

impl Implementations {
    /// Identifies the references, in whatever order they were registered.
    pub fn references(&self) -> Fingerprint {
        let identity = |kernel: &KernelDescriptor| {
            let defaults = Vec::from_iter(kernel.template.space.values(Point::DEFAULT));
            kernel.template.fingerprint.and(&format!("{defaults:?}")).0
        };
        let references = self.kernels.iter().filter(|kernel| kernel.reference);
        Fingerprint(references.map(identity).fold(0, |all, one| all ^ one))
    }
}
