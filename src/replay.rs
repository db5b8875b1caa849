//! The selector on recorded times, for `kernelyard replay`. It is no part of the library's API.
//!
//! A table of times becomes a kernel file whose kernels have `any_shape`, like the built-in ones.
//! The selector learns a time only by running that row, as it would on a device.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use fastrand::Rng;
use indexmap::IndexSet;

use crate::error::{Error, Result};
use crate::kernel::{ComputeKernel, Constraints, Point, Problem};
use kernelyard_core::profile::{DeviceEntry, ProfileData};
use kernelyard_core::selector::scripted::ScriptedRuntime;

/// One variant, or one shape.
pub struct Row {
    /// Its parameters or its dimensions. Only their order and their sizes matter.
    pub values: Vec<f64>,
    /// Its time, or one for each kernel. `None` means that the kernel fails or does not apply.
    pub milliseconds: Vec<Option<f64>>,
    /// The standard deviation of one run.
    pub deviation: f64,
}

/// The profile that searches of other tables leave, as if each had run on a device of its own.
#[derive(Default)]
pub struct History(ProfileData);

impl History {
    /// Searches a table. `axes` has a number for each of its parameters: that parameter's position
    /// in the table that will be replayed, or any larger number if it has none.
    pub fn add(&mut self, rows: &[Row], axes: &[usize], seed: u64) -> Result<()> {
        /// As many as a search in the runtime tries at most.
        const TRIALS: usize = 200;

        let number = self.0.devices.len();
        // Another device shares neither its default nor its noise with the replay.
        let seed = Rng::with_seed(seed).u64(..).wrapping_add(number as u64);
        let (_, entry) = run_search(rows, axes, TRIALS, Self::default(), seed)?;
        self.0.devices.insert(format!("history {number}"), entry);
        Ok(())
    }
}

/// What was run.
#[derive(Default)]
pub struct Log {
    /// The row that served each job.
    pub served: Vec<usize>,
    /// For each run in a trial: the job that it ran with, and its row.
    pub trials: Vec<[usize; 2]>,
    /// For a table of shapes, in the order served: each row, and the kernel that served it.
    pub choices: Vec<[usize; 2]>,
    /// The longest that the selector took over one decision.
    pub slowest_decision: Duration,
}

/// Tries this many variants, with no budget.
pub fn search(rows: &[Row], trials: usize, history: History, seed: u64) -> Result<Log> {
    Ok(run_search(rows, &own_axes(rows), trials, history, seed)?.0)
}

fn run_search(
    rows: &[Row],
    axes: &[usize],
    trials: usize,
    history: History,
    seed: u64,
) -> Result<(Log, DeviceEntry)> {
    let (mut random, mut log) = (Rng::with_seed(seed), Log::default());
    let first = random.usize(..rows.len().max(1));
    let (mut runtime, problem, points) = variants(rows, axes, first, history, seed)?;
    let entry = runtime.search(&problem, trials, &mut |kernel: &ComputeKernel, _| {
        let row = points.get_index_of(&kernel.point)?;
        log.trials.push([0, row]);
        rows[row].run(0, &mut random)
    });
    Ok((Log { slowest_decision: runtime.slowest_decision, ..log }, entry))
}

fn own_axes(rows: &[Row]) -> Vec<usize> {
    (0..rows.first().map_or(0, |row| row.values.len())).collect()
}

/// Serves jobs under the budget, with a random working row as the reference.
pub fn live(rows: &[Row], jobs: usize, history: History, seed: u64) -> Result<Log> {
    let (mut random, mut log) = (Rng::with_seed(seed), Log::default());
    let working =
        Vec::from_iter((0..rows.len()).filter(|&row| rows[row].milliseconds[0].is_some()));
    let reference = random.choice(working).ok_or_else(|| Error::config("no row has a time"))?;
    let (mut runtime, problem, points) = variants(rows, &own_axes(rows), reference, history, seed)?;
    for job in 0..jobs {
        runtime.serve(&problem, &mut |kernel: &ComputeKernel, is_trial| {
            let row = points.get_index_of(&kernel.point)?;
            if is_trial {
                log.trials.push([job, row])
            } else {
                log.served.push(row)
            }
            rows[row].run(0, &mut random)
        })?;
    }
    Ok(Log { slowest_decision: runtime.slowest_decision, ..log })
}

/// Serves each row once, in random order. Every kernel counts as proven, and none has a trial.
pub fn shapes(rows: &[Row], seed: u64) -> Result<Log> {
    let Some(first) = rows.first() else { return Ok(Log::default()) };
    let applies =
        |kernel: usize| rows.iter().filter(|row| row.milliseconds[kernel].is_some()).count();
    let reference = (0..first.milliseconds.len()).max_by_key(|&kernel| applies(kernel));
    let names = Vec::from_iter((0..first.values.len()).map(|axis| format!("d{axis}")));
    let sizes = String::from_iter(
        names.iter().map(|name| format!(", {{ name = '{name}', type = 'u32', role = 'size' }}")),
    );
    let mut toml = format!(
        "[operation]\nname = 'table'\nargs = [{{ name = 'out', access = 'write', type = 'f32', shape = [1] }}{sizes}]\n"
    );
    for kernel in 0..first.milliseconds.len() {
        toml += &format!(
            "[[kernel]]\nname = '{kernel}'\nfunction = 'none'\nany_shape = true\nreference = {}\n",
            Some(kernel) == reference
        );
    }
    let mut runtime = timed_runtime(
        &toml,
        crate::settings::Selector { seed, max_trial: Duration::ZERO, ..Default::default() },
        None,
        History::default(),
    )?;
    let operation = runtime.implementations.operation.clone();
    let problem = |row: &Row| {
        Problem::new(
            &operation,
            names
                .iter()
                .map(String::as_str)
                .zip(row.values.iter().map(|value| value.abs().round() as u32)),
        )
    };
    runtime.prove_all(&problem(first)?)?;

    let (mut random, mut log) = (Rng::with_seed(seed), Log::default());
    let mut order = Vec::from_iter(
        (0..rows.len()).filter(|&row| rows[row].milliseconds.iter().any(Option::is_some)),
    );
    random.shuffle(&mut order);
    for index in order {
        let row = &rows[index];
        let applicable =
            (0..row.milliseconds.len()).filter(|&kernel| row.milliseconds[kernel].is_some());
        let constraints = Constraints::new().kernels(applicable.map(|kernel| kernel.to_string()));
        runtime.serve(
            &problem(row)?.constrained(&constraints),
            &mut |kernel: &ComputeKernel, _| {
                let kernel = kernel.template().name().parse().ok()?;
                log.choices.push([index, kernel]);
                row.run(kernel, &mut random)
            },
        )?;
    }
    Ok(Log { slowest_decision: runtime.slowest_decision, ..log })
}

/// A runtime with one kernel, whose variants are the rows and whose default is the row `first`.
/// Also returns its problem, and each row's point.
fn variants(
    rows: &[Row],
    axes: &[usize],
    first: usize,
    history: History,
    seed: u64,
) -> Result<(ScriptedRuntime, Problem, IndexSet<Point>)> {
    let default = rows.get(first).ok_or_else(|| Error::config("the table has no rows"))?;
    let mut toml = String::from(
        "[operation]\nname = 'table'\nargs = [{ name = 'out', access = 'write', type = 'f32', shape = ['n'] }]\n\
         [[kernel]]\nname = 'rows'\nfunction = 'none'\nany_shape = true\nreference = true\n",
    );
    let (mut points, mut stride) = (vec![0; rows.len()], 1u64);
    for (axis, (own, name)) in default.values.iter().zip(axes).enumerate() {
        let others = BTreeSet::from_iter(rows.iter().map(|row| row.values[axis].to_bits()));
        let values = IndexSet::<u64>::from_iter([own.to_bits()].into_iter().chain(others));
        toml += &format!(
            "tune.P{name} = {:?}\n",
            Vec::from_iter(values.iter().map(|&bits| f64::from_bits(bits)))
        );
        let next = stride
            .checked_mul(values.len() as u64)
            .ok_or_else(|| Error::config("its parameters have more than 2^64 combinations"))?;
        for (point, row) in points.iter_mut().zip(rows) {
            *point += stride
                * values.get_index_of(&row.values[axis].to_bits()).unwrap_or_default() as u64;
        }
        stride = next;
    }
    let (numbers, mut points) = (points, IndexSet::new());
    for (row, number) in numbers.into_iter().enumerate() {
        if let (earlier, false) = points.insert_full(Point(number)) {
            return Err(Error::config(format!(
                "rows {earlier} and {row} have the same parameters (the first under the header is 0)"
            )));
        }
    }
    // With no limit on a trial, the unit of the table's times does not matter.
    let settings =
        crate::settings::Selector { seed, max_trial: Duration::MAX, ..Default::default() };
    let runtime = timed_runtime(&toml, settings, Some(points.clone()), history)?;
    let problem = Problem::new(&runtime.implementations.operation, [("n", 1 << 20)])?;
    Ok((runtime, problem, points))
}

/// A [`ScriptedRuntime`] that times its decisions by the real clock.
fn timed_runtime(
    toml: &str,
    settings: crate::settings::Selector,
    listed: Option<IndexSet<Point>>,
    history: History,
) -> Result<ScriptedRuntime> {
    let mut runtime = ScriptedRuntime::new(toml, settings, listed, history.0)?;
    let started = Instant::now();
    runtime.clock = Box::new(move || started.elapsed());
    Ok(runtime)
}

impl Row {
    /// One run, with normal noise. It never takes under a tenth of the recorded time.
    fn run(&self, kernel: usize, random: &mut Rng) -> Option<Duration> {
        let normal = (-2.0 * (1.0 - random.f64()).ln()).sqrt()
            * (std::f64::consts::TAU * random.f64()).cos();
        let milliseconds = self.milliseconds[kernel]?;
        Duration::try_from_secs_f64(
            (milliseconds + normal * self.deviation).max(milliseconds / 10.0) / 1e3,
        )
        .ok()
    }
}
