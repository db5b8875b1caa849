//! What a problem learns from a trial that has ended.

use super::device::DeviceTuner;
use super::problem::ProblemTuner;
use super::trial_state::PendingTrial;
use crate::kernel::DeviceKind;
use crate::message::{Standing, TrialFunding};
use crate::proof::Verdict;
use crate::selector::budgeting::CompileCredit;
use crate::selector::context::Context;
use crate::selector::measuring::CandidateRecord;
use crate::selector::proving::TrialResult;
use crate::selector::source::CandidateSource;
use crate::selector::trial_kind::TrialKind;

/// After its first, its second and each later inconclusive trial, a problem's jobs must serve this many
/// times the cost before the next on that device. One may be bad luck, but trials that keep showing
/// nothing take only a quarter of a percent of the time.
const BACKOFF_FACTORS: [f64; 3] = [1.0, 20.0, 400.0];

impl ProblemTuner {
    /// Records a trial's result, unless the trial is no longer waited for.
    pub fn record_trial(&mut self, result: &TrialResult, context: &Context) {
        let Some(PendingTrial { kind, bucket, is_small_only, .. }) =
            self.trials.finish(result.trial)
        else {
            return;
        };
        self.has_history = true;
        self.upkeep.charge(bucket, result.cost);
        if result.funding == TrialFunding::Budget && !is_for_the_family(result) {
            self.account.learning += result.cost;
        }
        self.record_control(result, context);
        let in_place = self.devices[result.device.0].jobs_to_trials;
        let scale = |&time| {
            in_place * self.scale_to_own_size(time, result.device, &result.candidate, context)
        };
        let times = Vec::from_iter(result.times.iter().map(scale));
        self.record_reference_time(result, context);

        let (source, index) = (self.task.source(context, result.device), kind.candidate());
        let device = &mut self.devices[result.device.0];
        let was_serving = device.candidates.serving;
        device.race.urgent.take_if(|urgent| TrialKind::Time(*urgent) == kind);
        device.update_compile_credit(kind, result, source);
        if let Verdict::Forecast(seconds) = result.verdict {
            return device.record_forecast(index, seconds, context.max_trial());
        }
        apply_verdict(&mut device.candidates[index], result, kind, source);

        let record = &device.candidates[index];
        let is_decided = match kind {
            _ if record.is_rejected() => true,
            TrialKind::Prove(_) => record.is_trusted(),
            _ => !times.is_empty(),
        };
        let needs_full_proof =
            !is_decided && is_small_only && matches!(result.verdict, Verdict::Agreed(_));
        if needs_full_proof {
            device.candidates.need_full_proof.push(record.kernel_name().into());
            device.candidates.can_prove_in_full = false;
        } else if !is_decided && result.verdict != Verdict::Unseedable {
            let factor = BACKOFF_FACTORS[device.backoffs.min(BACKOFF_FACTORS.len() - 1)];
            device.backoff_until = self.account.serving + factor * result.cost.max(device.time());
            device.backoffs += 1;
        }
        // An audit's runs come in a burst, so their times are not comparable with those of jobs.
        if !matches!(kind, TrialKind::Audit(_)) {
            device.race.record_trial(&mut device.candidates, index, &times);
        }
        if device.outdated_winner == Some(index) && (is_decided || needs_full_proof) {
            device.finish_upgrade(index);
        }
        device.race.replace_if_rejected(&mut device.candidates);

        device.share_search(source);
        device.share_timing(source, index);
        if let Some(replaced) = was_serving
            && device.candidates.serving != was_serving
        {
            device.share_timing(source, replaced);
            // What it has borrowed must not hold back its first winner's audits. The device still owes it.
            if device.candidates[replaced].standing == Standing::Reference {
                self.account.earned = self.account.earned.max(self.account.learning);
            }
        }
    }

    /// Notes how the serving candidate's jobs compare with its runs in this trial.
    fn record_control(&mut self, result: &TrialResult, context: &Context) {
        let Some((identity, time)) = result.control else { return };
        let time = self.scale_to_own_size(time, result.device, &result.candidate, context);
        let DeviceTuner { candidates, jobs_to_trials, .. } = &mut self.devices[result.device.0];
        if let Some(in_place) = candidates.find(identity).and_then(|it| candidates[it].time()) {
            *jobs_to_trials = in_place / time;
        }
    }

    /// Keeps the time of a reference that has run only in a comparison, to price the next one.
    fn record_reference_time(&mut self, result: &TrialResult, context: &Context) {
        let Some((device, _)) = self.reference_for(&self.devices[result.device.0]) else { return };
        let (Some(identity), Some(time)) = (result.reference, result.reference_time) else {
            return;
        };
        let (id, Some(index)) = (device.id, device.candidates.find(identity)) else { return };
        let time = self.scale_to_own_size(time, id, &result.candidate, context);
        let record = &mut self.devices[id.0].candidates[index];
        if record.time().is_none() {
            record.add_sample(time);
        }
    }
}

impl DeviceTuner {
    fn update_compile_credit(
        &mut self,
        kind: TrialKind,
        result: &TrialResult,
        source: CandidateSource<'_>,
    ) {
        let candidate = kind.candidate();
        if let Some(credit) = &mut self.compile_credit
            && credit.candidate == candidate
        {
            // A proof compiles shaders of its own.
            if matches!(kind, TrialKind::Prove(_)) {
                credit.seconds = (credit.seconds + result.cost).min(source.context.max_trial());
            }
        } else if source.info().kind == DeviceKind::SoftwareGpu {
            let is_first_run = self.candidates[candidate].samples.len() == 0;
            let credit = CompileCredit { candidate, seconds: result.cold_start };
            self.compile_credit = if is_first_run { Some(credit) } else { None };
        }
    }

    /// If smaller sizes could not be run, the candidate is assumed to be like the serving one.
    fn record_forecast(&mut self, index: usize, seconds: Option<f64>, max_trial: f64) {
        let seconds = seconds.unwrap_or(self.time());
        let record = &mut self.candidates[index];
        record.forecast = Some(seconds);
        if seconds > max_trial {
            record.predicted = Some(seconds);
        }
    }

    /// Gives the outdated winner its place back, if it has passed its new proof.
    fn finish_upgrade(&mut self, index: usize) {
        self.outdated_winner = None;
        if self.candidates[index].may_serve() {
            self.race.promote(&mut self.candidates, Some(index));
            self.baseline = Some(index);
        }
    }
}

/// Whether it is a proof that all the problems of an external family take up. Only the device pays for
/// that, since the debt would stop a small problem's search for long.
fn is_for_the_family(result: &TrialResult) -> bool {
    result.problem.external_device().is_some()
        && result.candidate.template().any_shape()
        && matches!(&result.verdict, Verdict::Agreed(passed) if passed.long)
}

fn apply_verdict(
    record: &mut CandidateRecord,
    result: &TrialResult,
    kind: TrialKind,
    source: CandidateSource<'_>,
) {
    match &result.verdict {
        Verdict::Agreed(passed) => {
            if let Some(reference) = result.reference {
                source.record_proof(record, reference, passed);
            }
        }
        Verdict::Wrong(why) => record.standing = Standing::Rejected(why.clone()),
        // Nothing is compared with a library's reference, so the problem can do without it.
        Verdict::Failed(why)
            if record.standing != Standing::Reference || record.calls_library() =>
        {
            record.fail(why.clone())
        }
        Verdict::Unseedable => source.family.set_unseedable(),
        // An inconclusive audit still counts, or jobs that give only zeros would be audited
        // forever.
        _ if matches!(kind, TrialKind::Audit(_)) => record.agreements += 1,
        _ => {}
    }
}
