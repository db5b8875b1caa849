//! The choices and the trials of one problem, for the application to run.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use parking_lot::Mutex;

use super::{Launch, Trial};
use crate::error::{Error, Result};
use crate::kernel::{ComputeKernel, Problem};
use crate::message::{self, KernelSelection, Standing, TrialFunding};
use crate::route::Route;
use crate::runtime::Runtime;
use crate::runtime::learning::TuningGuard;
use crate::runtime::wait::block_on;
use crate::scheduler::Event;

/// Chooses among an operation's `external` kernels, for one problem on one device.
///
/// Keep it for as long as the problem recurs. What it learns belongs to the runtime, and outlives it.
pub struct Selector {
    runtime: Runtime,
    device: String,
    route: Mutex<Arc<Route>>,
    tuning: Mutex<Option<TuningGuard>>,
}

impl Runtime {
    /// The selector for a problem whose kernels the application launches on the named device.
    pub fn selector(&self, problem: &Problem, device: &str) -> Result<Selector> {
        self.device_id(device)?;
        let route = self.external_route(problem, device)?.into();
        Ok(Selector { runtime: self.clone(), device: device.into(), route, tuning: None.into() })
    }

    /// If the operation has been replaced since the problem was made, this is for the new one.
    fn external_route(&self, problem: &Problem, device: &str) -> Result<Arc<Route>> {
        let name = problem.operation().name();
        let kernels = self.core.index.get(name)?;
        let current = if Arc::ptr_eq(&kernels.operation, problem.operation()) {
            problem.clone()
        } else {
            let values = problem.values().map(|(name, value)| (name, value.clone()));
            let remade = Problem::new(&kernels.operation, values)?;
            problem.constraints().into_iter().fold(remade, Problem::constrained)
        };
        let problem = current.launched_on(device);
        self.job(name).route(&problem, problem.scalars(), &kernels)
    }
}

impl Selector {
    /// The kernel for the next job. It never waits.
    pub fn choose(&self) -> Result<Launch> {
        Ok(Launch::new(self.runtime.core.driver.clone(), self.route()?))
    }

    /// A trial to run on the next job's data, if one is due and the budget pays for it.
    ///
    /// `is_ready` is asked about the trial's candidate. If that is not compiled yet, have it compiled
    /// in the background and return `false`. The trial is then offered again.
    pub fn trial(&self, is_ready: impl FnOnce(&ComputeKernel) -> bool) -> Option<Trial> {
        let (route, core) = (self.route().ok()?, &self.runtime.core);
        let take = |can_start: &mut dyn FnMut(&message::Trial) -> bool| {
            let own = route.take_trial(&mut *can_start);
            own.or_else(|| route.family_slot.take(&route.problem, can_start))
        };
        // It only looks at first, so that neither the application nor the scheduler is called under
        // the route's lock.
        let mut offered = None;
        take(&mut |trial| {
            offered.get_or_insert((trial.id, trial.funding, trial.candidate.kernel.clone()));
            false
        });
        let (id, funding, kernel) = offered?;
        let is_paused =
            funding != TrialFunding::Caller && core.context.paused.load(Ordering::Relaxed);
        let is_budgeted = funding == TrialFunding::Budget;
        let is_paid = |takes: bool| !is_budgeted || core.driver.trial_budget(takes);
        let has_turn = || {
            let is_on_reference = route.plan()[0].selection.chosen.standing == Standing::Reference;
            !is_budgeted || core.precedence.lock().grants(is_on_reference, Instant::now())
        };
        if is_paused || !has_turn() || !is_paid(false) || !is_ready(&kernel) || !is_paid(true) {
            return None;
        }
        let trial = take(&mut |trial| trial.id == id);
        if trial.is_none() && is_budgeted {
            core.driver.send([Event::AllowTrial]);
        }
        Some(Trial::new(trial?, core.driver.selector.clone()))
    }

    /// Which candidate serves now, why, and what else was considered.
    pub fn explain(&self) -> Result<KernelSelection> {
        block_on(self.explain_async())
    }

    /// [`Self::explain`], without blocking.
    pub async fn explain_async(&self) -> Result<KernelSelection> {
        self.runtime.explain_async(&self.route()?.problem).await
    }

    /// While it is tuning, its trials need no budget and every job is timed. Run jobs until
    /// [`KernelSelection::searching`] is false. Dropping the selector also ends that.
    pub fn set_tuning(&self, is_tuning: bool) -> Result<()> {
        let mut guard = None;
        if is_tuning {
            self.runtime.refuse_tuning_if_frozen()?;
            guard = Some(TuningGuard::begin(&self.runtime, self.route()?.tuned().problem.clone()));
        }
        *self.tuning.lock() = guard;
        Ok(())
    }

    fn route(&self) -> Result<Arc<Route>> {
        if self.runtime.core.driver.is_shut_down() {
            return Err(Error::shut_down());
        }
        let mut route = self.route.lock();
        if !route.is_current() {
            *route = self.runtime.external_route(&route.problem, &self.device)?;
        }
        Ok(route.clone())
    }
}

impl fmt::Debug for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Selector({} on {})", self.route.lock().problem, self.device)
    }
}
