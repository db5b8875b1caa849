//! Which problem takes the turn for a trial, of those that the application calls in turn.
//!
//! Left alone, the next to be called would take it. The last problems that are still on their
//! references would then get one turn in as many as there are problems, though they have most to gain.

use std::time::{Duration, Instant};

/// The longest that the others leave a free turn to such a problem, and that its asking counts for.
const PATIENCE: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(in crate::runtime) struct Precedence {
    /// When a problem on its reference last had a trial waiting.
    asked: Option<Instant>,
    /// When another first left it the turn that is free now.
    yielded: Option<Instant>,
}

impl Precedence {
    /// Whether a problem with a waiting trial may take the turn.
    pub fn grants(&mut self, is_on_reference: bool, is_free: bool, now: Instant) -> bool {
        let is_recent = |time: Instant| now.saturating_duration_since(time) < PATIENCE;
        if is_on_reference {
            self.asked = Some(now);
        }
        if !is_free {
            self.yielded = None;
            return false;
        }
        is_on_reference
            || !self.asked.is_some_and(is_recent)
            || !is_recent(*self.yielded.get_or_insert(now))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_problem_on_its_reference_goes_first_but_cannot_keep_the_turn_unused() {
        let (mut precedence, start) = (Precedence::default(), Instant::now());
        // Whether it is on its reference, whether the turn is free, the time, and whether it may.
        for (is_on_reference, is_free, millis, may) in [
            (false, true, 0, true),
            (true, false, 1, false),
            (false, true, 2, false),
            (true, true, 40, true),
            (false, true, 51, false),
            (false, true, 53, true),
            (false, false, 54, false),
            (false, true, 55, false),
            (false, true, 91, true),
        ] {
            let now = start + Duration::from_millis(millis);
            assert_eq!(precedence.grants(is_on_reference, is_free, now), may, "at {millis} ms");
        }
    }
}
