//! Shared memory on a simulated card, whose stream the test can hold up.

use std::sync::atomic::AtomicU32;

use super::*;
use crate::device::{ActorLoop, Reopener};
use crate::host::{Bytes, HostBuffer};
use crate::kernel::DeviceInfo;
use crate::message::Done;
use crate::{DType, Error, Job, MemoryLocation, Mode, SharedMemory, Tensor};

#[derive(Default)]
struct Card {
    /// While this is set, no order ends.
    is_held: AtomicBool,
    is_lost: AtomicBool,
    out_of_memory_runs: AtomicU32,
    /// The stream of each order that has used shared memory. `None` is the device's own.
    streams: Mutex<Vec<Option<usize>>>,
}

struct Streaming {
    sim: Sim,
    card: Arc<Card>,
    joined: Option<usize>,
    finished: Vec<Done>,
}

impl Device for Streaming {
    fn info(&self) -> &DeviceInfo {
        self.sim.info()
    }

    fn host(mut self: Box<Self>, actor: ActorLoop) -> Result<()> {
        (actor.run)(&mut *self)
    }

    fn reopener(&self) -> Reopener {
        let (name, card) = (self.info().name.clone(), self.card.clone());
        Arc::new(move || Ok(gpu(&name, &card)))
    }

    fn start(&mut self, order: Order) -> Result<Option<Done>> {
        let operands = match &order.action {
            Action::Run { tensors, .. } => &tensors[..],
            Action::Copy { from, .. } => std::slice::from_ref(from),
            _ => &[],
        };
        let is_shared = operands.iter().any(|it| it.host.gpu_region().is_some());
        self.finished.extend(self.sim.start(order)?);
        if is_shared {
            self.card.streams.lock().push(self.joined);
        }
        Ok(None)
    }

    fn join_stream(&mut self, handle: usize) {
        self.joined = Some(handle);
    }

    fn leave_stream(&mut self, release: &dyn Fn(bool)) -> Result<()> {
        self.joined = None;
        release(true);
        Ok(())
    }

    fn poll(&mut self) -> Result<Vec<Done>> {
        if self.card.is_lost.swap(false, Ordering::Relaxed) {
            return Err(Error::device("the driver is gone"));
        }
        let is_held = self.card.is_held.load(Ordering::Relaxed);
        Ok(if is_held { Vec::new() } else { std::mem::take(&mut self.finished) })
    }
}

fn gpu(name: &str, card: &Arc<Card>) -> Box<dyn Device> {
    let own = card.clone();
    let sim = Sim::new(name, DeviceKind::DiscreteGpu, move |order, _| {
        let fewer = |left: u32| left.checked_sub(1);
        let runs = &own.out_of_memory_runs;
        match parameters(order) {
            Some(_) if runs.fetch_update(Ordering::Relaxed, Ordering::Relaxed, fewer).is_ok() => {
                Err(Error::out_of_memory("no room"))
            }
            // Long enough that two fill the scheduler's window.
            found => Ok(MICROSECOND * found.map_or(1, |[x, y]| 20 * bowl(x, y)) as u32),
        }
    });
    Box::new(Streaming { sim, card: card.clone(), joined: None, finished: Vec::new() })
}

/// Its CPU is far faster than its card.
fn start_with_card(builder: RuntimeBuilder) -> (Runtime, Arc<Card>) {
    let card = Arc::default();
    let cpu = device("cpu", DeviceKind::Cpu, |_, _| 1);
    (start(builder, vec![cpu, gpu("cuda0", &card), gpu("cuda1", &Arc::default())]), card)
}

/// Four floats on a card, and a tensor of them. Each is at another address.
fn import(rt: &Runtime, card: usize, stream: usize, value: f32) -> (HostBuffer, Tensor) {
    static LAST: AtomicU32 = AtomicU32::new(1);

    let buffer = HostBuffer::from(Bytes::copied(bytemuck::bytes_of(&[value; 4])).unwrap());
    let address = 256 * LAST.fetch_add(1, Ordering::Relaxed) as usize;
    let mut memory =
        SharedMemory::new(MemoryLocation::Cuda { card, stream }, address, DType::F32, [4]);
    memory.owner = Box::new(buffer.clone());
    // SAFETY: a simulated card uses the owner's bytes, and neither the address nor the stream.
    (buffer, unsafe { rt.import(memory) }.unwrap())
}

fn first(buffer: &HostBuffer) -> f32 {
    bytemuck::cast_slice(&buffer.load().unwrap())[0]
}

fn double(rt: &Runtime, x: &Tensor, out: &Tensor) -> Result<Job> {
    let job = rt.job("double").arg("x", x).arg("out", out).submit()?;
    job.enqueued().map(|()| job)
}

#[test]
fn calls_wait_for_no_busy_stream_and_the_watchdog_blames_none_of_them() {
    let (rt, card) = start_with_card(builder().mode(Mode::Frozen));
    let ((buffer, x), (_, out)) = (import(&rt, 0, 70, 1.0), import(&rt, 0, 70, 0.0));
    (0..5).for_each(|_| _ = double(&rt, &x, &out).unwrap().wait().unwrap());
    card.is_held.store(true, Ordering::Relaxed);
    let jobs = Vec::from_iter((0..50).map(|_| double(&rt, &x, &x).unwrap()));
    assert_eq!(first(&buffer), 2f32.powi(50));
    assert!(jobs[0].wait_timeout(Duration::ZERO).unwrap().is_none());
    assert!(rt.core.driver.readings().1.iter().all(|device| device.owed.is_none()));
    card.is_held.store(false, Ordering::Relaxed);
    assert!(jobs.iter().all(|job| job.wait().unwrap().selection().chosen.device == "cuda0"));
}

#[test]
fn trials_and_audits_read_shared_memory_only_on_the_callers_stream() {
    let card = Arc::default();
    let rt = start(builder().budget(1.0), vec![gpu("cuda0", &card)]);
    let ((input, x), (output, out)) = (import(&rt, 0, 70, 0.0), import(&rt, 0, 70, 0.0));
    let (started, mut calls) = (Instant::now(), 0);
    while rt.statistics().unwrap().audits < 2 || rt.statistics().unwrap().switches == 0 {
        calls += 1;
        let value = calls as f32 + 0.5;
        input.change(|bytes| bytemuck::cast_slice_mut(bytes).fill(value)).unwrap();
        double(&rt, &x, &out).unwrap();
        assert_eq!(first(&output), 2.0 * value);
        assert!(started.elapsed() < Duration::from_secs(120));
    }
    let streams = card.streams.lock();
    assert!(streams.len() > calls && streams.iter().all(|&stream| stream == Some(70)));
    assert!(rt.quarantines().iter().all(|it| it.candidate.contains("X=19")));
}

#[test]
fn a_job_that_found_no_memory_runs_again_and_one_that_was_lost_does_not() {
    let (rt, card) = start_with_card(builder().mode(Mode::Frozen));
    let (buffer, x) = import(&rt, 0, 0, 1.0);
    card.out_of_memory_runs.store(1, Ordering::Relaxed);
    double(&rt, &x, &x).unwrap().wait().unwrap();
    assert_eq!(first(&buffer), 2.0);

    card.is_held.store(true, Ordering::Relaxed);
    double(&rt, &x, &x).unwrap();
    card.is_lost.store(true, Ordering::Relaxed);
    let started = Instant::now();
    while rt.core.driver.readings().0 > 0 {
        assert!(started.elapsed() < Duration::from_secs(120));
    }
    card.is_held.store(false, Ordering::Relaxed);
    assert_eq!(
        double(&rt, &x, &x).unwrap_err().to_string(),
        "an earlier call on shared memory has failed: cuda0 is lost: the driver is gone"
    );
    double(&rt, &x, &x).unwrap();
    assert_eq!(first(&buffer), 8.0);
}

#[test]
fn shared_memory_is_never_evicted_and_never_moves() {
    let (rt, _) = start_with_card(builder().mode(Mode::Frozen).memory_limit(48));
    let (_, x) = import(&rt, 0, 0, 1.0);
    let lent = rt.job("double").arg("x", &x).call().unwrap().tensor("out").unwrap();
    assert_eq!(lent.location(), MemoryLocation::Cuda { card: 0, stream: 0 });
    // SAFETY: a simulated card does not use the stream.
    unsafe { lent.export(lent.location()) }.unwrap();
    lent.unpin();
    let others = [(); 5].map(|()| rt.zeros::<f32>([4]).unwrap());
    others.iter().for_each(|out| _ = double(&rt, &x, out).unwrap().wait().unwrap());
    assert_eq!(rt.memory_use("cuda0").unwrap().evictions, 3);
    double(&rt, &lent, &others[4]).unwrap();
    assert_eq!(others[4].read::<f32>().unwrap(), [4.0; 4]);

    assert!(lent.pin_to("cuda0").is_ok() && lent.pin_to("cpu").is_err());
    // SAFETY: it is refused.
    let moved = unsafe { lent.export(MemoryLocation::Host) }.unwrap_err();
    assert_eq!(moved.to_string(), "the tensor is shared on cuda0, and cannot move");
}

#[test]
fn a_call_goes_on_one_stream_of_one_card() {
    let (rt, card) = start_with_card(builder().mode(Mode::Frozen));
    let [x, other_stream, other_card] =
        [(0, 16), (0, 32), (1, 16)].map(|(card, stream)| import(&rt, card, stream, 1.0).1);
    let refusal = |out| double(&rt, &x, out).unwrap_err().to_string();
    assert_eq!(refusal(&other_stream), "its tensors are shared on two streams, 0x10 and 0x20");
    assert_eq!(refusal(&other_card), "it has shared memory on cuda0 and on cuda1");

    // SAFETY: a simulated card does not use the stream.
    unsafe { rt.follow_streams(|card| Ok(100 + card)) }.unwrap();
    double(&rt, &x, &other_stream).unwrap();
    assert_eq!(*card.streams.lock(), [Some(100)]);
}

#[test]
fn a_job_that_must_wait_holds_up_other_streams_only_if_they_are_not_followed() {
    for is_followed in [false, true] {
        let [card, other] = [(); 2].map(|()| Arc::<Card>::default());
        let devices = vec![gpu("cuda0", &card), gpu("cuda1", &other)];
        let (rt, stream) =
            (start(builder().mode(Mode::Frozen), devices), Arc::new(AtomicU32::new(16)));
        if is_followed {
            let stream = stream.clone();
            // SAFETY: a simulated card does not use the stream.
            unsafe { rt.follow_streams(move |_| Ok(stream.load(Ordering::Relaxed) as usize)) }
                .unwrap();
        }
        let [(held, out), (behind, same), (beside, apart)] =
            [16, 16, 32].map(|stream| import(&rt, 0, stream, 1.0));
        let (x, late) = (rt.tensor([4], &[3.0f32; 4]).unwrap(), rt.zeros::<f32>([4]).unwrap());
        late.pin_to("cuda1").unwrap();
        other.is_held.store(true, Ordering::Relaxed);
        let submit = |x, out| rt.job("double").arg("x", x).arg("out", out).submit().unwrap();
        let mut jobs = vec![submit(&x, &late), submit(&late, &out), submit(&same, &same)];
        stream.store(32, Ordering::Relaxed);
        jobs.push(submit(&apart, &apart));

        let patience = Duration::from_millis(if is_followed { 120_000 } else { 50 });
        assert_eq!(jobs[3].wait_timeout(patience).unwrap().is_some(), is_followed);
        assert_eq!(first(&behind), 1.0);
        other.is_held.store(false, Ordering::Relaxed);
        jobs.iter().for_each(|job| _ = job.wait().unwrap());
        assert_eq!([held, behind, beside].map(|it| first(&it)), [12.0, 2.0, 2.0]);
    }
}
