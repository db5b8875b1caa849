// The first column and row of a workgroup's tile, and how many whole products come before it. Tiles
// are walked in strips of eight rows, so that those running together share cached lines.
fn locate(group: u32, size: vec2u) -> vec3u {
    let tiles = (vec2u(p.N, p.M) + size - 1u) / size;
    let tile = group % (tiles.x * tiles.y);
    let strip = tile / (8u * tiles.x) * 8u;
    let height = min(8u, tiles.y - strip);
    let within = tile - strip * tiles.x;
    return vec3u(vec2u(within / height, strip + within % height) * size, group / (tiles.x * tiles.y));
}
