//! Formulas before and after one job, whose own shaders run them as they load and store.

use toml::{Table, Value as Toml};

use super::chain::Chain;
use super::hooks::{COLS, Hook, Hooks, comparison};
use super::signature::{Shape, Signature, take_array};
use super::{FusedTensor, Generated, Group};
use crate::error::{Error, Result};
use crate::kernel::schema::{ArgTable, OperationKey};
use crate::kernel::{KernelFile, Problem, Value};
use crate::ops::fused::{anchor, anchor_file};
use crate::runtime::graph::dataflow::Dataflow;
use crate::runtime::graph::program::RecordedArgument;

pub(super) fn generate<'a>(group: &Group, mut signature: Signature<'a>) -> Option<Generated<'a>> {
    let (flow, job) = (signature.flow, group.anchors[0]);
    let (recorded, problem) = (&flow.program.jobs[job], &flow.jobs[job].problem);
    let (anchor, args) = (anchor(&recorded.operation)?, built_in_args(flow, job)?);
    let written = |name: &str| args.iter().find(|arg| arg.name.get_ref() == name);
    let hooked = |name: &str| {
        let (id, axes) = (recorded.tensor(name)?, written(name)?.shape.as_ref()?);
        let example = &flow.program.examples.tensors[id];
        let symbolic = axes.iter().map(|axis| axis.get_ref().to_string()).collect();
        example.dtype().is_float().then(|| (id, Shape { symbolic, actual: example.shape().into() }))
    };

    let (mut hooks, mut bind, mut shapes) = (Hooks::default(), Table::new(), Vec::new());
    if !group.prologue.is_empty() {
        let tensor = anchor.input?;
        let (id, shape) = hooked(tensor)?;
        let mut chain = Chain::new(shape.clone(), false, Table::new());
        group.prologue.iter().try_for_each(|&job| chain.add_job(job, &mut signature))?;
        let loaded = Some(chain.value(id, &signature)?.to_owned());
        bind.insert(tensor.into(), signature.result(id)?.into());
        hooks.prologue = Some(Hook { tensor, chain, loaded });
        shapes.push(shape);
    }
    let mut epilogue = None;
    if !group.epilogue.is_empty() {
        let (id, shape) = hooked(anchor.output)?;
        let min_scale =
            written(anchor.output)?.compare.as_ref().and_then(|it| it.min_scale.as_ref());
        let keys = comparison(group, flow, min_scale.map(|it| it.get_ref().to_string()));
        let chain = epilogue.insert(Chain::new(shape.clone(), false, keys));
        bind.insert(anchor.output.into(), chain.add_result(id, &mut signature).into());
        shapes.push(shape);
    }
    let replaced = Vec::from_iter(bind.keys().cloned());
    for name in args.iter().map(|arg| arg.name.get_ref()).filter(|name| !replaced.contains(name)) {
        bind.insert(name.clone(), name.as_str().into());
        match recorded.argument(name) {
            Some(&RecordedArgument::Tensor(id))
                if name != anchor.output && signature.is_computed(id) =>
            {
                return None;
            }
            Some(&RecordedArgument::Tensor(id)) => {
                let shape = flow.program.examples.tensors[id].shape().into();
                signature.pass_tensor(name, FusedTensor { id, broadcast: None, shape });
            }
            Some(RecordedArgument::Scalar(symbol)) => signature.pass_scalar(name, symbol.clone()),
            None => {}
        }
    }
    signature.add_job(job, bind);
    if let Some(mut chain) = epilogue {
        group.epilogue.iter().try_for_each(|&job| chain.add_job(job, &mut signature))?;
        hooks.epilogue = Some(Hook { tensor: anchor.output, chain, loaded: None });
    }
    if !hooks.can_bind() {
        return None;
    }

    let mut rows = shapes.iter().filter(|shape| shape.symbolic.len() > 1);
    let cols = rows.find_map(|shape| shape.symbolic.last().cloned()).unwrap_or("4".into());
    let key = hooks.key() + &problem.family();
    let file = move || hooks.apply(shaders_of(problem, &replaced, &cols)?);
    Some(Generated { signature, file: Box::new(file), key })
}

/// A job's arguments as its kernel file has them, unless a user has redefined its operation.
pub(super) fn built_in_args<'a>(flow: &'a Dataflow<'_>, job: usize) -> Option<&'a [ArgTable]> {
    let references = &flow.jobs[job].kernels.references;
    if !references.iter().all(|it| it.template().is_built_in) {
        return None;
    }
    references.iter().find_map(|it| match it.origin().0.table().operation.get_ref() {
        OperationKey::New(operation) => Some(&operation.args[..]),
        OperationKey::Existing(_) => None,
    })
}

/// An anchor's kernel file with only its tuned shaders and a problem's types, and without the
/// `replaced` arguments.
fn shaders_of(problem: &Problem, replaced: &[String], cols: &str) -> Result<KernelFile> {
    let name = problem.operation().name();
    let file =
        anchor_file(name).ok_or_else(|| Error::kernel(format!("`{name}` has no kernel file")))?;
    let mut keys = file.keys()?;
    let types = problem.values().filter_map(|(name, value)| match value {
        Value::Type(dtype) => Some((name.to_owned(), vec![dtype.to_string()].into())),
        _ => None,
    });
    let types = Table::from_iter(types);
    let text = |table: &Table, key: &str| {
        table.get(key).and_then(Toml::as_str).unwrap_or_default().to_owned()
    };

    let mut kernels = Vec::new();
    for mut kernel in
        take_array(&mut keys, "kernel").into_iter().filter_map(|it| it.try_into::<Table>().ok())
    {
        let narrowed =
            kernel.remove("types").and_then(|it| it.try_into::<Table>().ok()).unwrap_or_default();
        let takes = |(name, choices): (&String, &Toml)| {
            choices.as_array().is_some_and(|it| it.contains(&types[name][0]))
        };
        if text(&kernel, "source").ends_with(".wgsl")
            && kernel.contains_key("tune")
            && narrowed.iter().all(takes)
        {
            kernel.remove("reference");
            if let Toml::Table(derived) = kernel.entry("derive").or_insert(Table::new().into()) {
                derived.insert(COLS.into(), cols.into());
            }
            kernels.push(kernel);
        }
    }
    keys.insert("kernel".into(), kernels.into());
    if let Some(Toml::Table(operation)) = keys.get_mut("operation") {
        let mut args = take_array(operation, "args");
        args.retain(|arg| arg.as_table().is_some_and(|arg| !replaced.contains(&text(arg, "name"))));
        operation.remove("earlier");
        operation.extend([("args".into(), args.into()), ("types".into(), types.into())]);
    }
    Ok(file.with_text(name, &keys.to_string()))
}
