//! Kernels as their authors might write them, under default settings: no bug reaches a caller, and
//! no rewrite that only rounds differently is barred.

mod bugs;
mod operations;
mod rewrites;

use kernelyard::{DType, KernelFile, KernelSelection, Problem, Runtime, Standing, Tensor};

use crate::support::{frozen, on, signed, until, values};
use operations::Operation;

/// Where every kernel is tuned. It is square and aligned, which hides the most.
const TUNED: [usize; 2] = [128, 128];

/// A real job's arguments.
#[derive(Clone, Copy)]
pub struct Job {
    pub shape: [usize; 2],
    pub a: f32,
    /// An element of `x`, from its column and a number between -1 and 1.
    pub x: fn(usize, f64) -> f64,
    /// An element of `w`, from a number between -1 and 1.
    pub w: fn(f64) -> f64,
}

const ORDINARY: Job = Job { shape: TUNED, a: 0.5, x: |_, drawn| drawn, w: |drawn| drawn };

const fn with(x: fn(usize, f64) -> f64) -> Job {
    Job { x, ..ORDINARY }
}

const fn sized(rows: usize, cols: usize) -> Job {
    Job { shape: [rows, cols], ..ORDINARY }
}

/// A kernel, and a job that is hard for it.
pub struct Planted {
    pub name: &'static str,
    pub operation: &'static Operation,
    pub body: &'static str,
    pub job: Job,
}

impl Planted {
    /// The reference does its work many times, so that on any device the planted kernel is faster.
    fn beside_its_reference(&self, any_shape: bool) -> KernelFile {
        let (reference, planted) = (launch(self.operation.reference), launch(self.body));
        self.file(&format!(
            "[[kernel]]\nname = 'reference'\nreference = true
            pass = [{{ source = 'reference', workgroups = ['{reference}'], repeat = {repeat} }}]
            [[kernel]]\nname = 'planted'\nsource = 'planted'\nworkgroups = ['{planted}']
            any_shape = {any_shape}",
            repeat = if self.body.contains("lane") { 256 } else { 16 },
        ))
    }

    /// As its own reference, it serves with no proof.
    fn alone(&self) -> KernelFile {
        self.file(&format!(
            "[[kernel]]\nname = 'planted'\nsource = 'planted'\nreference = true\nworkgroups = ['{}']",
            launch(self.body)
        ))
    }

    fn file(&self, kernels: &str) -> KernelFile {
        KernelFile::from_text("planted.toml", &(self.operation.signature() + kernels))
            .source("reference", self.operation.shader(self.operation.reference))
            .source("planted", self.operation.shader(self.body))
    }

    /// On a busy machine any two times can tie, and then nothing is put to a proof.
    fn tuned(&self, any_shape: bool) -> (Runtime, KernelSelection) {
        let tune = || {
            let rt = on("gpu").budget(1.0).build().unwrap();
            rt.register(self.beside_its_reference(any_shape)).unwrap();
            let sizes = [("rows", TUNED[0]), ("cols", TUNED[1])];
            let problem = Problem::new(&rt.operation("op").unwrap(), sizes).unwrap();
            let selection = rt.tune(&problem, |_| true).unwrap();
            (rt, selection)
        };
        let is_decided = |(rt, selection): &(Runtime, KernelSelection)| {
            selection.chosen.kernel == "planted" || !rt.quarantines().is_empty()
        };
        std::iter::repeat_with(tune).take(4).find(is_decided).unwrap_or_else(tune)
    }

    /// Runs its job. Gives the kernel that served, and the first element that is not as in f64.
    fn serve(&self, rt: &Runtime) -> (String, Option<String>) {
        let (Job { shape: [rows, cols], a, x, w }, operation) = (self.job, self.operation);
        let drawn = signed(rows * cols, 1).into_iter().enumerate();
        let (x, xs) = tensor(
            rt,
            operation.input,
            [rows, cols],
            drawn.map(|(at, it)| x(at % cols, it.into())),
        );
        let (w, ws) =
            tensor(rt, DType::F32, [cols], signed(cols, 2).into_iter().map(|it| w(it.into())));
        let exact =
            Vec::from_iter(xs.chunks(cols).flat_map(|row| (operation.exact)(row, &ws, a.into())));
        let shape = if operation.is_per_row { vec![rows] } else { vec![rows, cols] };
        let (out, _) = tensor(rt, operation.output, shape, exact.iter().map(|_| 0.0));
        rt.job("fill").arg("out", &out).arg("value", 77).submit().unwrap();

        let mut job = rt.job("op").arg("x", &x).arg("out", &out);
        if operation.has_weights() {
            job = job.arg("w", &w);
        }
        if operation.has_scalar() {
            job = job.arg("a", a);
        }
        let report = job.submit().unwrap().wait().unwrap();
        let typical = typical_size(&exact);
        let tolerance = if operation.output == DType::F32 { 1e-3 } else { 0.0 };
        let is_right = |&(got, exact): &(f64, f64)| {
            got == exact
                || (exact.is_finite()
                    && (got - exact).abs() <= tolerance * exact.abs().max(typical))
        };
        let fault = values(&out).into_iter().zip(exact).find(|pair| !is_right(pair));
        (
            report.selection().chosen.kernel.clone(),
            fault.map(|(got, exact)| format!("{got}, not {exact}")),
        )
    }
}

/// The mean magnitude without the largest tenth, so that a few outliers excuse no error in the rest.
fn typical_size(values: &[f64]) -> f64 {
    let mut sizes = Vec::from_iter(values.iter().map(|it| it.abs()));
    sizes.sort_unstable_by(f64::total_cmp);
    sizes.truncate(sizes.len() - sizes.len() / 10);
    sizes.iter().sum::<f64>() / sizes.len() as f64
}

/// A body that uses `lane` gets a workgroup for each row. Any other gets a thread for each row.
fn launch(body: &str) -> &'static str {
    if body.contains("lane") { "rows" } else { "ceil_div(rows, 64)" }
}

/// A tensor, and its values as they are stored.
fn tensor(
    rt: &Runtime,
    dtype: DType,
    shape: impl Into<Vec<usize>>,
    numbers: impl Iterator<Item = f64>,
) -> (Tensor, Vec<f64>) {
    let shape = shape.into();
    let tensor = match dtype {
        DType::F32 => rt.tensor(shape, &Vec::from_iter(numbers.map(|it| it as f32))),
        DType::I32 => rt.tensor(shape, &Vec::from_iter(numbers.map(|it| it as i32))),
        _ => rt.tensor(shape, &Vec::from_iter(numbers.map(|it| it as u32))),
    };
    let tensor = tensor.unwrap();
    (tensor.clone(), values(&tensor))
}

/// Tests every kernel, and prints each outcome before it fails.
fn each(kernels: &[Planted], test: impl Fn(&Planted) -> Result<(), String>) {
    let fails = |kernel: &&Planted| {
        let outcome = test(kernel);
        println!("{}: {outcome:?}", kernel.name);
        outcome.is_err()
    };
    assert_eq!(kernels.iter().filter(fails).count(), 0);
}

fn is_kept_from_callers(bug: &Planted, any_shape: bool) -> Result<(), String> {
    let (rt, tuned) = bug.tuned(any_shape);
    if tuned.chosen.kernel != "planted" && rt.quarantines().is_empty() {
        return Err(format!("it was never put to the test: {tuned}"));
    }
    let mut fault = None;
    until("the bug is found", || {
        fault = bug.serve(&rt).1;
        fault.is_some() || !rt.quarantines().is_empty()
    });
    fault.map_or(Ok(()), |fault| Err(format!("a caller got {fault}")))
}

fn comes_to_serve(rewrite: &Planted, any_shape: bool) -> Result<(), String> {
    let (rt, tuned) = rewrite.tuned(any_shape);
    if tuned.chosen.standing != Standing::Proven {
        return Err(format!("{tuned:?}"));
    }
    let (audits, mut has_served) = (rt.statistics().unwrap().audits, false);
    until("it has served its hard job, and been audited", || {
        has_served |= rewrite.serve(&rt).0 == "planted";
        (has_served && rt.statistics().unwrap().audits > audits) || !rt.quarantines().is_empty()
    });
    rt.quarantines().pop().map_or(Ok(()), |quarantine| Err(quarantine.evidence))
}

#[test]
fn without_a_proof_each_bug_shows() {
    assert!(bugs::OF_DATA.len() + bugs::OF_SHAPE.len() >= 30);
    for bugs in [bugs::OF_DATA, bugs::OF_SHAPE] {
        each(bugs, |bug| {
            let rt = frozen("gpu");
            rt.register(bug.alone()).unwrap();
            // A race may not show in every run.
            (0..50).find_map(|_| bug.serve(&rt).1).map(drop).ok_or("its result is right".into())
        });
    }
}

#[test]
fn no_bug_that_needs_certain_data_reaches_a_caller() {
    each(bugs::OF_DATA, |bug| is_kept_from_callers(bug, false));
}

#[test]
fn nor_does_one_in_a_kernel_for_any_shape() {
    each(bugs::OF_DATA, |bug| is_kept_from_callers(bug, true));
}

#[test]
fn no_bug_that_needs_a_certain_shape_reaches_a_caller() {
    each(bugs::OF_SHAPE, |bug| is_kept_from_callers(bug, false));
}

#[test]
fn a_kernel_that_is_given_any_shape_later_meets_long_axes_first() {
    let bug = Planted {
        name: "a sum of 2,048 terms at most",
        operation: &operations::SUM,
        body: "var s = 0.0; for (var k = 0u; k < min(n, 2048); k++) { s += x[base + k]; } out[row] = s;",
        job: sized(8, 4000),
    };
    let (rt, tuned) = bug.tuned(false);
    assert_eq!(tuned.chosen.kernel, "planted");
    rt.replace(bug.beside_its_reference(true)).unwrap();
    until("the bug is found", || {
        assert_eq!(bug.serve(&rt).1, None);
        !rt.quarantines().is_empty()
    });
}

#[test]
fn a_kernel_is_proven_though_ordinary_data_gives_only_zeros() {
    const EXCESS: Operation = Operation {
        reference: "each { out[i] = max(v - 2, 0); }",
        exact: |x, _, _| x.iter().map(|v| (v - 2.0).max(0.0)).collect(),
        ..operations::COPY
    };
    let body = "each { out[i] = max(v, 2) - 2; }";
    let right = Planted { name: "what is over 2", operation: &EXCESS, body, job: ORDINARY };
    assert_eq!(right.tuned(false).1.chosen.kernel, "planted");
}

#[test]
fn no_rewrite_that_rounds_differently_is_barred() {
    assert!(rewrites::ALL.len() >= 10);
    for any_shape in [false, true] {
        each(rewrites::ALL, |rewrite| comes_to_serve(rewrite, any_shape));
    }
}
