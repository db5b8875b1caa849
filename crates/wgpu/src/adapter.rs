//! Finding and opening the machine's GPUs.

use std::sync::LazyLock;

use parking_lot::Mutex;

use kernelyard_core::error::{Error, Result};
use kernelyard_core::kernel::{Backend, CodeKind, DeviceInfo, DeviceKind, Feature, Fingerprint};
use kernelyard_core::kernel::{Limits, Target};
use kernelyard_shader::{PADDING, SOFTWARE_LOOP_ITERATIONS};

/// Held while devices are listed, opened or closed. Drivers crash when two threads do that at once,
/// and so does Vulkan's loader, whose list of devices has no lock.
pub(super) static DRIVER_LOCK: Mutex<()> = Mutex::new(());

/// One for the whole process, and never dropped. Dropping it would unload the driver, but each
/// thread that has used the driver calls into it again as it exits.
static INSTANCE: LazyLock<wgpu::Instance> = LazyLock::new(|| {
    let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
    // Left alone, a debug build would switch validation on.
    descriptor.flags = wgpu::InstanceFlags::empty().with_env();
    descriptor.backends = wgpu::Backends::PRIMARY & wgpu::Backends::PRIMARY.with_env();
    wgpu::Instance::new(descriptor)
});

/// Change it with the major version of wgpu, whose compiler decides what a shader becomes.
const VERSION: &str = "wgpu 31";

const FEATURES: [(Feature, wgpu::Features); 4] = [
    (Feature::F16, wgpu::Features::SHADER_F16),
    (Feature::F64, wgpu::Features::SHADER_F64),
    (Feature::Subgroups, wgpu::Features::SUBGROUP),
    (Feature::CooperativeMatrices, wgpu::Features::EXPERIMENTAL_COOPERATIVE_MATRIX),
];

/// Also enabled where a device has them. A shader that uses one does not compile on other devices.
const OPTIONAL_FEATURES: [wgpu::Features; 9] = [
    wgpu::Features::PASSTHROUGH_SHADERS,
    wgpu::Features::SUBGROUP_BARRIER,
    wgpu::Features::SHADER_I16,
    wgpu::Features::SHADER_INT64_ATOMIC_ALL_OPS,
    wgpu::Features::SHADER_INT64,
    wgpu::Features::SHADER_FLOAT32_ATOMIC,
    wgpu::Features::FLOAT32_FILTERABLE,
    wgpu::Features::BGRA8UNORM_STORAGE,
    wgpu::Features::TEXTURE_ADAPTER_SPECIFIC_FORMAT_FEATURES,
];

pub struct Adapter {
    pub info: DeviceInfo,
    adapter: wgpu::Adapter,
}

/// The handle that closes a device, which it does under [`DRIVER_LOCK`]. Drop every other handle
/// first. Above all the queue: its drop waits for the device's work, and could hold the lock
/// forever.
pub(super) struct OwnedDevice(Option<wgpu::Device>);

impl From<wgpu::Device> for OwnedDevice {
    fn from(device: wgpu::Device) -> Self {
        Self(Some(device))
    }
}

impl std::ops::Deref for OwnedDevice {
    type Target = wgpu::Device;

    fn deref(&self) -> &wgpu::Device {
        self.0.as_ref().expect("it is taken only by `drop`")
    }
}

impl Drop for OwnedDevice {
    fn drop(&mut self) {
        let _guard = DRIVER_LOCK.lock();
        self.0 = None;
    }
}

/// One adapter for each physical GPU, the likely fastest first.
pub fn adapters(timestamps: bool) -> Vec<Adapter> {
    let _guard = DRIVER_LOCK.lock();
    let listed = pollster::block_on(INSTANCE.enumerate_adapters(wgpu::Backends::PRIMARY));

    let infos: Vec<wgpu::AdapterInfo> = listed.iter().map(wgpu::Adapter::get_info).collect();
    let all = listed.into_iter().zip(&infos).enumerate();
    let mut kept =
        Vec::from_iter(all.filter(|(at, _)| is_first_listing(*at, &infos)).map(|(_, it)| it));
    kept.sort_by_key(|(_, info)| kind(info) as u8);
    let named = |(index, (adapter, info)): (usize, (wgpu::Adapter, &wgpu::AdapterInfo))| Adapter {
        info: describe(index, info, adapter.features(), &adapter.limits(), timestamps),
        adapter,
    };
    kept.into_iter().enumerate().map(named).collect()
}

/// Those of an adapter's features that a runtime uses, if the device that it adopts has them.
pub fn useful_features(adapter: &wgpu::Adapter) -> wgpu::Features {
    let wanted =
        shader_features() | wgpu::Features::TIMESTAMP_QUERY | wgpu::Features::PIPELINE_CACHE;
    // A request for an experimental feature needs unsafe code.
    (adapter.features() & wanted) - wgpu::Features::all_experimental_mask()
}

fn shader_features() -> wgpu::Features {
    FEATURES
        .iter()
        .map(|&(_, flag)| flag)
        .chain(OPTIONAL_FEATURES)
        .fold(wgpu::Features::empty(), wgpu::Features::union)
}

/// Describes a device that the application has opened.
pub(super) fn describe_adopted(device: &wgpu::Device, timestamps: bool) -> DeviceInfo {
    let (features, limits) = (device.features(), device.limits());
    let mut info = describe(0, &device.adapter_info(), features, &limits, timestamps);
    // These decide whether a variant compiles. A device that has less of them than its adapter
    // needs entries of its own in a profile, or it would be given winners that it cannot run.
    let abilities = |features: wgpu::Features, limits: wgpu::Limits| {
        let features = OPTIONAL_FEATURES.map(|flag| u32::from(features.contains(flag)));
        let limits = [
            limits.max_compute_invocations_per_workgroup,
            limits.max_compute_workgroup_size_x,
            limits.max_compute_workgroup_size_y,
            limits.max_compute_workgroup_size_z,
            limits.max_compute_workgroup_storage_size,
            limits.max_storage_buffers_per_shader_stage,
        ];
        Vec::from_iter(features.into_iter().chain(limits).flat_map(u32::to_le_bytes))
    };
    let own = abilities(features, limits);
    let all = device.as_core().map(|it| abilities(it.adapter().features(), it.adapter().limits()));
    if all.as_ref() != Some(&own) {
        info.driver += &format!(", limits {:08x}", Fingerprint::default().and_bytes(&own).0 as u32);
    }
    info
}

fn describe(
    index: usize,
    info: &wgpu::AdapterInfo,
    offered: wgpu::Features,
    offered_limits: &wgpu::Limits,
    timestamps: bool,
) -> DeviceInfo {
    let mut device = DeviceInfo::new(&format!("gpu{index}"), kind(info));
    device.target = Target::Gpu;
    device.backend = match info.backend {
        wgpu::Backend::Metal => Backend::Metal,
        wgpu::Backend::Dx12 => Backend::Dx12,
        _ => Backend::Vulkan,
    };
    device.accepted_code = &[CodeKind::Shader];
    device.backend_version = VERSION;
    device.features = features(offered, info);
    device.model = info.name.clone();
    device.driver = driver(info);
    if !info.device_pci_bus_id.is_empty() {
        device.pci_address = Some(info.device_pci_bus_id.clone());
    }
    device.timestamps = timestamps && offered.contains(wgpu::Features::TIMESTAMP_QUERY);
    device.limits = limits(offered_limits, device.kind);
    let layers =
        offered_limits.max_texture_array_layers.max(offered_limits.max_texture_dimension_3d);
    device.max_texture_size = [offered_limits.max_texture_dimension_2d, layers];
    device.has_reset_timer = has_reset_timer(info);
    device
}

/// Whether no earlier listing is the same card. Each back end and each driver lists a card once. So
/// without PCI addresses, two listings by the same driver must be two cards of the same model.
fn is_first_listing(position: usize, all: &[wgpu::AdapterInfo]) -> bool {
    let (earlier, info) = (&all[..position], &all[position]);
    let is_software = |info| kind(info) == DeviceKind::SoftwareGpu;
    !earlier.iter().any(|other| match [info, other].map(|it| &*it.device_pci_bus_id) {
        _ if is_software(info) && is_software(other) => true,
        _ if (info.vendor, info.device) != (other.vendor, other.device) => false,
        ["", _] | [_, ""] => (info.backend, &info.driver) != (other.backend, &other.driver),
        [own, theirs] => own == theirs,
    })
}

fn features(offered: wgpu::Features, info: &wgpu::AdapterInfo) -> Vec<Feature> {
    let known =
        FEATURES.iter().filter(|(_, flag)| offered.contains(*flag)).map(|&(feature, _)| feature);
    let is_32_wide = offered.contains(wgpu::Features::SUBGROUP)
        && [info.subgroup_min_size, info.subgroup_max_size] == [32; 2];
    let mut features = Vec::from_iter(known);
    if is_32_wide {
        features.push(Feature::SubgroupsOf32);
    }
    features
}

/// Metal names no driver, since that is a part of the system.
fn driver(info: &wgpu::AdapterInfo) -> String {
    let version = match info.backend {
        wgpu::Backend::Metal => {
            format!("macOS {}", sysinfo::System::os_version().unwrap_or_default())
        }
        _ => format!("{} {}", info.driver, info.driver_info),
    };
    format!("{:?}, {version}", info.backend).trim_end().into()
}

fn kind(info: &wgpu::AdapterInfo) -> DeviceKind {
    match info.device_type {
        wgpu::DeviceType::DiscreteGpu | wgpu::DeviceType::VirtualGpu => DeviceKind::DiscreteGpu,
        wgpu::DeviceType::IntegratedGpu | wgpu::DeviceType::Other => DeviceKind::IntegratedGpu,
        wgpu::DeviceType::Cpu => DeviceKind::SoftwareGpu,
    }
}

/// Windows, macOS and Linux's open drivers all reset a GPU that seems stuck. NVIDIA's driver for
/// Linux does so only where the card may be driving a display.
fn has_reset_timer(info: &wgpu::AdapterInfo) -> bool {
    let entries = |folder: &str| std::fs::read_dir(folder).into_iter().flatten().flatten();
    let is_connected = |output: std::fs::DirEntry| {
        std::fs::read_to_string(output.path().join("status"))
            .is_ok_and(|it| it.trim() == "connected")
    };
    let has_display = || {
        entries("/sys/class/drm").any(is_connected) || entries("/tmp/.X11-unix").next().is_some()
    };
    // Under WSL the card is Windows's.
    let is_linux = cfg!(target_os = "linux") && !std::path::Path::new("/dev/dxg").exists();
    let is_headless = is_linux && info.driver == "NVIDIA" && !has_display();
    kind(info) != DeviceKind::SoftwareGpu && !is_headless
}

fn limits(offered: &wgpu::Limits, kind: DeviceKind) -> Limits {
    let mut limits = Limits::NONE;
    limits.max_threads =
        offered.max_compute_invocations_per_workgroup.min(offered.max_compute_workgroup_size_x);
    limits.max_workgroup_bytes = offered.max_compute_workgroup_storage_size;
    limits.max_workgroups = offered.max_compute_workgroups_per_dimension;
    if kind == DeviceKind::SoftwareGpu {
        limits.max_loop_iterations = SOFTWARE_LOOP_ITERATIONS;
    }
    // A shader's indices are 32 bits wide.
    let bytes =
        offered.max_storage_buffer_binding_size.min(offered.max_buffer_size).min(u32::MAX.into());
    limits.max_tensor_bytes = bytes - bytes % PADDING as u64;
    limits
}

impl Adapter {
    pub(super) fn matrix_shapes(&self) -> Vec<wgpu::CooperativeMatrixProperties> {
        self.adapter.cooperative_matrix_properties()
    }

    pub(super) fn open(&self) -> Result<(OwnedDevice, wgpu::Queue)> {
        let _guard = DRIVER_LOCK.lock();
        let mut required_features = self.adapter.features() & shader_features();
        required_features.set(wgpu::Features::TIMESTAMP_QUERY, self.info.timestamps);
        let descriptor = wgpu::DeviceDescriptor {
            label: Some("kernelyard"),
            required_features,
            required_limits: self.adapter.limits(),
            // SAFETY: cooperative matrices are the one experimental feature asked for. What wgpu
            // leaves unchecked there is a matrix's shape, which `Compiler` checks before a
            // compile.
            experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
            ..Default::default()
        };
        let opened = pollster::block_on(self.adapter.request_device(&descriptor));
        let (device, queue) = opened.map_err(|error| {
            Error::device(format!("cannot open {} ({}): {error}", self.info.name, self.info.model))
                .with_source(error)
        })?;
        Ok((device.into(), queue))
    }
}

#[cfg(test)]
mod tests {
    use wgpu::Backend::{Dx12, Vulkan};

    use super::*;

    fn kept(listings: &[(u32, wgpu::Backend, &str, &str)]) -> Vec<usize> {
        let all = Vec::from_iter(listings.iter().map(|&(device, backend, driver, address)| {
            wgpu::AdapterInfo {
                device,
                driver: driver.into(),
                device_pci_bus_id: address.into(),
                ..wgpu::AdapterInfo::new(wgpu::DeviceType::DiscreteGpu, backend)
            }
        }));
        Vec::from_iter((0..all.len()).filter(|&position| is_first_listing(position, &all)))
    }

    #[test]
    fn a_card_counts_once_however_it_is_listed_and_twin_cards_count_twice() {
        let [a, b] = ["0000:01:00.0", "0000:02:00.0"];
        let twins =
            [(1, Vulkan, "x", ""), (1, Vulkan, "x", ""), (1, Dx12, "x", ""), (2, Dx12, "x", "")];
        assert_eq!(kept(&twins), [0, 1, 3]);
        let two_drivers =
            [(1, Vulkan, "x", a), (1, Vulkan, "x", b), (1, Vulkan, "y", b), (1, Vulkan, "y", a)];
        assert_eq!(kept(&two_drivers), [0, 1]);
        assert_eq!(kept(&[(1, Vulkan, "x", a), (1, Vulkan, "x", a), (1, Vulkan, "y", "")]), [0]);
        assert_eq!(kept(&[(1, Vulkan, "x", a), (1, Vulkan, "y", b)]), [0, 1]);
    }

    #[test]
    fn subgroups_are_of_32_only_where_they_can_have_no_other_width() {
        let has_them = |[subgroup_min_size, subgroup_max_size]: [u32; 2]| {
            let info = wgpu::AdapterInfo::new(wgpu::DeviceType::DiscreteGpu, Vulkan);
            let info = wgpu::AdapterInfo { subgroup_min_size, subgroup_max_size, ..info };
            features(wgpu::Features::all(), &info).contains(&Feature::SubgroupsOf32)
        };
        assert_eq!(
            [[32, 32], [32, 64], [8, 32], [64, 64]].map(has_them),
            [true, false, false, false]
        );
    }

    #[test]
    fn metals_driver_is_the_systems_version() {
        let info = wgpu::AdapterInfo::new(wgpu::DeviceType::IntegratedGpu, wgpu::Backend::Metal);
        assert!(driver(&info).contains(char::is_numeric), "{}", driver(&info));
    }
}
