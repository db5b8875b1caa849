//! Reports go to Python as JSON, in the form that the command line prints.

use kernelyard::KernelSelection;
use pyo3::prelude::*;
use serde::Serialize;

use crate::error::Error;

pub fn json(report: impl Serialize) -> PyResult<String> {
    serde_json::to_string(&report).map_err(|error| Error::new_err(error.to_string()))
}

pub fn selection_json(selection: &KernelSelection) -> PyResult<String> {
    json(with_reason(selection))
}

/// A pair of the selection, and its reason as a sentence.
pub fn with_reason(selection: &KernelSelection) -> (&KernelSelection, String) {
    (selection, selection.reason.to_string())
}
