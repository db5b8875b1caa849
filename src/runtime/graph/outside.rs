//! The tensors that a graph does not make itself, any of which may be [shared](crate::Runtime::import).

use super::dataflow::Dataflow;
use super::program::{Bindings, Definition, Input, Program, VariableId};
use crate::error::Result;
use crate::runtime::Tensor;
use crate::runtime::shared::{Alias, merge};

/// Its inputs and its captured tensors, each with whether it is written.
#[derive(Clone)]
pub(super) struct Outside(Vec<(VariableId, bool)>);

impl Outside {
    pub fn of(flow: &Dataflow<'_>) -> Self {
        let outside = flow.program.variables.iter().enumerate().filter(|(_, variable)| {
            matches!(variable.definition, Definition::Input | Definition::Captured)
        });
        Self(outside.map(|(id, _)| (id, !flow.writers[id].is_empty())).collect())
    }

    pub fn tensors<'a>(&self, bindings: &'a Bindings) -> impl Iterator<Item = &'a Tensor> {
        self.0.iter().map(|&(id, _)| &bindings.tensors[id])
    }

    /// Checks that a call's tensors can be used and written, and merges those that overlap.
    pub fn prepare(&self, program: &Program, bindings: &mut Bindings) -> Result<()> {
        for &(id, is_written) in &self.0 {
            bindings.tensors[id].ask_guards(is_written)?;
        }
        if !self.0.iter().any(|&(id, is_written)| is_written && bindings.tensors[id].is_shared()) {
            return Ok(());
        }
        for (name, input) in &program.inputs {
            if let &Input::Tensor(id) = input
                && self.0.binary_search(&(id, true)).is_ok()
            {
                bindings.tensors[id].check_writable(format_args!("`{name}`"))?;
            }
        }
        let aliases = self.0.iter().map(|&(id, is_written)| {
            let is_fixed = matches!(program.variables[id].definition, Definition::Captured);
            Alias { tensor: &bindings.tensors[id], is_written, is_fixed }
        });
        for (index, view) in merge(&Vec::from_iter(aliases))? {
            bindings.tensors.set(self.0[index].0, view);
        }
        Ok(())
    }
}

/// Merges the captured imports that overlap, so that the plan sees which of its jobs depend on which.
pub(super) fn merge_captured(program: &mut Program) -> Result<()> {
    let is_captured =
        |&id: &usize| matches!(program.variables[id].definition, Definition::Captured);
    let ids = Vec::from_iter((0..program.variables.len()).filter(is_captured));
    let tensors = program.examples.tensors.base_mut();
    let aliases =
        ids.iter().map(|&id| Alias { tensor: &tensors[id], is_written: true, is_fixed: false });
    for (index, view) in merge(&Vec::from_iter(aliases))? {
        tensors[ids[index]] = view;
    }
    Ok(())
}
