//! A scalar of a graph that is being recorded.

use kernelyard::Value;
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::value::scalar;

#[pyclass(frozen, module = "kernelyard._native")]
pub struct Symbol(pub kernelyard::Symbol);

/// `a sign b`, with Python's meaning of the sign.
#[pyfunction]
pub fn calculate<'py>(
    a: &Bound<'py, PyAny>,
    sign: &str,
    b: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, a, b) = (a.py(), to_symbol(a)?, to_symbol(b)?);
    let result = match sign {
        "+" => a + b,
        "-" => a - b,
        "*" => a * b,
        "/" => a * 1.0 / b,
        "//" => a.div_floor(b),
        "%" => a % b,
        "**" => a.pow(b),
        _ => return Err(PyValueError::new_err(format!("a symbol has no operator {sign}"))),
    };
    from_symbol(py, result)
}

/// Takes a symbol or a number.
pub fn to_symbol(given: &Bound<PyAny>) -> PyResult<kernelyard::Symbol> {
    match given.cast::<Symbol>() {
        Ok(symbol) => Ok(symbol.get().0.clone()),
        Err(_) => scalar("a symbol", "operand", given).map(Into::into),
    }
}

/// An `int` if it is the same at every call, and otherwise a symbol.
pub fn from_symbol(py: Python, symbol: kernelyard::Symbol) -> PyResult<Bound<PyAny>> {
    match symbol.constant() {
        Some(&Value::Int(number)) => number.into_bound_py_any(py),
        _ => Symbol(symbol).into_bound_py_any(py),
    }
}
