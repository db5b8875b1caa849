//! The built-in operations on bf16, i64 and bool.

use kernelyard::{Constraints, DType, Element, Problem, Runtime, Target, Tensor, Value, bf16, f16};

use super::case::Case;
use crate::support::{assert_has, frozen, frozen_on_each, message};

/// Past 2⁵³, with low bits that an f64 would lose.
const BIG: i64 = 0x5123_4567_89ab_cdef;

pub fn problem(
    rt: &Runtime,
    operation: &str,
    sizes: &[(&str, usize)],
    types: &[(&str, DType)],
) -> Problem {
    let sizes = sizes.iter().map(|&(name, size)| (name, Value::from(size)));
    let values = sizes.chain(types.iter().map(|&(name, dtype)| (name, dtype.into())));
    Problem::new(&rt.operation(operation).unwrap(), values).unwrap()
}

fn vector<T: Element>(rt: &Runtime, values: &[T]) -> Tensor {
    rt.tensor([values.len()], values).unwrap()
}

fn call<T: Element>(rt: &Runtime, operation: &str, inputs: &[(&str, &Tensor)]) -> Vec<T> {
    let job = inputs.iter().fold(rt.job(operation), |job, &(name, it)| job.arg(name, it));
    job.call().unwrap().tensor("out").unwrap().read().unwrap()
}

fn cast<T: Element, U: Element>(rt: &Runtime, values: &[T]) -> Vec<U> {
    let (x, out) = (vector(rt, values), rt.zeros::<U>([values.len()]).unwrap());
    rt.job("cast").arg("x", &x).arg("out", &out).submit().unwrap();
    out.read().unwrap()
}

#[test]
fn bf16_matches_f64_in_vectors_and_one_by_one() {
    let row = |cols| vec![("rows", 3), ("cols", cols)];
    let cases = [
        ("softmax", row(129)),
        ("layer_norm", row(260)),
        ("correlation_rows", row(37)),
        ("transpose", row(37)),
        ("mul_row", row(37)),
        ("gelu_erf", vec![("n", 1001)]),
        ("matmul", vec![("m", 5), ("n", 7), ("k", 33), ("has_bias", 1), ("has_residual", 1)]),
    ];
    for rt in frozen_on_each() {
        for (operation, sizes) in &cases {
            Case::new(&rt, problem(&rt, operation, sizes, &[("T", DType::BF16)]), 1).check();
        }
    }
}

#[test]
fn bf16_is_rounded_to_nearest_even() {
    // Ties that go down and up, one that overflows, and a NaN whose payload is all in the low half.
    let x = [0x3f80_8000, 0x3f81_8000, 0xbf80_8001, 0x7f7f_8000, 0xff80_0000, 0x7f80_0001];
    let terms = [1.0, 0.5f32.powi(8), 1.0 + 0.5f32.powi(7), 0.5f32.powi(8)].map(bf16::from_f32);
    for rt in frozen_on_each() {
        let rounded = cast::<f32, bf16>(&rt, &x.map(f32::from_bits));
        let bits = Vec::from_iter(rounded.iter().map(|it| it.to_bits()));
        assert_eq!(bits[..5], [0x3f80, 0x3f82, 0xbf81, 0x7f80, 0xff80]);
        assert!(rounded[5].is_nan());
        let sums = call::<bf16>(&rt, "sum_rows", &[("x", &rt.tensor([2, 2], &terms).unwrap())]);
        assert_eq!(sums, [1.0, 1.0 + 0.5f32.powi(6)].map(bf16::from_f32));
    }
}

#[test]
fn a_gpu_without_f16_still_takes_bf16() {
    let rt = frozen("gpu");
    let mut device = rt.devices()[0].clone();
    device.features.clear();
    for operation in ["softmax", "transpose", "add_row"] {
        let problem = problem(&rt, operation, &[("rows", 3), ("cols", 5)], &[("T", DType::BF16)]);
        let kernels = rt.kernels().target(Target::Gpu).list();
        for kernel in kernels.iter().filter(|it| it.operation().name() == operation) {
            let Ok(variant) = kernel.template().instantiate(&problem, &device, &[]) else {
                assert!(kernel.name() == "online", "{kernel:?}");
                continue;
            };
            let source = variant.passes().unwrap().remove(0).source;
            assert!(!source.contains("enable"), "{source}");
        }
    }
}

#[test]
fn a_product_takes_16_bit_weights_with_f32_activations() {
    for rt in frozen_on_each() {
        let thin = if rt.devices()[0].target == Target::Cpu { "dots" } else { "thin" };
        for (weights, k, pin) in [(DType::F16, 75, None), (DType::BF16, 76, Some(thin))] {
            let sizes = [("batch", 2), ("m", 2), ("n", 37), ("k", k), ("b_t", 1), ("has_bias", 1)];
            let problem = problem(&rt, "batched_matmul", &sizes, &[("U", weights)]);
            let pin = pin.map_or(Constraints::new(), |name| Constraints::new().pin(name, &[]));
            Case::new(&rt, problem.constrained(&pin), 1).check();
        }
    }
    let rt = frozen("cpu");
    let (a, b) = (rt.zeros::<f16>([1, 1]).unwrap(), rt.zeros::<f32>([1, 1]).unwrap());
    assert_has(
        &message(rt.job("matmul").arg("a", &a).arg("b", &b).call()),
        &["U = f32", "T = f16"],
    );
}

#[test]
fn a_cast_to_or_from_i64_or_bool_gives_the_nearest_value_that_fits() {
    let wholes = [i64::MIN, -(1 << 32), -7, 0, 3_000_000_000, 1 << 32, BIG];
    for rt in frozen_on_each() {
        let nearest = |[low, high]: [i64; 2]| wholes.map(|it| it.clamp(low, high));
        let narrow = nearest([i32::MIN.into(), i32::MAX.into()]).map(|it| it as i32);
        assert_eq!(cast::<i64, i32>(&rt, &wholes), narrow);
        assert_eq!(
            cast::<i64, u32>(&rt, &wholes),
            nearest([0, u32::MAX.into()]).map(|it| it as u32)
        );
        assert_eq!(cast::<u32, i64>(&rt, &[u32::MAX, 5]), [4_294_967_295, 5]);
        assert_eq!(cast::<f32, bool>(&rt, &[0.5, -0.0, -3.0, f32::NAN]), [true, false, true, true]);
        assert_eq!(cast::<bool, f16>(&rt, &[true, false]), [f16::ONE, f16::ZERO]);
    }
}

#[test]
fn i64_is_exact_in_arithmetic_and_reductions() {
    let x = Vec::from_iter((0..9001i64).map(|at| BIG + at * 7919 % 4001 - at % 3 * (BIG / 2)));
    let peak = *x.iter().max().unwrap();
    for rt in frozen_on_each() {
        let tensor = vector(&rt, &x);
        let product = rt.job("mul_scalar").arg("a", &tensor).arg("b", -BIG).call().unwrap();
        let exact = Vec::from_iter(x.iter().map(|x| x.wrapping_mul(-BIG)));
        assert_eq!(product.tensor("out").unwrap().read::<i64>().unwrap(), exact);
        let sum = x.iter().fold(0i64, |sum, &x| sum.wrapping_add(x));
        assert_eq!(call::<i64>(&rt, "sum", &[("x", &tensor)]), [sum]);
        assert_eq!(call::<i64>(&rt, "max", &[("x", &tensor)]), [peak]);
        let first = x.iter().position(|&x| x == peak).unwrap() as u32;
        assert_eq!(call::<u32>(&rt, "argmax", &[("x", &tensor)]), [first]);
        let lowest = rt.tensor([2, 2], &[i64::MIN, i64::MIN, -2, -BIG]).unwrap();
        assert_eq!(call::<i64>(&rt, "max_rows", &[("x", &lowest)]), [i64::MIN, -2]);
    }
}

#[test]
fn bools_are_filled_turned_and_reduced() {
    for rt in frozen_on_each() {
        let flags = rt.zeros::<bool>([3, 3]).unwrap();
        let part = flags.reshape([9]).unwrap().rows(2..4).unwrap();
        rt.job("fill").arg("out", &part).arg("value", true).submit().unwrap();
        let turned = call::<bool>(&rt, "transpose", &[("x", &flags)]);
        assert_eq!(turned, [0, 1, 0, 0, 0, 0, 1, 0, 0].map(|it| it == 1));
        assert_eq!(call::<bool>(&rt, "max_rows", &[("x", &flags)]), [true, true, false]);
    }
}

#[test]
fn gather_takes_signed_indices_and_refuses_a_negative_one() {
    for rt in frozen_on_each() {
        let table = rt.tensor([3, 1], &[BIG, -1, -BIG]).unwrap();
        for (right, wrong) in [
            (vector(&rt, &[2i64, 0]), vector(&rt, &[0i64, -1])),
            (vector(&rt, &[2i32, 0]), vector(&rt, &[0i32, -1])),
        ] {
            let picked = call::<i64>(&rt, "gather", &[("table", &table), ("indices", &right)]);
            assert_eq!(picked, [-BIG, BIG]);
            let outputs = rt.job("gather").arg("table", &table).arg("indices", &wrong).call();
            let result = outputs.unwrap().tensor("out").unwrap().read::<i64>();
            assert_has(&message(result), &["`indices` holds -1"]);
        }
    }
}

#[test]
fn comparisons_are_false_for_nan_and_feed_where() {
    type Comparison = fn(&f32, &f32) -> bool;
    let comparisons: [(&str, Comparison); 6] = [
        ("eq", f32::eq),
        ("ne", f32::ne),
        ("lt", f32::lt),
        ("le", f32::le),
        ("gt", f32::gt),
        ("ge", f32::ge),
    ];
    let (a, b) = ([1.0, -0.0, f32::NAN, 3.0, -2.0], [2.0, 0.0, f32::NAN, f32::NEG_INFINITY, -2.0]);
    for rt in frozen_on_each() {
        let (left, right) = (vector(&rt, &a), vector(&rt, &b));
        for (name, holds) in comparisons {
            let exact = Vec::from_iter(a.iter().zip(&b).map(|(a, b)| holds(a, b)));
            assert_eq!(call::<bool>(&rt, name, &[("a", &left), ("b", &right)]), exact, "{name}");
        }
        // The condition is a column and `a` is a row, so both are broadcast.
        let condition = rt.tensor([2, 1], &[true, false]).unwrap();
        let (row, other) = (vector(&rt, &[BIG, 2, 3]), rt.tensor([], &[-BIG]).unwrap());
        let picked =
            call::<i64>(&rt, "where", &[("condition", &condition), ("a", &row), ("b", &other)]);
        assert_eq!(picked, [BIG, 2, 3, -BIG, -BIG, -BIG]);
    }
}
