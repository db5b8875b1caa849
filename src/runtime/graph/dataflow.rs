//! Which tensors each of a program's jobs reads and writes.

use std::sync::Arc;

use super::program::{Definition, Program, VariableId};
use crate::error::Result;
use crate::kernel::{Access, Implementations, Problem, TensorArg};
use crate::runtime::Runtime;

pub(super) struct Dataflow<'a> {
    pub program: &'a Program,
    pub jobs: Vec<JobFlow>,
    /// For each variable that is a root, the jobs that read it or a view of it, in order.
    pub readers: Vec<Vec<usize>>,
    pub writers: Vec<Vec<usize>>,
    /// For each root, whether the graph returns it or a view of it.
    pub is_returned: Vec<bool>,
}

pub(super) struct JobFlow {
    pub kernels: Arc<Implementations>,
    /// With the examples' shapes.
    pub problem: Problem,
    /// In the signature's order.
    tensors: Vec<Option<VariableId>>,
}

impl JobFlow {
    /// Each tensor that it is given, with its argument.
    pub fn given(&self) -> impl Iterator<Item = (&TensorArg, VariableId)> {
        let args = self.kernels.operation.tensors().iter().zip(&self.tensors);
        args.filter_map(|(arg, id)| Some((arg, (*id)?)))
    }
}

impl<'a> Dataflow<'a> {
    /// Fails if an operation has changed, so that a job no longer fits it.
    pub fn of(runtime: &Runtime, program: &'a Program) -> Result<Self> {
        let count = program.variables.len();
        let (mut readers, mut writers) = (vec![Vec::new(); count], vec![Vec::new(); count]);
        let mut jobs = Vec::new();
        for (index, job) in program.jobs.iter().enumerate() {
            let checked = job.builder(runtime, &program.examples).and_then(|job| job.check());
            let (kernels, problem) =
                checked.map_err(|error| error.at(format!("job {}", index + 1)))?;
            let tensors =
                kernels.operation.tensors().iter().map(|arg| job.tensor(&arg.name)).collect();
            let flow = JobFlow { kernels, problem, tensors };
            for (arg, id) in flow.given() {
                let root = program.variables[id].root;
                if arg.access.reads() {
                    readers[root].push(index);
                }
                if arg.access.writes() {
                    writers[root].push(index);
                }
            }
            jobs.push(flow);
        }
        let mut is_returned = vec![false; count];
        program.outputs.iter().for_each(|&(_, id)| is_returned[program.variables[id].root] = true);
        Ok(Self { program, jobs, readers, writers, is_returned })
    }

    pub fn root(&self, id: VariableId) -> VariableId {
        self.program.variables[id].root
    }

    /// Whether a root is made in the graph, and is overwritten before any job reads it. What it holds
    /// at the start of a call then makes no difference.
    pub fn is_overwritten_first(&self, root: VariableId) -> bool {
        let Some(&first) = self.writers[root].first() else { return false };
        let overwrites = |(arg, id): (&TensorArg, VariableId)| {
            // With `count`, a kernel may leave the last rows as they were.
            arg.access == Access::Write
                && arg.compare.count.is_none()
                && self.root(id) == root
                && (id == root || self.is_whole(id))
        };
        !matches!(self.program.variables[root].definition, Definition::Input | Definition::Captured)
            && self.readers[root].first().is_none_or(|&reader| reader > first)
            && self.jobs[first].given().any(overwrites)
    }

    /// Whether that is so for every tensor that the graph makes and writes. A call could then run on the
    /// tensors of the call before.
    pub fn is_repeatable(&self) -> bool {
        self.program.variables.iter().enumerate().all(|(id, variable)| {
            matches!(variable.definition, Definition::Input | Definition::Captured)
                || self.writers[id].is_empty()
                || self.is_overwritten_first(id)
        })
    }

    /// Whether a variable shows each element of its root once, at every call.
    pub fn is_whole(&self, id: VariableId) -> bool {
        let example = &self.program.examples.tensors[id];
        // A symbol on the way may change which elements it shows, even if its shape is fixed.
        let mut at = id;
        while let Definition::View(of, view) = &self.program.variables[at].definition {
            if !view.is_fixed() {
                return false;
            }
            at = *of;
        }
        self.program.has_fixed_shape(id) && example.is_whole() && !example.is_broadcast()
    }

    /// The job that computes a variable, if it is a plain value: a whole tensor in order, which the
    /// graph makes, and writes only once.
    pub fn producer(&self, id: VariableId) -> Option<usize> {
        let root = self.root(id);
        let &[writer] = &self.writers[root][..] else { return None };
        let is_plain =
            |id: VariableId| self.is_whole(id) && self.program.examples.tensors[id].is_contiguous();
        let mut written = self.jobs[writer].given().filter(|&(_, other)| self.root(other) == root);
        (self.is_overwritten_first(root) && is_plain(id) && written.all(|(_, it)| is_plain(it)))
            .then_some(writer)
    }

    /// Whether two variables have the same elements in the same shape, at every call.
    pub fn is_same(&self, a: VariableId, b: VariableId) -> bool {
        let [own, other] = [a, b].map(|id| &self.program.examples.tensors[id]);
        let are_whole = self.root(a) == self.root(b) && self.is_whole(a) && self.is_whole(b);
        a == b
            || (are_whole
                && own.is_contiguous()
                && other.is_contiguous()
                && own.shape() == other.shape())
    }

    /// Whether two jobs must keep their order.
    pub fn conflict(&self, a: usize, b: usize) -> bool {
        self.jobs[a].given().any(|(own, a)| {
            let mut others = self.jobs[b].given();
            others.any(|(other, b)| {
                (own.access.writes() || other.access.writes()) && self.may_alias(a, b)
            })
        })
    }

    /// Whether two variables may share memory in some call.
    pub fn may_alias(&self, a: VariableId, b: VariableId) -> bool {
        let [a, b] = [a, b].map(|id| self.root(id));
        let allocation = |id: VariableId| self.program.examples.tensors[id].part().tensor;
        match [a, b].map(|id| &self.program.variables[id].definition) {
            [Definition::Captured, Definition::Captured] => allocation(a) == allocation(b),
            [
                Definition::Input | Definition::Captured,
                Definition::Input | Definition::Captured,
            ] => true,
            _ => a == b,
        }
    }
}
