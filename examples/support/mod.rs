//! What every example does once it has a job to run.

use std::time::{Duration, Instant};

use kernelyard::{JobBuilder, JobReport, Result, Standing};

const PATIENCE: Duration = Duration::from_secs(120);

/// Repeats some work, which checks its own result, until a tuned variant is proven and serves it.
pub fn until_tuned(mut work: impl FnMut() -> Result<JobReport>) -> Result<()> {
    let (started, mut serving) = (Instant::now(), String::new());
    loop {
        let report = work()?;
        let selection = report.selection();
        if serving != selection.chosen.to_string() {
            serving = selection.chosen.to_string();
            println!("after {:.1?}: {selection}", started.elapsed());
        }
        if selection.chosen.standing == Standing::Proven {
            println!("Every result was right.");
            return Ok(());
        }
        assert!(started.elapsed() < PATIENCE, "nothing has beaten the reference: {selection:#?}");
    }
}

/// Queues a job `times` over, and waits for the last.
pub fn stream<'a>(times: usize, job: impl Fn(usize) -> JobBuilder<'a>) -> Result<JobReport> {
    for index in 0..times - 1 {
        job(index).submit()?;
    }
    job(times - 1).submit()?.wait()
}

/// Values from -1 to 1.
pub fn random(count: usize, seed: u64) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| 2.0 * random.f32() - 1.0).collect()
}
