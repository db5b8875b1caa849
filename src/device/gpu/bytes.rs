//! Filling and copying ranges of bytes from inside a compute pass, at any alignment.

use std::ops::Range;

use smallvec::smallvec;

use super::batch::Launch;
use super::memory::Memory;
use super::stage::{Stage, View};
use crate::error::Result;

const THREADS: u32 = 256;

/// Enough to occupy the largest GPU. Each thread loops over the rest.
const MOST_WORKGROUPS: usize = 8192;

pub(super) struct Mover {
    fill: Stage,
    copy: Stage,
}

impl Mover {
    pub fn new(device: &wgpu::Device) -> Result<Self> {
        use wgpu::BufferBindingType::{Storage, Uniform};

        let stage = |copies: f64| {
            let types = [Storage { read_only: false }, Uniform, Storage { read_only: true }];
            let constants = [("THREADS", THREADS.into()), ("COPIES", copies)];
            Stage::of_ours(device, include_str!("bytes.wgsl"), &constants, types)
        };
        Ok(Self { fill: stage(0.0)?, copy: stage(1.0)? })
    }

    pub fn fill(
        &self,
        buffer: &wgpu::Buffer,
        bytes: Range<usize>,
        word: u32,
        memory: &mut Memory,
    ) -> Result<Launch> {
        let unread = memory.values(vec![0; 4])?;
        launch(&self.fill, buffer, bytes, word, unread, memory)
    }

    /// Fills `bytes` of one buffer with those of another from `start` on.
    pub fn copy(
        &self,
        (from, start): (&wgpu::Buffer, usize),
        (to, bytes): (&wgpu::Buffer, Range<usize>),
        memory: &mut Memory,
    ) -> Result<Launch> {
        launch(&self.copy, to, bytes, start as u32, View::all(from), memory)
    }
}

fn launch(
    stage: &Stage,
    buffer: &wgpu::Buffer,
    bytes: Range<usize>,
    word: u32,
    source: View,
    memory: &mut Memory,
) -> Result<Launch> {
    let range = memory
        .values(bytemuck::cast_slice(&[bytes.start as u32, bytes.end as u32, word, 0]).into())?;
    let workgroups = (bytes.len() / 4 / THREADS as usize + 1).min(MOST_WORKGROUPS) as u32;
    memory.launch(stage, smallvec![View::all(buffer), range, source], [workgroups, 1, 1])
}
