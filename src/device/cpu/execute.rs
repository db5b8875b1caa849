//! One order, on the host's copies of its tensors.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use crate::error::{Error, Result, panic_message};
use crate::host::{ALIGNMENT, Bytes, HostBuffer};
use crate::kernel::data::poison;
use crate::kernel::{ComputeKernel, Slot, Value};
use crate::message::{Action, Done, Operand, Order};

/// An order that did not run `alone` gives no time of its kernel.
pub(super) fn finish(order: &Order, alone: bool) -> Done {
    let started = order.timed.then(Instant::now);
    let outcome = execute(&order.action, order.timed && alone);
    let device_time = outcome.as_ref().ok().copied().filter(|time| !time.is_zero());
    let host_time = started.map_or(Duration::ZERO, |started| {
        started.elapsed().saturating_sub(device_time.unwrap_or_default())
    });
    Done { task: order.task, result: outcome.map(drop), device_time, host_time, started }
}

/// Carries out an action, and if it is `timed` returns the time in its kernel.
pub(in crate::device) fn execute(action: &Action, timed: bool) -> Result<Duration> {
    match action {
        Action::Run { kernel, tensors, scalars } => return run(kernel, tensors, scalars, timed),
        Action::Copy { from, to: Operand { host: to, .. } } | Action::Download { from, to } => {
            to.store(copy(from)?)
        }
        Action::Poison(tensor) => tensor.host.change(poison)?,
        Action::Upload { from, to } => paste(from, to)?,
        Action::Skip => {}
    }
    Ok(Duration::ZERO)
}

fn copy(from: &Operand) -> Result<Bytes> {
    Bytes::copied(&from.host.load()?[from.part.range()])
}

fn paste(from: &HostBuffer, to: &Operand) -> Result<()> {
    if to.is_whole() {
        to.host.share(from);
        return Ok(());
    }
    let values = from.load()?;
    to.host.change(|bytes| bytes[to.part.range()].copy_from_slice(&values))
}

/// An argument while its kernel runs.
struct Held {
    bytes: Arc<Bytes>,
    range: Range<usize>,
    /// Whether `bytes` is a copy of the argument alone.
    is_staged: bool,
}

fn run(
    kernel: &ComputeKernel,
    tensors: &[Operand],
    scalars: &[Value],
    timed: bool,
) -> Result<Duration> {
    if kernel.problem().output_bytes() == 0 {
        return Ok(Duration::ZERO);
    }
    for (position, limit) in kernel.problem().index_limits()? {
        let (Operand { part, host }, word) =
            (&tensors[position], |it: &[u8; 4]| u32::from_ne_bytes(*it));
        let largest = host.load()?[part.range()].as_chunks().0.iter().map(word).max();
        if let Some(stray) = largest.filter(|&it| it >= limit) {
            return Err(kernel.problem().stray_index(position, stray));
        }
    }
    let args = kernel.problem().operation().tensors();
    let writes = |position: usize| args[position].access.writes();
    // Copies come first: the tensor is out of its buffer once its first writer has it.
    let mut staged = SmallVec::<[_; 4]>::new();
    for (position, operand) in tensors.iter().enumerate() {
        let writer = (0..tensors.len())
            .find(|&other| writes(other) && tensors[other].part.tensor == operand.part.tensor);
        // A proof runs only aligned tensors, so a kernel that needs one gets no others.
        let is_askew = !operand.part.start.is_multiple_of(ALIGNMENT) && !kernel.is_vouched_for();
        let is_staged = is_askew || writer.is_some_and(|writer| writer != position);
        staged.push(is_staged.then(|| copy(operand)).transpose()?);
    }
    let mut held = SmallVec::<[Held; 4]>::new();
    for (position, (Operand { part, host }, staged)) in tensors.iter().zip(staged).enumerate() {
        held.push(match staged {
            Some(bytes) => Held { bytes: bytes.into(), range: 0..part.len, is_staged: true },
            None => {
                let bytes = if writes(position) { host.take()? } else { host.load()? };
                Held { bytes, range: part.range(), is_staged: false }
            }
        });
    }
    let slots =
        held.iter_mut().enumerate().map(|(position, Held { bytes, range, .. })| {
            match writes(position) {
                true => Slot::Output(Arc::get_mut(bytes).map(|bytes| &mut bytes[range.clone()])),
                false => Slot::Input(&bytes[range.clone()]),
            }
        });

    let started = timed.then(Instant::now);
    let result = catch_unwind(AssertUnwindSafe(|| kernel.call(slots.collect(), scalars)))
        .unwrap_or_else(|panic| {
            Err(Error::kernel(format!("panicked: {}", panic_message(&*panic))))
        });
    let time = started.map_or(Duration::ZERO, |started| started.elapsed());

    for (_, (Held { bytes, is_staged, .. }, to)) in
        held.into_iter().zip(tensors).enumerate().filter(|&(position, _)| writes(position))
    {
        match is_staged {
            true => to.host.change(|whole| whole[to.part.range()].copy_from_slice(&bytes))?,
            false => to.host.store(bytes),
        }
    }
    result.map(|()| time).map_err(|error| error.at(kernel))
}
