//! [`Tensor::contiguous`](crate::Tensor::contiguous) gives the tensor itself or a copy, and a graph
//! settles which when it is recorded. This finds the calls for which that is wrong, if a write could
//! show it.

use super::dataflow::Dataflow;
use super::program::{Bindings, MadeContiguous, Program, VariableId};
use crate::error::{Error, Result};

pub(super) struct Assumption {
    made: MadeContiguous,
    is_copy_written: bool,
    /// The variables that later jobs write, of those that may share the source's memory.
    written: Vec<VariableId>,
}

impl Assumption {
    /// `None` if no later job writes either tensor.
    pub fn of(flow: &Dataflow<'_>, &made: &MadeContiguous) -> Option<Self> {
        let later = flow.jobs[made.next_job..].iter().flat_map(|job| job.given());
        let mut written =
            Vec::from_iter(later.filter(|(arg, _)| arg.access.writes()).map(|it| it.1));
        let is_copy_written = written.iter().any(|&id| Some(flow.root(id)) == made.copy);
        written.retain(|&id| flow.may_alias(made.source, id));
        (is_copy_written || !written.is_empty()).then_some(Self { made, is_copy_written, written })
    }

    /// The call of `contiguous`, if it would go the other way with these tensors and a write may show
    /// that.
    fn broken_by(&self, bindings: &Bindings) -> Option<MadeContiguous> {
        let source = &bindings.tensors[self.made.source];
        let is_shared =
            |&id: &VariableId| bindings.tensors[id].part().tensor == source.part().tensor;
        let is_broken = source.is_contiguous() == self.made.copy.is_some()
            && (self.is_copy_written || self.written.iter().any(is_shared));
        is_broken.then_some(self.made)
    }
}

/// The recorded copies that this call must leave out. While every assumption holds, there are none.
pub(super) fn needless_copies(
    assumptions: &[Assumption],
    program: &Program,
    bindings: &Bindings,
) -> Result<Vec<MadeContiguous>> {
    let broken = Vec::from_iter(assumptions.iter().filter_map(|it| it.broken_by(bindings)));
    if let Some(made) = broken.iter().find(|made| made.copy.is_none()) {
        return Err(Error::call(format!(
            "`contiguous` was recorded as no copy, but its {:?} is not contiguous in this call, and \
             a later job writes it; record the graph with such a view",
            bindings.tensors[made.source]
        )));
    }
    if broken.is_empty() {
        return Ok(broken);
    }
    let is_needless = |made: &MadeContiguous| {
        made.copy.is_some() && bindings.tensors[made.source].is_contiguous()
    };
    Ok(program.made_contiguous.iter().copied().filter(is_needless).collect())
}
