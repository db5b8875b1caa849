// One thread adds up the forces on one particle.

{% include "step.wgsl" %}

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= step.n { return; }
    var acceleration = vec3f();
    for (var j = 0u; j < step.n; j++) {
        let offset = before[j].position - before[id.x].position;
        acceleration += before[j].mass * offset / pow(dot(offset, offset) + SOFTENING, 1.5);
    }
    advance(id.x, acceleration);
}
