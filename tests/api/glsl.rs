//! GLSL and SPIR-V mean what their specifications say.

use std::process::Command;

use kernelyard::{CheckOutcome, KernelFile, Result};

use crate::support::{assert_has, frozen, message, outcome};

const BUFFERS: &str = "layout(binding = 0) readonly buffer In { float x[]; };
layout(binding = 1) buffer Out { float y[]; };";

fn file(source: &str, access: &str, keys: &str) -> KernelFile {
    let toml = format!(
        "[operation]\nname = 'case'\nargs = [
          {{ name = 'x', access = 'read', type = 'f32', shape = ['n'] }},
          {{ name = 'y', access = '{access}', type = 'f32', shape = ['m'] }},
        ]
        [[kernel]]\nname = 'k'\nsource = '{source}'\nreference = true\nworkgroups = [1]\n{keys}"
    );
    KernelFile::from_text("case.toml", &toml)
}

fn shader(code: &str) -> String {
    format!("#version 450\n{BUFFERS}\n{code}")
}

fn run(file: KernelFile, x: &[f32], results: usize) -> Result<Vec<f32>> {
    let rt = frozen("gpu");
    rt.register(file)?;
    let (x, y) = (rt.tensor([x.len()], x)?, rt.zeros::<f32>([results])?);
    rt.job("case").arg("x", &x).arg("y", &y).submit()?;
    y.read()
}

fn compiled(name: &str, source: &str, flags: &[&str]) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(name), source).unwrap();
    let mut glslc = Command::new("glslc");
    let glslc = glslc.args(["-fshader-stage=compute", "-o", "-"]).args(flags).arg(name);
    let output = glslc.current_dir(&folder).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

/// The shader as GLSL, and as SPIR-V in the forms that compilers give.
fn forms(code: &str, access: &str) -> Vec<KernelFile> {
    let (source, keys) = (shader(code), "bind = { '0.0' = 'x', '0.1' = 'y' }");
    let flags: [&[&str]; 3] = [&["-g"], &["-O"], &["-O", "--target-env=vulkan1.3"]];
    let binary =
        |flags| file("k.spv", access, keys).source("k.spv", compiled("k.comp", &source, flags));
    let text = file("k.comp", access, keys).source("k.comp", &source);
    [text].into_iter().chain(flags.map(binary)).collect()
}

#[test]
fn ordinary_code_gives_what_the_language_says() {
    let cases: [(&str, &[f32], &[f32]); 7] = [
        (
            "float calls = 0; bool touch() { calls++; return true; }
            void main() { y[1] = x[0] > 5 && touch() ? 7 : 8; if (x[0] < 5 || touch()) y[0] = calls + 2; }",
            &[1.0],
            &[2.0, 8.0],
        ),
        (
            "void main() { int i = 0; do { if (++i % 2 == 1) continue; y[0] += i; } while (i < int(x[0])); }",
            &[7.0],
            &[12.0],
        ),
        (
            "void swap(inout float a, inout float b) { float t = a; a = b; b = t; }
            void main() { vec3 v = vec3(x[0], x[1], x[2]); swap(v.z, v.x); y[0] = v.x; y[1] = v.z; }",
            &[1.0, 2.0, 3.0],
            &[3.0, 1.0],
        ),
        (
            "void main() { y[0] = float(x[0] != x[1]); y[1] = float(isnan(x[0])); y[2] = max(-1.0 / 0.0, x[1]); }",
            &[f32::NAN, -4.0],
            &[1.0, 1.0, -4.0],
        ),
        (
            "void main() { switch (int(x[0])) { case 2: y[0] += 1; default: y[0] += 10; case 5: y[0] += 100; break; case 6: y[0] = 0; } }",
            &[2.0],
            &[111.0],
        ),
        (
            "void main() { float a = x[0], b = x[1]; for (int i = 0; i < int(x[2]); i++) { float t = a; a = b; b += t; } y[0] = a; }",
            &[2.0, 1.0, 5.0],
            &[11.0],
        ),
        (
            "layout(local_size_x = 37) in; shared uint total; shared uint seen[100];
            void main() {
                atomicAdd(total, gl_LocalInvocationIndex + seen[99 - int(x[0])]); memoryBarrierShared(); barrier();
                seen[99] = 5; y[0] = total;
            }",
            &[0.0],
            &[666.0],
        ),
    ];
    for (code, x, expected) in cases {
        for form in forms(code, "read_write") {
            assert_eq!(run(form, x, expected.len()).unwrap(), expected, "{code}");
        }
    }
}

#[test]
fn a_matrix_lies_in_its_buffer_as_it_is_declared() {
    let x = Vec::from_iter((0..12).map(|it| it as f32));
    let source = "#version 450
        layout(binding = 0, row_major) readonly buffer In { mat4x3 x[]; };
        layout(binding = 1) buffer Out { mat3x4 y[]; };
        void main() { y[0] = transpose(x[0]); y[0][0][1] = x[0][3][2]; }";
    let mut expected = x.clone();
    expected[1] = 11.0;
    assert_eq!(
        run(file("k.comp", "write", "").source("k.comp", source), &x, 12).unwrap(),
        expected
    );

    let hlsl = "struct Body { float3x4 world; }; StructuredBuffer<Body> x : register(t0);
        RWStructuredBuffer<float> y : register(u1);
        [numthreads(1, 1, 1)] void main() { y[0] = x[0].world[1][2]; }";
    let binary = compiled("k.hlsl", hlsl, &["-x", "hlsl"]);
    let columns = Vec::from_iter((0..16).map(|it| it as f32));
    assert_eq!(
        run(file("k.spv", "write", "").source("k.spv", binary), &columns, 1).unwrap(),
        [9.0]
    );
}

#[test]
fn a_specialization_constant_sizes_a_workgroup_and_arrays() {
    let code = "layout(local_size_x_id = 3) in;
        layout(constant_id = 5) const int EXTRA = 1;
        layout(constant_id = 6) const float GAIN = 1;
        const uint SLOTS = gl_WorkGroupSize.x * 2 + (EXTRA < 0 ? -EXTRA : EXTRA) / 2;
        shared float slots[SLOTS];
        void main() {
            slots[gl_LocalInvocationID.x] = gl_LocalInvocationID.x; barrier();
            y[0] = slots.length(); y[1] = GAIN * slots[gl_WorkGroupSize.x - 1];
        }";
    let keys = "params = { BLOCK = 24, EXTRA = -7, GAIN = 0.5 }\nbind = { '3' = 'BLOCK' }";
    let binary = compiled("k.comp", &shader(code), &["--target-env=vulkan1.3"]);
    for (name, source) in [("k.comp", shader(code).into_bytes()), ("k.spv", binary)] {
        assert_eq!(
            run(file(name, "write", keys).source(name, &source), &[0.0], 2).unwrap(),
            [51.0, 11.5]
        );
        let none =
            file(name, "write", &keys.replace("24", "0").replace("-7", "0")).source(name, &source);
        assert_has(&message(run(none, &[0.0], 2)), &[name, "from 1 up"]);
    }
}

#[test]
fn a_workgroup_is_refused_if_no_axis_of_it_was_given_a_size() {
    let threads = |layout: &str, keys: &str| {
        let code = format!(
            "layout({layout}) in; void main() {{ y[0] = gl_WorkGroupSize.x * gl_WorkGroupSize.y; }}"
        );
        let binary = compiled("k.comp", &shader(&code), &["--target-env=vulkan1.3"]);
        [("k.comp", shader(&code).into_bytes()), ("k.spv", binary)]
            .map(|(name, source)| run(file(name, "write", keys).source(name, source), &[0.0], 1))
    };
    let both = "local_size_x_id = 3, local_size_y_id = 4";
    for outcome in threads(both, "") {
        assert_has(&message(outcome), &["constant 3", "bind = { \"3\" = 64 }"]);
    }
    for (layout, keys, count) in [
        (both, "bind = { '4' = 5 }", 5.0),
        ("local_size_x_id = 3", "bind = { '3' = 1 }", 1.0),
        ("local_size_x = 7, local_size_x_id = 3", "", 7.0),
    ] {
        assert_eq!(threads(layout, keys).map(Result::unwrap), [[count]; 2], "{layout}");
    }
}

#[test]
fn an_included_file_is_found_from_the_one_that_names_it_and_has_its_own_lines() {
    let with = |inner: &str| {
        file("k.comp", "write", "params = { GAIN = 3 }")
            .source("k.comp", shader("#include \"lib/outer.glsl\"\nvoid main() { y[0] = gain(x[0]); }"))
            .source("lib/outer.glsl", "#ifndef OUTER\n#define OUTER\n#include <outer.glsl>\n#include \"inner.glsl\"\n#endif")
            .source("lib/inner.glsl", inner)
    };
    assert_eq!(run(with("float gain(float v) { return GAIN * v; }"), &[2.0], 1).unwrap(), [6.0]);
    assert_has(
        &message(run(with("\nfloat gain(float v) { return w; }"), &[2.0], 1)),
        &["inner.glsl:2: 'w'"],
    );
    assert_has(
        &message(run(with("#include \"gone.glsl\""), &[2.0], 1)),
        &["inner.glsl:1: ", "cannot be read"],
    );
}

#[test]
fn no_index_leaves_its_array_or_its_buffer() {
    let code = "shared float near[4];
        void main() {
            float own[4] = float[](1, 2, 3, 4); int far = int(x[0]);
            own[far] = 9; near[far] = 9; y[far] = x[far]; y[0] = own[far] + near[far] + own[0];
        }";
    for far in [1e8, -1e8] {
        for form in forms(code, "write") {
            assert_eq!(run(form, &[far], 1).unwrap(), [19.0]);
        }
    }
}

#[test]
fn an_index_stays_in_its_own_member_of_a_block() {
    let source = "#version 450
        layout(binding = 0) readonly buffer In { float x[]; };
        struct Pair { float a[2]; float b[2]; };
        layout(binding = 1) buffer Out { Pair y[]; };
        void main() { y[0].a[int(x[0])] = 9; }";
    let form = file("k.comp", "read_write", "").source("k.comp", source);
    assert_eq!(run(form, &[3.0], 4).unwrap(), [0.0, 9.0, 0.0, 0.0]);
}

#[test]
fn large_variables_start_as_zeros_each_time() {
    let code = "layout(local_size_x = 37) in;
        struct Cell { float v[3]; uint n; };
        shared Cell tile[2][24][20];
        float kept[2][150];
        float fresh(int at) { float own[256]; float was = own[at]; own[at] = 5; return was + own[at]; }
        void main() {
            int at = int(x[0]);
            float sum = tile[1][23][at].v[2] + tile[0][at][3].n + kept[1][at + 130] + fresh(at) + fresh(at);
            barrier();
            tile[1][23][at].v[2] = 1; tile[0][at][3].n = 1; kept[1][at + 130] = 1;
            y[gl_WorkGroupID.x] = sum;
        }";
    for form in forms(code, "write") {
        assert_eq!(run(form, &[19.0], 1).unwrap(), [10.0]);
    }
}

#[test]
fn a_layout_that_would_misread_its_data_is_refused() {
    let error = |declarations: &str, element: &str| {
        let source = format!(
            "#version 450\nlayout(constant_id = 0) const uint K = 2;\n{declarations}
            buffer Out {{ float y[]; }}; void main() {{ y[0] = {element} + K; }}"
        );
        run(file("k.comp", "write", "params = { K = 4 }").source("k.comp", source), &[1.0; 4], 1)
    };
    let rows = error("struct Row { float v[K]; }; buffer In { Row x[]; };", "x[1].v[0]");
    assert_has(&message(rows), &["`K` sizes an array", "#define"]);
    assert_has(&message(error("layout(std140) buffer In { float x[]; };", "x[1]")), &["std140"]);
    assert_eq!(error("buffer In { float x[K]; };", "x[K - 1]").unwrap(), [5.0]);
}

#[test]
fn a_name_that_the_shader_declares_is_no_macro() {
    let code = "#extension GL_EXT_shader_explicit_arithmetic_types_int32 : require
        #define REAL float
        layout(local_size_x_id = 2, local_size_y = 3) in;
        layout(constant_id = 0) const uint32_t A = 1;
        layout(constant_id = 1) const REAL B = 1;
        layout(push_constant) uniform Push { uint n, C; };
        const uvec2 SIZE = gl_WorkGroupSize.xy;
        shared float slots[SIZE.x * SIZE.y];
        void main() { y[0] = A * x[0] + B + C + n + slots.length(); }";
    let keys = "params = { A = 100, B = 0.5, C = 20, D = 2 }\nbind = { '2' = 'D' }";
    let form = file("k.comp", "write", keys).source("k.comp", shader(code));
    assert_eq!(run(form, &[3.0], 1).unwrap(), [327.5]);
}

#[test]
fn an_access_that_the_code_contradicts_is_an_error() {
    let error = |code: &str, access| {
        let source = shader(code).replace("readonly", "");
        frozen("gpu")
            .register(file("k.comp", access, "").source("k.comp", source))
            .err()
            .map(|it| it.to_string())
    };
    for (code, access, complaint) in [
        (
            "void put() { x[0] = 1; } void main() { put(); y[0] = 1; }",
            "write",
            "k.comp:2: the shader writes `x`",
        ),
        (
            "void main() { if (x[0] > 0) y[0] += 1; else y[0] -= 1; }",
            "write",
            "reads `y` before it writes it",
        ),
        ("void main() { float unused = y[0] + x[0]; }", "read_write", "never writes `y`"),
    ] {
        assert_has(&error(code, access).unwrap(), &[complaint]);
    }
    for code in [
        "void main() { if (x[0] > 0) y[1] = y[0]; else y[0] = 1; }",
        "void main() { for (int i = 0; i < 9; i++) { if (i > 0) y[i] = y[i - 1]; y[0] = x[0]; } }",
    ] {
        assert_eq!(error(code, "write"), None);
    }
}

#[test]
fn a_check_ends_a_loop_that_hard_data_makes_endless() {
    let code = "float halve(float v) { while (v > 1) v /= 2; return v; }
        void main() { for (int i = 0; i < y.length(); i++) y[i] = halve(x[i % x.length()]); }";
    for form in forms(code, "write") {
        let rt = frozen("gpu");
        rt.register(form).unwrap();
        let toml =
            "operation = 'case'\n[[kernel]]\nname = 'same'\nsource = 'k.comp'\nworkgroups = [1]";
        let same =
            rt.register(KernelFile::from_text("same.toml", toml).source("k.comp", shader(code)));
        let outcome = outcome(&rt, &same.unwrap()[0]);
        assert!(matches!(outcome, CheckOutcome::Passed), "{outcome:?}");
    }
}

#[test]
fn a_long_loop_is_whole_or_its_job_fails_with_the_limits_name() {
    let wgsl = "@group(0) @binding(0) var<storage, read> x: array<f32>;
        @group(0) @binding(1) var<storage, read_write> y: array<f32>;
        @compute @workgroup_size(2) fn main(@builtin(local_invocation_index) lane: u32) {
            var sum = 0.0;
            if lane == 0 { for (var i = 0u; i < arrayLength(&x); i++) { sum += x[i]; } }
            else { for (var i = arrayLength(&x); i > 0; i--) { sum += 2 * x[i - 1]; } }
            y[lane] = sum;
            return;
        }";
    let glsl = "void main() { float sum = 0; for (int i = 0; i < x.length(); i++) sum += x[i]; y[0] = sum; y[1] = 2 * sum; }";
    for form in
        forms(glsl, "write").into_iter().chain([file("k.wgsl", "write", "").source("k.wgsl", wgsl)])
    {
        let rt = frozen("gpu");
        rt.register(form).unwrap();
        let y = rt.zeros::<f32>([2]).unwrap();
        // Between those that fail, to show that an alarm is one job's alone.
        for n in [100_000, 1000, 40_000, 20_000] {
            rt.job("case")
                .arg("x", &rt.tensor([n], &vec![1.0f32; n]).unwrap())
                .arg("y", &y)
                .submit()
                .unwrap();
            match y.read::<f32>() {
                Err(error) if n > 20_000 => {
                    assert_has(&error.to_string(), &["max_loop_iterations", "65535"])
                }
                sums => assert_eq!(sums.unwrap(), [n as f32, 2.0 * n as f32]),
            }
        }
    }
}

#[test]
fn a_struct_of_glsl_can_be_an_arguments_type() {
    let toml = "[operation]\nname = 'age'\nargs = [{ name = 'bodies', access = 'read_write', type = 'Body', shape = ['n'] }]
        [[kernel]]\nname = 'k'\nsource = 'k.comp'\nreference = true\ntune = { BLOCK = [1] }\nworkgroups = ['n']";
    let source = "#version 450\n#include \"body.glsl\"\nlayout(local_size_x = BLOCK) in;
        buffer Bodies { Body bodies[]; };
        void main() { bodies[gl_WorkGroupID.x].age += bodies[gl_WorkGroupID.x].at.z; }";
    let rt = frozen("gpu");
    let file = KernelFile::from_text("age.toml", toml).source("k.comp", source);
    rt.register(file.source("body.glsl", "struct Body { float age; vec3 at; };")).unwrap();
    let bodies = rt.tensor([1], &[[1.0f32, 0.0, 0.0, 0.0, 2.0, 3.0, 4.0, 0.0]]).unwrap();
    rt.job("age").arg("bodies", &bodies).submit().unwrap();
    assert_eq!(bodies.read::<[f32; 8]>().unwrap()[0][0], 5.0);
}

#[test]
fn damaged_spirv_never_reaches_the_driver() {
    let whole = compiled(
        "k.comp",
        &shader("void main() { int i = int(x[1]); if (i < 3) y[i] = x[i] * i; }"),
        &[],
    );
    let (rt, mut random) = (frozen("gpu"), fastrand::Rng::with_seed(1));
    let refused = (0..150).filter(|_| {
        let mut bytes = whole.clone();
        bytes[4 * random.usize(5..whole.len() / 4)] ^= 1 << random.u8(..6);
        let (x, y) = (rt.zeros::<f32>([3]).unwrap(), rt.zeros::<f32>([3]).unwrap());
        let job = rt.replace(file("k.spv", "write", "").source("k.spv", bytes));
        let error =
            job.and_then(|_| rt.job("case").arg("x", &x).arg("y", &y).submit()?.wait()).err();
        error.inspect(|error| assert!(!error.to_string().contains("panicked"), "{error}")).is_some()
    });
    assert!((75..150).contains(&refused.count()));
}
