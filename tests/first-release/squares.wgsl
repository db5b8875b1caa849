struct Sizes { rows: u32, cols: u32 }

@group(0) @binding(0) var<uniform> sizes: Sizes;
@group(0) @binding(1) var<storage, read> x: array<f32>;
@group(0) @binding(2) var<storage, read_write> out: array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= sizes.rows {
        return;
    }
    var sum = 0.0;
    for (var col = 0u; col < sizes.cols; col++) {
        let v = x[id.x * sizes.cols + col];
        sum += {{ "min(v * v, 100.0)" if CLAMP else "v * v" }};
    }
    out[id.x] = sum;
}
