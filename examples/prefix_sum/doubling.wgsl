// Each pass joins pairs of summed runs into runs that are twice as long: n log n additions.

struct Launch { n: u32, pass_index: u32 }

@group(0) @binding(0) var<uniform> launch: Launch;
@group(0) @binding(1) var<storage, read> x: array<u32>;
@group(0) @binding(2) var<storage, read_write> out: array<u32>;

@compute @workgroup_size(256)
fn copy(@builtin(global_invocation_id) id: vec3u) {
    if id.x < launch.n { out[id.x] = x[id.x]; }
}

@compute @workgroup_size(256)
fn join(@builtin(global_invocation_id) id: vec3u) {
    let run = id.x >> launch.pass_index;
    if id.x < launch.n && run % 2 == 1 { out[id.x] += out[(run << launch.pass_index) - 1]; }
}
