//! Finding and opening the machine's GPUs.

use parking_lot::Mutex;

use crate::error::{Error, Result};
use crate::kernel::{DeviceInfo, DeviceKind, Limits, Target};

/// Some drivers crash when two threads load them at once.
static LOADING: Mutex<()> = Mutex::new(());

/// Where Mesa's software driver ends a thread's loops, without a word.
const SOFTWARE_LOOP_ITERATIONS: u32 = 65_535;

pub(in crate::device) struct Adapter {
    pub info: DeviceInfo,
    adapter: wgpu::Adapter,
}

/// One adapter for each physical GPU, the likely fastest first.
pub(in crate::device) fn adapters(timestamps: bool) -> Vec<Adapter> {
    let _one_at_a_time = LOADING.lock();
    let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
    // Left alone, a debug build would switch validation on.
    descriptor.flags = wgpu::InstanceFlags::empty().with_env();
    let instance = wgpu::Instance::new(descriptor);
    let listed = pollster::block_on(instance.enumerate_adapters(wgpu::Backends::PRIMARY));

    let infos: Vec<wgpu::AdapterInfo> = listed.iter().map(wgpu::Adapter::get_info).collect();
    let mut kept: Vec<_> =
        listed.into_iter().zip(&infos).filter(|(_, info)| is_first_listing(info, &infos)).collect();
    kept.sort_by_key(|(_, info)| kind(info) as u8);
    let describe = |(index, (adapter, info)): (usize, (wgpu::Adapter, &wgpu::AdapterInfo))| {
        let info = DeviceInfo {
            name: format!("gpu{index}"),
            kind: kind(info),
            target: Target::Gpu,
            model: info.name.clone(),
            driver: format!("{:?}, {} {}", info.backend, info.driver, info.driver_info)
                .trim_end()
                .into(),
            timestamps: timestamps && adapter.features().contains(wgpu::Features::TIMESTAMP_QUERY),
            limits: limits(&adapter.limits(), kind(info)),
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
            .min(u32::MAX.into()),
    }
}

impl Adapter {
    pub(super) fn open(&self) -> Result<(wgpu::Device, wgpu::Queue)> {
        let _one_at_a_time = LOADING.lock();
        let mut required_features = wgpu::Features::empty();
        required_features.set(wgpu::Features::TIMESTAMP_QUERY, self.info.timestamps);
        let descriptor = wgpu::DeviceDescriptor {
            label: Some("kernelyard"),
            required_features,
            required_limits: self.adapter.limits(),
            ..Default::default()
        };
        pollster::block_on(self.adapter.request_device(&descriptor)).map_err(|error| {
            Error::device(format!("cannot open {} ({}): {error}", self.info.name, self.info.model))
        })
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
