// Each thread adds PER_THREAD vectors, a workgroup's width apart, so that a warp's loads touch.
{% set vector = "vec4f" if WIDTH == 4 else "f32" %}

struct Params { n: u32 }

override BLOCK: u32;

@group(0) @binding(0) var<storage, read> a: array<{{ vector }}>;
@group(0) @binding(1) var<storage, read> b: array<{{ vector }}>;
@group(0) @binding(2) var<storage, read_write> out: array<{{ vector }}>;
@group(0) @binding(3) var<uniform> params: Params;

@compute @workgroup_size(BLOCK)
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(num_workgroups) groups: vec3u,
    @builtin(local_invocation_index) lane: u32,
) {
    let count = params.n / {{ WIDTH }}u;
    let first = (group.y * groups.x + group.x) * BLOCK * {{ PER_THREAD }}u + lane;
    if first >= count {
        return;
    }

    // Every load is issued before the first store, which keeps more of them in flight.
    {% for step in range(PER_THREAD) %}
    let i{{ step }} = first + {{ step }}u * BLOCK;
    let sum{{ step }} = a[min(i{{ step }}, count - 1u)] + b[min(i{{ step }}, count - 1u)];
    {% endfor %}
    {% for step in range(PER_THREAD) %}
    if i{{ step }} < count {
        out[i{{ step }}] = sum{{ step }};
    }
    {% endfor %}
}
