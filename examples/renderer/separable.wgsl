#include "mean.wgsl"

@group(0) @binding(0) var image: texture_2d<f32>;
@group(0) @binding(1) var halfway: texture_storage_2d<rgba32float, write>;
@group(0) @binding(2) var rows: texture_2d<f32>;
@group(0) @binding(3) var blurred: texture_storage_2d<rgba8unorm, write>;

@compute @workgroup_size(TILE_X, TILE_Y)
fn across(@builtin(global_invocation_id) id: vec3u) {
    if all(id.xy < textureDimensions(halfway)) {
        textureStore(halfway, id.xy, mean(image, id.xy, vec2(REACH, 0)));
    }
}

@compute @workgroup_size(TILE_X, TILE_Y)
fn down(@builtin(global_invocation_id) id: vec3u) {
    if all(id.xy < textureDimensions(blurred)) {
        textureStore(blurred, id.xy, mean(rows, id.xy, vec2(0, REACH)));
    }
}
