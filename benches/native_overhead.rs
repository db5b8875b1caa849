//! What a small job and a large transfer cost on CUDA, beside the driver's own calls.
//!
//! With a device's name as its argument, such as `opencl0`, it measures that device by itself.

mod count;

use std::error::Error;
use std::ffi::{c_char, c_int, c_uint, c_void};
use std::ptr::null_mut;
use std::time::Instant;

use count::{CASES, Counter, LEN};
use kernelyard::{Mode, Runtime, Tensor};

const ROUNDS: usize = 9;
const TRANSFER_LEN: usize = 64 << 20;

/// The same kernel as [`count::SHADER`], which the driver compiles.
const PTX: &std::ffi::CStr = c".version 7.0
.target sm_50
.address_size 64
.visible .entry count(.param .u64 x) {
    .reg .b32 i;
    .reg .b64 base, at;
    .reg .f32 v;
    ld.param.u64 base, [x];
    cvta.to.global.u64 base, base;
    mov.u32 i, %tid.x;
    mad.wide.u32 at, i, 4, base;
    ld.global.f32 v, [at];
    add.f32 v, v, 0f3F800000;
    st.global.f32 [at], v;
    ret;
}";

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// One way to do something. It returns a value that every way must agree on.
type Side<'a> = &'a dyn Fn() -> Result<f32>;

fn main() -> Result<()> {
    let device = std::env::args().skip(1).find(|it| !it.starts_with('-')).unwrap_or("cuda0".into());
    let rt = Runtime::builder().devices([&device]).without_profile().build()?;
    let raw = if device == "cuda0" { Some(Raw::new()?) } else { None };
    println!("{}, {}", rt.devices()[0].model, rt.devices()[0].driver);

    let counter = Counter::new(&rt)?;
    for (name, jobs, repeats, is_replayed) in CASES {
        let ours = || Ok(counter.run(jobs, is_replayed)?);
        let times = measure(repeats, &ours, raw.as_ref().map(|raw| move || raw.run(jobs)))?;
        report(name, "µs", times, |seconds| 1e6 * seconds / f64::from(jobs));
    }

    // Both sides start from ordinary memory, and download into new memory, as torch does.
    let rt = Runtime::builder().devices([&device]).without_profile().mode(Mode::Frozen).build()?;
    let (values, large) = (vec![1.5f32; TRANSFER_LEN], rt.zeros::<f32>([TRANSFER_LEN])?);
    large.pin_to(&device)?;
    let (first, speed) = (large.rows(..1)?, |seconds| 4e-9 * TRANSFER_LEN as f64 / seconds);
    let upload = || {
        large.write(&values)?;
        Ok(first.read::<f32>()?[0])
    };
    let times = measure(1, &upload, raw.as_ref().map(|raw| || raw.upload(&values)))?;
    report("upload of 256 MiB", "GB/s", times, speed);
    let times = measure(1, &|| download(&large), raw.as_ref().map(|raw| || raw.download()))?;
    report("download of 256 MiB", "GB/s", times, speed);
    Ok(())
}

fn download(tensor: &Tensor) -> Result<f32> {
    // The write leaves the device with the only copy.
    tensor.rows(..1)?.write(&[1.5f32])?;
    Ok(tensor.read::<f32>()?[TRANSFER_LEN - 1])
}

/// The median seconds of each side, which take turns.
fn measure(repeats: u32, ours: Side, raw: Option<impl Fn() -> Result<f32>>) -> Result<Vec<f64>> {
    let sides = Vec::from_iter([ours].into_iter().chain(raw.as_ref().map(|raw| raw as Side)));
    let (mut times, mut values) = (vec![Vec::new(); sides.len()], vec![0.0; sides.len()]);
    for side in (0..sides.len()).cycle().take(ROUNDS * sides.len()) {
        let started = Instant::now();
        for _ in 0..repeats {
            values[side] = sides[side]()?;
        }
        times[side].push(started.elapsed().as_secs_f64() / f64::from(repeats));
    }
    assert!(values.iter().all(|&value| value == values[0]), "the sides disagree: {values:?}");
    let median = |mut times: Vec<f64>| *times.select_nth_unstable_by(ROUNDS / 2, f64::total_cmp).1;
    Ok(times.into_iter().map(median).collect())
}

fn report(name: &str, unit: &str, times: Vec<f64>, figure: impl Fn(f64) -> f64) {
    let beside = times.get(1).map(|&raw| {
        format!(", raw CUDA {:7.2} {unit}, {:.2}× its time", figure(raw), times[0] / raw)
    });
    println!("{name:<22} {:7.2} {unit}{}", figure(times[0]), beside.unwrap_or_default());
}

type Handle = *mut c_void;

/// Declares functions of cuda.h that return an error if they fail.
macro_rules! driver {
    ($(fn $name:ident($($arg:ident: $type:ty),*);)*) => {
        #[allow(non_snake_case)]
        struct Driver {
            $($name: unsafe extern "system" fn($($type),*) -> c_int,)*
        }

        #[allow(non_snake_case, clippy::too_many_arguments)]
        impl Driver {
            fn load() -> Result<Self> {
                let name = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
                // SAFETY: each signature is the header's, and the library is never unloaded.
                unsafe {
                    let library = Box::leak(Box::new(libloading::Library::new(name)?));
                    Ok(Self { $($name: *library.get(stringify!($name).as_bytes())?,)* })
                }
            }

            $(unsafe fn $name(&self, $($arg: $type),*) -> Result<()> {
                // SAFETY: the caller keeps to what CUDA's manual asks.
                match unsafe { (self.$name)($($arg),*) } {
                    0 => Ok(()),
                    status => Err(format!("{} failed with {status}", stringify!($name)).into()),
                }
            })*
        }
    };
}

driver! {
    fn cuDevicePrimaryCtxRetain(context: &mut Handle, device: c_int);
    fn cuCtxSetCurrent(context: Handle);
    fn cuStreamCreate(stream: &mut Handle, flags: c_uint);
    fn cuStreamSynchronize(stream: Handle);
    fn cuModuleLoadData(module: &mut Handle, image: *const c_char);
    fn cuModuleGetFunction(function: &mut Handle, module: Handle, name: *const c_char);
    fn cuMemAlloc_v2(address: &mut u64, bytes: usize);
    fn cuMemHostAlloc(host: &mut *mut f32, bytes: usize, flags: c_uint);
    fn cuMemcpyHtoDAsync_v2(to: u64, from: *const f32, bytes: usize, stream: Handle);
    fn cuMemcpyDtoHAsync_v2(to: *mut f32, from: u64, bytes: usize, stream: Handle);
    fn cuLaunchKernel(
        function: Handle, x: c_uint, y: c_uint, z: c_uint, i: c_uint, j: c_uint, k: c_uint,
        shared: c_uint, stream: Handle, parameters: *mut Handle, extra: *mut Handle
    );
}

struct Raw {
    driver: Driver,
    stream: Handle,
    function: Handle,
    x: u64,
    large: u64,
    pinned: *mut f32,
}

impl Raw {
    /// The runtime must have started the driver.
    fn new() -> Result<Self> {
        let driver = Driver::load()?;
        let [mut context, mut stream, mut module, mut function] = [null_mut(); 4];
        let (mut x, mut large, mut pinned) = (0, 0, null_mut());
        // SAFETY: each call gets handles that the calls before it have made, and `x` has `LEN` floats.
        unsafe {
            driver.cuDevicePrimaryCtxRetain(&mut context, 0)?;
            driver.cuCtxSetCurrent(context)?;
            driver.cuStreamCreate(&mut stream, 1)?;
            driver.cuModuleLoadData(&mut module, PTX.as_ptr())?;
            driver.cuModuleGetFunction(&mut function, module, c"count".as_ptr())?;
            driver.cuMemAlloc_v2(&mut x, 4 * LEN)?;
            driver.cuMemAlloc_v2(&mut large, 4 * TRANSFER_LEN)?;
            driver.cuMemHostAlloc(&mut pinned, 4 * LEN, 0)?;
            driver.cuMemcpyHtoDAsync_v2(x, [0.0; LEN].as_ptr(), 4 * LEN, stream)?;
            driver.cuStreamSynchronize(stream)?;
        }
        Ok(Self { driver, stream, function, x, large, pinned })
    }

    /// Launches this many times, and waits until it can read the result.
    fn run(&self, launches: u32) -> Result<f32> {
        let Self { driver, stream, function, x, pinned, .. } = self;
        let mut parameters = [std::ptr::from_ref(x).cast_mut().cast()];
        let (parameters, threads) = (parameters.as_mut_ptr(), LEN as c_uint);
        // SAFETY: the kernel takes one pointer to `LEN` floats, and `pinned` has room for as many.
        unsafe {
            for _ in 0..launches {
                driver.cuLaunchKernel(
                    *function,
                    1,
                    1,
                    1,
                    threads,
                    1,
                    1,
                    0,
                    *stream,
                    parameters,
                    null_mut(),
                )?;
            }
            driver.cuMemcpyDtoHAsync_v2(*pinned, *x, 4 * LEN, *stream)?;
            driver.cuStreamSynchronize(*stream)?;
            Ok(**pinned)
        }
    }

    fn upload(&self, values: &[f32]) -> Result<f32> {
        let values = &values[..TRANSFER_LEN];
        // SAFETY: both sides have `TRANSFER_LEN` floats, and the copy ends before this returns.
        unsafe {
            self.driver.cuMemcpyHtoDAsync_v2(
                self.large,
                values.as_ptr(),
                4 * TRANSFER_LEN,
                self.stream,
            )?;
            self.driver.cuStreamSynchronize(self.stream)?;
        }
        Ok(values[0])
    }

    fn download(&self) -> Result<f32> {
        let mut values = vec![0.0; TRANSFER_LEN];
        // SAFETY: both sides have `TRANSFER_LEN` floats, and the copy ends before they are read.
        unsafe {
            self.driver.cuMemcpyDtoHAsync_v2(
                values.as_mut_ptr(),
                self.large,
                4 * TRANSFER_LEN,
                self.stream,
            )?;
            self.driver.cuStreamSynchronize(self.stream)?;
        }
        Ok(values[TRANSFER_LEN - 1])
    }
}
