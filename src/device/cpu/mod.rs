//! The host's cores. Kernels work on the host's copy of each tensor, so nothing is transferred.

mod execute;
mod overlap;

use std::sync::Arc;
use std::time::Duration;

use sysinfo::{CpuRefreshKind, RefreshKind, System};

use super::{Actor, Device, Reopener};
use crate::error::{Error, Result};
use crate::kernel::{Backend, DeviceInfo, DeviceKind, Feature, Limits, Target};
use crate::message::{Done, Order};
use crate::thread::mark_own_thread;
use overlap::Pending;

#[cfg(test)]
pub(super) use execute::execute;

/// The CPU device with this many threads; with 0, one for each core.
pub(super) fn describe(threads: usize) -> DeviceInfo {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let threads = if threads == 0 { cores } else { threads };
    let system =
        System::new_with_specifics(RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing()));
    let brand = system.cpus().first().map(|cpu| cpu.brand().trim()).filter(|it| !it.is_empty());
    let plural = if threads == 1 { "" } else { "s" };
    DeviceInfo {
        name: "cpu".into(),
        kind: DeviceKind::Cpu,
        target: Target::Cpu,
        backend: Backend::Native,
        features: vec![Feature::F16, Feature::F64],
        model: brand.unwrap_or(std::env::consts::ARCH).into(),
        driver: format!("{threads} thread{plural}{}", generation().unwrap_or_default()),
        pci_address: None,
        timestamps: false,
        has_reset_timer: false,
        limits: Limits { max_threads: threads as u32, ..Limits::NONE },
    }
}

/// A virtual machine gives one brand, such as "AMD EPYC", to many generations.
fn generation() -> Option<String> {
    #[cfg(target_arch = "x86_64")]
    return raw_cpuid::CpuId::new()
        .get_feature_info()
        .map(|it| format!(", family {} model {}", it.family_id(), it.model_id()));
    #[cfg(not(target_arch = "x86_64"))]
    None
}

pub(super) struct Cpu {
    info: DeviceInfo,
    pool: Arc<rayon::ThreadPool>,
    pending: Pending,
}

impl Cpu {
    pub fn open(info: DeviceInfo) -> Result<Self> {
        let pool = rayon::ThreadPoolBuilder::new()
            .num_threads(info.limits.max_threads as usize)
            .thread_name(|index| format!("kernelyard-cpu-{index}"))
            .start_handler(|_| mark_own_thread())
            .build()
            .map_err(|error| Error::device(format!("cannot start the CPU's threads: {error}")))?;
        Ok(Self { pending: Pending::new(pool.current_num_threads()), info, pool: Arc::new(pool) })
    }
}

impl Device for Cpu {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    /// The actor is one of the pool's threads, so a small kernel needs no other to wake.
    fn host(mut self: Box<Self>, actor: Actor) -> Result<()> {
        self.pending.vitals = actor.vitals.clone();
        self.pool.clone().install(|| actor.run(&mut *self))
    }

    fn reopener(&self) -> Reopener {
        let info = self.info.clone();
        Arc::new(move || Ok(Box::new(Self::open(info.clone())?)))
    }

    fn start(&mut self, order: Order) -> Result<Option<Done>> {
        self.pending.start(order)
    }

    fn poll(&mut self) -> Result<Vec<Done>> {
        self.pending.advance()
    }

    fn is_quick(&self, order: Option<&Order>) -> bool {
        const BRIEF: Duration = Duration::from_micros(5);

        self.pending.is_empty()
            && order
                .filter(|order| !order.trial)
                .and_then(|order| order.expected)
                .is_some_and(|time| time < BRIEF)
    }
}
