// Up to three products of a few rows `x` with matrices that are stored as [n, k]. Each workgroup keeps
// those rows, after their norm if they have one.
{# X is the type of `x`. NORM is none, or says whether it is `centred` and has a `weight` and a `bias`. Each of PRODUCTS has
   its `lines`, the `type` of its matrix, a `bias` or not, an `activation`, and its `output` unless an
   epilogue takes all the results. #}
{% from "../combine.wgsl" import combine %}
{% from "../elements.wgsl" import enable, epilogue, input, output %}
{{ enable([X] + PRODUCTS | map(attribute="type") | list) }}

struct Params {
    m: u32,
    k: u32,
    {% for lines in PRODUCTS | map(attribute="lines") | unique %} {{ lines }}: u32, {% endfor %}
    {% if NORM %} eps: f32, {% endif %}
}

const THREADS = {{ LANES * TEAMS }}u;

@group(0) @binding(0) var<uniform> p: Params;
{{ input("x", 1, X, 4) }}
{{ input("weight", 2, X, 4) if NORM and NORM.weight else "" }}
{{ input("bias", 3, X, 4) if NORM and NORM.bias else "" }}
{% for product in PRODUCTS %}
{{ input("b" ~ loop.index0, 3 * loop.index + 1, product.type, 4) }}
{{ input("bias" ~ loop.index0, 3 * loop.index + 2, X) if product.bias else "" }}
{{ output(product.output, 3 * loop.index + 3, X) if product.output else "" }}
{% endfor %}
{{ "" if PRODUCTS[0].output else epilogue(1) }}

var<workgroup> kept: array<vec4f, {{ KEPT }}>;
// A sum for each product, or a norm's statistics.
var<workgroup> slots: array<vec4f, THREADS>;

fn plus(a: vec4f, b: vec4f) -> vec4f {
    return a + b;
}

fn total(v: vec4f) -> f32 {
    return (v.x + v.y) + (v.z + v.w);
}

// A compiler cannot know that this adds no bit, and so cannot regroup the arithmetic around it.
fn apart(v: vec4f) -> vec4f {
    return bitcast<vec4f>(bitcast<vec4u>(v) | vec4(p.k >> 31u));
}

// As the norm's own job would store it.
fn rounded(v: vec4f) -> vec4f {
    {% if X == "bf16" %}
    let wide = bitcast<vec4u>(v);
    let even = (wide + 0x7fffu + ((wide >> vec4(16u)) & vec4(1u))) & vec4(0xffff0000u);
    return bitcast<vec4f>(select(even, wide, (wide & vec4(0x7fffffffu)) > vec4(0x7f800000u)));
    {% else %}
    return vec4f(vec4<{{ X }}>(v));
    {% endif %}
}

{% if NORM %}
// Each thread reads and writes only its own vectors of the row.
fn normalise(first: u32, end: u32, thread: u32) {
    // A power of two that brings the row near 1, so that no square overflows or vanishes.
    let root = sqrt(p.eps);
    var peaks = vec4(root);
    for (var at = first + thread; at < end; at += THREADS) {
        peaks = max(peaks, abs(kept[at]));
    }
    {{ combine("peaks", "max", "slots", LANES * TEAMS, lane="thread") }}
    let exponent = bitcast<u32>(max(max(peaks.x, peaks.y), max(peaks.z, peaks.w))) >> 23u;
    let unit = bitcast<f32>((254u - clamp(exponent & 255u, 1u, 253u)) << 23u);

    var origin = 0.0;
    {% if NORM.centred %}
    origin = apart(load_x(first) * unit).x;
    var rough = vec4f();
    for (var at = first + thread; at < end; at += THREADS) {
        rough += apart(apart(kept[at] * unit) - origin);
    }
    {{ combine("rough", "plus", "slots", LANES * TEAMS, lane="thread") }}
    origin = apart(vec4(origin + total(rough) / f32(p.k))).x;
    {% endif %}

    var sums = vec4f();
    for (var at = first + thread; at < end; at += THREADS) {
        let v = apart(apart(kept[at] * unit) - origin);
        kept[at] = v;
        sums += vec4({{ "total(v)" if NORM.centred else "0.0" }}, total(v * v), 0.0, 0.0);
    }
    {{ combine("sums", "plus", "slots", LANES * TEAMS, lane="thread") }}
    let mean = sums.x / f32(p.k);
    let scaled_root = apart(vec4(root * unit)).x;
    // Beside a huge constant row, `eps` would vanish.
    let least = select(0.0, 1e-37, p.eps > 0.0);
    let scale = inverseSqrt(abs(sums.y / f32(p.k) - mean * mean) + max(scaled_root * scaled_root, least));
    for (var at = first + thread; at < end; at += THREADS) {
        let v = apart((kept[at] - mean) * scale);
        kept[at] = rounded(v {{ "* load_weight(at - first)" if NORM.weight else "" }} {{ "+ load_bias(at - first)" if NORM.bias else "" }});
    }
}
{% endif %}

{% for product in PRODUCTS %}
fn complete{{ loop.index0 }}(line: u32, sum: f32) -> f32 {
    let v = sum{{ " + load_bias" ~ loop.index0 ~ "(line)" if product.bias else "" }};
    {% if product.activation == "relu" %}
    return select(v, 0.0, bitcast<u32>(v) - 0x80000001u < 0x7f800000u);
    {% elif product.activation == "gelu" %}
    let size = min(abs(v), 12.0);
    let e = exp(-1.5957691216 * size * (1.0 + 0.044715 * size * size));
    return v * (select(1.0, e, v < 0.0) / (1.0 + e));
    {% else %}
    return v;
    {% endif %}
}
{% endfor %}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(num_workgroups) groups: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let vectors = p.k / 4u;
    for (var row = 0u; row < p.m; row++) {
        for (var at = row * vectors + thread; at < (row + 1u) * vectors; at += THREADS) {
            kept[at] = load_x(at);
        }
        {{ "normalise(row * vectors, (row + 1u) * vectors, thread);" if NORM else "" }}
    }
    workgroupBarrier();

    let lane = thread % {{ LANES }}u;
    let line = (group.y * groups.x + group.x) * {{ TEAMS }}u + thread / {{ LANES }}u;
    {% for row in range(COUNT) %}
    var sums{{ row }} = vec4f();
    {% endfor %}
    for (var first = lane; first < vectors; first += {{ LANES * UNROLL }}u) {
        {% for turn in range(UNROLL) %}
        let at{{ turn }} = first + {{ LANES * turn }}u;
        {% for product in PRODUCTS %}
        var own{{ turn }}_{{ loop.index0 }} = vec4f();
        if at{{ turn }} < vectors && line < p.{{ product.lines }} {
            own{{ turn }}_{{ loop.index0 }} = load_b{{ loop.index0 }}(line * vectors + at{{ turn }});
        }
        {% endfor %}
        {% endfor %}
        {% for turn in range(UNROLL) %}
        if at{{ turn }} < vectors {
            {% for row in range(COUNT) %}
            let terms{{ row }} = kept[min({{ row }}u, p.m - 1u) * vectors + at{{ turn }}];
            {% for product in PRODUCTS %}
            sums{{ row }}[{{ loop.index0 }}] += dot(own{{ turn }}_{{ loop.index0 }}, terms{{ row }});
            {% endfor %}
            {% endfor %}
        }
        {% endfor %}
    }

    {% for row in range(COUNT) %}
    {{ combine("sums" ~ row, "plus", "slots", LANES) }}
    if lane == 0u && {{ row }}u < p.m {
        {% for product in PRODUCTS if product.output %}
        if line < p.{{ product.lines }} {
            store_{{ product.output }}({{ row }}u * p.{{ product.lines }} + line, complete{{ loop.index0 }}(line, sums{{ row }}[{{ loop.index0 }}]));
        }
        {% else %}
        if line < p.n {
            finish({{ row }}u * p.n + line, {% for product in PRODUCTS %}complete{{ loop.index0 }}(line, sums{{ row }}[{{ loop.index0 }}]), {% endfor %});
        }
        {% endfor %}
    }
    {% endfor %}
}
