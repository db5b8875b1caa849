//! One round: the reference and the candidate on equal inputs, and what their results show.

use std::sync::Arc;

use super::verdict::{OrVerdict, Verdict};
use super::verifier::{Run, RunOutput, STAGE_BYTES, Verifier};
use crate::data::{DataSpec, Discrepancy, JobData, Mismatch, Outputs, Pattern, RoundingVerdict};
use crate::error::{Error, ErrorKind, Result};
use crate::kernel::Problem;
use crate::message::{ComparisonSpec, KernelOnDevice, TrialOutcome};

/// A round on generated data, with both kernels sized for its problem.
#[derive(Clone)]
pub(super) struct Round {
    pub comparison: ComparisonSpec,
    pub recipe: DataSpec,
}

/// How a round ended, if it found no fault. A fault ends the whole procedure with a verdict.
#[derive(Debug, Clone, PartialEq)]
pub enum RoundOutcome {
    Agreed,
    /// The results could not have shown a fault, for this reason.
    Uninformative(String),
    /// The reference cannot take the data, or such data cannot be generated.
    Unsupported(String),
}

impl RoundOutcome {
    /// `None` if the kernels agreed.
    pub(super) fn why_inconclusive(self) -> Option<String> {
        match self {
            Self::Agreed => None,
            Self::Uninformative(why) | Self::Unsupported(why) => Some(why),
        }
    }
}

/// The outputs of a round that has been run.
struct RoundResults<'a> {
    /// The reference's run, which a probe repeats.
    run: &'a Run,
    expected: &'a Outputs,
    actual: &'a Outputs,
    /// `None` for a job's own data.
    recipe: Option<DataSpec>,
}

impl RoundResults<'_> {
    fn discrepancy(&self, comparison: &ComparisonSpec) -> OrVerdict<Option<Discrepancy>> {
        if let Some(name) = self.actual.other_size(self.expected) {
            let problem = self.run.runner.kernel.problem();
            return Err(Verdict::Wrong(format!(
                "for {problem}, `{name}` is not of the reference's size"
            )));
        }
        let pattern = self.recipe.map(|recipe| recipe.pattern);
        let precision = comparison.candidate.kernel.template().reduced_precision();
        Ok(Discrepancy::find(self.actual, self.expected, &self.run.data, pattern, precision)?)
    }
}

impl Round {
    pub fn ordinary(comparison: ComparisonSpec) -> Self {
        Self { comparison, recipe: DataSpec::ORDINARY }
    }
}

impl Verifier {
    /// Runs some rounds, a few at a time. `job_data` has any tensors that cannot be generated.
    pub(super) async fn compare(
        &mut self,
        rounds: Vec<Round>,
        job_data: Option<&JobData>,
    ) -> OrVerdict<Vec<RoundOutcome>> {
        let (mut outcomes, mut rounds) = (Vec::new(), rounds.into_iter().peekable());
        while rounds.peek().is_some() {
            let (mut batch, mut runs, mut bytes) = (Vec::new(), Vec::new(), 0);
            while bytes < STAGE_BYTES / 2
                && let Some(round) = rounds.next()
            {
                let ComparisonSpec { reference, candidate, .. } = &round.comparison;
                let data = self.generate(candidate, round.recipe, job_data);
                if let Ok(data) = &data {
                    runs.extend([self.reference_run(reference, data), Run::new(candidate, data)]);
                }
                bytes += reference.kernel.problem().bytes();
                batch.push((round, data.map(drop)));
            }
            let results = self.run(&runs).await?;
            let mut pairs = runs.as_chunks::<2>().0.iter().zip(results.as_chunks::<2>().0);
            for (Round { comparison, recipe }, data) in &batch {
                outcomes.push(match data.as_ref().map(|()| pairs.next()) {
                    Ok(Some(([run, _], both))) => {
                        self.judge(comparison, *recipe, run, both).await?.0
                    }
                    Ok(None) => unreachable!("each round with data has two runs"),
                    Err(error) => RoundOutcome::Unsupported(error.to_string()),
                });
            }
        }
        Ok(outcomes)
    }

    pub(super) fn reference_run(&self, reference: &KernelOnDevice, data: &JobData) -> Run {
        Run { is_poisoned: !self.is_check, ..Run::new(reference, data) }
    }

    /// The same kernel with its loops guarded, if it is a user's shader that has any.
    pub(super) fn guarded(&mut self, runner: &KernelOnDevice) -> Option<KernelOnDevice> {
        let kernel = &runner.kernel;
        let known =
            self.loop_cache.iter().find(|(fingerprint, _)| *fingerprint == kernel.fingerprint);
        let has_loops = known.map(|&(_, has_loops)| has_loops).unwrap_or_else(|| {
            let has_loops = !kernel.template().is_built_in
                && kernel.entry_points().is_ok_and(|all| all.iter().any(|it| it.has_loops()));
            self.loop_cache.push((kernel.fingerprint, has_loops));
            has_loops
        });
        if has_loops {
            Some(KernelOnDevice { kernel: Arc::new(kernel.guarded()), ..runner.clone() })
        } else {
            None
        }
    }

    /// Judges a round on generated data. Also returns whether the reference has lost much of its
    /// precision on that data.
    pub(super) async fn judge(
        &mut self,
        comparison: &ComparisonSpec,
        recipe: DataSpec,
        run: &Run,
        [expected, actual]: &[Result<RunOutput>; 2],
    ) -> OrVerdict<(RoundOutcome, bool)> {
        let problem = run.runner.kernel.problem();
        // In a check, failing on ordinary data is a fault even if the reference fails too.
        let is_excused = !self.is_check || recipe != DataSpec::ORDINARY;
        match (expected, actual) {
            (Err(error), actual) if actual.is_ok() || is_excused => {
                Ok((RoundOutcome::Unsupported(format!("the reference fails: {error}")), false))
            }
            (_, Err(error)) if error.kind() == ErrorKind::OutOfMemory => Err(error.clone().into()),
            (_, Err(error)) if recipe == DataSpec::ORDINARY => Err(Verdict::of_failure(error)),
            // Such data would make it fail at any shape, so it is quarantined like a wrong one.
            (_, Err(error)) => Err(Verdict::Wrong(format!(
                "on {} for {problem}, it fails where the reference does not: {error}{}",
                recipe.describe(problem),
                recipe.advice(problem, &run.data, None)?
            ))),
            (Ok(expected), Ok(actual)) => {
                let (expected, actual) = (&expected.outputs, &actual.outputs);
                let results = RoundResults { run, expected, actual, recipe: Some(recipe) };
                self.judge_discrepancy(comparison, results.discrepancy(comparison)?, results).await
            }
            (Err(_), Ok(_)) => unreachable!("the first arm takes it"),
        }
    }

    /// Judges the round that ran on a job's data. Also returns that job's problem.
    pub(super) async fn judge_job(
        &mut self,
        comparison: &ComparisonSpec,
        outcome: &TrialOutcome,
    ) -> OrVerdict<(RoundOutcome, Problem)> {
        if let ([first, _, ..], None) = (&outcome.trial.steps[..], &outcome.failure)
            && outcome.steps.len() == outcome.trial.steps.len()
            && outcome.steps.iter().all(|step| step.is_near)
        {
            self.agreed_rounds += 1;
            return Ok((RoundOutcome::Agreed, first.kernel.problem().clone()));
        }
        let (Some(data), None) = (&outcome.job, &outcome.failure) else {
            let failure = outcome.failure.clone().unwrap_or(Error::kernel("no job was compared"));
            return Err(self.verdict_for_failure(outcome, &failure));
        };
        // The job may be a nearby problem's, so the reference is taken from the step that ran.
        let kernel = &outcome.trial.steps[0].kernel;
        let reference = KernelOnDevice { kernel: kernel.clone(), ..comparison.reference.clone() };
        let expected = RunOutput::of(&reference, &outcome.steps[0])?.outputs;
        let (run, mut agreement) = (Run::new(&reference, data), RoundOutcome::Agreed);
        for result in &outcome.steps[1..] {
            let actual =
                RunOutput::of(&reference, result).map_err(|error| Verdict::of_failure(&error))?;
            let results = RoundResults {
                run: &run,
                expected: &expected,
                actual: &actual.outputs,
                recipe: None,
            };
            let discrepancy = results.discrepancy(comparison)?;
            let needs_probes = discrepancy.is_some();
            agreement = self.judge_discrepancy(comparison, discrepancy, results).await?.0;
            // Probes are costly, and each further repeat would need them all again.
            if needs_probes {
                break;
            }
        }
        Ok((agreement, kernel.problem().clone()))
    }

    /// Decides whether a discrepancy is only rounding, and if not, which kernel is at fault.
    async fn judge_discrepancy(
        &mut self,
        comparison: &ComparisonSpec,
        discrepancy: Option<Discrepancy>,
        results: RoundResults<'_>,
    ) -> OrVerdict<(RoundOutcome, bool)> {
        let RoundResults { run, expected, recipe, .. } = results;
        let pattern = recipe.map(|recipe| recipe.pattern);
        let rounding_verdict = match discrepancy {
            Some(discrepancy) => self.probe(discrepancy, run).await?,
            None => RoundingVerdict::Rounding { rough: false },
        };
        match rounding_verdict {
            RoundingVerdict::Rounding { .. } if !expected.are_informative() => {
                let why = "the reference gives only zeros or NaN; a `range` on its inputs may help";
                Ok((RoundOutcome::Uninformative(why.into()), false))
            }
            RoundingVerdict::Rounding { rough } => {
                self.agreed_rounds += 1;
                Ok((RoundOutcome::Agreed, rough))
            }
            RoundingVerdict::Indeterminate => Ok((
                RoundOutcome::Uninformative(
                    "the reference's results are mostly rounding, or differ from run to run".into(),
                ),
                true,
            )),
            RoundingVerdict::Wrong(mismatch) => {
                let why = evidence(&results, &mismatch)?;
                match self.consult_second_reference(comparison, &results).await? {
                    None => Err(Verdict::Wrong(why)),
                    Some(_) if pattern.is_some_and(|pattern| pattern != Pattern::Ordinary) => {
                        Ok((RoundOutcome::Unsupported("the references disagree".into()), false))
                    }
                    Some(verdict) => Err(verdict),
                }
            }
        }
    }

    /// Measures the reference's own rounding, by running it on slightly changed inputs. It stops
    /// once that explains the discrepancy, or when no probes are left.
    async fn probe(&self, mut discrepancy: Discrepancy, run: &Run) -> OrVerdict<RoundingVerdict> {
        let at_once = (STAGE_BYTES / run.runner.kernel.problem().bytes().max(1)).max(1) as usize;
        let mut rounding_verdict = discrepancy.rounding_verdict();
        for group in discrepancy.probes() {
            if !matches!(rounding_verdict, RoundingVerdict::Wrong(_)) {
                break;
            }
            for probes in group.chunks(at_once) {
                let probed =
                    |&probe| Ok(Run { data: discrepancy.probed(&run.data, probe)?, ..run.clone() });
                let runs = probes.iter().map(probed).collect::<Result<Vec<_>>>()?;
                for (&probe, output) in probes.iter().zip(self.run(&runs).await?) {
                    // A probe on which the reference fails explains nothing.
                    if let Ok(output) = output {
                        discrepancy.observe(probe, &output.outputs)?;
                    }
                }
            }
            rounding_verdict = discrepancy.rounding_verdict();
        }
        Ok(rounding_verdict)
    }

    /// Runs a second reference. If that agrees with the candidate and not with the first reference,
    /// returns the verdict that the first is wrong.
    async fn consult_second_reference(
        &self,
        comparison: &ComparisonSpec,
        results: &RoundResults<'_>,
    ) -> OrVerdict<Option<Verdict>> {
        let RoundResults { run, expected, actual, recipe } = *results;
        let problem = run.runner.kernel.problem();
        let Some(mut second) =
            comparison.second.as_ref().and_then(|it| self.resized(it, problem, false))
        else {
            return Ok(None);
        };
        if second.seconds.is_none() {
            second.seconds = self.forecast_unless_short(&second).await.ok().flatten();
        }
        if second.seconds.is_some_and(|seconds| seconds > self.limit) {
            return Ok(None);
        }
        let Ok(mut results) = self.run(&[Run::new(&second, &run.data)]).await else {
            return Ok(None);
        };
        let Ok(output) = results.remove(0) else { return Ok(None) };
        let against = |outputs| {
            let pattern = Some(Pattern::Ordinary);
            let found = Discrepancy::find(outputs, &output.outputs, &run.data, pattern, None);
            found.map(|found| found.map(|discrepancy| discrepancy.rounding_verdict()))
        };
        let (None, Some(RoundingVerdict::Wrong(mismatch))) = (against(actual)?, against(expected)?)
        else {
            return Ok(None);
        };
        let why = format!("on {} for {problem}, {}", describe_data(recipe, problem), mismatch.text);
        Ok(Some(Verdict::ReferenceWrong(why, second.kernel.identity())))
    }
}

fn evidence(
    RoundResults { run, recipe, .. }: &RoundResults<'_>,
    mismatch: &Mismatch,
) -> Result<String> {
    let problem = run.runner.kernel.problem();
    let advice = recipe.map(|recipe| recipe.advice(problem, &run.data, Some(mismatch)));
    let (data, advice) = (describe_data(*recipe, problem), advice.transpose()?.unwrap_or_default());
    Ok(format!("on {data} for {problem}, {}{advice}", mismatch.text))
}

fn describe_data(recipe: Option<DataSpec>, problem: &Problem) -> String {
    recipe.map_or("a job's data".into(), |recipe| recipe.describe(problem))
}
