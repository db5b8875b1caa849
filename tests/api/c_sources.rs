//! Users' own .cu and .cl files: how they are compiled, checked and called.

use kernelyard::{
    Constraints, KernelDescriptor, KernelFile, Mode, Problem, Result, Runtime, Standing,
};
use kernelyard_core::kernel::CodeKind;
use kernelyard_native::cuda::Nvrtc;
use kernelyard_shader::c_functions;

use crate::learning::{FAST, shaders};
use crate::support::{RIGHT, assert_has, frozen, message, native_devices, on};
use crate::support::{saxpy_reference, three_values};

const LAUNCH: &str = "workgroup_size = [64]\nworkgroups = ['ceil_div(n, 64)']";

/// Lets one text be both CUDA and OpenCL.
pub fn prelude(device: &str) -> &'static str {
    if device.starts_with("cuda") {
        "#define KERNEL __global__ void\n#define GLOBAL\n#define INDEX (blockIdx.x * blockDim.x + threadIdx.x)\n"
    } else {
        "#define KERNEL __kernel void\n#define GLOBAL __global\n#define INDEX get_global_id(0)\n"
    }
}

/// `saxpy` with a reference in the device's language. The code starts at line 4.
fn reference(device: &str, code: &str, keys: &str) -> KernelFile {
    let name = if device.starts_with("cuda") { "k.cu" } else { "k.cl" };
    saxpy_reference(name, format!("{}{code}", prelude(device)), keys)
}

fn function(parameters: &str, body: &str) -> String {
    format!("KERNEL saxpy({parameters}) {{\nint i = INDEX;\nif (i < n) {{ {body} }}\n}}")
}

const PARAMETERS: &str = "GLOBAL float* y, GLOBAL const float* x, float a, int n";

fn keys(arguments: &str) -> String {
    format!("entry = 'saxpy'\narguments = [{arguments}]\n{LAUNCH}\n")
}

const ARGUMENTS: &str = "'y', 'x', 'a', 'n'";

/// Compiles a kernel of `saxpy` on `opencl0`, or for `cuda` with NVRTC alone.
fn compile(api: &str, file: KernelFile) -> Result<()> {
    let rt = frozen("opencl0");
    let kernel = rt.register(file)?.remove(0);
    let problem = Problem::new(&rt.operation("saxpy")?, [("n", 100)])?;
    if api == "cuda" {
        return compile_with_nvrtc(&rt, &kernel, &problem);
    }
    let variant = kernel.template().instantiate(&problem, &rt.devices()[0], &[])?;
    rt.compile(&variant, "opencl0").map(drop)
}

/// NVRTC needs no card, so this runs everywhere.
pub fn compile_with_nvrtc(
    rt: &Runtime,
    kernel: &KernelDescriptor,
    problem: &Problem,
) -> Result<()> {
    let mut device = rt.devices()[0].clone();
    device.accepted_code = &[CodeKind::Cuda];
    let environment = concat!(env!("CARGO_MANIFEST_DIR"), "/target/python");
    let nvrtc = Nvrtc::find(90, 13, &[environment.into()]).expect("scripts/test installs it");
    let functions = c_functions(&kernel.template().instantiate(problem, &device, &[])?)?;
    assert!(!functions.is_empty());
    functions.iter().try_for_each(|function| nvrtc.compile_c(function)?.check(function))
}

#[test]
fn parameters_includes_options_and_passes_all_reach_the_code() {
    let code = r#"#include "lib/scale.h"
        #include "lib/scale.h"
        KERNEL product(GLOBAL real* t, GLOBAL const real* x, real a, long n) {
            if (INDEX < n) t[INDEX] = scale(a, x[INDEX]) * HALVES / DIVISOR;
        }
        KERNEL add(GLOBAL float* y, GLOBAL const float* t, unsigned char share, unsigned n) {
            if (INDEX < n) y[INDEX] += t[INDEX] / share;
        }"#;
    let keys = "tune = { HALVES = [2] }\noptions = ['-DDIVISOR=2']\nworkgroup_size = [64]
        scratch = [{ name = 't', type = 'f32', shape = ['n'] }]
        [[kernel.pass]]\nentry = 'product'\narguments = ['t', 'x', 'a', 'n']\nworkgroups = ['ceil_div(n, 64)']
        [[kernel.pass]]\nentry = 'add'\narguments = ['y', 't', 2, 'n']\nrepeat = 2\nworkgroups = ['ceil_div(n, 64)']";
    let file = |device: &str| {
        let qualifier = if device.starts_with("cuda") { "__device__" } else { "" };
        let scale = format!(
            "#pragma once\n#include \"../real.h\"\n{qualifier} real scale(real a, real x) {{ return a * x; }}"
        );
        reference(device, code, keys)
            .source("lib/scale.h", scale)
            .source("real.h", "typedef float real;")
    };
    compile("cuda", file("cuda")).unwrap();
    for device in native_devices() {
        let rt = frozen(device);
        let kernel = rt.register(file(device)).unwrap().remove(0);
        assert_eq!(three_values(&rt).unwrap(), RIGHT);
        // A check runs it in the helper process.
        assert_eq!(crate::support::outcome(&rt, &kernel), kernelyard::CheckOutcome::Passed);

        let edited = rt.replace(file(device).source("real.h", "typedef float real; ")).unwrap();
        assert_ne!(edited[0].template().fingerprint, kernel.template().fingerprint);
    }
}

#[test]
fn a_parameter_wins_over_the_codes_own_value_and_is_seen_behind_any_string() {
    let code = r#"#ifndef some_tuner
        #undef GAIN
        #define GAIN \
            0
        #endif
        #define QUOTE '"' /* "
        */
        #define PATTERN "\"/*"
        #if IS_ON
        #define SCALE (GAIN * a)
        #else
        #define SCALE 0
        #endif
        typedef char lines_keep_their_numbers[__LINE__ == 17 ? 1 : -1];
        typedef char both_are_set[GAIN == 1 && IS_ON ? 1 : -1];
        "#;
    let code = format!("{code}{}", function(PARAMETERS, "y[i] += SCALE * x[i];"));
    let keys = keys(ARGUMENTS) + "params = { GAIN = 1, IS_ON = true }";
    compile("cuda", reference("cuda", &code, &keys)).unwrap();
    for device in native_devices() {
        let rt = frozen(device);
        rt.register(reference(device, &code, &keys)).unwrap();
        assert_eq!(three_values(&rt).unwrap(), RIGHT);
    }
}

#[test]
fn a_compile_error_names_the_users_file_and_line() {
    for (api, [in_main, in_header]) in
        [("cuda", ["k.cu(9)", "bad.h(2)"]), ("opencl", ["k.cl:9:", "bad.h:2:"])]
    {
        let code = format!(
            "#if 0\n#include \"bad.h\"\n#endif\n{}",
            function(PARAMETERS, "y[i] = GAIN * misspelt;")
        );
        let keys = keys(ARGUMENTS) + "params = { GAIN = 2 }";
        let file = |code: &str| {
            reference(api, code, &keys).source("bad.h", "\nint broken(nothing here;\n\n")
        };
        assert_has(&message(compile(api, file(&code))), &[in_main, "misspelt"]);
        assert_has(&message(compile(api, file(&code.replace("#if 0", "#if 1")))), &[in_header]);
    }
}

#[test]
fn arguments_that_differ_from_the_parameters_are_refused() {
    let types = "typedef int whole; typedef float4 wide; typedef struct { int a[300]; } big;\n";
    for api in ["cuda", "opencl"] {
        let compile = |parameters: &str, arguments| {
            compile(
                api,
                reference(api, &format!("{types}{}", function(parameters, "")), &keys(arguments)),
            )
        };
        let with_x = |x| PARAMETERS.replace("const float*", x);
        for (parameters, arguments, why) in [
            (PARAMETERS.into(), "'y', 'x', 'n'", "`saxpy` has 4 parameters, and `arguments` has 3"),
            (
                PARAMETERS.into(),
                "'y', 'x', 'n', 'a'",
                "parameter 3 of `saxpy` is f32, but `n` is an integer",
            ),
            (PARAMETERS.into(), "'y', 'x', 'a', 'a'", "is i32, but `a` is a float"),
            (PARAMETERS.into(), "'y', 'n', 'a', 'n'", "is a pointer to f32, but `n` is an integer"),
            (with_x("whole*"), ARGUMENTS, "is a pointer to i32, but `x` is a tensor of f32"),
            (with_x("big*"), ARGUMENTS, "is a pointer to a type of 1200 bytes"),
        ] {
            assert_has(&message(compile(&parameters, arguments)), &[why]);
        }
        compile(&with_x("const wide*"), ARGUMENTS).unwrap();
    }
}

#[test]
fn a_pointer_to_one_of_cudas_16_bit_floats_takes_no_tensor_of_the_other() {
    let compile = |pointee: &str, dtype: &str| {
        let file = format!(
            "[operation]\nname = 'saxpy'\nargs = [{{ name = 'y', access = 'write', type = '{dtype}', shape = ['n'] }}]
            [[kernel]]\nname = 'k'\nsource = 'k.cu'\nreference = true\n{}",
            keys("'y'")
        );
        let code = format!(
            "struct __half {{ short bits; }};\nstruct __nv_bfloat16 {{ short bits; }};
            struct __half2 {{ __half x, y; }};\n__global__ void saxpy({pointee}* y) {{}}"
        );
        compile("cuda", KernelFile::from_text("k.toml", &file).source("k.cu", code))
    };
    compile("__half2", "f16").unwrap();
    compile("__nv_bfloat16", "bf16").unwrap();
    assert_has(&message(compile("__half2", "bf16")), &["a pointer to f16 vectors, but"]);
    assert_has(&message(compile("__nv_bfloat16", "f16")), &["a pointer to bf16, but"]);
}

#[test]
fn a_number_that_its_parameter_cannot_hold_fails_the_job() {
    for device in native_devices() {
        let (rt, code) =
            (frozen(device), function(&PARAMETERS.replace("int n", "unsigned char n"), ""));
        rt.register(reference(device, &code, &keys("'y', 'x', 'a', '100 * n'"))).unwrap();
        assert_has(&message(three_values(&rt)), &["`100 * n` is 300", "u8"]);
    }
}

#[test]
fn mistakes_in_the_table_are_found_at_registration() {
    let (rt, right) = (frozen("opencl0"), keys(ARGUMENTS));
    for (keys, why) in [
        (LAUNCH.into(), "needs `entry`, `arguments`"),
        (keys("'y', 'z'"), "there is no argument, dimension or parameter `z`"),
        (keys("'x', 'a', 'n'"), "never writes `y`"),
        (right.replace("'saxpy'", "'saxy'"), "no function `saxy`; did you mean `saxpy`?"),
        (right.replace("'saxpy'", "'saxpy); int z = (0'"), "is no function's name"),
        (format!("{right}shared_bytes = 8"), "`shared_bytes` is for CUDA"),
        (format!("{right}params = {{ GAIN = \"1\\n#error\" }}"), "does not fit a `#define`"),
    ] {
        let file = reference("opencl", &function(PARAMETERS, "y[i] = GAIN;"), &keys);
        assert_has(&message(rt.register(file)), &["saxpy.toml:", why]);
    }
    let shader = saxpy_reference("k.wgsl", crate::support::saxpy_shader(FAST), &right);
    assert_has(&message(rt.register(shader)), &["`arguments` is for .cu and .cl sources"]);
}

#[test]
fn a_cuda_template_takes_parameters_and_more_shared_memory_than_the_default() {
    let code = "namespace mine { template <typename T, int BLOCK>
        __global__ void saxpy(T* __restrict__ y, const T* __restrict__ x, double a, size_t n) {
            static_assert(BLOCK == 64 && sizeof(T) == 4, \"\");
            extern __shared__ float far[];
            far[15000 + threadIdx.x] = a;
            __syncthreads();
            if (INDEX < n) y[INDEX] += far[15000] * x[INDEX];
        } }";
    let keys = keys(ARGUMENTS).replace("'saxpy'", "'mine::saxpy<T, BLOCK>'")
        + "params = { T = 'f32' }\ntune = { BLOCK = [64] }\nshared_bytes = 62000";
    compile("cuda", reference("cuda", code, &keys)).unwrap();
    for device in native_devices().into_iter().filter(|name| name.starts_with("cuda")) {
        let rt = frozen(device);
        rt.register(reference(device, code, &keys)).unwrap();
        assert_eq!(three_values(&rt).unwrap(), RIGHT);
    }
}

#[test]
fn the_examples_cuda_kernel_compiles() {
    let file = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/cuda_and_opencl/kernels.toml");
    let rt = frozen("opencl0");
    let kernels = rt.register(KernelFile::open(file).unwrap()).unwrap();
    let problem = Problem::new(&rt.operation("fir").unwrap(), [("n", 100), ("taps", 5)]).unwrap();
    compile_with_nvrtc(&rt, &kernels[1], &problem).unwrap();
}

#[test]
fn an_index_out_of_range_fails_the_job_before_the_kernel_runs() {
    let code = "KERNEL pick(GLOBAL float* out, GLOBAL const float* x, GLOBAL const unsigned* at) {
        out[INDEX] = x[at[INDEX]];
    }";
    for device in native_devices() {
        let name = if device.starts_with("cuda") { "k.cu" } else { "k.cl" };
        let text = format!(
            "[operation]\nname = 'pick'\nargs = [
               {{ name = 'x', access = 'read', type = 'f32', shape = ['n'] }},
               {{ name = 'at', access = 'read', type = 'u32', shape = ['m'], below = 'n' }},
               {{ name = 'out', access = 'write', type = 'f32', shape = ['m'] }}]
             [[kernel]]\nname = 'k'\nsource = '{name}'\nreference = true\nentry = 'pick'
             arguments = ['out', 'x', 'at']\nworkgroup_size = [1]\nworkgroups = ['m']"
        );
        let rt = frozen(device);
        rt.register(
            KernelFile::from_text("pick.toml", &text)
                .source(name, format!("{}{code}", prelude(device))),
        )
        .unwrap();
        let pick = |index: u32| {
            let (x, at) = (rt.tensor([2], &[5f32, 7.0])?, rt.tensor([1], &[index])?);
            let out = rt.zeros::<f32>([1])?;
            rt.job("pick").arg("x", &x).arg("at", &at).arg("out", &out).submit()?;
            out.read::<f32>()
        };
        assert_has(&message(pick(2)), &["`at` holds 2"]);
        assert_eq!(pick(1).unwrap(), [7.0]);
    }
}

/// One more kernel for `saxpy`, in the device's language, that runs `body` for each index `i`.
pub fn variant(device: &str, name: &str, body: &str) -> KernelFile {
    let source = if device.starts_with("cuda") { "k.cu" } else { "k.cl" };
    let text = format!(
        "operation = 'saxpy'\n[[kernel]]\nname = '{name}'\nsource = '{source}'\n{}",
        keys(ARGUMENTS)
    );
    KernelFile::from_text(&format!("{name}.toml"), &text)
        .source(source, format!("{}{}", prelude(device), function(PARAMETERS, body)))
}

#[test]
fn a_variant_is_proven_against_a_shader_and_then_serves() {
    for device in native_devices() {
        let only = Constraints::new().kernels(["own"]);
        let rt = on(device).constrain(only).build().unwrap();
        rt.register(shaders(FAST, &[])).unwrap();
        rt.register(variant(device, "own", "y[i] += a * x[i];")).unwrap();
        assert_eq!(three_values(&rt).unwrap(), RIGHT);
        let problem = Problem::new(&rt.operation("saxpy").unwrap(), [("n", 3)]).unwrap();
        let chosen = rt.explain(&problem).unwrap().chosen;
        assert_eq!((&*chosen.kernel, chosen.standing), ("own", Standing::Proven));
    }
}

#[test]
fn an_opencl_kernel_opens_a_standby_device() {
    let rt = Runtime::builder()
        .without_profile()
        .disk_cache_limit(0)
        .mode(Mode::Frozen)
        .build()
        .unwrap();
    assert!(rt.standby_devices().iter().any(|device| device.name == "opencl0"));
    rt.register(reference("opencl", &function(PARAMETERS, "y[i] += a * x[i];"), &keys(ARGUMENTS)))
        .unwrap();
    assert_eq!(three_values(&rt).unwrap(), RIGHT);
}
