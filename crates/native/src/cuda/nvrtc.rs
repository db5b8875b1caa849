//! NVRTC, the compiler for CUDA's C++. It needs no driver and no card.

use std::ffi::{CStr, CString, c_char, c_int};
use std::path::PathBuf;
use std::ptr::null;

use kernelyard_core::error::{Error, Result};
use kernelyard_shader::CFunction;

use super::signature;
use crate::c_type::Module;
use crate::library::{self, Handle, Library, functions};

type Status = c_int;

const SUCCESS: Status = 0;

/// The major versions that are supported, the newest first.
const VERSIONS: [u32; 2] = [13, 12];

functions!(Functions {
    fn nvrtcVersion(major: &mut c_int, minor: &mut c_int) -> Status;
    fn nvrtcGetNumSupportedArchs(count: &mut c_int) -> Status;
    fn nvrtcGetSupportedArchs(architectures: *mut c_int) -> Status;
    fn nvrtcCreateProgram(
        program: &mut Handle,
        source: *const c_char,
        name: *const c_char,
        header_count: c_int,
        headers: *const *const c_char,
        header_names: *const *const c_char,
    ) -> Status;
    fn nvrtcAddNameExpression(program: Handle, expression: *const c_char) -> Status;
    fn nvrtcGetLoweredName(
        program: Handle, expression: *const c_char, name: &mut *const c_char,
    ) -> Status;
    fn nvrtcCompileProgram(program: Handle, count: c_int, options: *const *const c_char) -> Status;
    fn nvrtcGetProgramLogSize(program: Handle, size: &mut usize) -> Status;
    fn nvrtcGetProgramLog(program: Handle, log: *mut c_char) -> Status;
    fn nvrtcGetCUBINSize(program: Handle, size: &mut usize) -> Status;
    fn nvrtcGetCUBIN(program: Handle, cubin: *mut c_char) -> Status;
    fn nvrtcDestroyProgram(program: &mut Handle) -> Status;
});

pub struct Nvrtc {
    functions: Functions,
    /// Major and minor.
    pub version: [c_int; 2],
    /// The compute capability that it compiles for, such as 90.
    architecture: c_int,
    /// Where CUDA's own headers are, such as cuda_fp16.h, if they are installed.
    headers: Option<PathBuf>,
}

impl Nvrtc {
    /// The first copy that compiles for this compute capability, and whose binaries a driver for
    /// CUDA `driver_major` can load.
    pub fn find(architecture: c_int, driver_major: u32, roots: &[PathBuf]) -> Result<Self> {
        let majors = VERSIONS.into_iter().filter(|&major| major <= driver_major);
        let names = Vec::from_iter(majors.map(file_name));
        let found = library::copies(&names, "cuda_nvrtc", roots).find_map(|(library, folder)| {
            let nvrtc = Self::new(library, architecture)?;
            if let Some(folder) = folder {
                // NVRTC loads this by its bare name, and not every release looks beside itself.
                Library::open(folder.join(builtins_name(nvrtc.version)));
            }
            Some(nvrtc).filter(Self::can_compile)
        });
        found.map(|nvrtc| Self { headers: find_headers(roots), ..nvrtc }).ok_or_else(|| {
            // CUDA 13 dropped the cards before Turing.
            let is_old = driver_major < 13 || architecture < 75;
            let package = if is_old { "nvidia-cuda-nvrtc-cu12" } else { "nvidia-cuda-nvrtc" };
            Error::device(format!(
                "no NVRTC was found that compiles for sm_{architecture} and a driver for CUDA {driver_major}; \
                 `pip install {package}` in an active environment, or add its folder to `devices.library_paths`"
            ))
        })
    }

    /// `None` unless the library is an NVRTC that knows this compute capability.
    fn new(library: Library, architecture: c_int) -> Option<Self> {
        let (functions, mut major, mut minor, mut count) =
            (Functions::load(library).ok()?, 0, 0, 0);
        // SAFETY: the list has room for as many entries as NVRTC says that it has.
        let supported = unsafe {
            functions.nvrtcVersion(&mut major, &mut minor);
            functions.nvrtcGetNumSupportedArchs(&mut count);
            let mut supported = vec![0; usize::try_from(count).ok()?];
            functions.nvrtcGetSupportedArchs(supported.as_mut_ptr());
            supported
        };
        if !supported.contains(&architecture) {
            return None;
        }
        Some(Self { functions, version: [major, minor], architecture, headers: None })
    }

    /// A copy that cannot find its library of built-ins loads, and then fails every compile. The
    /// card would be preferred through CUDA, and run nothing.
    fn can_compile(&self) -> bool {
        Library::open(builtins_name(self.version)).is_some()
            || self.compile("__global__ void empty() {}", &[]).is_ok()
    }

    /// Compiles to a cubin, since an older driver cannot load a newer NVRTC's PTX.
    pub fn compile(&self, source: &str, options: &[&str]) -> Result<Vec<u8>> {
        self.compile_with_names(source, options, &[]).map(|(cubin, _)| cubin)
    }

    /// Compiles a user's function, and finds the types of its parameters.
    pub fn compile_c(&self, function: &CFunction) -> Result<Module> {
        let (source, expressions) = signature::probe(function);
        let headers = self.headers.as_ref().map(|it| format!("--include-path={}", it.display()));
        let options = Vec::from_iter(function.options.iter().chain(&headers).map(String::as_str));
        let (cubin, names) = self.compile_with_names(&source, &options, &expressions)?;
        signature::read(cubin, &names).ok_or_else(|| Error::device("NVRTC's names cannot be read"))
    }

    /// Also gives the mangled name of the `__global__` function that each expression names.
    fn compile_with_names(
        &self,
        source: &str,
        options: &[&str],
        expressions: &[String],
    ) -> Result<(Vec<u8>, Vec<CString>)> {
        let expressions = expressions.iter().map(|text| CString::new(&**text));
        let expressions: Vec<_> = expressions.collect::<Result<_, _>>().map_err(Error::kernel)?;
        // The suffix allows the instructions that later cards lack.
        let suffix = if self.architecture == super::HOPPER { "a" } else { "" };
        let architecture = format!("--gpu-architecture=sm_{}{suffix}", self.architecture);
        let options = options.iter().copied().chain([&*architecture]).map(CString::new);
        let options: Vec<_> = options.collect::<Result<_, _>>().map_err(Error::kernel)?;
        let pointers = Vec::from_iter(options.iter().map(|option| option.as_ptr()));
        let source = CString::new(source).map_err(Error::kernel)?;
        let (nvrtc, name, mut program) = (&self.functions, c"kernel.cu".as_ptr(), Handle::NULL);
        // SAFETY: every string ends in a zero and outlives the calls, and each buffer has the size
        // that NVRTC asked for. The program is destroyed once, after its last use.
        unsafe {
            let status =
                nvrtc.nvrtcCreateProgram(&mut program, source.as_ptr(), name, 0, null(), null());
            if status != SUCCESS {
                return Err(Error::device(format!("NVRTC cannot start a compile: error {status}")));
            }
            for expression in &expressions {
                nvrtc.nvrtcAddNameExpression(program, expression.as_ptr());
            }
            let mangled = |expression: &CString| {
                let mut name = null();
                let status = nvrtc.nvrtcGetLoweredName(program, expression.as_ptr(), &mut name);
                if status == SUCCESS { Some(CStr::from_ptr(name).to_owned()) } else { None }
            };
            let status =
                nvrtc.nvrtcCompileProgram(program, pointers.len() as c_int, pointers.as_ptr());
            let (mut cubin_size, mut log_size) = (0, 0);
            let result = if status == SUCCESS
                && nvrtc.nvrtcGetCUBINSize(program, &mut cubin_size) == SUCCESS
                && let mut cubin = vec![0u8; cubin_size]
                && nvrtc.nvrtcGetCUBIN(program, cubin.as_mut_ptr().cast()) == SUCCESS
                && let Some(names) = expressions.iter().map(mangled).collect()
            {
                Ok((cubin, names))
            } else {
                nvrtc.nvrtcGetProgramLogSize(program, &mut log_size);
                let mut log = vec![0u8; log_size + 1];
                nvrtc.nvrtcGetProgramLog(program, log.as_mut_ptr().cast());
                Err(Error::kernel(format!(
                    "NVRTC failed with error {status}: {}",
                    library::text(&log)
                )))
            };
            nvrtc.nvrtcDestroyProgram(&mut program);
            result
        }
    }
}

/// The first folder of CUDA's headers that lies beside a folder of its libraries.
fn find_headers(roots: &[PathBuf]) -> Option<PathBuf> {
    let roots = roots.iter().cloned().chain(library::usual_roots());
    let folders = roots.flat_map(|root| library::folders(&root, "cuda_runtime"));
    let mut beside = folders.flat_map(|folder| [folder.join("include"), folder.join("../include")]);
    beside.find(|folder| folder.join("cuda_fp16.h").is_file())
}

fn file_name(major: u32) -> String {
    if cfg!(windows) { format!("nvrtc64_{major}0_0.dll") } else { format!("libnvrtc.so.{major}") }
}

fn builtins_name([major, minor]: [c_int; 2]) -> String {
    if cfg!(windows) {
        format!("nvrtc-builtins64_{major}{minor}.dll")
    } else {
        format!("libnvrtc-builtins.so.{major}.{minor}")
    }
}
