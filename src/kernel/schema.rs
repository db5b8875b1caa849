//! A kernel file's TOML, as it is written. docs/kernel-files.md describes each key.

use std::fmt;

use indexmap::IndexMap;
use serde::de::value::MapAccessDeserializer;
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use toml::Spanned;

use super::{Access, DType, Value};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct FileTable {
    pub operation: Spanned<OperationKey>,
    #[serde(default)]
    pub kernel: Vec<KernelTable>,
}

pub(super) enum OperationKey {
    Existing(String),
    New(OperationTable),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct OperationTable {
    pub name: Spanned<String>,
    pub flops_per_element: Option<Spanned<Formula>>,
    pub args: Vec<ArgTable>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ArgTable {
    pub name: Spanned<String>,
    #[serde(rename = "type")]
    pub dtype: DType,
    pub access: Option<Access>,
    pub shape: Option<Vec<String>>,
    pub transposed_if: Option<String>,
    pub compare: Option<CompareTable>,
    pub default: Option<Value>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct CompareTable {
    pub tolerance: f64,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct KernelTable {
    pub name: Spanned<String>,
    pub source: Option<String>,
    pub function: Option<String>,
    #[serde(default)]
    pub reference: bool,
    #[serde(default)]
    pub tags: Vec<String>,
    #[serde(default)]
    pub tune: IndexMap<String, Vec<i64>>,
    #[serde(default)]
    pub derive: IndexMap<String, Spanned<Formula>>,
    #[serde(default)]
    pub when: Vec<Spanned<Formula>>,
    #[serde(default)]
    pub workgroups: Vec<Spanned<Formula>>,
}

/// An expression's text. A plain number needs no quotes.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a whole number or an expression in quotes")]
pub(super) enum Formula {
    Number(i64),
    Text(String),
}

impl fmt::Display for Formula {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Text(text) => text.fmt(f),
        }
    }
}

// By hand, since an untagged enum would lose the line and the cause of an error in the table.
impl<'de> Deserialize<'de> for OperationKey {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either;

        impl<'de> Visitor<'de> for Either {
            type Value = OperationKey;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("an `[operation]` table, or an operation's name")
            }

            fn visit_str<E>(self, name: &str) -> Result<OperationKey, E> {
                Ok(OperationKey::Existing(name.into()))
            }

            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<OperationKey, A::Error> {
                OperationTable::deserialize(MapAccessDeserializer::new(map)).map(OperationKey::New)
            }
        }

        deserializer.deserialize_any(Either)
    }
}
