//! A problem's current choices, as a plan for the scheduler and an explanation for the user.

use std::sync::Arc;

use super::builder::TrialBuilder;
use super::device::DeviceTuner;
use super::problem::ProblemTuner;
use crate::error::{Error, Result};
use crate::kernel::{DeviceKind, KernelDescriptor, Point, Target, Value};
use crate::message::{Candidate, KernelSelection, Reason, Standing};
use crate::route::{Choice, Route};
use crate::selector::context::Context;
use crate::selector::measuring::{CandidateRecord, Lead, duration};

/// Every job is timed until its candidate has this many samples, which give a time and a deviation.
pub(crate) const INITIAL_SAMPLES: usize = 8;

/// After that, one job in this many is timed: about one in each period of work, up to a limit. Both
/// are larger on a GPU, where timing a job costs as much as forty small jobs.
fn sampling_interval(kind: DeviceKind, job_time: f64) -> u32 {
    let (period, max_jobs) = if kind == DeviceKind::Cpu { (1e-3, 64) } else { (4e-3, 1024) };
    ((period / job_time) as u32).clamp(1, max_jobs)
}

impl ProblemTuner {
    /// A route with a choice for each device that can serve. Fails with the reasons if none can.
    pub fn route(&self, context: &Context) -> Result<Route> {
        let mut serving = Vec::from_iter(
            self.devices.iter().filter_map(|it| Some((it, it.candidates.serving()?))),
        );
        serving.sort_by(|a, b| a.0.ranking_time(context).total_cmp(&b.0.ranking_time(context)));
        let fastest = serving.first().ok_or_else(|| self.refusal(context))?.0.id;
        let choose = |(device, record): (&DeviceTuner, &CandidateRecord)| {
            let sample_every = if record.samples.len() < INITIAL_SAMPLES || self.trials.is_tuning()
            {
                1
            } else {
                sampling_interval(context.devices[device.id.0].kind, device.time())
            };
            Choice {
                device: device.id,
                kernel: record.kernel.clone(),
                tuned_kernel: None,
                serves_any_shape: record.standing == Standing::Reference
                    || (record.kernel.template().any_shape() && record.has_passed_small),
                predicted: duration(device.time()),
                sample_every,
                selection: Arc::new(self.selection(device, record, device.id == fastest, context)),
                variant_usage: context.quarantine_table.usage(
                    device.id,
                    record.identity,
                    &record.kernel,
                ),
            }
        };
        let plan = serving.into_iter().map(choose).collect();
        Ok(Route::new(self.problem().clone(), plan, self.task.family.family_slot.clone()))
    }

    /// The choice on the device that served last, or else on the fastest. Its alternatives also
    /// list the kernels that never became candidates.
    pub fn explain(&self, context: &Context) -> Result<KernelSelection> {
        let plan = self.route(context)?.plan();
        let choice = plan.iter().find(|it| Some(it.device) == self.active).unwrap_or(&plan[0]);
        let mut selection = (*choice.selection).clone();
        for device in &self.devices {
            for (kernel, why) in self.excluded(device, context) {
                let is_listed = device.candidates.records.iter().any(|record| {
                    record.kernel.point == Point::DEFAULT
                        && Arc::ptr_eq(record.kernel.template(), kernel.template())
                });
                if !is_listed {
                    let defaults = kernel.template().space.values(Point::DEFAULT);
                    selection.alternatives.push(Candidate {
                        device: context.devices[device.id.0].name.clone(),
                        kernel: kernel.name().into(),
                        version: kernel.version(),
                        parameters: defaults.map(|(name, value)| (name.into(), value)).collect(),
                        time: None,
                        predicted: None,
                        samples: 0,
                        standing: Standing::Rejected(why),
                    });
                }
            }
        }
        Ok(selection)
    }

    fn selection(
        &self,
        device: &DeviceTuner,
        chosen: &CandidateRecord,
        is_fastest_device: bool,
        context: &Context,
    ) -> KernelSelection {
        let all = (self.devices.iter()).flat_map(|device| {
            device.candidates.records.iter().map(move |record| (device, record))
        });
        let mut others = Vec::from_iter(all.filter(|&(_, record)| !std::ptr::eq(record, chosen)));
        others.sort_by(|a, b| a.1.ranking_time().total_cmp(&b.1.ranking_time()));
        let runner_up = others.first().map(|&(_, record)| record).filter(|it| !it.is_rejected());
        let lead = runner_up.and_then(|rival| Lead::of(rival, chosen));
        let reason = if chosen.is_stand_in {
            Reason::Reference
        } else if context.is_pinned(self.problem()) {
            Reason::Pinned
        } else if !is_fastest_device {
            Reason::Placement
        } else {
            self.reason(device, chosen, lead.as_ref(), context)
        };
        KernelSelection {
            chosen: describe(device, chosen, context),
            confidence: lead.map_or(0.0, |lead| lead.confidence_in_serving()),
            reason,
            searching: !self.trials.is_settled
                && !context.is_frozen()
                && self.problem().output_bytes() > 0,
            alternatives: others.iter().map(|(device, it)| describe(device, it, context)).collect(),
            serving_time: duration(self.account.serving),
            learning_time: duration(self.account.learning),
        }
    }

    /// Why a candidate serves on the fastest device. `lead` is the runner-up's, if it has been
    /// timed.
    fn reason(
        &self,
        device: &DeviceTuner,
        chosen: &CandidateRecord,
        lead: Option<&Lead>,
        context: &Context,
    ) -> Reason {
        let is_proven = chosen.standing == Standing::Proven;
        let is_challenger = |rival: &CandidateRecord| {
            rival.standing == Standing::Proven && rival.ranking_time() < chosen.ranking_time()
        };
        let needs_full_proofs = context.settings.is_strict()
            || self.task.implementations.kernels.values().any(|it| !it.template().any_shape());
        if device.held_back(context).is_some() {
            Reason::HeldBack
        } else if chosen.time().is_none() {
            if is_proven { Reason::Predicted } else { Reason::FirstGuess }
        } else if device.race.drift.won_by_drift {
            Reason::Drift
        } else if is_proven && lead.is_none() && chosen.predicted.is_some() {
            Reason::Predicted
        } else if lead.is_some_and(Lead::is_tie) {
            Reason::Tied
        } else if device.candidates.records.iter().any(is_challenger) {
            Reason::Challenged
        } else if is_proven {
            Reason::Fastest
        } else if needs_full_proofs
            && !TrialBuilder::new(self, device.id, context).can_prove_in_full()
        {
            Reason::TrialTooLong
        } else {
            Reason::Reference
        }
    }

    /// Each kernel for a device whose first variant cannot serve, and why.
    fn excluded<'a>(
        &'a self,
        device: &DeviceTuner,
        context: &'a Context,
    ) -> Vec<(&'a KernelDescriptor, String)> {
        let source = self.task.source(context, device.id);
        let why = |kernel| match source.first_record(kernel) {
            Err(error) => Some(error.to_string()),
            Ok(CandidateRecord { standing: Standing::Rejected(why), .. }) => Some(why),
            Ok(record) => record.exclusion,
        };
        source.kernels().filter_map(|kernel| Some((kernel, why(kernel)?))).collect()
    }

    /// The error for a problem that nothing can serve.
    fn refusal(&self, context: &Context) -> Error {
        /// The kernels named for each device. More would make the message unreadable.
        const MAX_LISTED: usize = 20;

        let lacking = if context.is_constrained(self.problem()) {
            "no kernel that the constraints allow"
        } else {
            "no reference kernel"
        };
        let mut message = format!("{lacking} can run {}", self.problem());
        let external_device = self.problem().external_device();
        for (device, info) in self.devices.iter().zip(&context.devices) {
            if external_device.is_some_and(|name| name != info.name) {
                continue;
            }
            let excluded = self.excluded(device, context);
            if excluded.is_empty() && self.task.source(context, device.id).is_available() {
                let target = if external_device.is_some() { Target::External } else { info.target };
                message += &format!("\n  {}: the operation has no {target} reference", info.name);
            }
            for (kernel, why) in excluded.into_iter().take(MAX_LISTED) {
                message += &format!("\n  `{}` on {}: {why}", kernel.name(), info.name);
            }
        }
        Error::kernel(message)
    }
}

fn describe(device: &DeviceTuner, record: &CandidateRecord, context: &Context) -> Candidate {
    Candidate {
        device: context.devices[device.id.0].name.clone(),
        kernel: record.kernel_name().into(),
        version: record.kernel.template().version,
        parameters: owned(record.kernel.tuned()),
        time: record.time().map(duration),
        predicted: record.predicted.map(duration),
        samples: record.samples.len(),
        standing: record.exclusion.clone().map_or(record.standing.clone(), Standing::Rejected),
    }
}

fn owned<'a>(values: impl Iterator<Item = (&'a str, &'a Value)>) -> Vec<(String, Value)> {
    values.map(|(name, value)| (name.into(), value.clone())).collect()
}
