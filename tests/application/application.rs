//! An application with a device of its own.

use std::sync::mpsc::channel;
use std::sync::{Arc, LazyLock};

use kernelyard::wgpu::util::{BufferInitDescriptor, DeviceExt};
use kernelyard::wgpu::{self, BufferUsages};
use kernelyard::{Mode, Runtime, RuntimeBuilder};
use parking_lot::{Mutex, ReentrantMutex, ReentrantMutexGuard};

/// Drivers crash if two threads open or close devices at once, so the tests take turns.
static TURN: ReentrantMutex<()> = ReentrantMutex::new(());

static INSTANCE: LazyLock<wgpu::Instance> = LazyLock::new(|| {
    let defaults = wgpu::InstanceDescriptor::new_without_display_handle();
    let flags = wgpu::InstanceFlags::empty().with_env();
    wgpu::Instance::new(wgpu::InstanceDescriptor { flags, ..defaults })
});

pub struct Application {
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    /// What its own handler has been given. A test fails if it ends with any.
    pub errors: Arc<Mutex<Vec<String>>>,
    _turn: ReentrantMutexGuard<'static, ()>,
}

impl Application {
    /// With no features, and wgpu's default limits.
    pub fn plain() -> Self {
        Self::new(|_| Default::default())
    }

    /// With all that kernelyard can use.
    pub fn full() -> Self {
        Self::new(|adapter| wgpu::DeviceDescriptor {
            required_features: kernelyard::wgpu_features(adapter),
            required_limits: adapter.limits(),
            ..Default::default()
        })
    }

    pub fn new(describe: fn(&wgpu::Adapter) -> wgpu::DeviceDescriptor<'static>) -> Self {
        let _turn = TURN.lock();
        let adapter = pollster::block_on(INSTANCE.request_adapter(&Default::default())).unwrap();
        let (device, queue) =
            pollster::block_on(adapter.request_device(&describe(&adapter))).unwrap();
        let errors = Arc::<Mutex<Vec<String>>>::default();
        let seen = errors.clone();
        device.on_uncaptured_error(Arc::new(move |error| seen.lock().push(error.to_string())));
        Self { device, queue, errors, _turn }
    }

    pub fn builder(&self) -> RuntimeBuilder {
        let builder = Runtime::builder().without_profile().disk_cache_limit(0);
        builder.wgpu_device(self.device.clone(), self.queue.clone())
    }

    pub fn frozen(&self) -> Runtime {
        self.builder().mode(Mode::Frozen).build().unwrap()
    }

    pub fn buffer<T: bytemuck::Pod>(&self, values: &[T]) -> wgpu::Buffer {
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        let contents = bytemuck::cast_slice(values);
        self.device.create_buffer_init(&BufferInitDescriptor { label: None, contents, usage })
    }

    pub fn empty_buffer(
        &self,
        size: u64,
        usage: BufferUsages,
        mapped_at_creation: bool,
    ) -> wgpu::Buffer {
        let descriptor =
            wgpu::BufferDescriptor { label: Some("mine"), size, usage, mapped_at_creation };
        self.device.create_buffer(&descriptor)
    }

    /// Reads a buffer through its own queue, with no help from a runtime.
    pub fn read<T: bytemuck::Pod>(&self, buffer: &wgpu::Buffer) -> Vec<T> {
        let usage = BufferUsages::MAP_READ | BufferUsages::COPY_DST;
        let staging = self.empty_buffer(buffer.size(), usage, false);
        let mut encoder = self.device.create_command_encoder(&Default::default());
        encoder.copy_buffer_to_buffer(buffer, 0, &staging, 0, buffer.size());
        self.queue.submit([encoder.finish()]);
        let (sender, mapped) = channel();
        staging.map_async(wgpu::MapMode::Read, .., move |result| sender.send(result).unwrap());
        self.device.poll(wgpu::PollType::wait_indefinitely()).unwrap();
        mapped.recv().unwrap().unwrap();
        bytemuck::pod_collect_to_vec(&staging.get_mapped_range(..).unwrap())
    }
}

impl Drop for Application {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            assert_eq!(*self.errors.lock(), [""; 0]);
        }
    }
}
