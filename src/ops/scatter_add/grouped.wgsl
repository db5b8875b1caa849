// Three passes group the rows of `x` by their index, as a counting sort would. `main` then adds up each
// group and updates its row once. So no float needs an atomic, and a narrow one is rounded only once.
// For `scatter_add`, each element counts as a row.
{% from "../combine.wgsl" import combine %}
{% from "../elements.wgsl" import enable, input, lane, updated %}
{{ enable([T]) }}

struct Params { TARGETS: u32, LENGTH: u32, TERMS: u32, STRIPS: u32, cols: u32, n: u32 }

alias Sum = {{ lane(T, WIDTH) }};

const BLOCK = {{ BLOCK }}u;
const COLUMNS = {{ COLUMNS }}u;
const SLICES = {{ SLICES }}u;

{{ updated("table", 0, T, WIDTH) }}
{{ input("indices", 1, I) }}
{{ input("x", 2, T, WIDTH) }}
// The size of each row's group. Then how many places are allotted, and how many groups there are.
@group(0) @binding(3) var<storage, read_write> counts: array<atomic<u32>>;
// The first place of each row's group. Then the row of each group.
@group(0) @binding(4) var<storage, read_write> starts: array<u32>;
// The row of `x` at each place. Then the rank of each row of `x` in its group.
@group(0) @binding(5) var<storage, read_write> places: array<u32>;
@group(0) @binding(6) var<uniform> p: Params;

var<workgroup> slots: array<Sum, BLOCK>;

fn plus(a: Sum, b: Sum) -> Sum { return a + b; }

{# A pass with a thread for each index. One that is out of range fails the job, and is skipped. #}
{% macro each_index(name) %}
@compute @workgroup_size(BLOCK)
fn {{ name }}(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
    let at = id.y * groups.x * BLOCK + id.x;
    if at >= p.TERMS {
        return;
    }
    let index = u32(load_indices(at){{ ".x" if I == "i64" else "" }});
    if index < {{ "p.TARGETS" if BY_ROW else "p.cols" }} {
        let row = {{ "index" if BY_ROW else "at / p.n * p.cols + index" }};
        {{ caller() }}
    }
}
{% endmacro %}

{% call each_index("count") %}
    places[p.TERMS + at] = atomicAdd(&counts[row], 1u);
{% endcall %}

{% call each_index("allot") %}
    if places[p.TERMS + at] == 0u {
        starts[row] = atomicAdd(&counts[p.TARGETS], atomicLoad(&counts[row]));
        starts[p.TARGETS + atomicAdd(&counts[p.TARGETS + 1u], 1u)] = row;
    }
{% endcall %}

{% call each_index("place") %}
    places[starts[row] + places[p.TERMS + at]] = at;
{% endcall %}

@compute @workgroup_size(BLOCK)
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(num_workgroups) groups: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let team = (group.y * groups.x + group.x) * (BLOCK / (COLUMNS * SLICES)) + thread / (COLUMNS * SLICES);
    let slice = thread / COLUMNS % SLICES;
    let vectors = p.LENGTH / {{ WIDTH }}u;
    let column = team % p.STRIPS * COLUMNS + thread % COLUMNS;
    var row = 0u;
    var terms = 0u;
    if team / p.STRIPS < atomicLoad(&counts[p.TARGETS + 1u]) && column < vectors {
        row = starts[p.TARGETS + team / p.STRIPS];
        terms = atomicLoad(&counts[row]);
    }

    // In blocks, since one long sum in f32 would lose its later terms.
    var sum = Sum();
    for (var first = slice; first < terms; first += 1024u * SLICES) {
        let start = starts[row];
        var block = Sum();
        for (var term = first; term < min(terms, first + 1024u * SLICES); term += SLICES) {
            block += load_x(places[start + term] * vectors + column);
        }
        sum += block;
    }
    {{ combine("sum", "plus", "slots", SLICES, COLUMNS, "slice") }}
    if slice == 0u && terms > 0u {
        store_table(row * vectors + column, load_table(row * vectors + column) + sum);
    }
}
