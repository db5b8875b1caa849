//! What a small job costs on a GPU, beside hand-written wgpu with one pass and a cached bind group.

mod count;

use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use count::{CASES, Counter, LEN, SHADER};
use kernelyard::Runtime;
use wgpu::BufferUsages;

const ROUNDS: usize = 9;

/// The dispatches in one of the baseline's submits.
const BATCH: u32 = 500;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result<()> {
    let (raw, rt) = (Raw::new()?, Runtime::builder().devices(["gpu0"]).without_profile().build()?);
    let counter = Counter::new(&rt)?;

    println!("{} beside {}", rt.devices()[0].model, raw.device.adapter_info().name);
    for (name, jobs, repeats, is_replayed) in CASES {
        let ours = |jobs| Ok(counter.run(jobs, is_replayed)?);
        let sides: [&dyn Fn(u32) -> Result<f32>; 2] = [&|jobs| raw.run(jobs), &ours];
        let (mut times, mut counts) = ([Vec::new(), Vec::new()], [0.0; 2]);
        for side in [0, 1].repeat(ROUNDS) {
            let started = Instant::now();
            for _ in 0..repeats {
                counts[side] = sides[side](jobs)?;
            }
            times[side].push(1e6 * started.elapsed().as_secs_f64() / f64::from(jobs * repeats));
        }
        assert_eq!(counts[0], counts[1], "both sides have run as many dispatches");
        let [raw, ours] = times.map(|mut times| {
            times.sort_by(f64::total_cmp);
            times[ROUNDS / 2]
        });
        println!("{name:<22} {ours:7.2} µs, raw wgpu {raw:7.2} µs, {:.2}×", ours / raw);
    }
    Ok(())
}

struct Raw {
    device: wgpu::Device,
    queue: wgpu::Queue,
    pipeline: wgpu::ComputePipeline,
    group: wgpu::BindGroup,
    x: wgpu::Buffer,
    readback: wgpu::Buffer,
}

impl Raw {
    fn new() -> Result<Self> {
        let instance = wgpu::Instance::new(wgpu::InstanceDescriptor {
            flags: wgpu::InstanceFlags::empty(),
            ..wgpu::InstanceDescriptor::new_without_display_handle()
        });
        let options = wgpu::RequestAdapterOptions {
            power_preference: wgpu::PowerPreference::HighPerformance,
            ..Default::default()
        };
        let adapter = pollster::block_on(instance.request_adapter(&options))?;
        let (device, queue) = pollster::block_on(adapter.request_device(&Default::default()))?;
        let usages = [
            BufferUsages::STORAGE | BufferUsages::COPY_SRC,
            BufferUsages::MAP_READ | BufferUsages::COPY_DST,
        ];
        let [x, readback] = usages.map(|usage| {
            device.create_buffer(&wgpu::BufferDescriptor {
                label: None,
                size: 4 * LEN as u64,
                usage,
                mapped_at_creation: false,
            })
        });
        let source = wgpu::ShaderSource::Wgsl(SHADER.into());
        let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: None,
            layout: None,
            module: &device
                .create_shader_module(wgpu::ShaderModuleDescriptor { label: None, source }),
            entry_point: None,
            compilation_options: Default::default(),
            cache: None,
        });
        let group = device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout: &pipeline.get_bind_group_layout(0),
            entries: &[wgpu::BindGroupEntry { binding: 0, resource: x.as_entire_binding() }],
        });
        Ok(Self { device, queue, pipeline, group, x, readback })
    }

    /// Dispatches this many times, and spins until it can read the result.
    fn run(&self, dispatches: u32) -> Result<f32> {
        for sent in (0..dispatches).step_by(BATCH as usize) {
            let mut encoder = self.device.create_command_encoder(&Default::default());
            let mut pass = encoder.begin_compute_pass(&Default::default());
            pass.set_pipeline(&self.pipeline);
            pass.set_bind_group(0, &self.group, &[]);
            (sent..dispatches.min(sent + BATCH)).for_each(|_| pass.dispatch_workgroups(1, 1, 1));
            drop(pass);
            if sent + BATCH >= dispatches {
                encoder.copy_buffer_to_buffer(&self.x, 0, &self.readback, 0, self.x.size());
            }
            self.queue.submit([encoder.finish()]);
        }
        let is_mapped = Arc::new(AtomicBool::new(false));
        let signal = is_mapped.clone();
        self.readback
            .map_async(wgpu::MapMode::Read, .., move |_| signal.store(true, Ordering::Release));
        while !is_mapped.load(Ordering::Acquire) {
            self.device.poll(wgpu::PollType::Poll)?;
        }
        let count = bytemuck::pod_read_unaligned(&self.readback.get_mapped_range(..)?[..4]);
        self.readback.unmap();
        Ok(count)
    }
}
