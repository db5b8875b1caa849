// Each filter sees one channel. Neighbouring threads take neighbouring columns, and a thread reads
// each row that its pixels cover only once.
{% from "../elements.wgsl" import enable, input, output %}
{{ enable([T]) }}

struct Params {
    M: u32, BANDS: u32, n: u32, k: u32, h: u32, w: u32,
    OUT_H: u32, OUT_W: u32, stride_w: u32, pad_h: u32, pad_w: u32, dilation_w: u32,
}

{{ input("x", 0, T) }}
{{ input("weight", 1, T) }}
{{ input("bias", 2, T) }}
{{ output("out", 3, T) }}
@group(0) @binding(4) var<uniform> p: Params;

fn fetch(plane: u32, row: u32, col: u32) -> f32 {
    let inside = row < p.h && col < p.w;
    return select(0.0, load_x(select(0u, (plane * p.h + row) * p.w + col, inside)), inside);
}

@compute @workgroup_size({{ BLOCK }})
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) launched: vec3u) {
    let index = id.y * launched.x * {{ BLOCK }}u + id.x;
    let col = index % p.OUT_W;
    let first = index / p.OUT_W % p.BANDS * {{ ROWS }}u;
    let plane = index / p.OUT_W / p.BANDS;
    if plane >= p.n * p.k {
        return;
    }
    let channel = plane % p.k;
    let source = plane / p.M;
    // Before the image's start, these wrap to past its end.
    let top = first * {{ stride_h }}u - p.pad_h;
    let left = col * p.stride_w - p.pad_w;

    {% for row in range(ROWS) %}
    var sum{{ row }} = 0.0;
    {% endfor %}
    {% for j in range(s) %}
    {
        {% set fetched = namespace(rows=[]) %}
        {% for i in range(r) %}
        let tap{{ i }} = load_weight(channel * {{ r * s }}u + {{ i * s + j }}u);
        {% for row in range(ROWS) %}
        {% set down = (row * stride_h + i * dilation_h) % 4294967296 %}
        {% if down not in fetched.rows %}
        {% set fetched.rows = fetched.rows + [down] %}
        let v{{ down }} = fetch(source, top + {{ down }}u, left + {{ j }}u * p.dilation_w);
        {% endif %}
        sum{{ row }} += tap{{ i }} * v{{ down }};
        {% endfor %}
        {% endfor %}
    }
    {% endfor %}
    {% for row in range(ROWS) %}
    if first + {{ row }}u < p.OUT_H {
        store_out((plane * p.OUT_H + first + {{ row }}u) * p.OUT_W + col, sum{{ row }}{{ " + load_bias(channel)" if has_bias else "" }});
    }
    {% endfor %}
}
