//! The commands of recent runs, so that a repeated run evaluates no expressions and binds nothing.

use std::sync::Arc;

use foldhash::HashMap;
use kernelyard_core::device::Buffers;
use kernelyard_core::error::Result;
use kernelyard_core::kernel::{ComputeKernel, Scalars, Value};
use kernelyard_core::message::{Part, TensorId};
use smallvec::SmallVec;

use super::compiled::{CompiledKernels, ShaderCompiler};
use super::encode::{Commands, EncodedRun, Encoder, Run};

/// The cache starts again once this many runs have been added.
const MAX_RUNS: usize = 4096;

/// A run with more commands than this is not cached.
const MAX_COMMANDS: usize = 8;

/// A kernel's address, and its tensors.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Key(usize, SmallVec<[Part; 4]>);

struct CachedRun<C> {
    /// Held so that no other kernel can be allocated at the address in the key.
    _kernel: Arc<ComputeKernel>,
    may_set_flags: bool,
    scalars: Scalars,
    work: Arc<[C]>,
}

/// Cached commands keep their buffers and pipelines alive, so it must be told when one is freed.
pub struct LaunchCache<C> {
    runs: HashMap<Key, CachedRun<C>>,
    /// The runs that have used each tensor. Trials free tensors all the time, and that must not
    /// make the jobs bind theirs again.
    users: HashMap<TensorId, Vec<Key>>,
    added: usize,
}

impl<C> Default for LaunchCache<C> {
    fn default() -> Self {
        Self { runs: HashMap::default(), users: HashMap::default(), added: 0 }
    }
}

impl<C> LaunchCache<C> {
    /// The commands of a run, which are made anew only if they are not cached.
    pub fn encode<E: Encoder<Command = C>>(
        &mut self,
        run: Run<'_>,
        kernels: &CompiledKernels<impl ShaderCompiler<Pipeline = E::Pipeline>>,
        memory: &mut Buffers<E>,
    ) -> Result<EncodedRun<C>> {
        let Run { kernel, tensors, scalars, .. } = run;
        let key = Key(Arc::as_ptr(kernel).addr(), tensors.iter().map(|it| it.part).collect());
        if let Some(cached) = self.runs.get(&key)
            && are_identical(&cached.scalars, scalars)
        {
            let (before, work, after) = (Commands::new(), cached.work.clone(), Commands::new());
            return Ok(EncodedRun { before, work, after, may_set_flags: cached.may_set_flags });
        }
        let compiled = kernels.get(kernel)?;
        let encoded = run.encode(&compiled, memory).map_err(|error| error.at(kernel))?;
        // A run that uses temporaries cannot be cached, since later orders reuse those buffers.
        if !memory.has_temporaries() && encoded.work.len() <= MAX_COMMANDS {
            if self.added == MAX_RUNS {
                self.clear();
            }
            let cached = CachedRun {
                _kernel: kernel.clone(),
                may_set_flags: encoded.may_set_flags,
                scalars: scalars.clone(),
                work: encoded.work.clone(),
            };
            if self.runs.insert(key.clone(), cached).is_none() {
                self.added += 1;
                for part in &key.1 {
                    self.users.entry(part.tensor).or_default().push(key.clone());
                }
            }
        }
        Ok(encoded)
    }

    /// Drops the runs that use a tensor.
    pub fn forget(&mut self, tensor: TensorId) {
        for key in self.users.remove(&tensor).unwrap_or_default() {
            self.runs.remove(&key);
        }
    }

    pub fn clear(&mut self) {
        *self = Self::default();
    }
}

/// Floats are compared by their bits too, since 0.0 equals -0.0.
fn are_identical(these: &[Value], those: &[Value]) -> bool {
    let bits = |value: &Value| value.as_f64().map(f64::to_bits);
    these.iter().zip(those).all(|(a, b)| a == b && bits(a) == bits(b))
}
