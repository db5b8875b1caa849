// A workgroup takes SHARE rows of a unit, THREADS keys at a time, and each thread scores a key. Then
// the threads, as COLUMNS by SLICES, add up the values, and fade their sums whenever the highest score
// rises. Unless GROUPS is 0, a workgroup takes only a part of the keys, and `join` merges the parts.
{% from "../combine.wgsl" import combine %}
{% set SLICES = THREADS // COLUMNS %}
{% set parted = GROUPS > 0 %}
{% include "tensors.wgsl" %}

// A number for each row.
alias Each = {{ "vec" ~ SHARE ~ "f" if SHARE > 1 else "f32" }};
{% macro of(name, row) %}{{ name ~ "[" ~ row ~ "]" if SHARE > 1 else name }}{% endmacro %}

const THREADS = {{ THREADS }}u;

var<workgroup> queries: array<array<vec4f, QUADS>, {{ SHARE }}>;
// First the shares of each key's product, then its weight.
var<workgroup> weights: array<Each, {{ THREADS * LANES }}>;
var<workgroup> numbers: array<Each, THREADS>;
var<workgroup> vectors: array<vec4f, THREADS>;

fn plus(a: Each, b: Each) -> Each { return a + b; }
fn plus_vector(a: vec4f, b: vec4f) -> vec4f { return a + b; }

{% if parted %}
// For each row and part: its sums, then its highest score and its total weight.
@group(1) @binding(0) var<storage, read_write> partials: array<vec4f>;

fn partial(row: u32, part: u32) -> u32 {
    return (row * p.parts + part) * (QUADS + 1u);
}
{% endif %}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(num_workgroups) groups: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let tiles = (p.ROWS + {{ SHARE - 1 }}u) / {{ SHARE }}u;
    let tile = {{ "group.x" if parted else "group.y * groups.x + group.x" }};
    let unit = tile / tiles;
    if unit >= p.BATCH * p.kv_heads {
        return;
    }
    let first_row = tile % tiles * {{ SHARE }}u;
    let start = unit_start(unit);
    {% for row in range(SHARE) %}
    let row{{ row }} = row_of(unit, first_row + {{ row }}u);
    if thread < QUADS {
        queries[{{ row }}][thread] = q_quad(row{{ row }}.q, thread);
    }
    var sum{{ row }} = vec4f();
    var earlier_sum{{ row }} = vec4f();
    {% endfor %}

    {% if parted %}
    let span = (row{{ SHARE - 1 }}.end + THREADS * p.parts - 1u) / (THREADS * p.parts) * THREADS;
    let begin = group.y * span;
    let end = min(row{{ SHARE - 1 }}.end, begin + span);
    {% else %}
    let begin = 0u;
    let end = row{{ SHARE - 1 }}.end;
    {% endif %}
    let column = thread % {{ COLUMNS }}u;
    let slice = thread / {{ COLUMNS }}u;

    var peak = Each(LOWEST);
    var total = Each();
    var earlier_total = Each();
    for (var first = begin; first < end; first += THREADS) {
        workgroupBarrier();
        // Neighbouring lanes read neighbouring quads of one key, and each has a share of LANES keys.
        let lane = thread % {{ LANES }}u;
        {% for turn in range(LANES) %}
        let place{{ turn }} = thread / {{ LANES }}u + {{ turn * THREADS // LANES }}u;
        var share{{ turn }} = Each();
        {% endfor %}
        {% set STRIDE = min(8, ceil_div(QUADS, LANES) * LANES) %}
        for (var done = 0u; done < QUADS; done += {{ STRIDE }}u) {
            {% for more in range(0, STRIDE, LANES) %}
            if {{ "done + lane + " ~ more ~ "u < QUADS" if QUADS % STRIDE else "true" }} {
                let at = done + lane + {{ more }}u;
                {% for row in range(SHARE) %}
                let query{{ row }} = queries[{{ row }}][at];
                {% endfor %}
                {% for turn in range(LANES) %}
                let key{{ turn }} = key_quad(start, min(first + place{{ turn }}, end - 1u), at);
                share{{ turn }} += Each({% for row in range(SHARE) %}dot(query{{ row }}, key{{ turn }}), {% endfor %});
                {% endfor %}
            }
            {% endfor %}
        }
        {% if LANES > 1 %}
        // Each lane's shares are rotated, which spreads them over the banks.
        {% for turn in range(LANES) %}
        weights[lane * THREADS + (place{{ turn }} + lane * {{ 32 // LANES }}u) % THREADS] = share{{ turn }};
        {% endfor %}
        workgroupBarrier();
        let products = weights[thread]{% for lane in range(1, LANES) %} + weights[{{ lane }}u * THREADS + (thread + {{ lane * 32 // LANES }}u) % THREADS]{% endfor %};
        {% else %}
        let products = share0;
        {% endif %}

        {% for row in range(SHARE) %}
        let score{{ row }} = score(row{{ row }}, first + thread, {{ of("products", row) }});
        {% endfor %}
        var highest = max(peak, Each({% for row in range(SHARE) %}score{{ row }}.value, {% endfor %}));
        {{ combine("highest", "max", "numbers", THREADS, 1, "thread") }}
        let fade = exp(peak - highest);
        peak = highest;
        weights[thread] = Each({% for row in range(SHARE) %}weight(score{{ row }}, {{ of("peak", row) }}), {% endfor %});
        workgroupBarrier();

        total *= fade;
        earlier_total *= fade;
        {% for row in range(SHARE) %}
        sum{{ row }} *= {{ of("fade", row) }};
        earlier_sum{{ row }} *= {{ of("fade", row) }};
        {% endfor %}
        // Weights are often nearly equal, and then round alike. So a sum starts anew every 1,024.
        if first % {{ 1024 * SLICES }}u == 0u {
            earlier_total += total;
            total = Each();
            {% for row in range(SHARE) %}
            earlier_sum{{ row }} += sum{{ row }};
            sum{{ row }} = vec4f();
            {% endfor %}
        }
        // Every load is issued before the first sum, which keeps more of them in flight.
        {% set TURNS = min(COLUMNS, 8) %}
        for (var next = slice; next < min(THREADS, end - first); next += {{ TURNS * SLICES }}u) {
            {% for turn in range(TURNS) %}
            let value{{ turn }} = value_quad(start, min(first + next + {{ turn * SLICES }}u, end - 1u), min(column, QUADS - 1u));
            {% endfor %}
            {% for turn in range(TURNS) %}
            let weight{{ turn }} = weights[next + {{ turn * SLICES }}u];
            {% for row in range(SHARE) %}
            if !is_hidden({{ of("weight" ~ turn, row) }}) {
                {{ of("total", row) }} += {{ of("weight" ~ turn, row) }};
                sum{{ row }} += {{ of("weight" ~ turn, row) }} * value{{ turn }};
            }
            {% endfor %}
            {% endfor %}
        }
    }

    total += earlier_total;
    {{ combine("total", "plus", "numbers", SLICES, COLUMNS, "slice") }}
    {% for row in range(SHARE) %}
    sum{{ row }} += earlier_sum{{ row }};
    {{ combine("sum" ~ row, "plus_vector", "vectors", SLICES, COLUMNS, "slice") }}
    {% endfor %}
    {% for row in range(SHARE) %}
    if slice == 0u && column < QUADS && first_row + {{ row }}u < p.ROWS {
        {% if parted %}
        if p.parts > 1u {
            let at = partial(unit * p.ROWS + first_row + {{ row }}u, group.y);
            partials[at + column] = sum{{ row }};
            if column == 0u {
                partials[at + QUADS] = vec4f({{ of("peak", row) }}, {{ of("total", row) }}, 0.0, 0.0);
            }
        } else
        {% endif %}
        {
            store(row{{ row }}, column, sum{{ row }}, {{ of("total", row) }});
        }
    }
    {% endfor %}
}

{% if parted %}
var<workgroup> joined: array<f32, THREADS>;

fn plus_number(a: f32, b: f32) -> f32 { return a + b; }

// A workgroup takes a row, and each slice some of its parts.
@compute @workgroup_size(THREADS)
fn join(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let column = thread % {{ COLUMNS }}u;
    let slice = thread / {{ COLUMNS }}u;
    var peak = LOWEST;
    for (var part = thread; part < p.parts; part += THREADS) {
        peak = max(peak, partials[partial(group.x, part) + QUADS].x);
    }
    {{ combine("peak", "max", "joined", THREADS, 1, "thread") }}
    var total = 0.0;
    var sum = vec4f();
    for (var part = slice; part < p.parts; part += {{ SLICES }}u) {
        let at = partial(group.x, part);
        let fade = exp(partials[at + QUADS].x - peak);
        total += fade * partials[at + QUADS].y;
        sum += fade * partials[at + min(column, QUADS - 1u)];
    }
    {{ combine("total", "plus_number", "joined", SLICES, COLUMNS, "slice") }}
    {{ combine("sum", "plus_vector", "vectors", SLICES, COLUMNS, "slice") }}
    if slice == 0u && column < QUADS {
        store(row_of(group.x / p.ROWS, group.x % p.ROWS), column, sum, total);
    }
}
{% endif %}
