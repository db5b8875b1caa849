//! The running trial, and those that wait for their turn.

use std::collections::VecDeque;

use crate::message::{TaskId, TensorId, Trial, TrialOutcome};

pub struct Trials<W> {
    /// Only one runs at a time.
    pub running: Option<RunningTrial<W>>,
    /// Trials that need no job, each with any caller who waits for it.
    pub standalone: VecDeque<(Trial, Option<W>)>,
    /// Whether the selector's budget has room for one more.
    pub has_budget: bool,
    /// Whether the budget has no room to compile for them.
    pub are_compiles_held: bool,
    pub is_paused: bool,
}

impl<W> Trials<W> {
    pub fn new() -> Self {
        Self {
            running: None,
            standalone: VecDeque::new(),
            has_budget: false,
            are_compiles_held: false,
            is_paused: false,
        }
    }

    /// Takes the next trial that needs no job, unless a trial is running.
    pub fn next_standalone(&mut self) -> Option<(Trial, Option<W>)> {
        if self.running.is_some() { None } else { self.standalone.pop_front() }
    }
}

pub struct RunningTrial<W> {
    /// Filled in as its tasks retire.
    pub outcome: TrialOutcome,
    /// The job that it is attached to, until that retires.
    pub job: Option<TaskId>,
    pub waiter: Option<W>,
    /// The tensors to release when it ends.
    pub scratch: Vec<TensorId>,
}
