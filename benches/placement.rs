//! A mix of tiny and large jobs on each device alone and on all, and a working set past the limit.
//!
//! A number after `--` is the side of the large products, for a GPU that is slow at the usual one.

use std::time::{Duration, Instant};

use kernelyard::{Problem, Result, Runtime, RuntimeBuilder};

const ROUNDS: usize = 7;

/// In a round, the host waits for this many tiny sums after it has submitted each large product.
const PRODUCTS: usize = 10;
const SUMS: usize = 50;
const SIDE: usize = 2048;

const TENSORS: usize = 32;
const LEN: usize = 1 << 20;

fn main() -> Result<()> {
    let builder = || Runtime::builder().without_profile();
    for devices in [&["cpu"][..], &["gpu"], &["cpu", "gpu"]] {
        println!("the mix on {devices:?}: {:.2?}", mix(builder().devices(devices.to_vec()))?);
    }
    let bytes = (4 * LEN * TENSORS) as u64;
    for limit in [2 * bytes, bytes / 2] {
        let rt = builder().devices(["gpu0"]).memory_limit(limit).build()?;
        let time = sweep(&rt)?;
        println!(
            "{bytes} bytes under a limit of {limit}: {time:.2?}, {:?}",
            rt.memory_use("gpu0")?
        );
    }
    Ok(())
}

fn median(mut round: impl FnMut() -> Result<()>) -> Result<Duration> {
    let time = |_| {
        let started = Instant::now();
        round().map(|()| started.elapsed())
    };
    let mut times = (0..ROUNDS).map(time).collect::<Result<Vec<_>>>()?;
    times.sort();
    Ok(times[ROUNDS / 2])
}

fn mix(builder: RuntimeBuilder) -> Result<Duration> {
    let rt = builder.build()?;
    let side = std::env::args().find_map(|arg| arg.parse().ok()).unwrap_or(SIDE);
    let problem = Problem::new(&rt.operation("matmul")?, [("m", side), ("n", side), ("k", side)])?;
    let product = rt.seeded_job(&problem, 0)?.job().prepare()?;
    median(|| {
        let mut last = None;
        for _ in 0..PRODUCTS {
            last = Some(product.submit()?);
            for value in (0..SUMS).map(|value| value as f32) {
                let (x, sum) = (rt.tensor([16], &[value; 16])?, rt.zeros::<f32>([16])?);
                rt.job("add").arg("a", &x).arg("b", &x).arg("out", &sum).submit()?;
                assert_eq!(sum.read::<f32>()?, [2.0 * value; 16]);
            }
        }
        last.map_or(Ok(()), |job| job.wait().map(drop))
    })
}

/// Each round doubles every tensor in turn.
fn sweep(rt: &Runtime) -> Result<Duration> {
    let tensor = |index: usize| rt.tensor([LEN], &vec![index as f32; LEN]);
    let tensors = (0..TENSORS).map(tensor).collect::<Result<Vec<_>>>()?;
    let time = median(|| {
        let double = |x| rt.job("add").arg("a", x).arg("b", x).arg("out", x).submit();
        let jobs = tensors.iter().map(double).collect::<Result<Vec<_>>>()?;
        jobs.iter().try_for_each(|job| job.wait().map(drop))
    })?;
    for (index, tensor) in tensors.iter().enumerate() {
        assert!(tensor.read::<f32>()?.iter().all(|&value| value == (index << ROUNDS) as f32));
    }
    Ok(time)
}
