//! The scheduler's state. Each store is borrowed separately, and its methods change only itself.

mod cache;
mod demand;
mod device;
mod heap;
mod per_device;
mod replay;
mod runnable;
mod task;
mod tensor;
mod trial;

pub use cache::{Cache, Caches, PendingCompile};
pub use device::{Device, Devices, Fault, Health};
pub use heap::{Heap, Heaps, MemoryUse};
pub use replay::{PendingSample, Segment};
pub use task::{Origin, Stage, Task, TaskIds, Tasks, Work};
pub use tensor::{Buffer, Memory, Replica, TensorIds, TensorState, Tensors};
pub use trial::{RunningTrial, Trials};
