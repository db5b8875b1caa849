//! Particles over a blurred image. The application owns the memory of both, and kernelyard computes in it.

use kernelyard::wgpu::util::{BufferInitDescriptor, DeviceExt};
use kernelyard::wgpu::{self, BufferUsages, TextureUsages};
use kernelyard::{JobBuilder, KernelFile, Runtime, RuntimeBuilder, Tensor};

use super::gpu::{Gpu, Painter, Result};

pub const DT: f32 = 1.0 / 60.0;

/// The most particles that are drawn.
const MAX_DRAWN: usize = 1000;

#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub struct Particle {
    pub position: [f32; 2],
    pub velocity: [f32; 2],
}

impl Particle {
    /// One of a spiral's, each on an ellipse of its own.
    pub fn initial(index: usize) -> Self {
        let (radius, angle) = (0.1 + 0.8 * (index as f32 * 0.618).fract(), index as f32 * 0.05);
        let (y, x) = angle.sin_cos();
        Self { position: [radius * x, radius * y], velocity: [-0.6 * radius * y, 0.8 * radius * x] }
    }
}

/// The image before it is blurred: tiles, over a gradient.
pub fn texel(x: u32, y: u32) -> [u8; 4] {
    let is_light = (x / 24 + y / 16).is_multiple_of(2);
    [if is_light { 200 } else { 20 }, (x % 200) as u8, (40 + y % 190) as u8, 255]
}

pub struct Scene {
    pub rt: Runtime,
    pub painter: Painter,
    vertices: wgpu::Buffer,
    particles: Tensor,
    image: Tensor,
    blurred: Tensor,
}

impl Scene {
    pub fn new(gpu: &Gpu, builder: RuntimeBuilder, size: [u32; 2], count: usize) -> Result<Self> {
        let vertices = gpu.device.create_buffer_init(&BufferInitDescriptor {
            label: Some("particles"),
            contents: bytemuck::cast_slice(&Vec::from_iter((0..count).map(Particle::initial))),
            usage: BufferUsages::VERTEX | BufferUsages::STORAGE,
        });
        let [image, blurred] = [TextureUsages::COPY_DST, TextureUsages::STORAGE_BINDING]
            .map(|usage| gpu.texture(size, usage | TextureUsages::TEXTURE_BINDING));
        let texels = (0..size[1]).flat_map(|y| (0..size[0]).flat_map(move |x| texel(x, y)));
        let layout =
            wgpu::TexelCopyBufferLayout { bytes_per_row: Some(4 * size[0]), ..Default::default() };
        gpu.queue.write_texture(
            image.as_image_copy(),
            &Vec::from_iter(texels),
            layout,
            image.size(),
        );

        let rt = builder.wgpu_device(gpu.device.clone(), gpu.queue.clone()).build()?;
        for file in KernelFile::open_all(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/renderer"))?
        {
            rt.register(file)?;
        }
        Ok(Self {
            painter: Painter::new(gpu, &blurred, size_of::<Particle>() as u64),
            particles: rt.import_buffer::<Particle>(&vertices, [count])?,
            image: rt.import_texture(&image)?,
            blurred: rt.import_texture(&blurred)?,
            vertices,
            rt,
        })
    }

    fn jobs(&self) -> [JobBuilder<'_>; 2] {
        [
            self.rt.job("orbit").arg("particles", &self.particles).arg("dt", DT),
            self.rt.job("blur").arg("image", &self.image).arg("blurred", &self.blurred),
        ]
    }

    /// Puts one frame on the queue, and waits for none of it.
    pub fn frame(&self, gpu: &Gpu) -> Result<[kernelyard::Job; 2]> {
        self.rt.begin_frame();
        let [orbit, blur] = self.jobs();
        let jobs = [orbit.submit()?, blur.submit()?];
        jobs.iter().try_for_each(|job| job.enqueued())?;
        self.painter.draw(gpu, &self.vertices, self.particles.shape()[0].min(MAX_DRAWN) as u32);
        Ok(jobs)
    }
}
