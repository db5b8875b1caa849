//! Binding one job's arguments to a compiled kernel.

use std::sync::Arc;

use smallvec::SmallVec;

use super::batch::{Encoded, Launches, Work};
use super::blit::Blitter;
use super::error_flags::ErrorFlags;
use super::kernel_cache::Pass;
use super::memory::Memory;
use super::pipeline::BufferRange;
use kernelyard_core::data::POISON;
use kernelyard_core::device::Alignment;
use kernelyard_core::error::Result;
use kernelyard_core::kernel::{ComputeKernel, Value};
use kernelyard_core::message::Operand;
use kernelyard_shader::{Extent, PADDING, Resource, padded};

/// Every GPU can bind a buffer from a multiple of 256. A view has no padding of its own.
const ALIGNMENT: Alignment = Alignment { start: 256, len: PADDING };

pub(super) struct Run<'a> {
    pub kernel: &'a Arc<ComputeKernel>,
    pub passes: &'a [Pass],
    pub tensors: &'a [Operand],
    pub scalars: &'a [Value],
    pub trial: bool,
}

/// An argument or a scratch tensor, as it is bound.
struct BoundTensor {
    buffer: wgpu::Buffer,
    start: usize,
    len: usize,
    /// The most bytes that any pass has bound, which may reach into the padding.
    bound_len: usize,
}

impl Run<'_> {
    pub fn encode(
        &self,
        memory: &mut Memory,
        blitter: &Blitter,
        error_flags: &ErrorFlags,
    ) -> Result<Encoded> {
        let (mut before, mut launches, mut after) = <(Launches, Launches, Launches)>::default();
        let (args, mut bound) =
            (self.kernel.problem().operation().tensors(), SmallVec::<[BoundTensor; 4]>::new());
        for (position, operand @ Operand { part, host }) in self.tensors.iter().enumerate() {
            let buffer = memory.tensor(operand)?;
            let is_writable = |other| self.is_writable(other);
            if !ALIGNMENT.needs_staging(position, self.tensors, host.len(), is_writable) {
                bound.push(BoundTensor { buffer, start: part.start, len: part.len, bound_len: 0 });
                continue;
            }
            let copy = memory.temporary(part.len)?;
            before.push(blitter.copy((&buffer, part.start), (&copy, 0..part.len), memory)?);
            if !part.len.is_multiple_of(PADDING) {
                before.push(blitter.fill(&copy, part.len..padded(part.len), 0, memory)?);
            }
            if args.get(position).is_some_and(|arg| arg.access.writes()) {
                after.push(blitter.copy((&copy, 0), (&buffer, part.range()), memory)?);
            }
            bound.push(BoundTensor { buffer: copy, start: 0, len: part.len, bound_len: 0 });
        }
        for (len, zeroed) in self.kernel.scratch()? {
            let buffer = memory.temporary(len)?;
            if zeroed {
                launches.push(blitter.fill(&buffer, 0..padded(len), 0, memory)?);
            } else if self.trial {
                before.push(blitter.fill(&buffer, 0..padded(len), POISON, memory)?);
            }
            bound.push(BoundTensor { buffer, start: 0, len, bound_len: 0 });
        }

        let mut may_set_flags = false;
        for (position, limit) in self.kernel.problem().index_limits()? {
            let BoundTensor { buffer, start, len, .. } = &bound[position];
            let indices = BufferRange { buffer: buffer.clone(), start: *start, len: *len };
            launches.push(error_flags.check_indices(indices, position, limit, memory)?);
            may_set_flags = true;
        }
        self.kernel.for_each_dispatch(self.scalars, |dispatch| {
            let Pass { pipeline, bindings } = &self.passes[dispatch.pass];
            let ranges = bindings.iter().map(|binding| match &binding.resource {
                Resource::Values(values) => memory.uniform(values.pack(dispatch.frame)?),
                Resource::ErrorFlags => {
                    may_set_flags = true;
                    Ok(BufferRange::all(&error_flags.buffer))
                }
                &Resource::Buffer { position, extent } => bound[position]
                    .range(extent, memory, blitter, &mut before)
                    .map_err(|error| error.at(format!("`{}`", self.kernel.buffer_name(position)))),
            });
            let ranges = ranges.collect::<Result<_>>()?;
            launches.push(memory.launch(pipeline, ranges, dispatch.workgroups)?);
            Ok(())
        })?;

        // Zero any padding that the kernel could have written. Kernels that read whole vectors rely
        // on it.
        for (arg, BoundTensor { buffer, start, len, bound_len }) in args.iter().zip(&bound) {
            if arg.access.writes() && bound_len > len {
                launches.push(blitter.fill(buffer, start + len..start + bound_len, 0, memory)?);
            }
        }
        let work = Work::Dispatch(launches.into_iter().collect());
        let flagging_kernel = if may_set_flags { Some(self.kernel.clone()) } else { None };
        Ok(Encoded { before, work, after, flagging_kernel })
    }

    /// Even an input is bound as writable if the shader reads it atomically.
    fn is_writable(&self, argument: usize) -> bool {
        let mut bindings = self.passes.iter().flat_map(|pass| &pass.bindings);
        bindings.any(|binding| binding.is_writable() && matches!(binding.resource, Resource::Buffer { position, .. } if position == argument))
    }
}

impl BoundTensor {
    /// The range to bind: just enough to hold every element, so that `arrayLength` is right and the
    /// last vector is whole.
    fn range(
        &mut self,
        extent: Extent,
        memory: &mut Memory,
        blitter: &Blitter,
        before: &mut Launches,
    ) -> Result<BufferRange> {
        let min_size = extent.min_size();
        if self.len == 0 {
            // wgpu cannot bind an empty range, so an empty tensor gets a few zeros.
            let buffer = memory.temporary(min_size)?;
            before.push(blitter.fill(&buffer, 0..min_size, 0, memory)?);
            return Ok(BufferRange { buffer, start: 0, len: min_size });
        }
        let size = extent.covering(self.len)?;
        self.bound_len = self.bound_len.max(size);
        Ok(BufferRange { buffer: self.buffer.clone(), start: self.start, len: size })
    }
}
