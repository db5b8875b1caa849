//! Configures a runtime, and starts it.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use kernelyard_wgpu::Application;

use super::handle::Runtime;
use super::lifecycle::RuntimeCore;
use crate::config::Config;
use crate::device;
use crate::error::Result;
use crate::kernel::{Constraints, Value};
use crate::settings::{Mode, Verify};

/// A runtime's settings. Each method sets the config key that it names.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct RuntimeBuilder {
    config: Config,
    application: Option<Application>,
}

impl Runtime {
    /// Starts a runtime on every device, with the default settings.
    pub fn new() -> Result<Self> {
        Self::builder().build()
    }

    /// Starts a runtime with the settings in a TOML file.
    pub fn from_config(path: impl AsRef<Path>) -> Result<Self> {
        RuntimeBuilder::from_config(path)?.build()
    }

    /// A builder with the default settings.
    pub fn builder() -> RuntimeBuilder {
        RuntimeBuilder::default()
    }
}

impl RuntimeBuilder {
    /// A builder with the settings in a TOML file.
    pub fn from_config(path: impl AsRef<Path>) -> Result<Self> {
        Ok(Self { config: Config::read(path.as_ref())?, application: None })
    }

    /// `devices.use`: each name is `cpu`, `gpu` (each card once), `cuda`, `opencl` or a device's
    /// own. An empty list selects the CPU and each card.
    pub fn devices(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.config.devices.wanted = names.into_iter().map(Into::into).collect();
        self
    }

    /// Adopts the application's own device as `gpu0`, so that jobs can work on its buffers. Of other
    /// GPUs, only those of CUDA and OpenCL that [`Self::devices`] names are used. Unless that names the
    /// CPU, it is on [standby](Runtime::standby_devices).
    ///
    /// The device may have any features and limits, and [`wgpu_features`](crate::wgpu_features) gives
    /// those worth requesting. Its error handlers are left alone, and it is never destroyed or reopened.
    pub fn wgpu_device(mut self, device: wgpu::Device, queue: wgpu::Queue) -> Self {
        self.application = Some(Application { device, queue });
        self
    }

    /// `devices.threads`: the number of CPU threads. 0 means one per core.
    pub fn threads(mut self, threads: usize) -> Self {
        self.config.devices.threads = threads;
        self
    }

    /// `devices.timestamps`: whether GPU kernels are timed by the device's clock, where it has one.
    pub fn timestamps(mut self, timestamps: bool) -> Self {
        self.config.devices.timestamps = timestamps;
        self
    }

    /// `devices.library_paths`: adds a place to look for NVIDIA's libraries, before the usual ones. It
    /// may be a library's own folder, a CUDA toolkit, a Python environment or its `site-packages`.
    pub fn library_path(mut self, path: impl Into<PathBuf>) -> Self {
        self.config.devices.library_paths.push(path.into());
        self
    }

    /// `kernels.paths`: adds a kernel file, or a folder whose `*.toml` files are kernel files.
    pub fn kernel_path(mut self, path: impl Into<PathBuf>) -> Self {
        self.config.kernels.paths.push(path.into());
        self
    }

    /// `kernels.watch`: whether kernel files and their shaders are reloaded when they change.
    pub fn watch(mut self, watch: bool) -> Self {
        self.config.kernels.watch = watch;
        self
    }

    /// `kernels.cache`: how many compiled kernels each GPU keeps.
    pub fn kernel_cache_capacity(mut self, kernels: usize) -> Self {
        self.config.kernels.cache = kernels;
        self
    }

    /// `kernels.disk_cache_limit`: the bytes of compiled kernels to keep on disk, for CUDA, OpenCL and an
    /// adopted wgpu device.
    pub fn disk_cache_limit(mut self, bytes: u64) -> Self {
        self.config.kernels.disk_cache_limit = bytes;
        self
    }

    /// `kernels.params`: sets a fixed parameter, in every kernel that has one of this name.
    pub fn parameter(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.config.kernels.params.insert(name.into(), value.into());
        self
    }

    /// `devices.memory_limit`: the bytes that each GPU may hold.
    pub fn memory_limit(mut self, bytes: u64) -> Self {
        self.config.devices.memory_limit = Some(bytes);
        self
    }

    /// `devices.watchdog`: how long a busy device may go without finishing any work. After that it
    /// counts as hung, and is reopened.
    pub fn watchdog(mut self, time: Duration) -> Self {
        self.config.devices.watchdog = time;
        self
    }

    /// `selector.mode`: whether the runtime learns.
    pub fn mode(mut self, mode: Mode) -> Self {
        self.config.selector.mode = mode;
        self
    }

    /// `selector.budget`: the share of serving time that learning may add, from 0 to 1.
    pub fn budget(mut self, share: f64) -> Self {
        self.config.selector.budget = share;
        self
    }

    /// `selector.max_trial`: a trial that is predicted to take longer is not run.
    pub fn max_trial(mut self, time: Duration) -> Self {
        self.config.selector.max_trial = time;
        self
    }

    /// How much longer one of the application's frames may take. Mark each with
    /// [`Runtime::begin_frame`]. This sets `selector.max_trial` to half as much, which leaves room for a
    /// trial's fills and copies, and for errors in its prediction. Since the frames then limit learning,
    /// it also raises `selector.budget` to 1.
    pub fn frame_slack(self, slack: Duration) -> Self {
        self.max_trial(slack / 2).budget(1.0)
    }

    /// `selector.seed`: seeds the search and the data of proofs.
    pub fn seed(mut self, seed: u64) -> Self {
        self.config.selector.seed = seed;
        self
    }

    /// `selector.verify`: which shapes a proof covers.
    pub fn verify(mut self, verify: Verify) -> Self {
        self.config.selector.verify = verify;
        self
    }

    /// `selector.constraints` and `selector.pins`: adds constraints. A candidate must meet all that
    /// apply to it.
    pub fn constrain(mut self, constraints: Constraints) -> Self {
        self.config.selector.constraints.push(constraints);
        self
    }

    /// `profile.read_only`: whether the profile is read and never written.
    pub fn read_only_profile(mut self, read_only: bool) -> Self {
        self.config.profile.read_only = read_only;
        self
    }

    /// `profile.path`: the file that keeps what is learned. This also sets `profile.enabled`.
    pub fn profile(mut self, path: impl Into<PathBuf>) -> Self {
        (self.config.profile.enabled, self.config.profile.path) = (true, Some(path.into()));
        self
    }

    /// `profile.enabled = false`: neither loads nor saves a profile.
    pub fn without_profile(mut self) -> Self {
        self.config.profile.enabled = false;
        self
    }

    /// `scheduler.admission_limit`: how many calls may be in flight before `submit` blocks.
    pub fn admission_limit(mut self, jobs: usize) -> Self {
        self.config.scheduler.admission_limit = jobs;
        self
    }

    /// `metrics.listen`: serves `/metrics` on `HOST:PORT`. A port alone listens on loopback.
    pub fn metrics(mut self, address: impl Into<String>) -> Self {
        self.config.metrics.listen = Some(address.into());
        self
    }

    /// Opens the devices, registers the kernels and starts the actors.
    pub fn build(self) -> Result<Runtime> {
        self.config.check()?;
        let open = |profile: &_| device::open(&self.config, self.application.as_ref(), profile);
        let mut core = RuntimeCore::start(&self.config, open)?;
        core.application = self.application;
        Ok(Runtime { core: Arc::new(core) })
    }

    /// Starts on these devices, for the tests of a back end.
    #[doc(hidden)]
    pub fn build_on(&self, devices: Vec<Box<dyn device::Device>>) -> Result<Runtime> {
        let devices = devices.into_iter().map(device::Selected::from).collect();
        let selection =
            device::Selection { devices, missing: Vec::new(), packed: Default::default() };
        Ok(Runtime { core: Arc::new(RuntimeCore::start(&self.config, |_| Ok(selection))?) })
    }
}
