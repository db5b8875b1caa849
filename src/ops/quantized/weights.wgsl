// The quantised matrix, as `fetch_b` of matmul's operand.wgsl and one weight at a time.
{% from "../elements.wgsl" import input %}

@group(0) @binding(1) var<storage, read> weights: array<u32>;
{{ input("scales", 6, T) }}
{{ input("zeros", 7, T) }}

// The word that holds a row's term, shifted so that the term comes first. A row need not start a word.
fn bits_from(row: u32, term: u32) -> u32 {
    let byte = row * (p.K / {{ 8 // bits }}u) + term / {{ 8 // bits }}u;
    return weights[byte / 4u] >> (byte % 4u * 8u + term % {{ 8 // bits }}u * {{ bits }}u);
}

fn zero_and_scale(row: u32, term: u32) -> vec2f {
    let at = row * (p.K / {{ group }}u) + term / {{ group }}u;
    return vec2({{ "load_zeros(at)" if has_zeros else pow(2, bits - 1) ~ ".0" }}, load_scales(at));
}

fn b_at(term: u32, row: u32) -> f32 {
    if row >= p.N || term >= p.K {
        return 0.0;
    }
    let by = zero_and_scale(row, term);
    return (f32(bits_from(row, term) & {{ pow(2, bits) - 1 }}u) - by.x) * by.y;
}

fn fetch_b(line: u32, term: u32) -> vec4f {
    {% if group % 4 == 0 %}
    // The four share a word and a group.
    let row = min(line, p.N - 1u);
    let first = min(term, p.K - 4u);
    let q = (vec4(bits_from(row, first)) >> (vec4u(0u, 1u, 2u, 3u) * {{ bits }}u)) & vec4({{ pow(2, bits) - 1 }}u);
    let by = zero_and_scale(row, first);
    return select(vec4f(), (vec4f(q) - by.x) * by.y, term < p.K);
    {% else %}
    return vec4({% for at in range(4) %}b_at(term + {{ at }}u, line), {% endfor %});
    {% endif %}
}
