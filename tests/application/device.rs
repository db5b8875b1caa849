//! The runtime as a guest on the application's device.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use kernelyard::{Candidate, ErrorKind, KernelFile, Runtime, Standing, wgpu};

use crate::application::Application;
use crate::support::{RIGHT, assert_has, message, saxpy, saxpy_reference, saxpy_shader, signed};
use crate::support::{three_values, until};

/// A slow reference, a fast kernel, and a faster one that is wrong.
fn rivals() -> KernelFile {
    let kernel = |name: &str, keys: &str| {
        format!(
            "[[kernel]]\nname = '{name}'\nsource = '{name}'\nworkgroups = ['ceil_div(n, 64)']\n{keys}\n"
        )
    };
    let slow = "var found = 0.0;
        for (var j = 0u; j < 512; j++) { let k = (i + j) % p.n; if k == i { found = x[k]; } }
        y[i] += p.a * found;";
    saxpy(&[kernel("slow", "reference = true"), kernel("wrong", ""), kernel("fast", "")].concat())
        .source("slow", saxpy_shader(slow))
        .source("wrong", saxpy_shader("y[i] += p.a * abs(x[i]);"))
        .source("fast", saxpy_shader("y[i] += p.a * x[i];"))
}

/// Writes new data, runs a job on it and checks the result, until the choice is as wanted. Returns how
/// many rounds that took.
fn learn(
    app: &Application,
    rt: &Runtime,
    before_round: impl Fn(),
    is_wanted: impl Fn(&Candidate) -> bool,
) -> u64 {
    const N: usize = 2001;

    rt.register(rivals()).unwrap();
    let buffers = [(); 2].map(|()| app.buffer(&[0f32; N]));
    let [x, y] = buffers.each_ref().map(|buffer| rt.import_buffer::<f32>(buffer, [N]).unwrap());
    let mut round = 0;
    until("the choice is as wanted", || {
        before_round();
        round += 1;
        let values = [signed(N, 2 * round), signed(N, 2 * round + 1)];
        for (buffer, values) in buffers.iter().zip(&values) {
            app.queue.write_buffer(buffer, 0, bytemuck::cast_slice(values));
        }
        let job = rt.job("saxpy").arg("x", &x).arg("y", &y).arg("a", 2.0).submit().unwrap();
        job.enqueued().unwrap();
        // A trial that read its input after the job would see this.
        app.queue.write_buffer(&buffers[0], 0, bytemuck::cast_slice(&[f32::MAX; N]));
        let expected = values[0].iter().zip(&values[1]).map(|(x, y)| y + 2.0 * x);
        assert_eq!(app.read::<f32>(&buffers[1]), Vec::from_iter(expected));
        is_wanted(&job.wait().unwrap().selection().chosen)
    });
    assert!(rt.quarantines().iter().all(|it| it.candidate.contains("wrong")));
    round
}

fn is_fast(chosen: &Candidate) -> bool {
    &*chosen.kernel == "fast" && chosen.standing == Standing::Proven
}

#[test]
fn it_learns_while_the_application_rewrites_its_buffers() {
    let app = Application::full();
    learn(&app, &app.builder().budget(1.0).build().unwrap(), || {}, is_fast);
}

/// A busy host misses the times of short runs, so how soon it would learn depends on the load.
#[test]
fn with_no_timestamps_jobs_are_timed_and_trials_run() {
    let app = Application::plain();
    let rt = app.builder().budget(1.0).build().unwrap();
    learn(&app, &rt, || {}, |chosen| chosen.time.is_some() && rt.statistics().unwrap().trials > 0);
}

#[test]
fn it_learns_with_at_most_one_trial_in_a_frame() {
    let app = Application::full();
    let rt = app.builder().budget(1.0).build().unwrap();
    let x = rt.import_buffer::<f32>(&app.buffer(&signed(999, 0)), [999]).unwrap();
    let frame = || {
        rt.begin_frame();
        // Each of these could take a trial along.
        for _ in 0..20 {
            rt.job("relu").arg("x", &x).arg("out", &x).submit().unwrap().wait().unwrap();
        }
    };
    let frames = learn(&app, &rt, frame, is_fast);
    assert!(rt.statistics().unwrap().trials <= frames);
}

#[test]
fn enqueued_does_not_wait_for_a_job_that_is_timed_with_no_timestamps() {
    let app = Application::plain();
    let rt = app.builder().build().unwrap();
    rt.register(rivals()).unwrap();
    // A problem's first job is timed, and each length is a new problem.
    let is_ahead_of_gpu = |n: usize| {
        let [x, y] = [(); 2].map(|()| rt.import_buffer::<f32>(&app.buffer(&signed(n, 0)), [n]));
        let (x, y) = (x.unwrap(), y.unwrap());
        let job = rt.job("saxpy").arg("x", &x).arg("y", &y).arg("a", 2.0).submit().unwrap();
        job.enqueued().unwrap();
        let is_ahead = !app.device.poll(wgpu::PollType::Poll).unwrap().is_queue_empty();
        job.wait().unwrap();
        is_ahead
    };
    assert!((16..22).any(|bits| is_ahead_of_gpu(1 << bits)));
}

#[test]
fn the_applications_handlers_still_work_and_its_device_outlives_the_runtime() {
    let (app, was_lost) = (Application::plain(), Arc::new(AtomicBool::new(false)));
    let signal = was_lost.clone();
    app.device.set_device_lost_callback(move |_, _| signal.store(true, Ordering::Relaxed));
    let rt = app.frozen();
    rt.register(rivals()).unwrap();
    let _invalid = app.empty_buffer(4, wgpu::BufferUsages::empty(), false);
    assert_eq!(app.errors.lock().drain(..).count(), 1);
    assert_eq!(three_values(&rt).unwrap(), RIGHT);
    drop(rt);

    assert_eq!(app.read::<u32>(&app.buffer(&[5u32])), [5]);
    assert!(!was_lost.load(Ordering::Relaxed));
    app.device.destroy();
    app.device.poll(wgpu::PollType::wait_indefinitely()).unwrap();
    assert!(was_lost.load(Ordering::Relaxed));
}

#[test]
fn a_loss_is_reported_and_the_device_is_not_opened_again() {
    let app = Application::full();
    let (rt, buffer) = (app.frozen(), app.buffer(&[1f32; 8]));
    let x = rt.import_buffer::<f32>(&buffer, [8]).unwrap();
    let job = || rt.job("relu").arg("x", &x).arg("out", &x).submit();
    job().unwrap().wait().unwrap();
    app.device.destroy();
    for _ in 0..2 {
        let error = job().and_then(|job| job.enqueued()).unwrap_err();
        assert_has(&error.to_string(), &["gpu0 is lost", "destroyed or lost"]);
        assert_eq!(error.kind(), ErrorKind::Device);
    }
    assert_has(&message(rt.import_buffer::<f32>(&buffer, [8])), &["destroyed or lost"]);
    assert_has(&message(app.builder().build()), &["destroyed or lost"]);
}

#[test]
fn a_device_with_the_least_limits_runs_built_in_operations_and_glsl_under_a_key_of_its_own() {
    let app = Application::new(|_| wgpu::DeviceDescriptor {
        required_limits: wgpu::Limits::downlevel_defaults(),
        ..Default::default()
    });
    let rt = app.frozen();
    let a = rt.import_buffer::<f32>(&app.buffer(&[1f32, 2.0, 3.0, 4.0, 5.0, 6.0]), [2, 3]).unwrap();
    let b = rt.tensor([3, 1], &[1f32, 10.0, -100.0]).unwrap();
    let c = rt.job("matmul").arg("a", &a).arg("b", &b).call().unwrap().tensor("c").unwrap();
    assert_eq!(c.read::<f32>().unwrap(), [-279.0, -546.0]);

    let glsl = "#version 450
        buffer X { float x[]; }; buffer Y { float y[]; }; layout(push_constant) uniform P { float a; };
        void main() { uint i = gl_GlobalInvocationID.x; y[i] += a * x[i]; }";
    rt.register(saxpy_reference("k.comp", glsl, "workgroups = ['n']")).unwrap();
    assert_eq!(three_values(&rt).unwrap(), RIGHT);

    let full = Application::full();
    assert!(
        rt.devices()[0]
            .driver
            .starts_with(&(full.frozen().devices()[0].driver.clone() + ", limits"))
    );
}

#[test]
fn the_cpu_stands_by_for_a_kernel_that_runs_only_there() {
    let app = Application::plain();
    let rt = app.frozen();
    assert_eq!(Vec::from_iter(rt.devices().iter().map(|it| &*it.name)), ["gpu0"]);
    let file = saxpy("[[kernel]]\nname = 'k'\nfunction = 'f'\nreference = true").function(
        "f",
        "1",
        |call| {
            let (x, a) = (call.input::<f32>("x")?, call.float("a")? as f32);
            call.output::<f32>("y")?.iter_mut().zip(x).for_each(|(y, x)| *y += a * x);
            Ok(())
        },
    );
    rt.register(file).unwrap();
    assert_eq!(three_values(&rt).unwrap(), RIGHT);
}
