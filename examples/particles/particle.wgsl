struct Particle {
    position: vec3f,
    mass: f32,
    velocity: vec3f,
    id: u32,
}
