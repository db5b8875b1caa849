//! Gives a graph's tensors their memory. Those that live only inside it share what they can.

use foldhash::HashMap;

use super::dataflow::Dataflow;
use super::program::{Bindings, Definition, Program, VariableId};
use crate::error::Result;
use crate::runtime::{Runtime, Tensor};
use crate::view::View;

pub(super) struct Memory {
    /// The tensor of each fixed variable. The others have their examples.
    pub bindings: Bindings,
    /// For each variable, whether every call uses the same view of the same tensor.
    pub is_fixed: Vec<bool>,
}

impl Memory {
    /// `steps` has the jobs in the order that they run. Those of one step may run as one.
    pub fn plan(runtime: &Runtime, flow: &Dataflow<'_>, steps: &[Vec<usize>]) -> Result<Self> {
        let program = flow.program;
        let mut shared = share(runtime, flow, steps)?;
        let mut memory = Self { bindings: program.examples.clone(), is_fixed: Vec::new() };
        for (id, variable) in program.variables.iter().enumerate() {
            let fixed = match &variable.definition {
                Definition::Input | Definition::Output(..) => None,
                Definition::Captured => Some(program.examples.tensors[id].clone()),
                _ if variable.root == id && flow.is_returned[id] => None,
                Definition::Zeros | Definition::Values(_) if flow.writers[id].is_empty() => {
                    Some(program.examples.tensors[id].clone())
                }
                Definition::Zeros | Definition::Values(_) => shared.remove(&id),
                Definition::View(of, view)
                    if memory.is_fixed[*of] && view.symbols().all(|it| it.constant().is_some()) =>
                {
                    Some(make(runtime, program, id, &memory.bindings)?)
                }
                Definition::View(..) => None,
            };
            memory.is_fixed.push(fixed.is_some());
            if let Some(tensor) = fixed {
                memory.bindings.tensors[id] = tensor;
            }
        }
        Ok(memory)
    }

    /// Makes the tensors that differ from call to call. `bindings` must have the call's inputs.
    pub fn complete(
        &self,
        runtime: &Runtime,
        program: &Program,
        bindings: &mut Bindings,
    ) -> Result<()> {
        for id in (0..self.is_fixed.len()).filter(|&id| !self.is_fixed[id]) {
            bindings.tensors[id] = make(runtime, program, id, bindings)?;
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

/// A tensor for each temporary. One takes over the memory of another that has the same size, and
/// that no later step uses. Whole buffers are shared, since wgpu tracks its hazards by buffer.
fn share(
    runtime: &Runtime,
    flow: &Dataflow<'_>,
    steps: &[Vec<usize>],
) -> Result<HashMap<VariableId, Tensor>> {
    let mut lives = HashMap::<VariableId, [usize; 2]>::default();
    for (step, jobs) in steps.iter().enumerate() {
        for (_, id) in jobs.iter().flat_map(|&job| flow.jobs[job].given()) {
            lives.entry(flow.root(id)).or_insert([step; 2])[1] = step;
        }
    }
    lives.retain(|&root, _| !flow.is_returned[root] && flow.is_overwritten_first(root));
    // At each step, those that begin come before those that end.
    let events =
        lives.iter().flat_map(|(&root, &[first, last])| [(first, false, root), (last, true, root)]);
    let mut events = Vec::from_iter(events);
    events.sort_unstable();

    let (mut tensors, mut free) =
        (HashMap::<_, Tensor>::default(), HashMap::<_, Vec<Tensor>>::default());
    for (_, has_ended, root) in events {
        let example = &flow.program.examples.tensors[root];
        let free = free.entry(example.bytes()).or_default();
        if has_ended {
            free.push(tensors[&root].clone());
            continue;
        }
        let tensor = match free.pop() {
            Some(earlier) => {
                earlier.with_view(View::contiguous(0, example.shape()), example.dtype())
            }
            None => runtime.zeros_of(example.shape(), example.dtype())?,
        };
        tensors.insert(root, tensor);
    }
    Ok(tensors)
}
