//! Binding one job's arguments to a compiled kernel, which gives the commands that run it.

use std::ops::Range;
use std::sync::Arc;

use kernelyard_core::data::POISON;
use kernelyard_core::device::{Alignment, Allocator, Buffers};
use kernelyard_core::error::{Error, Result};
use kernelyard_core::kernel::library::PreparedCall;
use kernelyard_core::kernel::texture::Sampler;
use kernelyard_core::kernel::{Access, ComputeKernel, Dispatch, Member, Scalars, Value};
use kernelyard_core::message::{Operand, Order};
use smallvec::{SmallVec, smallvec};

use super::bind::{Extent, PADDING, Resource, padded};
use super::compiled::{Compiled, Pass};
use super::error_flags::{self, WORDS};
use super::texture::TextureSpec;

/// What makes a back end's commands.
pub trait Encoder: Allocator {
    type Pipeline;
    type Command;

    /// Whether a kernel can reach only the bytes that are bound, so that shared memory needs padding
    /// only if a shader's elements extend past its end.
    fn checks_bounds(pipeline: &Self::Pipeline) -> bool;

    /// A kernel can be given a buffer's bytes from any multiple of this. It is given the kernel's
    /// pipeline, or none for a library's call.
    fn alignment(&self, pipeline: Option<&Self::Pipeline>) -> usize;

    /// Fills `bytes` with a repeating word. Unless that is 0, they are whole words.
    fn fill(
        &mut self,
        buffer: &Self::Buffer,
        bytes: Range<usize>,
        word: u32,
    ) -> Result<Self::Command>;

    /// Fills a range of one buffer with the bytes of another, from some offset on.
    fn copy(
        &mut self,
        from: (&Self::Buffer, usize),
        to: (&Self::Buffer, Range<usize>),
    ) -> Result<Self::Command>;

    fn dispatch(
        &mut self,
        pipeline: &Self::Pipeline,
        arguments: Arguments<Self::Buffer>,
        workgroups: [u32; 3],
    ) -> Result<Self::Command>;

    /// A command that reads the workgroups from the first words of `counts`, and one that dispatches
    /// them. The first sets the error flags if there are too many.
    fn dispatch_indirect(
        &mut self,
        _: &Self::Pipeline,
        _: Arguments<Self::Buffer>,
        _counts: Argument<Self::Buffer>,
    ) -> Result<[Self::Command; 2]> {
        Err(Error::kernel("this device has no indirect dispatch"))
    }

    /// The texture to bind for the tensor at a position, and whether that is a temporary. It is the
    /// tensor's own memory, if that is given and is such a texture.
    fn texture(
        &mut self,
        _: &TextureSpec,
        _position: usize,
        _own: Option<&Self::Buffer>,
    ) -> Result<(Self::Buffer, bool)> {
        Err(Error::kernel("this device has no textures"))
    }

    /// Calls one of the device's libraries, given the memory of each argument and scratch tensor, and
    /// the values that only a job knows.
    fn call(
        &mut self,
        _: &PreparedCall,
        _: impl Iterator<Item = (Self::Buffer, Range<usize>)>,
        _: Vec<Value>,
    ) -> Result<Self::Command> {
        Err(Error::kernel("this device has no libraries"))
    }
}

/// What one of a shader's variables is given.
pub enum Argument<B> {
    Buffer { buffer: B, bytes: Range<usize>, extent: Extent },
    Texture(B),
    Sampler(Sampler),
    Values(Bytes),
    ErrorFlags,
}

/// A number needs no allocation.
pub type Bytes = SmallVec<[u8; 8]>;
pub type Arguments<B> = SmallVec<[Argument<B>; 12]>;
pub type Commands<C> = SmallVec<[C; 1]>;

/// The commands of a run. Only its `work` is timed.
pub struct EncodedRun<C> {
    pub before: Commands<C>,
    pub work: Arc<[C]>,
    pub after: Commands<C>,
    pub may_set_flags: bool,
}

pub struct Run<'a> {
    pub kernel: &'a Arc<ComputeKernel>,
    pub tensors: &'a [Operand],
    pub scalars: &'a Scalars,
    pub purpose: Purpose,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Job,
    /// Its scratch tensors start as poison.
    Comparison,
    /// Its results are dropped, so an output that it gets a copy of is copied neither way.
    Timing,
}

impl Purpose {
    pub fn of(order: &Order) -> Self {
        match (order.trial, order.is_only_timed) {
            (false, _) => Self::Job,
            (true, false) => Self::Comparison,
            (true, true) => Self::Timing,
        }
    }
}

/// An argument or a scratch tensor, as it is bound.
#[derive(Clone)]
struct BoundTensor<B> {
    buffer: B,
    start: usize,
    len: usize,
    /// The most bytes that any pass has bound, which may reach into the padding.
    bound_len: usize,
}

/// A kernel's dispatches with some scalars, before any buffer is bound.
pub(super) struct Dispatches(pub Vec<Evaluated>);

pub(super) struct Evaluated {
    pass: usize,
    workgroups: [u32; 3],
    indirect: Option<usize>,
    swapped: Option<[usize; 2]>,
    copied_back: Option<[usize; 2]>,
    /// The bytes of each binding that takes values.
    values: Vec<Bytes>,
}

impl Evaluated {
    /// The tensor that takes the place of the one at a position.
    fn place(&self, position: usize) -> usize {
        match self.swapped {
            Some([first, second]) if position == first => second,
            Some([first, second]) if position == second => first,
            _ => position,
        }
    }
}

impl Dispatches {
    pub fn of<P>(
        kernel: &ComputeKernel,
        compiled: &Compiled<P>,
        scalars: &Scalars,
    ) -> Result<Self> {
        let mut all = Vec::new();
        kernel.for_each_dispatch(scalars, |dispatch| {
            let Dispatch { pass, workgroups, indirect, swapped, copied_back, frame } = dispatch;
            let values =
                compiled.passes[pass].bindings.iter().filter_map(|it| match &it.resource {
                    Resource::Values(values) => Some(values.pack(frame)),
                    _ => None,
                });
            let values = values.collect::<Result<_>>()?;
            all.push(Evaluated { pass, workgroups, indirect, swapped, copied_back, values });
            Ok(())
        })?;
        Ok(Self(all))
    }
}

impl Run<'_> {
    pub(super) fn encode<E: Encoder>(
        &self,
        compiled: &Compiled<E::Pipeline>,
        dispatches: &Dispatches,
        memory: &mut Buffers<E>,
    ) -> Result<EncodedRun<E::Command>> {
        let [mut before, mut work, mut after] = [(); 3].map(|()| Commands::new());
        let args = self.kernel.problem().operation().tensors();
        let mut bound = SmallVec::<[BoundTensor<E::Buffer>; 12]>::new();
        let is_opaque = self.kernel.library_call.is_some() || !compiled.members.is_empty();
        let pipeline = compiled.passes.first().filter(|_| !is_opaque).map(|pass| &pass.pipeline);
        let has_textures = compiled.has_textures();
        let texture_spec = |position: usize, len: usize| {
            if !has_textures {
                return Ok(None);
            }
            let is_role =
                |role| role == position || dispatches.0.iter().any(|it| it.place(role) == position);
            TextureSpec::of(self.kernel, &compiled.passes, (position, len), is_role)
        };
        // A view has no padding of its own.
        let alignment = Alignment { start: memory.allocator.alignment(pipeline), len: PADDING };
        for (position, operand @ Operand { part, host }) in self.tensors.iter().enumerate() {
            let uses = self.tensors.iter().filter(|other| other.part.tensor == part.tensor);
            let is_overwritten = operand.is_whole()
                && part.len == padded(part.len)
                && self.kernel.overwrites(position)
                && uses.count() == 1;
            let buffer =
                if is_overwritten { memory.overwritten(operand) } else { memory.tensor(operand) }?;
            let is_writable = |other: usize| {
                is_writable(&compiled.passes, other)
                    || ((is_opaque || has_textures)
                        && args.get(other).is_some_and(|it| it.access.writes()))
            };
            let named = |error: Error| error.at(format!("`{}`", self.kernel.buffer_name(position)));
            let format = host.gpu_region().and_then(|it| it.resource.as_ref()?.format);
            if let Some(given) = format
                && let Some(wanted) = args[position].format.filter(|&wanted| wanted != given)
            {
                let (given, wanted) = (given.name, wanted.name);
                return Err(named(Error::call(format!(
                    "the texture is {given}, and not {wanted}"
                ))));
            }
            let is_staged =
                alignment.needs_staging(position, self.tensors, host.len(), is_writable);
            let mut stage = |encoder: &mut E, copy: &E::Buffer| {
                let access = args.get(position).map_or(Access::Read, |arg| arg.access);
                if access.reads() || self.purpose != Purpose::Timing {
                    before.push(encoder.copy((&buffer, part.start), (copy, 0..part.len))?);
                }
                if access.writes() && self.purpose != Purpose::Timing {
                    after.push(encoder.copy((copy, 0), (&buffer, part.range())).map_err(named)?);
                }
                Ok::<_, Error>(())
            };
            if let Some(spec) = texture_spec(position, part.len).map_err(named)? {
                let own = if operand.is_whole() && !is_staged { Some(&buffer) } else { None };
                let (texture, is_temporary) =
                    memory.allocator.texture(&spec, position, own).map_err(named)?;
                if is_temporary && part.len > 0 {
                    stage(&mut memory.allocator, &texture)?;
                }
                bound.push(BoundTensor { buffer: texture, start: 0, len: part.len, bound_len: 0 });
                continue;
            }
            let is_rejected = |region| {
                let is_exact = pipeline.is_some_and(E::checks_bounds)
                    && dispatches.0.iter().all(|it| it.swapped.is_none())
                    && !binds_padding(&compiled.passes, position, part.len);
                let len = if is_exact { 1 } else { PADDING };
                // One object cannot be bound both read-only and writable.
                let is_taken = |(other, it): (usize, &Operand)| {
                    host.shares_resource(&it.host) && is_writable(other) && !is_writable(position)
                };
                format.is_some()
                    || Alignment { len, ..alignment }.rejects(Some(region), *part)
                    || self.tensors.iter().enumerate().any(is_taken)
            };
            if !is_staged && !host.gpu_region().is_some_and(is_rejected) {
                bound.push(BoundTensor { buffer, start: part.start, len: part.len, bound_len: 0 });
                continue;
            }
            let (copy, encoder) = (memory.temporary(part.len)?, &mut memory.allocator);
            stage(encoder, &copy)?;
            if !part.len.is_multiple_of(PADDING) {
                before.push(encoder.fill(&copy, part.len..padded(part.len), 0)?);
            }
            bound.push(BoundTensor { buffer: copy, start: 0, len: part.len, bound_len: 0 });
        }
        let is_poisoned = self.purpose == Purpose::Comparison;
        for (len, zeroed) in self.kernel.scratch()? {
            let mut buffer = memory.temporary(len)?;
            if zeroed {
                work.push(memory.allocator.fill(&buffer, 0..padded(len), 0)?);
            } else if is_poisoned {
                before.push(memory.allocator.fill(&buffer, 0..padded(len), POISON)?);
            }
            if let Some(spec) = texture_spec(bound.len(), len)? {
                let (texture, _) = memory.allocator.texture(&spec, bound.len(), None)?;
                if (zeroed || is_poisoned) && len > 0 {
                    let commands = if zeroed { &mut work } else { &mut before };
                    commands.push(memory.allocator.copy((&buffer, 0), (&texture, 0..len))?);
                }
                buffer = texture;
            }
            bound.push(BoundTensor { buffer, start: 0, len, bound_len: 0 });
        }

        let mut launches = Launches { memory, before, work, may_set_flags: false };
        launches.add(self.kernel, compiled, self.scalars, dispatches, &mut bound)?;
        let Launches { before, work, may_set_flags, .. } = launches;
        Ok(EncodedRun { before, work: work.into_iter().collect(), after, may_set_flags })
    }
}

/// The commands of a run, once its buffers are bound.
struct Launches<'a, E: Encoder> {
    memory: &'a mut Buffers<E>,
    before: Commands<E::Command>,
    work: Commands<E::Command>,
    may_set_flags: bool,
}

impl<E: Encoder> Launches<'_, E> {
    fn add(
        &mut self,
        kernel: &ComputeKernel,
        Compiled { passes, index_check, members }: &Compiled<E::Pipeline>,
        scalars: &Scalars,
        dispatches: &Dispatches,
        bound: &mut [BoundTensor<E::Buffer>],
    ) -> Result<()> {
        for (member, compiled) in kernel.members_with(scalars).zip(members) {
            let (Member { kernel, buffers, scratch }, scalars) = member?;
            let positions = buffers.iter().copied().chain(scratch.clone().map(Some));
            let mut own = Vec::from_iter(positions.map(|position| match position {
                Some(position) => bound[position].clone(),
                None => BoundTensor { len: 0, ..bound[0].clone() },
            }));
            let dispatches = Dispatches::of(kernel, compiled, &scalars)?;
            self.add(kernel, compiled, &scalars, &dispatches, &mut own)?;
        }

        let Self { memory, before, work, may_set_flags } = self;
        let args = kernel.problem().operation().tensors();
        if let Some(check) = index_check {
            for (position, limit) in kernel.problem().index_limits()? {
                let (indices, dtype) = (&bound[position], kernel.problem().dtype(&args[position]));
                let arguments = smallvec![
                    Argument::ErrorFlags,
                    Argument::Values(error_flags::rule(position, limit, dtype).into()),
                    indices.first(indices.len, WORDS),
                ];
                let workgroups = error_flags::workgroups(indices.len);
                work.push(memory.allocator.dispatch(&check.pipeline, arguments, workgroups)?);
                *may_set_flags = true;
            }
        }
        if let Some(call) = &kernel.library_call {
            let tensors = bound.iter().map(|it| (it.buffer.clone(), it.start..it.start + it.len));
            work.push(memory.allocator.call(call, tensors, kernel.library_values(scalars)?)?);
        }
        for dispatch in &dispatches.0 {
            let Pass { pipeline, bindings } = &passes[dispatch.pass];
            if let Some(pair) = dispatch.swapped.or(dispatch.copied_back)
                && bound[pair[0]].len != bound[pair[1]].len
            {
                let name = kernel.buffer_name(pair[0]);
                return Err(Error::kernel(format!("`{name}` is swapped with one of another size")));
            }
            let mut values = dispatch.values.iter().cloned();
            let mut arguments = Arguments::with_capacity(bindings.len());
            let given = bindings.iter().map(|binding| match &binding.resource {
                Resource::Values(_) => Ok(Argument::Values(values.next().unwrap_or_default())),
                &Resource::Texture { position, .. } => {
                    Ok(Argument::Texture(bound[dispatch.place(position)].buffer.clone()))
                }
                &Resource::Sampler(sampler) => Ok(Argument::Sampler(sampler)),
                Resource::ErrorFlags => {
                    *may_set_flags = true;
                    Ok(Argument::ErrorFlags)
                }
                &Resource::Buffer { position, extent } => bound[dispatch.place(position)]
                    .bind(extent, memory, before)
                    .map_err(|error| error.at(format!("`{}`", kernel.buffer_name(position)))),
            });
            for argument in given {
                arguments.push(argument?);
            }
            match dispatch.indirect.map(|position| &bound[dispatch.place(position)]) {
                None => work.push(memory.allocator.dispatch(
                    pipeline,
                    arguments,
                    dispatch.workgroups,
                )?),
                Some(counts) if counts.len < size_of::<u32>() => {
                    return Err(Error::kernel("the tensor of an `indirect` holds no count"));
                }
                Some(counts) => {
                    let counts = counts.first(counts.len.min(size_of::<[u32; 3]>()) / 4 * 4, WORDS);
                    work.extend(memory.allocator.dispatch_indirect(pipeline, arguments, counts)?);
                    *may_set_flags = true;
                }
            }
            if let Some([to, from]) = dispatch.copied_back.map(|pair| pair.map(|it| &bound[it])) {
                let bytes = to.start..to.start + to.len;
                if !bytes.is_empty() {
                    work.push(
                        memory.allocator.copy((&from.buffer, from.start), (&to.buffer, bytes))?,
                    );
                }
            }
        }

        // Zero any padding that the kernel could have written. Kernels that read whole vectors rely
        // on it.
        for (arg, BoundTensor { buffer, start, len, bound_len }) in args.iter().zip(&*bound) {
            if arg.access.writes() && bound_len > len {
                work.push(memory.allocator.fill(buffer, start + len..start + bound_len, 0)?);
            }
        }
        Ok(())
    }
}

/// Even an input is bound as writable if the shader reads it atomically.
fn is_writable<P>(passes: &[Pass<P>], argument: usize) -> bool {
    let mut bindings = passes.iter().flat_map(|pass| &pass.bindings);
    bindings.any(|binding| binding.is_writable() && binding.position() == Some(argument))
}

/// Whether any pass is given more than the `len` bytes of an argument.
fn binds_padding<P>(passes: &[Pass<P>], argument: usize, len: usize) -> bool {
    passes.iter().flat_map(|pass| &pass.bindings).any(|binding| match binding.resource {
        Resource::Buffer { position, extent } if position == argument => {
            extent.covering(len).ok() != Some(len)
        }
        _ => false,
    })
}

impl<B: Clone> BoundTensor<B> {
    /// Binds just enough to hold every element, so that `arrayLength` is right and the last vector
    /// is whole.
    fn bind<E: Encoder<Buffer = B>>(
        &mut self,
        extent: Extent,
        memory: &mut Buffers<E>,
        before: &mut Commands<E::Command>,
    ) -> Result<Argument<B>> {
        if self.len == 0 {
            // A shader clamps its indices to the last element, so an empty tensor gets a few zeros.
            let bytes = 0..extent.min_size();
            let buffer = memory.temporary(bytes.len())?;
            before.push(memory.allocator.fill(&buffer, bytes.clone(), 0)?);
            return Ok(Argument::Buffer { buffer, bytes, extent });
        }
        let size = extent.covering(self.len)?;
        self.bound_len = self.bound_len.max(size);
        Ok(self.first(size, extent))
    }

    fn first(&self, size: usize, extent: Extent) -> Argument<B> {
        let bytes = self.start..self.start + size;
        Argument::Buffer { buffer: self.buffer.clone(), bytes, extent }
    }
}
