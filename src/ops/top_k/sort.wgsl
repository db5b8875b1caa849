// `main` sorts each tile with a bitonic network, and keeps a list of its best k. `merge` joins
// neighbouring lists: an entry's new rank is how many entries of them all precede it.
{% include "entries.wgsl" %}

struct Plan { TILE: u32, TILES: u32, LEVELS: u32, PITCH: u32 }

// Each list is of `span` columns, and a row's lists hold at most `entries`.
struct Level { level: u32, span: u32, entries: u32 }

const BLOCK = {{ BLOCK }}u;
const SLOTS = {{ SLOTS }}u;

@group(1) @binding(0) var<storage, read_write> lists: array<vec2u>;
@group(1) @binding(1) var<uniform> plan: Plan;
@group(1) @binding(2) var<uniform> now: Level;

var<workgroup> slots: array<vec2u, SLOTS>;

fn lists_of(row: u32, level: u32) -> u32 {
    return (level % 2u * p.rows + row) * plan.PITCH;
}

{# Calls back for each of this thread's slots that stands for a column. #}
{% macro each_slot() %}
    {% for first in range(0, SLOTS, BLOCK) %}
    {
        let slot = thread + {{ first }}u;
        let tile = first_tile + slot / plan.TILE;
        let row = tile / plan.TILES;
        let place = slot & (plan.TILE - 1u);
        let col = tile % plan.TILES * plan.TILE + place;
        if row < p.rows && col < p.cols {
            {{ caller() }}
        }
    }
    {% endfor %}
{% endmacro %}

@compute @workgroup_size(BLOCK)
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(num_workgroups) groups: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let first_tile = (group.y * groups.x + group.x) * (SLOTS / plan.TILE);
    {% for first in range(0, SLOTS, BLOCK) %}
    slots[thread + {{ first }}u] = vec2u();
    {% endfor %}
    {% call each_slot() %} slots[slot] = entry(row, col); {% endcall %}

    for (var run = 2u; run <= plan.TILE; run *= 2u) {
        for (var gap = run / 2u; gap > 0u; gap /= 2u) {
            workgroupBarrier();
            // A run's first step compares its halves as mirror images, so that every run descends.
            let flip = select(gap, run - 1u, 2u * gap == run);
            {% for first in range(0, SLOTS // 2, BLOCK) %}
            {
                let low = 2u * (thread + {{ first }}u) - ((thread + {{ first }}u) & (gap - 1u));
                let a = slots[low];
                let b = slots[low ^ flip];
                let is_swapped = precedes(b, a);
                slots[low] = select(a, b, is_swapped);
                slots[low ^ flip] = select(b, a, is_swapped);
            }
            {% endfor %}
        }
    }
    workgroupBarrier();

    {% call each_slot() %}
    if place < p.k {
        if plan.LEVELS == 0u {
            give(row, place, slots[slot]);
        } else {
            lists[lists_of(row, 0u) + tile % plan.TILES * min(p.k, plan.TILE) + place] = slots[slot];
        }
    }
    {% endcall %}
}

// The entries in one of a row's lists.
fn length_of(list: u32) -> u32 {
    return select(0u, min(min(p.k, now.span), p.cols - list * now.span), list <= (p.cols - 1u) / now.span);
}

@compute @workgroup_size(BLOCK)
fn merge(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
    let index = id.y * groups.x * BLOCK + id.x;
    let row = index / now.entries;
    let stride = min(p.k, now.span);
    let list = index % now.entries / stride;
    if row >= p.rows || index % now.entries % stride >= length_of(list) {
        return;
    }
    let own = lists[lists_of(row, now.level) + index % now.entries];
    let first = list - list % {{ FAN }}u;
    let start = lists_of(row, now.level) + first * stride;

    // A binary search in each list. They go in step, so that their loads are in flight together.
    {% for other in range(FAN) %}
    let length{{ other }} = length_of(first + {{ other }}u);
    var before{{ other }} = 0u;
    {% endfor %}
    for (var leap = 1u << firstLeadingBit(stride); leap > 0u; leap /= 2u) {
        {% for other in range(FAN) %}
        let is_inside{{ other }} = before{{ other }} + leap <= length{{ other }};
        let probe{{ other }} = lists[start + select(0u, {{ other }}u * stride + before{{ other }} + leap - 1u, is_inside{{ other }})];
        before{{ other }} += select(0u, leap, is_inside{{ other }} && precedes(probe{{ other }}, own));
        {% endfor %}
    }
    let rank = before0{% for other in range(1, FAN) %} + before{{ other }}{% endfor %};
    if rank >= p.k {
        return;
    }
    if now.level + 1u == plan.LEVELS {
        give(row, rank, own);
    } else {
        lists[lists_of(row, now.level + 1u) + list / {{ FAN }}u * min(p.k, now.span * {{ FAN }}u) + rank] = own;
    }
}
