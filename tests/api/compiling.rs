//! Compiled kernels, and their cache.

use kernelyard::{KernelDescriptor, KernelFile, Problem, Result, Runtime};

use crate::support::{assert_has, message, on, saxpy, saxpy_shader, three_values};

const SOURCE: &str = "override SIZE: u32;
var<workgroup> staged: array<f32, SIZE>;
@group(1) @binding(0) var<storage, read> spare: array<f32>;
";

fn start(body: &str) -> (Runtime, KernelDescriptor) {
    let rt = on("gpu").mode(kernelyard::Mode::Frozen).kernel_cache_capacity(8).build().unwrap();
    let keys = "[[kernel]]\nname = 'k'\nsource = 'k.wgsl'\nreference = true\nworkgroups = [1]
        tune = { SIZE = [3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 1000000] }";
    let kernel = rt
        .register(saxpy(keys).source("k.wgsl", format!("{SOURCE}{}", saxpy_shader(body))))
        .unwrap()
        .remove(0);
    (rt, kernel)
}

fn compile(rt: &Runtime, kernel: &KernelDescriptor, size: u32) -> Result<kernelyard::Kernel> {
    let problem = Problem::new(kernel.operation(), [("n", 3)])?;
    rt.compile(
        &kernel.template().instantiate(&problem, &rt.devices()[0], &[("SIZE", size.into())])?,
        "gpu0",
    )
}

const STAGED: &str = "staged[i] = x[i]; y[i] += p.a * staged[i];";

#[test]
fn a_compiled_kernel_reports_on_itself() {
    let (rt, kernel) = start(STAGED);
    let compiled = compile(&rt, &kernel, 12).unwrap();
    assert_eq!((&*compiled.device, compiled.workgroup_bytes, compiled.hits), ("gpu0", 48, 0));
    assert_eq!(compiled.source_bytes, kernel.template().source().unwrap().len());
    assert_eq!(compiled.warnings, ["k.wgsl:3: the entry point never uses `spare`"]);
    assert_has(
        &message(compile(&rt, &kernel, 1_000_000)),
        &["k.wgsl:9", "4000000 bytes", "max_workgroup_bytes"],
    );
}

#[test]
fn a_variable_that_only_another_pass_uses_gets_no_warning() {
    let rt = on("gpu").build().unwrap();
    let keys = "[[kernel]]\nname = 'k'\nsource = 'k.wgsl'\nreference = true\ntune = { SIZE = [3] }
        pass = [{ entry = 'main', workgroups = [1] }, { entry = 'double', workgroups = [1] }]";
    let double = "@compute @workgroup_size(1) fn double() { y[0] *= 2; }";
    let source = format!("{SOURCE}{}\n{double}", saxpy_shader(STAGED));
    let kernel = rt.register(saxpy(keys).source("k.wgsl", source)).unwrap().remove(0);
    let warnings = compile(&rt, &kernel, 3).unwrap().warnings;
    assert!(!warnings.is_empty() && warnings.iter().all(|each| each.contains("`spare`")));
}

#[test]
fn the_kernel_that_was_used_longest_ago_makes_room_and_can_come_back() {
    let (rt, kernel) = start(STAGED);
    let sizes = || {
        let cache = rt.kernel_cache("gpu0").unwrap();
        let held = Vec::from_iter(
            cache.kernels.iter().map(|kernel| (kernel.workgroup_bytes / 4, kernel.hits)),
        );
        (held, [cache.hits, cache.misses, cache.evictions])
    };
    (0..3).for_each(|_| assert_eq!(three_values(&rt).unwrap(), [12.0, 24.0, 36.0]));
    assert_eq!(sizes(), (vec![(3, 2)], [2, 1, 0]));

    for size in [4, 5, 6, 7, 8, 9, 10, 4, 11, 12] {
        compile(&rt, &kernel, size).unwrap();
    }
    assert_eq!(
        sizes(),
        (vec![(12, 0), (11, 0), (4, 1), (10, 0), (9, 0), (8, 0), (7, 0), (6, 0)], [3, 10, 2])
    );
    assert_eq!(three_values(&rt).unwrap(), [12.0, 24.0, 36.0]);
    assert_eq!(sizes().1, [3, 11, 3]);
}

#[test]
fn a_variant_that_does_not_compile_is_an_error_and_the_device_goes_on() {
    let (rt, _) = start(STAGED);
    let source = "#version 450
        layout(local_size_x = 1) in;
        layout(binding = 0) buffer Y { float y[]; };
        void main() { int a[SIZE][4]; y[0] += float(a[0][0]); }";
    let toml = "operation = 'saxpy'\n[[kernel]]\nname = 'odd'\nsource = 'o.comp'\nworkgroups = [1]\ntune = { SIZE = [3, 40000, 2147483647] }";
    let odd = rt
        .register(KernelFile::from_text("odd.toml", toml).source("o.comp", source))
        .unwrap()
        .remove(0);
    assert_has(
        &message(compile(&rt, &odd, 2147483647)),
        &["saxpy/odd SIZE=2147483647 does not compile", "4 GiB"],
    );
    assert_has(&message(compile(&rt, &odd, 40000)), &["variable takes 640000 bytes", "524288"]);
    let source = "@group(0) @binding(0) var<storage, read_write> y: array<f32>;
        const SIZE = {{ SIZE }};
        @compute @workgroup_size(1) fn main() { var a: array<vec4f, SIZE>; y[0] += a[u32(y[1])].x; }";
    let toml = toml.replace("o.comp", "o.wgsl").replace("odd", "wide").replace(", 2147483647", "");
    let file = KernelFile::from_text("wide.toml", &toml).source("o.wgsl", source);
    let wide = rt.register(file).unwrap().remove(0);
    assert_has(&message(compile(&rt, &wide, 40000)), &["variable takes 640000 bytes"]);
    compile(&rt, &odd, 3).unwrap();
    assert_eq!(three_values(&rt).unwrap(), [12.0, 24.0, 36.0]);
}
