// Adds each filter's bias to the convolution that a library has left in `out`.
{% from "../elements.wgsl" import enable, input, output %}
{{ enable([T]) }}

struct Params { ELEMENTS: u32, PIXELS: u32, k: u32 }

{{ input("bias", 0, T) }}
{{ output("out", 1, T) }}
@group(0) @binding(2) var<uniform> p: Params;

fn biased(at: u32) -> f32 {
    let sum = {{ "bitcast<f32>(u32(out[at]) << 16u)" if T == "bf16" else "f32(out[at])" }};
    return sum + load_bias(at / p.PIXELS % p.k);
}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let at = (group.y * 32768u + group.x) * 1024u + thread + vec4u(0u, 256u, 512u, 768u);
    // All four are loaded before any is stored, so that the loads overlap.
    let safe = min(at, vec4u(p.ELEMENTS - 1u));
    let sums = vec4f(biased(safe.x), biased(safe.y), biased(safe.z), biased(safe.w));
    {% for i in "xyzw" %}
    if at.{{ i }} < p.ELEMENTS {
        store_out(at.{{ i }}, sums.{{ i }});
    }
    {% endfor %}
}
