//! A job's priority and constraints.

use kernelyard::{Priority, Value};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::error::{ConfigError, invalid_setting, raise};
use crate::value::{one_or_more, scalar};

#[pyclass(frozen, module = "kernelyard._native")]
pub struct Constraints(pub kernelyard::Constraints);

#[pymethods]
impl Constraints {
    /// Takes the fields of the package's `Constraints` that are set.
    #[new]
    fn new(fields: &Bound<PyDict>) -> PyResult<Self> {
        let mut all = kernelyard::Constraints::new();
        if let Some(devices) = field(fields, "devices", one_or_more::<String>)? {
            all = all.devices(devices);
        }
        if let Some(dtype) = field(fields, "precision", |name| text(name)?.parse().map_err(raise))?
        {
            all = all.precision(dtype);
        }
        if field(fields, "reduced_precision", |flag| flag.extract())? == Some(true) {
            all = all.reduced_precision();
        }
        for tag in field(fields, "tags", one_or_more::<String>)?.unwrap_or_default() {
            all = all.tag(&tag);
        }
        if let Some(kernels) = field(fields, "kernels", one_or_more::<String>)? {
            all = all.kernels(kernels);
        }
        if let Some(bytes) = field(fields, "max_scratch_bytes", |bytes| bytes.extract())? {
            all = all.max_scratch_bytes(bytes);
        }
        if let Some(kernel) = field(fields, "kernel", text)? {
            let params = field(fields, "params", |params| values(&kernel, params))?;
            all = all.pin(&kernel, &borrowed(&params.unwrap_or_default()));
        }
        if let Some(operation) = field(fields, "operation", text)? {
            let shape = field(fields, "shape", |shape| values(&operation, shape))?;
            all = all.only_for(&operation, &borrowed(&shape.unwrap_or_default()));
        }
        Ok(Self(all))
    }
}

#[pyclass(frozen, module = "kernelyard._native")]
pub struct Options {
    pub priority: Priority,
    pub constraints: Option<kernelyard::Constraints>,
}

#[pymethods]
impl Options {
    #[new]
    fn new(priority: &Bound<PyAny>, constraints: Option<&Constraints>) -> PyResult<Self> {
        let priority = match priority.extract::<&str>() {
            Ok("low") => Priority::Low,
            Ok("normal") => Priority::Normal,
            Ok("high") => Priority::High,
            Ok("critical") => Priority::Critical,
            _ => {
                let cause = ConfigError::new_err("expected `low`, `normal`, `high` or `critical`");
                return Err(invalid_setting("priority", priority, cause));
            }
        };
        Ok(Self { priority, constraints: constraints.map(|given| given.0.clone()) })
    }
}

/// Converts a field, if it is set. An error names the field.
fn field<'py, T>(
    fields: &Bound<'py, PyDict>,
    name: &str,
    convert: impl FnOnce(&Bound<'py, PyAny>) -> PyResult<T>,
) -> PyResult<Option<T>> {
    let Some(value) = fields.get_item(name)? else { return Ok(None) };
    convert(&value).map(Some).map_err(|cause| invalid_setting(name, &value, cause))
}

fn text(value: &Bound<PyAny>) -> PyResult<String> {
    value.extract()
}

/// A dict of scalars. `owner` is the kernel or operation that an error names.
fn values(owner: &str, dict: &Bound<PyAny>) -> PyResult<Vec<(String, Value)>> {
    let convert = |(name, value): (Bound<PyAny>, Bound<PyAny>)| {
        let name = text(&name)?;
        let value = scalar(owner, &name, &value)?;
        Ok((name, value))
    };
    dict.cast::<PyDict>()?.iter().map(convert).collect()
}

fn borrowed(values: &[(String, Value)]) -> Vec<(&str, Value)> {
    values.iter().map(|(name, value)| (name.as_str(), value.clone())).collect()
}
