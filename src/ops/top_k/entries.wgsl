// An entry stands for an element of a row: a key that orders as its value does, and its column with
// every bit flipped. So no two entries are equal, and all come before the empty one, `vec2u()`.
{% from "../elements.wgsl" import enable, input, lane, output %}
{{ enable([T]) }}

struct Sizes { rows: u32, cols: u32, k: u32 }

{{ input("x", 0, T, moves=true) }}
{{ output("values", 1, T, moves=true) }}
{{ output("indices", 2, "i64") }}
@group(0) @binding(3) var<uniform> p: Sizes;

fn entry(row: u32, col: u32) -> vec2u {
    let bits = bitcast<u32>({{ lane(T) }}(load_x(row * p.cols + col)));
    {% if T == "u32" %}
    let key = bits;
    {% elif T == "i32" %}
    let key = bits ^ 0x80000000u;
    {% else %}
    // Both zeros get one key, and so does every NaN.
    let size = bits & 0x7fffffffu;
    let key = select(0x80000000u + select(size, 0u - size, bits != size), 0xffffffffu, size > 0x7f800000u);
    {% endif %}
    return vec2u(key, ~col);
}

fn precedes(a: vec2u, b: vec2u) -> bool {
    return a.x > b.x || (a.x == b.x && a.y > b.y);
}

fn give(row: u32, rank: u32, entry: vec2u) {
    store_values(row * p.k + rank, load_x(row * p.cols + ~entry.y));
    store_indices(row * p.k + rank, vec2u(~entry.y, 0u));
}
