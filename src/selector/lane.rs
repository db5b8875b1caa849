//! One problem on one device: its candidates, which of them serves, and who may unseat it.

use std::sync::Arc;
use std::time::Duration;

use super::prior;
use super::record::{HYSTERESIS, Record};
use super::search::Search;
use crate::error::Error;
use crate::kernel::{DeviceInfo, Fingerprint, KernelDescriptor, KernelTemplate, Point, Problem};
use crate::message::{DeviceId, Standing};
use crate::profile::Saved;

/// A challenger must win in this many samples, unless its share of the time is under `CLEAR_WIN`.
const SAMPLES_TO_WIN: usize = 5;
const CLEAR_WIN: f64 = 0.7;

/// A candidate this near the serving time gets this many samples, as a first run can be cold.
const NEAR_MISS: f64 = 1.25;
const SAMPLES_TO_LOSE: usize = 3;

/// How many of the fastest candidates are timed again from time to time, beside the proven ones.
const REVIEWED: usize = 3;

/// A trial to run, for the record with this index.
#[derive(Clone, Copy)]
pub(super) enum Move {
    Time(usize),
    Prove(usize),
}

pub(super) struct Lane {
    pub device: DeviceId,
    pub records: Vec<Record>,
    pub searches: Vec<Search>,
    /// Kernels whose defaults cannot run here, and why.
    pub excluded: Vec<(Arc<KernelTemplate>, Error)>,
    pub serving: Option<usize>,
    /// What served before anything was learned in this process.
    pub baseline: Option<usize>,
    /// The record that the latest trials were for. Only its samples are fresh enough to win with.
    sitting: Option<usize>,
    pub guess: Duration,
    reviews: usize,
    /// A trial that showed nothing, through no fault of its candidate.
    pub retry: Option<Move>,
    /// The problem's serving time until which this lane has no trials.
    pub rest_until: Duration,
}

impl Lane {
    pub fn new(device: DeviceId, info: &DeviceInfo, problem: &Problem) -> Self {
        Self {
            device,
            records: Vec::new(),
            searches: Vec::new(),
            excluded: Vec::new(),
            serving: None,
            baseline: None,
            sitting: None,
            guess: prior::guess(problem, info),
            reviews: 0,
            retry: None,
            rest_until: Duration::ZERO,
        }
    }

    /// Takes in a kernel, if it is written for this device, with what is already known of it.
    /// `references` identifies the operation's references, since a proof is only as good as they.
    pub fn add(
        &mut self,
        kernel: &KernelDescriptor,
        problem: &Problem,
        info: &DeviceInfo,
        saved: &[Saved],
        references: Fingerprint,
    ) {
        let template = kernel.template();
        if template.target() != info.target {
            return;
        }
        self.searches.push(Search::new(template.clone()));
        let first = self.records.len();
        match template.at(Point::DEFAULT, problem, info) {
            Err(why) => self.excluded.push((template.clone(), why)),
            Ok(default) if kernel.is_reference() => {
                self.serving.get_or_insert(first);
                self.records.push(Record::new(default, Standing::Reference));
            }
            Ok(_) => {}
        }

        for entry in saved.iter().filter(|entry| entry.kernel == template.name()) {
            let mut values = entry.parameters.iter();
            let point = values.try_fold(Point::DEFAULT, |point, (name, value)| {
                template.space.with(point, name, value)
            });
            let restored = point.and_then(|point| template.at(point, problem, info).ok());
            let Some(restored) = restored.filter(|kernel| kernel.fingerprint == entry.fingerprint)
            else {
                continue;
            };
            let known = self.records[first..]
                .iter()
                .position(|record| record.kernel.point == restored.point);
            let index = known.map_or(self.records.len(), |offset| first + offset);
            if known.is_none() {
                self.records.push(Record::new(restored, entry.standing_under(references)));
            }
            entry.samples().for_each(|time| self.records[index].add(time));
            // Processes that share a profile may each have left a winner of their own.
            let record = &self.records[index];
            let is_better =
                |other: &Record| other.standing == Standing::Proven && other.time() < record.time();
            if entry.serving && record.may_serve() && !self.serving().is_some_and(is_better) {
                (self.serving, self.baseline) = (Some(index), Some(index));
            }
        }
        self.baseline = self.baseline.or(self.serving);
    }

    /// Takes over from the lane that had other kernels. Its serving candidate stays if it is gone
    /// from this one, and `may_stay`.
    pub fn succeed(&mut self, mut earlier: Self, may_stay: impl Fn(&Record) -> bool) {
        let find = |records: &[Record], wanted: &Record| {
            records.iter().position(|record| record.kernel.fingerprint == wanted.kernel.fingerprint)
        };
        let baseline =
            earlier.baseline.and_then(|index| find(&self.records, &earlier.records[index]));
        self.baseline = baseline.or(self.baseline);
        let incumbent = earlier.serving.map(|index| earlier.records.swap_remove(index));
        if let Some(incumbent) =
            incumbent.filter(|record| may_stay(record) && find(&self.records, record).is_none())
        {
            self.serving = Some(self.records.len());
            self.records.push(incumbent);
        }
    }

    /// Each candidate of which something is known.
    pub fn save(&self, references: Fingerprint) -> impl Iterator<Item = Saved> {
        let known = self
            .records
            .iter()
            .enumerate()
            .filter(|(_, record)| record.is_rejected() || record.time().is_some());
        known.map(move |(index, record)| {
            Saved::new(
                &record.kernel,
                &record.standing,
                references,
                record.history(),
                self.serving == Some(index),
            )
        })
    }

    pub fn serving(&self) -> Option<&Record> {
        self.serving.map(|index| &self.records[index])
    }

    pub fn reference(&self) -> Option<&Record> {
        self.records.iter().find(|record| record.standing == Standing::Reference)
    }

    /// A job's time here, measured if it can be.
    pub fn time(&self) -> Duration {
        self.serving().and_then(Record::time).unwrap_or(self.guess)
    }

    /// The trial that settles a question which is already open.
    pub fn unfinished_business(&mut self) -> Option<Move> {
        if self.retry.is_some() {
            return self.retry.take();
        }
        if let Some(untimed) = self.serving.filter(|&index| self.records[index].time().is_none()) {
            return Some(Move::Time(untimed));
        }
        if let Some((index, share)) =
            self.sitting.and_then(|index| Some((index, self.share(index)?)))
        {
            if self.has_won(index) && !self.records[index].may_serve() {
                return Some(Move::Prove(index));
            }
            if share < HYSTERESIS
                || (share < NEAR_MISS && self.records[index].samples().len() < SAMPLES_TO_LOSE)
            {
                return Some(Move::Time(index));
            }
        }
        // An older time may be from a cooler or quieter machine, so its candidate is timed anew.
        let fastest = self.rivals().first().copied();
        fastest
            .filter(|&index| self.share(index).is_some_and(|share| share < HYSTERESIS))
            .map(Move::Time)
    }

    /// A variant that has not been tried, from the template that deserves one most.
    pub fn explore(
        &mut self,
        problem: &Problem,
        info: &DeviceInfo,
        random: &mut fastrand::Rng,
    ) -> Option<Move> {
        loop {
            let (records, time) = (&self.records, self.time());
            let attention = |search: &Search| {
                let tried = search.tried(records);
                let best = tried.iter().filter_map(|record| record.time()).min();
                attention(tried.len(), best.unwrap_or(time), time)
            };
            let open = self.searches.iter_mut().filter(|search| !search.finished);
            let search = open.min_by(|a, b| attention(a).total_cmp(&attention(b)))?;
            if let Some(kernel) = search.propose(records, problem, info, random) {
                self.records.push(Record::new(kernel, Standing::Unproven));
                return Some(Move::Time(self.records.len() - 1));
            }
        }
    }

    /// The next candidate to look at again, in case it has become the faster.
    pub fn review(&mut self, include_serving: bool) -> Option<Move> {
        let rivals = self.rivals().into_iter().enumerate();
        let worthy =
            rivals.filter(|&(rank, index)| rank < REVIEWED || self.records[index].may_serve());
        let due: Vec<usize> = worthy
            .map(|(_, index)| index)
            .chain(self.serving.filter(|_| include_serving))
            .collect();
        (self.sitting, self.reviews) = (None, self.reviews + 1);
        Some(Move::Time(due[self.reviews.checked_rem(due.len())?]))
    }

    /// Books a trial's times and its verdict, if it had one. Returns whether the choice changed.
    pub fn conclude(
        &mut self,
        index: usize,
        times: &[Duration],
        standing: Option<Standing>,
    ) -> bool {
        let record = &mut self.records[index];
        if self.sitting.replace(index) != Some(index) && !times.is_empty() {
            record.start_afresh();
        }
        times.iter().for_each(|&time| record.add(time));
        if let Some(standing) = standing {
            record.standing = standing;
        }

        let before = self.serving;
        if self.records[index].may_serve() && self.has_won(index) {
            self.serving = Some(index);
        } else if self.serving == Some(index) && self.records[index].is_rejected() {
            self.serving = self.records.iter().position(Record::may_serve);
        }
        self.serving != before
    }

    fn has_won(&self, index: usize) -> bool {
        let enough = self.records[index].samples().len() >= SAMPLES_TO_WIN;
        self.share(index).is_some_and(|share| share < CLEAR_WIN || (share < HYSTERESIS && enough))
    }

    /// A rival's time as a share of the serving candidate's. Where none serves, any time wins.
    fn share(&self, index: usize) -> Option<f64> {
        let record = &self.records[index];
        let time =
            record.time().filter(|_| !record.is_rejected() && self.serving != Some(index))?;
        Some(if self.serving.is_some() { time.div_duration_f64(self.time()) } else { 0.0 })
    }

    /// The timed candidates that might replace the serving one, the fastest first.
    fn rivals(&self) -> Vec<usize> {
        let is_rival = |&(index, record): &(usize, &Record)| {
            self.serving != Some(index) && !record.is_rejected()
        };
        let rivals = self.records.iter().enumerate().filter(is_rival);
        let mut timed: Vec<_> =
            rivals.filter_map(|(index, record)| Some((record.time()?, index))).collect();
        timed.sort_unstable();
        timed.into_iter().map(|(_, index)| index).collect()
    }
}

/// How much a template or a device has been looked at, for what it has shown. The one with the
/// least is next, so one that is twice as slow as the best gets a quarter of the trials.
pub(super) fn attention(trials: usize, time: Duration, best: Duration) -> f64 {
    trials as f64 * time.div_duration_f64(best).powi(2)
}
