//! The candidates that a problem starts with: references, saved ones, and other shapes' winners.

use crate::kernel::{KernelDescriptor, Point};
use crate::message::Standing;
use crate::profile::Saved;
use crate::selector::measuring::{CandidateRecord, Candidates};
use crate::selector::source::CandidateSource;

/// A library's reference comes first, so it serves until more is known. Nothing is compared with it,
/// so the library is not even loaded if constraints rule it out.
pub(super) fn add_references(candidates: &mut Candidates, source: CandidateSource<'_>) {
    let references = source.implementations.references.iter().filter(|it| source.accepts(it));
    let (mut libraries, own): (Vec<&KernelDescriptor>, Vec<_>) =
        references.partition(|kernel| kernel.template().library().is_some());
    libraries.retain(|kernel| source.kernel_exclusion(kernel).is_none());
    for kernel in libraries.into_iter().chain(own) {
        if let Ok(variant) = source.variant(kernel, Point::DEFAULT) {
            candidates.push(source.record(kernel, variant));
        }
    }
}

/// A pin leaves no search, and no job of an external problem waits for a proof. So its pinned variant is
/// a candidate from the start.
pub(super) fn add_pinned(candidates: &mut Candidates, source: CandidateSource<'_>) {
    if source.problem.external_device().is_none() || !source.context.is_pinned(source.problem) {
        return;
    }
    for record in source.kernels().filter_map(|kernel| source.first_record(kernel).ok()) {
        if record.exclusion.is_none() && candidates.find(record.identity).is_none() {
            candidates.push(record);
        }
    }
}

/// Adds saved candidates. Returns the winners among them that may serve or only need a newer proof,
/// the fastest first. There can be several, if several processes share the profile. A candidate that
/// has times already keeps them.
pub(super) fn add_saved(
    candidates: &mut Candidates,
    source: CandidateSource<'_>,
    all_saved: &[Saved],
) -> Vec<usize> {
    // What agreed with a reference that is quarantined has shown nothing.
    let references = &source.implementations.reference_identities;
    let is_sound =
        !candidates.records.iter().any(|it| it.is_rejected() && references.contains(&it.identity));
    let mut winners = Vec::new();
    for saved in all_saved {
        let index = match candidates.find(saved.identity) {
            Some(index) => index,
            None => match source.recall(&saved.kernel, saved.values(), saved.identity) {
                Some(record) => candidates.push(record),
                None => continue,
            },
        };
        let record = &mut candidates[index];
        if record.time().is_none() {
            saved.seconds().for_each(|time| record.samples.add(time));
            if let Some(why) = &saved.failure
                && record.standing != Standing::Reference
            {
                record.fail(why.clone());
            }
        }
        if is_sound && saved.serving && saved.trusted && record.standing == Standing::Unproven {
            keep_past_a_release(record, source);
        }
        if saved.serving && (record.may_serve() || record.needs_proof_upgrade()) {
            winners.push(index);
        }
    }
    winners.sort_by(|&a, &b| candidates[a].ranking_time().total_cmp(&candidates[b].ranking_time()));
    winners
}

/// A release that edits a built-in reference voids the proofs of a winner that has not changed. A
/// built-in winner keeps its place, since the project's tests vouch for it. A user's is proven again.
fn keep_past_a_release(record: &mut CandidateRecord, source: CandidateSource<'_>) {
    let references = &source.implementations.references;
    if source.context.settings.is_strict() || references.iter().any(|it| !it.template().is_built_in)
    {
        return;
    }
    if record.kernel.template().is_built_in {
        record.standing = Standing::Proven;
    } else {
        record.has_outdated_proof = true;
    }
}

/// Adds the variants that serve the nearest shapes. Returns whether they are enough to shorten the
/// search.
pub(super) fn add_neighbours(candidates: &mut Candidates, source: CandidateSource<'_>) -> bool {
    /// The variants that are looked at. A first job waits for this, so it is bounded.
    const MAX_EXAMINED: usize = 64;
    /// Those taken that may serve at once. Each shares the timings that a prediction is fitted to.
    const MAX_PROVEN: usize = 12;
    /// Those taken that need a proof first. They are fewer because a proof is costly.
    const MAX_UNPROVEN: usize = 3;
    /// With fewer untried variants than this, the best of them may be far from the optimum.
    const MIN_FOR_WARM_START: usize = 4;

    let (mut proven, mut unproven) = (0, 0);
    let nearest = source.family.nearest_variants(source.device, source.problem);
    for name in nearest.iter().take(MAX_EXAMINED) {
        if proven == MAX_PROVEN {
            break;
        }
        if let Some(index) = candidates.find(name.identity) {
            proven += usize::from(candidates[index].may_serve());
            continue;
        }
        let values = name.parameters.iter().map(|(name, value)| (name.as_str(), value));
        let Some(record) = source.recall(&name.kernel, values, name.identity) else { continue };
        if record.may_serve() {
            proven += 1;
            candidates.push(record);
        } else if !record.is_rejected() {
            unproven += 1;
            if unproven <= MAX_UNPROVEN {
                candidates.push(record);
            }
        }
    }
    let untried = candidates.indices(|record| record.time().is_none()).count();
    proven + unproven > MIN_FOR_WARM_START && untried >= MIN_FOR_WARM_START
}

/// The candidates that could serve a new shape's first job.
pub(super) struct FirstChoice {
    /// The one with the best prediction.
    pub greedy: Option<usize>,
    /// The same if uncertain predictions get the benefit of the doubt, so that jobs teach the
    /// model.
    pub optimistic: Option<usize>,
}

/// Predicts each candidate's time from other shapes, and chooses among those that may serve.
pub(super) fn predict(candidates: &mut Candidates, source: CandidateSource<'_>) -> FirstChoice {
    /// In standard deviations. It is below one because a wrong choice slows a real job.
    const OPTIMISM: f64 = 0.8;
    /// The lead, in standard deviations, that a prediction needs over a library's reference. That is
    /// good at every shape, while the winner of a distant one may be poor here.
    const CAUTION: f64 = 1.0;

    let indices = Vec::from_iter(candidates.indices(|record| !record.is_rejected()));
    let identities = Vec::from_iter(indices.iter().map(|&index| candidates[index].identity));
    let predictions = source.family.predict(source.device, source.problem, &identities);
    let mut deviations = vec![0.0; candidates.records.len()];
    for (index, prediction) in indices.into_iter().zip(predictions) {
        let ratio = prediction.mean.clamp(-20.0, 20.0).exp();
        candidates[index].predicted = Some(candidates.roofline * ratio);
        deviations[index] = prediction.deviation;
    }
    // Beside a library's reference, the plain one is no gamble worth a job. It must win by trials.
    let is_reference = |record: &CandidateRecord| record.standing == Standing::Reference;
    let has_library = candidates.records.iter().any(|it| {
        is_reference(it) && it.calls_library() && !it.is_compiled_by_library() && it.may_serve()
    });
    let is_eligible = |record: &CandidateRecord| {
        let is_outclassed = has_library && is_reference(record) && !record.calls_library();
        record.may_serve() && !(is_outclassed && record.time().is_none())
    };
    let choose = |optimism: f64| {
        let time = |index: usize| {
            let record = &candidates[index];
            let optimism = match (has_library, is_reference(record)) {
                (false, _) => optimism,
                (true, true) => 0.0,
                (true, false) => -CAUTION,
            };
            let bonus = (optimism * deviations[index]).exp();
            if record.is_stand_in {
                return f64::INFINITY;
            }
            if record.is_compiled_by_library() {
                return record.time().unwrap_or(f64::INFINITY);
            }
            record.time().or(record.predicted.map(|time| time / bonus)).unwrap_or(f64::MAX)
        };
        candidates.indices(is_eligible).min_by(|&a, &b| time(a).total_cmp(&time(b)))
    };
    FirstChoice { greedy: choose(0.0), optimistic: choose(OPTIMISM) }
}
