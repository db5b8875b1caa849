// `main` reduces each part of each row. Where a row has several, `join` then reduces those.
{% from "../combine.wgsl" import combine %}
{% from "../elements.wgsl" import enable, input, lane, output %}
{% set NUMBER, RESULT = lane(T), "u32" if KIND == "argmax" else T %}
{% set IS_FLOAT_SUM = NUMBER == "f32" and KIND not in ["max", "argmax", "correlation"] %}
{% set SECOND = "y" if KIND in ["dot", "correlation", "mse", "mae"] else "x" %}
{{ enable([T]) }}

struct Params { LINES: u32, LENGTH: u32, PARTS: u32 }

alias Number = {{ NUMBER }};
alias Pair = {{ "vec4u" if T == "i64" else "vec2<Number>" }};
alias Result = {{ lane(RESULT) }};
alias Vector = {{ lane(T, WIDTH) }};

const LANES = {{ LANES }}u;
const TEAMS = {{ TEAMS }}u;

{{ input("x", 0, T, WIDTH) }}
{{ input("y", 1, T, WIDTH) }}
{{ output("out", 2, RESULT) }}
@group(0) @binding(3) var<storage, read_write> parts: array<Packed>;
@group(0) @binding(4) var<uniform> p: Params;

var<workgroup> slots: array<State, LANES * TEAMS>;

{% include "states.wgsl" %}

fn pair(a: Vector, b: Vector, part: u32) -> Pair {
    return Pair({{ "a[part], b[part]" if WIDTH == 4 else "a, b" }});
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
    let origin = pair(load_x(start), load_{{ SECOND }}(start), 0u);

    var state = State();
    for (var next = first + lane; next < end; next += 4u * LANES) {
        {% for turn in range(4) %}
        let at{{ turn }} = next + {{ turn * LANES }}u;
        let a{{ turn }} = load_x(start + min(at{{ turn }}, end - 1u));
        let b{{ turn }} = load_{{ SECOND }}(start + min(at{{ turn }}, end - 1u));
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
            store_out(row, result(state, row));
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
        store_out(row, result(state, row));
    }
}
