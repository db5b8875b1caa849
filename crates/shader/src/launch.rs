//! The shaders of a kernel, and whether a device could launch them.

use std::any::Any;

use kernelyard_core::error::Result;
use kernelyard_core::kernel::{ComputeKernel, Dispatch, Limits};

use super::bind::Resource;
use super::c_source::CFunction;
use super::shader::Shader;

/// The shader of each pass. A kernel in Rust or C has none.
pub fn shaders(kernel: &ComputeKernel) -> Result<Vec<Shader>> {
    let mut shaders = Vec::new();
    for entry in kernel.entry_points()? {
        let entry: Box<dyn Any> = entry;
        let Ok(mut shader) = entry.downcast::<Shader>() else { continue };
        if kernel.is_guarded {
            shader.guard_loops(kernel.problem().operation().tensors().len());
        }
        shaders.push(*shader);
    }
    Ok(shaders)
}

/// The function of each pass, if the kernel is written in CUDA or OpenCL.
pub fn c_functions(kernel: &ComputeKernel) -> Result<Vec<CFunction>> {
    let entries = kernel.entry_points()?.into_iter();
    Ok(entries.filter_map(|entry| Some(*(entry as Box<dyn Any>).downcast().ok()?)).collect())
}

/// Fails if every job's launch would fail on a device with these limits. It needs no device.
pub fn dry_run(kernel: &ComputeKernel, limits: &Limits) -> Result<()> {
    let shaders = shaders(kernel)?;
    let scratch = kernel.scratch()?.into_iter().map(|(bytes, _)| bytes);
    let sizes = Vec::from_iter(kernel.problem().arguments().map(|(_, bytes)| bytes).chain(scratch));
    shaders.iter().try_for_each(|shader| shader.check_limits(limits))?;
    // Without a job, its scalars have only placeholder values.
    if kernel.depends_on_job() {
        return Ok(());
    }
    kernel.for_each_dispatch(&[], |Dispatch { pass, frame, .. }| {
        let mut bindings = shaders.get(pass).into_iter().flat_map(|shader| &shader.bindings);
        bindings.try_for_each(|binding| match binding.resource {
            Resource::Values(ref values) => values.pack(frame).map(drop),
            Resource::ErrorFlags | Resource::Texture { .. } | Resource::Sampler(_) => Ok(()),
            Resource::Buffer { position, .. } if sizes[position] == 0 => Ok(()),
            Resource::Buffer { position, extent } => extent
                .covering(sizes[position])
                .map(drop)
                .map_err(|error| error.at(format!("`{}`", kernel.buffer_name(position)))),
        })
    })
}
