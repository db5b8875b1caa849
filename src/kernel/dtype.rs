//! The types of elements, and how they lie in memory.

use std::any::TypeId;
use std::fmt;
use std::str::FromStr;

use bytemuck::{Pod, pod_read_unaligned};
use half::f16;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::error::{Error, Result, suggest};

/// The largest tensor: 1 TiB, which keeps every sum and product of sizes far from overflow.
pub(super) const MAX_TENSOR_BYTES: u64 = 1 << 40;

const MAX_RANK: usize = 32;

/// The type of a tensor's elements, or of a scalar.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum DType {
    /// A 16-bit float: [`f16`](struct@f16).
    F16,
    /// A 32-bit float.
    F32,
    /// A 64-bit float.
    F64,
    /// A signed byte. A shader sees four in each `u32`.
    I8,
    /// An unsigned byte. A shader sees four in each `u32`.
    U8,
    /// A signed 32-bit integer.
    I32,
    /// An unsigned 32-bit integer.
    U32,
    /// A flag. Only scalars have this type, and a shader sees a `u32`.
    Bool,
    /// Any other plain data of this many bytes. The operation that takes it knows its fields.
    Struct(usize),
}

pub(super) const NAMED: [(&str, DType); 8] = [
    ("f16", DType::F16),
    ("f32", DType::F32),
    ("f64", DType::F64),
    ("i8", DType::I8),
    ("u8", DType::U8),
    ("i32", DType::I32),
    ("u32", DType::U32),
    ("bool", DType::Bool),
];

impl DType {
    /// The type of a tensor of `T`.
    pub fn of<T: Pod>() -> Self {
        let numbers = [
            (TypeId::of::<f16>(), Self::F16),
            (TypeId::of::<f32>(), Self::F32),
            (TypeId::of::<f64>(), Self::F64),
            (TypeId::of::<i8>(), Self::I8),
            (TypeId::of::<u8>(), Self::U8),
            (TypeId::of::<i32>(), Self::I32),
            (TypeId::of::<u32>(), Self::U32),
        ];
        let number = numbers.into_iter().find(|&(id, _)| id == TypeId::of::<T>());
        number.map_or(Self::Struct(size_of::<T>()), |(_, dtype)| dtype)
    }

    /// The bytes in one element.
    pub fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 => 1,
            Self::F16 => 2,
            Self::F32 | Self::I32 | Self::U32 | Self::Bool => 4,
            Self::F64 => 8,
            Self::Struct(bytes) => bytes,
        }
    }

    pub(super) fn named(name: &str) -> Option<Self> {
        NAMED.iter().find(|(known, _)| *known == name).map(|&(_, dtype)| dtype)
    }

    pub(crate) fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::F32 | Self::F64)
    }

    /// The least and the greatest finite number.
    pub(super) fn bounds(self) -> [f64; 2] {
        match self {
            Self::F16 => [f16::MIN.into(), f16::MAX.into()],
            Self::F32 => [f32::MIN.into(), f32::MAX.into()],
            Self::F64 => [f64::MIN, f64::MAX],
            Self::I8 => [i8::MIN.into(), i8::MAX.into()],
            Self::U8 | Self::Struct(_) => [0.0, u8::MAX.into()],
            Self::I32 => [i32::MIN.into(), i32::MAX.into()],
            Self::U32 => [0.0, u32::MAX.into()],
            Self::Bool => [0.0, 1.0],
        }
    }

    /// The most by which rounding changes a number, as a share of it. Integers are exact.
    pub(super) fn roundoff(self) -> f64 {
        match self {
            Self::F16 => f64::from(f16::EPSILON) / 2.0,
            Self::F32 => f64::from(f32::EPSILON) / 2.0,
            Self::F64 => f64::EPSILON / 2.0,
            Self::I8 | Self::U8 | Self::I32 | Self::U32 | Self::Bool | Self::Struct(_) => 0.0,
        }
    }

    /// The least size of a float that has its full precision.
    pub(super) fn least_normal(self) -> f64 {
        match self {
            Self::F16 => f16::MIN_POSITIVE.into(),
            Self::F32 => f32::MIN_POSITIVE.into(),
            Self::F64 => f64::MIN_POSITIVE,
            Self::I8 | Self::U8 | Self::I32 | Self::U32 | Self::Bool | Self::Struct(_) => 0.0,
        }
    }

    /// The nearest number that this type holds.
    pub(super) fn nearest(self, number: f64) -> f64 {
        let mut bytes = [0; 8];
        self.store(number, &mut bytes);
        self.load(&bytes)
    }

    /// A number with no more digits than this type has.
    pub(super) fn show(self, number: f64) -> String {
        match self {
            Self::F16 | Self::F32 => format!("{:?}", number as f32),
            Self::F64 => format!("{number:?}"),
            Self::I8 | Self::U8 | Self::I32 | Self::U32 | Self::Bool | Self::Struct(_) => {
                number.to_string()
            }
        }
    }

    /// The number at the start of `bytes`. An f64 holds one of any type exactly.
    #[inline]
    pub(super) fn load(self, bytes: &[u8]) -> f64 {
        match self {
            Self::F16 => pod_read_unaligned::<f16>(&bytes[..2]).into(),
            Self::F32 => pod_read_unaligned::<f32>(&bytes[..4]).into(),
            Self::F64 => pod_read_unaligned(&bytes[..8]),
            Self::I8 => (bytes[0] as i8).into(),
            Self::U8 | Self::Struct(_) => bytes[0].into(),
            Self::I32 => pod_read_unaligned::<i32>(&bytes[..4]).into(),
            Self::U32 | Self::Bool => pod_read_unaligned::<u32>(&bytes[..4]).into(),
        }
    }

    /// Puts the nearest number of this type at the start of `bytes`.
    #[inline]
    pub(super) fn store(self, number: f64, bytes: &mut [u8]) {
        let mut put = |new: &[u8]| bytes[..new.len()].copy_from_slice(new);
        match self {
            Self::F16 => put(&f16::from_f64(number).to_ne_bytes()),
            Self::F32 => put(&(number as f32).to_ne_bytes()),
            Self::F64 => put(&number.to_ne_bytes()),
            Self::I8 => put(&(number as i8).to_ne_bytes()),
            Self::U8 | Self::Struct(_) => put(&[number as u8]),
            Self::I32 => put(&(number as i32).to_ne_bytes()),
            Self::U32 | Self::Bool => put(&(number as u32).to_ne_bytes()),
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match NAMED.iter().find(|(_, dtype)| dtype == self) {
            Some((name, _)) => f.write_str(name),
            None => write!(f, "{}-byte structs", self.size()),
        }
    }
}

impl FromStr for DType {
    type Err = Error;

    /// Reads a name such as `f32`, in any letter case.
    fn from_str(name: &str) -> Result<Self> {
        Self::named(&name.to_lowercase()).ok_or_else(|| {
            let hint = suggest(name, NAMED.map(|(name, _)| name));
            Error::call(format!("there is no type `{name}`{hint}"))
        })
    }
}

impl Serialize for DType {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for DType {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

/// The numbers in one element: one for a plain type, and one for each of a struct's.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Layout {
    pub dtype: DType,
    pub fields: Vec<Field>,
}

#[derive(Debug, Clone, PartialEq)]
pub(super) struct Field {
    /// The way to it from the element, such as `.position[2]`.
    pub path: String,
    pub offset: usize,
    pub dtype: DType,
}

impl Layout {
    /// See [`TensorArg::check_fields`](super::TensorArg::check_fields).
    pub fn check_fields(&self, numbers: &[(String, usize, DType)]) -> Result<(), String> {
        let is_word = |dtype| matches!(dtype, DType::I32 | DType::U32);
        let member = |field: &'_ Field| field.path.split(['.', '[']).nth(1).map(str::to_owned);
        let members = Vec::from_iter(self.fields.iter().map(member));
        for (field, own) in self.fields.iter().zip(&members).filter(|(_, own)| own.is_some()) {
            let theirs = numbers.iter().find(|&&(_, offset, _)| offset == field.offset);
            let found = match theirs {
                None => "no number".into(),
                Some((name, ..))
                    if own.as_ref() != Some(name) && members.contains(&Some(name.clone())) =>
                {
                    format!("`{name}`")
                }
                // A shader has words for the types that it lacks.
                Some(&(.., it))
                    if it == field.dtype
                        || is_word(field.dtype) && (it.size() < 4 || is_word(it)) =>
                {
                    continue;
                }
                Some((name, _, dtype)) => format!("the {dtype} of `{name}`"),
            };
            return Err(format!(
                "the shader's struct has the {} `{}` at offset {}, where the array has {found}; \
                 give its dtype the offsets and the `itemsize` of the shader's struct",
                field.dtype,
                &field.path[1..],
                field.offset
            ));
        }
        Ok(())
    }
}

impl From<DType> for Layout {
    fn from(dtype: DType) -> Self {
        Self { dtype, fields: vec![Field { path: String::new(), offset: 0, dtype }] }
    }
}

/// On a GPU, a tensor ends in zeros up to a multiple of this, which is one `vec4`.
pub(crate) const PADDING: usize = 16;

pub(crate) fn padded(len: usize) -> usize {
    len.max(1).next_multiple_of(PADDING)
}

/// The size of a tensor, or the limit that it passes.
pub(crate) fn tensor_bytes(shape: &[usize], dtype: DType) -> Result<usize> {
    if matches!(dtype, DType::Bool | DType::Struct(0)) {
        return Err(Error::call(format!("a tensor cannot hold {dtype}")));
    }
    if shape.len() > MAX_RANK {
        let rank = shape.len();
        return Err(Error::call(format!("a tensor has at most {MAX_RANK} axes, not {rank}")));
    }
    // An empty axis counts as one here, so that the other axes are bounded too.
    let bound = shape.iter().try_fold(dtype.size(), |bytes, &axis| bytes.checked_mul(axis.max(1)));
    match bound {
        Some(bound) if bound as u64 <= MAX_TENSOR_BYTES && bound <= isize::MAX as usize => {
            Ok(shape.iter().product::<usize>() * dtype.size())
        }
        _ => {
            Err(Error::call(format!("the shape {shape:?} is past the limit of 1 TiB for a tensor")))
        }
    }
}
