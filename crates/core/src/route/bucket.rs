//! Lets the jobs of many problems share the route of one, their [bucket](Problem::bucket).
//!
//! Such a job has a route of its own that the selector never sees. Its plan and its trials are the
//! bucket's, resized, and its times count as the bucket's.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use super::{Choice, Plan, Route};
use crate::kernel::Problem;
use crate::message::Trial;

/// What a route keeps in order to serve as a bucket.
#[derive(Default)]
pub(super) struct Sharing {
    /// Whether one of its kernels could not be resized for a job. Each problem then gets its own
    /// plan, since the bucket's choices do not hold for them all.
    is_closed: AtomicBool,
    /// A plan, and its latest resized copy. Each layer of a model asks for the same one.
    latest: Mutex<Option<[Plan; 2]>>,
}

/// The bucket that a route follows.
pub(super) struct Bucket {
    pub route: Arc<Route>,
    /// The plan of the bucket that the follower's own was made from.
    seen: Mutex<Plan>,
}

impl Route {
    /// A route that follows this one, for a problem in its bucket.
    pub fn share(self: &Arc<Self>, problem: &Problem) -> Option<Self> {
        if self.is_closed() {
            return None;
        }
        let seen = self.plan();
        let route =
            Self::new(problem.clone(), self.resize(&seen, problem)?, self.family_slot.clone());
        Some(Self { bucket: Some(Bucket { route: self.clone(), seen: seen.into() }), ..route })
    }

    pub fn is_closed(&self) -> bool {
        self.sharing.is_closed.load(Ordering::Relaxed)
    }

    /// The route that the selector knows: its bucket's, or else itself.
    pub fn tuned(&self) -> &Self {
        self.bucket.as_ref().map_or(self, |bucket| &bucket.route)
    }

    /// Takes over its bucket's latest plan. If that does not fit, jobs that are already queued keep
    /// the plan that they have.
    pub(super) fn follow(&self, bucket: &Bucket) {
        let (mut seen, latest) = (bucket.seen.lock(), bucket.route.plan());
        if !Arc::ptr_eq(&seen, &latest) {
            if let Some(plan) = bucket.route.resize(&latest, &self.problem) {
                self.publish(plan);
            }
            *seen = latest;
        }
    }

    /// Takes the trial that is waiting for its next job, unless `can_start` refuses it.
    pub fn take_trial(&self, can_start: impl FnOnce(&Trial) -> bool) -> Option<Trial> {
        let mut offered = self.tuned().trial();
        if !can_start(offered.as_ref()?) {
            return None;
        }
        if self.bucket.is_none() {
            return offered.take();
        }
        let trial = self.family_slot.take_resized(&mut offered, &self.problem);
        if trial.is_none() {
            self.tuned().close();
        }
        trial
    }

    fn resize(&self, plan: &Plan, problem: &Problem) -> Option<Plan> {
        if let Some([source, resized]) = &*self.sharing.latest.lock()
            && Arc::ptr_eq(source, plan)
            && resized[0].kernel.problem() == problem
        {
            return Some(resized.clone());
        }
        let resize = |choice: &Choice| {
            if !choice.serves_any_shape {
                return None;
            }
            let kernel =
                choice.kernel.resized(problem, &self.family_slot.devices[choice.device.0])?;
            let tuned_kernel = Some(choice.kernel.clone());
            Some(Choice { kernel: kernel.into(), tuned_kernel, ..choice.clone() })
        };
        let resized: Option<Plan> = plan.iter().map(resize).collect();
        match &resized {
            Some(resized) => *self.sharing.latest.lock() = Some([plan.clone(), resized.clone()]),
            None => self.close(),
        }
        resized
    }

    fn close(&self) {
        self.sharing.is_closed.store(true, Ordering::Relaxed);
    }
}
