//! Compiling a shader into a pipeline.

use std::borrow::Cow;

use naga::{AddressSpace, CooperativeRole, Scalar, TypeInner};
use wgpu::{BufferBindingType, CooperativeMatrixProperties, CooperativeScalarType};

use super::adapter::OwnedDevice;
use super::pipeline::{Pipeline, ShaderInput, buffer_binding};
use super::pipeline_cache::PipelineCache;
use super::texture;
use kernelyard_core::error::{Error, Result};
use kernelyard_core::kernel::source::{EntryPoint, Interface};
use kernelyard_core::kernel::texture::{Filter, Sampler};
use kernelyard_core::kernel::{Backend, DeviceInfo};
use kernelyard_shader::{Code, Pass, Requirement, Resource, Shader, ShaderCompiler, Spirv};

pub(super) struct Compiler {
    pub info: DeviceInfo,
    pub matrix_shapes: Vec<CooperativeMatrixProperties>,
    pub cache: Option<PipelineCache>,
    /// The compiler owns the device, since a compile may outlast the actor.
    pub device: OwnedDevice,
}

impl ShaderCompiler for Compiler {
    type Pipeline = Pipeline;

    fn compile(&self, mut shader: Shader, is_built_in: bool) -> Result<Pass<Pipeline>> {
        // A built-in kernel needs no watch, since its `when` keeps it within the limit.
        if self.info.limits.max_loop_iterations < u32::MAX && !is_built_in && shader.has_loops() {
            shader.watch_loops();
        }
        let Shader { code, bindings, interface: Interface { name, local_size, place, .. }, .. } =
            shader;

        let is_linear =
            |it: &Resource| matches!(it, Resource::Sampler(Sampler { filter: Filter::Linear, .. }));
        let is_filtered = bindings.iter().any(|binding| is_linear(&binding.resource));
        let types = |uniform| {
            bindings.iter().map(move |binding| match (&binding.resource, binding.space) {
                (&Resource::Texture { variable, .. }, _) => {
                    texture::binding_type(variable, is_filtered, self.device.features())
                }
                (sampler @ Resource::Sampler(_), _) => {
                    wgpu::BindingType::Sampler(if is_linear(sampler) {
                        wgpu::SamplerBindingType::Filtering
                    } else {
                        wgpu::SamplerBindingType::NonFiltering
                    })
                }
                (_, AddressSpace::Storage { .. }) => {
                    buffer_binding(BufferBindingType::Storage { read_only: !binding.is_writable() })
                }
                _ => buffer_binding(uniform),
            })
        };
        let cache = self.cache.as_ref().map(|cache| &cache.raw);
        let translate = |module, constants: &[(&str, f64)], uniform| {
            self.check_matrices(&module)?;
            let source = wgpu::ShaderSource::Naga(Cow::Owned(module));
            Pipeline::new(
                &self.device,
                ShaderInput::Translated { source, constants, is_built_in },
                types(uniform),
                cache,
            )
        };
        let read_only = BufferBindingType::Storage { read_only: true };
        let pipeline = match code {
            Code::Naga(module, overrides) => {
                let constants =
                    Vec::from_iter(overrides.iter().map(|(name, value)| (&**name, *value)));
                translate(*module, &constants, BufferBindingType::Uniform)
            }
            Code::Spirv(code) if self.takes_spirv() => {
                self.check_spirv(&code, local_size).and_then(|()| {
                    let (name, workgroup_size) = (name.into(), local_size.into());
                    let entry = wgpu::PassthroughShaderEntryPoint { name, workgroup_size };
                    Pipeline::new(
                        &self.device,
                        ShaderInput::Spirv { words: code.words(), entry },
                        types(read_only),
                        cache,
                    )
                })
            }
            Code::Spirv(code) => code
                .translate()
                .map_err(Error::kernel)
                .and_then(|module| translate(module, &[], read_only)),
        };
        self.cache.as_ref().inspect(|cache| cache.save());
        Ok(Pass { pipeline: pipeline.map_err(|error| error.at(&place))?, bindings })
    }
}

impl Compiler {
    fn takes_spirv(&self) -> bool {
        self.info.backend == Backend::Vulkan
            && self.device.features().contains(wgpu::Features::PASSTHROUGH_SHADERS)
    }

    /// Checks capabilities and the workgroup's size, which wgpu does not do for passthrough SPIR-V.
    fn check_spirv(&self, code: &Spirv, local_size: [u32; 3]) -> Result<()> {
        let has = |flag| self.device.features().contains(flag);
        let missing = code.needs().find(|need| !match need {
            Requirement::Feature(feature) => self.info.features.contains(feature),
            Requirement::Int16 => has(wgpu::Features::SHADER_I16),
            Requirement::Int64 => has(wgpu::Features::SHADER_INT64),
            Requirement::Int64Atomics => has(wgpu::Features::SHADER_INT64_ATOMIC_ALL_OPS),
            Requirement::Float32Atomics => has(wgpu::Features::SHADER_FLOAT32_ATOMIC),
        });
        if let Some(need) = missing {
            return Err(Error::kernel(format!("the device lacks the capability `{need:?}`")));
        }
        let limits = self.device.limits();
        let max = [
            limits.max_compute_workgroup_size_x,
            limits.max_compute_workgroup_size_y,
            limits.max_compute_workgroup_size_z,
        ];
        if local_size.into_iter().zip(max).any(|(size, max)| size > max) {
            return Err(Error::kernel(format!(
                "its local size is {local_size:?}, and the device takes {max:?}"
            )));
        }
        Ok(())
    }

    /// Refuses cooperative matrices of a shape that the device lacks. wgpu would pass them to the
    /// driver, whose behaviour is then undefined.
    fn check_matrices(&self, module: &naga::Module) -> Result<()> {
        for (_, ty) in module.types.iter() {
            let TypeInner::CooperativeMatrix { columns, rows, scalar, role } = ty.inner else {
                continue;
            };
            let fits = |shape: &CooperativeMatrixProperties| {
                let (size, element) = match role {
                    CooperativeRole::A => ([shape.m_size, shape.k_size], shape.ab_type),
                    CooperativeRole::B => ([shape.k_size, shape.n_size], shape.ab_type),
                    CooperativeRole::C => ([shape.m_size, shape.n_size], shape.cr_type),
                };
                let is_of_element = matches!(
                    (element, scalar),
                    (CooperativeScalarType::F16, Scalar::F16)
                        | (CooperativeScalarType::F32, Scalar::F32)
                );
                is_of_element && size == [rows as u32, columns as u32]
            };
            if !self.matrix_shapes.iter().any(fits) {
                let (rows, columns, bits) = (rows as u32, columns as u32, 8 * scalar.width);
                return Err(Error::kernel(format!(
                    "the device has no {rows}×{columns} cooperative matrix of f{bits} in the role {role:?}"
                )));
            }
        }
        Ok(())
    }
}
