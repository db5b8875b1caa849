//! A job's keyword arguments, as the runtime's.

use kernelyard::Argument;
use pyo3::prelude::*;

use crate::tensor::Tensor;
use crate::value::scalar;

/// A dict's items. They are held for as long as the names and tensors in them are borrowed.
pub type Keywords<'py> = [(Bound<'py, PyAny>, Bound<'py, PyAny>)];

pub fn arguments<'a>(
    operation: &'a str,
    keywords: &'a Keywords,
) -> impl Iterator<Item = PyResult<(&'a str, Argument<'a>)>> {
    keywords.iter().map(move |(name, given)| {
        let name = name.extract()?;
        let argument = match given.cast::<Tensor>() {
            Ok(tensor) => Argument::Tensor(tensor.get().0.get()?),
            Err(_) => Argument::Scalar(scalar(operation, name, given)?),
        };
        Ok((name, argument))
    })
}
