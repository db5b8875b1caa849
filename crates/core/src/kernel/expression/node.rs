//! A parsed expression, and its value.

use std::cmp::Ordering;

use crate::kernel::Value;

type Outcome<T> = Result<T, String>;

/// An operator on two integers. It gives `None` if the result is undefined or overflows.
pub(crate) type Arithmetic = fn(i64, i64) -> Option<i64>;

pub(super) type Comparison = fn(Ordering) -> bool;

#[derive(Clone)]
pub(super) enum Node {
    Constant(Value),
    Slot(usize),
    /// A first operand, then each step with its name and its operand.
    Fold(Box<Node>, Vec<(&'static str, Arithmetic, Node)>),
    /// As in `1 <= n < 8`.
    Compare(Box<Node>, Vec<(Comparison, Node)>),
    Not(Box<Node>),
    All(Vec<Node>),
    Any(Vec<Node>),
    /// A condition, the value if it holds, and the value if not.
    Choose(Box<[Node; 3]>),
    SizeOf(Box<Node>),
}

pub(super) const SUMS: [(&str, Arithmetic); 2] = [("+", i64::checked_add), ("-", i64::checked_sub)];

pub(super) const PRODUCTS: [(&str, Arithmetic); 3] = [
    ("*", i64::checked_mul),
    ("//", floor_div),
    ("%", |a, b| a.checked_sub(floor_div(a, b)?.checked_mul(b)?)),
];

pub(super) const COMPARISONS: [(&str, Comparison); 6] = [
    ("==", Ordering::is_eq),
    ("!=", Ordering::is_ne),
    ("<", Ordering::is_lt),
    ("<=", Ordering::is_le),
    (">", Ordering::is_gt),
    (">=", Ordering::is_ge),
];

pub const FUNCTIONS: [(&str, Arithmetic); 5] = [
    ("min", |a, b| Some(a.min(b))),
    ("max", |a, b| Some(a.max(b))),
    ("ceil_div", |a, b| floor_div(a.checked_neg()?, b)?.checked_neg()),
    ("ceil_log", |a, base| {
        Some((a.max(1) - 1).max(1).checked_ilog(base)? as i64 + i64::from(a > 1))
    }),
    ("pow", |a, b| a.checked_pow(b.try_into().ok()?)),
];

fn floor_div(a: i64, b: i64) -> Option<i64> {
    Some(a.checked_div(b)? - i64::from(a % b != 0 && (a < 0) != (b < 0)))
}

impl Node {
    pub fn evaluate(&self, frame: &[Value]) -> Outcome<Value> {
        let holds = |node: &Self| truth(&node.evaluate(frame)?);
        // Short-circuits, so that `k > 0 and n % k == 0` is safe.
        let any_is = |nodes: &[Self], wanted: bool| {
            nodes.iter().map(holds).find(|held| *held != Ok(!wanted)).transpose()
        };
        Ok(match self {
            Self::Constant(value) => value.clone(),
            Self::Slot(slot) => frame[*slot].clone(),
            Self::Fold(first, steps) => {
                let mut left = first.evaluate(frame)?;
                for (name, step, operand) in steps {
                    left = apply(name, *step, &left, &operand.evaluate(frame)?)?;
                }
                left
            }
            Self::Compare(first, links) => {
                let mut left = first.evaluate(frame)?;
                for (comparison, operand) in links {
                    let right = operand.evaluate(frame)?;
                    if !comparison(order(&left, &right)?) {
                        return Ok(false.into());
                    }
                    left = right;
                }
                true.into()
            }
            Self::Not(node) => (!holds(node)?).into(),
            Self::All(nodes) => any_is(nodes, false)?.is_none().into(),
            Self::Any(nodes) => any_is(nodes, true)?.is_some().into(),
            Self::Choose(parts) => parts[if holds(&parts[0])? { 1 } else { 2 }].evaluate(frame)?,
            Self::SizeOf(node) => {
                let value = node.evaluate(frame)?;
                value.as_dtype().ok_or_else(|| format!("{value} is not a type"))?.size().into()
            }
        })
    }
}

/// One step of arithmetic: on integers if both are, and otherwise on floats.
pub fn apply(name: &str, step: Arithmetic, left: &Value, right: &Value) -> Outcome<Value> {
    if let Some((left, right)) = left.as_i64().zip(right.as_i64()) {
        return step(left, right).map(Value::Int).ok_or_else(|| match right {
            0 if name != "ceil_log" => "it divides by zero".into(),
            _ => format!("`{name}` of {left} and {right} is no 64-bit integer"),
        });
    }
    let float = |value: &Value| {
        value
            .as_f64()
            .or(value.as_i64().map(|flag| flag as f64))
            .ok_or_else(|| format!("{value} is not a number"))
    };
    let (a, b) = (float(left)?, float(right)?);
    Ok(Value::Float(match name {
        "+" => a + b,
        "-" => a - b,
        "*" => a * b,
        "min" => a.min(b),
        "max" => a.max(b),
        "pow" => a.powf(b),
        _ => return Err(format!("`{name}` takes integers, and not {left} and {right}")),
    }))
}

pub(super) fn truth(value: &Value) -> Outcome<bool> {
    value.as_i64().map(|n| n != 0).ok_or_else(|| format!("{value} is neither true nor false"))
}

fn order(a: &Value, b: &Value) -> Outcome<Ordering> {
    let is_word = |value: &Value| matches!(value, Value::Text(_) | Value::Type(_));
    if is_word(a) && is_word(b) {
        return Ok(a.to_string().cmp(&b.to_string()));
    }
    (a.as_i64().zip(b.as_i64()).map(|(a, b)| a.cmp(&b)))
        .or_else(|| a.as_f64()?.partial_cmp(&b.as_f64()?))
        .ok_or_else(|| format!("{a} and {b} cannot be compared"))
}
