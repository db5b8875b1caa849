//! Finding and opening the machine's GPUs.

use std::sync::LazyLock;

use parking_lot::Mutex;

use crate::error::{Error, Result};
use crate::kernel::{Backend, DeviceInfo, DeviceKind, Feature, Limits, PADDING, Target};

/// Held while devices are listed, opened or closed. Drivers crash when two threads do that at once,
/// and so does Vulkan's loader, whose list of devices has no lock.
pub(super) static LOADING: Mutex<()> = Mutex::new(());

/// One for the whole process, and never dropped. That would unload the driver, into which every
/// thread that has used it calls as it ends.
static INSTANCE: LazyLock<wgpu::Instance> = LazyLock::new(|| {
    let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
    // Left alone, a debug build would switch validation on.
    descriptor.flags = wgpu::InstanceFlags::empty().with_env();
    wgpu::Instance::new(descriptor)
});

/// Where Mesa's software driver ends a thread's loops, without a word.
const SOFTWARE_LOOP_ITERATIONS: u32 = 65_535;

const FEATURES: [(Feature, wgpu::Features); 4] = [
    (Feature::F16, wgpu::Features::SHADER_F16),
    (Feature::F64, wgpu::Features::SHADER_F64),
    (Feature::Subgroups, wgpu::Features::SUBGROUP),
    (Feature::CooperativeMatrices, wgpu::Features::EXPERIMENTAL_COOPERATIVE_MATRIX),
];

/// What else an existing shader may use, where a device has it. Elsewhere it does not compile.
const EXTRAS: [wgpu::Features; 3] = [
    wgpu::Features::SUBGROUP_BARRIER,
    wgpu::Features::SHADER_INT64,
    wgpu::Features::SHADER_FLOAT32_ATOMIC,
];

pub(in crate::device) struct Adapter {
    pub info: DeviceInfo,
    adapter: wgpu::Adapter,
}

/// The handle that closes a device. Every other must be dropped first: the queue above all, since
/// that waits for the device's work, which may never end.
pub(super) struct LastHandle(Option<wgpu::Device>);

impl std::ops::Deref for LastHandle {
    type Target = wgpu::Device;

    fn deref(&self) -> &wgpu::Device {
        self.0.as_ref().expect("it is taken only by `drop`")
    }
}

impl Drop for LastHandle {
    fn drop(&mut self) {
        let _one_at_a_time = LOADING.lock();
        self.0 = None;
    }
}

/// One adapter for each physical GPU, the likely fastest first.
pub(in crate::device) fn adapters(timestamps: bool) -> Vec<Adapter> {
    let _one_at_a_time = LOADING.lock();
    let listed = pollster::block_on(INSTANCE.enumerate_adapters(wgpu::Backends::PRIMARY));

    let infos: Vec<wgpu::AdapterInfo> = listed.iter().map(wgpu::Adapter::get_info).collect();
    let mut kept: Vec<_> =
        listed.into_iter().zip(&infos).filter(|(_, info)| is_first_listing(info, &infos)).collect();
    kept.sort_by_key(|(_, info)| kind(info) as u8);
    let describe = |(index, (adapter, info)): (usize, (wgpu::Adapter, &wgpu::AdapterInfo))| {
        let info = DeviceInfo {
            name: format!("gpu{index}"),
            kind: kind(info),
            target: Target::Gpu,
            backend: match info.backend {
                wgpu::Backend::Metal => Backend::Metal,
                wgpu::Backend::Dx12 => Backend::Dx12,
                _ => Backend::Vulkan,
            },
            features: FEATURES
                .iter()
                .filter(|(_, flag)| adapter.features().contains(*flag))
                .map(|&(feature, _)| feature)
                .collect(),
            model: info.name.clone(),
            driver: format!("{:?}, {} {}", info.backend, info.driver, info.driver_info)
                .trim_end()
                .into(),
            timestamps: timestamps && adapter.features().contains(wgpu::Features::TIMESTAMP_QUERY),
            limits: limits(&adapter.limits(), kind(info)),
            has_reset_timer: has_reset_timer(info),
        };
        Adapter { info, adapter }
    };
    kept.into_iter().enumerate().map(describe).collect()
}

/// A GPU is listed once by each back end. Two cards of one model are listed twice by the same.
fn is_first_listing(info: &wgpu::AdapterInfo, all: &[wgpu::AdapterInfo]) -> bool {
    let first = all.iter().find(|other| (other.vendor, other.device) == (info.vendor, info.device));
    first.is_some_and(|first| first.backend == info.backend)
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

fn limits(limits: &wgpu::Limits, kind: DeviceKind) -> Limits {
    Limits {
        max_threads: limits
            .max_compute_invocations_per_workgroup
            .min(limits.max_compute_workgroup_size_x),
        max_workgroup_bytes: limits.max_compute_workgroup_storage_size,
        max_workgroups: limits.max_compute_workgroups_per_dimension,
        max_loop_iterations: if kind == DeviceKind::SoftwareGpu {
            SOFTWARE_LOOP_ITERATIONS
        } else {
            u32::MAX
        },
        // A shader's indices are 32 bits wide.
        max_tensor_bytes: limits
            .max_storage_buffer_binding_size
            .min(limits.max_buffer_size)
            .min(u32::MAX.into())
            / PADDING as u64
            * PADDING as u64,
    }
}

impl Adapter {
    pub(super) fn matrix_shapes(&self) -> Vec<wgpu::CooperativeMatrixProperties> {
        self.adapter.cooperative_matrix_properties()
    }

    pub(super) fn open(&self) -> Result<(LastHandle, wgpu::Queue)> {
        let _one_at_a_time = LOADING.lock();
        let wanted = FEATURES.iter().map(|&(_, flag)| flag).chain(EXTRAS);
        let mut required_features =
            self.adapter.features() & wanted.fold(wgpu::Features::empty(), wgpu::Features::union);
        required_features.set(wgpu::Features::TIMESTAMP_QUERY, self.info.timestamps);
        let descriptor = wgpu::DeviceDescriptor {
            label: Some("kernelyard"),
            required_features,
            required_limits: self.adapter.limits(),
            // SAFETY: cooperative matrices are the one experimental feature asked for. What wgpu
            // leaves unchecked there is a matrix's shape, which `Pipelines` checks before a compile.
            experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
            ..Default::default()
        };
        let opened = pollster::block_on(self.adapter.request_device(&descriptor));
        let (device, queue) = opened.map_err(|error| {
            Error::device(format!("cannot open {} ({}): {error}", self.info.name, self.info.model))
        })?;
        Ok((LastHandle(Some(device)), queue))
    }
}

#[cfg(test)]
mod tests {
    use wgpu::Backend::{Dx12, Vulkan};

    use super::*;

    #[test]
    fn a_gpu_listed_by_two_back_ends_counts_once_and_twin_cards_count_twice() {
        let listing = |device, backend| wgpu::AdapterInfo {
            device,
            ..wgpu::AdapterInfo::new(wgpu::DeviceType::DiscreteGpu, backend)
        };
        let all = [
            listing(1, Vulkan),
            listing(1, Vulkan),
            listing(1, Dx12),
            listing(1, Dx12),
            listing(2, Dx12),
        ];
        let kept = all.each_ref().map(|info| is_first_listing(info, &all));
        assert_eq!(kept, [true, true, false, false, true]);
    }
}
