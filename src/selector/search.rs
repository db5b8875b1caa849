//! Which variant of one template to try next, for one problem on one device.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use super::model::Model;
use super::record::Record;
use crate::kernel::{ComputeKernel, DeviceInfo, KernelTemplate, Point, Problem};

/// Variants tried before the model has a say.
const RANDOM_STARTS: usize = 8;

/// The search ends once this many variants have followed the best one, or this many in all.
const PATIENCE: usize = 48;
const MOST_VARIANTS: usize = 160;

/// The model chooses among this many admitted points, found in at most this many draws...
const POOL: usize = 512;
const MOST_DRAWS: u64 = 16_384;

/// ...and among this many mutations of each of the few best.
const MUTATIONS: usize = 32;
const PARENTS: usize = 3;

pub(super) struct Search {
    pub template: Arc<KernelTemplate>,
    /// Points to try before any other, the next one last.
    openings: Vec<Point>,
    /// Drawn when it is first needed.
    pool: Option<Vec<Point>>,
    pub finished: bool,
}

impl Search {
    pub fn new(template: Arc<KernelTemplate>) -> Self {
        Self { template, openings: vec![Point::DEFAULT], pool: None, finished: false }
    }

    /// Has a point tried next, such as the winner at a similar shape.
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

    /// A variant that is not among `records`, or nothing once the search is over.
    pub fn propose(
        &mut self,
        records: &[Record],
        problem: &Problem,
        device: &DeviceInfo,
        random: &mut fastrand::Rng,
    ) -> Option<ComputeKernel> {
        let tried = self.tried(records);
        let seen: HashSet<Point> = tried.iter().map(|record| record.kernel.point).collect();
        let template = self.template.clone();
        let admit = |point: Point| {
            (!seen.contains(&point)).then(|| template.at(point, problem, device).ok())?
        };

        let opening = std::iter::from_fn(|| self.openings.pop()).find_map(admit);
        let proposal = opening.or_else(|| self.explore(&tried, admit, random));
        if proposal.is_none() {
            (self.finished, self.pool) = (true, None);
        }
        proposal
    }

    fn explore(
        &mut self,
        tried: &[&Record],
        admit: impl Fn(Point) -> Option<ComputeKernel>,
        random: &mut fastrand::Rng,
    ) -> Option<ComputeKernel> {
        let mut ranking: Vec<usize> = (0..tried.len()).collect();
        ranking.sort_by_cached_key(|&index| {
            (tried[index].is_rejected(), tried[index].time().unwrap_or(Duration::MAX))
        });
        if tried.len() >= MOST_VARIANTS
            || ranking.first().is_some_and(|best| tried.len() - best > PATIENCE)
        {
            return None;
        }

        let space = &self.template.space;
        let pool = self.pool.get_or_insert_with(|| {
            let mut draws: Vec<u64> = match space.len() {
                few @ ..=MOST_DRAWS => (0..few).collect(),
                many => (0..MOST_DRAWS).map(|_| random.u64(..many)).collect(),
            };
            random.shuffle(&mut draws);
            draws
                .into_iter()
                .map(Point)
                .filter(|&point| admit(point).is_some())
                .take(POOL)
                .collect()
        });
        if tried.len() < RANDOM_STARTS {
            return pool.iter().copied().find_map(admit);
        }

        let ranked = || ranking.iter().map(|&index| tried[index].kernel.point);
        let model = Model::fit(ranked().map(|point| space.coordinates(point)).collect());
        let mut points = pool.clone();
        for parent in ranked().take(PARENTS) {
            for _ in 0..MUTATIONS {
                // Constraints often tie two parameters, so that changing one alone breaks them.
                let child = space.mutate(parent, random);
                points.extend([child, space.mutate(child, random)]);
            }
        }
        let promise = |point| model.expected_improvement(&space.coordinates(point));
        let mut scored: Vec<(f64, Point)> =
            points.into_iter().map(|point| (promise(point), point)).collect();
        scored.sort_by(|a, b| b.0.total_cmp(&a.0));
        scored.into_iter().find_map(|(_, point)| admit(point))
    }
}
