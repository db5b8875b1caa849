{% from "../elements.wgsl" import input %}
{% include "../matmul/result.wgsl" %}
{% include "weights.wgsl" %}

{{ input("a", 0, T) }}

fn a_at(row: u32, term: u32) -> f32 {
    if row >= p.M || term >= p.K {
        return 0.0;
    }
    return load_a(row * p.K + term);
}

{% include "../matmul/blocks.wgsl" %}
