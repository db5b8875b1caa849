//! What the calls would give if they ran one by one, held against what they gave.

use super::machine::Faults;
use crate::error::{Error, ErrorKind, Result};

/// The lengths of jobs.
pub const LENGTHS: [usize; 2] = [5, 16];
/// A job with this salt fails.
pub const FATAL: u32 = 13;

/// A read's values. A job or a write has none.
pub type Answer = Result<Vec<u32>>;

#[derive(Clone, Copy)]
pub struct Window {
    pub tensor: usize,
    pub start: usize,
    pub len: usize,
}

/// A read and a job end in their caller's number.
pub enum Call {
    Create(usize, Vec<u32>),
    Read(Window, usize),
    Write(Window, Vec<u32>),
    Mix([Window; 3], u32, usize),
}

/// Reads `a`, updates `y` and overwrites `out`, so that a change of order shows, and a second run.
pub fn mix(a: u32, y: u32, salt: u32) -> (u32, u32) {
    (y.wrapping_mul(31).wrapping_add(a).wrapping_add(salt), a.wrapping_mul(7) ^ y)
}

/// What each tensor holds, or nothing once a call that writes it has failed.
struct Model([Option<Vec<u32>>; super::TENSORS]);

impl Model {
    fn get(&self, window: Window) -> Option<Vec<u32>> {
        Some(self.0[window.tensor].as_ref()?[window.start..][..window.len].into())
    }

    fn can_write(&self, window: Window) -> bool {
        self.0[window.tensor].is_some() || window.len == super::length(window.tensor)
    }

    fn set(&mut self, window: Window, values: Option<Vec<u32>>) {
        match (&mut self.0[window.tensor], values) {
            (Some(all), Some(values)) => all[window.start..][..window.len].copy_from_slice(&values),
            (all, values) => *all = values,
        }
    }
}

pub fn check(calls: &[Call], answers: &[Answer], faults: Faults) {
    // A call that could have worked may fail only for a fault that cannot be survived.
    let is_excused = |error: &Error| match (faults, error.kind()) {
        (_, ErrorKind::Cancelled) | (Faults::Any | Faults::Memory, ErrorKind::OutOfMemory) => true,
        (Faults::OneGpuLoss, ErrorKind::Device) => error.to_string().contains("only copy is gone"),
        (Faults::Any, ErrorKind::Device) => error.to_string().contains("is lost"),
        _ => false,
    };
    let succeeded = |caller: usize, could: bool| {
        match &answers[caller] {
            Ok(_) => assert!(could, "call {caller} hides a failure"),
            Err(error) => assert!(!could || is_excused(error), "call {caller} failed: {error}"),
        }
        answers[caller].is_ok()
    };
    let mut model = Model(Default::default());
    for call in calls {
        match *call {
            Call::Create(tensor, ref values) => model.0[tensor] = Some(values.clone()),
            Call::Read(window, caller) => {
                if succeeded(caller, model.get(window).is_some()) {
                    assert_eq!(
                        answers[caller].clone().ok(),
                        model.get(window),
                        "call {caller} is wrong"
                    );
                }
            }
            // Nobody waits for a write, so one that fails shows in what reads it.
            Call::Write(window, ref values) => {
                model.set(window, Some(values.clone()).filter(|_| model.can_write(window)))
            }
            Call::Mix([a, y, out], salt, caller) => {
                let inputs = model
                    .get(a)
                    .zip(model.get(y))
                    .filter(|_| model.can_write(out) && salt != FATAL);
                let has_run = succeeded(caller, inputs.is_some());
                let mixed = inputs
                    .filter(|_| has_run)
                    .map(|(a, y)| a.into_iter().zip(y).map(|(a, y)| mix(a, y, salt)).unzip());
                let (new_y, new_out) = mixed.unzip();
                model.set(y, new_y);
                model.set(out, new_out);
            }
        }
    }
}
