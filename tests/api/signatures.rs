//! What a signature can say: precisions, structs, optional tensors, roles and requirements.

use bytemuck::{Pod, Zeroable};
use kernelyard::{CheckOutcome, DType, KernelFile, Problem, Runtime, f16};

use crate::support::{assert_has, frozen, message, outcome};

/// `out[i] = x[n - 1 - i] + 1`. Bytes come four to a word, so a thread makes a whole word of them.
const REVERSE: &str = "
{% if T == 'f16' %}enable f16;{% elif T == 'f64' %}enable wgpu_f64;{% endif %}
@group(0) @binding(0) var<uniform> n: u32;
{% if T in ['i8', 'u8'] %}
@group(0) @binding(1) var<storage, read> x: array<u32>;
@group(0) @binding(2) var<storage, read_write> out: array<u32>;
@compute @workgroup_size(1)
fn main(@builtin(global_invocation_id) id: vec3u) {
    var word = 0xffffffffu;
    for (var i = 4 * id.x; i < min(4 * id.x + 4, n); i++) {
        let j = n - 1 - i;
        word = insertBits(word, extractBits(x[j / 4], 8 * (j % 4), 8) + 1, 8 * (i % 4), 8);
    }
    if 4 * id.x < n { out[id.x] = word; }
}
{% else %}
@group(0) @binding(1) var<storage, read> x: array<{{ T }}>;
@group(0) @binding(2) var<storage, read_write> out: array<{{ T }}>;
@compute @workgroup_size(1)
fn main(@builtin(global_invocation_id) id: vec3u) { out[id.x] = x[n - 1 - id.x] + 1; }
{% endif %}";

#[test]
fn one_operation_serves_every_precision() {
    fn reverses<T: Pod + PartialEq + std::fmt::Debug>(rt: &Runtime, x: [T; 5], expected: [T; 5]) {
        let x = rt.tensor([5], &x).unwrap();
        let job = rt.job("reverse").arg("x", &x);
        let out = job.output("out").unwrap();
        job.arg("out", &out).submit().unwrap();
        assert_eq!(out.read::<T>().unwrap(), expected);
    }
    let toml = "
        [operation]
        name = 'reverse'
        types = { T = ['f32', 'f16', 'f64', 'i8', 'u8', 'i32', 'u32'] }
        args = [
          { name = 'x', access = 'read', type = 'T', shape = ['n'] },
          { name = 'out', access = 'write', type = 'T', shape = ['n'] },
        ]
        [[kernel]]
        name = 'k'
        source = 'k.wgsl'
        reference = true
        workgroups = ['n']";
    let rt = frozen("gpu");
    let kernels =
        rt.register(KernelFile::from_text("r.toml", toml).source("k.wgsl", REVERSE)).unwrap();
    let (x, expected) = ([1.5f32, -2.0, 30.0, 0.25, -7.0], [-6.0f32, 1.25, 31.0, -1.0, 2.5]);
    reverses(&rt, x, expected);
    reverses(&rt, x.map(f16::from_f32), expected.map(f16::from_f32));
    reverses(&rt, [1e-12f64, 0.0, 0.0, 0.0, 1e300], [1e300, 1.0, 1.0, 1.0, 1.0 + 1e-12]);
    reverses(&rt, [-128i8, -1, 5, 9, 126], [127, 10, 6, 0, -127]);
    reverses(&rt, [0u8, 200, 5, 9, 254], [255, 10, 6, 201, 1]);
    reverses(&rt, [i32::MIN, 0, 1, 2, -9], [-8, 3, 2, 1, i32::MIN + 1]);
    reverses(&rt, [u32::MAX - 1, 0, 1, 2, 9], [10, 3, 2, 1, u32::MAX]);
    assert_eq!(outcome(&rt, &kernels[0]), CheckOutcome::Passed);
    assert_eq!(rt.kernels().named("reverse").precision(DType::I8).counts().total, 1);

    let (x, out) = (rt.zeros::<f32>([2]).unwrap(), rt.zeros::<f64>([2]).unwrap());
    let mixed = rt.job("reverse").arg("x", &x).arg("out", &out).submit();
    assert_has(&message(mixed), &["`out` holds f64, but `x` holds f32"]);
}

#[derive(Debug, Clone, Copy, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Body {
    id: u32,
    gap: [u32; 3],
    position: [f32; 3],
    mass: f32,
}

#[test]
fn structs_are_compared_field_by_field_and_their_padding_is_not() {
    let mut toml = String::from(
        "[operation]
        name = 'drift'
        args = [{ name = 'bodies', access = 'read_write', type = 'Body', shape = ['n'] }]
        [[kernel]]
        name = 'shader'
        source = 'k.wgsl'
        reference = true
        workgroups = ['n']",
    );
    let source = "
        struct Body { id: u32, position: vec3f, mass: f32 }
        @group(0) @binding(0) var<storage, read_write> bodies: array<Body>;
        @compute @workgroup_size(1)
        fn main(@builtin(global_invocation_id) id: vec3u) { bodies[id.x].position.y += bodies[id.x].mass; }";
    type Fault = fn(&mut Body);
    let faults: [(&str, Fault); 3] = [
        ("harmless", |body| (body.gap, body.mass) = ([7; 3], body.mass * 1.000_000_2)),
        ("renumbers", |body| body.id += 1),
        ("wanders", |body| body.position[2] += 0.01),
    ];
    for (name, _) in faults {
        toml += &format!("\n[[kernel]]\nname = '{name}'\nfunction = '{name}'");
    }
    let mut file = KernelFile::from_text("drift.toml", &toml).source("k.wgsl", source);
    for (name, fault) in faults {
        file = file.function(name, "1", move |call| {
            for body in call.output::<Body>("bodies")? {
                body.position[1] += body.mass;
                fault(body);
            }
            Ok(())
        });
    }
    let rt = Runtime::builder().without_profile().build().unwrap();
    let kernels = rt.register(file).unwrap();
    assert_eq!(outcome(&rt, &kernels[1]), CheckOutcome::Passed);
    assert_has(&format!("{:?}", outcome(&rt, &kernels[2])), &["Failed", "`bodies`[0].id is"]);
    assert_has(&format!("{:?}", outcome(&rt, &kernels[3])), &["Failed", "`bodies`[0].position"]);

    let body = Body { id: 3, gap: [0; 3], position: [1.0, 2.0, 3.0], mass: 0.5 };
    let bodies = rt.tensor([1], &[body]).unwrap();
    rt.job("drift").arg("bodies", &bodies).submit().unwrap();
    assert_eq!(bodies.read::<Body>().unwrap(), [Body { position: [1.0, 2.5, 3.0], ..body }]);

    let unpadded = rt.zeros::<[f32; 5]>([1]).unwrap();
    assert_has(
        &message(rt.job("drift").arg("bodies", &unpadded).submit()),
        &["20-byte", "32-byte"],
    );
}

#[test]
fn optional_tensors_formulas_requirements_and_roles_hold_on_either_device() {
    let toml = "
        [operation]
        name = 'pick'
        require = ['n % stride == 0', 'offset < stride']
        args = [
          { name = 'x', access = 'read', type = 'i32', shape = ['n'] },
          { name = 'bias', access = 'read', type = 'i32', shape = ['n // stride'], optional = true },
          { name = 'out', access = 'write', type = 'i32', shape = ['n // stride'] },
          { name = 'stride', type = 'u32', default = 2 },
          { name = 'offset', type = 'u32', role = 'value', default = 0 },
        ]
        [[kernel]]
        name = 'shader'
        source = 'k.wgsl'
        reference = true
        workgroups = ['n // stride']
        [[kernel]]
        name = 'closure'
        function = 'f'
        reference = true";
    let source = "
        struct P { stride: u32, offset: u32, has_bias: u32 }
        @group(0) @binding(0) var<uniform> p: P;
        @group(0) @binding(1) var<storage, read> x: array<i32>;
        @group(0) @binding(2) var<storage, read> bias: array<i32>;
        @group(0) @binding(3) var<storage, read_write> out: array<i32>;
        @compute @workgroup_size(1)
        fn main(@builtin(global_invocation_id) id: vec3u) {
            out[id.x] = x[id.x * p.stride + p.offset];
            if p.has_bias == 1 { out[id.x] += bias[id.x]; }
        }";
    let file = KernelFile::from_text("pick.toml", toml).source("k.wgsl", source).function(
        "f",
        "1",
        |call| {
            let (x, bias) = (call.input::<i32>("x")?, call.input::<i32>("bias")?);
            let (stride, offset): (usize, usize) =
                (call.integer("stride")?, call.integer("offset")?);
            for (i, out) in call.output::<i32>("out")?.iter_mut().enumerate() {
                *out = x[i * stride + offset] + bias.get(i).unwrap_or(&0);
            }
            Ok(())
        },
    );
    for device in crate::support::DEVICES {
        let rt = frozen(device);
        rt.register(file.clone()).unwrap();
        let (x, bias) =
            (rt.tensor([6], &[1, 2, 3, 4, 5, 6]).unwrap(), rt.tensor([2], &[100, -200]).unwrap());
        let job = || rt.job("pick").arg("x", &x);
        let run = |job: kernelyard::JobBuilder<'_>| {
            let out = job.output("out")?;
            job.clone().arg("out", &out).submit()?;
            out.read::<i32>()
        };
        assert_eq!(run(job()).unwrap(), [1, 3, 5]);
        assert_eq!(
            run(job().arg("stride", 3).arg("offset", 2).arg("bias", &bias)).unwrap(),
            [103, -194]
        );
        assert_has(&message(run(job().arg("stride", 4))), &["`n % stride == 0`", "n = 6"]);
        assert_has(&message(run(job().arg("offset", 2))), &["`offset < stride`"]);
        assert_has(&message(run(job().arg("stride", 0))), &["divides by zero"]);
        assert_has(&message(run(job().arg("bias", &bias))), &["`bias` has the shape [2]", "[3]"]);

        let problem = |name, value| {
            Problem::new(&rt.operation("pick").unwrap(), [("n", 6), (name, value)]).unwrap()
        };
        assert_eq!(problem("offset", 0), problem("offset", 1));
        assert_ne!(problem("stride", 2), problem("stride", 3));
    }
}
