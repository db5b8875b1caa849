//! The order in which a graph's jobs run, as groups of them are brought together.

use std::ops::RangeInclusive;

use crate::runtime::graph::dataflow::Dataflow;

/// The most places that a group's jobs may span. It bounds the search, and how much longer their
/// tensors live.
const MAX_SPAN: usize = 32;

pub(super) struct Order<'a> {
    flow: &'a Dataflow<'a>,
    /// The jobs of each step. Those that have joined another leave an empty one.
    steps: Vec<Vec<usize>>,
    /// The step that each job is in.
    places: Vec<usize>,
}

impl<'a> Order<'a> {
    pub fn new(flow: &'a Dataflow<'a>) -> Self {
        let jobs = 0..flow.jobs.len();
        Self { flow, steps: jobs.clone().map(|job| vec![job]).collect(), places: jobs.collect() }
    }

    pub fn place(&self, job: usize) -> usize {
        self.places[job]
    }

    pub fn is_alone(&self, job: usize) -> bool {
        self.steps[self.places[job]].len() == 1
    }

    /// The jobs that are close enough to this one to share its group.
    pub fn near(&self, job: usize) -> impl Iterator<Item = usize> {
        let place = self.places[job];
        self.steps[place.saturating_sub(MAX_SPAN)..self.steps.len().min(place + MAX_SPAN)]
            .iter()
            .flatten()
            .copied()
    }

    /// Whether these jobs, each still alone, could be one step.
    pub fn can_join(&self, jobs: &[usize]) -> bool {
        self.joined(jobs).is_some()
    }

    /// Makes them one step, if they can be.
    pub fn join(&mut self, jobs: &[usize]) {
        let Some((span, steps)) = self.joined(jobs) else { return };
        let mut steps = steps.into_iter();
        for place in span {
            self.steps[place] = steps.next().unwrap_or_default();
            self.steps[place].iter().for_each(|&job| self.places[job] = place);
        }
    }

    pub fn into_steps(self) -> impl Iterator<Item = Vec<usize>> {
        self.steps.into_iter().filter(|jobs| !jobs.is_empty())
    }

    /// The places from the first of these jobs to the last, and the steps that would fill them. Each
    /// step between goes before the group, or after it if it depends on one of the group's jobs.
    fn joined(&self, jobs: &[usize]) -> Option<(RangeInclusive<usize>, Vec<Vec<usize>>)> {
        let places = || jobs.iter().map(|&job| self.places[job]);
        let span = places().min()?..=places().max()?;
        if span.end() - span.start() > MAX_SPAN {
            return None;
        }
        let (mut before, mut group, mut after) = (Vec::new(), Vec::new(), Vec::<Vec<usize>>::new());
        for step in self.steps[span.clone()].iter().filter(|step| !step.is_empty()) {
            let follows = |earlier: &Vec<usize>| {
                earlier
                    .iter()
                    .any(|&earlier| step.iter().any(|&job| self.flow.conflict(earlier, job)))
            };
            let follows_later = after.iter().any(follows);
            match jobs.contains(&step[0]) {
                true if follows_later => return None,
                true => group.push(step[0]),
                false if follows_later || follows(&group) => after.push(step.clone()),
                false => before.push(step.clone()),
            }
        }
        Some((span, before.into_iter().chain([group]).chain(after).collect()))
    }
}
