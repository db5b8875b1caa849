// A thread for each window, or for WIDTH of them side by side if each is one column. A window's size
// is compiled in, so that a small one is unrolled.
{% from "../elements.wgsl" import enable, input, output, lane %}
{{ enable([T]) }}

struct Params {
    planes: u32, h: u32, w: u32, OUT_H: u32, OUT_W: u32,
    stride_h: u32, stride_w: u32, pad_h: u32, pad_w: u32, dilation_h: u32, dilation_w: u32,
}

alias Floats = {{ lane("f32", WIDTH) }};
alias Bits = {{ lane("u32", WIDTH) }};

{{ input("x", 0, T, WIDTH) }}
{{ output("out", 1, T, WIDTH) }}
@group(0) @binding(2) var<uniform> p: Params;

{% if KIND == "max" %}
fn merge(a: Floats, b: Floats) -> Floats {
    let a_is_nan = (bitcast<Bits>(a) & Bits(0x7fffffffu)) > Bits(0x7f800000u);
    let b_is_nan = (bitcast<Bits>(b) & Bits(0x7fffffffu)) > Bits(0x7f800000u);
    return select(b, a, a_is_nan | (!b_is_nan & (a >= b)));
}
{% else %}
fn merge(a: Floats, b: Floats) -> Floats {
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
    let index = (id.y * groups.x * {{ BLOCK }}u + id.x) * {{ WIDTH }}u;
    let plane = index / p.OUT_W / p.OUT_H;
    if plane >= p.planes {
        return;
    }
    let top = index / p.OUT_W % p.OUT_H * p.stride_h;
    let left = index % p.OUT_W * p.stride_w;

    // A variable, since a constant cannot be infinite.
    var bits = {{ "0xff800000u" if KIND == "max" else "0u" }};
    let nothing = Floats(bitcast<f32>(bits));
    var whole = nothing;
    for (var i = 0u; i < {{ kernel_h }}u; i++) {
        var line = nothing;
        for (var j = 0u; j < {{ kernel_w }}u; j++) {
            // Before the image's start, these wrap to past its end.
            let row = top + i * p.dilation_h - p.pad_h;
            let col = left + j * p.dilation_w - p.pad_w;
            if row < p.h && col < p.w {
                line = merge(line, load_x(((plane * p.h + row) * p.w + col) / {{ WIDTH }}u));
            }
        }
        whole = merge(whole, line);
    }
    {% if KIND == "average" %}
    whole /= counted(top, {{ kernel_h }}u, p.pad_h, p.h) * counted(left, {{ kernel_w }}u, p.pad_w, p.w);
    {% endif %}
    store_out(index / {{ WIDTH }}u, whole);
}
