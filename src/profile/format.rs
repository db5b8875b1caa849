//! What a profile holds, and how two are combined.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::kernel::{Backend, DeviceInfo, Fingerprint, Problem, Value};
use crate::message::Evidence;

pub(super) const FORMAT: u32 = 1;

/// A shader's code and speed depend on the compiler, so its version is part of a device's key.
const COMPILER: &str = "wgpu 31";

/// What has been learned, for any number of devices.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Profile {
    pub(super) format: u32,
    /// By model, driver and compiler.
    pub(super) devices: BTreeMap<String, DeviceEntry>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct DeviceEntry {
    /// The seconds that learning had left to spend, or owed.
    pub balance: Option<f64>,
    pub families: BTreeMap<String, FamilyEntry>,
    pub quarantines: Quarantines,
    /// How often a process has died during each variant's trials.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub deaths: BTreeMap<Fingerprint, u32>,
}

/// By the variant's identity.
pub(super) type Quarantines = BTreeMap<Fingerprint, Evidence>;

/// The problems of an operation that differ in their extents alone.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct FamilyEntry {
    pub operation: String,
    pub shapes: BTreeMap<String, ShapeEntry>,
    /// By a hash of the compiled kernel, the references and the kind of rounds.
    pub proofs: BTreeMap<Fingerprint, Proof>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ShapeEntry {
    pub extents: Vec<i64>,
    /// The seconds that the roofline gave for it, which the model over shapes measures against.
    pub guess: f64,
    /// What one job computes and moves, for a report to give rates without the operation.
    #[serde(default)]
    pub flops: f64,
    #[serde(default)]
    pub bytes: u64,
    /// Seconds since 1970.
    pub updated: u64,
    /// The problem's own share of the budget's balance.
    pub balance: f64,
    /// In the order that they were tried, which is how a search goes on.
    pub candidates: Vec<Saved>,
}

/// One candidate on one problem.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Saved {
    pub kernel: String,
    pub parameters: BTreeMap<String, Value>,
    pub identity: Fingerprint,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub serving: bool,
    /// Whether it was a reference or proven here. Only such are offered to other shapes, where
    /// what lets one serve is a [`Proof`].
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub trusted: bool,
    pub nanoseconds: Vec<u64>,
    /// Why it did not compile or run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failure: Option<String>,
}

/// Where a compiled kernel has passed some rounds.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Proof {
    /// Set once it has passed them at small shapes: the operations and the bytes of the problem
    /// that it was proven for. Only the first release reads those numbers.
    pub reach: Option<[f64; 2]>,
    /// The extents of each problem where it has passed them at full size.
    pub shapes: BTreeSet<Vec<i64>>,
}

impl Default for Profile {
    fn default() -> Self {
        Self { format: FORMAT, devices: BTreeMap::new() }
    }
}

impl Profile {
    /// Takes in all that another has. Where both have timed a candidate, the later times stay.
    pub fn merge(&mut self, other: Self) {
        for (key, device) in other.devices {
            let known = self.devices.entry(key).or_default();
            known.balance = device.balance.or(known.balance);
            known.quarantines.extend(device.quarantines);
            for (identity, deaths) in device.deaths {
                let known = known.deaths.entry(identity).or_default();
                *known = deaths.max(*known);
            }
            for (name, family) in device.families {
                let known = known.families.entry(name).or_default();
                known.operation = family.operation;
                family
                    .proofs
                    .into_iter()
                    .for_each(|(key, proof)| known.proofs.entry(key).or_default().merge(proof));
                family
                    .shapes
                    .into_iter()
                    .for_each(|(key, shape)| known.shapes.entry(key).or_default().merge(shape));
            }
        }
    }

    /// Files under these devices' keys what is under their [vague](vague_key) ones.
    pub(crate) fn adopt(&mut self, devices: &[DeviceInfo]) {
        for device in devices {
            let vague = Some(vague_key(device)).filter(|vague| *vague != key(device));
            if let Some(older) = vague.and_then(|vague| self.devices.remove(&vague)) {
                let newer = self.devices.insert(key(device), older);
                let devices = newer.map(|newer| (key(device), newer)).into_iter().collect();
                self.merge(Self { devices, ..Self::default() });
            }
        }
    }

    /// Drops the entries that were saved longest ago, from each device that has too many.
    pub(crate) fn trim(&mut self) {
        const MOST_SHAPES: usize = 16_384;

        for device in self.devices.values_mut() {
            let shapes = device.families.values().flat_map(|family| family.shapes.values());
            let mut times = Vec::from_iter(shapes.map(|shape| shape.updated));
            let Some(mut excess) = times.len().checked_sub(MOST_SHAPES) else { continue };
            let (older, &mut oldest_kept, _) = times.select_nth_unstable(excess);
            excess -= older.iter().filter(|&&time| time < oldest_kept).count();
            for family in device.families.values_mut() {
                family.shapes.retain(|_, shape| {
                    let is_spare = shape.updated == oldest_kept && excess > 0;
                    excess -= usize::from(is_spare);
                    shape.updated >= oldest_kept && !is_spare
                });
            }
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.devices.is_empty()
    }

    pub(crate) fn device(&self, device: &DeviceInfo) -> Option<&DeviceEntry> {
        self.devices.get(&key(device))
    }

    pub(crate) fn device_mut(&mut self, device: &DeviceInfo) -> &mut DeviceEntry {
        self.devices.entry(key(device)).or_default()
    }

    /// The other devices' entries, and then this one's.
    pub(crate) fn all_devices(&self, device: &DeviceInfo) -> impl Iterator<Item = &DeviceEntry> {
        let own = key(device);
        let others = self.devices.iter().filter(move |(key, _)| **key != own);
        others.map(|(_, entry)| entry).chain(self.device(device))
    }
}

impl DeviceEntry {
    pub fn shape(&self, family: &str, problem: &Problem) -> Option<&ShapeEntry> {
        self.families.get(family)?.shapes.get(&problem.to_string())
    }

    pub fn family_mut(&mut self, family: &str, operation: &str) -> &mut FamilyEntry {
        let new = || FamilyEntry { operation: operation.into(), ..FamilyEntry::default() };
        self.families.entry(family.into()).or_insert_with(new)
    }
}

impl ShapeEntry {
    fn merge(&mut self, mut other: Self) {
        if other.updated < self.updated {
            std::mem::swap(self, &mut other);
        }
        let mut candidates = std::mem::take(&mut self.candidates);
        // The earlier winner stays one while it is the faster: the later may have had less choice.
        let winner = other
            .candidates
            .iter()
            .filter(|saved| saved.serving)
            .filter_map(Saved::typical_seconds)
            .reduce(f64::min);
        for saved in std::mem::take(&mut other.candidates) {
            match candidates.iter_mut().find(|older| older.identity == saved.identity) {
                Some(older) => {
                    let is_faster = saved
                        .typical_seconds()
                        .zip(winner)
                        .is_none_or(|(own, winner)| own < winner);
                    *older =
                        Saved { serving: saved.serving || (older.serving && is_faster), ..saved };
                }
                None => candidates.push(saved),
            }
        }
        *self = Self { candidates, ..other };
    }
}

impl Saved {
    pub fn values(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.parameters.iter().map(|(name, value)| (name.as_str(), value))
    }

    pub fn seconds(&self) -> impl Iterator<Item = f64> {
        self.nanoseconds.iter().filter(|&&time| time > 0).map(|&time| time as f64 * 1e-9)
    }

    /// The lower median, since noise only ever adds time.
    pub fn typical_seconds(&self) -> Option<f64> {
        let mut sorted = Vec::from_iter(self.seconds());
        sorted.sort_by(f64::total_cmp);
        sorted.get(sorted.len().checked_sub(1)? / 2).copied()
    }
}

impl Proof {
    pub fn merge(&mut self, other: Self) {
        /// Past this many, a shape that is dropped is proven again if it comes back.
        const MOST_SHAPES: usize = 4096;

        let both = self.reach.zip(other.reach).map(|(a, b)| [a[0].max(b[0]), a[1].max(b[1])]);
        self.reach = both.or(self.reach).or(other.reach);
        while self.shapes.len() + other.shapes.len() > MOST_SHAPES
            && self.shapes.pop_first().is_some()
        {}
        self.shapes.extend(other.shapes);
    }
}

pub(super) fn key(device: &DeviceInfo) -> String {
    format!("{}; {}; {COMPILER}", device.model, device.driver)
}

/// The key that the first release gave a device. It had no driver on Metal, and no exact model for
/// a CPU, whose brand it knew only on Linux for x86.
pub(super) fn vague_key(device: &DeviceInfo) -> String {
    let knew_brand = cfg!(all(target_os = "linux", target_arch = "x86_64"));
    let (model, driver) = match device.backend {
        Backend::Native => (
            if knew_brand { &device.model } else { std::env::consts::ARCH },
            device.driver.split(", family").next().unwrap_or_default(),
        ),
        Backend::Metal => (&*device.model, "Metal,"),
        _ => (&*device.model, &*device.driver),
    };
    format!("{model}; {driver}; {COMPILER}")
}
