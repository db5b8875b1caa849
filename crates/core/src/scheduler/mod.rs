//! Orders jobs, places them on devices and moves their tensors.
//!
//! The scheduler is a pure state machine with no threads or I/O: events and the time go in, and
//! messages and commands come out.
//!
//! - [`event`] is what goes in and what comes out.
//! - [`components`] is the state, as separate stores.
//! - [`systems`] is the rules. Each is a function that borrows only the stores that it needs.
//! - [`world`] owns the stores, and runs the systems in order.
//!
//! A task passes through these systems:
//!
//! ```text
//! admit → place (policy, evict, transfer) → (compile →) dispatch (trial) → retire
//! ```
//!
//! A graph's replay passes through them as one task, and `systems::replay` has what differs for it.
//!
//! Everything relies on two invariants:
//! - A task is dispatched after its predecessors on the same device are dispatched, and after
//!   those on other devices have finished. Devices finish tasks in order, so tasks that share a
//!   tensor retire in the order that they were submitted.
//! - So when a task retires, no later task has changed the tensors that it read. If one of them is
//!   poisoned, the task read bad data.

mod components;
mod event;
mod systems;
#[cfg(test)]
mod tests;
mod world;

pub use components::MemoryUse;

pub use event::{
    CaptureRequest, Command, DeviceEvent, Event, Group, JobSpec, Replay, StagedCall, Waiter,
};
pub use world::World;
