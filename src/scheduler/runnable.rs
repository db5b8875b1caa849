//! The tasks that wait only for their turn on one device.

use std::cmp::Reverse;
use std::collections::VecDeque;

use slotmap::SlotMap;

use super::components::Task;
use crate::message::{LONG, Priority, TaskId};

/// A priority that has been passed over this many times gets the next turn, so none starves.
const PATIENCE: u32 = 32;

/// The tasks of one priority that are compared, and how many may overtake any one of them.
const LOOK_AHEAD: usize = 8;

/// A task whose priority rises is simply added again, so an entry may be stale.
#[derive(Default)]
pub(super) struct Runnable {
    /// Transfers, reads and writes. Something waits for each, perhaps on an idle device.
    pub urgent: VecDeque<TaskId>,
    /// By priority, the lowest first.
    levels: [Level; 4],
}

#[derive(Default)]
struct Level {
    /// Each with the number that have overtaken it.
    tasks: VecDeque<(TaskId, usize)>,
    passed_over: u32,
}

impl Runnable {
    pub fn push_back(&mut self, id: TaskId, priority: Priority) {
        self.levels[priority as usize].tasks.push_back((id, 0));
    }

    /// For one whose turn has already come.
    pub fn push_front(&mut self, id: TaskId, priority: Priority) {
        self.levels[priority as usize].tasks.push_front((id, LOOK_AHEAD));
    }

    pub fn pop<W>(&mut self, tasks: &SlotMap<TaskId, Task<W>>) -> Option<TaskId> {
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
        self.levels[next].pop(tasks)
    }
}

impl Level {
    /// A long job lets the one with the longest chain behind it go first: that chain decides when
    /// the whole ends, and it gives other devices work.
    fn pop<W>(&mut self, tasks: &SlotMap<TaskId, Task<W>>) -> Option<TaskId> {
        let &(first, overtaken) = self.tasks.front()?;
        if overtaken >= LOOK_AHEAD || tasks.get(first).is_none_or(|task| task.predicted < LONG) {
            return self.tasks.pop_front().map(|(id, _)| id);
        }
        let chain = |&index: &usize| Reverse(tasks.get(self.tasks[index].0).map(|task| task.chain));
        let next = (0..self.tasks.len().min(LOOK_AHEAD)).min_by_key(chain)?;
        self.tasks.range_mut(..next).for_each(|(_, overtaken)| *overtaken += 1);
        self.tasks.remove(next).map(|(id, _)| id)
    }
}
