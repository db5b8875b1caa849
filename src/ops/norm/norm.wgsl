// A rough mean, then the exact one and the variance about that, and then the results. So neither a
// large mean nor an outlier costs precision. It works on halves of the values.
{% from "../combine.wgsl" import combine %}
{% if T == "f16" %} enable f16; {% endif %}

struct Params { rows: u32, cols: u32, eps: f32 }

alias Stored = {{ "vec4<" ~ T ~ ">" if WIDTH == 4 else T }};
alias Vector = {{ "vec4f" if WIDTH == 4 else "f32" }};
alias Bits = {{ "vec4u" if WIDTH == 4 else "u32" }};

const LANES = {{ LANES }}u;
const TEAMS = {{ TEAMS }}u;

@group(0) @binding(0) var<storage, read> x: array<Stored>;
@group(0) @binding(1) var<storage, read> weight: array<Stored>;
@group(0) @binding(2) var<storage, read> bias: array<Stored>;
@group(0) @binding(3) var<storage, read_write> out: array<Stored>;
@group(0) @binding(4) var<uniform> p: Params;

{% include "../units.wgsl" %}

// Of some values in their unit, and of their squares.
struct Sums { values: f32, squares: f32, unit: u32 }

var<workgroup> slots: array<Sums, LANES * TEAMS>;

fn plus(a: Sums, b: Sums) -> Sums {
    let unit = max(a.unit, b.unit);
    let by = vec2(change(a.unit, unit), change(b.unit, unit));
    return Sums(a.values * by.x + b.values * by.y, a.squares * by.x * by.x + b.squares * by.y * by.y, unit);
}

fn sums_of(v: Vector) -> Sums {
    let unit = unit_of({{ "max(max(abs(v.x), abs(v.y)), max(abs(v.z), abs(v.w)))" if WIDTH == 4 else "v" }});
    // Or a compiler might add the values up first. It cannot know that this adds no bit.
    let scaled = bitcast<Vector>(bitcast<Bits>(v * per(unit)) | Bits(p.cols >> 31u));
    return Sums({{ "total(scaled)" if CENTRED else "0.0" }}, total(scaled * scaled), unit);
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
        let v = 0.5 * Vector(x[start + at]) - origin;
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
    origin = halved(f32(x[start]{{ ".x" if WIDTH == 4 else "" }}));
    var rough = Sums();
    {% call each() %} rough = plus(rough, sums_of(v)); {% endcall %}
    {{ combine("rough", "plus", "slots", LANES) }}
    origin += ldexp(rough.values / f32(p.cols), i32(rough.unit) - 127);
    {% endif %}

    var sums = Sums();
    {% call each() %} sums = plus(sums, sums_of(v)); {% endcall %}
    {{ combine("sums", "plus", "slots", LANES) }}
    // The unit must suit `eps` too.
    let spare = sums_of(Vector(0.5 * sqrt(p.eps)));
    sums = plus(sums, Sums(0.0, 0.0, spare.unit));
    let eps = spare.squares / {{ WIDTH }}.0 * change(spare.unit, sums.unit) * change(spare.unit, sums.unit);
    let mean = sums.values / f32(p.cols);
    let scale = inverseSqrt(abs(sums.squares / f32(p.cols) - mean * mean) + eps);

    if row < p.rows {
        {% call each() %}
        out[start + at] = Stored((v * per(sums.unit) - mean) * scale {{ "* Vector(weight[at])" if has_weight else "" }} {{ "+ Vector(bias[at])" if has_bias else "" }});
        {% endcall %}
    }
}
