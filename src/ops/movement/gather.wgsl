{% if T == "f16" %} enable f16; {% endif %}

struct Params { rows: u32, cols: u32, n: u32 }

alias Vector = {{ "vec4<" ~ T ~ ">" if WIDTH == 4 else T }};

@group(0) @binding(0) var<storage, read> table: array<Vector>;
@group(0) @binding(1) var<storage, read> indices: array<u32>;
@group(0) @binding(2) var<storage, read_write> out: array<Vector>;
@group(0) @binding(3) var<uniform> p: Params;

@compute @workgroup_size({{ BLOCK }})
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
    let at = id.y * groups.x * {{ BLOCK }}u + id.x;
    let vectors = p.cols / {{ WIDTH }}u;
    if at >= p.n * vectors {
        return;
    }
    let row = indices[at / vectors];
    var v = Vector();
    if row < p.rows {
        v = table[row * vectors + at % vectors];
    }
    out[at] = v;
}
