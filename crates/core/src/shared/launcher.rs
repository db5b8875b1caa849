//! A replay that the application can make again by itself.

use std::sync::{Arc, OnceLock};

use crate::error::Result;

/// All of a replay's commands as one launch, which needs neither the scheduler nor the device's actor.
/// It has the memory of the replay's temporaries and outputs to itself, for as long as it lives.
pub trait Launcher: Send + Sync {
    /// Puts it on the stream that the replay went on, which its caller vouches for.
    fn launch(&self, stream: usize) -> Result<()>;

    /// Whether a launch writes the tensor that has this byte.
    fn writes(&self, address: usize) -> bool;

    /// Whether every launch has ended.
    fn is_idle(&self) -> bool;

    /// The error of a job that has failed in some launch. If there is one, it waits for them all, and
    /// forgets any other.
    fn take_failure(&self) -> Result<()>;
}

/// Where a device leaves a launcher, if it can make one.
pub type LauncherSlot = Arc<OnceLock<Arc<dyn Launcher>>>;
