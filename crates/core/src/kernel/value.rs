//! The values of scalars, dimensions and parameters.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::DType;
use crate::error::{Error, Result};

/// The value of a scalar, a dimension, a type variable or a parameter.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(untagged, expecting = "expected a number, `true`, `false`, or text in quotes")]
#[non_exhaustive]
pub enum Value {
    /// A flag.
    Bool(bool),
    /// A whole number.
    Int(i64),
    /// Any other number.
    Float(f64),
    /// A word or other text.
    Text(Arc<str>),
    /// A data type. A [`Value::Text`] with a type's name is accepted in its place.
    Type(DType),
}

impl Value {
    /// Whether two are equal to the bit, as a NaN is to itself, and as 0.0 and -0.0 are not.
    #[doc(hidden)]
    pub fn is_identical(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Float(own), Self::Float(other)) => own.to_bits() == other.to_bits(),
            _ => self == other,
        }
    }

    /// As an integer, with a flag as 0 or 1.
    pub fn as_i64(&self) -> Option<i64> {
        match *self {
            Self::Bool(flag) => Some(flag.into()),
            Self::Int(number) => Some(number),
            _ => None,
        }
    }

    /// As a float, if it is a number.
    pub fn as_f64(&self) -> Option<f64> {
        match *self {
            Self::Int(number) => Some(number as f64),
            Self::Float(number) => Some(number),
            _ => None,
        }
    }

    /// As a data type, if it is one or names one.
    pub fn as_dtype(&self) -> Option<DType> {
        match self {
            Self::Type(dtype) => Some(*dtype),
            Self::Text(name) => DType::named(name),
            _ => None,
        }
    }

    /// The same value as a `dtype`, if that type can hold it.
    #[doc(hidden)]
    pub fn cast(&self, dtype: DType) -> Result<Self> {
        let whole = self.as_i64();
        let cast = match dtype {
            DType::F16 | DType::BF16 | DType::F32 | DType::F64 => self.as_f64().map(Self::Float),
            DType::I8 => whole.filter(|&n| i8::try_from(n).is_ok()).map(Self::Int),
            DType::U8 => whole.filter(|&n| u8::try_from(n).is_ok()).map(Self::Int),
            DType::I32 => whole.filter(|&n| i32::try_from(n).is_ok()).map(Self::Int),
            DType::U32 => whole.filter(|&n| u32::try_from(n).is_ok()).map(Self::Int),
            DType::I64 => whole.map(Self::Int),
            DType::Bool => whole.filter(|n| matches!(n, 0 | 1)).map(|n| Self::Bool(n == 1)),
            DType::Struct(_) => None,
        };
        cast.ok_or_else(|| Error::call(format!("{self} is not a valid {dtype}")))
    }
}

macro_rules! values {
    ($($rust:ty => $variant:ident),*) => {$(
        impl From<$rust> for Value {
            fn from(value: $rust) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}
values!(bool => Bool, i8 => Int, u8 => Int, i32 => Int, u32 => Int, i64 => Int);
values!(half::f16 => Float, half::bf16 => Float, f32 => Float, f64 => Float);
values!(&str => Text, String => Text, DType => Type);

impl From<usize> for Value {
    fn from(value: usize) -> Self {
        // A value past `i64::MAX` becomes a float, which is refused wherever an integer is needed.
        i64::try_from(value).map_or(Self::Float(value as f64), Self::Int)
    }
}

impl FromStr for Value {
    type Err = Error;

    /// Reads a number, `true`, `false` or a type's name, in any letter case.
    fn from_str(text: &str) -> Result<Self> {
        let word = text.trim().to_lowercase();
        (word.parse().map(Self::Bool).ok())
            .or_else(|| word.parse().map(Self::Int).ok())
            .or_else(|| word.parse().map(Self::Float).ok())
            .or_else(|| DType::named(&word).map(Self::Type))
            .ok_or_else(|| Error::call(format!("`{text}` is not a number, `true` or `false`")))
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bool(flag) => flag.fmt(f),
            Self::Int(number) => number.fmt(f),
            Self::Float(number) => write!(f, "{number:?}"),
            Self::Text(text) => text.fmt(f),
            Self::Type(dtype) => dtype.fmt(f),
        }
    }
}
