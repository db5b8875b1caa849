//! Sharing tensors through DLPack.

mod abi;
mod cache;
mod export;
mod guard;
mod import;
mod owner;
mod streams;
mod torch;

pub use cache::ImportCache;
pub use export::{device, to_capsule};
pub use guard::{count_write, guard};
pub use import::from_capsule;
pub use owner::{Borrowed, release_returned, stop_releasing};
pub use streams::{add_stream_source, current_stream, follow_streams};
pub use torch::{Torch, addresses, set_torch};
