
{# The macros above, with a group's formulas around one load and one store. It is given:

   PROLOGUE, EPILOGUE  Each is none, or a chain of formulas: its `function`, the `tensor` that it hooks,
                       its `inputs` and `outputs`, and the number of its first `binding`. An input has a
                       `name`, a `type` and a `kind`, which says how it is indexed.
   TYPES               The types of their tensors. #}

{% macro enable(types) %}
{{ plain_enable(types + TYPES) }}
{% endmacro %}

{% macro shared() %}
struct FusedParams {
    FUSED_COLS: u32,
    {% for chain in [PROLOGUE, EPILOGUE] if chain %}
    {% for it in chain.inputs if it.kind == "scalar" %} {{ it.name }}: {{ lane(it.type) }}, {% endfor %}
    {% endfor %}
}
@group(0) @binding(31) var<uniform> fused_params: FusedParams;
{% raw %}
$FUNCTIONS
{% endraw %}
{% endmacro %}

{% macro tensors(chain, width) %}
{% for it in chain.inputs %}
{% if it.kind not in ["scalar", "result"] %}
{{ plain_input(it.name, chain.binding + loop.index0, it.type, width if it.kind in ["full", "row"] else 1) }}
{% endif %}
{% endfor %}
{% for it in chain.outputs %}
{{ plain_output(it.name, chain.binding + chain.inputs | length + loop.index0, it.type, width) }}
{% endfor %}
{% endmacro %}

{% macro gathered(field, width) -%}
    {%- if width == 1 -%} done0.{{ field }} {%- else -%} vec4({% for part in range(4) %}done{{ part }}.{{ field }}, {% endfor %}) {%- endif -%}
{%- endmacro %}

{# Computes the element or the vector `at`, and stores the chain's outputs. #}
{% macro compute(chain, width) %}
    let vectors_in_row = fused_params.FUSED_COLS / {{ width }}u;
    {% for it in chain.inputs if it.kind != "result" %}
    {% set at = { "full": "at", "row": "at % vectors_in_row", "column": "at / vectors_in_row", "one": "0u" }[it.kind] | default("") %}
    let value_{{ it.name }} = {{ "load_" ~ it.name ~ "(" ~ at ~ ")" if at else "fused_params." ~ it.name }};
    {% endfor %}
    {% for part in range(width) %}
    let done{{ part }} = {{ chain.function }}({% for it in chain.inputs %}value_{{ it.name }}{{ "[" ~ part ~ "]" if width == 4 and it.kind in ["full", "row", "result"] else "" }}, {% endfor %});
    {% endfor %}
    {% for it in chain.outputs %}
    store_{{ it.name }}(at, {{ gathered(it.name, width) }});
    {% endfor %}
{% endmacro %}

{# Declares `finish(at, results)`. #}
{% macro epilogue(width) %}
{{ "" if PROLOGUE else shared() }}
{{ tensors(EPILOGUE, width) }}

fn finish(at: u32, {% for it in EPILOGUE.inputs if it.kind == "result" %}value_{{ it.name }}: {{ lane("f32", width) }}, {% endfor %}) {
{{ compute(EPILOGUE, width) }}
}
{% endmacro %}

{# An element may be loaded several times. The prologue then stores the same outputs again. #}
{% macro input(name, binding, type, width=1, moves=false) %}
{% if PROLOGUE and name == PROLOGUE.tensor %}
{{ shared() }}
{{ tensors(PROLOGUE, width) }}

fn load_{{ name }}(at: u32) -> {{ lane(type, width) }} {
{{ compute(PROLOGUE, width) }}
    return {{ gathered("loaded", width) }};
}
{% else %}
{{ plain_input(name, binding, type, width, moves) }}
{% endif %}
{% endmacro %}

{% macro output(name, binding, type, width=1, moves=false) %}
{% if EPILOGUE and name == EPILOGUE.tensor %}
{{ epilogue(width) }}

fn store_{{ name }}(at: u32, value: {{ lane(type, width) }}) {
    finish(at, value);
}
{% else %}
{{ plain_output(name, binding, type, width, moves) }}
{% endif %}
{% endmacro %}
