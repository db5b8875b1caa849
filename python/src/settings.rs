//! A runtime's keywords, each named as the builder's method is.

use std::path::PathBuf;

use kernelyard::RuntimeBuilder;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use serde::de::{DeserializeOwned, IntoDeserializer};

use crate::error::{ConfigError, raise};
use crate::value::duration;

pub fn builder(config: Option<PathBuf>, settings: &Bound<PyDict>) -> PyResult<RuntimeBuilder> {
    let builder = config.map(RuntimeBuilder::from_config).transpose().map_err(raise)?;
    settings.iter().try_fold(builder.unwrap_or_default(), |builder, (name, value)| {
        let wrong = |error: PyErr| {
            ConfigError::new_err(format!(
                "`{name}` cannot be {value:?}: {}",
                error.value(name.py())
            ))
        };
        set(builder, name.extract()?, &value)
            .map_err(wrong)?
            .ok_or_else(|| PyTypeError::new_err(format!("there is no setting `{name}`")))
    })
}

fn set(
    builder: RuntimeBuilder,
    name: &str,
    value: &Bound<PyAny>,
) -> PyResult<Option<RuntimeBuilder>> {
    Ok(Some(match name {
        "profile" if value.is_none() => builder.without_profile(),
        "memory_limit" | "metrics" if value.is_none() => builder,
        "devices" => builder.devices(one_or_more::<String>(value)?),
        "threads" => builder.threads(value.extract()?),
        "memory_limit" => builder.memory_limit(value.extract()?),
        "kernels" => {
            one_or_more::<PathBuf>(value)?.into_iter().fold(builder, RuntimeBuilder::kernel_path)
        }
        "watch" => builder.watch(value.extract()?),
        "mode" => builder.mode(word(value)?),
        "budget" => builder.budget(value.extract()?),
        "max_trial" => builder.max_trial(duration(name, Some(value.extract()?))?),
        "seed" => builder.seed(value.extract()?),
        "verify" => builder.verify(word(value)?),
        "profile" => builder.profile(value.extract::<PathBuf>()?),
        "read_only_profile" => builder.read_only_profile(value.extract()?),
        "admission_limit" => builder.admission_limit(value.extract()?),
        "metrics" => builder.metrics(value.str()?.to_str()?),
        _ => return Ok(None),
    }))
}

fn one_or_more<'py, T: FromPyObjectOwned<'py>>(value: &Bound<'py, PyAny>) -> PyResult<Vec<T>> {
    value.extract().map(|one| vec![one]).or_else(|_| value.extract())
}

/// One of a few choices, spelt as in a config file.
fn word<T: DeserializeOwned>(value: &Bound<PyAny>) -> PyResult<T> {
    T::deserialize(value.extract::<&str>()?.into_deserializer())
        .map_err(|error: serde::de::value::Error| ConfigError::new_err(error.to_string()))
}
