//! One entry point of a shader, ready for a back end to compile.

use kernelyard_core::error::{Error, Result};
use kernelyard_core::kernel::source::{EntryPoint, Interface};
use kernelyard_core::kernel::{Backend, Feature, Limits};
use naga::Module;

use super::bind::{Binding, Extent, Resource};
use super::memory::Memory;
use super::spirv::{Requirement, Spirv};
use super::{Dialect, Options, guard, translate, wgsl};

/// What a device compiles: an entry point alone, with its bindings numbered in order in group 0.
pub enum Code {
    /// A module, and the values of its overrides.
    Naga(Box<Module>, Vec<(String, f64)>),
    Spirv(Box<Spirv>),
}

/// One entry point of a shader, parsed, validated and bound.
pub struct Shader {
    pub interface: Interface,
    /// The size of its expanded text, or of its SPIR-V.
    pub source_bytes: usize,
    pub code: Code,
    pub bindings: Vec<Binding>,
    pub memory: Memory,
    pub warnings: Vec<String>,
}

impl Shader {
    /// Fails if a thread or a workgroup asks for more than a device has.
    pub fn check_limits(&self, limits: &Limits) -> Result<()> {
        let (private, max) = (self.memory.largest_private_bytes, Memory::MAX_PRIVATE_BYTES);
        if private > max {
            let message =
                format!("a thread's variable takes {private} bytes, and the limit is {max}");
            return Err(Error::kernel(message).at(&self.interface.place));
        }
        let threads: u128 =
            self.interface.local_size.iter().map(|&axis| u128::from(axis)).product();
        let needed = [
            (threads, limits.max_threads, "threads", "max_threads"),
            (
                self.memory.workgroup_bytes.into(),
                limits.max_workgroup_bytes,
                "bytes of memory",
                "max_workgroup_bytes",
            ),
        ];
        match needed.into_iter().find(|&(needed, max, ..)| needed > max.into()) {
            None => Ok(()),
            Some((needed, max, unit, limit)) => Err(Error::kernel(format!(
                "a workgroup has {needed} {unit}, and the device takes {max}; \
                 a `when` on `{limit}` keeps such variants out"
            ))
            .at(&self.interface.place)),
        }
    }

    /// Stops the shader's loops at a limit, which it reads from a new buffer at `position`. The
    /// buffers from that position on move up by one.
    pub(crate) fn guard_loops(&mut self, position: usize) {
        for binding in &mut self.bindings {
            if let Resource::Buffer { position: other, .. }
            | Resource::Texture { position: other, .. } = &mut binding.resource
            {
                *other += usize::from(*other >= position);
            }
        }
        let binding =
            self.add_binding(Resource::Buffer { position, extent: Extent { fixed: 0, stride: 4 } });
        match &mut self.code {
            Code::Naga(module, _) => guard::guard_loops(module, binding),
            Code::Spirv(code) => code.guard_loops(binding),
        }
    }

    /// Makes the shader set an error flag if the driver cuts one of its loops short.
    pub fn watch_loops(&mut self) {
        let binding = self.add_binding(Resource::ErrorFlags);
        match &mut self.code {
            Code::Naga(module, _) => guard::watch_loops(module, binding),
            Code::Spirv(code) => code.watch_loops(binding),
        }
    }

    fn add_binding(&mut self, resource: Resource) -> u32 {
        self.bindings.push(Binding { resource, space: guard::WRITABLE });
        self.bindings.len() as u32 - 1
    }
}

impl EntryPoint for Shader {
    fn interface(&self) -> &Interface {
        &self.interface
    }

    fn has_loops(&self) -> bool {
        match &self.code {
            Code::Naga(module, _) => guard::has_loops(module),
            Code::Spirv(code) => code.has_loops(),
        }
    }

    fn check_translation(&self, backend: Backend) -> Result<()> {
        let dialect = match backend {
            Backend::Cuda => Dialect::Cuda,
            Backend::OpenCl => Dialect::OpenCl,
            _ => return Ok(()),
        };
        translate(self, Options { dialect, is_built_in: false }).map(drop)
    }

    fn features(&self) -> Vec<Feature> {
        let feature =
            |need| if let Requirement::Feature(feature) = need { Some(feature) } else { None };
        match &self.code {
            Code::Naga(module, _) => wgsl::features(module),
            Code::Spirv(code) => code.needs().filter_map(feature).collect(),
        }
    }
}
