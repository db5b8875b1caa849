//! Arguments that hold indices, each of which must be `below` some size.

use super::{Operation, Problem};
use crate::error::{BadIndex, Error, Result};
use crate::kernel::DType;

impl Operation {
    /// Whether any argument holds indices.
    #[doc(hidden)]
    pub fn has_indices(&self) -> bool {
        self.tensors().iter().any(|arg| arg.below.is_some())
    }
}

impl Problem {
    /// The position and the exclusive upper bound of each index argument that is not empty. A
    /// negative index also exceeds the bound when it is read as unsigned.
    #[doc(hidden)]
    pub fn index_limits(&self) -> Result<Vec<(usize, u32)>> {
        let mut limits = Vec::new();
        for (position, arg) in self.operation().tensors().iter().enumerate() {
            if let Some(below) = &arg.below
                && arg.is_present(self.frame())
                && !arg.shape(self.frame())?.contains(&0)
            {
                let limit = if self.dtype(arg) == DType::I32 { 1 << 31 } else { u32::MAX as usize };
                limits.push((position, below.count(self.frame(), "entries")?.min(limit) as u32));
            }
        }
        Ok(limits)
    }

    /// Fails if any index in these bytes of an argument is not below its limit.
    #[doc(hidden)]
    pub fn check_indices(&self, position: usize, limit: u32, bytes: &[u8]) -> Result<()> {
        let largest = if self.dtype(&self.operation().tensors()[position]) == DType::I64 {
            bytes.as_chunks().0.iter().copied().map(u64::from_ne_bytes).max()
        } else {
            bytes.as_chunks().0.iter().copied().map(u32::from_ne_bytes).max().map(u64::from)
        };
        match largest {
            Some(bits) if bits >= limit.into() => Err(self.index_error(position, bits)),
            _ => Ok(()),
        }
    }

    /// The error for a job with an index out of bounds, given that index's bits.
    #[doc(hidden)]
    pub fn index_error(&self, position: usize, bits: u64) -> Error {
        let arg = &self.operation().tensors()[position];
        let index =
            if self.dtype(arg) == DType::I32 { i64::from(bits as i32) } else { bits as i64 };
        let below = arg.below.as_ref().map_or("", |below| &below.text);
        let message =
            format!("`{}` holds {index}, but an index must be from 0 to below `{below}`", arg.name);
        Error::call(message).at(self).with_source(BadIndex)
    }
}
