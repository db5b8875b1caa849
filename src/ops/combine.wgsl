{# Merges `value` over the LANES threads of a team, eight at a time, and gives each the result.

   LANES is a power of two. `thread` is the index in the workgroup and `lane` that in the team, whose
   threads are `apart` from each other. `slots` is a workgroup array with room for every thread. #}
{% macro combine(value, merge, slots, LANES, apart=1, lane="lane") %}
    {% if LANES > 1 %}
    workgroupBarrier();
    {{ slots }}[thread] = {{ value }};
    {% for level in range(ceil_log(LANES, 8)) %}
    {% set span = LANES // pow(8, level) %}
    {% set left = max(span // 8, 1) %}
    workgroupBarrier();
    if {{ lane }} < {{ left }}u {
        {% for other in range(1, span // left) %}
        {{ value }} = {{ merge }}({{ value }}, {{ slots }}[thread + {{ other * left * apart }}u]);
        {% endfor %}
        {{ slots }}[thread] = {{ value }};
    }
    {% endfor %}
    workgroupBarrier();
    {{ value }} = {{ slots }}[thread - {{ lane }} * {{ apart }}u];
    {% endif %}
{% endmacro %}
