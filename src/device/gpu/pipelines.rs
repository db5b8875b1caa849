//! Compiled kernels.

use std::borrow::Cow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Instant;

use dashmap::DashMap;
use foldhash::fast::RandomState;
use naga::{AddressSpace, CooperativeRole, Scalar, TypeInner};
use wgpu::{BufferBindingType, CooperativeMatrixProperties, CooperativeScalarType};

use super::adapter::LastHandle;
use super::checked;
use crate::error::{Error, Result, panic_message};
use crate::kernel::{Binding, ComputeKernel, DeviceInfo, Fingerprint, Kernel, Shader};

/// A device's compiled kernels. Compiler threads add to them while the actor reads.
pub(super) struct Pipelines {
    info: DeviceInfo,
    matrix_shapes: Vec<CooperativeMatrixProperties>,
    /// Each kernel's passes, or why it has none.
    compiled: DashMap<Fingerprint, Result<Arc<[Pass]>>, RandomState>,
    /// It is here since a compile may outlast the actor, and last so that it is dropped last.
    device: LastHandle,
}

pub(super) struct Pass {
    pub stage: Stage,
    pub bindings: Vec<Binding>,
}

/// A pipeline whose buffers are numbered in order in group 0.
pub(super) struct Stage {
    pub pipeline: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
}

/// The bytes of a buffer that a shader sees.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct View {
    pub buffer: wgpu::Buffer,
    pub start: usize,
    pub len: usize,
}

impl View {
    pub fn all(buffer: &wgpu::Buffer) -> Self {
        Self { buffer: buffer.clone(), start: 0, len: buffer.size() as usize }
    }
}

impl Pipelines {
    pub fn new(
        device: LastHandle,
        info: DeviceInfo,
        matrix_shapes: Vec<CooperativeMatrixProperties>,
    ) -> Self {
        Self { device, info, matrix_shapes, compiled: DashMap::default() }
    }

    pub fn get(&self, kernel: &ComputeKernel) -> Result<Arc<[Pass]>> {
        let known = self.compiled.get(&kernel.fingerprint);
        known.map_or_else(
            || Err(Error::device(format!("{kernel} has not been compiled"))),
            |known| known.clone(),
        )
    }

    pub fn evict(&self, kernel: Fingerprint) {
        self.compiled.remove(&kernel);
    }

    pub fn compile(&self, kernel: &ComputeKernel) -> Result<Kernel> {
        let (started, mut report) = (Instant::now(), Kernel::new(kernel, &self.info.name));
        let passes = || {
            kernel
                .shaders()?
                .into_iter()
                .map(|shader| self.compile_pass(shader, kernel.template().is_built_in, &mut report))
                .collect()
        };
        let passes: Result<Arc<[Pass]>> = catch_unwind(AssertUnwindSafe(passes))
            .unwrap_or_else(|panic| {
                Err(Error::kernel(format!(
                    "the shader compiler panicked: {}",
                    panic_message(&*panic)
                )))
            })
            .map_err(|error| error.at(format!("{kernel} does not compile")));
        self.compiled.insert(kernel.fingerprint, passes.clone());
        passes.map(|_| Kernel { compile_time: started.elapsed(), ..report })
    }

    fn compile_pass(&self, shader: Shader, is_built_in: bool, report: &mut Kernel) -> Result<Pass> {
        shader.check_limits(&self.info.limits)?;
        let Shader { module, overrides, bindings, place, .. } = shader;
        self.check_matrices(&module).map_err(|error| error.at(&place))?;
        report.source_bytes += shader.source_bytes;
        report.workgroup_bytes = report.workgroup_bytes.max(shader.workgroup_bytes);
        report.warnings.extend(shader.warnings);

        let constants =
            Vec::from_iter(overrides.iter().map(|(name, value)| (name.as_str(), *value)));
        let types = bindings.iter().map(|binding| match binding.space {
            AddressSpace::Storage { .. } => {
                BufferBindingType::Storage { read_only: !binding.is_writable() }
            }
            _ => BufferBindingType::Uniform,
        });
        let stage = Stage::new(
            &self.device,
            wgpu::ShaderSource::Naga(Cow::Owned(module)),
            &constants,
            types,
            is_built_in,
        );
        Ok(Pass { stage: stage.map_err(|error| error.at(&place))?, bindings })
    }

    /// wgpu hands a driver cooperative matrices of any shape, and what it then does is undefined.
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

impl Stage {
    /// A built-in shader keeps its bounds checks, but its loops are not counted and its workgroup
    /// memory is not cleared.
    pub fn new(
        device: &wgpu::Device,
        source: wgpu::ShaderSource<'_>,
        constants: &[(&str, f64)],
        types: impl IntoIterator<Item = BufferBindingType>,
        is_built_in: bool,
    ) -> Result<Self> {
        let entry = |(binding, ty)| wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None },
            count: None,
        };
        let entries = Vec::from_iter((0..).zip(types).map(entry));
        let created = checked(device, || {
            let layout = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
                label: None,
                entries: &entries,
            });
            let groups = wgpu::PipelineLayoutDescriptor {
                bind_group_layouts: &[Some(&layout)],
                ..Default::default()
            };
            let checks = wgpu::ShaderRuntimeChecks {
                force_loop_bounding: !is_built_in,
                ..wgpu::ShaderRuntimeChecks::checked()
            };
            // SAFETY: the one check that may be off is for loops that never end. Each loop of a built-in
            // counts up to a tensor's length, which is under 2^31.
            let module = unsafe {
                device.create_shader_module_trusted(
                    wgpu::ShaderModuleDescriptor { label: None, source },
                    checks,
                )
            };
            let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label: None,
                layout: Some(&device.create_pipeline_layout(&groups)),
                module: &module,
                entry_point: None,
                compilation_options: wgpu::PipelineCompilationOptions {
                    constants,
                    zero_initialize_workgroup_memory: !is_built_in,
                },
                cache: None,
            });
            Self { pipeline, layout }
        });
        created.map_err(Error::kernel)
    }

    pub fn bind(&self, device: &wgpu::Device, views: &[View]) -> Result<wgpu::BindGroup> {
        let entries =
            (0..).zip(views).map(|(binding, View { buffer, start, len })| wgpu::BindGroupEntry {
                binding,
                resource: wgpu::BindingResource::Buffer(wgpu::BufferBinding {
                    buffer,
                    offset: *start as u64,
                    size: wgpu::BufferSize::new(*len as u64),
                }),
            });
        let descriptor = wgpu::BindGroupDescriptor {
            label: None,
            layout: &self.layout,
            entries: &Vec::from_iter(entries),
        };
        checked(device, || device.create_bind_group(&descriptor)).map_err(Error::kernel)
    }
}
