//! Runs an `async` function as a coroutine, with no executor.
//!
//! The function only ever waits for a stage of runs. Whoever owns the procedure has those runs
//! made, and then resumes it with their outcome.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;

use super::verdict::OrVerdict;
use super::verifier::{Exchange, Verifier};
use crate::kernel::DeviceInfo;
use crate::message::{KernelOnDevice, Step, TrialOutcome};

/// It ends with a `T`, or early with a verdict.
pub struct Procedure<T> {
    future: Pin<Box<dyn Future<Output = OrVerdict<T>> + Send>>,
    exchange: Arc<Mutex<Exchange>>,
}

pub enum Progress<T> {
    /// It needs these runs, which should take this many seconds.
    Stage(Vec<Step>, f64),
    Ended(OrVerdict<T>),
}

impl<T> Procedure<T> {
    /// `limit` is the seconds that one run may take.
    pub fn new<F: Future<Output = OrVerdict<T>> + Send + 'static>(
        devices: &[DeviceInfo],
        candidate: &KernelOnDevice,
        limit: f64,
        seed: u64,
        body: impl FnOnce(Verifier) -> F,
    ) -> Self {
        let exchange = Arc::<Mutex<Exchange>>::default();
        let verifier = Verifier::new(devices, candidate, limit, seed, exchange.clone());
        Self { future: Box::pin(body(verifier)), exchange }
    }

    /// Continues until it needs runs or ends. Every call but the first gives the last stage's
    /// outcome.
    pub fn resume(&mut self, outcome: Option<TrialOutcome>) -> Progress<T> {
        self.exchange.lock().outcome = outcome;
        match self.future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(end) => Progress::Ended(end),
            Poll::Pending => {
                let (steps, seconds) = self.exchange.lock().request.take().unwrap_or_default();
                Progress::Stage(steps, seconds)
            }
        }
    }
}
