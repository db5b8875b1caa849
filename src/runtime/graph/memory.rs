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

/// A call's first output of each kind whose shape varies. A model's layers have the same few.
#[derive(Default)]
struct FirstOutputs(Vec<VariableId>);

const MAX_KINDS: usize = 32;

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
                        let new = make(runtime, program, id, &memory.bindings)?;
                        Some(pool.share(id, &new, life, || Ok(new.clone()))?)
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

    /// The same, but each call has temporaries of its own.
    pub fn private(&self, program: &Program) -> Self {
        let mut bindings = self.bindings.clone();
        for (variable, version) in program.variables.iter().zip(&mut bindings.versions) {
            if self.lives.contains_key(&variable.root) {
                *version = NEW;
            }
        }
        Self { bindings, lives: self.lives.clone(), aliases: self.aliases.clone() }
    }

    /// The temporaries of a call.
    pub fn temporaries(&self, bindings: &Bindings) -> Vec<Tensor> {
        self.lives.keys().map(|&id| bindings.tensors[id].clone()).collect()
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
        let (mut pool, mut firsts) = (Pool::default(), FirstOutputs::default());
        for id in (0..program.variables.len()).filter(|&id| !self.is_fixed(id)) {
            let alias = self.aliases.get(&id).copied();
            let earlier = firsts.find_or_add(program, id, bindings).filter(|_| alias.is_none());
            let like = match alias.or(earlier) {
                Some(other) => bindings.tensors[other].clone(),
                None => make(runtime, program, id, bindings)?,
            };
            let new = || match earlier {
                Some(_) => runtime.zeros_of(like.shape(), like.dtype()),
                None => Ok(like.clone()),
            };
            let tensor = match self.lives.get(&id) {
                Some(&life) => pool.share(id, &like, life, new)?,
                None => new()?,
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
    /// A tensor like this one, in memory whose last step is before its first, or else a new one.
    fn share(
        &mut self,
        id: VariableId,
        like: &Tensor,
        [first, last]: [usize; 2],
        new: impl FnOnce() -> Result<Tensor>,
    ) -> Result<Tensor> {
        let bytes = like.bytes();
        let ended = self.0.range((bytes, 0, 0)..(bytes, first, 0)).next_back().map(|(&key, _)| key);
        let tensor = match ended.and_then(|key| self.0.remove(&key)) {
            Some(earlier) => earlier.with_view(View::contiguous(0, like.shape()), like.dtype()),
            None => new()?,
        };
        self.0.insert((bytes, last, id), tensor.clone());
        Ok(tensor)
    }
}

impl FirstOutputs {
    /// An earlier output that must have this variable's shape and type, since its job is alike.
    fn find_or_add(
        &mut self,
        program: &Program,
        id: VariableId,
        bindings: &Bindings,
    ) -> Option<VariableId> {
        let definition = |id: VariableId| match &program.variables[id].definition {
            Definition::Output(job, name) => Some((job, name)),
            _ => None,
        };
        let (job, name) = definition(id)?;
        let found = self.0.iter().copied().find(|&other| {
            definition(other).is_some_and(|it| it.1 == name && it.0.is_like(job, bindings))
        });
        if found.is_none() && self.0.len() < MAX_KINDS {
            self.0.push(id);
        }
        found
    }
}
