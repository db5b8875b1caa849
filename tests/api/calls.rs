//! Calls, their outputs, and the errors for a wrong call or setting.

use std::io;

use kernelyard::{Error, ErrorKind, KernelFile, Outputs, Problem, Profile, Result, Runtime};

use crate::support::{DEVICES, frozen, message, on, saxpy, values};

#[test]
fn a_wrong_call_is_named_and_the_runtime_goes_on() {
    let (rt, other) = (frozen("cpu"), frozen("cpu"));
    let zeros = |shape: &[usize]| rt.zeros::<f32>(shape).unwrap();
    let (a, b, c) = (
        rt.tensor([2, 3], &[1.0f32; 6]).unwrap(),
        rt.tensor([3, 4], &[2.0f32; 12]).unwrap(),
        zeros(&[2, 4]),
    );
    let (flat, transposed, rank_zero) = (zeros(&[6]), zeros(&[3, 2]), zeros(&[]));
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
        (ab().arg("c", &whole), "matmul: `c` holds i32, but must hold f32 or f16 or bf16"),
        (ab().arg("c", 1.5), "matmul: `c` must be a tensor, not the scalar 1.5"),
        (ab().arg("c", &c).arg("a_t", &c), "matmul: `a_t` must be a scalar, not a tensor"),
        (ab().arg("c", &c).arg("a_t", 2), "matmul: `a_t`: 2 is not a valid bool"),
        (ab().arg("c", &foreign), "matmul: `c` is a tensor of another runtime"),
        (
            rt.job("add").arg("a", &a).arg("b", &transposed).arg("out", &a),
            "add: `b` has the shape [3, 2], which does not broadcast with `a` of shape [2, 3]",
        ),
        (
            rt.job("softmax").arg("x", &rank_zero).arg("out", &rank_zero),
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
fn an_impossible_shape_or_type_is_refused() {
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
    let max_bytes = rt.devices().iter().map(|device| device.limits.max_tensor_bytes).max().unwrap();
    let elements = max_bytes as usize / 4 + 1;
    let big = rt.zeros::<f32>([elements]).unwrap();
    let error = message(rt.job("add").arg("a", &big).arg("b", &big).arg("out", &big).submit());
    assert!(
        error
            .contains(&format!("`a` has {} bytes, and the device takes {max_bytes}", 4 * elements)),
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

#[test]
fn call_makes_new_outputs_that_feed_the_next_job() -> Result<()> {
    for device in DEVICES {
        let rt = frozen(device);
        let a = rt.tensor([2, 3], &[1f32, 2.0, 3.0, -4.0, 5.0, -6.0])?;
        let b = rt.tensor([3, 1], &[1f32, 10.0, 100.0])?;

        let product = rt.job("matmul").arg("a", &a).arg("b", &b);
        let c = product.call()?.tensor("c")?;
        let out = rt.job("relu").arg("x", &c).call()?.tensor("out")?;
        assert_eq!((out.shape(), out.read::<f32>()?), (&[2, 1][..], vec![321.0, 0.0]));

        b.write(&[1f32, 1.0, 1.0])?;
        let again = pollster::block_on(product.call_async())?;
        assert_eq!(again.tensor("c")?.read::<f32>()?, [6.0, -5.0]);
        assert_eq!(c.read::<f32>()?, [321.0, -554.0]);
        assert_eq!(again.job().wait()?.selection().chosen.device, rt.devices()[0].name);
    }
    Ok(())
}

#[test]
fn call_writes_given_outputs_in_place_and_makes_no_optional_one() -> Result<()> {
    let toml = "
        [operation]
        name = 'tally'
        args = [
          { name = 'x', access = 'read', type = 'i32', shape = ['n'] },
          { name = 'twice', access = 'write', type = 'i32', shape = ['n'] },
          { name = 'negated', access = 'write', type = 'i32', shape = ['n'], optional = true },
          { name = 'total', access = 'read_write', type = 'i32', shape = [] },
        ]
        [[kernel]]
        name = 'closure'
        function = 'f'
        reference = true";
    let rt = frozen("cpu");
    rt.register(KernelFile::from_text("tally.toml", toml).function("f", "1", |call| {
        let x = call.input::<i32>("x")?;
        for (name, factor) in [("twice", 2), ("negated", -1)] {
            call.output::<i32>(name)?.iter_mut().zip(x).for_each(|(out, x)| *out = factor * x);
        }
        call.output::<i32>("total")?[0] += x.iter().sum::<i32>();
        Ok(())
    }))?;
    let read = |outputs: &Outputs| {
        Vec::from_iter(outputs.iter().map(|(name, tensor)| format!("{name} {:?}", values(tensor))))
    };
    let (x, total) = (rt.tensor([2], &[3, 4])?, rt.tensor([], &[100])?);
    let job = rt.job("tally").arg("x", &x);
    assert_eq!(message(job.call()), "tally: the argument `total` is missing");

    let job = job.arg("total", &total);
    let outputs = job.call()?;
    assert_eq!(read(&outputs), ["twice [6.0, 8.0]", "total [107.0]"]);
    assert_eq!(message(outputs.tensor("twic")), "there is no output `twic`; did you mean `twice`?");

    let negated = job.output("negated")?;
    let outputs = job.arg("negated", &negated).call()?;
    assert_eq!(read(&outputs), ["twice [6.0, 8.0]", "negated [-3.0, -4.0]", "total [114.0]"]);
    assert_eq!((values(&negated), values(&total)), (vec![-3.0, -4.0], vec![114.0]));
    Ok(())
}

#[test]
fn call_names_a_missing_input_or_dimension() {
    let rt = frozen("cpu");
    let a = rt.zeros::<f32>([2, 3]).unwrap();
    let cases = [
        (rt.job("matmul").arg("a", &a), "matmul: the argument `b` is missing"),
        (rt.job("relu").arg("xx", &a), "relu: there is no argument `xx`; did you mean `x`?"),
        (rt.job("fill").arg("value", 1), "fill: the dimension `n` is missing"),
    ];
    for (job, expected) in cases {
        assert_eq!(message(job.call()), expected);
    }
}

fn source<T: std::error::Error + 'static>(error: &Error) -> &T {
    std::error::Error::source(error).and_then(|source| source.downcast_ref()).expect("a source")
}

#[test]
fn an_error_about_a_file_keeps_its_source() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("file.toml");
    let is_not_found = |error| source::<io::Error>(&error).kind() == io::ErrorKind::NotFound;
    assert!(is_not_found(Runtime::from_config(&path).unwrap_err()));
    assert!(is_not_found(KernelFile::open(&path).err().unwrap()));

    std::fs::write(&path, "[selector]\nbudget = 'all'").unwrap();
    let error = Runtime::from_config(&path).unwrap_err();
    assert_eq!(source::<toml::de::Error>(&error).span(), Some(20..25));

    std::fs::write(&path, "{\n\n?").unwrap();
    let error = Profile::open(&path).unwrap_err();
    assert_eq!(source::<serde_json::Error>(&error).line(), 3);

    let rt = frozen("cpu");
    let toml = "operation = 'relu'\n[[kernel]]\nname = 'k'\nsource = 'no.wgsl'\nworkgroups = [1]";
    std::fs::write(&path, toml).unwrap();
    assert!(is_not_found(rt.register(KernelFile::open(&path).unwrap()).unwrap_err()));

    let error = rt.job("fft").submit().unwrap_err();
    assert!(std::error::Error::source(&error).is_none());
}

#[test]
fn a_cpu_kernels_own_error_is_the_source_for_the_job_and_its_output() {
    let rt = frozen("cpu");
    let kernel = "[[kernel]]\nname = 'k'\nfunction = 'f'\nreference = true";
    let failure = || Error::new(ErrorKind::Kernel, "no licence");
    let cause = || io::Error::from(io::ErrorKind::PermissionDenied);
    rt.register(saxpy(kernel).function("f", "1", move |_| Err(failure().with_source(cause()))))
        .unwrap();
    let (x, y) = (rt.zeros::<f32>([2]).unwrap(), rt.zeros::<f32>([2]).unwrap());
    let job = rt.job("saxpy").arg("x", &x).arg("y", &y).arg("a", 1).submit().unwrap();
    for error in [job.wait().unwrap_err(), y.read::<f32>().unwrap_err()] {
        assert!(error.to_string().ends_with(": no licence"), "{error}");
        assert_eq!(source::<io::Error>(&error).kind(), io::ErrorKind::PermissionDenied);
    }
    assert_eq!(failure().with_source(cause()), failure());
}
