@group(0) @binding(0) var background: texture_2d<f32>;

// One triangle that covers the screen.
@vertex
fn cover(@builtin(vertex_index) corner: u32) -> @builtin(position) vec4f {
    return vec4(4.0 * vec2f(vec2(corner & 1, corner >> 1)) - 1.0, 0.0, 1.0);
}

@fragment
fn show_background(@builtin(position) place: vec4f) -> @location(0) vec4f {
    return textureLoad(background, vec2u(place.xy), 0);
}

// A square of four pixels a side around each particle.
@vertex
fn square(@builtin(vertex_index) corner: u32, @location(0) position: vec2f) -> @builtin(position) vec4f {
    let pixels = 4.0 * vec2f(vec2(corner & 1, corner >> 1)) - 2.0;
    return vec4(position + 2.0 * pixels / vec2f(textureDimensions(background)), 0.0, 1.0);
}

@fragment
fn show_particle() -> @location(0) vec4f {
    return vec4(1.0, 1.0, 0.0, 1.0);
}
