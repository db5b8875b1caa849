//! Which variant of one kernel to try next, for one problem on one device.

use std::sync::Arc;

use fastrand::Rng;
use foldhash::fast::RandomState;
use indexmap::IndexSet;

use super::prior::Prior;
use super::surrogate::{Predictor, Surrogate, covariance};
use crate::kernel::{ComputeKernel, KernelTemplate, Point, Space};
use crate::selector::archive::Ranking;
use crate::selector::measuring::CandidateRecord;

/// The most variants that a search tries. It bounds the surrogate's fit, whose cost is cubic.
const MAX_VARIANTS: usize = 200;

/// With a quick hash, since one proposal looks up thousands of points.
type PointSet = IndexSet<Point, RandomState>;

pub(crate) struct Search {
    pub template: Arc<KernelTemplate>,
    /// Points to try before any other, the next one last.
    hints: Vec<Point>,
    prior: Prior,
    /// Earlier searches are looked up again once this many variants have been tried.
    next_look_up: usize,
    is_finished: bool,
}

/// The points that a search may try.
pub(crate) struct Domain<'a> {
    /// All of them, if they are a list and not the template's whole space.
    pub listed: Option<&'a IndexSet<Point>>,
    /// The variant at a point, if it applies to the problem and constraints allow it.
    pub admit: &'a dyn Fn(Point) -> Option<ComputeKernel>,
    /// Looks up the kernel's searches at other shapes and on other devices, the most relevant first.
    pub history: &'a dyn Fn() -> Vec<Ranking>,
    /// Whether the budget pays for trials, so that a slow one delays the next.
    pub is_budgeted: bool,
}

impl Search {
    pub fn new(template: Arc<KernelTemplate>) -> Self {
        let (hints, prior) = (vec![Point::DEFAULT], Prior::default());
        Self { template, hints, prior, next_look_up: 0, is_finished: false }
    }

    /// Makes a point the next to be tried, such as an algorithm that a library suggests.
    pub fn add_hint(&mut self, point: Point) {
        self.hints.push(point);
    }

    pub fn is_finished(&self) -> bool {
        self.is_finished
    }

    pub fn finish(&mut self) {
        self.is_finished = true;
        self.prior = Prior::default();
    }

    /// Whether any earlier search still guides it.
    pub fn has_prior(&self) -> bool {
        !self.prior.is_empty()
    }

    /// The records of this kernel's variants, in the order that they were tried.
    pub fn tried<'a>(&self, records: &'a [CandidateRecord]) -> Vec<&'a CandidateRecord> {
        records.iter().filter(|it| Arc::ptr_eq(it.kernel.template(), &self.template)).collect()
    }

    /// Whether the last `patience` variants brought no real gain, or the limit has been reached.
    pub fn should_stop(&self, records: &[CandidateRecord], patience: usize) -> bool {
        /// A new best that gains less than this factor may be noise, and is no sign of more to
        /// come.
        const MIN_GAIN: f64 = 1.02;

        let tried = self.tried(records);
        let fastest = tried.iter().map(|it| it.ranking_time()).fold(f64::INFINITY, f64::min);
        let last_gain = tried.iter().position(|it| it.ranking_time() / MIN_GAIN <= fastest);
        let has_stalled = last_gain.is_some_and(|position| tried.len() - position > patience);
        self.hints.is_empty() && (tried.len() >= MAX_VARIANTS || has_stalled)
    }

    /// A variant that is not among `records`, if there is one.
    pub fn propose(
        &mut self,
        records: &[CandidateRecord],
        domain: &Domain<'_>,
        random: &mut Rng,
    ) -> Option<ComputeKernel> {
        /// The variants that are spread over the space first, to give the surrogate something to
        /// fit.
        const INITIAL_VARIANTS: usize = 6;
        /// Fewer under a budget, since a blind choice can be very slow.
        const BUDGETED_INITIAL_VARIANTS: usize = 3;
        /// Fewer still if earlier searches can guide it.
        const GUIDED_INITIAL_VARIANTS: usize = 2;
        /// One variant in this many is chosen without them. Those show whether they predict more
        /// than their own favourites, and find what is fast only here.
        const UNGUIDED_EVERY: usize = 3;
        /// If this many draws find no new variant, the space counts as exhausted. It is large
        /// because constraints can rule out nearly all of a space.
        const MAX_DRAWS: u64 = 16_384;

        let tried = self.tried(records);
        self.update_prior(tried.len(), domain);
        let seen: PointSet = tried.iter().map(|record| record.kernel.point).collect();
        let is_new = |point: &Point| {
            !seen.contains(point) && domain.listed.is_none_or(|listed| listed.contains(point))
        };
        while let Some(hint) = self.hints.pop() {
            if is_new(&hint)
                && let Some(variant) = (domain.admit)(hint)
            {
                return Some(variant);
            }
        }

        let (space, ranked) = (&self.template.space, rank(tried));
        let initial = match (self.has_prior(), domain.is_budgeted) {
            (true, _) => GUIDED_INITIAL_VARIANTS,
            (false, true) => BUDGETED_INITIAL_VARIANTS,
            (false, false) => INITIAL_VARIANTS,
        };
        if ranked.len() >= initial {
            let is_guided = !seen.len().is_multiple_of(UNGUIDED_EVERY);
            let prior = if is_guided { &mut self.prior } else { &mut Prior::default() };
            let earlier = prior.retain_predictive(space, &points_of(&ranked));
            let pool = pool_to_score(space, &ranked, prior, domain, random);
            let pool = pool.into_iter().filter(is_new);
            if let Some(variant) = most_promising(space, &ranked, earlier, pool, domain) {
                return Some(variant);
            }
        }
        let points = domain.draw(space, MAX_DRAWS, random).into_iter().filter(is_new);
        least_similar(space, &seen, points, domain)
    }

    /// Takes in earlier searches, whose best variants are tried next. It does so again each time
    /// that its own variants have doubled, since other shapes are often searched at the same time.
    fn update_prior(&mut self, tried: usize, domain: &Domain<'_>) {
        /// Before this many, the other searches will hardly have moved on.
        const FIRST_REPEAT: usize = 8;
        /// With this many variants of its own, a search gains too little to pay for their models.
        const MAX_GUIDED: usize = 64;

        if tried >= self.next_look_up {
            self.next_look_up = (2 * tried).max(FIRST_REPEAT);
            let mut history = (domain.history)();
            self.hints.extend(history.iter().rev().filter_map(|ranking| ranking.first()));
            history.iter_mut().for_each(|ranking| ranking.truncate(MAX_VARIANTS));
            self.prior.update(&self.template.space, history);
        }
        if tried >= MAX_GUIDED {
            self.prior = Prior::default();
        }
    }
}

impl Domain<'_> {
    fn len(&self, space: &Space) -> u64 {
        self.listed.map_or(space.len(), |listed| listed.len() as u64)
    }

    /// This many points at random, or all of them shuffled if there are no more than that.
    fn draw(&self, space: &Space, count: u64, random: &mut Rng) -> Vec<Point> {
        let len = self.len(space);
        let mut indices: Vec<u64> = if len <= count {
            (0..len).collect()
        } else {
            (0..count).map(|_| random.u64(..len)).collect()
        };
        random.shuffle(&mut indices);
        let point = |index| self.listed.map_or(Point(index), |listed| listed[index as usize]);
        indices.into_iter().map(point).collect()
    }
}

/// The variants that have a result, the fastest first. Those that failed or are too slow to be
/// timed come last.
fn rank(mut tried: Vec<&CandidateRecord>) -> Vec<&CandidateRecord> {
    tried.retain(|record| {
        let is_too_slow = record.forecast.is_some() && record.predicted == record.forecast;
        record.is_rejected() || record.time().is_some() || is_too_slow
    });
    tried.sort_by(|a, b| a.ranking_time().total_cmp(&b.ranking_time()));
    tried.truncate(MAX_VARIANTS);
    tried
}

fn points_of(records: &[&CandidateRecord]) -> Vec<Point> {
    records.iter().map(|record| record.kernel.point).collect()
}

/// The points for the surrogate to score: some from anywhere, more from near the best so far, and
/// the best of earlier searches.
fn pool_to_score(
    space: &Space,
    ranked: &[&CandidateRecord],
    prior: &Prior,
    domain: &Domain<'_>,
    random: &mut Rng,
) -> PointSet {
    /// Together they are few enough to score in milliseconds.
    const RANDOM_POINTS: usize = 768;
    const MUTATIONS: usize = 1536;
    /// Several are mutated, since the best so far may be a local optimum.
    const PARENTS: usize = 8;
    /// A score costs more with each variant in the prior, so the pool is halved at this many. One
    /// whole search is under it, since its first trials are worse with a smaller pool.
    const HALVING_VARIANTS: usize = 256;

    let shrinkage = 1 + prior.variants() / HALVING_VARIANTS;
    let drawn = domain.draw(space, (RANDOM_POINTS / shrinkage) as u64, random);
    let mut points = PointSet::from_iter(drawn.into_iter().chain(prior.favourites()));
    if domain.len(space) <= (RANDOM_POINTS / shrinkage) as u64 {
        return points;
    }
    let parents = PARENTS.min(ranked.len());
    for index in 0..MUTATIONS / shrinkage {
        // The lower of two draws favours the faster parents.
        let parent = ranked[random.usize(..parents).min(random.usize(..parents))].kernel.point;
        // Up to three parameters change, since constraints often tie one to another.
        points.insert((0..=index % 3).fold(parent, |point, _| space.mutate(point, random)));
    }
    points
}

/// The variant with the greatest expected improvement.
fn most_promising(
    space: &Space,
    ranked: &[&CandidateRecord],
    earlier: Vec<Predictor>,
    points: impl Iterator<Item = Point>,
    domain: &Domain<'_>,
) -> Option<ComputeKernel> {
    /// Checking constraints is slow, so only this many of the best by the rough score are checked.
    const MAX_CHECKED: usize = 512;
    /// The exact score is slower still, so only this many of those that pass get one.
    const MAX_FINALISTS: usize = 96;

    let mut surrogate = Surrogate::fit(space, &points_of(ranked), earlier);
    if domain.is_budgeted {
        let slowest = ranked.iter().filter_map(|it| it.time()).fold(f64::MIN_POSITIVE, f64::max);
        surrogate.penalise_cost(ranked.iter().map(|record| record.time().unwrap_or(slowest)));
    }
    let mut scored = Vec::from_iter(
        points.map(|point| (surrogate.rough_improvement(&space.coordinates(point)), point)),
    );
    scored.sort_by(|a, b| b.0.total_cmp(&a.0));
    scored
        .into_iter()
        .take(MAX_CHECKED)
        .filter_map(|(_, point)| Some((point, (domain.admit)(point)?)))
        .take(MAX_FINALISTS)
        .map(|(point, variant)| {
            (surrogate.expected_improvement(&space.coordinates(point)), variant)
        })
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, variant)| variant)
}

/// Of the first few points that are admitted, the variant that is least like those `seen`.
fn least_similar(
    space: &Space,
    seen: &PointSet,
    points: impl Iterator<Item = Point>,
    domain: &Domain<'_>,
) -> Option<ComputeKernel> {
    /// Enough to spread out. With many more, the choice would always be a corner of the space.
    const COMPARED: usize = 20;

    let seen = Vec::from_iter(seen.iter().map(|&point| space.coordinates(point)));
    let admitted = points.filter_map(|point| {
        let (variant, at) = ((domain.admit)(point)?, space.coordinates(point));
        Some((seen.iter().map(|other| covariance(other, &at)).sum::<f64>(), variant))
    });
    admitted.take(COMPARED).min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, variant)| variant)
}
