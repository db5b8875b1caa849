//! A sample of every built-in kernel's variants, at sizes that are awkward or else aligned.

use fastrand::Rng;
use kernelyard::{
    Backend, ComputeKernel, Constraints, DeviceInfo, Feature, KernelDescriptor, Problem, Runtime,
    Target, Value,
};
use naga::back::{hlsl, msl};
use naga::valid::{Capabilities, ValidationFlags, Validator};

use super::case::Case;
use crate::support::frozen;

/// A variant, which is the default one if it `is_first`, for a problem that it is meant for.
fn draw(
    kernel: &KernelDescriptor,
    device: &DeviceInfo,
    is_first: bool,
    random: &mut Rng,
) -> ComputeKernel {
    let operation = kernel.operation();
    let mut attempt = || {
        let value = |name| {
            let sizes: &[usize] = match (operation.name(), name) {
                (_, "T") => {
                    return random.choice(&operation.tensors()[0].dtypes).copied().map(Value::from);
                }
                (_, "U") => {
                    return random.choice(&operation.tensors()[1].dtypes).copied().map(Value::from);
                }
                (_, "a_t" | "b_t" | "relu" | "gelu") => return Some(random.bool().into()),
                (_, name) if name.starts_with("has_") => return Some(random.bool().into()),
                (_, "batch" | "r" | "s" | "stride_h" | "stride_w" | "kv_heads")
                | ("conv2d", "n") => &[1, 2, 3],
                (_, "pad_h" | "pad_w") => &[0, 1, 4],
                (_, "heads" | "tokens") => &[1, 2, 6],
                (_, "dim") => &[1, 5, 12, 64],
                ("conv2d", _) => &[1, 3, 8, 17, 32, 70],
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
            let index = if is_first { 0 } else { random.usize(..parameter.values.len()) };
            (parameter.name.as_str(), parameter.values[index].clone())
        }));
        kernel.template().instantiate(&problem, device, &parameters).ok()
    };
    (0..100_000)
        .find_map(|_| attempt())
        .unwrap_or_else(|| panic!("{kernel:?} is meant for nothing"))
}

/// Checks more variants of a kernel that has more. `KERNELYARD_VARIANTS` multiplies their number.
fn sample(device: &str, is_wanted: impl Fn(&str) -> bool) {
    let rt = frozen(device);
    let (info, factor) = (
        &rt.devices()[0],
        std::env::var("KERNELYARD_VARIANTS").map_or(1, |count| count.parse().unwrap()),
    );
    let mut kernels = rt.kernels().target(info.target).list();
    kernels.retain(|kernel| {
        is_wanted(kernel.operation().name())
            && kernel.template().features().iter().all(|feature| info.features.contains(feature))
    });
    assert!(!kernels.is_empty());
    for kernel in &kernels {
        let mut random = Rng::with_seed(kernel.id().to_string().parse().unwrap());
        let count = if info.target == Target::Cpu {
            12
        } else {
            1 + kernel.template().variants().ilog2().pow(2) / 16
        };
        for turn in 0..factor * count {
            let variant = draw(kernel, info, turn == 0, &mut random);
            let parameters =
                Vec::from_iter(variant.parameters().map(|(name, value)| (name, value.clone())));
            let pinned = variant
                .problem()
                .clone()
                .constrained(&Constraints::new().pin(kernel.name(), &parameters));
            // A pin cannot be proven by a result of zeros, such as the argmax of one element.
            if !rt
                .explain(&pinned)
                .is_err_and(|error| error.to_string().contains("nothing to compare"))
            {
                Case::new(&rt, pinned, turn.into()).check();
            }
        }
    }
}

#[test]
fn the_cpus_kernels_match_f64() {
    sample("cpu", |_| true);
}

#[test]
fn the_shaders_of_matmul_match_f64() {
    sample("gpu", |name| name == "matmul");
}

#[test]
fn the_shaders_of_other_products_match_f64() {
    sample("gpu", |name| matches!(name, "batched_matmul" | "matmul_i8" | "conv2d"));
}

#[test]
fn the_shaders_of_reductions_by_row_match_f64() {
    sample("gpu", |name| name.ends_with("_rows"));
}

#[test]
fn all_other_shaders_match_f64() {
    sample("gpu", |name| !name.contains("matmul") && name != "conv2d" && !name.ends_with("_rows"));
}

#[test]
fn every_shader_translates_to_metal_and_direct3d_unless_it_is_for_vulkan_alone() {
    let rt: Runtime = frozen("gpu");
    let (mut device, mut random) = (rt.devices()[0].clone(), Rng::with_seed(0));
    device.features.extend([Feature::CooperativeMatrices, Feature::SubgroupsOf32]);
    device.limits.max_workgroup_bytes = 48 << 10;
    for kernel in rt.kernels().target(Target::Gpu).list() {
        let variants =
            [true, false, false].map(|is_first| draw(&kernel, &device, is_first, &mut random));
        for pass in variants.iter().flat_map(|variant| variant.passes().unwrap()) {
            let module = naga::front::wgsl::parse_str(&pass.source).unwrap();
            let info = Validator::new(ValidationFlags::all(), Capabilities::all())
                .validate(&module)
                .unwrap();
            if kernel.template().backends() == [Backend::Vulkan] {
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
