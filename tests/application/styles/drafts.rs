//! Kernel files that are written from a shader's declarations.

use kernelyard::{KernelFile, Runtime};

use crate::support::{RIGHT, assert_has, frozen, message, three_values};

/// Registers the draft for a shader, with no edit.
fn drafted(name: &str, shader: &str) -> (Runtime, String) {
    let (folder, rt) = (tempfile::tempdir().unwrap(), frozen("gpu0"));
    std::fs::write(folder.path().join(name), shader).unwrap();
    let text = KernelFile::draft(folder.path().join(name)).unwrap();
    if let Err(error) = rt.register(KernelFile::from_text("draft.toml", &text).source(name, shader))
    {
        panic!("{error}\n{text}");
    }
    (rt, text)
}

#[test]
fn the_draft_of_a_simple_shader_runs_and_tunes_its_workgroup() {
    let wgsl = |start: &str, size: &str, element: &str| {
        format!(
            "{start}\nstruct Params {{ a: f32, count: u32, unread: mat4x4f }}
            @group(0) @binding(0) var<uniform> p: Params;
            @group(0) @binding(1) var<storage, read> x: array<{element}>;
            @group(0) @binding(2) var<storage, read_write> y: array<f32>;
            @compute @workgroup_size({size}) fn main(@builtin(global_invocation_id) id: vec3u) {{
                if id.x < p.count {{ y[id.x] += p.a * x[id.x]; }}
            }}"
        )
    };
    let glsl = |size: &str| {
        format!(
            "#version 450\nlayout({size}) in;
            layout(binding = 0) readonly buffer X {{ float x[]; }};
            layout(binding = 1) buffer Y {{ float y[]; }};
            layout(push_constant) uniform P {{ float a; uint n; }};
            void main() {{ uint i = gl_GlobalInvocationID.x; if (i < n) y[i] += a * x[i]; }}"
        )
    };
    for (name, shader, expected) in [
        ("saxpy.wgsl", wgsl("", "2", "f32"), &["ceil_div(count, 2)", "# TODO"][..]),
        (
            "saxpy.wgsl",
            wgsl("override SIZE = 128u;", "SIZE", "f32"),
            &["SIZE = [128, 64, 32, 256]"],
        ),
        (
            "saxpy.wgsl",
            wgsl("#ifdef FAST\n#endif", "#{WG}", "Number"),
            &["tune = { WG = [64, ", "Number = \"f32\"", "FAST = false"],
        ),
        ("saxpy.comp", glsl("local_size_x = 32"), &["ceil_div(n, 32)"]),
        ("saxpy.comp", glsl("local_size_x = BLOCK"), &["tune = { BLOCK = [64, "]),
        ("saxpy.comp", glsl("local_size_x_id = 3"), &["\"3\" = \"SIZE_3\""]),
    ] {
        let (rt, text) = drafted(name, &shader);
        assert_has(&text, expected);
        assert_eq!(three_values(&rt).unwrap(), RIGHT, "{text}");
    }
}

#[test]
fn a_draft_has_textures_samplers_structs_vectors_and_a_pass_for_each_entry_point() {
    let shader = "struct Spot { place: vec2f }
        struct Tint { color: vec3f, max_threads: u32 }
        struct Look { tint: Tint }
        @group(0) @binding(0) var<uniform> look: Look;
        @group(0) @binding(1) var image: texture_2d<f32>;
        @group(0) @binding(2) var taps: sampler;
        @group(0) @binding(3) var out: texture_storage_2d<r32float, write>;
        @group(0) @binding(4) var<storage, read_write> spots: array<Spot>;
        @group(0) @binding(5) var<storage, read> points: array<vec3f>;
        @compute @workgroup_size(8, 4) fn paint(@builtin(global_invocation_id) id: vec3u) {
            let color = textureSampleLevel(image, taps, spots[0].place, 0.0);
            textureStore(out, id.xy, color * vec4(look.tint.color, f32(look.tint.max_threads)));
        }
        @compute @workgroup_size(1) fn step() { spots[0].place = points[0].xy; }";
    let expected = [
        r#"name = "out", access = "write", type = "f32", shape = ["height", "width", 1], format = "r32float""#,
        r#"name = "spots", access = "read_write", type = "Spot", shape = ["n"]"#,
        r#"name = "points", access = "read", type = "f32", shape = ["n", 4]"#,
        r#""tint.color" = ["tint_color_x", "tint_color_y", "tint_color_z"]"#,
        r#"workgroups = ["ceil_div(width, 8)", "ceil_div(height, 4)"]"#,
        r#"entry = "step""#,
    ];
    assert_has(&drafted("paint.wgsl", shader).1, &expected);
    assert_has(&message(KernelFile::draft("absent.wgsl")), &["absent.wgsl"]);
}

#[test]
fn a_buffer_that_a_loop_or_a_branch_updates_is_read_and_written() {
    for (body, access) in [
        ("for (var i = 0; i < 2; i++) { a[id.x] += 1.0; }", "read_write"),
        ("if id.x == 0 { a[0] = 1.0; } else { a[id.x] *= 2.0; }", "read_write"),
        ("a[id.x] = 0.0; for (var i = 0; i < 2; i++) { a[id.x] += 1.0; }", "write"),
    ] {
        let shader = format!(
            "@group(0) @binding(0) var<storage, read_write> a: array<f32>;
            @compute @workgroup_size(1) fn main(@builtin(global_invocation_id) id: vec3u) {{
                {body}
            }}"
        );
        assert_has(&drafted("step.wgsl", &shader).1, &[&format!("access = \"{access}\"")]);
    }
}
