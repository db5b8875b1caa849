//! How a shader's textures fit their tensors.

use kernelyard_core::error::{Error, Result};
use kernelyard_core::kernel::source::Buffer;
use kernelyard_core::kernel::texture::Format;
use kernelyard_core::kernel::{ComputeKernel, DType};
use naga::{ImageClass, ImageDimension, ScalarKind, StorageAccess, TypeInner};

use super::bind::Resource;
use super::compiled::Pass;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Dimension {
    One,
    Two,
    /// An array of textures of two dimensions.
    Layers,
    Three,
}

impl Dimension {
    pub(super) fn of(dimension: ImageDimension, is_array: bool) -> Option<Self> {
        match (dimension, is_array) {
            (ImageDimension::D1, false) => Some(Self::One),
            (ImageDimension::D2, false) => Some(Self::Two),
            (ImageDimension::D2, true) => Some(Self::Layers),
            (ImageDimension::D3, false) => Some(Self::Three),
            _ => None,
        }
    }

    /// The axes of such a texture's tensor, but for that of its channels.
    pub(super) fn axes(self) -> &'static [&'static str] {
        match self {
            Self::One => &["width"],
            Self::Two => &["height", "width"],
            Self::Layers => &["layers", "height", "width"],
            Self::Three => &["depth", "height", "width"],
        }
    }
}

/// A shader's variable that is a texture.
#[derive(Clone, Copy)]
pub struct TextureVariable {
    pub format: Format,
    pub dimension: Dimension,
    /// Set for a storage texture.
    pub access: Option<StorageAccess>,
}

impl TextureVariable {
    /// Fails if a variable of this type cannot take this tensor.
    pub(super) fn new(ty: &TypeInner, buffer: &Buffer<'_>) -> Result<Self, String> {
        let (name, unsupported) = (buffer.name, "is a kind of texture that no argument can be");
        let &TypeInner::Image { dim, arrayed, class } = ty else { return Err(unsupported.into()) };
        let dimension = Dimension::of(dim, arrayed).ok_or(unsupported)?;
        let Some((format, rank)) = buffer.texture else {
            return Err(format!("is a texture, so `{name}` needs a `format`"));
        };
        if rank != dimension.axes().len() + 1 {
            let (axes, channels) = (dimension.axes().join(", "), format.channels);
            return Err(format!("needs `{name}` to have a shape such as [{axes}, {channels}]"));
        }
        let (fits, access) = match class {
            ImageClass::Sampled { kind, multi: false } => (kind == sampled_kind(format), None),
            ImageClass::Storage { format: own, access } => {
                (Format::named(&format!("{own:?}")) == Some(format), Some(access))
            }
            _ => return Err(unsupported.into()),
        };
        if !fits {
            return Err(format!("is not for `{}`, which is the format of `{name}`", format.name));
        }
        Ok(Self { format, dimension, access })
    }

    pub fn is_writable(self) -> bool {
        self.access.is_some_and(|access| access.contains(StorageAccess::STORE))
    }
}

/// The kind of number that a shader reads from a texture of this format.
pub fn sampled_kind(format: Format) -> ScalarKind {
    match format.dtype {
        dtype if dtype.is_float() || format.is_normalized() => ScalarKind::Float,
        DType::I8 | DType::I32 => ScalarKind::Sint,
        _ => ScalarKind::Uint,
    }
}

/// The texture that a run needs for one of its tensors.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct TextureSpec {
    pub format: Format,
    pub dimension: Dimension,
    /// Its width, its height, and its depth or layers.
    pub size: [usize; 3],
    pub is_sampled: bool,
    pub is_storage: bool,
}

impl TextureSpec {
    /// `None` if no pass takes this tensor of `len` bytes as a texture. `is_role` says whether it may be
    /// bound to the variables of some position: its own, or one that it is swapped with.
    pub(super) fn of<P>(
        kernel: &ComputeKernel,
        passes: &[Pass<P>],
        (position, len): (usize, usize),
        is_role: impl Fn(usize) -> bool,
    ) -> Result<Option<Self>> {
        let bindings = passes.iter().flat_map(|pass| &pass.bindings);
        let variables = Vec::from_iter(bindings.filter_map(|binding| match binding.resource {
            Resource::Texture { position, variable } if is_role(position) => Some(variable),
            _ => None,
        }));
        let Some(&TextureVariable { format, dimension, .. }) = variables.first() else {
            return Ok(None);
        };
        let shape = kernel.buffer_shape(position)?;
        let mut axes = shape.iter().copied().rev().skip(1);
        let mut size = [(); 3].map(|()| axes.next().unwrap_or(1));
        if len == 0 {
            size = [0; 3];
        } else if size.iter().product::<usize>() * format.channels * format.dtype.size() != len
            || variables.iter().any(|it| (it.format, it.dimension) != (format, dimension))
        {
            return Err(Error::kernel("it cannot be one texture in every pass"));
        }
        let has = |is_storage| variables.iter().any(|it| it.access.is_some() == is_storage);
        Ok(Some(Self { format, dimension, size, is_sampled: has(false), is_storage: has(true) }))
    }
}
