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
    /// One job, or a replay of several, each with its salt.
    Mix(Vec<([Window; 3], u32)>, usize),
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

    /// Runs one job, unless it would fail.
    fn mix(&mut self, [a, y, out]: [Window; 3], salt: u32) -> Option<()> {
        if !self.can_write(out) || salt == FATAL {
            return None;
        }
        let inputs = self.get(a)?.into_iter().zip(self.get(y)?);
        let (new_y, new_out) = inputs.map(|(a, y)| mix(a, y, salt)).unzip();
        self.set(y, Some(new_y));
        self.set(out, Some(new_out));
        Some(())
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
            Call::Mix(ref jobs, caller) => {
                let could = jobs.iter().all(|&(windows, salt)| model.mix(windows, salt).is_some());
                if !succeeded(caller, could) {
                    let written = jobs.iter().flat_map(|&([_, y, out], _)| [y, out]);
                    written.for_each(|window| model.set(window, None));
                }
            }
        }
    }
}
