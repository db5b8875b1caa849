//! Keeps a whole replay as one graph, which the application launches by itself.
//!
//! Its launches are not ordered with the device's other work, so it shares no memory that either
//! writes: not even the error flags. Its buffers stay out of the pool until it is dropped and idle.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use kernelyard_core::error::{Error, Result};
use kernelyard_core::kernel::ComputeKernel;
use kernelyard_core::message::{Action, Order};
use kernelyard_core::shared::Launcher;
use kernelyard_shader::{EncodedRun, LaunchCache, Purpose, Run, check_flags};

use super::api::{Api, Command, Executable};
use super::batch::commands;
use super::gpu::Gpu;
use super::memory::{FLAG_BYTES, fill};
use super::share::Joined;
use super::staging::Staged;

/// Those of a device whose buffers it has yet to take back.
pub(crate) struct Captures<A: Api> {
    all: Vec<(u64, Arc<Capture<A>>, Staged<A>)>,
    /// Their ids count down, so that none is a stream's.
    last_id: u64,
}

struct Capture<A: Api> {
    /// It is dropped first, which waits for its launches.
    executable: Box<dyn Executable>,
    /// These keep its functions and its buffers alive.
    _runs: Vec<EncodedRun<Command<A>>>,
    /// The addresses of the tensors that it writes.
    written: Vec<Range<usize>>,
    /// The kernels that may set error flags. The device copies those to `reports` if one is set.
    checked: Vec<Arc<ComputeKernel>>,
    reports: Arc<A::Pinned>,
}

impl<A: Api> Default for Captures<A> {
    fn default() -> Self {
        Self { all: Vec::new(), last_id: u64::MAX }
    }
}

impl<A: Api> Gpu<A> {
    pub(crate) fn make_capture(&mut self, orders: &[Order]) -> Result<Arc<dyn Launcher>> {
        if !matches!(self.joined, Some(Joined { stream: Ok(_), .. })) {
            return Err(Error::call("it is on no stream of the application's"));
        }
        let mut reports = self.stream.stage(orders.len() * FLAG_BYTES)?;
        // SAFETY: no command has been given it yet.
        unsafe { reports.bytes() }.fill(0);
        self.captures.last_id -= 1;
        let (id, usual_flags) = (self.captures.last_id, self.memory.allocator.flags.clone());
        self.memory.borrower = Some(id);
        let outcome = self.record_all(orders, &reports.memory).map(Arc::new);
        self.memory.end_order();
        (self.memory.borrower, self.memory.allocator.flags) = (None, usual_flags);
        match outcome {
            Ok(capture) => {
                self.captures.all.push((id, capture.clone(), reports));
                Ok(capture)
            }
            Err(error) => {
                self.memory.take_back(id);
                self.stream.unstage(reports);
                Err(error)
            }
        }
    }

    /// Takes back the memory of those that the application has dropped.
    pub(crate) fn end_captures(&mut self) {
        let has_ended =
            |(_, it, _): &mut (_, Arc<Capture<A>>, _)| Arc::strong_count(it) == 1 && it.is_idle();
        for (id, capture, reports) in self.captures.all.extract_if(.., has_ended) {
            if let Err(error) = capture.take_failure() {
                tracing::warn!("an earlier call on shared memory has failed: {error}");
            }
            self.memory.take_back(id);
            self.stream.unstage(reports);
        }
    }

    fn record_all(&mut self, orders: &[Order], reports: &Arc<A::Pinned>) -> Result<Capture<A>> {
        // The device's own cache has commands that use its flags, and would not lend their buffers.
        let (mut cache, mut runs, mut checked) = (LaunchCache::default(), Vec::new(), Vec::new());
        let mut written = Vec::new();
        for order in orders {
            let Action::Run { kernel, tensors, scalars } = &order.action else {
                return Err(Error::call("an order is no run"));
            };
            if kernel.is_isolated() && kernel.problem().operation().has_indices() {
                return Err(Error::call(format!("the host checks the indices of {kernel}")));
            }
            if kernel.problem().output_bytes() == 0 {
                continue;
            }
            self.memory.allocator.flags = self.memory.temporary(FLAG_BYTES)?;
            let run = Run { kernel, tensors, scalars, purpose: Purpose::of(order) };
            let mut run = cache.encode(run, &self.kernels, &mut self.memory)?;
            if run.may_set_flags {
                let report = A::address(reports).addr() + checked.len() * FLAG_BYTES;
                run.before.insert(0, fill(self.memory.allocator.error_flags(), 0));
                run.after.extend(self.spoilers(order, report)?);
                checked.push(kernel.clone());
            }
            for (arg, operand) in kernel.problem().operation().tensors().iter().zip(tensors) {
                if arg.access.writes() {
                    let start = self.api.interop()?.address_of(&*self.memory.tensor(operand)?);
                    written.push(start..start + operand.host.len());
                }
            }
            self.memory.end_order();
            runs.push(run);
        }
        // SAFETY: as in `send`, since these are the commands of runs. The capture holds all their memory
        // but the application's, which whoever launches it vouches for.
        let executable = unsafe {
            self.api.interop()?.instantiate(&Vec::from_iter(runs.iter().flat_map(commands)))
        }?;
        Ok(Capture { executable, _runs: runs, written, checked, reports: reports.clone() })
    }
}

impl<A: Api> Launcher for Capture<A> {
    fn launch(&self, stream: usize) -> Result<()> {
        // SAFETY: the caller vouches for the stream.
        unsafe { self.executable.launch(stream) }
    }

    fn writes(&self, address: usize) -> bool {
        self.written.iter().any(|it| it.contains(&address))
    }

    fn is_idle(&self) -> bool {
        self.executable.is_idle()
    }

    fn take_failure(&self) -> Result<()> {
        // One bad call may fail several jobs, and must raise only once.
        self.take_reports().inspect_err(|_| {
            self.executable.wait();
            let _ = self.take_reports();
        })
    }
}

impl<A: Api> Capture<A> {
    /// Clears them all, and returns the first.
    fn take_reports(&self) -> Result<()> {
        let words = A::address(&self.reports).cast::<u64>();
        let results = self.checked.iter().enumerate().map(|(index, kernel)| {
            // SAFETY: the memory starts a page and has two words for each, which the host reaches only
            // as atomics. The device writes the first one last.
            let [cause, detail] =
                [0, 1].map(|word| unsafe { AtomicU64::from_ptr(words.add(2 * index + word)) });
            let [a, b] = [cause.swap(0, Ordering::Acquire), detail.load(Ordering::Relaxed)];
            check_flags([a, a >> 32, b, b >> 32].map(|word| word as u32), kernel)
        });
        results.fold(Ok(()), Result::and)
    }
}
