//! The driver's compiled pipelines, kept on disk so that a restart need not compile them again.

use kernelyard_shader::{BinaryCache, BinaryKey};
use parking_lot::Mutex;

use super::error_scope::capture_errors;

/// A driver never removes a pipeline from its cache, so one that has grown past this starts afresh.
const MAX_BYTES: usize = 32 << 20;

pub(super) struct PipelineCache {
    pub raw: wgpu::PipelineCache,
    disk: BinaryCache,
    key: BinaryKey,
    saved_bytes: Mutex<usize>,
}

impl PipelineCache {
    /// `None` if the device has no such cache, which only Vulkan's can.
    pub fn load(device: &wgpu::Device, disk: BinaryCache) -> Option<Self> {
        let info = device.adapter_info();
        let model = wgpu::util::pipeline_cache_key(&info)?;
        let key = BinaryKey::new(&[&model, &info.driver, &info.driver_info]);
        let data = disk.get(key).filter(|data| data.len() <= MAX_BYTES);
        let descriptor =
            wgpu::PipelineCacheDescriptor { label: None, data: data.as_deref(), fallback: true };
        // SAFETY: the data has passed its checksum, so it is what `get_data` gave for this key.
        let raw = capture_errors(device, || unsafe { device.create_pipeline_cache(&descriptor) });
        let saved_bytes = Mutex::new(data.map_or(0, |data| data.len()));
        Some(Self { raw: raw.ok()?, disk, key, saved_bytes })
    }

    /// Writes it if it has grown. That is done after each compile, since many an application exits
    /// without dropping anything.
    pub fn save(&self) {
        let mut saved_bytes = self.saved_bytes.lock();
        if *saved_bytes <= MAX_BYTES
            && let Some(data) = self.raw.get_data().filter(|data| data.len() != *saved_bytes)
        {
            self.disk.insert(self.key, &data);
            *saved_bytes = data.len();
        }
    }
}
