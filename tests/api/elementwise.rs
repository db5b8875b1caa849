//! A user's own formulas, in an `[elementwise]` table.

use kernelyard::{Backend, CheckOutcome, KernelFile};

use crate::support::{assert_has, frozen, frozen_on_each, message, outcome, signed};

fn file(formulas: &str) -> KernelFile {
    let operation = r#"[operation]
name = "fused"
args = [
  { name = "x", access = "read", type = "f32", shape = ["..rows", "cols"] },
  { name = "shift", access = "read", type = "i8", shape = ["cols"] },
  { name = "y", access = "read_write", type = "f32", shape = ["..rows", "cols"] },
  { name = "count", access = "write", type = "u32", shape = ["..rows", "cols"] },
  { name = "gain", type = "f32" },
]
[elementwise]
"#;
    KernelFile::from_text("fused.toml", &format!("{operation}{formulas}"))
}

#[test]
fn formulas_run_in_order_on_every_device_with_a_row_that_repeats() {
    let formulas = "t = 'x * sqrt(gain) + f32(shift) / 64'\ncount = 'u32(y > 0) + u32((t < 0) & !(x < -0.5))'\ny = 'y + max(t, sin(x))'";
    let (x, y, shift) = (
        signed(7 * 129, 1),
        signed(7 * 129, 2),
        Vec::from_iter((0..129).map(|at| (at - 64) as i8)),
    );
    for rt in frozen_on_each() {
        let kernels = rt.register(file(formulas)).unwrap();
        let [on_x, on_y] = [&x, &y].map(|values| rt.tensor([7, 129], values).unwrap());
        let (on_shift, count) =
            (rt.tensor([129], &shift).unwrap(), rt.zeros::<u32>([7, 129]).unwrap());
        rt.job("fused")
            .arg("x", &on_x)
            .arg("shift", &on_shift)
            .arg("y", &on_y)
            .arg("count", &count)
            .arg("gain", 2.25)
            .submit()
            .unwrap();
        let (got, counts) = (on_y.read::<f32>().unwrap(), count.read::<u32>().unwrap());
        for at in 0..x.len() {
            let t = 1.5 * x[at] + f32::from(shift[at % 129]) / 64.0;
            assert!((got[at] - y[at] - t.max(x[at].sin())).abs() < 1e-3, "{at}");
            assert_eq!(counts[at], u32::from(y[at] > 0.0) + u32::from(t < 0.0 && x[at] >= -0.5));
        }
        let own =
            kernels.iter().rfind(|kernel| kernel.template().target() == rt.devices()[0].target);
        // PoCL would take minutes to compile a check's variants.
        if rt.devices()[0].backend != Backend::OpenCl {
            assert!(!matches!(outcome(&rt, own.unwrap()), CheckOutcome::Failed { .. }));
        }
    }
}

#[test]
fn a_mistake_in_a_formula_is_named_at_its_line() {
    let rt = frozen("cpu");
    for (formulas, parts) in [
        ("count = '1'\ny = 'gian * x'", &["fused.toml:12", "gian", "gain"][..]),
        ("count = '1'\ny = 'x + shift'", &["fused.toml:12"]),
        ("y = 'asinh(x)'\ncount = '1'", &["fused.toml:11", "a formula takes"]),
        ("y = 'x'\ncount = 'x > 0 && y > 0'", &["fused.toml:12", "`&`"]),
        ("y = 'x'", &["fused.toml:7", "`count` is an output, and has no formula"]),
        ("y = 'x'\ncount = '1'\nx = 'y'", &["fused.toml:4", "`x` is no output"]),
    ] {
        assert_has(&message(rt.register(file(formulas))), parts);
    }
}
