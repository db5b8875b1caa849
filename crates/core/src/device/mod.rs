//! The trait that every back end implements, and the rules that all back ends share.

mod buffers;
pub mod link;
mod pool;
mod progress;
mod replay;
pub mod sim;
mod staging;

use std::sync::Arc;

use crate::error::Result;
use crate::kernel::{ComputeKernel, DeviceInfo, Fingerprint, Kernel};
use crate::message::{Done, Order, TensorId};
use crate::shared::Launcher;

pub use buffers::{Allocator, Buffers};
pub use pool::Pool;
pub use progress::Progress;
pub use replay::{BATCH, OpenReplays};
pub use staging::Alignment;

/// Compiles a kernel, from any thread. Its device keeps the outcome until it is told to evict it.
pub type Compiler = Arc<dyn Fn(&ComputeKernel) -> Result<Kernel> + Send + Sync>;

/// Opens a device afresh, once it has been lost.
pub type Reopener = Arc<dyn Fn() -> Result<Box<dyn Device>> + Send + Sync>;

/// An actor's loop, which drives a device until its mailbox closes or the device is lost.
pub struct ActorLoop {
    pub run: Box<RunActor>,
    pub progress: Arc<Progress>,
}

type RunActor = dyn FnOnce(&mut dyn Device) -> Result<()> + Send;

/// What a back end implements, and an actor drives. An `Err` from a method means that the device is
/// lost, except where [`Self::start`] runs out of memory.
pub trait Device: Send {
    fn info(&self) -> &DeviceInfo;

    /// Runs an actor's loop, wherever this device needs it to run.
    fn host(self: Box<Self>, actor: ActorLoop) -> Result<()>;

    fn reopener(&self) -> Reopener;

    fn compiler(&self) -> Compiler {
        let name = self.info().name.clone();
        Arc::new(move |kernel| Ok(Kernel::new(kernel, &name)))
    }

    fn evict(&mut self, _kernel: Fingerprint) {}

    /// Carries out an order now, and returns its result, or queues it for [`Self::poll`].
    ///
    /// An `Err` for want of memory is no loss: the order had no effect, and may be given again.
    fn start(&mut self, order: Order) -> Result<Option<Done>>;

    /// Says that the orders up to [`Self::end_batch`] are likely to come again with few changes, so a
    /// device may keep them as one launch. `place` tells the batch from others with the same kernels.
    fn begin_batch(&mut self, _place: usize) {}

    fn end_batch(&mut self) {}

    /// Keeps a replay's orders as one launch, on the stream that it has joined. It runs none of them, and
    /// they are started next. A launch finds each tensor as the one before has left it.
    fn capture(&mut self, _orders: &[Order]) -> Option<Arc<dyn Launcher>> {
        None
    }

    /// Says that the orders so far should be reported without waiting for any that follow.
    fn end_replay(&mut self) -> Result<()> {
        Ok(())
    }

    /// Puts the orders up to [`Self::leave_stream`] on one of the application's streams. They still
    /// run in order with all others.
    fn join_stream(&mut self, _handle: usize) {}

    /// Calls `release` once it has no more need of that stream, and says whether every job since
    /// [`Self::join_stream`] was enqueued.
    fn leave_stream(&mut self, release: &dyn Fn(bool)) -> Result<()> {
        release(true);
        Ok(())
    }

    /// Submits what is queued, and returns what has finished. Does not wait.
    fn poll(&mut self) -> Result<Vec<Done>> {
        Ok(Vec::new())
    }

    /// Whether starting this order, or with none the next [`Self::poll`], takes only microseconds.
    fn is_quick(&self, _order: Option<&Order>) -> bool {
        false
    }

    fn free(&mut self, _tensor: TensorId) {}

    /// Drops its free buffers, now and from now on.
    fn stop_pooling(&mut self) {}

    /// The bytes in free buffers that it keeps for reuse.
    fn pooled_bytes(&self) -> u64 {
        0
    }
}
