// The mean of the texels within `reach` of a place. Those past an edge repeat it.
fn mean(image: texture_2d<f32>, place: vec2u, reach: vec2i) -> vec4f {
    let last = vec2i(textureDimensions(image)) - 1;
    var sum = vec4f();
    for (var y = -reach.y; y <= reach.y; y++) {
        for (var x = -reach.x; x <= reach.x; x++) {
            sum += textureLoad(image, clamp(vec2i(place) + vec2(x, y), vec2(0), last), 0);
        }
    }
    return sum / f32((2 * reach.x + 1) * (2 * reach.y + 1));
}
