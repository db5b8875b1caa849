//! A network of two layers, trained with the built-in Adam on each device. Every step's loss, and
//! the weights at the end, must match those that record.py took from PyTorch.

use kernelyard::{KernelFile, Result, Runtime, Sequence, Tensor};
use serde::Deserialize;

#[derive(Deserialize)]
struct Record {
    sizes: [usize; 4],
    rate: f64,
    x: Vec<f32>,
    y: Vec<f32>,
    before: [Vec<f32>; 4],
    losses: Vec<f32>,
    after: [Vec<f32>; 4],
}

fn main() -> Result<()> {
    let record: Record =
        serde_json::from_str(include_str!("recorded.json")).expect("it is as record.py wrote it");
    for device in Runtime::builder().without_profile().build()?.devices() {
        let rt = Runtime::builder().devices([&device.name]).without_profile().build()?;
        rt.register(KernelFile::from_text("kernels.toml", include_str!("kernels.toml")))?;
        let (losses, weights) = train(&rt, &record)?;
        let gap = |ours: &[f32], theirs: &[f32]| {
            ours.iter().zip(theirs).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp)
        };
        let gaps = [gap(&losses, &record.losses), gap(&weights, &record.after.concat())]
            .map(|gap| gap.unwrap_or(f32::NAN));
        println!(
            "{}: the loss fell from {} to {}. It is within {:.0e} of PyTorch's, and the weights within {:.0e}.",
            device.name,
            losses[0],
            losses[losses.len() - 1],
            gaps[0],
            gaps[1]
        );
        assert!(gaps[0] < 1e-5 && gaps[1] < 1e-3);
    }
    Ok(())
}

/// Each step's loss, and all the parameters after the last.
fn train(rt: &Runtime, record: &Record) -> Result<(Vec<f32>, Vec<f32>)> {
    let [samples, inputs, hidden, outputs] = record.sizes;
    let zeros = |shape: &[usize]| rt.zeros::<f32>(shape);
    let (x, y) =
        (rt.tensor([samples, inputs], &record.x)?, rt.tensor([samples, outputs], &record.y)?);
    let shapes: [&[usize]; 4] = [&[hidden, inputs], &[hidden], &[outputs, hidden], &[outputs]];
    let parameters: Vec<Tensor> = shapes
        .iter()
        .zip(&record.before)
        .map(|(shape, values)| rt.tensor(shape, values))
        .collect::<Result<_>>()?;
    let grads: Vec<Tensor> = shapes.into_iter().map(zeros).collect::<Result<_>>()?;
    let (middle, middle_grad) = (zeros(&[samples, hidden])?, zeros(&[samples, hidden])?);
    let (guess, guess_grad) = (zeros(&[samples, outputs])?, zeros(&[samples, outputs])?);
    let (ones, loss) = (rt.tensor([samples, 1], &vec![1.0f32; samples])?, zeros(&[])?);
    let bias_grads = [grads[1].reshape([hidden, 1])?, grads[3].reshape([outputs, 1])?];

    let product = |a, b, c| rt.job("matmul").arg("a", a).arg("b", b).arg("c", c);
    let passes = [
        product(&x, &parameters[0], &middle)
            .arg("b_t", true)
            .arg("bias", &parameters[1])
            .arg("relu", true),
        product(&middle, &parameters[2], &guess).arg("b_t", true).arg("bias", &parameters[3]),
        rt.job("mse").arg("x", &guess).arg("y", &y).arg("out", &loss),
        rt.job("sub").arg("a", &guess).arg("b", &y).arg("out", &guess_grad),
        rt.job("scale")
            .arg("x", &guess_grad)
            .arg("factor", 2.0 / record.y.len() as f64)
            .arg("out", &guess_grad),
        product(&guess_grad, &middle, &grads[2]).arg("a_t", true),
        product(&guess_grad, &ones, &bias_grads[1]).arg("a_t", true),
        product(&guess_grad, &parameters[2], &middle_grad),
        rt.job("relu_backward").arg("grad", &middle_grad).arg("output", &middle),
        product(&middle_grad, &x, &grads[0]).arg("a_t", true),
        product(&middle_grad, &ones, &bias_grads[0]).arg("a_t", true),
    ];
    let passes: Sequence = passes.iter().map(|job| job.prepare()).collect::<Result<_>>()?;
    let mut updates = Sequence::new();
    for (param, grad) in parameters.iter().zip(&grads) {
        let (m, v) = (zeros(param.shape())?, zeros(param.shape())?);
        let adam = rt.job("adam").arg("param", param).arg("grad", grad).arg("m", &m).arg("v", &v);
        updates.push(adam.arg("lr", record.rate).arg("step", 1).prepare()?);
    }

    let mut losses = Vec::new();
    for step in 1..=record.losses.len() {
        passes.submit()?;
        updates.iter_mut().for_each(|update| _ = update.set("step", step));
        updates.submit()?;
        losses.extend(loss.read::<f32>()?);
    }
    Ok((losses, parameters.iter().map(Tensor::read).collect::<Result<Vec<Vec<f32>>>>()?.concat()))
}
