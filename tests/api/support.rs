//! Runtimes and data for tests.

use std::io::Write;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use kernelyard::{
    CheckOutcome, DType, KernelDescriptor, KernelFile, Mode, Result, Runtime, RuntimeBuilder,
    Tensor, bf16, f16,
};

/// Every test that names a device runs on both. A machine with no GPU driver fails them.
pub const DEVICES: [&str; 2] = ["cpu", "gpu"];

/// The devices that operations and memory are tested on: the CPU, wgpu's first, and all of OpenCL's
/// and CUDA's. `KERNELYARD_DEVICES`, a list with commas, names others instead.
pub fn all_devices() -> Vec<&'static str> {
    static NAMES: LazyLock<Vec<String>> = LazyLock::new(|| {
        if let Ok(names) = std::env::var("KERNELYARD_DEVICES") {
            return names.split(',').map(String::from).collect();
        }
        let names = |rt: Runtime| Vec::from_iter(rt.devices().iter().map(|it| it.name.clone()));
        let cuda = on("cuda").build().map_or_else(
            |error| {
                // Unlike `eprintln!`, this is shown for a test that passes.
                let _ = writeln!(std::io::stderr(), "Nothing is run on CUDA: {error}");
                Vec::new()
            },
            names,
        );
        [vec!["cpu".into(), "gpu0".into()], names(frozen("opencl")), cuda].concat()
    });
    NAMES.iter().map(String::as_str).collect()
}

/// Those of [`all_devices`] that run shaders.
pub fn gpus() -> Vec<&'static str> {
    all_devices().into_iter().filter(|&name| name != "cpu").collect()
}

/// Those of [`all_devices`] that are CUDA's or OpenCL's.
pub fn native_devices() -> Vec<&'static str> {
    gpus().into_iter().filter(|name| !name.starts_with("gpu")).collect()
}

/// A frozen runtime for each of [`all_devices`] in turn.
pub fn frozen_on_each() -> impl Iterator<Item = Runtime> {
    all_devices().into_iter().map(frozen)
}

/// Whether `OPERATIONS`, a list with commas, is unset or has this one.
pub fn is_picked(operation: &str) -> bool {
    std::env::var("OPERATIONS").map_or(true, |names| names.split(',').any(|it| it == operation))
}

pub fn on(device: &str) -> RuntimeBuilder {
    Runtime::builder().devices([device]).without_profile().disk_cache_limit(0)
}

pub fn frozen(device: &str) -> Runtime {
    on(device).mode(Mode::Frozen).build().expect("scripts/test installs software GPU drivers")
}

/// Values from -1 to 1 that have no symmetry.
pub fn signed(count: usize, seed: u64) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| 2.0 * random.f32() - 1.0).collect()
}

/// A tensor's elements, whatever their type.
pub fn values(tensor: &Tensor) -> Vec<f64> {
    fn read<T: bytemuck::Pod + Into<f64>>(tensor: &Tensor) -> Vec<f64> {
        tensor.read::<T>().unwrap().into_iter().map(Into::into).collect()
    }
    match tensor.dtype() {
        DType::F16 => read::<f16>(tensor),
        DType::BF16 => read::<bf16>(tensor),
        DType::Bool => tensor.read::<bool>().unwrap().into_iter().map(f64::from).collect(),
        DType::I64 => tensor.read::<i64>().unwrap().into_iter().map(|it| it as f64).collect(),
        DType::I8 => read::<i8>(tensor),
        DType::U8 => read::<u8>(tensor),
        DType::I32 => read::<i32>(tensor),
        DType::U32 => read::<u32>(tensor),
        _ => read::<f32>(tensor),
    }
}

pub fn message<T>(result: Result<T>) -> String {
    result.err().expect("this should have failed").to_string()
}

/// Repeats `step` until it says that it is done. The limit only keeps a failure from hanging.
pub fn until(what: &str, mut step: impl FnMut() -> bool) {
    let started = Instant::now();
    while !step() {
        assert!(started.elapsed() < Duration::from_secs(180), "never happened: {what}");
    }
}

/// `y += a * x`, with these `[[kernel]]` tables.
pub fn saxpy(kernels: &str) -> KernelFile {
    let operation = r#"[operation]
name = "saxpy"
args = [
  { name = "x", access = "read", type = "f32", shape = ["n"] },
  { name = "y", access = "read_write", type = "f32", shape = ["n"] },
  { name = "a", type = "f32" },
]
"#;
    KernelFile::from_text("saxpy.toml", &format!("{operation}{kernels}"))
}

/// [`saxpy`] with this shader as its only kernel.
pub fn saxpy_reference(name: &str, source: impl AsRef<[u8]>, keys: &str) -> KernelFile {
    let kernel = format!("[[kernel]]\nname = 'k'\nsource = '{name}'\nreference = true\n{keys}");
    saxpy(&kernel).source(name, source)
}

/// A shader for [`saxpy`] that runs `body` for each index `i`.
pub fn saxpy_shader(body: &str) -> String {
    format!(
        "struct Params {{ a: f32, n: u32 }}
@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read> x: array<f32>;
@group(0) @binding(2) var<storage, read_write> y: array<f32>;
@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {{
    let i = id.x;
    if i < p.n {{ {body} }}
}}"
    )
}

/// What [`three_values`] should give.
pub const RIGHT: [f32; 3] = [12.0, 24.0, 36.0];

/// Runs [`saxpy`] on three known values.
pub fn three_values(rt: &Runtime) -> Result<Vec<f32>> {
    let (x, y) = (rt.tensor([3], &[1.0f32, 2.0, 3.0])?, rt.tensor([3], &[10.0f32, 20.0, 30.0])?);
    rt.job("saxpy").arg("x", &x).arg("y", &y).arg("a", 2).submit()?;
    y.read()
}

/// What a check finds on the first device that runs the kernel.
pub fn outcome(rt: &Runtime, kernel: &KernelDescriptor) -> CheckOutcome {
    rt.check(kernel).unwrap().remove(0).outcome
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| text.contains(part)), "{text}\ndoes not have all of {parts:?}");
}
