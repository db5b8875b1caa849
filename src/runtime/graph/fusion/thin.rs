//! Thin products of one input, as in decoding: with the norm before them, and the formulas after.

use serde_json::{Value as Json, json};
use toml::{Table, Value as Toml};

use super::anchored::built_in_args;
use super::chain::Chain;
use super::hooks::{COLS, Hook, Hooks, comparison, header};
use super::signature::{Shape, Signature, table};
use super::{FusedTensor, Generated, Group};
use crate::kernel::{Access, DType, Value};
use crate::ops::fused::{MAX_THIN_ROWS, NORMS, PRODUCT, thin_file};
use crate::runtime::graph::dataflow::Dataflow;
use crate::runtime::graph::program::{RecordedArgument, VariableId};

/// As many as attention has projections.
pub(super) const MAX_PRODUCTS: usize = 3;

/// Whether a job is a product of a few rows with a matrix that is stored as `[n, k]`.
pub(super) fn is_thin(flow: &Dataflow<'_>, job: usize) -> bool {
    let (recorded, tensors) = (&flow.program.jobs[job], &flow.program.examples.tensors);
    let is_constant = |it: &RecordedArgument| !matches!(it, RecordedArgument::Scalar(it) if it.constant().is_none());
    recorded.operation == PRODUCT
        && built_in_args(flow, job).is_some()
        && recorded.args.iter().all(|(_, argument)| is_constant(argument))
        && ["a_t", "b_t", "has_residual"].map(|name| flag(flow, job, name)) == [false, true, false]
        && flow.jobs[job].given().all(|(_, id)| tensors[id].is_contiguous())
        && recorded.tensor("a").is_some_and(
            |a| matches!(*tensors[a].shape(), [m, k] if m <= MAX_THIN_ROWS && k % 4 == 0),
        )
}

pub(super) fn generate<'a>(group: &Group, mut signature: Signature<'a>) -> Option<Generated<'a>> {
    let flow = signature.flow;
    let (jobs, examples) = (&flow.program.jobs, &flow.program.examples.tensors);
    let a = jobs[group.anchors[0]].tensor("a")?;
    let shares_input =
        |&job: &usize| jobs[job].tensor("a").is_some_and(|other| flow.is_same(a, other));
    if !group.prologue.is_empty()
        || !group.anchors.iter().all(|job| is_thin(flow, *job) && shares_input(job))
    {
        return None;
    }
    let (rows, dtype) = (Shape::new(&["m", "k"], examples[a].shape()), examples[a].dtype());
    let (input, norm) = match group.norm {
        Some(job) => add_norm(job, a, &rows, &mut signature)?,
        None => (add_input("x", a, &rows, &mut signature)?, Json::Null),
    };

    let result = |index: usize| {
        let id = jobs[group.anchors[index]].tensor("c")?;
        let lines = if group.epilogue.is_empty() { format!("n{index}") } else { "n".into() };
        let min_scale = format!("0.05 * pow(k, 0.5) if m * {lines} < 8 else 0");
        Some((
            id,
            Shape::new(&["m", &lines], examples[id].shape()),
            comparison(group, flow, Some(min_scale)),
        ))
    };
    let (_, first, keys) = result(0)?;
    let mut chain =
        if group.epilogue.is_empty() { None } else { Some(Chain::new(first.clone(), false, keys)) };
    let (mut products, mut all_lines) = (Vec::new(), Vec::new());
    for (index, &job) in group.anchors.iter().enumerate() {
        let (id, shape, keys) = result(index)?;
        let (lines, n) = (shape.symbolic[1].clone(), shape.actual[1]);
        let (b, matrix) =
            (jobs[job].tensor("b")?, Shape::new(&[&lines, "k"], &[n, rows.actual[1]]));
        let mut bind = table([("a", input.as_str().into()), ("b_t", true.into())]);
        bind.insert(
            "b".into(),
            add_input(&format!("b{index}"), b, &matrix, &mut signature)?.into(),
        );
        let bias = jobs[job].tensor("bias");
        if let Some(bias) = bias {
            let row = Shape::new(&[&lines], &[n]);
            bind.insert(
                "bias".into(),
                add_input(&format!("bias{index}"), bias, &row, &mut signature)?.into(),
            );
        }
        let activation = ["relu", "gelu"].into_iter().find(|name| flag(flow, job, name));
        bind.extend(activation.map(|name| (name.into(), true.into())));
        let buffer = match &mut chain {
            Some(chain) if shape.actual == first.actual => chain.add_result(id, &mut signature),
            None if signature.escapes(id) => signature.add_result(id, &shape, keys),
            _ => return None,
        };
        products.push(json!({
            "lines": lines,
            "type": examples[b].dtype().to_string(),
            "bias": bias.is_some(),
            "activation": activation.unwrap_or_default(),
            "output": if chain.is_some() { "" } else { &buffer },
        }));
        all_lines.push(lines);
        bind.insert("c".into(), buffer.into());
        signature.add_job(job, bind);
    }
    let mut hooks = Hooks::default();
    if let Some(mut chain) = chain {
        group.epilogue.iter().try_for_each(|&job| chain.add_job(job, &mut signature))?;
        hooks.epilogue = Some(Hook { tensor: "", chain, loaded: None });
    }
    if !hooks.can_bind() {
        return None;
    }

    let header =
        header([("X", dtype.to_string().into()), ("NORM", norm), ("PRODUCTS", products.into())]);
    let key = hooks.key() + &header;
    let file = move || {
        let (cols, sum) = (&all_lines[0], all_lines.join(" + "));
        let file = thin_file(&header, &format!("max(1, {})", all_lines.join(", ")));
        let mut keys = file.keys()?;
        if let Some(Toml::Table(derived)) = keys["kernel"][0].get_mut("derive") {
            derived.insert(COLS.into(), cols.as_str().into());
        }
        let flops = format!("2 * k * ({sum}) // max({cols}, 1)");
        keys.insert("operation".into(), table([("flops_per_element", flops.into())]).into());
        hooks.apply(file.with_text("(thin)", &keys.to_string()))
    };
    Some(Generated { signature, file: Box::new(file), key })
}

/// Adds the norm that computes `a`. Returns the references' buffer for that, and its description.
fn add_norm(
    job: usize,
    a: VariableId,
    rows: &Shape,
    signature: &mut Signature<'_>,
) -> Option<(String, Json)> {
    let flow = signature.flow;
    let (recorded, examples) = (&flow.program.jobs[job], &flow.program.examples.tensors);
    let (_, is_centred) = NORMS.into_iter().find(|(name, _)| *name == recorded.operation)?;
    let (x, _) = (recorded.tensor("x")?, built_in_args(flow, job)?);
    if flow.producer(a) != Some(job)
        || signature.escapes(a)
        || examples[x].shape().last() != rows.actual.last()
    {
        return None;
    }
    let mut bind =
        table([("x", add_input("x", x, rows, signature)?.into()), ("eps", "eps".into())]);
    for name in ["weight", "bias"] {
        if let Some(id) = recorded.tensor(name) {
            bind.insert(
                name.into(),
                add_input(name, id, &Shape::new(&["k"], &rows.actual[1..]), signature)?.into(),
            );
        }
    }
    let default = flow.jobs[job].kernels.operation.scalars().first()?.default.clone()?;
    let keys = table([("default", default.as_f64()?.into()), ("limits", vec![0.0, 1e38].into())]);
    let eps = match recorded.argument("eps") {
        Some(RecordedArgument::Scalar(symbol)) => symbol.clone(),
        _ => default.into(),
    };
    signature.add_scalar("eps", DType::F32, eps, keys);
    let buffer = signature.add_result(a, rows, Table::new());
    let norm = json!({ "centred": is_centred, "weight": bind.contains_key("weight"), "bias": bind.contains_key("bias") });
    bind.insert("out".into(), buffer.as_str().into());
    signature.add_job(job, bind);
    Some((buffer, norm))
}

/// Makes a tensor from outside the group the argument `name`.
fn add_input(
    name: &str,
    id: VariableId,
    shape: &Shape,
    signature: &mut Signature<'_>,
) -> Option<String> {
    if signature.is_computed(id) || !signature.flow.program.examples.tensors[id].is_contiguous() {
        return None;
    }
    let tensor = FusedTensor { id, broadcast: None, shape: shape.actual.clone() };
    signature.add_tensor(name, Access::Read, tensor, &shape.symbolic, Table::new());
    Some(name.into())
}

fn flag(flow: &Dataflow<'_>, job: usize, name: &str) -> bool {
    flow.jobs[job].problem.values().any(|it| it == (name, &Value::Bool(true)))
}
