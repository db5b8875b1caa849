//! A CPU and a GPU that take different kernels.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::device::Device;
use crate::kernel::{Backend, ComputeKernel, DType, DeviceKind, Feature, KernelFile, Problem};
use crate::kernel::{Slot, Value};
use crate::message::Order;
use crate::{Result, Runtime};
use kernelyard_core::device::sim::Sim;

const LENGTH: usize = 8;

/// Far more than three kernels need, so that a selector that is stuck fails the test.
const MAX_JOBS: usize = 20_000;

const TOML: &str = r#"
    [operation]
    name = "double"
    args = [
      { name = "x", access = "read", type = "f32", shape = ["n"] },
      { name = "out", access = "write", type = "f32", shape = ["n"] },
    ]
    [[kernel]]
    name = "loop"
    function = "loop"
    reference = true
    [[kernel]]
    name = "slow"
    source = "slow.wgsl"
    reference = true
    params = { FACTOR = 0.0 }
    workgroups = ["n"]
    [[kernel]]
    name = "fast"
    source = "fast.wgsl"
    workgroups = ["n"]
"#;

fn shader(factor: &str) -> String {
    format!(
        "@group(0) @binding(0) var<storage, read> x: array<f32>;
        @group(0) @binding(1) var<storage, read_write> out: array<f32>;
        @compute @workgroup_size(1)
        fn main(@builtin(global_invocation_id) id: vec3u) {{ out[id.x] = {factor} * x[id.x]; }}"
    )
}

/// Computes what [`shader`] does.
fn interpret(kernel: &ComputeKernel, mut slots: Vec<Slot<'_>>, _: &[Value]) -> Result<()> {
    let factor = kernel.parameters().find_map(|(_, value)| value.as_f64()).unwrap_or(2.0) as f32;
    let [Slot::Input(x), Slot::Output(Some(out))] = &mut slots[..] else { panic!("{kernel}") };
    let (x, out): (&[f32], &mut [f32]) = (bytemuck::cast_slice(x), bytemuck::cast_slice_mut(out));
    out.iter_mut().zip(x).for_each(|(out, x)| *out = factor * x);
    Ok(())
}

fn time(order: &Order, _: Duration) -> Result<Duration> {
    let name = order.action.kernel().map(|kernel| kernel.template().name());
    Ok(Duration::from_micros(match name {
        Some("loop") => 5000,
        Some("slow") => 1000,
        Some("fast") => 200,
        _ => 1,
    }))
}

/// The GPU's reference multiplies by this factor, and every other kernel by 2.
fn start(reference_factor: f64) -> Runtime {
    let mut gpu = Sim::gpu("gpu", time);
    gpu.interpreter = interpret;
    let devices: Vec<Box<dyn Device>> =
        vec![Box::new(Sim::new("cpu", DeviceKind::Cpu, time)), Box::new(gpu)];
    let rt = Runtime::builder().without_profile().budget(1.0).build_on(devices).unwrap();
    rt.register(file(reference_factor, "1", "")).unwrap();
    rt
}

/// `version` is that of the CPU's reference, and `comment` ends the source of the GPU's.
fn file(reference_factor: f64, version: &str, comment: &str) -> KernelFile {
    KernelFile::from_text("double.toml", TOML)
        .source("slow.wgsl", format!("override FACTOR: f32;\n{}{comment}", shader("FACTOR")))
        .source("fast.wgsl", shader("2.0"))
        .parameter("FACTOR", reference_factor)
        .function("loop", version, |call| {
            let x = call.input::<f32>("x")?;
            call.output::<f32>("out")?.iter_mut().zip(x).for_each(|(out, x)| *out = 2.0 * x);
            Ok(())
        })
}

/// Serves one job on a device, and returns the name of its kernel and its output.
fn serve_on(rt: &Runtime, device: &str) -> Result<(String, Vec<f32>)> {
    let (x, out) = (rt.tensor([LENGTH], &[1.5f32; LENGTH])?, rt.zeros::<f32>([LENGTH])?);
    out.pin_to(device)?;
    let report = rt.job("double").arg("x", &x).arg("out", &out).submit()?.wait()?;
    // Waits until the selector has received the job's sample.
    rt.statistics()?;
    Ok((report.selection().chosen.kernel.clone(), out.read()?))
}

fn doubled_by(kernel: &str) -> (String, Vec<f32>) {
    (kernel.into(), vec![3.0; LENGTH])
}

#[test]
fn each_device_is_served_by_the_fastest_kernel_for_its_own_target() {
    let rt = start(2.0);
    assert_eq!(serve_on(&rt, "gpu").unwrap(), doubled_by("slow"));
    assert!((0..MAX_JOBS).any(|_| serve_on(&rt, "gpu").unwrap() == doubled_by("fast")));
    assert_eq!(serve_on(&rt, "cpu").unwrap(), doubled_by("loop"));
}

#[test]
fn a_gpu_reference_is_quarantined_if_the_cpu_reference_agrees_with_its_rival() {
    let rt = start(3.0);
    // Once its reference is quarantined, the GPU may have no kernel to serve a job with.
    assert!((0..MAX_JOBS).any(|_| serve_on(&rt, "gpu").is_err() || !rt.quarantines().is_empty()));
    let quarantined = Vec::from_iter(rt.quarantines().into_iter().map(|it| it.candidate));
    assert_eq!(quarantined.len(), 1, "{quarantined:?}");
    assert!(quarantined[0].starts_with("double/slow"), "{quarantined:?}");
    assert_eq!(serve_on(&rt, "cpu").unwrap(), doubled_by("loop"));
}

#[test]
fn a_proof_outlives_an_edit_to_any_reference_but_the_one_that_it_used() {
    let rt = start(2.0);
    assert!((0..MAX_JOBS).any(|_| serve_on(&rt, "gpu").unwrap() == doubled_by("fast")));
    // With no more trials, a proof that is lost stays lost.
    rt.pause_learning();
    rt.replace(file(2.0, "2", "")).unwrap();
    assert_eq!(serve_on(&rt, "gpu").unwrap(), doubled_by("fast"));
    rt.replace(file(2.0, "2", "// Edited.")).unwrap();
    assert_eq!(serve_on(&rt, "gpu").unwrap(), doubled_by("slow"));
}

#[test]
fn a_cards_other_api_is_a_candidate_only_for_the_problems_of_a_kernel_that_needs_it() {
    let api = |name, backend, address: &str| -> Box<dyn Device> {
        let mut gpu = Sim::gpu(name, time);
        (gpu.info.backend, gpu.info.pci_address) = (backend, Some(address.into()));
        gpu.info.features = vec![Feature::F16, Feature::SubgroupsOf32];
        if backend == Backend::Vulkan {
            gpu.info.features.push(Feature::CooperativeMatrices);
        }
        gpu.info.is_standby = backend == Backend::Vulkan;
        Box::new(gpu)
    };
    let devices = vec![
        api("cuda0", Backend::Cuda, "1"),
        api("gpu0", Backend::Vulkan, "1"),
        api("gpu1", Backend::Vulkan, "2"),
    ];
    let rt = Runtime::builder().without_profile().build_on(devices).unwrap();
    let devices_for = |operation: &str, values: &[(&str, Value)]| {
        let problem = Problem::new(&rt.operation(operation).unwrap(), values.to_vec()).unwrap();
        let selection = rt.explain(&problem).unwrap();
        let names = BTreeSet::from_iter(selection.candidates().map(|it| it.device.clone()));
        Vec::from_iter(names).join(" ")
    };
    let sizes = ["m", "n", "k"].map(|name| (name, Value::from(256)));
    let matmul =
        |dtype: DType| devices_for("matmul", &[&sizes[..], &[("T", dtype.into())]].concat());
    assert_eq!([matmul(DType::F32), matmul(DType::F16)], ["cuda0", "cuda0 gpu0"]);

    rt.register(file(2.0, "1", "")).unwrap();
    assert_eq!(devices_for("double", &[("n", 8.into())]), "cuda0");
    let glsl = "#version 450\nbuffer X { float x[]; }; buffer Out { float o[]; }; void main() { o[0] = x[0]; }";
    let kernel = "operation = 'double'\n[[kernel]]\nname = 'glsl'\nsource = 'k.comp'\nbind = { o = 'out' }\nworkgroups = [1]";
    rt.register(KernelFile::from_text("glsl.toml", kernel).source("k.comp", glsl)).unwrap();
    assert_eq!(devices_for("double", &[("n", 8.into())]), "cuda0 gpu0");
}
