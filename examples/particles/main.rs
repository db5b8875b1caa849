//! A simulation on structs, which stay on the device for a thousand steps:
//! `cargo run --release --example particles`.

#[path = "../support/mod.rs"]
mod support;

use std::array::from_fn;

use bytemuck::{Pod, Zeroable};
use kernelyard::{KernelFile, Result, Runtime};

const N: usize = 203;
const STEPS: usize = 1000;
const DT: f64 = 1e-3;
const SOFTENING: f64 = 0.25;

/// Laid out as in particle.wgsl, where a `vec3f` starts on a multiple of 16 bytes.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Particle {
    position: [f32; 3],
    mass: f32,
    velocity: [f32; 3],
    id: u32,
}

fn main() -> Result<()> {
    let rt = Runtime::builder().without_profile().build()?;
    rt.register(KernelFile::open(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/examples/particles/kernels.toml"
    ))?)?;

    let numbers = support::random(7 * N, 1);
    let particle = |(id, numbers): (u32, &[f32])| Particle {
        position: from_fn(|axis| numbers[axis]),
        velocity: from_fn(|axis| 0.3 * numbers[3 + axis]),
        mass: (2.0 + numbers[6]) / N as f32,
        id,
    };
    let start = Vec::from_iter((0..).zip(numbers.chunks(7)).map(particle));
    let expected = positions_in_f64(&start);

    support::until_tuned(|| {
        let states = [rt.tensor([N], &start)?, rt.zeros::<Particle>([N])?];
        let report = support::stream(STEPS, |step| {
            let (before, after) = (&states[step % 2], &states[(step + 1) % 2]);
            rt.job("gravity_step").arg("before", before).arg("after", after).arg("dt", DT)
        })?;
        for ((id, particle), exact) in
            (0..).zip(states[STEPS % 2].read::<Particle>()?).zip(&expected)
        {
            assert_eq!(particle.id, id);
            assert!(
                (0..3).all(|axis| (f64::from(particle.position[axis]) - exact[axis]).abs() < 1e-4)
            );
        }
        Ok(report)
    })
}

fn positions_in_f64(start: &[Particle]) -> Vec<[f64; 3]> {
    let mut positions =
        Vec::from_iter(start.iter().map(|particle| particle.position.map(f64::from)));
    let mut velocities =
        Vec::from_iter(start.iter().map(|particle| particle.velocity.map(f64::from)));
    for _ in 0..STEPS {
        for (velocity, here) in velocities.iter_mut().zip(&positions) {
            for (other, there) in start.iter().zip(&positions) {
                let offset: [f64; 3] = from_fn(|axis| there[axis] - here[axis]);
                let squared = offset.iter().map(|part| part * part).sum::<f64>() + SOFTENING;
                let pull = DT * f64::from(other.mass) / (squared * squared.sqrt());
                *velocity = from_fn(|axis| velocity[axis] + pull * offset[axis]);
            }
        }
        for (position, velocity) in positions.iter_mut().zip(&velocities) {
            *position = from_fn(|axis| position[axis] + DT * velocity[axis]);
        }
    }
    positions
}
