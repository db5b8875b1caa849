{# Declares `NAME(value, thread, width)`, which merges a number over a team of LANES neighbouring threads,
   and gives each the result. `merge` is a function that commutes, and `width` is WIDTH below.

   Where there are subgroups, it takes them to be neighbouring threads. No API promises that, so a
   reference must use combine.wgsl. `slots` is a workgroup array with an f32 for every thread. #}
{% from "combine.wgsl" import combine %}
{% macro across_team(name, merge, LANES) %}
fn {{ name }}(own: f32, thread: u32, width: u32) -> f32 {
    var value = own;
    let lane = thread % {{ LANES }}u;
    {% if supports_subgroups %}
    {% for level in range(min(ceil_log(LANES, 2), 5)) %}
    value = select(value, {{ merge }}(value, subgroupShuffleXor(value, {{ pow(2, level) }}u % width)), {{ pow(2, level) }}u < width);
    {% endfor %}
    if width < {{ LANES }}u {
        workgroupBarrier();
        if thread % width == 0u {
            slots[thread / width] = value;
        }
        workgroupBarrier();
        value = slots[(thread - lane) / width];
        for (var other = 1u; other < {{ LANES }}u / width; other++) {
            value = {{ merge }}(value, slots[(thread - lane) / width + other]);
        }
    }
    {% else %}
    {{ combine("value", merge, "slots", LANES) }}
    {% endif %}
    return value;
}
{% endmacro %}

{# The last argument of an entry point, and the threads that shuffle together. #}
{% set SIZE_ARGUMENT = "@builtin(subgroup_size) subgroup_size: u32," if supports_subgroups else "" %}
{% set WIDTH = "min(subgroup_size, 32u)" if supports_subgroups else "1u" %}
