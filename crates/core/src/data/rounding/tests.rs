//! The rule of agreement, with closures for the two kernels.

use std::sync::Arc;

use half::f16;

use super::{Discrepancy, RoundingVerdict};
use crate::data::pattern::Sign;
use crate::data::{DataSpec, Executor, JobData, Outputs, POISON, Pattern, Piece, in_order};
use crate::host::{Bytes, HostBuffer};
use crate::kernel::{DType, Implementations, Operation, Problem};

/// From `n` numbers to `m` of one type.
fn operation(dtype: DType, compare: &str) -> Arc<Operation> {
    let toml = format!(
        "[operation]\nname = 'op'\nargs = [
        {{ name = 'x', access = 'read', type = 'f32', shape = ['n'] }},
        {{ name = 'y', access = 'write', type = '{dtype}', shape = ['m'], compare = {{ {compare} }} }}]
        [[kernel]]\nname = 'k'\nfunction = 'f'\nreference = true"
    );
    Implementations::of_function("op.toml", &toml, |_| Ok(())).unwrap().operation
}

#[test]
fn data_is_the_same_in_whatever_order_its_pieces_are_drawn() {
    let backwards = |pieces: Vec<Piece<'_>>| in_order(pieces.into_iter().rev().collect());
    let problem = Problem::new(&operation(DType::F32, ""), [("n", 1_100_003), ("m", 1)]).unwrap();
    let [first, second] = [&in_order as &Executor, &backwards].map(|executor| {
        let data = JobData::new(&problem, DataSpec::ORDINARY, None, 7, executor).unwrap();
        data.tensors[0].load().unwrap().to_vec()
    });
    assert!(first == second && first[..64] != first[4 << 19..][..64]);
}

fn buffer<T: bytemuck::Pod>(values: &[T]) -> HostBuffer {
    Bytes::copied(bytemuck::cast_slice(values)).unwrap().into()
}

/// The verdict on a job of `x`, after every probe.
fn rule<T: bytemuck::Pod>(
    x: &[f32],
    got: &[T],
    reference: impl Fn(&[f32]) -> Vec<T>,
    compare: &str,
) -> RoundingVerdict {
    rule_on(None, x, got, reference, compare)
}

/// The same, as if `x` had been generated in a pattern.
fn rule_on<T: bytemuck::Pod>(
    pattern: Option<Pattern>,
    x: &[f32],
    got: &[T],
    reference: impl Fn(&[f32]) -> Vec<T>,
    compare: &str,
) -> RoundingVerdict {
    let sizes = [("n", x.len()), ("m", got.len())];
    let problem = Problem::new(&operation(DType::of::<T>(), compare), sizes).unwrap();
    let mut data = JobData::new(&problem, DataSpec::ORDINARY, None, 0, &in_order).unwrap();
    data.tensors[0] = buffer(x);
    let outputs = |values: &[T]| Outputs::load(&problem, &[buffer(values)]).unwrap();
    let run = |data: &JobData| {
        outputs(&reference(bytemuck::cast_slice(&data.tensors[0].load().unwrap())))
    };
    let Some(mut found) =
        Discrepancy::find(&outputs(got), &run(&data), &data, pattern, None).unwrap()
    else {
        return RoundingVerdict::Rounding { rough: false };
    };
    for probe in found.probes().concat() {
        found.observe(probe, &run(&found.probed(&data, probe).unwrap())).unwrap();
    }
    found.rounding_verdict()
}

/// What is wrong with a result, where the reference's does not depend on its input.
fn fault<T: bytemuck::Pod>(got: &[T], wanted: &[T], compare: &str) -> Option<String> {
    match rule(&[1.0], got, |_| wanted.to_vec(), compare) {
        RoundingVerdict::Wrong(mismatch) => Some(mismatch.text),
        _ => None,
    }
}

fn is_wrong(x: &[f32], got: f32, reference: fn(&[f32]) -> f32) -> bool {
    matches!(rule(x, &[got], |x| vec![reference(x)], ""), RoundingVerdict::Wrong(_))
}

fn signed(count: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(7);
    (0..count).map(|_| 2.0 * random.f32() - 1.0).collect()
}

fn in_turn(x: &[f32]) -> f32 {
    x.iter().sum()
}

fn exactly(x: &[f32]) -> f32 {
    x.iter().map(|&x| f64::from(x)).sum::<f64>() as f32
}

fn in_pairs(x: &[f32]) -> f32 {
    match x.split_at(x.len() / 2) {
        ([], rest) => in_turn(rest),
        (left, right) => in_pairs(left) + in_pairs(right),
    }
}

#[test]
fn a_value_near_zero_is_judged_by_the_typical_size() {
    assert_eq!(fault(&[100.001f32, -100.0, 0.002], &[100.0, -100.0, -0.001], ""), None);
    assert_eq!(
        fault(&[100.0f32, -100.0, 0.5], &[100.0, -100.0, 0.25], "").unwrap(),
        "`y`[2] is 0.5 where the reference's is 0.25"
    );
}

#[test]
fn a_few_huge_values_excuse_no_error_in_the_rest() {
    assert!(fault(&[1e30f32, 1.0, 2.5, 3.0], &[1e30, 1.0, 2.0, 3.0], "").is_some());
}

#[test]
fn nan_and_infinity_that_an_input_brings_agree_with_themselves_alone() {
    let (nan, infinity) = (f32::NAN, f32::INFINITY);
    let is_wrong = |x: f32, got: f32| is_wrong(&[x], got, |x| x[0]);
    assert!(!is_wrong(nan, -nan) && !is_wrong(infinity, infinity));
    for (x, got) in
        [(1.0, nan), (nan, 1.0), (infinity, -infinity), (infinity, 1.0), (1.0, infinity)]
    {
        assert!(is_wrong(x, got), "{got} for {x}");
    }
}

#[test]
fn an_unwritten_element_is_no_nan() {
    let message = fault(&[f32::from_bits(POISON)], &[f32::NAN], "").unwrap();
    assert_eq!(message, "`y`[0] is unwritten where the reference's is NaN");
}

#[test]
fn each_type_has_its_own_tolerance_and_integers_have_none() {
    assert_eq!(fault(&[f16::from_f32(1.004)], &[f16::ONE], ""), None);
    assert!(fault(&[1.004f32], &[1.0], "").is_some());
    assert!(fault(&[1.000_001f64], &[1.0], "").is_some());
    assert!(fault(&[1_000_000_001u32], &[1_000_000_000], "").is_some());
}

#[test]
fn a_share_of_outliers_is_excused_but_no_unwritten_element() {
    let agrees = |got: [f32; 4]| fault(&got, &[1.0; 4], "outliers = 0.25").is_none();
    assert!(agrees([1.0, 9.0, 1.0, 1.0]));
    assert!(!agrees([1.0, 9.0, 1.0, 9.0]));
    assert!(!agrees([1.0, f32::from_bits(POISON), 1.0, 1.0]));
}

#[test]
fn sums_in_any_order_agree_whichever_is_the_reference() {
    let half = signed(50_000);
    let cancelling = Vec::from_iter(half.iter().copied().chain(half.iter().map(|x| 1e-7 - x)));
    let orders = [in_turn, exactly, in_pairs];
    for x in [cancelling, vec![0.1; 70_001]] {
        assert_ne!(in_turn(&x), exactly(&x));
        for (candidate, reference) in orders.iter().flat_map(|a| orders.map(|b| (a, b))) {
            assert!(!is_wrong(&x, candidate(&x), reference));
        }
    }
}

#[test]
fn a_sum_that_loses_a_term_or_is_kept_in_f16_is_wrong() {
    let x = signed(4099);
    assert!(is_wrong(&x, in_pairs(&x[1..]), in_turn));
    let squares = |x: &[f32]| x.iter().map(|x| x * x).sum();
    assert!(is_wrong(&[1.0; 6000], 5000.0, squares));
    // One sum's errors may cancel by chance.
    let in_f16 = |x: &[f32]| x.iter().fold(0.0, |sum, x| f16::from_f32(sum + x).to_f32());
    assert!(x.chunks(410).filter(|x| is_wrong(x, in_f16(x), in_turn)).count() >= 9);
}

#[test]
fn a_long_sum_of_equal_terms_excuses_little_more_than_its_own_error() {
    for term in [0.1, 0.37, 1.0, 2.9, 1234.5] {
        for (count, error) in [(6000, 0.003), (70_001, 0.025)] {
            let x = vec![term; count];
            assert!(!is_wrong(&x, exactly(&x), in_turn), "{count} × {term}");
            assert!(is_wrong(&x, exactly(&x) * (1.0 - error), in_turn), "{count} × {term}");
        }
    }
}

#[test]
fn a_variance_in_one_pass_is_wrong_and_one_in_another_order_is_not() {
    fn variance(x: &[f32], sum: fn(&[f32]) -> f32) -> f32 {
        let mean = sum(x) / x.len() as f32;
        sum(&Vec::from_iter(x.iter().map(|x| (x - mean).powi(2)))) / x.len() as f32
    }
    let x = Vec::from_iter(signed(257).into_iter().map(|x| 3000.0 + x));
    let mean_of = |power| in_pairs(&Vec::from_iter(x.iter().map(|x| x.powi(power)))) / 257.0;
    assert!(is_wrong(&x, mean_of(2) - mean_of(1).powi(2), |x| variance(x, in_turn)));
    assert!(!is_wrong(&x, variance(&x, in_pairs), |x| variance(x, in_turn)));
}

#[test]
fn a_result_that_is_all_rounding_shows_nothing() {
    let rounding_verdict = rule(&[1e8, 1.0, -1e8], &[1.0f32], |x| vec![in_turn(x)], "");
    assert!(matches!(rounding_verdict, RoundingVerdict::Indeterminate));
}

#[test]
fn a_result_is_not_wrong_for_being_more_precise_than_a_reference_that_moves_in_stairs() {
    let rough = |x: &[f32]| -x[1] * (1.0 - 1.0 / (1.0 + (-x[0]).exp())).ln();
    for logit in (0..2000).map(|at| -8.0 - at as f32 / 210.0) {
        let exact = 3000.0 * logit.exp().ln_1p();
        assert!(!is_wrong(&[logit, 3000.0], exact, rough), "{logit}");
        // NVIDIA's `log` is off by about this much near 1.
        let on_a_gpu = exact + 3000.0 * 2e-7;
        assert!(logit < -17.0 || !is_wrong(&[logit, 3000.0], on_a_gpu, rough), "{logit}");
    }
    assert!(is_wrong(&[-2.0, 3000.0], 1.01 * rough(&[-2.0, 3000.0]), rough));
}

#[test]
fn on_hard_data_a_near_tie_may_go_to_the_runner_up_and_to_no_other() {
    let offset = Some(Pattern::Offset(Sign::Positive));
    let pick = |x: &[f32]| vec![if x[0] > x[1] { 100.0f32 } else { 101.0 }];
    let is_wrong = |pattern, x: [f32; 2], got: f32| {
        matches!(rule_on(pattern, &x, &[got], pick, ""), RoundingVerdict::Wrong(_))
    };
    let near_tie = [1000.0, 1000.0001];
    assert!(!is_wrong(offset, near_tie, 100.0));
    assert!(is_wrong(offset, near_tie, 100.5) && is_wrong(offset, [1000.0, 1001.0], 100.0));
    assert!(is_wrong(None, near_tie, 100.0) && is_wrong(Some(Pattern::Ties), near_tie, 100.0));
}

#[test]
fn a_references_curvature_excuses_nothing() {
    for angle in [20.0f32, 100.0, 1000.0] {
        assert!(is_wrong(&[angle], (angle + 0.05).sin(), |x| x[0].sin()), "{angle}");
    }
}

#[test]
fn a_references_sentinel_for_a_masked_row_agrees_with_infinity_and_other_sentinels_alone() {
    let from_a_sentinel: fn(&[f32]) -> f32 = |x| x.iter().fold(-1e30, |a, &b| a.max(b));
    let masked = [f32::NEG_INFINITY; 9];
    for (got, expected) in
        [(masked[0], false), (f32::MIN, false), (0.0, true), (1e30, true), (f32::NAN, true)]
    {
        assert_eq!(is_wrong(&masked, got, from_a_sentinel), expected, "{got}");
    }
    assert!(is_wrong(&masked, f32::MIN, |x| x[0]));
    assert!(is_wrong(&[1.0], f32::MIN, |_| -1e30));
    let no_index = rule(&masked, &[u32::MAX / 2], |_| vec![u32::MAX], "");
    assert!(matches!(no_index, RoundingVerdict::Wrong(_)));
}
