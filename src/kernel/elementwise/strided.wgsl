// Each thread takes PER_THREAD vectors of four elements, a workgroup's width apart, so that a warp's
// loads touch. A tensor's padding makes its last vector whole. An i64 needs none, so that a shared
// position or counter is used where it is.
{% set LANE_TYPES = { "f16": "f32", "bf16": "f32", "f32": "f32", "i8": "i32", "i32": "i32", "u8": "u32", "u32": "u32", "i64": "i64", "bool": "u32" } %}
{# Four elements in registers. An i64 is a pair of words, and a bool is a word that may be any byte. #}
{% macro four(type) %}{{ "array<vec2u, 4>" if type == "i64" else "vec4<" ~ LANE_TYPES[type] ~ ">" }}{% endmacro %}
{% set BYTES = { "i8": "4xI8", "u8": "4xU8", "bool": "4xU8" } %}
{% set TENSORS = ARGS | selectattr("is_tensor") | list %}
{% if TENSORS | selectattr("type", "eq", "f16") | list %} enable f16; {% endif %}

struct Params {
    ELEMENTS: u32,
    {% for arg in ARGS if not arg.is_tensor %}
    {% set lane = "u32" if arg.type == "i64" else LANE_TYPES[arg.type] %}
    arg_{{ arg.name }}: {{ "vec2<" ~ lane ~ ">" if arg.is_pair is defined else lane }},
    {% endfor %}
    {% for arg in TENSORS if arg.repeats %} length_{{ arg.name }}: u32, {% endfor %}
}

@group(0) @binding(0) var<uniform> params: Params;

{% if TENSORS | selectattr("type", "eq", "bf16") | list %}
// To nearest even, where a NaN stays one.
/* intrinsic */ fn kernelyard_pack_bf16(low: f32, high: f32) -> u32 {
    let wide = bitcast<vec2u>(vec2(low, high));
    let even = wide + 0x7fffu + ((wide >> vec2(16u)) & vec2(1u));
    let bits = select(even, wide | vec2(0x400000u), (wide & vec2(0x7fffffffu)) > vec2(0x7f800000u));
    return (bits.x >> 16u) | (bits.y & 0xffff0000u);
}
{% endif %}

{% for arg in TENSORS %}
{% set buffer, vector = "arg_" ~ arg.name, four(arg.type) %}
{% set stored = "u32" if arg.type in BYTES else "vec2u" if arg.type in ["bf16", "i64"] else "vec4<" ~ arg.type ~ ">" %}
@group(0) @binding({{ loop.index }}) var<storage, {{ "read_write" if arg.writes else "read" }}> {{ buffer }}: array<{{ stored }}>;

fn vector_{{ arg.name }}(at: u32) -> {{ vector }} {
    {% if arg.type == "i64" %}
    return array({% for part in range(4) %}{{ buffer }}[4u * at + {{ part }}u], {% endfor %});
    {% elif arg.type == "bf16" %}
    let words = {{ buffer }}[at];
    return bitcast<vec4f>(vec4(words.x << 16u, words.x & 0xffff0000u, words.y << 16u, words.y & 0xffff0000u));
    {% else %}
    return {{ "unpack" ~ BYTES[arg.type] if arg.type in BYTES else vector }}({{ buffer }}[at]);
    {% endif %}
}

fn element_{{ arg.name }}(at: u32) -> {{ "vec2u" if arg.type == "i64" else LANE_TYPES[arg.type] }} {
    return {{ buffer ~ "[at]" if arg.type == "i64" else "vector_" ~ arg.name ~ "(at / 4u)[at % 4u]" }};
}

fn load_{{ arg.name }}(at: u32) -> {{ vector }} {
    {% if arg.repeats %}
    let length = params.length_{{ arg.name }};
    if length % 4u == 0u {
        return vector_{{ arg.name }}(at % (length / 4u));
    }
    let each = (4u * at + vec4u(0u, 1u, 2u, 3u)) % length;
    return {{ vector }}({% for part in "xyzw" %}element_{{ arg.name }}(each.{{ part }}), {% endfor %});
    {% else %}
    return vector_{{ arg.name }}(at);
    {% endif %}
}

{% if arg.writes %}
fn store_{{ arg.name }}(at: u32, v: {{ vector }}) {
    {% if arg.type == "i64" %}
    {% for part in range(4) %}
    if 4u * at + {{ part }}u < params.ELEMENTS { {{ buffer }}[4u * at + {{ part }}u] = v[{{ part }}]; }
    {% endfor %}
    {% elif arg.type == "bf16" %}
    {{ buffer }}[at] = vec2(kernelyard_pack_bf16(v.x, v.y), kernelyard_pack_bf16(v.z, v.w));
    {% else %}
    {{ buffer }}[at] = {{ "pack" ~ BYTES[arg.type] ~ "Clamp" if arg.type in BYTES else stored }}(v);
    {% endif %}
}
{% endif %}
{% endfor %}

@compute @workgroup_size({{ BLOCK }})
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(num_workgroups) groups: vec3u,
    @builtin(local_invocation_index) lane: u32,
) {
    let count = (params.ELEMENTS + 3u) / 4u;
    let first = (group.y * groups.x + group.x) * {{ BLOCK * PER_THREAD }}u + lane;
    if first >= count {
        return;
    }

    // Every load is issued before the first store, which keeps more of them in flight.
    {% for turn in range(PER_THREAD) %}
    let at{{ turn }} = first + {{ turn * BLOCK }}u;
    {% for arg in TENSORS if arg.reads %}
    let v{{ turn }}_{{ arg.name }} = load_{{ arg.name }}(min(at{{ turn }}, count - 1u));
    {% endfor %}
    {% endfor %}

    {% for turn in range(PER_THREAD) %}
    if at{{ turn }} < count {
        {% for part in "xyzw" %}
        {% set place = loop.index0 %}
        let {{ part }} = formulas_({% for arg in ARGS if arg.reads %}{{ "v" ~ turn ~ "_" ~ arg.name ~ "[" ~ place ~ "]" if arg.is_tensor else "params.arg_" ~ arg.name ~ (".x" if arg.is_pair is defined and arg.type != "i64" else "") }}, {% endfor %});
        {% endfor %}
        {% for arg in TENSORS if arg.writes %}
        store_{{ arg.name }}(at{{ turn }}, {{ four(arg.type) }}({% for part in "xyzw" %}{{ part }}.{{ arg.name }}, {% endfor %}));
        {% endfor %}
    }
    {% endfor %}
}

