//! Kernels that read strides: users' own, and the built-in ones.

use fastrand::Rng;
use kernelyard::{
    CheckOutcome, Constraints, CpuCall, DType, KernelFile, Mode, Problem, Result, Runtime, Value,
};
use kernelyard_core::view::ViewKind;
use kernelyard_native::cuda::Nvrtc;
use kernelyard_shader::{Dialect, Options, shaders, translate};

use crate::c_sources::prelude;
use crate::strides::{Tracked, indices, without_copies};
use crate::support::{
    all_devices, assert_has, frozen, message, native_devices, on, outcome, signed, until,
};

const NEGATE: &str = "[operation]
name = 'negate'
args = [
  { name = 'x', access = 'read', type = 'f32', shape = ['rows', 'cols'] },
  { name = 'y', access = 'write', type = 'f32', shape = ['rows', 'cols'] },
]
";

const FROM: &str = "p.x_offset + row * p.x_stride_1 + col * p.x_stride_0";
const STORE: &str = "y[to] = -x[at];";

/// `negate`, with kernels that read `x` at some position and then store. The first is the reference.
fn negate(kernels: &[(&str, &str, &str)]) -> KernelFile {
    let table = |(index, (name, ..)): (usize, &(&str, &str, &str))| {
        format!(
            "[[kernel]]\nname = '{name}'\nsource = '{name}'\nreference = {}\nany_shape = true\n\
             strides = {{ x = 2, y = 2 }}\nworkgroups = ['ceil_div(rows * cols, 64)']\n",
            index == 0
        )
    };
    let shader = |from: &str, store: &str| {
        format!(
            "struct Params {{ rows: i32, cols: i32, x_offset: i32, x_stride_0: i32, x_stride_1: i32,
                y_offset: i32, y_stride_0: i32, y_stride_1: i32 }}
            @group(0) @binding(0) var<uniform> p: Params;
            @group(0) @binding(1) var<storage, read> x: array<f32>;
            @group(0) @binding(2) var<storage, read_write> y: array<f32>;
            @compute @workgroup_size(64) fn main(@builtin(global_invocation_id) id: vec3u) {{
                let row = i32(id.x) / p.cols;
                let col = i32(id.x) % p.cols;
                let at = {from};
                let to = p.y_offset + row * p.y_stride_1 + col * p.y_stride_0;
                if row < p.rows {{ {store} }}
            }}"
        )
    };
    let toml = NEGATE.to_owned() + &String::from_iter(kernels.iter().enumerate().map(table));
    let file = KernelFile::from_text("negate.toml", &toml);
    kernels.iter().fold(file, |file, (name, from, store)| file.source(name, shader(from, store)))
}

/// Runs `negate` from one random view to another, and checks both whole tensors.
fn serve_negate(rt: &Runtime, constraints: &Constraints, seed: u64) -> Result<String> {
    let (mut random, [x, mut y]) = (Rng::with_seed(seed), [1, 2].map(|seed| signed(3000, seed)));
    let all = [&x, &y].map(|model| Tracked::whole(&rt.tensor([3000], model).unwrap()));
    let [from, to] = all.each_ref().map(|all| all.of_shape(&[9, 12], &mut random));
    let job = rt.job("negate").arg("x", &from.tensor).arg("y", &to.tensor).constrain(constraints);
    let report = job.submit()?.wait()?;
    to.put(from.pick(&x).into_iter().map(|x| -x), &mut y);
    assert!(all[1].tensor.read::<f32>()? == y, "{rt:?}, seed {seed}");
    Ok(report.selection().chosen.kernel.clone())
}

#[test]
fn a_users_kernel_gets_the_strides_that_it_declares_and_no_copy_is_made() {
    let function = |call: &mut CpuCall<'_>| {
        let mut positions = Vec::new();
        for name in ["x", "y"] {
            let value = |suffix: &str| call.integer::<isize>(&format!("{name}_{suffix}"));
            let (offset, across, down) = (value("offset")?, value("stride_0")?, value("stride_1")?);
            let all = indices(&[call.integer("rows")?, call.integer("cols")?]).into_iter();
            positions.push(Vec::from_iter(
                all.map(|at| (offset + at[0] as isize * down + at[1] as isize * across) as usize),
            ));
        }
        let (x, y) = (call.input::<f32>("x")?, call.output::<f32>("y")?);
        positions[0].iter().zip(&positions[1]).for_each(|(&from, &to)| y[to] = -x[from]);
        Ok(())
    };
    let on_cpu = "operation = 'negate'\n[[kernel]]\nname = 'f'\nfunction = 'f'\nreference = true\n\
        strides = { x = 2, y = 2 }";
    for rt in all_devices().into_iter().map(without_copies) {
        rt.register(negate(&[("right", FROM, STORE)])).unwrap();
        rt.register(KernelFile::from_text("f.toml", on_cpu).function("f", "1", function)).unwrap();
        for seed in 0..20 {
            serve_negate(&rt, &Constraints::new(), seed).unwrap();
        }
    }
}

#[test]
fn a_kernel_that_misreads_a_view_or_writes_between_its_elements_is_caught() {
    let wrong = [
        ("no_offset", "row * p.x_stride_1 + col * p.x_stride_0", STORE),
        ("no_step", "p.x_offset + row * p.x_stride_1 + col", STORE),
        (
            "spills",
            FROM,
            "y[to] = -x[at]; if p.y_offset > 0 && p.y_stride_0 > 1 { y[to + 1] = 0.0; }",
        ),
    ];
    let rt = frozen("gpu");
    let right = [("reference", FROM, STORE), ("right", FROM, STORE)];
    let kernels = rt.register(negate(&[&right[..], &wrong].concat())).unwrap();
    assert_eq!(outcome(&rt, &kernels[1]), CheckOutcome::Passed);
    for kernel in &kernels[2..] {
        let CheckOutcome::Failed { why, .. } = outcome(&rt, kernel) else {
            panic!("{kernel:?} passed")
        };
        assert_has(&why, &["=view(2"]);
    }
    // A pin makes a job wait for the proof. Whatever serves it then must give the right result.
    for (name, ..) in wrong {
        let served = (0..6).map(|seed| serve_negate(&rt, &Constraints::new().pin(name, &[]), seed));
        assert!(served.filter(Result::is_err).count() > 0, "{name} was never refused");
    }
    assert_eq!(serve_negate(&rt, &Constraints::new().pin("right", &[]), 0).unwrap(), "right");
}

#[test]
fn a_faster_kernel_is_proven_on_real_views_and_then_serves_them() {
    let slow = "var bits = 0u;
        for (var i = 0; i < 500; i++) { bits |= bitcast<u32>(x[at + i * p.rows % p.rows]); }
        y[to] = -bitcast<f32>(bits);";
    let rt = on("gpu").budget(1.0).build().unwrap();
    rt.register(negate(&[("slow", FROM, slow), ("fast", FROM, STORE)])).unwrap();
    let model = signed(40 * 50, 1);
    let (x, y) = (rt.tensor([40, 50], &model).unwrap(), rt.zeros::<f32>([50, 80]).unwrap());
    let (turned, even) = (x.permute([1, 0]).unwrap(), y.step_by(1, 2).unwrap());
    let job = rt.job("negate").arg("x", &turned).arg("y", &even).prepare().unwrap();
    until("the fast kernel serves", || {
        job.submit().unwrap().wait().unwrap().selection().chosen.kernel == "fast"
    });
    let exact = |at: Vec<usize>| [-model[at[1] / 2 * 50 + at[0]], 0.0][at[1] % 2];
    assert!(y.read::<f32>().unwrap().into_iter().eq(indices(&[50, 80]).into_iter().map(exact)));
    assert!(rt.quarantines().is_empty());
}

#[test]
fn a_mistake_in_strides_is_named_at_its_line() {
    for (strides, part) in
        [("z = 2", "no tensor argument `z`"), ("x = 1", "2 to 8 axes"), ("x = 9", "not 9")]
    {
        let toml =
            format!("{NEGATE}[[kernel]]\nname = 'f'\nfunction = 'f'\nstrides = {{ {strides} }}");
        let file = KernelFile::from_text("negate.toml", &toml).function("f", "1", |_| Ok(()));
        assert_has(&message(frozen("cpu").register(file)), &["negate.toml:10", part]);
    }
}

#[test]
fn no_operation_of_a_users_can_take_the_place_of_the_copy() {
    let toml = format!("{NEGATE}[[kernel]]\nname = 'f'\nfunction = 'f'\nreference = true");
    let toml = toml.replace("negate", "kernelyard.strided_copy");
    let file = KernelFile::from_text("copy.toml", &toml).function("f", "1", |_| Ok(()));
    assert_has(&message(frozen("cpu").replace(file)), &["copy.toml:", "the runtime's own"]);
}

#[test]
fn tuned_variants_are_proven_for_views_and_are_right_at_a_large_size() {
    // With 64 elements in a workgroup, a copy takes a second axis of workgroups.
    let [rows, cols] = [2051, 1027];
    let numbers = Vec::from_iter(0..(rows * cols) as u32);
    for device in all_devices() {
        let (kernels, parameters) = match device {
            "cpu" => (["rows", "simd"], vec![("CHUNK", 0.into())]),
            _ => (["plain", "strided"], vec![("BLOCK", 64.into()), ("PER_THREAD", 1.into())]),
        };
        let pin = |kernel| Constraints::new().pin(kernel, &parameters);
        let copies = pin(kernels[0]).only_for("kernelyard.strided_copy", &[]);
        let rt = on(device).mode(Mode::Frozen).constrain(copies).build().unwrap();
        let (x, out) = (rt.tensor([cols, rows], &numbers), rt.zeros::<u32>([rows, cols + 1]));
        let (x, out, pin) = (x.unwrap().permute([1, 0]).unwrap(), out.unwrap(), pin(kernels[1]));
        let inner = out.slice(1, 1..).unwrap();
        let job = rt.job("add_scalar").arg("a", &x).arg("b", 1).arg("out", &inner).constrain(&pin);
        assert_eq!(job.submit().unwrap().wait().unwrap().selection().chosen.kernel, kernels[1]);
        for (row, got) in out.read::<u32>().unwrap().chunks(cols + 1).enumerate() {
            let exact = (0..cols).map(|col| (col * rows + row + 1) as u32);
            assert!(got.iter().copied().eq([0].into_iter().chain(exact)), "{device}, row {row}");
        }
    }
}

#[test]
fn a_function_in_c_takes_strides_as_arguments_and_is_proven_on_views() {
    let code = "KERNEL negate(GLOBAL const float* x, GLOBAL float* y, int rows, int cols,
        int x0, int x1, int x2, int y0, int y1, int y2) {
        int row = INDEX / cols, col = INDEX % cols;
        if (row < rows) y[y0 + row * y1 + col * y2] = -x[x0 + row * x1 + col * x2];
    }";
    for device in native_devices() {
        let source = if device.starts_with("cuda") { "k.cu" } else { "k.cl" };
        let toml = format!(
            "operation = 'negate'\n[[kernel]]\nname = 'c'\nsource = '{source}'\nentry = 'negate'
            strides = {{ x = 2, y = 2 }}
            arguments = ['x', 'y', 'rows', 'cols', 'x_offset', 'x_stride_1', 'x_stride_0',
                'y_offset', 'y_stride_1', 'y_stride_0']
            workgroup_size = [64]\nworkgroups = ['ceil_div(rows * cols, 64)']"
        );
        let rt = without_copies(device);
        rt.register(negate(&[("right", FROM, STORE)])).unwrap();
        let file = KernelFile::from_text("c.toml", &toml);
        rt.register(file.source(source, [prelude(device), code].concat())).unwrap();
        assert_eq!(serve_negate(&rt, &Constraints::new().pin("c", &[]), 4).unwrap(), "c");
    }
}

/// NVRTC needs no card, so this runs everywhere.
#[test]
fn the_built_in_shaders_for_views_compile_with_nvrtc() {
    let environment = concat!(env!("CARGO_MANIFEST_DIR"), "/target/python");
    let nvrtc = Nvrtc::find(90, 13, &[environment.into()]).expect("scripts/test installs it");
    let rt = frozen("opencl0");
    for (name, position) in [
        ("kernelyard.strided_copy/plain", 0),
        ("kernelyard.strided_copy/plain", 1),
        ("copy/plain", 0),
    ] {
        let all = rt.kernels().named(name).list();
        let kernel = all.iter().find(|it| it.template().to_string() == name).unwrap();
        let values = [("n", Value::from(60)), ("T", DType::U8.into())];
        let problem = Problem::new(kernel.operation(), values).unwrap();
        let problem = problem.with_view(position, ViewKind::draw(3, true, &mut Rng::with_seed(0)));
        let variant = kernel.template().instantiate(&problem, &rt.devices()[0], &[]).unwrap();
        let options = Options { dialect: Dialect::Cuda, is_built_in: true };
        let source = translate(&shaders(&variant).unwrap()[0], options).unwrap();
        let cubin = nvrtc.compile(&source, Dialect::Cuda.compiler_options()).unwrap();
        assert!(cubin.starts_with(b"\x7fELF"), "{variant:?}");
    }
}
