{# Reading and writing tensors of any type. WGSL has no bf16 and no byte, and a device need not have
   64-bit integers, so those are kept in words.

   An element is computed as its `lane`: a float as an f32, a bool as a u32 that is 0 or 1, and an i64
   as a vec2u with its low word first. With a `width` of 4, an index counts vectors of four elements.
   An i64 has only the width 1. With `moves`, an f16 stays one, since a conversion may flush it. #}

{% macro lane(type, width=1, moves=false) -%}
    {%- set one = { "f16": "f16" if moves else "f32", "bf16": "f32", "bool": "u32", "i64": "vec2u" }[type] | default(type) -%}
    {{ "vec4<" ~ one ~ ">" if width == 4 else one }}
{%- endmacro %}

{# The directives that tensors of these types need. They must come before any declaration. #}
{% macro enable(types) %}
{% if "f16" in types %} enable f16; {% endif %}
{% if "bf16" in types and supports_f16 %} enable wgpu_int16; {% endif %}
{% endmacro %}

{% macro stored(type, width) -%}
    {%- if type == "bf16" -%} {{ "vec2u" if width == 4 else "u32" }}
    {%- elif type == "bool" -%} u32
    {%- elif type == "i64" -%} vec2u
    {%- else -%} {{ "vec4<" ~ type ~ ">" if width == 4 else type }}
    {%- endif -%}
{%- endmacro %}

{# Declares a tensor that is read, and `load_NAME(at)`. #}
{% macro input(name, binding, type, width=1, moves=false) %}
@group(0) @binding({{ binding }}) var<storage, read> {{ name }}: array<{{ stored(type, width) }}>;

fn load_{{ name }}(at: u32) -> {{ lane(type, width, moves) }} {
    {% if type == "bf16" and width == 4 %}
    let words = {{ name }}[at];
    return bitcast<vec4f>(vec4(words.x << 16u, words.x & 0xffff0000u, words.y << 16u, words.y & 0xffff0000u));
    {% elif type == "bf16" %}
    return bitcast<f32>(({{ name }}[at / 2u] >> (at % 2u * 16u)) << 16u);
    {% elif type == "bool" and width == 4 %}
    return min(unpack4xU8({{ name }}[at]), vec4(1u));
    {% elif type == "bool" %}
    return min(({{ name }}[at / 4u] >> (at % 4u * 8u)) & 255u, 1u);
    {% else %}
    return {{ lane(type, width, moves) }}({{ name }}[at]);
    {% endif %}
}
{% endmacro %}

{# Declares a tensor that is only written, and `store_NAME(at, value)`. It rounds to nearest even.

   A device that has f16 also has 16-bit integers. Otherwise a lone bf16 shares its word with other
   threads' elements, as a lone bool always does, and takes two atomic operations. #}
{% macro output(name, binding, type, width=1, moves=false) %}
{% set is_short = type == "bf16" and width == 1 and supports_f16 %}
{% set is_shared = type in ["bf16", "bool"] and width == 1 and not is_short %}
{% set Bits = "vec4u" if width == 4 else "u32" %}
@group(0) @binding({{ binding }}) var<storage, read_write> {{ name }}: array<{{ "u16" if is_short else "atomic<u32>" if is_shared else stored(type, width) }}>;

fn store_{{ name }}(at: u32, value: {{ lane(type, width, moves) }}) {
    {% if type == "bf16" %}
    let wide = bitcast<{{ Bits }}>(value);
    let even = wide + {{ Bits }}(0x7fffu) + ((wide >> {{ Bits }}(16u)) & {{ Bits }}(1u));
    let is_nan = (wide & {{ Bits }}(0x7fffffffu)) > {{ Bits }}(0x7f800000u);
    let bits = select(even, wide | {{ Bits }}(0x400000u), is_nan) >> {{ Bits }}(16u);
    {% elif type == "bool" %}
    let bits = min(value, {{ Bits }}(1u));
    {% endif %}
    {% if is_shared %}
    {% set size = 16 if type == "bf16" else 8 %}
    let shift = at % {{ 32 // size }}u * {{ size }}u;
    atomicAnd(&{{ name }}[at / {{ 32 // size }}u], ~({{ pow(2, size) - 1 }}u << shift));
    atomicOr(&{{ name }}[at / {{ 32 // size }}u], bits << shift);
    {% elif is_short %}
    {{ name }}[at] = u16(bits);
    {% elif type == "bf16" %}
    {{ name }}[at] = bits.xz | (bits.yw << vec2(16u));
    {% elif type == "bool" %}
    {{ name }}[at] = pack4xU8(bits);
    {% else %}
    {{ name }}[at] = {{ stored(type, width) }}(value);
    {% endif %}
}
{% endmacro %}

{# Declares a tensor of numbers that is updated in place, with both `load_NAME` and `store_NAME`. #}
{% macro updated(name, binding, type, width=1) %}
{{ output(name, binding, type, width) }}

fn load_{{ name }}(at: u32) -> {{ lane(type, width) }} {
    {% if type != "bf16" %}
    return {{ lane(type, width) }}({{ name }}[at]);
    {% elif width == 4 %}
    return bitcast<vec4f>(({{ name }}[at].xxyy >> vec4(0u, 16u, 0u, 16u)) << vec4(16u));
    {% elif supports_f16 %}
    return bitcast<f32>(u32({{ name }}[at]) << 16u);
    {% else %}
    return bitcast<f32>((atomicLoad(&{{ name }}[at / 2u]) >> (at % 2u * 16u)) << 16u);
    {% endif %}
}
{% endmacro %}
