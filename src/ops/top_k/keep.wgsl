// For a small k. Each thread keeps its best KEPT entries in order, in registers, over one pass. Then
// the team takes the best of its threads' first entries, k times.
{% from "../combine.wgsl" import combine %}
{% include "entries.wgsl" %}

const LANES = {{ LANES }}u;
const TEAMS = {{ TEAMS }}u;

var<workgroup> slots: array<vec2u, LANES * TEAMS>;

fn better(a: vec2u, b: vec2u) -> vec2u {
    return select(b, a, precedes(a, b));
}

@compute @workgroup_size(LANES * TEAMS)
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(num_workgroups) groups: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let team = (group.y * groups.x + group.x) * TEAMS + thread / LANES;
    // The team of a row past the last must still reach the barriers.
    let row = min(team, p.rows - 1u);
    let lane = thread % LANES;
    {% for place in range(KEPT) %}
    var kept{{ place }} = vec2u();
    {% endfor %}
    for (var first = lane; first < p.cols; first += 4u * LANES) {
        {% for turn in range(4) %}
        let next{{ turn }} = entry(row, min(first + {{ turn }}u * LANES, p.cols - 1u));
        {% endfor %}
        {% for turn in range(4) %}
        if first + {{ turn }}u * LANES < p.cols && precedes(next{{ turn }}, kept{{ KEPT - 1 }}) {
            {% for place in range(KEPT - 1, 0, -1) %}
            kept{{ place }} = select(better(kept{{ place }}, next{{ turn }}), kept{{ place - 1 }}, precedes(next{{ turn }}, kept{{ place - 1 }}));
            {% endfor %}
            kept0 = better(kept0, next{{ turn }});
        }
        {% endfor %}
    }

    for (var rank = 0u; rank < p.k; rank++) {
        var best = kept0;
        {{ combine("best", "better", "slots", LANES) }}
        if all(best == kept0) {
            if team < p.rows {
                give(row, rank, best);
            }
            {% for place in range(KEPT) %}
            kept{{ place }} = {{ "kept" ~ (place + 1) if place + 1 < KEPT else "vec2u()" }};
            {% endfor %}
        }
    }
}
