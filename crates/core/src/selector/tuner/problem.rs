//! The state of one problem across all devices: how it is loaded, revised and saved.

use std::sync::Arc;

use super::device::DeviceTuner;
use super::trial_state::TrialState;
use super::warm_start;
use crate::kernel::{ComputeKernel, DeviceKind, Fingerprint, Implementations, Problem};
use crate::message::{DeviceId, Standing};
use crate::profile::{ProfileData, Saved, ShapeEntry};
use crate::selector::budgeting::{Account, UpkeepFunds};
use crate::selector::context::Context;
use crate::selector::family::Family;
use crate::selector::measuring::{CandidateRecord, Candidates};
use crate::selector::predicting::roofline;
use crate::selector::source::CandidateSource;

/// Tuning a fair kernel seldom gains more than this factor.
pub(super) const MAX_TUNING_GAIN: f64 = 4.0;

/// What is being tuned: a problem, and the kernels that may serve it.
pub(crate) struct TuningTask {
    pub problem: Problem,
    pub implementations: Arc<Implementations>,
    pub family: Arc<Family>,
}

impl TuningTask {
    pub fn source<'a>(&'a self, context: &'a Context, device: DeviceId) -> CandidateSource<'a> {
        CandidateSource {
            context,
            problem: &self.problem,
            implementations: &self.implementations,
            family: &self.family,
            device,
        }
    }

    /// Gives what the profile has for the problem on any device.
    fn saved<'a>(&'a self, context: &'a Context) -> impl Fn(DeviceId) -> Option<ShapeEntry> + 'a {
        let name = self.problem.to_string();
        move |device| {
            context.profile.shape(&context.device_keys[device.0], &self.family.name, &name)
        }
    }
}

pub(crate) struct ProblemTuner {
    pub task: TuningTask,
    pub devices: Vec<DeviceTuner>,
    pub account: Account,
    pub(super) upkeep: UpkeepFunds,
    pub trials: TrialState,
    /// The device that served the latest timed job.
    pub(super) active: Option<DeviceId>,
    /// [`Sample::replay_on_cpu`](crate::message::Sample::replay_on_cpu) of that job.
    pub(super) replay_on_cpu: Option<f64>,
    /// The number of timed jobs, including those of nearby problems that it learns for.
    pub samples: usize,
    /// Whether it has had a trial, or is known from an earlier process.
    pub has_history: bool,
    /// Whether it started without the winners of other shapes, and has yet to take them up.
    pub(super) lacks_neighbours: bool,
}

impl ProblemTuner {
    pub fn new(
        problem: Problem,
        implementations: &Arc<Implementations>,
        context: &Context,
    ) -> Self {
        Self::start(problem, implementations, context, true)
    }

    /// Without `may_predict`, it starts as `frozen` mode would, whatever other shapes have learned since.
    pub fn start(
        problem: Problem,
        implementations: &Arc<Implementations>,
        context: &Context,
        may_predict: bool,
    ) -> Self {
        let family = context.family(&problem);
        let may_predict = may_predict || family.has_saved_proofs;
        let task = TuningTask { problem, implementations: implementations.clone(), family };
        let ids = (0..context.devices.len()).map(DeviceId);
        let saved = Vec::from_iter(ids.clone().map(task.saved(context)));
        let devices = ids.zip(&saved).map(|(device, saved)| {
            let candidates = saved.as_ref().map_or(&[][..], |it| &it.candidates);
            DeviceTuner::new(task.source(context, device), candidates, may_predict)
        });
        let latest = saved.iter().flatten().max_by_key(|entry| entry.updated);
        let balance = latest.map_or(0.0, |entry| entry.balance);
        Self {
            devices: devices.collect(),
            task,
            account: Account::carried_over(balance, context.max_trial()),
            upkeep: UpkeepFunds::default(),
            trials: TrialState::default(),
            active: None,
            replay_on_cpu: None,
            samples: 0,
            has_history: latest.is_some(),
            lacks_neighbours: !may_predict,
        }
    }

    pub fn problem(&self) -> &Problem {
        &self.task.problem
    }

    /// Records that a `tune` call has begun or ended. A new one also takes up what other shapes
    /// have learned since this tuner was made.
    pub fn count_tuning_call(&mut self, begins: bool, context: &Context) {
        self.trials.count_tuning_call(begins);
        if begins {
            self.add_neighbours(context);
        }
    }

    /// Makes the winners of other shapes its candidates.
    pub(super) fn add_neighbours(&mut self, context: &Context) {
        self.lacks_neighbours = false;
        for device in &mut self.devices {
            let source = self.task.source(context, device.id);
            device.searches.has_warm_start |=
                warm_start::add_neighbours(&mut device.candidates, source);
        }
    }

    /// Continues with a new set of kernels, and keeps what it knows of each unchanged candidate.
    pub fn revise(&mut self, implementations: &Arc<Implementations>, context: &Context) {
        self.task.implementations = implementations.clone();
        let saved = self.task.saved(context);
        for device in &mut self.devices {
            let mut known = device.save(|_| true);
            if let Some(entry) = saved(device.id) {
                let is_missing = |saved: &&Saved| device.candidates.find(saved.identity).is_none();
                known.extend(entry.candidates.iter().filter(is_missing).cloned());
            }
            let source = self.task.source(context, device.id);
            let mut old = std::mem::replace(device, DeviceTuner::new(source, &known, true));

            let old_baseline = old.baseline.map(|index| old.candidates[index].identity);
            device.baseline = old_baseline
                .and_then(|identity| device.candidates.find(identity))
                .or(device.baseline);
            if let Some(index) = old.candidates.serving {
                let mut winner = old.candidates.records.swap_remove(index);
                if source.apply_proofs(&mut winner)
                    && survives_edit(&winner, &device.candidates, source)
                {
                    device.candidates.serving = Some(device.candidates.push(winner));
                }
            }
        }
        self.trials.reset();
    }

    /// Takes in what other processes have saved for one device. Returns whether another candidate
    /// serves there now.
    pub fn take_in(&mut self, device: DeviceId, context: &Context) -> bool {
        let Some(saved) = self.task.saved(context)(device) else { return false };
        let (source, tuner) = (self.task.source(context, device), &mut self.devices[device.0]);
        let serving = |tuner: &DeviceTuner| tuner.candidates.serving().map(|it| it.identity);
        let before = serving(tuner);
        if context.is_frozen() {
            // It serves with the profile's choice, whatever its own jobs have shown.
            *tuner = DeviceTuner::new(source, &saved.candidates, true);
            self.trials.reset();
        } else {
            tuner.take_in(source, &saved.candidates);
        }
        self.has_history = true;
        serving(tuner) != before
    }

    /// Lets an external problem gain by the proofs of other shapes, which are too costly for it to wait
    /// until it can pay for its own. Returns whether another candidate serves on the device now.
    pub fn take_up_proofs(&mut self, device: DeviceId, context: &Context) -> bool {
        self.problem().external_device().is_some()
            && !context.is_frozen()
            && self.devices[device.0].take_up_proofs(self.task.source(context, device))
    }

    /// Rejects a variant on one device. Returns whether it was a candidate there.
    pub fn reject(&mut self, device: DeviceId, identity: Fingerprint, why: &str) -> bool {
        let DeviceTuner { candidates, race, .. } = &mut self.devices[device.0];
        let Some(index) = candidates.find(identity) else { return false };
        candidates[index].standing = Standing::Rejected(why.into());
        race.replace_if_rejected(candidates);
        true
    }

    /// Adds what it knows to a profile. `unix_time` is in seconds.
    pub fn save(&self, profile: &mut ProfileData, context: &Context, unix_time: u64) {
        let TuningTask { problem, family, .. } = &self.task;
        // A choice that a job's constraints or a pin have forced may not be the problem's best.
        if problem.constraints().is_some() || context.is_pinned(problem) {
            return;
        }
        let name = problem.to_string();
        for (device, info) in self.devices.iter().zip(&context.devices) {
            // What the profile says of an excluded candidate stands, since it had no chance to win.
            let candidates =
                device.save(|record| record.exclusion.is_none() && !record.is_stand_in);
            if candidates.is_empty() {
                continue;
            }
            let shape = ShapeEntry {
                extents: problem.extents(),
                guess: device.candidates.roofline,
                flops: problem.flops().min(f64::MAX),
                bytes: problem.bytes(),
                updated: unix_time,
                balance: self.account.balance(),
                candidates,
            };
            let entry =
                profile.device_mut(info).family_mut(&family.name, problem.operation().name());
            entry.shapes.insert(name.clone(), shape);
        }
    }

    /// The reference that a device's candidates are compared with: its own, or else another's.
    pub(super) fn reference_for<'a>(
        &'a self,
        device: &'a DeviceTuner,
    ) -> Option<(&'a DeviceTuner, &'a CandidateRecord)> {
        let mut devices = [device].into_iter().chain(&self.devices);
        devices.find_map(|device| Some((device, device.candidates.reference()?)))
    }

    /// Whether its jobs could move to a device. In a replay, a small job may be far faster on the CPU
    /// and still never run there.
    pub(super) fn is_within_reach(&self, device: DeviceId, context: &Context) -> bool {
        context.devices[device.0].kind != DeviceKind::Cpu
            || self.active == Some(device)
            || !self.replay_on_cpu.is_some_and(|slowdown| slowdown > MAX_TUNING_GAIN)
    }

    pub(super) fn is_backing_off(&self, device: &DeviceTuner) -> bool {
        self.account.serving < device.backoff_until
    }

    /// A saved winner that is due to be proven again, as its device and its index there.
    pub fn due_upgrade(&self) -> Option<(DeviceId, usize)> {
        self.devices.iter().find_map(|device| {
            let index = device.outdated_winner?;
            let is_unproven = device.candidates[index].standing == Standing::Unproven;
            if is_unproven && !self.is_backing_off(device) {
                Some((device.id, index))
            } else {
                None
            }
        })
    }

    /// Scales the time of a run to this problem's size, if it was on a nearby problem.
    pub(super) fn scale_to_own_size(
        &self,
        seconds: f64,
        device: DeviceId,
        kernel: &ComputeKernel,
        context: &Context,
    ) -> f64 {
        if kernel.problem() == self.problem() {
            return seconds;
        }
        seconds * self.devices[device.0].candidates.roofline
            / roofline::estimate(kernel.problem(), &context.devices[device.0])
    }
}

/// Whether a proven winner whose kernel has been edited may serve until the new version beats it.
fn survives_edit(
    winner: &CandidateRecord,
    revised: &Candidates,
    source: CandidateSource<'_>,
) -> bool {
    let Some(edited) = source.implementations.kernels.get(winner.kernel_name()) else {
        return false;
    };
    winner.standing == Standing::Proven
        && revised.find(winner.identity).is_none()
        && edited.allows_earlier_version(&winner.kernel, source.info())
        && source.exclusion(edited, &winner.kernel).is_none()
}
