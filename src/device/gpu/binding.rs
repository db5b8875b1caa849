//! Binding one job's arguments to a compiled kernel.

use std::sync::Arc;

use smallvec::SmallVec;

use super::alarm::Alarm;
use super::batch::{Encoded, Launches, Work};
use super::bytes::Mover;
use super::memory::Memory;
use super::pipelines::Pass;
use super::stage::View;
use crate::error::Result;
use crate::kernel::data::POISON;
use crate::kernel::{ComputeKernel, Extent, PADDING, Resource, Value, padded};
use crate::message::Operand;

/// Every GPU can bind a buffer from a multiple of this.
const ALIGNMENT: usize = 256;

pub(super) struct Run<'a> {
    pub kernel: &'a Arc<ComputeKernel>,
    pub passes: &'a [Pass],
    pub tensors: &'a [Operand],
    pub scalars: &'a [Value],
    pub trial: bool,
}

/// An argument or a scratch tensor, as it is bound.
struct Slot {
    buffer: wgpu::Buffer,
    start: usize,
    len: usize,
    /// How far into it any pass can see.
    seen: usize,
}

impl Run<'_> {
    pub fn encode(&self, memory: &mut Memory, mover: &Mover, alarm: &Alarm) -> Result<Encoded> {
        let (mut before, mut launches, mut after) = <(Launches, Launches, Launches)>::default();
        let (args, mut slots) =
            (self.kernel.problem().operation().tensors(), SmallVec::<[Slot; 4]>::new());
        for (position, operand @ Operand { part, .. }) in self.tensors.iter().enumerate() {
            let buffer = memory.tensor(operand)?;
            if self.binds_in_place(position) {
                slots.push(Slot { buffer, start: part.start, len: part.len, seen: 0 });
                continue;
            }
            let copy = memory.temporary(part.len)?;
            before.push(mover.copy((&buffer, part.start), (&copy, 0..part.len), memory)?);
            if !part.len.is_multiple_of(PADDING) {
                before.push(mover.fill(&copy, part.len..padded(part.len), 0, memory)?);
            }
            if args.get(position).is_some_and(|arg| arg.access.writes()) {
                after.push(mover.copy((&copy, 0), (&buffer, part.range()), memory)?);
            }
            slots.push(Slot { buffer: copy, start: 0, len: part.len, seen: 0 });
        }
        for (len, zeroed) in self.kernel.scratch()? {
            let buffer = memory.temporary(len)?;
            if zeroed {
                launches.push(mover.fill(&buffer, 0..padded(len), 0, memory)?);
            } else if self.trial {
                before.push(mover.fill(&buffer, 0..padded(len), POISON, memory)?);
            }
            slots.push(Slot { buffer, start: 0, len, seen: 0 });
        }

        let mut has_alarm = false;
        for (position, limit) in self.kernel.problem().index_limits()? {
            let Slot { buffer, start, len, .. } = &slots[position];
            let indices = View { buffer: buffer.clone(), start: *start, len: *len };
            launches.push(alarm.check_indices(indices, position, limit, memory)?);
            has_alarm = true;
        }
        self.kernel.for_each_dispatch(self.scalars, |dispatch| {
            let Pass { stage, bindings } = &self.passes[dispatch.pass];
            let views = bindings.iter().map(|binding| match &binding.resource {
                Resource::Values(values) => memory.values(values.pack(dispatch.frame)?),
                Resource::Alarm => {
                    has_alarm = true;
                    Ok(View::all(&alarm.buffer))
                }
                &Resource::Buffer { position, extent } => slots[position]
                    .view(extent, memory, mover, &mut before)
                    .map_err(|error| error.at(format!("`{}`", self.kernel.buffer_name(position)))),
            });
            let views = views.collect::<Result<_>>()?;
            launches.push(memory.launch(stage, views, dispatch.workgroups)?);
            Ok(())
        })?;

        // Padding stays zero, or a kernel that reads whole vectors would be right only by luck.
        for (arg, Slot { buffer, start, len, seen }) in args.iter().zip(&slots) {
            if arg.access.writes() && seen > len {
                launches.push(mover.fill(buffer, start + len..start + seen, 0, memory)?);
            }
        }
        let work = Work::Dispatch(launches.into_iter().collect());
        Ok(Encoded { before, work, after, watched: has_alarm.then(|| self.kernel.clone()) })
    }

    /// Otherwise the argument is staged: copied out before the run, and if it is written, back.
    fn binds_in_place(&self, position: usize) -> bool {
        let Operand { part, host } = &self.tensors[position];
        let has_own_padding = part.len.is_multiple_of(PADDING) || part.range().end == host.len();
        // A buffer that is bound for writing can have no other binding. Atomics need such a one.
        let sharers = || {
            (0..self.tensors.len()).filter(|&other| self.tensors[other].part.tensor == part.tensor)
        };
        let is_sole = sharers().count() == 1
            || sharers()
                .find(|&other| self.is_writable(other))
                .is_none_or(|first| first == position);
        part.start.is_multiple_of(ALIGNMENT) && has_own_padding && is_sole
    }

    fn is_writable(&self, argument: usize) -> bool {
        let mut bindings = self.passes.iter().flat_map(|pass| &pass.bindings);
        bindings.any(|binding| binding.is_writable() && matches!(binding.resource, Resource::Buffer { position, .. } if position == argument))
    }
}

impl Slot {
    /// As much as holds every element, so that `arrayLength` is right and a last vector is whole.
    fn view(
        &mut self,
        extent: Extent,
        memory: &mut Memory,
        mover: &Mover,
        before: &mut Launches,
    ) -> Result<View> {
        let least = extent.least();
        if self.len == 0 {
            // Nothing can be bound with no length.
            let buffer = memory.temporary(least)?;
            before.push(mover.fill(&buffer, 0..least, 0, memory)?);
            return Ok(View { buffer, start: 0, len: least });
        }
        let size = extent.covering(self.len)?;
        self.seen = self.seen.max(size);
        Ok(View { buffer: self.buffer.clone(), start: self.start, len: size })
    }
}
