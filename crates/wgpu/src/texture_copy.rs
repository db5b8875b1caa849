//! Copying any of a tensor's bytes to or from a texture.
//!
//! wgpu copies only whole texels, and only through a buffer whose rows are padded. So a texture is
//! copied to such a buffer, a shader moves the bytes, and the result is copied back.

use std::ops::Range;

use kernelyard_core::error::Result;
use kernelyard_shader::{Argument, Encoder};
use smallvec::smallvec;
use wgpu::TextureUsages;

use super::blit::{self, words_of};
use super::error_scope::allocate;
use super::memory::{Binder, STORAGE, Storage};
use super::pipeline::{BufferRange, Command, Pipeline};
use super::texture::Texture;

/// What such copies need. Each part is made when it is first used, unless it has been prepared.
#[derive(Default)]
pub(super) struct TextureCopier {
    pipeline: Option<Pipeline>,
    padded: Option<wgpu::Buffer>,
}

impl Binder {
    /// One of the two is `texture`, and the other may be a texture too.
    pub(super) fn copy_texels(
        &mut self,
        texture: &Texture,
        (from, start): (&Storage, usize),
        (to, bytes): (&Storage, Range<usize>),
    ) -> Result<Command> {
        let mut commands = Vec::new();
        if let Storage::Texture(target) = to {
            target.require(TextureUsages::COPY_DST)?;
        }
        if let (Storage::Texture(source), Storage::Texture(target)) = (from, to) {
            let layout = |it: &Texture| (it.raw.format(), it.raw.dimension(), it.raw.size());
            if layout(source) == layout(target) && bytes.len() == source.row() * source.rows() {
                return Ok(Command::TextureToTexture(source.clone(), target.clone()));
            }
            // Their rows may differ, so the bytes go through a buffer that has none.
            let size = bytes.len().next_multiple_of(4) as u64;
            let dense =
                Storage::Buffer(BufferRange::all(&allocate(&self.device, size, STORAGE, false)?));
            let first = self.copy((from, start), (&dense, 0..bytes.len()))?;
            return Ok(Command::Sequence(vec![first, self.copy((&dense, 0), (to, bytes))?]));
        }
        let (row, is_written) = (texture.row(), matches!(to, Storage::Texture(_)));
        let buffer = self.padded(texture)?;
        if !is_written || bytes.len() < row * texture.rows() {
            commands.push(Command::TextureToBuffer(texture.clone(), buffer.clone()));
        }
        let padded = (Storage::Buffer(BufferRange::all(&buffer)), texture.pitch());
        let ((source, source_pitch), (target, pitch)) =
            if is_written { ((from.clone(), row), padded) } else { (padded, (to.clone(), row)) };
        let numbers = [row, bytes.len(), start, source_pitch, bytes.start, pitch, 0, 0];
        let numbers =
            Argument::Values(bytemuck::cast_slice::<_, u8>(&numbers.map(|it| it as u32)).into());
        let arguments = smallvec![words_of(&target), numbers, words_of(&source)];
        let (pipeline, workgroups) =
            (self.rows_pipeline()?, blit::workgroups(bytes.len() / row * pitch));
        commands.push(self.dispatch(&pipeline, arguments, workgroups)?);
        if is_written {
            commands.push(Command::BufferToTexture(buffer, texture.clone()));
        }
        Ok(Command::Sequence(commands))
    }

    /// A buffer with room for a texture's padded rows. Copies take turns with it.
    fn padded(&mut self, texture: &Texture) -> Result<wgpu::Buffer> {
        let size = (texture.pitch() * texture.rows()) as u64;
        match &mut self.texture_copier.padded {
            Some(buffer) if buffer.size() >= size => Ok(buffer.clone()),
            smaller => {
                // A cached bind group would keep the smaller one alive.
                self.bind_groups.clear();
                Ok(smaller.insert(allocate(&self.device, size, STORAGE, false)?).clone())
            }
        }
    }

    pub(super) fn rows_pipeline(&mut self) -> Result<Pipeline> {
        match &mut self.texture_copier.pipeline {
            Some(pipeline) => Ok(pipeline.clone()),
            missing => {
                let pipeline = blit::pipeline(&self.device, include_str!("rows.wgsl"), &[])?;
                Ok(missing.insert(pipeline).clone())
            }
        }
    }
}
