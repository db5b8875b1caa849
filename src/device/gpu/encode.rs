//! Turning an order into commands. Everything that can fail for one order alone happens here, so
//! that its batch does not.

use super::Gpu;
use super::batch::{Encoded, Launches, Transfer, Work};
use super::binding::Run;
use super::repeats::Key;
use super::staging::PIECE;
use crate::error::Result;
use crate::host::HostBuffer;
use crate::kernel::data::POISON;
use crate::kernel::padded;
use crate::message::{Action, Operand, Order};

/// Buffers are copied in whole words.
const WORD: usize = wgpu::COPY_BUFFER_ALIGNMENT as usize;

impl Gpu {
    pub(super) fn encode(&mut self, order: &Order) -> Result<Encoded> {
        let (memory, mover) = (&mut self.memory, &self.mover);
        let launch = match &order.action {
            Action::Skip => return Ok(Encoded::default()),
            Action::Run { kernel, .. } if kernel.problem().output_bytes() == 0 => {
                return Ok(Encoded::default());
            }
            Action::Run { kernel, tensors, scalars } => {
                let key = Key::new(kernel, tensors);
                if let Some(encoded) = self.repeats.get(&key, scalars) {
                    return Ok(encoded);
                }
                let passes = &self.pipelines.get(kernel)?;
                let run = Run { kernel, passes, tensors, scalars, trial: order.trial };
                let encoded =
                    run.encode(memory, mover, &self.alarm).map_err(|error| error.at(kernel))?;
                // Whatever is staged is in a temporary, and the next order may have that.
                if !memory.has_temporaries() {
                    self.repeats.insert(key, kernel, scalars, &encoded);
                }
                return Ok(encoded);
            }
            Action::Upload { from, to } => return self.upload(from, to, order.trial),
            Action::Download { from, to } => return self.download(from, to),
            Action::Copy { from, to } => {
                let (source, target) = (memory.tensor(from)?, memory.tensor(to)?);
                mover.copy((&source, from.part.start), (&target, to.part.range()), memory)?
            }
            Action::Poison(tensor) => {
                mover.fill(&memory.tensor(tensor)?, tensor.part.range(), POISON, memory)?
            }
        };
        Ok(Work::Dispatch([launch].into()).into())
    }

    fn download(&mut self, from: &Operand, to: &HostBuffer) -> Result<Encoded> {
        let (wanted, buffer) = (from.part.range(), self.memory.tensor(from)?);
        let (skipped, bytes) =
            (wanted.start % WORD, wanted.start / WORD * WORD..wanted.end.next_multiple_of(WORD));
        let transfer = Transfer { buffer, staged: self.staging.empty(bytes.len())?, bytes };
        Ok(Work::Download(transfer, skipped..skipped + wanted.len(), to.clone()).into())
    }

    fn upload(&mut self, from: &HostBuffer, to: &Operand, trial: bool) -> Result<Encoded> {
        let (values, tensor, part) = (from.load()?, self.memory.tensor(to)?, to.part);
        let mut after = Launches::new();
        let (buffer, start, len) = if to.is_whole() {
            (tensor, 0, padded(part.len))
        } else if part.is_whole_words() {
            (tensor, part.start, part.len)
        } else {
            let copy = self.memory.temporary(part.len)?;
            after.push(self.mover.copy((&copy, 0), (&tensor, part.range()), &mut self.memory)?);
            (copy, 0, padded(part.len))
        };

        let mut sent = 0;
        loop {
            let end = len.min(sent + PIECE);
            let staged = self.staging.filled(&values[sent..end.min(values.len())], end - sent)?;
            let piece =
                Transfer { buffer: buffer.clone(), bytes: start + sent..start + end, staged };
            if end == len {
                return Ok(Encoded { after, ..Work::Upload(piece).into() });
            }
            self.batch(trial).upload(piece, None);
            self.submit_piece()?;
            sent = end;
        }
    }

    /// Submits one piece of an upload, and waits for what came before it, whose staging is then free.
    fn submit_piece(&mut self) -> Result<()> {
        self.submit();
        let earlier =
            self.submitted.iter().nth_back(1).and_then(|batch| batch.index.clone().ok()?);
        if earlier.is_some() {
            self.wait(earlier)?;
        }
        self.submitted.iter_mut().for_each(|batch| batch.reclaim(&mut self.staging));
        self.submitted.back().map_or(Ok(()), |batch| batch.index.clone().map(drop))
    }
}
