// Each thread takes PER_THREAD items, a workgroup's width apart.
{% set RANKS = [["x", 0 if x_contiguous else x_rank], ["out", 0 if out_contiguous else out_rank]] %}
{% set SHARES_WORDS = T == "u8" and not out_contiguous %}

struct Params {
    n: u32,
    ITEMS: u32,
    {% for name, rank in RANKS if rank %}
    {{ name }}_offset: u32,
    {% for axis in range(rank) %} {{ name }}_size_{{ axis }}: u32, {{ name }}_stride_{{ axis }}: i32, {% endfor %}
    {% endfor %}
}

@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read> x: array<u32>;
@group(0) @binding(2) var<storage, read_write> out: array<{{ "atomic<u32>" if SHARES_WORDS else "u32" }}>;

{% for name, rank in RANKS %}
// Where an element lies. A negative stride wraps around to the right position.
fn in_{{ name }}(index: u32) -> u32 {
    {% if rank %}
    var rest = index;
    var at = p.{{ name }}_offset;
    {% for axis in range(rank - 1) %}
    at += rest % p.{{ name }}_size_{{ axis }} * u32(p.{{ name }}_stride_{{ axis }});
    rest /= p.{{ name }}_size_{{ axis }};
    {% endfor %}
    return at + rest * u32(p.{{ name }}_stride_{{ rank - 1 }});
    {% else %}
    return index;
    {% endif %}
}
{% endfor %}

fn element(index: u32) -> u32 {
    let at = in_x(index);
    return {{ "(x[at / 4u] >> (8u * (at % 4u))) & 255u" if T == "u8" else "x[at]" }};
}

fn load(item: u32) -> u32 {
    {% if T == "u8" and out_contiguous %}
    // Any bytes past the end land in the padding, which is cleared afterwards.
    return 0u {% for byte in range(4) %} | (element(min(4u * item + {{ byte }}u, p.n - 1u)) << {{ 8 * byte }}u) {% endfor %};
    {% else %}
    return element(item);
    {% endif %}
}

fn store(item: u32, value: u32) {
    let at = in_out(item);
    {% if SHARES_WORDS %}
    // The word's other bytes belong to other threads, or are outside the view.
    let shift = 8u * (at % 4u);
    atomicAnd(&out[at / 4u], ~(255u << shift));
    atomicOr(&out[at / 4u], value << shift);
    {% else %}
    out[at] = value;
    {% endif %}
}

@compute @workgroup_size({{ BLOCK }})
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(num_workgroups) groups: vec3u,
    @builtin(local_invocation_index) lane: u32,
) {
    let first = (group.y * groups.x + group.x) * {{ BLOCK * PER_THREAD }}u + lane;
    if first >= p.ITEMS {
        return;
    }
    // Every load is issued before the first store, which keeps more of them in flight.
    {% for turn in range(PER_THREAD) %}
    let v{{ turn }} = load(min(first + {{ turn * BLOCK }}u, p.ITEMS - 1u));
    {% endfor %}
    {% for turn in range(PER_THREAD) %}
    if first + {{ turn * BLOCK }}u < p.ITEMS {
        store(first + {{ turn * BLOCK }}u, v{{ turn }});
    }
    {% endfor %}
}
