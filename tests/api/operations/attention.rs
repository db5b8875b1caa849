//! What `attention` promises beyond its formula, and how a growing cache is planned.

use kernelyard::{Constraints, DType, Problem, Runtime, Tensor, Value, Verify};

use super::case::Case;
use super::layers::runtimes;
use crate::support::{assert_has, frozen, message, on, signed, until};

fn random(rt: &Runtime, shape: &[usize], seed: u64) -> Tensor {
    rt.tensor(shape, &signed(shape.iter().product(), seed)).unwrap()
}

fn attend(
    rt: &Runtime,
    [q, k, v]: [&Tensor; 3],
    mask: Option<&Tensor>,
) -> kernelyard::Result<Vec<f32>> {
    let job = rt.job("attention").arg("q", q).arg("k", k).arg("v", v);
    mask.into_iter().fold(job, |job, mask| job.arg("mask", mask)).call()?.tensor("out")?.read()
}

#[track_caller]
fn assert_near(got: &[f32], wanted: &[f32]) {
    let is_near = got.iter().zip(wanted).all(|(got, wanted)| (got - wanted).abs() < 1e-5);
    assert!(is_near && got.len() == wanted.len(), "{got:?} is not {wanted:?}");
}

#[test]
fn a_hidden_key_has_no_effect_and_a_row_with_none_in_sight_is_zeros() {
    const KEYS: usize = 150;
    const DIM: usize = 24;

    let sizes = [("batch", 1), ("heads", 2), ("kv_heads", 1), ("queries", 140), ("keys", KEYS)];
    let others = [("dim", DIM), ("has_mask", 1), ("causal", 1)];
    let values = sizes.into_iter().chain(others).map(|(name, size)| (name, Value::from(size)));
    let values = Vec::from_iter(values.chain([("M", DType::F32.into())]));
    let is_masked = |key: usize| key % 7 == 3;
    let spoil = |index: usize, number| match index / DIM % KEYS {
        key if is_masked(key) => f32::NAN,
        // Only the causal mask hides these, from all queries but the last.
        139.. if index.is_multiple_of(2) => f32::INFINITY,
        _ => number,
    };
    for rt in runtimes() {
        let kernels = rt.kernels().target(rt.devices()[0].target).list();
        for kernel in kernels.iter().filter(|it| it.operation().name() == "attention") {
            let (template, device) = (kernel.template(), &rt.devices()[0]);
            // A library takes no mask.
            if !device.accepts(template.code_kind())
                || template.library().is_some()
                || template.features().iter().any(|it| !device.features.contains(it))
            {
                continue;
            }
            let dtype = if kernel.name().ends_with("mma") { DType::F16 } else { DType::F32 };
            let values = [&values[..], &[("T", dtype.into())]].concat();
            let pin = Constraints::new().pin(kernel.name(), &[]);
            let case = Case::pinned(&rt, "attention", &values, &pin).with("v", spoil);
            case.with("k", |index, k| if is_masked(index / DIM % KEYS) { f32::NAN } else { k })
                .with("mask", |index, bias| match index / KEYS % 5 {
                    _ if is_masked(index % KEYS) => f32::NEG_INFINITY,
                    0 => f32::NEG_INFINITY,
                    // As transformers masks: every key then has the same weight.
                    1 => f32::MIN,
                    _ => 5.0 * bias,
                })
                .check();
        }
    }
}

#[test]
fn the_largest_heads_and_empty_axes_work() {
    for rt in runtimes() {
        let check = |[batch, queries, keys, dim]: [usize; 4]| {
            let sizes = [("batch", batch), ("queries", queries), ("keys", keys), ("dim", dim)];
            Case::of(&rt, "attention", &[&sizes[..], &[("heads", 3), ("kv_heads", 1)]].concat())
                .check();
        };
        for sizes in [[1, 9, 300, 256], [0, 2, 3, 4], [2, 0, 3, 4], [2, 9, 0, 4], [2, 3, 4, 0]] {
            check(sizes);
        }
    }
}

#[test]
fn the_default_scale_is_one_over_the_root_of_the_head_size() {
    for rt in runtimes() {
        let q = rt.tensor([1, 1, 4], &[2.0f32, 0.0, 0.0, 0.0]).unwrap();
        let k = rt.tensor([1, 2, 4], &[1.0f32, 0.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0]).unwrap();
        let first = 1.0 / (1.0 + (-1.0f32).exp());
        assert_near(&attend(&rt, [&q, &k, &k], None).unwrap(), &[first, 1.0 - first, 0.0, 0.0]);
        let job = rt.job("attention").arg("q", &q).arg("k", &k).arg("v", &k).arg("scale", 0.0);
        let out = job.call().unwrap().tensor("out").unwrap();
        assert_near(&out.read().unwrap(), &[0.5, 0.5, 0.0, 0.0]);
    }
}

#[test]
fn heads_that_do_not_divide_or_are_too_large_are_refused_by_name() {
    let rt = frozen("cpu");
    let refusal = |q: &[usize], k: &[usize]| {
        let (q, k) = (random(&rt, q, 1), random(&rt, k, 2));
        message(attend(&rt, [&q, &k, &k], None))
    };
    assert_has(&refusal(&[3, 1, 4], &[2, 5, 4]), &["heads = 3", "kv_heads = 2"]);
    assert_has(&refusal(&[1, 1, 257], &[1, 5, 257]), &["dim = 257"]);
}

/// One step of decoding over the first rows of a cache, by both operations. They must agree.
fn decode(rt: &Runtime, length: usize) {
    const CAPACITY: usize = 300;

    let (q, kv) = (random(rt, &[1, 2, 4], length as u64), signed(CAPACITY * 8, 2));
    let [k, v] = [0, 4].map(|first| {
        let rows = kv.chunks(8).take(length).flat_map(|row| &row[first..][..4]);
        rt.tensor([1, length, 4], &Vec::from_iter(rows.copied())).unwrap()
    });
    let kv = rt.tensor([CAPACITY, 2, 1, 4], &kv).unwrap();
    let job = rt.job("causal_attention").arg("q", &q).arg("kv", &kv).arg("past", length - 1);
    let cached = job.call().unwrap().tensor("out").unwrap().read().unwrap();
    assert_near(&attend(rt, [&q.reshape([2, 1, 4]).unwrap(), &k, &v], None).unwrap(), &cached);
}

#[test]
fn a_length_that_grows_with_every_job_makes_few_plans() {
    for rt in runtimes() {
        (129..=256).for_each(|length| decode(&rt, length));
        // Each operation has one for the lengths up to 160, 192, 224 and 256.
        assert_eq!(rt.statistics().unwrap().problems, 8);
    }
}

#[test]
fn strict_mode_plans_each_length_by_itself() {
    let rt = on("cpu").verify(Verify::Strict).build().unwrap();
    (129..139).for_each(|length| decode(&rt, length));
    assert_eq!(rt.statistics().unwrap().problems, 10 + 1);
}

#[test]
fn the_jobs_of_a_bucket_are_timed_and_searched_together() {
    let rt = on("cpu").build().unwrap();
    let problem = |name, length: (&str, usize), queries| {
        let sizes = [length, (queries, 1), ("heads", 2), ("kv_heads", 1), ("dim", 4)];
        let batch = if name == "attention" { Some(("batch", 1)) } else { None };
        Problem::new(&rt.operation(name).unwrap(), sizes.into_iter().chain(batch)).unwrap()
    };
    // No job has 160 keys, or a cache of that capacity.
    let problems = [
        problem("attention", ("keys", 160), "queries"),
        problem("attention", ("keys", 131), "queries"),
        problem("causal_attention", ("capacity", 160), "tokens"),
    ];
    let mut lengths = (129..160).cycle();
    until("another variant is timed", || {
        decode(&rt, lengths.next().unwrap());
        problems.iter().all(|problem| {
            let selection = rt.explain(problem).unwrap();
            selection.chosen.samples > 0 && selection.alternatives.iter().any(|it| it.samples > 0)
        })
    });
    assert!(rt.quarantines().is_empty());
}

/// The heads' size is compiled in, so most of the shapes that a proof first aims for are not small.
#[test]
fn a_shape_that_is_too_large_to_run_is_proven_at_small_ones() {
    let pin = Constraints::new().pin("tiled", &[]);
    for (batch, length) in [(4, 4096), (3, 3000)] {
        let rt = on("gpu0").build().unwrap();
        let sizes = [("batch", batch), ("queries", length), ("keys", length), ("dim", 128)];
        let sizes = sizes.into_iter().chain([("heads", 12), ("kv_heads", 12)]);
        let problem = Problem::new(&rt.operation("attention").unwrap(), sizes).unwrap();
        assert_eq!(rt.explain(&problem.constrained(&pin)).unwrap().chosen.kernel, "tiled");
    }
}

#[test]
fn tuning_a_length_tunes_its_bucket() {
    let rt = on("cpu").build().unwrap();
    let at = |keys| {
        let sizes = [("batch", 1), ("heads", 2), ("kv_heads", 1), ("queries", 1), ("dim", 4)];
        let sizes = sizes.into_iter().chain([("keys", keys)]);
        Problem::new(&rt.operation("attention").unwrap(), sizes).unwrap()
    };
    rt.tune(&at(77), |so_far| so_far.alternatives.iter().all(|it| it.samples == 0)).unwrap();
    assert!(rt.explain(&at(90)).unwrap().alternatives.iter().any(|it| it.samples > 0));
    assert_eq!(rt.explain(&at(97)).unwrap().chosen.samples, 0);
}

#[test]
fn a_mask_broadcasts_by_numpys_rule_or_is_refused_by_name() {
    const FULL: [usize; 5] = [2, 3, 2, 9, 5];

    for rt in runtimes() {
        let (q, k) = (random(&rt, &[2, 3, 2, 9, 4], 1), random(&rt, &[2, 3, 1, 5, 4], 2));
        for shape in [&[9, 5][..], &[5], &[9, 1], &[2, 1, 1, 1, 5], &[3, 1, 9, 5], &[2, 3, 1, 1, 5]]
        {
            let seen =
                Vec::from_iter(signed(shape.iter().product(), 3).iter().map(|&it| it > -0.3));
            // The same mask in full, as what it adds.
            let added = (0..FULL.iter().product()).map(|mut index: usize| {
                let (mut at, mut stride) = (0, 1);
                for (size, full) in shape.iter().rev().zip(FULL.iter().rev()) {
                    (at, stride, index) =
                        (at + index % full % size * stride, stride * size, index / full);
                }
                if seen[at] { 0.0 } else { f32::NEG_INFINITY }
            });
            let masks = [rt.tensor(shape, &seen), rt.tensor(FULL, &Vec::from_iter(added))];
            let [got, wanted] =
                masks.map(|it| attend(&rt, [&q, &k, &k], Some(&it.unwrap())).unwrap());
            assert_near(&got, &wanted);
        }
        for shape in [&[9, 4][..], &[3, 2, 1, 9, 5], &[1, 2, 3, 2, 9, 5]] {
            let refusal = message(attend(&rt, [&q, &k, &k], Some(&random(&rt, shape, 3))));
            assert_has(&refusal, &["`mask`", "broadcast", "[2, 3, 2, 9, 5]"]);
        }
    }
}

#[test]
fn a_cache_is_read_in_place_as_a_view_of_its_filled_part() {
    for rt in runtimes() {
        // By token, as projections write them. The offset of `v` is not a whole vector.
        let q = random(&rt, &[2, 9, 4, 8], 1).permute([0, 2, 1, 3]).unwrap();
        let cache = random(&rt, &[2, 400, 2, 20], 2).permute([0, 2, 1, 3]).unwrap();
        for length in [289, 317] {
            let filled = cache.slice(2, ..length).unwrap();
            let [k, v] = [0..8, 9..17].map(|columns| filled.slice(3, columns).unwrap());
            let job = rt.job("attention").arg("q", &q).arg("k", &k).arg("v", &v);
            let got = job.call().unwrap().tensor("out").unwrap().read().unwrap();
            let copies = [&q, &k, &v].map(|it| rt.tensor(it.shape(), &it.read::<f32>().unwrap()));
            assert_near(&got, &attend(&rt, copies.map(Result::unwrap).each_ref(), None).unwrap());
        }
    }
    let rt = frozen("cpu");
    let (q, cache) = (random(&rt, &[2, 1, 4], 1), random(&rt, &[2, 400, 4], 2));
    for length in 257..=320 {
        let filled = cache.slice(1, ..length).unwrap();
        attend(&rt, [&q, &filled, &filled], None).unwrap();
    }
    // A copy would be a problem too.
    assert_eq!(rt.statistics().unwrap().problems, 1);
}
