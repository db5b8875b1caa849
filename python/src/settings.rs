//! A runtime's keywords, as calls of its builder.

use std::path::PathBuf;

use kernelyard::RuntimeBuilder;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use serde::de::{DeserializeOwned, IntoDeserializer};

use crate::error::{ConfigError, invalid_setting, raise};
use crate::options::Constraints;
use crate::value::{duration, one_or_more};

pub fn builder(config: Option<PathBuf>, settings: &Bound<PyDict>) -> PyResult<RuntimeBuilder> {
    let builder = config.map(RuntimeBuilder::from_config).transpose().map_err(raise)?;
    settings.iter().try_fold(builder.unwrap_or_default(), |builder, (name, value)| {
        let name = name.extract()?;
        set(builder, name, &value)
            .map_err(|cause| invalid_setting(name, &value, cause))?
            .ok_or_else(|| PyTypeError::new_err(format!("there is no setting `{name}`")))
    })
}

/// Returns `None` if there is no setting of this name.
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
        "library_paths" => {
            one_or_more::<PathBuf>(value)?.into_iter().fold(builder, RuntimeBuilder::library_path)
        }
        "watch" => builder.watch(value.extract()?),
        "mode" => builder.mode(choice(value)?),
        "budget" => builder.budget(value.extract()?),
        "max_trial" => builder.max_trial(duration(name, Some(value.extract()?))?),
        "seed" => builder.seed(value.extract()?),
        "verify" => builder.verify(choice(value)?),
        "constraints" => value
            .extract::<Vec<Bound<Constraints>>>()?
            .iter()
            .fold(builder, |builder, each| builder.constrain(each.get().0.clone())),
        "profile" => builder.profile(value.extract::<PathBuf>()?),
        "read_only_profile" => builder.read_only_profile(value.extract()?),
        "admission_limit" => builder.admission_limit(value.extract()?),
        "metrics" => builder.metrics(value.str()?.to_str()?),
        _ => return Ok(None),
    }))
}

/// One of a few choices, spelt as in a config file.
fn choice<T: DeserializeOwned>(value: &Bound<PyAny>) -> PyResult<T> {
    T::deserialize(value.extract::<&str>()?.into_deserializer())
        .map_err(|error: serde::de::value::Error| ConfigError::new_err(error.to_string()))
}
