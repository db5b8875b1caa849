//! Binding one job's arguments to a compiled kernel.

use super::batch::{Encoded, Launches};
use super::fill::Filler;
use super::memory::{Memory, padded};
use super::pipelines::{Pass, View};
use crate::error::{Error, Result};
use crate::kernel::data::POISON;
use crate::kernel::{ComputeKernel, Extent, Resource, Value};
use crate::message::Operand;

pub(super) struct Run<'a> {
    pub kernel: &'a ComputeKernel,
    pub passes: &'a [Pass],
    pub tensors: &'a [Operand],
    pub scalars: &'a [Value],
    pub trial: bool,
}

/// A tensor or a scratch tensor.
struct Slot {
    buffer: wgpu::Buffer,
    len: usize,
    /// How far into it any pass can see.
    seen: usize,
}

impl Run<'_> {
    pub fn encode(&self, memory: &mut Memory, filler: &Filler) -> Result<Encoded> {
        self.check_sharing()?;
        let (mut slots, mut setup, mut launches) = (Vec::new(), Launches::new(), Launches::new());
        for tensor in self.tensors {
            slots.push(Slot { buffer: memory.tensor(tensor)?, len: tensor.host.len(), seen: 0 });
        }
        for (position, (len, zeroed)) in self.kernel.scratch()?.into_iter().enumerate() {
            // A trial's may be far larger than any job's, so it is not kept.
            let buffer =
                if self.trial { memory.storage(len)? } else { memory.scratch(position, len)? };
            if zeroed {
                launches.push(filler.fill(&buffer, 0..padded(len), 0, memory)?);
            } else if self.trial {
                setup.push(filler.fill(&buffer, 0..padded(len), POISON, memory)?);
            }
            slots.push(Slot { buffer, len, seen: 0 });
        }

        self.kernel.for_each_dispatch(self.scalars, |dispatch| {
            let Pass { stage, bindings } = &self.passes[dispatch.pass];
            let views = bindings.iter().map(|binding| match &binding.resource {
                Resource::Values(values) => {
                    Ok((memory.values(values.pack(dispatch.frame)?)?, None))
                }
                &Resource::Buffer { position, extent } => slots[position]
                    .view(extent, memory)
                    .map_err(|error| error.at(format!("`{}`", self.kernel.buffer_name(position)))),
            });
            let views = views.collect::<Result<Vec<_>>>()?;
            launches.push(stage.launch(&memory.device, &views, dispatch.workgroups)?);
            Ok(())
        })?;

        // Padding stays zero, or a kernel that reads whole vectors would be right only by luck.
        for ((arg, _), slot) in self.kernel.problem().arguments().zip(&slots) {
            if arg.access.writes() && slot.seen > slot.len {
                launches.push(filler.fill(&slot.buffer, slot.len..slot.seen, 0, memory)?);
            }
        }
        Ok(Encoded::Dispatch { setup, launches })
    }

    /// Atomics need a writable binding, beside which the same buffer can have no other. wgpu would
    /// fail the whole submit for it.
    fn check_sharing(&self) -> Result<()> {
        for binding in self
            .passes
            .iter()
            .flat_map(|pass| &pass.bindings)
            .filter(|binding| binding.is_writable())
        {
            if let Resource::Buffer { position, .. } = binding.resource
                && let Some(tensor) = self.tensors.get(position)
                && self.tensors.iter().filter(|other| other.id == tensor.id).count() > 1
            {
                let name = self.kernel.buffer_name(position);
                return Err(Error::kernel(format!(
                    "the shader reads `{name}` as atomics, so no other argument can be the same tensor"
                )));
            }
        }
        Ok(())
    }
}

impl Slot {
    /// As much as holds every element, so that `arrayLength` is right and a last vector is whole.
    fn view(&mut self, Extent { fixed, stride }: Extent, memory: &Memory) -> Result<View> {
        let least = (fixed + stride).next_multiple_of(4);
        if self.len == 0 {
            return Ok((memory.storage(least)?, wgpu::BufferSize::new(least as u64)));
        }
        let elements = self.len.saturating_sub(fixed).checked_next_multiple_of(stride).unwrap_or(0);
        let size = (fixed + elements).next_multiple_of(4).max(least).min(padded(self.len));
        if size < least.max(fixed + elements).max(self.len) {
            let takes =
                if stride == 0 { format!("{fixed}") } else { format!("elements of {stride}") };
            return Err(Error::kernel(format!(
                "it has {} bytes, and the shader's variable takes {takes}",
                self.len
            )));
        }
        self.seen = self.seen.max(size);
        Ok((self.buffer.clone(), wgpu::BufferSize::new(size as u64)))
    }
}
