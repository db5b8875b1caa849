//! Scalars whose values are known only when a graph is called.

use std::fmt;
use std::ops::{Add, Div, Mul, Neg, Rem, Sub};
use std::sync::Arc;

use super::program::{Bindings, VariableId};
use crate::error::{Error, Result};
use crate::kernel::Value;

/// The most numbers and operators in one symbol, which is evaluated at every call.
const MAX_SIZE: usize = 1024;

/// A number that may differ from one call of a [`Graph`](crate::Graph) to the next.
///
/// It takes `+`, `-`, `*`, `/` and `%` with numbers and other symbols. Between integers, `/` rounds
/// down. Pass it to a job as a scalar, or to [`Tensor::narrow`](crate::Tensor::narrow). Its value
/// cannot be read, so none is baked into the graph. A mistake such as an overflow is reported where
/// the symbol is used.
///
/// A plain number converts to a constant symbol, so one function can run with and without a graph.
#[derive(Clone)]
pub struct Symbol(Arc<Node>);

struct Node {
    term: Term,
    /// Its value while it is recorded.
    example: Result<Value>,
    /// The id of the recording that it belongs to. A constant has none.
    recording: Option<u64>,
    size: usize,
}

enum Term {
    Constant,
    /// The graph's scalar with this index.
    Input(usize),
    /// The length of one axis of a tensor.
    Length(VariableId, usize),
    Apply(Operator, [Symbol; 2]),
}

#[derive(Clone, Copy, PartialEq)]
enum Operator {
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
    Power,
    FloorDivide,
}

impl Symbol {
    /// Raises it to a power. The result is a float, unless both are integers.
    #[must_use]
    pub fn pow(&self, exponent: impl Into<Self>) -> Self {
        Self::apply(Operator::Power, self.clone(), exponent.into())
    }

    /// Divides it and rounds down, even if either is a float.
    #[must_use]
    pub fn div_floor(&self, divisor: impl Into<Self>) -> Self {
        Self::apply(Operator::FloorDivide, self.clone(), divisor.into())
    }

    /// Its value, if that is the same at every call.
    pub fn constant(&self) -> Option<&Value> {
        if self.0.recording.is_none() { self.0.example.as_ref().ok() } else { None }
    }

    pub(super) fn input(recording: u64, index: usize, example: Value) -> Self {
        Self::leaf(Term::Input(index), Ok(example), Some(recording))
    }

    pub(super) fn length(recording: u64, tensor: VariableId, axis: usize, example: usize) -> Self {
        Self::leaf(Term::Length(tensor, axis), Ok(example.into()), Some(recording))
    }

    /// Its example value. Fails unless it is a constant, or belongs to this recording.
    pub(in crate::runtime) fn example(&self, recording: Option<u64>) -> Result<Value> {
        if self.0.recording.is_some() && self.0.recording != recording {
            return Err(Error::call("a symbol can be used only in the recording that made it"));
        }
        self.0.example.clone()
    }

    pub(super) fn evaluate(&self, bindings: &Bindings) -> Result<Value> {
        match &self.0.term {
            Term::Constant => self.0.example.clone(),
            Term::Input(index) => Ok(bindings.scalars[*index].clone()),
            Term::Length(tensor, axis) => Ok(bindings.tensors[*tensor].shape()[*axis].into()),
            Term::Apply(operator, [a, b]) => {
                operator.apply(&a.evaluate(bindings)?, &b.evaluate(bindings)?)
            }
        }
    }

    fn leaf(term: Term, example: Result<Value>, recording: Option<u64>) -> Self {
        Self(Arc::new(Node { term, example, recording, size: 1 }))
    }

    fn apply(operator: Operator, a: Self, b: Self) -> Self {
        let (recording, size) = (a.0.recording.or(b.0.recording), a.0.size + b.0.size + 1);
        let example = || {
            if size > MAX_SIZE {
                return Err(Error::call(format!(
                    "a symbol takes {MAX_SIZE} numbers and operators"
                )));
            }
            operator.apply(&a.example(recording)?, &b.example(recording)?)
        };
        let example = example();
        if recording.is_none() || example.is_err() {
            return Self::leaf(Term::Constant, example, None);
        }
        let symbol =
            Self(Arc::new(Node { term: Term::Apply(operator, [a, b]), example, recording, size }));
        if symbol.cancels() {
            Self::leaf(Term::Constant, symbol.0.example.clone(), None)
        } else {
            symbol
        }
    }

    /// Whether it is an integer in which all that varies cancels, as in the length of the slice
    /// from `past` to `past + 1`.
    fn cancels(&self) -> bool {
        let mut terms = Vec::new();
        matches!(self.0.example, Ok(Value::Int(_)))
            && self.add_terms(1, &mut terms).is_some()
            && terms.iter().all(|&(_, factor)| factor == 0)
    }

    /// Adds `factor` times each part of it that varies. `None` if a factor overflows.
    fn add_terms<'a>(&'a self, factor: i64, terms: &mut Vec<(&'a Self, i64)>) -> Option<()> {
        let whole = |symbol: &Self| symbol.constant()?.as_i64();
        match &self.0.term {
            Term::Constant => return Some(()),
            Term::Apply(Operator::Add, [a, b]) => {
                return a.add_terms(factor, terms).and(b.add_terms(factor, terms));
            }
            Term::Apply(Operator::Subtract, [a, b]) => {
                return a.add_terms(factor, terms).and(b.add_terms(factor.checked_neg()?, terms));
            }
            Term::Apply(Operator::Multiply, [a, b]) => {
                if let Some((other, by)) = whole(b).map(|by| (a, by)).or(whole(a).map(|by| (b, by)))
                {
                    return other.add_terms(factor.checked_mul(by)?, terms);
                }
            }
            _ => {}
        }
        match terms.iter_mut().find(|(known, _)| known.is_same_as(self)) {
            Some((_, sum)) => *sum = sum.checked_add(factor)?,
            None => terms.push((self, factor)),
        }
        Some(())
    }

    fn is_same_as(&self, other: &Self) -> bool {
        match (&self.0.term, &other.0.term) {
            (Term::Constant, Term::Constant) => self.constant() == other.constant(),
            (Term::Input(own), Term::Input(others)) => own == others,
            (Term::Length(a, i), Term::Length(b, j)) => (a, i) == (b, j),
            (Term::Apply(own, [a, b]), Term::Apply(others, [c, d])) => {
                own == others && a.is_same_as(c) && b.is_same_as(d)
            }
            _ => false,
        }
    }
}

impl Operator {
    fn apply(self, a: &Value, b: &Value) -> Result<Value> {
        let sign = ["+", "-", "*", "/", "%", "**", "//"][self as usize];
        let refuse = |why: &str| Error::call(format!("{a} {sign} {b} {why}"));
        let float = |value: &Value| value.as_f64().or(value.as_i64().map(|whole| whole as f64));
        if matches!(self, Self::Divide | Self::FloorDivide | Self::Remainder)
            && float(b) == Some(0.0)
        {
            return Err(refuse("divides by zero"));
        }
        match (a.as_i64(), b.as_i64(), float(a), float(b)) {
            (Some(a), Some(b), ..) if self != Self::Power || b >= 0 => {
                self.on_integers(a, b).map(Value::Int).ok_or_else(|| refuse("overflows"))
            }
            (.., Some(a), Some(b)) => Ok(self.on_floats(a, b).into()),
            _ => Err(refuse("needs two numbers")),
        }
    }

    fn on_integers(self, a: i64, b: i64) -> Option<i64> {
        let remainder = || {
            let truncated = a.checked_rem(b)?;
            Some(if truncated != 0 && (truncated < 0) != (b < 0) {
                truncated + b
            } else {
                truncated
            })
        };
        match self {
            Self::Add => a.checked_add(b),
            Self::Subtract => a.checked_sub(b),
            Self::Multiply => a.checked_mul(b),
            Self::Divide | Self::FloorDivide => a.checked_sub(remainder()?)?.checked_div(b),
            Self::Remainder => remainder(),
            Self::Power => a.checked_pow(b.try_into().ok()?),
        }
    }

    fn on_floats(self, a: f64, b: f64) -> f64 {
        match self {
            Self::Add => a + b,
            Self::Subtract => a - b,
            Self::Multiply => a * b,
            Self::Divide => a / b,
            Self::Remainder if a % b != 0.0 && (a < 0.0) != (b < 0.0) => a % b + b,
            Self::Remainder => a % b,
            Self::Power => a.powf(b),
            // Not `(a / b).floor()`, whose quotient may round up to a whole number.
            Self::FloorDivide => ((a - Self::Remainder.on_floats(a, b)) / b).round(),
        }
    }
}

impl<V: Into<Value>> From<V> for Symbol {
    fn from(value: V) -> Self {
        Self::leaf(Term::Constant, Ok(value.into()), None)
    }
}

impl From<&Self> for Symbol {
    fn from(symbol: &Self) -> Self {
        symbol.clone()
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident $operator:ident),*) => {$(
        impl<S: Into<Symbol>> $trait<S> for Symbol {
            type Output = Symbol;

            fn $method(self, other: S) -> Symbol {
                Symbol::apply(Operator::$operator, self, other.into())
            }
        }

        impl<S: Into<Symbol>> $trait<S> for &Symbol {
            type Output = Symbol;

            fn $method(self, other: S) -> Symbol {
                self.clone().$method(other)
            }
        }
    )*};
}
operators!(Add add Add, Sub sub Subtract, Mul mul Multiply, Div div Divide, Rem rem Remainder);

impl Neg for &Symbol {
    type Output = Symbol;

    fn neg(self) -> Symbol {
        self * -1
    }
}

impl fmt::Debug for Symbol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.constant() {
            Some(value) => write!(f, "Symbol({value})"),
            None => f.write_str("Symbol(?)"),
        }
    }
}
