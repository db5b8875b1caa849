use super::*;

fn evaluate(text: &str) -> Result<Value> {
    let mut scope = Scope::default();
    for name in ["n", "zero", "T", "MODE", "min"] {
        scope.declare(name, Known::Early).unwrap();
    }
    scope.declare("step", Known::PerJob).unwrap();
    let frame = [1000.into(), 0.into(), DType::F16.into(), "fast".into(), 3.into(), 1.into()];
    scope.parse(text, "k.toml:7".into(), Known::Early)?.value(&frame)
}

#[test]
fn values_are_pythons() {
    let cases: [(&str, Value); 20] = [
        ("2 + 3 * 4 - 20 // 3 % 4", 12.into()),
        ("10 - 3 - 2", 5.into()),
        ("-7 // 2", (-4).into()),
        ("-7 % 3", 2.into()),
        ("7 % -3", (-2).into()),
        ("ceil_div(n, 64) + ceil_div(0, 5) + ceil_div(128, 64)", 18.into()),
        ("ceil_log(0, 2) + ceil_log(1, 2)", 0.into()),
        ("100 * ceil_log(2, 256) + 10 * ceil_log(256, 256) + ceil_log(257, 256)", 112.into()),
        ("min(n, 9, min) + max(1, pow(2, 10))", 1027.into()),
        ("1 < 2 < 2", false.into()),
        ("32 <= n <= 1_000", true.into()),
        ("zero > 0 and n % zero == 0", false.into()),
        ("not zero or n // zero", true.into()),
        ("not n == 5", true.into()),
        ("1 if zero else 2 if n else 3", 2.into()),
        ("T == f16 and T != 'f32' and MODE == \"fast\"", true.into()),
        ("size_of(T) * (n > 1)", 2.into()),
        ("-1e-3 if T == f16 else 0.5", (-0.001).into()),
        ("0.5 * 3 - pow(4, -0.5) + max(true, 0.25)", 2.0.into()),
        ("n > 999.5", true.into()),
    ];
    for (text, expected) in cases {
        assert_eq!(evaluate(text), Ok(expected), "{text}");
    }
}

#[test]
fn a_mistake_is_named_with_its_place() {
    let (deep, long) = (format!("{}1{}", "(".repeat(33), ")".repeat(33)), "1+".repeat(600));
    let cases = [
        ("n // zero", "`n // zero` fails (it divides by zero) with n = 1000, zero = 0"),
        ("pow(n, 7)", "`pow` of 1000 and 7 is no 64-bit integer"),
        ("9223372036854775807 + 1", "is no 64-bit integer"),
        ("9223372036854775808", "which is no 64-bit number"),
        ("n / 2", "has `/`; write `//` or `ceil_div`"),
        ("n > 1 && n < 5", "has `&&`; write `and`"),
        ("ceildiv(n, 2)", "did you mean `ceil_div`?"),
        ("ceil_div(n)", "wrong number of arguments"),
        ("MOD", "did you mean `MODE`?"),
        ("(n", "ends where `)` should be"),
        ("n n", "has `n` where an operator should be"),
        ("'open", "where a value should be"),
        ("MODE < 3", "fast and 3 cannot be compared"),
        ("step + 1", "which may change with every job"),
        (&deep, "nests more than 32 deep"),
        (&long, "over 1024 characters"),
    ];
    for (text, expected) in cases {
        let message = evaluate(text).unwrap_err().to_string();
        assert!(message.starts_with("k.toml:7: ") && message.contains(expected), "{message}");
    }
}

#[test]
fn any_text_gives_a_value_or_a_placed_error() {
    let pieces = "n|zero|T|-|+|*|//|%|(|)|,| if | else | not | and |min(|pow(|ceil_log(|1|2e|.|'|é|<|==|9223372036854775807";
    let (pieces, mut random) = (Vec::from_iter(pieces.split('|')), fastrand::Rng::with_seed(7));
    let mut values = 0;
    for _ in 0..50_000 {
        let text: String = (0..random.u32(..8)).map(|_| *random.choice(&pieces).unwrap()).collect();
        match evaluate(&text) {
            Ok(_) => values += 1,
            Err(error) => assert!(error.to_string().starts_with("k.toml:7: `"), "{error}"),
        }
    }
    assert!(values > 1000, "only {values} texts were expressions");
}
