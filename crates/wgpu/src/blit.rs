//! Filling and copying ranges of bytes from inside a compute pass, at any alignment.

use std::ops::Range;

use smallvec::smallvec;

use super::memory::Memory;
use super::pipeline::{BufferRange, Launch, Pipeline};
use kernelyard_core::error::Result;

const THREADS: u32 = 256;

/// Enough to occupy the largest GPU. Each thread loops over the rest.
const MAX_WORKGROUPS: usize = 8192;

pub(super) struct Blitter {
    fill: Pipeline,
    copy: Pipeline,
}

impl Blitter {
    pub fn new(device: &wgpu::Device) -> Result<Self> {
        use wgpu::BufferBindingType::{Storage, Uniform};

        let pipeline = |copies: f64| {
            let types = [Storage { read_only: false }, Uniform, Storage { read_only: true }];
            let constants = [("THREADS", THREADS.into()), ("COPIES", copies)];
            Pipeline::from_wgsl(device, include_str!("blit.wgsl"), &constants, types)
        };
        Ok(Self { fill: pipeline(0.0)?, copy: pipeline(1.0)? })
    }

    pub fn fill(
        &self,
        buffer: &wgpu::Buffer,
        bytes: Range<usize>,
        word: u32,
        memory: &mut Memory,
    ) -> Result<Launch> {
        let unread = memory.uniform(vec![0; 4])?;
        launch(&self.fill, buffer, bytes, word, unread, memory)
    }

    /// Fills `bytes` of one buffer with those of another from `start` on.
    pub fn copy(
        &self,
        (from, start): (&wgpu::Buffer, usize),
        (to, bytes): (&wgpu::Buffer, Range<usize>),
        memory: &mut Memory,
    ) -> Result<Launch> {
        launch(&self.copy, to, bytes, start as u32, BufferRange::all(from), memory)
    }
}

fn launch(
    pipeline: &Pipeline,
    buffer: &wgpu::Buffer,
    bytes: Range<usize>,
    word: u32,
    source: BufferRange,
    memory: &mut Memory,
) -> Result<Launch> {
    let range = memory
        .uniform(bytemuck::cast_slice(&[bytes.start as u32, bytes.end as u32, word, 0]).into())?;
    let workgroups = (bytes.len() / 4 / THREADS as usize + 1).min(MAX_WORKGROUPS) as u32;
    memory.launch(pipeline, smallvec![BufferRange::all(buffer), range, source], [workgroups, 1, 1])
}
