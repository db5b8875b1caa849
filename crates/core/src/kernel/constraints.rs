//! The application's limits on what the selector may choose.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::{ComputeKernel, DType, DeviceInfo, KernelDescriptor, Point, Problem, Value};
use crate::error::{Error, Result};

/// Limits on the candidates that may serve, for one job or for a whole runtime.
///
/// If they rule out every reference kernel, the first job waits until an allowed candidate has been
/// proven on generated data. If they rule out every candidate, the job is refused, and the error
/// gives the reasons.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[must_use]
pub struct Constraints {
    #[doc(hidden)]
    pub operation: Option<String>,
    shape: BTreeMap<String, Value>,
    devices: Vec<String>,
    precision: Option<DType>,
    pub(crate) reduced_precision: bool,
    tags: Vec<String>,
    max_scratch_bytes: Option<u64>,
    kernels: Vec<String>,
    #[doc(hidden)]
    pub kernel: Option<String>,
    params: BTreeMap<String, Value>,
}

impl Constraints {
    /// No constraints.
    pub fn new() -> Self {
        Self::default()
    }

    /// Allows only these devices: `cpu`, `gpu` for every GPU, `cuda`, `opencl`, or devices' names.
    pub fn devices(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.devices = names.into_iter().map(Into::into).collect();
        self
    }

    /// Rules out candidates that compute in a less precise type than this.
    pub fn precision(mut self, minimum: DType) -> Self {
        self.precision = Some(minimum);
        self
    }

    /// Also allows the kernels that trade precision for speed, such as those that multiply f32 in
    /// TF32. They are never used otherwise.
    pub fn reduced_precision(mut self) -> Self {
        self.reduced_precision = true;
        self
    }

    /// Allows only kernels that have this tag. If it is called again, a kernel needs every tag.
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

    /// Allows only one variant of one kernel. Tuned parameters that are left out take their
    /// defaults.
    pub fn pin(mut self, kernel: &str, parameters: &[(&str, Value)]) -> Self {
        (self.kernel, self.params) = (Some(kernel.into()), owned(parameters));
        self
    }

    /// Applies these constraints only to one operation, and only to its problems with these values.
    pub fn only_for(mut self, operation: &str, shape: &[(&str, Value)]) -> Self {
        (self.operation, self.shape) = (Some(operation.into()), owned(shape));
        self
    }

    /// Only their limit on devices, if they have one for this problem. The copies that a job's
    /// views need get that.
    #[doc(hidden)]
    pub fn devices_for(&self, problem: &Problem) -> Option<Self> {
        if self.devices.is_empty() || !self.applies_to(problem) {
            return None;
        }
        Some(Self::new().devices(&self.devices))
    }

    #[doc(hidden)]
    pub fn applies_to(&self, problem: &Problem) -> bool {
        // As text, so that a type's name matches the type.
        let has = |(name, wanted): (&String, &Value)| {
            problem
                .values()
                .any(|(own, value)| own == name && value.to_string() == wanted.to_string())
        };
        self.is_for(problem.operation().name()) && self.shape.iter().all(has)
    }

    /// Each form of a Python function's calls is an operation, such as `norm(x: f32[d0])`. The
    /// function's name stands for them all.
    pub(crate) fn is_for(&self, operation: &str) -> bool {
        let function = operation.split_once('(').map(|(function, _)| function);
        self.operation.as_deref().is_none_or(|name| name == operation || Some(name) == function)
    }

    pub(crate) fn allows_device(&self, device: &DeviceInfo) -> bool {
        self.devices.is_empty() || self.devices.iter().any(|name| device.matches_name(name))
    }

    /// Whether they ask for this device's own API, which opens it if it is on standby.
    pub(crate) fn names_device(&self, device: &DeviceInfo) -> bool {
        self.devices.iter().any(|name| device.is_named(name))
    }

    /// The pinned variant, if they pin this kernel. It is an error if the kernel has no such
    /// variant.
    pub(crate) fn pinned(&self, kernel: &KernelDescriptor) -> Option<Result<Point>> {
        if self.kernel.as_deref() != Some(kernel.name()) {
            return None;
        }
        let values = self.params.iter().map(|(name, value)| (name.as_str(), value));
        Some(kernel.template().space.point_of(values).ok_or_else(|| {
            let given = String::from_iter(
                self.params.iter().map(|(name, value)| format!(" {name}={value}")),
            );
            Error::call(format!("it is pinned with{given}, which its `tune` does not list"))
        }))
    }

    /// The reason, if they rule out every variant of a kernel on a device.
    pub(crate) fn kernel_violation(
        &self,
        kernel: &KernelDescriptor,
        device: &DeviceInfo,
    ) -> Option<String> {
        if !self.allows_device(device) {
            return Some(format!("the devices allowed are `{}`", self.devices.join("`, `")));
        }
        if let Some(pinned) = &self.kernel
            && pinned != kernel.name()
        {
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

    /// The reason, if they rule out this variant of a kernel that they otherwise allow.
    pub(crate) fn variant_violation(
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
        if let Some(minimum) = self.precision {
            let own = kernel.precision_of(variant);
            if own.is_less_precise_than(minimum) {
                return Some(format!("it computes in {own}, and at least {minimum} is required"));
            }
        }
        let limit = self.max_scratch_bytes?;
        let bytes: u64 = variant.scratch().ok()?.iter().map(|&(bytes, _)| bytes as u64).sum();
        if bytes > limit {
            return Some(format!("its scratch takes {bytes} bytes, and {limit} are allowed"));
        }
        None
    }
}

fn owned(values: &[(&str, Value)]) -> BTreeMap<String, Value> {
    values.iter().map(|(name, value)| ((*name).into(), value.clone())).collect()
}
