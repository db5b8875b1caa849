//! The edge cases of convolutions, pools, `rope`, `cumsum`, `top_k`, the scatters and `concat`.

use kernelyard::{Backend, Constraints, DType, DeviceKind, Runtime, Target, Value};

use super::case::Case;
use crate::support::{assert_has, frozen, frozen_on_each, message, signed};

/// A runtime for each device but PoCL, which compiles too slowly. It runs a sample of the variants.
pub fn runtimes() -> impl Iterator<Item = Runtime> {
    frozen_on_each().filter(|rt| {
        (rt.devices()[0].backend, rt.devices()[0].kind)
            != (Backend::OpenCl, DeviceKind::SoftwareGpu)
    })
}

fn check_each(rt: &Runtime, kernels: &[&str], operation: &str, sizes: &[(&str, usize)]) {
    let values = Vec::from_iter(sizes.iter().map(|&(name, size)| (name, Value::from(size))));
    for kernel in kernels {
        Case::pinned(rt, operation, &values, &Constraints::new().pin(kernel, &[])).check();
    }
}

fn is_cpu(rt: &Runtime) -> bool {
    rt.devices()[0].target == Target::Cpu
}

#[test]
fn grouped_and_depthwise_convolutions_match_f64() {
    let window = [("n", 2), ("h", 13), ("w", 19), ("r", 3), ("s", 2), ("has_bias", 1)];
    let steps = [("stride_h", 2), ("pad_h", 2), ("pad_w", 1), ("dilation_h", 2), ("dilation_w", 3)];
    for rt in runtimes() {
        for (c, k, groups, special) in [(6, 33, 3, "implicit"), (5, 10, 5, "depthwise")] {
            let kernels = if is_cpu(&rt) { ["unfolded", "shifted"] } else { ["direct", special] };
            let channels = [("c", c), ("k", k), ("groups", groups)];
            check_each(&rt, &kernels, "conv2d", &[&window[..], &steps, &channels].concat());
        }
    }
}

#[test]
fn padding_that_the_cpu_could_not_copy_is_refused() {
    let rt = frozen("cpu");
    let [x, weight] = [(); 2].map(|()| rt.zeros::<f32>([1, 1 << 16, 1, 1]).unwrap());
    let job = rt.job("conv2d").arg("x", &x).arg("weight", &weight);
    assert_has(&message(job.arg("pad_h", 2000).arg("pad_w", 2000).call()), &["conv2d", "pad_h"]);
}

#[test]
fn groups_that_do_not_divide_are_refused_by_name() {
    let rt = frozen("cpu");
    for (c, filters, groups) in [(5, [4, 2], 2), (5, [4, 3], 2), (4, [3, 2], 2), (4, [4, 4], 0)] {
        let x = rt.zeros::<f32>([1, c, 3, 3]).unwrap();
        let weight = rt.zeros::<f32>([filters[0], filters[1], 1, 1]).unwrap();
        let job = rt.job("conv2d").arg("x", &x).arg("weight", &weight).arg("groups", groups);
        assert_has(&message(job.call()), &["conv2d", "groups"]);
    }
}

#[test]
fn a_pools_stride_is_its_window_unless_given_and_a_maximum_keeps_nan() {
    let x = [1.0, -2.0, 3.0, f32::NAN, 9.0, -5.0, -6.0, 7.0, 8.0, 2.0f32];
    for rt in runtimes() {
        let x = rt.tensor([1, 2, 5], &x).unwrap();
        let pool = |name, ceil_mode: bool| {
            let job = rt.job(name).arg("x", &x).arg("kernel_h", 2).arg("kernel_w", 2);
            let out = job.arg("ceil_mode", ceil_mode).call().unwrap().tensor("out").unwrap();
            format!("{:?}", out.read::<f32>().unwrap())
        };
        assert_eq!(pool("max_pool2d", false), "[1.0, NaN]");
        assert_eq!(pool("max_pool2d", true), "[1.0, NaN, 9.0]");
        assert_eq!(pool("avg_pool2d", true), "[-3.0, NaN, 5.5]");
        let job = rt.job("max_pool2d").arg("x", &x).arg("kernel_h", 3).arg("kernel_w", 1);
        assert_has(&message(job.call()), &["kernel_h = 3"]);
    }
}

#[test]
fn pools_down_the_columns_match_f64() {
    let window = [("planes", 3), ("h", 11), ("kernel_h", 3), ("stride_h", 2), ("pad_h", 1)];
    for rt in runtimes() {
        for (name, w) in [("max_pool2d", 12), ("avg_pool2d", 20), ("max_pool2d", 7)] {
            let column = [("w", w), ("kernel_w", 1), ("stride_w", 1), ("pad_w", 0)];
            let sizes = window.iter().chain(&column).map(|&(name, size)| (name, size.into()));
            for dtype in [DType::F32, DType::BF16] {
                let values = Vec::from_iter(sizes.clone().chain([("T", Value::from(dtype))]));
                Case::pinned(&rt, name, &values, &Constraints::new()).check();
            }
        }
    }
}

#[test]
fn log_softmax_holds_where_softmax_would_be_zero() {
    for rt in runtimes() {
        Case::of(&rt, "log_softmax", &[("rows", 3), ("cols", 1001)])
            .with("x", |index, x| if index % 9 == 4 { f32::NEG_INFINITY } else { 300.0 * x })
            .check();
    }
}

/// [`Case`] puts `past` near 100,000.
#[test]
fn rope_is_accurate_far_into_a_sequence() {
    for rt in runtimes() {
        for (dim, interleaved) in [(64, 0), (64, 1), (71, 0), (71, 1)] {
            let sizes = [("batch", 2), ("tokens", 3), ("heads", 5), ("pairs", 32), ("dim", dim)];
            Case::of(&rt, "rope", &[&sizes[..], &[("interleaved", interleaved)]].concat())
                .with("frequencies", |pair, _| 500_000f32.powf(pair as f32 / -31.0))
                .with("frequencies", |pair, it| [it, it, -it, 0.0, 1e-30][pair % 5])
                .check();
        }
    }
}

#[test]
fn a_long_cumsum_keeps_its_precision_and_an_infinity_affects_only_what_follows() {
    for rt in runtimes() {
        Case::of(&rt, "cumsum", &[("rows", 2), ("cols", 100_003)])
            .with("x", |index, _| if index == 150_000 { f32::INFINITY } else { 0.1 })
            .check();
    }
}

#[test]
fn top_k_puts_nan_first_and_gives_ties_to_the_first() {
    let x = [-0.0, f32::INFINITY, 0.0, -f32::NAN, f32::NEG_INFINITY, f32::NAN, -0.0, -1.0f32];
    for rt in runtimes() {
        let x = rt.tensor([8], &x).unwrap();
        for kernel in if is_cpu(&rt) { &["filter"][..] } else { &["sort", "keep"] } {
            let pin = Constraints::new().pin(kernel, &[]);
            let best = rt.job("top_k").arg("x", &x).arg("k", 8).constrain(&pin).call().unwrap();
            let indices = best.tensor("indices").unwrap().read::<i64>().unwrap();
            assert_eq!(indices, [3, 5, 1, 0, 2, 6, 7, 4]);
        }
        let refusal = message(rt.job("top_k").arg("x", &x).arg("k", 9).call());
        assert_has(&refusal, &["k = 9", "cols = 8"]);
    }
}

#[test]
fn top_k_of_long_rows_with_many_ties_is_the_start_of_a_stable_sort() {
    const COLS: usize = 9001;

    let x = Vec::from_iter(signed(2 * COLS, 1).iter().map(|x| (300.0 * x) as i32));
    let sorted = Vec::from_iter(x.chunks(COLS).map(|row| {
        let mut cols = Vec::from_iter(0..COLS as i64);
        cols.sort_by_key(|&col| -row[col as usize]);
        cols
    }));
    for rt in runtimes() {
        let x = rt.tensor([2, COLS], &x).unwrap();
        for k in [1, 50, 700, COLS] {
            let best = rt.job("top_k").arg("x", &x).arg("k", k).call().unwrap();
            let indices = best.tensor("indices").unwrap().read::<i64>().unwrap();
            assert!(indices.chunks(k).eq(sorted.iter().map(|row| &row[..k])), "k = {k}");
        }
    }
}

#[test]
fn a_scatter_adds_every_duplicate_and_fails_on_an_index_out_of_range() {
    for rt in runtimes() {
        for (name, limit, [table, indices, x]) in [
            ("index_add", "below `rows`", [&[3, 1][..], &[2], &[2, 1]]),
            ("scatter_add", "below `cols`", [&[2, 3], &[2, 1], &[2, 1]]),
        ] {
            Case::of(&rt, name, &[("rows", 2), ("cols", 3), ("n", 50_001)]).check();
            let x = rt.zeros::<f32>(x).unwrap();
            for wrong in [3, -1, 1 << 32] {
                let table = rt.zeros::<f32>(table).unwrap();
                let indices = rt.tensor(indices, &[wrong, 0i64]).unwrap();
                let job = rt.job(name).arg("table", &table).arg("indices", &indices);
                let failure = message(job.arg("x", &x).submit().unwrap().wait());
                assert_has(&failure, &["`indices` holds", limit]);
                assert!(table.read::<f32>().is_err());
            }
        }
    }
}

#[test]
fn scatter_add_works_along_the_first_axis_through_views() {
    for rt in runtimes() {
        let table = rt.tensor([3, 2], &[0.5f32; 6]).unwrap();
        let indices = rt.tensor([2, 2], &[2i64, 0, 2, 1]).unwrap();
        let x = rt.tensor([2, 2], &[1.0f32, 2.0, 4.0, 8.0]).unwrap();
        let [to, indices, x] = [&table, &indices, &x].map(|it| it.permute([1, 0]).unwrap());
        let job = rt.job("scatter_add").arg("table", &to).arg("indices", &indices);
        job.arg("x", &x).submit().unwrap();
        assert_eq!(table.read::<f32>().unwrap(), [0.5, 2.5, 0.5, 8.5, 5.5, 0.5]);
    }
}

#[test]
fn empty_rows_and_columns_work() {
    for rt in runtimes() {
        for [rows, cols] in [[0, 3], [3, 0]] {
            let sizes = [("rows", rows), ("cols", cols)];
            Case::of(&rt, "cumsum", &sizes).check();
            Case::of(&rt, "log_softmax", &sizes).check();
            Case::of(&rt, "top_k", &[("rows", rows), ("cols", 3), ("k", cols)]).check();
            Case::of(&rt, "index_add", &[("rows", 2), ("n", rows), ("cols", cols)]).check();
            Case::of(&rt, "scatter_add", &[("rows", rows), ("n", cols), ("cols", 2)]).check();
            Case::of(&rt, "concat", &[("rows", 2), ("a_cols", rows), ("b_cols", cols)]).check();
            let head = [("batch", 1), ("heads", 2), ("dim", 6), ("tokens", rows), ("pairs", cols)];
            Case::of(&rt, "rope", &head).check();
        }
    }
}
