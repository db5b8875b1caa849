// Adds each filter's bias to the convolution that a library has left in `out`.
{% if T == "f16" %} enable f16; {% endif %}

struct Params { ELEMENTS: u32, PIXELS: u32, k: u32 }

@group(0) @binding(0) var<storage, read> bias: array<{{ T }}>;
@group(0) @binding(1) var<storage, read_write> out: array<{{ T }}>;
@group(0) @binding(2) var<uniform> p: Params;

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let at = (group.y * 32768u + group.x) * 1024u + thread + vec4u(0u, 256u, 512u, 768u);
    // All four are loaded before any is stored, so that the loads overlap.
    let safe = min(at, vec4u(p.ELEMENTS - 1u));
    let filters = safe / p.PIXELS % p.k;
    let sums = vec4f({% for i in "xyzw" %}f32(out[safe.{{ i }}]) + f32(bias[filters.{{ i }}]), {% endfor %});
    {% for i in "xyzw" %}
    if at.{{ i }} < p.ELEMENTS {
        out[at.{{ i }}] = {{ T }}(sums.{{ i }});
    }
    {% endfor %}
}
