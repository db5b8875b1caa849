//! Orders that go on one of the application's streams, because they use its memory.

use std::sync::Arc;

use kernelyard_core::error::{Error, Result};
use kernelyard_core::message::{Action, Operand, Order};
use kernelyard_core::shared::{Region, Shared};

use super::api::{Api, Command, Slice};
use super::gpu::{Gpu, Timer};

/// The application's stream that a device has joined.
pub(crate) struct Joined {
    /// Its id, or why no order can go on it.
    pub stream: Result<u64>,
    /// Whether a job could not be enqueued.
    pub has_failed: bool,
}

impl<A: Api> Gpu<A> {
    pub(crate) fn join(&mut self, handle: usize) {
        // SAFETY: whoever shared the memory vouches for the stream, up to the handover that follows.
        let stream = self.api.interop().and_then(|interop| unsafe { interop.join(handle) });
        if let Ok(id) = stream {
            self.memory.follow(id);
            self.end_captures();
        }
        self.joined = Some(Joined { stream, has_failed: false });
    }

    pub(crate) fn leave(&mut self, release: &dyn Fn(bool)) -> Result<()> {
        let Some(Joined { stream: Ok(_), has_failed }) = self.joined.take() else {
            release(false);
            return Ok(());
        };
        let end = self.api.interop()?.leave(&|| release(!has_failed)).map_err(Error::device)?;
        self.stream.fence_after_handover(end);
        Ok(())
    }

    /// Records that a job's order has failed, so that its caller waits for the error.
    pub(crate) fn record_failure(&mut self) {
        if let Some(joined) = &mut self.joined {
            joined.has_failed = true;
        }
    }

    pub(crate) fn lend(&mut self, tensor: &Operand, shared: &Shared) -> Result<()> {
        let stream = self.joined.as_ref().map_or(Ok(0), |joined| joined.stream.clone())?;
        let (buffer, interop) = (self.memory.lend(tensor, stream)?, self.api.interop()?);
        let (address, len) = (interop.address_of(&buffer), tensor.part.len);
        // The application's tensor may outlive this device, and the whole runtime.
        let owner = || Box::new(Arc::clone(&buffer));
        shared.region.get_or_init(|| Region { resource: None, address, len, owner: owner() });
        Ok(())
    }

    /// The application goes on before a job's error flags are read. So if the job has set one, the device
    /// itself fills its contiguous float outputs with NaN.
    pub(crate) fn spoil_if_flagged(&mut self, order: &Order) -> Result<()> {
        if self.joined.is_none() || order.trial {
            return Ok(());
        }
        let spoilers = self.spoilers(order, 0)?;
        self.send(&spoilers, &mut Timer::Off)
    }

    /// The commands that do that. Unless `report` is 0, they also copy the flags to that pinned memory.
    pub(crate) fn spoilers(&mut self, order: &Order, report: usize) -> Result<Vec<Command<A>>> {
        let Action::Run { kernel, tensors, .. } = &order.action else { return Ok(Vec::new()) };
        let (problem, mut outputs) = (kernel.problem(), Vec::new());
        for (position, (arg, operand)) in
            problem.operation().tensors().iter().zip(tensors).enumerate()
        {
            if arg.access.writes()
                && problem.dtype(arg).is_float()
                && problem.view_kind(position).is_none()
            {
                outputs.push(Slice::new(&self.memory.tensor(operand)?, operand.part.range()));
            }
        }
        let (allocator, interop) = (&self.memory.allocator, self.api.interop()?);
        if outputs.is_empty() && report != 0 {
            outputs.push(Slice::new(&allocator.flags, 0..0));
        }
        outputs.into_iter().map(|it| interop.spoiler(allocator.error_flags(), it, report)).collect()
    }
}
