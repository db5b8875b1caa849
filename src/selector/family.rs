//! What holds across the problems that differ in their extents alone: proofs, and the times from
//! which a new shape is foreseen.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use indexmap::IndexMap;
use parking_lot::RwLock;
use smallvec::SmallVec;

use super::shapes::{self, Forecast, Observation};
use crate::kernel::{ComputeKernel, DeviceInfo, Fingerprint, Problem, Value};
use crate::message::{DeviceId, Roaming};
use crate::profile::{Profile, Proof};
use crate::proof::Passed;

/// What is kept on one device. The oldest go first.
const MOST_VARIANTS: usize = 256;
const MOST_SIGHTINGS: usize = 16_384;
const MOST_PROOFS: usize = 4096;

/// A forecast draws on this many sightings in all, and at most this many of one variant.
const FITTED: usize = 96;
const FITTED_EACH: usize = 32;

pub(super) struct Family {
    pub name: String,
    pub roaming: Arc<Roaming>,
    /// Whether the profile had proofs for it, so that `frozen` mode would use the forecasts too.
    pub inherited: bool,
    operation: String,
    devices: Vec<RwLock<Lore>>,
    has_new_proofs: AtomicBool,
    /// Whether generated data has made a reference take its device down.
    is_unseedable: AtomicBool,
}

/// The rounds that a stored proof is about. Each kind has keys of its own.
#[derive(Clone, Copy)]
enum Rounds {
    /// The first release's: ordinary data at small shapes, and a job at each listed shape.
    Ordinary,
    /// Ordinary and hard data, at small shapes and at each listed shape.
    Hard,
    /// Those at small shapes, and hard data at shapes with one long axis.
    Long,
    /// A job at each listed shape.
    Job,
}

impl Rounds {
    fn key(self, kernel: &ComputeKernel, trust: Fingerprint) -> Fingerprint {
        let key = kernel.fingerprint.and(trust);
        match self {
            Self::Ordinary => key,
            Self::Hard => key.and("hard"),
            Self::Long => key.and("long"),
            Self::Job => key.and("job"),
        }
    }
}

/// Where a compiled kernel has agreed with the references, as far as one problem goes.
pub(super) struct Cover {
    pub small: bool,
    pub long: bool,
    pub in_full: bool,
    pub on_a_job: bool,
    /// Whether it has a proof by the first release that does not count today.
    pub is_outdated: bool,
}

#[derive(Default)]
struct Lore {
    /// References and variants that are proven somewhere, by identity.
    variants: IndexMap<Fingerprint, Variant>,
    proofs: IndexMap<Fingerprint, Proof>,
}

struct Variant {
    name: Arc<VariantName>,
    sightings: VecDeque<Sighting>,
}

/// How to find a variant among an operation's kernels, if it is still there.
pub(super) struct VariantName {
    pub kernel: String,
    pub parameters: BTreeMap<String, Value>,
    pub identity: Fingerprint,
}

/// A variant's time at one shape.
pub(super) struct Sighting {
    position: Position,
    /// The logarithm of its ratio to the roofline's guess.
    log_time: f32,
    serves: bool,
}

/// The logarithm of each extent.
type Position = SmallVec<[f32; 12]>;

impl Sighting {
    pub fn new(extents: &[i64], ratio: f64, serves: bool) -> Self {
        Self { position: position(extents), log_time: ratio.clamp(1e-12, 1e12).ln() as f32, serves }
    }
}

impl Family {
    pub fn new(name: &str, operation: &str, devices: &[DeviceInfo], profile: &Profile) -> Self {
        let recall = |device: &DeviceInfo| {
            let mut lore = Lore::default();
            let Some(entry) = profile.device(device).and_then(|entry| entry.families.get(name))
            else {
                return lore;
            };
            lore.proofs.extend(entry.proofs.clone());
            let all = || {
                entry
                    .shapes
                    .values()
                    .flat_map(|shape| shape.candidates.iter().map(move |saved| (shape, saved)))
            };
            // Those that serve come last, since the first make room.
            for serving in [false, true] {
                for (_, saved) in
                    all().filter(|(_, saved)| saved.trusted && saved.serving == serving)
                {
                    lore.enrol(saved.identity, || (saved.kernel.clone(), saved.parameters.clone()));
                }
            }
            for (shape, saved) in all().filter(|(shape, _)| shape.guess > 0.0) {
                if let Some((variant, seconds)) =
                    lore.variants.get_mut(&saved.identity).zip(saved.typical_seconds())
                {
                    variant.sightings.push_back(Sighting::new(
                        &shape.extents,
                        seconds / shape.guess,
                        saved.serving,
                    ));
                }
            }
            lore.trim();
            lore
        };
        let lores = Vec::from_iter(devices.iter().map(recall));
        Self {
            name: name.into(),
            roaming: Arc::new(Roaming::new(devices.into())),
            inherited: lores.iter().any(|lore| !lore.proofs.is_empty()),
            operation: operation.into(),
            devices: lores.into_iter().map(RwLock::new).collect(),
            has_new_proofs: AtomicBool::new(false),
            is_unseedable: AtomicBool::new(false),
        }
    }

    /// Books where a kernel has agreed with the references.
    pub fn prove(
        &self,
        device: DeviceId,
        kernel: &ComputeKernel,
        trust: Fingerprint,
        passed: &Passed,
    ) {
        let (mut lore, problem) = (self.devices[device.0].write(), kernel.problem());
        lore.enrol_kernel(kernel.identity(), kernel);
        if lore.proofs.len() >= MOST_PROOFS {
            lore.proofs.drain(..MOST_PROOFS / 4);
        }
        let mut add = |rounds: Rounds, small: bool, at: Option<&Problem>| {
            if small || at.is_some() {
                let (reach, shapes) = (small.then(|| work(problem)), at.map(Problem::extents));
                let proof = lore.proofs.entry(rounds.key(kernel, trust)).or_default();
                proof.merge(Proof { reach, shapes: shapes.into_iter().collect() });
            }
        };
        add(Rounds::Hard, passed.small, passed.in_full.then_some(problem));
        add(Rounds::Long, passed.long && !kernel.template().is_built_in, None);
        add(Rounds::Job, false, passed.job.as_deref());
        self.has_new_proofs.store(true, Ordering::Relaxed);
    }

    pub fn cover(&self, device: DeviceId, kernel: &ComputeKernel, trust: Fingerprint) -> Cover {
        let (lore, extents) = (self.devices[device.0].read(), kernel.problem().extents());
        let [ordinary, hard, long, job] =
            [Rounds::Ordinary, Rounds::Hard, Rounds::Long, Rounds::Job]
                .map(|rounds| lore.proofs.get(&rounds.key(kernel, trust)));
        // Our own tests hold built-in kernels to hard data, so their old proofs stand.
        let standing = ordinary.filter(|_| kernel.template().is_built_in);
        let is_here = |proof: &Proof| proof.shapes.contains(&extents);
        let small = hard.into_iter().chain(standing).any(|proof| proof.reach.is_some());
        Cover {
            small,
            long: long.is_some() || (small && kernel.template().is_built_in),
            in_full: hard.into_iter().chain(standing).any(is_here),
            on_a_job: job.into_iter().chain(standing).any(is_here),
            is_outdated: ordinary.is_some() && standing.is_none(),
        }
    }

    pub fn is_unseedable(&self) -> bool {
        self.is_unseedable.load(Ordering::Relaxed)
    }

    pub fn set_unseedable(&self) {
        self.is_unseedable.store(true, Ordering::Relaxed);
    }

    /// Notes a time of a variant that is `trusted` here, or that is known from elsewhere.
    pub fn observe(
        &self,
        device: DeviceId,
        identity: Fingerprint,
        kernel: &ComputeKernel,
        trusted: bool,
        sighting: Sighting,
    ) {
        let mut lore = self.devices[device.0].write();
        if trusted {
            lore.enrol_kernel(identity, kernel);
        }
        let Some(Variant { sightings, .. }) = lore.variants.get_mut(&identity) else { return };
        match sightings.iter_mut().rfind(|earlier| earlier.position == sighting.position) {
            Some(earlier) => *earlier = sighting,
            None => sightings.push_back(sighting),
        }
        lore.trim();
    }

    /// Every variant, with those that serve the nearest shapes first.
    pub fn variants(&self, device: DeviceId, problem: &Problem) -> Vec<Arc<VariantName>> {
        /// One that ran at a shape and lost counts as this much further off.
        const LOST: f32 = 100.0;

        let here = position(&problem.extents());
        let distance = |variant: &Variant| {
            let distances = variant
                .sightings
                .iter()
                .map(|seen| squared(&seen.position, &here) + if seen.serves { 0.0 } else { LOST });
            distances.reduce(f32::min).unwrap_or(0.0)
        };
        let mut all = Vec::from_iter(
            self.devices[device.0]
                .read()
                .variants
                .values()
                .map(|variant| (distance(variant), variant.name.clone())),
        );
        all.sort_by(|a, b| a.0.total_cmp(&b.0));
        all.into_iter().map(|(_, name)| name).collect()
    }

    /// For each of these variants, the ratio of its time to the roofline's guess.
    pub fn forecast(
        &self,
        device: DeviceId,
        problem: &Problem,
        identities: &[Fingerprint],
    ) -> Vec<Forecast> {
        let (here, mut observed) = (position(&problem.extents()), Vec::new());
        let each = (FITTED / identities.len().max(1)).clamp(1, FITTED_EACH);
        let lore = self.devices[device.0].read();
        for (candidate, identity) in identities.iter().enumerate() {
            let sightings =
                lore.variants.get(identity).into_iter().flat_map(|variant| &variant.sightings);
            let comparable = sightings.filter(|seen| seen.position.len() == here.len());
            let mut nearest =
                Vec::from_iter(comparable.map(|seen| (squared(&seen.position, &here), seen)));
            if nearest.len() > each {
                nearest.select_nth_unstable_by(each, |a, b| a.0.total_cmp(&b.0));
            }
            observed.extend(nearest.into_iter().take(each).map(|(_, seen)| {
                Observation {
                    candidate,
                    offset: seen
                        .position
                        .iter()
                        .zip(&here)
                        .map(|(there, here)| f64::from(there - here))
                        .collect(),
                    log_time: seen.log_time.into(),
                }
            }));
        }
        drop(lore);
        shapes::forecast(&observed, identities.len())
    }

    /// Adds its proofs to a profile, if any are new since the last time.
    pub fn save(&self, profile: &mut Profile, devices: &[DeviceInfo]) {
        if self.has_new_proofs.swap(false, Ordering::Relaxed) {
            for (lore, device) in self
                .devices
                .iter()
                .map(RwLock::read)
                .zip(devices)
                .filter(|(lore, _)| !lore.proofs.is_empty())
            {
                profile
                    .device_mut(device)
                    .family_mut(&self.name, &self.operation)
                    .proofs
                    .extend(lore.proofs.clone());
            }
        }
    }
}

impl Lore {
    fn enrol_kernel(&mut self, identity: Fingerprint, kernel: &ComputeKernel) {
        let parameters =
            || kernel.tuned().map(|(name, value)| (name.into(), value.clone())).collect();
        self.enrol(identity, || (kernel.template().name().into(), parameters()));
    }

    /// Makes a variant known, and the last in line to go.
    fn enrol(
        &mut self,
        identity: Fingerprint,
        name: impl FnOnce() -> (String, BTreeMap<String, Value>),
    ) {
        let variant = self.variants.shift_remove(&identity).unwrap_or_else(|| {
            let (kernel, parameters) = name();
            Variant {
                name: Arc::new(VariantName { kernel, parameters, identity }),
                sightings: VecDeque::new(),
            }
        });
        self.variants.insert(identity, variant);
        if self.variants.len() > MOST_VARIANTS {
            self.variants.shift_remove_index(0);
        }
    }

    /// Takes the oldest sightings from whichever variant has the most.
    fn trim(&mut self) {
        let all: usize = self.variants.values().map(|variant| variant.sightings.len()).sum();
        for _ in MOST_SIGHTINGS..all {
            self.variants
                .values_mut()
                .max_by_key(|variant| variant.sightings.len())
                .map(|most| most.sightings.pop_front());
        }
    }
}

fn work(problem: &Problem) -> [f64; 2] {
    [problem.flops().min(f64::MAX), problem.bytes() as f64]
}

fn position(extents: &[i64]) -> Position {
    extents.iter().map(|&extent| (extent.unsigned_abs() as f32).ln_1p()).collect()
}

fn squared(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| (a - b) * (a - b)).sum()
}

/// How far apart two shapes are, squared.
pub(super) fn distance(a: &[i64], b: &[i64]) -> f32 {
    squared(&position(a), &position(b))
}
