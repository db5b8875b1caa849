//! Creating a compute pipeline from a shader, and binding buffers to it.

use std::borrow::Cow;
use std::ops::Range;

use wgpu::BufferBindingType;

use super::error_scope::{capture_errors, from_wgpu};
use super::texture::Texture;
use kernelyard_core::error::{ErrorKind, Result};

/// A pipeline whose buffers are numbered in order in group 0.
#[derive(Clone)]
pub(super) struct Pipeline {
    pub raw: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
}

pub(super) enum Command {
    Launch(Launch),
    /// These copy a whole texture. Its rows are padded in the buffer.
    TextureToBuffer(Texture, wgpu::Buffer),
    BufferToTexture(wgpu::Buffer, Texture),
    TextureToTexture(Texture, Texture),
    Sequence(Vec<Command>),
}

/// What one of a shader's variables is given.
#[derive(PartialEq, Eq, Hash)]
pub(super) enum Bindable {
    Buffer(BufferRange),
    Texture(wgpu::TextureView),
    Sampler(wgpu::Sampler),
}

pub(super) fn buffer_binding(ty: BufferBindingType) -> wgpu::BindingType {
    wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None }
}

/// One dispatch, with its buffers bound.
pub(super) struct Launch {
    pub pipeline: wgpu::ComputePipeline,
    pub group: wgpu::BindGroup,
    pub workgroups: [u32; 3],
    /// In place of `workgroups`, the buffer that holds them.
    pub indirect: Option<wgpu::Buffer>,
}

/// Some of a buffer's bytes: those that hold a tensor, or those that a shader sees.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct BufferRange {
    pub buffer: wgpu::Buffer,
    pub start: usize,
    pub len: usize,
}

impl BufferRange {
    pub fn all(buffer: &wgpu::Buffer) -> Self {
        Self { buffer: buffer.clone(), start: 0, len: buffer.size() as usize }
    }

    /// These of its own bytes.
    pub fn narrowed(self, bytes: Range<usize>) -> Self {
        Self { start: self.start + bytes.start, len: bytes.len(), ..self }
    }
}

#[expect(clippy::large_enum_variant, reason = "it is only an argument")]
pub(super) enum ShaderInput<'a> {
    /// A built-in shader keeps its bounds checks, but its loops are not counted and its workgroup
    /// memory is not cleared.
    Translated {
        source: wgpu::ShaderSource<'a>,
        constants: &'a [(&'a str, f64)],
        is_built_in: bool,
    },
    /// Passed to the driver unchanged.
    Spirv { words: Vec<u32>, entry: wgpu::PassthroughShaderEntryPoint<'a> },
}

impl Pipeline {
    /// Compiles one of this crate's own shaders.
    pub fn from_wgsl(
        device: &wgpu::Device,
        wgsl: &str,
        constants: &[(&str, f64)],
        types: impl IntoIterator<Item = BufferBindingType>,
    ) -> Result<Self> {
        let source = wgpu::ShaderSource::Wgsl(wgsl.into());
        Self::new(
            device,
            ShaderInput::Translated { source, constants, is_built_in: true },
            types.into_iter().map(buffer_binding),
            None,
        )
    }

    pub fn new(
        device: &wgpu::Device,
        input: ShaderInput<'_>,
        types: impl IntoIterator<Item = wgpu::BindingType>,
        cache: Option<&wgpu::PipelineCache>,
    ) -> Result<Self> {
        let entry = |(binding, ty)| wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty,
            count: None,
        };
        let entries = Vec::from_iter((0..).zip(types).map(entry));
        let created = capture_errors(device, || {
            let layout = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
                label: None,
                entries: &entries,
            });
            let groups = wgpu::PipelineLayoutDescriptor {
                bind_group_layouts: &[Some(&layout)],
                ..Default::default()
            };
            let (module, entry_point, compilation_options) = input.load(device);
            let raw = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label: None,
                layout: Some(&device.create_pipeline_layout(&groups)),
                module: &module,
                entry_point: entry_point.as_deref(),
                compilation_options,
                cache,
            });
            Self { raw, layout }
        });
        created.map_err(|error| from_wgpu(ErrorKind::Kernel, error))
    }

    pub fn bind(&self, device: &wgpu::Device, given: &[Bindable]) -> Result<wgpu::BindGroup> {
        let entries = (0..).zip(given).map(|(binding, bindable)| {
            let resource = match bindable {
                Bindable::Buffer(BufferRange { buffer, start, len }) => {
                    let (offset, size) = (*start as u64, wgpu::BufferSize::new(*len as u64));
                    wgpu::BindingResource::Buffer(wgpu::BufferBinding { buffer, offset, size })
                }
                Bindable::Texture(view) => wgpu::BindingResource::TextureView(view),
                Bindable::Sampler(sampler) => wgpu::BindingResource::Sampler(sampler),
            };
            wgpu::BindGroupEntry { binding, resource }
        });
        let descriptor = wgpu::BindGroupDescriptor {
            label: None,
            layout: &self.layout,
            entries: &Vec::from_iter(entries),
        };
        capture_errors(device, || device.create_bind_group(&descriptor))
            .map_err(|error| from_wgpu(ErrorKind::Kernel, error))
    }
}

impl<'a> ShaderInput<'a> {
    fn load(
        self,
        device: &wgpu::Device,
    ) -> (wgpu::ShaderModule, Option<Cow<'a, str>>, wgpu::PipelineCompilationOptions<'a>) {
        match self {
            Self::Translated { source, constants, is_built_in } => {
                let checks = wgpu::ShaderRuntimeChecks {
                    force_loop_bounding: !is_built_in,
                    ..wgpu::ShaderRuntimeChecks::checked()
                };
                let descriptor = wgpu::ShaderModuleDescriptor { label: None, source };
                // SAFETY: the one check that may be off is for loops that never end. Each loop of a
                // built-in counts up to a tensor's length, which is under 2^31.
                let module = unsafe { device.create_shader_module_trusted(descriptor, checks) };
                let zero_initialize_workgroup_memory = !is_built_in;
                (
                    module,
                    None,
                    wgpu::PipelineCompilationOptions {
                        constants,
                        zero_initialize_workgroup_memory,
                    },
                )
            }
            Self::Spirv { words, entry } => {
                let name = entry.name.clone();
                let descriptor = wgpu::ShaderModuleDescriptorPassthrough {
                    spirv: Some(words.into()),
                    entry_points: vec![entry].into(),
                    ..Default::default()
                };
                // SAFETY: its bindings were numbered to match the layout, and its capabilities and
                // sizes were checked against the device's. wgpu switches on robust buffer access,
                // and every other index is clamped. The module is valid if glslang made it or
                // `spirv-val` passed it. Without `spirv-val` its author must ensure that, as the
                // manual says.
                let module = unsafe { device.create_shader_module_passthrough(descriptor) };
                (module, Some(name), Default::default())
            }
        }
    }
}
