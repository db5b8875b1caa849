//! The four things that a trial can do with a candidate.

/// What a trial does, with the index of its candidate among its device's.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum TrialKind {
    /// Measures its time.
    Time(usize),
    /// Compares it with the reference, so that it may serve.
    Prove(usize),
    /// Compares the serving candidate with the reference again, on a real job.
    Audit(usize),
    /// Predicts its time from runs at smaller sizes.
    Forecast(usize),
}

impl TrialKind {
    pub fn candidate(self) -> usize {
        let (Self::Time(index) | Self::Prove(index) | Self::Audit(index) | Self::Forecast(index)) =
            self;
        index
    }
}
