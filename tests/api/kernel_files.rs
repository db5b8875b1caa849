//! Registering kernels, and looking into them.

use kernelyard::{DType, ErrorKind, KernelFile, Problem, Target};

use crate::support::{frozen, message, saxpy, saxpy_shader};

const KERNEL: &str = "[[kernel]]\nname = 'k'\nsource = 'k.wgsl'\nreference = true\n";
const BODY: &str = "y[i] += p.a * x[i];";

#[test]
fn a_mistake_in_a_file_is_named_with_its_line_and_registers_nothing() {
    let rt = frozen("gpu");
    let file = |keys: &str, body: &str| {
        saxpy(&format!("{KERNEL}{keys}")).source("k.wgsl", saxpy_shader(body))
    };
    let cases = [
        (
            file("workgroup = [1]", BODY),
            "saxpy.toml:12: unknown key `workgroup`; did you mean `workgroups`?",
        ),
        (
            file("tune = { BLOCK = [64] }\nworkgroups = ['n // BLOK']", BODY),
            "saxpy.toml:13: `n // BLOK` uses `BLOK`, which is no dimension or parameter; did you mean `BLOCK`?",
        ),
        (file("workgroups = ['n +']", BODY), "saxpy.toml:12: `n +` ends where a value should be"),
        (
            file("workgroups = ['n / 3']", BODY),
            "saxpy.toml:12: `n / 3` has `/`; write `//` or `ceil_div`",
        ),
        (
            file("tune = { n = [1] }\nworkgroups = [1]", BODY),
            "saxpy.toml:12: the name `n` is used twice",
        ),
        (
            file("tune = { B = [] }\nworkgroups = [1]", BODY),
            "saxpy.toml:9: `k`: `B` needs at least one value",
        ),
        (file("", BODY), "saxpy.toml:9: `k`: a shader needs one to three `workgroups`"),
        (
            file("workgroups = [1]", "y[i] = z;"),
            "k.wgsl:8: no definition in scope for identifier: `z`",
        ),
        (
            saxpy(&format!("{KERNEL}workgroups = [1]"))
                .source("k.wgsl", saxpy_shader("x[i] = y[i];").replace("read>", "read_write>")),
            "k.wgsl:3: the shader writes `x`, but its `access` is `read`",
        ),
        (saxpy(KERNEL), "saxpy.toml:10: give `k.wgsl` with `KernelFile::source`"),
        (saxpy(""), "saxpy.toml:2: no kernel has `reference = true`"),
        (
            KernelFile::from_text("more.toml", "\noperation = 'softmux'"),
            "more.toml:2: there is no operation `softmux`; did you mean `softmax`?",
        ),
    ];
    for (file, expected) in cases {
        let error = rt.register(file).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Kernel, "{error}");
        assert!(error.to_string().starts_with(expected), "{error}");
    }
    rt.register(file("workgroups = [1]", BODY)).unwrap();
    assert!(
        message(rt.register(file("workgroups = [1]", BODY)))
            .contains("`saxpy` is already registered")
    );
}

#[test]
fn a_launch_that_cannot_be_is_an_error_with_the_expression_and_its_values() {
    let cases = [
        ("workgroups = ['n // (n - 70000)']", "`n // (n - 70000)` fails"),
        ("workgroups = ['1 - n']", "`1 - n` is -69999 workgroups"),
        (
            "workgroups = ['n * 100000']",
            "(spread them over a second axis, or give each thread more elements), with n = 70000",
        ),
        (
            "workgroups = [1]\nwhen = ['n % 3 == 0']",
            "saxpy.toml:13: `n % 3 == 0` does not hold with n = 70000",
        ),
    ];
    for (keys, expected) in cases {
        let rt = frozen("gpu");
        rt.register(saxpy(&format!("{KERNEL}{keys}")).source("k.wgsl", saxpy_shader(BODY)))
            .unwrap();
        let x = rt.zeros::<f32>([70_000]).unwrap();
        let error = message(rt.job("saxpy").arg("x", &x).arg("y", &x).arg("a", 1).submit());
        assert!(
            error.starts_with("no reference kernel can run saxpy n=70000")
                && error.contains(expected),
            "{error}"
        );
    }
}

#[test]
fn bindings_go_by_name_in_any_group_and_an_unused_one_is_harmless() {
    let source = "
        @group(2) @binding(7) var<storage, read_write> y: array<f32>;
        @group(0) @binding(3) var<storage, read> x: array<f32>;
        @group(0) @binding(0) var<storage, read> unused: array<f32>;
        @group(2) @binding(0) var<uniform> a: f32;
        @compute @workgroup_size(8)
        fn update(@builtin(global_invocation_id) id: vec3u) {
            if id.x < arrayLength(&y) { y[id.x] += a * x[id.x]; }
        }";
    let rt = frozen("gpu");
    rt.register(saxpy(&format!("{KERNEL}workgroups = [1]")).source("k.wgsl", source)).unwrap();
    let (x, y) = (
        rt.tensor([3], &[1.0f32, 2.0, 3.0]).unwrap(),
        rt.tensor([3], &[10.0f32, 20.0, 30.0]).unwrap(),
    );
    rt.job("saxpy").arg("x", &x).arg("y", &y).arg("a", 2).submit().unwrap();
    assert_eq!(y.read::<f32>().unwrap(), [12.0, 24.0, 36.0]);
}

#[test]
fn a_template_can_be_filled_in_read_and_compiled() {
    let rt = frozen("gpu");
    let descriptor = rt.kernels().named("add/strided").list().remove(0);
    assert_eq!((descriptor.operation().name(), descriptor.version()), ("add", 1));
    assert_eq!(
        (descriptor.precisions(), descriptor.targets(), descriptor.is_reference()),
        (
            &[DType::F32, DType::F16, DType::I32, DType::U32, DType::BF16, DType::I64][..],
            &[Target::Gpu][..],
            false
        )
    );

    let (problem, device) =
        (Problem::new(descriptor.operation(), [("n", 4000)]).unwrap(), &rt.devices()[0]);
    let fill = |block: i32| {
        descriptor.template().instantiate(&problem, device, &[("BLOCK", block.into())])
    };
    assert_eq!(message(fill(7)), "add/strided: `BLOCK` is one of [256, 64, 128, 512, 1024], not 7");
    let kernel = fill(64).unwrap();
    assert_eq!(kernel.to_string(), "add/strided BLOCK=64 PER_THREAD=4");
    let pass = kernel.passes().unwrap().remove(0);
    assert_eq!((pass.local_size, &pass.global_sizes[..]), ([64, 1, 1], &[[256, 1, 1]][..]));
    assert_eq!(pass.entry_point, "main");
    assert!(pass.source.contains("a: array<vec4<f32>>"));

    let compiled = rt.compile(&kernel, &device.name).unwrap();
    assert!(compiled.device == device.name && !compiled.compile_time.is_zero());
}
