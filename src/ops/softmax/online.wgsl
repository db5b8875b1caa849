// One pass finds a row's maximum and its sum together, by rescaling the sum whenever the maximum
// rises. A row of KEPT vectors a thread is read once; a longer one is read again for the results.
{% set vector = "vec4f" if WIDTH == 4 else "f32" %}
{% from "../elements.wgsl" import enable, input, output %}
{{ enable([T]) }}

struct Params { rows: u32, cols: u32 }

// The maximum so far, and the sum of exp(x - peak).
struct Partial { peak: f32, sum: f32 }

const LANES = {{ LANES }}u;
const ROWS = {{ ROWS }}u;
// Finite, so that a stretch of masked elements gives a sum of 0 and no NaN.
const LOWEST = -3.40282346e38;

{{ input("x", 0, T, WIDTH) }}
{{ output("out", 1, T, WIDTH) }}
@group(0) @binding(2) var<uniform> params: Params;

var<workgroup> partials: array<Partial, LANES * ROWS>;

fn largest(v: {{ vector }}) -> f32 {
    return {{ "max(max(v.x, v.y), max(v.z, v.w))" if WIDTH == 4 else "v" }};
}

fn total(v: {{ vector }}) -> f32 {
    return {{ "(v.x + v.y) + (v.z + v.w)" if WIDTH == 4 else "v" }};
}

fn merge(a: Partial, b: Partial) -> Partial {
    let peak = max(a.peak, b.peak);
    return Partial(peak, a.sum * exp(a.peak - peak) + b.sum * exp(b.peak - peak));
}

@compute @workgroup_size(LANES * ROWS)
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(num_workgroups) groups: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let row = (group.y * groups.x + group.x) * ROWS + thread / LANES;
    let lane = thread % LANES;
    let vectors = params.cols / {{ WIDTH }}u;
    // A row past the last is empty, since its threads must still reach the barriers.
    let first = min(row, params.rows) * vectors + lane;
    let end = min(row + 1u, params.rows) * vectors;

    var mine = Partial(LOWEST, 0.0);
    {% if KEPT %}
    {% for step in range(KEPT) %}
    let i{{ step }} = first + {{ step }}u * LANES;
    var v{{ step }} = {{ vector }}(LOWEST);
    if i{{ step }} < end {
        v{{ step }} = load_x(i{{ step }});
    }
    {% endfor %}
    {% for step in range(KEPT) %}
    mine.peak = max(mine.peak, largest(v{{ step }}));
    {% endfor %}
    {% for step in range(KEPT) %}
    let e{{ step }} = exp(v{{ step }} - mine.peak);
    mine.sum += select(0.0, total(e{{ step }}), i{{ step }} < end);
    {% endfor %}
    {% else %}
    for (var i = first; i < end; i += LANES) {
        let v = load_x(i);
        let peak = max(mine.peak, largest(v));
        mine = Partial(peak, mine.sum * exp(mine.peak - peak) + total(exp(v - peak)));
    }
    {% endif %}

    partials[thread] = mine;
    for (var half = LANES / 2u; half > 0u; half /= 2u) {
        workgroupBarrier();
        if lane < half {
            partials[thread] = merge(partials[thread], partials[thread + half]);
        }
    }
    workgroupBarrier();
    let whole = partials[thread - lane];

    {% if KEPT %}
    let scale = exp(mine.peak - whole.peak) / whole.sum;
    {% for step in range(KEPT) %}
    if i{{ step }} < end {
        store_out(i{{ step }}, {{ "v" ~ step ~ " - whole.peak - log(whole.sum)" if LOG else "e" ~ step ~ " * scale" }});
    }
    {% endfor %}
    {% else %}
    let scale = 1.0 / whole.sum;
    for (var i = first; i < end; i += LANES) {
        store_out(i, {{ "load_x(i) - whole.peak - log(whole.sum)" if LOG else "exp(load_x(i) - whole.peak) * scale" }});
    }
    {% endif %}
}
