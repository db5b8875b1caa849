//! Control flow, functions, the order of evaluation, and names.

use super::Program;

#[test]
fn loops_continue_and_break_through_switches() {
    let source = "
        @compute @workgroup_size(1) fn main() {
            var log = x[0];
            var turn = 0;
            loop {
                let step = 1 + turn % 2;
                switch turn {
                    case 0, 7: { log = log * 10 + 1; }
                    case 1: { continue; }
                    case -1, default: { if turn == 3 { break; } log = log * 10 + 2; }
                }
                let late = log * 10;
                log = late + 3;
                continuing { turn += step; break if turn > 7; }
            }
            out[0] = log;
            var sum = 0u;
            for (var a = x[0]; a < 4; a++) {
                var fresh: array<u32, 2>;
                var b = 0u;
                while true {
                    b++;
                    if b == 2 { continue; }
                    if b > a { break; }
                    fresh[b % 2] += b;
                }
                if a == 2 { continue; }
                sum = sum * 10 + fresh[1];
            }
            out[1] = sum;
        }";
    Program::of_words(source).check(&[1332313, 14]);
}

#[test]
fn operands_are_evaluated_left_to_right_and_short_circuit() {
    let source = "
        var<private> log: u32;
        fn note(digit: u32) -> u32 { log = log * 10 + digit; return digit; }
        fn three(a: u32, b: u32, c: u32) -> u32 { return a + b + c; }
        @compute @workgroup_size(1) fn main() {
            log = x[0];
            out[0] = log + note(1) * 100 + log;
            _ = three(note(2), note(3), note(4));
            if (note(5) == 0 && note(9) == 9) || note(6) == 6 || note(9) == 9 { _ = note(7); }
            out[note(1)] = select(note(8), note(9), true);
            out[2] = log;
        }";
    Program::of_words(source).check(&[101, 9, 1234567189]);
}

#[test]
fn pointers_reach_the_callers_variables_and_values_are_copies() {
    let source = "
        struct Pair { a: array<u32, 3>, b: vec3u }
        var<private> kept = Pair(array(1, 2, 3), vec3(4, vec2(5, 6)));
        const TABLE = array(vec3u(1, 2, 3), vec3u(), vec3u(7));
        fn bump(p: ptr<function, u32>) { *p += 10; }
        fn swap(p: ptr<private, Pair>, q: ptr<function, Pair>) { let old = *p; *p = *q; *q = old; }
        fn changed(pair: Pair) -> Pair { var copy = pair; copy.b.y = 99; return copy; }
        @compute @workgroup_size(1) fn main() {
            var own = Pair(array(7, 8, 9), vec3(3));
            var at = x[0] + 1;
            let element = &own.a[at];
            at = 2;
            bump(element);
            let before = own;
            swap(&kept, &own);
            out[0] = kept.a[1];
            out[1] = changed(own).b.y + own.b.y;
            out[2] = before.a[at];
            out[3] = TABLE[x[0]].z * 100 + TABLE[at - 1].y * 10 + TABLE[at].x;
        }";
    Program::of_words(source).check(&[18, 104, 9, 307]);
}

#[test]
fn a_long_chain_of_else_ifs_compiles() {
    let chain = String::from_iter(
        (0..300).map(|at| format!("if v == {at} {{ r = {}; }} else ", at * at % 97)),
    );
    let source = format!(
        "@compute @workgroup_size(4) fn main(@builtin(local_invocation_index) at: u32) {{
            let v = x[at]; var r: u32; {chain} {{ r = 1000; }} out[at] = r;
        }}"
    );
    let program = Program { x: vec![0, 12, 299, 300], ..Program::of_words(&source) };
    program.check(&[0, 47, 299 * 299 % 97, 1000]);
}

#[test]
fn names_of_c_and_of_the_translator_are_ordinary_names() {
    let source = "
        struct float4 { int: u32, m0: u32, é: u32 }
        var<private> threadIdx: float4;
        fn clamp_index(g: u32, result: u32) -> u32 { return g * 10 + result; }
        @compute @workgroup_size(1) fn kernelyard_main() {
            let e1 = x[0] + 1; var KERNEL = 2u; let char = 3u; // */ \\
            threadIdx = float4(e1, KERNEL, char);
            out[0] = clamp_index(threadIdx.m0, threadIdx.int) * threadIdx.é;
        }";
    Program::of_words(source).check(&[63]);
}

#[test]
fn ids_cover_three_axes_and_overrides_size_the_workgroup() {
    let source = "
        override WIDTH: u32;
        override HEIGHT = WIDTH - 1;
        override SCALE = 0.5;
        struct Ids { @builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) index: u32 }
        var<workgroup> slots: array<u32, WIDTH * HEIGHT * 2>;
        fn digits(v: vec3u) -> u32 { return v.x * 100 + v.y * 10 + v.z; }
        @compute @workgroup_size(WIDTH, HEIGHT, 2) fn main(
            ids: Ids,
            @builtin(global_invocation_id) id: vec3u,
            @builtin(num_workgroups) groups: vec3u,
            @builtin(local_invocation_id) local: vec3u,
        ) {
            var scale = SCALE * 2;
            slots[ids.index] = digits(local) * u32(scale) + x[0];
            workgroupBarrier();
            let group = (ids.group.z * groups.y + ids.group.y) * groups.x + ids.group.x;
            out[group * 12 + ids.index] = digits(id) * 1000 + slots[11 - ids.index];
        }";
    let digits = |[x, y, z]: [u32; 3]| x * 100 + y * 10 + z;
    let local = |index| [index % 3, index / 3 % 2, index / 6];
    let expected = (0..24 * 12).map(|at| {
        let (group, [x, y, z]) = (at / 12, local(at % 12));
        let id = [group % 2 * 3 + x, group / 2 % 3 * 2 + y, group / 6 * 2 + z];
        digits(id) * 1000 + digits(local(11 - at % 12))
    });
    let keys = "workgroups = [2, 3, 4]\nbind = { WIDTH = 3 }";
    Program { keys, ..Program::of_words(source) }.check(&Vec::from_iter(expected));
}

/// Without `converge()`, PoCL sends every thread of the last of these the same way.
#[test]
fn threads_part_at_a_branch_after_a_barrier_that_a_workgroup_may_skip() {
    let between = "workgroupBarrier(); if i % 8 == x[0] { out[i] = slots[63 - i]; }";
    let tail =
        "workgroupBarrier(); if i < 40 { let v = slots[63 - i]; if i % 8 == x[0] { out[i] = v; } }";
    for body in [
        format!("if x[0] == 1 {{ return; }} slots[i] = i; {between} {tail}"),
        format!("if x[0] != 1 {{ slots[i] = i; {between} {tail} }} if i == 64 {{ out[0] = 0; }}"),
    ] {
        let source = format!(
            "var<workgroup> slots: array<u32, 64>;
            @compute @workgroup_size(64) fn main(@builtin(local_invocation_index) i: u32) {{ {body} }}"
        );
        Program::of_words(&source).check_with(64, |at, word| {
            let expected = if at % 8 == 0 { 63 - at as u32 } else { super::UNTOUCHED };
            if word == expected { None } else { Some(format!("{body} gives {word} at {at}")) }
        });
    }
}
