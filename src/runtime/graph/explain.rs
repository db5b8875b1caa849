//! What serves each step of a graph.

use std::fmt;
use std::time::Duration;

use foldhash::HashMap;
use serde::Serialize;

use super::Graph;
use super::replay::is_fused;
use super::resolver::Resolver;
use crate::error::Result;
use crate::kernel::Problem;
use crate::message::{KernelSelection, optional_seconds};
use crate::runtime::wait::block_on;

/// One of a graph's jobs, or a group of them that a fused kernel may serve.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct GraphStep {
    /// Its jobs, by their order in the recording, counting from 1.
    pub jobs: Vec<usize>,
    /// The operation of each.
    pub operations: Vec<String>,
    /// Its problem. A group's is of an operation that the runtime has generated.
    pub problem: String,
    /// What serves it and why. A group's reference, `unfused`, runs its jobs one by one.
    pub selection: KernelSelection,
    /// For a fused group, how much sooner it ends than its jobs one by one.
    #[serde(rename = "saved_seconds", serialize_with = "optional_seconds")]
    pub saved: Option<Duration>,
    /// For a group that is not fused, each of its jobs.
    pub members: Vec<GraphStep>,
}

impl Graph {
    /// Its steps in the order that they run, with the scalars of the latest call.
    pub fn explain(&self) -> Result<Vec<GraphStep>> {
        block_on(self.explain_async())
    }

    /// [`Self::explain`], without blocking.
    pub async fn explain_async(&self) -> Result<Vec<GraphStep>> {
        let (runtime, program) = (&self.0.runtime, &self.0.program);
        runtime.refuse_while_recording("a graph cannot be explained")?;
        let plan = self.plan().await?;
        let mut bindings = plan.memory.bindings.clone();
        let device = {
            let mut latest = self.0.latest.lock();
            // The latest scalars might not fit the lengths that the inputs were recorded with.
            if !program.has_varying_inputs() {
                bindings.scalars.clone_from(&latest.scalars);
            }
            latest.device()
        };
        plan.memory.complete(runtime, program, &mut bindings)?;

        // A model's layers have the same few problems.
        let mut known = HashMap::<String, KernelSelection>::default();
        let mut explain = async |indices: Vec<usize>,
                                 own: &Problem,
                                 tuned: &Problem|
               -> Result<GraphStep> {
            let problem = own.to_string();
            let selection = match known.get(&problem) {
                Some(selection) if own.constraints().is_none() => selection.clone(),
                _ => runtime.explain_async(tuned).await?,
            };
            if own.constraints().is_none() {
                known.insert(problem.clone(), selection.clone());
            }
            let operations = indices.iter().map(|&it| program.jobs[it].operation.clone()).collect();
            let jobs = indices.iter().map(|index| index + 1).collect();
            Ok(GraphStep { jobs, operations, problem, selection, saved: None, members: Vec::new() })
        };
        let (mut steps, mut resolver) = (Vec::new(), Resolver::default());
        for step in &plan.steps {
            let mut group = None;
            if let Some(fused) = &step.fused
                && let Some(spec) = fused.resolve(runtime, &bindings, &mut resolver).await
            {
                let (indices, problem) =
                    (step.jobs.iter().map(|it| it.index).collect(), &spec.route.problem);
                let explained = explain(indices, problem, problem).await?;
                if is_fused(&spec, device) {
                    steps.push(GraphStep {
                        saved: explained.selection.saved_by_fusion(),
                        ..explained
                    });
                    continue;
                }
                group = Some(explained);
            }
            let mut members = Vec::new();
            for job in &step.jobs {
                let route =
                    job.resolve(runtime, program, &bindings, &mut resolver).await?.route().clone();
                members
                    .push(explain(vec![job.index], &route.problem, &route.tuned().problem).await?);
            }
            match group {
                Some(group) => steps.push(GraphStep { members, ..group }),
                None => steps.extend(members),
            }
        }
        Ok(steps)
    }
}

/// `2+3 silu+mul: simd CHUNK=65536 on cpu (5.1µs): it is the fastest proven candidate; saves 2.9µs`.
impl fmt::Display for GraphStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let jobs = Vec::from_iter(self.jobs.iter().map(usize::to_string)).join("+");
        write!(f, "{jobs} {}: {}", self.operations.join("+"), self.selection)?;
        if let Some(saved) = self.saved {
            write!(f, "; saves {saved:.2?}")?;
        }
        self.members.iter().try_for_each(|member| write!(f, "\n  {member}"))
    }
}
