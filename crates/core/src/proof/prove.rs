//! Combines rounds into a proof, an audit or a check.

use super::cache::HardData;
use super::rounds::{Round, RoundOutcome};
use super::shapes::MIN_SMALL_SHAPES;
use super::verdict::{OrVerdict, Passed, Verdict};
use super::verifier::Verifier;
use crate::error::Error;
use crate::message::{ComparisonSpec, ProofScope, TrialOutcome};

impl Verifier {
    /// Judges the round that ran on a job's data.
    pub async fn audit(
        &mut self,
        comparison: &ComparisonSpec,
        job: &TrialOutcome,
    ) -> OrVerdict<Verdict> {
        let (outcome, problem) = self.judge_job(comparison, job).await?;
        Ok(match outcome.why_inconclusive() {
            Some(why) => Error::kernel(why).into(),
            None => Verdict::Agreed(Passed { job: Some(problem.into()), ..Passed::default() }),
        })
    }

    /// Runs the rounds that let a candidate serve. `job` is the round that ran on a job's data, if
    /// any. Small shapes come first, since they give the clearest evidence in the least time.
    pub async fn prove(
        &mut self,
        comparison: &ComparisonSpec,
        scope: ProofScope,
        job: Option<&TrialOutcome>,
    ) -> OrVerdict<Verdict> {
        let problem = comparison.candidate.kernel.problem();
        let job_data = job.and_then(|outcome| outcome.job.as_ref());
        let (mut passed, mut why_inconclusive) = (Passed::default(), None);

        // The project's tests check built-in kernels in full, so here the widest hard data will do.
        let is_built_in = comparison.candidate.kernel.template().is_built_in;
        let mut hard = if is_built_in { HardData::widest(problem) } else { Vec::new() };

        let mut agreed_shapes = Vec::new();
        if scope.needs_small && !problem.needs_real_data() && !self.is_unseedable {
            agreed_shapes =
                self.compare_small_shapes(comparison, scope.is_any_shape, &hard).await?;
            passed.small = agreed_shapes.len() >= MIN_SMALL_SHAPES;
        }
        if let Some(job) = job {
            let (outcome, problem) = self.judge_job(comparison, job).await?;
            why_inconclusive = outcome.why_inconclusive();
            if why_inconclusive.is_none() {
                passed.job = Some(problem.into());
            }
        }

        let small_shapes_suffice = scope.is_any_shape && (passed.small || !scope.needs_small);
        let runs_in_full = scope.may_run_in_full && !small_shapes_suffice;
        if (runs_in_full || passed.small) && !self.is_unseedable && !is_built_in {
            if scope.may_run_in_full {
                agreed_shapes.push(comparison.clone());
            }
            hard = self.find_hard_data(comparison, &agreed_shapes, job_data).await?;
        }
        passed.long = passed.small;
        if passed.small && !is_built_in {
            match self.compare_long_axes(comparison, &hard).await {
                // Without `any_shape` it makes no claim about those shapes. The failure is recorded
                // in case its author adds that key later.
                Err(Verdict::Wrong(_) | Verdict::Failed(_)) if !scope.is_any_shape => {
                    passed.long = false
                }
                compared => compared?,
            }
        }

        if runs_in_full {
            passed.in_full = passed.job.is_some();
            if !self.is_unseedable {
                let mut rounds = vec![Round::ordinary(comparison.clone())];
                rounds.extend(hard.iter().filter_map(|hard| hard.round(comparison)));
                let mut outcomes = self.compare(rounds, job_data).await?;
                passed.in_full |= outcomes.contains(&RoundOutcome::Agreed);
                why_inconclusive = outcomes.remove(0).why_inconclusive().or(why_inconclusive);
            }
        }
        Ok(match why_inconclusive {
            Some(why) if passed == Passed::default() && !small_shapes_suffice => {
                Error::kernel(why).into()
            }
            _ => Verdict::Agreed(passed),
        })
    }

    /// Compares on ordinary data at small shapes, and returns the shapes that agreed. Any `hard`
    /// data runs in the same stage, at a tiny shape.
    async fn compare_small_shapes(
        &mut self,
        comparison: &ComparisonSpec,
        any_shape: bool,
        hard: &[HardData],
    ) -> OrVerdict<Vec<ComparisonSpec>> {
        let small = self.small_shapes(comparison, any_shape);
        let mut rounds = Vec::from_iter(small.iter().cloned().map(Round::ordinary));
        if !hard.is_empty()
            && let Some(tiny) = self.tiny_shape(comparison).or(small.first().cloned())
        {
            rounds.extend(hard.iter().filter_map(|hard| hard.round(&tiny)));
        }
        let outcomes = self.compare(rounds, None).await?;
        let agreed = small.into_iter().zip(outcomes).filter(|(_, it)| *it == RoundOutcome::Agreed);
        Ok(agreed.map(|(comparison, _)| comparison).collect())
    }

    /// For a check: one round of ordinary data, unless either kernel would run too long.
    pub async fn check_ordinary(&mut self, comparison: &ComparisonSpec) -> OrVerdict<RoundOutcome> {
        let mut comparison = comparison.clone();
        for runner in [&mut comparison.reference, &mut comparison.candidate] {
            runner.seconds = self.forecast_unless_short(runner).await?;
            if runner.seconds.is_some_and(|seconds| seconds > self.limit) {
                let why = format!("{} would take too long", runner.kernel);
                return Ok(RoundOutcome::Uninformative(why));
            }
        }
        Ok(self.compare(vec![Round::ordinary(comparison)], None).await?.remove(0))
    }

    /// For a check: the rounds of hard data. Returns how many of them agreed.
    pub async fn check_hard(&mut self, comparison: &ComparisonSpec) -> OrVerdict<usize> {
        let before = self.agreed_rounds;
        let hard = self.find_hard_data(comparison, std::slice::from_ref(comparison), None).await?;
        self.compare_long_axes(comparison, &hard).await?;
        Ok(self.agreed_rounds - before)
    }
}
