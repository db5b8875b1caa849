{# Declares a matrix of `lines` lines of K terms, and `fetch_NAME`, which gives four neighbours in
   memory from a line and a term on: four terms where it is stored `along_k`, or else four lines.

   A line past the end repeats the last, since its results are never stored. A term past the end is
   zero, and is asked for only where `ragged`. With `wide`, what runs along memory comes in fours.
   The four are of the matrix's own type, or f32 if that is bf16. #}
{% from "../elements.wgsl" import input, lane %}
{% macro operand(name, binding, lines, along_k, wide, ragged, type, batched) %}
{% set vector = lane(type, 4, moves=true) %}
{{ input(name, binding, type, 4 if wide else 1, moves=true) }}

fn fetch_{{ name }}(line: u32, term: u32) -> {{ vector }} {
    let base = {{ "item * " ~ lines ~ " * p.K" if batched else "0u" }};
    {% if along_k %}
    let start = base + min(line, {{ lines }} - 1u) * p.K;
    {% if wide %}
    let v = load_{{ name }}((start + {{ "min(term, p.K - 4u)" if ragged else "term" }}) / 4u);
    let inside = term < p.K;
    {% else %}
    let at = start + min(term + vec4u(0u, 1u, 2u, 3u), vec4u(p.K - 1u));
    let inside = term + vec4u(0u, 1u, 2u, 3u) < vec4u(p.K);
    {% endif %}
    {% else %}
    let start = base + {{ "min(term, p.K - 1u)" if ragged else "term" }} * {{ lines }};
    {% if wide %}
    let v = load_{{ name }}((start + min(line, {{ lines }} - 4u)) / 4u);
    {% else %}
    let at = start + min(line + vec4u(0u, 1u, 2u, 3u), vec4u({{ lines }} - 1u));
    {% endif %}
    let inside = term < p.K;
    {% endif %}
    {% if not wide %}
    let v = vec4({% for part in "xyzw" %}load_{{ name }}(at.{{ part }}), {% endfor %});
    {% endif %}
    return {{ "select(" ~ vector ~ "(), v, inside)" if ragged else "v" }};
}
{% endmacro %}
