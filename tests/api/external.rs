//! The selector alone, with kernels that the test launches and whose times it makes up.

use std::time::{Duration, Instant};

use kernelyard::external::{Selector, Trial};
use kernelyard::{
    ComputeKernel, Constraints, ErrorKind, KernelFile, KernelSelection, Mode, Problem, Runtime,
    RuntimeBuilder, Standing,
};

use crate::support::on;

const KERNELS: &str = r#"
[operation]
name = "scale_by"
args = [
  { name = "x", access = "read", type = "f32", shape = ["n"] },
  { name = "out", access = "write", type = "f32", shape = ["n"] },
  { name = "factor", type = "f32" },
]
[[kernel]]
name = "plain"
external = "1"
reference = true
[[kernel]]
name = "tiled"
external = "VERSION"
tune = { A = [1, 2, 3], B = [1, 2, 3] }
only = [{ A = 1, B = 1 }, { A = 2, B = 3 }, { A = 3, B = 2 }]
any_shape = true
[[kernel]]
name = "clamped"
external = "1"
[[kernel]]
name = "short"
external = "1"
"#;

const LEN: usize = 300;

/// The wrong kernels are the fastest. Of the variants that `only` lists, `A=3 B=2` is.
fn launch(kernel: &ComputeKernel, x: &[f32], factor: f32) -> (Vec<f32>, Duration) {
    let mut out = Vec::from_iter(x.iter().map(|it| it * factor));
    let tuned = Vec::from_iter(kernel.parameters().filter_map(|(_, value)| value.as_i64()));
    let micros = match kernel.template().name() {
        "plain" => 900,
        "tiled" => 600 - 100 * tuned[0] - 50 * tuned[1],
        "clamped" => {
            out = x.iter().map(|it| it.clamp(-1e4, 1e4) * factor).collect();
            10
        }
        _ => {
            out.pop();
            20
        }
    };
    (out, Duration::from_micros(micros as u64))
}

fn job() -> Vec<f32> {
    (0..LEN).map(|index| index as f32 / 7.0 - 11.0).collect()
}

fn run(mut trial: Trial) {
    let job = job();
    trial.set_arguments(&[bytemuck::cast_slice(&job)], &[("factor", 3.into())]).unwrap();
    while let Some(run) = trial.next_run().unwrap() {
        let (out, time) = if run.is_on_job() {
            launch(run.kernel(), &job, 3.0)
        } else {
            let factor = run.scalar("factor").unwrap().as_f64().unwrap();
            launch(run.kernel(), bytemuck::cast_slice(run.input("x").unwrap()), factor as f32)
        };
        trial.report(&vec![time; run.repeats() as usize], &[bytemuck::cast_slice(&out)]).unwrap();
    }
}

fn start(builder: RuntimeBuilder, version: &str) -> (Runtime, Selector) {
    let rt = builder.build().unwrap();
    rt.register(KernelFile::from_text("kernels.toml", &KERNELS.replace("VERSION", version)))
        .unwrap();
    let selector = rt.selector(&problem(&rt, LEN), &rt.devices()[0].name).unwrap();
    (rt, selector)
}

fn problem(rt: &Runtime, len: usize) -> Problem {
    Problem::new(&rt.operation("scale_by").unwrap(), [("n", len)]).unwrap()
}

/// Serves one job, and gives any trial that comes with it.
fn serve(selector: &Selector) -> Option<Trial> {
    let choice = selector.choose().unwrap();
    assert!(["plain", "tiled"].contains(&&*choice.selection().chosen.kernel));
    let (_, time) = launch(choice.kernel(), &job(), 3.0);
    choice.report(Some(time));
    // It waits for the selector, so that no sample is dropped.
    selector.explain().unwrap();
    selector.trial(|_| true)
}

fn serve_until(selector: &Selector, is_done: impl Fn(&KernelSelection) -> bool) -> KernelSelection {
    let started = Instant::now();
    while !is_done(&selector.explain().unwrap()) {
        assert!(started.elapsed() < Duration::from_secs(120));
        if let Some(trial) = serve(selector) {
            std::thread::spawn(|| run(trial));
        }
    }
    selector.explain().unwrap()
}

fn next_comparison(selector: &Selector) -> Trial {
    loop {
        match serve(selector) {
            Some(trial) if trial.is_timing() => run(trial),
            Some(trial) => return trial,
            None => {}
        }
    }
}

fn rejection(selection: &KernelSelection, kernel: &str) -> String {
    selection.candidates().find(|it| it.kernel == kernel).unwrap().standing.to_string()
}

#[test]
fn the_fastest_right_variant_wins_within_the_budget_and_wrong_ones_never_serve() {
    let (rt, selector) = start(on("cpu").budget(0.5), "1");
    let selection = serve_until(&selector, |it| !it.searching);
    assert_eq!(selection.chosen.to_string(), "tiled A=3 B=2");
    assert_eq!(selection.candidates().filter(|it| it.kernel == "tiled").count(), 3);
    assert!(rejection(&selection, "clamped").contains("where the reference's is"));
    assert!(rejection(&selection, "short").contains("not of the reference's size"));

    let statistics = rt.statistics().unwrap();
    let allowed = statistics.serving_time / 2 + statistics.saved_time + Duration::from_secs(1);
    assert!(!statistics.learning_time.is_zero() && statistics.learning_time < allowed);
    let elsewhere = rt.selector(&problem(&rt, 777), "cpu").unwrap();
    assert_eq!(elsewhere.choose().unwrap().selection().chosen.standing, Standing::Proven);
}

#[test]
fn a_shape_that_is_already_known_takes_up_the_proof_of_another() {
    let (rt, tuned) = start(on("cpu").budget(0.0), "1");
    let other = rt.selector(&problem(&rt, 2 * LEN), "cpu").unwrap();
    let serve_other = || {
        other.choose().unwrap().report(Some(Duration::from_micros(1800)));
        other.explain().unwrap().chosen.kernel.clone()
    };
    assert!((0..20).all(|_| serve_other() == "plain"));
    tuned.set_tuning(true).unwrap();
    serve_until(&tuned, |it| !it.searching);
    assert!((0..20).any(|_| serve_other() == "tiled"));
}

#[test]
fn the_reference_stands_in_until_a_pinned_variant_is_proven_however_slow_that_is() {
    let pin = Constraints::new().pin("tiled", &[("A", 1.into()), ("B", 1.into())]);
    let (_rt, selector) = start(on("cpu").constrain(pin), "1");
    let mut served = Vec::new();
    selector.set_tuning(true).unwrap();
    while selector.explain().unwrap().searching {
        let choice = selector.choose().unwrap();
        served.push(choice.kernel().template().name().to_owned());
        let micros = if served.last().unwrap() == "plain" { 30 } else { 450 };
        choice.report(Some(Duration::from_micros(micros)));
        if let Some(trial) = selector.trial(|_| true) {
            run(trial);
        }
    }
    served.dedup();
    assert_eq!(served, ["plain", "tiled"]);
}

#[test]
fn a_short_rival_is_timed_beside_the_winner_and_ranked_on_the_scale_of_jobs() {
    let (_rt, selector) = start(on("cpu"), "1");
    selector.set_tuning(true).unwrap();
    // In trials, every kernel takes half as long as in jobs.
    let in_job = |kernel: &ComputeKernel| launch(kernel, &[], 1.0).1 / 10;
    let mut paired = Vec::new();
    while selector.explain().unwrap().searching {
        let choice = selector.choose().unwrap();
        let time = in_job(choice.kernel());
        choice.report(Some(time));
        let Some(mut trial) = selector.trial(|_| true) else { continue };
        if !trial.is_timing() {
            run(trial);
            continue;
        }
        let runs = trial.job_runs();
        for run in &runs {
            trial.report(&vec![in_job(run.kernel()) / 2; run.repeats() as usize], &[]).unwrap();
        }
        drop(trial);
        if let [control, rival] = &runs[..] {
            assert_eq!(control.kernel().template().name(), "tiled");
            paired.push(rival.kernel().clone());
        }
        // Enough jobs for a new winner's time to be theirs alone.
        for _ in 0..70 {
            let choice = selector.choose().unwrap();
            let time = in_job(choice.kernel());
            choice.report(Some(time));
            selector.explain().unwrap();
        }
    }
    let selection = selector.explain().unwrap();
    assert_eq!(selection.chosen.to_string(), "tiled A=3 B=2");
    let rival = paired.iter().rfind(|it| it.template().name() == "tiled").unwrap();
    let shown = selection.candidates().find(|it| rival.to_string().ends_with(&it.to_string()));
    let ratio = shown.unwrap().time.unwrap().div_duration_f64(in_job(rival));
    assert!((0.99..1.01).contains(&ratio), "{selection}");
}

#[test]
fn distances_stand_for_outputs_only_within_the_tolerance() {
    let (rt, selector) = start(on("cpu").budget(1.0), "1");
    let mut trial = next_comparison(&selector);
    let times = vec![Duration::from_micros(100); trial.job_runs().len()];
    assert!(!trial.needs_arguments());
    for distance in [1.01e-4, f64::NAN, f64::INFINITY, -1.0] {
        assert!(!trial.report_distances(&times, &[distance]).unwrap());
    }
    assert!(trial.report_distances(&times, &[]).unwrap_err().to_string().contains("1 distances"));
    assert!(trial.report_distances(&times, &[0.99e-4]).unwrap());
    assert!(trial.report_distances(&times, &[0.0]).is_err());
    // The rounds on generated data still follow.
    assert!(!trial.next_run().unwrap().unwrap().is_on_job());
    drop(trial);

    let ranged = KERNELS.replace(r#"type = "f32" }"#, r#"type = "f32", range = [0, 4] }"#);
    rt.replace(KernelFile::from_text("kernels.toml", &ranged)).unwrap();
    let mut trial = next_comparison(&selector);
    let times = vec![Duration::from_micros(100); trial.job_runs().len()];
    let refusal = trial.report_distances(&times, &[0.0]).unwrap_err().to_string();
    assert!(trial.needs_arguments() && refusal.contains("set_arguments"), "{refusal}");
}

#[test]
fn a_winner_is_kept_for_its_device_until_its_version_changes() {
    let folder = tempfile::tempdir().unwrap();
    let builder = || on("gpu").profile(folder.path().join("profile.json"));
    let chosen = |selector: &Selector| selector.choose().unwrap().kernel().to_string();

    let (rt, selector) = start(builder(), "1");
    selector.set_tuning(true).unwrap();
    assert_eq!(serve_until(&selector, |it| !it.searching).chosen.device, rt.devices()[0].name);
    rt.shutdown().unwrap();
    assert_eq!(selector.choose().unwrap_err().kind(), ErrorKind::ShutDown);

    let (rt, selector) = start(builder().devices(["cpu", "gpu"]).mode(Mode::Frozen), "1");
    assert_eq!(chosen(&selector), "scale_by/plain");
    let on_gpu = rt.selector(&problem(&rt, LEN), &rt.devices()[1].name).unwrap();
    assert_eq!(chosen(&on_gpu), "scale_by/tiled A=3 B=2");
    assert!(on_gpu.set_tuning(true).is_err());
    assert_eq!(chosen(&start(builder(), "2").1), "scale_by/plain");
}

#[test]
fn a_rejected_winner_is_quarantined_with_the_jobs_that_it_served() {
    let (rt, selector) = start(on("cpu"), "1");
    selector.set_tuning(true).unwrap();
    serve_until(&selector, |it| !it.searching);
    let id = selector.choose().unwrap().report(None);
    selector.choose().unwrap().reject("it is off by one");
    assert_ne!(selector.explain().unwrap().chosen.to_string(), "tiled A=3 B=2");
    let found = rt.quarantines().into_iter().find(|it| it.evidence == "it is off by one").unwrap();
    assert!(found.job_ids.iter().any(|ids| ids.contains(&id)));
}

#[test]
fn a_trial_that_is_dropped_or_kept_blocks_neither_learning_nor_a_shutdown() {
    let (rt, selector) = start(on("cpu").budget(1.0), "1");
    let mut trial = next_comparison(&selector);
    assert!(trial.set_arguments(&[&[0; 4]], &[]).unwrap_err().to_string().contains("1200 bytes"));
    assert!(trial.report(&[], &[]).unwrap_err().to_string().contains("`out` are missing"));
    assert!((0..50).all(|_| serve(&selector).is_none()));
    drop(trial);
    assert!(rt.quarantines().is_empty());

    let mut trial = next_comparison(&selector);
    trial.set_arguments(&[bytemuck::cast_slice(&job())], &[]).unwrap();
    while trial.next_run().unwrap().unwrap().is_on_job() {
        trial.report(&[], &[bytemuck::cast_slice(&job())]).unwrap();
    }
    let started = Instant::now();
    rt.shutdown().unwrap();
    assert!(started.elapsed() < Duration::from_secs(100));
}

#[test]
fn a_pause_or_a_candidate_that_is_not_ready_holds_a_trial_back() {
    let (rt, selector) = start(on("cpu"), "1");
    rt.pause_learning();
    assert!((0..50).all(|_| serve(&selector).is_none()));
    rt.resume_learning();
    assert!(selector.trial(|_| false).is_none());
    assert!(selector.trial(|_| true).is_some());
}

#[test]
fn the_runtime_launches_no_external_kernel_and_a_selector_no_other() {
    let (rt, _) = start(on("cpu"), "1");
    let refusal = rt.explain(&problem(&rt, LEN)).unwrap_err().to_string();
    assert!(refusal.contains("has no cpu reference"), "{refusal}");
    let relu = Problem::new(&rt.operation("relu").unwrap(), [("n", 4)]).unwrap();
    assert!(rt.selector(&relu, "cpu").unwrap_err().to_string().contains("no external reference"));
    assert!(rt.selector(&problem(&rt, 4), "cuda7").unwrap_err().to_string().contains("no device"));
    let unlisted = KernelFile::from_text("kernels.toml", &KERNELS.replace("A = 2, B", "A = 4, B"));
    assert!(rt.replace(unlisted).unwrap_err().to_string().contains("entry 1 of `only`"));
}
