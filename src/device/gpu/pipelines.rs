//! Compiled kernels, and binding a job's arguments to one.

use std::borrow::Cow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use dashmap::DashMap;

use super::batch::Encoded;
use super::checked;
use super::memory::Memory;
use crate::error::{Error, Result, panic_message};
use crate::kernel::{Binding, ComputeKernel, Fingerprint, Member, Resource, Value};
use crate::message::{Operand, POISON};

const POISON_THREADS: u32 = 256;
/// Enough to fill the largest GPU. Each thread loops over the rest.
const POISON_WORKGROUPS: u64 = 8192;

/// A device's compiled kernels. The background thread adds to them while the actor reads.
pub(super) struct Pipelines {
    device: wgpu::Device,
    /// A failure is kept too, so that it is not compiled again.
    compiled: DashMap<Fingerprint, Result<Arc<Pipeline>>>,
    poison: OnceLock<Result<wgpu::ComputePipeline>>,
}

pub(super) struct Pipeline {
    handle: wgpu::ComputePipeline,
    groups: Vec<Group>,
    pub compile_time: Duration,
}

struct Group {
    index: u32,
    layout: wgpu::BindGroupLayout,
    bindings: Vec<Binding>,
}

impl Pipelines {
    pub fn new(device: wgpu::Device) -> Self {
        Self { device, compiled: DashMap::new(), poison: OnceLock::new() }
    }

    /// The compiled kernel, from the cache or compiled on this thread.
    pub fn get(&self, kernel: &ComputeKernel) -> Result<Arc<Pipeline>> {
        if let Some(known) = self.compiled.get(&kernel.fingerprint) {
            return known.clone();
        }
        let compiled = catch_unwind(AssertUnwindSafe(|| self.compile(kernel)))
            .unwrap_or_else(|panic| Err(Error::kernel(panic_message(&*panic))))
            .map(Arc::new)
            .map_err(|error| error.at(format!("{kernel} does not compile")));
        self.compiled.insert(kernel.fingerprint, compiled.clone());
        compiled
    }

    pub fn poison(&self, buffer: &wgpu::Buffer) -> Result<Encoded> {
        let constants = [("POISON", POISON.into()), ("THREADS", POISON_THREADS.into())];
        let source = wgpu::ShaderSource::Wgsl(include_str!("poison.wgsl").into());
        let pipeline = self.poison.get_or_init(|| self.create(source, &constants)).clone()?;
        let group =
            bind_group(&self.device, &pipeline.get_bind_group_layout(0), &[(0, buffer.clone())])?;
        let workgroups = (buffer.size() / 4).div_ceil(POISON_THREADS.into()).min(POISON_WORKGROUPS);
        Ok(Encoded::Dispatch {
            pipeline,
            groups: vec![(0, group)],
            workgroups: [workgroups as u32, 1, 1],
        })
    }

    fn compile(&self, kernel: &ComputeKernel) -> Result<Pipeline> {
        let started = Instant::now();
        let shader = kernel.shader()?;
        let constants: Vec<_> =
            shader.overrides.iter().map(|(name, value)| (name.as_str(), *value)).collect();
        let handle =
            self.create(wgpu::ShaderSource::Naga(Cow::Owned(shader.module)), &constants)?;

        let mut groups: Vec<Group> = Vec::new();
        for binding in shader.bindings {
            let index = binding.group;
            match groups.iter_mut().find(|group| group.index == index) {
                Some(group) => group.bindings.push(binding),
                None => groups.push(Group {
                    index,
                    layout: handle.get_bind_group_layout(index),
                    bindings: vec![binding],
                }),
            }
        }
        Ok(Pipeline { handle, groups, compile_time: started.elapsed() })
    }

    fn create(
        &self,
        source: wgpu::ShaderSource<'_>,
        constants: &[(&str, f64)],
    ) -> Result<wgpu::ComputePipeline> {
        let created = checked(&self.device, || {
            let module = self
                .device
                .create_shader_module(wgpu::ShaderModuleDescriptor { label: None, source });
            self.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label: None,
                layout: None,
                module: &module,
                entry_point: None,
                compilation_options: wgpu::PipelineCompilationOptions {
                    constants,
                    ..Default::default()
                },
                cache: None,
            })
        });
        created.map_err(Error::kernel)
    }
}

impl Pipeline {
    pub fn bind(
        &self,
        kernel: &ComputeKernel,
        tensors: &[Operand],
        scalars: &[Value],
        memory: &mut Memory,
    ) -> Result<Encoded> {
        let mut groups = Vec::with_capacity(self.groups.len());
        for group in &self.groups {
            let mut buffers = Vec::with_capacity(group.bindings.len());
            for binding in &group.bindings {
                let buffer = match &binding.resource {
                    Resource::Tensor(position) => memory.tensor(&tensors[*position])?,
                    Resource::Uniform { size, members } => {
                        memory.uniform(pack(*size, members, kernel, scalars)?)?
                    }
                };
                buffers.push((binding.index, buffer));
            }
            groups.push((group.index, bind_group(&memory.device, &group.layout, &buffers)?));
        }
        Ok(Encoded::Dispatch {
            pipeline: self.handle.clone(),
            groups,
            workgroups: kernel.workgroups(),
        })
    }
}

/// A uniform's bytes for one job.
fn pack(
    size: usize,
    members: &[Member],
    kernel: &ComputeKernel,
    scalars: &[Value],
) -> Result<Vec<u8>> {
    let mut bytes = vec![0; size];
    for Member { name, offset, dtype } in members {
        let value = kernel.value(name, scalars).ok_or_else(|| Error::kernel("it has no value"));
        let word = match value.and_then(|value| value.cast(*dtype)) {
            Ok(Value::Float(number)) => (number as f32).to_bits(),
            Ok(whole) => whole.as_i64().unwrap_or_default() as u32,
            Err(error) => return Err(Error::kernel(error).at(format!("the uniform `{name}`"))),
        };
        bytes[*offset..][..4].copy_from_slice(&word.to_le_bytes());
    }
    Ok(bytes)
}

fn bind_group(
    device: &wgpu::Device,
    layout: &wgpu::BindGroupLayout,
    buffers: &[(u32, wgpu::Buffer)],
) -> Result<wgpu::BindGroup> {
    let entries: Vec<_> = buffers
        .iter()
        .map(|(binding, buffer)| wgpu::BindGroupEntry {
            binding: *binding,
            resource: buffer.as_entire_binding(),
        })
        .collect();
    let descriptor = wgpu::BindGroupDescriptor { label: None, layout, entries: &entries };
    checked(device, || device.create_bind_group(&descriptor)).map_err(Error::kernel)
}
