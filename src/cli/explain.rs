//! `kernelyard explain`.

use std::time::Duration;

use clap::Args;
use kernelyard::{Candidate, KernelSelection, Problem, Reason, Result, Runtime, Standing};
use serde_json::json;

use crate::arguments::assignment;
use crate::output::{self, speed};
use crate::serve::serve;
use crate::shape::Shape;

/// Without `--all`, at most this many candidates are listed, and as many rejected ones.
const MAX_LISTED: usize = 10;

#[derive(Args)]
pub struct Explain {
    /// The operation
    op: String,
    /// Its dimensions and scalars, such as m=512
    #[arg(value_name = "NAME=VALUE", value_parser = assignment)]
    values: Vec<(String, String)>,
    /// Serve the shape on seeded data for this long first
    #[arg(long = "for", value_name = "TIME", value_parser = humantime::parse_duration)]
    time: Option<Duration>,
    /// List every candidate, not only the first few
    #[arg(long)]
    all: bool,
}

impl Explain {
    pub fn execute(&self, runtime: &Runtime, json: bool) -> Result<()> {
        let shape = Shape::parse(&runtime.operation(&self.op)?, &self.values)?;
        let selection = match self.time {
            Some(time) => serve(runtime, &shape, time, |_, _| ())?.0.selection,
            None => runtime.explain(&shape.problem)?,
        };
        if json {
            return output::print_json(&json!(selection));
        }
        output::print(&report(
            &shape.problem,
            &selection,
            if self.all { usize::MAX } else { MAX_LISTED },
        ))?;
        if selection.reason == Reason::FirstGuess && self.time.is_none() {
            output::note(
                "\nThis shape has not been learned. Add `--for 5s` to serve it first, or `tune` it.",
            );
        }
        Ok(())
    }
}

fn report(problem: &Problem, selection: &KernelSelection, limit: usize) -> String {
    let KernelSelection { chosen, reason, confidence, .. } = selection;
    let mut text =
        format!("{problem}\nchoice:     {chosen} on {}\nreason:     {reason}\n", chosen.device);
    if *confidence > 0.0 {
        text += &format!(
            "confidence: {:.0}% that no alternative below is clearly faster\n",
            100.0 * confidence
        );
    }

    let is_rejected = |candidate: &&Candidate| matches!(candidate.standing, Standing::Rejected(_));
    let (rejected, rest): (Vec<_>, Vec<_>) = selection.candidates().partition(is_rejected);
    let more = |list: &[_]| match list.len().saturating_sub(limit) {
        0 => String::new(),
        left => format!("... and {left} more, which --all lists\n"),
    };
    let row = |candidate: &&Candidate| {
        [
            candidate.to_string(),
            candidate.device.clone(),
            match (candidate.time, candidate.predicted) {
                (Some(time), _) => format!("{time:.2?}"),
                (None, predicted) => predicted.map_or("-".into(), |time| format!("~{time:.2?}")),
            },
            speed(problem, candidate.time),
            candidate.samples.to_string(),
            candidate.standing.to_string(),
        ]
    };
    let headings = ["candidate", "device", ">time", ">speed", ">samples", "standing"];
    text += &format!(
        "\n{}{}\n",
        output::columns(headings, rest.iter().take(limit).map(row)),
        more(&rest)
    );
    for candidate in rejected.iter().take(limit) {
        text += &format!("{candidate} on {} is {}\n", candidate.device, candidate.standing);
    }
    text + &more(&rejected)
}
