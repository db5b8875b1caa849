// f16 on a GPU's matrix units, with sums in f32. A workgroup computes BM × BN of `c`, and each of its
// subgroups FM × FN fragments of 16 × 16. A step's terms are staged as they lie in memory.
enable wgpu_cooperative_matrix;
{% from "operand.wgsl" import operand %}
{% include "result.wgsl" %}
{% include "locate.wgsl" %}

{{ operand("a", 0, "p.M", A_ALONG, A_WIDE, RAGGED_K, T, BATCHED) }}
{{ operand("b", 1, "p.N", B_ALONG, B_WIDE, RAGGED_K, U, BATCHED) }}

{# A staged row has `quads` vectors, and two more so that the rows of a fragment spread over the banks. #}
{% set LEFT = { "name": "a", "first": "place.y", "along_k": A_ALONG, "quads": (BK if A_ALONG else BM) // 4, "rows": BM if A_ALONG else BK, "base": 0 } %}
{% set RIGHT = { "name": "b", "first": "place.x", "along_k": B_ALONG, "quads": (BK if B_ALONG else BN) // 4, "rows": BN if B_ALONG else BK, "base": A_SIZE } %}

var<workgroup> staged: array<vec4<f16>, {{ STAGES * (A_SIZE + B_SIZE) }}>;
// One fragment for each subgroup.
var<workgroup> results: array<vec4f, {{ 2 * THREADS }}>;

{# Calls back with the variable, the row and the quad of each vector that this thread stages. #}
{% macro pieces(X) %}
    {% for round in range(X.quads * X.rows // THREADS) %}
    {{ caller(X.name ~ "_held" ~ round, "(thread / " ~ X.quads ~ "u + " ~ (round * THREADS // X.quads) ~ "u)", "(thread % " ~ X.quads ~ "u)") }}
    {% endfor %}
{% endmacro %}

{% macro fetch(first, declare) %}
    {% for X in [LEFT, RIGHT] %}
    {% call(held, row, quad) pieces(X) %}
    {% set line, term = (row, quad ~ " * 4u") if X.along_k else (quad ~ " * 4u", row) %}
    {{ declare }} {{ held }} = fetch_{{ X.name }}({{ X.first }} + {{ line }}, {{ first }} + {{ term }});
    {% endcall %}
    {% endfor %}
{% endmacro %}

{# The distance in `staged` to this many lines and terms on. #}
{% macro distance(X, lines, terms) %}
    {{- lines * (X.quads + 2) + terms // 4 if X.along_k else terms * (X.quads + 2) + lines // 4 }}u
{%- endmacro %}

@compute @workgroup_size({{ THREADS }})
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(num_workgroups) groups: vec3u,
    @builtin(local_invocation_index) index: u32,
    @builtin(subgroup_size) subgroup_size: u32,
) {
    let place = locate(group.y * groups.x + group.x, vec2u({{ BN }}u, {{ BM }}u));
    // With subgroups of another size nothing is written, so its proof fails and it never serves.
    // naga lets no thread return before the products.
    let writes = place.z < p.BATCH && subgroup_size == 32u;
    item = min(place.z, p.BATCH - 1u);
    // The remainder changes nothing, but lets the compiler see that every slot is in bounds.
    let thread = index % {{ THREADS }}u;
    let down = thread / 32u / {{ BN // 16 // FN }}u;
    let across = thread / 32u % {{ BN // 16 // FN }}u;

    {% for i in range(FM) %}{% for j in range(FN) %}
    var sum{{ i }}_{{ j }}: coop_mat16x16<f32, C>;
    {% endfor %}{% endfor %}

    let steps = (p.K + {{ BK - 1 }}u) / {{ BK }}u;
    {{ fetch("0u", "var") }}
    for (var step = 0u; step < steps; step++) {
        let offset = step % {{ STAGES }}u * {{ A_SIZE + B_SIZE }}u;
        {% for X in [LEFT, RIGHT] %}
        {% call(held, row, quad) pieces(X) %}
        staged[offset + {{ X.base }}u + {{ row }} * {{ X.quads + 2 }}u + {{ quad }}] = {{ held }};
        {% endcall %}
        {% endfor %}
        workgroupBarrier();
        let next = min(step + 1u, steps - 1u) * {{ BK }}u;
        {{ fetch("next", "") }}

        let left = offset + down * {{ distance(LEFT, 16 * FM, 0) }};
        let right = offset + {{ A_SIZE }}u + across * {{ distance(RIGHT, 16 * FN, 0) }};
        {% for term in range(0, BK, 16) %}
        {
            {% for i in range(FM) %}
            let left{{ i }} = coopLoad{{ "T" if A_ALONG else "" }}<coop_mat16x16<f16, A>>(&staged[left + {{ distance(LEFT, 16 * i, term) }}], {{ LEFT.quads + 2 }}u);
            {% endfor %}
            {% for j in range(FN) %}
            let right{{ j }} = coopLoad{{ "" if B_ALONG else "T" }}<coop_mat16x16<f16, B>>(&staged[right + {{ distance(RIGHT, 16 * j, term) }}], {{ RIGHT.quads + 2 }}u);
            {% for i in range(FM) %}
            sum{{ i }}_{{ j }} = coopMultiplyAdd(left{{ i }}, right{{ j }}, sum{{ i }}_{{ j }});
            {% endfor %}
            {% endfor %}
        }
        {% endfor %}
        {% if STAGES == 1 %}
        workgroupBarrier();
        {% endif %}
    }

    let own = thread / 32u * 64u;
    {% for i in range(FM) %}{% for j in range(FN) %}
    {
        let fragment = sum{{ i }}_{{ j }};
        let slot = &results[own];
        workgroupBarrier();
        coopStoreT(fragment, slot, 4u);
        workgroupBarrier();
        if writes {
            {% for half in range(2) %}
            store(
                place.y + (down * {{ FM }}u + {{ i }}u) * 16u + thread % 32u / 4u + {{ 8 * half }}u,
                place.x + (across * {{ FN }}u + {{ j }}u) * 16u + thread % 4u * 4u,
                results[own + thread % 32u + {{ 32 * half }}u],
            );
            {% endfor %}
        }
    }
    {% endfor %}{% endfor %}
}
