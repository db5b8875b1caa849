//! A WGSL kernel of your own: `cargo run --release --example moving_average`.

#[path = "../support/mod.rs"]
mod support;

use kernelyard::{KernelFile, Result, Runtime};

const N: usize = 500_009;
const WINDOW: usize = 100;

fn main() -> Result<()> {
    // On a software driver, the default budget of 5% would take minutes to pay for the proof.
    let rt = Runtime::builder().without_profile().budget(0.5).build()?;
    rt.register(KernelFile::open(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/examples/moving_average/kernels.toml"
    ))?)?;

    let values = support::random(N, 1);
    let mean = |window: &[f32]| window.iter().copied().map(f64::from).sum::<f64>() / WINDOW as f64;
    let expected = Vec::from_iter(values.windows(WINDOW).map(mean));

    let x = rt.tensor([N], &values)?;
    let job = rt.job("moving_average").arg("x", &x).arg("window", WINDOW);
    let out = job.output("out")?;
    support::until_tuned(|| {
        let report = support::stream(20, |_| job.clone().arg("out", &out))?;
        let means = out.read::<f32>()?;
        assert!(
            means.iter().zip(&expected).all(|(&got, exact)| (f64::from(got) - exact).abs() < 1e-5)
        );
        Ok(report)
    })
}
