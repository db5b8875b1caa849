//! What the learner asks its owner to do.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use crate::kernel::Problem;
use crate::message::{DeviceId, Drift, Trial};
use crate::route::{Route, Routes, VariantUsage};
use crate::selector::proving::TrialResult;

pub enum Effect {
    // For the routes. See `Effect::apply`.
    /// Make this route's plan the problem's.
    Publish(Arc<Route>),
    /// Offer this trial to its problem's next job.
    OfferTrial(Trial),
    /// Take back the trial on offer.
    WithdrawTrial(Problem),
    /// Time all of this many next jobs.
    TimeNext(Problem, u32),
    /// Retire the problem's route.
    Forget(Problem),

    // For the scheduler.
    /// Let one trial start that the budget pays for.
    AllowTrial,
    /// Stop or resume compiling for the trials that the budget pays for.
    HoldCompiles(bool),
    /// Run this stage of a trial that is under way.
    RunStage(Trial),

    // For the log and the metrics.
    TrialEnded(Box<TrialResult>),
    Switched(Problem, DeviceId),
    Drifted(DeviceId, Drift),
    Quarantined(DeviceId, Arc<VariantUsage>),
    Warn(String),
}

impl Effect {
    /// Carries out an effect that is for the routes. Any other is returned.
    pub fn apply(self, routes: &Routes) -> Option<Self> {
        let offer = |problem: &Problem, trial| {
            routes.get(problem).map(|route| std::mem::replace(&mut *route.trial(), trial))
        };
        match self {
            // The route may be missing: jobs in flight can bring back a problem that was forgotten.
            Self::Publish(route) => {
                let plan = route.plan();
                routes.entry(route.problem.clone()).or_insert(route).publish(plan);
            }
            Self::OfferTrial(trial) => _ = offer(&trial.problem.clone(), Some(trial)),
            Self::WithdrawTrial(problem) => _ = offer(&problem, None),
            Self::TimeNext(problem, jobs) => {
                if let Some(route) = routes.get(&problem) {
                    route.time_next(jobs);
                }
            }
            Self::Forget(problem) => {
                if let Some((_, route)) = routes.remove(&problem) {
                    route.is_retired.store(true, Ordering::Relaxed);
                }
            }
            other => return Some(other),
        }
        None
    }
}
