//! Faults of a real device, injected by hand because no valid kernel can cause them.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use kernelyard::{Backend, KernelFile, Mode, Problem, Runtime};
use kernelyard_core::device::{ActorLoop, Compiler, Device, Reopener};
use kernelyard_core::error::Result;
use kernelyard_core::host::HostBuffer;
use kernelyard_core::kernel::DeviceInfo;
use kernelyard_core::message::{Action, Done, LONG_ORDER, Operand, Order, Part, TaskId, TensorId};
use kernelyard_shader::Encoder;

use super::adapter::{self, adapters};
use super::batch::Work;
use super::gpu::Gpu;
use super::pipeline::Command;

/// A GPU that suffers a fault at its next run, once it is armed.
struct Faulty {
    gpu: Gpu,
    is_armed: Arc<AtomicBool>,
    fault: fn(&mut Gpu, &mut Order),
}

impl Device for Faulty {
    fn info(&self) -> &DeviceInfo {
        self.gpu.info()
    }

    fn host(mut self: Box<Self>, actor: ActorLoop) -> Result<()> {
        (actor.run)(&mut *self)
    }

    fn reopener(&self) -> Reopener {
        self.gpu.reopener()
    }

    fn compiler(&self) -> Compiler {
        self.gpu.compiler()
    }

    fn start(&mut self, mut order: Order) -> Result<Option<Done>> {
        if order.action.kernel().is_some() && self.is_armed.swap(false, Ordering::Relaxed) {
            (self.fault)(&mut self.gpu, &mut order);
        }
        self.gpu.start(order)
    }

    fn poll(&mut self) -> Result<Vec<Done>> {
        self.gpu.poll()
    }

    fn free(&mut self, tensor: TensorId) {
        self.gpu.free(tensor);
    }
}

fn open() -> Gpu {
    Gpu::open(adapters(true).remove(0), None).unwrap()
}

fn make_submit_fail(gpu: &mut Gpu, trial: bool) {
    let buffer = gpu.memory.temporary(4).unwrap();
    let mut fill = gpu.memory.allocator.fill(&buffer, 0..4, 0).unwrap();
    let Command::Launch(launch) = &mut fill else { panic!("a fill is one launch") };
    launch.workgroups = [u32::MAX; 3];
    gpu.batch(trial).push(TaskId::default(), Ok(Work::Blit(fill)), false, None);
}

/// Runs twenty jobs that update a tensor in place through a fault. Then reads another tensor,
/// whose only copy was on the GPU.
fn run_through_fault(fault: fn(&mut Gpu, &mut Order)) -> Result<Vec<f32>> {
    let is_armed = Arc::<AtomicBool>::default();
    let device = Faulty { gpu: open(), is_armed: is_armed.clone(), fault };
    let rt = Runtime::builder()
        .without_profile()
        .mode(Mode::Frozen)
        .build_on(vec![Box::new(device)])
        .unwrap();
    let [x, total, earlier] =
        [[1.0f32, -2.0, 3.0], [0.5; 3], [0.0; 3]].map(|values| rt.tensor([3], &values).unwrap());
    let add = |to| rt.job("add").arg("a", to).arg("b", &x).arg("out", to);
    add(&earlier).submit().unwrap().wait().unwrap();

    is_armed.store(true, Ordering::Relaxed);
    let jobs = Vec::from_iter((0..20).map(|_| add(&total).submit().unwrap()));
    jobs.iter().for_each(|job| _ = job.wait().unwrap());
    assert_eq!(total.read::<f32>().unwrap(), [20.5, -39.5, 60.5]);
    earlier.read()
}

#[test]
fn the_jobs_of_a_destroyed_device_run_again_once_it_is_reopened() {
    let error = run_through_fault(|gpu, _| gpu.device.destroy()).unwrap_err().to_string();
    assert!(error.starts_with("a tensor's only copy is gone: gpu0 is lost"), "{error}");
}

#[test]
fn the_jobs_of_a_submit_that_fails_run_again() {
    let error = run_through_fault(|gpu, _| make_submit_fail(gpu, false)).unwrap_err().to_string();
    assert!(error.contains("gpu0 is lost: the submit failed"), "{error}");
}

#[test]
fn the_jobs_of_a_submit_that_the_driver_drops_yet_signals_run_again() {
    let error = run_through_fault(|gpu, order| {
        let (encoded, task) = (gpu.encode(order), order.task);
        gpu.batch(false).push(task, encoded, false, None);
        let dropped = gpu.open.take().unwrap().submit(&gpu.device, |_| gpu.queue.submit([]));
        gpu.submitted.push_back(dropped);
    });
    let error = error.unwrap_err().to_string();
    assert!(
        error.contains("gpu0 is lost: the driver signalled a submit that it had not run"),
        "{error}"
    );
}

#[test]
fn a_device_whose_clock_gives_only_zeros_is_timed_by_the_hosts_clock() {
    let mut gpu = open();
    gpu.timer.period = 0.0;
    let rt = Runtime::builder().without_profile().build_on(vec![Box::new(gpu)]).unwrap();
    let problem = Problem::new(&rt.operation("relu").unwrap(), [("n", 5000)]).unwrap();
    let tuned = rt
        .tune(&problem, |so_far| so_far.candidates().filter(|it| it.samples > 0).count() < 2)
        .unwrap();
    assert!(
        tuned
            .candidates()
            .filter(|it| it.time.is_some_and(|time| !time.is_zero()) && it.samples > 0)
            .count()
            >= 2,
        "{tuned}"
    );
}

/// Runs GLSL on the first GPU, which is made to report this back end.
fn run_glsl(backend: Backend, source: &str) -> Result<Vec<f32>> {
    let mut adapter = adapters(true).remove(0);
    adapter.info.backend = backend;
    let rt =
        Runtime::builder().without_profile().build_on(vec![Box::new(Gpu::open(adapter, None)?)])?;
    let toml = "[operation]\nname = 'case'\nargs = [
          { name = 'x', access = 'read', type = 'f32', shape = ['n'] },
          { name = 'y', access = 'read_write', type = 'f32', shape = ['m'] },
          { name = 'a', type = 'f32' },
        ]\n[[kernel]]\nname = 'k'\nsource = 'k.comp'\nreference = true\nworkgroups = [1]";
    rt.register(KernelFile::from_text("case.toml", toml).source("k.comp", source))?;
    let (x, y) = (rt.tensor([4], &[-2.5f32, 1.75, 13.0, 4.0])?, rt.zeros::<f32>([128])?);
    rt.job("case").arg("x", &x).arg("y", &y).arg("a", 0.3).submit()?;
    y.read()
}

#[test]
fn translated_spirv_gives_the_same_results_as_passthrough() {
    let [direct, translated] = [Backend::Vulkan, Backend::Metal]
        .map(|it| run_glsl(it, include_str!("translatable.comp")).unwrap());
    assert!(direct.iter().filter(|it| it.is_normal()).count() > 80);
    for (index, (a, b)) in direct.iter().zip(translated).enumerate() {
        assert!((a - b).abs() <= 1e-5 * a.abs(), "[{index}] is {b}, not {a}");
    }
}

#[test]
fn what_may_not_survive_translation_is_refused_by_name() {
    for (declaration, value, name) in [
        ("buffer In { float x[]; };", "float(x[0] != x[1])", "`OpFUnordNotEqual`"),
        ("buffer In { float x[]; };", "round(x[0])", "`Round`"),
        ("layout(row_major) buffer In { mat2 x[]; };", "x[0][0][1]", "`RowMajor`"),
        (
            "struct S { float v; }; layout(std140) buffer In { S x[]; };",
            "x[0].v",
            "`ArrayStride` of 16",
        ),
    ] {
        let source = format!(
            "#version 450\n{declaration} buffer Out {{ float y[]; }}; void main() {{ y[0] = {value}; }}"
        );
        run_glsl(Backend::Vulkan, &source).unwrap();
        let error = run_glsl(Backend::Metal, &source).unwrap_err().to_string();
        assert!(error.contains(name) && error.contains("k.comp"), "{error}");
    }
}

#[test]
fn a_job_whose_buffer_cannot_be_allocated_runs_again_after_an_eviction() {
    let earlier = run_through_fault(|_, order| {
        let Action::Run { tensors, .. } = &mut order.action else { return };
        (tensors[0].part.tensor, tensors[0].host) =
            (TensorId::default(), HostBuffer::zeros(1 << 50));
    });
    assert_eq!(earlier.unwrap(), [1.0, -2.0, 3.0]);
}

#[test]
fn a_trials_submit_that_fails_fails_all_twenty_of_its_orders_and_leaves_no_old_data() {
    let (mut gpu, mut ids) = (open(), slotmap::SlotMap::<TensorId, ()>::with_key());
    let [old, new] = [(); 2].map(|()| Operand {
        part: Part { tensor: ids.insert(()), start: 0, len: 64 },
        host: HostBuffer::zeros(64),
    });
    let start = |gpu: &mut Gpu, action| {
        let order = Order {
            task: TaskId::default(),
            action,
            timed: false,
            expected: None,
            trial: true,
            is_only_timed: false,
        };
        gpu.start(order).unwrap();
    };
    let finish = |gpu: &mut Gpu| {
        gpu.submit();
        gpu.wait(None).unwrap();
        Vec::from_iter(gpu.poll().unwrap().into_iter().map(|done| done.result.is_ok()))
    };
    let read = Action::Download { from: new.clone(), to: new.host.clone() };

    start(&mut gpu, Action::Poison(old.clone()));
    assert_eq!(finish(&mut gpu), [true]);
    gpu.free(old.part.tensor);

    (0..19).for_each(|_| start(&mut gpu, read.clone()));
    make_submit_fail(&mut gpu, true);
    assert_eq!(finish(&mut gpu), [false; 20]);

    start(&mut gpu, read);
    assert_eq!(finish(&mut gpu), [true]);
    assert_eq!(**new.host.load().unwrap(), [0; 64]);
}

#[test]
fn a_long_order_has_a_submit_to_itself() {
    let (mut gpu, mut ids) = (open(), slotmap::SlotMap::<TensorId, ()>::with_key());
    let part = Part { tensor: ids.insert(()), start: 0, len: 64 };
    let submits =
        [LONG_ORDER / 2, LONG_ORDER / 2, LONG_ORDER, LONG_ORDER, LONG_ORDER / 2].map(|time| {
            let (action, expected) =
                (Action::Poison(Operand { part, host: HostBuffer::zeros(64) }), Some(time));
            let order = Order {
                task: TaskId::default(),
                action,
                timed: false,
                expected,
                trial: false,
                is_only_timed: false,
            };
            gpu.start(order).unwrap();
            gpu.submitted.len()
        });
    assert_eq!(submits, [0, 0, 2, 3, 3]);
}

#[test]
fn a_device_that_has_served_and_learned_is_closed_under_the_lock() {
    /// The device owns its callback, and so drops this as it closes.
    struct DropProbe(Arc<OnceLock<bool>>);

    impl Drop for DropProbe {
        fn drop(&mut self) {
            self.0.set(adapter::DRIVER_LOCK.is_locked()).unwrap();
        }
    }

    let (gpu, was_locked) = (open(), Arc::new(OnceLock::new()));
    let probe = DropProbe(was_locked.clone());
    gpu.device.set_device_lost_callback(move |_, _| _ = &probe);
    let rt = Runtime::builder().without_profile().build_on(vec![Box::new(gpu)]).unwrap();
    let x = rt.tensor([3], &[1.0f32, -2.0, 0.0]).unwrap();
    let double = rt.job("add").arg("a", &x).arg("b", &x).arg("out", &x);
    (0..20).for_each(|_| _ = double.submit().unwrap().wait().unwrap());
    assert_eq!(x.read::<f32>().unwrap(), [1_048_576.0, -2_097_152.0, 0.0]);

    assert_eq!(was_locked.get(), None);
    rt.shutdown().unwrap();
    assert_eq!(was_locked.get(), Some(&true));
}
