//! Turning an order into commands, and enqueuing them.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use kernelyard_core::data::POISON;
use kernelyard_core::error::Result;
use kernelyard_core::host::HostBuffer;
use kernelyard_core::kernel::ComputeKernel;
use kernelyard_core::message::{Action, Operand, Order};
use kernelyard_shader::{EncodedRun, Purpose, Run};

use super::api::{Api, Command, Pattern, Slice};
use super::gpu::{Gpu, Timer};
use super::memory::{WORD, fill};
use super::share::Joined;
use super::staging::CHUNK_BYTES;
use super::stream::Step;

/// An order whose buffers are allocated and bound. Nothing of it has been enqueued.
pub(crate) enum Encoded<'a, A: Api> {
    Commands(Vec<Command<A>>),
    Run(EncodedRun<Command<A>>, &'a Arc<ComputeKernel>),
    /// A run for the helper process.
    Isolated(Run<'a>),
    Upload(&'a HostBuffer, Slice<A>),
    Download(Slice<A>, &'a HostBuffer),
}

impl<A: Api> Gpu<A> {
    pub(crate) fn encode<'a>(&mut self, order: &'a Order) -> Result<Encoded<'a, A>> {
        if let Some(Joined { stream: Err(error), .. }) = &self.joined {
            return Err(error.clone());
        }
        let mut slice = |operand: &Operand| -> Result<Slice<A>> {
            Ok(Slice { buffer: self.memory.tensor(operand)?, bytes: operand.part.range() })
        };
        Ok(match &order.action {
            Action::Skip => Encoded::Commands(Vec::new()),
            Action::Run { kernel, .. } if kernel.problem().output_bytes() == 0 => {
                Encoded::Commands(Vec::new())
            }
            Action::Run { kernel, tensors, scalars } => {
                let run = Run { kernel, tensors, scalars, purpose: Purpose::of(order) };
                if kernel.is_isolated() {
                    // A run that is held back may be what writes its indices.
                    if kernel.problem().operation().has_indices() {
                        self.release(0);
                    }
                    self.check_indices(kernel, tensors)?;
                    if order.trial {
                        return Ok(Encoded::Isolated(run));
                    }
                }
                Encoded::Run(
                    self.launch_cache.encode(run, &self.kernels, &mut self.memory)?,
                    kernel,
                )
            }
            Action::Copy { from, to } => {
                Encoded::Commands(vec![Command::Copy { from: slice(from)?, to: slice(to)? }])
            }
            Action::Poison(tensor) => Encoded::Commands(poison(slice(tensor)?)),
            Action::Lend(tensor, shared) => {
                self.lend(tensor, shared)?;
                Encoded::Commands(Vec::new())
            }
            Action::Upload { from, to } => Encoded::Upload(from, slice(to)?),
            Action::Download { from, to } => Encoded::Download(slice(from)?, to),
        })
    }

    /// Zeroes the buffers that tensors have just been given. One stays listed until that succeeds.
    pub(crate) fn clear_new_buffers(&mut self) -> Result<()> {
        while let Some((buffer, size)) = self.memory.needs_clearing.last() {
            self.send(&[fill(Slice::new(buffer, 0..*size as usize), 0)], &mut Timer::Off)?;
            self.memory.needs_clearing.pop();
        }
        Ok(())
    }

    pub(crate) fn enqueue(&mut self, encoded: Encoded<'_, A>, timer: &mut Timer<A>) -> Result<()> {
        match encoded {
            Encoded::Commands(commands) => self.send(&commands, timer),
            Encoded::Run(run, kernel) => self.run(&run, kernel, timer),
            Encoded::Isolated(run) => {
                // Earlier orders are no part of this one's cost.
                let arrived = Instant::now();
                self.stream.wait()?;
                let waited = arrived.elapsed();
                let outcome = self.run_isolated(&run);
                let time = outcome.clone().unwrap_or_default();
                *timer = Timer::HostClock { time, waited: waited + time.unwrap_or_default() };
                outcome.map(drop)
            }
            Encoded::Upload(from, to) => self.upload(&from.load()?, &to, timer),
            Encoded::Download(from, to) => self.download(&from, to, timer),
        }
    }

    fn run(
        &mut self,
        EncodedRun { before, work, after, may_set_flags }: &EncodedRun<Command<A>>,
        kernel: &Arc<ComputeKernel>,
        timer: &mut Timer<A>,
    ) -> Result<()> {
        if *may_set_flags {
            self.send(&[fill(self.memory.allocator.error_flags(), 0)], &mut Timer::Off)?;
        }
        self.send(before, &mut Timer::Off)?;
        self.send(work, timer)?;
        self.send(after, &mut Timer::Off)?;
        if *may_set_flags {
            let flags = self.memory.allocator.error_flags();
            let staged = self.stream.stage(flags.bytes.len())?;
            let download = Command::Download(flags, staged.memory.clone());
            self.stream.push(Step::Check(staged, kernel.clone()));
            self.send(&[download], &mut Timer::Off)?;
        }
        Ok(())
    }

    fn upload(&mut self, values: &[u8], to: &Slice<A>, timer: &mut Timer<A>) -> Result<()> {
        for (range, chunk) in chunks(to) {
            let mut staged = self.stream.stage(range.len())?;
            // SAFETY: no command has been given it yet.
            (self.stream.copy)(&values[range.clone()], unsafe { staged.bytes() });
            let upload = Command::Upload(staged.memory.clone(), chunk);
            self.stream.push(Step::Release(staged));
            self.send_chunk(upload, range.end == to.bytes.len(), timer)?;
        }
        Ok(())
    }

    fn download(&mut self, from: &Slice<A>, to: &HostBuffer, timer: &mut Timer<A>) -> Result<()> {
        for (range, chunk) in chunks(from) {
            let staged = self.stream.stage(range.len())?;
            let download = Command::Download(chunk, staged.memory.clone());
            self.stream.push(Step::Store(staged, to.clone(), range.clone()));
            self.send_chunk(download, range.end == from.bytes.len(), timer)?;
        }
        Ok(())
    }

    /// Only the last chunk is timed, since the others overlap with the host's time. Each of those
    /// gets a fence, so that its memory can be used again.
    fn send_chunk(&mut self, chunk: Command<A>, is_last: bool, timer: &mut Timer<A>) -> Result<()> {
        if is_last {
            return self.send(&[chunk], timer);
        }
        self.send(&[chunk], &mut Timer::Off)?;
        self.stream.fence()
    }
}

/// Each chunk of a transfer: its place in the host's bytes, and on the device.
fn chunks<A: Api>(slice: &Slice<A>) -> impl Iterator<Item = (Range<usize>, Slice<A>)> {
    let (offset, len) = (slice.bytes.start, slice.bytes.len());
    (0..len).step_by(CHUNK_BYTES).map(move |start| {
        let end = len.min(start + CHUNK_BYTES);
        (start..end, Slice::new(&slice.buffer, offset + start..offset + end))
    })
}

/// The commands that poison a whole tensor, whose last word may be partly padding.
fn poison<A: Api>(Slice { buffer, bytes }: Slice<A>) -> Vec<Command<A>> {
    let words_end = bytes.end - bytes.end % WORD;
    let rest = (words_end..bytes.end).zip(POISON.to_ne_bytes());
    let rest =
        rest.map(|(at, byte)| Command::Fill(Slice::new(&buffer, at..at + 1), Pattern::Byte(byte)));
    [fill(Slice::new(&buffer, bytes.start..words_end), POISON)].into_iter().chain(rest).collect()
}
