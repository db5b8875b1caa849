//! All that tells one of cuBLASLt's algorithms from another.

use std::ffi::c_int;
use std::{fmt, str};

use kernelyard_core::error::{Error, Result};

use crate::cuda::algorithm;

/// The name and the size in bytes of each `CUBLASLT_ALGO_CONFIG_` attribute, in the order of their
/// numbers.
const ATTRIBUTES: [(&str, usize); 9] = [
    ("id", 4),
    ("tile", 4),
    ("split", 4),
    ("reduction", 4),
    ("swizzle", 4),
    ("option", 4),
    ("stages", 4),
    ("inner", 2),
    ("cluster", 2),
];

/// A value for each of [`ATTRIBUTES`].
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(super) struct Configuration([i32; ATTRIBUTES.len()]);

impl Configuration {
    /// `get` fills in the bytes of the attribute with this number.
    pub fn read(mut get: impl FnMut(c_int, &mut [u8]) -> Result<()>) -> Result<Self> {
        let mut values = Self::default();
        for ((number, (_, size)), value) in (0..).zip(ATTRIBUTES).zip(&mut values.0) {
            let mut bytes = [0; 4];
            get(number, &mut bytes[..size])?;
            *value = i32::from_le_bytes(bytes);
        }
        Ok(values)
    }

    /// Gives `set` the number and the bytes of each attribute but the id, which cannot be changed.
    pub fn write(&self, mut set: impl FnMut(c_int, &[u8]) -> Result<()>) -> Result<()> {
        let mut attributes = (0..).zip(ATTRIBUTES).zip(self.0).skip(1);
        attributes.try_for_each(|((number, (_, size)), it)| set(number, &it.to_le_bytes()[..size]))
    }

    pub fn id(&self) -> c_int {
        self.0[0]
    }

    pub fn reduction(&self) -> u32 {
        self.0[3] as u32
    }
}

/// Zeros are left out, but for the id.
impl fmt::Display for Configuration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let settings = ATTRIBUTES.iter().zip(self.0).map(|((key, _), value)| (*key, value.into()));
        f.write_str(&algorithm::spell(settings.filter(|&(key, value)| key == "id" || value != 0)))
    }
}

impl str::FromStr for Configuration {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let mut values = Self::default();
        for (key, value) in algorithm::read(name)? {
            let position = ATTRIBUTES.iter().position(|&(known, _)| known == key);
            match (position, value.try_into()) {
                (Some(position), Ok(value)) => values.0[position] = value,
                _ => return Err(algorithm::unknown(name)),
            }
        }
        Ok(values)
    }
}
