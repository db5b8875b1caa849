//! Filling and copying ranges of bytes from inside a compute pass, at any alignment.

use std::ops::Range;

use smallvec::smallvec;

use super::memory::Storage;
use super::pipeline::Pipeline;
use kernelyard_core::error::Result;
use kernelyard_shader::{Argument, Arguments, Extent};

const THREADS: u32 = 256;

/// Enough to occupy the largest GPU. Each thread loops over the rest.
const MAX_WORKGROUPS: usize = 8192;

/// A pipeline, its arguments and its workgroups.
type Blit = (Pipeline, Arguments<Storage>, [u32; 3]);

pub(super) struct Blitter {
    fill: Pipeline,
    copy: Pipeline,
}

impl Blitter {
    pub fn new(device: &wgpu::Device) -> Result<Self> {
        let new = |copies| pipeline(device, include_str!("blit.wgsl"), &[("COPIES", copies)]);
        Ok(Self { fill: new(0.0)?, copy: new(1.0)? })
    }

    pub fn fill(&self, buffer: &Storage, bytes: Range<usize>, word: u32) -> Blit {
        let unread = Argument::Values(vec![0; 4].into());
        blit(&self.fill, buffer, bytes, word, unread)
    }

    /// Fills `bytes` of one buffer with those of another from `start` on.
    pub fn copy(
        &self,
        (from, start): (&Storage, usize),
        (to, bytes): (&Storage, Range<usize>),
    ) -> Blit {
        blit(&self.copy, to, bytes, start as u32, words_of(from))
    }
}

/// Compiles a shader that takes a buffer to write, some numbers and a buffer to read.
pub(super) fn pipeline(
    device: &wgpu::Device,
    wgsl: &str,
    constants: &[(&str, f64)],
) -> Result<Pipeline> {
    let storage = |read_only| wgpu::BufferBindingType::Storage { read_only };
    let types = [storage(false), wgpu::BufferBindingType::Uniform, storage(true)];
    Pipeline::from_wgsl(device, wgsl, &[constants, &[("THREADS", THREADS.into())]].concat(), types)
}

/// The workgroups for such a shader to write this many bytes.
pub(super) fn workgroups(len: usize) -> [u32; 3] {
    [(len / 4 / THREADS as usize + 1).min(MAX_WORKGROUPS) as u32, 1, 1]
}

fn blit(
    pipeline: &Pipeline,
    buffer: &Storage,
    bytes: Range<usize>,
    word: u32,
    source: Argument<Storage>,
) -> Blit {
    let range = [bytes.start as u32, bytes.end as u32, word, 0];
    let range = Argument::Values(bytemuck::cast_slice::<_, u8>(&range).into());
    (pipeline.clone(), smallvec![words_of(buffer), range, source], workgroups(bytes.len()))
}

pub(super) fn words_of(buffer: &Storage) -> Argument<Storage> {
    let extent = Extent { fixed: 0, stride: 4 };
    Argument::Buffer { buffer: buffer.clone(), bytes: 0..buffer.len(), extent }
}
