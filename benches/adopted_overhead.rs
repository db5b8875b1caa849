//! What a small job costs on the application's own buffer, beside the application's own dispatch with a
//! cached bind group. Both sides submit to one queue, and each round ends when the GPU has run it all.

#[expect(dead_code, reason = "only its shader is used")]
mod count;
#[expect(dead_code, reason = "only its device is used")]
#[path = "../examples/renderer/gpu.rs"]
mod gpu;

use std::time::Instant;

use count::{Counter, LEN, SHADER};
use gpu::{Gpu, Result};
use kernelyard::{Runtime, wgpu};

const ROUNDS: usize = 9;

/// Each case's name, the dispatches in one submit, and the submits in a round.
const CASES: [(&str, u32, u32); 2] = [("a job, enqueued", 1, 2000), ("a graph of 100", 100, 100)];

fn main() -> Result<()> {
    let Gpu { device, queue } = Gpu::open(wgpu::InstanceFlags::empty())?;
    let rt =
        Runtime::builder().wgpu_device(device.clone(), queue.clone()).without_profile().build()?;
    // This registers the operation.
    Counter::new(&rt)?;
    let buffers = [(); 2].map(|()| {
        device.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size: 4 * LEN as u64,
            usage: wgpu::BufferUsages::STORAGE,
            mapped_at_creation: false,
        })
    });
    let source = wgpu::ShaderSource::Wgsl(SHADER.into());
    let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label: None,
        layout: None,
        module: &device.create_shader_module(wgpu::ShaderModuleDescriptor { label: None, source }),
        entry_point: None,
        compilation_options: Default::default(),
        cache: None,
    });
    let group = device.create_bind_group(&wgpu::BindGroupDescriptor {
        label: None,
        layout: &pipeline.get_bind_group_layout(0),
        entries: &[wgpu::BindGroupEntry { binding: 0, resource: buffers[0].as_entire_binding() }],
    });
    let (theirs, x) = (
        rt.import_buffer::<f32>(&buffers[0], [LEN])?,
        rt.import_buffer::<f32>(&buffers[1], [LEN])?,
    );

    println!("{}", rt.devices()[0].model);
    for (name, dispatches, submits) in CASES {
        let raw = || {
            let mut encoder = device.create_command_encoder(&Default::default());
            let mut pass = encoder.begin_compute_pass(&Default::default());
            pass.set_pipeline(&pipeline);
            pass.set_bind_group(0, &group, &[]);
            (0..dispatches).for_each(|_| pass.dispatch_workgroups(1, 1, 1));
            drop(pass);
            queue.submit([encoder.finish()]);
            Ok(())
        };
        let (job, recording) = (rt.job("count").arg("x", &x), rt.record("count")?);
        (0..dispatches).try_for_each(|_| job.submit().map(drop))?;
        let graph = recording.finish(&[])?;
        let ours = || match dispatches {
            1 => job.submit()?.enqueued(),
            _ => graph.replay().call()?.job().enqueued(),
        };
        let sides: [&dyn Fn() -> kernelyard::Result<()>; 2] = [&raw, &ours];
        let mut times = [Vec::new(), Vec::new()];
        for side in [0, 1].repeat(ROUNDS) {
            let started = Instant::now();
            (0..submits).try_for_each(|_| sides[side]())?;
            device.poll(wgpu::PollType::wait_indefinitely())?;
            times[side]
                .push(1e6 * started.elapsed().as_secs_f64() / f64::from(dispatches * submits));
            // Otherwise the runtime would still be polling the device during the other side's round.
            assert!(x.read::<f32>()?[0] <= theirs.read::<f32>()?[0]);
        }
        assert_eq!(
            x.read::<f32>()?,
            theirs.read::<f32>()?,
            "both sides have run as many dispatches"
        );
        let [raw, ours] = times.map(|mut times| {
            times.sort_by(f64::total_cmp);
            times[ROUNDS / 2]
        });
        println!("{name:<16} {ours:7.2} µs, raw wgpu {raw:7.2} µs, {:.2}×", ours / raw);
    }
    Ok(())
}
