struct Particle { position: vec2f, velocity: vec2f }

@group(0) @binding(0) var<storage, read_write> particles: array<Particle>;
@group(0) @binding(1) var<uniform> dt: f32;

@compute @workgroup_size(BLOCK)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    for (var k = 0u; k < PER_THREAD; k++) {
        let i = (group.x * PER_THREAD + k) * BLOCK + thread;
        if i < arrayLength(&particles) {
            var particle = particles[i];
            particle.velocity -= dt * particle.position;
            particle.position += dt * particle.velocity;
            particles[i] = particle;
        }
    }
}
