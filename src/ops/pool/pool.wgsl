// A thread for each window. Its size is compiled in, so that a small one is unrolled.
{% from "../elements.wgsl" import enable, input, output %}
{{ enable([T]) }}

struct Params {
    planes: u32, h: u32, w: u32, OUT_H: u32, OUT_W: u32,
    stride_h: u32, stride_w: u32, pad_h: u32, pad_w: u32, dilation_h: u32, dilation_w: u32,
}

{{ input("x", 0, T) }}
{{ output("out", 1, T) }}
@group(0) @binding(2) var<uniform> p: Params;

{% if KIND == "max" %}
fn merge(a: f32, b: f32) -> f32 {
    let is_nan = (bitcast<vec2u>(vec2f(a, b)) & vec2u(0x7fffffffu)) > vec2u(0x7f800000u);
    return select(b, a, is_nan.x || (!is_nan.y && a >= b));
}
{% else %}
fn merge(a: f32, b: f32) -> f32 {
    return a + b;
}

// How many of a window's places along an axis count. `first` is counted from the padding's start.
fn counted(first: u32, size: u32, pad: u32, length: u32) -> f32 {
    {% if count_include_pad %}
    return f32(min(first + size, length + 2u * pad) - first);
    {% else %}
    return f32(min(first + size, length + pad) - max(first, pad));
    {% endif %}
}
{% endif %}

@compute @workgroup_size({{ BLOCK }})
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
    let index = id.y * groups.x * {{ BLOCK }}u + id.x;
    let plane = index / p.OUT_W / p.OUT_H;
    if plane >= p.planes {
        return;
    }
    let top = index / p.OUT_W % p.OUT_H * p.stride_h;
    let left = index % p.OUT_W * p.stride_w;

    // A variable, since a constant cannot be infinite.
    var bits = {{ "0xff800000u" if KIND == "max" else "0u" }};
    let nothing = bitcast<f32>(bits);
    var whole = nothing;
    for (var i = 0u; i < {{ kernel_h }}u; i++) {
        var line = nothing;
        for (var j = 0u; j < {{ kernel_w }}u; j++) {
            // Before the image's start, these wrap to past its end.
            let row = top + i * p.dilation_h - p.pad_h;
            let col = left + j * p.dilation_w - p.pad_w;
            if row < p.h && col < p.w {
                line = merge(line, load_x((plane * p.h + row) * p.w + col));
            }
        }
        whole = merge(whole, line);
    }
    {% if KIND == "average" %}
    whole /= counted(top, {{ kernel_h }}u, p.pad_h, p.h) * counted(left, {{ kernel_w }}u, p.pad_w, p.w);
    {% endif %}
    store_out(index, whole);
}
