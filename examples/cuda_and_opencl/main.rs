//! A CUDA kernel and an OpenCL kernel of one operation:
//! `cargo run --release --example cuda_and_opencl`.

use std::time::{Duration, Instant};

use kernelyard::{Constraints, KernelFile, Problem, Result, Runtime, Standing};

const N: usize = 100_003;
const TAPS: usize = 33;
const TUNING_TIME: Duration = Duration::from_secs(4);

fn main() -> Result<()> {
    let mut tuned = 0;
    for api in ["cuda", "opencl"] {
        // Each kernel is named after its API. Without the constraint, the reference could win too.
        let builder = Runtime::builder().devices([api]).without_profile();
        match builder.constrain(Constraints::new().kernels([api])).build() {
            Ok(rt) => tuned += tune_and_check(&rt).map(|()| 1)?,
            Err(error) => println!("Nothing is run on {api}: {error}"),
        }
    }
    assert!(tuned > 0, "this example needs CUDA or OpenCL");
    Ok(())
}

fn tune_and_check(rt: &Runtime) -> Result<()> {
    let file = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/cuda_and_opencl/kernels.toml");
    rt.register(KernelFile::open(file)?)?;

    let problem = Problem::new(&rt.operation("fir")?, [("n", N), ("taps", TAPS)])?;
    let mut started = None;
    let selection =
        rt.tune(&problem, |_| started.get_or_insert_with(Instant::now).elapsed() < TUNING_TIME)?;
    for candidate in selection.candidates() {
        if let Some(time) = candidate.time {
            println!("{time:>10.1?}  {candidate}");
        }
    }

    let mut random = fastrand::Rng::with_seed(1);
    let [values, taps] = [N, TAPS].map(|len| Vec::from_iter((0..len).map(|_| random.f32() - 0.5)));
    let (x, weights) = (rt.tensor([N], &values)?, rt.tensor([TAPS], &taps)?);
    let job = rt.job("fir").arg("x", &x).arg("weights", &weights);
    let out = job.output("out")?;
    let report = job.arg("out", &out).submit()?.wait()?;
    assert_eq!(report.selection().chosen.standing, Standing::Proven);
    for (got, window) in out.read::<f32>()?.into_iter().zip(values.windows(TAPS)) {
        let exact: f64 = window.iter().zip(&taps).map(|(&x, &w)| f64::from(x) * f64::from(w)).sum();
        assert!((f64::from(got) - exact).abs() < 1e-5);
    }
    println!("Every result of {} was right.", report.selection().chosen);
    Ok(())
}
