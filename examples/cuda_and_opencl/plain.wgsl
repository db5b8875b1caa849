struct Params { n: u32, taps: u32 }
@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read> x: array<f32>;
@group(0) @binding(2) var<storage, read> weights: array<f32>;
@group(0) @binding(3) var<storage, read_write> out: array<f32>;

@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x + p.taps > p.n { return; }
    var sum = 0.0;
    for (var j = 0u; j < p.taps; j++) { sum += weights[j] * x[id.x + j]; }
    out[id.x] = sum;
}
