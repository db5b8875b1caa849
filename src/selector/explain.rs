//! A study's conclusions, as a plan for the scheduler and a selection for the user.

use std::sync::Arc;
use std::time::Duration;

use super::lane::Lane;
use super::record::Record;
use super::study::Study;
use super::{Context, contest};
use crate::error::{Error, Result};
use crate::kernel::{KernelDescriptor, Point, Target, Value};
use crate::message::{Candidate, Choice, KernelSelection, Reason, Route, Standing};

/// Every job is timed until its candidate has this many samples.
pub(super) const FIRST_SAMPLES: usize = 8;

/// After that about one is timed in this many seconds of work, and at least one in this many jobs.
/// On a GPU a time costs as much as forty small jobs.
fn sampling(target: Target) -> (f64, u32) {
    if target == Target::Cpu { (1e-3, 64) } else { (4e-3, 1024) }
}

pub(super) fn duration(seconds: f64) -> Duration {
    /// Keeps sums of times from overflowing.
    const LONGEST: f64 = 1e9;
    Duration::try_from_secs_f64(seconds.min(LONGEST)).unwrap_or_default()
}

impl Study {
    /// A route with a choice for each device that can serve, or why none can.
    pub fn route(&self, context: &Context) -> Result<Route> {
        let mut lanes =
            Vec::from_iter(self.lanes.iter().filter_map(|lane| Some((lane, lane.serving()?))));
        lanes.sort_by(|a, b| a.0.outlook(context).total_cmp(&b.0.outlook(context)));
        let fastest = lanes.first().ok_or_else(|| self.refusal(context))?.0.device;
        let choose = |(lane, record): (&Lane, &Record)| {
            let is_young = record.samples.len() < FIRST_SAMPLES || self.agenda.is_tuning();
            let (period, most) = sampling(context.devices[lane.device.0].target);
            Choice {
                device: lane.device,
                kernel: record.kernel.clone(),
                predicted: duration(lane.time()),
                sample_every: if is_young {
                    1
                } else {
                    ((period / lane.time()) as u32).clamp(1, most)
                },
                selection: Arc::new(self.selection(lane, record, lane.device == fastest, context)),
                ledger: context.ledger(lane.device, record.identity, &record.kernel),
            }
        };
        Ok(Route::new(
            self.problem().clone(),
            lanes.into_iter().map(choose).collect(),
            self.subject.family.roaming.clone(),
        ))
    }

    /// The choice on the device that served last, or else on the fastest, with the kernels that
    /// are no candidates at all.
    pub fn explain(&self, context: &Context) -> Result<KernelSelection> {
        let plan = self.route(context)?.plan();
        let choice =
            plan.iter().find(|choice| Some(choice.device.0) == self.active).unwrap_or(&plan[0]);
        let mut selection = (*choice.selection).clone();
        for lane in &self.lanes {
            let is_listed = |kernel: &KernelDescriptor| {
                lane.records.iter().any(|record| {
                    record.kernel.point == Point::DEFAULT
                        && Arc::ptr_eq(record.kernel.template(), kernel.template())
                })
            };
            selection.alternatives.extend(
                self.excluded(lane, context).filter(|(kernel, _)| !is_listed(kernel)).map(
                    |(kernel, why)| Candidate {
                        device: context.devices[lane.device.0].name.clone(),
                        kernel: kernel.name().into(),
                        version: kernel.version(),
                        parameters: owned(kernel.template().space.values(Point::DEFAULT)),
                        time: None,
                        predicted: None,
                        samples: 0,
                        standing: Standing::Rejected(why),
                    },
                ),
            );
        }
        Ok(selection)
    }

    fn selection(
        &self,
        lane: &Lane,
        chosen: &Record,
        fastest: bool,
        context: &Context,
    ) -> KernelSelection {
        let all = self
            .lanes
            .iter()
            .flat_map(|lane| lane.records.iter().map(move |record| (lane, record)));
        let mut others = Vec::from_iter(all.filter(|&(_, record)| !std::ptr::eq(record, chosen)));
        others.sort_by(|a, b| a.1.rank().total_cmp(&b.1.rank()));
        let runner_up = others.first().filter(|(_, record)| !record.is_rejected());
        let (confidence, is_tied) =
            runner_up.and_then(|(_, rival)| contest::confidence(chosen, rival)).unwrap_or_default();

        let is_challenger =
            |rival: &Record| rival.standing == Standing::Proven && rival.rank() < chosen.rank();
        let needs_full_size = context.settings.is_strict()
            || self.subject.all.kernels.values().any(|kernel| !kernel.template().any_shape());
        let reason = match chosen.standing {
            _ if context.is_pinned(self.problem()) => Reason::Pinned,
            _ if !fastest => Reason::Placement,
            _ if lane.held_back(context).is_some() => Reason::HeldBack,
            Standing::Proven if chosen.time().is_none() => Reason::Predicted,
            _ if chosen.time().is_none() => Reason::FirstGuess,
            _ if lane.pace.took_over => Reason::Drift,
            Standing::Proven
                if runner_up.is_none_or(|(_, rival)| rival.time().is_none())
                    && chosen.predicted.is_some() =>
            {
                Reason::Predicted
            }
            _ if is_tied => Reason::Tied,
            _ if lane.records.iter().any(is_challenger) => Reason::Challenged,
            Standing::Proven => Reason::Fastest,
            _ if !needs_full_size || self.can_prove(lane, context) => Reason::Reference,
            _ => Reason::TrialTooLong,
        };
        KernelSelection {
            chosen: describe(lane, chosen, context),
            confidence,
            reason,
            searching: !self.agenda.is_settled
                && !context.is_frozen()
                && self.problem().output_bytes() > 0,
            alternatives: others
                .iter()
                .map(|(lane, record)| describe(lane, record, context))
                .collect(),
            serving_time: duration(self.account.serving),
            learning_time: duration(self.account.learning),
        }
    }

    /// Each kernel for a lane's device whose first variant cannot serve, and why.
    fn excluded<'a>(
        &'a self,
        lane: &Lane,
        context: &'a Context,
    ) -> impl Iterator<Item = (&'a KernelDescriptor, String)> {
        let scene = self.subject.scene(context, lane.device);
        let why = move |kernel| match scene
            .first_variant(kernel)
            .map(|variant| scene.record(kernel, variant))
        {
            Err(error) => Some(error.to_string()),
            Ok(Record { standing: Standing::Rejected(why), .. }) => Some(why),
            Ok(record) => record.objection,
        };
        Vec::from_iter(scene.kernels().filter_map(|kernel| Some((kernel, why(kernel)?))))
            .into_iter()
    }

    fn refusal(&self, context: &Context) -> Error {
        const LISTED: usize = 20;

        let is_constrained = context.constraints(self.problem()).next().is_some();
        let lacking = if is_constrained {
            "no kernel that the constraints allow"
        } else {
            "no reference kernel"
        };
        let mut message = format!("{lacking} can run {}", self.problem());
        for (lane, device) in self.lanes.iter().zip(&context.devices) {
            let excluded = Vec::from_iter(self.excluded(lane, context).take(LISTED));
            if excluded.is_empty() {
                message += &format!(
                    "\n  {}: the operation has no {} reference",
                    device.name, device.target
                );
            }
            for (kernel, why) in excluded {
                message += &format!("\n  `{}` on {}: {why}", kernel.name(), device.name);
            }
        }
        Error::kernel(message)
    }
}

fn describe(lane: &Lane, record: &Record, context: &Context) -> Candidate {
    Candidate {
        device: context.devices[lane.device.0].name.clone(),
        kernel: record.kernel.template().name().into(),
        version: record.kernel.template().version,
        parameters: owned(record.kernel.tuned()),
        time: record.time().map(duration),
        predicted: record.predicted.map(duration),
        samples: record.samples.len(),
        standing: record.objection.clone().map_or(record.standing.clone(), Standing::Rejected),
    }
}

fn owned<'a>(values: impl Iterator<Item = (&'a str, &'a Value)>) -> Vec<(String, Value)> {
    values.map(|(name, value)| (name.into(), value.clone())).collect()
}
