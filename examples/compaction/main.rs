//! A kernel whose output is in no fixed order, and of no fixed length:
//! `cargo run --release --example compaction`.

#[path = "../support/mod.rs"]
mod support;

use kernelyard::{KernelFile, Result, Runtime};

const N: usize = 2_000_003;
const THRESHOLD: f32 = 0.4;

fn main() -> Result<()> {
    // Times that depend on a contended counter scatter widely, so a winner needs many trials.
    let rt = Runtime::builder().without_profile().budget(0.5).build()?;
    rt.register(KernelFile::open(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/examples/compaction/kernels.toml"
    ))?)?;

    let values = support::random(N, 1);
    let mut expected = Vec::from_iter(values.iter().copied().filter(|&x| x > THRESHOLD));
    expected.sort_unstable_by(f32::total_cmp);

    let (x, kept, count) = (rt.tensor([N], &values)?, rt.zeros::<f32>([N])?, rt.zeros::<u32>([1])?);
    let job = rt.job("keep_above").arg("x", &x).arg("threshold", THRESHOLD);
    support::until_tuned(|| {
        let report = support::stream(40, |_| job.clone().arg("kept", &kept).arg("count", &count))?;
        let mut kept = kept.read::<f32>()?;
        kept.truncate(count.read::<u32>()?[0] as usize);
        kept.sort_unstable_by(f32::total_cmp);
        assert!(kept == expected);
        Ok(report)
    })
}
