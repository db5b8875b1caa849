//! Tensors that a shader may take as textures, and the samplers that read those.
//!
//! A texture is a tensor of texels' channels, so everything but a back end treats it as any other.

use serde::Deserialize;
use toml::Spanned;

use super::DType;
use super::fingerprint::Encode;
use super::schema::Formula;
use crate::document::Document;
use crate::error::{Result, suggest};

/// How a texel lies in memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Format {
    /// WebGPU's.
    pub name: &'static str,
    /// The type of each channel.
    pub dtype: DType,
    pub channels: usize,
}

const fn format(name: &'static str, dtype: DType, channels: usize) -> Format {
    Format { name, dtype, channels }
}

pub const FORMATS: [Format; 27] = [
    format("r8unorm", DType::U8, 1),
    format("r8snorm", DType::I8, 1),
    format("r8uint", DType::U8, 1),
    format("r8sint", DType::I8, 1),
    format("rg8unorm", DType::U8, 2),
    format("rg8snorm", DType::I8, 2),
    format("rg8uint", DType::U8, 2),
    format("rg8sint", DType::I8, 2),
    format("rgba8unorm", DType::U8, 4),
    format("rgba8unorm-srgb", DType::U8, 4),
    format("rgba8snorm", DType::I8, 4),
    format("rgba8uint", DType::U8, 4),
    format("rgba8sint", DType::I8, 4),
    format("bgra8unorm", DType::U8, 4),
    format("bgra8unorm-srgb", DType::U8, 4),
    format("r16float", DType::F16, 1),
    format("rg16float", DType::F16, 2),
    format("rgba16float", DType::F16, 4),
    format("r32float", DType::F32, 1),
    format("r32uint", DType::U32, 1),
    format("r32sint", DType::I32, 1),
    format("rg32float", DType::F32, 2),
    format("rg32uint", DType::U32, 2),
    format("rg32sint", DType::I32, 2),
    format("rgba32float", DType::F32, 4),
    format("rgba32uint", DType::U32, 4),
    format("rgba32sint", DType::I32, 4),
];

impl Format {
    /// The format of this name, in any letter case and with or without its hyphen.
    pub fn named(name: &str) -> Option<Self> {
        let letters = |name: &str| name.replace('-', "").to_lowercase();
        FORMATS.into_iter().find(|format| letters(format.name) == letters(name))
    }

    /// Whether its integers stand for fractions.
    pub fn is_normalized(self) -> bool {
        self.name.contains("norm")
    }

    /// Reads the `format` of a tensor that has these types and this shape.
    pub(super) fn read(
        name: &Spanned<String>,
        dtypes: &[DType],
        shape: &[Formula],
        file: &Document,
    ) -> Result<Self> {
        let Some(format @ Self { dtype, channels, .. }) = Self::named(name.get_ref()) else {
            let hint = suggest(name.get_ref(), FORMATS.map(|format| format.name));
            return Err(file.error(name.span(), format!("there is no format `{name}`{hint}")));
        };
        let fits = (2..=4).contains(&shape.len())
            && !shape[0].to_string().contains("..")
            && shape[shape.len() - 1].to_string().trim().parse() == Ok(channels);
        if !fits || dtypes != [dtype] {
            let why = format!(
                "`{name}` needs the type `{dtype}`, and a shape such as [\"height\", \"width\", {channels}]"
            );
            return Err(file.error(name.span(), why));
        }
        Ok(format)
    }
}

/// It is a part of an operation's signature, since it decides the result.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Sampler {
    pub filter: Filter,
    pub address: Address,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Filter {
    #[default]
    Nearest,
    Linear,
}

/// What a sampler gives outside a texture.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Address {
    #[default]
    ClampToEdge,
    Repeat,
    MirrorRepeat,
}

impl Encode for Sampler {
    fn encode(&self) -> String {
        let filter = match self.filter {
            Filter::Nearest => "nearest",
            Filter::Linear => "linear",
        };
        let address = match self.address {
            Address::ClampToEdge => "clamp_to_edge",
            Address::Repeat => "repeat",
            Address::MirrorRepeat => "mirror_repeat",
        };
        format!("Sampler({filter}, {address})")
    }
}
