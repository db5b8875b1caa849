//! Gives a graph's tensors their memory. Those that live only inside it share what they can.

use std::collections::BTreeMap;

use foldhash::HashMap;

use super::dataflow::Dataflow;
use super::program::{Bindings, Definition, Program, VariableId};
use super::version::{FIXED, NEW};
use crate::error::Result;
use crate::runtime::{Runtime, Tensor};
use crate::view::View;

pub(super) struct Memory {
    /// The tensor of each fixed variable. The others have their examples.
    pub bindings: Bindings,
    /// The first and the last step of each temporary.
    lives: HashMap<VariableId, [usize; 2]>,
    /// The variables that are another's very tensor.
    aliases: HashMap<VariableId, VariableId>,
}

/// Temporaries by their bytes, their last step and their variable. Whole buffers are shared, since wgpu
/// tracks its hazards by buffer.
#[derive(Default)]
struct Pool(BTreeMap<(usize, usize, VariableId), Tensor>);

impl Memory {
    /// `steps` has the jobs in the order that they run. Those of one step may run as one.
    pub fn plan(runtime: &Runtime, flow: &Dataflow<'_>, steps: &[Vec<usize>]) -> Result<Self> {
        let program = flow.program;
        let mut memory =
            Self { lives: lives(flow, steps), ..Self::unshared(program, HashMap::default()) };
        let mut pool = Pool::default();
        for (id, variable) in program.variables.iter().enumerate() {
            let fixed = match &variable.definition {
                Definition::Input | Definition::Output(..) => None,
                Definition::Captured => Some(program.examples.tensors[id].clone()),
                _ if variable.root == id && flow.is_returned[id] => None,
                Definition::Zeros | Definition::Values(_) if flow.writers[id].is_empty() => {
                    Some(program.examples.tensors[id].clone())
                }
                Definition::Zeros | Definition::Values(_) => match memory.lives.get(&id) {
                    Some(&life) => {
                        Some(pool.share(id, make(runtime, program, id, &memory.bindings)?, life))
                    }
                    None => None,
                },
                Definition::View(of, view) if memory.is_fixed(*of) && view.is_fixed() => {
                    Some(make(runtime, program, id, &memory.bindings)?)
                }
                Definition::View(..) => None,
            };
            if let Some(tensor) = fixed {
                memory.bindings.tensors.base_mut()[id] = tensor;
                memory.bindings.versions[id] = FIXED;
            }
        }
        Ok(memory)
    }

    /// Each call makes every tensor anew, but for these aliases.
    pub fn unshared(program: &Program, aliases: HashMap<VariableId, VariableId>) -> Self {
        let versions = vec![NEW; program.variables.len()];
        let bindings = Bindings { versions, symbol_version: NEW, ..program.examples.clone() };
        Self { bindings, lives: HashMap::default(), aliases }
    }

    fn is_fixed(&self, id: VariableId) -> bool {
        self.bindings.versions[id] == FIXED
    }

    /// Makes the tensors that differ from call to call. `bindings` must have the call's inputs.
    pub fn complete(
        &self,
        runtime: &Runtime,
        program: &Program,
        bindings: &mut Bindings,
    ) -> Result<()> {
        let mut pool = Pool::default();
        for id in (0..program.variables.len()).filter(|&id| !self.is_fixed(id)) {
            let tensor = match self.aliases.get(&id) {
                Some(&other) => bindings.tensors[other].clone(),
                None => make(runtime, program, id, bindings)?,
            };
            let tensor = match self.lives.get(&id) {
                Some(&life) => pool.share(id, tensor, life),
                None => tensor,
            };
            bindings.tensors.set(id, tensor);
        }
        Ok(())
    }
}

fn make(
    runtime: &Runtime,
    program: &Program,
    id: VariableId,
    bindings: &Bindings,
) -> Result<Tensor> {
    let example = &program.examples.tensors[id];
    match &program.variables[id].definition {
        Definition::Input | Definition::Captured => Ok(bindings.tensors[id].clone()),
        Definition::Zeros => runtime.zeros_of(example.shape(), example.dtype()),
        Definition::Values(host) => {
            runtime.tensor_from_host(host.snapshot(), example.shape(), example.dtype())
        }
        Definition::Output(job, name) => job.builder(runtime, bindings)?.new_output(name),
        Definition::View(of, view) => {
            view.apply(&bindings.tensors[*of], |it| it.evaluate(bindings))
        }
    }
}

fn lives(flow: &Dataflow<'_>, steps: &[Vec<usize>]) -> HashMap<VariableId, [usize; 2]> {
    let mut lives = HashMap::<VariableId, [usize; 2]>::default();
    for (step, jobs) in steps.iter().enumerate() {
        for (_, id) in jobs.iter().flat_map(|&job| flow.jobs[job].given()) {
            lives.entry(flow.root(id)).or_insert([step; 2])[1] = step;
        }
    }
    lives.retain(|&root, _| !flow.is_returned[root] && flow.is_overwritten_first(root));
    lives
}

impl Pool {
    /// A new tensor, or in its place one of the same size whose last step is before its first.
    fn share(&mut self, id: VariableId, new: Tensor, [first, last]: [usize; 2]) -> Tensor {
        let bytes = new.bytes();
        let ended = self.0.range((bytes, 0, 0)..(bytes, first, 0)).next_back().map(|(&key, _)| key);
        let tensor = match ended.and_then(|key| self.0.remove(&key)) {
            Some(earlier) => earlier.with_view(View::contiguous(0, new.shape()), new.dtype()),
            None => new,
        };
        self.0.insert((bytes, last, id), tensor.clone());
        tensor
    }
}
