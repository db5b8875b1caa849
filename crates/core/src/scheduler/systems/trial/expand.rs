//! A trial's steps become scratch tensors and tasks.

use std::time::Duration;

use smallvec::smallvec;

use crate::data::JobData;
use crate::host::HostBuffer;
use crate::kernel::Access;
use crate::message::{Action, DeviceId, Part, Step, StepOutcome, TaskId, TensorId};
use crate::message::{Trial, TrialOutcome};
use crate::scheduler::components::{Devices, Heaps, Memory, Origin, RunningTrial, Stage, Task};
use crate::scheduler::components::{Tasks, TensorIds, TensorState, Tensors, Work};
use crate::scheduler::event::{JobSpec, Parts};
use crate::scheduler::systems::admit;
use crate::scheduler::systems::assign::assign;

/// The job that a trial is attached to. It is about to be sent to `device`.
#[derive(Clone, Copy)]
pub struct AttachedJob<'a> {
    pub task: TaskId,
    pub job: &'a JobSpec,
    pub device: DeviceId,
}

/// Makes a trial's tensors and tasks. Also returns the tasks that must be sent to the attached
/// job's device at once, ahead of the job.
pub fn expand<W>(
    trial: Trial,
    waiter: Option<W>,
    attached: Option<AttachedJob<'_>>,
    tasks: &mut Tasks<W>,
    tensors: &mut Tensors,
    devices: &mut Devices,
    heaps: &mut Heaps,
) -> (RunningTrial<W>, Vec<TaskId>) {
    let origin = Origin::of_trial(waiter.as_ref());
    let (scratch, uploads, ahead) = Default::default();
    let mut builder = Builder { origin, scratch, uploads, ahead, tasks, tensors, devices, heaps };

    let mut steps = Vec::new();
    for (index, step) in trial.steps.iter().enumerate() {
        let written = builder.add_step(index, step, attached);
        let mut outcome = StepOutcome::default();
        if step.is_kept {
            outcome.outputs = written.into_iter().map(|tensor| builder.read_back(tensor)).collect();
        }
        steps.push(outcome);
    }
    let mut arguments = None;
    if let Some(attached) = attached
        && trial.steps.iter().any(|step| step.is_kept)
    {
        arguments = Some(builder.copy_arguments(attached));
    }

    let outcome =
        TrialOutcome { trial, cost: Duration::ZERO, steps, job: arguments, failure: None };
    let job = attached.map(|attached| attached.task);
    (RunningTrial { outcome, job, waiter, scratch: builder.scratch }, builder.ahead)
}

/// Whether a part is a whole tensor that the host already has, as is usual for weights. Shared memory
/// does not count, since the application may change it once the job has ended.
pub(super) fn is_on_host<W>(part: Part, tasks: &Tasks<W>, tensors: &Tensors) -> bool {
    if tensors[part.tensor].home().is_some() {
        return false;
    }
    let Some(replica) = tensors[part.tensor].replica(Memory::Host) else { return false };
    !tensors.is_view(part) && replica.producer.is_none_or(|producer| !tasks.contains(producer))
}

struct Builder<'a, W> {
    origin: Origin,
    scratch: Vec<TensorId>,
    /// The read-only data that already has a tensor, so that steps can share it.
    uploads: Vec<(HostBuffer, Part)>,
    ahead: Vec<TaskId>,
    tasks: &'a mut Tasks<W>,
    tensors: &'a mut Tensors,
    devices: &'a mut Devices,
    heaps: &'a mut Heaps,
}

impl<W> Builder<'_, W> {
    /// Makes a step's tensors and tasks, and returns the tensors that it writes.
    ///
    /// On the job's own device, a step runs just ahead of the job and shares its inputs. On any
    /// other it reads snapshots, so that later jobs do not wait for it.
    fn add_step(
        &mut self,
        index: usize,
        step: &Step,
        attached: Option<AttachedJob<'_>>,
    ) -> TensorIds {
        let attached = if step.data.is_some() { None } else { attached };
        let runs_ahead = attached.is_some_and(|attached| attached.device == step.device);

        let (problem, mut parts) = (step.kernel.problem(), Parts::new());
        for (position, (arg, bytes)) in problem.arguments().enumerate() {
            let is_strided = problem.view_kind(position).is_some();
            parts.push(match (arg.access, &step.data, attached) {
                (Access::Read | Access::ReadWrite, Some(data), _) => {
                    self.upload(&data.tensors[position], arg.access)
                }
                (Access::Read, _, Some(AttachedJob { job, .. })) if runs_ahead => {
                    job.tensors[position]
                }
                (Access::Read | Access::ReadWrite, _, Some(AttachedJob { job, device, .. })) => {
                    self.snapshot(job.tensors[position], device)
                }
                (_, Some(data), _) if is_strided => {
                    self.output(data.tensors[position].len(), step, runs_ahead)
                }
                (_, _, Some(AttachedJob { job, .. })) if is_strided => {
                    self.output(job.tensors[position].len, step, runs_ahead)
                }
                _ => self.output(bytes, step, runs_ahead),
            });
        }

        let (_, mut writes) = self.tensors.accesses(problem, &parts);
        // It reads its outputs too, because their fill is what shows an element left unwritten.
        let present = problem.arguments().zip(&parts).filter(|((arg, _), _)| problem.has(arg));
        let mut reads = TensorIds::from_iter(present.map(|(_, part)| part.tensor));
        // A guarded kernel has one more tensor, which counts its loops.
        if let Some(counter) = step.data.as_ref().and_then(|data| data.tensors.get(parts.len())) {
            let counter = self.upload(counter, Access::ReadWrite);
            parts.push(counter);
            reads.push(counter.tensor);
            writes.push(counter.tensor);
        }
        let scalars = match (&step.data, attached) {
            (Some(data), _) => data.scalars.clone(),
            (None, Some(attached)) => attached.job.scalars.clone(),
            (None, None) => Default::default(),
        };
        for _ in 0..step.runs {
            let action = self.tensors.run_action(&step.kernel, &parts, &scalars).into();
            let work = Work::Scratch { action, step: Some(index), is_only_timed: !step.is_kept };
            self.add_task(Task::new(work, reads.clone(), writes.clone()), step.device, runs_ahead);
        }
        writes
    }

    /// Copies the job's inputs to the host, so that the comparison can be run again.
    fn copy_arguments(&mut self, AttachedJob { job, device, .. }: AttachedJob<'_>) -> JobData {
        let tensors = job.route.problem.arguments().zip(&job.tensors).map(|((arg, len), &part)| {
            if !arg.access.reads() || len == 0 {
                HostBuffer::zeros(len)
            } else if is_on_host(part, self.tasks, self.tensors) {
                self.tensors[part.tensor].host.snapshot()
            } else {
                let copy = self.snapshot(part, device);
                self.read_back(copy.tensor)
            }
        });
        JobData { tensors: tensors.collect(), scalars: job.scalars.clone() }
    }

    /// A scratch tensor for a step to write.
    fn output(&mut self, bytes: usize, step: &Step, runs_ahead: bool) -> Part {
        let output = self.add_tensor(TensorState::zeros(bytes, self.devices.gpus()));
        if step.is_poisoned {
            let action = Action::Poison(self.tensors.operand(output)).into();
            let work = Work::Scratch { action, step: None, is_only_timed: false };
            let fill = Task::new(work, TensorIds::new(), smallvec![output.tensor]);
            self.add_task(fill, step.device, runs_ahead);
        }
        output
    }

    /// A scratch tensor with a step's own data. Steps that only read the same data share one.
    fn upload(&mut self, data: &HostBuffer, access: Access) -> Part {
        if access != Access::Read {
            return self.add_tensor(TensorState::new(data.snapshot()));
        }
        if let Some(&(_, part)) = self.uploads.iter().find(|(known, _)| known.is(data)) {
            return part;
        }
        let part = self.add_tensor(TensorState::new(data.snapshot()));
        self.uploads.push((data.clone(), part));
        part
    }

    /// A scratch copy of one of the job's inputs, taken on the job's device before the job runs.
    fn snapshot(&mut self, part: Part, device: DeviceId) -> Part {
        let copy = self.add_tensor(TensorState::zeros(part.len, self.devices.gpus()));
        let (from, to) = (self.tensors.operand(part), self.tensors.operand(copy));
        let action = Action::Copy { from, to }.into();
        let work = Work::Scratch { action, step: None, is_only_timed: false };
        self.add_task(
            Task::new(work, smallvec![part.tensor], smallvec![copy.tensor]),
            device,
            true,
        );
        copy
    }

    /// Returns the host buffer that will have a scratch tensor's contents when the trial ends.
    fn read_back(&mut self, tensor: TensorId) -> HostBuffer {
        let read = admit::read_task(self.tensors.whole(tensor), None);
        admit::admit(Task { origin: self.origin, ..read }, self.tasks, self.tensors, self.devices);
        self.tensors[tensor].host.clone()
    }

    fn add_tensor(&mut self, mut tensor: TensorState) -> Part {
        if self.origin == Origin::BackgroundTrial {
            // The trial's reservation already covers it.
            tensor.footprint = 0;
        }
        let id = self.tensors.insert(tensor);
        self.scratch.push(id);
        self.tensors.whole(id)
    }

    /// A task that runs ahead of the job skips admission and placement. It may read the job's
    /// inputs, since they are on the device already and every later writer waits for the job.
    fn add_task(&mut self, task: Task<W>, device: DeviceId, runs_ahead: bool) {
        let task = Task { origin: self.origin, device: Some(device), ..task };
        if !runs_ahead {
            return admit::admit(task, self.tasks, self.tensors, self.devices);
        }
        let id = admit::insert(task, self.tasks, self.tensors);
        let task = &mut self.tasks[id];
        for &tensor in &task.writes {
            self.tensors[tensor].writer = Some(id);
        }
        assign(id, task, self.tensors, self.devices, self.heaps);
        // It is sent before anything else is placed, so no task needs to wait for its dispatch.
        task.stage = Stage::Dispatched;
        self.ahead.push(id);
    }
}
