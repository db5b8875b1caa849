//! The built-in operations on bf16, i64 and bool.

use kernelyard::{DType, Problem, Runtime, Value};

use super::case::Case;
use crate::support::frozen_on_each;

/// Checks an operation at these sizes and types.
fn check(rt: &Runtime, operation: &str, sizes: &[(&str, usize)], types: &[(&str, DType)]) {
    let sizes = sizes.iter().map(|&(name, size)| (name, Value::from(size)));
    let values = sizes.chain(types.iter().map(|&(name, dtype)| (name, dtype.into())));
    Case::new(rt, Problem::new(&rt.operation(operation).unwrap(), values).unwrap(), 1).check();
}

#[test]
fn rows_of_bf16_match_f64_in_vectors_and_one_by_one() {
    for rt in frozen_on_each() {
        for (operation, cols) in [("softmax", 129), ("layer_norm", 260), ("rms_norm", 37)] {
            check(&rt, operation, &[("rows", 3), ("cols", cols)], &[("T", DType::BF16)]);
        }
    }
}
