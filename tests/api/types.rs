//! bf16, i64 and bool tensors, in users' kernels and in their proofs.

use kernelyard::{CheckOutcome, CpuCall, DType, Element, KernelFile, Problem, Runtime, bf16};

use crate::c_sources::{compile_with_nvrtc, prelude};
use crate::support::{assert_has, frozen, frozen_on_each, gpus, message, native_devices, outcome};

/// Past 2⁵³, with low bits that an f64 would lose.
const BIG: i64 = 0x5123_4567_89ab_cdef;

/// `y` from `x` and the scalar `s`, each with these keys, and then these kernels.
fn operation([x, y, s]: [&str; 3], kernels: &str) -> KernelFile {
    let toml = format!(
        "[operation]\nname = 'op'\nargs = [
          {{ name = 'x', access = 'read', shape = ['n'], {x} }},
          {{ name = 'y', access = 'write', shape = ['n'], {y} }},
          {{ name = 's', role = 'value', {s} }},
        ]\n{kernels}"
    );
    KernelFile::from_text("op.toml", &toml)
}

const I64: &str = "type = 'i64'";
const BOOL: &str = "type = 'bool'";
const BF16: &str = "type = 'bf16'";

fn shader(types: [&str; 3], name: &str, text: &str) -> KernelFile {
    let kernel =
        format!("[[kernel]]\nname = 'k'\nsource = '{name}'\nreference = true\nworkgroups = ['n']");
    operation(types, &kernel).source(name, text)
}

fn run<T: Element, U: Element>(rt: &Runtime, x: &[T], s: impl Into<kernelyard::Value>) -> Vec<U> {
    let (x, y) = (rt.tensor([x.len()], x).unwrap(), rt.zeros::<U>([x.len()]).unwrap());
    rt.job("op").arg("x", &x).arg("y", &y).arg("s", s.into()).submit().unwrap();
    y.read().unwrap()
}

/// Gives the element of `y` at an index, from `x` and `s`.
type Function<T, U> = fn(&[T], i64, usize) -> U;

/// What a check says of a function, beside a reference.
fn check<T: Element, U: Element>(
    types: [&str; 3],
    [reference, candidate]: [Function<T, U>; 2],
) -> CheckOutcome {
    let each = |element: Function<T, U>| {
        move |call: &mut CpuCall<'_>| {
            let (x, s) = (call.input::<T>("x")?, call.integer("s")?);
            call.output("y")?.iter_mut().enumerate().for_each(|(at, y)| *y = element(x, s, at));
            Ok(())
        }
    };
    let kernels = "[[kernel]]\nname = 'a'\nfunction = 'a'\nreference = true
        [[kernel]]\nname = 'b'\nfunction = 'b'";
    let file = operation(types, kernels).function("a", "1", each(reference));
    let rt = frozen("cpu");
    outcome(&rt, &rt.register(file.function("b", "1", each(candidate))).unwrap()[1])
}

#[track_caller]
fn assert_fails(outcome: CheckOutcome, parts: &[&str]) {
    assert!(matches!(outcome, CheckOutcome::Failed { .. }), "{outcome:?}");
    assert_has(&format!("{outcome:?}"), parts);
}

#[test]
fn each_type_keeps_its_values_and_its_name() {
    let rt = frozen("cpu");
    let wholes = rt.tensor([3], &[i64::MIN, BIG, -1]).unwrap();
    assert_eq!(wholes.rows(1..).unwrap().read::<i64>().unwrap(), [BIG, -1]);
    let flags = rt.tensor_from_bytes([3], DType::Bool, &[0, 1, 200]).unwrap();
    assert_eq!(flags.read::<bool>().unwrap(), [false, true, true]);
    assert_has(&message(flags.read::<u8>()), &["holds bool, not u8"]);
    let floats = rt.zeros::<bf16>([2]).unwrap();
    assert_eq!([wholes, floats].map(|it| it.dtype().to_string()), ["i64", "bf16"]);
}

#[test]
fn any_byte_that_a_shader_writes_is_read_as_a_valid_bool() {
    let text = "@group(0) @binding(0) var<storage, read_write> y: array<u32>;
        @compute @workgroup_size(1) fn main() { y[0] = 0xff000201u; }";
    let toml = "[operation]\nname = 'count'\nargs = [
          { name = 'x', access = 'read', type = 'bool', shape = ['n'] },
          { name = 'y', access = 'write', type = 'u8', shape = ['n'] },
        ]\n[[kernel]]\nname = 'k'\nfunction = 'k'\nreference = true";
    let count = KernelFile::from_text("count.toml", toml).function("k", "1", |call| {
        let x = call.input::<bool>("x")?;
        call.output::<u8>("y")?.copy_from_slice(bytemuck::cast_slice(x));
        Ok(())
    });
    for gpu in gpus() {
        let rt = crate::support::on("cpu").devices(["cpu", gpu]).build().unwrap();
        rt.register(shader([BOOL; 3], "k.wgsl", text)).unwrap();
        rt.register(count.clone()).unwrap();
        let [x, y] = [(); 2].map(|()| rt.zeros::<bool>([4]).unwrap());
        rt.job("op").arg("x", &x).arg("y", &y).arg("s", true).submit().unwrap();
        assert_eq!(y.read_bytes().unwrap(), [1, 1, 0, 1]);
        assert_eq!(y.read::<bool>().unwrap(), [true, true, false, true]);
        let seen = rt.zeros::<u8>([4]).unwrap();
        rt.job("count").arg("x", &y).arg("y", &seen).submit().unwrap();
        assert_eq!(seen.read::<u8>().unwrap(), [1, 1, 0, 1]);
    }
}

#[test]
fn shaders_take_i64_tensors_and_scalars_exactly() {
    let wgsl = "@group(0) @binding(0) var<storage, read> x: array<i64>;
        @group(0) @binding(1) var<storage, read_write> y: array<i64>;
        @group(0) @binding(2) var<uniform> s: i64;
        @compute @workgroup_size(1) fn main(@builtin(workgroup_id) id: vec3u) { y[id.x] = x[id.x] + s; }";
    let glsl = "#version 450\n#extension GL_ARB_gpu_shader_int64 : require
        layout(binding = 0) readonly buffer X { int64_t x[]; };
        layout(binding = 1) buffer Y { int64_t y[]; };
        layout(binding = 2) uniform S { int64_t s; };
        void main() { y[gl_WorkGroupID.x] = x[gl_WorkGroupID.x] + s; }";
    let sources = gpus().into_iter().map(|gpu| (gpu, "k.wgsl", wgsl));
    let vulkan = gpus().into_iter().filter(|gpu| gpu.starts_with("gpu"));
    for (gpu, name, text) in sources.chain(vulkan.map(|gpu| (gpu, "k.comp", glsl))) {
        let rt = frozen(gpu);
        rt.register(shader([I64; 3], name, text)).unwrap();
        assert_eq!(run::<i64, i64>(&rt, &[1, -BIG, i64::MIN], BIG), [BIG + 1, 0, i64::MIN + BIG]);
        let floats = rt.replace(shader(
            [I64; 3],
            "k.wgsl",
            &wgsl.replace("<i64>", "<f32>").replace("+ s", ""),
        ));
        assert_has(&message(floats), &["holds f32 in the shader", "holds i64"]);
    }
}

#[test]
fn a_shader_reads_bf16_as_words_and_writes_it_as_16_bit_integers() {
    let text = "enable wgpu_int16;
        @group(0) @binding(0) var<storage, read> x: array<u32>;
        @group(0) @binding(1) var<storage, read_write> y: array<u16>;
        @group(0) @binding(2) var<uniform> s: f32;
        @compute @workgroup_size(1) fn main(@builtin(workgroup_id) id: vec3u) {
            let value = bitcast<f32>((x[id.x / 2] >> (id.x % 2 * 16)) << 16);
            y[id.x] = u16(bitcast<u32>(value * s) >> 16);
        }";
    for rt in gpus().into_iter().map(frozen) {
        rt.register(shader([BF16; 3], "k.wgsl", text)).unwrap();
        let x = [1.5, -3e30, 0.125].map(bf16::from_f32);
        assert_eq!(run::<bf16, bf16>(&rt, &x, 2.0), x.map(|x| x + x));
    }
}

#[test]
fn cuda_and_opencl_kernels_take_the_types_and_refuse_others() {
    let file = |device: &str, declared: &str| {
        let name = if device.starts_with("cuda") { "k.cu" } else { "k.cl" };
        let toml = format!(
            "[operation]\nname = 'op'\ntypes = {{ T = ['i64'], U = ['bool'] }}\nargs = [
              {{ name = 'x', access = 'read', type = 'T', shape = ['n'] }},
              {{ name = 'bits', access = 'read', type = 'bf16', shape = ['m'], optional = true }},
              {{ name = 'y', access = 'write', type = 'U', shape = ['n'] }},
              {{ name = 's', type = 'i64', role = 'value' }},
            ]\n[[kernel]]\nname = 'k'\nsource = '{name}'\nreference = true\nentry = 'above'
            arguments = ['x', 'y', 's', 'bits']\nworkgroup_size = [1]\nworkgroups = ['n']"
        );
        let code = format!(
            "{}KERNEL above(GLOBAL const T* x, GLOBAL U* y, T s, GLOBAL {declared}* bits) {{
                y[INDEX] = x[INDEX] > s;
            }}",
            prelude(device)
        );
        KernelFile::from_text("op.toml", &toml).source(name, code)
    };
    for device in native_devices() {
        let rt = frozen(device);
        rt.register(file(device, "unsigned short")).unwrap();
        assert_eq!(run::<i64, bool>(&rt, &[BIG - 1, BIG, BIG + 1], BIG), [false, false, true]);
    }
    let rt = frozen("opencl0");
    for (declared, is_right) in [("unsigned short", true), ("float", false)] {
        let kernel =
            rt.replace(file("cuda", declared)).or_else(|_| rt.register(file("cuda", declared)));
        let problem = Problem::new(&rt.operation("op").unwrap(), [("n", 3)]).unwrap();
        match compile_with_nvrtc(&rt, &kernel.unwrap()[0], &problem) {
            Ok(()) => assert!(is_right),
            Err(error) => assert_has(&error.to_string(), &["pointer to f32", "tensor of bf16"]),
        }
    }
}

#[test]
fn a_kernel_that_is_wrong_only_in_the_low_bits_of_an_i64_is_caught() {
    type Kernel = Function<i64, i64>;
    let right: Kernel = |x, s, at| x[at].wrapping_add(s);
    assert_eq!(check([I64; 3], [right, |x, s, at| s.wrapping_add(x[at])]), CheckOutcome::Passed);
    let rounds_the_tensor: Kernel = |x, s, at| (x[at] as f64 as i64).wrapping_add(s);
    assert_fails(check([I64; 3], [right, rounds_the_tensor]), &["`y`["]);
    let rounds_the_scalar: Kernel = |x, s, at| x[at].wrapping_add(s as f64 as i64);
    assert_fails(check([I64; 3], [right, rounds_the_scalar]), &["`s` is large"]);

    let rises = [
        |x: &[i64], _, at: usize| x[at] > x[at / 2],
        |x: &[i64], _, at: usize| x[at] as f64 > x[at / 2] as f64,
    ];
    assert_fails(check([I64, BOOL, I64], rises), &["a large common offset"]);
}

#[test]
fn generated_i64_data_keeps_its_range_and_its_order_exactly() {
    const LAST: i64 = (1 << 61) - 1;

    let keys = format!("{I64}, range = [{}, {LAST}]", -LAST);
    let clamps =
        check([&keys, I64, I64], [|x: &[i64], _, at| x[at], |x, _, at| x[at].clamp(-LAST, LAST)]);
    assert_eq!(clamps, CheckOutcome::Passed);
    let keys = format!("{I64}, data = 'sorted'");
    let peak = check(
        [&keys, I64, I64],
        [|x: &[i64], _, at| x[at], |x, _, at| x[at].max(x[at.max(1) - 1])],
    );
    assert_eq!(peak, CheckOutcome::Passed);
}

#[test]
fn bf16_may_round_another_way_but_may_not_hold_a_long_sum() {
    fn window(x: &[bf16], at: usize) -> impl DoubleEndedIterator<Item = bf16> {
        (0..1024).map(move |step| x[(at + step) % x.len()])
    }
    type Kernel = Function<bf16, bf16>;
    let types = [BF16, BF16, I64];
    let square: Kernel = |x, _, at| bf16::from_f32(x[at].to_f32() * x[at].to_f32() * 0.3);
    let in_steps: Kernel = |x, _, at| bf16::from_f32((x[at] * x[at]).to_f32() * 0.3);
    assert_eq!(check(types, [square, in_steps]), CheckOutcome::Passed);
    let off: Kernel = |x, _, at| bf16::from_f32(x[at].to_f32() * x[at].to_f32() * 0.33);
    assert_fails(check(types, [square, off]), &["`y`["]);

    let wide: Kernel = |x, _, at| bf16::from_f32(window(x, at).map(|x| x.to_f32().abs()).sum());
    let narrow: Kernel = |x, _, at| window(x, at).fold(bf16::ZERO, |sum, x| sum + x.max(-x));
    assert_fails(check(types, [wide, narrow]), &["`y`["]);
}

#[test]
fn an_i64_index_is_checked_in_all_its_bits() {
    let keys = format!("{I64}, below = 'n'");
    let text = "@group(0) @binding(0) var<storage, read> x: array<vec2u>;
        @group(0) @binding(1) var<storage, read_write> y: array<vec2u>;
        @compute @workgroup_size(1) fn main(@builtin(workgroup_id) id: vec3u) { y[id.x] = x[x[id.x].x]; }";
    let kernels = "[[kernel]]\nname = 'k'\nsource = 'k.wgsl'\nreference = true\nworkgroups = ['n']
        [[kernel]]\nname = 'f'\nfunction = 'f'\nreference = true";
    let file = operation([&keys, I64, I64], kernels).source("k.wgsl", text);
    let file = file.function("f", "1", |call| {
        let x = call.input::<i64>("x")?;
        call.output("y")?.iter_mut().zip(x).for_each(|(y, &at)| *y = x[at as usize]);
        Ok(())
    });
    for rt in frozen_on_each() {
        rt.register(file.clone()).unwrap();
        assert_eq!(run::<i64, i64>(&rt, &[2, 0, 1], 0), [1, 2, 0]);
        for index in [3, -1, 1 << 32, i64::MIN + 1] {
            let (x, y) =
                (rt.tensor([3], &[2, index, 1i64]).unwrap(), rt.zeros::<i64>([3]).unwrap());
            let job = rt.job("op").arg("x", &x).arg("y", &y).arg("s", 0).submit().unwrap();
            assert_has(&message(job.wait()), &[&format!("`x` holds {index},")]);
        }
    }
}
