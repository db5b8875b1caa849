// `add_up` finds the total of each part of a row. `main` starts from the totals before its part, and
// scans it a step at a time. Nothing is ever subtracted, so an infinity affects only later elements.
{% from "../combine.wgsl" import combine %}
{% from "../elements.wgsl" import enable, input, lane, output %}
{{ enable([T]) }}

struct Params { rows: u32, cols: u32, PARTS: u32, STEPS: u32 }

alias Sum = {{ lane(T) }};
alias Bits = {{ "vec2u" if T == "i64" else "u32" }};

const LANES = {{ LANES }}u;
const TEAMS = {{ TEAMS }}u;

{{ input("x", 0, T, WIDTH) }}
{{ output("out", 1, T, WIDTH) }}
@group(0) @binding(2) var<storage, read_write> totals: array<Bits>;
@group(0) @binding(3) var<uniform> p: Params;

var<workgroup> slots: array<Sum, LANES * TEAMS>;

fn plus(a: Sum, b: Sum) -> Sum {
    return a + b{{ " + vec2u(0u, u32(a.x + b.x < a.x))" if T == "i64" else "" }};
}

{# Finds the team's row and part. A team past the last has no columns, and still reaches the barriers. #}
{% macro locate() %}
    let team = (group.y * groups.x + group.x) * TEAMS + thread / LANES;
    let lane = thread % LANES;
    let part = team % p.PARTS;
    let start = team / p.PARTS * p.cols;
    let cols = select(0u, p.cols, team < p.rows * p.PARTS);
{% endmacro %}

{# Reads this thread's elements of a step, and leaves their running sums in `sum0` and so on. #}
{% macro running_sums() %}
    let first = ((part * p.STEPS + step) * LANES + lane) * {{ DEPTH }}u;
    {% for at in range(0, DEPTH, WIDTH) %}
    var read{{ at }} = {{ lane(T, WIDTH) }}();
    if first + {{ at }}u < cols {
        read{{ at }} = load_x((start + first + {{ at }}u) / {{ WIDTH }}u);
    }
    {% endfor %}
    {% for at in range(DEPTH) %}
    {% set element = "read" ~ (at - at % WIDTH) ~ ("[" ~ at % 4 ~ "]" if WIDTH == 4 else "") %}
    let sum{{ at }} = {{ "plus(sum" ~ (at - 1) ~ ", " ~ element ~ ")" if at else element }};
    {% endfor %}
{% endmacro %}

@compute @workgroup_size(LANES * TEAMS)
fn add_up(
    @builtin(workgroup_id) group: vec3u,
    @builtin(num_workgroups) groups: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    {{ locate() }}
    var total = Sum();
    for (var step = 0u; step < p.STEPS; step++) {
        {{ running_sums() }}
        total = plus(total, sum{{ DEPTH - 1 }});
    }
    {{ combine("total", "plus", "slots", LANES) }}
    if lane == 0u && cols > 0u {
        totals[team] = bitcast<Bits>(total);
    }
}

@compute @workgroup_size(LANES * TEAMS)
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(num_workgroups) groups: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    {{ locate() }}
    var carry = Sum();
    for (var earlier = lane; earlier < select(0u, part, cols > 0u); earlier += LANES) {
        carry = plus(carry, bitcast<Sum>(totals[team - part + earlier]));
    }
    {{ combine("carry", "plus", "slots", LANES) }}

    for (var step = 0u; step < p.STEPS; step++) {
        {{ running_sums() }}
        // After each level, this covers four times as many lanes up to the thread's own.
        var through = sum{{ DEPTH - 1 }};
        {% for level in range(ceil_log(LANES, 4) + 1) %}
        workgroupBarrier();
        slots[thread] = through;
        workgroupBarrier();
        {% for back in range(pow(4, level), min(LANES, pow(4, level + 1)), pow(4, level)) %}
        through = plus(through, select(Sum(), slots[max(thread, {{ back }}u) - {{ back }}u], lane >= {{ back }}u));
        {% endfor %}
        {% endfor %}
        let before = select(Sum(), slots[max(thread, 1u) - 1u], lane > 0u);
        {% for at in range(0, DEPTH, WIDTH) %}
        if first + {{ at }}u < cols {
            let sums = {{ lane(T, WIDTH) }}({% for each in range(at, at + WIDTH) %}plus(carry, plus(before, sum{{ each }})), {% endfor %});
            store_out((start + first + {{ at }}u) / {{ WIDTH }}u, sums);
        }
        {% endfor %}
        carry = plus(carry, slots[thread - lane + LANES - 1u]);
    }
}
