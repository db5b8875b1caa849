//! Layouts, bounds checks, zeroed memory, barriers and atomics.

use kernelyard::{Feature, f16};

use super::{Program, UNTOUCHED};

#[test]
fn structs_lie_as_wgsl_says_and_stores_leave_their_padding() {
    let source = "
        struct Inner { a: u32, b: vec2u }
        struct Record {
            v: vec3u,
            close: u32,
            m: mat2x3f,
            @size(12) wide: u32,
            @align(32) inner: array<Inner, 2>,
            list: array<vec3u, 2>,
        }
        struct Records { count: u32, @align(32) all: array<Record> }
        @group(0) @binding(0) var<storage, read> x: Records;
        @group(0) @binding(1) var<storage, read_write> out: Records;
        @compute @workgroup_size(1) fn main() {
            out.count = arrayLength(&x.all) * 10 + arrayLength(&out.all);
            out.all[0] = x.all[2];
            out.all[1].close = x.all[1].inner[1].b.y;
            out.all[1].v = x.all[0].list[1];
            out.all[1].m[1] = x.all[0].m[0];
        }";
    // In words: the records start at 8, and each has 32.
    let word = |at: usize| (at as f32).to_bits();
    let mut expected = vec![UNTOUCHED; 8 + 2 * 32];
    expected[0] = 32;
    for at in [0, 1, 2, 3, 4, 5, 6, 8, 9, 10, 12, 16, 18, 19, 20, 22, 23, 24, 25, 26, 28, 29, 30] {
        expected[8 + at] = word(72 + at);
    }
    expected[40..44].copy_from_slice(&[36, 37, 38, 63].map(word));
    expected[48..51].copy_from_slice(&[12, 13, 14].map(word));
    Program { x: (0..8 + 3 * 32).map(word).collect(), ..Program::new(source.into()) }
        .check(&expected);
}

#[test]
fn f16_vectors_and_matrices_lie_as_wgsl_says() {
    let source = "enable f16;
        struct Record { tag: u32, one: f16, v: vec3h, close: f16, m: mat2x3h }
        @group(0) @binding(0) var<storage, read> x: array<Record>;
        @group(0) @binding(1) var<storage, read_write> out: array<u32>;
        @compute @workgroup_size(1) fn main() {
            let r = x[1];
            out[0] = u32(r.one); out[1] = u32(r.v.z); out[2] = u32(r.close); out[3] = u32(r.m[1].y);
        }";
    let halves = Vec::from_iter((0..32u8).map(f16::from));
    let x = bytemuck::pod_collect_to_vec(&halves);
    Program { x, needs: Some(Feature::F16), ..Program::new(source.into()) }
        .check(&[18, 22, 23, 29]);
}

#[test]
fn uniforms_arrive_in_place_and_their_arrays_are_clamped() {
    let source = "
        struct Params { n: u32, scale: f32, v: vec3i, list: array<vec4u, 2> }
        @group(0) @binding(2) var<uniform> p: Params;
        @group(0) @binding(3) var<uniform> m: u32;
        @compute @workgroup_size(1) fn main() {
            out[0] = p.n; out[1] = u32(p.scale * 4); out[2] = u32(-p.v.z); out[3] = m;
            out[4] = p.list[x[0]].y; out[5] = p.list[x[1]][x[2]];
        }";
    let keys =
        "workgroups = [1]\nbind = { scale = 2.5, v = [1, 2, -9], list = [1, 2, 3, 4, 5, 6, 7, 8] }";
    Program { x: vec![1, 1 << 28, 77], keys, ..Program::of_words(source) }
        .check(&[3, 10, 9, 6, 6, 8]);
}

#[test]
fn past_the_end_of_a_buffer_reads_are_zero_and_writes_are_dropped() {
    let source = "
        @group(0) @binding(0) var<storage, read> x: array<u32>;
        @group(0) @binding(1) var<storage, read_write> out: array<atomic<u32>>;
        @compute @workgroup_size(1) fn main() {
            for (var at = 0; at < 3; at++) {
                let wild = x[at];
                atomicStore(&out[at], x[wild] + x[i32(wild)] + 5);
                atomicStore(&out[wild + 2 * u32(wild == 3)], 1);
                _ = atomicAdd(&out[wild + 2 * u32(wild == 3)], 1);
            }
            atomicStore(&out[3], arrayLength(&x) + x[1000000]);
        }";
    let x = vec![3, 1 << 30, u32::MAX];
    Program { x, ..Program::new(source.into()) }.check(&[5, 5, 5, 3, UNTOUCHED]);
}

#[test]
fn every_other_index_is_clamped() {
    let source = "
        struct Fenced { list: array<u32, 3>, fence: u32 }
        var<workgroup> common_: Fenced;
        var<private> own: Fenced;
        const TABLE = array(10u, 20u, 30u);
        @compute @workgroup_size(3) fn main(@builtin(local_invocation_index) at: u32) {
            let wild = x[at];
            var local: Fenced;
            var v = vec3u(1, 2, 3);
            var m = mat2x2f(1, 2, 3, 4);
            if at == 0 { common_.list[wild] = 7; }
            workgroupBarrier();
            own.list[i32(wild)] = 8;
            local.list[wild] = 9;
            v[wild] += 10;
            m[wild][wild] += 10;
            let copy = local;
            let results = array(
                common_.list[wild], own.list[2], copy.list[wild], TABLE[wild], (v + 1)[wild],
                u32((m * 2)[wild].y), common_.fence + own.fence + local.fence,
            );
            for (var k = 0u; k < 7; k++) { out[at * 7 + k] = results[k]; }
        }";
    let program = Program { x: vec![3, 1 << 30, u32::MAX], ..Program::of_words(source) };
    program.check(&[7, 8, 9, 30, 14, 28, 0].repeat(3));
}

#[test]
fn variables_start_at_zero_in_every_workgroup() {
    let source = "
        struct Odd { flags: array<bool, 3> }
        var<workgroup> list: array<vec3u, 37>;
        var<workgroup> odd: Odd;
        var<workgroup> count: atomic<u32>;
        var<private> own: array<u32, 5>;
        @compute @workgroup_size(5)
        fn main(@builtin(global_invocation_id) id: vec3u, @builtin(local_invocation_index) at: u32) {
            var local: array<u32, 5>;
            var sum = own[at + x[0]] + local[at + x[0]] + atomicLoad(&count) + u32(odd.flags[at % 3]);
            for (var k = 0; k < 37; k++) { sum += dot(list[k], vec3(1)); }
            workgroupBarrier();
            for (var k = at; k < 37; k += 5) { list[k] = vec3(9); }
            if at < 3 { odd.flags[at] = true; }
            atomicAdd(&count, 1); own[at] = 9; local[at] = 9;
            workgroupBarrier();
            out[id.x] = sum * 100 + list[36].z + atomicLoad(&count) + own[at + x[0]] + local[at + x[0]] + u32(odd.flags[2]);
        }";
    Program { keys: "workgroups = [3000]", ..Program::of_words(source) }.check(&[33; 15000]);
}

#[test]
fn barriers_publish_workgroup_and_storage_writes() {
    let source = "
        var<workgroup> turns: vec2u;
        @compute @workgroup_size(70) fn main(@builtin(local_invocation_index) at: u32) {
            if at == 69 { turns = vec2(1, x[0]); }
            let count = workgroupUniformLoad(&turns).y;
            if at == 0 { turns.y = 0; }
            out[at] = at;
            for (var turn = 0u; turn < count; turn++) {
                storageBarrier();
                let next = out[(at + 33) % 70];
                storageBarrier();
                out[at] = next;
            }
        }";
    let expected = Vec::from_iter((0..70).map(|at| (at + 3 * 33) % 70));
    Program { x: vec![3], ..Program::of_words(source) }.check(&expected);
}

#[test]
fn atomics_lose_no_update() {
    let source = "
        struct Totals { u: array<atomic<u32>, 9>, i: array<atomic<i32>, 3> }
        @group(0) @binding(0) var<storage, read> x: array<u32>;
        @group(0) @binding(1) var<storage, read_write> out: Totals;
        var<workgroup> tickets: atomic<i32>;
        @compute @workgroup_size(50) fn main(@builtin(global_invocation_id) id: vec3u) {
            let v = x[id.x];
            atomicAdd(&out.u[0], v); atomicSub(&out.u[1], v); atomicXor(&out.u[2], v);
            atomicMin(&out.u[3], v); atomicMax(&out.u[4], v);
            atomicAnd(&out.u[5], ~(1u << (v % 8))); atomicOr(&out.u[6], 1u << (v % 24));
            atomicMin(&out.i[0], i32(v)); atomicMax(&out.i[1], i32(v));
            atomicAdd(&out.i[2], atomicSub(&tickets, 1));
            atomicAdd(&out.u[7], u32(atomicExchange(&out.u[8], 4) != 4));
            loop {
                let old = atomicLoad(&out.u[0]);
                let result = atomicCompareExchangeWeak(&out.u[0], old, old + 3);
                if result.exchanged && result.old_value == old { break; }
            }
        }";
    let mut random = fastrand::Rng::with_seed(5);
    let x = Vec::from_iter((0..200).map(|_| random.u32(..)));
    let fold = |step: fn(u32, u32) -> u32| x.iter().copied().fold(UNTOUCHED, step);
    let expected = [
        fold(u32::wrapping_add).wrapping_add(600),
        fold(u32::wrapping_sub),
        fold(|a, b| a ^ b),
        fold(u32::min),
        fold(u32::max),
        fold(|a, b| a & !(1 << (b % 8))),
        fold(|a, b| a | 1 << (b % 24)),
        UNTOUCHED + 1,
        4,
        fold(|a, b| (a as i32).min(b as i32) as u32),
        fold(|a, b| (a as i32).max(b as i32) as u32),
        UNTOUCHED - 4 * (0..50).sum::<u32>(),
    ];
    Program { x, keys: "workgroups = [4]", ..Program::new(source.into()) }.check(&expected);
}

#[test]
fn floats_and_64_bit_integers_are_atomic_too() {
    let source = "
        struct Totals { wide: atomic<u64>, least: atomic<i64>, sum: atomic<f32>, unused: u32 }
        @group(0) @binding(0) var<storage, read> x: array<u32>;
        @group(0) @binding(1) var<storage, read_write> out: Totals;
        @compute @workgroup_size(50) fn main(@builtin(local_invocation_index) at: u32) {
            if at == 0 { atomicStore(&out.wide, 0); atomicStore(&out.least, 0); atomicStore(&out.sum, 0.5); }
            storageBarrier();
            atomicAdd(&out.wide, u64(x[0]));
            atomicMin(&out.least, 7li - i64(at));
            atomicSub(&out.sum, f32(at));
        }";
    let expected = [-50i32 as u32, 49, -42i32 as u32, u32::MAX, (-1224.5f32).to_bits(), UNTOUCHED];
    Program { x: vec![u32::MAX], ..Program::new(source.into()) }.check(&expected);
}
