//! Describes a group's chains of formulas to the shaders that run them as they load and store.

use serde_json::{Value as Json, json};
use toml::Table;

use super::Group;
use super::chain::{Chain, Kind};
use super::signature::table;
use crate::error::Result;
use crate::kernel::{DType, KernelFile, formula_function, formula_library};
use crate::ops::fused::with_hooks;
use crate::runtime::graph::dataflow::Dataflow;

/// The most tensors in a chain. Each chain has this many bindings, past those of any built-in shader.
const MAX_ARGUMENTS: usize = 32;

/// The name that a shader's row length is derived under.
pub(super) const COLS: &str = "FUSED_COLS";

/// A chain, and the tensor of a shader whose loads or stores it takes over.
pub(super) struct Hook {
    pub tensor: &'static str,
    pub chain: Chain,
    /// For a prologue, the entry that a load returns.
    pub loaded: Option<String>,
}

#[derive(Default)]
pub(super) struct Hooks {
    pub prologue: Option<Hook>,
    pub epilogue: Option<Hook>,
}

impl Hooks {
    /// Whether shaders can bind all their arguments: tensors of floats, and plain scalars.
    pub fn can_bind(&self) -> bool {
        self.chains().all(|chain| {
            let can_read = |&(_, dtype, kind): &(_, DType, Kind)| match kind {
                Kind::Scalar => {
                    dtype.is_float() || matches!(dtype, DType::I32 | DType::U32 | DType::Bool)
                }
                _ => dtype.is_float(),
            };
            let is_updated = |name: &String| chain.inputs.iter().any(|(own, ..)| own == name);
            chain.inputs.iter().all(can_read)
                && chain
                    .outputs
                    .iter()
                    .all(|(name, dtype, _)| dtype.is_float() && !is_updated(name))
                && chain.inputs.len() + chain.outputs.len() <= MAX_ARGUMENTS
        })
    }

    /// Equal for two groups if their shaders are.
    pub fn key(&self) -> String {
        let hooks = [&self.prologue, &self.epilogue].map(|hook| {
            hook.as_ref().map(|it| (it.tensor, it.chain.formulas(), &it.chain.inputs, &it.loaded))
        });
        format!("{hooks:?}")
    }

    pub fn apply(&self, file: KernelFile) -> Result<KernelFile> {
        let (mut source, mut described) = (String::new(), [Json::Null, Json::Null]);
        for (index, (hook, name)) in
            [(&self.prologue, "prologue"), (&self.epilogue, "epilogue")].into_iter().enumerate()
        {
            let Some(Hook { tensor, chain, loaded }) = hook else { continue };
            let loaded = loaded.iter().map(|entry| ("loaded".to_owned(), entry.clone()));
            let formulas = Vec::from_iter(chain.formulas().into_iter().chain(loaded));
            let inputs =
                Vec::from_iter(chain.inputs.iter().map(|(name, dtype, _)| (name.as_str(), *dtype)));
            let outputs = Vec::from_iter(
                formulas[chain.entries.len()..].iter().map(|(name, _)| name.as_str()),
            );
            source += &formula_function(name, &inputs, &outputs, &formulas)?;

            let input = |(name, dtype, kind): &(String, DType, Kind)| json!({ "name": name, "type": dtype.to_string(), "kind": format!("{kind:?}").to_lowercase() });
            let output = |(name, dtype, _): &(String, DType, String)| json!({ "name": name, "type": dtype.to_string() });
            described[index] = json!({
                "function": name,
                "tensor": tensor,
                "inputs": Vec::from_iter(chain.inputs.iter().map(input)),
                "outputs": Vec::from_iter(chain.outputs.iter().map(output)),
                "binding": (index + 1) * MAX_ARGUMENTS,
            });
        }
        let read = self
            .chains()
            .flat_map(|chain| &chain.inputs)
            .filter(|(.., kind)| *kind != Kind::Scalar);
        let written = self.chains().flat_map(|chain| &chain.outputs);
        let types = Vec::from_iter(
            read.map(|it| it.1).chain(written.map(|it| it.1)).map(|it| it.to_string()),
        );
        source += &formula_library(&format!("fused_params.{COLS}"));
        let [prologue, epilogue] = described;
        let values = [("PROLOGUE", prologue), ("EPILOGUE", epilogue), ("TYPES", types.into())];
        Ok(with_hooks(file, &header(values), &source))
    }

    fn chains(&self) -> impl Iterator<Item = &Chain> {
        self.prologue.iter().chain(&self.epilogue).map(|hook| &hook.chain)
    }
}

/// Template statements that set these variables. JSON is a template's syntax too, but for `null`.
pub(super) fn header(values: impl IntoIterator<Item = (&'static str, Json)>) -> String {
    let set = |(name, value): (&str, Json)| {
        format!(
            "{{% set {name} = {} %}}\n",
            if value.is_null() { "none".into() } else { value.to_string() }
        )
    };
    values.into_iter().map(set).collect()
}

/// How the outputs of a group with an anchor are compared. A sum in another order may round the other
/// way in the coarsest type on its way, and the formulas pass that on, whatever their own type.
pub(super) fn comparison(group: &Group, flow: &Dataflow<'_>, min_scale: Option<String>) -> Table {
    let mut compare =
        Table::from_iter(min_scale.map(|formula| ("min_scale".into(), formula.into())));
    let written =
        group.jobs().flat_map(|job| flow.jobs[job].given()).filter(|it| it.0.access.writes());
    let tolerances = written.map(|(_, id)| match flow.program.examples.tensors[id].dtype() {
        DType::BF16 => 2e-2,
        DType::F16 => 1e-2,
        _ => 3e-4,
    });
    let tolerance = tolerances.fold(0.0, f64::max);
    compare.insert("tolerance".into(), tolerance.into());
    table([("compare", compare.into())])
}
