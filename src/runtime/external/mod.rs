//! The selector alone, for `external` kernels, which the application launches on its own data.
//!
//! Start with [`Runtime::selector`](crate::Runtime::selector). The application then stands where the
//! scheduler and a device stand for other kernels: it gets the same choices and the same trials, and
//! reports times and outputs.

mod launch;
mod precedence;
mod selector;
mod trial;

pub use launch::Launch;
pub use selector::Selector;
pub use trial::{Trial, TrialRun};

pub(super) use precedence::Precedence;
