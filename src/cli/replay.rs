//! `kernelyard replay`.

use std::path::{Path, PathBuf};

use clap::{Args, Subcommand};
use kernelyard::Result;
use kernelyard::replay::{self, History, Log};
use serde_json::{Value, json};

use crate::error::file_error;
use crate::output;
use crate::timings::{self, Timings};

/// `live` reports the serving variant at this job, as well as at the first and the last.
const EARLY_JOB: usize = 1000;

#[derive(Subcommand)]
pub enum Replay {
    /// Search a table of variants, with no budget
    Search {
        #[command(flatten)]
        table: Table,
        #[command(flatten)]
        history: OtherTables,
        /// The variants to try
        #[arg(long, default_value = "100", value_parser = clap::value_parser!(u32).range(1..=100_000))]
        trials: u32,
    },
    /// Serve jobs under the budget, from a random working row of a table of variants
    Live {
        #[command(flatten)]
        table: Table,
        #[command(flatten)]
        history: OtherTables,
        /// The jobs to serve
        #[arg(long, default_value = "20000", value_parser = clap::value_parser!(u32).range(1..=100_000_000))]
        jobs: u32,
    },
    /// Meet each row of a table of shapes once, and pick one of its columns
    Shapes {
        #[command(flatten)]
        table: Table,
    },
}

#[derive(Args)]
pub struct Table {
    /// A CSV file. Columns that end in _ms are times, and the others parameters or dimensions
    #[arg(value_name = "TABLE")]
    path: PathBuf,
    /// Seeds the selector and the noise
    #[arg(long, default_value = "0")]
    seed: u64,
}

#[derive(Args)]
pub struct OtherTables {
    /// The same kernel's table from another device or shape, to search first and start from (repeatable)
    #[arg(long = "history", value_name = "OTHER")]
    paths: Vec<PathBuf>,
}

impl OtherTables {
    fn search(&self, replayed: &Timings, seed: u64) -> Result<History> {
        let mut history = History::default();
        for path in &self.paths {
            let mut other = timings::read(path)?;
            check_variants(&other, path)?;
            let axes = other.align_with(replayed, path)?;
            history.add(&other.rows, &axes, seed).map_err(|error| file_error(path, error))?;
        }
        Ok(history)
    }
}

impl Replay {
    pub fn execute(&self, json: bool) -> Result<()> {
        let (Self::Search { table, .. } | Self::Live { table, .. } | Self::Shapes { table }) = self;
        let (timings, path) = (timings::read(&table.path)?, &table.path);
        if !matches!(self, Self::Shapes { .. }) {
            check_variants(&timings, path)?;
        }
        let (rows, seed) = (&timings.rows, table.seed);
        let log = match self {
            Self::Search { trials, history, .. } => {
                replay::search(rows, *trials as usize, history.search(&timings, seed)?, seed)
            }
            Self::Live { jobs, history, .. } => {
                replay::live(rows, *jobs as usize, history.search(&timings, seed)?, seed)
            }
            Self::Shapes { .. } => replay::shapes(rows, seed),
        };
        let log = log.map_err(|error| file_error(path, error))?;
        let (text, mut report) = match self {
            Self::Search { .. } => search(&timings, &log),
            Self::Live { .. } => live(&timings, &log),
            Self::Shapes { .. } => shapes(&timings, &log),
        };
        report["slowest_decision_seconds"] = log.slowest_decision.as_secs_f64().into();
        if json { output::print(&report.to_string()) } else { output::print(&text) }
    }
}

fn check_variants(timings: &Timings, path: &Path) -> Result<()> {
    if timings.kernels.len() > 1 {
        return Err(file_error(
            path,
            format!(
                "it has {} columns of times, so it is for `replay shapes`",
                timings.kernels.len()
            ),
        ));
    }
    optimum(timings).map(drop).ok_or_else(|| file_error(path, "no row has a time"))
}

/// A row's recorded time, or 0 if it fails.
fn time(timings: &Timings, row: usize) -> f64 {
    timings.rows[row].milliseconds[0].unwrap_or(0.0)
}

fn optimum(timings: &Timings) -> Option<f64> {
    timings.rows.iter().filter_map(|row| row.milliseconds[0]).reduce(f64::min)
}

/// A row's speed as a share of the best row's.
fn share(timings: &Timings, row: usize) -> f64 {
    optimum(timings).zip(timings.rows[row].milliseconds[0]).map_or(0.0, |(best, own)| best / own)
}

fn describe(timings: &Timings, row: usize) -> String {
    let values = String::from_iter(
        timings.labels[row].iter().map(|(name, value)| format!(" {name}={value}")),
    );
    format!(
        "row {row},{values}: {} ms, {:.3} of the optimum",
        time(timings, row),
        share(timings, row)
    )
}

fn search(timings: &Timings, log: &Log) -> (String, Value) {
    let rows = Vec::from_iter(log.trials.iter().map(|&[_, row]| row));
    let best = rows
        .iter()
        .copied()
        .filter(|&row| time(timings, row) > 0.0)
        .min_by(|&a, &b| time(timings, a).total_cmp(&time(timings, b)));
    let found = best.map_or("none that works".into(), |row| describe(timings, row));
    let text = format!("Tried {} of {} rows. The best is {found}.", rows.len(), timings.rows.len());
    (
        text,
        json!({ "rows": rows, "best": best, "share_of_optimum": best.map_or(0.0, |row| share(timings, row)) }),
    )
}

fn live(timings: &Timings, log: &Log) -> (String, Value) {
    let jobs = log.served.len();
    let [first, early, last] = [1, EARLY_JOB.min(jobs), jobs].map(|job| log.served[job - 1]);
    let runs = log.served.iter().chain(log.trials.iter().map(|[_, row]| row));
    let total = runs.map(|&row| time(timings, row)).sum::<f64>() / jobs as f64;
    let (slowdown, against_frozen) =
        (total / optimum(timings).unwrap_or(total), total / time(timings, first));
    let text = format!(
        "job 1: {}\njob {}: {}\njob {jobs}: {}\nWith {} extra runs, it took {slowdown:.3}× the optimum's time, and {against_frozen:.3}× frozen mode's.",
        describe(timings, first),
        EARLY_JOB.min(jobs),
        describe(timings, early),
        describe(timings, last),
        log.trials.len()
    );
    (
        text,
        json!({ "served": log.served, "trials": log.trials, "slowdown": slowdown, "share_of_optimum": share(timings, last) }),
    )
}

fn shapes(timings: &Timings, log: &Log) -> (String, Value) {
    let loss = |&[row, kernel]: &[usize; 2]| {
        let times = &timings.rows[row].milliseconds;
        times[kernel]
            .zip(times.iter().flatten().copied().reduce(f64::min))
            .map_or(0.0, |(own, best)| (own / best).ln())
    };
    let later = &log.choices[log.choices.len() / 2..];
    let slowdown = (later.iter().map(loss).sum::<f64>() / later.len().max(1) as f64).exp();
    let text = format!(
        "Met {} shapes. Over the second half, the choices took {slowdown:.3}× the best column's time (geometric mean).",
        log.choices.len()
    );
    let choices = Vec::from_iter(
        log.choices.iter().map(|&[row, kernel]| json!([row, timings.kernels[kernel]])),
    );
    (text, json!({ "choices": choices, "slowdown": slowdown }))
}
