//! The real scheduler and selector on simulated devices, under random graphs, timings and faults.
//!
//! One thread plays every part, so a seed fixes a whole run. `KERNELYARD_SEEDS=0..10000` picks others.

mod kernels;
mod machine;
mod oracle;

use std::collections::BTreeMap;

use fastrand::Rng;

use crate::host::{Bytes, HostBuffer};
use crate::message::{Part, Priority, TensorId};
use crate::scheduler::Event;
use machine::{Faults, Machine};
use oracle::{Call, LENGTHS, Window};

const TENSORS: usize = 9;
const STEPS: usize = 600;
/// Failures spread from tensor to tensor, so all are read and replaced after about this many steps.
const EPOCH: u32 = 40;

/// How often each thing has happened.
type Tally = BTreeMap<&'static str, u64>;

/// A third of the tensors are long enough to have views.
fn length(tensor: usize) -> usize {
    [LENGTHS[0], LENGTHS[1], 3 * LENGTHS[1]][tensor % 3]
}

fn values(count: usize, random: &mut Rng) -> Vec<u32> {
    (0..count).map(|_| random.u32(..)).collect()
}

/// The arguments of one job.
fn windows(random: &mut Rng) -> [Window; 3] {
    let len = LENGTHS[random.usize(..LENGTHS.len())];
    [(); 3].map(|()| {
        let tensor = std::iter::repeat_with(|| random.usize(..TENSORS))
            .find(|&tensor| length(tensor) == len || tensor % 3 == 2)
            .unwrap();
        Window { tensor, start: random.usize(..=length(tensor) - len), len }
    })
}

fn buffer(values: &[u32]) -> HostBuffer {
    Bytes::copied(bytemuck::cast_slice(values)).unwrap().into()
}

fn new_tensors(
    machine: &mut Machine,
    calls: &mut Vec<Call>,
    random: &mut Rng,
) -> [TensorId; TENSORS] {
    std::array::from_fn(|tensor| {
        let (len, is_zero) = (length(tensor), random.u32(..4) == 0);
        let values = if is_zero { vec![0; len] } else { values(len, random) };
        let id = if is_zero {
            machine.world.zeros(4 * len)
        } else {
            machine.world.tensor(buffer(&values))
        };
        calls.push(Call::Create(tensor, values));
        id
    })
}

fn end_tensors(machine: &mut Machine, tensors: &[TensorId], calls: &mut Vec<Call>) {
    for (tensor, &id) in tensors.iter().enumerate() {
        let whole = Window { tensor, start: 0, len: length(tensor) };
        let part = Part { tensor: id, start: 0, len: 4 * whole.len };
        calls.push(Call::Read(whole, machine.ask(|caller| Event::Read(part, caller))));
        machine.tell(Event::Release(id));
    }
}

/// Returns what happened, and every answer.
fn simulate(seed: u64) -> (Tally, Vec<oracle::Answer>) {
    let mut random = Rng::with_seed(seed);
    let faults = [Faults::None, Faults::OneGpuLoss, Faults::Memory, Faults::Any, Faults::Any]
        [seed as usize % 5];
    let mut machine =
        Machine::new(seed, faults, Some(random.u64(900..4000)).filter(|_| random.bool()));
    let mut calls = Vec::new();
    let mut tensors = new_tensors(&mut machine, &mut calls, &mut random);
    for _ in 0..STEPS {
        let [a @ Window { len, .. }, ..] = windows(&mut random);
        let part = |Window { tensor, start, len }| Part {
            tensor: tensors[tensor],
            start: 4 * start,
            len: 4 * len,
        };
        match random.u32(..16) {
            0 => calls.push(Call::Read(a, machine.ask(|caller| Event::Read(part(a), caller)))),
            1 if random.u32(..EPOCH) < 16 => {
                end_tensors(&mut machine, &tensors, &mut calls);
                tensors = new_tensors(&mut machine, &mut calls, &mut random);
            }
            2 => {
                let values = values(len, &mut random);
                machine.ask(|caller| Event::Write(part(a), buffer(&values), caller));
                calls.push(Call::Write(a, values));
            }
            3..=8 => (0..random.u32(..24)).for_each(|_| _ = machine.step()),
            _ => {
                let priority =
                    [Priority::Low, Priority::Normal, Priority::Critical][random.usize(..3)];
                let count = if random.u32(..6) == 0 { random.usize(2..6) } else { 1 };
                let all = std::iter::repeat_with(|| (windows(&mut random), random.u32(..1000)));
                let valid = all.filter(|&([_, y, out], _)| !part(y).overlaps(&part(out)));
                let jobs = Vec::from_iter(valid.take(count));
                let parts =
                    Vec::from_iter(jobs.iter().map(|&(windows, salt)| (windows.map(part), salt)));
                let caller = machine.submit(&parts, priority);
                if random.u32(..300) == 0 {
                    machine.cancel(caller);
                }
                calls.push(Call::Mix(jobs, caller));
            }
        }
    }
    end_tensors(&mut machine, &tensors, &mut calls);
    let (tally, answers) = machine.finish();
    oracle::check(&calls, &answers, faults);
    (tally, answers)
}

#[test]
fn no_seed_gives_a_wrong_value_a_hang_or_a_leak() {
    let seeds = std::env::var("KERNELYARD_SEEDS").unwrap_or("0..450".into());
    let (first, end) = seeds.split_once("..").expect("write it as FIRST..END");
    let (mut total, seeds) = (Tally::new(), first.parse().unwrap()..end.parse().unwrap());
    for seed in seeds.clone() {
        let (tally, _) = std::panic::catch_unwind(|| simulate(seed))
            .unwrap_or_else(|_| panic!("seed {seed} fails"));
        tally.into_iter().for_each(|(what, count)| *total.entry(what).or_default() += count);
    }
    println!("{total:#?}");
    assert!(total["job done"] > 2 * total["job failed"], "too few values are checked");
    for what in [
        "served by a learned variant",
        "quarantine",
        "loss",
        "hang",
        "refusal",
        "refusal in a replay",
        "whole replay",
        "cut replay",
        "late report",
        "failed to open",
    ] {
        assert!(
            seeds.end - seeds.start < 450 || total.get(what) > Some(&30),
            "too few of `{what}` to tell: {total:?}"
        );
    }
}

#[test]
fn a_seed_repeats_exactly() {
    (0..10).for_each(|seed| assert_eq!(simulate(seed), simulate(seed)));
}
