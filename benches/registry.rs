//! What the number of kernels costs a look-up and a job: `cargo bench --bench registry`.

use std::hint::black_box;
use std::time::{Duration, Instant};

use kernelyard::{DType, KernelFile, Result, Runtime, Target};

const ROUNDS: usize = 41;
const JOBS: u32 = 2000;

fn main() -> Result<()> {
    for (layout, per_operation) in
        [("10 kernels an operation", 10), ("all in one operation", 10_000)]
    {
        let started = Instant::now();
        let runtimes = [runtime(10, per_operation)?, runtime(10_000, per_operation)?];
        println!("{layout}: registered in {:.2?}", started.elapsed());
        look_ups(&runtimes[1]);
        jobs(&runtimes)?;
    }
    Ok(())
}

/// A runtime with this many kernels beside the built-in ones. It learns, as it does by default.
fn runtime(kernels: usize, per_operation: usize) -> Result<Runtime> {
    let rt = Runtime::builder().devices(["cpu"]).threads(1).without_profile().build()?;
    let per_operation = per_operation.min(kernels);
    for operation in 0..kernels / per_operation {
        let mut toml = format!(
            "[operation]\nname = 'operation_{operation}'\ntypes = {{ T = ['f32', 'f16'] }}\n\
             args = [{{ name = 'x', access = 'read_write', type = 'T', shape = ['n'] }}]\n"
        );
        for kernel in 0..per_operation {
            let (target, dtype) =
                (["simd", "generic"][kernel % 2], ["f32", "f32", "f16"][kernel % 3]);
            toml += &format!(
                "[[kernel]]\nname = 'kernel_{kernel}'\nfunction = 'f'\nreference = {}\ntarget = '{target}'\n\
                 types = {{ T = ['{dtype}'] }}\ntags = ['all', 'group_{}']\n",
                kernel == 0,
                (operation + kernel) % 100
            );
        }
        rt.register(KernelFile::from_text("many.toml", &toml).function("f", "1", |call| {
            call.output::<f32>("x")?[0] += 1.0;
            Ok(())
        }))?;
    }
    Ok(rt)
}

fn look_ups(rt: &Runtime) {
    let id = rt.kernels().list()[5000].id();
    let cases: [(&str, &dyn Fn() -> usize); 8] = [
        ("by id", &|| usize::from(rt.kernel(id).is_ok())),
        ("by part of a name", &|| rt.kernels().named("KERNEL_7").list().len()),
        ("by a name that none has", &|| rt.kernels().named("kernel_x").list().len()),
        ("by precision", &|| rt.kernels().precision(DType::F16).list().len()),
        ("by target", &|| rt.kernels().target(Target::Simd).list().len()),
        ("by tag", &|| rt.kernels().tag("group_42").list().len()),
        ("all", &|| rt.kernels().list().len()),
        ("counts of all", &|| rt.kernels().counts().total),
    ];
    for (name, look_up) in cases {
        let time = |_| {
            let started = Instant::now();
            black_box(look_up());
            started.elapsed()
        };
        println!(
            "  look-up {name:<24} {:>10.1?}  ({} found)",
            median((0..ROUNDS).map(time).collect()),
            look_up()
        );
    }
}

/// The two runtimes take turns, so that both meet the same noise.
fn jobs(runtimes: &[Runtime; 2]) -> Result<()> {
    let (mut streams, mut firsts) = ([vec![], vec![]], [vec![], vec![]]);
    for round in 0..ROUNDS {
        for (index, rt) in runtimes.iter().enumerate() {
            let (x, unseen) = (rt.zeros::<f32>([1])?, rt.zeros::<f32>([2 + round])?);
            let (job, started) = (rt.job("operation_0").arg("x", &x), Instant::now());
            (0..JOBS).try_for_each(|_| job.submit().map(drop))?;
            assert_eq!(x.read::<f32>()?, [JOBS as f32]);
            streams[index].push(started.elapsed() / JOBS);

            let started = Instant::now();
            let first = rt.job("operation_0").arg("x", &unseen).submit()?;
            firsts[index].push(started.elapsed());
            first.wait()?;
            // Lets the selector finish with the new shape before the other runtime is timed.
            rt.explain(&kernelyard::Problem::new(&rt.operation("operation_0")?, [("n", 1)])?)?;
        }
    }
    for (name, times) in [("a job in a stream", streams), ("submitting a new shape", firsts)] {
        let [few, many] = times.map(median);
        println!("  {name:<32} {few:>10.2?} with 10, {many:.2?} with 10,000");
    }
    Ok(())
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times[times.len() / 2]
}
