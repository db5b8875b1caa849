//! Compares the kernels on hard data, such as huge values, ties and NaN.
//!
//! A reference may not have been written for such data. So each kind is made harder step by step at
//! a tiny shape, and stops where the reference fails or slows down. Such a series is a ladder.
//!
//! A shader's loops can be counted and cut short, so all of its steps can run at once. Any other
//! code can only be timed, so its steps run one at a time, and none follows a slow one.

use super::cache::HardData;
use super::resize::SMALL_BYTES;
use super::rounds::{Round, RoundOutcome};
use super::verdict::OrVerdict;
use super::verifier::{Run, RunOutput, Verifier};
use crate::data::{DataSpec, JobData, Outputs};
use crate::error::{Error, ErrorKind, Result};
use crate::kernel::{CodeKind, Problem};
use crate::message::ComparisonSpec;

/// A kernel has slowed down if it takes this many times its effort on ordinary data. Noise and
/// data-dependent branches cause less than that.
const MAX_SLOWDOWN: u32 = 8;

/// It is also allowed this much on top, because the effort at a tiny shape can be nearly zero.
const SPARE_LOOPS: u32 = 64;
const SPARE_WORKGROUPS: u64 = 64;
const SPARE_SECONDS: f64 = 50e-6;
/// Where the application's own work can delay a run. A delay must not pass for a slowdown, or the
/// harder data would be left out.
const SPARE_SHARED_SECONDS: f64 = 50e-3;

/// If the reference has not slowed down, a candidate that loops this often is taken to hang. It is
/// far more than a small shape needs, and still too few to stall a device.
const ENDLESS_LOOPS: u32 = 1 << 15;

/// A run that looks slow is timed this many more times, since a busy machine can delay any one.
const RETIMINGS: u32 = 5;

/// The positions of the two kernels in each pair of runs.
const REFERENCE: usize = 0;
const CANDIDATE: usize = 1;

impl HardData {
    /// The widest data of each kind, without testing whether the reference takes it.
    pub fn widest(problem: &Problem) -> Vec<Self> {
        let recipes = DataSpec::essential(DataSpec::hard_sequences(problem).concat());
        recipes.into_iter().map(|recipe| Self { recipe, slowdown: 1.0 }).collect()
    }

    /// Its round at another shape, unless that would take too long.
    pub fn round(&self, comparison: &ComparisonSpec) -> Option<Round> {
        let mut comparison = comparison.clone();
        for seconds in [&mut comparison.reference.seconds, &mut comparison.candidate.seconds]
            .into_iter()
            .flatten()
        {
            *seconds *= self.slowdown;
            if self.slowdown > 1.0 && *seconds > comparison.limit {
                return None;
            }
        }
        Some(Round { comparison, recipe: self.recipe })
    }
}

/// The reference's and the candidate's runs on ordinary data, which others are measured against.
struct Baseline {
    runs: [Run; 2],
    usual: [RunOutput; 2],
    /// Whether each one's effort is judged by its time, because its loops cannot be counted.
    is_timed: [bool; 2],
}

/// One kind of hard data, in steps that get harder.
#[derive(Default)]
struct Ladder {
    steps: Vec<DataSpec>,
    is_stopped: bool,
    /// Whether the reference has overflowed or lost its precision, so that wider steps do not
    /// count.
    is_out_of_range: bool,
    /// The reference's results at the latest step.
    latest: Option<(DataSpec, Outputs)>,
}

impl Verifier {
    /// Compares on all the hard data that the reference takes, and returns the part that is worth
    /// repeating at other shapes. It uses a tiny shape, or else the first of `fallback_shapes` that
    /// the reference can run.
    pub(super) async fn find_hard_data(
        &mut self,
        comparison: &ComparisonSpec,
        fallback_shapes: &[ComparisonSpec],
        job_data: Option<&JobData>,
    ) -> OrVerdict<Vec<HardData>> {
        if let Some(known) = self.hard_data.get(comparison) {
            return Ok(known);
        }
        let problem = comparison.candidate.kernel.problem();
        let tiny = if problem.needs_real_data() { None } else { self.tiny_shape(comparison) };
        for (position, shape) in tiny.iter().chain(fallback_shapes).enumerate() {
            if let Some(baseline) = self.baseline(shape, job_data).await? {
                let hard = self.run_ladders(shape, &baseline, job_data).await?;
                if position == 0 && tiny.is_some() {
                    self.hard_data.insert(comparison, &hard);
                }
                return Ok(hard);
            }
        }
        Ok(Vec::new())
    }

    /// Compares on hard data at shapes with one long axis, where tiles and sums meet their limits.
    pub(super) async fn compare_long_axes(
        &mut self,
        comparison: &ComparisonSpec,
        hard: &[HardData],
    ) -> OrVerdict<()> {
        for long in self.long_shapes(comparison).await? {
            self.compare(Vec::from_iter(hard.iter().filter_map(|hard| hard.round(&long))), None)
                .await?;
        }
        Ok(())
    }

    /// `None` if the reference fails on ordinary data.
    async fn baseline(
        &mut self,
        comparison: &ComparisonSpec,
        job_data: Option<&JobData>,
    ) -> OrVerdict<Option<Baseline>> {
        let Ok(data) = self.generate(&comparison.reference, DataSpec::ORDINARY, job_data) else {
            return Ok(None);
        };
        let runners = [&comparison.reference, &comparison.candidate];
        let guarded = runners.map(|runner| self.guarded(runner));
        let plain = [
            self.reference_run(&comparison.reference, &data),
            Run::new(&comparison.candidate, &data),
        ];
        let mut runs = plain.clone();
        for (run, guarded) in runs.iter_mut().zip(&guarded) {
            run.runner = guarded.clone().unwrap_or(run.runner.clone());
        }
        let mut results = self.run_pair(&runs).await?;
        // A guard needs one more binding, which a shader may not have room for.
        if results
            .iter()
            .any(|it| it.as_ref().is_err_and(|error| error.kind() == ErrorKind::Kernel))
        {
            runs = plain;
            results = self.run_pair(&runs).await?;
        }
        self.judge(comparison, DataSpec::ORDINARY, &runs[REFERENCE], &results).await?;
        let is_timed = [REFERENCE, CANDIDATE].map(|side| {
            let (kernel, template) = (&runs[side].runner.kernel, runners[side].kernel.template());
            let may_loop = template.code_kind() != CodeKind::Shader || guarded[side].is_some();
            may_loop && !template.is_built_in && !kernel.is_guarded
        });
        let [Ok(mut expected), Ok(mut actual)] = results else { return Ok(None) };
        for (side, output) in [&mut expected, &mut actual].into_iter().enumerate() {
            if is_timed[side] {
                output.seconds = self.retime(&runs[side]).await?;
            }
        }
        Ok(Some(Baseline { runs, usual: [expected, actual], is_timed }))
    }

    /// Runs every ladder until it ends or stops.
    async fn run_ladders(
        &mut self,
        comparison: &ComparisonSpec,
        baseline: &Baseline,
        job_data: Option<&JobData>,
    ) -> OrVerdict<Vec<HardData>> {
        let problem = comparison.reference.kernel.problem();
        let hard_sequences = DataSpec::hard_sequences(problem).into_iter();
        let mut hard_sequences =
            Vec::from_iter(hard_sequences.map(|steps| Ladder { steps, ..Ladder::default() }));
        let is_large = problem.bytes() > SMALL_BYTES;
        let at_once = if baseline.is_timed.contains(&true) || is_large { 1 } else { usize::MAX };
        let mut taken = Vec::new();
        loop {
            let mut steps = Vec::new();
            for (index, ladder) in
                hard_sequences.iter_mut().enumerate().filter(|(_, it)| !it.is_stopped)
            {
                for recipe in ladder.steps.drain(..at_once.min(ladder.steps.len())) {
                    // If the operation refuses this step's scalars, the ladder skips the step.
                    let data = self.generate(&comparison.reference, recipe, job_data);
                    steps.extend(data.map(|data| (index, recipe, baseline.runs_on(&data))));
                }
                if is_large && !steps.is_empty() {
                    break;
                }
            }
            if steps.is_empty()
                && hard_sequences.iter().all(|it| it.is_stopped || it.steps.is_empty())
            {
                break;
            }
            let runs = Vec::from_iter(steps.iter().flat_map(|(.., runs)| runs.clone()).flatten());
            let results = self.run(&runs).await?;
            let mut pairs = results.as_chunks::<2>().0.iter();
            for (index, recipe, runs) in &steps {
                let ladder = &mut hard_sequences[*index];
                match runs.as_ref().and_then(|runs| Some((runs, pairs.next()?))) {
                    _ if ladder.is_stopped => {}
                    Some((runs, pair)) => taken.extend(
                        self.judge_step(comparison, baseline, ladder, *recipe, runs, pair).await?,
                    ),
                    None => ladder.is_stopped = true,
                }
            }
        }
        let essential = DataSpec::essential(taken.iter().map(|hard: &HardData| hard.recipe));
        taken.retain(|hard| essential.contains(&hard.recipe));
        Ok(taken)
    }

    /// Judges one step of a ladder, and returns its data if the two kernels agreed on it.
    async fn judge_step(
        &mut self,
        comparison: &ComparisonSpec,
        baseline: &Baseline,
        ladder: &mut Ladder,
        recipe: DataSpec,
        runs: &[Run; 2],
        results: &[Result<RunOutput>; 2],
    ) -> OrVerdict<Option<HardData>> {
        let slowdown =
            self.slowdown(baseline, REFERENCE, &runs[REFERENCE], &results[REFERENCE]).await?;
        let (Some(slowdown), Ok(expected @ RunOutput { outputs, .. })) =
            (slowdown, &results[REFERENCE])
        else {
            ladder.is_stopped = true;
            return Ok(None);
        };
        if recipe.pattern.is_scaled() {
            let has_overflowed =
                !outputs.are_finite() && baseline.usual[REFERENCE].outputs.are_finite();
            let earlier = ladder.latest.replace((recipe, outputs.clone()));
            let scales_exactly = earlier.is_some_and(|(narrower, earlier)| {
                recipe.narrower() == Some(narrower) && outputs.are_multiples_of(&earlier)
            });
            ladder.is_out_of_range |= has_overflowed
                || (recipe.pattern.is_small() && !outputs.are_informative())
                || (recipe.is_extreme() && !scales_exactly);
            if ladder.is_out_of_range {
                return Ok(None);
            }
        }
        let results = [
            Ok(expected.clone()),
            self.rerun_with_more_loops(&runs[CANDIDATE], &results[CANDIDATE]).await?,
        ];
        if is_cut_short(&results[CANDIDATE]) {
            ladder.is_stopped = true;
            return Ok(None);
        }
        let (outcome, is_rough) =
            self.judge(comparison, recipe, &runs[REFERENCE], &results).await?;
        let own = self.slowdown(baseline, CANDIDATE, &runs[CANDIDATE], &results[CANDIDATE]).await?;
        // The reference is already imprecise, so on smaller values its results would mean nothing.
        ladder.is_out_of_range |= is_rough && recipe.pattern.is_small();
        ladder.is_stopped = own.is_none() || matches!(outcome, RoundOutcome::Unsupported(_));
        if outcome != RoundOutcome::Agreed || ladder.is_out_of_range {
            return Ok(None);
        }
        Ok(own.map(|own| HardData { recipe, slowdown: slowdown.max(own) }))
    }

    /// If a candidate's loops were cut short on a small problem, runs it again with far more. If it
    /// needs more than those too, that is its own failure.
    async fn rerun_with_more_loops(
        &self,
        run: &Run,
        output: &Result<RunOutput>,
    ) -> OrVerdict<Result<RunOutput>> {
        if !is_cut_short(output) || run.runner.kernel.problem().bytes() > SMALL_BYTES {
            return Ok(output.clone());
        }
        let max_loops = run.max_loops.saturating_mul(4).max(ENDLESS_LOOPS);
        let output = self.run(&[Run { max_loops, ..run.clone() }]).await?.remove(0);
        Ok(if is_cut_short(&output) { output.map_err(Error::kernel) } else { output })
    }

    /// How many times as long a kernel's run took as on ordinary data. `None` if it failed or was
    /// too slow.
    async fn slowdown(
        &self,
        baseline: &Baseline,
        side: usize,
        run: &Run,
        output: &Result<RunOutput>,
    ) -> OrVerdict<Option<f64>> {
        let (usual, Ok(output)) = (&baseline.usual[side], output) else { return Ok(None) };
        if baseline.is_timed[side]
            && let Some(usual) = usual.seconds
        {
            let (spare, max_retimed) = if run.runner.kernel.template().shares_its_time() {
                (SPARE_SHARED_SECONDS, self.limit)
            } else {
                (SPARE_SECONDS, self.limit / 16.0)
            };
            let is_slow = |seconds: &f64| *seconds > f64::from(MAX_SLOWDOWN) * usual + spare;
            let mut seconds = output.seconds;
            if seconds.is_some_and(|seconds| is_slow(&seconds) && seconds < max_retimed) {
                seconds = self.retime(run).await?;
            }
            if seconds.as_ref().is_some_and(is_slow) {
                return Ok(None);
            }
        }
        Ok(Some((f64::from(output.loops) / f64::from(usual.loops.max(1))).max(1.0)))
    }

    async fn retime(&self, run: &Run) -> OrVerdict<Option<f64>> {
        let results = self.run(&[Run { timings: Some(RETIMINGS), ..run.clone() }]).await?;
        Ok(results.into_iter().flatten().find_map(|output| output.seconds))
    }

    async fn run_pair(&self, runs: &[Run; 2]) -> OrVerdict<[Result<RunOutput>; 2]> {
        let mut results = self.run(runs).await?;
        Ok([results.remove(0), results.remove(0)])
    }
}

fn is_cut_short(output: &Result<RunOutput>) -> bool {
    output.as_ref().is_err_and(|error| error.kind() == ErrorKind::Cancelled)
}

impl Baseline {
    /// Both runs on other data, unless its scalars ask for far larger launches.
    fn runs_on(&self, data: &JobData) -> Option<[Run; 2]> {
        let [reference, candidate] = [REFERENCE, CANDIDATE].map(|side| {
            let (run, loops) = (&self.runs[side], self.usual[side].loops);
            let allowed = (u64::from(MAX_SLOWDOWN)
                * run.runner.kernel.workgroups(&run.data.scalars)?)
                + SPARE_WORKGROUPS;
            let max_loops = loops.saturating_mul(2 * MAX_SLOWDOWN).saturating_add(SPARE_LOOPS);
            let run = Run { data: data.clone(), max_loops, ..run.clone() };
            match run.runner.kernel.workgroups(&data.scalars) {
                Some(asked) if asked > allowed => None,
                // If the launch cannot be computed, the run itself reports that.
                _ => Some(run),
            }
        });
        Some([reference?, candidate?])
    }
}
