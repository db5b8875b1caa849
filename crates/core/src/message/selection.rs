//! A choice, as it is explained to the user.

use std::fmt;
use std::time::Duration;

use serde::{Serialize, Serializer};

use crate::kernel::Value;

/// Which candidate serves a problem, and why.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct KernelSelection {
    /// The candidate that serves.
    pub chosen: Candidate,
    /// The probability, from 0 to 1, that the fastest alternative is not 1% faster than the chosen
    /// candidate. It is estimated from their samples, and is 0 until both have been timed.
    pub confidence: f64,
    /// Why it serves.
    pub reason: Reason,
    /// Whether there are still variants to try, or comparisons to settle.
    pub searching: bool,
    /// Every other candidate that has been considered, the fastest first.
    pub alternatives: Vec<Candidate>,
    /// Device time spent on this problem's jobs.
    #[serde(rename = "serving_seconds", serialize_with = "seconds")]
    pub serving_time: Duration,
    /// Device time spent on this problem's trials, with their copies and reference runs.
    #[serde(rename = "learning_seconds", serialize_with = "seconds")]
    pub learning_time: Duration,
}

/// A kernel with its parameters on a device: the thing that is timed and chosen.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Candidate {
    /// The device's name.
    pub device: String,
    /// The kernel's name.
    pub kernel: String,
    /// The kernel's version. After an edit, an older one serves until it is beaten.
    pub version: u32,
    /// Its tuned parameters.
    #[serde(serialize_with = "map")]
    pub parameters: Vec<(String, Value)>,
    /// The typical time of its latest samples.
    #[serde(rename = "seconds", serialize_with = "optional_seconds")]
    pub time: Option<Duration>,
    /// Its time as predicted from other shapes, before it had run at this one.
    #[serde(rename = "predicted_seconds", serialize_with = "optional_seconds")]
    pub predicted: Option<Duration>,
    /// How many samples it has.
    pub samples: usize,
    /// Whether it may serve.
    pub standing: Standing,
}

/// Whether a candidate may write a caller's tensor.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Standing {
    /// Yes: it is a reference kernel, which is trusted without a proof.
    Reference,
    /// Yes: it has agreed with a reference, in a proof that covers this problem.
    Proven,
    /// Not yet: it has only run into scratch memory.
    Unproven,
    /// No, for this reason.
    Rejected(String),
}

/// Why a candidate serves.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reason {
    /// Nothing has been timed, so this is the reference on the device that looks fastest.
    FirstGuess,
    /// It is a reference, and nothing has been proven faster.
    Reference,
    /// It is the fastest of the proven candidates.
    Fastest,
    /// It has not run at this shape, but it is proven, and similar shapes point to it.
    Predicted,
    /// The samples show no clear difference from an alternative, so it keeps serving.
    Tied,
    /// A proven alternative looks faster, and needs more samples to win.
    Challenged,
    /// It took over when the candidate before it slowed down.
    Drift,
    /// The application has pinned it.
    Pinned,
    /// Another device has a faster kernel, but this one finishes sooner once transfers and queues
    /// are counted.
    Placement,
    /// It is a reference, and proving another would take longer than `max_trial`.
    TrialTooLong,
    /// A faster kernel is proven at other shapes only. It would serve this one if it had
    /// `any_shape`.
    HeldBack,
}

/// How the names begin of the references that run a group's jobs one by one.
pub const UNFUSED: &str = "unfused";

impl KernelSelection {
    /// If a fused kernel serves a group of jobs, how much sooner it ends than those one by one.
    #[doc(hidden)]
    pub fn saved_by_fusion(&self) -> Option<Duration> {
        let is_unfused =
            |it: &&Candidate| it.device == self.chosen.device && it.kernel.starts_with(UNFUSED);
        let unfused = self.alternatives.iter().find(is_unfused)?;
        Some(unfused.time?.saturating_sub(self.chosen.time?))
    }

    /// The chosen candidate, then the alternatives.
    pub fn candidates(&self) -> impl Iterator<Item = &Candidate> {
        std::iter::once(&self.chosen).chain(&self.alternatives)
    }
}

impl fmt::Display for KernelSelection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}", self.chosen, self.chosen.device)?;
        if let Some(time) = self.chosen.time {
            write!(f, " ({time:.2?})")?;
        }
        write!(f, ": {}", self.reason)
    }
}

/// The kernel, its version if that is not the first, and its parameters: `tiled v2 BM=64 BN=128`.
impl fmt::Display for Candidate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.kernel)?;
        if self.version > 1 {
            write!(f, " v{}", self.version)?;
        }
        self.parameters.iter().try_for_each(|(name, value)| write!(f, " {name}={value}"))
    }
}

impl fmt::Display for Standing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Reference => f.write_str("reference"),
            Self::Proven => f.write_str("proven"),
            Self::Unproven => f.write_str("unproven"),
            Self::Rejected(why) => write!(f, "rejected: {why}"),
        }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::FirstGuess => {
                "nothing is timed yet, so the reference serves on the device that looks fastest"
            }
            Self::Reference => "it is the reference, and nothing has been proven faster",
            Self::Fastest => "it is the fastest proven candidate",
            Self::Predicted => "it is proven, and similar shapes point to it",
            Self::Tied => "it is tied with an alternative, so it stays",
            Self::Challenged => "a proven alternative looks faster, but needs more samples to win",
            Self::Drift => "it took over when the candidate before it slowed down",
            Self::Pinned => "it is pinned",
            Self::Placement => "with transfers and queues counted, this device finishes first",
            Self::TrialTooLong => {
                "it is the reference, and a proof would take longer than `max_trial`"
            }
            Self::HeldBack => {
                "a faster kernel is not proven at this shape; with `any_shape = true` it would serve"
            }
        })
    }
}

pub(super) fn seconds<S: Serializer>(time: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    time.as_secs_f64().serialize(serializer)
}

pub fn optional_seconds<S: Serializer>(
    time: &Option<Duration>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    time.map(|time| time.as_secs_f64()).serialize(serializer)
}

pub fn each_in_seconds<S: Serializer>(
    times: &[Duration],
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(times.iter().map(Duration::as_secs_f64))
}

fn map<S: Serializer>(pairs: &[(String, Value)], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(pairs.iter().map(|(name, value)| (name, value)))
}
