// LANES threads share the forces on one particle, so that few particles can still fill a GPU.

{% include "step.wgsl" %}

override LANES: u32;
override BLOCK: u32;

var<workgroup> shares: array<vec3f, BLOCK>;

@compute @workgroup_size(BLOCK)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let i = id.x / LANES;
    let position = before[min(i, step.n - 1)].position;
    var acceleration = vec3f();
    for (var j = thread % LANES; j < step.n; j += LANES) {
        let offset = before[j].position - position;
        let nearness = inverseSqrt(dot(offset, offset) + SOFTENING);
        acceleration += before[j].mass * nearness * nearness * nearness * offset;
    }
    shares[thread] = acceleration;
    workgroupBarrier();
    if thread % LANES == 0 && i < step.n {
        for (var lane = 1u; lane < LANES; lane++) { acceleration += shares[thread + lane]; }
        advance(i, acceleration);
    }
}
