//! The running trial, and those that wait for their turn.

use std::collections::VecDeque;
use std::time::Duration;

use crate::message::{TaskId, TensorId, Trial, TrialFunding, TrialOutcome};

/// A frame that has lasted this long was the last for now, and trials wait for no other.
const MAX_FRAME: Duration = Duration::from_secs(1);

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
    /// Set while the application draws frames. Each has room for one trial, or one stage of a trial.
    pub frame: Option<Frame>,
}

pub struct Frame {
    began: Duration,
    has_room: bool,
}

impl<W> Trials<W> {
    pub fn new() -> Self {
        Self {
            running: None,
            standalone: VecDeque::new(),
            has_budget: false,
            are_compiles_held: false,
            is_paused: false,
            frame: None,
        }
    }

    /// A trial that is still running may have work left, so it takes the new frame's room too.
    pub fn begin_frame(&mut self, now: Duration) {
        self.frame = Some(Frame { began: now, has_room: self.running.is_none() });
    }

    pub fn end_frames_if_stopped(&mut self, now: Duration) {
        self.frame.take_if(|frame| now.saturating_sub(frame.began) > MAX_FRAME);
    }

    /// A caller that waits for a trial draws no frame meanwhile.
    pub fn fits_frame(&self, trial: &Trial) -> bool {
        trial.funding == TrialFunding::Caller || self.frame.as_ref().is_none_or(|it| it.has_room)
    }

    pub fn fill_frame(&mut self) {
        if let Some(frame) = &mut self.frame {
            frame.has_room = false;
        }
    }

    /// Takes the next trial that needs no job and may start.
    pub fn next_standalone(&mut self) -> Option<(Trial, Option<W>)> {
        if self.running.is_some() {
            return None;
        }
        let next = self.standalone.iter().position(|(trial, _)| self.fits_frame(trial))?;
        self.standalone.remove(next)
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
