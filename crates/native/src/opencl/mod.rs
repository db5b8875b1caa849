//! OpenCL's devices, numbered through every platform in the loader's order.

mod compiler;
mod context;
mod loader;
mod object;
mod signature;

use std::ptr::null_mut;
use std::sync::Arc;

use kernelyard_core::error::{Error, Result};
use kernelyard_core::kernel::{Backend, DeviceInfo, DeviceKind, Feature};
use parking_lot::Mutex;

use crate::adapter::{self, Adapter, Settings};
use crate::library::{self, Handle, Library};
pub(crate) use context::OpenCl;
use loader::{Loader, SUCCESS, Status};

pub(crate) const LOADER: &str = if cfg!(windows) {
    "OpenCL.dll"
} else if cfg!(target_os = "macos") {
    "/System/Library/Frameworks/OpenCL.framework/OpenCL"
} else {
    "libOpenCL.so.1"
};

/// Held while devices are listed. PoCL tells a second thread that it has none while the first is
/// still setting them up.
static LISTING: Mutex<()> = Mutex::new(());

/// Each device, or why it cannot be used. If there is none, the one entry says why.
pub fn adapters(settings: &Settings) -> Vec<Result<Adapter>> {
    // PoCL has a cache of its own, and exporting a binary counts as a run of its kernel.
    let uncached = Settings { binary_cache: None, ..settings.clone() };
    let adapter = |card: Card| {
        let settings = if card.is_pocl { &uncached } else { settings };
        Adapter::new(card.info.clone(), settings, move || card.connect())
    };
    cards(LOADER, settings).into_iter().map(|card| card.map(adapter)).collect()
}

pub(crate) struct Card {
    pub info: DeviceInfo,
    loader: Arc<Loader>,
    platform: Handle,
    device: Handle,
    alignment: usize,
    /// PoCL aborts the process if one kernel runs twice at once, on grids of different sizes.
    is_pocl: bool,
}

pub(crate) fn cards(loader_name: &str, settings: &Settings) -> Vec<Result<Card>> {
    let _guard = LISTING.lock();
    match list(loader_name) {
        Ok((loader, devices)) => {
            let card = |(index, ids)| {
                Card::find(&loader, ids, index, settings)
                    .map_err(|error| error.at(format!("opencl{index}")))
            };
            devices.into_iter().enumerate().map(card).collect()
        }
        Err(error) => vec![Err(error.at("OpenCL"))],
    }
}

/// A queue on one device, for a helper process. A proof on any other model would show nothing.
pub(crate) fn connect(index: usize, model: &str) -> Result<OpenCl> {
    let (loader, devices) = list(LOADER)?;
    let is_model = |&&[_, device]: &&[Handle; 2]| {
        // SAFETY: the device is the loader's, and `bytes` passes the room that it has.
        let name = loader::bytes(|room, value, size| unsafe {
            loader.clGetDeviceInfo(device, loader::DEVICE_NAME, room, value, size)
        });
        name.is_ok_and(|name| library::text(&name) == model)
    };
    let Some(&[platform, device]) = devices.get(index).into_iter().chain(&devices).find(is_model)
    else {
        return Err(Error::device(format!("no OpenCL driver offers it {model}")));
    };
    OpenCl::open(&loader, [platform, device], alignment(&loader, device)?, false)
}

/// A kernel can be given a buffer's bytes from any multiple of this.
fn alignment(cl: &Loader, device: Handle) -> Result<usize> {
    // SAFETY: the device is the loader's, and `value` passes the room that it has.
    let bits: u32 = loader::value(|room, value, size| unsafe {
        cl.clGetDeviceInfo(device, loader::DEVICE_MEM_BASE_ADDR_ALIGN, room, value, size)
    })?;
    Ok((bits as usize / 8).max(kernelyard_shader::PADDING))
}

/// The loader, and each platform's devices.
fn list(name: &str) -> Result<(Arc<Loader>, Vec<[Handle; 2]>)> {
    let in_conda = || {
        library::usual_roots().iter().find_map(|root| Library::open(root.join("lib").join(name)))
    };
    let library = Library::open(name).or_else(in_conda).ok_or_else(|| {
        Error::device(format!(
            "{name} was not found; install an OpenCL loader, such as Debian's ocl-icd-libopencl1, and a driver"
        ))
    })?;
    let loader = Loader::load(library).map_err(|error| error.at(name))?;
    // SAFETY: `handles` passes a list with the room that it names.
    let platforms =
        handles(|room, list, count| unsafe { loader.clGetPlatformIDs(room, list, count) });
    let devices = Vec::from_iter(platforms.into_iter().flat_map(|platform| {
        // SAFETY: as above, and the platform is the loader's.
        let devices = handles(|room, list, count| unsafe {
            loader.clGetDeviceIDs(platform, loader::DEVICE_TYPE_ALL, room, list, count)
        });
        devices.into_iter().map(move |device| [platform, device])
    }));
    if devices.is_empty() {
        return Err(Error::device(
            "no driver offers a device; install your GPU's OpenCL driver, or Debian's pocl-opencl-icd for the CPU",
        ));
    }
    Ok((Arc::new(loader), devices))
}

/// A list of platforms or devices. OpenCL reports an empty one as an error.
fn handles(query: impl Fn(u32, *mut Handle, *mut u32) -> Status) -> Vec<Handle> {
    let mut count = 0;
    query(0, null_mut(), &mut count);
    let mut list = vec![Handle::NULL; count as usize];
    if count > 0 && query(count, list.as_mut_ptr(), null_mut()) == SUCCESS {
        list
    } else {
        Vec::new()
    }
}

impl Card {
    fn find(
        cl: &Arc<Loader>,
        [platform, device]: [Handle; 2],
        index: usize,
        settings: &Settings,
    ) -> Result<Self> {
        let query = |name| {
            // SAFETY: the device is the loader's, and `bytes` and `value` pass the room they have.
            move |room, value, size| unsafe { cl.clGetDeviceInfo(device, name, room, value, size) }
        };
        let text = |name| loader::bytes(query(name)).map(|bytes| library::text(&bytes));
        let flag = |name| loader::value::<u32>(query(name)).map(|value| value != 0);
        // SAFETY: likewise, for the platform.
        let platform_name = loader::bytes(|room, value, size| unsafe {
            cl.clGetPlatformInfo(platform, loader::PLATFORM_NAME, room, value, size)
        })?;

        let version = text(loader::DEVICE_VERSION)?;
        let is_old = ["OpenCL 1.0", "OpenCL 1.1"].iter().any(|old| version.starts_with(old));
        if is_old || !flag(loader::DEVICE_COMPILER_AVAILABLE)? {
            return Err(Error::device(format!(
                "it needs OpenCL 1.2 with a compiler, and has {version}"
            )));
        }
        let kind =
            if loader::value::<u64>(query(loader::DEVICE_TYPE))? & loader::DEVICE_TYPE_CPU != 0 {
                DeviceKind::SoftwareGpu
            } else if flag(loader::DEVICE_HOST_UNIFIED_MEMORY).unwrap_or(false) {
                DeviceKind::IntegratedGpu
            } else {
                DeviceKind::DiscreteGpu
            };
        let mut info = adapter::describe(Backend::OpenCl, index, kind, settings);
        let extensions = text(loader::DEVICE_EXTENSIONS)?;
        let has = |extension| extensions.split(' ').any(|name| name == extension);
        if has("cl_khr_fp64") {
            info.features.push(Feature::F64);
        }
        info.model = text(loader::DEVICE_NAME)?;
        let platform_name = library::text(&platform_name);
        info.driver = format!("OpenCL, {platform_name} {}", text(loader::DRIVER_VERSION)?);
        if has("cl_khr_pci_bus_info")
            && let Ok([domain, bus, slot, function]) =
                loader::value::<[u32; 4]>(query(loader::DEVICE_PCI_BUS_INFO_KHR))
        {
            info.pci_address = Some(format!("{domain:04x}:{bus:02x}:{slot:02x}.{function:x}"));
        }
        // Only NVIDIA's driver says, so any other GPU is assumed to have one.
        info.has_reset_timer = kind != DeviceKind::SoftwareGpu
            && flag(loader::DEVICE_KERNEL_EXEC_TIMEOUT_NV).unwrap_or(true);

        let number = |name| loader::value::<u64>(query(name));
        let threads = loader::value::<usize>(query(loader::DEVICE_MAX_WORK_GROUP_SIZE))?;
        let limits = &mut info.limits;
        limits.max_threads = threads.try_into().unwrap_or(u32::MAX);
        limits.max_workgroup_bytes =
            number(loader::DEVICE_LOCAL_MEM_SIZE)?.try_into().unwrap_or(u32::MAX);
        limits.max_tensor_bytes =
            limits.max_tensor_bytes.min(number(loader::DEVICE_MAX_MEM_ALLOC_SIZE)?);
        let is_pocl = platform_name == "Portable Computing Language";
        let alignment = alignment(cl, device)?;
        Ok(Self { info, loader: cl.clone(), platform, device, alignment, is_pocl })
    }

    /// On PoCL, every runtime in the process gets the same queue, which runs one kernel at a time.
    pub fn connect(&self) -> Result<OpenCl> {
        static SHARED: Mutex<Vec<(Handle, OpenCl)>> = Mutex::new(Vec::new());

        let ids = [self.platform, self.device];
        let open = || OpenCl::open(&self.loader, ids, self.alignment, !self.is_pocl);
        if !self.is_pocl {
            return open();
        }
        let mut shared = SHARED.lock();
        if let Some((_, open)) = shared.iter().find(|(device, _)| *device == self.device) {
            return Ok(open.clone());
        }
        open().inspect(|open| shared.push((self.device, open.clone())))
    }
}
