//! CUDA and OpenCL devices: when they are used, and tensors past what wgpu takes.

use kernelyard::{Constraints, DType, DeviceKind, Mode, Problem, Runtime, Tensor, Value};

use crate::support::{
    RIGHT, assert_has, frozen, message, native_devices, on, saxpy, saxpy_reference, saxpy_shader,
    signed, three_values,
};

const GROUPS: &str = "workgroups = ['ceil_div(n, 64)']";

/// A runtime with no settings, and the name of its device for OpenCL on the CPU, which is on standby.
fn with_standby() -> (Runtime, String) {
    let rt = Runtime::builder().without_profile().mode(Mode::Frozen).build().unwrap();
    let software = rt.standby_devices().iter().find(|it| it.kind == DeviceKind::SoftwareGpu);
    let name = software.expect("scripts/test installs PoCL").name.clone();
    (rt, name)
}

/// The device that adds a tensor to itself.
fn device_of_add(rt: &Runtime, x: &Tensor, constraints: &Constraints) -> String {
    let out = rt.zeros::<f32>(x.shape()).unwrap();
    let job = rt.job("add").arg("a", x).arg("b", x).arg("out", &out).constrain(constraints);
    let device = job.submit().unwrap().wait().unwrap().selection().chosen.device.clone();
    assert_eq!(out.read::<f32>().unwrap(), [2.0; 4]);
    device
}

#[test]
fn an_apis_name_selects_its_devices_and_no_others() {
    for device in native_devices() {
        let api = device.trim_end_matches(char::is_numeric);
        let rt = frozen(&api.to_uppercase());
        assert!(rt.devices().iter().any(|it| it.name == device) && rt.standby_devices().is_empty());
        assert!(rt.devices().iter().all(|it| it.backend.to_string() == api), "{rt:?}");
        assert_has(&message(on(&format!("{api}99")).build()), &["there is no device"]);
    }
}

#[test]
fn a_standby_device_is_no_candidate_until_a_tensor_is_pinned_to_it() {
    let ((rt, standby), none) = (with_standby(), Constraints::new());
    assert_eq!(rt.memory_use(&standby).unwrap().peak_bytes, 0);
    let x = rt.tensor([4], &[1f32; 4]).unwrap();
    let problem = Problem::new(&rt.operation("add").unwrap(), [("n", 4)]).unwrap();
    let is_candidate = || rt.explain(&problem).unwrap().candidates().any(|it| it.device == standby);
    assert_ne!(device_of_add(&rt, &x, &none), standby);
    assert!(!is_candidate());
    x.pin_to(&standby).unwrap();
    assert_eq!(device_of_add(&rt, &x, &none), standby);
    assert!(is_candidate());
}

#[test]
fn a_standby_device_serves_a_job_whose_constraints_name_it() {
    let (rt, standby) = with_standby();
    let x = rt.tensor([4], &[1f32; 4]).unwrap();
    let device_for = |name: &str| device_of_add(&rt, &x, &Constraints::new().devices([name]));
    assert_eq!(device_for(&standby), standby);
    assert!(device_for("opencl").starts_with("opencl"));
    assert_ne!(device_for("gpu"), standby);
}

#[test]
fn a_standby_device_serves_and_checks_a_kernel_only_if_it_runs_nowhere_else() {
    for (keys, is_needed) in [("", false), ("backends = ['opencl']", true)] {
        let (rt, _) = with_standby();
        let standby = || rt.standby_devices().iter().map(|device| &device.name);
        let shader = saxpy_shader("y[i] += p.a * x[i];");
        let kernels =
            rt.register(saxpy_reference("k.wgsl", shader, &format!("{GROUPS}\n{keys}"))).unwrap();
        assert_eq!(three_values(&rt).unwrap(), RIGHT);
        let has_compiled = standby().any(|name| !rt.kernel_cache(name).unwrap().kernels.is_empty());
        let checks = rt.check(&kernels[0]).unwrap();
        let is_checked = standby().any(|name| checks.iter().any(|check| check.device == *name));
        assert_eq!([has_compiled, is_checked], [is_needed; 2]);
    }
}

#[test]
fn several_runtimes_run_one_kernel_at_once_on_grids_of_different_sizes() {
    let serve = |device, first: usize| {
        let rt = frozen(device);
        for len in (first..400).step_by(4).map(|groups| 1024 * groups) {
            let out = rt.zeros::<f32>([len]).unwrap();
            rt.job("fill").arg("out", &out).arg("value", 7).submit().unwrap();
            assert_eq!(out.rows(len - 1..).unwrap().read::<f32>().unwrap(), [7.0]);
        }
    };
    for device in native_devices() {
        std::thread::scope(|scope| {
            (1..=4).for_each(|first| _ = scope.spawn(move || serve(device, first)))
        });
    }
}

#[test]
fn glsl_is_refused_by_name_on_a_native_device_and_runs_through_wgpu_beside_it() {
    let shader = "#version 450\nlayout(local_size_x = 64) in;
        buffer X { float x[]; }; buffer Y { float y[]; }; uniform P { float a; uint n; };
        void main() { uint i = gl_GlobalInvocationID.x; if (i < n) { y[i] += a * x[i]; } }";
    for device in native_devices() {
        let alone = frozen(device);
        let refusal = alone
            .register(saxpy_reference("k.comp", shader, GROUPS))
            .and_then(|_| three_values(&alone));
        assert_has(&message(refusal), &["k.comp", "GLSL"]);

        let both = on(device).devices([device, "gpu0"]).mode(Mode::Frozen).build().unwrap();
        both.register(saxpy_reference("k.comp", shader, GROUPS)).unwrap();
        assert_eq!(three_values(&both).unwrap(), RIGHT);
    }
}

#[test]
fn a_launch_of_no_workgroups_does_nothing() {
    for rt in native_devices().into_iter().map(frozen) {
        let kernel = "[[kernel]]\nname = 'k'\nreference = true
            pass = [{ source = 's', workgroups = [1, 0] }, { source = 's', workgroups = [1] }]";
        rt.register(saxpy(kernel).source("s", saxpy_shader("y[i] += p.a * x[i];"))).unwrap();
        assert_eq!(three_values(&rt).unwrap(), RIGHT);
    }
}

#[test]
fn variables_that_would_overflow_the_stack_of_opencl_on_a_cpu_are_refused() {
    let rt = frozen("opencl");
    let device = rt
        .devices()
        .iter()
        .find(|it| it.kind == DeviceKind::SoftwareGpu)
        .expect("scripts/test installs PoCL");
    let body = "var kept: array<f32, 100000>; kept[i] = x[i]; y[i] += p.a * kept[p.n - 1 - i];";
    let kernels = rt.register(saxpy_reference("k.wgsl", saxpy_shader(body), GROUPS)).unwrap();
    let problem = Problem::new(kernels[0].operation(), [("n", 3)]).unwrap();
    let kernel = kernels[0].template().instantiate(&problem, device, &[]).unwrap();
    assert_has(&message(rt.compile(&kernel, &device.name)), &["k.wgsl:", "25600000 bytes"]);
}

#[test]
fn copies_of_an_array_that_would_overflow_that_stack_are_refused_too() {
    let shader = "var<workgroup> table: array<f32, 8000>;
        @group(0) @binding(0) var<storage, read_write> y: array<f32>;
        @compute @workgroup_size(512) fn main(@builtin(local_invocation_index) i: u32) {
            table[i] = y[i];
            workgroupBarrier();
            let copy = table;
            workgroupBarrier();
            table[i] = 0;
            workgroupBarrier();
            y[i] = copy[u32(y[i])];
        }";
    let rt = frozen("opencl0");
    if rt.devices()[0].kind == DeviceKind::SoftwareGpu {
        rt.register(saxpy_reference("k.wgsl", shader, "workgroups = [1]")).unwrap();
        assert_has(&message(three_values(&rt)), &["k.wgsl:", "16384000 bytes"]);
    }
}

#[test]
fn a_shader_is_not_offered_past_the_reach_of_its_indices() {
    for rt in native_devices().into_iter().map(frozen) {
        let mut device = rt.devices()[0].clone();
        device.limits.max_tensor_bytes = 1 << 40;
        let mut kernels = rt.kernels().target(device.target).list();
        kernels.retain(|kernel| kernel.operation().name() == "cast" && kernel.is_reference());
        let instantiate = |dtype: DType, n: usize| {
            let values = [("T", Value::from(dtype)), ("U", dtype.into()), ("n", n.into())];
            let problem = Problem::new(kernels[0].operation(), values).unwrap();
            kernels[0].template().instantiate(&problem, &device, &[])
        };
        instantiate(DType::F32, 1 << 31).unwrap();
        assert_has(&message(instantiate(DType::F32, (1 << 31) + 1)), &["`x`", "32-bit indices"]);
        assert_has(
            &message(instantiate(DType::U8, (1 << 32) + 5)),
            &["`x` has 4294967301 elements"],
        );
    }
}

/// Only a few rows of the matrix are not zero, so the CPU can give the answer from those alone.
#[test]
#[ignore = "it needs a device with 32 GiB"]
fn each_kind_of_kernel_is_right_on_a_tensor_of_8_gib() {
    const ROWS: usize = 1 << 16;
    const COLS: usize = 1 << 15;
    let marked = [0, ROWS / 4, ROWS / 2 - 1, ROWS / 2, ROWS - 1];
    let values = Vec::from_iter(signed(marked.len() * COLS, 1).iter().map(|value| value + 2.0));
    let call = |rt: &Runtime, name: &str, x: &Tensor, rows: &[usize], pin: &Constraints| {
        let (job, b) = (rt.job(name).constrain(pin), rt.tensor([COLS, 4], &values[..4 * COLS])?);
        let indices =
            rt.tensor([rows.len()], &Vec::from_iter(rows.iter().map(|&row| row as u32)))?;
        let (job, output) = match name {
            "add" => (job.arg("a", x).arg("b", x), "out"),
            "matmul" => (job.arg("a", x).arg("b", &b), "c"),
            "gather" => (job.arg("table", x).arg("indices", &indices), "out"),
            _ => (job.arg("x", x), "out"),
        };
        let mut out = job.call()?.tensor(output)?.clone();
        if name == "transpose" {
            out = rt.job(name).arg("x", &out).call()?.tensor("out")?.clone();
        }
        if matches!(name, "sum" | "gather") {
            return out.read::<f32>();
        }
        let rows = rows.iter().map(|&row| out.rows(row..=row)?.read::<f32>());
        Ok(rows.collect::<kernelyard::Result<Vec<_>>>()?.concat())
    };

    let cpu = frozen("cpu");
    let small = cpu.tensor([marked.len(), COLS], &values).unwrap();
    for rt in native_devices().into_iter().map(frozen) {
        let x = rt.zeros::<f32>([ROWS, COLS]).unwrap();
        for (row, values) in marked.into_iter().zip(values.chunks(COLS)) {
            x.rows(row..=row).unwrap().write(values).unwrap();
        }
        for (name, kernel) in [
            ("add", "plain"),
            ("add", "strided"),
            ("sum", "teams"),
            ("sum_rows", "teams"),
            ("softmax", "plain"),
            ("softmax", "online"),
            ("layer_norm", "teams"),
            ("matmul", "plain"),
            ("matmul", "thin"),
            ("gather", "plain"),
            ("transpose", "tiled"),
        ] {
            let parameters: &[_] = if kernel == "online" { &[("KEEP", 0.into())] } else { &[] };
            let got =
                call(&rt, name, &x, &marked, &Constraints::new().pin(kernel, parameters)).unwrap();
            let exact = call(&cpu, name, &small, &[0, 1, 2, 3, 4], &Constraints::new()).unwrap();
            let floor = if name == "layer_norm" { 1.0 } else { 0.0 };
            let is_near =
                |(got, exact): (&f32, &f32)| (got - exact).abs() <= 1e-3 * exact.abs().max(floor);
            assert!(
                got.len() == exact.len() && got.iter().zip(&exact).all(is_near),
                "{name}/{kernel} on {rt:?}"
            );
            println!("{name}/{kernel} is right on {rt:?}");
        }
    }
}
