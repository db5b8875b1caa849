//! Filling part of a buffer, with poison or with zeros, from inside a compute pass.

use std::ops::Range;

use super::batch::Launch;
use super::memory::Memory;
use super::pipelines::Stage;
use crate::error::Result;

const THREADS: u32 = 256;

/// Enough to occupy the largest GPU. Each thread loops over the rest.
const MOST_WORKGROUPS: usize = 8192;

pub(super) struct Filler(Stage);

impl Filler {
    pub fn new(device: &wgpu::Device) -> Result<Self> {
        let source = wgpu::ShaderSource::Wgsl(include_str!("fill.wgsl").into());
        let types = [
            wgpu::BufferBindingType::Storage { read_only: false },
            wgpu::BufferBindingType::Uniform,
        ];
        Stage::new(device, source, &[("THREADS", THREADS.into())], types).map(Self)
    }

    pub fn fill(
        &self,
        buffer: &wgpu::Buffer,
        bytes: Range<usize>,
        word: u32,
        memory: &mut Memory,
    ) -> Result<Launch> {
        let range = memory.values(
            bytemuck::cast_slice(&[bytes.start as u32, bytes.end as u32, word, 0]).into(),
        )?;
        let workgroups = (bytes.len() / 4 / THREADS as usize + 1).min(MOST_WORKGROUPS) as u32;
        self.0.launch(&memory.device, &[(buffer.clone(), None), (range, None)], [workgroups, 1, 1])
    }
}
