//! A stream of equal jobs on seeded data.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use kernelyard::{Candidate, KernelSelection, Result, Runtime, SeededJob};

use crate::interrupt;
use crate::shape::Shape;

/// About this much work is kept submitted, so that the device never waits for this thread.
const QUEUED_WORK: Duration = Duration::from_millis(20);
const MIN_IN_FLIGHT: usize = 2;
const MAX_IN_FLIGHT: usize = 1024;

pub struct Served {
    /// What served the first job, with its latest time.
    pub first: Candidate,
    /// The choice after the last job.
    pub selection: KernelSelection,
    pub jobs: u64,
    /// Wall-clock time for each job in the last quarter, with every trial and overhead.
    pub sustained: Option<Duration>,
}

/// Serves jobs for about `time`, and at least one. Calls `progress` after each batch.
pub fn serve(
    runtime: &Runtime,
    shape: &Shape,
    time: Duration,
    mut progress: impl FnMut(Duration, &KernelSelection),
) -> Result<(Served, SeededJob)> {
    // A shape that no kernel can run is refused before its data is made.
    runtime.explain(&shape.problem)?;
    let mut data = runtime.seeded_job(&shape.problem, 0)?;
    for (name, value) in &shape.scalars {
        data = data.scalar(name, value.clone())?;
    }
    let job = data.job().prepare()?;

    let started = Instant::now();
    let first = job.submit()?.wait()?.selection().chosen.clone();
    let (mut jobs, mut window, mut in_flight) = (1, MIN_IN_FLIGHT, VecDeque::new());
    let mut last_quarter = None;
    loop {
        while in_flight.len() < window && started.elapsed() < time && interrupt::check().is_ok() {
            in_flight.push_back(job.submit()?);
        }
        // Waits for the older half of the jobs. Starting with the newest of those, this thread
        // wakes only once.
        let mut oldest = in_flight.drain(..in_flight.len().div_ceil(2)).rev();
        let Some(newest) = oldest.next() else { break };
        let report = newest.wait()?;
        jobs += 1 + oldest.len() as u64;
        oldest.try_for_each(|job| job.wait().map(drop))?;

        let each = report.selection().chosen.time.unwrap_or(QUEUED_WORK);
        window = (QUEUED_WORK.div_duration_f64(each) as usize).clamp(MIN_IN_FLIGHT, MAX_IN_FLIGHT);
        if started.elapsed() >= time - time / 4 {
            last_quarter.get_or_insert((Instant::now(), jobs));
        }
        progress(started.elapsed(), report.selection());
    }
    let counted = last_quarter.filter(|&(_, before)| jobs > before);
    let sustained = counted.map(|(since, before)| since.elapsed().div_f64((jobs - before) as f64));

    let selection = runtime.explain(&shape.problem)?;
    let first =
        selection.candidates().find(|other| is_same(other, &first)).cloned().unwrap_or(first);
    Ok((Served { first, selection, jobs, sustained }, data))
}

pub fn is_same(a: &Candidate, b: &Candidate) -> bool {
    (&a.device, &a.kernel, a.version, &a.parameters)
        == (&b.device, &b.kernel, b.version, &b.parameters)
}
