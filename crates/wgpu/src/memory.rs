//! A GPU's buffers, and the bind groups made of them.

use std::ops::Range;

use foldhash::HashMap;
use smallvec::{SmallVec, smallvec};
use wgpu::{BufferBindingType, BufferUsages};

use super::application::buffer_of;
use super::blit::{Blitter, words_of};
use super::error_scope::allocate;
use super::gpu::Ownership;
use super::pipeline::{Bindable, BufferRange, Command, Launch, Pipeline};
use super::texture::{self, Texture, Textures};
use super::texture_copy::TextureCopier;
use kernelyard_core::device::{Allocator, Buffers};
use kernelyard_core::error::{Error, Result};
use kernelyard_core::shared::Region;
use kernelyard_shader::{Argument, Arguments, Encoder, TOO_MANY_WORKGROUPS, TextureSpec};

/// How many uniform buffers are cached. A scalar that changes with every job would otherwise pile
/// them up.
const MAX_UNIFORMS: usize = 1024;
const MAX_BIND_GROUPS: usize = 8192;

/// Every GPU can bind a buffer from a multiple of this.
const ALIGNMENT: usize = 256;

pub(super) const STORAGE: BufferUsages =
    BufferUsages::STORAGE.union(BufferUsages::COPY_SRC).union(BufferUsages::COPY_DST);

/// What else the application may want of a tensor's buffer.
const FOR_DRAWING: BufferUsages = BufferUsages::VERTEX
    .union(BufferUsages::INDEX)
    .union(BufferUsages::INDIRECT)
    .union(BufferUsages::UNIFORM);

pub(super) type Memory = Buffers<Binder>;

/// What holds a tensor.
#[derive(Clone)]
pub(super) enum Storage {
    Buffer(BufferRange),
    Texture(Texture),
}

impl Storage {
    pub fn len(&self) -> usize {
        match self {
            Self::Buffer(range) => range.len,
            Self::Texture(texture) => texture.row() * texture.rows(),
        }
    }

    pub fn into_buffer(self) -> Result<BufferRange> {
        match self {
            Self::Buffer(range) => Ok(range),
            Self::Texture(_) => Err(mixed_use()),
        }
    }
}

fn mixed_use() -> Error {
    Error::kernel("a tensor cannot be both a texture and a buffer in one kernel")
}

/// Allocates buffers, and binds them to pipelines.
pub(super) struct Binder {
    pub device: wgpu::Device,
    queue: wgpu::Queue,
    /// That of tensors' buffers.
    usage: BufferUsages,
    alignment: usize,
    blitter: Blitter,
    textures: Textures,
    pub texture_copier: TextureCopier,
    error_flags: wgpu::Buffer,
    /// The pipeline that checks the counts of indirect dispatches, and the buffer that it puts them in.
    indirect: Option<(Pipeline, wgpu::Buffer)>,
    /// Keyed by their contents, and never written again.
    uniforms: HashMap<Vec<u8>, wgpu::Buffer>,
    /// Bind groups keep their buffers alive, so this is cleared whenever a buffer is dropped.
    pub bind_groups: HashMap<(wgpu::BindGroupLayout, SmallVec<[Bindable; 4]>), wgpu::BindGroup>,
}

impl Binder {
    pub fn new(
        device: wgpu::Device,
        queue: wgpu::Queue,
        error_flags: wgpu::Buffer,
        ownership: Ownership,
    ) -> Result<Self> {
        let (usage, alignment) = match ownership {
            Ownership::Runtime => (STORAGE, ALIGNMENT),
            Ownership::Application => {
                let alignment = device.limits().min_storage_buffer_offset_alignment;
                (STORAGE | FOR_DRAWING, alignment as usize)
            }
        };
        let (blitter, (textures, texture_copier, indirect, uniforms, bind_groups)) =
            (Blitter::new(&device)?, Default::default());
        Ok(Self {
            textures,
            texture_copier,
            device,
            queue,
            usage,
            alignment,
            blitter,
            error_flags,
            indirect,
            uniforms,
            bind_groups,
        })
    }

    /// It uses a cached bind group if there is one.
    fn launch(
        &mut self,
        pipeline: &Pipeline,
        arguments: Arguments<Storage>,
        workgroups: [u32; 3],
    ) -> Result<Launch> {
        let given = arguments.into_iter().map(|argument| {
            Ok(match argument {
                Argument::Buffer { buffer, bytes, .. } => {
                    Bindable::Buffer(buffer.into_buffer()?.narrowed(bytes))
                }
                Argument::Values(contents) => Bindable::Buffer(self.uniform(contents.into_vec())?),
                Argument::ErrorFlags => Bindable::Buffer(BufferRange::all(&self.error_flags)),
                Argument::Texture(Storage::Texture(texture)) => Bindable::Texture(texture.view),
                Argument::Texture(Storage::Buffer(_)) => return Err(mixed_use()),
                Argument::Sampler(it) => Bindable::Sampler(self.textures.sampler(&self.device, it)),
            })
        });
        let key = (pipeline.layout.clone(), given.collect::<Result<_>>()?);
        let launch =
            |group| Launch { pipeline: pipeline.raw.clone(), group, workgroups, indirect: None };
        if let Some(group) = self.bind_groups.get(&key) {
            return Ok(launch(group.clone()));
        }
        if self.bind_groups.len() == MAX_BIND_GROUPS {
            self.bind_groups.clear();
        }
        let group = pipeline.bind(&self.device, &key.1)?;
        self.bind_groups.insert(key, group.clone());
        Ok(launch(group))
    }

    fn indirect(&mut self) -> Result<(Pipeline, wgpu::Buffer)> {
        if let Some(known) = &self.indirect {
            return Ok(known.clone());
        }
        let max = self.device.limits().max_compute_workgroups_per_dimension;
        let constants = [("MAX_WORKGROUPS", max.into()), ("FLAG", TOO_MANY_WORKGROUPS.into())];
        let types = [false, false, true].map(|read_only| BufferBindingType::Storage { read_only });
        let source = include_str!("indirect.wgsl");
        let pipeline = Pipeline::from_wgsl(&self.device, source, &constants, types)?;
        let usage = BufferUsages::STORAGE | BufferUsages::INDIRECT;
        let buffer = allocate(&self.device, size_of::<[u32; 4]>() as u64, usage, false)?;
        Ok(self.indirect.insert((pipeline, buffer)).clone())
    }

    /// A read-only buffer with these contents.
    fn uniform(&mut self, contents: Vec<u8>) -> Result<BufferRange> {
        if let Some(buffer) = self.uniforms.get(&contents) {
            return Ok(BufferRange::all(buffer));
        }
        if self.uniforms.len() == MAX_UNIFORMS {
            self.uniforms.clear();
            self.bind_groups.clear();
        }
        let usage = BufferUsages::UNIFORM | BufferUsages::STORAGE | BufferUsages::COPY_DST;
        let buffer = allocate(&self.device, contents.len() as u64, usage, false)?;
        self.queue.write_buffer(&buffer, 0, &contents);
        Ok(BufferRange::all(self.uniforms.entry(contents).or_insert(buffer)))
    }
}

impl Allocator for Binder {
    type Buffer = Storage;

    const ZEROES: bool = true;

    fn allocate(&mut self, size: u64) -> Result<Storage> {
        let buffer = allocate(&self.device, size, self.usage, false)?;
        Ok(Storage::Buffer(BufferRange { buffer, start: 0, len: size as usize }))
    }

    fn import(&mut self, region: &Region) -> Result<Storage> {
        if let Some(raw) = region.resource.as_ref().and_then(|it| it.handle.downcast_ref()) {
            let dimension = texture::dimension_of(raw);
            return Texture::new(&self.device, raw.clone(), dimension).map(Storage::Texture);
        }
        let (buffer, start) = (buffer_of(region)?.clone(), region.address);
        let len = region.len.next_multiple_of(wgpu::COPY_BUFFER_ALIGNMENT as usize);
        Ok(Storage::Buffer(BufferRange { buffer, start, len }))
    }

    fn forget_buffers(&mut self) {
        self.bind_groups.clear();
    }

    /// wgpu gives memory back when it is next polled.
    fn reclaim(&mut self) {
        let _ = self.device.poll(wgpu::PollType::Poll);
    }
}

impl Encoder for Binder {
    type Pipeline = Pipeline;
    type Command = Command;

    fn checks_bounds(_: &Pipeline) -> bool {
        true
    }

    fn alignment(&self, _: Option<&Self::Pipeline>) -> usize {
        self.alignment
    }

    fn fill(&mut self, buffer: &Storage, bytes: Range<usize>, word: u32) -> Result<Command> {
        let (pipeline, arguments, workgroups) = self.blitter.fill(buffer, bytes, word);
        self.dispatch(&pipeline, arguments, workgroups)
    }

    fn copy(&mut self, from: (&Storage, usize), to: (&Storage, Range<usize>)) -> Result<Command> {
        match (from.0, to.0) {
            (Storage::Buffer(_), Storage::Buffer(_)) => {
                let (pipeline, arguments, workgroups) = self.blitter.copy(from, to);
                self.dispatch(&pipeline, arguments, workgroups)
            }
            _ if to.1.is_empty() => Ok(Command::Sequence(Vec::new())),
            (Storage::Texture(it), _) | (_, Storage::Texture(it)) => self.copy_texels(it, from, to),
        }
    }

    fn dispatch(
        &mut self,
        pipeline: &Pipeline,
        arguments: Arguments<Storage>,
        workgroups: [u32; 3],
    ) -> Result<Command> {
        self.launch(pipeline, arguments, workgroups).map(Command::Launch)
    }

    fn dispatch_indirect(
        &mut self,
        pipeline: &Pipeline,
        arguments: Arguments<Storage>,
        counts: Argument<Storage>,
    ) -> Result<[Command; 2]> {
        let (check, checked) = self.indirect()?;
        let target = words_of(&Storage::Buffer(BufferRange::all(&checked)));
        let check = self.launch(&check, smallvec![target, Argument::ErrorFlags, counts], [1; 3])?;
        let launch =
            Launch { indirect: Some(checked), ..self.launch(pipeline, arguments, [0; 3])? };
        Ok([check, launch].map(Command::Launch))
    }

    fn texture(
        &mut self,
        spec: &TextureSpec,
        position: usize,
        own: Option<&Storage>,
    ) -> Result<(Storage, bool)> {
        if let Some(own @ Storage::Texture(texture)) = own
            && texture.fits(spec)?
        {
            return Ok((own.clone(), false));
        }
        if self.textures.trim() {
            self.bind_groups.clear();
        }
        Ok((Storage::Texture(self.textures.temporary(&self.device, spec, position)?), true))
    }
}
