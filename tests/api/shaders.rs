//! Shaders that were written for something else, and run unchanged.

use kernelyard::{KernelFile, Mode};

use crate::support::{
    RIGHT, assert_has, frozen, message, on, saxpy_reference, saxpy_shader, signed, three_values,
};

fn run(file: KernelFile) -> Vec<f32> {
    let rt = frozen("gpu");
    rt.register(file).unwrap();
    three_values(&rt).unwrap()
}

/// SPIR-V for [`saxpy_shader`], with its names or without.
fn spirv(named: bool) -> Vec<u8> {
    use naga::back::spv::{Options, WriterFlags, write_vec};
    let module = naga::front::wgsl::parse_str(&saxpy_shader("y[i] += p.a * x[i];")).unwrap();
    let mut validator = naga::valid::Validator::new(Default::default(), Default::default());
    let flags = if named { WriterFlags::DEBUG } else { WriterFlags::empty() };
    let options = Options { flags, ..Options::default() };
    let words = write_vec(&module, &validator.validate(&module).unwrap(), &options, None).unwrap();
    bytemuck::cast_slice(&words).to_vec()
}

#[test]
fn a_bind_table_gives_what_the_names_do_not() {
    let source = "
        struct Config { count: u32, scale: f32, extent: vec2u }
        @group(7) @binding(900) var<storage, read_write> accumulator: array<f32>;
        @group(1) @binding(1) var<storage, read_write> input: array<f32>;
        @group(0) @binding(4) var<uniform> config: Config;
        @compute @workgroup_size(1) fn other() { accumulator[0] = 0; }
        @compute @workgroup_size(2)
        fn accumulate(@builtin(global_invocation_id) id: vec3u) {
            if id.x < config.count && all(config.extent == vec2u(4, 9)) {
                accumulator[id.x] += config.scale * input[id.x];
            }
        }";
    let keys = "entry = 'accumulate'\nworkgroups = ['ceil_div(n, 2)']
        bind = { accumulator = 'y', '1.1' = 'x', count = 'n', scale = 'a', extent = ['n + 1', 9] }";
    assert_eq!(run(saxpy_reference("k.wgsl", source, keys)), RIGHT);

    let rt = frozen("gpu");
    let error = |keys: &str| message(rt.register(saxpy_reference("k.wgsl", source, keys)));
    assert_has(
        &error(&keys.replace("'accumulate'", "'acumulate'")),
        &["did you mean `accumulate`?"],
    );
    assert_has(
        &error(&keys.replace("accumulator = 'y',", "")),
        &["k.wgsl:3: `accumulator` is no tensor"],
    );
    assert_has(
        &error(&keys.replace("count = 'n',", "")),
        &["k.wgsl:5: the uniform `count` is no dimension"],
    );
}

#[test]
fn glsl_takes_blocks_push_constants_and_defines() {
    let source = "#version 450
        layout(local_size_x = BLOCK) in;
        layout(set = 0, binding = 0) readonly buffer Input { float x[]; };
        layout(set = 1, binding = 0) buffer Output { float y[]; };
        layout(push_constant) uniform Push { uint n; float a; } push;
        void main() {
            uint i = gl_GlobalInvocationID.x;
            if (i < push.n) y[i] += push.a * x[i];
        }";
    let keys = "tune = { BLOCK = [2, 64] }\nworkgroups = ['ceil_div(n, BLOCK)']";
    assert_eq!(run(saxpy_reference("k.comp", source, keys)), RIGHT);
    let broken = saxpy_reference("k.comp", source.replace("push.a", "scale"), keys);
    assert_has(&message(frozen("gpu").register(broken)), &["k.comp:8: ", "scale"]);
}

#[test]
fn spirv_binds_by_name_or_where_it_is_stripped_by_number() {
    assert_eq!(run(saxpy_reference("k.spv", spirv(true), "workgroups = [1]")), RIGHT);
    let keys = "workgroups = [1]\nbind = { '0.0' = ['a', 'n'], '0.1' = 'x', '0.2' = 'y' }";
    assert_eq!(run(saxpy_reference("k.spv", spirv(false), keys)), RIGHT);

    let rt = frozen("gpu");
    assert_has(
        &message(rt.register(saxpy_reference("k.spv", spirv(false), "workgroups = [1]"))),
        &["k.spv: ", "`bind`"],
    );
    for length in [0, 3, 20, 101, 400] {
        assert_has(
            &message(rt.register(saxpy_reference("k.spv", &spirv(true)[..length], keys))),
            &["k.spv"],
        );
    }
}

#[test]
fn an_array_of_vectors_reaches_the_last_elements_and_leaves_nothing_past_them() {
    let toml = "
        [operation]
        name = 'tally'
        args = [
          { name = 'x', access = 'read_write', type = 'f32', shape = ['n'] },
          { name = 'total', access = 'write', type = 'f32', shape = [] },
        ]
        [[kernel]]
        name = 'k'
        source = 'k.wgsl'
        reference = true
        workgroups = [1]";
    let source = "
        @group(0) @binding(0) var<storage, read_write> x: array<vec4f>;
        @group(0) @binding(1) var<storage, read_write> total: f32;
        @compute @workgroup_size(1)
        fn main() {
            var sum = vec4f();
            for (var i = 0u; i < arrayLength(&x); i++) { sum += x[i]; x[i] += 1; }
            total = sum.x + sum.y + sum.z + sum.w;
        }";
    let rt = frozen("gpu");
    rt.register(KernelFile::from_text("tally.toml", toml).source("k.wgsl", source)).unwrap();
    let (x, total) =
        (rt.tensor([5], &[1.0f32, 2.0, 3.0, 4.0, 50.0]).unwrap(), rt.zeros::<f32>([]).unwrap());
    for expected in [60.0, 65.0, 70.0] {
        rt.job("tally").arg("x", &x).arg("total", &total).submit().unwrap();
        assert_eq!(total.read::<f32>().unwrap(), [expected]);
    }
}

#[test]
fn a_launch_past_the_limit_of_an_axis_is_refused_and_one_spread_over_two_is_whole() {
    const N: usize = 5_000_000;
    let (values, rt) = (signed(N, 1), frozen("gpu"));
    let limit = rt.devices()[0].limits.max_workgroups;
    let (x, y) = (rt.tensor([N], &values).unwrap(), rt.zeros::<f32>([N]).unwrap());
    let job = rt.job("saxpy").arg("x", &x).arg("y", &y).arg("a", 2);

    let source = saxpy_shader("y[i] += p.a * x[i];");
    rt.register(saxpy_reference("k.wgsl", &source, "workgroups = ['ceil_div(n, 64)']")).unwrap();
    assert_has(&message(job.submit()), &["78125 workgroups", &limit.to_string(), "second axis"]);

    let spread = source.replace("id.x", "id.y * 64000 + id.x");
    rt.replace(saxpy_reference("k.wgsl", spread, "workgroups = [1000, 'ceil_div(n, 64000)']"))
        .unwrap();
    job.submit().unwrap();
    assert!(y.read::<f32>().unwrap().iter().zip(&values).all(|(y, x)| *y == 2.0 * x));
}

#[test]
fn an_access_that_the_shader_contradicts_is_an_error() {
    let rt = frozen("gpu");
    let error = |access: &str, body: &str| {
        let toml = include_str!("../saxpy/kernels.toml").replace("read_write", access);
        message(rt.register(
            KernelFile::from_text("f.toml", &toml).source("plain.wgsl", saxpy_shader(body)),
        ))
    };
    assert_has(&error("write", "y[i] += x[i];"), &["plain.wgsl:", "reads `y` before it writes it"]);
    assert_has(&error("read_write", "_ = y[i] + x[i];"), &["plain.wgsl:", "never writes `y`"]);
}

#[test]
fn files_saved_on_windows_are_the_same_kernel() {
    let folder = tempfile::tempdir().unwrap();
    let save = |windows: bool| {
        for (name, text) in [
            ("k.TOML", include_str!("../saxpy/kernels.toml")),
            ("plain.wgsl", include_str!("../saxpy/plain.wgsl")),
        ] {
            let text = if windows {
                format!("\u{feff}{}", text.replace('\n', "\r\n"))
            } else {
                text.into()
            };
            std::fs::write(folder.path().join(name), text).unwrap();
        }
        let rt = on("gpu").mode(Mode::Frozen).kernel_path(folder.path()).build().unwrap();
        let source = rt.kernels().named("saxpy").list()[0].template().source().unwrap().to_owned();
        (three_values(&rt).unwrap(), source)
    };
    assert_eq!(save(true), save(false));
    assert_eq!(save(true).0, RIGHT);
}

#[test]
fn nothing_that_a_shader_reads_is_left_at_zero_or_out_of_reach_without_a_word() {
    let rt = frozen("gpu");
    let with = |from: &str, to: &str, body: &str| {
        saxpy_reference("k.wgsl", saxpy_shader(body).replace(from, to), "workgroups = [1]")
    };
    for member in ["pad", "_A"] {
        let renamed =
            with("a: f32", &format!("{member}: f32"), &format!("y[i] += p.{member} * x[i];"));
        assert_has(
            &message(rt.register(renamed)),
            &[&format!("the uniform `{member}` is no dimension")],
        );
    }
    assert_eq!(run(with("a: f32", "_pad0: u32, a: f32", "y[i] += p.a * x[i];")), RIGHT);

    rt.register(with("x: array<f32>", "x: array<f32, 2>", "y[i] += p.a * x[i];")).unwrap();
    assert_has(
        &message(three_values(&rt)),
        &["`x`: it has 12 bytes, and the shader's variable takes 8"],
    );
}

#[test]
fn older_glsl_with_a_write_only_buffer_is_read_at_a_size_that_it_is_meant_for() {
    let toml = include_str!("../saxpy/kernels.toml")
        .replace("read_write", "write")
        .replace("plain.wgsl", "k.comp");
    let toml = format!("{toml}when = ['n < 4']\nparams = {{ ON = true, GAIN = 6.0 }}");
    let source = "#version 430
layout(local_size_x = 64) in; // {% set n = n + 0 %} {{ ON }}
layout(binding = 0) buffer X { float x[]; };
layout(binding = 1) writeonly buffer Y { float y[]; };
layout(binding = 2) uniform U { float a; float GAIN; };
void main() {
float room[{{ 4 - n }}];
#if ON
if (gl_GlobalInvocationID.x < {{ n }}) y[gl_GlobalInvocationID.x] = GAIN * a * x[gl_GlobalInvocationID.x];
#endif
}";
    assert_eq!(run(KernelFile::from_text("k.toml", &toml).source("k.comp", source)), RIGHT);
}

#[test]
fn rows_of_three_are_not_taken_for_padded_vectors_and_huge_rows_do_not_overflow() {
    let register = |row: &str| {
        let toml = format!(
            "[operation]\nname = 'clear'
            args = [{{ name = 'x', access = 'write', type = 'f32', shape = ['n', {row}] }}]
            [[kernel]]\nname = 'k'\nsource = 'k.wgsl'\nreference = true\nworkgroups = [1]"
        );
        let source = "@group(0) @binding(0) var<storage, read_write> x: array<vec3f>;
            @compute @workgroup_size(1) fn main() { x[0] = vec3f(); }";
        frozen("gpu").register(KernelFile::from_text("clear.toml", &toml).source("k.wgsl", source))
    };
    assert_has(&message(register("3")), &["16 bytes apart", "12 bytes long"]);
    assert!(register("4").is_ok());
    assert!(register(&i64::MAX.to_string()).is_ok());
}
