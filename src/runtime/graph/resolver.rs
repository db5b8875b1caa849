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

/// A job with no constraints, whose kernel gets each tensor just as it was given.
struct Pattern {
    args: Vec<(String, Given)>,
    spec: Arc<JobSpec>,
}

enum Given {
    /// With its position in the signature.
    Tensor(Tensor, usize),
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
                    let is_plain = tensor.is_contiguous() && problem.view_kind(position).is_none();
                    is_plain.then(|| Given::Tensor((*tensor).clone(), position))?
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
            (Given::Scalar(own), Argument::Scalar(value)) => own.is_identical(value),
            _ => false,
        });
        let mut spec = are_alike.then(|| JobSpec::clone(&self.spec))?;
        for ((_, own), (_, argument)) in pairs() {
            if let (Given::Tensor(_, position), Argument::Tensor(tensor)) = (own, argument) {
                spec.tensors[*position] = tensor.part();
            }
        }
        // Outputs in one tensor may overlap, which takes the full check.
        let written = || {
            let all = operation.tensors().iter().zip(&spec.tensors);
            all.filter(|(arg, _)| arg.access.writes()).map(|(_, part)| part.tensor)
        };
        let are_apart =
            written().enumerate().all(|(index, own)| written().take(index).all(|it| it != own));
        are_apart.then_some(spec)
    }
}
