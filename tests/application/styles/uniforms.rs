//! Nested uniforms, and members that nothing reads.

use kernelyard::KernelFile;

use crate::support::{RIGHT, assert_has, frozen, gpus, message, saxpy_reference, three_values};

const NESTED: &str = "struct Light { color: vec3f, power: f32 }
    struct Sizes { n: u32, frame: u32 }
    struct Scene { view: mat4x4f, sizes: Sizes, @align(16) lights: array<Light, 2>, bias: array<vec4f, 2>, z: f32 }
    @group(0) @binding(0) var<uniform> scene: Scene;
    @group(0) @binding(1) var<storage, read> x: array<f32>;
    @group(0) @binding(2) var<storage, read_write> y: array<f32>;
    fn strength(light: Light) -> f32 { return light.power * light.color.x; }
    @compute @workgroup_size(1) fn main(@builtin(global_invocation_id) id: vec3u) {
        let a = strength(scene.lights[1]) - strength(scene.lights[0]) + scene.bias[1].y;
        if id.x < scene.sizes.n { y[id.x] += a * x[id.x]; }
    }";

#[test]
fn nested_members_are_bound_by_name_or_by_path_and_unread_ones_need_no_value() {
    let file = |bind: &str| {
        saxpy_reference("k.wgsl", NESTED, &format!("workgroups = [4]\nbind = {{ {bind} }}"))
    };
    let all = "power = 'a', 'lights[0].color' = [3, 0, 0], 'scene.lights[1].color' = [7, 0, 0],
        bias = [0, 0, 0, 0, 0, '-3 * a', 0, 0]"
        .replace('\n', "");
    for gpu in gpus() {
        let rt = frozen(gpu);
        assert_has(&message(rt.register(file("power = 'a'"))), &["`lights[0].color` a list of 3"]);
        assert_has(&message(rt.register(file("color = [1, 2, 3]"))), &["`lights[0].power` is no"]);
        rt.register(file(&all)).unwrap();
        assert_eq!(three_values(&rt).unwrap(), RIGHT);
    }
}

#[test]
fn glsls_unread_members_need_no_value_either() {
    let glsl = "#version 450
        struct Inner { float unread; float a; };
        layout(binding = 0) uniform Block { mat4 view; Inner inner; };
        layout(binding = 1) buffer X { float x[]; }; layout(binding = 2) buffer Y { float y[]; };
        void main() { uint i = gl_GlobalInvocationID.x; y[i] += inner.a * x[i]; }";
    let rt = frozen("gpu0");
    rt.register(saxpy_reference("k.comp", glsl, "workgroups = ['n']")).unwrap();
    assert_eq!(three_values(&rt).unwrap(), RIGHT);
}

#[test]
fn a_struct_that_is_stored_whole_needs_a_value_for_every_member() {
    let toml = "[operation]\nname = 'spawn'
        args = [{ name = 'all', access = 'write', type = 'Body', shape = [1] }, { name = 'mass', type = 'f32' }]
        [[kernel]]\nname = 'k'\nsource = 's'\nreference = true\nworkgroups = [1]";
    let shader = "struct Body { mass: f32, charge: f32 }
        @group(0) @binding(0) var<uniform> first: Body;
        @group(0) @binding(1) var<storage, read_write> all: array<Body>;
        @compute @workgroup_size(1) fn main() { all[0] = first; }";
    let file = KernelFile::from_text("t", toml).source("s", shader);
    assert_has(&message(frozen("gpu0").register(file)), &["`charge` is no"]);
}
