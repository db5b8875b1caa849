//! The application's own device, and its render pass. Nothing here knows of kernelyard's runtime.

use std::error::Error;

use kernelyard::wgpu::{self, BufferUsages, TextureUsages};

pub type Result<T> = std::result::Result<T, Box<dyn Error>>;

const FORMAT: wgpu::TextureFormat = wgpu::TextureFormat::Rgba8Unorm;

pub struct Gpu {
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
}

impl Gpu {
    pub fn open(flags: wgpu::InstanceFlags) -> Result<Self> {
        let defaults = wgpu::InstanceDescriptor::new_without_display_handle();
        let instance = wgpu::Instance::new(wgpu::InstanceDescriptor { flags, ..defaults });
        let power_preference = wgpu::PowerPreference::HighPerformance;
        let options = wgpu::RequestAdapterOptions { power_preference, ..Default::default() };
        let adapter = pollster::block_on(instance.request_adapter(&options))?;
        // Dropping the instance would unload the driver while threads that have used it still exit.
        std::mem::forget(instance);
        let descriptor = wgpu::DeviceDescriptor {
            required_features: kernelyard::wgpu_features(&adapter),
            required_limits: adapter.limits(),
            ..Default::default()
        };
        let (device, queue) = pollster::block_on(adapter.request_device(&descriptor))?;
        Ok(Self { device, queue })
    }

    pub fn texture(&self, [width, height]: [u32; 2], usage: TextureUsages) -> wgpu::Texture {
        self.device.create_texture(&wgpu::TextureDescriptor {
            label: None,
            size: wgpu::Extent3d { width, height, depth_or_array_layers: 1 },
            mip_level_count: 1,
            sample_count: 1,
            dimension: wgpu::TextureDimension::D2,
            format: FORMAT,
            usage: usage | TextureUsages::COPY_SRC,
            view_formats: &[],
            texture_binding_view_dimension: None,
        })
    }

    /// Waits for a texture's pixels.
    pub fn read(&self, texture: &wgpu::Texture) -> Result<Vec<u8>> {
        let row = 4 * texture.width();
        let pitch = row.next_multiple_of(wgpu::COPY_BYTES_PER_ROW_ALIGNMENT);
        let buffer = &self.device.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size: (pitch * texture.height()).into(),
            usage: BufferUsages::COPY_DST | BufferUsages::MAP_READ,
            mapped_at_creation: false,
        });
        let layout =
            wgpu::TexelCopyBufferLayout { bytes_per_row: Some(pitch), ..Default::default() };
        let mut encoder = self.device.create_command_encoder(&Default::default());
        let target = wgpu::TexelCopyBufferInfo { buffer, layout };
        encoder.copy_texture_to_buffer(texture.as_image_copy(), target, texture.size());
        self.queue.submit([encoder.finish()]);
        // The callback may run on one of kernelyard's threads, since those poll the device too.
        let (sender, mapped) = std::sync::mpsc::channel();
        buffer.map_async(wgpu::MapMode::Read, .., move |result| _ = sender.send(result));
        self.device.poll(wgpu::PollType::wait_indefinitely())?;
        mapped.recv()??;
        let bytes = buffer.get_mapped_range(..)?;
        Ok(bytes.chunks(pitch as usize).flat_map(|it| &it[..row as usize]).copied().collect())
    }
}

/// Draws particles over a background.
pub struct Painter {
    pub screen: wgpu::Texture,
    /// For the background, and for the particles.
    passes: [(wgpu::RenderPipeline, wgpu::BindGroup); 2],
}

impl Painter {
    /// Each particle starts with its position, and takes `stride` bytes.
    pub fn new(gpu: &Gpu, background: &wgpu::Texture, stride: u64) -> Self {
        let module = &gpu.device.create_shader_module(wgpu::include_wgsl!("draw.wgsl"));
        let view = background.create_view(&Default::default());
        let pass = |vertex, fragment, buffers: &[_]| {
            let pipeline = gpu.device.create_render_pipeline(&wgpu::RenderPipelineDescriptor {
                label: None,
                layout: None,
                vertex: wgpu::VertexState {
                    module,
                    entry_point: Some(vertex),
                    compilation_options: Default::default(),
                    buffers,
                },
                fragment: Some(wgpu::FragmentState {
                    module,
                    entry_point: Some(fragment),
                    compilation_options: Default::default(),
                    targets: &[Some(FORMAT.into())],
                }),
                primitive: wgpu::PrimitiveState {
                    topology: wgpu::PrimitiveTopology::TriangleStrip,
                    ..Default::default()
                },
                depth_stencil: None,
                multisample: Default::default(),
                multiview_mask: None,
                cache: None,
            });
            let resource = wgpu::BindingResource::TextureView(&view);
            let group = gpu.device.create_bind_group(&wgpu::BindGroupDescriptor {
                label: None,
                layout: &pipeline.get_bind_group_layout(0),
                entries: &[wgpu::BindGroupEntry { binding: 0, resource }],
            });
            (pipeline, group)
        };
        let attributes = wgpu::vertex_attr_array![0 => Float32x2];
        let positions = [Some(wgpu::VertexBufferLayout {
            array_stride: stride,
            step_mode: wgpu::VertexStepMode::Instance,
            attributes: &attributes,
        })];
        let size = [background.width(), background.height()];
        Self {
            screen: gpu.texture(size, TextureUsages::RENDER_ATTACHMENT),
            passes: [
                pass("cover", "show_background", &[]),
                pass("square", "show_particle", &positions),
            ],
        }
    }

    pub fn draw(&self, gpu: &Gpu, particles: &wgpu::Buffer, count: u32) {
        let mut encoder = gpu.device.create_command_encoder(&Default::default());
        let mut pass = encoder.begin_render_pass(&wgpu::RenderPassDescriptor {
            color_attachments: &[Some(wgpu::RenderPassColorAttachment {
                view: &self.screen.create_view(&Default::default()),
                depth_slice: None,
                resolve_target: None,
                ops: Default::default(),
            })],
            ..Default::default()
        });
        pass.set_vertex_buffer(0, particles.slice(..));
        for ((pipeline, group), (corners, instances)) in
            self.passes.iter().zip([(3, 1), (4, count)])
        {
            pass.set_pipeline(pipeline);
            pass.set_bind_group(0, group, &[]);
            pass.draw(0..corners, 0..instances);
        }
        drop(pass);
        gpu.queue.submit([encoder.finish()]);
    }
}
