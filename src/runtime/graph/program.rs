//! What a recording leaves: how each tensor comes about, and the jobs.

use std::ops::Index;
use std::sync::Arc;

use super::Symbol;
use super::version::Version;
use crate::error::{Error, Result};
use crate::host::HostBuffer;
use crate::kernel::{Constraints, Value};
use crate::runtime::{Argument, JobBuilder, Runtime, Tensor};

/// An index into [`Program::variables`].
pub(super) type VariableId = usize;

#[derive(Default)]
pub(super) struct Program {
    /// Each follows those that it is made from.
    pub variables: Vec<Variable>,
    pub jobs: Vec<RecordedJob>,
    pub inputs: Vec<(String, Input)>,
    pub outputs: Vec<(String, VariableId)>,
    pub made_contiguous: Vec<MadeContiguous>,
    /// What everything was while it was recorded. Its tensors hold no results.
    pub examples: Bindings,
}

#[derive(Clone, Copy)]
pub(super) enum Input {
    Tensor(VariableId),
    Scalar(usize),
}

/// A tensor that the graph uses.
pub(super) struct Variable {
    pub definition: Definition,
    /// The variable that it is a view of, or else itself.
    pub root: VariableId,
    /// For each axis, whether its length may differ between calls.
    pub varies: Vec<bool>,
}

pub(super) enum Definition {
    Input,
    /// It was there before the recording, and every call uses that very tensor.
    Captured,
    Zeros,
    Values(HostBuffer),
    /// Zeros, in the shape that this job gives its argument of this name.
    Output(Box<RecordedJob>, String),
    View(VariableId, ViewOperation),
}

#[derive(Clone)]
pub(in crate::runtime) enum ViewOperation {
    Reshape(Vec<Symbol>),
    /// An axis, a start and a length.
    Narrow(usize, Symbol, Symbol),
    StepBy(usize, isize),
    Permute(Vec<usize>),
    BroadcastTo(Vec<Symbol>),
}

/// A call of [`Tensor::contiguous`].
#[derive(Clone, Copy)]
pub(super) struct MadeContiguous {
    pub source: VariableId,
    /// `None` if it gave the source itself.
    pub copy: Option<VariableId>,
    /// The job before it makes the copy.
    pub next_job: usize,
}

#[derive(Clone)]
pub(super) struct RecordedJob {
    pub operation: String,
    pub args: Vec<(String, RecordedArgument)>,
    pub constraints: Option<Constraints>,
}

#[derive(Clone)]
pub(super) enum RecordedArgument {
    Tensor(VariableId),
    Scalar(Symbol),
}

/// A value for each scalar input, and a tensor for each variable.
#[derive(Clone, Default)]
pub(super) struct Bindings {
    pub scalars: Vec<Value>,
    pub tensors: Tensors,
    /// Each variable's [version](super::version), and that of every symbol. Examples have none.
    pub versions: Vec<Version>,
    pub symbol_version: Version,
}

/// A tensor for each variable. A call changes few of its plan's, so clones share the rest.
#[derive(Clone, Default)]
pub(super) struct Tensors {
    base: Arc<Vec<Tensor>>,
    own: Vec<Option<Tensor>>,
}

impl Tensors {
    /// For a recording or a plan, whose tensors many calls start from.
    pub fn base_mut(&mut self) -> &mut Vec<Tensor> {
        Arc::make_mut(&mut self.base)
    }

    /// For one call.
    pub fn set(&mut self, id: VariableId, tensor: Tensor) {
        self.own.resize(self.base.len(), None);
        self.own[id] = Some(tensor);
    }
}

impl Index<VariableId> for Tensors {
    type Output = Tensor;

    fn index(&self, id: VariableId) -> &Tensor {
        self.own.get(id).and_then(Option::as_ref).unwrap_or(&self.base[id])
    }
}

impl Program {
    /// Whether a tensor's shape is the same at every call.
    pub fn has_fixed_shape(&self, id: VariableId) -> bool {
        !self.variables[id].varies.contains(&true)
    }

    pub fn has_varying_inputs(&self) -> bool {
        let mut inputs = self.inputs.iter();
        inputs.any(|(_, input)| matches!(*input, Input::Tensor(id) if !self.has_fixed_shape(id)))
    }
}

impl ViewOperation {
    /// `value` gives each symbol's value.
    pub(in crate::runtime) fn apply(
        &self,
        tensor: &Tensor,
        value: impl Fn(&Symbol) -> Result<Value>,
    ) -> Result<Tensor> {
        let index = |symbol: &Symbol| {
            let value = value(symbol)?;
            let index = value.as_i64().and_then(|index| usize::try_from(index).ok());
            index.ok_or_else(|| {
                Error::call(format!("an index or a length is a whole number from 0, not {value}"))
            })
        };
        match self {
            Self::Reshape(shape) => {
                tensor.reshape(shape.iter().map(index).collect::<Result<Vec<_>>>()?)
            }
            Self::Narrow(axis, start, len) => {
                let start = index(start)?;
                tensor.slice(*axis, start..start.saturating_add(index(len)?))
            }
            Self::StepBy(axis, step) => tensor.step_by(*axis, *step),
            Self::Permute(axes) => tensor.permute(axes),
            Self::BroadcastTo(shape) => {
                tensor.broadcast_to(shape.iter().map(index).collect::<Result<Vec<_>>>()?)
            }
        }
    }

    /// Whether it is the same at every call.
    pub(in crate::runtime) fn is_fixed(&self) -> bool {
        self.symbols().all(|it| it.constant().is_some())
    }

    fn symbols(&self) -> impl Iterator<Item = &Symbol> {
        let (many, two) = match self {
            Self::Reshape(shape) | Self::BroadcastTo(shape) => (&shape[..], None),
            Self::Narrow(_, start, len) => (&[][..], Some([start, len])),
            _ => (&[][..], None),
        };
        many.iter().chain(two.into_iter().flatten())
    }

    /// [`Variable::varies`] of its result, given that of its tensor. It must apply to that tensor.
    pub(super) fn varies(&self, mut varies: Vec<bool>) -> Vec<bool> {
        match self {
            Self::Reshape(shape) | Self::BroadcastTo(shape) => {
                return shape.iter().map(|it| it.constant().is_none()).collect();
            }
            Self::Narrow(axis, _, len) => varies[*axis] = len.constant().is_none(),
            Self::StepBy(..) => {}
            Self::Permute(axes) => return axes.iter().map(|&axis| varies[axis]).collect(),
        }
        varies
    }
}

impl RecordedJob {
    pub fn builder<'a>(
        &'a self,
        runtime: &'a Runtime,
        bindings: &'a Bindings,
    ) -> Result<JobBuilder<'a>> {
        let mut job = runtime.job(&self.operation);
        job.constraints = self.constraints.as_ref();
        job.args.reserve_exact(self.args.len());
        for (name, argument) in &self.args {
            let argument = match argument {
                RecordedArgument::Tensor(id) => Argument::Tensor(&bindings.tensors[*id]),
                RecordedArgument::Scalar(symbol) => {
                    let value = symbol.evaluate(bindings);
                    Argument::Scalar(value.map_err(|error| error.at(format!("`{name}`")))?)
                }
            };
            job.args.push((name, argument));
        }
        Ok(job)
    }

    /// Whether in this call it differs from another at most in its tensors' memory.
    pub fn is_like(&self, other: &Self, bindings: &Bindings) -> bool {
        let are_alike = |pair: (&RecordedArgument, &RecordedArgument)| match pair {
            (&RecordedArgument::Tensor(a), &RecordedArgument::Tensor(b)) => {
                let [a, b] = [a, b].map(|id| &bindings.tensors[id]);
                (a.shape(), a.dtype()) == (b.shape(), b.dtype())
            }
            (RecordedArgument::Scalar(a), RecordedArgument::Scalar(b)) => {
                matches!([a, b].map(|it| it.evaluate(bindings)), [Ok(a), Ok(b)] if a.is_identical(&b))
            }
            _ => false,
        };
        (&self.operation, self.args.len()) == (&other.operation, other.args.len())
            && self.args.iter().zip(&other.args).all(|(a, b)| a.0 == b.0 && are_alike((&a.1, &b.1)))
    }

    pub fn argument(&self, name: &str) -> Option<&RecordedArgument> {
        self.args.iter().find(|(own, _)| own == name).map(|(_, argument)| argument)
    }

    pub fn tensor(&self, name: &str) -> Option<VariableId> {
        if let Some(&RecordedArgument::Tensor(id)) = self.argument(name) { Some(id) } else { None }
    }

    pub fn tensors(&self) -> impl Iterator<Item = VariableId> {
        self.args.iter().filter_map(|(_, argument)| match argument {
            RecordedArgument::Tensor(id) => Some(*id),
            RecordedArgument::Scalar(_) => None,
        })
    }

    pub fn scalars(&self) -> impl Iterator<Item = &Symbol> {
        self.args.iter().filter_map(|(_, argument)| match argument {
            RecordedArgument::Scalar(symbol) => Some(symbol),
            RecordedArgument::Tensor(_) => None,
        })
    }
}
