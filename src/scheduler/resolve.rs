//! Resolve: a task with nothing left to wait for moves on to its next stage.

use super::World;
use super::components::{Stage, Tasks, Work};
use crate::message::TaskId;

impl<W> World<W> {
    pub(super) fn resolve(&mut self) {
        while let Some(id) = self.unblocked.pop_front() {
            let task = &self.tasks[id];
            match (task.stage, task.device, &task.work) {
                (Stage::Admitted, ..) => self.place(id),
                (_, None, _) => self.retire_read(id),
                // Something waits for each transfer, perhaps on an idle device.
                (_, Some(device), Work::Transfer { .. }) => {
                    self.queues[device.0].runnable.push_front(id)
                }
                (_, Some(device), _) => self.queues[device.0].runnable.push_back(id),
            }
        }
    }

    /// Holds a placed task until it is safe to dispatch after `earlier`.
    pub(super) fn follow(&mut self, id: TaskId, earlier: TaskId) {
        let device = self.tasks[id].device;
        match self.tasks.get_mut(earlier) {
            None => {}
            Some(task) if task.device == device => self.wait_for_dispatch(id, earlier),
            Some(task) => {
                task.links.woken_by_finish.push(id);
                self.tasks[id].links.blockers += 1;
            }
        }
    }

    pub(super) fn wait_for_dispatch(&mut self, id: TaskId, earlier: TaskId) {
        if self.tasks[earlier].stage != Stage::Dispatched {
            self.tasks[earlier].links.woken_by_dispatch.push(id);
            self.tasks[id].links.blockers += 1;
        }
    }

    pub(super) fn wake(&mut self, waiting: Tasks) {
        for id in waiting {
            self.tasks[id].links.blockers -= 1;
            self.unblock_if_free(id);
        }
    }

    pub(super) fn unblock_if_free(&mut self, id: TaskId) {
        if self.tasks[id].links.blockers == 0 {
            self.unblocked.push_back(id);
        }
    }
}
