//! Arguments that hold indices, each of which must be `below` some size.

use super::Problem;
use crate::error::{Error, Result};
use crate::kernel::DType;

impl Problem {
    /// The position of each such argument that is not empty, and its limit. Read as a word, a
    /// negative index is past that too.
    pub(crate) fn index_limits(&self) -> Result<Vec<(usize, u32)>> {
        let mut limits = Vec::new();
        for (position, arg) in self.operation().tensors().iter().enumerate() {
            if let Some(below) = &arg.below
                && arg.is_present(self.frame())
                && !arg.shape(self.frame())?.contains(&0)
            {
                let most = if self.dtype(arg) == DType::I32 { 1 << 31 } else { u32::MAX as usize };
                limits.push((position, below.count(self.frame(), "entries")?.min(most) as u32));
            }
        }
        Ok(limits)
    }

    /// The error of a job that has this word among its indices.
    pub(crate) fn stray_index(&self, position: usize, word: u32) -> Error {
        let arg = &self.operation().tensors()[position];
        let index =
            if self.dtype(arg) == DType::I32 { i64::from(word as i32) } else { word.into() };
        let below = arg.below.as_ref().map_or("", |below| &below.text);
        let message =
            format!("`{}` holds {index}, but an index must be from 0 to below `{below}`", arg.name);
        Error::call(message).at(self)
    }
}
