//! Makes the candidates for one problem on one device, and gives each its standing.

use super::archive::{Query, Ranking};
use super::context::Context;
use super::family::Family;
use super::measuring::CandidateRecord;
use super::proving::Coverage;
use super::shipped;
use crate::error::Result;
use crate::kernel::DeviceKind;
use crate::kernel::{CodeKind, Point, Problem, Value};
use crate::kernel::{ComputeKernel, DeviceInfo, Fingerprint, Implementations, KernelDescriptor};
use crate::message::{DeviceId, Standing};
use crate::proof::Passed;

/// A variant is rejected once this many processes have died in its trials. One may be chance.
const MAX_CRASHES: u32 = 2;

#[derive(Clone, Copy)]
pub(crate) struct CandidateSource<'a> {
    pub context: &'a Context,
    pub problem: &'a Problem,
    pub implementations: &'a Implementations,
    pub family: &'a Family,
    pub device: DeviceId,
}

impl<'a> CandidateSource<'a> {
    pub fn info(&self) -> &'a DeviceInfo {
        &self.context.devices[self.device.0]
    }

    pub fn is_available(&self) -> bool {
        self.context.is_available(self.device, self.problem, self.implementations)
    }

    /// Whether a kernel is written for this device, and the device may serve the problem.
    pub fn accepts(&self, kernel: &KernelDescriptor) -> bool {
        let code = kernel.template().code_kind();
        match self.problem.external_device() {
            Some(device) => code == CodeKind::External && device == self.info().name,
            None => self.info().accepts(code) && self.is_available(),
        }
    }

    /// The operation's kernels that are written for this device.
    pub fn kernels(&self) -> impl Iterator<Item = &'a KernelDescriptor> {
        self.implementations.kernels.values().filter(|kernel| self.accepts(kernel))
    }

    /// Why constraints rule out every variant of a kernel, if they do.
    pub fn kernel_exclusion(&self, kernel: &KernelDescriptor) -> Option<String> {
        let rules = || self.context.constraints(self.problem);
        if kernel.template().reduced_precision().is_some()
            && !rules().any(|rule| rule.reduced_precision)
        {
            return Some("no constraint allows `reduced_precision`".into());
        }
        rules().find_map(|rule| rule.kernel_violation(kernel, self.info()))
    }

    /// Why constraints rule out a variant, if they do.
    pub fn exclusion(&self, kernel: &KernelDescriptor, variant: &ComputeKernel) -> Option<String> {
        self.kernel_exclusion(kernel).or_else(|| {
            let mut rules = self.context.constraints(self.problem);
            rules.find_map(|rule| rule.variant_violation(kernel, variant))
        })
    }

    pub fn variant(&self, kernel: &KernelDescriptor, point: Point) -> Result<ComputeKernel> {
        kernel.template().at(point, self.problem, self.info())
    }

    /// A record for a kernel's pinned variant, or else for its default one.
    pub fn first_record(&self, kernel: &KernelDescriptor) -> Result<CandidateRecord> {
        let pinned = self.context.constraints(self.problem).find_map(|rule| rule.pinned(kernel));
        let variant = self.variant(kernel, pinned.unwrap_or(Ok(Point::DEFAULT))?)?;
        Ok(self.record(kernel, variant))
    }

    /// A record for a variant, with the standing that quarantines and proofs give it here.
    pub fn record(&self, kernel: &KernelDescriptor, variant: ComputeKernel) -> CandidateRecord {
        let mut record = CandidateRecord::new(variant, Standing::Unproven);
        record.exclusion = self.exclusion(kernel, &record.kernel);
        let is_proven = self.apply_proofs(&mut record);
        let quarantines = &self.context.quarantine_table;
        let evidence = quarantines.evidence(self.device, record.identity, self.implementations);
        record.standing = if let Some(evidence) = evidence {
            Standing::Rejected(evidence.why)
        } else if kernel.is_reference() && record.kernel.point == Point::DEFAULT {
            Standing::Reference
        } else if is_proven {
            Standing::Proven
        } else if self.crashes(record.identity) >= MAX_CRASHES {
            Standing::Rejected("the process has died twice during its trials".into())
        } else {
            Standing::Unproven
        };
        if record.standing == Standing::Reference && self.problem.external_device().is_some() {
            record.is_stand_in = record.exclusion.take().is_some();
        }
        record
    }

    /// A record for a variant from another shape or process. `None` if its kernel has changed
    /// since, or does not apply to this problem.
    pub fn recall<'v>(
        &self,
        name: &str,
        values: impl Iterator<Item = (&'v str, &'v Value)>,
        identity: Fingerprint,
    ) -> Option<CandidateRecord> {
        let kernel = self.implementations.kernels.get(name).filter(|it| self.accepts(it))?;
        let variant = self.variant(kernel, kernel.template().space.point_of(values)?).ok()?;
        let record = self.record(kernel, variant);
        if record.identity == identity { Some(record) } else { None }
    }

    /// A kernel's searches at other shapes and on other devices. `records` are the problem's own
    /// candidates on this device.
    pub fn past_searches(
        &self,
        kernel: &KernelDescriptor,
        records: &[CandidateRecord],
    ) -> Vec<Ranking> {
        let query = Query {
            family: &self.family.name,
            device: &self.context.device_keys[self.device.0],
            extents: &self.problem.extents(),
            template: kernel.template(),
            records,
        };
        let mut searches = self.family.searches.nearest(&*self.context.profile, &query);
        // They were measured on a card, and say little of the host's cores.
        let is_card =
            matches!(self.info().kind, DeviceKind::DiscreteGpu | DeviceKind::IntegratedGpu);
        if searches.is_empty() && is_card && query.template.is_built_in {
            searches.extend(shipped::nearest(
                (self.context.shipped)(),
                query.template,
                self.problem,
            ));
        }
        searches
    }

    pub fn coverage(&self, kernel: &ComputeKernel) -> Coverage {
        let quarantines = &self.context.quarantine_table;
        let references = quarantines.reference_keys(self.device, self.implementations);
        self.family.coverage(self.device, kernel, &references)
    }

    /// Records the rounds that a candidate has passed, and marks it proven if they are enough.
    pub fn record_proof(
        &self,
        record: &mut CandidateRecord,
        reference: Fingerprint,
        passed: &Passed,
    ) {
        let quarantines = &self.context.quarantine_table;
        let key = quarantines.reference_key(self.device, reference, self.implementations);
        self.family.record_proof(self.device, &record.kernel, key, passed);
        if passed.job.is_some() {
            record.agreements += 1;
        }
        if self.apply_proofs(record) && record.standing == Standing::Unproven {
            record.standing = Standing::Proven;
        }
    }

    /// Updates a record from the family's proofs, and returns whether they let it serve here.
    pub fn apply_proofs(&self, record: &mut CandidateRecord) -> bool {
        let coverage = self.coverage(&record.kernel);
        let is_any_shape =
            record.kernel.template().any_shape() && !self.context.settings.is_strict();
        record.agreements = record.agreements.max(coverage.on_a_job.into());
        record.has_passed_small = if is_any_shape { coverage.long } else { coverage.small };
        record.has_outdated_proof = coverage.is_outdated;
        coverage.in_full || (coverage.long && is_any_shape)
    }

    /// How many other processes died during a variant's trials.
    pub fn crashes(&self, identity: Fingerprint) -> u32 {
        self.context.crashes.get(&(self.device, identity)).map_or(0, |count| *count)
    }
}
