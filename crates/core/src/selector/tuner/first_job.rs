//! What a submitting thread works out for a new problem, without waiting for the learner.

use std::sync::Arc;

use super::builder::TrialBuilder;
use super::problem::ProblemTuner;
use crate::error::{Error, Result};
use crate::kernel::{Implementations, Problem};
use crate::message::{ComparisonSpec, ProofScope};
use crate::proof::Verdict;
use crate::route::Route;
use crate::selector::context::Context;

/// The most proofs that a first job waits for, so that many wrong kernels cannot stall it for long.
const MAX_FIRST_PROOFS: usize = 4;

impl Context {
    /// The route for a problem's first job. `may_predict` is the answer of [`Self::may_predict`].
    pub fn first_route(
        &self,
        problem: &Problem,
        implementations: &Arc<Implementations>,
        may_predict: bool,
    ) -> Result<Route> {
        ProblemTuner::start(problem.clone(), implementations, self, may_predict).route(self)
    }

    /// Proofs of a few allowed candidates, for when constraints leave nothing that may serve.
    pub fn first_proofs(
        &self,
        problem: &Problem,
        implementations: &Arc<Implementations>,
    ) -> Vec<(ComparisonSpec, ProofScope)> {
        // The runtime cannot launch an external kernel for a proof.
        if !self.is_constrained(problem) || problem.external_device().is_some() {
            return Vec::new();
        }
        let tuner = ProblemTuner::new(problem.clone(), implementations, self);
        let mut devices = Vec::from_iter(&tuner.devices);
        devices.sort_by(|a, b| a.candidates.roofline.total_cmp(&b.candidates.roofline));
        let mut proofs = Vec::new();
        for device in devices {
            let source = tuner.task.source(self, device.id);
            let builder = TrialBuilder::new(&tuner, device.id, self);
            for record in source.kernels().filter_map(|kernel| source.first_record(kernel).ok()) {
                // Nothing else can serve the job, so no run is too long.
                if !record.is_rejected()
                    && let Some(comparison) = builder.comparison(&record, f64::INFINITY)
                {
                    proofs.push((
                        ComparisonSpec { second: None, ..comparison },
                        builder.scope(&record, true),
                    ));
                }
            }
        }
        proofs.truncate(MAX_FIRST_PROOFS);
        proofs
    }

    /// Records the verdict of one of [`Self::first_proofs`]. Fails unless its candidate may serve.
    pub fn accept(
        &self,
        comparison: &ComparisonSpec,
        scope: ProofScope,
        verdict: &Verdict,
        implementations: &Implementations,
    ) -> Result<()> {
        let (device, kernel) = (comparison.candidate.device, &comparison.candidate.kernel);
        let why = match verdict {
            Verdict::Agreed(passed) if passed.in_full || (passed.small && scope.is_any_shape) => {
                let reference = comparison.reference.kernel.identity();
                let key = self.quarantine_table.reference_key(device, reference, implementations);
                self.family(kernel.problem()).record_proof(device, kernel, key, passed);
                return Ok(());
            }
            // Another caller has proven it since this one was refused.
            Verdict::Agreed(_) if scope.is_any_shape && !scope.needs_small => return Ok(()),
            Verdict::Wrong(why) | Verdict::Failed(why) => why.clone(),
            Verdict::Inconclusive(error) => format!("there is nothing to compare: {error}"),
            _ => "the reference gave nothing to compare on generated data".into(),
        };
        Err(Error::kernel(format!("{kernel} is not proven, so it cannot serve: {why}")))
    }
}
