//! A small buffer in which a shader reports that its job has failed. It reaches the host in the
//! batch's [status buffer](super::status), so checking it needs no extra wait.

use smallvec::smallvec;
use wgpu::BufferUsages;

use super::adapter::SOFTWARE_LOOP_ITERATIONS;
use super::error_scope::allocate;
use super::memory::Memory;
use super::pipeline::{BufferRange, Launch, Pipeline};
use kernelyard_core::error::{Error, Result};
use kernelyard_core::kernel::ComputeKernel;

/// In order: whether a loop was cut short, the position plus one of an argument with an index out
/// of range, that index, and an unused word. All are zero between runs.
pub(super) type FlagWords = [u32; 4];
pub(super) const BYTES: u64 = size_of::<FlagWords>() as u64;

const THREADS: u32 = 256;
const MAX_WORKGROUPS: usize = 1024;

pub(super) struct ErrorFlags {
    pub buffer: wgpu::Buffer,
    index_check: Pipeline,
}

impl ErrorFlags {
    pub fn new(device: &wgpu::Device) -> Result<Self> {
        use wgpu::BufferBindingType::{Storage, Uniform};

        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        let types = [Storage { read_only: false }, Uniform, Storage { read_only: true }];
        Ok(Self {
            buffer: allocate(device, BYTES, usage, false)?,
            index_check: Pipeline::from_wgsl(
                device,
                include_str!("indices.wgsl"),
                &[("THREADS", THREADS.into())],
                types,
            )?,
        })
    }

    /// A launch that sets the flags if the argument at `position` holds an index of `limit` or
    /// more.
    pub fn check_indices(
        &self,
        indices: BufferRange,
        position: usize,
        limit: u32,
        memory: &mut Memory,
    ) -> Result<Launch> {
        let workgroups = (indices.len / 4).div_ceil(THREADS as usize).min(MAX_WORKGROUPS) as u32;
        let rule = memory.uniform(bytemuck::cast_slice(&[position as u32, limit, 0, 0]).into())?;
        memory.launch(
            &self.index_check,
            smallvec![BufferRange::all(&self.buffer), rule, indices],
            [workgroups, 1, 1],
        )
    }
}

/// The error, if any, that the flags report for a run of this kernel.
pub(super) fn to_result(
    [is_truncated, argument, index, _]: FlagWords,
    kernel: &ComputeKernel,
) -> Result<()> {
    if let Some(position) = argument.checked_sub(1) {
        return Err(kernel.problem().index_error(position as usize, index));
    }
    if is_truncated != 0 {
        return Err(Error::kernel(format!(
            "{kernel}: the driver cut a loop short, since a thread passed its `max_loop_iterations` of {SOFTWARE_LOOP_ITERATIONS}; \
             spread the work over more threads, or rule out such jobs with a `when`"
        )));
    }
    Ok(())
}
