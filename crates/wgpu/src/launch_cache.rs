//! The launches of recent runs, so that a repeated run evaluates no expressions and binds nothing.

use std::sync::Arc;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::batch::{Encoded, Work};
use super::pipeline::Launch;
use kernelyard_core::kernel::{ComputeKernel, Scalars, Value};
use kernelyard_core::message::{Operand, Part};

const MAX_RUNS: usize = 4096;

/// A run with more launches than this is not cached.
const MAX_LAUNCHES: usize = 8;

/// A kernel's address, and its tensors.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct Key(usize, SmallVec<[Part; 4]>);

impl Key {
    pub fn new(kernel: &Arc<ComputeKernel>, tensors: &[Operand]) -> Self {
        Self(Arc::as_ptr(kernel).addr(), tensors.iter().map(|operand| operand.part).collect())
    }
}

struct CachedRun {
    /// Held so that no other kernel can be allocated at the address in the key.
    kernel: Arc<ComputeKernel>,
    may_set_flags: bool,
    scalars: Scalars,
    launches: Arc<[Launch]>,
}

/// Cached launches keep their buffers and pipelines alive, so clear this whenever one is freed.
#[derive(Default)]
pub(super) struct LaunchCache(HashMap<Key, CachedRun>);

impl LaunchCache {
    pub fn get(&self, key: &Key, scalars: &[Value]) -> Option<Encoded> {
        // Floats are compared by their bits too, since 0.0 equals -0.0.
        let bits = |value: &Value| value.as_f64().map(f64::to_bits);
        let is_same = |run: &&CachedRun| {
            run.scalars.iter().zip(scalars).all(|(a, b)| a == b && bits(a) == bits(b))
        };
        let run = self.0.get(key).filter(is_same)?;
        let flagging_kernel = if run.may_set_flags { Some(run.kernel.clone()) } else { None };
        Some(Encoded { flagging_kernel, ..Work::Dispatch(run.launches.clone()).into() })
    }

    pub fn insert(
        &mut self,
        key: Key,
        kernel: &Arc<ComputeKernel>,
        scalars: &Scalars,
        encoded: &Encoded,
    ) {
        let Work::Dispatch(launches) = &encoded.work else { return };
        if launches.len() > MAX_LAUNCHES {
            return;
        }
        if self.0.len() == MAX_RUNS {
            self.clear();
        }
        let (kernel, scalars, launches) = (kernel.clone(), scalars.clone(), launches.clone());
        self.0.insert(
            key,
            CachedRun {
                kernel,
                may_set_flags: encoded.flagging_kernel.is_some(),
                scalars,
                launches,
            },
        );
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }
}
