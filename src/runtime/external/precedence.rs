//! Which problem takes the turn for a trial, of those that the application calls in turn.
//!
//! Left alone, the next to be called would take it. The last problems that are still on their
//! references would then get one turn in as many as there are problems, though they have most to gain.

use std::time::{Duration, Instant};

/// Such a problem goes first for this long after it has asked.
const MEMORY: Duration = Duration::from_millis(50);

/// So that no audit starves, nobody goes first in one slot of so many.
const SLOT: Duration = Duration::from_millis(50);
const SLOTS: u128 = 8;

#[derive(Default)]
pub(in crate::runtime) struct Precedence {
    /// The first and the latest time that a problem on its reference had a trial waiting.
    asked: Option<(Instant, Instant)>,
}

impl Precedence {
    /// Whether a problem with a waiting trial may take the turn, if that is free.
    pub fn grants(&mut self, is_on_reference: bool, now: Instant) -> bool {
        if is_on_reference {
            self.asked.get_or_insert((now, now)).1 = now;
            return true;
        }
        self.asked.is_none_or(|(first, latest)| {
            let slot = now.saturating_duration_since(first).as_nanos() / SLOT.as_nanos();
            now.saturating_duration_since(latest) > MEMORY || slot % SLOTS == SLOTS - 1
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_problem_on_its_reference_goes_first_while_it_asks_but_not_always() {
        let (mut precedence, start) = (Precedence::default(), Instant::now());
        let at = |millis| start + Duration::from_millis(millis);
        assert!(precedence.grants(false, at(0)));
        let others = (0..800).filter(|&millis| {
            assert!(precedence.grants(true, at(millis)));
            precedence.grants(false, at(millis))
        });
        assert_eq!(others.count(), 100);
        assert_eq!([840, 860].map(|it| precedence.grants(false, at(it))), [false, true]);
    }
}
