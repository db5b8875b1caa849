//! How results look on stdout.

use std::fmt::Display;
use std::io::{self, Write};
use std::time::Duration;

use kernelyard::{Error, ErrorKind, Problem, Result};

/// A problem with fewer flops per byte than this counts as memory-bound.
const COMPUTE_BOUND: f64 = 4.0;

/// Prints a result. A closed pipe, as after `| head`, is not an error.
pub fn print(text: &str) -> Result<()> {
    match writeln!(io::stdout(), "{}", text.trim_end()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Error::new(ErrorKind::Config, format!("cannot write to stdout: {error}")))
        }
        _ => Ok(()),
    }
}

/// Prints a line on stderr, or nowhere if that is closed.
pub fn note(text: &str) {
    let _ = writeln!(io::stderr(), "{text}");
}

pub fn print_json(value: &serde_json::Value) -> Result<()> {
    print(&format!("{value:#}"))
}

/// Items with commas between them, or a dash for none.
pub fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    let items = Vec::from_iter(items.into_iter().map(|item| item.to_string()));
    if items.is_empty() { "-".into() } else { items.join(", ") }
}

/// Lines of aligned columns. A heading that starts with `>` aligns its column to the right.
pub fn columns<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let titles = headings.map(|heading| heading.trim_start_matches('>').to_owned());
    // Control characters in a name from a user's file must not reach the terminal.
    let printable = |cell: String| cell.replace(char::is_control, "\u{fffd}");
    let rows: Vec<[String; N]> =
        [titles].into_iter().chain(rows).map(|row| row.map(printable)).collect();
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(width);
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).zip(headings).map(|((cell, width), heading)| {
            let padding = " ".repeat(width - cell.chars().count());
            if heading.starts_with('>') { padding + cell } else { format!("{cell}{padding}") }
        });
        cells.collect::<Vec<_>>().join("  ").trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}

/// A job's throughput: GB/s if it is memory-bound, and otherwise FLOP/s.
pub fn speed(problem: &Problem, time: Option<Duration>) -> String {
    let (flops, bytes) = (problem.flops(), problem.bytes() as f64);
    let seconds = match time {
        Some(time) if bytes > 0.0 => time.as_secs_f64(),
        _ => return "-".into(),
    };
    let (rate, unit) = match flops / seconds {
        _ if flops < COMPUTE_BOUND * bytes => (bytes / seconds / 1e9, "GB/s"),
        rate if rate < 1e12 => (rate / 1e9, "GFLOP/s"),
        rate => (rate / 1e12, "TFLOP/s"),
    };
    let decimals = [100.0, 10.0, 1.0].iter().filter(|&&bound| rate < bound).count();
    format!("{rate:.decimals$} {unit}")
}

/// The share of device time that went to trials.
pub fn learning_share(serving: Duration, learning: Duration) -> f64 {
    if learning.is_zero() { 0.0 } else { learning.div_duration_f64(serving + learning) }
}
