{% include "particle.wgsl" %}

// Added to each squared distance, so that a close pass has a bounded force.
const SOFTENING = 0.25;

struct Step { n: u32, dt: f32 }

@group(0) @binding(0) var<uniform> step: Step;
@group(0) @binding(1) var<storage, read> before: array<Particle>;
@group(0) @binding(2) var<storage, read_write> after: array<Particle>;

fn advance(i: u32, acceleration: vec3f) {
    var particle = before[i];
    particle.velocity += step.dt * acceleration;
    particle.position += step.dt * particle.velocity;
    after[i] = particle;
}
