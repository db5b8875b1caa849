//! Tensors in the application's own memory. Every device serves them: the CPU in place, and a GPU on
//! copies. On a CUDA device, the same cases also run in the card's memory.

use std::sync::Arc;

use kernelyard::{DType, ErrorKind, MemoryLocation, Mode, Result, Runtime, SharedMemory, Tensor};
use libloading::Library;

use crate::support::{all_devices, assert_has, frozen, message, on, signed, until};

/// Floats that the application owns, on the host or on a card.
struct Floats {
    location: MemoryLocation,
    address: usize,
    len: usize,
    cuda: Option<Cuda>,
}

/// The few functions of the driver that an application needs, with a stream of its own.
struct Cuda(Library);

impl Cuda {
    /// Every argument of these functions is passed as an integer.
    fn call(&self, name: &str, arguments: &[usize]) {
        type Function = unsafe extern "C" fn(usize, usize, usize, usize) -> i32;
        let at = |index: usize| arguments.get(index).copied().unwrap_or(0);
        // SAFETY: the callers pass what the function takes, and it ignores any more.
        let status =
            unsafe { self.0.get::<Function>(name.as_bytes()).unwrap()(at(0), at(1), at(2), at(3)) };
        assert_eq!(status, 0, "{name}");
    }

    /// Calls a function whose first argument gets its result.
    fn make(&self, name: &str, argument: usize) -> usize {
        let mut made = 0usize;
        self.call(name, &[(&raw mut made).expose_provenance(), argument]);
        made
    }
}

impl Floats {
    fn new(card: Option<usize>, values: &[f32]) -> Self {
        let (location, address, cuda) = match card {
            None => (
                MemoryLocation::Host,
                values.to_vec().leak().as_mut_ptr().expose_provenance(),
                None,
            ),
            Some(card) => {
                // SAFETY: the runtime has loaded it already.
                let cuda = Cuda(unsafe { Library::new("libcuda.so.1") }.unwrap());
                cuda.call("cuCtxSetCurrent", &[cuda.make("cuDevicePrimaryCtxRetain", card)]);
                let stream = cuda.make("cuStreamCreate", 1);
                let address = cuda.make("cuMemAlloc_v2", size_of_val(values));
                (MemoryLocation::Cuda { card, stream }, address, Some(cuda))
            }
        };
        let floats = Self { location, address, len: values.len(), cuda };
        floats.set(values);
        floats
    }

    /// Overwrites its first floats, in its stream's order.
    fn set(&self, values: &[f32]) {
        let (from, bytes) = (values.as_ptr().expose_provenance(), size_of_val(values));
        match (&self.cuda, self.location) {
            (Some(cuda), MemoryLocation::Cuda { stream, .. }) => {
                cuda.call("cuMemcpyHtoDAsync_v2", &[self.address, from, bytes, stream])
            }
            // SAFETY: they fit, and no job is using the memory.
            _ => unsafe { self.pointer().copy_from(values.as_ptr(), values.len()) },
        }
    }

    fn get(&self) -> Vec<f32> {
        self.read(self.address, self.len)
    }

    /// Floats in the same location, in its stream's order.
    fn read(&self, address: usize, len: usize) -> Vec<f32> {
        let mut values = vec![0.0f32; len];
        match (&self.cuda, self.location) {
            (Some(cuda), MemoryLocation::Cuda { stream, .. }) => {
                let to = values.as_mut_ptr().expose_provenance();
                cuda.call("cuMemcpyDtoHAsync_v2", &[to, address, 4 * len, stream]);
                cuda.call("cuStreamSynchronize", &[stream]);
            }
            // SAFETY: the caller names floats that no job is writing.
            _ => unsafe {
                values.as_mut_ptr().copy_from(std::ptr::with_exposed_provenance(address), len)
            },
        }
        values
    }

    fn pointer(&self) -> *mut f32 {
        std::ptr::with_exposed_provenance_mut(self.address)
    }

    fn memory(&self, first: usize, shape: &[usize], strides: &[isize]) -> SharedMemory {
        let mut memory =
            SharedMemory::new(self.location, self.address + 4 * first, DType::F32, shape);
        memory.strides = Some(strides.into());
        memory
    }

    fn import(&self, rt: &Runtime, first: usize, shape: &[usize], strides: &[isize]) -> Tensor {
        import(rt, self.memory(first, shape, strides)).unwrap()
    }
}

fn import(rt: &Runtime, memory: SharedMemory) -> Result<Tensor> {
    // SAFETY: these tests never free their memory or their streams, and wait before they touch it.
    unsafe { rt.import(memory) }
}

/// A runtime for each device, with each card whose memory it can share. `None` is the host.
fn each_place(start: impl Fn(&str) -> Runtime, test: impl Fn(&Runtime, Option<usize>)) {
    for device in all_devices() {
        let rt = start(device);
        test(&rt, None);
        if let Some(card) = device.strip_prefix("cuda") {
            test(&rt, Some(card.parse().unwrap()));
        }
    }
}

fn add(rt: &Runtime, a: &Tensor, b: &Tensor, out: &Tensor) -> Result<()> {
    rt.job("add").arg("a", a).arg("b", b).arg("out", out).submit()?.enqueued()
}

#[test]
fn a_job_sees_each_change_of_its_inputs_and_touches_only_its_outputs_elements() {
    // The first float, and the strides, of each of three views of the shape [3, 5].
    let layouts: [[(usize, [isize; 2]); 3]; 3] = [
        [(0, [5, 1]), (17, [5, 1]), (65, [5, 1])],
        [(1, [1, 3]), (20, [0, 1]), (64, [7, 1])],
        [(14, [-5, -1]), (16, [1, 1]), (99, [-2, -7])],
    ];
    each_place(frozen, |rt, card| {
        let floats = Floats::new(card, &[0.0; 128]);
        for views in layouts {
            let [a, b, out] =
                views.map(|(first, strides)| floats.import(rt, first, &[3, 5], &strides));
            for seed in 0..2 {
                let mut expected = signed(128, seed);
                floats.set(&expected);
                add(rt, &a, &b, &out).unwrap();
                for (row, col) in (0..15).map(|index| (index / 5, index % 5)) {
                    let [a, b, out] =
                        views.map(|(first, [r, c])| first.wrapping_add_signed(row * r + col * c));
                    expected[out] = expected[a] + expected[b];
                }
                assert_eq!(floats.get(), expected, "{rt:?} {card:?} {views:?}");
            }
        }
    });
}

#[test]
fn imports_that_overlap_are_read_as_they_were_and_their_jobs_keep_their_order() {
    each_place(frozen, |rt, card| {
        let mut expected = signed(1100, 3);
        let floats = Floats::new(card, &expected);
        let mut jobs = Vec::new();
        for [a, b, out] in [[0, 0, 0], [0, 50, 1], [100, 0, 40], [7, 64, 64]].repeat(5) {
            let sums = Vec::from_iter((0..1000).map(|at| expected[a + at] + expected[b + at]));
            expected[out..out + 1000].copy_from_slice(&sums);
            let [a, b, out] = [a, b, out].map(|first| floats.import(rt, first, &[1000], &[1]));
            jobs.push(rt.job("add").arg("a", &a).arg("b", &b).arg("out", &out).submit().unwrap());
        }
        jobs.iter().for_each(|job| job.enqueued().unwrap());
        assert_eq!(floats.get(), expected, "{rt:?} {card:?}");
    });
}

#[test]
fn an_exported_tensor_is_the_same_memory_and_outlives_its_runtime() {
    for device in all_devices() {
        let rt = frozen(device);
        let mut floats =
            Floats::new(device.strip_prefix("cuda").map(|it| it.parse().unwrap()), &[0.0]);
        let x = rt.tensor([2, 3], &[1.0f32, -2.0, 3.0, 4.0, -5.0, 6.0]).unwrap();
        let y = rt.job("relu").arg("x", &x).call().unwrap().tensor("out").unwrap();
        // SAFETY: the stream is never destroyed, and the test waits before it touches the memory.
        let memory = unsafe { y.slice(1, 1..).unwrap().export(floats.location) }.unwrap();
        assert_eq!(
            (&memory.shape[..], memory.strides.as_deref()),
            (&[2, 2][..], Some(&[3, 1][..]))
        );
        assert!(y.is_shared() && y.location() == floats.location);
        assert_eq!(floats.read(memory.address, 5), [0.0, 3.0, 4.0, 0.0, 6.0]);

        (floats.address, floats.len) = (memory.address, 5);
        floats.set(&[10.0]);
        add(&rt, &y, &x, &y).unwrap();
        assert_eq!(y.read::<f32>().unwrap(), [2.0, 8.0, 6.0, 8.0, -5.0, 12.0]);
        y.rows(1..).unwrap().write(&[7.0f32; 3]).unwrap();
        rt.shutdown().unwrap();
        drop((x, y, rt));
        assert_eq!(floats.get(), [8.0, 6.0, 7.0, 7.0, 7.0], "{device}");
    }
}

#[test]
fn the_owner_lives_until_the_last_job_has_ended_and_no_longer() {
    each_place(frozen, |rt, card| {
        let (floats, owner) = (Floats::new(card, &signed(64, 1)), Arc::new(()));
        let mut memory = floats.memory(0, &[64], &[1]);
        memory.owner = Box::new(owner.clone());
        let x = import(rt, memory).unwrap();
        let prepared = rt.job("relu").arg("x", &x).arg("out", &x).prepare().unwrap();
        drop(x);
        let job = prepared.submit().unwrap();
        assert_eq!(Arc::strong_count(&owner), 2);
        drop(prepared);
        until("the owner is dropped", || Arc::strong_count(&owner) == 1);
        job.enqueued().unwrap();
        assert!(floats.get().iter().all(|&it| it >= 0.0));
    });
}

#[test]
fn graphs_read_and_write_shared_inputs_and_captured_memory() {
    each_place(frozen, |rt, card| {
        let floats = Floats::new(card, &[0.0; 32]);
        let view = |first| floats.import(rt, first, &[8], &[1]);
        let recording = rt.record("accumulate").unwrap();
        let [x, out] = ["x", "out"].map(|name| recording.tensor(name, &view(0)).unwrap());
        // Each use of the state is another import of it.
        rt.job("add").arg("a", &view(24)).arg("b", &x).arg("out", &view(24)).submit().unwrap();
        rt.job("mul_scalar").arg("a", &view(24)).arg("b", 2).arg("out", &out).submit().unwrap();
        let sum = rt.job("add").arg("a", &x).arg("b", &out).call().unwrap().tensor("out").unwrap();
        let graph = recording.finish(&[("sum", &sum)]).unwrap();

        for (seed, [x, out]) in (0..).zip([[0, 8], [8, 8], [0, 3], [24, 0]]) {
            let mut expected = signed(32, seed);
            floats.set(&expected);
            let (given_x, given_out) = (view(x), view(out));
            let outputs = graph.replay().arg("x", &given_x).arg("out", &given_out).call().unwrap();
            outputs.job().enqueued().unwrap();
            (0..8).for_each(|at| expected[24 + at] += expected[x + at]);
            (0..8).for_each(|at| expected[out + at] = 2.0 * expected[24 + at]);
            assert_eq!(floats.get(), expected, "{rt:?} {card:?} {x} {out}");
            let sum = outputs.tensor("sum").unwrap();
            assert_eq!(sum.location() == MemoryLocation::Host, card.is_none());
            let sums = Vec::from_iter((0..8).map(|at| expected[x + at] + expected[out + at]));
            assert_eq!(sum.read::<f32>().unwrap(), sums);
        }
        let (partly, apart) = (view(20), view(0));
        let refused = graph.replay().arg("x", &partly).arg("out", &apart).call();
        assert_has(&message(refused), &["accumulate", "overlaps a captured tensor"]);
        let mut memory = floats.memory(8, &[8], &[1]);
        memory.is_read_only = true;
        let frozen = import(rt, memory).unwrap();
        let refused = graph.replay().arg("x", &apart).arg("out", &frozen).call();
        assert_has(&message(refused), &["`out` is read-only"]);
    });
}

#[test]
fn learning_on_memory_that_keeps_changing_blames_no_kernel() {
    let start = |device: &str| on(device).mode(Mode::Learn).budget(1.0).build().unwrap();
    each_place(start, |rt, card| {
        let floats = Floats::new(card, &[0.0; 2048]);
        let [x, out] = [0, 1024].map(|first| floats.import(rt, first, &[1024], &[1]));
        let (before, mut seed) = (rt.statistics().unwrap().trials, 0);
        until("a few trials have run", || {
            seed += 1;
            let values = signed(1024, seed);
            floats.set(&values);
            add(rt, &x, &x, &out).unwrap();
            assert!(floats.get()[1024..].iter().zip(values).all(|(&out, x)| out == x + x));
            rt.statistics().unwrap().trials >= before + 3
        });
        assert!(rt.quarantines().is_empty());
    });
}

#[test]
fn a_failure_is_returned_or_else_leaves_nan_and_fails_the_next_call() {
    each_place(frozen, |rt, card| {
        let floats = Floats::new(card, &[1.0; 16]);
        let [table, out] = [0, 8].map(|first| floats.import(rt, first, &[2, 4], &[4, 1]));
        let indices = rt.tensor([2], &[1u32, 2]).unwrap();
        let gather = rt.job("gather").arg("table", &table).arg("indices", &indices);
        let enqueued = gather.clone().arg("out", &out).submit().unwrap().enqueued();
        if card.is_some() {
            enqueued.unwrap();
            assert!(floats.get()[8..].iter().all(|it| it.is_nan()));
            let mut next = Ok(());
            until("a call fails", || {
                next = add(rt, &table, &table, &out);
                next.is_err()
            });
            assert_has(&message(next), &["an earlier call", "`indices`"]);
        } else {
            assert_has(&message(enqueued), &["`indices`"]);
        }

        // A poisoned input of the runtime's own fails a job before that writes anything.
        let poisoned = gather.call().unwrap();
        assert!(poisoned.job().wait().is_err());
        floats.set(&[1.0; 16]);
        assert_has(
            &message(add(rt, &poisoned.tensor("out").unwrap(), &table, &out)),
            &["`indices`"],
        );
        assert_eq!(floats.get(), [1.0; 16]);
        // Shared memory itself is never poisoned.
        add(rt, &out, &table, &out).unwrap();
        assert_eq!(floats.get()[8..], [2.0; 8]);
    });
}

#[test]
fn bad_memory_is_refused_by_name() {
    let (rt, floats) = (frozen("cpu"), Floats::new(None, &[1.0; 8]));
    let refusal = |change: &dyn Fn(&mut SharedMemory)| {
        let mut memory = floats.memory(0, &[2, 3], &[3, 1]);
        change(&mut memory);
        let x = floats.import(&rt, 0, &[2, 3], &[3, 1]);
        message(import(&rt, memory).and_then(|out| add(&rt, &x, &x, &out)))
    };
    assert_has(&refusal(&|it| it.is_read_only = true), &["add", "`out` is read-only"]);
    assert_has(&refusal(&|it| it.strides = Some(vec![1, 1])), &["`out`", "elements overlap"]);
    assert_has(&refusal(&|it| it.strides = Some(vec![0, 1])), &["`out`", "broadcast"]);
    assert_has(&refusal(&|it| it.strides = Some(vec![1])), &["cannot have the strides"]);
    assert_has(&refusal(&|it| it.strides = Some(vec![isize::MIN, 1])), &["strides", "limit"]);
    assert_has(&refusal(&|it| it.address += 2), &["misaligned", "f32"]);
    assert_has(&refusal(&|it| it.address = 0), &["no memory", "0x0"]);
    assert_has(&refusal(&|it| it.address = usize::MAX - 3), &["no memory"]);
    let elsewhere = MemoryLocation::Cuda { card: 7, stream: 0 };
    assert_has(&refusal(&|it| it.location = elsewhere), &["cuda7 is not among", "`cpu`"]);
    assert_eq!(floats.get(), [1.0; 8]);

    let empty =
        import(&rt, SharedMemory::new(MemoryLocation::Host, 0, DType::F32, [0, 3])).unwrap();
    add(&rt, &empty, &empty, &empty).unwrap();
    rt.shutdown().unwrap();
    assert_eq!(import(&rt, floats.memory(0, &[1], &[1])).unwrap_err().kind(), ErrorKind::ShutDown);
}
