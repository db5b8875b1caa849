// One thread adds up one window.

struct Sizes { window: u32 }

@group(0) @binding(0) var<uniform> sizes: Sizes;
@group(0) @binding(1) var<storage, read> x: array<f32>;
@group(0) @binding(2) var<storage, read_write> out: array<f32>;

@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= arrayLength(&out) { return; }
    var sum = 0.0;
    for (var j = 0u; j < sizes.window; j++) { sum += x[id.x + j]; }
    out[id.x] = sum / f32(sizes.window);
}
