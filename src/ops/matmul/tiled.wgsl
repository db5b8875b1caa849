// A register-tiled product. Each step's terms are fetched into registers while the step before is
// being multiplied, and are then staged in workgroup memory. kernels.toml explains the parameters.
//
// Both operands are handled alike, as lines (rows of `a`, columns of `b`) of k terms. In `staged`,
// a vec4 holds one term of four neighbouring lines: a quad.

{% set A = { "name": "a", "lines": "p.m", "first": "first_row", "quads": BM // 4, "along_k": not A_T, "wide": A_WIDE, "base": 0 } %}
{% set A_SIZE = BK * BM // 4 + PAD * (BK // 4) %}
{% set B = { "name": "b", "lines": "p.n", "first": "first_col", "quads": BN // 4, "along_k": B_T, "wide": B_WIDE, "base": A_SIZE } %}
{% set STAGE_SIZE = A_SIZE + BK * BN // 4 + PAD * (BK // 4) %}
{% set DOWN, ACROSS = BM // TM, BN // TN %}
{% set TERMS = BK // SLICES %}

struct Params { m: u32, n: u32, k: u32 }

@group(0) @binding(0) var<storage, read> a: array<{{ "vec4f" if A_WIDE else "f32" }}>;
@group(0) @binding(1) var<storage, read> b: array<{{ "vec4f" if B_WIDE else "f32" }}>;
@group(0) @binding(2) var<storage, read_write> c: array<{{ "vec4f" if C_WIDE else "f32" }}>;
@group(0) @binding(3) var<uniform> p: Params;

var<workgroup> staged: array<vec4f, {{ SHARED_BYTES // 16 }}>;

{% for X in [A, B] %}
// Four neighbours in memory, from this line and term on. A line past the end repeats the last,
// since its results are never stored. A term past the end is zero.
fn fetch_{{ X.name }}(line: u32, term: u32) -> vec4f {
    {% if X.along_k %}
    let start = min(line, {{ X.lines }} - 1u) * p.k;
    {% if X.wide %}
    let v = {{ X.name }}[(start + {{ "min(term, p.k - 4u)" if RAGGED_K else "term" }}) / 4u];
    {% else %}
    let at = start + min(term + vec4u(0u, 1u, 2u, 3u), vec4u(p.k - 1u));
    {% endif %}
    let inside = term + vec4u(0u, 1u, 2u, 3u) < vec4u(p.k);
    {% else %}
    let start = {{ "min(term, p.k - 1u)" if RAGGED_K else "term" }} * {{ X.lines }};
    {% if X.wide %}
    let v = {{ X.name }}[(start + min(line, {{ X.lines }} - 4u)) / 4u];
    {% else %}
    let at = start + min(line + vec4u(0u, 1u, 2u, 3u), vec4u({{ X.lines }} - 1u));
    {% endif %}
    let inside = term < p.k;
    {% endif %}
    {% if not X.wide %}
    let v = vec4f({{ X.name }}[at.x], {{ X.name }}[at.y], {{ X.name }}[at.z], {{ X.name }}[at.w]);
    {% endif %}
    return {{ "select(vec4f(), v, inside)" if RAGGED_K else "v" }};
}

// Every fourth term starts a little later, so that staging a turned block spreads over the banks.
fn slot_{{ X.name }}(term: u32, quad: u32) -> u32 {
    return {{ X.base }}u + term * {{ X.quads }}u + term / 4u * {{ PAD }}u + quad;
}
{% endfor %}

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
        {{ held }}_{{ line }} = fetch_{{ X.name }}({{ X.first }} + quad * 4u + {{ line }}u, {{ first_term }} + term);
        {% endfor %}
    {% endcall %}
    {% endfor %}
{% endmacro %}

{% macro stage(offset) %}
    {% for X in [A, B] %}
    {% call(held) pieces(X) %}
        let slot = {{ offset }} + slot_{{ X.name }}(term, quad);
        {% if X.along_k %}
        {% for part in "xyzw" %}
        staged[slot + {{ loop.index0 * X.quads }}u] = vec4f({% for line in range(4) %}{{ held }}_{{ line }}.{{ part }}, {% endfor %});
        {% endfor %}
        {% else %}
        staged[slot] = {{ held }}_0;
        {% endif %}
    {% endcall %}
    {% endfor %}
{% endmacro %}

fn store(row: u32, col: u32, v: vec4f) {
    if row < p.m && col < p.n {
        {% if C_WIDE %}
        c[(row * p.n + col) / 4u] = v;
        {% else %}
        {% for part in "xyzw" %}
        if col + {{ loop.index0 }}u < p.n {
            c[row * p.n + col + {{ loop.index0 }}u] = v.{{ part }};
        }
        {% endfor %}
        {% endif %}
    }
}

@compute @workgroup_size({{ THREADS }})
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(num_workgroups) groups: vec3u,
    @builtin(local_invocation_index) index: u32,
) {
    // The remainder changes nothing, but lets the compiler see that every slot is in bounds.
    let thread = index % {{ THREADS }}u;

    // Tiles are walked in strips of eight rows, so that those running together share cached lines.
    let tile = group.y * groups.x + group.x;
    let tiles = vec2u(p.n + {{ BN - 1 }}u, p.m + {{ BM - 1 }}u) / vec2u({{ BN }}u, {{ BM }}u);
    if tile >= tiles.x * tiles.y {
        return;
    }
    let strip = tile / (8u * tiles.x) * 8u;
    let height = min(8u, tiles.y - strip);
    let first_row = (strip + (tile - strip * tiles.x) % height) * {{ BM }}u;
    let first_col = (tile - strip * tiles.x) / height * {{ BN }}u;

    // A thread's quads lie a workgroup's width apart, so that neighbours read neighbouring slots.
    let across = thread % {{ ACROSS }}u;
    let down = thread / {{ ACROSS }}u % {{ DOWN }}u;
    let slice = thread / {{ ACROSS * DOWN }}u;

    {% for i in range(TM) %}{% for j in range(TN // 4) %}
    var sum{{ i }}_{{ j }} = vec4f();
    {% endfor %}{% endfor %}
    {% for X in [A, B] %}
    {% for round in range(ceil_div(X.quads * (BK // 4 if X.along_k else BK), THREADS)) %}
    {% for line in range(4 if X.along_k else 1) %}
    var {{ X.name }}_held{{ round }}_{{ line }} = vec4f();
    {% endfor %}
    {% endfor %}
    {% endfor %}

    let steps = (p.k + {{ BK - 1 }}u) / {{ BK }}u;
    if steps > 0u {
        {{ fetch("0u") }}
    }
    for (var step = 0u; step < steps; step++) {
        let offset = step % {{ STAGES }}u * {{ STAGE_SIZE }}u;
        {{ stage("offset") }}
        workgroupBarrier();
        // The last step fetches its own terms again, which is cheaper than a branch.
        let next = min(step + 1u, steps - 1u) * {{ BK }}u;
        {{ fetch("next") }}

        let left = offset + slot_a(slice * {{ TERMS }}u, down);
        let right = offset + slot_b(slice * {{ TERMS }}u, across);
        {% for term in range(TERMS) %}
        {
            {% for i in range(TM // 4) %}
            let left{{ i }} = staged[left + {{ term * A.quads + term // 4 * PAD + i * DOWN }}u];
            {% endfor %}
            {% for j in range(TN // 4) %}
            let right{{ j }} = staged[right + {{ term * B.quads + term // 4 * PAD + j * ACROSS }}u];
            {% endfor %}
            {% for i in range(TM) %}{% for j in range(TN // 4) %}
            sum{{ i }}_{{ j }} += left{{ i // 4 }}[{{ i % 4 }}] * right{{ j }};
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
        store(row + {{ line }}u, col, sum{{ 4 * i + line }}_{{ j }});
        {% endfor %}
        {% else %}
        // The slices' sums meet in workgroup memory, and up to four slices each add up a row.
        workgroupBarrier();
        {% for line in range(4) %}
        staged[{{ line * THREADS }}u + thread] = sum{{ 4 * i + line }}_{{ j }};
        {% endfor %}
        workgroupBarrier();
        {% for round in range(ceil_div(4, SLICES)) %}
        if slice < 4u {
            let line = slice + {{ round * SLICES }}u;
            let first = line * {{ THREADS }}u + thread % {{ ACROSS * DOWN }}u;
            var sum = vec4f();
            {% for other in range(SLICES) %}
            sum += staged[first + {{ other * ACROSS * DOWN }}u];
            {% endfor %}
            store(row + line, col, sum);
        }
        {% endfor %}
        {% endif %}
    }
    {% endfor %}{% endfor %}
}
