// A rough mean, then the exact one and the variance about that, and then the results. So neither a
// large mean nor an outlier costs precision.
{% from "../combine.wgsl" import combine %}
{% if T == "f16" %} enable f16; {% endif %}

struct Params { rows: u32, cols: u32, eps: f32 }

alias Stored = {{ "vec4<" ~ T ~ ">" if WIDTH == 4 else T }};
alias Vector = {{ "vec4f" if WIDTH == 4 else "f32" }};

const LANES = {{ LANES }}u;
const TEAMS = {{ TEAMS }}u;

@group(0) @binding(0) var<storage, read> x: array<Stored>;
@group(0) @binding(1) var<storage, read> weight: array<Stored>;
@group(0) @binding(2) var<storage, read> bias: array<Stored>;
@group(0) @binding(3) var<storage, read_write> out: array<Stored>;
@group(0) @binding(4) var<uniform> p: Params;

var<workgroup> slots: array<vec2f, LANES * TEAMS>;

fn plus(a: vec2f, b: vec2f) -> vec2f {
    return a + b;
}

fn total(v: Vector) -> f32 {
    return {{ "(v.x + v.y) + (v.z + v.w)" if WIDTH == 4 else "v" }};
}

{# Repeats its body for each of a thread's vectors `v`, which is at `at` in its row. #}
{% macro each() %}
    {% for turn in range(KEPT) %}
    if lane + {{ turn * LANES }}u < vectors {
        let at = lane + {{ turn * LANES }}u;
        let v = kept{{ turn }} - origin;
        {{ caller() }}
    }
    {% else %}
    for (var at = lane; at < vectors; at += LANES) {
        let v = Vector(x[start + at]) - origin;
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
    let kept{{ turn }} = Vector(x[start + min(lane + {{ turn * LANES }}u, vectors - 1u)]);
    {% endfor %}

    var origin = 0.0;
    {% if CENTRED %}
    origin = f32(x[start]{{ ".x" if WIDTH == 4 else "" }});
    var rough = vec2f();
    {% call each() %} rough.x += total(v); {% endcall %}
    {{ combine("rough", "plus", "slots", LANES) }}
    origin += rough.x / f32(p.cols);
    {% endif %}

    var sums = vec2f();
    {% call each() %} sums += vec2({{ "total(v)" if CENTRED else "0.0" }}, total(v * v)); {% endcall %}
    {{ combine("sums", "plus", "slots", LANES) }}
    let mean = sums.x / f32(p.cols);
    let scale = inverseSqrt(abs(sums.y / f32(p.cols) - mean * mean) + p.eps);

    if row < p.rows {
        {% call each() %}
        out[start + at] = Stored((v - mean) * scale {{ "* Vector(weight[at])" if has_weight else "" }} {{ "+ Vector(bias[at])" if has_bias else "" }});
        {% endcall %}
    }
}
