//! A template's parameters, and their types.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::document::reword;
use crate::kernel::Value;
use crate::kernel::schema::ParameterTable;

/// The type of a [`Parameter`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ParameterType {
    /// A whole number.
    Int,
    /// Any number.
    Float,
    /// Text.
    String,
    /// A data type, such as `f16`.
    DType,
    /// A flag.
    Bool,
}

impl ParameterType {
    /// The narrowest type that all of these values have.
    fn of(values: &[Value]) -> Option<Self> {
        let kinds = [Self::Int, Self::Float, Self::Bool, Self::DType, Self::String];
        kinds.into_iter().find(|kind| values.iter().all(|value| kind.cast(value).is_some()))
    }

    fn cast(self, value: &Value) -> Option<Value> {
        match (self, value) {
            (Self::Int, Value::Int(_)) | (Self::Bool, Value::Bool(_)) => Some(value.clone()),
            (Self::Float, _) => {
                value.as_f64().filter(|number| number.is_finite()).map(Value::Float)
            }
            (Self::DType, _) => value.as_dtype().map(Value::Type),
            (Self::String, Value::Text(_) | Value::Type(_)) => Some(value.to_string().into()),
            _ => None,
        }
    }
}

impl fmt::Display for ParameterType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// A value that a template leaves open.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Parameter {
    /// Its name.
    pub name: String,
    /// Its type.
    #[serde(rename = "type")]
    pub kind: ParameterType,
    /// Its default, then any other values to try. It is empty if the parameter is required and was
    /// not given.
    pub values: Vec<Value>,
    /// Whether the selector chooses among its values.
    pub tuned: bool,
}

impl Parameter {
    /// From an entry of `params`, and the value that the application gives, if any.
    pub(super) fn fixed(
        name: &str,
        entry: &toml::Value,
        given: Option<&Value>,
    ) -> Result<Self, String> {
        let ParameterTable { kind, default } = if entry.is_table() {
            entry.clone().try_into().map_err(|error| reword(&error))?
        } else {
            let value: Value = entry.clone().try_into().map_err(|error| reword(&error))?;
            let kind =
                ParameterType::of(std::slice::from_ref(&value)).ok_or("a number must be finite")?;
            ParameterTable { kind, default: Some(value) }
        };
        let mut parameter = Self { name: name.into(), kind, values: Vec::new(), tuned: false };
        let default = default.map(|value| parameter.cast(&value)).transpose()?;
        // A value from the command line arrives as text. It is parsed unless the parameter is a
        // string.
        let typed = |value: &Value| match value {
            Value::Text(text) if kind != ParameterType::String => {
                text.parse().unwrap_or(value.clone())
            }
            _ => value.clone(),
        };
        let given = given.map(|value| parameter.cast(&typed(value))).transpose()?;
        parameter.values.extend(given.or(default));
        Ok(parameter)
    }

    /// From an entry of `tune`.
    pub(super) fn tuned(name: &str, values: &[Value]) -> Result<Self, String> {
        let kind = ParameterType::of(values)
            .ok_or(format!("the values of `{name}` are not all of one type"))?;
        let values = values.iter().filter_map(|value| kind.cast(value)).collect();
        Ok(Self { name: name.into(), kind, values, tuned: true })
    }

    pub(super) fn cast(&self, value: &Value) -> Result<Value, String> {
        self.kind.cast(value).ok_or_else(|| {
            format!("`{}` is of the type {}, and {value} is not", self.name, self.kind)
        })
    }
}
