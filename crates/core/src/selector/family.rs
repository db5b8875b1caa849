//! What is shared by the problems that differ only in their extents: proofs, searches, and the
//! times from which a new shape is predicted.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use parking_lot::RwLock;

use super::archive::SearchArchive;
use super::measuring::CandidateRecord;
use super::predicting::{Prediction, ShapeTiming, TimingHistory, VariantName};
use super::proving::{Coverage, ProofStore, ReferenceKeys};
use crate::kernel::{ComputeKernel, DeviceInfo, Fingerprint, Problem};
use crate::message::DeviceId;
use crate::profile::{FamilyEntry, ProfileData};
use crate::proof::{HardDataCache, Passed};
use crate::route::FamilyTrialSlot;

pub(crate) struct Family {
    pub name: String,
    pub family_slot: Arc<FamilyTrialSlot>,
    /// Whether the profile had proofs for it. If so, `frozen` mode would serve a new shape with the
    /// best prediction and not with the reference.
    pub has_saved_proofs: bool,
    pub searches: SearchArchive,
    pub hard_data: Arc<HardDataCache>,
    operation: String,
    devices: Vec<RwLock<PerDevice>>,
    has_new_proofs: AtomicBool,
    proof_count: AtomicU32,
    /// Whether a reference has lost its device on generated data.
    is_unseedable: AtomicBool,
}

#[derive(Default)]
struct PerDevice {
    proofs: ProofStore,
    history: TimingHistory,
}

impl Family {
    /// `saved` has what the profile holds for each device.
    pub fn new(
        name: &str,
        operation: &str,
        devices: &[DeviceInfo],
        saved: impl Iterator<Item = FamilyEntry>,
    ) -> Self {
        let restored = Vec::from_iter(saved.map(|saved| PerDevice {
            proofs: ProofStore::restore(saved.proofs),
            history: TimingHistory::restore(&saved.shapes),
        }));
        Self {
            name: name.into(),
            family_slot: Arc::new(FamilyTrialSlot::new(devices.into())),
            has_saved_proofs: restored.iter().any(|device| !device.proofs.is_empty()),
            searches: SearchArchive::default(),
            hard_data: Arc::default(),
            operation: operation.into(),
            devices: restored.into_iter().map(RwLock::new).collect(),
            has_new_proofs: AtomicBool::new(false),
            proof_count: AtomicU32::new(0),
            is_unseedable: AtomicBool::new(false),
        }
    }

    /// Adds the proofs and the times that another process has saved. A first job may be waiting for
    /// the lock, so it is taken anew for each.
    pub fn take_in(&self, device: DeviceId, news: &FamilyEntry) {
        let known = &self.devices[device.0];
        news.proofs.iter().for_each(|(&key, proof)| known.write().proofs.add(key, proof.clone()));
        news.shapes.values().for_each(|shape| known.write().history.take_in(shape));
    }

    /// Records where a kernel has agreed with a reference, and offers it to other shapes.
    pub fn record_proof(
        &self,
        device: DeviceId,
        kernel: &ComputeKernel,
        reference_key: Fingerprint,
        passed: &Passed,
    ) {
        let mut known = self.devices[device.0].write();
        known.history.add_variant(kernel.identity(), kernel);
        known.proofs.record(kernel, reference_key, passed);
        self.has_new_proofs.store(true, Ordering::Relaxed);
        let is_general = passed.long && kernel.template().any_shape();
        self.proof_count.fetch_add(is_general.into(), Ordering::Relaxed);
    }

    /// How many proofs that cover every shape this process has recorded.
    pub fn proof_count(&self) -> u32 {
        self.proof_count.load(Ordering::Relaxed)
    }

    pub fn coverage(
        &self,
        device: DeviceId,
        kernel: &ComputeKernel,
        references: &ReferenceKeys,
    ) -> Coverage {
        self.devices[device.0].read().proofs.coverage(kernel, references)
    }

    pub fn is_unseedable(&self) -> bool {
        self.is_unseedable.load(Ordering::Relaxed)
    }

    pub fn set_unseedable(&self) {
        self.is_unseedable.store(true, Ordering::Relaxed);
    }

    /// Records a candidate's time, if it is trusted at this shape or at another.
    pub fn record_timing(&self, device: DeviceId, record: &CandidateRecord, timing: ShapeTiming) {
        let history = &mut self.devices[device.0].write().history;
        if record.is_trusted() {
            history.add_variant(record.identity, &record.kernel);
        }
        history.record(record.identity, timing);
    }

    pub fn nearest_variants(&self, device: DeviceId, problem: &Problem) -> Vec<Arc<VariantName>> {
        self.devices[device.0].read().history.nearest_variants(problem)
    }

    /// A prediction for each of these variants. It is empty if none of them has been timed.
    pub fn predict(
        &self,
        device: DeviceId,
        problem: &Problem,
        identities: &[Fingerprint],
    ) -> Vec<Prediction> {
        // Two statements, so that the lock is released before the fit.
        let training_set = self.devices[device.0].read().history.training_set(problem, identities);
        training_set.predict()
    }

    /// Adds to a profile the proofs that are new since the last call.
    pub fn save(&self, profile: &mut ProfileData, devices: &[DeviceInfo]) {
        if !self.has_new_proofs.swap(false, Ordering::Relaxed) {
            return;
        }
        for (known, device) in self.devices.iter().zip(devices) {
            for (key, proof) in known.write().proofs.take_unsaved() {
                let entry = profile.device_mut(device).family_mut(&self.name, &self.operation);
                entry.proofs.entry(key).or_default().merge(proof);
            }
        }
    }
}
