//! A small buffer in which a shader reports that its job has failed, and the shader that checks a
//! job's indices. A device reads the flags back with the job's result, so they need no extra wait.

use kernelyard_core::error::{Error, Result};
use kernelyard_core::kernel::source::Interface;
use kernelyard_core::kernel::{ComputeKernel, DType};
use naga::{AddressSpace, StorageAccess};

use super::bind::{Binding, Extent, Resource, Values};
use super::guard::WRITABLE;
use super::memory::Memory;
use super::shader::{Code, Shader};
use super::wgsl;

/// In order: 1 if a loop was cut short or else [`TOO_MANY_WORKGROUPS`], the position plus one of an
/// argument with an index out of range, and that index's low and high words. All must be zero before a run.
pub type FlagWords = [u32; 4];

/// Says that an indirect dispatch was left out, since its count was over the device's limit.
pub const TOO_MANY_WORKGROUPS: u32 = 2;

/// Mesa's software driver silently ends a thread's loops after this many iterations.
pub const SOFTWARE_LOOP_ITERATIONS: u32 = 65_535;

/// How the runtime's own shaders see a tensor.
pub(super) const WORDS: Extent = Extent { fixed: 0, stride: 4 };

const THREADS: u32 = 256;
const MAX_WORKGROUPS: usize = 1024;

/// A shader that takes the flags, a [`rule`] and an argument's indices. It sets the flags if an
/// index breaks the rule.
pub(super) fn index_check() -> Shader {
    const SOURCE: &str = include_str!("indices.wgsl");

    let module = wgsl::parse(SOURCE).expect("indices.wgsl is valid");
    let bindings = [
        (Resource::ErrorFlags, WRITABLE),
        (Resource::Values(Values::unbound(rule(0, 0, DType::U32).len())), AddressSpace::Uniform),
        (
            Resource::Buffer { position: 0, extent: WORDS },
            AddressSpace::Storage { access: StorageAccess::LOAD },
        ),
    ];
    Shader {
        interface: Interface {
            name: "main".into(),
            text: SOURCE.into(),
            local_size: [THREADS, 1, 1],
            place: "the check of indices".into(),
            uses: Vec::new(),
            keys: Vec::new(),
        },
        source_bytes: SOURCE.len(),
        code: Code::Naga(Box::new(module), vec![("THREADS".into(), THREADS.into())]),
        bindings: bindings.map(|(resource, space)| Binding { resource, space }).into(),
        memory: Memory::default(),
        warnings: Vec::new(),
    }
}

/// The rule that each index of the argument at `position` is below `limit`.
pub(super) fn rule(position: usize, limit: u32, dtype: DType) -> Vec<u8> {
    [position as u32, limit, (dtype == DType::I64).into(), 0]
        .into_iter()
        .flat_map(u32::to_ne_bytes)
        .collect()
}

/// The workgroups that check this many bytes of indices.
pub(super) fn workgroups(len: usize) -> [u32; 3] {
    [(len / WORDS.stride).div_ceil(THREADS as usize).min(MAX_WORKGROUPS) as u32, 1, 1]
}

/// The error, if any, that the flags report for a run of this kernel.
pub fn check_flags([cause, argument, low, high]: FlagWords, kernel: &ComputeKernel) -> Result<()> {
    if let Some(position) = argument.checked_sub(1) {
        return Err(kernel
            .problem()
            .index_error(position as usize, u64::from(high) << 32 | u64::from(low)));
    }
    if cause == TOO_MANY_WORKGROUPS {
        return Err(Error::kernel(format!(
            "{kernel}: an `indirect` count is over the device's `max_workgroups`"
        )));
    }
    if cause != 0 {
        return Err(Error::kernel(format!(
            "{kernel}: the driver cut a loop short, since a thread passed its `max_loop_iterations` of {SOFTWARE_LOOP_ITERATIONS}; \
             spread the work over more threads, or rule out such jobs with a `when`"
        )));
    }
    Ok(())
}
