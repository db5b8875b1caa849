// A register-tiled product of M × K by K × N. Each step's terms are fetched into registers while the
// step before is being multiplied, and are then staged in workgroup memory. tiles.toml explains the
// parameters.
//
// The file that includes this gives `fetch_a` and `fetch_b` (see operand.wgsl), `store`, `item`, the
// uniform `p`, the types `Terms` and `Sums`, and `product`. Both operands are handled alike, as lines
// (rows of `a`, columns of `b`) of K terms. In `staged`, a vec4 holds one term of four neighbouring
// lines: a quad.

{% set A = { "name": "a", "first": "first_row", "quads": BM // 4, "along_k": A_ALONG, "base": 0 } %}
{% set B = { "name": "b", "first": "first_col", "quads": BN // 4, "along_k": B_ALONG, "base": BM // 4 } %}
{% set DOWN, ACROSS = BM // TM, BN // TN %}
{% set TERMS = BK // SLICES %}

{% include "locate.wgsl" %}

// Four terms of each quad of both operands. The gap spreads a turned block over the banks.
struct Four {
    terms: array<array<Terms, {{ QUADS }}>, 4>,
    gap: array<Terms, {{ GAP }}>,
}

// Nested, so that a step's reads share a few bounds checks. In a flat array each has its own, which
// costs a seventh of the speed.
var<workgroup> staged: array<Four, {{ FOURS }}>;

{# A quad's place for one of this thread's terms of the step. #}
{% macro own(term, quad) %}
    {% if TERMS < 4 %}
    staged[stage + slice * {{ TERMS }}u / 4u].terms[slice * {{ TERMS }}u % 4u + {{ term }}u][{{ quad }}]
    {% else %}
    staged[stage + {{ "slice" if SLICES > 1 else "0u" }} * {{ TERMS // 4 }}u + {{ term // 4 }}u].terms[{{ term % 4 }}][{{ quad }}]
    {% endif %}
{% endmacro %}

{# Where a thread leaves a line of its sums for the other slices. #}
{% macro left_by(thread, line) %}
    staged[({{ thread }}) / {{ QUADS }}u].terms[{{ line }}][({{ thread }}) % {{ QUADS }}u]
{% endmacro %}

{% if GROUPS %}
@group(1) @binding(0) var<storage, read_write> parts: array<Sums>;

// Keeps the sums over one part of K.
fn keep(part: u32, row: u32, col: u32, sums: Sums) {
    if row < p.M && col < p.N {
        parts[((part * p.BATCH + item) * p.M + row) * ((p.N + 3u) / 4u) + col / 4u] = sums;
    }
}

@compute @workgroup_size(64)
fn join(@builtin(global_invocation_id) id: vec3u) {
    let quads = (p.N + 3u) / 4u;
    let all = p.BATCH * p.M * quads;
    if id.x < all {
        var sums = Sums();
        for (var part = 0u; part < p.SPLIT; part++) {
            sums += parts[part * all + id.x];
        }
        item = id.x / quads / p.M;
        store(id.x / quads % p.M, id.x % quads * 4u, sums);
    }
}
{% endif %}
{% set STORE = "keep(part, " if GROUPS else "store(" %}

{# Shares an operand's step out among the threads, and calls back with each piece's variable, quad
   and term. A piece is one vec4; where memory runs along k, it is a 4 × 4 block to be turned. #}
{% macro pieces(X) %}
    {% set count = X.quads * (BK // 4 if X.along_k else BK) %}
    {% for round in range(ceil_div(count, THREADS)) %}
    {% set piece = "(thread + " ~ round * THREADS ~ "u)" %}
    if {{ piece ~ " < " ~ count ~ "u" if count < THREADS else "true" }} {
        {% if X.along_k %}
        let quad = {{ piece }} / {{ BK // 4 }}u;
        let term = {{ piece }} % {{ BK // 4 }}u * 4u;
        {% else %}
        let quad = {{ piece }} % {{ X.quads }}u;
        let term = {{ piece }} / {{ X.quads }}u;
        {% endif %}
        {{ caller(X.name ~ "_held" ~ round) }}
    }
    {% endfor %}
{% endmacro %}

{% macro fetch(first_term) %}
    {% for X in [A, B] %}
    {% call(held) pieces(X) %}
        {% for line in range(4 if X.along_k else 1) %}
        {{ held }}_{{ line }} = Terms(fetch_{{ X.name }}({{ X.first }} + quad * 4u + {{ line }}u, {{ first_term }} + term));
        {% endfor %}
    {% endcall %}
    {% endfor %}
{% endmacro %}

{% macro stage() %}
    {% for X in [A, B] %}
    {% call(held) pieces(X) %}
        let four = &staged[stage + term / 4u];
        {% if X.along_k %}
        {% for part in "xyzw" %}
        four.terms[{{ loop.index0 }}][{{ X.base }}u + quad] = Terms({% for line in range(4) %}{{ held }}_{{ line }}.{{ part }}, {% endfor %});
        {% endfor %}
        {% else %}
        four.terms[term % 4u][{{ X.base }}u + quad] = {{ held }}_0;
        {% endif %}
    {% endcall %}
    {% endfor %}
{% endmacro %}

@compute @workgroup_size({{ THREADS }})
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(num_workgroups) groups: vec3u,
    @builtin(local_invocation_index) index: u32,
) {
    // The remainder changes nothing, but lets the compiler see that every slot is in bounds.
    let thread = index % {{ THREADS }}u;

    let place = locate(group.y * groups.x + group.x, vec2u({{ BN }}u, {{ BM }}u));
    let first_col = place.x;
    let first_row = place.y;
    let part = place.z / p.BATCH;
    if part >= p.SPLIT {
        return;
    }
    item = place.z % p.BATCH;

    // A thread's quads lie a workgroup's width apart, so that neighbours read neighbouring slots. A
    // warp is at most eight threads across, so that it reads few different ones.
    {% set WARP = min(ACROSS, 8) %}
    let across = thread % {{ WARP }}u + thread / {{ WARP * DOWN }}u % {{ ACROSS // WARP }}u * {{ WARP }}u;
    let down = thread / {{ WARP }}u % {{ DOWN }}u;
    let slice = thread / {{ ACROSS * DOWN }}u;

    {% for i in range(TM) %}{% for j in range(TN // 4) %}
    var sum{{ i }}_{{ j }} = Sums();
    {% endfor %}{% endfor %}
    {% for X in [A, B] %}
    {% for round in range(ceil_div(X.quads * (BK // 4 if X.along_k else BK), THREADS)) %}
    {% for line in range(4 if X.along_k else 1) %}
    var {{ X.name }}_held{{ round }}_{{ line }} = Terms();
    {% endfor %}
    {% endfor %}
    {% endfor %}

    let all_steps = (p.K + {{ BK - 1 }}u) / {{ BK }}u;
    let share = (all_steps + p.SPLIT - 1u) / p.SPLIT;
    let steps = min(all_steps, (part + 1u) * share);
    if part * share < steps {
        {{ fetch("part * share * " ~ BK ~ "u") }}
    }
    for (var step = part * share; step < steps; step++) {
        let stage = step % {{ STAGES }}u * {{ BK // 4 }}u;
        {{ stage() }}
        workgroupBarrier();
        // The last step fetches its own terms again, which is cheaper than a branch.
        let next = min(step + 1u, steps - 1u) * {{ BK }}u;
        {{ fetch("next") }}

        {% for term in range(TERMS) %}
        {
            {% for i in range(TM // 4) %}
            let left{{ i }} = {{ own(term, "down + " ~ i * DOWN ~ "u") }};
            {% endfor %}
            {% for j in range(TN // 4) %}
            let right{{ j }} = {{ own(term, "across + " ~ (B.base + j * ACROSS) ~ "u") }};
            {% endfor %}
            {% for i in range(TM) %}{% for j in range(TN // 4) %}
            sum{{ i }}_{{ j }} += {{ product("left" ~ (i // 4) ~ "[" ~ (i % 4) ~ "]", "right" ~ j) }};
            {% endfor %}{% endfor %}
        }
        {% endfor %}
        {% if STAGES == 1 %}
        workgroupBarrier();
        {% endif %}
    }

    {% for i in range(TM // 4) %}{% for j in range(TN // 4) %}
    {
        let row = first_row + (down + {{ i * DOWN }}u) * 4u;
        let col = first_col + (across + {{ j * ACROSS }}u) * 4u;
        {% if SLICES == 1 %}
        {% for line in range(4) %}
        {{ STORE }}row + {{ line }}u, col, sum{{ 4 * i + line }}_{{ j }});
        {% endfor %}
        {% else %}
        // The slices' sums meet in workgroup memory, and up to four slices each add up a row.
        workgroupBarrier();
        {% for line in range(4) %}
        {{ left_by("thread", line) }} = sum{{ 4 * i + line }}_{{ j }};
        {% endfor %}
        workgroupBarrier();
        {% for round in range(ceil_div(4, SLICES)) %}
        if slice < 4u {
            let line = slice + {{ round * SLICES }}u;
            let first = thread % {{ ACROSS * DOWN }}u;
            var sum = vec4f();
            {% for other in range(SLICES) %}
            sum += {{ left_by("first + " ~ other * ACROSS * DOWN ~ "u", "line") }};
            {% endfor %}
            {{ STORE }}row + line, col, sum);
        }
        {% endfor %}
        {% endif %}
    }
    {% endfor %}{% endfor %}
}
