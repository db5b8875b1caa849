//! The public view of a profile, and the methods that prune it.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;

use super::file::Profile;
use crate::kernel::{DeviceInfo, Value};
use crate::message::{each_in_seconds, optional_seconds};
use kernelyard_core::profile::{Quarantines, Saved, ShapeEntry, key, legacy_key};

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
    /// The median time of that choice.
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

/// A variant that a [`Profile`] has quarantined on a device.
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
        [key(device), legacy_key(device)].contains(&self.device)
    }

    fn new(
        device: &str,
        quarantines: &Quarantines,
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
            rejection: quarantines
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
        for (key, device) in &self.0.devices {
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
        let all = self.0.devices.iter().flat_map(|(key, device)| {
            device.quarantines.values().map(move |evidence| (key, evidence))
        });
        all.map(|(key, evidence)| ProfileQuarantine {
            device: key.clone(),
            candidate: evidence.candidate.clone(),
            evidence: evidence.why.clone(),
        })
        .collect()
    }

    /// Keeps only the entries for which `keep` returns `true`. A family's proofs are dropped with
    /// its last entry. Quarantines are kept.
    pub fn retain(&mut self, mut keep: impl FnMut(&ProfileEntry) -> bool) {
        self.0.devices.retain(|key, device| {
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

    /// Lifts every quarantine, and forgets crashes during trials. It also drops the proofs of the
    /// affected operations, so those variants must be proven again before they serve.
    pub fn lift_quarantines(&mut self) {
        for device in self.0.devices.values_mut() {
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
