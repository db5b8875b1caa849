//! Mistakes in a call or a setting: each gets an error that names it, and the runtime goes on.

use kernelyard::{ErrorKind, Problem, Runtime};

use crate::support::{frozen, message, on};

#[test]
fn a_wrong_call_is_named_and_the_runtime_goes_on() {
    let (rt, other) = (frozen("cpu"), frozen("cpu"));
    let zeros = |shape: &[usize]| rt.zeros::<f32>(shape).unwrap();
    let (a, b, c) = (
        rt.tensor([2, 3], &[1.0f32; 6]).unwrap(),
        rt.tensor([3, 4], &[2.0f32; 12]).unwrap(),
        zeros(&[2, 4]),
    );
    let (flat, turned, point) = (zeros(&[6]), zeros(&[3, 2]), zeros(&[]));
    let (whole, foreign) = (rt.zeros::<i32>([2, 4]).unwrap(), other.zeros::<f32>([2, 4]).unwrap());
    let ab = || rt.job("matmul").arg("a", &a).arg("b", &b);

    let cases = [
        (rt.job("matmull"), "there is no operation `matmull`; did you mean `matmul`?"),
        (rt.job("fft"), "there is no operation `fft`"),
        (ab(), "matmul: the argument `c` is missing"),
        (
            ab().arg("c", &c).arg("bt", true),
            "matmul: there is no argument `bt`; did you mean `b_t`?",
        ),
        (ab().arg("c", &c).arg("c", &c), "matmul: `c` is given twice"),
        (ab().arg("c", &flat), "matmul: `c` has the shape [6], but must be [m, n]"),
        (
            ab().arg("c", &a),
            "matmul: `c` has the shape [2, 3] as [m, n], which disagrees on `n` with `b` of shape [3, 4]",
        ),
        (
            ab().arg("c", &c).arg("a_t", true),
            "matmul: `b` has the shape [3, 4] as [k, n], which disagrees on `k` with `a` of shape [2, 3]",
        ),
        (ab().arg("c", &whole), "matmul: `c` holds i32, but must hold f32 or f16"),
        (ab().arg("c", 1.5), "matmul: `c` must be a tensor, not the scalar 1.5"),
        (ab().arg("c", &c).arg("a_t", &c), "matmul: `a_t` must be a scalar, not a tensor"),
        (ab().arg("c", &c).arg("a_t", 2), "matmul: `a_t`: 2 is not a valid bool"),
        (ab().arg("c", &foreign), "matmul: `c` is a tensor of another runtime"),
        (
            rt.job("add").arg("a", &a).arg("b", &turned).arg("out", &a),
            "add: `b` has the shape [3, 2] as [..n], which disagrees on `n` with `a` of shape [2, 3]",
        ),
        (
            rt.job("softmax").arg("x", &point).arg("out", &point),
            "softmax: `x` has the shape [], but must be [..rows, cols]",
        ),
    ];
    for (job, expected) in cases {
        let error = job.submit().unwrap_err();
        assert_eq!((error.kind(), error.to_string().as_str()), (ErrorKind::Call, expected));
    }

    ab().arg("c", &c).submit().unwrap();
    assert_eq!(c.read::<f32>().unwrap(), [6.0; 8]);
}

#[test]
fn a_tensor_that_cannot_be_is_refused() {
    let rt = frozen("cpu");
    assert_eq!(
        message(rt.tensor([2, 3], &[0.0f32; 5])),
        "the shape [2, 3] holds 6 values, but 5 were given"
    );
    assert_eq!(message(rt.zeros::<f32>([1; 33])), "a tensor has at most 32 axes, not 33");
    for shape in [[usize::MAX, 2], [1 << 32, 1 << 32], [0, usize::MAX], [1 << 20, 1 << 20]] {
        assert!(message(rt.zeros::<f32>(shape)).contains("past the limit of 1 TiB"));
    }
    assert_eq!(
        message(rt.zeros::<f32>([2]).unwrap().read::<i32>()),
        "the tensor holds f32, not i32"
    );
}

#[test]
fn outputs_are_sized_from_the_inputs() {
    let rt = frozen("cpu");
    let (a, b, x) = (
        rt.zeros::<f32>([5, 2]).unwrap(),
        rt.zeros::<f32>([5, 7]).unwrap(),
        rt.zeros::<f32>([2, 3, 4]).unwrap(),
    );
    let matmul = rt.job("matmul").arg("a", &a).arg("a_t", true);
    assert_eq!(message(matmul.output("c")), "matmul: the dimension `n` is missing");
    assert_eq!(matmul.arg("b", &b).output("c").unwrap().shape(), [2, 7]);
    assert_eq!(rt.job("softmax").arg("x", &x).output("out").unwrap().shape(), [2, 3, 4]);
}

#[test]
fn a_tensor_too_large_for_the_only_device_is_refused_with_both_sizes() {
    let rt = frozen("gpu");
    let most = rt.devices().iter().map(|device| device.limits.max_tensor_bytes).max().unwrap();
    let elements = most as usize / 4 + 1;
    let big = rt.zeros::<f32>([elements]).unwrap();
    let error = message(rt.job("add").arg("a", &big).arg("b", &big).arg("out", &big).submit());
    assert!(
        error.contains(&format!("`a` has {} bytes, and the device takes {most}", 4 * elements)),
        "{error}"
    );
}

#[test]
fn a_problem_needs_each_dimension_as_a_whole_number() {
    let (rt, other) = (frozen("cpu"), frozen("cpu"));
    let softmax = rt.operation("softmax").unwrap();
    assert_eq!(
        message(Problem::new(&softmax, [("rows", 2)])),
        "softmax: the dimension `cols` is missing"
    );
    assert_eq!(
        message(Problem::new(&softmax, [("rows", 2), ("cols", -1)])),
        "softmax: `cols` is -1, but a size is a whole number from 0"
    );
    let problem = Problem::new(&softmax, [("cols", 3), ("rows", 2)]).unwrap();
    assert_eq!((problem.flops(), problem.bytes()), (30.0, 48));
    assert_eq!(
        message(other.explain(&problem)),
        "softmax rows=2 cols=3 is of another runtime, or of a signature that was replaced"
    );
}

#[test]
fn a_broken_config_is_named_with_its_line() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("yard.toml");
    let cases = [
        ("[selector]\nbudgett = 0.1", ":2: unknown key `budgett`; did you mean `budget`?"),
        ("\n\n[device]", ":3: unknown key `device`; did you mean `devices`?"),
        ("[selector]\nmax_trial = 5", ":2: expected a time with its unit"),
        ("[selector]\nbudget = 5", ": `selector.budget` is 5, but must be from 0 to 1"),
        ("[selector]\nbudget = nan", ": `selector.budget` is NaN"),
        ("[scheduler]\nadmission_limit = 0", ": `scheduler.admission_limit` is 0"),
        ("[devices]\nthreads = \"two\"", ":2: invalid type"),
        ("[devices\n", ":1: "),
    ];
    for (text, expected) in cases {
        std::fs::write(&path, text).unwrap();
        let error = Runtime::from_config(&path).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Config);
        assert!(error.to_string().starts_with(&format!("{}{expected}", path.display())), "{error}");
    }
    assert!(
        message(Runtime::from_config(folder.path().join("absent.toml"))).contains("absent.toml: ")
    );
    assert!(message(on("gpu99").build()).starts_with("there is no device `gpu99`"));
}

#[test]
fn a_config_saved_on_windows_works() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("yard.toml");
    std::fs::write(
        &path,
        "\u{feff}[devices]\r\nuse = [\"CPU\"]\r\nthreads = 3\r\n[profile]\r\nenabled = false\r\n",
    )
    .unwrap();
    let rt = Runtime::from_config(&path).unwrap();
    assert_eq!(
        Vec::from_iter(rt.devices().iter().map(|d| (d.name.as_str(), d.limits.max_threads))),
        [("cpu", 3)]
    );
}
