//! CPU kernels as closures, one of them tuned: `cargo run --release --example cpu_closure`.

#[path = "../support/mod.rs"]
mod support;

use kernelyard::{KernelFile, Result, Runtime};
use rayon::prelude::*;

const ROWS: usize = 1021;
const COLS: usize = 2048;

const KERNELS: &str = r#"
[operation]
name = "column_sums"
flops_per_element = "rows"
args = [
  { name = "x", access = "read", type = "f32", shape = ["rows", "cols"] },
  { name = "sums", access = "write", type = "f32", shape = ["cols"] },
]

[[kernel]]
name = "down_columns"
function = "down_columns"
reference = true

[[kernel]]
name = "strips"
function = "strips"
tune = { WIDTH = [256, 64, 1024, 4096] }
"#;

fn main() -> Result<()> {
    let file = KernelFile::from_text("column_sums.toml", KERNELS)
        .function("down_columns", "1", |call| {
            let (x, sums) = (call.input::<f32>("x")?, call.output::<f32>("sums")?);
            let cols = sums.len();
            for (col, sum) in sums.iter_mut().enumerate() {
                *sum = x.iter().skip(col).step_by(cols).sum();
            }
            Ok(())
        })
        // Each task walks down a strip of columns, and so reads whole cache lines.
        .function("strips", "1", |call| {
            let (x, sums) = (call.input::<f32>("x")?, call.output::<f32>("sums")?);
            let (cols, width): (usize, usize) = (sums.len(), call.integer("WIDTH")?);
            sums.par_chunks_mut(width).enumerate().for_each(|(strip, sums)| {
                sums.fill(0.0);
                for row in x.chunks(cols) {
                    sums.iter_mut().zip(&row[strip * width..]).for_each(|(sum, x)| *sum += x);
                }
            });
            Ok(())
        });
    let rt = Runtime::builder().devices(["cpu"]).without_profile().build()?;
    rt.register(file)?;

    let values = support::random(ROWS * COLS, 1);
    let column = |col: usize| (0..ROWS).map(|row| f64::from(values[row * COLS + col])).sum();
    let expected: Vec<f64> = (0..COLS).map(column).collect();

    let (x, sums) = (rt.tensor([ROWS, COLS], &values)?, rt.zeros::<f32>([COLS])?);
    support::until_tuned(|| {
        let report =
            support::stream(10, |_| rt.job("column_sums").arg("x", &x).arg("sums", &sums))?;
        let sums = sums.read::<f32>()?;
        assert!(
            sums.iter().zip(&expected).all(|(&got, exact)| (f64::from(got) - exact).abs() < 1e-3)
        );
        Ok(report)
    })
}
