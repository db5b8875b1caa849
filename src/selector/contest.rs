//! When a rival has beaten the serving candidate, and which rival deserves another run.

use super::gaussian::chance_below;
use super::lane::Lane;
use super::record::Record;
use super::samples::{SHIFT, WINDOW};
use crate::proof::TRANSFER_BYTES_PER_SECOND;

/// A rival must be this much faster, as a logarithm, so that ties do not flap...
const MARGIN: f64 = 0.01;

/// ...and by this many standard errors, with at least this many samples from one sitting.
const SURE: f64 = 2.25;
const FRESH_TO_WIN: usize = 3;

/// Once a rival has every sample that is kept, waiting tells no more, so this many are enough.
const SURE_AT_LAST: f64 = 1.25;

/// A few very noisy samples are far from normal. So a rival needs this many more for each unit of
/// deviation, unless it is this many times as fast.
const FRESH_PER_DEVIATION: f64 = 16.0;
const LANDSLIDE: f64 = 8.0;

/// The budget is reckoned from times that are this many standard errors on the safe side.
const CAUTION: f64 = 3.0;

/// While a search goes on, a rival is followed up only if it leads by this much more, over the
/// number of candidates so far. A small lead takes many runs to settle, and is soon overtaken.
const RELUCTANCE: f64 = 0.5;
const MOST_RELUCTANCE: f64 = 0.25;

/// A proof that takes this many times as long as a job waits for fresh samples, since it may leave
/// nothing to pay for them.
const DEAR: f64 = 3.0;

/// A candidate that has served this many timed jobs has shown what it is worth.
const PROBATION: usize = 8;

/// The deviation of a sample's logarithm until it can be measured, and the least that is believed.
const USUAL_DEVIATION: f64 = 0.03;
const LEAST_DEVIATION: f64 = 0.003;

/// How much more a mean of the middle half scatters than a plain mean.
const INEFFICIENCY: f64 = 1.15;

/// One run alone does not rule out a rival within this factor.
const NEAR_MISS: f64 = 1.08;

/// When a search ends, this many rivals with one sample get another, unless they were this many
/// times slower: more than a cold start explains, or where spikes have been seen, than one of those.
const SECOND_LOOKS: usize = 8;
const HOPELESS: f64 = 30.0;
const HOPELESS_AMID_SPIKES: f64 = 300.0;

/// How many of the fastest rivals are timed again from time to time.
const REVIEWED: usize = 4;

/// A trial to run, for the record with this index.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Move {
    Time(usize),
    Prove(usize),
    Audit(usize),
    /// Predicts its time from smaller sizes.
    Forecast(usize),
}

#[derive(Default)]
pub(super) struct Contest {
    /// The rival that the latest trials were for, and how many samples they gave.
    pub sitting: Option<(usize, usize)>,
    /// A candidate to time before any other.
    pub owed: Option<usize>,
    /// The problem's serving time until which this lane has no trials.
    pub rest_until: f64,
    /// Whether its search has stopped.
    pub settled: bool,
    /// Whether a proof here cannot run at full size.
    pub unprovable: bool,
    /// The kernels that need such a proof. While there can be none, their search rests.
    pub stuck: Vec<String>,
    /// A stored winner whose proof lacks today's rounds. It serves again once it has passed them.
    pub outdated: Option<usize>,
    /// The latest candidate that a software driver compiled in its first run, and the seconds that
    /// took. Its own next trials do not wait until that is paid off, as all others do.
    pub compiled: Option<(usize, f64)>,
    pub has_spikes: bool,
    second_looks: usize,
    pub reviews: usize,
}

/// How much faster than the serving candidate a rival looks.
struct Lead {
    /// Beyond the margin, as a logarithm.
    gain: f64,
    error: f64,
    /// What the error would be with every sample in.
    least_error: f64,
}

impl Move {
    pub fn index(self) -> usize {
        let (Self::Time(index) | Self::Prove(index) | Self::Audit(index) | Self::Forecast(index)) =
            self;
        index
    }
}

impl Lane {
    /// The trial that settles a question which is already open. None is longer than `longest`.
    pub fn open_question(&mut self, longest: f64) -> Option<Move> {
        let fits = |index: &usize| self.records[*index].may_fit(longest);
        let untimed = self.serving.filter(|&index| self.records[index].time().is_none());
        let owed = [self.contest.owed, untimed, self.pace.probe()].into_iter().flatten().find(fits);
        if let Some(index) = owed {
            return Some(Move::Time(index));
        }
        if let Some((index, fresh)) =
            self.contest.sitting.filter(|(index, _)| self.is_eligible(*index) && fits(index))
        {
            let latest = self.records[index].samples.centre_of_latest(fresh);
            // Its own scatter is no guide, since a change of speed is in that.
            let scatter = self.serving().and_then(Record::deviation).unwrap_or(USUAL_DEVIATION);
            let has_recovered = fresh < SHIFT
                && self.lead(index).is_some()
                && latest.is_some_and(|time| (self.time() / time).ln() - MARGIN > SURE * scatter);
            let fetching = self.records[index].kernel.problem().output_bytes() as f64
                / TRANSFER_BYTES_PER_SECOND;
            let is_dear = self.reference().and_then(Record::time).unwrap_or(0.0) + fetching
                > DEAR * self.time();
            let is_due = self.could_win(index)
                && self.is_ahead(index)
                && fresh + if is_dear { 0 } else { FRESH_TO_WIN } >= self.fresh_to_win(index);
            if is_due && !self.records[index].is_trusted() {
                return Some(Move::Prove(index));
            }
            if has_recovered || self.could_win(index) {
                return Some(Move::Time(index));
            }
            self.contest.sitting = None;
        }
        let cold = self.cold_start();
        let is_open = |&index: &usize| {
            let record = &self.records[index];
            let may_have_been_cold = record.samples.len() == 1
                && record.rank() - 1.5 * cold < NEAR_MISS * self.time()
                && cold > 0.0;
            record.time().is_none() || may_have_been_cold || self.could_win(index)
        };
        let order = |index: usize| {
            (self.records[index].rank(), self.records[index].predicted.unwrap_or(f64::MAX))
        };
        let open = self.rivals(longest).filter(is_open);
        open.min_by(|&a, &b| order(a).partial_cmp(&order(b)).unwrap_or(std::cmp::Ordering::Equal))
            .map(Move::Time)
    }

    /// A rival near the winner whose time may be a spike's.
    pub fn second_look(&self, longest: f64) -> Option<Move> {
        let winner = &self.serving().filter(|_| self.contest.second_looks < SECOND_LOOKS)?.kernel;
        let hopeless =
            self.time() * if self.contest.has_spikes { HOPELESS_AMID_SPIKES } else { HOPELESS };
        let differences = |&index: &usize| {
            let kernel = &self.records[index].kernel;
            let is_akin = std::sync::Arc::ptr_eq(kernel.template(), winner.template());
            let differences =
                kernel.tuned().zip(winner.tuned()).filter(|(a, b)| is_akin && a != b).count();
            // The slower beside a winner, the likelier a spike. With none about, the fastest go first.
            let time = self.records[index].rank().to_bits();
            if self.contest.has_spikes { (differences, u64::MAX - time) } else { (0, time) }
        };
        let unsure = self.rivals(longest).filter(|&index| {
            self.records[index].samples.are_doubtful() && self.records[index].rank() < hopeless
        });
        unsure.min_by_key(differences).map(Move::Time)
    }

    /// The next candidate to look at again, in case it has become the faster.
    pub fn review(&self, include_serving: bool, longest: f64) -> Option<Move> {
        let mut due = Vec::from_iter(
            self.rivals(longest)
                .filter(|&index| self.records[index].rank() < HOPELESS * self.time()),
        );
        due.sort_by(|&a, &b| self.records[a].rank().total_cmp(&self.records[b].rank()));
        due.truncate(REVIEWED);
        due.extend(self.serving.filter(|_| include_serving));
        // A winner that slowed down is the likeliest to come back.
        let deposed =
            Vec::from_iter(self.rivals(longest).filter(|index| self.pace.deposed.contains(index)));
        if self.contest.reviews.is_multiple_of(2) && !deposed.is_empty() {
            due = deposed;
        }
        (self.contest.reviews / 2).checked_rem(due.len()).map(|at| Move::Time(due[at]))
    }

    /// Goes on with a rival that an earlier process left ahead, since a short one may never have
    /// room for a whole sitting.
    pub fn resume_sitting(&mut self) {
        let ahead =
            self.rivals(f64::MAX).filter(|&index| self.serving.is_some() && self.could_win(index));
        let fastest =
            ahead.min_by(|&a, &b| self.records[a].rank().total_cmp(&self.records[b].rank()));
        self.contest.sitting = fastest.map(|index| (index, self.records[index].samples.len()));
    }

    pub fn count_review(&mut self) {
        self.contest.reviews += 1;
    }

    pub fn count_second_look(&mut self) {
        self.contest.second_looks += 1;
    }

    /// Books a trial's times, and lets a rival that has won serve.
    pub fn book_trial(&mut self, index: usize, times: &[f64]) {
        times.iter().for_each(|&time| self.records[index].add(time));
        let earlier = self
            .contest
            .sitting
            .filter(|&(sitting, _)| sitting == index)
            .map_or(0, |(_, fresh)| fresh);
        let fresh = earlier + times.len();
        self.contest.sitting = Some((index, fresh));
        self.book_probe(index, fresh);
        if self.records[index].may_serve()
            && fresh >= self.fresh_to_win(index)
            && self.is_ahead(index)
        {
            self.serve_with(Some(index));
        }
    }

    /// Lets the fastest that may serve take over with no trial. A winner by luck can lose more than
    /// its jobs earn, and then none could ever be paid for. Returns whether it changed anything.
    pub fn fall_back(&mut self) -> bool {
        let able = (0..self.records.len()).filter(|&index| self.records[index].may_serve());
        let fastest =
            able.min_by(|&a, &b| self.records[a].rank().total_cmp(&self.records[b].rank()));
        let is_due = fastest
            .is_some_and(|index| (self.time() / self.records[index].rank()).ln() > MARGIN)
            && self.serving().is_some_and(|record| record.samples.len() >= PROBATION);
        if is_due {
            self.serve_with(fastest);
        }
        is_due
    }

    /// The most seconds by which one run here is likely to be off.
    pub fn noise(&self) -> f64 {
        /// A rival may scatter far more than what serves, and has too few runs to show it.
        const LEAST: f64 = 0.5;

        let deviation = self.serving().and_then(Record::deviation).unwrap_or(1.0);
        self.time() * (CAUTION * deviation).clamp(LEAST, 1.5)
    }

    fn fresh_to_win(&self, index: usize) -> usize {
        let is_close = LANDSLIDE * self.records[index].rank() > self.time();
        let deviation = self.serving().and_then(Record::deviation).filter(|_| is_close);
        FRESH_TO_WIN + (FRESH_PER_DEVIATION * deviation.unwrap_or(0.0).min(1.0)) as usize
    }

    /// Whether the sitting rival wins on all of its samples, and on its fresh ones alone: an older
    /// time may be from a cooler or quieter machine.
    fn is_ahead(&self, index: usize) -> bool {
        let fresh = self
            .contest
            .sitting
            .and_then(|(_, fresh)| self.records[index].samples.centre_of_latest(fresh));
        let still_leads =
            self.serving.is_none() || fresh.is_some_and(|time| (self.time() / time).ln() > MARGIN);
        still_leads
            && self
                .lead(index)
                .is_some_and(|lead| lead.gain > sure(&self.records[index]) * lead.error)
    }

    /// Whether more samples might well make it win.
    fn could_win(&self, index: usize) -> bool {
        let has_room = self.records[index].samples.len() < WINDOW;
        let (reluctance, hope) = if self.is_searching() {
            (MOST_RELUCTANCE.min(RELUCTANCE / self.records.len() as f64), 0.0)
        } else {
            (0.0, 1.0)
        };
        self.lead(index).is_some_and(|lead| {
            let gain = lead.gain - reluctance;
            gain > sure(&self.records[index]) * lead.error
                || (has_room
                    && gain + hope * lead.error
                        > (SURE_AT_LAST * lead.least_error).max(SURE * lead.error / 4.0))
        })
    }

    /// Where none serves, any time wins.
    fn lead(&self, index: usize) -> Option<Lead> {
        let rival = Some(&self.records[index])
            .filter(|rival| !rival.is_rejected() && self.serving != Some(index))?;
        match self.serving() {
            Some(serving) => Lead::of(rival, serving),
            None => rival.time().map(|_| Lead { gain: 1.0, error: 0.0, least_error: 0.0 }),
        }
    }

    /// The candidates that might replace the serving one.
    pub fn rivals(&self, longest: f64) -> impl Iterator<Item = usize> {
        (0..self.records.len()).filter(move |&index| {
            let record = &self.records[index];
            self.serving != Some(index)
                && !record.is_rejected()
                && self.is_eligible(index)
                && record.may_fit(longest)
        })
    }

    fn is_eligible(&self, index: usize) -> bool {
        let record = &self.records[index];
        record.is_trusted() || !self.is_stuck(record.kernel.template().name())
    }

    /// Whether a kernel's variants need a proof here that cannot be run.
    pub fn is_stuck(&self, kernel: &str) -> bool {
        self.contest.unprovable && self.contest.stuck.iter().any(|name| name == kernel)
    }

    /// The seconds that a first run has typically taken on top, on this device.
    fn cold_start(&self) -> f64 {
        let repeated = self.records.iter().filter(|record| record.samples.len() > 1);
        let mut excesses =
            Vec::from_iter(repeated.filter_map(|record| Some(record.first? - record.time()?)));
        excesses.sort_by(f64::total_cmp);
        // What is only scatter is no cold start.
        excesses
            .get(excesses.len() / 2)
            .copied()
            .filter(|&excess| excess > self.time())
            .unwrap_or(0.0)
    }
}

impl Lead {
    fn of(rival: &Record, serving: &Record) -> Option<Self> {
        let gain = (serving.time()? / rival.time()?).ln() - MARGIN;
        let measured = [rival, serving].into_iter().filter_map(Record::deviation).reduce(f64::max);
        let least = rival.samples.least_deviation().max(LEAST_DEVIATION);
        let deviation = INEFFICIENCY * measured.unwrap_or(USUAL_DEVIATION).max(least);
        let error = |count: usize| {
            deviation * (1.0 / count as f64 + 1.0 / serving.samples.len() as f64).sqrt()
        };
        Some(Self { gain, error: error(rival.samples.len()), least_error: error(WINDOW) })
    }
}

/// The standard errors by which a rival must lead.
fn sure(rival: &Record) -> f64 {
    SURE + (SURE_AT_LAST - SURE) * rival.samples.len() as f64 / WINDOW as f64
}

/// The share of a record's time, or of its ratio to another's, that noise leaves sure.
pub(super) fn discount(record: &Record, other: Option<&Record>) -> f64 {
    let error = match other {
        Some(other) => Lead::of(other, record).map(|lead| lead.error),
        None => {
            record.deviation().map(|deviation| deviation / (record.samples.len() as f64).sqrt())
        }
    };
    (-CAUTION * error.unwrap_or(0.0)).exp()
}

/// The chance that a rival is not faster than the serving candidate by the margin, and whether
/// neither is clearly the faster.
pub(super) fn confidence(serving: &Record, rival: &Record) -> Option<(f64, bool)> {
    let Lead { gain, error, .. } = Lead::of(rival, serving)?;
    Some((chance_below(-gain / error), (gain + MARGIN).abs() <= (MARGIN / 2.0).max(error)))
}
