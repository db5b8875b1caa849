{% from "../elements.wgsl" import input %}
{% include "result.wgsl" %}

{{ input("a", 0, T) }}
{{ input("b", 1, U) }}

fn a_at(row: u32, term: u32) -> f32 {
    if row >= p.M || term >= p.K {
        return 0.0;
    }
    return load_a(item * p.M * p.K + select(row * p.K + term, term * p.M + row, p.a_t != 0u));
}

fn b_at(term: u32, col: u32) -> f32 {
    if col >= p.N || term >= p.K {
        return 0.0;
    }
    return load_b(item * p.K * p.N + select(term * p.N + col, col * p.K + term, p.b_t != 0u));
}

{% include "blocks.wgsl" %}
