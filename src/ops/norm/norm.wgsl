// A rough mean, then the exact one and the variance about that, and then the results. So neither a
// large mean nor an outlier costs precision. It works on halves of the values.
{% from "../combine.wgsl" import combine %}
{% from "../elements.wgsl" import enable, input, output %}
{{ enable([T]) }}

struct Params { rows: u32, cols: u32, eps: f32 }

alias Vector = {{ "vec4f" if WIDTH == 4 else "f32" }};
alias Bits = {{ "vec4u" if WIDTH == 4 else "u32" }};

const LANES = {{ LANES }}u;
const TEAMS = {{ TEAMS }}u;

{{ input("x", 0, T, WIDTH) }}
{{ input("weight", 1, T, WIDTH) }}
{{ input("bias", 2, T, WIDTH) }}
{{ output("out", 3, T, WIDTH) }}
@group(0) @binding(4) var<uniform> p: Params;

{% include "../units.wgsl" %}

// Each sum is kept at several scales, so that in one of them it neither overflows nor vanishes.
const UP = 0x1p80f;
const DOWN = 0x1p-80f;

struct Sums { values: f32, values_down: f32, squares: f32, squares_down: f32, squares_up: f32 }

var<workgroup> slots: array<Sums, LANES * TEAMS>;

fn plus(a: Sums, b: Sums) -> Sums {
    return Sums(
        a.values + b.values,
        a.values_down + b.values_down,
        a.squares + b.squares,
        a.squares_down + b.squares_down,
        a.squares_up + b.squares_up,
    );
}

// A compiler cannot know that this adds no bit, and so cannot regroup the arithmetic around it.
fn scaled(v: Vector, by: f32) -> Vector {
    return bitcast<Vector>(bitcast<Bits>(v * by) | Bits(p.cols >> 31u));
}

fn apart(v: f32) -> f32 {
    return bitcast<f32>(bitcast<u32>(v) | (p.cols >> 31u));
}

fn sums_of(v: Vector) -> Sums {
    let down = scaled(v, DOWN);
    let up = scaled(v, UP);
    return Sums({{ "total(v), total(down)" if CENTRED else "0.0, 0.0" }}, total(v * v), total(down * down), total(up * up));
}

fn mean_of(sums: Sums) -> f32 {
    let count = f32(p.cols);
    return select(apart(sums.values_down / count) * UP, sums.values / count, unit_of(sums.values) < 157u);
}

fn total(v: Vector) -> f32 {
    return {{ "(v.x + v.y) + (v.z + v.w)" if WIDTH == 4 else "v" }};
}

{# Repeats its body for each of a thread's vectors `v`, which is at `at` in its row. #}
{% macro each() %}
    {% for turn in range(KEPT) %}
    if lane + {{ turn * LANES }}u < vectors {
        let at = lane + {{ turn * LANES }}u;
        let v = 0.5 * kept{{ turn }} - origin;
        {{ caller() }}
    }
    {% else %}
    for (var at = lane; at < vectors; at += LANES) {
        let v = 0.5 * load_x(start + at) - origin;
        {{ caller() }}
    }
    {% endfor %}
{% endmacro %}

@compute @workgroup_size(LANES * TEAMS)
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(num_workgroups) groups: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let row = (group.y * groups.x + group.x) * TEAMS + thread / LANES;
    let lane = thread % LANES;
    let vectors = p.cols / {{ WIDTH }}u;
    // The team of a row past the last must still reach the barriers.
    let start = min(row, p.rows - 1u) * vectors;
    {% for turn in range(KEPT) %}
    let kept{{ turn }} = load_x(start + min(lane + {{ turn * LANES }}u, vectors - 1u));
    {% endfor %}

    var origin = 0.0;
    {% if CENTRED %}
    origin = halved(load_x(start){{ ".x" if WIDTH == 4 else "" }});
    var rough = Sums();
    {% call each() %} rough = plus(rough, Sums(total(v), total(scaled(v, DOWN)), 0.0, 0.0, 0.0)); {% endcall %}
    {{ combine("rough", "plus", "slots", LANES) }}
    origin += mean_of(rough);
    {% endif %}

    var sums = Sums();
    {% call each() %} sums = plus(sums, sums_of(v)); {% endcall %}
    {{ combine("sums", "plus", "slots", LANES) }}
    let scales = vec3(DOWN, 1.0, UP);
    let root = 0.5 * sqrt(p.eps);
    let roots = vec3(apart(root * DOWN), root, apart(root * UP));
    let squares = vec3(sums.squares_down, sums.squares, sums.squares_up) / f32(p.cols) + roots * roots;
    let best = select(select(2, 1, unit_of(squares.y) > 57u), 0, unit_of(squares.x) > 57u);
    let mean = apart(mean_of(sums) * scales[best]);
    let scale = inverseSqrt(abs(squares[best] - mean * mean));

    if row < p.rows {
        {% call each() %}
        store_out(start + at, (scaled(v, scales[best]) - mean) * scale {{ "* load_weight(at)" if has_weight else "" }} {{ "+ load_bias(at)" if has_bias else "" }});
        {% endcall %}
    }
}
