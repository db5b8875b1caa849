//! Which jobs a candidate has served, and whether it has since been found wrong.

use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::kernel::Fingerprint;

/// Runs of job ids kept. Past this the nearest two are joined, so the list errs towards too many.
const MOST_RUNS: usize = 256;

/// A variant that disagreed with a reference, and so may serve no shape on its device.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Quarantine {
    /// The variant, as `operation/kernel` and its parameters.
    pub candidate: String,
    /// The device's name.
    pub device: String,
    /// The data, the shape and the first element that was wrong.
    pub evidence: String,
    /// How many jobs it has served in this process.
    pub jobs: u64,
    /// Every [`Job::id`](crate::Job::id) that it served is in these. Where it served hundreds of
    /// separate runs of jobs, some between them are in too.
    pub job_ids: Vec<RangeInclusive<u64>>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Evidence {
    pub operation: String,
    pub candidate: String,
    pub why: String,
    /// The identity of the reference that it disagreed with. It stands only while that does.
    pub against: Fingerprint,
}

/// One variant on one device, at every shape.
#[derive(Debug, Default)]
pub(crate) struct Ledger {
    /// `operation/kernel` and its parameters.
    pub candidate: String,
    pub evidence: Mutex<Option<Evidence>>,
    /// Whether this process has found it wrong, and no appeal has cleared it.
    pub is_suspect: AtomicBool,
    served: Mutex<(u64, Vec<RangeInclusive<u64>>)>,
}

impl Ledger {
    pub fn new(candidate: String) -> Self {
        Self { candidate, ..Self::default() }
    }

    pub fn is_suspect(&self) -> bool {
        self.is_suspect.load(Ordering::Relaxed)
    }

    pub fn jobs(&self) -> u64 {
        self.served.lock().0
    }

    /// Takes jobs that ended together. Those of several threads come shuffled, so it sorts them.
    pub fn book(&self, jobs: &mut [u64]) {
        jobs.sort_unstable();
        let (count, runs) = &mut *self.served.lock();
        *count += jobs.len() as u64;
        for new in jobs.chunk_by(|job, next| job + 1 == *next) {
            let (start, end) = (new[0], new[new.len() - 1]);
            let touched = runs.partition_point(|run| run.end() + 1 < start)
                ..runs.partition_point(|run| *run.start() <= end + 1);
            let joined = runs.drain(touched.clone()).fold(start..=end, |all, run| {
                *all.start().min(run.start())..=*all.end().max(run.end())
            });
            runs.insert(touched.start, joined);
        }
        while runs.len() > MOST_RUNS {
            let mut gaps =
                Vec::from_iter(runs.windows(2).map(|pair| pair[1].start() - pair[0].end()));
            // Half go at once, so that the cost for each job stays small.
            let widest = *gaps.select_nth_unstable(runs.len() / 2).1;
            runs.dedup_by(|next, run| {
                let is_near = next.start() - run.end() <= widest;
                if is_near {
                    *run = *run.start()..=*next.end();
                }
                is_near
            });
        }
    }

    pub fn quarantine(&self, device: &str, evidence: &Evidence) -> Quarantine {
        let (jobs, job_ids) = self.served.lock().clone();
        Quarantine {
            candidate: self.candidate.clone(),
            device: device.into(),
            evidence: evidence.why.clone(),
            jobs,
            job_ids,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_runs_stay_few_and_cover_every_job_in_whatever_order_they_end() {
        let (ledger, mut random) = (Ledger::default(), fastrand::Rng::with_seed(1));
        ledger.book(&mut [5, 6, 9, 7, 2]);
        assert_eq!(ledger.served.lock().1, [2..=2, 5..=7, 9..=9]);
        ledger.book(&mut [8, 4]);
        assert_eq!(ledger.served.lock().1, [2..=2, 4..=9]);

        let jobs = Vec::from_iter((1..5000).map(|job| job * 50 + random.u64(..200)));
        let (together, singly) = jobs.split_at(3000);
        singly.iter().for_each(|&job| ledger.book(&mut [job]));
        ledger.book(&mut together.to_vec());
        assert_eq!(ledger.jobs(), 7 + jobs.len() as u64);
        let runs = ledger.served.lock().1.clone();
        assert!(
            runs.len() <= MOST_RUNS
                && jobs.iter().all(|job| runs.iter().any(|run| run.contains(job)))
        );
    }
}
