//! `#import`, `#include`, `#define` and `#ifdef` in WGSL.

use kernelyard::{CheckOutcome, KernelFile};

use crate::support::{RIGHT, assert_has, frozen, gpus, message, outcome, saxpy_reference};
use crate::support::{saxpy_shader, three_values};

const BEVY: &str = r#"#import game::{
    bindings::{particles, Body as Moving},
    forces,
}
#import "shaders/clock.wgsl"::tick
#import game::missing::never_used

#define SPEED 3
const SPEED: f32 = #{SPEED}.0;
const SIZE: u32 = #{SIZE}u;

fn scale() -> f32 { return 100.0; }

/*
# This is no directive.
*/
@compute @workgroup_size(SIZE)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= arrayLength(&particles) { return; }
    var body: Moving = particles[id.x];
    let forces = forces::pull(body.position);
#ifdef UNROLLED
    body.position += forces + forces + forces;
#else if SIZE >= 32
    body.position += SPEED * forces;
#else
    for (var i = 0; i < #SPEED; i++) { body.position += forces; }
#endif
    body.scale = scale() + game::forces::scale() + tick.now;
    particles[id.x] = body;
}"#;

const BINDINGS: &str = "#define_import_path game::bindings
const AXES = 1;
alias Number = f32;
struct Body { position: Number, scale: f32, marks: array<u32, AXES> }
@group(0) @binding(#{SPEED}) var<storage, read_write> particles: array<Body>;";

const FORCES: &str = "#define_import_path game::forces
struct Spring { scale: f32 }
fn scale() -> f32 { return Spring(10.0).scale; }
fn pull(position: f32) -> f32 { return -position * scale(); }
@compute @workgroup_size(1) fn main() {}";

fn bevy(main: &str, forces: &str) -> KernelFile {
    let toml = "modules = ['lib/shared.wgsl']
        [operation]\nname = 'fall'\nargs = [
          { name = 'particles', access = 'read_write', type = 'Body', shape = ['n'] },
          { name = 'now', type = 'f32' },
        ]
        [[kernel]]\nname = 'k'\nsource = 'shaders/main.wgsl'\nreference = true
        tune = { SIZE = [64, 2], UNROLLED = [false, true] }\nworkgroups = ['ceil_div(n, SIZE)']";
    KernelFile::from_text("fall.toml", toml)
        .source("shaders/main.wgsl", main)
        .source("lib/shared.wgsl", BINDINGS)
        .source("shaders/forces.wgsl", forces)
        .source(
            "shaders/clock.wgsl",
            "struct Tick { now: f32 }\n@group(1) @binding(0) var<uniform> tick: Tick;",
        )
}

#[test]
fn bevys_imports_keep_each_modules_names_apart_and_its_definitions_can_be_tuned() {
    for gpu in gpus() {
        let rt = frozen(gpu);
        let kernels = rt.register(bevy(BEVY, FORCES)).unwrap();
        let bodies = rt.tensor([2], &[[1f32, 0.0, 0.0], [-2.0, 0.0, 0.0]]).unwrap();
        rt.job("fall").arg("particles", &bodies).arg("now", 0.5).submit().unwrap();
        assert_eq!(bodies.read::<[f32; 3]>().unwrap(), [[-29.0, 110.5, 0.0], [58.0, 110.5, 0.0]]);
        if gpu == "gpu0" {
            assert_eq!(outcome(&rt, &kernels[0]), CheckOutcome::Passed);
        }
    }
}

#[test]
fn ggmls_includes_macros_and_conditions_work_and_a_parameter_replaces_a_define() {
    let main = r#"#include "common/types.tmpl"
        enable subgroups;
        #define WG_SIZE 1024
        #define LOAD \
            SrcType(x[i])
        #if defined(NEGATE) && !defined UNSET || WG_SIZE * 2 > 128
        #error this branch is not taken
        #elif T == f16
        #error nor is this
        #elif (WG_SIZE >> 4) == 4 && T == f32
        #undef FACTOR
        #define FACTOR p.a
        #endif
        struct Params { a: f32, n: u32 }
        var<push_constant> p: Params;
        @group(0) @binding(1) var<storage, read> x: array<SrcType>;
        @group(0) @binding(2) var<storage, read_write> y: array<T>;
        @compute @workgroup_size(WG_SIZE) fn main(@builtin(global_invocation_id) id: vec3u) {
            let i = id.x;
            if i < p.n { y[i] += FACTOR * LOAD * (0.0 -SIGN); }
        }"#;
    let keys =
        "params = { T = 'f32', WG_SIZE = 64, NEGATE = false, SIGN = -1.0 }\nworkgroups = [1]";
    let file = saxpy_reference("k.wgsl", main, keys)
        .source("common/types.tmpl", "#ifndef TYPES\n#define TYPES\n#include \"more.tmpl\"\n#endif")
        .source(
            "common/more.tmpl",
            "#include \"types.tmpl\"\n#define SrcType T\n#define FACTOR 0.0",
        );
    let rt = frozen("gpu0");
    rt.register(file).unwrap();
    assert_eq!(three_values(&rt).unwrap(), RIGHT);
}

#[test]
fn a_mistake_in_a_directive_or_a_module_gives_its_own_file_and_line() {
    let rt = frozen("gpu0");
    let doubling =
        String::from_iter((0..30).map(|it| format!("#define M{it} M{0} M{0}\n", it + 1)));
    for (start, expected) in [
        ("\n#ifdef A", &["k.wgsl:2", "no `#endif`"][..]),
        ("#endif", &["k.wgsl:1", "no `#if`"]),
        ("#if 1 +\n#endif", &["no condition"]),
        ("#if a > 0\n#endif", &["`a` may change with each job"]),
        ("#pragma once", &["`#pragma` is no directive"]),
        ("#define F(x) x", &["`F` has arguments"]),
        ("#include \"absent.wgsl\"", &["cannot be read"]),
        ("#include \"k.wgsl\"", &["nest over"]),
        ("#import a::{b", &["no import"]),
        ("#import a::b\nconst C = b;", &["k.wgsl:2", "module `a`", "`modules`"]),
        ("const C = #{UNSET};", &["`UNSET` is no parameter"]),
        (&(doubling + "M0"), &["over 4 MiB"]),
    ] {
        let shader = format!("{start}\n{}", saxpy_shader("y[i] += x[i];"));
        assert_has(
            &message(rt.register(saxpy_reference("k.wgsl", shader, "workgroups = [1]"))),
            expected,
        );
    }
    let misspelt = bevy(&BEVY.replace("forces::pull", "forces::pul"), FORCES);
    assert_has(&message(rt.register(misspelt)), &["main.wgsl:21", "has no `pul`", "`pull`"]);
    let broken = message(rt.register(bevy(BEVY, &FORCES.replace("-position", "-place"))));
    assert_has(&broken, &["forces.wgsl:4", "`place`", "fn pull("]);
}
