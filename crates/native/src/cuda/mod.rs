//! CUDA's devices, in the driver's own numbering.

mod algorithm;
mod context;
mod cublaslt;
mod cudnn;
pub(crate) mod driver;
mod gate;
mod graph;
mod green;
mod interop;
mod launch;
mod nvrtc;
mod signature;
mod vendor;

use std::ffi::{c_char, c_int};
use std::sync::Arc;

use kernelyard_core::error::{Error, Result};
use kernelyard_core::kernel::{Backend, DeviceInfo, DeviceKind, Feature};

use crate::adapter::{self, Adapter, Settings};
use crate::library::{self, Library};
pub(crate) use context::Cuda;
use driver::{Attribute, Driver, Status};
pub use nvrtc::Nvrtc;

const DRIVER: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

/// Volta, the first with the warp functions that subgroups are translated to.
const MIN_SUBGROUP_ARCHITECTURE: c_int = 70;

/// Ampere, the first with the `mma` that cooperative matrices are translated to.
const MIN_MATRIX_ARCHITECTURE: c_int = 80;

/// The only one with `wgmma`.
const HOPPER: c_int = 90;

/// Each card, or why it cannot be used. If there is none, the one entry says why.
pub fn adapters(settings: &Settings) -> Vec<Result<Adapter>> {
    let adapter = |card: Card| Adapter::new(card.info.clone(), settings, move || card.connect());
    cards(settings).into_iter().map(|card| card.map(adapter)).collect()
}

pub(crate) struct Card {
    pub info: DeviceInfo,
    driver: Arc<Driver>,
    nvrtc: Arc<Nvrtc>,
    device: c_int,
}

pub(crate) fn cards(settings: &Settings) -> Vec<Result<Card>> {
    match load_driver(DRIVER) {
        Ok((driver, version, count)) => {
            let card = |ordinal| {
                Card::find(&driver, version, ordinal, settings)
                    .map_err(|error| error.at(format!("cuda{ordinal}")))
            };
            (0..count).map(card).collect()
        }
        Err(error) => vec![Err(error.at("CUDA"))],
    }
}

/// A stream on one card, which can load binaries but not make them.
pub(crate) fn connect_without_compiler(index: usize) -> Result<Cuda> {
    let ((driver, ..), mut device) = (load_driver(DRIVER)?, 0);
    // SAFETY: the driver has started, and checks the ordinal.
    driver.check("finding the card", unsafe { driver.cuDeviceGet(&mut device, index as c_int) })?;
    Cuda::open(driver, None, device)
}

/// The driver, the version of CUDA that it supports, and its number of cards.
pub(crate) fn load_driver(name: &str) -> Result<(Arc<Driver>, [c_int; 2], c_int)> {
    let library = Library::open(name).ok_or_else(|| {
        Error::device(format!("{name} was not found; it comes with NVIDIA's driver"))
    })?;
    let driver = Driver::load(library).map_err(|error| error.at(name))?;
    let (mut version, mut count) = (0, 0);
    // SAFETY: these need no context, and `cuInit` may be called more than once.
    unsafe {
        driver.check("starting the driver", driver.cuInit(0))?;
        driver.check("asking for its version", driver.cuDriverGetVersion(&mut version))?;
        driver.check("counting its cards", driver.cuDeviceGetCount(&mut count))?;
    }
    let [major, minor] = [version / 1000, version % 1000 / 10];
    if major < 12 {
        return Err(Error::device(format!(
            "the driver is for CUDA {major}.{minor}; update it to one for CUDA 12 or later"
        )));
    }
    if count == 0 {
        return Err(Error::device("the driver has no card"));
    }
    Ok((Arc::new(driver), [major, minor], count))
}

impl Card {
    fn find(
        driver: &Arc<Driver>,
        [major, minor]: [c_int; 2],
        ordinal: c_int,
        settings: &Settings,
    ) -> Result<Self> {
        let check = |status| driver.check("describing it", status);
        let (mut device, mut memory) = (0, 0);
        // SAFETY: the driver has started, and checks the ordinal.
        unsafe {
            check(driver.cuDeviceGet(&mut device, ordinal))?;
            check(driver.cuDeviceTotalMem_v2(&mut memory, device))?;
        }
        let number = |attribute| {
            let mut value = 0;
            // SAFETY: the device is the driver's.
            check(unsafe { driver.cuDeviceGetAttribute(&mut value, attribute, device) })
                .map(|()| value)
        };
        let text = |get: unsafe fn(&Driver, *mut c_char, c_int, c_int) -> Status| {
            let mut bytes = [0u8; 256];
            // SAFETY: the device is the driver's, and the buffer has the length that is passed.
            check(unsafe { get(driver, bytes.as_mut_ptr().cast(), bytes.len() as c_int, device) })
                .map(|()| library::text(&bytes))
        };

        let architecture = 10 * number(Attribute::ComputeCapabilityMajor)?
            + number(Attribute::ComputeCapabilityMinor)?;
        let nvrtc = Nvrtc::find(architecture, major as u32, &settings.library_paths)?;
        let is_integrated = number(Attribute::Integrated)? != 0;
        let kind = if is_integrated { DeviceKind::IntegratedGpu } else { DeviceKind::DiscreteGpu };
        let mut info = adapter::describe(Backend::Cuda, ordinal as usize, kind, settings);
        info.features.push(Feature::F64);
        if architecture >= MIN_SUBGROUP_ARCHITECTURE {
            info.features.extend([Feature::Subgroups, Feature::SubgroupsOf32]);
        }
        if architecture >= MIN_MATRIX_ARCHITECTURE {
            info.features.push(Feature::CooperativeMatrices);
        }
        if architecture == HOPPER {
            info.features.push(Feature::WarpgroupMatrices);
        }
        info.model = text(Driver::cuDeviceGetName)?;
        let [nvrtc_major, nvrtc_minor] = nvrtc.version;
        info.driver = format!("CUDA {major}.{minor}, NVRTC {nvrtc_major}.{nvrtc_minor}");
        info.pci_address = text(Driver::cuDeviceGetPCIBusId).ok().map(|it| it.to_lowercase());
        info.has_reset_timer = number(Attribute::KernelExecTimeout).unwrap_or(1) != 0;
        info.limits.max_threads = number(Attribute::MaxThreadsPerBlock)? as u32;
        info.limits.max_workgroup_bytes = number(Attribute::MaxSharedMemoryPerBlock)? as u32;
        info.limits.max_tensor_bytes = info.limits.max_tensor_bytes.min(memory as u64);
        let site = vendor::Site {
            driver: driver.clone(),
            device,
            newest_cuda: nvrtc_major as u32,
            roots: settings.library_paths.clone(),
            memory_limit: settings.memory_limit.unwrap_or(u64::MAX),
        };
        info.vendor_libraries =
            vec![site.library::<cublaslt::CublasLt>(), site.library::<cudnn::Cudnn>()];
        Ok(Self { info, driver: driver.clone(), nvrtc: Arc::new(nvrtc), device })
    }

    pub fn connect(&self) -> Result<Cuda> {
        Cuda::open(self.driver.clone(), Some(self.nvrtc.clone()), self.device)
    }
}
