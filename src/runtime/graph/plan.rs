//! A program made ready to replay: its steps in order, with their memory.

use std::sync::Arc;

use foldhash::HashSet;

use super::contiguity::{Assumption, needless_copies};
use super::dataflow::Dataflow;
use super::fusion::{self, FusedJob};
use super::memory::Memory;
use super::outside::Outside;
use super::program::{Bindings, Program};
use super::resolver::Resolver;
use super::version::Memo;
use crate::error::Result;
use crate::kernel::{Implementations, Problem, Target};
use crate::runtime::Runtime;
use crate::runtime::staging::Resolved;
use crate::scheduler::JobSpec;

pub(super) struct Plan {
    pub memory: Memory,
    pub steps: Vec<Step>,
    assumptions: Vec<Assumption>,
    pub outside: Outside,
    /// Whether a replay may be captured.
    pub is_repeatable: bool,
    /// Each operation that it uses, as it was when the plan was made.
    operations: Vec<Arc<Implementations>>,
}

/// One recorded job, or a group of them that a fused kernel may serve.
pub(super) struct Step {
    pub jobs: Vec<PlannedJob>,
    pub fused: Option<Fused>,
}

pub(super) struct PlannedJob {
    /// Its index among the recorded jobs.
    pub index: usize,
    memo: Memo,
}

pub(super) struct Fused {
    job: FusedJob,
    memo: Memo,
}

impl Plan {
    pub async fn new(runtime: &Runtime, program: &Program, target: Target) -> Result<Self> {
        let flow = Dataflow::of(runtime, program)?;
        let groups = fusion::group(runtime, &flow, target).await;
        let order = Vec::from_iter(groups.iter().map(|(jobs, _)| jobs.clone()));
        let memory = Memory::plan(runtime, &flow, &order)?;

        let (mut steps, mut resolver) = (Vec::new(), Resolver::default());
        for (indices, fused) in groups {
            let mut step = Step { jobs: Vec::new(), fused: None };
            for index in indices {
                let job = PlannedJob::new(index, program, &memory);
                if job.memo.is_fixed() {
                    job.resolve(runtime, program, &memory.bindings, &mut resolver).await?;
                }
                step.jobs.push(job);
            }
            // If a group cannot be served as one, its jobs still can.
            if let Some(job) = fused
                && let Ok(views) = job.views(&memory.bindings)
                && let Ok(builder) = job.builder(runtime, &memory.bindings, &views)
                && let Ok((_, problem)) = builder.check()
                && step
                    .jobs
                    .iter()
                    .all(|it| is_constrained_alike(runtime, &flow.jobs[it.index].problem, &problem))
                && resolver.resolve(&builder).await.is_ok()
            {
                step.fused = Some(Fused::new(job, &memory));
            }
            steps.push(step);
        }
        let assumptions =
            program.made_contiguous.iter().filter_map(|it| Assumption::of(&flow, it)).collect();
        let (outside, is_repeatable) = (Outside::of(&flow), flow.is_repeatable());
        let mut operations = Vec::from_iter(flow.jobs.into_iter().map(|job| job.kernels));
        operations.sort_by_key(Arc::as_ptr);
        operations.dedup_by_key(|kernels| Arc::as_ptr(kernels));
        Ok(Self { memory, steps, assumptions, outside, is_repeatable, operations })
    }

    /// Another plan for one call, if a `contiguous` that was recorded as a copy is none there, and a
    /// write may show that. It runs the other jobs one by one, and shares no memory.
    pub fn without_copies(&self, program: &Program, bindings: &Bindings) -> Result<Option<Self>> {
        let needless = needless_copies(&self.assumptions, program, bindings)?;
        if needless.is_empty() {
            return Ok(None);
        }
        let copies = HashSet::from_iter(needless.iter().map(|made| made.next_job - 1));
        let sources = needless.iter().filter_map(|made| Some((made.copy?, made.source))).collect();
        let memory = Memory::unshared(program, sources);
        let step =
            |index| Step { jobs: vec![PlannedJob::new(index, program, &memory)], fused: None };
        let steps =
            (0..program.jobs.len()).filter(|index| !copies.contains(index)).map(step).collect();
        let (assumptions, outside, operations) = (Vec::new(), self.outside.clone(), Vec::new());
        Ok(Some(Self { memory, steps, assumptions, outside, is_repeatable: false, operations }))
    }

    /// The same steps, for one call that shares no temporary with any other.
    pub fn private(&self, program: &Program) -> Self {
        let memory = self.memory.private(program);
        let step = |Step { jobs, fused }: &Step| Step {
            jobs: jobs.iter().map(|job| PlannedJob::new(job.index, program, &memory)).collect(),
            fused: fused.as_ref().map(|it| Fused::new(it.job.clone(), &memory)),
        };
        let steps = self.steps.iter().map(step).collect();
        let (assumptions, outside) = (Vec::new(), self.outside.clone());
        Self { memory, steps, assumptions, outside, operations: Vec::new(), ..*self }
    }

    /// Whether the CPU would fuse more with a plan of its own.
    pub fn hides_a_chain(&self) -> bool {
        self.steps.iter().flat_map(|step| &step.fused).any(|fused| fused.job.hides_a_chain)
    }

    /// Whether its operations still have the signatures and the references that it was made for.
    pub fn is_current(&self, runtime: &Runtime) -> bool {
        self.operations.iter().all(|then| {
            runtime.core.index.find(then.operation.name()).is_some_and(|now| {
                Arc::ptr_eq(&now.operation, &then.operation)
                    && now.reference_identities == then.reference_identities
            })
        })
    }
}

impl PlannedJob {
    fn new(index: usize, program: &Program, memory: &Memory) -> Self {
        let job = &program.jobs[index];
        Self { index, memo: Memo::new(job.tensors(), job.scalars(), &memory.bindings) }
    }

    pub async fn resolve(
        &self,
        runtime: &Runtime,
        program: &Program,
        bindings: &Bindings,
        resolver: &mut Resolver,
    ) -> Result<Resolved> {
        let check = async {
            let job = program.jobs[self.index].builder(runtime, bindings)?;
            // Boxed, to keep the future small when there is nothing to check.
            Box::pin(resolver.resolve(&job)).await
        };
        let resolved = self.memo.get_or_check(bindings, check).await;
        resolved.map_err(|error| error.at(format!("job {}", self.index + 1)))
    }
}

impl Fused {
    fn new(job: FusedJob, memory: &Memory) -> Self {
        Self { memo: Memo::new(job.tensors(), job.scalars(), &memory.bindings), job }
    }

    /// The group as one job, unless this call's views would need copies for that.
    pub async fn resolve(
        &self,
        runtime: &Runtime,
        bindings: &Bindings,
        resolver: &mut Resolver,
    ) -> Option<Arc<JobSpec>> {
        let check = async {
            let views = self.job.views(bindings)?;
            Box::pin(resolver.resolve(&self.job.builder(runtime, bindings, &views)?)).await
        };
        let resolved = self.memo.get_or_check(bindings, check).await;
        if let Ok(Resolved::Single(job)) = resolved { Some(job) } else { None }
    }
}

/// Whether each of the runtime's constraints and pins on a job applies to its group too.
fn is_constrained_alike(runtime: &Runtime, job: &Problem, group: &Problem) -> bool {
    runtime.core.context.constraints(job).all(|rule| rule.applies_to(group))
}
