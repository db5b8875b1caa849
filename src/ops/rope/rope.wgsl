// A head has SLOTS slots of two elements. The first `pairs` are turned, and the rest are copied.
{% from "../elements.wgsl" import enable, input, output %}
{{ enable([T]) }}
{% include "angle.wgsl" %}

struct Params { batch: u32, tokens: u32, heads: u32, dim: u32, pairs: u32, past: u32, SLOTS: u32, BUNCHES: u32 }

{{ input("x", 0, T) }}
@group(0) @binding(1) var<storage, read> frequencies: array<f32>;
{{ output("out", 2, T) }}
@group(0) @binding(3) var<uniform> p: Params;

@compute @workgroup_size({{ BLOCK }})
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
    let index = id.y * groups.x * {{ BLOCK }}u + id.x;
    let slot = index % p.SLOTS;
    let first_head = index / p.SLOTS % p.BUNCHES * {{ HEADS }}u;
    let token = index / p.SLOTS / p.BUNCHES;
    if token >= p.batch * p.tokens {
        return;
    }
    let is_turned = slot < p.pairs;
    var places = vec2u(2u * slot, min(2u * slot + 1u, p.dim - 1u));
    {% if not interleaved %}
    places = select(places, vec2u(slot, slot + p.pairs), is_turned);
    {% endif %}

    {% for head in range(HEADS) %}
    let at{{ head }} = (token * p.heads + min(first_head + {{ head }}u, p.heads - 1u)) * p.dim + places;
    let pair{{ head }} = vec2f(load_x(at{{ head }}.x), load_x(at{{ head }}.y));
    {% endfor %}
    var by = vec2f();
    if is_turned {
        by = cos_sin(p.past + token % p.tokens, frequencies[slot]);
    }
    {% for head in range(HEADS) %}
    if first_head + {{ head }}u < p.heads {
        let pair = pair{{ head }};
        let result = select(pair, pair * by.x + vec2f(-pair.y, pair.x) * by.y, is_turned);
        store_out(at{{ head }}.x, result.x);
        store_out(at{{ head }}.y, result.y);
    }
    {% endfor %}
}
