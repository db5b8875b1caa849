// A workgroup computes 64 × 64 of `c`, 16 terms at a step, and each thread 4 × 4 of that.

struct Params { m: u32, n: u32, k: u32, a_t: u32, b_t: u32 }

@group(0) @binding(0) var<storage, read> a: array<f32>;
@group(0) @binding(1) var<storage, read> b: array<f32>;
@group(0) @binding(2) var<storage, read_write> c: array<f32>;
@group(0) @binding(3) var<uniform> p: Params;

// By term, then by group of four rows or columns.
var<workgroup> a_tile: array<array<vec4f, 16>, 16>;
var<workgroup> b_tile: array<array<vec4f, 16>, 16>;

fn a_at(row: u32, term: u32) -> f32 {
    if row >= p.m || term >= p.k {
        return 0.0;
    }
    return a[select(row * p.k + term, term * p.m + row, p.a_t != 0u)];
}

fn b_at(term: u32, col: u32) -> f32 {
    if col >= p.n || term >= p.k {
        return 0.0;
    }
    return b[select(term * p.n + col, col * p.k + term, p.b_t != 0u)];
}

@compute @workgroup_size(16, 16)
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(num_workgroups) groups: vec3u,
    @builtin(local_invocation_id) thread: vec3u,
) {
    let tile = group.y * groups.x + group.x;
    let tiles_across = (p.n + 63u) / 64u;
    if tile / tiles_across * 64u >= p.m {
        return;
    }
    let row = tile / tiles_across * 64u + thread.y * 4u;
    let col = tile % tiles_across * 64u + thread.x * 4u;

    var sums = mat4x4f();
    for (var first = 0u; first < p.k; first += 16u) {
        let i = first + thread.x;
        let j = first + thread.y;
        a_tile[thread.x][thread.y] = vec4f(a_at(row, i), a_at(row + 1u, i), a_at(row + 2u, i), a_at(row + 3u, i));
        b_tile[thread.y][thread.x] = vec4f(b_at(j, col), b_at(j, col + 1u), b_at(j, col + 2u), b_at(j, col + 3u));
        workgroupBarrier();
        // Each step is summed apart, which keeps a long sum accurate.
        var step = mat4x4f();
        for (var term = 0u; term < 16u; term++) {
            let left = a_tile[term][thread.y];
            let right = b_tile[term][thread.x];
            step += mat4x4f(left.x * right, left.y * right, left.z * right, left.w * right);
        }
        sums += step;
        workgroupBarrier();
    }

    for (var i = 0u; i < 4u; i++) {
        for (var j = 0u; j < 4u; j++) {
            if row + i < p.m && col + j < p.n {
                c[(row + i) * p.n + col + j] = sums[i][j];
            }
        }
    }
}
