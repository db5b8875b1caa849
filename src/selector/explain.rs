//! A study's conclusions, as a plan for the scheduler and a selection for the user.

use std::sync::Arc;
use std::time::Duration;

use super::Context;
use super::lane::Lane;
use super::record::Record;
use super::study::Study;
use crate::error::{Error, Result};
use crate::kernel::{DeviceKind, Point, Value};
use crate::message::{Candidate, Choice, KernelSelection, Plan, Reason, Standing};

/// Every job is timed until its candidate has this many samples.
pub(super) const FIRST_SAMPLES: usize = 8;

/// After that about one is timed in this much work, since a timed dispatch costs seven plain ones.
const SAMPLE_PERIOD: Duration = Duration::from_millis(1);
const MOST_UNTIMED: u32 = 64;

impl Study {
    /// A choice for each device that can serve, or why none can.
    pub fn plan(&self, context: &Context) -> Result<Plan> {
        let mut lanes: Vec<_> =
            self.lanes.iter().filter_map(|lane| Some((lane, lane.serving()?))).collect();
        lanes.sort_by_key(|(lane, _)| lane.time());
        let fastest = lanes.first().ok_or_else(|| self.refusal(context))?.0.device;
        // A software GPU shares the CPU's cores, so spilling work onto it gains nothing.
        lanes.retain(|(lane, _)| {
            lane.device == fastest || context.devices[lane.device.0].kind != DeviceKind::SoftwareGpu
        });

        let choose = |(lane, record): (&Lane, &Record)| {
            let sparse =
                (SAMPLE_PERIOD.div_duration_f64(lane.time()) as u32).clamp(1, MOST_UNTIMED);
            Choice {
                device: lane.device,
                kernel: record.kernel.clone(),
                predicted: lane.time(),
                sample_every: if record.samples().len() < FIRST_SAMPLES { 1 } else { sparse },
                selection: Arc::new(self.selection(lane, record, lane.device == fastest, context)),
            }
        };
        Ok(lanes.into_iter().map(choose).collect())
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
        let mut others: Vec<_> = all.filter(|&(_, record)| !std::ptr::eq(record, chosen)).collect();
        others.sort_by_cached_key(|(_, record)| {
            (record.is_rejected(), record.time().unwrap_or(Duration::MAX))
        });
        let runner_up =
            others.first().map(|&(_, record)| record).filter(|record| !record.is_rejected());
        let comparable =
            runner_up.filter(|other| other.time().is_some() && chosen.time().is_some());

        let mut alternatives: Vec<_> =
            others.iter().map(|(lane, record)| describe(lane, record, context)).collect();
        for lane in &self.lanes {
            alternatives.extend(lane.excluded.iter().map(|(template, why)| Candidate {
                device: context.devices[lane.device.0].name.clone(),
                kernel: template.name().into(),
                version: template.version,
                parameters: owned(template.space.values(Point::DEFAULT)),
                time: None,
                samples: 0,
                standing: Standing::Rejected(why.to_string()),
            }));
        }

        let reason = match chosen.standing {
            _ if !fastest => Reason::Placement,
            Standing::Proven => Reason::Fastest,
            _ if chosen.time().is_none() => Reason::FirstGuess,
            _ if self.can_prove(lane, context) => Reason::Reference,
            _ => Reason::TrialTooLong,
        };
        KernelSelection {
            chosen: describe(lane, chosen, context),
            confidence: comparable.map_or(0.0, |other| chosen.confidence_against(other)),
            reason,
            alternatives,
            serving_time: self.account.serving,
            learning_time: self.account.learning,
        }
    }

    fn refusal(&self, context: &Context) -> Error {
        let mut message = format!("no reference kernel can run {}", self.problem);
        for (lane, device) in self.lanes.iter().zip(&context.devices) {
            if lane.excluded.is_empty() {
                message += &format!(
                    "\n  {}: the operation has no {} reference",
                    device.name, device.target
                );
            }
            for (template, why) in &lane.excluded {
                message += &format!("\n  `{}` on {}: {why}", template.name(), device.name);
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
        time: record.time(),
        samples: record.samples().len(),
        standing: record.standing.clone(),
    }
}

fn owned<'a>(values: impl Iterator<Item = (&'a str, &'a Value)>) -> Vec<(String, Value)> {
    values.map(|(name, value)| (name.into(), value.clone())).collect()
}
