//! Proofs and comparisons that run while a caller waits, outside the selector's budget.

use std::sync::Arc;

use tokio::sync::oneshot;

use super::driver::Waiter;
use super::handle::Runtime;
use crate::error::{Error, Result};
use crate::kernel::{Implementations, Problem};
use crate::mailbox::SelectorMessage;
use crate::message::{ComparisonSpec, Trial, TrialFunding};
use crate::proof::{Procedure, Progress, Verdict, Verifier};
use crate::scheduler::Event;

impl Runtime {
    /// Tries the candidates that a problem's constraints allow, until one is proven. Fails with the
    /// last one's error, or with `refusal` if there is none to try.
    pub(super) async fn prove_one(
        &self,
        problem: &Problem,
        kernels: &Arc<Implementations>,
        mut refusal: Error,
    ) -> Result<()> {
        for (comparison, scope) in self.core.context.first_proofs(problem, kernels) {
            let owned = comparison.clone();
            let proof = self.run_comparison(&comparison, move |mut verifier| async move {
                verifier.prove(&owned, scope, None).await
            });
            let (Ok(verdict) | Err(verdict)) = proof.await?;
            match self.core.context.accept(&comparison, scope, &verdict, kernels) {
                Ok(()) => return Ok(()),
                Err(error) => refusal = error,
            }
            // The selector quarantines it, so that it stops serving other shapes too.
            if let Verdict::Wrong(why) = verdict {
                self.send_to_selector(SelectorMessage::Refuted(comparison.into(), why));
            }
        }
        Err(refusal)
    }

    /// Drives a comparison to its end, by sending each of its stages to the scheduler.
    pub(super) async fn run_comparison<
        T,
        F: Future<Output = Result<T, Verdict>> + Send + 'static,
    >(
        &self,
        comparison: &ComparisonSpec,
        body: impl FnOnce(Verifier) -> F,
    ) -> Result<Result<T, Verdict>> {
        let (driver, seed) = (&self.core.driver, self.core.context.settings.seed);
        let mut procedure =
            Procedure::new(self.all_devices(), &comparison.candidate, comparison.limit, seed, body);
        let mut outcome = None;
        loop {
            let stage = match procedure.resume(outcome) {
                Progress::Ended(end) => return Ok(end),
                Progress::Stage(steps, seconds) => Trial::stage(
                    0,
                    comparison.candidate.clone(),
                    steps,
                    seconds,
                    TrialFunding::Caller,
                ),
            };
            let (permit, (reply, ended)) =
                (driver.admission.admit_async().await?, oneshot::channel());
            driver.send_admitted(permit, Event::Stage(stage.into(), Some(Waiter::Trial(reply))));
            outcome = Some(ended.await.map_err(|_| Error::shut_down())?);
        }
    }
}
