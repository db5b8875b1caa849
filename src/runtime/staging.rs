//! Calls with strided views. Each view is passed to the kernel as it is, if the operation's
//! references can read it. Otherwise the kernel gets a contiguous copy.
//!
//! The copies are jobs of the built-in operation `kernelyard.strided_copy`, before and after the call's own.

use std::sync::{Arc, OnceLock};

use super::broadcast::Replacements;
use super::call::Checked;
use super::graph::Recorder;
use super::shared::Usage;
use super::wait::block_on;
use super::{JobBuilder, Runtime, Tensor};
use crate::error::{Error, Result};
use crate::kernel::{Constraints, DType, Implementations, Problem};
use crate::message::{Priority, TensorId};
use crate::route::Route;
use crate::scheduler::{JobSpec, StagedCall};
use crate::view::{MAX_AXES, View, ViewKind};

/// A call that is ready for the scheduler.
#[derive(Clone)]
pub(super) enum Resolved {
    Single(Arc<JobSpec>),
    Staged(Arc<StagedJobs>),
}

/// A call, with what it needs if it uses shared memory.
#[derive(Clone)]
pub(super) struct Submission {
    pub resolved: Resolved,
    /// The views that stand for its overlapping imports. They must live until it is submitted.
    pub merged: Replacements,
    pub usage: Option<Usage>,
}

impl From<Resolved> for Submission {
    fn from(resolved: Resolved) -> Self {
        Self { resolved, merged: Replacements::new(), usage: None }
    }
}

/// A call's own job, among the copies that its views need.
pub(super) struct StagedJobs {
    pub steps: Vec<JobSpec>,
    /// The index of its own job.
    pub own: usize,
    reads: Vec<TensorId>,
    writes: Vec<TensorId>,
    /// Kept alive until the jobs are submitted.
    _copies: Vec<Tensor>,
}

impl Resolved {
    pub fn route(&self) -> &Arc<Route> {
        match self {
            Self::Single(job) => &job.route,
            Self::Staged(jobs) => &jobs.steps[jobs.own].route,
        }
    }

    /// Whether the selector has stopped updating one of its routes.
    pub fn is_retired(&self) -> bool {
        let is_retired = |job: &JobSpec| !job.route.is_current();
        match self {
            Self::Single(job) => is_retired(job),
            Self::Staged(jobs) => jobs.steps.iter().any(is_retired),
        }
    }
}

impl StagedJobs {
    /// The jobs of one submit, in order.
    pub fn specs(&self) -> impl ExactSizeIterator<Item = Arc<JobSpec>> {
        let call = Arc::new(StagedCall {
            route: self.steps[self.own].route.clone(),
            reads: self.reads.clone(),
            writes: self.writes.clone(),
            device: OnceLock::new(),
        });
        self.steps
            .iter()
            .map(move |job| JobSpec { staged: Some(call.clone()), ..job.clone() }.into())
    }
}

impl JobBuilder<'_> {
    /// Resolves a call that has a strided view.
    pub(super) async fn resolve_views(
        &self,
        checked: &Checked<'_>,
        kernels: &Arc<Implementations>,
    ) -> Result<Resolved> {
        let (transposed, flags) = transposed_views(checked)?;
        if !flags.is_empty() {
            let mut job = self.replacing(&transposed);
            job.args.retain(|(name, _)| flags.iter().all(|(flag, _)| flag != name));
            let job = flags.iter().fold(job, |job, &(flag, value)| job.arg(flag, value));
            // A requirement or a constraint may rule out the other value of a flag.
            if let Ok(checked) = job.validate(&kernels.operation)
                && let Ok(resolved) = job.stage(&checked, kernels).await
            {
                return Ok(resolved);
            }
        }
        self.stage(checked, kernels).await
    }

    async fn stage(
        &self,
        checked: &Checked<'_>,
        kernels: &Arc<Implementations>,
    ) -> Result<Resolved> {
        let problem = self.with_readable_views(checked, kernels);
        let route = match self.find_route(&problem, &checked.scalars, kernels).await {
            // Constraints may allow only kernels that do not read strides.
            Err(_) if problem != checked.problem => {
                self.find_route(&checked.problem, &checked.scalars, kernels).await?
            }
            route => route?,
        };
        let mut own = self.job_spec(route, checked);
        let (mut before, mut after, mut copies) = (Vec::new(), Vec::new(), Vec::new());
        let (mut reads, mut writes) = (Vec::new(), Vec::new());
        let constraints = self.constraints.and_then(|it| it.devices_for(&checked.problem));
        for (position, arg, tensor) in checked.given() {
            let id = tensor.part().tensor;
            if (arg.access.reads() || !tensor.is_whole()) && !reads.contains(&id) {
                reads.push(id);
            }
            if arg.access.writes() {
                writes.push(id);
            }
            if own.route.problem.view_kind(position).is_some() {
                let (part, view) = tensor.in_aligned_part();
                own.tensors[position] = part;
                own.scalars.extend(arg.as_seen(view).values());
            } else if !tensor.is_contiguous() {
                let copy = self.runtime.zeros_of(tensor.shape(), tensor.dtype())?;
                let copy_job =
                    |from, to| self.runtime.copy_job(from, to, constraints.as_ref(), self.priority);
                let located = |error: Error| error.at(format!("`{}`", arg.name)).at(self.operation);
                if arg.access.reads() {
                    before.push(copy_job(tensor, &copy).await.map_err(located)?);
                }
                if arg.access.writes() {
                    after.push(copy_job(&copy, tensor).await.map_err(located)?);
                }
                own.tensors[position] = copy.part();
                copies.push(copy);
            }
        }
        if copies.is_empty() {
            return Ok(Resolved::Single(own.into()));
        }
        let index = before.len();
        let steps = before.into_iter().chain([own]).chain(after).collect();
        Ok(Resolved::Staged(
            StagedJobs { steps, own: index, reads, writes, _copies: copies }.into(),
        ))
    }

    /// The call's problem, with those of its views that its kernel will read in place.
    fn with_readable_views(&self, checked: &Checked<'_>, kernels: &Implementations) -> Problem {
        let mut kinds = Vec::new();
        for (position, arg, tensor) in checked.given() {
            // As for a contiguous view, an argument that shares its tensor with an output is copied.
            let is_shared = checked.given().any(|(other, arg, it)| {
                other != position && arg.access.writes() && it.part().tensor == tensor.part().tensor
            });
            // A CPU kernel turns every byte of a tensor of flags into 0 or 1, and the bytes between a
            // shared one's elements may be anything.
            if tensor.dtype() == DType::Bool && arg.access.writes() && tensor.is_shared() {
                continue;
            }
            let mut strides = kernels.references.iter().flat_map(|it| it.template().strides());
            if !tensor.is_contiguous() && !is_shared && strides.any(|(own, _)| own == position) {
                let view = arg.as_seen(tensor.in_aligned_part().1);
                kinds.push((position, ViewKind::of(&view, tensor.dtype())));
            }
        }
        let add = |problem: Problem, &(position, kind): &(usize, ViewKind)| {
            problem.with_view(position, kind)
        };
        let all = kinds.iter().fold(checked.problem.clone(), add);
        // Only a problem whose views can be read has a route, so this saves checking again.
        let bucket = self.runtime.core.context.bucket(&all, Some(&checked.scalars), kernels);
        if bucket.iter().chain([&all]).any(|it| self.runtime.core.routes.contains_key(it)) {
            return all;
        }
        kinds.iter().fold(checked.problem.clone(), |problem, kind| {
            let more = add(problem.clone(), kind);
            if kernels.can_read_views(&more, self.runtime.all_devices()) { more } else { problem }
        })
    }
}

/// Finds each flag of `transposed_if` whose arguments would all be contiguous with their last two
/// axes swapped. Returns those arguments so swapped, and the flags with their other values.
fn transposed_views<'a>(checked: &'a Checked<'_>) -> Result<(Replacements, Vec<(&'a str, bool)>)> {
    let (mut replacements, mut flags) = (Vec::new(), Vec::new());
    let flag_of = |arg| checked.problem.transposed_if(arg);
    for (_, arg, tensor) in checked.given() {
        let Some((flag, value)) = flag_of(arg) else { continue };
        if tensor.is_contiguous() || flags.contains(&(flag, !value)) {
            continue;
        }
        let mut swapped = Vec::new();
        for (_, arg, tensor) in
            checked.given().filter(|(_, it, _)| flag_of(it) == Some((flag, value)))
        {
            let rank = tensor.shape().len();
            let axes = Vec::from_iter((0..rank - 2).chain([rank - 1, rank - 2]));
            swapped.push((arg.name.clone(), tensor.permute(axes)?));
        }
        if swapped.iter().all(|(_, tensor)| tensor.is_contiguous()) {
            replacements.extend(swapped);
            flags.push((flag, !value));
        }
    }
    Ok((replacements, flags))
}

impl Runtime {
    /// A job that copies between two tensors of one shape and type, which share no memory and are
    /// not empty. One is strided or shared, and the other is a whole tensor of the runtime's own.
    async fn copy_job(
        &self,
        from: &Tensor,
        to: &Tensor,
        constraints: Option<&Constraints>,
        priority: Priority,
    ) -> Result<JobSpec> {
        // Elements of any type are copied as words if they can be, and otherwise as bytes.
        let scatters = from.is_contiguous() && !from.is_shared();
        let (strided, contiguous) = if scatters { (to, from) } else { (from, to) };
        let bytes = strided.view().in_bytes(strided.dtype().size());
        let (view, dtype) = match bytes.in_elements(DType::U32.size()) {
            Some(words) if strided.is_aligned_to(DType::U32.size()) => (words, DType::U32),
            _ => (bytes, DType::U8),
        };
        if view.axes.len() > MAX_AXES {
            return Err(Error::call(format!(
                "the view has too many axes that cannot be merged; a copy takes {}",
                MAX_AXES - 1
            )));
        }
        let contiguous = contiguous.with_view(View::contiguous(0, &view.shape()), dtype);
        let strided = strided.with_view(view, dtype);
        let (x, out, position) =
            if scatters { (&contiguous, &strided, 1) } else { (&strided, &contiguous, 0) };

        let mut job =
            self.job("kernelyard.strided_copy").arg("x", x).arg("out", out).priority(priority);
        job.constraints = constraints;
        let kernels = self.core.index.get(job.operation)?;
        let checked = job.validate(&kernels.operation).map_err(|error| error.at(job.operation))?;
        let (part, view) = strided.in_aligned_part();
        let problem = checked.problem.clone().with_view(position, ViewKind::of(&view, dtype));
        let mut spec =
            job.job_spec(job.find_route(&problem, &checked.scalars, &kernels).await?, &checked);
        spec.tensors[position] = part;
        spec.scalars.extend(view.values());
        Ok(spec)
    }

    /// Submits a copy between a strided or shared view and a whole tensor.
    pub(super) async fn submit_copy(&self, from: &Tensor, to: &Tensor) -> Result<()> {
        if from.bytes() == 0 {
            return Ok(());
        }
        let job = Box::pin(self.copy_job(from, to, None, Priority::Normal)).await?;
        from.ask_guards(false)?;
        to.ask_guards(true)?;
        let usage = self.usage([from, to].into_iter())?;
        let call = Submission { usage, ..Resolved::Single(job.into()).into() };
        self.core.driver.submit_async(call).await?.enqueued_async().await
    }
}

impl Tensor {
    /// The tensor itself if it [is contiguous](Self::is_contiguous), and otherwise a copy that is.
    ///
    /// The copy is a job, so this blocks only at the admission limit.
    pub fn contiguous(&self) -> Result<Self> {
        block_on(self.contiguous_async())
    }

    /// [`Self::contiguous`], without blocking.
    pub async fn contiguous_async(&self) -> Result<Self> {
        if let Some(recorder) = Recorder::of(self.runtime()) {
            let mut copy = None;
            if !self.is_contiguous() {
                let job = self.runtime().job("copy").arg("x", self);
                copy = Some(job.call_async().await?.tensor("out")?);
            }
            recorder.made_contiguous(self, copy.as_ref())?;
            return Ok(copy.unwrap_or_else(|| self.clone()));
        }
        if self.is_contiguous() {
            return Ok(self.clone());
        }
        self.check_usable(self.runtime())?;
        self.copied().await
    }

    /// A contiguous copy of a strided or shared tensor.
    pub(super) async fn copied(&self) -> Result<Self> {
        let copy = self.runtime().zeros_of(self.shape(), self.dtype())?;
        Self::pass_on_origin([self].into_iter(), [&copy]);
        self.runtime().submit_copy(self, &copy).await?;
        Ok(copy)
    }
}
