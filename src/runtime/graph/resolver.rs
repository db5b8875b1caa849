//! Checks the jobs whose arguments have changed, in one call of a graph.
//!
//! A model's layers differ only in their tensors. So a job that is like an earlier one takes over that
//! one's check and its route.

use std::sync::Arc;

use crate::error::Result;
use crate::kernel::Value;
use crate::runtime::staging::Resolved;
use crate::runtime::{Argument, JobBuilder, Tensor};
use crate::scheduler::JobSpec;

/// Each job is compared with this many earlier ones at most.
const MAX_PATTERNS: usize = 32;

#[derive(Default)]
pub(super) struct Resolver(Vec<Pattern>);

/// A job with no constraints, whose kernel gets each tensor in place.
struct Pattern {
    args: Vec<(String, Given)>,
    spec: Arc<JobSpec>,
}

enum Given {
    /// With its position in the signature.
    Tensor(Tensor, usize),
    /// The same, for one whose strides the kernel reads.
    View(Tensor, usize),
    Scalar(Value),
}

impl Resolver {
    pub async fn resolve(&mut self, job: &JobBuilder<'_>) -> Result<Resolved> {
        if let Some(spec) = self.0.iter().find_map(|pattern| pattern.apply(job)) {
            return Ok(Resolved::Single(spec.into()));
        }
        let resolved = job.resolve().await?;
        if let Resolved::Single(spec) = &resolved
            && self.0.len() < MAX_PATTERNS
        {
            self.0.extend(Pattern::of(job, spec));
        }
        Ok(resolved)
    }
}

impl Pattern {
    fn of(job: &JobBuilder<'_>, spec: &Arc<JobSpec>) -> Option<Self> {
        let problem = &spec.route.problem;
        let given = |(name, argument): &(&str, Argument<'_>)| {
            let given = match argument {
                Argument::Tensor(tensor) => {
                    let (position, _) = problem.operation().tensor(name).ok()?;
                    match problem.view_kind(position) {
                        Some(_) => Given::View((*tensor).clone(), position),
                        None if tensor.is_contiguous() => {
                            Given::Tensor((*tensor).clone(), position)
                        }
                        None => return None,
                    }
                }
                Argument::Scalar(value) => Given::Scalar(value.clone()),
                Argument::Symbol(_) => return None,
            };
            Some(((*name).to_owned(), given))
        };
        let args = job.args.iter().map(given).collect::<Option<_>>()?;
        job.constraints.is_none().then(|| Self { args, spec: spec.clone() })
    }

    /// `None` unless a job differs from it only in where its tensors are.
    fn apply(&self, job: &JobBuilder<'_>) -> Option<JobSpec> {
        let operation = self.spec.route.problem.operation();
        if (job.args.len(), job.operation) != (self.args.len(), operation.name())
            || job.constraints.is_some()
        {
            return None;
        }
        let pairs = || self.args.iter().zip(&job.args);
        let are_alike = pairs().all(|((own_name, own), (name, argument))| match (own, argument) {
            _ if own_name != name => false,
            (Given::Tensor(own, _), Argument::Tensor(tensor)) => {
                (own.shape(), own.dtype()) == (tensor.shape(), tensor.dtype())
                    && tensor.is_contiguous()
            }
            (Given::View(own, _), Argument::Tensor(tensor)) => {
                let layout = |it: &Tensor| {
                    let (part, view) = it.in_aligned_part();
                    (part.start, part.len, view, it.dtype(), it.is_shared())
                };
                layout(own) == layout(tensor)
            }
            (Given::Scalar(own), Argument::Scalar(value)) => own.is_identical(value),
            _ => false,
        });
        let mut spec = are_alike.then(|| JobSpec::clone(&self.spec))?;
        for ((_, own), (_, argument)) in pairs() {
            match (own, argument) {
                (&Given::Tensor(_, at), Argument::Tensor(it)) => spec.tensors[at] = it.part(),
                (&Given::View(_, at), Argument::Tensor(it)) => {
                    spec.tensors[at].tensor = it.part().tensor
                }
                _ => {}
            }
        }
        // Outputs in one tensor may overlap, and a view of an output's tensor needs a copy. Both take
        // the full check.
        let is_written = |at: usize| operation.tensors()[at].access.writes();
        let is_view = |at| spec.route.problem.view_kind(at).is_some();
        let clash = |a: usize, b: usize| {
            spec.tensors[a].tensor == spec.tensors[b].tensor
                && (a != b && is_written(a))
                && (is_written(b) || is_view(b))
        };
        let positions = || 0..spec.tensors.len();
        let has_clash = positions().any(|a| positions().any(|b| clash(a, b)));
        (!has_clash).then_some(spec)
    }
}
