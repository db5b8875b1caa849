//! The tasks that wait only for their turn on one device.

use std::collections::VecDeque;

use super::components::Task;
use crate::message::TaskId;

/// A priority that has been passed over this many times gets the next turn, so none starves.
const PATIENCE: u32 = 32;

/// A task whose priority rises is simply added again, so an entry may be stale.
#[derive(Default)]
pub(super) struct Runnable {
    /// Transfers, reads and writes. Something waits for each, perhaps on an idle device.
    pub urgent: VecDeque<TaskId>,
    /// By priority, the lowest first, and within each the hubs last.
    levels: [Level; 8],
}

#[derive(Default)]
struct Level {
    tasks: VecDeque<TaskId>,
    passed_over: u32,
}

impl Runnable {
    pub fn level_of<W>(&mut self, task: &Task<W>) -> &mut VecDeque<TaskId> {
        &mut self.levels[2 * task.priority as usize + usize::from(task.is_hub())].tasks
    }

    pub fn pop(&mut self) -> Option<TaskId> {
        if let Some(transfer) = self.urgent.pop_front() {
            return Some(transfer);
        }
        let highest = self.levels.iter().rposition(|level| !level.tasks.is_empty())?;
        let mut next = highest;
        for (index, level) in self.levels[..highest].iter_mut().enumerate() {
            level.passed_over += u32::from(!level.tasks.is_empty());
            next = if level.passed_over > PATIENCE { next.min(index) } else { next };
        }
        self.levels[next].passed_over = 0;
        self.levels[next].tasks.pop_front()
    }
}
