//! An answer that owes nothing to any kernel: a sample of a seeded job's output, again in f64.

use kernelyard::{Error, Problem, Result, SeededJob};

/// Elements checked, besides the first and the last.
const SAMPLES: usize = 62;

/// f32 arithmetic stays far under this, and a term that is dropped or misplaced does not.
pub const TOLERANCE: f64 = 1e-3;

/// The largest error among the samples, relative to the larger of each one's size and their
/// typical size. Only the operations whose formulas are here have one.
pub fn error(problem: &Problem, data: &SeededJob) -> Result<Option<f64>> {
    let tensors = problem.operation().tensors();
    let input = |position: usize| {
        let values = data.tensor(&tensors[position].name)?.read::<f32>()?;
        Ok::<_, Error>(move |index: usize| f64::from(values[index]))
    };
    let values =
        Vec::from_iter(problem.values().filter_map(|(_, value)| Some(value.as_i64()? as usize)));
    let exact: Box<dyn Fn(usize) -> f64> = match (problem.operation().name(), &values[..]) {
        ("add", _) => {
            let (a, b) = (input(0)?, input(1)?);
            Box::new(move |index| a(index) + b(index))
        }
        ("softmax", &[_, cols]) => {
            let x = input(0)?;
            Box::new(move |index| {
                let first = index - index % cols;
                x(index).exp() / (first..first + cols).map(|i| x(i).exp()).sum::<f64>()
            })
        }
        ("matmul", &[m, n, k, a_t, b_t]) => {
            let (a, b) = (input(0)?, input(1)?);
            Box::new(move |index| {
                let (row, col) = (index / n, index % n);
                let a = |term| a(if a_t == 1 { term * m + row } else { row * k + term });
                let b = |term| b(if b_t == 1 { col * k + term } else { term * n + col });
                (0..k).map(|term| a(term) * b(term)).sum()
            })
        }
        _ => return Ok(None),
    };

    let output: Vec<f32> = data.tensor(&tensors[tensors.len() - 1].name)?.read()?;
    let Some(last) = output.len().checked_sub(1) else { return Ok(Some(0.0)) };
    let mut random = fastrand::Rng::with_seed(0);
    let indices = [0, last].into_iter().chain((0..SAMPLES).map(|_| random.usize(..=last)));
    let pairs: Vec<(f64, f64)> =
        indices.map(|index| (output[index].into(), exact(index))).collect();
    let typical = pairs.iter().map(|(_, exact)| exact.abs()).sum::<f64>() / pairs.len() as f64;
    let relative = |&(got, exact): &(f64, f64)| {
        (got - exact).abs() / exact.abs().max(typical).max(f64::MIN_POSITIVE)
    };
    // `max` would skip a NaN.
    Ok(pairs
        .iter()
        .map(relative)
        .map(|error| if error.is_nan() { f64::INFINITY } else { error })
        .reduce(f64::max))
}
