//! Filling and copying ranges of bytes from inside a compute pass, at any alignment.

use std::ops::Range;

use smallvec::smallvec;

use super::pipeline::{BufferRange, Pipeline};
use kernelyard_core::error::Result;
use kernelyard_shader::{Argument, Arguments, Extent};

const THREADS: u32 = 256;

/// Enough to occupy the largest GPU. Each thread loops over the rest.
const MAX_WORKGROUPS: usize = 8192;

/// A pipeline, its arguments and its workgroups.
type Blit = (Pipeline, Arguments<BufferRange>, [u32; 3]);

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

    pub fn fill(&self, buffer: &BufferRange, bytes: Range<usize>, word: u32) -> Blit {
        let unread = Argument::Values(vec![0; 4].into());
        blit(&self.fill, buffer, bytes, word, unread)
    }

    /// Fills `bytes` of one buffer with those of another from `start` on.
    pub fn copy(
        &self,
        (from, start): (&BufferRange, usize),
        (to, bytes): (&BufferRange, Range<usize>),
    ) -> Blit {
        blit(&self.copy, to, bytes, start as u32, words_of(from))
    }
}

fn blit(
    pipeline: &Pipeline,
    buffer: &BufferRange,
    bytes: Range<usize>,
    word: u32,
    source: Argument<BufferRange>,
) -> Blit {
    let range = [bytes.start as u32, bytes.end as u32, word, 0];
    let range = Argument::Values(bytemuck::cast_slice::<_, u8>(&range).into());
    let workgroups = (bytes.len() / 4 / THREADS as usize + 1).min(MAX_WORKGROUPS) as u32;
    (pipeline.clone(), smallvec![words_of(buffer), range, source], [workgroups, 1, 1])
}

pub(super) fn words_of(buffer: &BufferRange) -> Argument<BufferRange> {
    let extent = Extent { fixed: 0, stride: 4 };
    Argument::Buffer { buffer: buffer.clone(), bytes: 0..buffer.len, extent }
}
