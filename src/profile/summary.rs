//! A profile as its user sees it, and pruning it.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;

use super::format::{Profile, Quarantines, Saved, ShapeEntry, key, vague_key};
use crate::kernel::{DeviceInfo, Value};
use crate::message::{each_in_seconds, optional_seconds};

/// What a [`Profile`] knows of one problem on one device.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct ProfileEntry {
    /// The device's model, its driver, and the shader compiler.
    pub device: String,
    /// The operation's name.
    pub operation: String,
    /// The operation with its dimensions.
    pub problem: String,
    /// The kernel and the parameters that served last.
    pub choice: Option<String>,
    /// Their time.
    #[serde(rename = "seconds", serialize_with = "optional_seconds")]
    pub time: Option<Duration>,
    /// The floating-point operations in one job.
    pub flops: f64,
    /// The bytes that one job reads and writes.
    pub bytes: u64,
    /// The candidates, in the order that they were tried.
    pub candidates: Vec<ProfileCandidate>,
    /// When it was last saved, in seconds since 1970.
    pub updated: u64,
}

/// One of [`ProfileEntry::candidates`].
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct ProfileCandidate {
    /// The kernel's name.
    pub kernel: String,
    /// Its tuned parameters.
    pub parameters: BTreeMap<String, Value>,
    /// Its latest times, the oldest first.
    #[serde(rename = "sample_seconds", serialize_with = "each_in_seconds")]
    pub samples: Vec<Duration>,
    /// Whether it is the entry's choice.
    pub chosen: bool,
    /// Whether it was a reference, or proven.
    pub trusted: bool,
    /// Why it may not serve: how it failed, or how it disagreed with a reference.
    pub rejection: Option<String>,
}

/// A variant that a [`Profile`] bars from a device.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct ProfileQuarantine {
    /// As in [`ProfileEntry::device`].
    pub device: String,
    /// The variant, as `operation/kernel` and its parameters.
    pub candidate: String,
    /// How it disagreed with the reference.
    pub evidence: String,
}

impl ProfileEntry {
    /// Whether it was measured on this device, with this driver.
    pub fn is_for(&self, device: &DeviceInfo) -> bool {
        [key(device), vague_key(device)].contains(&self.device)
    }

    fn new(
        device: &str,
        barred: &Quarantines,
        operation: &str,
        problem: &str,
        shape: &ShapeEntry,
    ) -> Self {
        let serving = shape.candidates.iter().filter(|saved| saved.serving);
        let chosen = serving.min_by(|a, b| {
            a.typical_seconds()
                .unwrap_or(f64::MAX)
                .total_cmp(&b.typical_seconds().unwrap_or(f64::MAX))
        });
        let candidate = |saved: &Saved| ProfileCandidate {
            kernel: saved.kernel.clone(),
            parameters: saved.parameters.clone(),
            samples: saved.nanoseconds.iter().copied().map(Duration::from_nanos).collect(),
            chosen: chosen.is_some_and(|chosen| std::ptr::eq(chosen, saved)),
            trusted: saved.trusted,
            rejection: barred
                .get(&saved.identity)
                .map(|evidence| evidence.why.clone())
                .or(saved.failure.clone()),
        };
        Self {
            device: device.into(),
            operation: operation.into(),
            problem: problem.into(),
            choice: chosen.map(|saved| {
                saved.kernel.clone()
                    + &String::from_iter(
                        saved.values().map(|(name, value)| format!(" {name}={value}")),
                    )
            }),
            time: chosen
                .and_then(|saved| Duration::try_from_secs_f64(saved.typical_seconds()?).ok()),
            flops: shape.flops,
            bytes: shape.bytes,
            candidates: shape.candidates.iter().map(candidate).collect(),
            updated: shape.updated,
        }
    }
}

impl Profile {
    /// Each problem on each device.
    pub fn entries(&self) -> Vec<ProfileEntry> {
        let mut entries = Vec::new();
        for (key, device) in &self.devices {
            for family in device.families.values() {
                entries.extend(family.shapes.iter().map(|(problem, shape)| {
                    ProfileEntry::new(key, &device.quarantines, &family.operation, problem, shape)
                }));
            }
        }
        entries
    }

    /// Each variant that was found wrong.
    pub fn quarantines(&self) -> Vec<ProfileQuarantine> {
        let all = self.devices.iter().flat_map(|(key, device)| {
            device.quarantines.values().map(move |evidence| (key, evidence))
        });
        all.map(|(key, evidence)| ProfileQuarantine {
            device: key.clone(),
            candidate: evidence.candidate.clone(),
            evidence: evidence.why.clone(),
        })
        .collect()
    }

    /// Drops the entries that `keep` refuses. A family's proofs go with its last entry, and
    /// quarantines stay.
    pub fn retain(&mut self, mut keep: impl FnMut(&ProfileEntry) -> bool) {
        self.devices.retain(|key, device| {
            device.families.retain(|_, family| {
                let had_shapes = !family.shapes.is_empty();
                family.shapes.retain(|problem, shape| {
                    keep(&ProfileEntry::new(
                        key,
                        &device.quarantines,
                        &family.operation,
                        problem,
                        shape,
                    ))
                });
                !(had_shapes && family.shapes.is_empty())
            });
            !device.families.is_empty()
                || !device.quarantines.is_empty()
                || !device.deaths.is_empty()
        });
    }

    /// Lifts every quarantine, and drops the proofs of their operations, so that none of those
    /// variants serves again without a new one. It forgets the crashes in trials too.
    pub fn lift_quarantines(&mut self) {
        for device in self.devices.values_mut() {
            device.deaths.clear();
            for evidence in std::mem::take(&mut device.quarantines).into_values() {
                let families = device
                    .families
                    .values_mut()
                    .filter(|family| family.operation == evidence.operation);
                families.for_each(|family| family.proofs.clear());
            }
        }
    }
}
