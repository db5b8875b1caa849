//! Holding a candidate against a reference: proofs, audits, checks, and forecasts of a run's time.
//!
//! What to run next depends on how the last runs went, so each of these is a [`Procedure`]: it asks
//! for a stage of runs, and is resumed with their outcome. It has no thread, clock or device of its
//! own. [`rounds`] compares one round, [`hard`] finds the hard data that a reference takes, and
//! [`shapes`] the smaller problems to run it at.

mod forecast;
mod hard;
mod lab;
mod rounds;
mod shapes;

use crate::error::Error;
use crate::kernel::data::{Recipe, Seeded};
use crate::kernel::{Fingerprint, Problem};
use crate::message::{Brief, Runner, Scope, TrialOutcome};
use hard::Hard;
use rounds::Round;

pub(crate) use forecast::size_bound;
pub(crate) use lab::{Lab, Procedure, Progress, TRANSFER_BYTES_PER_SECOND};
pub(crate) use rounds::Showing;
pub(crate) use shapes::approach;

/// With fewer small shapes than this that show something, a proof covers no other shape.
const MIN_SMALL_SHAPES: usize = 5;

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Verdict {
    /// It ran, and nothing was compared.
    Timed,
    /// The seconds that a run should take at most, if smaller sizes can tell.
    Forecast(Option<f64>),
    Agreed(Passed),
    /// It disagreed with the reference.
    Wrong(String),
    /// It did not compile, or failed as it ran.
    Failed(String),
    /// It agreed with the second reference, which has this identity, and the first did not.
    ReferenceWrong(String, Fingerprint),
    /// The reference took its device down on generated data.
    Unseedable,
    /// It showed nothing, through no fault of the candidate.
    Inconclusive(Error),
}

/// Where a candidate has agreed.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Passed {
    /// On ordinary and hard data at small shapes.
    pub small: bool,
    /// On hard data at shapes with one long axis too, as `any_shape` needs.
    pub long: bool,
    /// On those at the problem's own shape, and on a job if there was one.
    pub in_full: bool,
    /// On a job of this problem.
    pub job: Option<Box<Problem>>,
}

/// A procedure ends early with a verdict.
type Flow<T> = Result<T, Verdict>;

impl From<Error> for Verdict {
    fn from(error: Error) -> Self {
        Self::Inconclusive(error)
    }
}

impl Lab {
    /// Judges the round that rode with a job.
    pub async fn audit(&mut self, brief: &Brief, job: &TrialOutcome) -> Flow<Verdict> {
        Ok(match self.judge_job(brief, job).await? {
            (Showing::Agreed, problem) => {
                Verdict::Agreed(Passed { job: Some(problem.into()), ..Passed::default() })
            }
            (Showing::Nothing(why) | Showing::Unfit(why), _) => Error::kernel(why).into(),
        })
    }

    /// Runs the rounds that let a candidate serve. `job` is the one that rode with a job, if any.
    /// Small shapes come first, since they give the clearest evidence for the least time.
    pub async fn prove(
        &mut self,
        brief: &Brief,
        scope: Scope,
        job: Option<&TrialOutcome>,
    ) -> Flow<Verdict> {
        let problem = brief.candidate.kernel.problem();
        let real = job.and_then(|outcome| outcome.job.as_ref());
        let may_shrink = !problem.needs_real_data() && !self.is_unseedable;
        let (mut passed, mut excuse) = (Passed::default(), None);

        // Our own tests check built-in kernels, so the widest hard data will do, in the same stage.
        let is_built_in = brief.candidate.kernel.template().is_built_in;
        let mut hard = if is_built_in { Hard::widest(problem) } else { Vec::new() };

        let (mut has_small, mut sites) = (!scope.needs_small, Vec::new());
        if scope.needs_small && may_shrink {
            let small = self.small_shapes(brief, scope.is_any_shape);
            let tiny = is_built_in.then(|| self.tiny_shape(brief).or(small.first().cloned()));
            let tiny =
                tiny.iter().flatten().flat_map(|it| hard.iter().flat_map(|hard| hard.at(it)));
            let rounds = Vec::from_iter(small.iter().cloned().map(Round::ordinary).chain(tiny));
            let showings = self.compare(rounds, None).await?;
            let agreed = small.into_iter().zip(showings).filter(|(_, it)| *it == Showing::Agreed);
            sites.extend(agreed.map(|(brief, _)| brief));
            has_small = sites.len() >= MIN_SMALL_SHAPES;
        }
        if let Some(outcome) = job {
            match self.judge_job(brief, outcome).await? {
                (Showing::Agreed, problem) => passed.job = Some(problem.into()),
                (Showing::Nothing(why) | Showing::Unfit(why), _) => excuse = Some(why),
            }
        }

        let goes_full = scope.may_run_in_full && !(scope.is_any_shape && has_small);
        let earns_small = scope.needs_small && has_small;
        (passed.small, passed.long) = (earns_small, earns_small);
        if (goes_full || earns_small) && !self.is_unseedable && !is_built_in {
            sites.extend(scope.may_run_in_full.then(|| brief.clone()));
            hard = self.widen(brief, &sites, real).await?;
        }
        if earns_small && !is_built_in {
            passed.long = match self.try_long_axes(brief, &hard).await {
                // It makes no claim about those shapes, but must not serve them if it does later.
                Err(Verdict::Wrong(_) | Verdict::Failed(_)) if !scope.is_any_shape => false,
                tried => tried.map(|()| true)?,
            };
        }

        if goes_full {
            let rounds = [Round::ordinary(brief.clone())].into_iter();
            let rounds = rounds.chain(hard.iter().flat_map(|it| it.at(brief)));
            let rounds = rounds.filter(|_| !self.is_unseedable);
            let showings = self.compare(Vec::from_iter(rounds), real).await?;
            passed.in_full = passed.job.is_some() || showings.contains(&Showing::Agreed);
            if let Some(Showing::Nothing(why) | Showing::Unfit(why)) = showings.into_iter().next() {
                excuse = Some(why);
            }
        }
        Ok(match excuse {
            Some(why) if passed == Passed::default() && !(scope.is_any_shape && has_small) => {
                Error::kernel(why).into()
            }
            _ => Verdict::Agreed(passed),
        })
    }

    /// One round of ordinary data, as a check runs it.
    pub async fn check_ordinary(&mut self, brief: &Brief) -> Flow<Showing> {
        let (Brief { reference, candidate, .. }, mut brief) = (brief, brief.clone());
        for (runner, own) in [(reference, &mut brief.reference), (candidate, &mut brief.candidate)]
        {
            own.seconds = self.forecast_unless_short(runner).await?;
            if own.seconds.is_some_and(|seconds| seconds > self.limit) {
                return Ok(Showing::Nothing(format!("{} would take too long", runner.kernel)));
            }
        }
        Ok(self.compare(vec![Round::ordinary(brief)], None).await?.remove(0))
    }

    /// The rounds of hard data, as a check runs them. Returns how many showed something.
    pub async fn check_hard(&mut self, brief: &Brief) -> Flow<usize> {
        let before = self.agreed_rounds;
        let hard = self.widen(brief, std::slice::from_ref(brief), None).await?;
        self.try_long_axes(brief, &hard).await?;
        Ok(self.agreed_rounds - before)
    }

    /// Generated data for a round. The same recipe at other steps gets the same draws.
    fn generate(
        &self,
        runner: &Runner,
        recipe: Recipe,
        real: Option<&Seeded>,
    ) -> crate::Result<Seeded> {
        let problem = runner.kernel.problem();
        let seed = problem
            .extents()
            .iter()
            .fold(self.seed, |seed, &size| seed.wrapping_mul(31).wrapping_add(size as u64));
        Seeded::new(problem, recipe, real, seed)
    }
}
