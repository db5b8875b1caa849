// A workgroup takes one head of one token, THREADS rows of the cache at a time. Each thread scores a
// key. Then the threads, as COLUMNS by SLICES, add up the values, and fade their sums whenever the
// highest score rises.
{% from "../combine.wgsl" import combine %}
{% set SLICES = THREADS // COLUMNS %}
{% if T == "f16" %} enable f16; {% endif %}

struct Params { tokens: u32, heads: u32, kv_heads: u32, past: u32 }

alias Stored = {{ "vec4<" ~ T ~ ">" if WIDTH == 4 else T }};
alias Vector = {{ "vec4f" if WIDTH == 4 else "f32" }};

const THREADS = {{ THREADS }}u;
const VECTORS = {{ VECTORS }}u;
const LOWEST = -3.40282346e38f;

@group(0) @binding(0) var<storage, read> q: array<Stored>;
@group(0) @binding(1) var<storage, read> kv: array<Stored>;
@group(0) @binding(2) var<storage, read_write> out: array<Stored>;
@group(0) @binding(3) var<uniform> p: Params;

var<workgroup> weights: array<f32, THREADS>;
var<workgroup> numbers: array<f32, THREADS>;
var<workgroup> vectors: array<Vector, THREADS>;

fn plus(a: f32, b: f32) -> f32 { return a + b; }
fn plus_vector(a: Vector, b: Vector) -> Vector { return a + b; }

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(num_workgroups) groups: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let query = group.y * groups.x + group.x;
    if query >= p.tokens * p.heads {
        return;
    }
    let rows = p.past + query / p.heads + 1u;
    let stride = 2u * p.kv_heads * VECTORS;
    let keys = query % p.heads / (p.heads / p.kv_heads) * VECTORS;
    let column = thread % {{ COLUMNS }}u;
    let slice = thread / {{ COLUMNS }}u;
    let values = keys + p.kv_heads * VECTORS + min(column, VECTORS - 1u);

    var peak = LOWEST;
    var total = 0.0;
    var sum = Vector();
    var earlier_total = 0.0;
    var earlier_sum = Vector();
    for (var first = 0u; first < rows; first += THREADS) {
        var score = LOWEST;
        if first + thread < rows {
            let key = (first + thread) * stride + keys;
            var products = Vector();
            {% for at in range(VECTORS) %}
            products += Vector(q[query * VECTORS + {{ at }}u]) * Vector(kv[key + {{ at }}u]);
            {% endfor %}
            score = {{ "dot(products, vec4f(1.0))" if WIDTH == 4 else "products" }} * inverseSqrt({{ VECTORS * WIDTH }}.0);
        }
        var highest = max(peak, score);
        {{ combine("highest", "max", "numbers", THREADS, 1, "thread") }}
        let fade = exp(peak - highest);
        peak = highest;
        weights[thread] = exp(score - peak);
        workgroupBarrier();

        total *= fade;
        sum *= fade;
        earlier_total *= fade;
        earlier_sum *= fade;
        // Weights are often nearly equal, and then round alike. So a sum starts anew every 1,024.
        if first % {{ 1024 * SLICES }}u == 0u {
            earlier_total += total;
            earlier_sum += sum;
            total = 0.0;
            sum = Vector();
        }
        // Every load is issued before the first sum, which keeps more of them in flight.
        {% set TURNS = min(COLUMNS, 8) %}
        for (var next = slice; next < min(THREADS, rows - first); next += {{ TURNS * SLICES }}u) {
            {% for turn in range(TURNS) %}
            let row{{ turn }} = next + {{ turn * SLICES }}u;
            let value{{ turn }} = Vector(kv[min(first + row{{ turn }}, rows - 1u) * stride + values]);
            {% endfor %}
            {% for turn in range(TURNS) %}
            if first + row{{ turn }} < rows {
                total += weights[row{{ turn }}];
                sum += weights[row{{ turn }}] * value{{ turn }};
            }
            {% endfor %}
        }
    }
    total += earlier_total;
    sum += earlier_sum;
    {{ combine("total", "plus", "numbers", SLICES, COLUMNS, "slice") }}
    {{ combine("sum", "plus_vector", "vectors", SLICES, COLUMNS, "slice") }}
    if slice == 0u && column < VECTORS {
        out[query * VECTORS + column] = Stored(sum / total);
    }
}
