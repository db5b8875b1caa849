//! The parameters of a user's function as its compiler sees them, and which arguments they take.

use std::ffi::CString;
use std::fmt;

use kernelyard_core::error::{Error, Result};
use kernelyard_core::kernel::{DType, Value};
use kernelyard_shader::{CArgument, CFunction};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

/// A user's function, compiled but not loaded.
#[derive(Serialize, Deserialize)]
pub struct Module {
    #[serde(skip)]
    pub(crate) binary: Vec<u8>,
    /// Whether `binary` is only the source, for a driver that has a cache of its own.
    pub(crate) is_source: bool,
    /// The function's name in the binary.
    pub(crate) symbol: CString,
    pub(crate) parameter_count: usize,
    /// It may stop at the number of arguments.
    pub(crate) parameters: Vec<CType>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct CType {
    pub passing: Passing,
    /// The size of the value, or of what it points to. It is 0 for `void`.
    pub bytes: usize,
    /// The class and the size of that value, or of each part if it is a vector.
    pub class: Class,
    pub part_bytes: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Passing {
    Value,
    Pointer,
    /// A pointer to OpenCL's `__local` memory.
    Local,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Class {
    Other,
    Bool,
    Signed,
    Unsigned,
    Float,
    BFloat,
}

impl Module {
    /// Fails unless the arguments match the parameters in number and in type.
    pub fn check(&self, function: &CFunction) -> Result<()> {
        let (name, arguments) = (&function.interface.name, &function.arguments);
        let fail = |why: String| Err(Error::kernel(why).at(&function.interface.place));
        if self.parameter_count != arguments.len() {
            let (count, given) = (self.parameter_count, arguments.len());
            return fail(format!("`{name}` has {count} parameters, and `arguments` has {given}"));
        }
        for (position, (parameter, argument)) in (1..).zip(self.parameters.iter().zip(arguments)) {
            if !parameter.takes(argument) {
                let given = match argument {
                    CArgument::Tensor(name, dtype) => format!("`{name}` is a tensor of {dtype}"),
                    CArgument::Integer(text) => format!("`{text}` is an integer"),
                    CArgument::Float(text) => format!("`{text}` is a float"),
                    CArgument::Number(text) => format!("`{text}` is a number"),
                };
                return fail(format!(
                    "parameter {position} of `{name}` is {parameter}, but {given}"
                ));
            }
        }
        Ok(())
    }

    /// A line that describes it, and then its binary.
    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        [&serde_json::to_vec(self).unwrap_or_default(), &b"\n"[..], &self.binary].concat()
    }

    pub(crate) fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (line, rest) = bytes.split_at(bytes.iter().position(|&byte| byte == b'\n')?);
        Some(Self { binary: rest[1..].into(), ..serde_json::from_slice(line).ok()? })
    }
}

impl CType {
    fn takes(self, argument: &CArgument) -> bool {
        let is_scalar = self.bytes == self.part_bytes && self.bytes <= 8;
        let is_whole =
            is_scalar && matches!(self.class, Class::Bool | Class::Signed | Class::Unsigned);
        let is_float = is_scalar && self.class == Class::Float && self.bytes >= 4;
        match (self.passing, argument) {
            (Passing::Pointer, CArgument::Tensor(_, dtype)) => self.points_to(*dtype),
            (Passing::Local, CArgument::Integer(_) | CArgument::Number(_)) => true,
            (Passing::Value, CArgument::Integer(_)) => is_whole,
            (Passing::Value, CArgument::Float(_)) => is_float,
            (Passing::Value, CArgument::Number(_)) => is_whole || is_float,
            _ => false,
        }
    }

    fn points_to(self, dtype: DType) -> bool {
        let classes: &[Class] = match dtype {
            _ if self.bytes == 0 => return true,
            DType::Struct(bytes) => return bytes == self.bytes,
            // Code without CUDA's headers holds the bits in a short, or in a struct of its own.
            DType::F16 => &[Class::Float, Class::Other, Class::Unsigned],
            DType::BF16 => &[Class::BFloat, Class::Other, Class::Unsigned],
            DType::Bool => &[Class::Bool, Class::Unsigned, Class::Signed],
            DType::F32 | DType::F64 => &[Class::Float],
            DType::I8 | DType::I32 | DType::I64 => &[Class::Signed],
            DType::U8 | DType::U32 => &[Class::Unsigned, Class::Bool],
            _ => &[],
        };
        classes.contains(&self.class) && self.part_bytes == dtype.size()
    }

    /// The bytes of a number of this type. `None` if the type cannot hold it.
    pub fn pack(self, value: &Value) -> Option<SmallVec<[u8; 8]>> {
        let (bits, number) = (8 * self.bytes.min(8), value.as_f64()?);
        let range = match (self.class, self.bytes) {
            (Class::Float, 4) => return Some((number as f32).to_le_bytes()[..].into()),
            (Class::Float, 8) => return Some(number.to_le_bytes().into()),
            (Class::Float | Class::BFloat | Class::Other, _) => return None,
            (Class::Bool, _) => 0..2,
            (Class::Signed, _) => -(1i128 << bits) / 2..(1 << bits) / 2,
            (Class::Unsigned, _) => 0..1 << bits,
        };
        // From here on, an integer may have been rounded on its way through an f64.
        let is_exact = number.fract() == 0.0 && number.abs() < 2f64.powi(53);
        let whole = if is_exact { number as i64 } else { value.as_i64()? };
        if !range.contains(&whole.into()) {
            return None;
        }
        Some(whole.to_le_bytes().get(..self.bytes)?.into())
    }
}

impl fmt::Display for CType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.passing {
            Passing::Local => {
                return f.write_str("a `__local` pointer, which takes a size in bytes");
            }
            Passing::Pointer => f.write_str("a pointer to ")?,
            Passing::Value => {}
        }
        let bits = 8 * self.part_bytes;
        match self.class {
            _ if self.bytes == 0 => return f.write_str("void"),
            Class::Other => return write!(f, "a type of {} bytes", self.bytes),
            Class::Bool => f.write_str("bool")?,
            Class::Signed => write!(f, "i{bits}")?,
            Class::Unsigned => write!(f, "u{bits}")?,
            Class::Float => write!(f, "f{bits}")?,
            Class::BFloat => write!(f, "bf{bits}")?,
        }
        if self.bytes != self.part_bytes { f.write_str(" vectors") } else { Ok(()) }
    }
}
