// A tile goes through workgroup memory, so that both its reads and its writes run along memory.
{% from "../elements.wgsl" import enable, input, lane, output %}
{{ enable([T]) }}

struct Params { rows: u32, cols: u32 }

const TILE = {{ TILE }}u;

{{ input("x", 0, T, moves=true) }}
{{ output("out", 1, T, moves=true) }}
@group(0) @binding(2) var<uniform> p: Params;

// A line is one longer than it need be, so that a column spreads over the banks.
var<workgroup> tile: array<{{ lane(T, moves=true) }}, TILE * (TILE + 1u)>;

@compute @workgroup_size(TILE, {{ LINES }})
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(num_workgroups) groups: vec3u,
    @builtin(local_invocation_id) thread: vec3u,
) {
    let index = group.y * groups.x + group.x;
    let across = (p.cols + TILE - 1u) / TILE;
    let row = index / across * TILE;
    let col = index % across * TILE;

    {% for line in range(0, TILE, LINES) %}
    let v{{ line }} = load_x(min(row + thread.y + {{ line }}u, p.rows - 1u) * p.cols + min(col + thread.x, p.cols - 1u));
    {% endfor %}
    {% for line in range(0, TILE, LINES) %}
    tile[(thread.y + {{ line }}u) * (TILE + 1u) + thread.x] = v{{ line }};
    {% endfor %}
    workgroupBarrier();
    {% for line in range(0, TILE, LINES) %}
    if col + thread.y + {{ line }}u < p.cols && row + thread.x < p.rows {
        store_out((col + thread.y + {{ line }}u) * p.rows + row + thread.x, tile[thread.x * (TILE + 1u) + thread.y + {{ line }}u]);
    }
    {% endfor %}
}
