//! Which variant of one template to try next, for one problem on one device.

use std::sync::Arc;

use fastrand::Rng;
use indexmap::IndexSet;

use super::model::{Model, covariance};
use super::record::Record;
use crate::kernel::{KernelTemplate, Point, Space};

/// Variants tried before the model has a say. A blind choice can be very slow, so a search that must
/// save has fewer.
const STARTS: usize = 6;
const THRIFTY_STARTS: usize = 3;

/// Each is the least like those before it, of this many at random.
const SPREAD: usize = 20;

/// The most variants that a search tries, and that its model is fitted to.
const MOST_VARIANTS: usize = 200;

/// A new best that gains less than this factor is no sign of more to come.
const AS_GOOD: f64 = 1.02;

/// The model scores this many points from anywhere, and this many near the few best.
const DRAWS: u64 = 768;
const MUTATIONS: usize = 1536;
const PARENTS: usize = 8;

/// Of the most promising, this many are held against the constraints, and this many that pass get
/// their exact score.
const SCREENED: usize = 512;
const FINALISTS: usize = 96;

/// Draws before a space counts as having nothing left.
const MOST_DRAWS: u64 = 16_384;

pub(super) struct Search {
    pub template: Arc<KernelTemplate>,
    /// Points to try before any other, the next one last.
    openings: Vec<Point>,
    pub finished: bool,
}

/// The points that a search may try.
pub(super) struct Field<'a, T> {
    /// All of them, where that is known as a list.
    pub listed: Option<&'a IndexSet<Point>>,
    /// The candidate at a point, if it is meant for the problem and allowed.
    pub admit: &'a dyn Fn(Point) -> Option<T>,
    /// Whether trials come out of the budget, so that a slow one delays the next.
    pub thrifty: bool,
}

impl Search {
    pub fn new(template: Arc<KernelTemplate>) -> Self {
        Self { template, openings: vec![Point::DEFAULT], finished: false }
    }

    /// Has a point tried next, such as the winner on another device.
    pub fn open_with(&mut self, point: Point) {
        self.openings.push(point);
    }

    /// Those of a lane's records that are this template's, in the order that they were tried.
    pub fn tried<'a>(&self, records: &'a [Record]) -> Vec<&'a Record> {
        records
            .iter()
            .filter(|record| Arc::ptr_eq(record.kernel.template(), &self.template))
            .collect()
    }

    /// Whether `patience` variants have followed the first that is about as good as the best, or as
    /// many as a search may try.
    pub fn is_spent(&self, records: &[Record], patience: usize) -> bool {
        let tried = self.tried(records);
        let fastest = tried.iter().map(|record| record.rank()).fold(f64::INFINITY, f64::min);
        let best = tried.iter().position(|record| record.rank() / AS_GOOD <= fastest);
        self.openings.is_empty()
            && (tried.len() >= MOST_VARIANTS
                || best.is_some_and(|best| tried.len() - best > patience))
    }

    /// A variant that is not among `records`, if there is one.
    pub fn propose<T>(
        &mut self,
        records: &[Record],
        field: &Field<'_, T>,
        random: &mut Rng,
    ) -> Option<T> {
        let mut tried = self.tried(records);
        let seen: IndexSet<Point> = tried.iter().map(|record| record.kernel.point).collect();
        let is_new = |point: &Point| {
            !seen.contains(point) && field.listed.is_none_or(|listed| listed.contains(point))
        };
        if let Some(opening) =
            std::iter::from_fn(|| self.openings.pop()).filter(is_new).find_map(field.admit)
        {
            return Some(opening);
        }

        let space = &self.template.space;
        // One that is foreseen to be too slow is never timed, and counts as last.
        let is_too_slow =
            |record: &Record| record.forecast.is_some() && record.predicted == record.forecast;
        tried.retain(|record| {
            record.is_rejected() || record.time().is_some() || is_too_slow(record)
        });
        tried.sort_by(|a, b| a.rank().total_cmp(&b.rank()));
        let ranked =
            Vec::from_iter(tried.iter().take(MOST_VARIANTS).map(|record| record.kernel.point));
        let modelled =
            (ranked.len() >= if field.thrifty { THRIFTY_STARTS } else { STARTS }).then(|| {
                let mut points = IndexSet::<Point>::from_iter(field.draw(space, DRAWS, random));
                points.extend((0..MUTATIONS).map(|index| {
                    // The better a parent, the more children. Constraints often tie two parameters, so
                    // that changing one alone breaks them.
                    let parents = PARENTS.min(ranked.len());
                    let parent = ranked[random.usize(..parents).min(random.usize(..parents))];
                    (0..=index % 3).fold(parent, |point, _| space.mutate(point, random))
                }));
                most_promising(
                    space,
                    &tried[..ranked.len()],
                    points.into_iter().filter(is_new),
                    field,
                )
            });
        modelled.flatten().or_else(|| {
            let points = field.draw(space, MOST_DRAWS, random).into_iter().filter(is_new);
            least_like(space, &seen, points, field)
        })
    }
}

impl<T> Field<'_, T> {
    /// This many points at random, or all of them shuffled if there are no more.
    fn draw(&self, space: &Space, count: u64, random: &mut Rng) -> Vec<Point> {
        let len = self.listed.map_or(space.len(), |listed| listed.len() as u64);
        let mut indices = Vec::from_iter(
            (0..len.min(count)).map(|index| if len <= count { index } else { random.u64(..len) }),
        );
        random.shuffle(&mut indices);
        indices
            .into_iter()
            .map(|index| self.listed.map_or(Point(index), |listed| listed[index as usize]))
            .collect()
    }
}

fn least_like<T>(
    space: &Space,
    seen: &IndexSet<Point>,
    points: impl Iterator<Item = Point>,
    field: &Field<'_, T>,
) -> Option<T> {
    let seen = Vec::from_iter(seen.iter().map(|&point| space.coordinates(point)));
    let admitted = points.filter_map(|point| {
        let (candidate, at) = ((field.admit)(point)?, space.coordinates(point));
        Some((seen.iter().map(|other| covariance(other, &at)).sum::<f64>(), candidate))
    });
    admitted.take(SPREAD).min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, candidate)| candidate)
}

fn most_promising<T>(
    space: &Space,
    ranked: &[&Record],
    points: impl Iterator<Item = Point>,
    field: &Field<'_, T>,
) -> Option<T> {
    let points_tried = ranked.iter().map(|record| space.coordinates(record.kernel.point));
    let mut model = Model::fit(points_tried.collect());
    if field.thrifty {
        let slowest =
            ranked.iter().filter_map(|record| record.time()).fold(f64::MIN_POSITIVE, f64::max);
        model.weigh_costs(ranked.iter().map(|record| record.time().unwrap_or(slowest)));
    }
    let mut scored =
        Vec::from_iter(points.map(|point| (model.promise(&space.coordinates(point)), point)));
    scored.sort_by(|a, b| b.0.total_cmp(&a.0));
    let finalists = scored
        .into_iter()
        .take(SCREENED)
        .filter_map(|(_, point)| Some((point, (field.admit)(point)?)))
        .take(FINALISTS);
    let exact = finalists.map(|(point, candidate)| {
        (model.expected_improvement(&space.coordinates(point)), candidate)
    });
    exact.max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, candidate)| candidate)
}
