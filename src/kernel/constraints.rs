//! What a host forbids the selector to choose.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::{ComputeKernel, DType, DeviceInfo, KernelDescriptor, Point, Problem, Value};
use crate::error::{Error, Result};

/// Limits on the candidates that may serve, for one job or for a whole runtime.
///
/// Where they rule out every reference, the first job waits while a candidate that they allow is
/// proven, on generated data. Where they rule out everything, it is refused with the reasons.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[must_use]
pub struct Constraints {
    pub(crate) operation: Option<String>,
    shape: BTreeMap<String, Value>,
    devices: Vec<String>,
    precision: Option<DType>,
    tags: Vec<String>,
    max_scratch_bytes: Option<u64>,
    kernels: Vec<String>,
    pub(crate) kernel: Option<String>,
    params: BTreeMap<String, Value>,
}

impl Constraints {
    /// None at all.
    pub fn new() -> Self {
        Self::default()
    }

    /// Allows only these devices: `cpu`, `gpu` for every GPU, or devices' names.
    pub fn devices(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.devices = names.into_iter().map(Into::into).collect();
        self
    }

    /// Rules out candidates that compute in a narrower type than this.
    pub fn precision(mut self, least: DType) -> Self {
        self.precision = Some(least);
        self
    }

    /// Allows only kernels that have this tag, as well as any given before.
    pub fn tag(mut self, tag: &str) -> Self {
        self.tags.push(tag.into());
        self
    }

    /// Rules out candidates whose scratch tensors take more than this in all.
    pub fn max_scratch_bytes(mut self, bytes: u64) -> Self {
        self.max_scratch_bytes = Some(bytes);
        self
    }

    /// Allows only the kernels of these names, in any of their variants.
    pub fn kernels(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.kernels = names.into_iter().map(Into::into).collect();
        self
    }

    /// Allows one variant alone. Tuned parameters that are left out have their defaults.
    pub fn pin(mut self, kernel: &str, parameters: &[(&str, Value)]) -> Self {
        (self.kernel, self.params) = (Some(kernel.into()), owned(parameters));
        self
    }

    /// Makes these hold only for one operation, and only where its problem has these values.
    pub fn only_for(mut self, operation: &str, shape: &[(&str, Value)]) -> Self {
        (self.operation, self.shape) = (Some(operation.into()), owned(shape));
        self
    }

    pub(crate) fn apply_to(&self, problem: &Problem) -> bool {
        // As text, so that a type's name matches the type.
        let has = |(name, wanted): (&String, &Value)| {
            problem
                .values()
                .any(|(own, value)| own == name && value.to_string() == wanted.to_string())
        };
        self.operation.as_ref().is_none_or(|name| name == problem.operation().name())
            && self.shape.iter().all(has)
    }

    pub(crate) fn allow_device(&self, device: &DeviceInfo) -> bool {
        self.devices.is_empty() || self.devices.iter().any(|name| device.answers_to(name))
    }

    /// The one variant of a kernel that they allow, if they pin it.
    pub(crate) fn pinned(&self, kernel: &KernelDescriptor) -> Option<Result<Point>> {
        let values = self.params.iter().map(|(name, value)| (name.as_str(), value));
        let point = || {
            kernel.template().space.point_of(values).ok_or_else(|| {
                let given = String::from_iter(
                    self.params.iter().map(|(name, value)| format!(" {name}={value}")),
                );
                Error::call(format!("it is pinned with{given}, which its `tune` does not list"))
            })
        };
        (self.kernel.as_deref() == Some(kernel.name())).then(point)
    }

    /// Why they rule out every variant of a kernel on a device.
    pub(crate) fn object_to_kernel(
        &self,
        kernel: &KernelDescriptor,
        device: &DeviceInfo,
    ) -> Option<String> {
        if !self.allow_device(device) {
            return Some(format!("the devices allowed are `{}`", self.devices.join("`, `")));
        }
        if let Some(pinned) = self.kernel.as_ref().filter(|pinned| *pinned != kernel.name()) {
            return Some(format!("`{pinned}` is pinned"));
        }
        if !self.kernels.is_empty() && self.kernels.iter().all(|name| name != kernel.name()) {
            return Some("it is not among the kernels allowed".into());
        }
        self.tags
            .iter()
            .find(|tag| !kernel.tags().contains(tag))
            .map(|tag| format!("it lacks the tag `{tag}`"))
    }

    /// Why they rule out one variant of a kernel that they otherwise allow.
    pub(crate) fn object_to_variant(
        &self,
        kernel: &KernelDescriptor,
        variant: &ComputeKernel,
    ) -> Option<String> {
        match self.pinned(kernel) {
            Some(Err(error)) => return Some(error.to_string()),
            Some(Ok(point)) if point != variant.point => {
                return Some("another variant is pinned".into());
            }
            _ => {}
        }
        let own = || kernel.precision_of(variant);
        if let Some(least) = self.precision.filter(|least| own().size() < least.size()) {
            return Some(format!("it computes in {}, and at least {least} is required", own()));
        }
        let most = self.max_scratch_bytes?;
        let bytes: u64 = variant.scratch().ok()?.iter().map(|&(bytes, _)| bytes as u64).sum();
        (bytes > most).then(|| format!("its scratch takes {bytes} bytes, and {most} are allowed"))
    }
}

fn owned(values: &[(&str, Value)]) -> BTreeMap<String, Value> {
    values.iter().map(|(name, value)| ((*name).into(), value.clone())).collect()
}
