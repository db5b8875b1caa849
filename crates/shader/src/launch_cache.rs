//! The commands of recent runs, so that a repeated run evaluates no expressions and binds nothing.

use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use kernelyard_core::device::Buffers;
use kernelyard_core::error::Result;
use kernelyard_core::kernel::{ComputeKernel, Scalars, Value};
use kernelyard_core::message::{Part, TensorId};
use smallvec::SmallVec;

use super::compiled::{Compiled, CompiledKernels, ShaderCompiler};
use super::encode::{Commands, Dispatches, EncodedRun, Encoder, Run};

/// The cache starts again once this many runs have been added.
const MAX_RUNS: usize = 4096;

/// A run with more commands than this is not cached.
const MAX_COMMANDS: usize = 8;

/// A kernel's address, and its tensors.
#[derive(PartialEq, Eq, Hash)]
struct Key(usize, SmallVec<[Part; 8]>);

struct CachedRun<C> {
    /// Held so that no other kernel can be allocated at the address in the key.
    _kernel: Arc<ComputeKernel>,
    may_set_flags: bool,
    scalars: Scalars,
    work: Arc<[C]>,
}

/// Cached commands keep their buffers and pipelines alive, so it must be told when one is freed.
pub struct LaunchCache<C> {
    runs: HashMap<Arc<Key>, CachedRun<C>>,
    /// The runs that have used each tensor. Trials free tensors all the time, and that must not
    /// make the jobs bind theirs again.
    users: HashMap<TensorId, Vec<Arc<Key>>>,
    /// What each kernel's latest scalars gave, by its address. The next job often has only other tensors.
    latest: HashMap<usize, (Arc<ComputeKernel>, Scalars, Arc<Dispatches>)>,
    /// A hash of each run that has come lately. A run is cached only when it comes again, since one
    /// whose view or scalar moves on would only push the others out.
    seen: HashSet<u64>,
    added: usize,
}

impl<C> Default for LaunchCache<C> {
    fn default() -> Self {
        let (runs, users, latest, seen) = Default::default();
        Self { runs, users, latest, seen, added: 0 }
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
        let encoded = self
            .dispatches(kernel, &compiled, scalars)
            .and_then(|dispatches| run.encode(&compiled, &dispatches, memory))
            .map_err(|error| error.at(kernel))?;
        // A run that uses temporaries cannot be cached, since later orders reuse those buffers.
        if !memory.has_temporaries()
            && encoded.before.is_empty()
            && encoded.work.len() <= MAX_COMMANDS
            && self.has_seen(&key, scalars)
        {
            if self.added == MAX_RUNS {
                self.clear();
            }
            let cached = CachedRun {
                _kernel: kernel.clone(),
                may_set_flags: encoded.may_set_flags,
                scalars: scalars.clone(),
                work: encoded.work.clone(),
            };
            if let Some(earlier) = self.runs.get_mut(&key) {
                *earlier = cached;
            } else {
                let key = Arc::new(key);
                self.runs.insert(key.clone(), cached);
                self.added += 1;
                for part in &key.1 {
                    self.users.entry(part.tensor).or_default().push(key.clone());
                }
            }
        }
        Ok(encoded)
    }

    fn has_seen(&mut self, key: &Key, scalars: &Scalars) -> bool {
        if self.seen.len() == MAX_RUNS {
            self.seen.clear();
        }
        let numbers = scalars.iter().map(|it| it.as_f64().map(f64::to_bits));
        !self
            .seen
            .insert(self.seen.hasher().hash_one((key, SmallVec::<[_; 8]>::from_iter(numbers))))
    }

    fn dispatches<P>(
        &mut self,
        kernel: &Arc<ComputeKernel>,
        compiled: &Compiled<P>,
        scalars: &Scalars,
    ) -> Result<Arc<Dispatches>> {
        let address = Arc::as_ptr(kernel).addr();
        if let Some((_, known, dispatches)) = self.latest.get(&address)
            && are_identical(known, scalars)
        {
            return Ok(dispatches.clone());
        }
        let dispatches = Arc::new(Dispatches::of(kernel, compiled, scalars)?);
        if self.latest.len() == MAX_RUNS {
            self.latest.clear();
        }
        if dispatches.0.len() <= MAX_COMMANDS {
            self.latest.insert(address, (kernel.clone(), scalars.clone(), dispatches.clone()));
        }
        Ok(dispatches)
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

fn are_identical(these: &[Value], those: &[Value]) -> bool {
    these.iter().zip(those).all(|(a, b)| a.is_identical(b))
}
