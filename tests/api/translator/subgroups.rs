//! Subgroups and cooperative matrices, which only CUDA has.

use kernelyard::{Feature, f16};

use super::{Program, UNTOUCHED, WORDS};

/// Two whole warps and a part of one.
const THREADS: usize = 76;

fn data() -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(3);
    (0..THREADS).map(|_| random.u32(1..1000)).collect()
}

/// Runs `body`, in which each thread has its `v` and `lane`, and `put`s its results in order.
/// `expected` gives them from the values of its whole warp and its lane.
#[track_caller]
fn check(functions: &str, body: &str, expected: impl Fn(&[u32], usize) -> Vec<u32>) {
    let x = data();
    let warps = x.chunks(32);
    let expected = Vec::from_iter(
        warps.flat_map(|warp| (0..warp.len()).flat_map(|lane| expected(warp, lane))),
    );
    let source = format!(
        "var<private> next: u32;
        fn put(result: u32) {{ out[next] = result; next++; }}
        {functions}
        @compute @workgroup_size({THREADS}) fn main(
            @builtin(local_invocation_index) at: u32,
            @builtin(subgroup_invocation_id) lane: u32,
            @builtin(subgroup_size) size: u32,
            @builtin(subgroup_id) warp: u32,
            @builtin(num_subgroups) warps: u32,
        ) {{
            next = at * {};
            let v = x[warp * size + lane];
            {body}
        }}",
        expected.len() / THREADS,
    );
    Program { x, needs: Some(Feature::Subgroups), ..Program::of_words(&source) }.check(&expected);
}

fn sum_where(warp: &[u32], test: impl Fn(u32) -> bool) -> u32 {
    warp.iter().filter(|&&v| test(v)).sum()
}

#[test]
fn collectives_cover_whole_and_partial_warps() {
    let body = "
        put(warps);
        put(subgroupAdd(v)); put(subgroupInclusiveAdd(v)); put(subgroupExclusiveAdd(v));
        put(subgroupMul(v | 1)); put(subgroupExclusiveMul(v | 1));
        put(u32(subgroupMin(i32(v) - 500) + 500)); put(u32(subgroupMax(vec2(0, f32(v))).y));
        put(subgroupAnd(v | 0x3f0)); put(subgroupOr(1u << (v % 32))); put(subgroupXor(v));
        put(u32(subgroupAll(v > 40))); put(u32(subgroupAny(v > 960))); put(subgroupBallot(v % 3 == 0).x);";
    check("", body, |warp, lane| {
        let fold = |start, step: fn(u32, u32) -> u32| warp.iter().copied().fold(start, step);
        let product = |values: &[u32]| values.iter().fold(1, |all: u32, v| all.wrapping_mul(v | 1));
        vec![
            3,
            warp.iter().sum(),
            warp[..=lane].iter().sum(),
            warp[..lane].iter().sum(),
            product(warp),
            product(&warp[..lane]),
            fold(u32::MAX, u32::min),
            fold(0, u32::max),
            fold(u32::MAX, |all, v| all & (v | 0x3f0)),
            fold(0, |all, v| all | 1 << (v % 32)),
            fold(0, |all, v| all ^ v),
            warp.iter().all(|&v| v > 40).into(),
            warp.iter().any(|&v| v > 960).into(),
            warp.iter().rev().fold(0, |all, v| all << 1 | u32::from(v % 3 == 0)),
        ]
    });
}

#[test]
fn shuffles_read_the_right_lane() {
    let body = "
        put(subgroupBroadcast(v, 5u)); put(subgroupShuffle(vec2(0, v), (lane * 7) % 12).y);
        put(u32(subgroupShuffleXor(f32(v), 3u)));
        put(select(0, subgroupShuffleUp(v, 2u), lane >= 2)); put(select(0, subgroupShuffleDown(v, 3u), lane < 9));
        subgroupBarrier();
        put(quadBroadcast(v, 2u)); put(quadSwapX(v)); put(quadSwapY(v)); put(quadSwapDiagonal(v));";
    check("", body, |warp, lane| {
        let up = if lane >= 2 { warp[lane - 2] } else { 0 };
        let down = if lane < 9 { warp[lane + 3] } else { 0 };
        let quad = [lane / 4 * 4 + 2, lane ^ 1, lane ^ 2, lane ^ 3].map(|lane| warp[lane]);
        [&[warp[5], warp[lane * 7 % 12], warp[lane ^ 3], up, down], &quad[..]].concat()
    });
}

#[test]
fn only_the_lanes_in_a_branch_take_part_and_all_meet_after_it() {
    let functions = "fn unless_small(v: u32) -> u32 {
        if v < 300 { if v % 2 == 0 { return 0; } }
        return subgroupAdd(v);
    }";
    let body = "
        if v % 2 == 0 { put(subgroupAdd(v)); } else if v > 500 { put(subgroupBroadcastFirst(v)); } else { put(subgroupExclusiveAdd(v)); }
        switch v % 4 {
            case 0, 3: { put(subgroupAdd(v)); }
            default: { if v > 500 { put(0); break; } put(subgroupAdd(v)); }
        }
        put(unless_small(v));
        put(subgroupAdd(v));
        if v % 5 == 0 { return; }
        put(subgroupAdd(v));";
    check(functions, body, |warp, lane| {
        let v = warp[lane];
        let sum_if = |test: fn(u32) -> bool, otherwise| {
            if test(v) { sum_where(warp, test) } else { otherwise }
        };
        let odd = if v > 500 {
            *warp.iter().find(|&&v| v % 2 == 1 && v > 500).unwrap_or(&0)
        } else {
            sum_where(&warp[..lane], |v| v % 2 == 1 && v <= 500)
        };
        vec![
            sum_if(|v| v % 2 == 0, odd),
            sum_if(|v| matches!(v % 4, 0 | 3), sum_if(|v| matches!(v % 4, 1 | 2) && v <= 500, 0)),
            sum_if(|v| v >= 300 || v % 2 == 1, 0),
            warp.iter().sum(),
            sum_if(|v| v % 5 != 0, UNTOUCHED),
        ]
    });
}

#[test]
fn lanes_leave_a_loop_one_by_one() {
    let body = "
        var inside = 0u; var closing = 0u; var turn = 0u;
        loop {
            if turn == v % 7 { break; }
            if (v + turn) % 3 == 0 { continue; }
            if turn == v % 11 { break; }
            inside += subgroupAdd(v);
            continuing { closing += subgroupAdd(v); turn++; break if turn > v % 5; }
        }
        put(inside); put(closing); put(subgroupAdd(v));";
    check("", body, |warp, lane| {
        let (mut running, mut sums, own) = (warp.to_vec(), [0, 0], warp[lane]);
        for turn in 0..7 {
            let skips = |v: u32| (v + turn).is_multiple_of(3);
            running.retain(|&v| turn != v % 7 && (skips(v) || turn != v % 11));
            if running.contains(&own) {
                sums[0] += if skips(own) { 0 } else { sum_where(&running, |v| !skips(v)) };
                sums[1] += running.iter().sum::<u32>();
            }
            running.retain(|&v| turn < v % 5);
        }
        vec![sums[0], sums[1], warp.iter().sum()]
    });
}

/// Both factors lie in one array of 24 rows of 40, in either order, and at places that `ldmatrix`
/// can and cannot read.
#[test]
fn cooperative_matrices_multiply_in_every_layout() {
    let mut random = fastrand::Rng::with_seed(8);
    let numbers = Vec::from_iter((0..960).map(|_| random.i8(-9..=9)));
    let layouts = [("T", 8, "T", 96), ("", 48, "T", 3), ("T", 5, "", 16), ("", 1, "", 200)];
    let products = layouts.iter().enumerate().map(|(at, (a, first_a, b, first_b))| {
        format!(
            "{{ let a = coopLoad{a}<coop_mat16x16<f16, A>>(&staged[{first_a}], 40u);
            let b = coopLoad{b}<coop_mat16x16<f16, B>>(&staged[{first_b}], 40u);
            var zero: coop_mat16x16<f32, C>;
            let once = coopMultiplyAdd(a, b, zero);
            let sums = coopMultiplyAdd(a, b, once) + once;
            let slot = &results[{}];
            coopStore{a}(sums, slot, 16u); }}\n",
            256 * at
        )
    });
    let source = format!(
        "enable f16; enable wgpu_cooperative_matrix; {WORDS}
        var<workgroup> staged: array<f16, 960>;
        var<workgroup> results: array<f32, 1024>;
        @compute @workgroup_size(32) fn main(@builtin(local_invocation_index) lane: u32) {{
            for (var at = lane; at < 960; at += 32) {{ staged[at] = bitcast<vec2h>(x[at / 2])[at % 2]; }}
            workgroupBarrier();
            {}
            workgroupBarrier();
            for (var at = lane; at < 1024; at += 32) {{ out[at] = u32(i32(results[at])); }}
        }}",
        String::from_iter(products)
    );
    let mut expected = vec![0; 1024];
    for (results, (a, first_a, b, first_b)) in expected.chunks_mut(256).zip(layouts) {
        let offset = |order, row: usize, column: usize, stride: usize| {
            if order == "T" { row * stride + column } else { column * stride + row }
        };
        let number = |at: usize| i32::from(numbers[at]);
        for (row, column) in (0..256).map(|at| (at / 16, at % 16)) {
            let term = |k| {
                number(first_a + offset(a, row, k, 40)) * number(first_b + offset(b, k, column, 40))
            };
            results[offset(a, row, column, 16)] = (3 * (0..16).map(term).sum::<i32>()) as u32;
        }
    }
    let x = bytemuck::pod_collect_to_vec(&Vec::from_iter(numbers.into_iter().map(f16::from)));
    Program { x, needs: Some(Feature::CooperativeMatrices), ..Program::new(source) }
        .check(&expected);
}

/// `x` has 40 of the matrix's 256 elements, and `out` has room for more than those, or for fewer.
#[test]
fn a_cooperative_matrix_reads_zeros_and_writes_nothing_past_the_end_of_a_buffer() {
    let source = "enable wgpu_cooperative_matrix;
        struct Floats { mark: u32, all: array<f32> }
        @group(0) @binding(0) var<storage, read> x: Floats;
        @group(0) @binding(1) var<storage, read_write> out: Floats;
        @compute @workgroup_size(32) fn main() {
            let matrix = coopLoadT<coop_mat16x16<f32, C>>(&x.all[0], 16u);
            let slot = &out.all[0];
            coopStoreT(matrix, slot, 16u);
        }";
    let x = Vec::from_iter((0..=40u8).map(|at| f32::from(at).to_bits()));
    for room in [100, 30] {
        let copied = x[1..].iter().copied().chain(std::iter::repeat(0)).take(room);
        let needs = Some(Feature::CooperativeMatrices);
        Program { x: x.clone(), needs, ..Program::new(source.into()) }
            .check(&Vec::from_iter([UNTOUCHED].into_iter().chain(copied)));
    }
}
