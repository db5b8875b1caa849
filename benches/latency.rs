//! How long jobs take, from submit to done, while a stream of equal ones is being learned.
//!
//! `cargo bench --bench latency` serves each product from an empty profile, frozen and learning.

use std::time::{Duration, Instant};

use kernelyard::{Mode, Problem, Result, Runtime};

const SHAPES: [[usize; 3]; 3] = [[128, 768, 3072], [1024, 1024, 1024], [2048, 2048, 2048]];
const TIME: Duration = Duration::from_secs(6);

fn main() -> Result<()> {
    println!("| m×n×k | mode | jobs | median | 99.9% | most | trials | mean trial | slowest run |");
    println!("|---|---|---|---|---|---|---|---|---|");
    for [m, n, k] in SHAPES {
        for mode in [Mode::Frozen, Mode::Learn] {
            let rt = Runtime::builder().without_profile().mode(mode).build()?;
            let problem = Problem::new(&rt.operation("matmul")?, [("m", m), ("n", n), ("k", k)])?;
            let data = rt.seeded_job(&problem, 0)?;
            let job = data.job();
            // The first waits for its upload and its own kernel's compile, in either mode.
            job.submit()?.wait()?;

            let (started, mut latencies) = (Instant::now(), Vec::new());
            while started.elapsed() < TIME {
                let submitted = Instant::now();
                job.submit()?.wait()?;
                latencies.push(submitted.elapsed());
            }
            latencies.sort();
            let [median, tail, most] = [0.5, 0.999, 1.0]
                .map(|share| latencies[((latencies.len() - 1) as f64 * share) as usize]);
            let (statistics, selection) = (rt.statistics()?, rt.explain(&problem)?);
            let trial = statistics.learning_time / statistics.trials.max(1) as u32;
            let slowest = selection.candidates().filter_map(|each| each.time).max();
            println!(
                "| {m}×{n}×{k} | {mode:?} | {} | {median:.2?} | {tail:.2?} | {most:.2?} | {} | {trial:.2?} | {:.2?} |",
                latencies.len(),
                statistics.trials,
                slowest.unwrap_or_default()
            );
        }
    }
    Ok(())
}
