//! A kernel file's TOML, as it is written. docs/kernel-files.md describes each key.

use std::fmt;

use indexmap::IndexMap;
use serde::de::value::MapAccessDeserializer;
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use toml::Spanned;

use super::operation::{Data, Role};
use super::texture::{Address, Filter};
use super::{Access, Backend, DType, Feature, ParameterType, Target, Value};

/// An expression's text. A plain number needs no quotes.
pub(super) type Formula = Spanned<Value>;

pub(super) type TypesTable = IndexMap<String, Spanned<Vec<DType>>>;

pub(super) type BindTable = IndexMap<String, Spanned<BindEntry>>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FileTable {
    pub operation: Spanned<OperationKey>,
    #[serde(default)]
    pub modules: Vec<String>,
    #[serde(default)]
    pub kernel: Vec<KernelTable>,
    #[serde(default)]
    pub elementwise: IndexMap<String, Spanned<String>>,
}

pub enum OperationKey {
    Existing(String),
    New(Box<OperationTable>),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OperationTable {
    pub name: Spanned<String>,
    pub flops_per_element: Option<Formula>,
    #[serde(default)]
    pub types: TypesTable,
    pub structs: Option<Spanned<String>>,
    pub args: Vec<ArgTable>,
    #[serde(default)]
    pub require: Vec<Formula>,
    #[serde(default)]
    pub buckets: IndexMap<String, Formula>,
    #[serde(default)]
    pub earlier: Vec<Spanned<SignatureTable>>,
}

/// An operation's signature, as an earlier revision had it.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SignatureTable {
    #[serde(default)]
    pub types: TypesTable,
    pub args: Vec<ArgTable>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ArgTable {
    pub name: Spanned<String>,
    #[serde(rename = "type")]
    pub type_name: Spanned<String>,
    pub access: Option<Access>,
    pub shape: Option<Vec<Formula>>,
    #[serde(default)]
    pub optional: bool,
    #[serde(default)]
    pub broadcast: bool,
    pub transposed_if: Option<String>,
    pub compare: Option<CompareTable>,
    pub range: Option<[Formula; 2]>,
    /// For built-in operations only: the bounds of real jobs' values. `range` cannot be widened in
    /// its place, because `range` is hashed into the identities of users' kernels.
    pub limits: Option<[Formula; 2]>,
    pub data: Option<Data>,
    pub below: Option<Formula>,
    pub default: Option<Value>,
    pub role: Option<Role>,
    pub format: Option<Spanned<String>>,
    pub filter: Option<Filter>,
    pub address: Option<Address>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct CompareTable {
    pub tolerance: Option<Formula>,
    pub scale: Option<Formula>,
    pub min_scale: Option<Formula>,
    pub count: Option<Formula>,
    pub any_order: bool,
    pub outliers: f64,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KernelTable {
    pub name: Spanned<String>,
    pub source: Option<Spanned<String>>,
    pub function: Option<String>,
    pub external: Option<String>,
    pub call: Option<CallTable>,
    #[serde(default)]
    pub jobs: Vec<JobTable>,
    pub template: Option<bool>,
    #[serde(default)]
    pub reference: bool,
    #[serde(default)]
    pub any_shape: bool,
    pub revision: Option<usize>,
    #[serde(default)]
    pub tags: Vec<String>,
    pub target: Option<Target>,
    pub precision: Option<DType>,
    #[serde(default)]
    pub reduced_precision: bool,
    #[serde(default)]
    pub features: Vec<Feature>,
    #[serde(default)]
    pub backends: Vec<Backend>,
    #[serde(default)]
    pub types: TypesTable,
    #[serde(default)]
    pub strides: IndexMap<String, Spanned<usize>>,
    #[serde(default)]
    pub params: IndexMap<String, Spanned<toml::Value>>,
    #[serde(default)]
    pub tune: IndexMap<String, Spanned<Vec<Value>>>,
    pub only: Option<Spanned<Vec<IndexMap<String, Value>>>>,
    #[serde(default)]
    pub derive: IndexMap<String, Formula>,
    #[serde(default)]
    pub when: Vec<Formula>,
    pub entry: Option<Spanned<String>>,
    #[serde(default)]
    pub workgroups: Vec<Formula>,
    pub indirect: Option<Spanned<String>>,
    pub arguments: Option<Vec<Formula>>,
    pub workgroup_size: Option<Vec<Formula>>,
    pub shared_bytes: Option<Formula>,
    #[serde(default)]
    pub options: Vec<String>,
    #[serde(default)]
    pub bind: BindTable,
    #[serde(default)]
    pub scratch: Vec<ScratchTable>,
    #[serde(default)]
    pub pass: Vec<Spanned<PassTable>>,
}

impl KernelTable {
    /// A table with no key but its name.
    pub fn named(name: Spanned<String>) -> Self {
        Self {
            name,
            source: None,
            function: None,
            external: None,
            call: None,
            jobs: Vec::new(),
            template: None,
            reference: false,
            any_shape: false,
            revision: None,
            tags: Vec::new(),
            target: None,
            precision: None,
            reduced_precision: false,
            features: Vec::new(),
            backends: Vec::new(),
            types: IndexMap::new(),
            strides: IndexMap::new(),
            params: IndexMap::new(),
            tune: IndexMap::new(),
            only: None,
            derive: IndexMap::new(),
            when: Vec::new(),
            entry: None,
            workgroups: Vec::new(),
            indirect: None,
            arguments: None,
            workgroup_size: None,
            shared_bytes: None,
            options: Vec::new(),
            bind: IndexMap::new(),
            scratch: Vec::new(),
            pass: Vec::new(),
        }
    }
}

/// For built-in kernels only, since nothing checks what a library does with its arguments.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CallTable {
    pub library: String,
    pub function: String,
    pub bind: BindTable,
}

/// For the operations that the runtime makes from groups of a graph's jobs.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct JobTable {
    pub operation: String,
    pub bind: BindTable,
}

/// An entry of `params` that is written as a table.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ParameterTable {
    #[serde(rename = "type")]
    pub kind: ParameterType,
    pub default: Option<Value>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ScratchTable {
    pub name: Spanned<String>,
    #[serde(rename = "type")]
    pub type_name: Spanned<String>,
    pub shape: Vec<Formula>,
    #[serde(default)]
    pub zeroed: bool,
    pub format: Option<Spanned<String>>,
}

#[derive(Default, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PassTable {
    pub source: Option<Spanned<String>>,
    pub entry: Option<Spanned<String>>,
    pub workgroups: Vec<Formula>,
    pub arguments: Option<Vec<Formula>>,
    pub workgroup_size: Option<Vec<Formula>>,
    pub shared_bytes: Option<Formula>,
    pub indirect: Option<Spanned<String>>,
    pub repeat: Option<Spanned<RepeatEntry>>,
    pub swap: Option<[Spanned<String>; 2]>,
    pub bind: BindTable,
}

#[derive(Clone, Deserialize)]
#[serde(untagged, expecting = "expected an expression, or a table of counters with one each")]
pub enum RepeatEntry {
    Times(Value),
    Loops(IndexMap<String, Value>),
}

#[derive(Clone, Deserialize)]
#[serde(
    untagged,
    expecting = "expected a name, an expression or a list of them (a key such as \"0.1\" needs its quotes)"
)]
pub enum BindEntry {
    One(Value),
    Many(Vec<Value>),
}

impl FileTable {
    /// Every shader that the file names, and whether it may be a template.
    pub fn sources(&self) -> impl Iterator<Item = (&Spanned<String>, bool)> {
        let structs = match self.operation.get_ref() {
            OperationKey::New(table) => table.structs.as_ref(),
            OperationKey::Existing(_) => None,
        };
        let of_kernels = self.kernel.iter().flat_map(|kernel| {
            let of_passes = kernel.pass.iter().flat_map(|pass| &pass.get_ref().source);
            kernel.source.iter().chain(of_passes).map(|name| (name, kernel.template != Some(false)))
        });
        structs.map(|name| (name, false)).into_iter().chain(of_kernels)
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
                Deserialize::deserialize(MapAccessDeserializer::new(map)).map(OperationKey::New)
            }
        }

        deserializer.deserialize_any(Either)
    }
}
