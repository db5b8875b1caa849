//! The stores, and the order in which the systems run on them.
//!
//! Only this file can reach every store. It lends each system the stores that it needs.

use std::sync::Arc;
use std::time::Duration;

use super::components::{Cache, Caches, Device, Devices, Fault, Heap, Heaps, MemoryUse, Origin};
use super::components::{Stage, Task, Tasks, TensorState, Tensors, Trials};
use super::event::{Commands, DeviceEvent, Event, Messages, Replay, Waiter};
use super::systems::observe::Tracer;
use super::systems::trial::AttachedJob;
use super::systems::{admit, buffers, compile, dispatch, evict, observe, place, recover, retire};
use super::systems::{replay, share, transfer, trial};
use crate::host::HostBuffer;
use crate::kernel::{DeviceInfo, KernelCache};
use crate::message::{
    DeviceId, DeviceMessage, DeviceStats, Done, LONG_ORDER, TaskId, TensorId, Trial,
};
use crate::shared::Shared;

pub struct World<W> {
    tasks: Tasks<W>,
    tensors: Tensors,
    devices: Devices,
    heaps: Heaps,
    caches: Caches<W>,
    trials: Trials<W>,
    tracer: Tracer,
    /// Whether placement waits while a device that ran out of memory evicts its tensors.
    is_flushing: bool,
    cuts: replay::cut::Cuts,
    /// The time of the events that are being handled, from any fixed start.
    now: Duration,
    pub messages: Messages,
    pub commands: Commands<W>,
}

impl<W: Waiter> World<W> {
    /// Each GPU keeps at most `cache_capacity` compiled kernels and `memory_limit` bytes.
    pub fn new(infos: &[DeviceInfo], cache_capacity: usize, memory_limit: Option<u64>) -> Self {
        let devices: Devices =
            infos.iter().enumerate().map(|(id, info)| Device::new(DeviceId(id), info)).collect();
        let heap = |device: &Device| {
            let others = devices.iter().filter(|other| other.info.shares_card_with(&device.info));
            let card = [device].into_iter().chain(others).map(|it| it.id).collect();
            Heap::new(card, if device.is_host() { None } else { memory_limit })
        };
        Self {
            tasks: Tasks::new(),
            tensors: Tensors::default(),
            heaps: devices.iter().map(heap).collect(),
            caches: devices.iter().map(|_| Cache::new(cache_capacity)).collect(),
            devices,
            trials: Trials::new(),
            tracer: Tracer::default(),
            is_flushing: false,
            cuts: Default::default(),
            now: Duration::ZERO,
            messages: Vec::new(),
            commands: Vec::new(),
        }
    }

    /// Adds a tensor with these contents. It lives until [`Event::Release`] and its last task.
    pub fn tensor(&mut self, host: HostBuffer) -> TensorId {
        self.tensors.insert(TensorState::new(host))
    }

    /// Adds a tensor of zeros, which every device has without a transfer.
    pub fn zeros(&mut self, bytes: usize) -> TensorId {
        self.tensors.insert(TensorState::zeros(bytes, self.devices.gpus()))
    }

    /// Whether the budget allows a trial. If `takes`, one outside the scheduler has that turn.
    pub fn trial_budget(&mut self, takes: bool) -> bool {
        let has_budget = self.trials.has_budget;
        self.trials.has_budget &= !takes;
        has_budget
    }

    /// Adds a tensor in the application's memory.
    pub fn import(&mut self, shared: Arc<Shared>) -> TensorId {
        self.tensors.insert(TensorState::imported(shared))
    }

    /// Keeps a tensor alive until one more [`Event::Release`].
    pub fn retain(&mut self, tensor: TensorId) -> TensorId {
        self.tensors[tensor].references += 1;
        tensor
    }

    pub fn memory_use(&self, device: DeviceId) -> MemoryUse {
        self.heaps[device].used
    }

    pub fn kernel_cache(&self, device: DeviceId) -> KernelCache {
        self.caches[device].report()
    }

    pub fn reading(&self, device: DeviceId) -> DeviceStats {
        let Self { tasks, devices, heaps, caches, .. } = self;
        observe::reading(&devices[device], tasks, &heaps[device], &caches[device])
    }

    /// Whether no task, tensor or trial is left.
    pub fn is_empty(&self) -> bool {
        self.tasks.is_empty()
            && self.tensors.is_empty()
            && self.heaps.iter().all(|heap| heap.idle().next().is_none())
            && self.trials.running.is_none()
    }

    /// Applies some events, and runs the systems until no task can move. What the driver must then
    /// do is added to [`Self::messages`] and [`Self::commands`].
    pub fn handle(&mut self, now: Duration, events: impl IntoIterator<Item = Event<W>>) {
        self.now = now;
        self.trials.end_frames_if_stopped(now);
        for event in events {
            self.apply(event);
        }
        loop {
            if self.devices.iter().any(|device| device.fault.is_some()) {
                if self.devices.iter().any(|device| !device.queue.in_flight.is_empty()) {
                    return;
                }
                self.recover();
            }
            if self.is_flushing {
                self.end_flush_if_done();
            }
            self.advance_unblocked();
            let has_dispatched = self.dispatch();
            if !has_dispatched && self.tasks.unblocked.is_empty() {
                let Some((trial, waiter)) = self.trials.next_standalone() else { return };
                self.start_trial(trial, waiter, None);
            }
        }
    }

    fn apply(&mut self, event: Event<W>) {
        let Self { tasks, tensors, devices, heaps, caches, trials, messages, commands, .. } = self;
        match event {
            Event::Submit(job, waiter) => self.admit(admit::job_task(job, waiter, &self.tensors)),
            Event::Replay(replay, waiter) => self.admit_replay(replay, waiter),
            Event::Fence(device, waiter) => self.admit(admit::fence_task(device, waiter)),
            Event::Read(part, waiter) => self.admit(admit::read_task(part, Some(waiter))),
            Event::Write(part, values, waiter) => {
                self.admit(admit::write_task(part, values, waiter, &self.tensors))
            }
            Event::Lend(tensor, shared, waiter) => {
                self.admit(share::lend_task(tensor, shared, waiter))
            }
            Event::Done(done) => {
                if let Some(device) = retire::expected_on(done.task, tasks, devices)
                    && !replay::retire::commit_if_partial(
                        &mut tasks[done.task],
                        &done,
                        tensors,
                        &devices[device],
                    )
                {
                    self.retire(done);
                }
            }
            Event::Device(device, losses, update) => {
                if losses == devices[device].losses {
                    self.apply_news(device, *update);
                }
            }
            Event::Compile(id, kernel, caller) => {
                compile::request(kernel, caller, &devices[id], &mut caches[id], messages, commands)
            }
            Event::Pin(tensor, _) if tensors[tensor].home().is_some() => {}
            Event::Pin(tensor, device) => buffers::pin(tensor, device, &mut tensors[tensor], heaps),
            Event::Release(tensor) => buffers::release(tensor, tensors, heaps, messages, commands),
            Event::Stage(trial, waiter) => trials.standalone.push_back((*trial, waiter)),
            Event::AllowTrial => trials.has_budget = true,
            Event::HoldCompiles(are_held) => trials.are_compiles_held = are_held,
            Event::Pause(is_paused) => trials.is_paused = is_paused,
            Event::Frame => trials.begin_frame(self.now),
            Event::EndFrames => trials.frame = None,
            Event::Trace(is_on) => self.tracer.is_on = is_on,
        }
    }

    fn apply_news(&mut self, id: DeviceId, update: DeviceEvent) {
        let Self { tasks, tensors, devices, caches, trials, messages, commands, .. } = self;
        let (device, cache) = (&mut devices[id], &mut caches[id]);
        match update {
            DeviceEvent::Compiled(fingerprint, result) => {
                compile::finish(fingerprint, *result, tasks, device, cache, messages, commands)
            }
            DeviceEvent::Refused(error) => recover::record_out_of_memory(&error, tasks, device),
            DeviceEvent::Lost(loss) => {
                compile::abandon(&loss.error, cache, commands);
                recover::record_loss(loss, tasks, tensors, device, trials, commands);
            }
            DeviceEvent::Reopened => recover::record_reopened(tasks, device),
            DeviceEvent::Down => recover::record_down(tasks, device),
        }
    }

    fn admit(&mut self, task: Task<W>) {
        let Self { tasks, tensors, devices, .. } = self;
        let write_backs = share::write_backs(&task, tensors);
        admit::admit(task, tasks, tensors, devices);
        write_backs.into_iter().for_each(|read| admit::admit(read, tasks, tensors, devices));
    }

    fn admit_replay(&mut self, replay: Arc<Replay>, waiter: W) {
        let Self { tensors, devices, heaps, caches, trials, messages, .. } = self;
        let trial = self.cuts.trial_start(&replay, waiter.job_id(), self.now, |route, time| {
            trial::has_offer(route, time, devices, caches, trials, messages)
        });
        for task in replay::cut::tasks(replay, waiter, trial, tensors, devices, heaps, caches) {
            self.admit(task);
        }
    }

    /// Moves each unblocked task on to its next stage, and then retries those that wait for memory.
    fn advance_unblocked(&mut self) {
        while let Some(id) = self.tasks.unblocked.pop_front() {
            let Self { tasks, tensors, devices, heaps, messages, .. } = self;
            match (tasks[id].stage, tasks[id].device) {
                (Stage::Admitted, _) if self.is_flushing => tasks.deferred.push(id),
                (Stage::Admitted, _) => {
                    place::place(id, self.now, tasks, tensors, devices, heaps, messages);
                }
                (_, Some(device)) => dispatch::enqueue(id, &mut tasks[id], &mut devices[device]),
                // A task on no device has nothing left to do.
                (_, None) => self.retire(Done::untimed(id, Ok(()))),
            }
        }
        let Self { tasks, tensors, devices, heaps, messages, .. } = self;
        place::retry_waiting(self.now, tasks, tensors, devices, heaps, messages);
    }

    /// Gives each device the runnable tasks that it has room for. Returns whether there were any.
    fn dispatch(&mut self) -> bool {
        let mut has_dispatched = false;
        for device in self.devices.ids() {
            while let Some(id) = dispatch::next(&self.tasks, &mut self.devices[device]) {
                self.dispatch_task(id, device);
                has_dispatched = true;
                // Its successors are placed before the next job is sent. Otherwise the download of
                // its result would queue behind another long job.
                if self.tasks[id].predicted >= LONG_ORDER {
                    break;
                }
            }
        }
        has_dispatched
    }

    fn dispatch_task(&mut self, id: TaskId, device: DeviceId) {
        let Self { tasks, tensors, devices, heaps, caches, trials, messages, .. } = self;
        dispatch::refresh_choices(&mut tasks[id], device, tensors, heaps);
        let cache = &mut caches[device];
        if compile::hold_if_needed(id, tasks, trials, &devices[device], cache, messages) {
            return;
        }
        let time = tasks[id].predicted;
        dispatch::commit(&mut tasks[id], &mut devices[device], self.now);
        let mut jobs = dispatch::first_jobs(&tasks[id]).filter(|job| job.route.has_trial());
        let offer = jobs.find_map(|job| {
            let trial = trial::take_offer(&job.route, time, devices, caches, trials, messages)?;
            Some((trial, job.clone()))
        });
        drop(jobs);
        let leave = share::bracket(&tasks[id]).map(|[join, leave]| {
            messages.push((device, join));
            (device, leave)
        });
        if let Some((trial, job)) = offer {
            self.start_trial(trial, None, Some(AttachedJob { task: id, job: &job, device }));
        }
        self.send(id, device);
        self.messages.extend(leave);
    }

    fn send(&mut self, id: TaskId, device: DeviceId) {
        let Self { tasks, tensors, devices, heaps, caches, messages, .. } = self;
        buffers::limit_pools(device, heaps, messages);
        let message = dispatch::message(id, &tasks[id], self.tracer.is_on, tensors);
        dispatch::send(
            id,
            message,
            self.now,
            tasks,
            &mut devices[device],
            &mut caches[device],
            messages,
        );
    }

    fn start_trial(&mut self, trial: Trial, waiter: Option<W>, attached: Option<AttachedJob<'_>>) {
        let Self { tasks, tensors, devices, heaps, trials, messages, commands, .. } = self;
        let origin = Origin::of_trial(waiter.as_ref());
        if let Err(error) = trial::reserve(&trial, origin, attached, tasks, tensors, devices, heaps)
        {
            return commands.push(trial::rejection(trial, error, waiter));
        }
        trials.fill_frame();
        // Runs that a caller asked for are not the selector's experiments.
        if origin == Origin::BackgroundTrial {
            trial::announce(&trial, messages);
        }
        let (running, ahead) =
            trial::expand(trial, waiter, attached, tasks, tensors, devices, heaps);
        trials.running = Some(running);
        match attached {
            Some(attached) => ahead.into_iter().for_each(|id| self.send(id, attached.device)),
            // It may have no tasks at all.
            None => trial::finish_if_done(tasks, tensors, heaps, trials, messages, commands),
        }
    }

    /// Commits a finished task's effects, answers its waiter, unblocks its successors and releases
    /// its tensors.
    fn retire(&mut self, mut done: Done) {
        let Self { tasks, tensors, devices, heaps, trials, tracer, messages, commands, .. } = self;
        let Some(task) = tasks.remove(done.task) else { return };
        if let Some(error) = task.segment().and_then(|it| replay::retire::failure(it, &done)) {
            done.result = Err(error);
        }
        let inherited = retire::inherited_error(&task, tensors);
        let is_inherited = inherited.is_some();
        if let Some(error) = inherited {
            done.result = Err(error);
        }
        share::finish_lending(&task, &mut done.result, tensors, heaps, commands);
        retire::update_poison(&task, &done.result, tensors);

        if let Some(running) = &mut trials.running {
            trial::record(&task, &done, is_inherited, running);
            trial::finish_if_done(tasks, tensors, heaps, trials, messages, commands);
        }
        if let Some(id) = task.device {
            let device = &mut devices[id];
            retire::commit(&task, self.now, tensors, device);
            transfer::finish(&task, &done, tasks, tensors, device, commands);
            observe::count_traffic(&task, &done, tensors, device);
            observe::trace(&task, &done, tensors, device, tracer, commands);
            buffers::vacate(&task, tensors, &mut heaps[id]);
        }
        if task.origin == Origin::Eviction {
            evict::finish(&task, &done.result, tasks, tensors, devices, heaps, messages);
        }

        retire::reply(task.work, done, tensors, commands);
        tasks.wake(task.edges.woken_by_dispatch);
        tasks.wake(task.edges.woken_by_finish);
        for &tensor in task.reads.iter().chain(&task.writes) {
            buffers::release(tensor, tensors, heaps, messages, commands);
        }
    }

    /// Starts every unfinished task again, once no device has an order in flight.
    fn recover(&mut self) {
        let Self { tasks, tensors, devices, heaps, caches, trials, messages, commands, .. } = self;
        let unfinished = recover::take_tasks(tasks, devices, heaps, caches);
        recover::roll_back(tensors, devices, heaps, messages);
        for device in devices.ids() {
            if let Some(Fault::OutOfMemory) = devices[device].fault.take() {
                messages.push((device, DeviceMessage::Resume));
                evict::flush(device, tasks, tensors, devices, heaps, messages);
                self.is_flushing = true;
            }
        }
        recover::readmit(unfinished, tasks, tensors, devices, heaps, messages, commands);
        if let Some(running) = &mut trials.running {
            trial::abandon(running);
            trial::finish_if_done(tasks, tensors, heaps, trials, messages, commands);
        }
    }

    fn end_flush_if_done(&mut self) {
        if self.devices.iter().all(|device| device.queue.placed == 0) {
            self.is_flushing = false;
            self.heaps.iter_mut().for_each(Heap::end_flush);
            self.tasks.retry_deferred();
        }
    }
}
