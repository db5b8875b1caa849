// A workgroup for each row, and a pass each for its maximum, its sum and its results.
{% from "../elements.wgsl" import enable, input, output %}
{{ enable([T]) }}

struct Params { rows: u32, cols: u32 }

const THREADS = 256u;
const LOWEST = -3.40282346e38;

{{ input("x", 0, T) }}
{{ output("out", 1, T) }}
@group(0) @binding(2) var<uniform> params: Params;

var<workgroup> peaks: array<f32, THREADS>;
var<workgroup> sums: array<f32, THREADS>;

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(num_workgroups) groups: vec3u,
    @builtin(local_invocation_index) lane: u32,
) {
    let row = group.y * groups.x + group.x;
    if row >= params.rows {
        return;
    }
    let first = row * params.cols + lane;
    let end = (row + 1u) * params.cols;

    var peak = LOWEST;
    for (var i = first; i < end; i += THREADS) {
        peak = max(peak, load_x(i));
    }
    peaks[lane] = peak;
    for (var half = THREADS / 2u; half > 0u; half /= 2u) {
        workgroupBarrier();
        if lane < half {
            peaks[lane] = max(peaks[lane], peaks[lane + half]);
        }
    }
    peak = workgroupUniformLoad(&peaks[0]);

    var sum = 0.0;
    for (var i = first; i < end; i += THREADS) {
        sum += exp(load_x(i) - peak);
    }
    sums[lane] = sum;
    for (var half = THREADS / 2u; half > 0u; half /= 2u) {
        workgroupBarrier();
        if lane < half {
            sums[lane] += sums[lane + half];
        }
    }
    sum = workgroupUniformLoad(&sums[0]);

    for (var i = first; i < end; i += THREADS) {
        store_out(i, {{ "load_x(i) - peak - log(sum)" if LOG else "exp(load_x(i) - peak) / sum" }});
    }
}
