//! A group of nothing but formulas. It is an `[elementwise]` operation, and gets that table's kernels.

use std::cmp::Reverse;

use toml::Table;

use super::chain::{Chain, Kind};
use super::signature::{Shape, Signature, table};
use super::{Generated, Group};
use crate::kernel::KernelFile;

/// Every device can bind this many tensors beside a uniform.
const MAX_TENSORS: usize = 8;

pub(super) fn generate<'a>(group: &Group, mut signature: Signature<'a>) -> Option<Generated<'a>> {
    let flow = signature.flow;
    let given = || group.epilogue.iter().flat_map(|&job| flow.jobs[job].given());
    let output_shape = |id: usize| flow.program.examples.tensors[id].shape();
    // A job such as `add_row` knows where rows end, so the whole group must.
    let with_rows = given().find(|(arg, _)| arg.access.writes() && arg.rank() > 1);
    let shape = match with_rows {
        Some((_, id)) => Shape::new(&["..rows", "cols"], output_shape(id)),
        None => {
            // A view can have its axes split, but seldom joined. So this takes the first with the most.
            let outputs = given().filter(|(arg, _)| arg.access.writes());
            let axes = |shape: &&[usize]| Reverse(shape.iter().filter(|&&len| len > 1).count());
            Shape::new(&["..n"], outputs.map(|(_, id)| output_shape(id)).min_by_key(axes)?)
        }
    };
    let is_flat =
        with_rows.is_none() && given().all(|(arg, _)| arg.folds() || arg.is_one_element());
    let mut chain = Chain::new(shape, is_flat, Table::new());
    group.epilogue.iter().try_for_each(|&job| chain.add_job(job, &mut signature))?;
    let has_column = chain.inputs.iter().any(|&(.., kind)| kind == Kind::Column);
    if !group.prologue.is_empty() || has_column || signature.tensor_count() > MAX_TENSORS {
        return None;
    }
    let formulas =
        Table::from_iter(chain.formulas().into_iter().map(|(name, text)| (name, text.into())));
    let key = table([("elementwise", formulas.into())]).to_string();
    let file = KernelFile::built_in("(formulas)", &key);
    Some(Generated { signature, file: Box::new(|| Ok(file)), key })
}
