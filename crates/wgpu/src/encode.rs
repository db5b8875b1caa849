//! Turning an order into commands. Whatever can fail for a single order happens here, so that
//! the failure does not take the whole batch with it.

use super::application::region_of;
use super::batch::{Transfer, Work};
use super::gpu::{Gpu, Ownership};
use super::staging::CHUNK_BYTES;
use kernelyard_core::data::POISON;
use kernelyard_core::error::Result;
use kernelyard_core::host::HostBuffer;
use kernelyard_core::message::{Action, Operand, Order};
use kernelyard_shader::{Encoder, Purpose, Run, padded};

/// Buffers are copied in whole words.
const WORD: usize = wgpu::COPY_BUFFER_ALIGNMENT as usize;

impl Gpu {
    pub(super) fn encode(&mut self, order: &Order) -> Result<Work> {
        let memory = &mut self.memory;
        let launch = match &order.action {
            Action::Skip => return Ok(Work::Nothing),
            Action::Run { kernel, .. } if kernel.problem().output_bytes() == 0 => {
                return Ok(Work::Nothing);
            }
            Action::Run { kernel, tensors, scalars } => {
                let run = Run { kernel, tensors, scalars, purpose: Purpose::of(order) };
                let run = self.launch_cache.encode(run, &self.kernels, memory)?;
                let flagging_kernel = if run.may_set_flags { Some(kernel.clone()) } else { None };
                return Ok(Work::Run(run, flagging_kernel));
            }
            Action::Lend(tensor, shared) => {
                let range = memory.give_away(tensor)?.into_buffer()?;
                shared.region.get_or_init(|| region_of(&range.buffer, None, 0, tensor.part.len));
                return Ok(Work::Nothing);
            }
            Action::Upload { from, to } => return self.upload(from, to, order.trial),
            Action::Download { from, to } => return self.download(from, to),
            Action::Copy { from, to } => {
                let (source, target) = (memory.tensor(from)?, memory.tensor(to)?);
                memory.allocator.copy((&source, from.part.start), (&target, to.part.range()))?
            }
            Action::Poison(tensor) => {
                let buffer = memory.tensor(tensor)?;
                memory.allocator.fill(&buffer, tensor.part.range(), POISON)?
            }
        };
        Ok(Work::Blit(launch))
    }

    fn download(&mut self, from: &Operand, to: &HostBuffer) -> Result<Work> {
        let (wanted, buffer) = (from.part.range(), self.memory.tensor(from)?.into_buffer()?);
        let (skipped, bytes) =
            (wanted.start % WORD, wanted.start / WORD * WORD..wanted.end.next_multiple_of(WORD));
        let staged = self.staging.empty(bytes.len())?;
        let transfer = Transfer { range: buffer.narrowed(bytes), staged };
        Ok(Work::Download(transfer, skipped..skipped + wanted.len(), to.clone()))
    }

    fn upload(&mut self, from: &HostBuffer, to: &Operand, trial: bool) -> Result<Work> {
        let (values, tensor, part) = (from.load()?, self.memory.tensor(to)?, to.part);
        let mut blit = None;
        let (buffer, start, len) = if to.is_whole() {
            (tensor, 0, padded(part.len))
        } else if part.is_whole_words() {
            (tensor, part.start, part.len)
        } else {
            let copy = self.memory.temporary(part.len)?;
            blit = Some(self.memory.allocator.copy((&copy, 0), (&tensor, part.range()))?);
            (copy, 0, padded(part.len))
        };

        let mut sent = 0;
        loop {
            let end = len.min(sent + CHUNK_BYTES);
            let staged = self.staging.filled(&values[sent..end.min(values.len())], end - sent)?;
            let range = buffer.clone().into_buffer()?.narrowed(start + sent..start + end);
            let chunk = Transfer { range, staged };
            if end == len {
                return Ok(Work::Upload(chunk, blit));
            }
            self.batch(trial).upload(chunk, None);
            self.submit_chunk()?;
            sent = end;
        }
    }

    /// Submits one chunk of an upload, then waits for the previous submit, to reuse its staging
    /// buffers.
    fn submit_chunk(&mut self) -> Result<()> {
        self.submit();
        let earlier =
            self.submitted.iter().nth_back(1).and_then(|batch| batch.index.clone().ok()?);
        // The application's next job may be behind this order, and must not wait for the GPU.
        if earlier.is_some() && self.ownership == Ownership::Runtime {
            self.wait(earlier)?;
        }
        self.submitted.iter_mut().for_each(|batch| batch.reclaim(&mut self.staging));
        self.submitted.back().map_or(Ok(()), |batch| batch.index.clone().map(drop))
    }
}
