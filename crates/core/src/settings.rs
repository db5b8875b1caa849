//! The selector's settings, which are the `[selector]` table of a config file.

use std::time::Duration;

use serde::{Deserialize, Deserializer};

use crate::kernel::Constraints;

/// Whether the runtime learns.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Mode {
    /// Runs trials within the budget, and moves to faster kernels once they are proven.
    Learn,
    /// Runs no trials: each device serves with the profile's choice, or with its reference.
    Frozen,
}

/// Which shapes a proof covers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Verify {
    /// Each shape where it was run in full. For a kernel with `any_shape`, all that it admits.
    Normal,
    /// Only each shape where it was run in full, whatever the kernel says.
    Strict,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Selector {
    pub mode: Mode,
    pub budget: f64,
    #[serde(deserialize_with = "duration")]
    pub max_trial: Duration,
    pub seed: u64,
    pub verify: Verify,
    #[serde(deserialize_with = "one_table")]
    pub constraints: Vec<Constraints>,
    pub pins: Vec<Constraints>,
}

impl Selector {
    pub fn is_strict(&self) -> bool {
        self.verify == Verify::Strict
    }
}

impl Default for Selector {
    fn default() -> Self {
        Self {
            mode: Mode::Learn,
            budget: 0.05,
            max_trial: Duration::from_secs(1),
            seed: 0,
            verify: Verify::Normal,
            constraints: Vec::new(),
            pins: Vec::new(),
        }
    }
}

/// Reads a time with its unit, such as "250ms".
pub fn duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    let time = String::deserialize(deserializer)
        .ok()
        .and_then(|text| humantime::parse_duration(&text).ok());
    time.ok_or_else(|| {
        serde::de::Error::custom("expected a time with its unit, in quotes, such as \"250ms\"")
    })
}

fn one_table<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Constraints>, D::Error> {
    let constraints = Constraints::deserialize(deserializer)?;
    Ok(Vec::from_iter(Some(constraints).filter(|constraints| *constraints != Constraints::new())))
}
