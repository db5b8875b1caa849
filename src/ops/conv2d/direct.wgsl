{% from "../elements.wgsl" import enable, input, output %}
{{ enable([T]) }}

struct Params {
    M: u32, N: u32, K: u32, CHANNELS: u32, k: u32, c: u32, h: u32, w: u32, r: u32, s: u32,
    OUT_H: u32, OUT_W: u32, stride_h: u32, stride_w: u32, pad_h: u32, pad_w: u32,
    dilation_h: u32, dilation_w: u32,
}

{{ input("x", 0, T) }}
{{ input("weight", 1, T) }}
{{ input("bias", 2, T) }}
{{ output("out", 3, T) }}
@group(0) @binding(4) var<uniform> p: Params;

@compute @workgroup_size({{ BLOCK }})
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(num_workgroups) groups: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let blocks = (p.N + {{ BLOCK - 1 }}u) / {{ BLOCK }}u;
    let index = group.y * groups.x + group.x;
    let pixel = index % blocks * {{ BLOCK }}u + thread;
    // Which group, and the first and the end of this thread's filters in it.
    let turns = (p.M + {{ FILTERS - 1 }}u) / {{ FILTERS }}u;
    let item = index / blocks / turns;
    let first = item * p.M + index / blocks % turns * {{ FILTERS }}u;
    let end = (item + 1u) * p.M;
    if pixel >= p.N || first >= p.k {
        return;
    }
    let area = p.OUT_H * p.OUT_W;
    let image = pixel / area;

    {% for at in range(FILTERS) %}
    var sum{{ at }} = 0.0;
    let weights{{ at }} = min(first + {{ at }}u, p.k - 1u) * p.K;
    {% endfor %}
    for (var i = 0u; i < p.r; i++) {
        for (var j = 0u; j < p.s; j++) {
            // Before the image's start, these wrap to past its end.
            let row = pixel % area / p.OUT_W * p.stride_h + i * p.dilation_h - p.pad_h;
            let col = pixel % p.OUT_W * p.stride_w + j * p.dilation_w - p.pad_w;
            for (var channel = 0u; channel < p.CHANNELS; channel++) {
                var v = 0.0;
                if row < p.h && col < p.w {
                    v = load_x({{ "((image * p.h + row) * p.w + col) * p.c + item * p.CHANNELS + channel" if NHWC else "((image * p.c + item * p.CHANNELS + channel) * p.h + row) * p.w + col" }});
                }
                {% for at in range(FILTERS) %}
                sum{{ at }} += v * load_weight(weights{{ at }} + {{ "(i * p.s + j) * p.CHANNELS + channel" if NHWC else "(channel * p.r + i) * p.s + j" }});
                {% endfor %}
            }
        }
    }
    {% for at in range(FILTERS) %}
    if first + {{ at }}u < end {
        store_out({{ "pixel * p.k + first + " ~ at ~ "u" if NHWC else "(image * p.k + first + " ~ at ~ "u) * area + pixel % area" }}, sum{{ at }}{{ " + load_bias(first + " ~ at ~ "u)" if has_bias else "" }});
    }
    {% endfor %}
}
