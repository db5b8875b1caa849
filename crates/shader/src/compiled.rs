//! A device's compiled kernels.

use std::sync::Arc;
use std::time::Instant;

use dashmap::DashMap;
use foldhash::fast::RandomState;
use kernelyard_core::error::{Error, Result};
use kernelyard_core::kernel::{ComputeKernel, DeviceInfo, Fingerprint, Kernel};
use parking_lot::Mutex;

use super::bind::{Binding, Resource};
use super::c_source::CFunction;
use super::error_flags;
use super::launch::{c_functions, shaders};
use super::shader::Shader;
use super::stack::with_stack_for;

/// What compiles shaders for one device, on any thread.
pub trait ShaderCompiler: Sync {
    type Pipeline: Send + Sync;

    fn compile(&self, shader: Shader, is_built_in: bool) -> Result<Pass<Self::Pipeline>>;

    /// Only a device that accepts the function's kind of code is asked.
    fn compile_c(&self, function: CFunction) -> Result<Pass<Self::Pipeline>> {
        Err(Error::kernel("this device runs only shaders").at(function.interface.place))
    }
}

/// A compiled shader, and what each of its variables takes.
pub struct Pass<P> {
    pub pipeline: P,
    pub bindings: Vec<Binding>,
}

pub struct Compiled<P> {
    pub passes: Vec<Pass<P>>,
    /// Set if an argument holds indices that must be checked.
    pub index_check: Option<Arc<Pass<P>>>,
    /// One for each of the kernel's members.
    pub members: Vec<Arc<Compiled<P>>>,
}

impl<P> Compiled<P> {
    pub(super) fn has_textures(&self) -> bool {
        let mut bindings = self.passes.iter().flat_map(|pass| &pass.bindings);
        bindings.any(|binding| matches!(binding.resource, Resource::Texture { .. }))
    }
}

/// A compiled kernel, or why there is none.
type Outcome<P> = Result<Arc<Compiled<P>>>;

/// Compiler threads add to it while the device's actor reads.
pub struct CompiledKernels<C: ShaderCompiler> {
    info: DeviceInfo,
    kernels: DashMap<Fingerprint, Outcome<C::Pipeline>, RandomState>,
    /// Compiled with the first kernel that needs it.
    index_check: Mutex<Option<Arc<Pass<C::Pipeline>>>>,
    /// This field must be dropped last, since it may own the device.
    compiler: C,
}

impl<C: ShaderCompiler> CompiledKernels<C> {
    pub fn new(compiler: C, info: DeviceInfo) -> Self {
        Self { info, kernels: DashMap::default(), index_check: Mutex::default(), compiler }
    }

    pub fn get(&self, kernel: &ComputeKernel) -> Outcome<C::Pipeline> {
        match self.kernels.get(&kernel.fingerprint) {
            Some(known) => known.clone(),
            None => Err(Error::device(format!("{kernel} has not been compiled"))),
        }
    }

    pub fn evict(&self, kernel: Fingerprint) {
        self.kernels.remove(&kernel);
    }

    pub fn compile(&self, kernel: &ComputeKernel) -> Result<Kernel> {
        let (started, mut report) = (Instant::now(), Kernel::new(kernel, &self.info.name));
        let compiled = self
            .compile_passes(kernel, &mut report)
            .map_err(|error| error.at(format!("{kernel} does not compile")));
        self.kernels.insert(kernel.fingerprint, compiled.clone());
        report.compile_time = started.elapsed();
        compiled.map(|_| report)
    }

    fn compile_passes(&self, kernel: &ComputeKernel, report: &mut Kernel) -> Outcome<C::Pipeline> {
        if let Some(compile) = kernel.library_call.as_ref().and_then(|call| call.compile.as_ref()) {
            compile()?;
        }
        let mut passes = Vec::new();
        if kernel.template().code_kind().is_c() {
            for function in c_functions(kernel)? {
                report.source_bytes += function.interface.text.len();
                passes.push(self.compiler.compile_c(function)?);
            }
            // C would not survive a bad index, so the device checks them before it launches.
            return Ok(Arc::new(Compiled { passes, index_check: None, members: Vec::new() }));
        }
        for mut shader in shaders(kernel)? {
            report.source_bytes += shader.source_bytes;
            report.workgroup_bytes = report.workgroup_bytes.max(shader.memory.workgroup_bytes);
            report.warnings.append(&mut shader.warnings);
            passes.push(self.compile_pass(shader, kernel.template().is_built_in)?);
        }
        let has_indices = kernel.problem().operation().has_indices();
        let index_check = if has_indices { Some(self.index_check()?) } else { None };
        let members = kernel.members.iter().map(|it| self.compile_passes(&it.kernel, report));
        Ok(Arc::new(Compiled { passes, index_check, members: members.collect::<Result<_>>()? }))
    }

    fn compile_pass(&self, shader: Shader, is_built_in: bool) -> Result<Pass<C::Pipeline>> {
        shader.check_limits(&self.info.limits)?;
        with_stack_for(shader.source_bytes, || self.compiler.compile(shader, is_built_in))?
    }

    fn index_check(&self) -> Result<Arc<Pass<C::Pipeline>>> {
        match &mut *self.index_check.lock() {
            Some(pass) => Ok(pass.clone()),
            missing => {
                let pass = self.compile_pass(error_flags::index_check(), true)?;
                Ok(missing.insert(Arc::new(pass)).clone())
            }
        }
    }
}
