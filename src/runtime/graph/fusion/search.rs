//! Finds groups greedily: thin products first, then other anchors, then the formulas that are left.
//!
//! A wide product is the last anchor to choose. A library often serves it, and would fuse nothing.

use foldhash::HashMap;

use super::Group;
use super::chain::Formulas;
use super::order::Order;
use super::thin::{MAX_PRODUCTS, is_thin};
use crate::kernel::Target;
use crate::ops::fused::{MAX_THIN_ROWS, anchor};
use crate::runtime::graph::dataflow::Dataflow;
use crate::runtime::graph::program::RecordedArgument;

/// The most jobs in a group.
const MAX_JOBS: usize = 16;

struct Search<'a> {
    flow: &'a Dataflow<'a>,
    order: Order<'a>,
    /// Each group, by its first job.
    groups: HashMap<usize, Group>,
}

/// Every job in an order that they may run in, in steps. A step of several has its group.
pub(super) fn steps(flow: &Dataflow<'_>, target: Target) -> Vec<(Vec<usize>, Option<Group>)> {
    let mut search = Search { flow, order: Order::new(flow), groups: HashMap::default() };
    let jobs = 0..flow.jobs.len();
    // Only shaders are generated around an anchor.
    if target == Target::Gpu {
        jobs.clone().for_each(|job| search.start_with_thin_products(job));
        let is_wide = |job: usize| {
            let recorded = &flow.program.jobs[job];
            let product = anchor(&recorded.operation).filter(|it| it.input.is_none());
            let result = product.and_then(|it| recorded.tensor(it.output));
            let shape = result.map_or(&[][..], |id| flow.program.examples.tensors[id].shape());
            shape.iter().nth_back(1).is_some_and(|&rows| rows > MAX_THIN_ROWS)
        };
        let (wide, others): (Vec<_>, Vec<_>) = jobs.clone().partition(|&job| is_wide(job));
        others.into_iter().chain(wide).for_each(|job| search.start_with_anchor(job));
    }
    jobs.for_each(|job| search.start_with_formulas(job));
    let Search { order, mut groups, .. } = search;
    order
        .into_steps()
        .map(|jobs| (jobs.clone(), jobs.iter().find_map(|job| groups.remove(job))))
        .collect()
}

impl Search<'_> {
    fn start_with_thin_products(&mut self, first: usize) {
        if !self.is_free(first) || !is_thin(self.flow, first) {
            return;
        }
        let mut group = Group { anchors: vec![first], ..Group::default() };
        for job in self.order.near(first) {
            if job != first && group.anchors.len() < MAX_PRODUCTS && is_thin(self.flow, job) {
                self.try_add(&mut group, job, |group| group.anchors.push(job));
            }
        }
        for job in self.neighbours(&group) {
            if group.norm.is_none() {
                self.try_add(&mut group, job, |group| group.norm = Some(job));
            }
        }
        if group.jobs().count() > 1 {
            self.grow(group);
        }
    }

    fn start_with_anchor(&mut self, job: usize) {
        if self.is_free(job) && anchor(&self.flow.program.jobs[job].operation).is_some() {
            self.grow(Group { anchors: vec![job], ..Group::default() });
        }
    }

    fn start_with_formulas(&mut self, job: usize) {
        if self.is_free(job) && Formulas::of(self.flow, job).is_some() {
            self.grow(Group { epilogue: vec![job], ..Group::default() });
        }
    }

    /// Adds the formulas that feed a group or follow it, for as long as any fits, and then keeps it.
    fn grow(&mut self, mut group: Group) {
        let insert = |jobs: &mut Vec<usize>, job| {
            jobs.push(job);
            jobs.sort_by_key(|&job| self.order.place(job));
        };
        while self.neighbours(&group).into_iter().any(|job| {
            self.try_add(&mut group, job, |group| insert(&mut group.epilogue, job))
                || self.try_add(&mut group, job, |group| insert(&mut group.prologue, job))
        }) {}
        let jobs = Vec::from_iter(group.jobs());
        if jobs.len() > 1 {
            self.order.join(&jobs);
            self.groups.insert(jobs[0], group);
        }
    }

    /// Gives a job a role in a group, if a kernel can still be generated. Returns whether it did.
    fn try_add(&self, group: &mut Group, job: usize, add: impl FnOnce(&mut Group)) -> bool {
        let mut larger = group.clone();
        add(&mut larger);
        let mut jobs = Vec::from_iter(larger.jobs());
        jobs.sort_by_key(|&job| self.order.place(job));
        let fits = jobs.len() <= MAX_JOBS
            && self.is_free(job)
            && self.order.can_join(&jobs)
            && self.passes_only_values(&jobs)
            && larger.generate(self.flow).is_some();
        if fits {
            *group = larger;
        }
        fits
    }

    /// A fused kernel reads all its arguments before it writes any. So a job may touch what an
    /// earlier one wrote only to take its value.
    fn passes_only_values(&self, jobs: &[usize]) -> bool {
        let flow = self.flow;
        jobs.iter().enumerate().all(|(index, &earlier)| {
            let mut written = flow.jobs[earlier].given().filter(|(arg, _)| arg.access.writes());
            written.all(|(_, written)| {
                let mut later = jobs[index + 1..].iter().flat_map(|&job| flow.jobs[job].given());
                later.all(|(_, id)| {
                    !flow.may_alias(written, id) || flow.producer(id) == Some(earlier)
                })
            })
        })
    }

    /// The jobs near a group that give it a value, or take one from it.
    fn neighbours(&self, group: &Group) -> Vec<usize> {
        let (flow, members) = (self.flow, Vec::from_iter(group.jobs()));
        let producers = |job: usize| flow.jobs[job].given().filter_map(|(_, id)| flow.producer(id));
        let is_neighbour = |&job: &usize| {
            !members.contains(&job)
                && (producers(job).any(|it| members.contains(&it))
                    || members.iter().any(|&member| producers(member).any(|it| it == job)))
        };
        self.order.near(members[0]).filter(is_neighbour).collect()
    }

    /// Whether a job could join a group. One with constraints of its own must get the kernels that
    /// they name, and the shapes of a group's jobs must fit each other at every call.
    fn is_free(&self, job: usize) -> bool {
        let program = self.flow.program;
        let is_steady =
            |id| program.has_fixed_shape(id) && program.examples.tensors[id].bytes() > 0;
        let scalars = self.flow.jobs[job].kernels.operation.scalars();
        let is_varying_size = |(name, argument): &(String, RecordedArgument)| {
            matches!(argument, RecordedArgument::Scalar(symbol) if symbol.constant().is_none())
                && scalars.iter().all(|scalar| scalar.name != *name)
        };
        self.order.is_alone(job)
            && !program.jobs[job].args.iter().any(is_varying_size)
            && program.jobs[job].constraints.is_none()
            && self.flow.jobs[job].given().all(|(_, id)| is_steady(id))
    }
}
