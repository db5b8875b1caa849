//! The kernel files alone, on a device whose libraries take every call.

use std::sync::Arc;

use crate::error::Result;
use crate::kernel::library::{Library, PreparedCall, Request};
use crate::kernel::shader::{Dialect, Options, shaders, translate};
use crate::kernel::{CodeKind, DeviceInfo, DeviceKind, Feature, KernelDescriptor, KernelId};
use crate::kernel::{KernelFile, ParsedFile, Problem, Value};

#[derive(Debug)]
struct Willing(&'static str);

impl Library for Willing {
    fn name(&self) -> &str {
        self.0
    }

    fn version(&self) -> Result<&str> {
        Ok("1")
    }

    fn algorithms(&self, _: &Request<'_>) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    fn prepare(&self, request: &Request<'_>, _: &str) -> Result<PreparedCall> {
        let values = request.values.iter().map(|(name, _)| name.to_string());
        let launcher = Arc::new(Vec::from_iter(values));
        Ok(PreparedCall { workspace_bytes: 0, launcher, compile: None })
    }
}

fn device() -> DeviceInfo {
    let mut device = DeviceInfo::new("cuda0", DeviceKind::DiscreteGpu);
    (device.accepted_code, device.features) = (&[CodeKind::Library], vec![Feature::F16]);
    device.vendor_libraries = vec![Arc::new(Willing("cuBLASLt")), Arc::new(Willing("cuDNN"))];
    device
}

fn kernels() -> Vec<KernelDescriptor> {
    let read = |file: KernelFile| -> Arc<ParsedFile> {
        file.read(&Default::default(), &mut Default::default()).unwrap().into()
    };
    let (own, mut kernels) = (Vec::from_iter(crate::ops::files().map(read)), Vec::new());
    for file in super::files(&[device()]).into_iter().map(read) {
        let defining = own.iter().find(|it| it.operation_name() == file.operation_name()).unwrap();
        let operation = Arc::new(defining.operation().unwrap().unwrap());
        kernels.extend((0..file.kernel_names().count()).map(|position| {
            KernelDescriptor::read(&file, position, &operation, KernelId(0), None, false).unwrap()
        }));
    }
    kernels
}

/// These kernels are for the latest revision, so one that ignored a new argument would be wrong.
#[test]
fn each_kernel_heeds_every_argument_of_its_operation_and_its_shaders_translate_in_every_type() {
    for kernel in kernels() {
        let operation = kernel.operation();
        let heeded: &[&str] = match operation.name() {
            "conv2d" | "conv2d_nhwc" => &["x", "weight", "bias", "out"],
            "attention" => &["q", "k", "v", "mask", "out"],
            "matmul_i8" => &["a", "b", "c"],
            _ => &["a", "b", "bias", "residual", "c"],
        };
        assert_eq!(Vec::from_iter(operation.tensors().iter().map(|arg| &arg.name)), heeded);
        for &dtype in kernel.precisions() {
            let fill_in = |flag: Option<&str>| {
                let sizes = operation.dimensions().iter().map(|name| (name.as_str(), 64.into()));
                let types = operation.variables().filter(|name| ["T", "U"].contains(name));
                let values = sizes.chain(types.map(|name| (name, Value::from(dtype))));
                let problem = Problem::new(operation, values.chain(flag.map(|it| (it, 1.into()))));
                let name = if kernel.is_reference() { "default" } else { "any" };
                let algorithm = [("algorithm", name.into())];
                kernel.template().instantiate(&problem.ok()?, &device(), &algorithm).ok()
            };
            let variant = [Some("causal"), None, Some("gelu"), Some("has_bias")]
                .into_iter()
                .find_map(fill_in);
            let variant = variant.unwrap_or_else(|| panic!("{kernel:?} takes no {dtype}"));
            let passed = &variant.library_call.as_ref().unwrap().launcher;
            let passed: &Vec<String> = passed.downcast_ref().unwrap();
            // A product's activations decide which kernel applies.
            let is_activation =
                |name: &str| name.ends_with("elu") && !operation.name().starts_with("conv2d");
            let scalars = operation.scalars().iter().map(|arg| &arg.name);
            let of_job = scalars.filter(|it| !passed.contains(it) && !is_activation(it)).count();
            assert_eq!(of_job, variant.library_values(&[]).unwrap().len(), "{kernel:?}");
            for shader in shaders(&variant).unwrap() {
                translate(&shader, Options { dialect: Dialect::Cuda, is_built_in: true }).unwrap();
            }
        }
    }
}

#[test]
fn a_runtime_without_such_a_device_has_none_of_them() {
    assert!(super::files(&[DeviceInfo::new("cpu", DeviceKind::Cpu)]).is_empty());
    assert_eq!(kernels().len(), 20);
}
