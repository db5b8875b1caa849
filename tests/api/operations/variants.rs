//! A sample of every built-in kernel's variants, at sizes that are awkward or else aligned.

use std::num::NonZeroU32;

use fastrand::Rng;
use kernelyard::{
    Backend, ComputeKernel, Constraints, DeviceInfo, DeviceKind, Feature, KernelDescriptor,
    Problem, Runtime, Target, Value,
};
use kernelyard_core::kernel::CodeKind;
use kernelyard_native::cuda::Nvrtc;
use kernelyard_shader::{Dialect, Options, c_functions, shaders, translate};
use naga::back::{hlsl, msl};
use naga::valid::{Capabilities, ValidationFlags, Validator};

use super::case::Case;
use crate::support::{frozen, gpus, is_picked};

/// The only kernels that may go unchecked: they need matrix hardware.
const OPTIONAL_KERNELS: [&str; 3] = ["cooperative", "mma", "wgmma"];

/// Few drawn problems have a result of only zeros, so this many in a row mean a fault.
const MAX_DRAWS: usize = 20;

/// Draws a problem and a variant that accepts it. If `is_default`, that is the default variant.
fn draw(
    kernel: &KernelDescriptor,
    device: &DeviceInfo,
    is_default: bool,
    random: &mut Rng,
) -> ComputeKernel {
    let operation = kernel.operation();
    let mut attempt = || {
        let value = |name| {
            let sizes: &[usize] = match (operation.name(), name) {
                (_, "T") => {
                    let typed = usize::from(operation.name() == "where");
                    return random
                        .choice(&operation.tensors()[typed].dtypes)
                        .copied()
                        .map(Value::from);
                }
                (_, "U" | "I") => {
                    return random.choice(&operation.tensors()[1].dtypes).copied().map(Value::from);
                }
                ("attention", "M") => {
                    return random.choice(&operation.tensors()[3].dtypes).copied().map(Value::from);
                }
                (_, "causal" | "interleaved" | "ceil_mode" | "count_include_pad") => {
                    return Some(random.bool().into());
                }
                (_, "r" | "s") if kernel.name() == "winograd" => &[3],
                (_, "stride_h" | "stride_w" | "groups") if kernel.name() == "winograd" => &[1],
                (_, "kernel_h" | "kernel_w") => &[1, 2, 3, 8],
                ("max_pool2d" | "avg_pool2d", "planes" | "h" | "w") => &[1, 3, 8, 17, 70],
                ("top_k", "k") => &[1, 3, 8, 13, 130],
                ("top_k", "cols") => &[3, 64, 129, 1000, 9001],
                (_, "pairs") => &[1, 2, 6, 32],
                (_, "queries") => &[1, 3, 33, 70],
                (_, "keys") => &[1, 3, 64, 129, 600],
                ("cumsum" | "log_softmax", "cols") => &[1, 3, 128, 129, 1000, 9001],
                ("scatter_add" | "index_add", "n") => &[1, 3, 129, 1000],
                (_, "a_t" | "b_t" | "relu" | "gelu") => return Some(random.bool().into()),
                (_, name) if name.starts_with("has_") => return Some(random.bool().into()),
                (_, "batch" | "r" | "s" | "stride_h" | "stride_w" | "kv_heads")
                | ("conv2d" | "conv2d_nhwc", "n") => &[1, 2, 3],
                (_, "pad_h" | "pad_w") => &[0, 1, 4],
                (_, "dilation_h" | "dilation_w") => &[1, 1, 3],
                (_, "groups") => &[1, 2, 3, 8, 17],
                (_, "heads" | "tokens") => &[1, 2, 6],
                (_, "bits") => &[4, 8],
                (_, "group") => &[32, 128, 3, 20],
                ("matmul_quantized", "k") => &[6, 60, 96, 384, 4480],
                (_, "dim") if kernel.template().code_kind() == CodeKind::Cuda => &[8, 64, 104, 256],
                (_, "dim") => &[1, 5, 12, 64],
                ("conv2d" | "conv2d_nhwc", _) => &[1, 3, 8, 17, 32, 70],
                (_, name) if !operation.dimensions().iter().any(|known| known == name) => {
                    return None;
                }
                _ => &[1, 3, 127, 129, 1000, 2, 4, 8, 128, 260, 9001, 50_004],
            };
            random.choice(sizes).map(|&size| size.into())
        };
        let values = Vec::from_iter(operation.variables().map(value));
        let named =
            operation.variables().zip(values).filter_map(|(name, value)| Some((name, value?)));
        let problem = Problem::new(operation, named)
            .ok()
            .filter(|problem| problem.flops() < 1e8 && problem.bytes() < 5 << 20)?;
        let parameters = Vec::from_iter(kernel.template().parameters().iter().map(|parameter| {
            let index = if is_default { 0 } else { random.usize(..parameter.values.len()) };
            (parameter.name.as_str(), parameter.values[index].clone())
        }));
        kernel.template().instantiate(&problem, device, &parameters).ok()
    };
    (0..100_000)
        .find_map(|_| attempt())
        .unwrap_or_else(|| panic!("{kernel:?} accepts no drawn problem"))
}

/// Draws a variant, and returns its problem with that variant pinned.
///
/// A pinned variant must be proven before it serves. That is impossible where the right result is
/// all zeros, as for the argmax of one element, so such a draw is replaced by another.
fn draw_provable(
    rt: &Runtime,
    kernel: &KernelDescriptor,
    is_default: bool,
    random: &mut Rng,
) -> Problem {
    for _ in 0..MAX_DRAWS {
        let variant = draw(kernel, &rt.devices()[0], is_default, random);
        let parameters =
            Vec::from_iter(variant.parameters().map(|(name, value)| (name, value.clone())));
        let pin = Constraints::new().pin(kernel.name(), &parameters);
        let pinned = variant.problem().clone().constrained(&pin);
        match rt.explain(&pinned) {
            Ok(_) => return pinned,
            Err(error) if error.to_string().contains("nothing to compare") => {
                println!("drawing again, since {pinned} proves nothing: {error}");
            }
            Err(error) => panic!("{pinned}: {error}"),
        }
    }
    panic!("{} could not be proven on any of {MAX_DRAWS} problems", kernel.template())
}

/// Checks every kernel of the wanted operations, and more variants of a kernel that has more.
/// `KERNELYARD_VARIANTS` multiplies their number.
fn sample(device: &str, is_wanted: impl Fn(&str) -> bool) {
    let rt = frozen(device);
    let info = &rt.devices()[0];
    let factor = std::env::var("KERNELYARD_VARIANTS")
        .map_or(1, |factor| factor.parse::<NonZeroU32>().unwrap().get());
    let mut checked = 0;
    for kernel in rt.kernels().target(info.target).list() {
        let template = kernel.template();
        // A library may not be installed, and has tests of its own.
        if !is_wanted(kernel.operation().name())
            || !is_picked(kernel.operation().name())
            || template.library().is_some()
            || !info.accepts(template.code_kind())
        {
            continue;
        }
        // These differ from `eq` and `lt` in one operator, and have a test of their own.
        if ["ne", "le", "gt", "ge"].contains(&kernel.operation().name()) {
            continue;
        }
        if let Some(missing) = template.features().iter().find(|it| !info.features.contains(it)) {
            assert!(OPTIONAL_KERNELS.contains(&kernel.name()), "{template} needs {missing}");
            println!("skipping {template}, since {} lacks {missing}", info.name);
            continue;
        }
        // Their proofs are slow in software, and attention.rs has each kernel's default variant.
        let is_attention = group(kernel.operation().name()) == Group::Attention;
        if info.kind == DeviceKind::SoftwareGpu && is_attention && !kernel.is_reference() {
            continue;
        }
        let mut random = Rng::with_seed(kernel.id().to_string().parse().unwrap());
        let count = if info.target == Target::Cpu {
            12
        } else if info.backend == Backend::OpenCl && info.kind == DeviceKind::SoftwareGpu {
            // PoCL takes many seconds over a large kernel.
            1
        } else if template.code_kind() == CodeKind::Cuda {
            // Its layouts and types are compiled in, and no other device tests them.
            12
        } else if info.kind == DeviceKind::SoftwareGpu && is_attention {
            1
        } else if kernel.operation().name() == "matmul_quantized" {
            // Its tiles are matmul's, which are sampled there, and it has tests of its own.
            2
        } else {
            1 + template.variants().ilog2().pow(2) / 16
        };
        for turn in 0..factor * count {
            Case::new(&rt, draw_provable(&rt, &kernel, turn == 0, &mut random), turn.into())
                .check();
            checked += 1;
        }
    }
    println!("checked {checked} variants");
    assert!(checked > 0 || std::env::var("OPERATIONS").is_ok(), "no kernel is in this group");
}

/// Shaders are checked in groups, which run in parallel. Every operation is in exactly one.
#[derive(PartialEq)]
enum Group {
    Matmul,
    OtherProducts,
    Attention,
    RowReductions,
    Rest,
}

fn group(operation: &str) -> Group {
    match operation {
        "matmul" => Group::Matmul,
        "batched_matmul" | "matmul_i8" | "matmul_quantized" | "conv2d" | "conv2d_nhwc" => {
            Group::OtherProducts
        }
        "attention" | "causal_attention" => Group::Attention,
        _ if operation.ends_with("_rows") => Group::RowReductions,
        _ => Group::Rest,
    }
}

#[test]
fn the_cpus_kernels_match_f64() {
    sample("cpu", |_| true);
}

#[test]
fn the_shaders_of_matmul_match_f64() {
    gpus().into_iter().for_each(|gpu| sample(gpu, |name| group(name) == Group::Matmul));
}

#[test]
fn the_shaders_of_other_products_match_f64() {
    gpus().into_iter().for_each(|gpu| sample(gpu, |name| group(name) == Group::OtherProducts));
}

#[test]
fn the_shaders_of_attention_match_f64() {
    gpus().into_iter().for_each(|gpu| sample(gpu, |name| group(name) == Group::Attention));
}

#[test]
fn the_shaders_of_reductions_by_row_match_f64() {
    gpus().into_iter().for_each(|gpu| sample(gpu, |name| group(name) == Group::RowReductions));
}

#[test]
fn all_other_shaders_match_f64() {
    gpus().into_iter().for_each(|gpu| sample(gpu, |name| group(name) == Group::Rest));
}

#[test]
fn every_shader_translates_to_metal_and_direct3d_unless_it_is_for_other_apis() {
    let rt: Runtime = frozen("gpu");
    let (mut device, mut random) = (rt.devices()[0].clone(), Rng::with_seed(0));
    device.features.extend([Feature::CooperativeMatrices, Feature::SubgroupsOf32]);
    device.limits.max_workgroup_bytes = 48 << 10;
    let kernels = rt.kernels().target(Target::Gpu).list();
    let picked = kernels.into_iter().filter(|it| is_picked(it.operation().name()));
    for kernel in picked.filter(|it| it.template().code_kind() == CodeKind::Shader) {
        let variants =
            [true, false, false].map(|is_default| draw(&kernel, &device, is_default, &mut random));
        let passes = Vec::from_iter(variants.iter().flat_map(|variant| variant.passes().unwrap()));
        assert!(!passes.is_empty(), "{kernel:?} has no shader to translate");
        for pass in passes {
            let module = naga::front::wgsl::parse_str(&pass.source).unwrap();
            let info = Validator::new(ValidationFlags::all(), Capabilities::all())
                .validate(&module)
                .unwrap();
            if kernel.template().backends() == [Backend::Vulkan, Backend::Cuda] {
                naga::back::spv::write_vec(&module, &info, &Default::default(), None).unwrap();
                continue;
            }
            let metal = msl::Options { lang_version: (2, 4), ..Default::default() };
            let (_, translated) =
                msl::write_string(&module, &info, &metal, &Default::default()).unwrap();
            assert!(translated.entry_point_names.iter().all(Result::is_ok), "{kernel:?}");
            let direct3d =
                hlsl::Options { shader_model: hlsl::ShaderModel::V6_2, ..Default::default() };
            let translated = hlsl::Writer::new(String::new(), &direct3d, &Default::default())
                .write(&module, &info, None)
                .unwrap();
            assert!(translated.entry_point_names.iter().all(Result::is_ok), "{kernel:?}");
        }
    }
}

/// NVRTC needs no card, so this runs everywhere.
#[test]
fn every_kernel_compiles_with_nvrtc() {
    const ARCHITECTURE: i32 = 90;

    let environment = concat!(env!("CARGO_MANIFEST_DIR"), "/target/python");
    let nvrtc =
        Nvrtc::find(ARCHITECTURE, 13, &[environment.into()]).expect("scripts/test installs it");
    let rt = frozen("opencl0");
    let (mut device, mut random) = (rt.devices()[0].clone(), Rng::with_seed(0));
    (device.limits.max_threads, device.limits.max_workgroup_bytes) = (1024, 48 << 10);
    device.backend = Backend::Cuda;
    device.accepted_code = &[CodeKind::Shader, CodeKind::Cuda];
    device.features.extend([Feature::Subgroups, Feature::WarpgroupMatrices]);
    device.features.extend([Feature::CooperativeMatrices, Feature::SubgroupsOf32]);
    let kernels = rt.kernels().target(Target::Gpu).list();
    assert!(kernels.len() > 50);
    let picked = kernels.into_iter().filter(|it| is_picked(it.operation().name()));
    for kernel in picked.filter(|it| device.accepts(it.template().code_kind())) {
        let variant = draw(&kernel, &device, false, &mut random);
        if kernel.template().code_kind() == CodeKind::Cuda {
            let [function] = &c_functions(&variant).unwrap()[..] else { panic!("{variant:?}") };
            let checked = nvrtc.compile_c(function).and_then(|module| module.check(function));
            checked.unwrap_or_else(|error| panic!("{variant:?}: {error}"));
            continue;
        }
        for shader in shaders(&variant).unwrap() {
            let options = Options { dialect: Dialect::Cuda, is_built_in: true };
            let cubin = translate(&shader, options)
                .and_then(|source| nvrtc.compile(&source, Dialect::Cuda.compiler_options()))
                .unwrap_or_else(|error| panic!("{variant:?}: {error}"));
            assert!(cubin.starts_with(b"\x7fELF"), "{variant:?}");
        }
    }
}
