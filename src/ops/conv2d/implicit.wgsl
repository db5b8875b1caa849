// A product of the weights by a matrix that is never made: a column for each pixel, of all that its
// filter covers.
{% from "../matmul/operand.wgsl" import operand %}
{% macro product(left, right) %}{{ left }} * {{ right }}{% endmacro %}
{% from "../elements.wgsl" import enable, input, output %}
{{ enable([T]) }}

struct Params {
    M: u32, N: u32, K: u32, BATCH: u32, SPLIT: u32, CHANNELS: u32, k: u32, c: u32, h: u32, w: u32,
    OUT_H: u32, OUT_W: u32, stride_h: u32, stride_w: u32, pad_h: u32, pad_w: u32,
}

alias Terms = vec4f;
alias Sums = vec4f;

{{ input("x", 1, T) }}
{{ input("bias", 2, T) }}
{{ output("out", 3, T) }}
@group(0) @binding(4) var<uniform> p: Params;

// The group that this thread works on.
var<private> item: u32;
{% set GROUP = "item" if groups > 1 else "0u" %}

{{ operand("a", 0, "p.M", true, A_WIDE, RAGGED_K, T, groups > 1) }}

fn fetch_b(line: u32, term: u32) -> Terms {
    let area = p.OUT_H * p.OUT_W;
    let pixels = min(line + vec4u(0u, 1u, 2u, 3u), vec4u(p.N - 1u));
    // Before the image's start, these wrap to past its end.
    let top = pixels % area / p.OUT_W * p.stride_h - p.pad_h;
    let left = pixels % p.OUT_W * p.stride_w - p.pad_w;
    {% if NHWC %}
    let corner = ((pixels / area * p.h + top) * p.w + left) * p.c + {{ GROUP }} * p.CHANNELS;
    {% else %}
    let corner = ((pixels / area * p.c + {{ GROUP }} * p.CHANNELS) * p.h + top) * p.w + left;
    {% endif %}

    {% set TAP = "term / p.CHANNELS" if NHWC else "term" %}
    let i = {{ TAP }} / {{ s }}u % {{ r }}u * {{ dilation_h }}u;
    let j = {{ TAP }} % {{ s }}u * {{ dilation_w }}u;
    let inside = vec4({{ "term < p.K" if RAGGED_K else "true" }}){{ " & (top + i < vec4u(p.h)) & (left + j < vec4u(p.w))" if PADDED else "" }};
    let at = select(vec4u(), corner + {{ "(i * p.w + j) * p.c + term % p.CHANNELS" if NHWC else "(term / " ~ r * s ~ "u * p.h + i) * p.w + j" }}, inside);
    return select(Terms(), Terms(load_x(at.x), load_x(at.y), load_x(at.z), load_x(at.w)), inside);
}

fn store(row: u32, col: u32, sums: Sums) {
    let area = p.OUT_H * p.OUT_W;
    let pixels = col + vec4u(0u, 1u, 2u, 3u);
    let channel = {{ GROUP }} * p.M + row;
    let at = {{ "pixels * p.k + channel" if NHWC else "(pixels / area * p.k + channel) * area + pixels % area" }};
    {% for part in "xyzw" %}
    if row < p.M && pixels.{{ part }} < p.N {
        store_out(at.{{ part }}, sums.{{ part }}{{ " + load_bias(channel)" if has_bias else "" }});
    }
    {% endfor %}
}

{% include "../matmul/tiles.wgsl" %}
