// For a few rows of `a`, where the time goes into reading the weights once. To keep up with memory, a
// weight may cost only about three instructions: one to mask it, one to subtract its zero, and one to
// multiply and add. So `a` is widened once for ROWS rows, and a scale multiplies a whole load's sum.
{% from "../combine.wgsl" import combine %}
{% from "../elements.wgsl" import enable, input, output %}
{% set SUMS = ROWS * COUNT %}
{{ enable([T]) }}

struct Params { m: u32, n: u32, k: u32 }

@group(0) @binding(0) var<storage, read> a: array<{{ "vec4f" if T == "f32" else "vec4u" }}>;
@group(0) @binding(1) var<storage, read> weights: array<vec4u>;
{{ input("scales", 2, T) }}
{{ input("zeros", 3, T) }}
{{ output("c", 4, T) }}
@group(0) @binding(5) var<uniform> p: Params;

{% if supports_subgroups %}
// The sums of each subgroup, which has at least four threads.
var<workgroup> slots: array<array<f32, {{ SUMS }}>, {{ LANES // 4 }}>;
{% else %}
var<workgroup> slots: array<f32, {{ LANES }}>;

fn plus(a: f32, b: f32) -> f32 {
    return a + b;
}
{% endif %}

// Eight neighbours of `a`. `at` counts eights.
fn eight(at: u32) -> array<vec4f, 2> {
    {% if T == "f32" %}
    return array(a[2u * at], a[2u * at + 1u]);
    {% else %}
    let words = a[at];
    {% if T == "f16" %}
    return array(vec4(unpack2x16float(words.x), unpack2x16float(words.y)), vec4(unpack2x16float(words.z), unpack2x16float(words.w)));
    {% else %}
    let even = bitcast<vec4f>(words << vec4(16u));
    let odd = bitcast<vec4f>(words & vec4(0xffff0000u));
    return array(vec4(even.x, odd.x, even.y, odd.y), vec4(even.z, odd.z, even.w, odd.w));
    {% endif %}
    {% endif %}
}

// Four weights, from the low half of a word or from all of it, less their zero. Converting an integer
// is slow. So each is left in place among the digits of a float whose exponent makes its lowest bit
// worth 1, and that float's own value, its `bias`, is subtracted. Both steps are exact.
fn four(word: u32, bias: vec4f, zero: f32) -> vec4f {
    {% if bits == 4 %}
    let digits = vec4(word) & vec4(0xfu, 0xf0u, 0xf00u, 0xf000u);
    {% else %}
    let digits = vec4(word, word, word >> 16u, word >> 16u) & vec4(0xffu, 0xff00u, 0xffu, 0xff00u);
    {% endif %}
    let biased = bitcast<vec4f>(digits | bitcast<vec4u>(bias));
    return {{ "(biased - bias) - zero" if has_zeros else "biased - (bias + zero)" }};
}

fn add_products(sum: f32, w: vec4f, v: vec4f) -> f32 {
    return sum + w.x * v.x + w.y * v.y + w.z * v.z + w.w * v.w;
}

@compute @workgroup_size({{ LANES }})
fn main(
    @builtin(workgroup_id) workgroup: vec3u,
    @builtin(num_workgroups) workgroups: vec3u,
    @builtin(local_invocation_index) thread: u32,
    {% if supports_subgroups %}
    @builtin(subgroup_id) subgroup: u32,
    @builtin(num_subgroups) subgroups: u32,
    @builtin(subgroup_invocation_id) lane: u32,
    {% endif %}
) {
    // The rows past the last repeat it, and are not stored.
    let first = (workgroup.y * workgroups.x + workgroup.x) * {{ ROWS }}u;
    let loads = p.k / {{ SPAN }}u;
    // The top bit of k is 0. It hides the constants, which a driver would add to a zero first.
    let powers = {{ "vec4(0x1p23f, 0x1p19f, 0x1p15f, 0x1p11f)" if bits == 4 else "vec4(0x1p23f, 0x1p15f, 0x1p23f, 0x1p15f)" }};
    let bias = bitcast<vec4f>(bitcast<vec4u>(powers) | vec4(p.k >> 31u));
    {% for row in range(ROWS) %}
    let start{{ row }} = min(first + {{ row }}u, p.n - 1u) * loads;
    {% for line in range(COUNT) %}
    var sum{{ row }}_{{ line }} = 0.0;
    {% endfor %}
    {% endfor %}

    for (var at = thread; at < loads; at += {{ LANES }}u) {
        {% for row in range(ROWS) %}
        let words{{ row }} = weights[start{{ row }} + at];
        {% endfor %}
        {% for row in range(ROWS) %}
        let group{{ row }} = (start{{ row }} + at) / {{ group // SPAN }}u;
        let scale{{ row }} = load_scales(group{{ row }});
        let zero{{ row }} = {{ "load_zeros(group" ~ row ~ ")" if has_zeros else pow(2, bits - 1) ~ ".0f" }};
        {% for line in range(COUNT) %}
        var part{{ row }}_{{ line }} = 0.0;
        {% endfor %}
        {% endfor %}

        {% for piece in range(SPAN // 8) %}
        {
            {% for line in range(COUNT) %}
            let v{{ line }} = eight((min({{ line }}u, p.m - 1u) * loads + at) * {{ SPAN // 8 }}u + {{ piece }}u);
            {% endfor %}
            {% for row in range(ROWS) %}{% for half in range(2) %}
            {% set word = "[" ~ piece ~ "] >> " ~ 16 * half ~ "u" if bits == 4 else "[" ~ (2 * piece + half) ~ "]" %}
            let w{{ row }}_{{ half }} = four(words{{ row }}{{ word }}, bias, zero{{ row }});
            {% for line in range(COUNT) %}
            part{{ row }}_{{ line }} = add_products(part{{ row }}_{{ line }}, w{{ row }}_{{ half }}, v{{ line }}[{{ half }}]);
            {% endfor %}
            {% endfor %}{% endfor %}
        }
        {% endfor %}

        {% for row in range(ROWS) %}{% for line in range(COUNT) %}
        sum{{ row }}_{{ line }} += scale{{ row }} * part{{ row }}_{{ line }};
        {% endfor %}{% endfor %}
    }

    // Each of the first threads stores one result.
    var total = 0.0;
    {% for line in range(COUNT) %}{% for row in range(ROWS) %}
    {% set sum, own = "sum" ~ row ~ "_" ~ line, line * ROWS + row %}
    {% if supports_subgroups %}
    {{ sum }} = subgroupAdd({{ sum }});
    if lane == 0u {
        slots[subgroup][{{ own }}] = {{ sum }};
    }
    {% else %}
    {{ combine(sum, "plus", "slots", LANES, lane="thread") }}
    total = select(total, {{ sum }}, thread == {{ own }}u);
    {% endif %}
    {% endfor %}{% endfor %}
    {% if supports_subgroups %}
    workgroupBarrier();
    for (var other = 0u; other < subgroups; other++) {
        total += slots[other][thread % {{ SUMS }}u];
    }
    {% endif %}
    let row = first + thread % {{ ROWS }}u;
    let line = thread / {{ ROWS }}u;
    if line < p.m && row < p.n {
        store_c(line * p.n + row, total);
    }
}
