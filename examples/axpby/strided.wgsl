struct Call { n: u32, a: f32, b: f32 }

override BLOCK: u32;
override PER_THREAD: u32;

@group(0) @binding(0) var<storage, read> x: array<f32>;
@group(0) @binding(1) var<storage, read_write> y: array<f32>;
@group(0) @binding(2) var<uniform> call: Call;

@compute @workgroup_size(BLOCK)
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(num_workgroups) groups: vec3u,
    @builtin(local_invocation_index) lane: u32,
) {
    let first = (group.y * groups.x + group.x) * BLOCK * PER_THREAD;
    let end = min(first + BLOCK * PER_THREAD, call.n);
    for (var i = first + lane; i < end; i += BLOCK) {
        y[i] = call.a * x[i] + call.b * y[i];
    }
}
