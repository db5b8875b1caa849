//! What a proof gives kernels to run on, and what it keeps from them.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use kernelyard::{CheckOutcome, CpuCall, KernelFile, Problem, Result, Runtime, Standing};

use crate::support::{assert_has, frozen, gpus, on, outcome, signed, until};

type Function = fn(&[f32], &mut [f32]);

fn signature(keys: &str) -> String {
    format!(
        "[operation]\nname = 'op'\nargs = [
        {{ name = 'x', access = 'read', type = 'f32', shape = ['n']{keys} }},
        {{ name = 'y', access = 'write', type = 'f32', shape = ['n'] }}]\n"
    )
}

/// Two functions, of which the reference does its work many times. `keys` are for `x`.
fn functions(keys: &str, reference: Function, candidate: Function) -> KernelFile {
    let kernels = "[[kernel]]\nname = 'slow'\nfunction = 'slow'\nreference = true
        [[kernel]]\nname = 'fast'\nfunction = 'fast'";
    let repeated = |function: Function, times: usize| {
        move |call: &mut CpuCall<'_>| -> Result<()> {
            let (x, y) = (call.input::<f32>("x")?, call.output::<f32>("y")?);
            (0..times).for_each(|_| function(std::hint::black_box(x), std::hint::black_box(y)));
            Ok(())
        }
    };
    KernelFile::from_text("op.toml", &(signature(keys) + kernels))
        .function("slow", "1", repeated(reference, 16))
        .function("fast", "1", repeated(candidate, 1))
}

/// The standing of `fast`, once a problem is tuned.
fn tuned(device: &str, file: KernelFile) -> Standing {
    let rt = on(device).build().unwrap();
    rt.register(file).unwrap();
    let problem = Problem::new(&rt.operation("op").unwrap(), [("n", 4000)]).unwrap();
    let selection = rt.tune(&problem, |_| true).unwrap();
    selection.candidates().find(|it| it.kernel == "fast").unwrap().standing.clone()
}

#[test]
fn a_further_shape_skips_the_mild_steps_but_still_gets_hard_data_at_full_size() {
    static SMALL_RUNS: AtomicUsize = AtomicUsize::new(0);
    let clips_when_long: Function = |x, y| {
        SMALL_RUNS.fetch_add(usize::from(x.len() < 100), Ordering::Relaxed);
        running_maximum(x, y);
        if x.len() > 50_000 {
            y.iter_mut().filter(|it| **it > 1e6).for_each(|it| *it = 1e6);
        }
    };
    let rt = on("cpu").build().unwrap();
    rt.register(functions("", running_maximum, clips_when_long)).unwrap();
    let [first, second, long] = [20_000, 30_001, 60_001].map(|n| {
        let problem = Problem::new(&rt.operation("op").unwrap(), [("n", n)]).unwrap();
        let selection = rt.tune(&problem, |_| true).unwrap();
        let fast = selection.candidates().find(|it| it.kernel == "fast").unwrap();
        (fast.standing.clone(), SMALL_RUNS.swap(0, Ordering::Relaxed))
    });
    assert_eq!([first.0, second.0], [Standing::Proven, Standing::Proven]);
    assert!(second.1 * 4 < first.1, "{} small runs, and then {}", first.1, second.1);
    assert_has(&long.0.to_string(), &["n=60001", "is 1000000"]);
}

#[test]
fn tune_holds_its_slow_jobs_back_while_a_proof_runs() {
    let slow_when_long: Function = |x, y| {
        let times = if x.len() == 100_000 { 200 } else { 1 };
        (0..times).for_each(|_| copy(std::hint::black_box(x), std::hint::black_box(y)));
    };
    let rt = on("cpu").build().unwrap();
    rt.register(functions("", slow_when_long, copy)).unwrap();
    let problem = Problem::new(&rt.operation("op").unwrap(), [("n", 100_000)]).unwrap();
    let selection = rt.tune(&problem, |it| it.chosen.kernel == "slow").unwrap();
    let choices = rt.statistics().unwrap().choices;
    let jobs: u64 =
        choices.iter().filter(|it| it.candidate.contains("slow")).map(|it| it.jobs).sum();
    assert_eq!(selection.chosen.kernel, "fast");
    // Each trial takes one job, where each of a proof's stages would wait for another.
    assert!((1..16).contains(&jobs), "{jobs} jobs were slow");
}

fn running_maximum(x: &[f32], y: &mut [f32]) {
    let mut largest = x[0];
    for (y, &x) in y.iter_mut().zip(x) {
        largest = if x > largest { x } else { largest };
        *y = largest;
    }
}

fn copy(x: &[f32], y: &mut [f32]) {
    y.copy_from_slice(x);
}

/// Runs a job, and gives its kernel.
fn serve(rt: &Runtime, x: &[f32]) -> String {
    let (x, y) = (rt.tensor([x.len()], x).unwrap(), rt.zeros::<f32>([x.len()]).unwrap());
    let job = rt.job("op").arg("x", &x).arg("y", &y).submit().unwrap();
    job.wait().unwrap().selection().chosen.kernel.clone()
}

#[test]
fn a_rejection_shows_the_data_and_the_range_that_it_offers_lets_the_kernel_serve() {
    let clamped: Function = |x, y| y.iter_mut().zip(x).for_each(|(y, x)| *y = x.clamp(-50.0, 50.0));
    let why = tuned("cpu", functions("", copy, clamped)).to_string();
    let parts = [
        "with large values",
        "where the reference's is",
        "The inputs: `x`[",
        "a promise about real",
    ];
    assert_has(&why, &parts);
    let range = why.split('`').find(|part| part.starts_with("range = ")).unwrap();
    assert_eq!(tuned("cpu", functions(&format!(", {range}"), copy, clamped)), Standing::Proven);
}

#[test]
fn a_kernel_for_sorted_or_distinct_values_is_proven_only_if_the_signature_says_so() {
    let changes: Function = |x, y| {
        y[0] = 1.0;
        y[1..].iter_mut().zip(x.windows(2)).for_each(|(y, x)| *y = f32::from(x[0] != x[1]));
    };
    let cases: [(&str, Function, Function); 2] =
        [("sorted", running_maximum, copy), ("distinct", changes, |_, y| y.fill(1.0))];
    for (data, reference, candidate) in cases {
        let standing = |keys: &str| tuned("cpu", functions(keys, reference, candidate));
        assert!(matches!(standing(""), Standing::Rejected(_)), "{data}");
        assert_eq!(standing(&format!(", data = '{data}'")), Standing::Proven, "{data}");
    }
}

#[test]
fn a_kernel_for_real_data_meets_no_other() {
    static STRANGE: AtomicUsize = AtomicUsize::new(0);
    let whole: Function = |x, y| {
        STRANGE.fetch_add(x.iter().filter(|x| x.fract() != 0.0).count(), Ordering::Relaxed);
        copy(x, y);
    };
    let rt = on("cpu").budget(1.0).build().unwrap();
    rt.register(functions(", data = 'real'", whole, whole)).unwrap();
    let x = Vec::from_iter((0..4000).map(|at| (at % 13) as f32));
    until("`fast` serves", || serve(&rt, &x) == "fast");
    assert_eq!(STRANGE.load(Ordering::Relaxed), 0);
}

#[test]
fn a_reference_that_would_loop_for_ever_on_hard_data_hangs_nothing_and_bars_nothing() {
    let shader = |body: &str| {
        format!(
            "@group(0) @binding(0) var<storage, read> x: array<f32>;
            @group(0) @binding(1) var<storage, read_write> y: array<f32>;
            @compute @workgroup_size(64) fn main(@builtin(global_invocation_id) id: vec3u) {{
                if id.x < arrayLength(&y) {{ var v = abs(x[id.x]); {body} y[id.x] = v; }}
            }}"
        )
    };
    let kernels = "[[kernel]]\nname = 'slow'\nreference = true
        pass = [{ source = 'slow', workgroups = ['ceil_div(n, 64)'], repeat = 64 }]
        [[kernel]]\nname = 'fast'\nsource = 'fast'\nworkgroups = ['ceil_div(n, 64)']";
    for gpu in gpus() {
        let shaders = KernelFile::from_text("op.toml", &(signature("") + kernels))
            .source("slow", shader("while v >= 0.25 { v -= 0.25; }"))
            .source("fast", shader("v -= floor(4 * v) / 4;"));
        assert_eq!(tuned(gpu, shaders), Standing::Proven);
    }

    let by_steps: Function = |x, y| {
        for (y, x) in y.iter_mut().zip(x) {
            *y = x.abs();
            while *y >= 0.25 {
                *y -= 0.25;
            }
        }
    };
    let at_once: Function =
        |x, y| y.iter_mut().zip(x).for_each(|(y, x)| *y = x.abs() - (4.0 * x.abs()).trunc() / 4.0);
    assert_eq!(tuned("cpu", functions("", by_steps, at_once)), Standing::Proven);
}

#[test]
fn an_untried_kernel_whose_time_goes_with_the_square_is_never_run_at_full_size() {
    const N: usize = 400_000;
    let longest = Arc::new(AtomicUsize::new(0));
    let seen = longest.clone();
    let squared = move |call: &mut CpuCall<'_>| {
        let (x, y) = (call.input::<f32>("x")?, call.output::<f32>("y")?);
        seen.fetch_max(x.len(), Ordering::Relaxed);
        (0..x.len()).for_each(|at| y[at] = x[..=at].iter().copied().fold(f32::MIN, f32::max));
        Ok(())
    };
    let rt = on("cpu").budget(1.0).max_trial(Duration::from_millis(200)).build().unwrap();
    rt.register(functions("", running_maximum, copy).function("fast", "2", squared)).unwrap();
    let (x, problem) = (signed(N, 1), Problem::new(&rt.operation("op").unwrap(), [("n", N)]));
    let problem = problem.unwrap();
    until("the search ends", || {
        serve(&rt, &x) == "slow" && !rt.explain(&problem).unwrap().searching
    });
    assert!((1..N / 4).contains(&longest.load(Ordering::Relaxed)), "{longest:?}");
}

#[test]
fn a_check_tries_hard_data_and_long_shapes() {
    let faults: [(Function, &str); 2] = [
        (|x, y| y.iter_mut().zip(x).for_each(|(y, x)| *y = x + 1.0 - 1.0), "with small values"),
        (|x, y| (0..x.len()).for_each(|at| y[at] = x[at as f32 as usize % x.len()]), "n=167772"),
    ];
    for (candidate, cause) in faults {
        let rt = frozen("cpu");
        let kernels = rt.register(functions("", copy, candidate)).unwrap();
        let CheckOutcome::Failed { why, .. } = outcome(&rt, &kernels[1]) else { panic!("{cause}") };
        assert_has(&why, &[cause]);
    }
}
