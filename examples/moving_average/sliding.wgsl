// One thread adds up a window, then slides it along: one value enters and one leaves.

override BLOCK: u32;
override PER_THREAD: u32;

struct Sizes { window: u32 }

@group(0) @binding(0) var<uniform> sizes: Sizes;
@group(0) @binding(1) var<storage, read> x: array<f32>;
@group(0) @binding(2) var<storage, read_write> out: array<f32>;

@compute @workgroup_size(BLOCK)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let first = id.x * PER_THREAD;
    let end = min(first + PER_THREAD, arrayLength(&out));
    if first >= end { return; }
    var sum = 0.0;
    for (var j = 0u; j < sizes.window - 1; j++) { sum += x[first + j]; }
    for (var i = first; i < end; i++) {
        sum += x[i + sizes.window - 1];
        out[i] = sum / f32(sizes.window);
        sum -= x[i];
    }
}
