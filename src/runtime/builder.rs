//! Settings, from Rust.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::{Core, Runtime};
use crate::config::{Config, Mode, Verify};
use crate::device;
use crate::error::Result;
use crate::kernel::{Constraints, Value};

/// A runtime's settings. Each method sets the config key that it names.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct RuntimeBuilder {
    config: Config,
}

impl RuntimeBuilder {
    /// The settings in a TOML file, to change further.
    pub fn from_config(path: impl AsRef<Path>) -> Result<Self> {
        Ok(Self { config: Config::read(path.as_ref())? })
    }

    /// `devices.use`: `cpu`, `gpu` for every GPU, or devices' names. With none, all are used.
    pub fn devices(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.config.devices.wanted = names.into_iter().map(Into::into).collect();
        self
    }

    /// `devices.threads`: the CPU device's threads, or 0 for one for each core.
    pub fn threads(mut self, threads: usize) -> Self {
        self.config.devices.threads = threads;
        self
    }

    /// `devices.timestamps`: whether GPU kernels are timed by the device's clock, where it has one.
    pub fn timestamps(mut self, timestamps: bool) -> Self {
        self.config.devices.timestamps = timestamps;
        self
    }

    /// Adds to `kernels.paths` a kernel file, or a folder whose `*.toml` are kernel files.
    pub fn kernel_path(mut self, path: impl Into<PathBuf>) -> Self {
        self.config.kernels.paths.push(path.into());
        self
    }

    /// `kernels.watch`: whether each saved edit of a kernel file or of its shaders is taken in.
    pub fn watch(mut self, watch: bool) -> Self {
        self.config.kernels.watch = watch;
        self
    }

    /// `kernels.cache`: the compiled kernels that each GPU keeps.
    pub fn kernel_cache_capacity(mut self, kernels: usize) -> Self {
        self.config.kernels.cache = kernels;
        self
    }

    /// Adds to `kernels.params` a value for the fixed parameter of this name, in every kernel.
    pub fn parameter(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.config.kernels.params.insert(name.into(), value.into());
        self
    }

    /// `devices.memory_limit`: the bytes that each GPU may hold.
    pub fn memory_limit(mut self, bytes: u64) -> Self {
        self.config.devices.memory_limit = Some(bytes);
        self
    }

    /// `devices.watchdog`: how long a device may finish none of its work before it is given up.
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

    /// Adds to `selector.constraints` and `selector.pins`. A candidate must meet all that apply.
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

    /// `profile.enabled = false`: starts knowing nothing, and saves nothing.
    pub fn without_profile(mut self) -> Self {
        self.config.profile.enabled = false;
        self
    }

    /// `scheduler.admission_limit`: the calls in flight at which `submit` waits.
    pub fn admission_limit(mut self, jobs: usize) -> Self {
        self.config.scheduler.admission_limit = jobs;
        self
    }

    /// `metrics.listen`: serves `/metrics` on `HOST:PORT`, or on a port of loopback.
    pub fn metrics(mut self, address: impl Into<String>) -> Self {
        self.config.metrics.listen = Some(address.into());
        self
    }

    /// Opens the devices, registers the kernels and starts the actors.
    pub fn build(self) -> Result<Runtime> {
        self.config.check()?;
        self.build_on(device::open(&self.config.devices)?)
    }

    pub(crate) fn build_on(&self, devices: Vec<Box<dyn device::Device>>) -> Result<Runtime> {
        Ok(Runtime { core: Arc::new(Core::start(&self.config, devices)?) })
    }
}
