//! `matmul_quantized`.

use kernelyard::{Backend, Constraints, DType, Feature, Target, Value};

use super::case::Case;
use super::types::problem;
use crate::support::{assert_has, frozen, frozen_on_each, message};

#[test]
fn the_even_column_is_the_low_half_and_the_default_zero_is_the_middle() {
    for rt in frozen_on_each() {
        let a = rt.tensor([1, 4], &[1.0f32, 10.0, 100.0, 1000.0]).unwrap();
        let weights = rt.tensor([1, 2], &[0xa9u8, 0x0f]).unwrap();
        let scales = rt.tensor([1, 2], &[1.0f32, 0.5]).unwrap();
        let job = rt.job("matmul_quantized").arg("a", &a).arg("weights", &weights);
        let outputs = job.arg("scales", &scales).arg("group", 2).call().unwrap();
        let exact = 1.0 + 2.0 * 10.0 + 0.5 * (7.0 * 100.0 - 8.0 * 1000.0);
        assert_eq!(outputs.tensor("c").unwrap().read::<f32>().unwrap(), [exact]);
    }
}

#[test]
fn each_kernel_matches_f64_at_both_widths() {
    // The kernel, the type, then m, n, k, bits, group and has_zeros.
    let cases = [
        ("vector", DType::BF16, [1, 37, 1088, 4, 32, 0]),
        ("vector", DType::F32, [3, 9, 384, 4, 128, 1]),
        ("vector", DType::F16, [2, 21, 80, 8, 16, 1]),
        ("tiled", DType::F32, [70, 65, 42, 4, 7, 1]),
        ("plain", DType::F32, [5, 3, 0, 8, 4, 0]),
    ];
    for rt in frozen_on_each() {
        let device = &rt.devices()[0];
        for (kernel, dtype, sizes) in cases {
            let sizes = ["m", "n", "k", "bits", "group", "has_zeros"].into_iter().zip(sizes);
            let sized = problem(&rt, "matmul_quantized", &Vec::from_iter(sizes), &[("T", dtype)]);
            // Small variants, which a software driver compiles quickly.
            let small: &[(&str, i32)] = match kernel {
                "vector" => &[("ROWS", 2), ("LANES", 32)],
                "tiled" => &[("BM", 32), ("BN", 32), ("BK", 8), ("TM", 4), ("TN", 4)],
                _ => &[],
            };
            let small = Vec::from_iter(small.iter().map(|&(name, size)| (name, Value::from(size))));
            let pin = match device.target {
                Target::Cpu => Constraints::new(),
                _ => Constraints::new().pin(kernel, &small),
            };
            Case::new(&rt, sized.constrained(&pin), 1).check();
        }
    }
}

#[test]
fn tensor_cores_match_f64_at_ragged_edges_and_in_groups_of_any_span() {
    // m, n, k, bits, group and has_zeros.
    let cases = [[300, 517, 1120, 4, 32, 0], [70, 130, 208, 8, 16, 1], [9, 65, 576, 4, 192, 1]];
    for rt in frozen_on_each() {
        let kernels =
            [("wgmma", Feature::WarpgroupMatrices), ("mma", Feature::CooperativeMatrices)];
        let device = &rt.devices()[0];
        for (kernel, feature) in kernels {
            if device.backend != Backend::Cuda || !device.features.contains(&feature) {
                continue;
            }
            for (sizes, dtype) in cases.into_iter().zip([DType::BF16, DType::F16, DType::BF16]) {
                let sizes = ["m", "n", "k", "bits", "group", "has_zeros"].into_iter().zip(sizes);
                let sized =
                    problem(&rt, "matmul_quantized", &Vec::from_iter(sizes), &[("T", dtype)]);
                Case::new(&rt, sized.constrained(&Constraints::new().pin(kernel, &[])), 1).check();
            }
        }
    }
}

#[test]
fn a_group_that_does_not_divide_and_other_widths_are_refused_by_name() {
    let rt = frozen("cpu");
    let (a, weights) = (rt.zeros::<f32>([1, 64]).unwrap(), rt.zeros::<u8>([3, 32]).unwrap());
    let scales = rt.zeros::<f32>([3, 2]).unwrap();
    let job =
        || rt.job("matmul_quantized").arg("a", &a).arg("weights", &weights).arg("scales", &scales);
    job().call().unwrap();
    for (name, value) in [("group", 24), ("group", 48), ("group", 0), ("bits", 2), ("bits", 16)] {
        let refusal = message(job().arg(name, value).call());
        assert_has(&refusal, &["does not hold", &format!("{name} = {value}")]);
    }
}
