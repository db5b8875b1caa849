//! Device code, as far as a template needs to know it.
//!
//! This crate reads no language. The crate for a language implements [`Source`] and [`EntryPoint`],
//! and a back end downcasts each entry point to the type that it can compile.

use std::any::Any;
use std::sync::Arc;

use indexmap::IndexMap;

use super::dtype::Layout;
use super::expression::{Expression, Known, Scope};
use super::texture::{Format, Sampler};
use super::{Access, Backend, CodeKind, Feature, Fingerprint, Value};
use crate::error::{Error, Result};

/// A file of device code, with the files that it includes.
pub trait Source: Send + Sync {
    fn kind(&self) -> CodeKind;

    /// What errors call it.
    fn name(&self) -> &str;

    /// Identifies its contents, and those of each file that it includes.
    fn fingerprint(&self) -> Fingerprint;

    /// Its text as it was written. A binary file has none.
    fn text(&self) -> Option<&str>;

    /// Whether a value of this name would be compiled in, as a template's variable or an override.
    fn fixes(&self, name: &str) -> bool;

    /// Whether a value of this name would be compiled in as a `#define`.
    fn defines(&self, name: &str) -> bool;

    /// Whether a variant other than the default might have a variable of this name.
    fn may_declare(&self, name: &str) -> bool;

    /// Whether it could take a value of this name.
    fn may_use(&self, name: &str) -> bool;

    /// The names of the structs that it declares.
    fn struct_names(&self) -> Vec<&str>;

    /// How a struct that it declares lies in memory.
    fn struct_layout(&self, name: &str) -> Result<Option<Layout>>;

    /// Reads the entry point of this name, or the only one, and binds its variables.
    fn entry_point(
        &self,
        name: Option<&str>,
        links: &BindingContext<'_>,
    ) -> Result<Box<dyn EntryPoint>>;
}

/// One entry point of a [`Source`]: parsed, validated and bound, but not compiled.
pub trait EntryPoint: Any + Send {
    fn interface(&self) -> &Interface;

    /// The features that a device must have to run it.
    fn features(&self) -> Vec<Feature>;

    fn has_loops(&self) -> bool;

    /// Fails if it cannot be translated for this back end, and says why.
    fn check_translation(&self, backend: Backend) -> Result<()>;
}

/// What an entry point declares and uses.
pub struct Interface {
    pub name: String,
    /// Its source after expansion. A binary file has none.
    pub text: String,
    /// The threads in a workgroup, along each axis.
    pub local_size: [u32; 3],
    /// Its file and line, for errors.
    pub place: String,
    pub uses: Vec<Use>,
    /// Every key that a `bind` table could have for it.
    pub keys: Vec<String>,
}

/// What an entry point does to one tensor, as far as its code shows.
pub struct Use {
    /// A position among the buffers.
    pub position: usize,
    /// Where its variable is declared, if that matters: when the entry point writes an input.
    pub written_input: Option<String>,
    pub writes: bool,
    /// Where an output is read before anything could have been stored to it.
    pub early_read: Option<String>,
}

/// What the variables of device code can be bound to.
pub struct BindingContext<'a> {
    pub scope: &'a Scope,
    pub frame: &'a [Value],
    /// The slots whose values are fixed when it is compiled.
    pub constants: &'a [usize],
    /// The operation's tensors, then the kernel's scratch.
    pub buffers: &'a [Buffer<'a>],
    pub samplers: &'a [(String, Sampler)],
    pub table: &'a IndexMap<String, Bound>,
    /// Set for CUDA and OpenCL source.
    pub call: Option<&'a CCall>,
}

/// How a function of CUDA or OpenCL is compiled and called. A shader says all this itself.
pub struct CCall {
    /// Each is a buffer or one expression.
    pub arguments: Vec<Bound>,
    pub workgroup_size: [Expression; 3],
    pub shared_bytes: Expression,
    pub options: Vec<String>,
}

impl CCall {
    /// The threads in a workgroup, along each axis.
    pub fn local_size(&self, frame: &[Value]) -> Result<[u32; 3]> {
        let mut size = [1; 3];
        for (threads, formula) in size.iter_mut().zip(&self.workgroup_size) {
            *threads = match u32::try_from(formula.count(frame, "threads")?) {
                Ok(count @ 1..) => count,
                _ => return Err(Error::call(formula.error(frame, "is no size for a workgroup"))),
            };
        }
        Ok(size)
    }
}

/// A tensor that device code can be bound to.
pub struct Buffer<'a> {
    pub name: &'a str,
    pub access: Access,
    pub layout: Arc<Layout>,
    /// The length of its last axis, where the signature gives a number.
    pub row: Option<usize>,
    /// See [`TensorArg::may_repeat`](super::TensorArg::may_repeat).
    pub may_repeat: bool,
    /// Its format and the number of its axes, if a shader may take it as a texture.
    pub texture: Option<(Format, usize)>,
}

/// An entry of a `bind` table.
#[derive(Debug, Clone)]
pub enum Bound {
    Buffer(usize),
    Sampler(Sampler),
    Values(Vec<Expression>),
}

impl Bound {
    /// Its expressions. A buffer or a sampler has none.
    pub fn values(&self) -> &[Expression] {
        match self {
            Self::Values(list) => list,
            Self::Buffer(_) | Self::Sampler(_) => &[],
        }
    }
}

impl<'a> BindingContext<'a> {
    /// The names that are fixed at compile time, with their values.
    pub fn constants(&self) -> Vec<(&'a str, &'a Value)> {
        self.constants.iter().map(|&slot| (self.scope.name(slot), &self.frame[slot])).collect()
    }

    /// The `bind` entry under the first of these keys that has one.
    pub fn bound<'k>(&self, keys: impl IntoIterator<Item = &'k String>) -> Option<&Bound> {
        keys.into_iter().find_map(|key| self.table.get(key))
    }

    /// The value of this name as an expression, if the kernel has such a name.
    pub fn named(&self, name: &str) -> Option<Expression> {
        self.scope.slot(name)?;
        self.scope.parse(name, "the shader".into(), Known::PerDispatch).ok()
    }
}

/// The structs that a kernel file can name: those that its sources declare.
#[derive(Default)]
pub struct Structs(pub(super) Vec<Arc<dyn Source>>);

impl Structs {
    /// An error in one source counts only if no other declares the struct.
    pub(super) fn get(&self, name: &str) -> Result<Option<Arc<Layout>>> {
        let mut outcome = Ok(None);
        for source in &self.0 {
            match source.struct_layout(name) {
                Ok(Some(layout)) => return Ok(Some(layout.into())),
                Ok(None) => {}
                Err(error) => outcome = outcome.and(Err(error)),
            }
        }
        outcome
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().flat_map(|source| source.struct_names())
    }
}
