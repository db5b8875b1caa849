//! Faults of a real device, injected between it and its API because no valid kernel can cause them.
//!
//! The logic is the same for both APIs, so these run on OpenCL, which needs no GPU.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use kernelyard::{ErrorKind, KernelFile, Mode, Runtime, Tensor};
use kernelyard_core::data::POISON;
use kernelyard_core::device::Device;
use kernelyard_core::error::{Error, Result};
use kernelyard_core::host::HostBuffer;
use kernelyard_core::kernel::DeviceInfo;
use kernelyard_core::message::{Action, Done, LONG_ORDER, Operand, Order, Part, TaskId, TensorId};
use kernelyard_shader::{CFunction, Dialect, ENTRY};

use super::api::{Api, Build, Command, Interval, Keep, Launch, Slice};
use super::c_type::Module;
use super::staging::CHUNK_BYTES;
use super::{Adapter, Settings, cuda, opencl};

/// What has been asked of an API, and how many of its next calls of each kind are to fail.
#[derive(Default)]
struct Script {
    compiles: AtomicUsize,
    fences: AtomicUsize,
    pinned_bytes: AtomicUsize,
    failing_connections: AtomicUsize,
    failing_allocations: AtomicUsize,
    failing_launches: AtomicUsize,
    failing_fences: AtomicUsize,
    /// These two fail for lack of memory.
    failing_fills: AtomicUsize,
    failing_records: AtomicUsize,
    /// This many compiles give a kernel that traps.
    traps: AtomicUsize,
}

fn take(count: &AtomicUsize) -> bool {
    count.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok()
}

struct Scripted<A> {
    api: A,
    script: Arc<Script>,
    /// Once a fence has failed, every later one does.
    failed_fences: AtomicUsize,
}

impl<A: Api> Scripted<A> {
    fn unwrap(&self, commands: &[Command<Self>]) -> Result<Vec<Command<A>>> {
        let slice = |slice: &Slice<Self>| Slice::new(&slice.buffer, slice.bytes.clone());
        let unwrap = |command: &Command<Self>| {
            Ok(match command {
                Command::Fill(..) if take(&self.script.failing_fills) => {
                    return Err(Error::out_of_memory("there is no memory for a fill"));
                }
                Command::Launch(_) if take(&self.script.failing_launches) => {
                    return Err(Error::kernel("the launch is refused"));
                }
                Command::Launch(launch) => Command::Launch(Launch {
                    function: launch.function.clone(),
                    call: launch.call.map(slice),
                }),
                Command::Library(call) => Command::Library(call.clone()),
                Command::Fill(to, pattern) => Command::Fill(slice(to), *pattern),
                Command::Copy { from, to } => Command::Copy { from: slice(from), to: slice(to) },
                Command::Upload(from, to) => Command::Upload(from.clone(), slice(to)),
                Command::Download(from, to) => Command::Download(slice(from), to.clone()),
            })
        };
        commands.iter().map(unwrap).collect()
    }
}

impl<A: Api> Api for Scripted<A> {
    const DIALECT: Dialect = A::DIALECT;

    type Buffer = A::Buffer;
    type Pinned = A::Pinned;
    type Function = A::Function;
    type Event = A::Event;

    fn alignment(&self, is_translated: bool) -> usize {
        self.api.alignment(is_translated)
    }

    fn allocate(&self, size: usize) -> Result<A::Buffer> {
        self.api.allocate(if take(&self.script.failing_allocations) { 1 << 50 } else { size })
    }

    fn allocate_pinned(&self, size: usize) -> Result<A::Pinned> {
        self.script.pinned_bytes.fetch_add(size, Relaxed);
        self.api.allocate_pinned(size)
    }

    fn address(pinned: &A::Pinned) -> *mut u8 {
        A::address(pinned)
    }

    fn compile(&self, source: &str, build: Build<'_>, keep: Keep<'_>) -> Result<A::Function> {
        self.script.compiles.fetch_add(1, Relaxed);
        let trap = format!("extern \"C\" __global__ void {ENTRY}() {{ __trap(); }}");
        self.api.compile(if take(&self.script.traps) { &trap } else { source }, build, keep)
    }

    fn compile_c(&self, function: &CFunction) -> Result<Module> {
        self.api.compile_c(function)
    }

    fn constant_bytes(&self, function: &A::Function, name: &std::ffi::CStr) -> Result<usize> {
        self.api.constant_bytes(function, name)
    }

    unsafe fn load(&self, binary: &[u8], build: Build<'_>) -> Result<A::Function> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.api.load(binary, build) }
    }

    unsafe fn enqueue(&self, commands: &[Command<Self>]) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.api.enqueue(&self.unwrap(commands)?) }
    }

    unsafe fn enqueue_timed(&self, commands: &[Command<Self>]) -> Result<Option<Interval<Self>>> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.api.enqueue_timed(&self.unwrap(commands)?) }
    }

    fn record(&self) -> Result<A::Event> {
        self.script.fences.fetch_add(1, Relaxed);
        if take(&self.script.failing_records) {
            return Err(Error::out_of_memory("there is no memory for an event"));
        }
        self.api.record()
    }

    fn has_passed(&self, event: &A::Event) -> Result<bool> {
        if self.failed_fences.load(Relaxed) > 0 || take(&self.script.failing_fences) {
            self.failed_fences.fetch_add(1, Relaxed);
            return Err(Error::device("the stream failed"));
        }
        self.api.has_passed(event)
    }

    fn wait(&self, event: &A::Event) -> Result<()> {
        self.api.wait(event)
    }

    fn elapsed(&self, interval: &Interval<Self>) -> Option<Duration> {
        self.api.elapsed(interval)
    }
}

pub(crate) fn settings() -> Settings {
    Settings {
        timestamps: true,
        memory_limit: None,
        library_paths: Vec::new(),
        binary_cache: None,
        copy: |from, to| to.copy_from_slice(from),
        is_learning: false,
        max_trial: Duration::from_secs(1),
        watchdog: Duration::from_secs(120),
    }
}

fn scripted<A: Api>(
    info: DeviceInfo,
    settings: &Settings,
    connect: impl Fn() -> Result<A> + Send + Sync + 'static,
) -> (Box<dyn Device>, Arc<Script>) {
    let script = Arc::<Script>::default();
    let own = script.clone();
    let adapter = Adapter::new(info, settings, move || {
        if take(&own.failing_connections) {
            return Err(Error::device("it is gone"));
        }
        Ok(Scripted { api: connect()?, script: own.clone(), failed_fences: 0.into() })
    });
    ((adapter.open)().unwrap(), script)
}

fn open(settings: &Settings) -> (Box<dyn Device>, Arc<Script>) {
    let card =
        opencl::cards(opencl::LOADER, settings).remove(0).expect("scripts/test installs PoCL");
    scripted(card.info.clone(), settings, move || card.connect())
}

fn start(device: Box<dyn Device>) -> Runtime {
    Runtime::builder().without_profile().mode(Mode::Frozen).build_on(vec![device]).unwrap()
}

/// Adds 1, -2 and 3 to a tensor, and waits for that.
fn add_to(rt: &Runtime, total: &Tensor) -> Result<()> {
    let x = rt.tensor([3], &[1.0f32, -2.0, 3.0])?;
    rt.job("add").arg("a", total).arg("b", &x).arg("out", total).submit()?.wait().map(drop)
}

/// Runs twenty jobs that update a tensor in place through a fault. Then reads another tensor,
/// whose only copy was on the device.
fn run_through_fault(fault: fn(&Script)) -> Result<Vec<f32>> {
    let (device, script) = open(&settings());
    let rt = start(device);
    let [earlier, total] = [0.0f32, 0.5].map(|value| rt.tensor([3], &[value; 3]).unwrap());
    add_to(&rt, &earlier).unwrap();

    fault(&script);
    (0..20).for_each(|_| add_to(&rt, &total).unwrap());
    assert_eq!(total.read::<f32>().unwrap(), [20.5, -39.5, 60.5]);
    earlier.read()
}

#[test]
fn the_jobs_of_a_lost_device_run_again_once_it_is_reopened() {
    let error = run_through_fault(|script| script.failing_fences.store(1, Relaxed)).unwrap_err();
    assert_eq!(
        error.to_string(),
        "a tensor's only copy is gone: opencl0 is lost: the stream failed"
    );
}

#[test]
fn a_job_whose_buffer_cannot_be_allocated_runs_again_after_an_eviction() {
    let (device, script) = open(&settings());
    let rt = start(device);
    let earlier = rt.zeros::<f32>([3]).unwrap();
    add_to(&rt, &earlier).unwrap();

    // The first failure only empties the pool.
    script.failing_allocations.store(2, Relaxed);
    let large = rt.zeros::<f32>([1000]).unwrap();
    rt.job("fill").arg("out", &large).arg("value", 7).submit().unwrap();
    assert_eq!(large.read::<f32>().unwrap(), [7.0; 1000]);
    assert!(rt.memory_use("opencl0").unwrap().evictions > 0);
    assert_eq!(earlier.read::<f32>().unwrap(), [1.0, -2.0, 3.0]);

    run_out_of_memory(&rt, &script);
}

/// Checks that a job fails while the driver has no memory, and that the next one runs.
fn run_out_of_memory(rt: &Runtime, script: &Script) {
    // No buffer of this size is in the pool.
    let large = rt.zeros::<f32>([100_000]).unwrap();
    let fill = || rt.job("fill").arg("out", &large).arg("value", 7).submit()?.wait();
    script.failing_allocations.store(usize::MAX, Relaxed);
    let error = fill().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
    script.failing_allocations.store(0, Relaxed);
    fill().unwrap();
}

#[test]
fn a_device_that_cannot_reopen_stays_lost_and_its_jobs_fail_with_the_cause() {
    let (device, script) = open(&settings());
    script.failing_connections.store(usize::MAX, Relaxed);
    script.failing_fences.store(1, Relaxed);
    let rt = start(device);
    for _ in 0..2 {
        let error = add_to(&rt, &rt.zeros::<f32>([3]).unwrap()).unwrap_err().to_string();
        assert!(error.ends_with("opencl0 is lost: the stream failed"), "{error}");
    }
}

#[test]
fn a_launch_that_is_refused_fails_only_its_own_job() {
    let (device, script) = open(&settings());
    let rt = start(device);
    let [kept, refused] = [(); 2].map(|()| rt.zeros::<f32>([3]).unwrap());
    add_to(&rt, &kept).unwrap();
    script.failing_launches.store(1, Relaxed);
    assert_eq!(add_to(&rt, &refused).unwrap_err().to_string(), "opencl0: the launch is refused");
    add_to(&rt, &kept).unwrap();
    assert_eq!(kept.read::<f32>().unwrap(), [2.0, -4.0, 6.0]);
}

#[test]
fn a_restart_compiles_nothing_unless_its_binary_is_damaged() {
    let folder = tempfile::tempdir().unwrap();
    let cache = kernelyard_shader::BinaryCache { folder: folder.path().into(), max_bytes: 1 << 30 };
    let compiles = || {
        let (device, script) = open(&Settings { binary_cache: Some(cache.clone()), ..settings() });
        let rt = start(device);
        // No other test runs this kernel, which PoCL must not export while it runs.
        let x = rt.tensor([2], &[3.0f32, -2.0]).unwrap();
        rt.job("mul").arg("a", &x).arg("b", &x).arg("out", &x).submit().unwrap();
        assert_eq!(x.read::<f32>().unwrap(), [9.0, 4.0]);
        script.compiles.load(Relaxed)
    };
    assert_eq!([compiles(), compiles()], [1, 0]);
    for file in std::fs::read_dir(folder.path()).unwrap() {
        let file = std::fs::File::options().write(true).open(file.unwrap().path()).unwrap();
        file.set_len(100).unwrap();
    }
    assert_eq!([compiles(), compiles()], [1, 0]);
}

fn tensor(ids: &mut slotmap::SlotMap<TensorId, ()>, len: usize) -> Operand {
    Operand { part: Part { tensor: ids.insert(()), start: 0, len }, host: HostBuffer::zeros(len) }
}

fn order(action: Action) -> Order {
    Order {
        task: TaskId::default(),
        action,
        timed: false,
        expected: None,
        trial: false,
        is_only_timed: false,
    }
}

/// Gives a device these orders, and returns its reports.
fn run(device: &mut dyn Device, orders: impl IntoIterator<Item = Order>) -> Vec<Done> {
    let count =
        orders.into_iter().map(|order| assert!(device.start(order).unwrap().is_none())).count();
    let mut finished = Vec::new();
    while finished.len() < count {
        finished.extend(device.poll().unwrap());
    }
    assert!(finished.iter().all(|done| done.result.is_ok()));
    finished
}

#[test]
fn untimed_orders_share_one_fence_and_a_long_order_has_its_own() {
    let (mut device, script) = open(&settings());
    let poison = Action::Poison(tensor(&mut Default::default(), 64));
    run(&mut *device, (0..500).map(|_| order(poison.clone())));
    assert_eq!(script.fences.swap(0, Relaxed), 1);

    let times = [LONG_ORDER / 2, LONG_ORDER / 2, LONG_ORDER, LONG_ORDER / 2];
    run(&mut *device, times.map(|time| Order { expected: Some(time), ..order(poison.clone()) }));
    assert_eq!(script.fences.load(Relaxed), 3);
}

#[test]
fn an_order_that_runs_out_of_memory_once_it_has_had_an_effect_loses_the_device() {
    let faults: [fn(&Script) -> &AtomicUsize; 2] =
        [|it| &it.failing_fills, |it| &it.failing_records];
    for fault in faults {
        let (mut device, script) = open(&settings());
        fault(&script).store(1, Relaxed);
        let poison = order(Action::Poison(tensor(&mut Default::default(), 64)));
        let error = device.start(Order { expected: Some(LONG_ORDER), ..poison }).err().unwrap();
        assert_eq!(error.kind(), ErrorKind::Device, "{error}");
    }
}

#[test]
fn a_users_function_is_kept_on_disk_unless_its_compiler_may_read_other_files() {
    let [folder, headers] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let cache = kernelyard_shader::BinaryCache { folder: folder.path().into(), max_bytes: 1 << 30 };
    let serve = |first_line: &str, option: String| {
        let (device, _) = open(&Settings { binary_cache: Some(cache.clone()), ..settings() });
        let rt = start(device);
        let file = format!(
            "[operation]\nname = 'set'\nargs = [{{ name = 'x', access = 'write', type = 'i32', shape = [1] }}]
            [[kernel]]\nname = 'k'\nsource = 'k.cl'\nreference = true\nentry = 'set'\narguments = ['x']
            workgroup_size = [1]\nworkgroups = [1]\noptions = ['{option}']"
        );
        let code = format!("{first_line}\n__kernel void set(__global int* x) {{ *x = VALUE; }}");
        rt.register(KernelFile::from_text("set.toml", &file).source("k.cl", code)).unwrap();
        let x = rt.job("set").call().unwrap().tensor("x").unwrap();
        let value = x.read::<i32>().unwrap()[0];
        (value, std::fs::read_dir(folder.path()).unwrap().count())
    };
    for value in [1, 2] {
        std::fs::write(headers.path().join("value.h"), format!("#define VALUE {value}")).unwrap();
        let option = format!("-I{}", headers.path().display());
        assert_eq!(serve("#include <value.h>", option), (value, 0));
    }
    assert_eq!(serve("", "-DVALUE=3".into()), (3, 1));
}

#[test]
fn only_a_timed_order_gets_a_time_by_either_clock() {
    for timestamps in [true, false] {
        let (mut device, _) = open(&Settings { timestamps, ..settings() });
        let poison = Action::Poison(tensor(&mut Default::default(), (1 << 20) + 3));
        let done =
            run(&mut *device, [false, true].map(|timed| Order { timed, ..order(poison.clone()) }));
        assert_eq!([0, 1].map(|index| done[index].device_time.is_some()), [false, true]);
    }
}

#[test]
fn poison_fills_every_byte_of_a_tensor_and_none_of_its_padding() {
    let (mut device, _) = open(&settings());
    let mut ids = Default::default();
    for len in 0..9 {
        let (poisoned, all) = (tensor(&mut ids, len), HostBuffer::zeros(16));
        let from = Operand { part: Part { len: 16, ..poisoned.part }, ..poisoned.clone() };
        let read = Action::Download { from, to: all.clone() };
        run(&mut *device, [Action::Poison(poisoned), read].map(order));
        let expected = (0..16).map(|at| if at < len { POISON.to_ne_bytes()[at % 4] } else { 0 });
        assert_eq!(**all.load().unwrap(), *Vec::from_iter(expected));
    }
}

#[test]
fn transfers_of_any_size_and_number_pin_only_a_few_chunks() {
    let (mut device, script) = open(&settings());
    let (len, mut ids) = (4 * CHUNK_BYTES, Default::default());
    let (values, large) = (HostBuffer::zeros(len), tensor(&mut ids, len));
    values
        .change(|bytes| (0..).zip(bytes).for_each(|(at, byte)| *byte = (at % 251) as u8))
        .unwrap();
    let copies = [(); 2].map(|()| HostBuffer::zeros(len));
    let transfers = copies.iter().flat_map(|copy| {
        let upload = Action::Upload { from: values.clone(), to: large.clone() };
        [upload, Action::Download { from: large.clone(), to: copy.clone() }]
    });
    run(&mut *device, transfers.map(order));
    assert!(copies.iter().all(|copy| **copy.load().unwrap() == **values.load().unwrap()));
    assert!(script.pinned_bytes.load(Relaxed) <= 3 * CHUNK_BYTES);
}

#[test]
fn a_missing_library_is_named_with_how_to_get_it() {
    let cuda = cuda::load_driver("libabsent.so").err().unwrap().to_string();
    assert_eq!(cuda, "libabsent.so was not found; it comes with NVIDIA's driver");
    let opencl = opencl::cards("libabsent.so", &settings()).remove(0).err().unwrap().to_string();
    assert!(opencl.starts_with("OpenCL: libabsent.so was not found; install"), "{opencl}");
    for (driver, package) in [(12, "nvidia-cuda-nvrtc-cu12`"), (13, "nvidia-cuda-nvrtc`")] {
        let nvrtc = cuda::Nvrtc::find(9999, driver, &[]).err().unwrap().to_string();
        assert!(nvrtc.contains("sm_9999") && nvrtc.contains(package), "{nvrtc}");
    }
}

#[test]
#[ignore = "it needs a CUDA card, and leaves CUDA unusable in its process"]
fn after_a_fatal_cuda_error_the_device_stays_lost_and_says_to_restart() {
    let card = cuda::cards(&settings()).remove(0).unwrap();
    let (device, script) = scripted(card.info.clone(), &settings(), move || card.connect());
    let reopen = device.reopener();
    let rt = start(device);
    let x = rt.zeros::<f32>([3]).unwrap();
    add_to(&rt, &x).unwrap();
    run_out_of_memory(&rt, &script);

    script.traps.store(1, Relaxed);
    let trapped = rt.job("relu").arg("x", &x).call().unwrap().tensor("out").unwrap().read::<f32>();
    let later = add_to(&rt, &rt.zeros::<f32>([3]).unwrap());
    for error in [trapped.err(), later.err(), reopen().err()] {
        let error = error.unwrap().to_string();
        assert!(error.contains("cuda0") && error.contains("restart the process"), "{error}");
    }
}
