{% from "../matmul/operand.wgsl" import operand %}
{% macro product(left, right) %}{{ left }} * {{ right }}{% endmacro %}
{% include "../matmul/result.wgsl" %}
{% include "weights.wgsl" %}

alias Terms = vec4f;
alias Sums = vec4f;

{{ operand("a", 0, "p.M", true, A_WIDE, RAGGED_K, T, false) }}
{% include "../matmul/tiles.wgsl" %}
