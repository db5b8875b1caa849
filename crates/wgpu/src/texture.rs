//! Textures: the application's, and the temporary ones that stand in for tensors in buffers.

use foldhash::HashMap;
use kernelyard_core::error::{Error, ErrorKind, Result};
use kernelyard_core::kernel::DType;
use kernelyard_core::kernel::texture::{Address, Filter, Format, Sampler};
use kernelyard_shader::{Dimension, TextureSpec, TextureVariable, sampled_kind};
use naga::{ScalarKind, StorageAccess};
use wgpu::{TextureDimension, TextureFormat, TextureUsages, TextureViewDimension};

use super::error_scope::{capture_errors, from_wgpu};

/// Once temporary textures hold this many bytes, or are this many, they are all dropped.
const MAX_TEMPORARY_BYTES: usize = 256 << 20;
const MAX_TEMPORARIES: usize = 256;

/// In the order of [`kernelyard_core::kernel::texture::FORMATS`].
const FORMATS: [TextureFormat; 27] = {
    use TextureFormat::*;
    [
        R8Unorm,
        R8Snorm,
        R8Uint,
        R8Sint,
        Rg8Unorm,
        Rg8Snorm,
        Rg8Uint,
        Rg8Sint,
        Rgba8Unorm,
        Rgba8UnormSrgb,
        Rgba8Snorm,
        Rgba8Uint,
        Rgba8Sint,
        Bgra8Unorm,
        Bgra8UnormSrgb,
        R16Float,
        Rg16Float,
        Rgba16Float,
        R32Float,
        R32Uint,
        R32Sint,
        Rg32Float,
        Rg32Uint,
        Rg32Sint,
        Rgba32Float,
        Rgba32Uint,
        Rgba32Sint,
    ]
};

fn formats() -> impl Iterator<Item = (Format, TextureFormat)> {
    kernelyard_core::kernel::texture::FORMATS.into_iter().zip(FORMATS)
}

pub(super) fn format_of(texture: &wgpu::Texture) -> Option<Format> {
    formats().find(|(_, it)| *it == texture.format()).map(|(format, _)| format)
}

fn wgpu_format(format: Format) -> TextureFormat {
    formats().find(|(it, _)| *it == format).expect("both lists have every format").1
}

fn view_dimension(dimension: Dimension) -> TextureViewDimension {
    match dimension {
        Dimension::One => TextureViewDimension::D1,
        Dimension::Two => TextureViewDimension::D2,
        Dimension::Layers => TextureViewDimension::D2Array,
        Dimension::Three => TextureViewDimension::D3,
    }
}

/// The dimension of the tensor that an application's texture becomes.
pub(super) fn dimension_of(texture: &wgpu::Texture) -> Dimension {
    match (texture.dimension(), texture.depth_or_array_layers()) {
        (TextureDimension::D1, _) => Dimension::One,
        (TextureDimension::D2, 1) => Dimension::Two,
        (TextureDimension::D2, _) => Dimension::Layers,
        (TextureDimension::D3, _) => Dimension::Three,
    }
}

/// `is_filtered` says whether the shader has a linear sampler.
pub(super) fn binding_type(
    TextureVariable { format, dimension, access }: TextureVariable,
    is_filtered: bool,
    features: wgpu::Features,
) -> wgpu::BindingType {
    let view_dimension = view_dimension(dimension);
    let Some(access) = access else {
        let can_filter =
            format.dtype != DType::F32 || features.contains(wgpu::Features::FLOAT32_FILTERABLE);
        let sample_type = match sampled_kind(format) {
            ScalarKind::Sint => wgpu::TextureSampleType::Sint,
            ScalarKind::Uint => wgpu::TextureSampleType::Uint,
            _ => wgpu::TextureSampleType::Float { filterable: is_filtered && can_filter },
        };
        return wgpu::BindingType::Texture { sample_type, view_dimension, multisampled: false };
    };
    let access = match access {
        StorageAccess::LOAD => wgpu::StorageTextureAccess::ReadOnly,
        StorageAccess::STORE => wgpu::StorageTextureAccess::WriteOnly,
        _ if access.contains(StorageAccess::ATOMIC) => wgpu::StorageTextureAccess::Atomic,
        _ => wgpu::StorageTextureAccess::ReadWrite,
    };
    wgpu::BindingType::StorageTexture { access, format: wgpu_format(format), view_dimension }
}

/// A texture, with its one view.
#[derive(Clone)]
pub(super) struct Texture {
    pub raw: wgpu::Texture,
    pub view: wgpu::TextureView,
    dimension: Dimension,
}

impl Texture {
    pub fn new(device: &wgpu::Device, raw: wgpu::Texture, dimension: Dimension) -> Result<Self> {
        let descriptor = wgpu::TextureViewDescriptor {
            dimension: Some(view_dimension(dimension)),
            ..Default::default()
        };
        let view = capture_errors(device, || raw.create_view(&descriptor));
        Ok(Self { view: view.map_err(|error| from_wgpu(ErrorKind::Call, error))?, raw, dimension })
    }

    /// Whether a run can bind it in place. It is an error if it could but for its usages.
    pub fn fits(&self, spec: &TextureSpec) -> Result<bool> {
        let own = (self.raw.format(), self.dimension, self.raw.size());
        if own != (wgpu_format(spec.format), spec.dimension, extent(spec)) {
            return Ok(false);
        }
        self.require(usages(spec)).map(|()| true)
    }

    pub fn require(&self, usages: TextureUsages) -> Result<()> {
        match (usages - self.raw.usage()).iter_names().next() {
            Some((name, _)) => Err(Error::call(format!("the texture lacks the usage `{name}`"))),
            None => Ok(()),
        }
    }

    /// The bytes in one row of texels.
    pub fn row(&self) -> usize {
        (self.raw.width() * self.raw.format().block_copy_size(None).unwrap_or(1)) as usize
    }

    pub fn rows(&self) -> usize {
        self.raw.height() as usize * self.raw.depth_or_array_layers() as usize
    }

    /// The distance between rows in a buffer that it is copied to or from.
    pub fn pitch(&self) -> usize {
        self.row().next_multiple_of(wgpu::COPY_BYTES_PER_ROW_ALIGNMENT as usize)
    }

    pub fn in_buffer<'a>(&self, buffer: &'a wgpu::Buffer) -> wgpu::TexelCopyBufferInfo<'a> {
        let (bytes_per_row, rows_per_image) = (Some(self.pitch() as u32), Some(self.raw.height()));
        let layout = wgpu::TexelCopyBufferLayout { offset: 0, bytes_per_row, rows_per_image };
        wgpu::TexelCopyBufferInfo { buffer, layout }
    }
}

/// An empty tensor gets one texel of zeros.
fn extent(spec: &TextureSpec) -> wgpu::Extent3d {
    let [width, height, depth_or_array_layers] =
        spec.size.map(|it| u32::try_from(it.max(1)).unwrap_or(u32::MAX));
    wgpu::Extent3d { width, height, depth_or_array_layers }
}

fn usages(spec: &TextureSpec) -> TextureUsages {
    let mut usages = TextureUsages::empty();
    usages.set(TextureUsages::TEXTURE_BINDING, spec.is_sampled);
    usages.set(TextureUsages::STORAGE_BINDING, spec.is_storage);
    usages
}

/// The textures and the samplers that a device has made.
#[derive(Default)]
pub(super) struct Textures {
    /// Keyed with a position among a run's tensors. Runs take turns, since the GPU runs them in order.
    temporaries: HashMap<(TextureSpec, usize), Texture>,
    temporary_bytes: usize,
    samplers: HashMap<Sampler, wgpu::Sampler>,
}

impl Textures {
    /// Drops the temporaries if there are too many, and returns whether it has.
    pub fn trim(&mut self) -> bool {
        let is_full =
            self.temporary_bytes > MAX_TEMPORARY_BYTES || self.temporaries.len() >= MAX_TEMPORARIES;
        if is_full {
            (self.temporaries, self.temporary_bytes) = Default::default();
        }
        is_full
    }

    pub fn temporary(
        &mut self,
        device: &wgpu::Device,
        spec: &TextureSpec,
        position: usize,
    ) -> Result<Texture> {
        if let Some(known) = self.temporaries.get(&(*spec, position)) {
            return Ok(known.clone());
        }
        let descriptor = wgpu::TextureDescriptor {
            label: None,
            size: extent(spec),
            mip_level_count: 1,
            sample_count: 1,
            dimension: view_dimension(spec.dimension).compatible_texture_dimension(),
            format: wgpu_format(spec.format),
            usage: usages(spec) | TextureUsages::COPY_SRC | TextureUsages::COPY_DST,
            view_formats: &[],
            texture_binding_view_dimension: None,
        };
        let raw =
            capture_errors(device, || device.create_texture(&descriptor)).map_err(|error| {
                let is_full = matches!(error, wgpu::Error::OutOfMemory { .. });
                from_wgpu(if is_full { ErrorKind::OutOfMemory } else { ErrorKind::Kernel }, error)
            })?;
        let texture = Texture::new(device, raw, spec.dimension)?;
        self.temporary_bytes += texture.row() * texture.rows();
        self.temporaries.insert((*spec, position), texture.clone());
        Ok(texture)
    }

    pub fn sampler(&mut self, device: &wgpu::Device, sampler: Sampler) -> wgpu::Sampler {
        let filter = match sampler.filter {
            Filter::Nearest => wgpu::FilterMode::Nearest,
            Filter::Linear => wgpu::FilterMode::Linear,
        };
        let address = match sampler.address {
            Address::ClampToEdge => wgpu::AddressMode::ClampToEdge,
            Address::Repeat => wgpu::AddressMode::Repeat,
            Address::MirrorRepeat => wgpu::AddressMode::MirrorRepeat,
        };
        let descriptor = wgpu::SamplerDescriptor {
            address_mode_u: address,
            address_mode_v: address,
            address_mode_w: address,
            mag_filter: filter,
            min_filter: filter,
            ..Default::default()
        };
        self.samplers.entry(sampler).or_insert_with(|| device.create_sampler(&descriptor)).clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_format_has_the_name_and_the_size_of_wgpus() {
        for (own, theirs) in formats() {
            assert_eq!(Format::named(&format!("{theirs:?}")), Some(own));
            assert_eq!(theirs.components() as usize, own.channels);
            assert_eq!(
                theirs.block_copy_size(None),
                Some((own.channels * own.dtype.size()) as u32)
            );
        }
    }
}
