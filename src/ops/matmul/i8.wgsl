// Bytes, with sums in i32. To tiles.wgsl a term is a word of four, so K is a quarter of `k`.
{% macro product(left, right) %}vec4i({% for part in "xyzw" %}dot4I8Packed({{ left }}, {{ right }}.{{ part }}), {% endfor %}){% endmacro %}

struct Params { M: u32, N: u32, K: u32, BATCH: u32, SPLIT: u32, k: u32 }

alias Terms = vec4u;
alias Sums = vec4i;

@group(0) @binding(0) var<storage, read> a: array<u32>;
@group(0) @binding(1) var<storage, read> b: array<u32>;
@group(0) @binding(2) var<storage, read_write> c: array<i32>;
@group(0) @binding(3) var<uniform> p: Params;

var<private> item: u32;

{% for name, lines, along_k in [("a", "p.M", not a_t), ("b", "p.N", b_t)] %}
fn word_{{ name }}(line: u32, term: u32) -> u32 {
    {% if along_k and WHOLE_WORDS %}
    return select(0u, {{ name }}[line * p.K + min(term, p.K - 1u)], term < p.K);
    {% else %}
    let terms = 4u * term + vec4u(0u, 1u, 2u, 3u);
    let at = min(terms, vec4u(p.k - 1u)){{ " + line * p.k" if along_k else " * " ~ lines ~ " + line" }};
    let words = vec4u({% for part in "xyzw" %}{{ name }}[at.{{ part }} / 4u], {% endfor %});
    return pack4xU8(select(vec4u(), words >> (at % 4u * 8u), terms < vec4u(p.k)));
    {% endif %}
}

fn fetch_{{ name }}(line: u32, term: u32) -> Terms {
    return Terms({% for at in range(4) %}word_{{ name }}(min(line, {{ lines }} - 1u), term + {{ at }}u), {% endfor %});
}
{% endfor %}

fn store(row: u32, col: u32, sums: Sums) {
    {% for at in range(4) %}
    if row < p.M && col + {{ at }}u < p.N {
        c[row * p.N + col + {{ at }}u] = sums[{{ at }}];
    }
    {% endfor %}
}

{% include "tiles.wgsl" %}
