//! A kernel of several passes, with scratch memory: `cargo run --release --example prefix_sum`.

#[path = "../support/mod.rs"]
mod support;

use kernelyard::{KernelFile, Result, Runtime};

const N: usize = 1_000_003;

fn main() -> Result<()> {
    // On a software driver, the default budget of 5% would take minutes to pay for the proof.
    let rt = Runtime::builder().without_profile().budget(0.5).build()?;
    rt.register(KernelFile::open(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/examples/prefix_sum/kernels.toml"
    ))?)?;

    let values = Vec::from_iter(support::random(N, 1).iter().map(|x| (1000.0 * x.abs()) as u32));
    let mut expected = values.clone();
    (1..N).for_each(|i| expected[i] += expected[i - 1]);

    let (x, out) = (rt.tensor([N], &values)?, rt.zeros::<u32>([N])?);
    support::until_tuned(|| {
        let report = support::stream(20, |_| rt.job("prefix_sum").arg("x", &x).arg("out", &out))?;
        assert!(out.read::<u32>()? == expected);
        Ok(report)
    })
}
