//! A template with its values filled in, and the same once it is compiled.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use twox_hash::XxHash64;

use super::expression::{Scope, expand};
use super::template::Code;
use super::{CpuCall, KernelTemplate, Point, Problem, Shader, Slot, Value};
use crate::error::{Error, Result};

/// A hash of all that affects a kernel, which is the same in every process.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Fingerprint(pub u64);

impl Fingerprint {
    pub fn of(text: &str) -> Self {
        Self(0).and(text)
    }

    pub fn and(self, text: &str) -> Self {
        Self(XxHash64::oneshot(self.0, text.as_bytes()))
    }
}

/// A [`KernelTemplate`] with its values filled in, for one problem.
#[derive(Clone)]
pub struct ComputeKernel {
    template: Arc<KernelTemplate>,
    problem: Problem,
    pub(crate) point: Point,
    /// The values of the template's constant names.
    constants: Vec<i64>,
    workgroups: [u32; 3],
    /// Equal for two kernels that can share one compile.
    pub(crate) fingerprint: Fingerprint,
}

impl ComputeKernel {
    pub(super) fn new(
        template: Arc<KernelTemplate>,
        problem: Problem,
        point: Point,
        constants: Vec<i64>,
        workgroups: [u32; 3],
    ) -> Self {
        let fingerprint = template.fingerprint.and(&format!("{constants:?}"));
        Self { template, problem, point, constants, workgroups, fingerprint }
    }

    /// The template that it fills in.
    pub fn template(&self) -> &Arc<KernelTemplate> {
        &self.template
    }

    /// The problem that it is sized for.
    pub fn problem(&self) -> &Problem {
        &self.problem
    }

    /// The value of each tuned parameter.
    pub fn parameters(&self) -> impl Iterator<Item = (&str, Value)> {
        self.template.space.values(self.point).map(|(name, value)| (name, Value::Int(value)))
    }

    /// The shader's source with the template expanded. Fails for a CPU kernel.
    pub fn source(&self) -> Result<String> {
        Ok(self.shader()?.source)
    }

    /// The name of the shader's entry point. Fails for a CPU kernel.
    pub fn entry_point(&self) -> Result<String> {
        Ok(self.shader()?.entry_point().name.clone())
    }

    /// The threads in a workgroup, along each axis. Fails for a CPU kernel.
    pub fn local_size(&self) -> Result<[u32; 3]> {
        self.shader()?.workgroup_size()
    }

    /// The threads in the whole dispatch, along each axis. Fails for a CPU kernel.
    pub fn global_size(&self) -> Result<[u64; 3]> {
        let local = self.local_size()?;
        Ok(std::array::from_fn(|axis| u64::from(local[axis]) * u64::from(self.workgroups[axis])))
    }

    /// The workgroups in a dispatch, along each axis.
    pub fn workgroups(&self) -> [u32; 3] {
        self.workgroups
    }

    pub(super) fn constants(&self) -> impl Iterator<Item = (&str, i64)> {
        self.template.constant_names().zip(self.constants.iter().copied())
    }

    /// The value that a kernel sees under `name`, in a job with these scalars.
    pub(crate) fn value(&self, name: &str, scalars: &[Value]) -> Option<Value> {
        let scalar = self.problem.operation().scalars().iter().position(|arg| arg.name == name);
        let constant = || self.constants().find(|(key, _)| *key == name).map(|(_, value)| value);
        match scalar {
            Some(index) => scalars.get(index).cloned(),
            None => self.problem.get(name).or_else(constant).map(Value::Int),
        }
    }

    pub(crate) fn shader(&self) -> Result<Shader> {
        let Code::Shader(template) = &self.template.code else {
            return Err(Error::call(format!(
                "{} is a CPU kernel, and has no shader",
                self.template
            )));
        };
        let source = expand(template, &Scope::new(self.constants()))?;
        Shader::reflect(source, template, self)
    }

    /// Calls a CPU kernel, with a slot for each tensor argument.
    pub(crate) fn call(&self, slots: Vec<Slot<'_>>, scalars: &[Value]) -> Result<()> {
        let Code::Function { function, .. } = &self.template.code else {
            return Err(Error::call(format!("{} is a shader, and has no function", self.template)));
        };
        function(&mut CpuCall::new(self, slots, scalars))
    }
}

/// `matmul/tiled BM=64 BN=128`.
impl fmt::Display for ComputeKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.template)?;
        self.parameters().try_for_each(|(name, value)| write!(f, " {name}={value}"))
    }
}

impl fmt::Debug for ComputeKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ComputeKernel({self} for {})", self.problem)
    }
}

/// A [`ComputeKernel`] compiled for one device. That device's actor owns the handle.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Kernel {
    /// What was compiled.
    pub compute_kernel: ComputeKernel,
    /// The name of the device.
    pub device: String,
    /// How long its compile took, whenever that was.
    pub compile_time: Duration,
}
