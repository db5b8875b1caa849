//! The jobs of benches/python_overhead.py, from Rust. For each count of jobs on standard input, it
//! prints the microseconds for each job.

use std::error::Error;
use std::time::Instant;

use kernelyard::Runtime;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let [device, elements, ..] = &arguments[..] else {
        eprintln!("Run benches/python_overhead.py, which starts this.");
        return Ok(());
    };
    let rt = Runtime::builder().devices([device]).without_profile().build()?;
    let ones = vec![1.0f32; elements.parse()?];
    let [a, b, c] = [(); 3].map(|()| rt.tensor([ones.len()], &ones));
    let (a, b, c) = (a?, b?, c?);
    let add = |from, to| rt.job("add").arg("a", from).arg("b", &b).arg("out", to).submit();
    for line in std::io::stdin().lines() {
        let (jobs, started) = (line?.parse::<u32>()?, Instant::now());
        for _ in 0..jobs / 2 {
            add(&a, &c)?;
            add(&c, &a)?;
        }
        a.read::<f32>()?;
        println!("{}", 1e6 * started.elapsed().as_secs_f64() / f64::from(jobs));
    }
    Ok(())
}
