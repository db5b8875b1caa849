// Flash attention. For each BN keys, a workgroup multiplies its BM rows by them, turns the products
// into weights, and adds the weighted values to its sums, which fade whenever a row's highest score
// rises. No score leaves the workgroup. kernels.toml explains the parameters.
//
// A thread has TM neighbouring rows, which it keeps in fours. Of those it has TN keys and TD quads of
// the sums, each ACROSS apart, so that neighbouring threads use neighbouring slots.
{% set parted = false %}
{% include "tensors.wgsl" %}
{% set FOURS = TM // 4 %}
{% set DEPTH = min(BK, QUADS) %}
{# The values that are staged at once: the most that fit and that divide BN. #}
{% set VALUES = min(BN, pow(2, ceil_log(STAGED // (TD * ACROSS) + 1, 2) - 1)) %}

const THREADS = {{ THREADS }}u;
const ACROSS = {{ ACROSS }}u;
// Lines are of odd length, so that a column spreads over the banks.
const PITCH = {{ BK + 1 }}u;
alias Line = array<vec4f, {{ BM // 4 + 1 }}>;

// A few quads of each row and then of each key, or else some whole values.
var<workgroup> staged: array<vec4f, {{ STAGED }}>;
var<workgroup> weights: array<Line, {{ BN }}>;
// What the threads that share a row tell each other.
var<workgroup> exchanged: array<Line, ACROSS>;
var<workgroup> rows: array<Row, {{ BM }}>;

{# Shares `lines` lines of `width` quads out among the threads, and calls back for each quad. #}
{% macro each_quad(lines, width) %}
    for (var round = 0u; round < {{ ceil_div(lines * width, THREADS) }}u; round++) {
        let line = (thread + round * THREADS) / {{ width }}u;
        let column = (thread + round * THREADS) % {{ width }}u;
        if {{ "line < " ~ lines ~ "u" if lines * width % THREADS else "true" }} {
            {{ caller() }}
        }
    }
{% endmacro %}

{% macro add_values(is_guarded) %}
    for (var key = 0u; key < {{ VALUES }}u; key++) {
        {% for t in range(TD) %}
        let value{{ t }} = staged[key * {{ TD * ACROSS }}u + across + {{ t }}u * ACROSS];
        {% endfor %}
        {% for i in range(FOURS) %}
        let four{{ i }} = weights[done + key][down + {{ i }}u];
        {% for row in range(4) %}
        if {{ "!is_hidden(four" ~ i ~ "[" ~ row ~ "])" if is_guarded else "true" }} {
            {% for t in range(TD) %}
            sum{{ 4 * i + row }}_{{ t }} += four{{ i }}[{{ row }}] * value{{ t }};
            {% endfor %}
        }
        {% endfor %}
        {% endfor %}
    }
{% endmacro %}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(num_workgroups) groups: vec3u,
    @builtin(local_invocation_index) index: u32,
) {
    // The remainder changes nothing, but lets the compiler see that every slot is in bounds.
    let thread = index % THREADS;
    let tiles = (p.ROWS + {{ BM - 1 }}u) / {{ BM }}u;
    let tile = group.y * groups.x + group.x;
    let unit = tile / tiles;
    if unit >= p.BATCH * p.kv_heads {
        return;
    }
    // Under a causal mask the last rows take longest, so they start first.
    let first_row = (tiles - 1u - tile % tiles) * {{ BM }}u;
    let start = unit_start(unit);
    let first_end = row_of(unit, first_row).end;
    let end = row_of(unit, first_row + {{ BM - 1 }}u).end;
    {% call each_quad(BM, 1) %}
        rows[line] = row_of(unit, first_row + line);
    {% endcall %}
    workgroupBarrier();

    let across = thread % ACROSS;
    let down = thread / ACROSS * {{ FOURS }}u;
    {% for i in range(FOURS) %}
    var peak{{ i }} = vec4f(LOWEST);
    var total{{ i }} = vec4f();
    var earlier_total{{ i }} = vec4f();
    {% endfor %}
    {% for row in range(TM) %}{% for t in range(TD) %}
    var sum{{ row }}_{{ t }} = vec4f();
    {% endfor %}{% endfor %}

    for (var first = 0u; first < end; first += {{ BN }}u) {
        {% for i in range(FOURS) %}{% for j in range(TN) %}
        var products{{ i }}_{{ j }} = vec4f();
        {% endfor %}{% endfor %}
        for (var done = 0u; done < QUADS; done += {{ DEPTH }}u) {
            {% for name, lines, base in [("row", BM, 0), ("key", BN, BM)] %}
            {% call each_quad(lines, DEPTH) %}
                let at = min(done + column, QUADS - 1u);
                let quad = {{ "q_quad(rows[line].q, at)" if name == "row" else "key_quad(start, min(first + line, end - 1u), at)" }};
                staged[(line + {{ base }}u) * PITCH + column] = {{ "select(vec4f(), quad, done + column < QUADS)" if QUADS % DEPTH else "quad" }};
            {% endcall %}
            {% endfor %}
            workgroupBarrier();
            for (var column = 0u; column < {{ DEPTH }}u; column++) {
                {% for j in range(TN) %}
                let key{{ j }} = staged[(across + {{ BM + j * ACROSS }}u) * PITCH + column];
                {% endfor %}
                {% for i in range(FOURS) %}
                {
                    {% for row in range(4) %}
                    let row{{ row }} = staged[(4u * down + {{ 4 * i + row }}u) * PITCH + column];
                    {% endfor %}
                    {% for part in "xyzw" %}
                    let {{ part }} = vec4f(row0.{{ part }}, row1.{{ part }}, row2.{{ part }}, row3.{{ part }});
                    {% for j in range(TN) %}
                    products{{ i }}_{{ j }} += {{ part }} * key{{ j }}.{{ part }};
                    {% endfor %}
                    {% endfor %}
                }
                {% endfor %}
            }
            workgroupBarrier();
        }

        {% for i in range(FOURS) %}
        var highest{{ i }} = peak{{ i }};
        {% for row in range(4 * i, 4 * i + 4) %}
        let own{{ row }} = rows[4u * down + {{ row }}u];
        {% endfor %}
        {% for j in range(TN) %}
        {% for row in range(4) %}
        let score{{ 4 * i + row }}_{{ j }} = score(own{{ 4 * i + row }}, first + across + {{ j }}u * ACROSS, products{{ i }}_{{ j }}[{{ row }}]);
        {% endfor %}
        highest{{ i }} = max(highest{{ i }}, vec4f({% for row in range(4) %}score{{ 4 * i + row }}_{{ j }}.value, {% endfor %}));
        {% endfor %}
        exchanged[across][down + {{ i }}u] = highest{{ i }};
        {% endfor %}
        workgroupBarrier();
        {% for i in range(FOURS) %}
        {
            for (var other = 0u; other < ACROSS; other++) {
                highest{{ i }} = max(highest{{ i }}, exchanged[other][down + {{ i }}u]);
            }
            let fade = exp(peak{{ i }} - highest{{ i }});
            peak{{ i }} = highest{{ i }};
            total{{ i }} *= fade;
            earlier_total{{ i }} *= fade;
            // Weights are often nearly equal, and then round alike. So a total starts anew at times.
            if first % 4096u == 0u {
                earlier_total{{ i }} += total{{ i }};
                total{{ i }} = vec4f();
            }
            {% for row in range(4) %}{% for t in range(TD) %}
            sum{{ 4 * i + row }}_{{ t }} *= fade[{{ row }}];
            {% endfor %}{% endfor %}
            {% for j in range(TN) %}
            let four{{ j }} = vec4f({% for row in range(4) %}weight(score{{ 4 * i + row }}_{{ j }}, peak{{ i }}[{{ row }}]), {% endfor %});
            weights[across + {{ j }}u * ACROSS][down + {{ i }}u] = four{{ j }};
            total{{ i }} += select(four{{ j }}, vec4f(), vec4({% for row in range(4) %}is_hidden(four{{ j }}[{{ row }}]), {% endfor %}));
            {% endfor %}
        }
        {% endfor %}

        for (var done = 0u; done < {{ BN }}u; done += {{ VALUES }}u) {
            {% call each_quad(VALUES, TD * ACROSS) %}
                staged[line * {{ TD * ACROSS }}u + column] = value_quad(start, min(first + done + line, end - 1u), min(column, QUADS - 1u));
            {% endcall %}
            workgroupBarrier();
            {% if MASK == "none" %}
            if first + {{ BN }}u <= first_end {
                {{ add_values(false) }}
            } else
            {% endif %}
            {
                {{ add_values(true) }}
            }
            workgroupBarrier();
        }
    }

    {% for i in range(FOURS) %}
    exchanged[across][down + {{ i }}u] = earlier_total{{ i }} + total{{ i }};
    {% endfor %}
    workgroupBarrier();
    {% for i in range(FOURS) %}
    var whole{{ i }} = vec4f();
    for (var other = 0u; other < ACROSS; other++) {
        whole{{ i }} += exchanged[other][down + {{ i }}u];
    }
    {% endfor %}
    {% for row in range(TM) %}
    if first_row + 4u * down + {{ row }}u < p.ROWS {
        let row = rows[4u * down + {{ row }}u];
        {% for t in range(TD) %}
        if {{ "across + " ~ t * ACROSS ~ "u < QUADS" if (t + 1) * ACROSS > QUADS else "true" }} {
            store(row, across + {{ t }}u * ACROSS, sum{{ row }}_{{ t }}, whole{{ row // 4 }}[{{ row % 4 }}]);
        }
        {% endfor %}
    }
    {% endfor %}
}
