//! How a run says that its job has failed, with no wait: in a few words, which go to the host with
//! the batch's [receipt](super::receipt).

use smallvec::smallvec;
use wgpu::BufferUsages;

use super::allocate;
use super::batch::Launch;
use super::memory::Memory;
use super::stage::{Stage, View};
use crate::error::{Error, Result};
use crate::kernel::ComputeKernel;

/// Whether a loop was cut short, and then what `indices.wgsl` reports. All are zero between runs.
pub(super) type Words = [u32; 4];
pub(super) const BYTES: u64 = size_of::<Words>() as u64;

const THREADS: u32 = 256;
const MOST_WORKGROUPS: usize = 1024;

pub(super) struct Alarm {
    pub buffer: wgpu::Buffer,
    indices: Stage,
}

impl Alarm {
    pub fn new(device: &wgpu::Device) -> Result<Self> {
        use wgpu::BufferBindingType::{Storage, Uniform};

        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        let types = [Storage { read_only: false }, Uniform, Storage { read_only: true }];
        Ok(Self {
            buffer: allocate(device, BYTES, usage, false)?,
            indices: Stage::of_ours(
                device,
                include_str!("indices.wgsl"),
                &[("THREADS", THREADS.into())],
                types,
            )?,
        })
    }

    /// Looks through the argument at `position` for a word that is not below `limit`.
    pub fn check_indices(
        &self,
        indices: View,
        position: usize,
        limit: u32,
        memory: &mut Memory,
    ) -> Result<Launch> {
        let workgroups = (indices.len / 4).div_ceil(THREADS as usize).min(MOST_WORKGROUPS) as u32;
        let rule = memory.values(bytemuck::cast_slice(&[position as u32, limit, 0, 0]).into())?;
        memory.launch(
            &self.indices,
            smallvec![View::all(&self.buffer), rule, indices],
            [workgroups, 1, 1],
        )
    }
}

/// What the words say of a run of this kernel.
pub(super) fn verdict([is_cut, argument, index, _]: Words, kernel: &ComputeKernel) -> Result<()> {
    if let Some(position) = argument.checked_sub(1) {
        return Err(kernel.problem().stray_index(position as usize, index));
    }
    match is_cut {
        0 => Ok(()),
        _ => Err(Error::kernel(format!(
            "{kernel}: the driver cut a loop short, since a thread passed its `max_loop_iterations` of {}; \
             spread the work over more threads, or rule out such jobs with a `when`",
            super::adapter::SOFTWARE_LOOP_ITERATIONS
        ))),
    }
}
