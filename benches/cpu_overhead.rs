//! What a job costs on the CPU, beside StarPU if Debian's `starpu-examples` is installed.

use std::io::Write;
use std::net::TcpStream;
use std::process::Command;
use std::time::{Duration, Instant};

use kernelyard::{Job, KernelFile, Result, Runtime, RuntimeBuilder, Tensor};

const STARPU: &str = "/usr/lib/x86_64-linux-gnu/starpu/examples/tasks_overhead";
const ADDRESS: &str = "127.0.0.1:9465";
const ROUNDS: usize = 9;
const PAIRS: usize = 101;
const JOBS: u32 = 200_000;
const IDLE: Duration = Duration::from_secs(5);

/// Gives the microseconds for each of this many jobs, from this many threads.
type Case = fn(&Runtime, u32, u32) -> Result<f64>;

fn main() -> Result<()> {
    let rt = start(Runtime::builder())?;

    // Each round has every case, so that a change of the machine's speed touches all alike.
    let cases: [(&str, &dyn Fn() -> Result<f64>); 5] = [
        ("StarPU, three buffers", &|| Ok(starpu().unwrap_or(f64::NAN))),
        ("prepared empty job, three tensors", &|| prepared(&rt, JOBS, 1)),
        ("chain of `add` by name", &|| by_name(&rt, JOBS, 1)),
        ("prepared, 1,000 jobs", &|| prepared(&rt, 1000, 1)),
        ("prepared, 1,000,000 jobs", &|| prepared(&rt, 1_000_000, 1)),
    ];
    let mut times = cases.map(|_| Vec::new());
    for _ in 0..ROUNDS {
        for (times, (_, case)) in times.iter_mut().zip(cases) {
            times.push(case()?);
        }
    }
    times.iter_mut().for_each(|times| times.sort_by(f64::total_cmp));
    for ((name, _), own) in cases.iter().zip(&times) {
        let (median, peer) = (own[ROUNDS / 2], times[0][ROUNDS / 2]);
        println!(
            "{name:<36} {median:5.2} µs ({:.2} to {:.2}), {:.2}× StarPU",
            own[0],
            own[ROUNDS - 1],
            median / peer
        );
    }

    for (name, case) in [("prepared", prepared as Case), ("by name", by_name)] {
        // Either goes first in half of the pairs.
        compare(&format!("{name}, eight threads over one"), |pair| {
            let mut times = [0.0; 2];
            for side in [pair % 2, 1 - pair % 2] {
                times[side] = case(&rt, JOBS, [8, 1][side])?;
            }
            Ok(times[0] / times[1])
        })?;
    }
    compare("prepared, with metrics and a scrape", |_| cost_of_metrics())?;

    let (_every_device, before) = (Runtime::builder().without_profile().build()?, cpu_time());
    std::thread::sleep(IDLE);
    let busy = cpu_time().zip(before).map_or(f64::NAN, |(now, before)| now - before);
    println!("two idle runtimes: {:.3}% of a core", 100.0 * busy / IDLE.as_secs_f64());
    Ok(())
}

fn start(builder: RuntimeBuilder) -> Result<Runtime> {
    let rt = builder.devices(["cpu"]).without_profile().build()?;
    let toml = "[operation]\nname = 'empty'\nargs = [
        { name = 'a', access = 'read_write', type = 'f32', shape = ['n'] },
        { name = 'b', access = 'read_write', type = 'f32', shape = ['n'] },
        { name = 'c', access = 'read_write', type = 'f32', shape = ['n'] }]
        [[kernel]]\nname = 'none'\nfunction = 'none'\nreference = true";
    rt.register(KernelFile::from_text("empty.toml", toml).function("none", "1", |_| Ok(())))?;
    Ok(rt)
}

/// Prints a ratio that is too near 1 for a few rounds to tell.
fn compare(name: &str, pair: impl Fn(usize) -> Result<f64>) -> Result<()> {
    let mut ratios = (0..PAIRS).map(pair).collect::<Result<Vec<f64>>>()?;
    ratios.sort_by(f64::total_cmp);
    let [low, median, high] = [1, 2, 3].map(|quarter| ratios[quarter * PAIRS / 4]);
    println!("{name}: {median:.3}× (quartiles {low:.3} and {high:.3})");
    Ok(())
}

/// Each pair has new runtimes, since where its memory falls moves a runtime's speed by more than this.
fn cost_of_metrics() -> Result<f64> {
    let plain = prepared(&start(Runtime::builder())?, JOBS, 1)?;
    let rt = start(Runtime::builder().metrics(ADDRESS))?;
    let (jobs, scraping) = (prepared(&rt, JOBS, 1)?, Instant::now());
    let mut scraper = TcpStream::connect(ADDRESS).expect("the runtime listens");
    scraper
        .write_all(b"GET /metrics HTTP/1.0\r\n\r\n")
        .and_then(|()| std::io::read_to_string(scraper))
        .expect("it answers");
    Ok((jobs + 1e6 * scraping.elapsed().as_secs_f64() / f64::from(JOBS)) / plain)
}

fn tensors(rt: &Runtime) -> Result<[Tensor; 3]> {
    Ok([rt.zeros::<f32>([4])?, rt.zeros::<f32>([4])?, rt.zeros::<f32>([4])?])
}

/// Submits a chain of jobs, and waits for the last.
fn stream(jobs: u32, submit: impl Fn() -> Result<Job>) -> Result<()> {
    (1..jobs).try_for_each(|_| submit().map(drop))?;
    submit()?.wait().map(drop)
}

/// The microseconds for each job, from before the first thread starts to the last job's end.
fn time(jobs: u32, threads: u32, chain: impl Fn(u32) -> Result<()> + Sync) -> Result<f64> {
    let (chain, started) = (|| chain(jobs / threads), Instant::now());
    std::thread::scope(|scope| {
        let others = Vec::from_iter((1..threads).map(|_| scope.spawn(chain)));
        chain()
            .and(others.into_iter().try_for_each(|other| other.join().expect("it does not panic")))
    })?;
    Ok(1e6 * started.elapsed().as_secs_f64() / f64::from(jobs))
}

fn prepared(rt: &Runtime, jobs: u32, threads: u32) -> Result<f64> {
    time(jobs, threads, |jobs| {
        let [a, b, c] = tensors(rt)?;
        let job = rt.job("empty").arg("a", &a).arg("b", &b).arg("c", &c).prepare()?;
        stream(jobs, || job.submit())
    })
}

fn by_name(rt: &Runtime, jobs: u32, threads: u32) -> Result<f64> {
    time(jobs, threads, |jobs| {
        let [a, b, c] = tensors(rt)?;
        let add = |from, to| rt.job("add").arg("a", from).arg("b", &b).arg("out", to).submit();
        stream(jobs / 2, || add(&a, &c).and_then(|_| add(&c, &a)))
    })
}

fn starpu() -> Option<f64> {
    let mut command = Command::new(STARPU);
    let output =
        command.args(["-i", "20000", "-b", "3"]).env("STARPU_SCHED", "dmda").output().ok()?;
    let text = String::from_utf8(output.stderr).ok()?;
    let figure = text.lines().find_map(|line| line.strip_prefix("Per task: "))?;
    figure.split(' ').next()?.parse().ok()
}

/// The seconds that this process's threads have run, on Linux.
fn cpu_time() -> Option<f64> {
    let seconds = |task: std::io::Result<std::fs::DirEntry>| {
        let text = std::fs::read_to_string(task.ok()?.path().join("schedstat")).ok()?;
        Some(text.split(' ').next()?.parse::<f64>().ok()? / 1e9)
    };
    std::fs::read_dir("/proc/self/task").ok()?.map(seconds).sum()
}
