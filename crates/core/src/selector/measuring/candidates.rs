//! The candidates for one problem on one device.

use std::ops::{Index, IndexMut};

use super::record::CandidateRecord;
use crate::kernel::Fingerprint;
use crate::message::Standing;

/// Records are only ever added, so an index names a candidate for good.
pub(crate) struct Candidates {
    pub records: Vec<CandidateRecord>,
    pub serving: Option<usize>,
    /// The roofline's estimate of a job's time, for when nothing better is known.
    pub roofline: f64,
    /// The kernels that a proof at small shapes alone did not allow to serve.
    pub need_full_proof: Vec<String>,
    /// Whether a proof can run at full size here. If not, those kernels get no trials.
    pub can_prove_in_full: bool,
}

impl Candidates {
    pub fn new(roofline: f64) -> Self {
        Self {
            records: Vec::new(),
            serving: None,
            roofline,
            need_full_proof: Vec::new(),
            can_prove_in_full: true,
        }
    }

    pub fn push(&mut self, record: CandidateRecord) -> usize {
        self.records.push(record);
        self.records.len() - 1
    }

    pub fn find(&self, identity: Fingerprint) -> Option<usize> {
        self.records.iter().position(|record| record.identity == identity)
    }

    /// The indices of the records that meet a condition.
    pub fn indices(&self, keep: impl Fn(&CandidateRecord) -> bool) -> impl Iterator<Item = usize> {
        (0..self.records.len()).filter(move |&index| keep(&self[index]))
    }

    pub fn fastest(&self, among: impl Iterator<Item = usize>) -> Option<usize> {
        among.min_by(|&a, &b| self[a].ranking_time().total_cmp(&self[b].ranking_time()))
    }

    pub fn serving(&self) -> Option<&CandidateRecord> {
        self.serving.map(|index| &self[index])
    }

    /// The serving candidate, if a rival must be faster to replace it.
    pub fn incumbent(&self) -> Option<&CandidateRecord> {
        self.serving().filter(|it| !it.is_stand_in)
    }

    /// The reference that candidates are compared with. It is never a library's, so no library is
    /// proven against itself, and proofs outlast its upgrades.
    pub fn reference(&self) -> Option<&CandidateRecord> {
        self.records.iter().find(|it| it.standing == Standing::Reference && !it.calls_library())
    }

    /// A job's time on this device: measured, or else predicted, or else the roofline's.
    pub fn serving_time(&self) -> f64 {
        self.serving().and_then(CandidateRecord::expected_time).unwrap_or(self.roofline)
    }

    pub fn serving_deviation(&self) -> Option<f64> {
        self.serving()?.deviation()
    }

    /// The candidates that might replace the serving one, and whose runs may fit in `max_run`.
    pub fn rivals(&self, max_run: f64) -> impl Iterator<Item = usize> {
        (0..self.records.len()).filter(move |&index| {
            self.serving != Some(index)
                && !self[index].is_rejected()
                && !self[index].is_stand_in
                && self.may_try(index, max_run)
        })
    }

    /// Whether a trial of a candidate may fit in `max_run`, and could lead to its serving.
    pub fn may_try(&self, index: usize, max_run: f64) -> bool {
        let record = &self[index];
        (record.is_trusted() || !self.is_blocked(record.kernel_name())) && record.may_fit(max_run)
    }

    pub fn needs_full_proof(&self, kernel: &str) -> bool {
        self.need_full_proof.iter().any(|name| name == kernel)
    }

    /// Whether a kernel's variants need a proof that cannot be run here.
    pub fn is_blocked(&self, kernel: &str) -> bool {
        !self.can_prove_in_full && self.needs_full_proof(kernel)
    }
}

impl Index<usize> for Candidates {
    type Output = CandidateRecord;

    fn index(&self, index: usize) -> &CandidateRecord {
        &self.records[index]
    }
}

impl IndexMut<usize> for Candidates {
    fn index_mut(&mut self, index: usize) -> &mut CandidateRecord {
        &mut self.records[index]
    }
}
