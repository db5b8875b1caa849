//! Whether a driver stands many threads that each open a runtime, use it and close it.
//!
//! Its argument is how long to go on, such as `5min`. The default is `30s`.

use std::time::Instant;

use kernelyard::{Result, Runtime};

const THREADS: usize = 8;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let argument = std::env::args().skip(1).find(|argument| argument != "--bench");
    let (length, started) =
        (humantime::parse_duration(argument.as_deref().unwrap_or("30s"))?, Instant::now());
    let churn = || -> Result<usize> {
        let rounds = (0..).take_while(|_| started.elapsed() < length);
        rounds.map(|_| open_use_and_close().map(|()| 1)).sum()
    };
    let runtimes = std::thread::scope(|scope| {
        let threads = Vec::from_iter((0..THREADS).map(|_| scope.spawn(churn)));
        let counts = threads.into_iter().map(|thread| thread.join().expect("a result is wrong"));
        counts.sum::<Result<usize>>()
    })?;
    println!("{runtimes} runtimes on {THREADS} threads, each with the right result");
    Ok(())
}

/// The number of jobs varies, so that a close meets every stage of the other threads' work.
fn open_use_and_close() -> Result<()> {
    let rt = Runtime::builder().devices(["gpu"]).without_profile().build()?;
    let (step, total) = (rt.tensor([3], &[1.0f32, -2.0, 0.5])?, rt.zeros::<f32>([3])?);
    let add = rt.job("add").arg("a", &total).arg("b", &step).arg("out", &total);
    let jobs = fastrand::u16(1..2000);
    (0..jobs).try_for_each(|_| add.submit().map(drop))?;
    assert_eq!(total.read::<f32>()?, [1.0, -2.0, 0.5].map(|step| step * f32::from(jobs)));
    rt.shutdown()
}
