// The tensors of attention, and all that the kernels know of where their numbers are. A head is read
// in quads of four numbers, with zeros past its end.
//
// A row is one head of one query. A unit is one head of the keys and values in one item of the batch,
// and its rows are numbered query by query.
{% from "../elements.wgsl" import enable, input, output %}
{{ enable([T, MASK]) }}
{% set inputs = [("q", q_is_wide), ("k", k_is_wide), ("v", v_is_wide)] %}

// A tensor's strides are those of its queries or keys, its heads, and its batch.
struct Params {
    BATCH: u32, ROWS: u32, KEYS: u32, heads: u32, kv_heads: u32, past: u32, scale: f32,
    {% for name in ["q", "k", "v"] + (["mask"] if MASK != "none" else []) %}
    {{ name }}_offset: u32, {{ name }}_stride_1: u32, {{ name }}_stride_2: u32, {{ name }}_stride_3: u32,
    {% endfor %}
    out_stride_1: u32, out_stride_2: u32, out_stride_3: u32,
    {% if parted %} parts: u32, {% endif %}
}

{% macro head_of(name) %}item * p.{{ name }}_stride_3 + head * p.{{ name }}_stride_2{% endmacro %}

const QUADS = {{ QUADS }}u;
// Finite, so that keys that are all hidden give no NaN.
const LOWEST = -3.40282346e38f;
// The weight of a key that a row does not see. Its value is skipped, since it may be infinite.
const HIDDEN = -1.0f;

{% for name, is_wide in inputs %}
{{ input(name, loop.index0, T, 4 if is_wide else 1) }}
{% endfor %}
{{ output("out", 3, T, 4 if dim % 4 == 0 else 1) }}
@group(0) @binding(4) var<uniform> p: Params;
{% if MASK != "none" %}
{{ input("mask", 5, MASK) }}
{% endif %}

struct Row {
    // Its first element in each of these tensors.
    q: u32,
    out: u32,
    mask: u32,
    // It sees no key from this one on.
    end: u32,
}

// A row past the last repeats the last.
fn row_of(unit: u32, index: u32) -> Row {
    let group = p.heads / p.kv_heads;
    let item = unit / p.kv_heads;
    let head = unit % p.kv_heads * group + min(index, p.ROWS - 1u) % group;
    let query = min(index, p.ROWS - 1u) / group;
    return Row(
        p.q_offset + {{ head_of("q") }} + query * p.q_stride_1,
        {{ head_of("out") }} + query * p.out_stride_1,
        {% if MASK == "none" %} 0u {% else %} p.mask_offset + {{ head_of("mask") }} + query * p.mask_stride_1 {% endif %},
        {{ "min(p.KEYS, p.past + query + 1u)" if CAUSAL else "p.KEYS" }},
    );
}

// The first element of a unit's first key, and of its first value.
fn unit_start(unit: u32) -> vec2u {
    let item = unit / p.kv_heads;
    let head = unit % p.kv_heads;
    return vec2u(p.k_offset + {{ head_of("k") }}, p.v_offset + {{ head_of("v") }});
}

{% for name, is_wide in inputs %}
fn {{ name }}_quad(start: u32, quad: u32) -> vec4f {
    {% if is_wide %}
    return load_{{ name }}(start / 4u + quad);
    {% else %}
    let columns = 4u * quad + vec4u(0u, 1u, 2u, 3u);
    let at = start + min(columns, vec4u({{ max(dim, 1) - 1 }}u));
    let numbers = vec4f({% for part in "xyzw" %}load_{{ name }}(at.{{ part }}), {% endfor %});
    return select(vec4f(), numbers, columns < vec4u({{ dim }}u));
    {% endif %}
}
{% endfor %}

fn key_quad(start: vec2u, key: u32, quad: u32) -> vec4f {
    return k_quad(start.x + key * p.k_stride_1, quad);
}

fn value_quad(start: vec2u, key: u32, quad: u32) -> vec4f {
    return v_quad(start.y + key * p.v_stride_1, quad);
}

struct Score { value: f32, is_seen: bool }

// Scales and masks the product of a row with a key.
fn score(row: Row, key: u32, product: f32) -> Score {
    var is_seen = key < row.end;
    var value = product * p.scale;
    {% if MASK != "none" %}
    let entry = load_mask(row.mask + min(key, row.end - 1u));
    {% if MASK == "bool" %}
    is_seen &= entry != 0u;
    {% else %}
    is_seen &= bitcast<u32>(entry) != 0xff800000u;
    value += entry;
    {% endif %}
    {% endif %}
    return Score(select(LOWEST, value, is_seen), is_seen);
}

fn weight(score: Score, peak: f32) -> f32 {
    return select(HIDDEN, exp(score.value - peak), score.is_seen);
}

// NaN stays NaN, whatever a compiler assumes.
fn is_hidden(weight: f32) -> bool {
    return bitcast<u32>(weight) == 0xbf800000u;
}

// Divides a quad of a row's sums by its total weight, and stores it. A row with no weight is zeros.
fn store(row: Row, quad: u32, sums: vec4f, total: f32) {
    let result = select(sums / total, vec4f(), bitcast<u32>(total) == 0u);
    {% if dim % 4 == 0 %}
    store_out(row.out / 4u + quad, result);
    {% else %}
    {% for at in range(4) %}
    if 4u * quad + {{ at }}u < {{ dim }}u {
        store_out(row.out + 4u * quad + {{ at }}u, result[{{ at }}]);
    }
    {% endfor %}
    {% endif %}
}
