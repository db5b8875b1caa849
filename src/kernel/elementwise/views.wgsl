// The loads of strided inputs. RANKS has the number of axes of each, or 0 if it is contiguous.
{% if RANKS | items | map("last") | select | list %}
struct Views {
    {% for name, rank in RANKS | items if rank %}
    {{ name }}_offset: u32,
    {{ name }}_aligned: u32,
    {% for axis in range(rank) %} {{ name }}_size_{{ axis }}: u32, {{ name }}_stride_{{ axis }}: i32, {% endfor %}
    {% endfor %}
}

@group(0) @binding({{ TENSORS | length + 1 }}) var<uniform> views: Views;
{% endif %}

{% for arg in TENSORS %}
{% set name, vector = arg.name, four(arg.type) %}
{% set rank = RANKS[name] if name in RANKS else 0 %}
{% if rank %}
// Where an element lies. A negative stride wraps around to the right position.
fn locate_{{ name }}(index: u32) -> u32 {
    var rest = min(index, params.ELEMENTS - 1u){% if arg.repeats %} % params.length_{{ name }}{% endif %};
    var at = views.{{ name }}_offset;
    {% for axis in range(rank - 1) %}
    at += rest % views.{{ name }}_size_{{ axis }} * u32(views.{{ name }}_stride_{{ axis }});
    rest /= views.{{ name }}_size_{{ axis }};
    {% endfor %}
    return at + rest * u32(views.{{ name }}_stride_{{ rank - 1 }});
}
{% endif %}

fn load_{{ name }}(at: u32) -> {{ vector }} {
    {% if rank %}
    let first = locate_{{ name }}(4u * at);
    var each = first + vec4u(0u, 1u, 2u, 3u) * u32(views.{{ name }}_stride_0);
    if views.{{ name }}_size_0 % 4u != 0u {
        // The four may be in different rows.
        each = vec4u(first{% for part in range(1, 4) %}, locate_{{ name }}(4u * at + {{ part }}u){% endfor %});
    } else if views.{{ name }}_aligned != 0u {
        return vector_{{ name }}(first / 4u);
    }
    return {{ vector }}({% for part in "xyzw" %}element_{{ name }}(each.{{ part }}), {% endfor %});
    {% else %}
    return contiguous_{{ name }}(at);
    {% endif %}
}
{% endfor %}
