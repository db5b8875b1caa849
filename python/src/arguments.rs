//! A job's keyword arguments, as the runtime's.

use kernelyard::Argument;
use pyo3::prelude::*;

use crate::symbol::Symbol;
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
        Ok((name, argument(operation, name, given)?))
    })
}

pub fn argument<'a>(
    operation: &str,
    name: &str,
    given: &'a Bound<PyAny>,
) -> PyResult<Argument<'a>> {
    if let Ok(tensor) = given.cast::<Tensor>() {
        Ok(Argument::Tensor(tensor.get().0.get()?))
    } else if let Ok(symbol) = given.cast::<Symbol>() {
        Ok(Argument::Symbol(symbol.get().0.clone()))
    } else {
        scalar(operation, name, given).map(Argument::Scalar)
    }
}
