//! What learning from an empty profile adds to the worst frames of the example `renderer`.
//!
//! `cargo bench --bench frames [-- WIDTH HEIGHT PARTICLES SLACK_MS]`

#[expect(dead_code, reason = "no picture is read back")]
#[path = "../examples/renderer/gpu.rs"]
mod gpu;
#[path = "../examples/renderer/scene.rs"]
mod scene;

use std::time::{Duration, Instant};

use gpu::{Gpu, Result};
use kernelyard::{Mode, Runtime, wgpu};
use scene::Scene;

const FRAMES: usize = 2000;

/// A display's, at 120 Hz.
const PERIOD: Duration = Duration::from_micros(8333);

fn main() -> Result<()> {
    let mut given = std::env::args().filter_map(|it| it.parse().ok());
    let [width, height, count, slack] =
        [1920, 1080, 1 << 20, 2].map(|it| given.next().unwrap_or(it));
    let (gpu, slack) =
        (Gpu::open(wgpu::InstanceFlags::empty())?, Duration::from_millis(slack.into()));
    println!("{}, {width} × {height}, {count} particles", gpu.device.adapter_info().name);

    let run = |mode| -> Result<Vec<Duration>> {
        let builder = Runtime::builder().without_profile().disk_cache_limit(0);
        let scene = Scene::new(
            &gpu,
            builder.mode(mode).frame_slack(slack),
            [width, height],
            count as usize,
        )?;
        let mut times = Vec::new();
        for frame in 0..=FRAMES {
            let started = Instant::now();
            let jobs = scene.frame(&gpu)?;
            gpu.device.poll(wgpu::PollType::wait_indefinitely())?;
            times.push(started.elapsed());
            std::thread::sleep(PERIOD.saturating_sub(started.elapsed()));
            for job in jobs.iter().filter(|_| frame == FRAMES) {
                let report = job.wait()?;
                println!(
                    "{mode:?} ends with {} at {:.1?}",
                    report.selection().chosen,
                    report.selection().chosen.time
                );
            }
        }
        // In both modes, the first frame waits for the references to be compiled.
        println!(
            "{mode:?}: first frame {:.1?}, {} trials",
            times.remove(0),
            scene.rt.statistics()?.trials
        );
        Ok(times)
    };
    let (frozen, learning) = (run(Mode::Frozen)?, run(Mode::Learn)?);
    let bound = quantile(&frozen, 0.5) + slack;
    for (name, times) in [("frozen", &frozen), ("learning", &learning)] {
        let within = times.iter().filter(|&&time| time <= bound).count();
        println!(
            "{name:<9} median {:.2?}, 99.9% {:.2?}, worst {:.2?}, last 200 {:.2?}; {:.2}% within {slack:?} of frozen's median",
            quantile(times, 0.5),
            quantile(times, 0.999),
            quantile(times, 1.0),
            quantile(&times[FRAMES - 200..], 0.5),
            100.0 * within as f64 / FRAMES as f64,
        );
    }
    Ok(())
}

fn quantile(times: &[Duration], share: f64) -> Duration {
    let mut sorted = times.to_vec();
    sorted.sort();
    sorted[((share * sorted.len() as f64).ceil() as usize).max(1) - 1]
}
