//! Element types, and their layout in memory.

use std::any::TypeId;
use std::fmt;
use std::str::FromStr;

use bytemuck::{CheckedBitPattern, NoUninit, Pod, pod_read_unaligned};
use half::{bf16, f16};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::error::{Error, Result, suggest};

/// The largest tensor: 1 TiB, which keeps every sum and product of sizes far from overflow.
pub(super) const MAX_TENSOR_BYTES: u64 = 1 << 40;

const MAX_RANK: usize = 32;

/// A Rust type that a tensor can hold: a number, `bool`, or a struct that is [`Pod`].
pub trait Element: NoUninit + CheckedBitPattern<Bits: Pod> {}

impl<T: NoUninit + CheckedBitPattern<Bits: Pod>> Element for T {}

/// The type of a tensor's elements, or of a scalar.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum DType {
    /// A 16-bit float: [`f16`](struct@f16).
    F16,
    /// The upper half of an f32: [`bf16`](struct@bf16). A shader sees two in each `u32`.
    BF16,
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
    /// A signed 64-bit integer. A shader sees an `i64`, or a pair of `u32`.
    I64,
    /// A flag. In a tensor it is a byte, and a shader sees four in each `u32`. A scalar is a `u32`.
    Bool,
    /// Any other plain data of this many bytes. The operation that takes it knows its fields.
    Struct(usize),
}

/// The name of each type but structs. The compiler cannot tell if a new type is missing from this
/// list, or from the one in [`DType::of`].
pub(super) const NAMED: [(&str, DType); 10] = [
    ("f16", DType::F16),
    ("bf16", DType::BF16),
    ("f32", DType::F32),
    ("f64", DType::F64),
    ("i8", DType::I8),
    ("u8", DType::U8),
    ("i32", DType::I32),
    ("u32", DType::U32),
    ("i64", DType::I64),
    ("bool", DType::Bool),
];

impl DType {
    /// The type of a tensor of `T`.
    pub fn of<T: Element>() -> Self {
        let numbers = [
            (TypeId::of::<f16>(), Self::F16),
            (TypeId::of::<bf16>(), Self::BF16),
            (TypeId::of::<f32>(), Self::F32),
            (TypeId::of::<f64>(), Self::F64),
            (TypeId::of::<i8>(), Self::I8),
            (TypeId::of::<u8>(), Self::U8),
            (TypeId::of::<i32>(), Self::I32),
            (TypeId::of::<u32>(), Self::U32),
            (TypeId::of::<i64>(), Self::I64),
            (TypeId::of::<bool>(), Self::Bool),
        ];
        let number = numbers.into_iter().find(|&(id, _)| id == TypeId::of::<T>());
        number.map_or(Self::Struct(size_of::<T>()), |(_, dtype)| dtype)
    }

    /// The bytes in one element.
    pub fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 | Self::Bool => 1,
            Self::F16 | Self::BF16 => 2,
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::F64 | Self::I64 => 8,
            Self::Struct(bytes) => bytes,
        }
    }

    #[doc(hidden)]
    pub fn named(name: &str) -> Option<Self> {
        NAMED.iter().find(|(known, _)| *known == name).map(|&(_, dtype)| dtype)
    }

    /// The bits in a float's significand, with the implicit one. `None` for any other type.
    fn significant_bits(self) -> Option<u32> {
        match self {
            Self::F16 => Some(f16::MANTISSA_DIGITS),
            Self::BF16 => Some(bf16::MANTISSA_DIGITS),
            Self::F32 => Some(f32::MANTISSA_DIGITS),
            Self::F64 => Some(f64::MANTISSA_DIGITS),
            Self::I8 | Self::U8 | Self::I32 | Self::U32 | Self::I64 => None,
            Self::Bool | Self::Struct(_) => None,
        }
    }

    #[doc(hidden)]
    pub fn is_float(self) -> bool {
        self.significant_bits().is_some()
    }

    /// Two floats are compared by their significant bits. Other types have no significand, so if
    /// either is not a float, the two are compared by width.
    pub(super) fn is_less_precise_than(self, other: Self) -> bool {
        match (self.significant_bits(), other.significant_bits()) {
            (Some(own), Some(others)) => own < others,
            (None, _) | (_, None) => self.size() < other.size(),
        }
    }

    /// Whether it is a 32-bit integer. Only those can stand in a shader for a type that shaders
    /// lack.
    fn is_word(self) -> bool {
        match self {
            Self::I32 | Self::U32 => true,
            Self::F16 | Self::BF16 | Self::F32 | Self::F64 | Self::I64 => false,
            Self::I8 | Self::U8 | Self::Bool | Self::Struct(_) => false,
        }
    }

    /// The type in which an `[elementwise]` formula computes with a tensor of this one, if any.
    #[doc(hidden)]
    pub fn lane_type(self) -> Option<Self> {
        match self {
            Self::F16 | Self::BF16 | Self::F32 => Some(Self::F32),
            Self::I8 | Self::I32 => Some(Self::I32),
            Self::U8 | Self::U32 => Some(Self::U32),
            Self::I64 | Self::Bool => Some(self),
            Self::F64 | Self::Struct(_) => None,
        }
    }

    /// The minimum and the maximum finite value.
    #[doc(hidden)]
    pub fn bounds(self) -> [f64; 2] {
        match self {
            Self::F16 => [f16::MIN.into(), f16::MAX.into()],
            Self::BF16 => [bf16::MIN.into(), bf16::MAX.into()],
            Self::F32 => [f32::MIN.into(), f32::MAX.into()],
            Self::F64 => [f64::MIN, f64::MAX],
            Self::I8 => [i8::MIN.into(), i8::MAX.into()],
            Self::U8 | Self::Struct(_) => [0.0, u8::MAX.into()],
            Self::I32 => [i32::MIN.into(), i32::MAX.into()],
            Self::U32 => [0.0, u32::MAX.into()],
            Self::I64 => [i64::MIN as f64, i64::MAX as f64],
            Self::Bool => [0.0, 1.0],
        }
    }

    /// The unit roundoff: the largest relative error of one rounding. It is 0 for integers.
    #[doc(hidden)]
    pub fn roundoff(self) -> f64 {
        self.significant_bits().map_or(0.0, |bits| 1.0 / (1u64 << bits) as f64)
    }

    /// The smallest positive normal float. It is 0 for integers.
    #[doc(hidden)]
    pub fn min_normal(self) -> f64 {
        match self {
            Self::F16 => f16::MIN_POSITIVE.into(),
            Self::BF16 | Self::F32 => f32::MIN_POSITIVE.into(),
            Self::F64 => f64::MIN_POSITIVE,
            Self::I8 | Self::U8 | Self::I32 | Self::U32 | Self::I64 => 0.0,
            Self::Bool | Self::Struct(_) => 0.0,
        }
    }

    /// Converts a number to this type and back: a float is rounded, an integer truncated and
    /// clamped.
    #[doc(hidden)]
    pub fn nearest(self, number: f64) -> f64 {
        let mut bytes = [0; 8];
        self.store(number, &mut bytes);
        self.load(&bytes)
    }

    /// Formats a number without the spurious digits that widening it to f64 has added.
    #[doc(hidden)]
    pub fn show(self, number: f64) -> String {
        match self {
            Self::F16 | Self::BF16 | Self::F32 => format!("{:?}", number as f32),
            Self::I64 => (number as i64).to_string(),
            Self::F64 => format!("{number:?}"),
            Self::I8 | Self::U8 | Self::I32 | Self::U32 | Self::Bool | Self::Struct(_) => {
                number.to_string()
            }
        }
    }

    /// Formats the sum of what [`Self::load`] and [`Self::remainder`] gave.
    pub(crate) fn show_exact(self, number: f64, remainder: i16) -> String {
        if remainder == 0 {
            self.show(number)
        } else {
            (number as i128 + i128::from(remainder)).to_string()
        }
    }

    /// What [`Self::load`] rounds away. It is 0, except for an i64 beyond 2⁵³.
    #[inline]
    pub(crate) fn remainder(self, bytes: &[u8]) -> i16 {
        if self != Self::I64 {
            return 0;
        }
        let whole = pod_read_unaligned::<i64>(&bytes[..8]);
        (i128::from(whole) - whole as f64 as i128) as i16
    }

    /// Reads the number at the start of `bytes`. Only an i64 can be rounded by this.
    #[inline]
    #[doc(hidden)]
    pub fn load(self, bytes: &[u8]) -> f64 {
        match self {
            Self::F16 => pod_read_unaligned::<f16>(&bytes[..2]).into(),
            Self::BF16 => pod_read_unaligned::<bf16>(&bytes[..2]).into(),
            Self::F32 => pod_read_unaligned::<f32>(&bytes[..4]).into(),
            Self::F64 => pod_read_unaligned(&bytes[..8]),
            Self::I8 => (bytes[0] as i8).into(),
            Self::U8 | Self::Bool | Self::Struct(_) => bytes[0].into(),
            Self::I32 => pod_read_unaligned::<i32>(&bytes[..4]).into(),
            Self::U32 => pod_read_unaligned::<u32>(&bytes[..4]).into(),
            Self::I64 => pod_read_unaligned::<i64>(&bytes[..8]) as f64,
        }
    }

    /// Converts a number to this type, and writes it at the start of `bytes`.
    #[inline]
    #[doc(hidden)]
    pub fn store(self, number: f64, bytes: &mut [u8]) {
        let mut put = |new: &[u8]| bytes[..new.len()].copy_from_slice(new);
        match self {
            Self::F16 => put(&f16::from_f64(number).to_ne_bytes()),
            Self::BF16 => put(&bf16::from_f64(number).to_ne_bytes()),
            Self::F32 => put(&(number as f32).to_ne_bytes()),
            Self::F64 => put(&number.to_ne_bytes()),
            Self::I8 => put(&(number as i8).to_ne_bytes()),
            Self::U8 | Self::Struct(_) => put(&[number as u8]),
            Self::I32 => put(&(number as i32).to_ne_bytes()),
            Self::U32 => put(&(number as u32).to_ne_bytes()),
            Self::I64 => put(&(number as i64).to_ne_bytes()),
            Self::Bool => put(&[u8::from(number != 0.0)]),
        }
    }

    /// Whether these bytes are all valid elements in Rust. A kernel can write any byte to a `bool`.
    #[doc(hidden)]
    pub fn is_normalized(self, bytes: &[u8]) -> bool {
        self != Self::Bool || bytes.iter().fold(0, |all, byte| all | byte) <= 1
    }

    /// Makes these bytes valid elements in Rust: any `bool` that is not 0 becomes 1.
    #[doc(hidden)]
    pub fn normalize(self, bytes: &mut [u8]) {
        if self == Self::Bool {
            bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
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

/// The numeric fields of one element. A plain type has a single field.
#[derive(Debug, Clone, PartialEq)]
pub struct Layout {
    pub dtype: DType,
    pub fields: Vec<Field>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Field {
    /// Its path within the element, such as `.position[2]`.
    pub path: String,
    pub offset: usize,
    pub dtype: DType,
}

impl Layout {
    /// See [`TensorArg::check_fields`](super::TensorArg::check_fields).
    pub fn check_fields(&self, numbers: &[(String, usize, DType)]) -> Result<(), String> {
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
                // Shaders lack the narrow types, and declare a 32-bit integer in their place.
                Some(&(.., it))
                    if it == field.dtype
                        || field.dtype.is_word() && (it.size() < 4 || it.is_word()) =>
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

/// The size of a tensor in bytes. Fails if its type, its rank or its size is not allowed.
pub fn tensor_bytes(shape: &[usize], dtype: DType) -> Result<usize> {
    if dtype == DType::Struct(0) {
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
