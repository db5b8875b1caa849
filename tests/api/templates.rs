//! Parameters, constraints and expansion.

use kernelyard::{DType, Feature, KernelFile, Mode, ParameterType, Problem, Value};

use crate::support::{assert_has, frozen, message, on, saxpy, saxpy_shader, three_values};

fn file(keys: &str, body: &str) -> KernelFile {
    let kernel = format!(
        "[[kernel]]\nname = 'k'\nsource = 'k.wgsl'\nreference = true\nworkgroups = [1]\n{keys}"
    );
    saxpy(&kernel).source("k.wgsl", saxpy_shader(body))
}

#[test]
fn parameters_of_each_type_reach_the_source_and_a_required_one_must_be_given() {
    let keys = "params = { SIGN = { type = 'string' }, GAIN = 0.5, TWICE = true }
        tune = { ACC = ['f32', 'i32'], UNROLL = [2, 1] }";
    let body = "{% for _ in range(UNROLL) %} y[i] {{ SIGN }}= f32({{ ACC }}(x[i])) * p.a * {{ GAIN }}; {% endfor %}
        if !{{ TWICE }} { y[i] = 0; }";
    let rt = frozen("gpu");
    let kernel = rt.register(file(keys, body)).unwrap().remove(0);
    assert_has(&message(three_values(&rt)), &["the parameter `SIGN` is required"]);
    let kinds =
        kernel.template().parameters().iter().map(|parameter| (parameter.kind, parameter.tuned));
    use ParameterType::{Bool, DType as Type, Float, Int, String};
    assert_eq!(
        Vec::from_iter(kinds),
        [(String, false), (Float, false), (Bool, false), (Type, true), (Int, true)]
    );

    let problem = Problem::new(kernel.operation(), [("n", 3)]).unwrap();
    let fill = |values: &[(&str, Value)]| {
        kernel.template().instantiate(&problem, &rt.devices()[0], values)
    };
    let filled =
        fill(&[("SIGN", "-".into()), ("ACC", DType::I32.into()), ("UNROLL", 1.into())]).unwrap();
    assert_eq!(
        filled.passes().unwrap()[0].source.matches("y[i] -= f32(i32(x[i])) * p.a * 0.5;").count(),
        1
    );
    assert_has(&message(fill(&[("GAIN", true.into())])), &["`GAIN` is of the type float"]);
    assert_has(&message(fill(&[("GIAN", 1.into())])), &["did you mean `GAIN`?"]);

    rt.replace(file(keys, body).parameter("SIGN", "+")).unwrap();
    assert_eq!(three_values(&rt).unwrap(), [12.0, 24.0, 36.0]);
    assert_has(
        &message(rt.replace(file(keys, body).parameter("SING", "+"))),
        &["did you mean `SIGN`?"],
    );

    let rt =
        on("gpu").mode(Mode::Frozen).parameter("SIGN", "-").parameter("GAIN", 1).build().unwrap();
    rt.register(file(keys, body)).unwrap();
    assert_eq!(three_values(&rt).unwrap(), [6.0, 12.0, 18.0]);
}

#[test]
fn a_mistake_in_a_template_is_placed_in_the_file_that_the_user_wrote() {
    let rt = frozen("gpu");
    let error = |part: &str| {
        let body = "{% for _ in range(20) %}\n{% endfor %}{% include 'parts/update.wgsl' %}";
        message(
            rt.register(file("tune = { BLOCK = [64] }", body).source("parts/update.wgsl", part)),
        )
    };
    assert_has(
        &error("\n\nlet total = 1.0; y[i] = totl;"),
        &["parts/update.wgsl:3: ", "did you mean `total`?"],
    );
    assert_has(&error("\ny[i] = {{ BLOK }};"), &["parts/update.wgsl:2: ", "did you mean `BLOCK`?"]);
    assert_has(&error("\n\n\n{% if %}"), &["parts/update.wgsl:4: "]);
}

#[test]
fn where_no_kernel_is_meant_for_a_shape_the_error_says_why_for_each() {
    let keys = "when = ['n % 4 == 0']
        [[kernel]]\nname = 'wide'\nsource = 'k.wgsl'\nworkgroups = [1]\nwhen = ['n > max_threads']
        [[kernel]]\nname = 'apple'\nsource = 'k.wgsl'\nworkgroups = [1]\nbackends = ['metal']
        [[kernel]]\nname = 'tensor'\nsource = 'k.wgsl'\nworkgroups = [1]\nfeatures = ['cooperative_matrices']";
    let rt = frozen("gpu");
    rt.register(file(keys, "y[i] += x[i];")).unwrap();
    let error = message(three_values(&rt));
    assert_has(&error, &["`k` on gpu0", "`n % 4 == 0` does not hold with n = 3"]);
    assert_has(&error, &["`wide` on gpu0", "`n > max_threads` does not hold"]);
    assert_has(&error, &["`apple` on gpu0: its `backends` do not include vulkan"]);
    let has_matrices = rt.devices()[0].features.contains(&Feature::CooperativeMatrices);
    assert_eq!(
        error.contains("`tensor` on gpu0: it needs the feature cooperative_matrices"),
        !has_matrices
    );
}

#[test]
fn subgroups_work_where_the_device_has_them() {
    let rt = frozen("gpu");
    rt.register(file("features = ['subgroups']", "y[i] += subgroupMax(p.a) * x[i];")).unwrap();
    assert_eq!(three_values(&rt).unwrap(), [12.0, 24.0, 36.0]);
}
