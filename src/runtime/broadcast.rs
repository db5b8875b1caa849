//! Broadcasting the inputs of an elementwise operation, by NumPy's rule.

use std::sync::Arc;

use super::{JobBuilder, Tensor};
use crate::error::{Error, Result};
use crate::kernel::{Operation, TensorArg};
use crate::view::broadcast_shapes;

/// Views that stand in for some of a call's tensors, by name.
pub(super) type Replacements = Vec<(String, Tensor)>;

impl JobBuilder<'_> {
    /// A broadcast view for each input that needs one. There is none if the call fits its signature
    /// as it is, or if it is not elementwise.
    pub(super) fn broadcast_inputs(&self, operation: &Arc<Operation>) -> Result<Replacements> {
        if !operation.is_elementwise || self.bind(operation).is_ok() {
            return Ok(Vec::new());
        }
        let (_, tensors) = self.split_args(operation)?;
        let given =
            operation.tensors().iter().zip(tensors).filter_map(|(arg, it)| Some((arg, it?)));
        // A tensor with more axes than its signature allows is left for the usual error.
        let fits = |&(arg, tensor): &(&TensorArg, &Tensor)| {
            arg.folds() || tensor.shape().len() <= arg.rank()
        };
        let given = Vec::from_iter(given.filter(fits).filter(|(arg, _)| !arg.is_one_element()));

        let mut shape = Vec::new();
        for (index, &(arg, tensor)) in given.iter().enumerate() {
            for &(earlier, other) in &given[..index] {
                if broadcast_shapes(other.shape(), tensor.shape()).is_none() {
                    return Err(Error::call(format!(
                        "`{}` has the shape {:?}, which does not broadcast with `{}` of shape {:?}",
                        arg.name,
                        tensor.shape(),
                        earlier.name,
                        other.shape()
                    )));
                }
            }
            shape = broadcast_shapes(&shape, tensor.shape()).unwrap_or(shape);
        }

        let mut replacements = Vec::new();
        for &(arg, tensor) in &given {
            let own = tensor.shape();
            let is_wider = |(_, other): &&(&TensorArg, &Tensor)| {
                broadcast_shapes(own, other.shape()).is_some_and(|both| both != own)
            };
            if arg.access.writes()
                && let Some((wider, other)) = given.iter().find(is_wider)
            {
                return Err(Error::call(format!(
                    "`{}` is written, so it cannot be broadcast from {own:?} to fit `{}` of shape {:?}",
                    arg.name,
                    wider.name,
                    other.shape()
                )));
            }
            // An input such as a bias has only the last axes.
            let first = if arg.folds() { 0 } else { shape.len().saturating_sub(arg.rank()) };
            if own == &shape[first..] {
                continue;
            }
            let view = tensor.broadcast_to(&shape[first..]);
            let view = view.map_err(|error| error.at(format!("`{}`", arg.name)))?;
            replacements.push((arg.name.clone(), view));
        }
        Ok(replacements)
    }
}
