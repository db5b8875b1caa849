//! One call of a graph: checking its arguments, and submitting its jobs as one.

use std::sync::{Arc, OnceLock};

use super::plan::Plan;
use super::program::{Bindings, Input};
use super::resolver::Resolver;
use super::version::Inputs;
use super::{Capture, Graph};
use crate::error::{Error, Result, suggest};
use crate::kernel::Value;
use crate::message::{DeviceId, Priority};
use crate::route::Chosen;
use crate::runtime::staging::{Resolved, StagedJobs};
use crate::runtime::wait::block_on;
use crate::runtime::{Argument, Outputs, Tensor};
use crate::scheduler::{CaptureRequest, Group, JobSpec, Replay};

/// A call of a [`Graph`] that has not been submitted.
#[derive(Debug, Clone)]
#[must_use = "a replay does nothing until it is called"]
pub struct ReplayBuilder<'a> {
    graph: &'a Graph,
    args: Vec<(&'a str, Argument<'a>)>,
    priority: Priority,
    weight: u32,
}

struct Submitted {
    outputs: Outputs,
    replay: Arc<Replay>,
    /// Those of a replay that is to be captured.
    temporaries: Vec<Tensor>,
}

/// What the latest calls leave for the next.
#[derive(Default)]
pub(super) struct Latest {
    /// Where a replay last ran. Whether a group is fused follows that device's choice.
    device: Option<DeviceId>,
    /// A replay whose device was not known when it was submitted.
    unplaced: Option<Arc<Replay>>,
    inputs: Inputs,
    /// Those of the latest call that was accepted.
    pub scalars: Vec<Value>,
}

impl Latest {
    pub fn device(&mut self) -> Option<DeviceId> {
        if let Some(placed) =
            self.unplaced.take_if(|it| it.device.get().is_some() || Arc::strong_count(it) == 1)
        {
            self.device = placed.device.get().copied().or(self.device);
        }
        self.device
    }
}

impl Graph {
    /// Begins a call. Any mistake in it is reported when it is submitted.
    pub fn replay(&self) -> ReplayBuilder<'_> {
        ReplayBuilder { graph: self, args: Vec::new(), priority: Priority::Normal, weight: 1 }
    }
}

impl<'a> ReplayBuilder<'a> {
    /// Gives one of the graph's inputs. Every input must be given.
    pub fn arg(mut self, name: &'a str, value: impl Into<Argument<'a>>) -> Self {
        self.args.push((name, value.into()));
        self
    }

    /// Sets the priority of all its jobs.
    pub fn priority(mut self, priority: Priority) -> Self {
        self.priority = priority;
        self
    }

    /// Sets how many calls it counts as, for what its jobs earn. At 0, no job is timed and no trial
    /// runs in it, which suits a caller that times the whole call.
    #[doc(hidden)]
    pub fn weight(mut self, calls: u32) -> Self {
        self.weight = calls;
        self
    }

    /// Submits the graph's jobs as one [`Job`](crate::Job), and returns its outputs. It submits
    /// nothing if any job has a mistake, and blocks only at the admission limit.
    ///
    /// An output that the graph makes is new at each call. If a job fails, everything that the graph
    /// writes is poisoned.
    pub fn call(&self) -> Result<Outputs> {
        block_on(self.call_async())
    }

    /// [`Self::call`], without blocking.
    pub async fn call_async(&self) -> Result<Outputs> {
        Ok(self.submit(false).await.map_err(|error| self.graph.locate(error))?.outputs)
    }

    /// [`Self::call_async`], for a call at weight 0 whose inputs are all shared on CUDA. Once its job is
    /// [enqueued](crate::Job::enqueued), the function gives the call as one launch, if it can be one.
    #[doc(hidden)]
    pub async fn capture_async(
        &self,
    ) -> Result<(Outputs, impl FnOnce() -> Option<Capture> + use<>)> {
        let Submitted { outputs, replay, temporaries } =
            self.submit(true).await.map_err(|error| self.graph.locate(error))?;
        let graph = self.graph.clone();
        Ok((outputs, move || Capture::of(graph, &replay, temporaries)))
    }

    async fn submit(&self, captures: bool) -> Result<Submitted> {
        let shared = &*self.graph.0;
        let (runtime, program) = (&shared.runtime, &shared.program);
        runtime.refuse_while_recording("it cannot be called")?;
        let mut plan = self.graph.plan().await?;
        let mut bindings = self.bind(&plan)?;
        if let Some(other) = plan.without_copies(program, &bindings)? {
            bindings = self.bind(&other)?;
            plan = Arc::new(other);
        }
        // The copies of staged jobs must not be released before the replay is enqueued.
        let (mut staged, mut temporaries) = (Vec::new(), Vec::new());
        let mut replay = self.resolve(&plan, &mut bindings, &mut staged).await?;
        if captures && plan.is_repeatable && Capture::is_worthwhile(&replay) {
            let private = plan.private(program);
            bindings = self.bind(&private)?;
            replay = Box::pin(self.resolve(&private, &mut bindings, &mut staged)).await?;
            replay.capture = Some(CaptureRequest::default());
            temporaries = private.memory.temporaries(&bindings);
        }

        let (replay, driver) = (Arc::new(replay), &runtime.core.driver);
        let usage = runtime.usage(plan.outside.tensors(&bindings))?;
        let job =
            driver.submit_replay(driver.admission.admit_async().await?, replay.clone(), usage);
        let made = program.outputs.iter().map(|(_, id)| &bindings.tensors[*id]);
        Tensor::pass_on_origin(plan.outside.tensors(&bindings), made);
        let mut latest = shared.latest.lock();
        latest.unplaced.get_or_insert_with(|| replay.clone());
        latest.scalars.clone_from(&bindings.scalars);
        drop(latest);
        let outputs =
            program.outputs.iter().map(|(name, id)| (name.clone(), bindings.tensors[*id].clone()));
        Ok(Submitted { outputs: Outputs::new(job, outputs.collect()), replay, temporaries })
    }

    /// The jobs of a call, each checked and with its route.
    async fn resolve(
        &self,
        plan: &Plan,
        bindings: &mut Bindings,
        staged: &mut Vec<Arc<StagedJobs>>,
    ) -> Result<Replay> {
        let shared = &*self.graph.0;
        let (runtime, program) = (&shared.runtime, &shared.program);
        let device = {
            let mut latest = shared.latest.lock();
            latest.inputs.update(program, bindings);
            latest.device()
        };
        let mut replay = Replay {
            name: shared.name.clone(),
            jobs: Vec::with_capacity(program.jobs.len()),
            numbers: Vec::with_capacity(program.jobs.len()),
            groups: Vec::new(),
            priority: self.priority,
            weight: self.weight,
            device: OnceLock::new(),
            failure: OnceLock::new(),
            capture: None,
        };
        let mut resolver = Resolver::default();
        for step in &plan.steps {
            let (start, mut group) = (replay.jobs.len(), None);
            if let Some(fused) = &step.fused {
                group = fused.resolve(runtime, bindings, &mut resolver).await;
            }
            if let Some(spec) = group.take_if(|spec| is_fused(spec, device)) {
                replay.jobs.push(spec);
                replay.numbers.push(step.jobs[0].index + 1);
                continue;
            }
            for job in &step.jobs {
                match job.resolve(runtime, program, bindings, &mut resolver).await? {
                    Resolved::Single(spec) => replay.jobs.push(spec),
                    Resolved::Staged(jobs) => {
                        replay.jobs.extend(jobs.steps.iter().cloned().map(Arc::new));
                        staged.push(jobs);
                    }
                }
                replay.numbers.resize(replay.jobs.len(), job.index + 1);
            }
            replay.groups.extend(group.map(|spec| Group { spec, jobs: start..replay.jobs.len() }));
        }
        Ok(replay)
    }

    /// The plan's bindings, with this call's inputs and all that follows from them.
    fn bind(&self, plan: &Plan) -> Result<Bindings> {
        let (runtime, inputs) = (&self.graph.0.runtime, &self.graph.0.program.inputs);
        let (mut bindings, mut is_given) =
            (plan.memory.bindings.clone(), vec![false; inputs.len()]);
        for (order, &(name, ref argument)) in self.args.iter().enumerate() {
            let is_named =
                |&position: &usize| inputs.get(position).is_some_and(|(own, _)| own == name);
            // They usually come in the order that they were added.
            let Some(position) = [order].into_iter().chain(0..inputs.len()).find(is_named) else {
                let hint = suggest(name, inputs.iter().map(|(known, _)| known.as_str()));
                return Err(Error::call(format!("there is no input `{name}`{hint}")));
            };
            let refuse = |why: String| Err(Error::call(format!("`{name}` {why}")));
            let located = |error: Error| error.at(format!("`{name}`"));
            match (inputs[position].1, argument) {
                _ if std::mem::replace(&mut is_given[position], true) => {
                    return refuse("is given twice".into());
                }
                (Input::Tensor(id), Argument::Tensor(tensor)) => {
                    tensor.check_usable(runtime).map_err(located)?;
                    bindings.tensors.set(id, (*tensor).clone());
                    let recorded = &plan.memory.bindings.tensors[id];
                    let (shape, varies) =
                        (tensor.shape(), &self.graph.0.program.variables[id].varies);
                    let fits = |axis: usize| varies[axis] || shape[axis] == recorded.shape()[axis];
                    if (varies.len(), recorded.dtype()) != (shape.len(), tensor.dtype())
                        || !(0..shape.len()).all(fits)
                    {
                        return refuse(format!(
                            "is a {tensor:?}, but the graph was recorded with a {recorded:?}"
                        ));
                    }
                }
                (Input::Scalar(index), Argument::Scalar(value)) => {
                    bindings.scalars[index] = value.clone()
                }
                (Input::Scalar(index), Argument::Symbol(symbol)) => {
                    bindings.scalars[index] = symbol.example(None).map_err(located)?;
                }
                (Input::Tensor(_), _) => return refuse("must be a tensor, not a scalar".into()),
                (Input::Scalar(_), _) => return refuse("must be a scalar, not a tensor".into()),
            }
        }
        if let Some(position) = is_given.iter().position(|is_given| !is_given) {
            return Err(Error::call(format!("the input `{}` is missing", inputs[position].0)));
        }
        plan.outside.prepare(&self.graph.0.program, &mut bindings)?;
        plan.memory.complete(runtime, &self.graph.0.program, &mut bindings)?;
        Ok(bindings)
    }
}

/// Whether the selector has a fused kernel serve a group, on this device or else on its fastest.
pub(super) fn is_fused(group: &JobSpec, device: Option<DeviceId>) -> bool {
    let plan = group.route.plan();
    Chosen::on(device.unwrap_or(plan[0].device), &plan)
        .is_some_and(|it| !it.kernel.template().is_unfused())
}
