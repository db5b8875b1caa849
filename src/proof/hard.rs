//! Hard data. A reference may not have been written for it, so it is widened step by step at a
//! tiny shape, and goes no further than where the reference fails or slows down.
//!
//! A shader's loops are counted and cut short, so all of its steps can run at once. A function can
//! only be timed, so each of its steps waits for the one before, and none follows one that is slow.

use super::Flow;
use super::lab::{Lab, Ran, Run};
use super::rounds::{Round, Showing};
use super::shapes::SMALL_BYTES;
use crate::error::{Error, ErrorKind, Result};
use crate::kernel::data::{Outputs, Recipe, Seeded};
use crate::kernel::{Problem, Target};
use crate::message::Brief;

/// A kernel has slowed down at this many times its effort on ordinary data, and this much besides.
const SLOWDOWN: u32 = 8;
const SPARE_LOOPS: u32 = 64;
const SPARE_WORKGROUPS: u64 = 64;
const SPARE_SECONDS: f64 = 50e-6;

/// Where the reference has not slowed down, a candidate that loops this often is taken to hang.
const ENDLESS_LOOPS: u32 = 1 << 15;

/// A run that looks slow is timed this often more, since a busy machine can delay any one.
const RETIMINGS: u32 = 5;

/// Hard data that the reference takes.
#[derive(Clone, Copy)]
pub(super) struct Hard {
    recipe: Recipe,
    /// How many times as long as ordinary data it keeps either kernel.
    slowdown: f64,
}

impl Hard {
    /// The widest of each kind, untried.
    pub fn widest(problem: &Problem) -> Vec<Self> {
        let recipes = Recipe::essential(Recipe::ladders(problem).concat());
        recipes.into_iter().map(|recipe| Self { recipe, slowdown: 1.0 }).collect()
    }

    /// Its round at another shape, unless that would take too long.
    pub fn at(&self, brief: &Brief) -> Option<Round> {
        let mut brief = brief.clone();
        for seconds in
            [&mut brief.reference.seconds, &mut brief.candidate.seconds].into_iter().flatten()
        {
            *seconds *= self.slowdown;
            if self.slowdown > 1.0 && *seconds > brief.limit {
                return None;
            }
        }
        Some(Round { brief, recipe: self.recipe })
    }
}

/// The reference's and the candidate's runs on ordinary data, which others are measured against.
struct Baseline {
    runs: [Run; 2],
    ran: [Ran; 2],
    /// Whether each can only be timed.
    is_timed: [bool; 2],
}

/// How far one list of recipes has got.
#[derive(Default)]
struct Ladder {
    steps: Vec<Recipe>,
    is_stopped: bool,
    /// Whether the reference has overflowed or lost its precision, so that no more sizes count.
    is_broken: bool,
    /// The reference's results at the latest step.
    latest: Option<(Recipe, Outputs)>,
}

impl Lab {
    /// Compares on all the hard data that the reference takes, and returns what is essential of it.
    /// `sites` are other shapes to do that at, where there is no tiny one that the reference takes.
    pub(super) async fn widen(
        &mut self,
        brief: &Brief,
        sites: &[Brief],
        real: Option<&Seeded>,
    ) -> Flow<Vec<Hard>> {
        let problem = brief.candidate.kernel.problem();
        let tiny = if problem.needs_real_data() { None } else { self.tiny_shape(brief) };
        for brief in tiny.iter().chain(sites) {
            if let Some(baseline) = self.baseline(brief, real).await? {
                return self.climb(brief, &baseline, real).await;
            }
        }
        Ok(Vec::new())
    }

    /// Compares on hard data at shapes with one long axis, where tiles and sums meet their limits.
    pub(super) async fn try_long_axes(&mut self, brief: &Brief, hard: &[Hard]) -> Flow<()> {
        for long in self.long_shapes(brief).await? {
            self.compare(Vec::from_iter(hard.iter().flat_map(|hard| hard.at(&long))), None).await?;
        }
        Ok(())
    }

    /// Nothing, if the reference fails on ordinary data.
    async fn baseline(&mut self, brief: &Brief, real: Option<&Seeded>) -> Flow<Option<Baseline>> {
        let Ok(data) = self.generate(&brief.reference, Recipe::ORDINARY, real) else {
            return Ok(None);
        };
        let runners = [&brief.reference, &brief.candidate];
        let guarded = runners.map(|runner| self.guarded(runner));
        let plain =
            [self.reference_run(&brief.reference, &data), Run::new(&brief.candidate, &data)];
        let mut runs = plain.clone();
        for (run, guarded) in runs.iter_mut().zip(&guarded) {
            run.runner = guarded.clone().unwrap_or(run.runner.clone());
        }
        let mut ran = self.run_pair(&runs).await?;
        // A guard takes a binding, which a shader may not have to spare.
        if ran.iter().any(|ran| ran.as_ref().is_err_and(|error| error.kind() == ErrorKind::Kernel))
        {
            runs = plain;
            ran = self.run_pair(&runs).await?;
        }
        self.judge(brief, Recipe::ORDINARY, &runs[0], &ran).await?;
        let is_timed = [0, 1].map(|side| {
            let (kernel, template) = (&runs[side].runner.kernel, runners[side].kernel.template());
            let may_loop = template.target() == Target::Cpu || guarded[side].is_some();
            may_loop && !template.is_built_in && !kernel.is_guarded
        });
        let [Ok(mut wanted), Ok(mut got)] = ran else { return Ok(None) };
        for (side, ran) in
            [&mut wanted, &mut got].into_iter().enumerate().filter(|it| is_timed[it.0])
        {
            ran.seconds = self.retime(&runs[side]).await?;
        }
        Ok(Some(Baseline { runs, ran: [wanted, got], is_timed }))
    }

    async fn climb(
        &mut self,
        brief: &Brief,
        baseline: &Baseline,
        real: Option<&Seeded>,
    ) -> Flow<Vec<Hard>> {
        let problem = brief.reference.kernel.problem();
        let ladders = Recipe::ladders(problem).into_iter();
        let mut ladders =
            Vec::from_iter(ladders.map(|steps| Ladder { steps, ..Ladder::default() }));
        let is_large = problem.bytes() > SMALL_BYTES;
        let at_once = if baseline.is_timed.contains(&true) || is_large { 1 } else { usize::MAX };
        let mut taken = Vec::new();
        loop {
            let mut steps = Vec::new();
            for (index, ladder) in ladders.iter_mut().enumerate().filter(|(_, it)| !it.is_stopped) {
                for recipe in ladder.steps.drain(..at_once.min(ladder.steps.len())) {
                    // A scalar that the operation refuses is no reason to stop.
                    let data = self.generate(&brief.reference, recipe, real);
                    steps.extend(data.map(|data| (index, recipe, baseline.runs_on(&data))));
                }
                if is_large && !steps.is_empty() {
                    break;
                }
            }
            if steps.is_empty() && ladders.iter().all(|it| it.is_stopped || it.steps.is_empty()) {
                break;
            }
            let runs = Vec::from_iter(steps.iter().flat_map(|(.., runs)| runs.clone()).flatten());
            let results = self.run(&runs).await?;
            let mut pairs = results.as_chunks::<2>().0.iter();
            for (index, recipe, runs) in &steps {
                let ladder = &mut ladders[*index];
                match runs.as_ref().and_then(|runs| Some((runs, pairs.next()?))) {
                    _ if ladder.is_stopped => {}
                    Some((runs, ran)) => {
                        taken.extend(self.step(brief, baseline, ladder, *recipe, runs, ran).await?)
                    }
                    None => ladder.is_stopped = true,
                }
            }
        }
        let essential = Recipe::essential(taken.iter().map(|hard: &Hard| hard.recipe));
        taken.retain(|hard| essential.contains(&hard.recipe));
        Ok(taken)
    }

    /// Judges one step, and gives it back if it has shown that the two agree.
    async fn step(
        &mut self,
        brief: &Brief,
        baseline: &Baseline,
        ladder: &mut Ladder,
        recipe: Recipe,
        runs: &[Run; 2],
        ran: &[Result<Ran>; 2],
    ) -> Flow<Option<Hard>> {
        let slowdown = self.slowdown(baseline, 0, &runs[0], &ran[0]).await?;
        let (Some(slowdown), Ok(wanted @ Ran { outputs, .. })) = (slowdown, &ran[0]) else {
            ladder.is_stopped = true;
            return Ok(None);
        };
        if recipe.pattern.is_scaled() {
            let has_overflowed = !outputs.are_finite() && baseline.ran[0].outputs.are_finite();
            let earlier = ladder.latest.replace((recipe, outputs.clone()));
            let follows_on = earlier.is_some_and(|(narrower, earlier)| {
                recipe.narrower() == Some(narrower) && outputs.are_multiples_of(&earlier)
            });
            ladder.is_broken |= has_overflowed
                || (recipe.pattern.is_small() && !outputs.are_telling())
                || (recipe.is_extreme() && !follows_on);
            if ladder.is_broken {
                return Ok(None);
            }
        }
        let ran = [Ok(wanted.clone()), self.run_out(&runs[1], &ran[1]).await?];
        if is_cut_short(&ran[1]) {
            ladder.is_stopped = true;
            return Ok(None);
        }
        let (showing, is_rough) = self.judge(brief, recipe, &runs[0], &ran).await?;
        let own = self.slowdown(baseline, 1, &runs[1], &ran[1]).await?;
        // Further down, a reference that is rough already would not move at all.
        ladder.is_broken |= is_rough && recipe.pattern.is_small();
        ladder.is_stopped = own.is_none() || matches!(showing, Showing::Unfit(_));
        let hard = own.map(|own| Hard { recipe, slowdown: slowdown.max(own) });
        Ok(hard.filter(|_| showing == Showing::Agreed && !ladder.is_broken))
    }

    /// Gives a candidate whose loops were cut short far more of them, where the problem is small.
    async fn run_out(&self, run: &Run, ran: &Result<Ran>) -> Flow<Result<Ran>> {
        if !is_cut_short(ran) || run.runner.kernel.problem().bytes() > SMALL_BYTES {
            return Ok(ran.clone());
        }
        let max_loops = run.max_loops.saturating_mul(4).max(ENDLESS_LOOPS);
        let ran = self.run(&[Run { max_loops, ..run.clone() }]).await?.remove(0);
        Ok(if is_cut_short(&ran) { ran.map_err(Error::kernel) } else { ran })
    }

    /// How many times as long one side's run took as on ordinary data, unless that is too many.
    async fn slowdown(
        &self,
        baseline: &Baseline,
        side: usize,
        run: &Run,
        ran: &Result<Ran>,
    ) -> Flow<Option<f64>> {
        let (usual, Ok(ran)) = (&baseline.ran[side], ran) else { return Ok(None) };
        if let (Some(usual), true) = (usual.seconds, baseline.is_timed[side]) {
            let is_slow = |seconds: &f64| *seconds > f64::from(SLOWDOWN) * usual + SPARE_SECONDS;
            let mut seconds = ran.seconds;
            if seconds.is_some_and(|seconds| is_slow(&seconds) && seconds < self.limit / 16.0) {
                seconds = self.retime(run).await?;
            }
            if seconds.as_ref().is_some_and(is_slow) {
                return Ok(None);
            }
        }
        Ok(Some((f64::from(ran.loops) / f64::from(usual.loops.max(1))).max(1.0)))
    }

    async fn retime(&self, run: &Run) -> Flow<Option<f64>> {
        let ran = self.run(&[Run { timings: Some(RETIMINGS), ..run.clone() }]).await?;
        Ok(ran.into_iter().flatten().find_map(|ran| ran.seconds))
    }

    async fn run_pair(&self, runs: &[Run; 2]) -> Flow<[Result<Ran>; 2]> {
        let mut ran = self.run(runs).await?;
        Ok([ran.remove(0), ran.remove(0)])
    }
}

fn is_cut_short(ran: &Result<Ran>) -> bool {
    ran.as_ref().is_err_and(|error| error.kind() == ErrorKind::Cancelled)
}

impl Baseline {
    /// Both runs on other data, unless its scalars ask for far larger launches.
    fn runs_on(&self, data: &Seeded) -> Option<[Run; 2]> {
        let [reference, candidate] = [0, 1].map(|side| {
            let (run, loops) = (&self.runs[side], self.ran[side].loops);
            let allowed = (u64::from(SLOWDOWN)
                * run.runner.kernel.workgroups(&run.data.scalars)?)
                + SPARE_WORKGROUPS;
            let max_loops = loops.saturating_mul(2 * SLOWDOWN).saturating_add(SPARE_LOOPS);
            let run = Run { data: data.clone(), max_loops, ..run.clone() };
            // A launch that fails is for the run to report.
            run.runner
                .kernel
                .workgroups(&data.scalars)
                .is_none_or(|asked| asked <= allowed)
                .then_some(run)
        });
        Some([reference?, candidate?])
    }
}
