// `main` reduces each part of each row. Where a row has several, `join` then reduces those.
{% from "../combine.wgsl" import combine %}
{% set NUMBER = "f32" if T == "f16" else T %}
{% set IS_FLOAT_SUM = NUMBER == "f32" and KIND not in ["max", "argmax", "correlation"] %}
{% set SECOND = "y" if KIND in ["dot", "correlation", "mse", "mae"] else "x" %}
{% if T == "f16" %} enable f16; {% endif %}

struct Params { LINES: u32, LENGTH: u32, PARTS: u32 }

alias Number = {{ NUMBER }};
alias Result = {{ "u32" if KIND == "argmax" else T }};
alias Vector = {{ "vec4<" ~ T ~ ">" if WIDTH == 4 else T }};

const LANES = {{ LANES }}u;
const TEAMS = {{ TEAMS }}u;

@group(0) @binding(0) var<storage, read> x: array<Vector>;
@group(0) @binding(1) var<storage, read> y: array<Vector>;
@group(0) @binding(2) var<storage, read_write> out: array<Result>;
@group(0) @binding(3) var<storage, read_write> parts: array<Packed>;
@group(0) @binding(4) var<uniform> p: Params;

var<workgroup> slots: array<State, LANES * TEAMS>;

{% include "states.wgsl" %}

fn pair(a: Vector, b: Vector, part: u32) -> vec2<Number> {
    return vec2<Number>({{ "vec2(a[part], b[part])" if WIDTH == 4 else "vec2(a, b)" }});
}

@compute @workgroup_size(LANES * TEAMS)
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(num_workgroups) groups: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let team = (group.y * groups.x + group.x) * TEAMS + thread / LANES;
    let lane = thread % LANES;
    let row = team / p.PARTS;
    let vectors = p.LENGTH / {{ WIDTH }}u;
    let start = min(row, p.LINES - 1u) * vectors;
    let first = team % p.PARTS * {{ LANES * DEPTH }}u;
    let end = min(first + {{ LANES * DEPTH }}u, vectors);
    let origin = pair(x[start], {{ SECOND }}[start], 0u);

    var state = State();
    for (var next = first + lane; next < end; next += 4u * LANES) {
        {% for turn in range(4) %}
        let at{{ turn }} = next + {{ turn * LANES }}u;
        let a{{ turn }} = x[start + min(at{{ turn }}, end - 1u)];
        let b{{ turn }} = {{ SECOND }}[start + min(at{{ turn }}, end - 1u)];
        {% endfor %}
        var some = State();
        {% if IS_FLOAT_SUM %}
        // Nearly always, a plain sum will do.
        some.unit = ONE;
        {% for turn in range(4) %}
        if at{{ turn }} < end {
            {% for part in range(WIDTH) %}
            some.sum += term(pair(a{{ turn }}, b{{ turn }}, {{ part }}u));
            {% endfor %}
        }
        {% endfor %}
        if is_moderate(some.sum) {
            state = merge(state, some);
            continue;
        }
        some = State();
        {% endif %}
        {% for turn in range(4) %}
        if at{{ turn }} < end {
            {% for part in range(WIDTH) %}
            some = merge(some, single(pair(a{{ turn }}, b{{ turn }}, {{ part }}u), origin, at{{ turn }} * {{ WIDTH }}u + {{ part }}u));
            {% endfor %}
        }
        {% endfor %}
        state = merge(state, some);
    }
    {{ combine("state", "merge", "slots", LANES) }}

    if lane == 0u && row < p.LINES {
        if p.PARTS == 1u {
            out[row] = result(state, row);
        } else {
            parts[team] = pack(state);
        }
    }
}

@compute @workgroup_size(LANES * TEAMS)
fn join(
    @builtin(workgroup_id) group: vec3u,
    @builtin(num_workgroups) groups: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let row = (group.y * groups.x + group.x) * TEAMS + thread / LANES;
    let lane = thread % LANES;
    var state = State();
    for (var part = lane; part < p.PARTS; part += LANES) {
        state = merge(state, unpack(parts[min(row, p.LINES - 1u) * p.PARTS + part]));
    }
    {{ combine("state", "merge", "slots", LANES) }}
    if lane == 0u && row < p.LINES {
        out[row] = result(state, row);
    }
}
