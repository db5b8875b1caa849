//! One round: the reference and the candidate on equal inputs, and what their results show.

use std::sync::Arc;

use super::lab::{Lab, Ran, Run, STAGE_BYTES};
use super::{Flow, Verdict};
use crate::error::{Error, ErrorKind, Result};
use crate::kernel::data::{Discrepancy, Mismatch, Outputs, Pattern, Recipe, Ruling, Seeded};
use crate::kernel::{ComputeKernel, Problem};
use crate::message::{Brief, Runner, TrialOutcome};

/// A round on generated data, with both kernels sized for its problem.
#[derive(Clone)]
pub(super) struct Round {
    pub brief: Brief,
    pub recipe: Recipe,
}

/// What a round shows, unless that is a fault.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Showing {
    Agreed,
    Nothing(String),
    /// The reference cannot take the data, or there is no such data.
    Unfit(String),
}

/// A round that has been run.
pub(super) struct Results<'a> {
    /// The reference's run, which a probe repeats.
    pub run: &'a Run,
    pub wanted: &'a Outputs,
    pub got: &'a Outputs,
    /// A job's own data has none.
    pub recipe: Option<Recipe>,
}

impl Results<'_> {
    fn discrepancy(&self) -> Result<Option<Discrepancy>> {
        let pattern = self.recipe.map(|recipe| recipe.pattern);
        Discrepancy::find(self.got, self.wanted, &self.run.data, pattern)
    }
}

impl Round {
    pub fn ordinary(brief: Brief) -> Self {
        Self { brief, recipe: Recipe::ORDINARY }
    }
}

impl Lab {
    /// Runs some rounds, a few at a time. `real` has any tensors that cannot be generated.
    pub(super) async fn compare(
        &mut self,
        rounds: Vec<Round>,
        real: Option<&Seeded>,
    ) -> Flow<Vec<Showing>> {
        let (mut showings, mut rounds) = (Vec::new(), rounds.into_iter().peekable());
        while rounds.peek().is_some() {
            let (mut batch, mut runs, mut bytes) = (Vec::new(), Vec::new(), 0);
            while bytes < STAGE_BYTES / 2
                && let Some(round) = rounds.next()
            {
                let Brief { reference, candidate, .. } = &round.brief;
                let data = self.generate(reference, round.recipe, real);
                if let Ok(data) = &data {
                    runs.extend([self.reference_run(reference, data), Run::new(candidate, data)]);
                }
                bytes += reference.kernel.problem().bytes();
                batch.push((round, data.map(drop)));
            }
            let results = self.run(&runs).await?;
            let mut pairs = runs.as_chunks::<2>().0.iter().zip(results.as_chunks::<2>().0);
            for (Round { brief, recipe }, data) in &batch {
                showings.push(match data.as_ref().map(|()| pairs.next()) {
                    Ok(Some(([run, _], both))) => self.judge(brief, *recipe, run, both).await?.0,
                    Ok(None) => unreachable!("each round with data has two runs"),
                    Err(error) => Showing::Unfit(error.to_string()),
                });
            }
        }
        Ok(showings)
    }

    pub(super) fn reference_run(&self, reference: &Runner, data: &Seeded) -> Run {
        Run { is_poisoned: !self.is_check, ..Run::new(reference, data) }
    }

    /// The same kernel with its loops guarded, if it is a user's shader that has any.
    pub(super) fn guarded(&mut self, runner: &Runner) -> Option<Runner> {
        let kernel = &runner.kernel;
        let known = self.looping.iter().find(|(fingerprint, _)| *fingerprint == kernel.fingerprint);
        let has_loops = known.map(|&(_, has_loops)| has_loops).unwrap_or_else(|| {
            let has_loops = !kernel.template().is_built_in
                && kernel.shaders().is_ok_and(|all| all.iter().any(|shader| shader.has_loops()));
            self.looping.push((kernel.fingerprint, has_loops));
            has_loops
        });
        has_loops.then(|| Runner { kernel: Arc::new(kernel.guarded()), ..runner.clone() })
    }

    /// Judges a round on generated data. Also tells whether it agreed only because the reference
    /// is rough there.
    pub(super) async fn judge(
        &mut self,
        brief: &Brief,
        recipe: Recipe,
        run: &Run,
        [wanted, got]: &[Result<Ran>; 2],
    ) -> Flow<(Showing, bool)> {
        let problem = run.runner.kernel.problem();
        // A check has no use for a kernel that fails, whatever the reference does.
        let is_excused = !self.is_check || recipe != Recipe::ORDINARY;
        match (wanted, got) {
            (Err(error), got) if got.is_ok() || is_excused => {
                Ok((Showing::Unfit(format!("the reference fails: {error}")), false))
            }
            (_, Err(error)) if error.kind() == ErrorKind::OutOfMemory => Err(error.clone().into()),
            (_, Err(error)) if recipe == Recipe::ORDINARY => {
                Err(Verdict::Failed(error.to_string()))
            }
            // It would fail the same way at any shape, so it is barred like a wrong one.
            (_, Err(error)) => Err(Verdict::Wrong(format!(
                "on {} for {problem}, it fails where the reference does not: {error}{}",
                recipe.describe(problem),
                recipe.advice(problem, &run.data, None)?
            ))),
            (Ok(wanted), Ok(got)) => {
                let (wanted, got) = (&wanted.outputs, &got.outputs);
                let results = Results { run, wanted, got, recipe: Some(recipe) };
                self.weigh(brief, results.discrepancy()?, results).await
            }
            (Err(_), Ok(_)) => unreachable!("the first arm takes it"),
        }
    }

    /// Judges the round that rode with a job, and gives that job's problem.
    pub(super) async fn judge_job(
        &mut self,
        brief: &Brief,
        outcome: &TrialOutcome,
    ) -> Flow<(Showing, Problem)> {
        let (Some(data), None) = (&outcome.job, &outcome.failure) else {
            let spoiled = outcome.failure.clone().unwrap_or(Error::kernel("no job was compared"));
            return Err(self.blame(outcome, &spoiled));
        };
        // The job may be of a near problem.
        let steps = &outcome.trial.steps;
        let sized = |runner: &Runner, kernel: &Arc<ComputeKernel>| Runner {
            kernel: kernel.clone(),
            ..runner.clone()
        };
        let (reference, problem) =
            (sized(&brief.reference, &steps[0].kernel), steps[0].kernel.problem());
        let wanted = Ran::of(&reference, &outcome.steps[0])?.outputs;
        let (run, mut showing) = (Run::new(&reference, data), Showing::Agreed);
        for result in &outcome.steps[1..] {
            let got =
                Ran::of(&reference, result).map_err(|error| Verdict::Failed(error.to_string()))?;
            let results = Results { run: &run, wanted: &wanted, got: &got.outputs, recipe: None };
            let discrepancy = results.discrepancy()?;
            let needs_probes = discrepancy.is_some();
            showing = self.weigh(brief, discrepancy, results).await?.0;
            // Rounding that needed probes in one run would need them all again in the next.
            if needs_probes {
                break;
            }
        }
        Ok((showing, problem.clone()))
    }

    async fn weigh(
        &mut self,
        brief: &Brief,
        discrepancy: Option<Discrepancy>,
        results: Results<'_>,
    ) -> Flow<(Showing, bool)> {
        let Results { run, wanted, recipe, .. } = results;
        let pattern = recipe.map(|recipe| recipe.pattern);
        let ruling = match discrepancy {
            Some(discrepancy) => self.probe(discrepancy, run).await?,
            None => Ruling::Rounding { rough: false },
        };
        let nothing = |why: &str| Ok((Showing::Nothing(why.into()), false));
        match ruling {
            Ruling::Rounding { .. } if !wanted.are_telling() => {
                nothing("the reference gives only zeros or NaN; a `range` on its inputs may help")
            }
            Ruling::Rounding { rough } => {
                self.agreed_rounds += 1;
                Ok((Showing::Agreed, rough))
            }
            Ruling::Vague => Ok((
                Showing::Nothing(
                    "the reference's results are mostly rounding, or differ from run to run".into(),
                ),
                true,
            )),
            Ruling::Wrong(mismatch) => {
                let why = evidence(&results, &mismatch)?;
                match self.appeal(brief, &results).await? {
                    None => Err(Verdict::Wrong(why)),
                    Some(_) if pattern.is_some_and(|pattern| pattern != Pattern::Ordinary) => {
                        Ok((Showing::Unfit("the references disagree".into()), false))
                    }
                    Some(verdict) => Err(verdict),
                }
            }
        }
    }

    /// Runs the reference on changed inputs until the discrepancy is explained, or cannot be.
    async fn probe(&self, mut discrepancy: Discrepancy, run: &Run) -> Flow<Ruling> {
        let at_once = (STAGE_BYTES / run.runner.kernel.problem().bytes().max(1)).max(1) as usize;
        let mut ruling = discrepancy.ruling();
        for group in discrepancy.probes() {
            if !matches!(ruling, Ruling::Wrong(_)) {
                break;
            }
            for probes in group.chunks(at_once) {
                let probed =
                    |&probe| Ok(Run { data: discrepancy.probed(&run.data, probe)?, ..run.clone() });
                let runs = probes.iter().map(probed).collect::<Result<Vec<_>>>()?;
                for (&probe, ran) in probes.iter().zip(self.run(&runs).await?) {
                    // A probe that the reference refuses excuses nothing.
                    ran.iter().try_for_each(|ran| discrepancy.observe(probe, &ran.outputs))?;
                }
            }
            ruling = discrepancy.ruling();
        }
        Ok(ruling)
    }

    /// The fault may be the reference's. It is, if a second one agrees with the candidate instead.
    async fn appeal(&self, brief: &Brief, results: &Results<'_>) -> Flow<Option<Verdict>> {
        let Results { run, wanted, got, recipe } = *results;
        let problem = run.runner.kernel.problem();
        let Some(mut second) = brief.second.as_ref().and_then(|it| self.resized(it, problem))
        else {
            return Ok(None);
        };
        if second.seconds.is_none() {
            second.seconds = self.forecast_unless_short(&second).await.ok().flatten();
        }
        if second.seconds.is_some_and(|seconds| seconds > self.limit) {
            return Ok(None);
        }
        let Ok(Some(Ok(ran))) =
            self.run(&[Run::new(&second, &run.data)]).await.map(|mut all| all.pop())
        else {
            return Ok(None);
        };
        let against = |outputs| {
            let found =
                Discrepancy::find(outputs, &ran.outputs, &run.data, Some(Pattern::Ordinary));
            found.map(|found| found.map(|discrepancy| discrepancy.ruling()))
        };
        let (None, Some(Ruling::Wrong(mismatch))) = (against(got)?, against(wanted)?) else {
            return Ok(None);
        };
        let why = format!("on {} for {problem}, {}", source(recipe, problem), mismatch.text);
        Ok(Some(Verdict::ReferenceWrong(why, second.kernel.identity())))
    }
}

fn evidence(Results { run, recipe, .. }: &Results<'_>, mismatch: &Mismatch) -> Result<String> {
    let problem = run.runner.kernel.problem();
    let advice = recipe.map(|recipe| recipe.advice(problem, &run.data, Some(mismatch)));
    let (source, advice) = (source(*recipe, problem), advice.transpose()?.unwrap_or_default());
    Ok(format!("on {source} for {problem}, {}{advice}", mismatch.text))
}

fn source(recipe: Option<Recipe>, problem: &Problem) -> String {
    recipe.map_or("a job's data".into(), |recipe| recipe.describe(problem))
}
