//! The public handle, with its tensors and jobs, and the threads behind it.
//!
//! A job's path from `submit` to a device and back:
//!
//! 1. [`call`] checks its arguments, and finds its problem's route. [`staging`] adds any copies that
//!    its views need.
//! 2. [`admission`] gives it a permit, and blocks the caller if too many calls are in flight.
//! 3. It waits in the [`inbox`] until a thread runs the scheduler through the [`driver`].
//! 4. The driver sends the scheduler's orders to a device's actor, which the [`supervisor`] keeps
//!    alive.
//! 5. The actor reports back to the driver, which wakes the [`job`]'s waiters and releases its permit.
//!
//! A [`graph`] records jobs in place of step 1, and later takes them all down this path as one.
//! With [`external`] kernels, the application takes the place of steps 2 to 5.

mod admission;
mod broadcast;
mod builder;
mod call;
mod check;
mod driver;
pub mod external;
mod graph;
mod handle;
mod inbox;
mod job;
mod kernels;
mod learning;
mod lifecycle;
mod monitor;
mod outputs;
mod prepared;
mod proving;
mod seeded;
mod shared;
mod staging;
mod supervisor;
mod tensor;
#[cfg(test)]
mod tests;
mod trace;
mod views;
mod wait;

/// The primitives that [`inbox`] uses. Its model-checking test supplies loom's instead.
mod sync {
    pub use std::sync::atomic::{AtomicBool, Ordering};

    pub use parking_lot::Mutex;
}

pub use builder::RuntimeBuilder;
pub use call::{Argument, JobBuilder};
pub use check::{CheckOutcome, KernelCheck};
pub use graph::{Capture, Graph, GraphStep, Recording, ReplayBuilder, Symbol};
pub use handle::Runtime;
pub use job::{Job, JobReport};
pub use outputs::Outputs;
pub use prepared::{PreparedJob, Sequence};
pub use seeded::SeededJob;
pub use shared::{MemoryLocation, SharedBuffer, SharedMemory};
pub use tensor::Tensor;
pub use wait::poll_for;
