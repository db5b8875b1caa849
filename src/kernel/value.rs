//! The types of tensors and scalars.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// The type of a tensor's elements, or of a scalar.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum DType {
    /// A 32-bit float.
    F32,
    /// A signed 32-bit integer.
    I32,
    /// An unsigned 32-bit integer.
    U32,
    /// A flag. Only scalars have this type, and a shader sees a `u32`.
    Bool,
}

impl DType {
    /// The bytes in one element.
    pub fn size(self) -> usize {
        4
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::F32 => "f32",
            Self::I32 => "i32",
            Self::U32 => "u32",
            Self::Bool => "bool",
        })
    }
}

/// A Rust type that a tensor can hold: `f32`, `i32` or `u32`.
pub trait Element: bytemuck::Pod + Send + Sync + sealed::Sealed {
    /// Its name in a signature.
    const DTYPE: DType;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $rust {}

        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}
elements!(f32 => F32, i32 => I32, u32 => U32);

/// The value of a scalar, a dimension or a parameter.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(untagged, expecting = "expected a number, `true` or `false`")]
#[non_exhaustive]
pub enum Value {
    /// A flag.
    Bool(bool),
    /// A whole number.
    Int(i64),
    /// Any other number.
    Float(f64),
}

impl Value {
    /// As an integer, with a flag as 0 or 1.
    pub fn as_i64(&self) -> Option<i64> {
        match *self {
            Self::Bool(flag) => Some(flag.into()),
            Self::Int(number) => Some(number),
            Self::Float(_) => None,
        }
    }

    /// As a float, if it is a number.
    pub fn as_f64(&self) -> Option<f64> {
        match *self {
            Self::Bool(_) => None,
            Self::Int(number) => Some(number as f64),
            Self::Float(number) => Some(number),
        }
    }

    /// The same value as a `dtype`, if that type can hold it.
    pub(crate) fn cast(&self, dtype: DType) -> Result<Self> {
        let whole = self.as_i64();
        let cast = match dtype {
            DType::F32 => self.as_f64().map(Self::Float),
            DType::I32 => whole.filter(|&n| i32::try_from(n).is_ok()).map(Self::Int),
            DType::U32 => whole.filter(|&n| u32::try_from(n).is_ok()).map(Self::Int),
            DType::Bool => whole.filter(|n| matches!(n, 0 | 1)).map(|n| Self::Bool(n == 1)),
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
values!(bool => Bool, i32 => Int, u32 => Int, i64 => Int, f32 => Float, f64 => Float);

impl From<usize> for Value {
    fn from(value: usize) -> Self {
        // Too large for every integer type either way, so the refusal comes where it is used.
        i64::try_from(value).map_or(Self::Float(value as f64), Self::Int)
    }
}

impl FromStr for Value {
    type Err = Error;

    /// Reads a number, or `true` or `false` in any letter case.
    fn from_str(text: &str) -> Result<Self> {
        let word = text.trim().to_lowercase();
        (word.parse().map(Self::Bool).ok())
            .or_else(|| word.parse().map(Self::Int).ok())
            .or_else(|| word.parse().map(Self::Float).ok())
            .ok_or_else(|| Error::call(format!("`{text}` is not a number, `true` or `false`")))
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bool(flag) => flag.fmt(f),
            Self::Int(number) => number.fmt(f),
            Self::Float(number) => write!(f, "{number:?}"),
        }
    }
}
