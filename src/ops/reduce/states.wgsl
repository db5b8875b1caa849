// What each reduction keeps of some elements: a State, which is Packed into words between passes.
// `single` takes one element, with its row's first as `origin`. `State()` stands for none.
{% include "../units.wgsl" %}

{% if T == "i64" %}
// The two words of a sum. Or those of the maximum with its sign flipped, so that they order it, and
// the complement of its index.
alias State = vec4u;
alias Packed = vec4u;

fn single(v: Pair, origin: Pair, index: u32) -> State {
    return State(v.x, v.y{{ "" if KIND == "sum" else " ^ 0x80000000u" }}, ~index, 0u);
}

fn merge(a: State, b: State) -> State {
    {% if KIND == "sum" %}
    return State(a.x + b.x, a.y + b.y + u32(a.x + b.x < a.x), 0u, 0u);
    {% else %}
    return select(a, b, b.y > a.y || (b.y == a.y && (b.x > a.x || (b.x == a.x && b.z > a.z))));
    {% endif %}
}

fn pack(state: State) -> Packed { return state; }
fn unpack(words: Packed) -> State { return words; }

fn result(state: State, row: u32) -> Result {
    return {{ { "sum": "state.xy", "max": "state.xy ^ vec2(0u, 0x80000000u)", "argmax": "~state.z" }[KIND] }};
}

{% elif KIND in ["max", "argmax"] %}
// A key that orders the values, with NaN on top, and the complement of the index, so that the
// larger state has the larger value, or else the earlier one.
alias State = vec2u;
alias Packed = vec2u;

fn single(v: Pair, origin: Pair, index: u32) -> State {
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
    return load_x(at / {{ WIDTH }}u){{ "[at % 4u]" if WIDTH == 4 else "" }};
    {% endif %}
}

{% elif KIND == "correlation" %}
// The means, and the sums of xx, yy and xy about them, in a unit for x and one for y. No two large
// numbers are ever subtracted.
struct State { sums: vec3f, count: f32, mean: vec2f, units: vec2u }
alias Packed = array<vec4u, 2>;

fn single(v: vec2f, origin: vec2f, index: u32) -> State {
    let gap = 0.5 * v - vec2(halved(origin.x), halved(origin.y));
    let units = vec2(unit_of(gap.x), unit_of(gap.y));
    return State(vec3f(), 1.0, gap * vec2(per(units.x), per(units.y)), units);
}

fn in_units(state: State, units: vec2u) -> State {
    let by = vec2(change(state.units.x, units.x), change(state.units.y, units.y));
    return State(state.sums * by.xyx * by.xyy, state.count, state.mean * by, units);
}

fn merge(first: State, second: State) -> State {
    let units = max(first.units, second.units);
    let a = in_units(first, units);
    let b = in_units(second, units);
    let count = a.count + b.count;
    let share = b.count / max(count, 1.0);
    let gap = b.mean - a.mean;
    return State(a.sums + b.sums + gap.xyx * gap.xyy * (a.count * share), count, a.mean + gap * share, units);
}

fn pack(state: State) -> Packed {
    return Packed(bitcast<vec4u>(vec4f(state.sums, state.count)), vec4(bitcast<vec2u>(state.mean), state.units));
}

fn unpack(words: Packed) -> State {
    let first = bitcast<vec4f>(words[0]);
    return State(first.xyz, first.w, bitcast<vec2f>(words[1].xy), words[1].zw);
}

fn result(state: State, row: u32) -> Result {
    return Result(state.sums.z / (sqrt(state.sums.x) * sqrt(state.sums.y)));
}

{% elif IS_FLOAT_SUM %}
// A sum in the product of two units, which is 1 where their exponents add up to 254.
struct State { sum: f32, unit: u32 }
alias Packed = vec2u;

const ONE = 254u;

fn term(v: vec2f) -> f32 {
    return {{ { "sum": "v.x", "mean": "v.x", "dot": "v.x * v.y", "mse": "(v.x - v.y) * (v.x - v.y)", "mae": "abs(v.x - v.y)" }[KIND] }};
}

// Whether a few terms with this sum can have neither overflowed nor vanished.
fn is_moderate(sum: f32) -> bool {
    return unit_of(sum) - 67u <= 120u;
}

fn single(v: vec2f, origin: vec2f, index: u32) -> State {
    let gap = 0.5 * v.x - halved(v.y);
    let factors = {{ { "sum": "vec2(v.x, 1.0)", "mean": "vec2(v.x, 1.0)", "dot": "v", "mse": "vec2(gap)", "mae": "vec2(abs(gap), 2.0)" }[KIND] }};
    let units = vec2(unit_of(factors.x), unit_of(factors.y));
    // By their bits, or a compiler might multiply the factors first.
    let scaled = bitcast<vec2f>(bitcast<vec2u>(factors) - ((units - 127u) << vec2(23u)));
    let fractions = select(factors * per(0u), scaled, units != vec2(0u));
    let sum = select(fractions.x * fractions.y, factors.x * factors.y, max(size_of(factors.x), size_of(factors.y)) >= 0x7f800000u);
    return State(sum, select(units.x + units.y{{ " + 2u" if KIND == "mse" else "" }}, 0u, size_of(sum) == 0u));
}

fn size_of(v: f32) -> u32 {
    return bitcast<u32>(v) & 0x7fffffffu;
}

fn merge(a: State, b: State) -> State {
    let unit = max(a.unit, b.unit);
    let sum = a.sum * change(a.unit, unit) + b.sum * change(b.unit, unit);
    // Terms that have cancelled leave no large unit behind.
    return State(sum, select(unit, 0u, size_of(sum) == 0u));
}

fn pack(state: State) -> Packed { return Packed(bitcast<u32>(state.sum), state.unit); }
fn unpack(words: Packed) -> State { return State(bitcast<f32>(words.x), words.y); }

fn result(state: State, row: u32) -> Result {
    let parts = frexp(state.sum{{ "" if KIND in ["sum", "dot"] else " / f32(p.LENGTH)" }});
    let exponent = parts.exp + i32(state.unit) - i32(ONE);
    let bits = bitcast<u32>(parts.fract);
    // The fraction's own exponent is 126. Past the largest is an infinity, and below the least 0.
    let size = select(select(size_of(parts.fract) + (u32(exponent) << 23u), 0x7f800000u, exponent > 128), 0u, exponent < -125);
    let is_plain = size_of(state.sum) - 1u < 0x7f7fffffu && size_of(parts.fract) != 0u;
    return Result(select(state.sum, bitcast<f32>(size | (bits & 0x80000000u)), is_plain));
}

{% else %}
alias State = Number;
alias Packed = u32;

fn single(v: Pair, origin: Pair, index: u32) -> State { return v.x; }
fn merge(a: State, b: State) -> State { return a + b; }
fn pack(state: State) -> Packed { return bitcast<u32>(state); }
fn unpack(words: Packed) -> State { return bitcast<State>(words); }
fn result(state: State, row: u32) -> Result { return state; }
{% endif %}
