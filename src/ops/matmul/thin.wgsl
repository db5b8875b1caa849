// For a result with few rows or few columns, where the time goes into reading the long operand once.
// A team of LANES threads shares the terms of one of its lines, or of four where those lie together.
{% from "operand.wgsl" import operand %}
{% from "../combine.wgsl" import combine %}
{% set LONG, SHORT = ("a", "b") if TALL else ("b", "a") %}
{% set SHORT_ALONG = B_ALONG if TALL else A_ALONG %}
{% include "result.wgsl" %}

alias Sum = {{ "f32" if LONG_ALONG else "vec4f" }};

{{ operand("a", 0, "p.M", A_ALONG, A_WIDE, true, T, BATCHED) }}
{{ operand("b", 1, "p.N", B_ALONG, B_WIDE, true, U, BATCHED) }}

var<workgroup> slots: array<Sum, {{ LANES * TEAMS }}>;

fn plus(a: Sum, b: Sum) -> Sum {
    return a + b;
}

{# Four lines by four terms, with a column for each term. #}
{% macro square(name, line) %}
mat4x4f({% for at in range(4) %}vec4f(fetch_{{ name }}({{ line }}, term + {{ at }}u)), {% endfor %})
{% endmacro %}

@compute @workgroup_size({{ LANES * TEAMS }})
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(num_workgroups) groups: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    {% set SPAN = TEAMS * (1 if LONG_ALONG else 4) %}
    let spans = ({{ "p.M" if TALL else "p.N" }} + {{ SPAN - 1 }}u) / {{ SPAN }}u;
    let index = group.y * groups.x + group.x;
    item = index / spans;
    if item >= p.BATCH {
        return;
    }
    // Neighbouring threads read neighbouring memory.
    {% if LONG_ALONG %}
    let lane = thread % {{ LANES }}u;
    let line = index % spans * {{ SPAN }}u + thread / {{ LANES }}u;
    {% else %}
    let lane = thread / {{ TEAMS }}u;
    let line = index % spans * {{ SPAN }}u + thread % {{ TEAMS }}u * 4u;
    {% endif %}

    {% for other in range(COUNT) %}
    var sum{{ other }} = Sum();
    {% endfor %}
    for (var first = lane * 4u; first < p.K; first += {{ 4 * LANES * UNROLL }}u) {
        {% for turn in range(UNROLL) %}
        {
            let term = first + {{ 4 * LANES * turn }}u;
            let own = {{ "vec4f(fetch_" ~ LONG ~ "(line, term))" if LONG_ALONG else square(LONG, "line") }};
            {% for other in range(COUNT) %}
            {% if SHORT_ALONG %}
            let terms{{ other }} = vec4f(fetch_{{ SHORT }}({{ other }}u, term));
            {% else %}
            {% if other % 4 == 0 %}
            let quad{{ other // 4 }} = transpose({{ square(SHORT, other ~ "u") }});
            {% endif %}
            let terms{{ other }} = quad{{ other // 4 }}[{{ other % 4 }}];
            {% endif %}
            sum{{ other }} += {{ "dot(own, terms" ~ other ~ ")" if LONG_ALONG else "own * terms" ~ other }};
            {% endfor %}
        }
        {% endfor %}
    }

    {% for other in range(COUNT) %}
    {{ combine("sum" ~ other, "plus", "slots", LANES, 1 if LONG_ALONG else TEAMS) }}
    if lane == 0u {
        {% for at in range(1 if LONG_ALONG else 4) %}
        {% set here, there = "line + " ~ at ~ "u", other ~ "u" %}
        store_one({{ here ~ ", " ~ there if TALL else there ~ ", " ~ here }}, sum{{ other }}{{ "" if LONG_ALONG else "[" ~ at ~ "]" }});
        {% endfor %}
    }
    {% endfor %}
}
