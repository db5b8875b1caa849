//! Shaders that would compute something else than their author meant, and must not do so in silence.

use kernelyard::{KernelFile, Result};

use crate::support::{
    RIGHT, assert_has, frozen, message, saxpy_reference, saxpy_shader, three_values,
};

fn run(name: &str, source: &str, keys: &str) -> Result<Vec<f32>> {
    let rt = frozen("gpu");
    rt.register(saxpy_reference(name, source, &format!("workgroups = [1]\n{keys}")))?;
    three_values(&rt)
}

/// A shader that is right if the condition holds.
fn glsl(preamble: &str, condition: &str) -> String {
    format!(
        "#version 450
        {preamble}
        layout(local_size_x = 3) in;
        layout(binding = 0) buffer X {{ float x[]; }};
        layout(binding = 1) buffer Y {{ float y[]; }};
        layout(binding = 2) uniform U {{ float a; }};
        void main() {{
        {condition}
            y[gl_LocalInvocationID.x] += a * x[gl_LocalInvocationID.x];
        #else
            y[0] = 0.0;
        #endif
        }}"
    )
}

#[test]
fn a_member_with_the_name_of_padding_needs_a_value_however_it_is_read() {
    for (member, read, complaint) in [
        ("padding: vec2u", "p.padding.y", "give `padding` a list of 2 numbers"),
        ("pad: u32", "last(p)", "the uniform `pad` is no dimension"),
        ("pad: array<vec4u, 2>", "p.pad[i % 2].z", "give `pad` a list of 8 numbers"),
        ("inner: Inner", "p.inner.unused", "the uniform `inner.unused` is no dimension"),
    ] {
        let shader = |read: &str| {
            let body = format!("y[i] += p.a * x[i] + f32({read});");
            let last =
                if read == "last(p)" { "fn last(q: Params) -> u32 { return q.pad; }" } else { "" };
            saxpy_shader(&body).replace("n: u32", &format!("n: u32, @align(16) {member}"))
                + "struct Inner { unused: u32 }"
                + last
        };
        assert_has(&message(run("k.wgsl", &shader(read), "")), &[complaint]);
        assert_eq!(run("k.wgsl", &shader("0"), "").unwrap(), RIGHT);
    }
}

#[test]
fn variables_of_one_struct_do_not_answer_to_its_member() {
    let source = "struct Numbers { x: array<f32> }
        @group(0) @binding(0) var<storage, read> input: Numbers;
        @group(0) @binding(1) var<storage, read_write> y: Numbers;
        @group(0) @binding(2) var<uniform> a: f32;
        @compute @workgroup_size(3)
        fn main(@builtin(local_invocation_index) i: u32) { y.x[i] += a * input.x[i]; }";
    assert_has(&message(run("k.wgsl", source, "")), &["k.wgsl:2: `input` is no tensor"]);
    assert_eq!(run("k.wgsl", source, "bind = { input = 'x' }").unwrap(), RIGHT);

    // The key is for the variable `data`, and not for `y`, whose member has that name.
    let source =
        source.replace("x: array", "data: array").replace(".x[", ".data[").replace("input", "data");
    assert_eq!(run("k.wgsl", &source, "bind = { data = 'x' }").unwrap(), RIGHT);
}

#[test]
fn comments_declare_nothing_and_hide_nothing() {
    let keys = "params = { ON = true }";
    for comment in ["// bool ON turns it on", "/* bool ON */", "// {{ 7 // 2 }} bool ON"] {
        assert_eq!(run("k.comp", &glsl(comment, "#if ON"), keys).unwrap(), RIGHT);
    }
    let body = "y[i] += p.a * x[i] * f32(n) / 3;";
    for gap in ["/* the length */", "{# the length #}", "{% if 4 // 2 %}{% endif %}"] {
        let source = format!("override {gap} n = 1u;\n{}", saxpy_shader(body));
        assert_eq!(run("k.wgsl", &source, "").unwrap(), RIGHT);
    }
}

#[test]
fn a_specialization_constant_takes_a_dimension() {
    for declaration in ["const uint n = 1;", "const /* int m */ highp uint n = 1;"] {
        let source = glsl(&format!("layout(constant_id = 4) {declaration}"), "#if 1");
        let source = source.replace("+= a *", "+= float(n) / 3.0 * a *");
        assert_eq!(run("k.comp", &source, "").unwrap(), RIGHT);
    }
}

#[test]
fn a_condition_of_the_preprocessor_is_either_evaluated_rightly_or_refused() {
    let keys = "params = { ON = true, OFF = false, MODE = 'FAST' }";
    for (preamble, condition) in [
        ("", "#if ON && !OFF"),
        ("#define SLOW 1\n#define FAST 2", "#if MODE == FAST && MODE != SLOW"),
        ("#ifndef ON\n#define ON 0\n#endif", "#if ON"),
        ("#define BOTH (ON && !OFF)", "#if BOTH"),
        ("#define n 5", "#if n == 5"),
        ("", "#ifdef MODE"),
    ] {
        assert_eq!(run("k.comp", &glsl(preamble, condition), keys).unwrap(), RIGHT, "{condition}");
    }
    for (preamble, condition, complaint) in [
        ("", "#if n > 2", "`n` is no `#define`"),
        ("#define IS_LONG (n > 2)", "#if IS_LONG", "`n` is no `#define`"),
        ("", "#ifndef n", "`n` is no `#define`"),
        ("bool flip(bool ON) { return !ON; }", "#if ON", "`ON` is no `#define`"),
        ("", "#if MODE != SLOW", "`MODE` is no whole number"),
        ("", "#ifndef OFF", "`OFF` is defined even when it is false"),
        ("", "#if !defined(OFF)", "`OFF` is defined even when it is false"),
        ("#define ON 0", "#if ON", "put `#ifndef` around"),
        ("#include <common.glsl>", "#if ON", "cannot be read"),
    ] {
        let error = message(run("k.comp", &glsl(preamble, condition), keys));
        assert_has(&error, &["k.comp:", complaint]);
    }
}

fn scale(source: &str, x: &str, keys: &str) -> KernelFile {
    let toml = format!(
        "[operation]
        name = 'scale'
        args = [
          {{ name = 'x', access = 'read', type = '{x}', shape = ['n'] }},
          {{ name = 'weights', access = 'read', type = 'f32', shape = ['n'] }},
          {{ name = 'y', access = 'write', type = 'f32', shape = ['n'] }},
          {{ name = 'radius', type = 'u32' }},
        ]
        [[kernel]]
        name = 'k'
        source = 'k.wgsl'
        reference = true
        workgroups = ['n']
        {keys}"
    );
    let source = format!(
        "@group(0) @binding(0) var<storage, read> x: array<f32>;
        @group(0) @binding(1) var<storage, read_write> y: array<f32>;
        override RADIUS = 1u; // The radius of the weights.
        @compute @workgroup_size(1)
        fn main(@builtin(workgroup_id) id: vec3u) {{ y[id.x] = f32(RADIUS) * x[id.x]; }}
        {source}"
    );
    KernelFile::from_text("scale.toml", &toml).source("k.wgsl", source)
}

#[test]
fn a_check_warns_of_each_argument_that_nothing_takes() {
    let warnings = |keys: &str| {
        let rt = frozen("gpu");
        let kernel = rt.register(scale("", "f32", keys)).unwrap().remove(0);
        rt.check(&kernel).unwrap().remove(0).warnings
    };
    let [radius, weights] = ["scalar `radius`", "tensor `weights`"]
        .map(|it| format!("no shader or launch uses the {it}"));
    assert_eq!(warnings(""), [radius, weights.clone()]);
    assert_eq!(warnings("bind = { RADIUS = 'radius' }"), [weights.as_str()]);
    assert_eq!(warnings("when = ['radius == 1']"), [weights]);
}

#[test]
fn structs_are_not_read_as_numbers_of_a_type_that_they_lack() {
    let register = |fields: &str| {
        frozen("gpu").register(scale(&format!("struct Item {{ {fields} }}"), "Item", ""))
    };
    assert_has(&message(register("id: u32")), &["k.wgsl:1: `x` holds f32", "hold none"]);
    assert!(register("mass: f32").is_ok());
}

#[test]
fn a_misspelt_function_of_a_template_gets_the_near_name() {
    let source = saxpy_shader("y[i] += {{ ceildiv(4, 2) }} * x[i];");
    assert_has(&message(run("k.wgsl", &source, "")), &["k.wgsl:8", "did you mean `ceil_div`?"]);
}
