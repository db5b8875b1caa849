// Takes a library's sums to `c`, four to a thread.
{% include "../matmul/result.wgsl" %}

@group(0) @binding(0) var<storage, read> sums: array<{{ "vec4f" if C_WIDE else "f32" }}>;

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let quads = (p.N + 3u) / 4u;
    let quad = (group.y * 32768u + group.x) * 256u + thread;
    let line = quad / quads;
    if line < p.BATCH * p.M {
        let col = quad % quads * 4u;
        item = line / p.M;
        {% if C_WIDE %}
        store(line % p.M, col, sums[quad]);
        {% else %}
        let at = line * p.N + min(col + vec4u(0u, 1u, 2u, 3u), vec4u(p.N - 1u));
        store(line % p.M, col, vec4f(sums[at.x], sums[at.y], sums[at.z], sums[at.w]));
        {% endif %}
    }
}
