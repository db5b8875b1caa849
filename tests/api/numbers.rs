//! An operation gives the same answer on every device, at the ends of its type too.

use kernelyard::{ErrorKind, KernelFile, Runtime};

use crate::support::{all_devices, assert_has, frozen, frozen_on_each, message, signed, values};

const INF: f32 = f32::INFINITY;

#[track_caller]
fn assert_near(got: &[f64], exact: &[f64], min_scale: f64, what: &str) {
    for (index, (&got, &exact)) in got.iter().zip(exact).enumerate() {
        let exact = f64::from(exact as f32);
        let is_near = (got - exact).abs() <= 1e-4 * exact.abs().max(min_scale).max(1e-33)
            && exact.is_finite();
        assert!(
            is_near || got == exact || got.is_nan() && exact.is_nan(),
            "{what}: [{index}] is {got:e}, not {exact:e}"
        );
    }
}

/// Runs an operation on vectors, with an output `out` of this shape.
fn call(rt: &Runtime, operation: &str, inputs: &[(&str, &[f32])], shape: &[usize]) -> Vec<f64> {
    let inputs =
        Vec::from_iter(inputs.iter().map(|(name, it)| (name, rt.tensor([it.len()], it).unwrap())));
    let out = rt.zeros::<f32>(shape).unwrap();
    inputs
        .iter()
        .fold(rt.job(operation), |job, (name, it)| job.arg(name, it))
        .arg("out", &out)
        .submit()
        .unwrap();
    values(&out)
}

#[test]
fn a_formula_treats_nan_infinities_and_signs_as_rust_does() {
    type Exact = fn(f32, f32) -> f32;

    let sample =
        [0.0, -0.0, 1.0, -1.0, 2.0, -3.0, 0.5, -2.5, 0.01, 97.0, 3e9, -1e30, INF, -INF, f32::NAN];
    let (x, y): (Vec<f32>, Vec<f32>) = sample.iter().flat_map(|&x| sample.map(|y| (x, y))).unzip();
    let formulas: [(&str, Exact); 32] = [
        ("f32(x != x)", |x, _| x.is_nan().into()),
        ("f32(x != y) + 2 * f32(x == y)", |x, y| f32::from(x != y) + 2.0 * f32::from(x == y)),
        ("f32(x < y) + 2 * f32(!(x >= y))", |x, y| {
            f32::from(x < y) + 2.0 - 2.0 * f32::from(x >= y)
        }),
        ("f32(x > y) + 2 * f32(x <= y)", |x, y| f32::from(x > y) + 2.0 * f32::from(x <= y)),
        ("min(x, y)", f32::min),
        ("max(x, y)", f32::max),
        ("clamp(x, y, 1.5)", |x, y| x.max(y).min(1.5)),
        ("pow(x, y)", f32::powf),
        ("x % y", |x, y| x % y),
        ("2 + sin(x)", |x, _| 2.0 + x.sin()),
        ("2 + cos(x * y)", |x, y| 2.0 + (x * y).cos()),
        ("tanh(x * y)", |x, y| (x * y).tanh()),
        ("f32(i32(x)) + f32(u32(y))", |x, y| x as i32 as f32 + y as u32 as f32),
        ("f32(bool(x))", |x, _| (x != 0.0).into()),
        // Algebra would simplify each of these.
        ("x - x", |x, _| if x.is_finite() { 0.0 } else { f32::NAN }),
        ("x + -x", |x, _| if x.is_finite() { 0.0 } else { f32::NAN }),
        ("x / x", |x, _| if x.is_normal() { 1.0 } else { f32::NAN }),
        ("x * 0", |x, _| x * 0.0),
        ("0 * x + 0 / y", |x, y| 0.0 * x + 0.0 / y),
        ("(x + y) - x", |x, y| (x + y) - x),
        ("(x + y) - y", |x, y| (x + y) - y),
        ("(x - y) + y", |x, y| (x - y) + y),
        ("x - (x + y)", |x, y| x - (x + y)),
        ("(x + y) - (x + y)", |x, y| if (x + y).is_finite() { 0.0 } else { f32::NAN }),
        ("(x + 12582912.0) - 12582912.0", |x, _| (x + 12_582_912.0) - 12_582_912.0),
        ("exp(log(x))", |x, _| x.ln().exp()),
        ("sqrt(x) * sqrt(x)", |x, _| x.sqrt() * x.sqrt()),
        ("1 + log(exp(2 * x))", |x, _| 1.0 + (2.0 * x).exp().ln()),
        ("exp(2 * x) * exp(-2 * x)", |x, _| (2.0 * x).exp() * (-2.0 * x).exp()),
        ("x * f32(y > 0)", |x, y| x * f32::from(y > 0.0)),
        ("select(0.0, 1.0, y > 0) * x", |x, y| f32::from(y > 0.0) * x),
        ("x * 1e-25 * 1e-25", |x, _| x * 1e-25 * 1e-25),
    ];
    for rt in frozen_on_each() {
        for (formula, exact) in formulas {
            let arg = |name, access| {
                format!("{{ name = '{name}', access = '{access}', type = 'f32', shape = ['n'] }}")
            };
            let args = [arg("x", "read"), arg("y", "read"), arg("out", "write")].join(", ");
            let toml = format!(
                "[operation]\nname = 'f'\nargs = [{args}]\n[elementwise]\nout = '{formula}'"
            );
            rt.replace(KernelFile::from_text("f.toml", &toml)).unwrap();
            let exact = Vec::from_iter(x.iter().zip(&y).map(|(&x, &y)| exact(x, y).into()));
            assert_near(&call(&rt, "f", &[("x", &x), ("y", &y)], &[x.len()]), &exact, 0.0, formula);
        }
    }
}

#[test]
fn activations_hold_where_their_textbook_forms_overflow() {
    let x =
        [-3e38, -1e20, -200.0, -60.0, -9.0, -1e-3, 0.0, 0.3, 11.0, 50.0, 1e20, 3e38, INF, f32::NAN];
    let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
    let gelu = |x: f64| x * sigmoid(1.595_769_121_6 * (x + 0.044715 * x.powi(3)));
    let functions: [(&str, &dyn Fn(f64) -> f64); 3] =
        [("sigmoid", &sigmoid), ("tanh", &f64::tanh), ("gelu", &gelu)];
    for rt in frozen_on_each() {
        for (name, exact) in functions {
            assert_near(
                &call(&rt, name, &[("x", &x)], &[x.len()]),
                &x.map(|x| exact(x.into())),
                0.0,
                name,
            );
        }
    }
}

/// Rows of lengths that take each path through the kernels, at each size that an f32 has.
fn rows_of_every_size() -> impl Iterator<Item = (f32, Vec<f32>, Vec<f32>)> {
    let sizes = [3, 4, 700, 20_001]
        .into_iter()
        .flat_map(|len| [1e-30, 1e-21, 1.0, 1e20, 3e38].map(|size| (len, size)));
    sizes.map(|(len, size)| {
        let (x, noise) = (signed(len, 1), signed(len, 2));
        let y =
            x.iter().zip(noise).map(|(x, noise)| size * (0.2 - 0.4 * x + 0.3 * noise)).collect();
        (size, x.iter().map(|x| size * x).collect(), y)
    })
}

fn mean(terms: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = terms.len() as f64;
    terms.sum::<f64>() / count
}

#[test]
fn the_norms_are_right_at_every_size() {
    for rt in frozen_on_each() {
        for ((size, x, _), eps) in
            rows_of_every_size().flat_map(|row| [(row.clone(), 0.0), (row, 1e-5)])
        {
            let (tensor, out) =
                (rt.tensor([x.len()], &x).unwrap(), rt.zeros::<f32>([x.len()]).unwrap());
            let x = values(&tensor);
            for (name, centre) in [("layer_norm", mean(x.iter().copied())), ("rms_norm", 0.0)] {
                rt.job(name).arg("x", &tensor).arg("out", &out).arg("eps", eps).submit().unwrap();
                let spread = (mean(x.iter().map(|x| (x - centre).powi(2))) + eps).sqrt();
                let exact = Vec::from_iter(x.iter().map(|x| (x - centre) / spread));
                let what = format!("{name} of {} values of {size:e}, with eps = {eps}", x.len());
                assert_near(&values(&out), &exact, 0.1 * f64::from(size) / spread, &what);
            }
        }
    }
}

#[test]
fn reductions_are_right_wherever_the_result_is_an_f32() {
    for rt in frozen_on_each() {
        for (size, x, y) in rows_of_every_size() {
            let pairs = || x.iter().zip(&y).map(|(&x, &y)| (f64::from(x), f64::from(y)));
            let (a, b) = (mean(pairs().map(|it| it.0)), mean(pairs().map(|it| it.1)));
            let about = |term: fn(f64, f64) -> f64| mean(pairs().map(|(x, y)| term(x - a, y - b)));
            for (name, exact) in [
                (
                    "correlation",
                    about(|x, y| x * y) / (about(|x, _| x * x) * about(|_, y| y * y)).sqrt(),
                ),
                ("mae", mean(pairs().map(|(x, y)| (x - y).abs()))),
                ("mse", mean(pairs().map(|(x, y)| (x - y).powi(2)))),
                ("dot", pairs().map(|(x, y)| x * y).sum()),
            ] {
                let what = format!("{name} of {} values of {size:e}", x.len());
                assert_near(&call(&rt, name, &[("x", &x), ("y", &y)], &[]), &[exact], 0.0, &what);
            }
            assert_near(
                &call(&rt, "mean", &[("x", &y)], &[]),
                &[b],
                0.0,
                &format!("mean of {size:e}"),
            );
        }
        let sum = |x: &[f32]| call(&rt, "sum", &[("x", x)], &[]);
        assert_near(&sum(&[3e38, 3e38, -3e38, -2e38]), &[1e38], 0.0, "sum");
        assert_eq!([sum(&[1.0, -INF, 3e38]), sum(&[0.0; 9])], [[-f64::INFINITY], [0.0]]);
        assert!(sum(&[INF, 2.0, -INF])[0].is_nan());
        let dot = |x: &[f32], y: &[f32]| call(&rt, "dot", &[("x", x), ("y", y)], &[]);
        assert_near(&dot(&[1e30, 1e30, 1e-30], &[0.0, 1e-30, 2e30]), &[3.0], 0.0, "dot");
        assert_near(&dot(&[2e19; 2], &[3e19, -2e19]), &[2e38], 0.0, "dot");
        assert_near(&[1e10 * dot(&[1e-20; 9000], &[2e-20; 9000])[0]], &[1.8e-26], 0.0, "dot");
    }
}

#[test]
fn a_products_relu_keeps_a_nan() {
    let x = [f32::NAN, -f32::NAN, -INF, -1e-30, 0.0, 2.5, INF];
    for device in all_devices() {
        let rt = frozen(device);
        let (a, b) = (rt.tensor([x.len(), 1], &x).unwrap(), rt.tensor([1, 1], &[1f32]).unwrap());
        let product = rt.job("matmul").arg("a", &a).arg("b", &b).arg("relu", true).call().unwrap();
        let exact = [f64::NAN, f64::NAN, 0.0, 0.0, 0.0, 2.5, f64::INFINITY];
        assert_near(&values(&product.tensor("c").unwrap()), &exact, 0.0, device);
    }
}

#[test]
fn a_weight_decay_of_zero_leaves_an_infinite_parameter_out_of_the_gradient() {
    for rt in frozen_on_each() {
        for (name, states) in [
            ("sgd", &["velocity"][..]),
            ("adam", &["m", "v"]),
            ("rmsprop", &["v"]),
            ("adagrad", &["v"]),
        ] {
            let [param, grad] = [[INF, -INF], [0.5, 2.0]].map(|it| rt.tensor([2], &it).unwrap());
            let states =
                Vec::from_iter(states.iter().map(|name| (name, rt.zeros::<f32>([2]).unwrap())));
            let job = rt.job(name).arg("param", &param).arg("grad", &grad).arg("lr", 0.1);
            let job = states.iter().fold(job, |job, (name, state)| job.arg(name, state));
            if name == "adam" { job.arg("step", 1) } else { job }.submit().unwrap();
            assert_eq!(param.read::<f32>().unwrap(), [INF, -INF], "{name}");
            assert!(
                states.iter().flat_map(|(_, state)| values(state)).all(f64::is_normal),
                "{name}"
            );
        }
    }
}

#[test]
fn an_index_past_the_table_fails_its_job_and_those_that_need_it_and_no_other() {
    for rt in frozen_on_each() {
        let table = rt.tensor([3, 1], &[1.0f32, 2.0, 3.0]).unwrap();
        // More than one submit has room to report on.
        let jobs = Vec::from_iter((0..200u32).map(|turn| {
            let all = rt.tensor([1001], &[&[9][..], &[0; 999], &[turn % 5]].concat()).unwrap();
            let (indices, out) = (all.rows(1..).unwrap(), rt.zeros::<f32>([1000, 1]).unwrap());
            let job =
                rt.job("gather").arg("table", &table).arg("indices", &indices).arg("out", &out);
            let job = job.submit().unwrap();
            rt.job("relu").arg("x", &out).arg("out", &out).submit().unwrap();
            (turn % 5, job, out)
        }));
        for (index, job, out) in jobs {
            if index < 3 {
                assert_eq!(out.read::<f32>().unwrap()[999], index as f32 + 1.0);
            } else {
                assert_eq!(job.wait().unwrap_err().kind(), ErrorKind::Call);
                assert_has(
                    &message(out.read::<f32>()),
                    &["gather", &format!("`indices` holds {index}"), "rows=3"],
                );
            }
        }
    }
}

#[test]
fn an_operation_of_a_users_can_have_its_indices_checked_too() {
    let toml = "[operation]\nname = 'pick'\nargs = [
          { name = 'at', access = 'read', type = 'i32', shape = ['n'], below = 'n' },
          { name = 'out', access = 'write', type = 'i32', shape = ['n'] },
        ]\n[elementwise]\nout = 'at'";
    for rt in frozen_on_each() {
        rt.register(KernelFile::from_text("pick.toml", toml)).unwrap();
        let pick = |at: [i32; 2]| {
            let at = rt.tensor([2], &at).unwrap();
            rt.job("pick").arg("at", &at).arg("out", &at).submit().unwrap().wait()
        };
        pick([1, 0]).unwrap();
        assert_has(&message(pick([1, -1])), &["`at` holds -1"]);
        let floats = KernelFile::from_text("pick.toml", &toml.replace("i32", "f32"));
        assert_has(&message(rt.replace(floats)), &["pick.toml:4", "`below`"]);
    }
}
