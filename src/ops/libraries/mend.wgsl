// Computes again the rows of attention that a library may have got wrong. Usually there are none, and
// it reads next to nothing. A workgroup has 256 rows of one head, and a thread one of those.
{% from "../elements.wgsl" import enable, input, updated %}
{{ enable([T]) }}

struct Params { UNITS: u32, heads: u32, kv_heads: u32, queries: u32, keys: u32, dim: u32, scale: f32 }

{% for name in "qkv" %}
{{ input(name, loop.index0, T, 4) }}
{% endfor %}
{{ updated("out", 3, T, 4) }}
// For each row, the logarithm of its softmax's denominator. That is near its highest score.
@group(0) @binding(4) var<storage, read> log_totals: array<f32>;
@group(0) @binding(5) var<uniform> p: Params;

// Far beyond this, the rounding of a score can make its own weight overflow.
const MAX_SCORE = 65536.0f;

// The quads of a row that are added up together. More would take registers from every job.
const SWEEP = 4u;

var<workgroup> has_wild_value: atomic<u32>;

fn is_below(number: f32, limit: f32) -> bool {
    return (bitcast<u32>(number) & 0x7fffffffu) < bitcast<u32>(limit);
}

fn score(row: u32, key: u32) -> f32 {
    var product = 0.0;
    for (var quad = 0u; quad < p.dim / 4u; quad++) {
        product += dot(load_q(row * (p.dim / 4u) + quad), load_k(key * (p.dim / 4u) + quad));
    }
    // The choice keeps a compiler from fusing this with the subtraction of the peak.
    let scaled = product * p.scale;
    return select(scaled, max(scaled, -3.40282346e38f), is_below(scaled, 3.40282346e38f));
}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let tiles = (p.queries + 255u) / 256u;
    let unit = min((group.y * 32768u + group.x) / tiles, p.UNITS);
    if unit == p.UNITS {
        return;
    }
    let query = (group.y * 32768u + group.x) % tiles * 256u + thread;
    let row = unit * p.queries + min(query, p.queries - 1u);
    let quads = p.dim / 4u;
    // The library finds the highest score before it scales them.
    var is_suspect = !is_below(log_totals[row], MAX_SCORE) || !(p.scale > 0.0);
    {% if causal %}
    // It multiplies a hidden key's value by 0, which gives NaN unless that value is finite. The last
    // query sees every key, so any such value shows in its result, before and after this.
    let last = load_out(((unit + 1u) * p.queries - 1u) * quads + min(thread, quads - 1u));
    let exponents = bitcast<vec4u>(last) & vec4(0x7f800000u);
    if thread == 0u {
        atomicStore(&has_wild_value, 0u);
    }
    workgroupBarrier();
    if any(exponents == vec4(0x7f800000u)) {
        atomicStore(&has_wild_value, 1u);
    }
    workgroupBarrier();
    is_suspect |= atomicLoad(&has_wild_value) != 0u;
    {% endif %}
    if !is_suspect || query >= p.queries {
        return;
    }

    let first = unit / (p.heads / p.kv_heads) * p.keys;
    let end = first + {{ "min(query + 1u, p.keys)" if causal else "p.keys" }};
    var peak = -3.40282346e38f;
    for (var key = first; key < end; key++) {
        peak = max(peak, score(row, key));
    }
    for (var done = 0u; done < quads; done += SWEEP) {
        var sums = array<vec4f, SWEEP>();
        var total = 0.0;
        for (var key = first; key < end; key++) {
            let weight = exp(score(row, key) - peak);
            total += weight;
            for (var at = 0u; at < SWEEP; at++) {
                sums[at] += weight * load_v(key * quads + min(done + at, quads - 1u));
            }
        }
        for (var at = 0u; at < SWEEP; at++) {
            if done + at < quads {
                store_out(row * quads + done + at, select(sums[at] / total, vec4f(), bitcast<u32>(total) == 0u));
            }
        }
    }
}
