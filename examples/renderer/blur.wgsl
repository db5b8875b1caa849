#include "mean.wgsl"

@group(0) @binding(0) var image: texture_2d<f32>;
@group(0) @binding(1) var blurred: texture_storage_2d<rgba8unorm, write>;

@compute @workgroup_size(8, 8)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if all(id.xy < textureDimensions(blurred)) {
        textureStore(blurred, id.xy, mean(image, id.xy, vec2(REACH)));
    }
}
