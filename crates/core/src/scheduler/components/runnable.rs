//! The tasks that wait only for their turn on one device.

use std::cmp::Reverse;
use std::collections::VecDeque;

use super::task::Tasks;
use crate::message::{LONG_ORDER, Priority, TaskId};

/// A priority that has been passed over this many times gets the next turn, so none starves.
const MAX_PASSED_OVER: u32 = 32;

/// How many tasks of one priority are compared, and how often any one of them may be overtaken.
const LOOK_AHEAD: usize = 8;

/// A task whose priority rises is added again, so an entry may be stale.
#[derive(Default)]
pub struct Runnable {
    /// Transfers, reads and writes. They go first, since an idle device may be waiting for one.
    copies: VecDeque<TaskId>,
    /// By priority, the lowest first.
    levels: [Level; 4],
}

#[derive(Default)]
struct Level {
    /// Each task, and how often it has been overtaken.
    tasks: VecDeque<(TaskId, usize)>,
    passed_over: u32,
}

impl Runnable {
    pub fn push_copy(&mut self, id: TaskId) {
        self.copies.push_back(id);
    }

    pub fn push_back(&mut self, id: TaskId, priority: Priority) {
        self.levels[priority as usize].tasks.push_back((id, 0));
    }

    /// Puts back a task whose turn had already come, so that nothing of its priority overtakes it.
    pub fn push_front(&mut self, id: TaskId, priority: Priority) {
        self.levels[priority as usize].tasks.push_front((id, LOOK_AHEAD));
    }

    pub fn pop<W>(&mut self, tasks: &Tasks<W>) -> Option<TaskId> {
        if let Some(copy) = self.copies.pop_front() {
            return Some(copy);
        }
        let highest = self.levels.iter().rposition(|level| !level.tasks.is_empty())?;
        let mut next = highest;
        for (index, level) in self.levels[..highest].iter_mut().enumerate() {
            level.passed_over += u32::from(!level.tasks.is_empty());
            if level.passed_over > MAX_PASSED_OVER {
                next = next.min(index);
            }
        }
        self.levels[next].passed_over = 0;
        self.levels[next].pop(tasks)
    }
}

impl Level {
    /// Takes the first task, unless that is long. Then it takes the task with the longest chain of
    /// dependents: that chain is the critical path, and starting it gives other devices work.
    fn pop<W>(&mut self, tasks: &Tasks<W>) -> Option<TaskId> {
        let &(first, overtaken) = self.tasks.front()?;
        if overtaken >= LOOK_AHEAD
            || tasks.get(first).is_none_or(|task| task.predicted < LONG_ORDER)
        {
            return self.tasks.pop_front().map(|(id, _)| id);
        }
        let chain_length = |index: usize| Some(tasks.get(self.tasks[index].0)?.chain_length);
        let compared = 0..self.tasks.len().min(LOOK_AHEAD);
        let next = compared.min_by_key(|&index| Reverse(chain_length(index)))?;
        self.tasks.range_mut(..next).for_each(|(_, overtaken)| *overtaken += 1);
        self.tasks.remove(next).map(|(id, _)| id)
    }
}
