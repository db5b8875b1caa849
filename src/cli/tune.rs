//! `kernelyard tune`.

use std::path::Path;
use std::time::{Duration, Instant};

use clap::Args;
use indicatif::ProgressBar;
use kernelyard::{Error, ErrorKind, KernelSelection, Problem, Profile, Result, Runtime};
use serde_json::json;

use crate::arguments::assignment;
use crate::error::file_error;
use crate::output::{self, speed};
use crate::shape::Shape;
use crate::{interrupt, workload};

/// Several shapes are tuned in two passes, so that each can also try the winners of later shapes.
/// The first pass gets this share of `--for`.
const FIRST_PASS_SHARE: f64 = 0.7;

#[derive(Args)]
pub struct Tune {
    /// An operation, a workload in TOML, or with --op a CSV table [default: a built-in workload]
    #[arg(value_name = "OP|FILE")]
    what: Option<String>,
    /// The operation's dimensions and scalars, such as m=512
    #[arg(value_name = "NAME=VALUE", value_parser = assignment, conflicts_with = "op")]
    values: Vec<(String, String)>,
    /// The operation whose dimensions and scalars name the table's columns
    #[arg(long, requires = "what")]
    op: Option<String>,
    /// Tune only the table's rows with this value in this column (repeatable)
    #[arg(long = "where", value_name = "COLUMN=VALUE", requires = "op", value_parser = assignment)]
    filters: Vec<(String, String)>,
    /// Stop after about this long in all [default: when every search has ended]
    #[arg(long = "for", value_name = "TIME", value_parser = humantime::parse_duration)]
    time: Option<Duration>,
}

impl Tune {
    pub fn execute(&self, runtime: &Runtime, json: bool) -> Result<()> {
        let (shapes, started) = (self.shapes(runtime)?, Instant::now());
        match runtime.profile_path() {
            None => output::note("There is no profile, so what is learned will not be kept."),
            // Tuning would be wasted on a profile that cannot be written, so this fails early.
            Some(path) => (runtime.save_profile())
                .and_then(|()| Profile::default().save(path).map(drop))
                .map_err(|why| not_kept(path, why))?,
        }
        let mut results: Vec<Option<Result<KernelSelection>>> = vec![None; shapes.len()];
        for &share in if shapes.len() > 1 { &[FIRST_PASS_SHARE, 1.0][..] } else { &[1.0] } {
            // Searches that have ended need little time, so they go first and leave the rest to others.
            let mut order = Vec::from_iter(shapes.iter().enumerate());
            order
                .sort_by_key(|&(index, _)| matches!(&results[index], Some(Ok(it)) if it.searching));
            for (done, (index, shape)) in
                order.into_iter().enumerate().take_while(|_| interrupt::check().is_ok())
            {
                let left =
                    self.time.map(|time| time.mul_f64(share).saturating_sub(started.elapsed()));
                // If time is up and a shape got no sample, the device is probably stuck in a
                // driver's compiler. Each further shape would wait for it too.
                let mut earlier = results.iter().flatten().flatten();
                if left == Some(Duration::ZERO) && earlier.any(|it| it.chosen.samples == 0) {
                    break;
                }
                if results[index]
                    .as_ref()
                    .is_none_or(|earlier| earlier.is_ok() && left != Some(Duration::ZERO))
                {
                    let title = format!("[{}/{}] {}", index + 1, shapes.len(), shape.problem);
                    results[index] = Some(tune(
                        runtime,
                        &shape.problem,
                        &title,
                        left.map(|left| left / (shapes.len() - done) as u32),
                    ));
                }
            }
        }

        let (mut tuned, mut failures) = (Vec::new(), Vec::new());
        for (shape, result) in shapes.iter().zip(results) {
            match result {
                Some(Ok(selection)) => tuned.push((&shape.problem, selection)),
                Some(Err(error)) => failures.push(format!("{}: {error}", shape.problem)),
                None => {}
            }
        }
        if let Some(path) = runtime.profile_path()
            && let Err(error) = runtime.save_profile()
        {
            failures.push(not_kept(path, error).to_string());
        }
        if json {
            let describe = |(problem, selection): &(&Problem, KernelSelection)| {
                json!({
                    "problem": problem.to_string(),
                    "learned": selection.chosen,
                    "candidates": selection.candidates().count(),
                    "finished": !selection.searching,
                })
            };
            output::print_json(
                &json!({ "shapes": Vec::from_iter(tuned.iter().map(describe)), "failures": failures }),
            )?;
        } else if !tuned.is_empty() {
            output::print(&output::columns(
                ["shape", "choice", "device", ">time", ">speed", ">tried", "search"],
                tuned.iter().map(row),
            ))?;
        }
        if failures.is_empty() {
            Ok(())
        } else {
            Err(Error::new(ErrorKind::Kernel, failures.join("\n")))
        }
    }

    fn shapes(&self, runtime: &Runtime) -> Result<Vec<Shape>> {
        let is_file = |what: &str| {
            self.op.is_some()
                || (self.values.is_empty()
                    && runtime.operation(what).is_err()
                    && what.contains(['.', '/']))
        };
        match self.what.as_deref() {
            Some(operation) if !is_file(operation) => {
                Ok(vec![Shape::parse(&runtime.operation(operation)?, &self.values)?])
            }
            file => workload::load(runtime, file.map(Path::new), self.op.as_deref(), &self.filters),
        }
    }
}

fn not_kept(path: &Path, why: Error) -> Error {
    file_error(path, format!("what is learned cannot be kept: {why}"))
}

fn tune(
    runtime: &Runtime,
    problem: &Problem,
    title: &str,
    time: Option<Duration>,
) -> Result<KernelSelection> {
    let (bar, started) = (ProgressBar::new_spinner(), Instant::now());
    if bar.is_hidden() {
        output::note(title);
    }
    let tuned = runtime.tune(problem, |selection| {
        let (chosen, tried) = (&selection.chosen, selection.candidates().count());
        bar.set_message(format!(
            "{title}: {tried} tried, {} with {chosen}",
            speed(problem, chosen.time)
        ));
        interrupt::check().is_ok() && time.is_none_or(|time| started.elapsed() < time)
    });
    bar.finish_and_clear();
    tuned
}

fn row((problem, selection): &(&Problem, KernelSelection)) -> [String; 7] {
    let chosen = &selection.chosen;
    [
        problem.to_string(),
        chosen.to_string(),
        chosen.device.clone(),
        chosen.time.map_or("-".into(), |time| format!("{time:.2?}")),
        speed(problem, chosen.time),
        selection.candidates().filter(|candidate| candidate.samples > 0).count().to_string(),
        if selection.searching { "goes on next time" } else { "ended" }.into(),
    ]
}
