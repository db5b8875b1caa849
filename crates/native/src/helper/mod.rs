//! The helper process, in which a user's CUDA or OpenCL kernel can crash or hang without harm.
//!
//! Each device has at most one. It opens the same device, and runs what the host sends it through a
//! socket, one run at a time.
//!
//! | File | Job |
//! |---|---|
//! | `protocol` | What the two processes send each other. |
//! | `server` | The helper's side: it runs a kernel between guard bands. |
//! | `process` | Starts and ends the process. |
//! | `client` | The host's side: it limits a run's time, and says why a helper ended. |

mod client;
#[cfg_attr(not(unix), path = "no_process.rs")]
mod process;
pub(crate) mod protocol;
#[cfg(unix)]
mod server;

pub(crate) use client::Helper;
pub use process::{serve_as_helper, set_helper_command};
