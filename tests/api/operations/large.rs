//! Built-in kernels serve any shape after a proof at small ones, so these tests run them at the
//! largest: past 65,535 workgroups, past 2²⁴ terms, and at the largest tensor.
//!
//! Inputs are positive and rise, since signed terms would hide a sum that stops growing.

use std::collections::HashMap;
use std::sync::{Mutex, OnceLock};
use std::time::Instant;

use fastrand::Rng;
use kernelyard::{
    Constraints, DType, DeviceKind, KernelDescriptor, Mode, Operation, Problem, Runtime, Tensor,
    Value, f16,
};
use kernelyard_core::kernel::CodeKind;
use rayon::prelude::*;

use super::case::{numbers, scalars};
use super::exact::{Given, element};
use crate::support::{gpus, is_picked, on, values};

/// Past the whole numbers of an f32, and past 65,535 workgroups of 256.
const LONG: usize = (1 << 24) + 3;

/// The most operations in a job, and the most terms that f64 loops add up for one output.
const MAX_FLOPS: f64 = 2e11;
const MAX_TERMS: f64 = 1e8;

/// Each argument starts this much further into the numbers than the one before.
const STAGGER: usize = 1001;
const ARGUMENTS: usize = 5;

/// The inputs that all jobs take views of, since making them is most of the work.
struct SharedInputs {
    rt: Runtime,
    bytes: usize,
    floats: OnceLock<Vec<f64>>,
    integers: OnceLock<Vec<f64>>,
    flags: OnceLock<Vec<f64>>,
    tensors: Mutex<HashMap<(DType, usize), Tensor>>,
}

impl SharedInputs {
    /// Numbers that an f16 holds exactly, or else an i8 or a bool.
    fn numbers(&self, dtype: DType, position: usize) -> &[f64] {
        let rising = |len: usize, number: fn(f64) -> f64| {
            let share = |at| (Rng::with_seed(at as u64).f64() + at as f64 / len as f64) / 2.0;
            (0..len + ARGUMENTS * STAGGER).into_par_iter().map(|at| number(share(at))).collect()
        };
        let all: &Vec<f64> = match dtype {
            DType::Bool => self.flags.get_or_init(|| rising(self.bytes, f64::round)),
            DType::I8 | DType::U8 => {
                self.integers.get_or_init(|| rising(self.bytes, |it| (99.0 * it).ceil()))
            }
            _ => self.floats.get_or_init(|| {
                rising(self.bytes / 2, |it| (256.0 + 1024.0 * it).floor() / 32_768.0)
            }),
        };
        &all[position * STAGGER..][..self.bytes / dtype.size()]
    }

    fn tensor(&self, dtype: DType, position: usize) -> Tensor {
        let numbers = self.numbers(dtype, position);
        let mut tensors = self.tensors.lock().unwrap();
        let tensor = tensors.entry((dtype, position)).or_insert_with(|| match dtype {
            DType::I8 => upload(&self.rt, numbers, |it| it as i8),
            DType::U8 => upload(&self.rt, numbers, |it| it as u8),
            DType::Bool => upload(&self.rt, numbers, |it| it != 0.0),
            DType::F16 => upload(&self.rt, numbers, f16::from_f64),
            _ => upload(&self.rt, numbers, |it| it as f32),
        });
        tensor.clone()
    }
}

fn upload<T: kernelyard::Element + Send>(
    rt: &Runtime,
    numbers: &[f64],
    cast: fn(f64) -> T,
) -> Tensor {
    let values: Vec<T> = numbers.par_iter().map(|&number| cast(number)).collect();
    rt.tensor([values.len()], &values).unwrap()
}

fn zeros(rt: &Runtime, dtype: DType, shape: &[usize]) -> Tensor {
    let tensor = match dtype {
        DType::F16 => rt.zeros::<f16>(shape),
        DType::I8 => rt.zeros::<i8>(shape),
        DType::I64 => rt.zeros::<i64>(shape),
        DType::I32 => rt.zeros::<i32>(shape),
        DType::U32 => rt.zeros::<u32>(shape),
        DType::Bool => rt.zeros::<bool>(shape),
        _ => rt.zeros::<f32>(shape),
    };
    tensor.unwrap()
}

/// A problem, with each tensor that a job of it must have.
struct ShapedProblem {
    problem: Problem,
    tensors: Vec<(String, DType, Vec<usize>)>,
}

impl ShapedProblem {
    /// The dimensions named in `long` get `length`, and the others `short`.
    fn new(
        operation: &std::sync::Arc<Operation>,
        dtype: DType,
        (long, length): (&[&str], usize),
        (short, taps): (usize, usize),
    ) -> Option<Self> {
        let size = |name: &str| match name {
            "k" if operation.name() == "matmul_quantized" => {
                if long.contains(&name) { length } else { short }.next_multiple_of(32)
            }
            _ if long.contains(&name) => length,
            "r" | "s" => taps,
            "kv_heads" | "pairs" => 1,
            _ => short,
        };
        let named = operation.variables().filter_map(|name| match name {
            "T" | "U" => Some((name, Value::from(dtype))),
            "kernel_h" | "kernel_w" => Some((name, short.min(2).into())),
            _ if operation.dimensions().iter().any(|it| it == name) => {
                Some((name, size(name).into()))
            }
            _ => None,
        });
        let problem = Problem::new(operation, named).ok()?;
        let needed = operation.tensors().iter().filter(|arg| !arg.is_optional()).map(|arg| {
            (arg.name.clone(), problem.dtype(arg), problem.shape(arg).unwrap().to_vec())
        });
        Some(Self { tensors: needed.collect(), problem })
    }

    fn fits(&self, bytes: usize) -> bool {
        let size = |dtype: &DType, shape: &[usize]| dtype.size() * shape.iter().product::<usize>();
        self.problem.flops() <= MAX_FLOPS
            && self.tensors.iter().all(|(_, dtype, shape)| size(dtype, shape) <= bytes)
    }
}

/// Each axis at [`LONG`]. With `is_thorough`, also each axis and each pair as long as they can be.
fn shapes(kernels: &[KernelDescriptor], bytes: usize, is_thorough: bool) -> Vec<ShapedProblem> {
    /// The kernels for tensor cores take only multiples of this.
    const ALIGNED: usize = 8;

    let operation = kernels[0].operation();
    let has_cuda_kernels = kernels.iter().any(|it| it.template().code_kind() == CodeKind::Cuda);
    let names = Vec::from_iter(operation.dimensions().iter().map(String::as_str));
    let dtypes = &operation.tensors()[0].dtypes;
    let narrowest = [DType::I8, DType::F16].into_iter().find(|it| dtypes[1..].contains(it));
    let mut shapes = Vec::new();
    for dtype in [dtypes[0]].into_iter().chain(if is_thorough { narrowest } else { None }) {
        let at = |long: &[&str], length, short| {
            ShapedProblem::new(operation, dtype, (long, length), (short, 1))
                .filter(|it| it.fits(bytes))
        };
        let longest = |long: &[&str], short| {
            let grow = |length: usize, bit: usize| {
                length + (usize::from(at(long, length + (1 << bit), short).is_some()) << bit)
            };
            let lowest_bit = if short == ALIGNED { ALIGNED.ilog2() as usize } else { 0 };
            at(long, (lowest_bit..32).rev().fold(0, grow), short)
        };
        for (index, &name) in names.iter().enumerate() {
            shapes.extend([3, 1].into_iter().find_map(|short| at(&[name], LONG, short)));
            if is_thorough {
                shapes.extend(at(&[name], 1 << 20, 4));
                // One workgroup would take a minute over such a sum of bytes.
                if (dtype, name) != (DType::I8, "k") {
                    shapes.extend(longest(&[name], 1));
                }
                shapes.extend(names[..index].iter().flat_map(|&other| longest(&[name, other], 3)));
                if dtype == DType::F16 && has_cuda_kernels {
                    shapes.extend(longest(&[name], ALIGNED));
                    let others = names[..index].iter();
                    shapes.extend(others.flat_map(|&other| longest(&[name, other], ALIGNED)));
                }
            }
        }
    }
    if kernels.iter().any(|it| it.name() == "winograd") {
        // The longest sum that it takes.
        shapes.extend(ShapedProblem::new(operation, dtypes[0], (&["c"], 4096), (7, 3)));
    }
    shapes
}

/// Runs some variants of each kernel that accepts a problem. Returns the kernel of each run, and
/// whether its result was right.
fn run(
    shared: &SharedInputs,
    sized: &ShapedProblem,
    kernels: &[KernelDescriptor],
) -> Vec<(String, bool)> {
    let (ShapedProblem { problem, tensors }, rt) = (sized, &shared.rt);
    let (operation, mut numbers) = (problem.operation(), numbers(problem, 1));
    let size = |name: &str| numbers.get(name).copied().unwrap_or(1.0);
    let terms = match operation.name() {
        "conv2d" | "conv2d_nhwc" => size("c") * size("r") * size("s"),
        "attention" => 4.0 * size("keys") * size("dim"),
        "cumsum" | "top_k" => 4.0 * size("cols"),
        "scatter_add" | "index_add" => size("n"),
        name if name.contains("norm") || name.ends_with("max") || name.ends_with("_rows") => {
            size("cols")
        }
        _ => size("k") * size("capacity") * size("dim").powi(2),
    };
    let limit = size(if operation.name() == "scatter_add" { "cols" } else { "rows" }) as usize;
    let past = size("capacity") - size("tokens");
    if operation.name() == "causal_attention" {
        numbers.insert("past".into(), past);
    }

    let len = |shape: &[usize]| shape.iter().product::<usize>();
    let indices = tensors.iter().find(|(name, ..)| name == "indices");
    let indices = (0..indices.map_or(0, |(.., shape)| len(shape))).into_par_iter();
    let indices: Vec<f64> = indices.map(|at| (limit - 1 - at * 7919 % limit) as f64).collect();
    let mut given = Given { tensors: HashMap::new(), numbers };
    given.tensors.extend(operation.tensors().iter().map(|arg| (arg.name.clone(), &[][..])));
    let mut inputs = HashMap::new();
    for (position, (name, dtype, shape)) in tensors.iter().enumerate() {
        if operation.tensor(name).unwrap().1.access.reads() {
            let (numbers, tensor) = match name.as_str() {
                "indices" => (&indices[..], upload(rt, &indices, |it| it as u32)),
                _ => (shared.numbers(*dtype, position), shared.tensor(*dtype, position)),
            };
            given.tensors.insert(name.clone(), &numbers[..len(shape)]);
            inputs.insert(name, tensor.rows(..len(shape)).unwrap().reshape(shape).unwrap());
        }
    }

    let (mut results, mut exact) = (Vec::new(), None);
    let outputs = tensors.iter().filter(|it| operation.tensor(&it.0).unwrap().1.access.writes());
    let samples = (MAX_TERMS / terms).clamp(2.0, 48.0) as usize;
    let sample = || -> Vec<(&String, usize, f64)> {
        let places = outputs.clone().flat_map(|(name, _, shape)| {
            let (last, count) = (len(shape) - 1, samples.min(len(shape)));
            (0..count).map(move |at| (name, last - last * at / (count - 1).max(1)))
        });
        let places = Vec::from_iter(places).into_par_iter();
        places.map(|(name, at)| (name, at, element(operation.name(), &given, name, at))).collect()
    };
    for (kernel, pin) in
        kernels.iter().flat_map(|it| pins(rt, it, problem).map(move |pin| (it, pin)))
    {
        let started = Instant::now();
        let (mut job, mut written) = (rt.job(operation.name()).constrain(&pin), HashMap::new());
        for (name, dtype, shape) in outputs.clone() {
            let output = zeros(rt, *dtype, shape);
            if let Some(input) = inputs.get(name) {
                rt.job("copy").arg("x", input).arg("out", &output).submit().unwrap();
            }
            written.insert(name, output);
        }
        for (name, ..) in tensors {
            job = job.arg(name, written.get(name).unwrap_or_else(|| &inputs[name]));
        }
        for (name, value) in scalars(problem, &given.numbers) {
            job = job.arg(name, value);
        }
        for (name, value) in problem.values().filter(|(name, _)| name.starts_with("kernel_")) {
            job = job.arg(name, value.clone());
        }
        let fault = match job.submit().and_then(|job| job.wait()) {
            Err(error) => Some(error.to_string()),
            Ok(report) => {
                exact.get_or_insert_with(&sample).par_iter().find_map_first(|&(name, at, exact)| {
                    let flat = written[name].reshape([len(written[name].shape())]).unwrap();
                    let got = values(&flat.rows(at..=at).unwrap())[0];
                    let by = &report.selection().chosen;
                    (!is_right(operation.name(), flat.dtype(), got, exact))
                        .then(|| format!("by {by}, {name}[{at}] is {got}, not {exact}"))
                })
            }
        };
        let outcome = fault.as_deref().unwrap_or("right");
        println!("{} on {problem}, in {:.1?}: {outcome}", kernel.name(), started.elapsed());
        results.push((kernel.template().to_string(), fault.is_none()));
    }
    results
}

/// Pins for two variants that accept a problem: the first that is found, and a random one.
fn pins(
    rt: &Runtime,
    kernel: &KernelDescriptor,
    problem: &Problem,
) -> impl Iterator<Item = Constraints> + use<> {
    let (template, mut random) = (kernel.template(), Rng::with_seed(problem.bytes()));
    let device = rt.devices().iter().find(|device| device.target == template.target()).unwrap();
    let variants = (0..200).map(|turn| {
        Vec::from_iter(template.parameters().iter().map(|parameter| {
            let index = if turn == 0 { 0 } else { random.usize(..parameter.values.len()) };
            (parameter.name.as_str(), parameter.values[index].clone())
        }))
    });
    let algorithms = template.algorithms(problem, device).into_iter();
    let algorithms = algorithms.map(|name| vec![("algorithm", name.into())]).rev().take(1);
    let variants = algorithms.chain(variants);
    let valid = variants.filter(|values| template.instantiate(problem, device, values).is_ok());
    let pins =
        valid.take(if template.variants() > 1 || template.library().is_some() { 2 } else { 1 });
    let pin =
        |values: Vec<_>| Constraints::new().devices([&*device.name]).pin(kernel.name(), &values);
    Vec::from_iter(pins.map(pin)).into_iter()
}

/// To the tolerances that the manual gives.
fn is_right(operation: &str, dtype: DType, got: f64, exact: f64) -> bool {
    let size = exact.abs().max(match operation {
        "layer_norm" | "correlation" | "correlation_rows" => 0.5,
        "sgd" | "adam" | "adamw" | "rmsprop" | "adagrad" => 0.5,
        "rope" | "log_softmax" => 0.01,
        _ => 0.0,
    });
    match dtype {
        // The correlation of a single pair is 0/0.
        _ if exact.is_nan() => got.is_nan(),
        DType::F32 if operation.contains("matmul") => (got - exact).abs() <= 3e-4 * size,
        DType::F32 => (got - exact).abs() <= 1e-4 * size,
        DType::F16 => (got - exact).abs() <= 1e-2 * size + 1e-7 || exact.abs() > 65_000.0,
        _ => got as i64 as u32 == exact as i64 as u32,
    }
}

/// Tests the last device's kernels, for the operations that are wanted.
fn test(devices: &[&str], is_thorough: bool, is_wanted: fn(&str) -> bool) {
    let rt = on("cpu").devices(devices.iter().copied()).mode(Mode::Frozen).build().unwrap();
    let device = rt.devices().last().unwrap().clone();
    assert!(
        device.kind != DeviceKind::SoftwareGpu,
        "this needs real GPUs: name them in KERNELYARD_DEVICES"
    );
    let bytes = if is_thorough { device.limits.max_tensor_bytes.min(1 << 31) } else { 130 << 20 };
    let mut kernels = rt.kernels().target(device.target).list();
    kernels.retain(|kernel| {
        let features = kernel.template().features();
        is_wanted(kernel.operation().name())
            && kernel.template().reduced_precision().is_none()
            && device.accepts(kernel.template().code_kind())
            && features.iter().all(|it| device.features.contains(it))
    });
    let (floats, integers, flags, tensors) = Default::default();
    let shared =
        SharedInputs { rt, bytes: bytes as usize / 16 * 16, floats, integers, flags, tensors };
    let operations = kernels.chunk_by(|a, b| a.operation().name() == b.operation().name());
    let cases = Mutex::new(operations.flat_map(|kernels| {
        shapes(kernels, shared.bytes, is_thorough).into_iter().map(move |it| (it, kernels))
    }));
    let work = || {
        let mut results = Vec::new();
        while let Some((shape, kernels)) = { cases.lock().unwrap().next() } {
            results.extend(run(&shared, &shape, kernels));
        }
        results
    };
    let results = std::thread::scope(|scope| {
        let threads =
            Vec::from_iter((0..if is_thorough { 5 } else { 1 }).map(|_| scope.spawn(work)));
        Vec::from_iter(threads.into_iter().flat_map(|thread| thread.join().unwrap()))
    });
    assert_eq!(results.iter().filter(|(_, is_right)| !is_right).count(), 0);
    // A library may not be installed.
    kernels.retain(|kernel| kernel.template().library().is_none());
    for kernel in kernels.iter().map(|it| it.template().to_string()) {
        assert!(results.iter().any(|(ran, _)| *ran == kernel), "{kernel} took no shape");
    }
}

#[test]
fn the_cpus_sums_are_right_past_the_whole_numbers_of_an_f32() {
    test(&["cpu"], false, |name| {
        ["sum", "argmax", "correlation", "softmax", "layer_norm", "matmul", "conv2d"]
            .contains(&name)
            || ["causal_attention", "cumsum", "avg_pool2d"].contains(&name)
    });
}

#[test]
#[ignore = "it needs a real GPU with 64 GiB, and as much on the host"]
fn each_shader_is_right_at_the_largest_sizes() {
    for gpu in gpus() {
        test(&["cpu", gpu], true, is_picked);
    }
}
