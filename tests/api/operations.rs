//! The built-in operations against f64 loops: as they first serve, and variant by variant.

use kernelyard::{KernelDescriptor, KernelFile, Problem, Runtime, Target, Value};

use crate::support::{DEVICES, frozen, signed};

const AWKWARD: [usize; 5] = [1, 3, 127, 129, 1000];

/// Variants of each shader template that are checked. `KERNELYARD_VARIANTS` asks for more.
const VARIANTS: usize = 24;

#[derive(Debug, Clone, Copy)]
enum Case {
    Matmul { m: usize, n: usize, k: usize, a_t: bool, b_t: bool },
    Add { n: usize },
    Softmax { rows: usize, cols: usize },
}

impl Case {
    /// A case whose sizes are awkward, or else aligned as the wide paths need.
    fn random(operation: &str, random: &mut fastrand::Rng) -> Self {
        let (a_t, b_t) = (random.bool(), random.bool());
        let mut size = || *random.choice(&[1, 3, 127, 129, 1000, 4, 128, 260]).unwrap();
        match operation {
            "matmul" => Self::Matmul { m: size(), n: size(), k: size(), a_t, b_t },
            "add" => Self::Add { n: size() * size() },
            _ => Self::Softmax { rows: size(), cols: size() },
        }
    }

    fn values(self) -> Vec<(&'static str, Value)> {
        match self {
            Self::Matmul { m, n, k, a_t, b_t } => {
                vec![
                    ("m", m.into()),
                    ("n", n.into()),
                    ("k", k.into()),
                    ("a_t", a_t.into()),
                    ("b_t", b_t.into()),
                ]
            }
            Self::Add { n } => vec![("n", n.into())],
            Self::Softmax { rows, cols } => vec![("rows", rows.into()), ("cols", cols.into())],
        }
    }

    /// The inputs, the exact output, and the size that an error is relative to at least.
    fn data(self) -> (Vec<Vec<f32>>, Vec<f64>, f64) {
        match self {
            Self::Matmul { m, n, k, a_t, b_t } => {
                let (a, b) = (signed(m * k, 1), signed(k * n, 2));
                let a_at = |i, p| f64::from(a[if a_t { p * m + i } else { i * k + p }]);
                let b_at = |p, j| f64::from(b[if b_t { j * k + p } else { p * n + j }]);
                let c =
                    (0..m * n).map(|at| (0..k).map(|p| a_at(at / n, p) * b_at(p, at % n)).sum());
                let c = c.collect();
                (vec![a, b], c, (k as f64).sqrt())
            }
            Self::Add { n } => {
                let (a, b) = (signed(n, 3), signed(n, 4));
                let sum = a.iter().zip(&b).map(|(&a, &b)| f64::from(a) + f64::from(b)).collect();
                (vec![a, b], sum, 0.0)
            }
            Self::Softmax { rows, cols } => {
                // Far enough from zero that exp overflows unless the maximum is taken off.
                let mut x: Vec<f32> =
                    signed(rows * cols, 5).iter().map(|v| 200.0 + 8.0 * v).collect();
                // Every other row is masked up to its middle, as in attention.
                for row in x.chunks_mut(cols.max(1)).step_by(2) {
                    row[..cols / 2].fill(f32::NEG_INFINITY);
                }
                let out = x.chunks(cols.max(1)).flat_map(|row| {
                    let sum: f64 = row.iter().map(|&v| f64::from(v).exp()).sum();
                    row.iter().map(move |&v| f64::from(v).exp() / sum)
                });
                let out = out.collect();
                (vec![x], out, 1e-30)
            }
        }
    }

    /// Runs `operation`, which has this case's signature, into a tensor full of NaN.
    fn check(self, rt: &Runtime, operation: &str) {
        let signature = rt.operation(operation).unwrap();
        let problem = Problem::new(&signature, self.values()).unwrap();
        let (mut contents, exact, floor) = self.data();
        contents.push(vec![f32::NAN; exact.len()]);
        let shapes = rt.seeded_job(&problem, 0).unwrap();
        let args = signature.tensors().iter().zip(&contents);
        let tensors: Vec<_> = args
            .map(|(arg, values)| {
                (&arg.name, rt.tensor(shapes.tensor(&arg.name).unwrap().shape(), values).unwrap())
            })
            .collect();
        let mut job =
            tensors.iter().fold(rt.job(operation), |job, (name, tensor)| job.arg(name, tensor));
        if let Self::Matmul { a_t, b_t, .. } = self {
            job = job.arg("a_t", a_t).arg("b_t", b_t);
        }
        let report = job.submit().unwrap().wait().unwrap();

        let got: Vec<f32> = tensors.last().unwrap().1.read().unwrap();
        assert_eq!(got.len(), exact.len());
        // Rounding adds up over a sum of millions of terms.
        let tolerance =
            if matches!(self, Self::Softmax { cols: 1_000_000.., .. }) { 1e-4 } else { 1e-5 };
        for (index, (&got, &exact)) in got.iter().zip(&exact).enumerate() {
            let close = (f64::from(got) - exact).abs() <= tolerance * exact.abs().max(floor);
            assert!(close, "{self:?} by {}: [{index}] is {got}, not {exact}", report.selection());
        }
    }
}

#[test]
fn matmul_matches_f64_at_awkward_sizes() {
    for rt in DEVICES.map(frozen) {
        let mut layouts =
            [(false, false), (false, true), (true, false), (true, true)].into_iter().cycle();
        for (m, n, k) in AWKWARD
            .iter()
            .flat_map(|&m| AWKWARD.iter().flat_map(move |&n| AWKWARD.map(|k| (m, n, k))))
        {
            let (a_t, b_t) = layouts.next().unwrap();
            Case::Matmul { m, n, k, a_t, b_t }.check(&rt, "matmul");
        }
    }
}

#[test]
fn add_and_softmax_match_f64_at_awkward_sizes() {
    for rt in DEVICES.map(frozen) {
        for (rows, cols) in AWKWARD.iter().flat_map(|&rows| AWKWARD.map(|cols| (rows, cols))) {
            Case::Add { n: rows * cols }.check(&rt, "add");
            Case::Softmax { rows, cols }.check(&rt, "softmax");
        }
    }
}

#[test]
fn more_workgroups_than_one_axis_takes_are_all_launched() {
    let rt = frozen("gpu");
    Case::Add { n: 65_537 * 256 + 3 }.check(&rt, "add");
    Case::Softmax { rows: 65_537, cols: 3 }.check(&rt, "softmax");
    Case::Matmul { m: 32_769 * 64 + 1, n: 1, k: 1, a_t: false, b_t: false }.check(&rt, "matmul");
}

#[test]
fn empty_tensors_work_and_an_empty_sum_is_zero() {
    for rt in DEVICES.map(frozen) {
        for (m, n, k) in [(0, 3, 5), (3, 0, 5), (3, 5, 0), (0, 0, 0)] {
            Case::Matmul { m, n, k, a_t: false, b_t: true }.check(&rt, "matmul");
        }
        Case::Add { n: 0 }.check(&rt, "add");
        Case::Softmax { rows: 0, cols: 3 }.check(&rt, "softmax");
        Case::Softmax { rows: 3, cols: 0 }.check(&rt, "softmax");
    }
}

/// The software driver silently ends long loops. Up to the limit that the kernels declare they
/// must be right, and past it they must refuse.
#[test]
fn a_long_sum_is_right_or_refused_but_never_cut_short() {
    let rt = frozen("gpu");
    let signature = |name| rt.operation(name).unwrap();
    let long = [55_000, 56_000, 500_000]
        .map(|k| ("matmul", Case::Matmul { m: 1, n: 2, k, a_t: false, b_t: false }));
    let wide = [5_500_000, 6_000_000].map(|cols| ("softmax", Case::Softmax { rows: 1, cols }));
    for (name, case) in long.into_iter().chain(wide) {
        match rt.explain(&Problem::new(&signature(name), case.values()).unwrap()) {
            Ok(_) => case.check(&rt, name),
            Err(error) => {
                assert!(error.to_string().contains("max_loop_iterations = 65535"), "{error}")
            }
        }
    }
}

#[test]
fn a_sample_of_every_shaders_variants_matches_f64() {
    let rt = frozen("gpu");
    let variants =
        std::env::var("KERNELYARD_VARIANTS").map_or(VARIANTS, |count| count.parse().unwrap());
    let mut random = fastrand::Rng::with_seed(7);
    let mut templates = rt.kernels().target(Target::Gpu).list();
    templates.retain(|kernel| !kernel.is_reference());
    assert_eq!(templates.len(), 3);

    for kernel in &templates {
        for variant in 0..variants {
            let (case, parameters) = loop {
                let case = Case::random(kernel.operation().name(), &mut random);
                let problem = Problem::new(kernel.operation(), case.values()).unwrap();
                // The first variant is the defaults.
                let pick = |(name, values): (_, Vec<Value>)| {
                    (name, values[random.usize(..values.len()) * variant.min(1)].clone())
                };
                let all = kernel.template().parameters().iter();
                let parameters: Vec<_> = all
                    .map(|tuned| (tuned.name.as_str(), tuned.values.clone()))
                    .map(pick)
                    .collect();
                match kernel.template().instantiate(&problem, &rt.devices()[0], &parameters) {
                    Ok(_) => break (case, parameters),
                    Err(error) => assert!(error.to_string().contains("does not hold"), "{error}"),
                }
            };
            let name = format!("{}_{variant}", kernel.name());
            rt.register(pinned(kernel, &name, &parameters)).unwrap();
            case.check(&rt, &name);
        }
    }
}

/// A built-in's kernel file as a new operation, whose reference is this one variant.
fn pinned(kernel: &KernelDescriptor, name: &str, parameters: &[(&str, Value)]) -> KernelFile {
    let text = match kernel.operation().name() {
        "matmul" => include_str!("../../src/ops/matmul/kernels.toml"),
        "add" => include_str!("../../src/ops/add/kernels.toml"),
        _ => include_str!("../../src/ops/softmax/kernels.toml"),
    };
    let mut file: toml::Table = text.parse().unwrap();
    file["operation"]["name"] = name.into();
    let kernels = file["kernel"].as_array_mut().unwrap();
    kernels.retain(|table| table["name"].as_str() == Some(kernel.name()));
    let table = kernels[0].as_table_mut().unwrap();
    table.insert("reference".into(), true.into());
    for (name, value) in parameters {
        table["tune"][*name] = vec![value.as_i64().unwrap()].into();
    }
    let source = table["source"].as_str().unwrap().to_owned();
    KernelFile::from_text(name, &file.to_string())
        .source(&source, kernel.template().source().unwrap())
}

#[test]
fn a_reduction_over_twenty_million_values_is_right_beside_a_driver_that_ends_long_loops() {
    let rt = Runtime::builder().without_profile().build().unwrap();
    Case::Softmax { rows: 1, cols: 20_000_000 }.check(&rt, "softmax");
}
