// A workgroup computes 64 × 64 of `c`, 16 terms at a step, and each thread 4 × 4 of that. The file
// that includes this gives `a_at` and `b_at`, which are 0 outside their matrices, and result.wgsl.

// By term, then by group of four rows or columns.
var<workgroup> a_tile: array<array<vec4f, 16>, 16>;
var<workgroup> b_tile: array<array<vec4f, 16>, 16>;

@compute @workgroup_size(16, 16)
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(num_workgroups) groups: vec3u,
    @builtin(local_invocation_id) thread: vec3u,
) {
    let tiles_across = (p.N + 63u) / 64u;
    let tiles = tiles_across * ((p.M + 63u) / 64u);
    let tile = (group.y * groups.x + group.x) % tiles;
    item = (group.y * groups.x + group.x) / tiles;
    if item >= p.BATCH {
        return;
    }
    let row = tile / tiles_across * 64u + thread.y * 4u;
    let col = tile % tiles_across * 64u + thread.x * 4u;

    var sums = mat4x4f();
    for (var first = 0u; first < p.K; first += 16u) {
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
        store(row + i, col, sums[i]);
    }
}
