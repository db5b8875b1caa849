{% from "operand.wgsl" import operand %}
{% macro product(left, right) %}{{ left }} * {{ right }}{% endmacro %}
{% include "result.wgsl" %}

alias Terms = vec4f;
alias Sums = vec4f;

{{ operand("a", 0, "p.M", A_ALONG, A_WIDE, RAGGED_K, T, BATCHED) }}
{{ operand("b", 1, "p.N", B_ALONG, B_WIDE, RAGGED_K, U, BATCHED) }}
{% include "tiles.wgsl" %}
