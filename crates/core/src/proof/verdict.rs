//! What a trial can conclude about its candidate.

use std::error::Error as _;
use std::fmt;

use crate::error::Error;
use crate::kernel::{Fingerprint, Problem};

#[derive(Debug, Clone, PartialEq)]
pub enum Verdict {
    /// It ran, and nothing was compared.
    Timed,
    /// The most seconds that a run should take. `None` if no smaller size could be run.
    Forecast(Option<f64>),
    Agreed(Passed),
    /// It disagreed with the reference.
    Wrong(String),
    /// It did not compile, or failed as it ran.
    Failed(String),
    /// The reference is the wrong one: a second reference, with this identity, agrees with the
    /// candidate and not with it.
    ReferenceWrong(String, Fingerprint),
    /// The reference lost its device on generated data.
    Unseedable,
    /// The trial showed nothing, through no fault of the candidate.
    Inconclusive(Error),
}

impl Verdict {
    /// The verdict on a candidate whose run gave this error, in a comparison.
    pub(crate) fn of_failure(error: &Error) -> Self {
        if error.source().is_some_and(|source| source.is::<StrayWrite>()) {
            Self::Wrong(error.to_string())
        } else {
            Self::Failed(error.to_string())
        }
    }
}

/// The source of a run's error if its kernel wrote outside its outputs. That is a disagreement.
#[derive(Debug)]
pub struct StrayWrite;

impl fmt::Display for StrayWrite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a kernel wrote outside its outputs")
    }
}

impl std::error::Error for StrayWrite {}

/// Where a candidate has agreed with the reference.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Passed {
    /// On ordinary and hard data at small shapes.
    pub small: bool,
    /// Also on hard data at shapes with one long axis, which `any_shape` needs.
    pub long: bool,
    /// On ordinary and hard data at the problem's own shape, and on the job if there was one.
    pub in_full: bool,
    /// On a real job of this problem.
    pub job: Option<Box<Problem>>,
}

/// A step's value, or the verdict that ends the whole procedure early.
pub(super) type OrVerdict<T> = Result<T, Verdict>;

impl From<Error> for Verdict {
    fn from(error: Error) -> Self {
        Self::Inconclusive(error)
    }
}
