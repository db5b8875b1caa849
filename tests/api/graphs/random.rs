//! Random graphs give what their jobs give one by one.

use fastrand::Rng;
use kernelyard::{Mode, Result, Runtime, Symbol, Tensor};

use super::out;
use crate::support::{all_devices, on, signed};

const SIDE: usize = 6;
const SHAPE: [usize; 2] = [SIDE, SIDE];

/// Does this seed's jobs on square tensors. `at` is below `SIDE`. It may change `x` and `state`.
fn program(
    rt: &Runtime,
    seed: u64,
    [x, state]: [&Tensor; 2],
    [at, factor]: [&Symbol; 2],
) -> Result<Vec<Tensor>> {
    let mut random = Rng::with_seed(seed);
    let mut whole = vec![x.clone(), state.clone(), rt.zeros::<f32>(SHAPE)?];
    whole.push(rt.tensor(SHAPE, &signed(SIDE * SIDE, seed))?);
    for _ in 0..random.usize(3..24) {
        // Recent results are the likeliest, so that there are chains to fuse.
        let pick =
            |random: &mut Rng| whole.len() - 1 - random.usize(..whole.len()).min(random.usize(..9));
        let (first, second) = (pick(&mut random), pick(&mut random));
        let mut view = |tensor: &Tensor| match random.u8(..10) {
            0 => tensor.permute([1, 0]),
            1 => tensor.step_by(1, -1),
            2 => tensor.narrow(0, at, 1)?.broadcast_to(SHAPE),
            3 => tensor.slice(1, 2..3)?.broadcast_to(SHAPE),
            _ => Ok(tensor.clone()),
        };
        let (a, b, target) = (view(&whole[first])?, view(&whole[second])?, whole[second].clone());
        let result = match random.u8(..12) {
            0 | 1 => out(rt.job("add").arg("a", &a).arg("b", &b))?,
            2 => out(rt.job("mul").arg("a", &a).arg("b", &out(rt.job("tanh").arg("x", &b))?))?,
            3 => out(rt.job("scale").arg("x", &a).arg("factor", factor * 0.5))?,
            4 => out(rt.job("sigmoid").arg("x", &a))?,
            5 => out(rt.job("softmax").arg("x", &a))?,
            6 => {
                let b = out(rt.job("tanh").arg("x", &b))?;
                rt.job("matmul").arg("a", &a).arg("b", &b).arg("b_t", true).call()?.tensor("c")?
            }
            // A sum over a length that changes.
            7 => {
                let sums = out(rt.job("sum_rows").arg("x", &a.narrow(1, 0, at + 1)?))?;
                out(rt.job("add").arg("a", &b).arg("b", &sums))?
            }
            _ if first == second => continue,
            // The rest write in place: a row, some columns, or all.
            8 => {
                let (from, to) = (a.rows(..1)?, target.narrow(0, at, 1)?);
                rt.job("tanh").arg("x", &from).arg("out", &to).submit()?;
                continue;
            }
            9 => {
                let to = target.narrow(1, at, -at + SIDE)?;
                rt.job("fill").arg("out", &to).arg("value", factor).submit()?;
                continue;
            }
            10 => {
                let (velocity, grad) = (rt.zeros::<f32>(SHAPE)?, out(rt.job("tanh").arg("x", &a))?);
                let job = rt.job("sgd").arg("param", &target).arg("velocity", &velocity);
                job.arg("grad", &grad).arg("lr", 0.25).submit()?;
                continue;
            }
            _ => {
                rt.job("tanh").arg("x", &a).arg("out", &target).submit()?;
                continue;
            }
        };
        whole.push(result);
    }
    let other = whole[random.usize(2..whole.len())].narrow(1, 0, at + 1)?;
    Ok(vec![out(rt.job("relu").arg("x", &whole[whole.len() - 1]))?, other])
}

/// Calls a seed's graph some times before it reads any result.
fn compare(rt: &Runtime, plain: &Runtime, seed: u64, calls: u64) -> Result<()> {
    let tensor = |rt: &Runtime, salt| rt.tensor(SHAPE, &signed(SIDE * SIDE, seed << 16 | salt));
    let (state, plain_state) = (tensor(rt, 0)?, tensor(plain, 0)?);
    let recording = rt.record("random")?;
    let (x, at) = (recording.tensor("x", &state)?, recording.scalar("at", 2)?);
    let outputs = program(rt, seed, [&x, &state], [&at, &recording.scalar("factor", 1.0)?])?;
    let graph = recording.finish(&[("last", &outputs[0]), ("other", &outputs[1])])?;

    let mut pairs = vec![(state, plain_state.clone())];
    let (mut random, mut latest) = (Rng::with_seed(!seed), [1; 3]);
    let (mut x, mut plain_x) = (tensor(rt, 1)?, tensor(plain, 1)?);
    for call in 1..=calls {
        // Each input is often what it was, so that some jobs are checked again and some are not.
        latest = latest.map(|earlier| if random.bool() { call } else { earlier });
        let at = (seed + 5 * latest[0]) as usize % SIDE;
        let factor = (latest[1] % 7) as f32 * 0.3 - 1.0;
        if latest[2] == call {
            (x, plain_x) = (tensor(rt, call)?, tensor(plain, call)?);
        }
        let ours = graph.replay().arg("x", &x).arg("at", at).arg("factor", factor).call()?;
        let theirs = program(plain, seed, [&plain_x, &plain_state], [&at.into(), &factor.into()])?;
        pairs.extend(ours.iter().map(|(_, tensor)| tensor.clone()).zip(theirs));
        pairs.push((x.clone(), plain_x.clone()));
    }
    for (index, (ours, theirs)) in pairs.into_iter().enumerate() {
        assert_eq!(ours.shape(), theirs.shape(), "seed {seed}");
        let (ours, theirs) = (ours.read::<f32>()?, theirs.read::<f32>()?);
        let size = theirs.iter().fold(1.0f32, |size, it| size.max(it.abs()));
        let agree = ours.iter().zip(&theirs).all(|(a, b)| (a - b).abs() < 1e-3 * size);
        assert!(agree, "seed {seed}, tensor {index}: {ours:?} is not {theirs:?}");
    }
    Ok(())
}

#[test]
fn a_replay_agrees_with_its_jobs_one_by_one() {
    let plain = on("cpu").mode(Mode::Frozen).build().unwrap();
    for device in all_devices() {
        // The CPU learns meanwhile, so that its replays are cut for trials.
        let (mode, seeds) = if device == "cpu" { (Mode::Learn, 60) } else { (Mode::Frozen, 12) };
        let rt = on(device).mode(mode).budget(1.0).build().unwrap();
        // A replay becomes a CUDA graph only once its first jobs have been timed.
        let calls = if device.starts_with("cuda") { 40 } else { 8 };
        for seed in 0..seeds {
            compare(&rt, &plain, seed, calls).unwrap_or_else(|it| panic!("{device}, {seed}: {it}"));
        }
    }
}
