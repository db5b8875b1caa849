{% from "../elements.wgsl" import enable, input, output %}
{{ enable([T]) }}

struct Params { rows: u32, a_cols: u32, b_cols: u32 }

{{ input("a", 0, T, WIDTH, moves=true) }}
{{ input("b", 1, T, WIDTH, moves=true) }}
{{ output("out", 2, T, WIDTH, moves=true) }}
@group(0) @binding(3) var<uniform> p: Params;

@compute @workgroup_size({{ BLOCK }})
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
    let at = id.y * groups.x * {{ BLOCK }}u + id.x;
    let left = p.a_cols / {{ WIDTH }}u;
    let right = p.b_cols / {{ WIDTH }}u;
    let row = at / (left + right);
    let col = at % (left + right);
    if row >= p.rows {
        return;
    }
    if col < left {
        store_out(at, load_a(row * left + col));
    } else {
        store_out(at, load_b(row * right + col - left));
    }
}
