{% from "../elements.wgsl" import enable, input, lane, output %}
{{ enable([T]) }}

struct Params { rows: u32, cols: u32, n: u32 }

alias Vector = {{ lane(T, WIDTH, moves=true) }};

{{ input("table", 0, T, WIDTH, moves=true) }}
{{ input("indices", 1, I) }}
{{ output("out", 2, T, WIDTH, moves=true) }}
@group(0) @binding(3) var<uniform> p: Params;

@compute @workgroup_size({{ BLOCK }})
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
    let at = id.y * groups.x * {{ BLOCK }}u + id.x;
    let vectors = p.cols / {{ WIDTH }}u;
    if at >= p.n * vectors {
        return;
    }
    let row = u32(load_indices(at / vectors){{ ".x" if I == "i64" else "" }});
    var v = Vector();
    if row < p.rows {
        v = load_table(row * vectors + at % vectors);
    }
    store_out(at, v);
}
