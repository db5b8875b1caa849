//! A vendor's library, as far as a kernel that calls it needs to know. A back end implements it.

use std::any::Any;
use std::fmt::Debug;
use std::sync::Arc;

use super::{DType, Value};
use crate::error::{Error, Result};

/// The one tuned parameter of a kernel that calls a library.
pub const ALGORITHM: &str = "algorithm";

/// The value of [`ALGORITHM`] with which the library chooses for itself, anew at each shape.
pub const DEFAULT_ALGORITHM: &str = "default";

/// One library on one device. Any thread may ask it. All but [`Self::name`] load it if need be.
pub trait Library: Debug + Send + Sync {
    fn name(&self) -> &str;

    /// Fails if it is not installed, and says how to get it.
    fn version(&self) -> Result<&str>;

    /// The algorithms that it suggests, the most promising first. Each name spells out a whole
    /// configuration, so it means the same at every shape and in every process.
    fn algorithms(&self, request: &Request<'_>) -> Result<Vec<String>>;

    /// Fails if it cannot compute the request with that algorithm, as precisely as is asked.
    fn prepare(&self, request: &Request<'_>, algorithm: &str) -> Result<PreparedCall>;
}

/// A function of a library, and its arguments for one problem.
#[derive(Debug)]
pub struct Request<'a> {
    pub function: &'a str,
    /// An optional tensor that the problem lacks is left out.
    pub tensors: Vec<(&'a str, RequestTensor)>,
    /// Those of the problem. A job's own come with its tensors' memory.
    pub values: Vec<(&'a str, Value)>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct RequestTensor {
    /// Among the operation's tensors, and then the kernel's scratch.
    pub position: usize,
    pub dtype: DType,
    pub bytes: usize,
}

/// A call that lacks only its tensors' memory.
#[derive(Clone)]
pub struct PreparedCall {
    /// Unless it is 0, the kernel has one more scratch tensor, of this size, after its own.
    pub workspace_bytes: usize,
    /// The back end downcasts it.
    pub launcher: Arc<dyn Any + Send + Sync>,
    /// Set if the library compiles code for this very shape. That takes too long for whoever
    /// prepares the call, so it is done when the kernel is compiled.
    pub compile: Option<Arc<dyn Fn() -> Result<()> + Send + Sync>>,
}

impl Request<'_> {
    /// A size, or a flag as 0 or 1.
    pub fn number(&self, name: &str) -> Result<i64> {
        let value = self.values.iter().find(|(own, _)| *own == name);
        let number = value.and_then(|(_, value)| value.as_i64()).filter(|&number| number >= 0);
        number
            .ok_or_else(|| Error::kernel(format!("`{}` needs the number `{name}`", self.function)))
    }

    /// One that is left out is not set.
    pub fn flag(&self, name: &str) -> bool {
        self.number(name).is_ok_and(|number| number != 0)
    }

    /// Fails if it is given and has another size than `shape`, since a library checks no bounds.
    pub fn optional_tensor(&self, name: &str, shape: &[i64]) -> Result<Option<RequestTensor>> {
        let Some(&(_, tensor)) = self.tensors.iter().find(|(own, _)| *own == name) else {
            return Ok(None);
        };
        let size = tensor.dtype.size() as i64;
        let bytes = shape.iter().try_fold(size, |bytes, &axis| bytes.checked_mul(axis));
        if tensor.bytes == 0 || bytes != Some(tensor.bytes as i64) {
            return Err(Error::kernel(format!("`{name}` is empty, or is not {shape:?}")));
        }
        Ok(Some(tensor))
    }

    pub fn tensor(&self, name: &str, shape: &[i64]) -> Result<RequestTensor> {
        self.optional_tensor(name, shape)?
            .ok_or_else(|| Error::kernel(format!("`{}` needs the tensor `{name}`", self.function)))
    }
}
