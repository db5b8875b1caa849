// What each reduction keeps of some elements: a State, which is Packed into words between passes.
// `single` takes one element, with its row's first as `origin`. `State()` stands for none.

{% if KIND in ["max", "argmax"] %}
// A key that orders the values, with NaN on top, and the complement of the index, so that the
// larger state has the larger value, or else the earlier one.
alias State = vec2u;
alias Packed = vec2u;

fn single(v: vec2<Number>, origin: vec2<Number>, index: u32) -> State {
    let bits = bitcast<u32>(v.x);
    {% if NUMBER == "f32" %}
    let size = bits & 0x7fffffffu;
    return State(select(select(0x80000000u + size, 0x80000000u - size, bits > size), ~0u, size > 0x7f800000u), ~index);
    {% else %}
    return State(bits{{ " ^ 0x80000000u" if T == "i32" else "" }}, ~index);
    {% endif %}
}

fn merge(a: State, b: State) -> State {
    return select(a, b, b.x > a.x || (b.x == a.x && b.y > a.y));
}

fn pack(state: State) -> Packed { return state; }
fn unpack(words: Packed) -> State { return words; }

fn result(state: State, row: u32) -> Result {
    {% if KIND == "argmax" %}
    return ~state.y;
    {% else %}
    let at = row * p.LENGTH + ~state.y;
    return x[at / {{ WIDTH }}u]{{ "[at % 4u]" if WIDTH == 4 else "" }};
    {% endif %}
}

{% elif KIND == "correlation" %}
// The means, and the sums of xx, yy and xy about them. No two large numbers are ever subtracted.
struct State { sums: vec3f, count: f32, mean: vec2f }
alias Packed = array<vec4u, 2>;

fn single(v: vec2f, origin: vec2f, index: u32) -> State {
    return State(vec3f(), 1.0, v - origin);
}

fn merge(a: State, b: State) -> State {
    let count = a.count + b.count;
    let share = b.count / max(count, 1.0);
    let gap = b.mean - a.mean;
    return State(a.sums + b.sums + gap.xyx * gap.xyy * (a.count * share), count, a.mean + gap * share);
}

fn pack(state: State) -> Packed {
    return Packed(bitcast<vec4u>(vec4f(state.sums, state.count)), bitcast<vec4u>(state.mean.xyxy));
}

fn unpack(words: Packed) -> State {
    let first = bitcast<vec4f>(words[0]);
    return State(first.xyz, first.w, bitcast<vec4f>(words[1]).xy);
}

fn result(state: State, row: u32) -> Result {
    return Result(state.sums.z / (sqrt(state.sums.x) * sqrt(state.sums.y)));
}

{% else %}
alias State = Number;
alias Packed = u32;

fn single(v: vec2<Number>, origin: vec2<Number>, index: u32) -> State {
    return {{ { "sum": "v.x", "mean": "v.x", "dot": "v.x * v.y", "mse": "(v.x - v.y) * (v.x - v.y)", "mae": "abs(v.x - v.y)" }[KIND] }};
}

fn merge(a: State, b: State) -> State { return a + b; }
fn pack(state: State) -> Packed { return bitcast<u32>(state); }
fn unpack(words: Packed) -> State { return bitcast<State>(words); }

fn result(state: State, row: u32) -> Result {
    return Result(state{{ "" if KIND in ["sum", "dot"] else " / f32(p.LENGTH)" }});
}
{% endif %}
