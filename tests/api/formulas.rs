//! The functions and the types of formulas, against Rust's own.

use kernelyard::{Element, KernelFile, Runtime};

use crate::operations::exact::erfc;
use crate::support::frozen_on_each;

/// Evaluates each formula of the vectors `x` and `y`, in one job.
fn evaluate<T: Element, U: Element>(
    rt: &Runtime,
    [x, y]: [&[T]; 2],
    formulas: &[&str],
) -> Vec<Vec<U>> {
    let [x, y] = [x, y].map(|values| rt.tensor([values.len()], values).unwrap());
    let (input, output) = (x.dtype(), kernelyard::DType::of::<U>());
    let mut toml = "[operation]\nname = 'f'\nargs = [\n".to_owned();
    for name in ["x", "y"] {
        toml +=
            &format!("{{ name = '{name}', access = 'read', type = '{input}', shape = ['n'] }},\n");
    }
    for at in 0..formulas.len() {
        toml +=
            &format!("{{ name = 'r{at}', access = 'write', type = '{output}', shape = ['n'] }},\n");
    }
    toml += "]\n[elementwise]\n";
    for (at, formula) in formulas.iter().enumerate() {
        toml += &format!("r{at} = '{formula}'\n");
    }
    rt.replace(KernelFile::from_text("f.toml", &toml)).unwrap();
    let outputs = rt.job("f").arg("x", &x).arg("y", &y).call().unwrap();
    outputs.iter().map(|(_, tensor)| tensor.read().unwrap()).collect()
}

/// A formula, and the same in Rust.
type Case<T> = (&'static str, fn(T, T) -> T);

/// Checks formulas of two integers, at every pair of these values.
fn assert_exact<T: Element + PartialEq + std::fmt::Debug>(sample: &[T], cases: &[Case<T>]) {
    let (x, y): (Vec<T>, Vec<T>) =
        sample.iter().flat_map(|&x| sample.iter().map(move |&y| (x, y))).unzip();
    let formulas = Vec::from_iter(cases.iter().map(|case| case.0));
    for rt in frozen_on_each() {
        for (got, (formula, exact)) in evaluate::<T, T>(&rt, [&x, &y], &formulas).iter().zip(cases)
        {
            for ((&got, &x), &y) in got.iter().zip(&x).zip(&y) {
                assert_eq!(got, exact(x, y), "{formula} of {x:?} and {y:?}");
            }
        }
    }
}

#[test]
fn special_functions_are_accurate_at_every_size() {
    type Exact = fn(f64) -> f64;
    let erf: Exact =
        |x| if x.abs() < 1e-4 { x * std::f64::consts::FRAC_2_SQRT_PI } else { 1.0 - erfc(x) };
    let cases: [(&str, Exact); 5] = [
        ("erf(x)", erf),
        ("erfc(x)", erfc),
        ("log1p(x)", f64::ln_1p),
        ("expm1(x)", f64::exp_m1),
        ("f32(isnan(x)) + 2 * f32(isinf(x))", |x| {
            f64::from(x.is_nan()) + 2.0 * f64::from(x.is_infinite())
        }),
    ];
    let sizes =
        (-120..120).map(|power| 1.3 * 2f32.powi(power)).chain((0..900).map(|at| at as f32 / 100.0));
    let x = Vec::from_iter(sizes.chain([f32::INFINITY, f32::NAN]).flat_map(|size| [size, -size]));
    for rt in frozen_on_each() {
        let results = evaluate::<f32, f32>(&rt, [&x, &x], &cases.map(|case| case.0));
        for (got, (formula, exact)) in results.iter().zip(cases) {
            for (&got, &x) in got.iter().zip(&x) {
                let exact = exact(x.into()) as f32;
                // `exp` multiplies the rounding error of its argument by that argument.
                let argument = if formula == "erfc(x)" {
                    x * x
                } else if formula == "expm1(x)" {
                    x
                } else {
                    0.0
                };
                let allowed = (2e-6 + 2e-7 * argument.clamp(0.0, 100.0)) * exact.abs();
                let is_near = exact.is_finite() && (got - exact).abs() <= allowed + 2e-38;
                let is_same = got == exact || (got.is_nan() && exact.is_nan());
                assert!(is_near || is_same, "{formula} of {x:e} is {got:e}, not {exact:e}");
            }
        }
    }
}

#[test]
fn shifts_take_their_count_modulo_the_width_and_bitcast_keeps_the_bits() {
    assert_exact::<i32>(
        &[0, 1, -1, 5, 31, 32, 33, -77, 0x3fc0_0001, i32::MIN, i32::MAX],
        &[
            ("x << u32(y)", |x, y| x.wrapping_shl(y as u32)),
            ("x >> u32(y)", |x, y| x.wrapping_shr(y as u32)),
            ("bitcast<u32>(x) >> u32(y)", |x, y| (x as u32).wrapping_shr(y as u32) as i32),
            ("~x ^ y", |x, y| !x ^ y),
            ("bitcast<i32>(f32(x))", |x, _| (x as f32).to_bits() as i32),
            ("2 * bitcast<f32>(x & 0x4fffffff)", |x, _| {
                (2.0 * f32::from_bits(x as u32 & 0x4fff_ffff)).min(2_147_483_520.0) as i32
            }),
        ],
    );
}

#[test]
fn i64_wraps_divides_and_converts_as_in_rust() {
    let mut random = fastrand::Rng::with_seed(1);
    // One is just above a tie between two f32, by less than an f64 can tell.
    let edges = [
        0,
        1,
        -1,
        31,
        32,
        63,
        64,
        0xffff_ffff,
        1 << 32,
        (1 << 62) + (1 << 38) + 1,
        i64::MIN,
        i64::MAX,
    ];
    let sample =
        Vec::from_iter(edges.into_iter().chain((0..21).map(|at| random.i64(..) >> (3 * at))));
    assert_exact::<i64>(
        &sample,
        &[
            ("x * y + (x - y)", |x, y| x.wrapping_mul(y).wrapping_add(x.wrapping_sub(y))),
            ("x / y", |x, y| x.checked_div(y).unwrap_or(x)),
            ("x % y", |x, y| x.checked_rem(y).unwrap_or(0)),
            ("(x << u32(y)) ^ (x >> u32(y))", |x, y| {
                x.wrapping_shl(y as u32) ^ x.wrapping_shr(y as u32)
            }),
            ("clamp(-x, min(y, -5000000000), abs(~y))", |x, y| {
                x.wrapping_neg().max(y.min(-5_000_000_000)).min((!y).wrapping_abs())
            }),
            (
                "u32(x < y) + 2 * u32(x <= y) + 4 * u32(x > y) + 8 * u32(x >= y) + 16 * u32(x != y)",
                |x, y| {
                    [x < y, x <= y, x > y, x >= y, x != y]
                        .iter()
                        .rfold(0, |all, &bit| 2 * all + i64::from(bit))
                },
            ),
            ("select(i64(f32(x) * 1.5), i64(i32(x)), x == y)", |x, y| {
                if x == y { (x as i32).into() } else { (x as f32 * 1.5) as i64 }
            }),
        ],
    );
}
