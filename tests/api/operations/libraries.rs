//! Vendors' libraries against f64 loops. These need a CUDA device that has them installed. The logic
//! around the libraries is tested without one, in crates/native.

use std::collections::BTreeSet;
use std::io::Write;
use std::time::{Duration, Instant};

use fastrand::Rng;
use kernelyard::{Constraints, DType, KernelDescriptor, Problem, Runtime, Standing, Value};
use rayon::prelude::*;

use super::case::Case;
use crate::support::{frozen, native_devices, on};

/// The devices on which this library loads.
fn devices_with(library: &str) -> Vec<&'static str> {
    let has = |device: &&str| {
        let found = frozen(device).devices()[0].libraries();
        for error in found.iter().filter_map(|it| it.as_ref().err()) {
            // Unlike `eprintln!`, this is shown for a test that passes.
            let _ = writeln!(std::io::stderr(), "Not all is run on {device}: {error}");
        }
        found.iter().flatten().any(|name| name.starts_with(library))
    };
    native_devices().into_iter().filter(has).collect()
}

fn types(rt: &Runtime, operation: &str) -> Vec<DType> {
    rt.operation(operation).unwrap().tensors()[0].dtypes.clone()
}

fn problem(rt: &Runtime, operation: &str, dtype: DType, sizes: &[(&str, usize)]) -> Problem {
    let operation = rt.operation(operation).unwrap();
    let values = sizes.iter().map(|&(name, size)| (name, Value::from(size)));
    let values = values.chain([("T", dtype.into())]);
    let known = values.filter(|(name, _)| operation.variables().any(|own| own == *name));
    Problem::new(&operation, known).unwrap()
}

/// Products in every layout and with every epilogue. The odd draws suit tensor cores.
fn product(rt: &Runtime, operation: &str, dtype: DType, turn: usize) -> Problem {
    let mut random = Rng::with_seed(turn as u64);
    let sizes = [[1, 3, 127, 129, 1000, 37], [16, 32, 64, 272, 1024, 4096]][turn % 2];
    let [m, n, k] = [5, 5, 6].map(|choices| sizes[random.usize(..choices)]);
    let [a_t, b_t, has_bias, has_residual] = [(); 4].map(|()| random.usize(..2));
    let [relu, gelu] = [1, 2].map(|kind| usize::from(turn / 2 % 4 == kind));
    let sizes = [("m", m), ("n", n), ("k", k), ("batch", random.usize(1..4))];
    let flags = [("a_t", a_t), ("b_t", b_t), ("relu", relu), ("gelu", gelu)];
    let given = [("has_bias", has_bias), ("has_residual", has_residual)];
    problem(rt, operation, dtype, &[&sizes[..], &flags, &given].concat())
}

fn convolution(rt: &Runtime, dtype: DType, turn: usize) -> Problem {
    let mut random = Rng::with_seed(turn as u64);
    let mut draw = |choices: &[usize]| choices[random.usize(..choices.len())];
    let groups = [1, 1, 2, 8][turn % 4];
    let sizes = [
        ("n", draw(&[1, 2, 5])),
        ("c", groups * draw(&[1, 3, 8, 32])),
        ("k", groups * draw(&[1, 5, 16, 64])),
        ("h", draw(&[9, 14, 33])),
        ("w", draw(&[11, 16, 28])),
        ("r", draw(&[1, 3, 3, 5])),
        ("s", draw(&[1, 2, 3, 3])),
        ("stride_h", draw(&[1, 1, 2])),
        ("stride_w", draw(&[1, 1, 3])),
        ("pad_h", draw(&[0, 1, 4])),
        ("pad_w", draw(&[0, 1, 2])),
        ("dilation_h", draw(&[1, 1, 2])),
        ("dilation_w", draw(&[1, 1, 2])),
        ("groups", groups),
        ("has_bias", draw(&[0, 1])),
    ];
    problem(rt, ["conv2d", "conv2d_nhwc"][turn % 3 % 2], dtype, &sizes)
}

fn library_kernels(rt: &Runtime, problem: &Problem) -> Vec<KernelDescriptor> {
    let mut kernels = rt.kernels().list();
    kernels.retain(|kernel| {
        kernel.operation().name() == problem.operation().name()
            && kernel.template().library().is_some()
            && kernel.template().reduced_precision().is_none()
    });
    kernels
}

/// Checks a first job, and returns whether a library's default served it.
fn check_first_job(rt: &Runtime, problem: &Problem) -> bool {
    let chosen = rt.explain(problem).unwrap().chosen;
    println!("{problem}: {chosen}");
    Case::new(rt, problem.clone(), 1).check();
    check_with_nan(rt, problem.clone());
    let is_library = library_kernels(rt, problem).iter().any(|it| it.name() == chosen.kernel);
    is_library && chosen.standing == Standing::Reference
}

/// Checks each suggested algorithm that passes its proof, and returns how many did.
fn check_algorithms(rt: &Runtime, problem: &Problem, most: usize) -> usize {
    let mut proven = 0;
    for kernel in library_kernels(rt, problem) {
        for name in kernel.template().algorithms(problem, &rt.devices()[0]).iter().take(most) {
            proven += usize::from(check_pinned(rt, problem, kernel.name(), name));
        }
    }
    proven
}

/// Checks one algorithm, unless it does not apply or fails its proof. Returns whether it ran.
fn check_pinned(rt: &Runtime, problem: &Problem, kernel: &str, algorithm: &str) -> bool {
    let pin = Constraints::new().pin(kernel, &[("algorithm", algorithm.into())]);
    let pinned = problem.clone().constrained(&pin);
    if let Err(error) = rt.explain(&pinned) {
        let message = error.to_string();
        let why = message.lines().find(|line| line.contains(&format!("`{kernel}` on")));
        println!("{problem}: {algorithm}: {}", why.unwrap_or(&message));
        return false;
    }
    check_with_nan(rt, pinned);
    true
}

/// Checks a job whose first operand starts with a NaN, or with -1 if it is of integers.
fn check_with_nan(rt: &Runtime, problem: Problem) {
    let name = problem.operation().tensors()[0].name.clone();
    let case = Case::new(rt, problem, 2);
    let tensor = case.data.tensor(&name).unwrap();
    let mut bytes = tensor.read_bytes().unwrap();
    bytes[..tensor.dtype().size()].fill(0xff);
    tensor.write_bytes(&bytes).unwrap();
    case.check();
}

#[test]
fn cublaslt_serves_the_first_job_of_every_float_product_and_matches_f64() {
    for rt in devices_with("cuBLASLt").into_iter().map(frozen) {
        for operation in ["matmul", "batched_matmul"] {
            for dtype in types(&rt, operation) {
                let problems = (0..32).map(|turn| product(&rt, operation, dtype, turn));
                let served = problems.filter(|problem| check_first_job(&rt, problem)).count();
                assert_eq!(served, 32, "{operation} in {dtype}");
            }
        }
    }
}

#[test]
fn cublaslt_serves_the_products_of_bytes_that_it_can_and_a_shader_the_rest() {
    for rt in devices_with("cuBLASLt").into_iter().map(frozen) {
        let problems = (0..32).map(|turn| product(&rt, "matmul_i8", DType::I8, turn));
        assert!(problems.filter(|problem| check_first_job(&rt, problem)).count() >= 4);
    }
}

#[test]
fn cudnn_serves_the_first_job_of_a_convolution_and_matches_f64() {
    for rt in devices_with("cuDNN").into_iter().map(frozen) {
        for dtype in types(&rt, "conv2d") {
            let problems = (0..36).map(|turn| convolution(&rt, dtype, turn));
            let served = problems.filter(|problem| check_first_job(&rt, problem)).count();
            assert!(served > 24, "it served only {served} in {dtype}");
        }
    }
}

fn attention(rt: &Runtime, dtype: DType, turn: usize) -> Problem {
    let [batch, heads, kv_heads, length] =
        [[2, 6, 2, 333], [1, 3, 3, 1100], [3, 4, 1, 517], [5, 2, 2, 7]][turn / 2 % 4];
    let dim = [64, 64, 128, 128, 32, 40, 80, 96, 120, 72][turn];
    let sizes = [("batch", batch), ("heads", heads), ("kv_heads", kv_heads), ("dim", dim)];
    let rest = [("queries", length), ("keys", length), ("causal", (turn + 1) % 2)];
    problem(rt, "attention", dtype, &[&sizes[..], &rest].concat())
}

#[test]
fn cudnns_attention_matches_f64_and_no_first_job_waits_for_its_compile() {
    for rt in devices_with("cuDNN").into_iter().map(frozen) {
        for turn in 0..10 {
            let problem = attention(&rt, [DType::F16, DType::BF16, DType::BF16][turn % 3], turn);
            assert_ne!(rt.explain(&problem).unwrap().chosen.kernel, "cudnn");
            let only = Constraints::new().kernels(["cudnn"]);
            assert!(check_first_job(&rt, &problem.constrained(&only)));
        }
    }
}

#[test]
fn cudnns_attention_ignores_hidden_values_and_takes_any_scale() {
    for rt in devices_with("cuDNN").into_iter().map(frozen) {
        let only = Constraints::new().kernels(["cudnn"]);
        let problem = attention(&rt, DType::F16, 0).constrained(&only);
        let case = || Case::new(&rt, problem.clone(), 1);
        // Only the last queries of some heads see these.
        let spoil = |wild| move |at, x| if at / 64 % 666 == 300 && at % 3 == 0 { wild } else { x };
        for name in ["k", "v"] {
            case().with(name, spoil(f32::NAN)).check();
        }
        case().with("v", spoil(f32::INFINITY)).check();
        let unmasked = attention(&rt, DType::F16, 1).constrained(&only);
        for scale in [-0.75, 0.0, 0.01, 1e12] {
            case().with_scalar("scale", scale).check();
            Case::new(&rt, unmasked.clone(), 1).with_scalar("scale", scale).check();
        }
    }
}

#[test]
fn tf32_serves_only_where_a_constraint_allows_it() {
    for rt in devices_with("cuDNN").into_iter().map(frozen) {
        let allowed = Constraints::new().reduced_precision();
        let products = ["matmul", "batched_matmul"].into_iter().flat_map(|operation| {
            [1, 3, 5, 7].map(|turn| product(&rt, operation, DType::F32, turn))
        });
        for problem in products.chain((0..4).map(|turn| convolution(&rt, DType::F32, turn))) {
            let is_tf32 = |problem: Problem| {
                Case::new(&rt, problem.clone(), 1).check();
                rt.explain(&problem).unwrap().chosen.kernel.ends_with("tf32")
            };
            assert!(is_tf32(problem.clone().constrained(&allowed)), "{problem}");
            assert!(!is_tf32(problem.clone().constrained(&allowed.clone().precision(DType::F32))));
            assert!(!is_tf32(problem));
        }
        let problem = problem(&rt, "matmul", DType::F32, &[("m", 512), ("n", 272), ("k", 1024)]);
        let kernels = rt.kernels().named("matmul").list();
        let template = kernels.iter().find(|it| it.name() == "cublaslt_tf32").unwrap().template();
        let name = template.algorithms(&problem, &rt.devices()[0]).remove(0);
        let pin = allowed.pin("cublaslt_tf32", &[("algorithm", name.into())]);
        Case::new(&rt, problem.constrained(&pin), 1).check();
    }
}

#[test]
fn cublaslts_other_algorithms_are_proven_by_name_and_match_f64() {
    for rt in devices_with("cuBLASLt").into_iter().map(frozen) {
        for dtype in types(&rt, "matmul") {
            let problems = (0..8).map(|turn| product(&rt, "matmul", dtype, turn));
            assert!(problems.map(|it| check_algorithms(&rt, &it, 3)).sum::<usize>() >= 12);
        }
        let sizes = [("m", 48), ("n", 272), ("k", 1024), ("b_t", 1)];
        assert!(check_algorithms(&rt, &problem(&rt, "matmul_i8", DType::I8, &sizes), 3) > 0);
    }
}

#[test]
fn cudnns_other_algorithms_are_proven_by_name_and_match_f64() {
    for rt in devices_with("cuDNN").into_iter().map(frozen) {
        for dtype in types(&rt, "conv2d") {
            let sizes = [("n", 2), ("c", 32), ("h", 14), ("w", 16), ("k", 48), ("r", 3), ("s", 3)];
            let sizes = [&sizes[..], &[("pad_h", 1), ("pad_w", 1)]].concat();
            let problems = [problem(&rt, "conv2d", dtype, &sizes), convolution(&rt, dtype, 1)];
            assert!(problems.iter().map(|it| check_algorithms(&rt, it, 6)).sum::<usize>() >= 3);
        }
    }
}

/// A winner goes on to serve other shapes, for which the library never suggested it.
#[test]
fn an_algorithm_is_right_at_each_other_shape_that_the_library_lets_it_take() {
    const PRODUCTS: [[usize; 3]; 9] = [
        [1, 512, 2048],
        [16, 64, 16_384],
        [1024, 1024, 256],
        [129, 127, 37],
        [3, 1, 1],
        [1_000_000, 8, 8],
        [8, 1_000_000, 8],
        [700_001, 3, 5],
        [3, 700_001, 5],
    ];
    /// Images, channels, a side, and filters.
    const CONVOLUTIONS: [[usize; 4]; 5] =
        [[2, 64, 14, 64], [1, 3, 57, 17], [1, 1, 3, 1], [70_000, 8, 4, 8], [1, 8, 1100, 8]];

    let check = |rt: &Runtime, kernel: &str, problems: &[Problem]| {
        let all = library_kernels(rt, &problems[0]);
        let template = all.iter().find(|it| it.name() == kernel).unwrap().template();
        let suggested = problems[..3].iter().map(|it| template.algorithms(it, &rt.devices()[0]));
        let names = BTreeSet::from_iter(suggested.flat_map(|names| names.into_iter().take(2)));
        let pairs = names.iter().flat_map(|name| problems.iter().map(move |it| (name, it)));
        let pairs = Vec::from_iter(pairs).into_par_iter();
        let ran = pairs.filter(|(name, problem)| check_pinned(rt, problem, kernel, name)).count();
        assert!(ran > names.len(), "only {ran} ran");
    };
    for dtype in [DType::F32, DType::F16] {
        for rt in devices_with("cuBLASLt").into_iter().map(frozen) {
            let product = |[m, n, k]: [usize; 3]| {
                problem(
                    &rt,
                    "matmul",
                    dtype,
                    &[("m", m), ("n", n), ("k", k), ("b_t", 1), ("has_bias", 1)],
                )
            };
            check(&rt, "cublaslt", &PRODUCTS.map(product));
        }
        for rt in devices_with("cuDNN").into_iter().map(frozen) {
            let convolution = |[n, c, side, k]: [usize; 4]| {
                let sizes =
                    [("n", n), ("c", c), ("h", side), ("w", side), ("k", k), ("r", 3), ("s", 3)];
                problem(&rt, "conv2d", dtype, &sizes)
            };
            check(&rt, "cudnn", &CONVOLUTIONS.map(convolution));
        }
    }
}

#[test]
fn a_product_takes_views_at_any_offset_and_may_overwrite_its_residual() {
    const SIDE: usize = 40;
    for rt in devices_with("cuBLASLt").into_iter().map(frozen) {
        let whole = Vec::from_iter((0..4 * SIDE * SIDE).map(|at| (at * at % 13) as f32 - 6.0));
        let starts = [1, 3 + SIDE * SIDE, 6 + 2 * SIDE * SIDE];
        let tensor = rt.tensor([whole.len()], &whole).unwrap();
        let [a, b, c] = starts.map(|start| {
            tensor.rows(start..start + SIDE * SIDE).unwrap().reshape([SIDE, SIDE]).unwrap()
        });
        let job = rt.job("matmul").arg("a", &a).arg("b", &b).arg("residual", &c).arg("c", &c);
        assert_eq!(job.submit().unwrap().wait().unwrap().selection().chosen.kernel, "cublaslt");

        let mut wanted = whole.clone();
        for (row, col) in (0..SIDE * SIDE).map(|at| (at / SIDE, at % SIDE)) {
            let term = |k| whole[starts[0] + row * SIDE + k] * whole[starts[1] + k * SIDE + col];
            wanted[starts[2] + row * SIDE + col] += (0..SIDE).map(term).sum::<f32>();
        }
        assert_eq!(tensor.read::<f32>().unwrap(), wanted);
    }
}

#[test]
fn tuning_times_several_of_a_librarys_algorithms() {
    for device in devices_with("cuDNN") {
        let rt = on(device).build().unwrap();
        let product = [("m", 512), ("n", 16), ("k", 4096)];
        let convolution =
            [("n", 4), ("c", 64), ("h", 56), ("w", 56), ("k", 64), ("r", 3), ("s", 3)];
        for (operation, kernel, sizes) in
            [("matmul", "cublaslt", &product[..]), ("conv2d", "cudnn", &convolution)]
        {
            let only = Constraints::new().kernels([kernel]);
            let problem = problem(&rt, operation, DType::F16, sizes).constrained(&only);
            let started = Instant::now();
            let selection =
                rt.tune(&problem, |_| started.elapsed() < Duration::from_secs(15)).unwrap();
            println!("{selection}");
            let timed =
                selection.alternatives.iter().filter(|it| it.kernel == kernel && it.samples > 0);
            assert!(timed.count() >= 2, "{selection}");
            Case::new(&rt, problem, 4).check();
        }
    }
}
