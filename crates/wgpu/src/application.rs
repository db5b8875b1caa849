//! The device that an application has opened, and the memory that it shares from there.

use std::any::Any;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::sync::Arc;

use kernelyard_core::device::Reopener;
use kernelyard_core::error::{Error, Result};
use kernelyard_core::kernel::texture::Format;
use kernelyard_core::kernel::{DType, DeviceInfo};
use kernelyard_core::shared::{Region, Resource};
use kernelyard_shader::{BinaryCache, Dimension};
use parking_lot::Mutex;

use super::adapter::describe_adopted;
use super::adopted::{Adopted, never_reopens};
use super::compile::Compiler;
use super::error_scope::capture_errors;
use super::gpu::{Gpu, Ownership};
use super::pipeline_cache::PipelineCache;
use super::texture::{dimension_of, format_of};

/// The most threads that the shaders for copies and checks have in a workgroup. WebGPU promises as many.
const MIN_THREADS: u32 = 256;

#[derive(Debug, Clone)]
pub struct Application {
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
}

impl Application {
    /// Describes its device, and gives a function that opens that once.
    pub fn adopt(
        &self,
        timestamps: bool,
        memory_limit: Option<u64>,
        disk: Option<BinaryCache>,
    ) -> Result<(DeviceInfo, Reopener)> {
        let info = describe_adopted(&self.device, timestamps);
        if info.limits.max_threads < MIN_THREADS {
            return Err(Error::config(format!(
                "the wgpu device takes {} threads in a workgroup, and kernelyard needs {MIN_THREADS}",
                info.limits.max_threads
            )));
        }
        // A device has one queue, which it gives by a call that panics once that has been dropped.
        let own = self.device.as_core().and_then(|device| device.get_queue());
        if own.as_ref().map(Arc::as_ptr) != self.queue.as_core().as_ref().map(Arc::as_ptr) {
            return Err(Error::config("the wgpu queue is not that of the device"));
        }
        self.check_alive()?;
        let core = self.device.as_core();
        let matrix_shapes = core.map(|it| it.adapter().cooperative_matrix_properties());
        let compiler = Compiler {
            info: info.clone(),
            matrix_shapes: matrix_shapes.unwrap_or_default(),
            cache: disk.and_then(|disk| PipelineCache::load(&self.device, disk)),
            device: self.device.clone().into(),
        };
        let new = || Gpu::new(compiler, self.queue.clone(), Ownership::Application, memory_limit);
        let gpu = capture_errors(&self.device, new).map_err(Error::device)??;
        let unused = Mutex::new(Some(Adopted::new(gpu, self.clone())));
        let open: Reopener = Arc::new(move || match unused.lock().take() {
            Some(adopted) => Ok(Box::new(adopted)),
            None => never_reopens(),
        });
        Ok((info, open))
    }

    /// The region of `len` bytes from an offset in a buffer, which must have that many.
    pub fn import_buffer(&self, buffer: &wgpu::Buffer, offset: u64, len: usize) -> Result<Region> {
        let limits = self.device.limits();
        let (alignment, max) =
            (limits.min_storage_buffer_offset_alignment, limits.max_storage_buffer_binding_size);
        let words = (len as u64).next_multiple_of(wgpu::COPY_BUFFER_ALIGNMENT);
        let why = if !buffer.usage().contains(wgpu::BufferUsages::STORAGE) {
            "the buffer lacks the usage `STORAGE`".into()
        } else if !offset.is_multiple_of(alignment.into()) {
            format!(
                "the buffer's offset {offset} is misaligned: the device needs a multiple of {alignment}"
            )
        } else if offset + words > buffer.size() {
            format!(
                "the buffer is too short: shaders read whole words, so it needs {} bytes",
                offset + words
            )
        } else if words > max.min(u32::MAX.into()) {
            format!("the tensor has {len} bytes, and the device binds {max} of a buffer")
        } else {
            self.check_usable(buffer)?;
            return Ok(region_of(buffer, None, offset as usize, len));
        };
        Err(Error::call(why))
    }

    /// The region of a whole texture, and the shape and the type of its tensor.
    pub fn import_texture(&self, texture: &wgpu::Texture) -> Result<(Region, Vec<usize>, DType)> {
        let bindings = wgpu::TextureUsages::TEXTURE_BINDING | wgpu::TextureUsages::STORAGE_BINDING;
        let refuse = |why: &str| Err(Error::call(format!("the texture {why}")));
        let Some(format) = format_of(texture) else {
            return refuse(&format!("is {:?}, a format that no tensor can have", texture.format()));
        };
        if !texture.usage().intersects(bindings) {
            return refuse("has neither the usage `TEXTURE_BINDING` nor `STORAGE_BINDING`");
        }
        if !texture.usage().contains(wgpu::TextureUsages::COPY_SRC) {
            return refuse("lacks the usage `COPY_SRC`, which trials need in order to copy it");
        }
        if texture.mip_level_count() > 1 || texture.sample_count() > 1 {
            return refuse("has several mip levels or samples, and a tensor has one");
        }
        self.check_usable(texture)?;
        let sizes = [texture.depth_or_array_layers(), texture.height(), texture.width()];
        let axes = match dimension_of(texture) {
            Dimension::One => &sizes[2..],
            Dimension::Two => &sizes[1..],
            Dimension::Layers | Dimension::Three => &sizes[..],
        };
        let shape = Vec::from_iter(axes.iter().map(|&size| size as usize).chain([format.channels]));
        let len = shape.iter().product::<usize>() * format.dtype.size();
        Ok((region_of(texture, Some(format), 0, len), shape, format.dtype))
    }

    /// The application has the device's one callback for a loss, so this asks the queue.
    pub(super) fn check_alive(&self) -> Result<()> {
        match capture_errors(&self.device, || self.queue.submit([])) {
            Ok(None) => Err(Error::device("the application's device has been destroyed or lost")),
            _ => Ok(()),
        }
    }

    /// Fails if a buffer or a texture is mapped, destroyed or of another device. wgpu says so only at a submit.
    pub(super) fn check_usable(&self, handle: &dyn Any) -> Result<()> {
        let submitted = capture_errors(&self.device, || {
            let mut encoder = self.device.create_command_encoder(&Default::default());
            let state = wgpu::BufferUses::STORAGE_READ_ONLY;
            let buffer =
                handle.downcast_ref().map(|buffer| wgpu::BufferTransition { buffer, state });
            let (selector, state) = (None, wgpu::TextureUses::COPY_SRC);
            let texture = handle.downcast_ref().map(|texture| wgpu::TextureTransition {
                texture,
                selector,
                state,
            });
            encoder.transition_resources(buffer.into_iter(), texture.into_iter());
            self.queue.submit([encoder.finish()])
        });
        if !matches!(submitted, Ok(Some(_))) {
            self.check_alive()?;
        }
        submitted.map(drop).map_err(|error| {
            let causes =
                std::iter::successors(Some(&error as &dyn std::error::Error), |it| it.source());
            let cause = causes.last().map(ToString::to_string).unwrap_or_default();
            Error::call(format!("wgpu cannot use it: {cause}")).with_source(error)
        })
    }
}

pub(super) fn region_of(
    object: &(impl Any + Clone + Hash + Send + Sync),
    format: Option<Format>,
    address: usize,
    len: usize,
) -> Region {
    // wgpu hashes an object's address.
    let id = BuildHasherDefault::<DefaultHasher>::default().hash_one(object);
    let resource = Resource { id, format, handle: Arc::new(object.clone()) };
    Region { resource: Some(resource), address, len, owner: Box::new(()) }
}

/// The buffer that a region is in.
pub fn buffer_of(region: &Region) -> Result<&wgpu::Buffer> {
    let buffer = region.resource.as_ref().and_then(|resource| resource.handle.downcast_ref());
    buffer.ok_or_else(|| Error::call("the tensor is in no buffer"))
}
