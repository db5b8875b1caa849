//! The launches of recent runs, so that one which is repeated needs no formula and no binding.

use std::sync::Arc;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::batch::{Encoded, Launch, Work};
use crate::kernel::{ComputeKernel, Scalars, Value};
use crate::message::{Operand, Part};

/// The runs that are kept, and the launches in one of them.
const MOST_RUNS: usize = 4096;
const MOST_LAUNCHES: usize = 8;

/// A kernel's address, and its tensors.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct Key(usize, SmallVec<[Part; 4]>);

impl Key {
    pub fn new(kernel: &Arc<ComputeKernel>, tensors: &[Operand]) -> Self {
        Self(Arc::as_ptr(kernel).addr(), tensors.iter().map(|operand| operand.part).collect())
    }
}

struct Run {
    /// Keeps its address from becoming another kernel's.
    kernel: Arc<ComputeKernel>,
    is_watched: bool,
    scalars: Scalars,
    launches: Arc<[Launch]>,
}

/// They keep their buffers and pipelines alive, so they must go whenever one of those does.
#[derive(Default)]
pub(super) struct Repeats(HashMap<Key, Run>);

impl Repeats {
    pub fn get(&self, key: &Key, scalars: &[Value]) -> Option<Encoded> {
        // By bits, since 0.0 equals -0.0.
        let bits = |value: &Value| value.as_f64().map(f64::to_bits);
        let is_same =
            |run: &&Run| run.scalars.iter().zip(scalars).all(|(a, b)| a == b && bits(a) == bits(b));
        let run = self.0.get(key).filter(is_same)?;
        let watched = run.is_watched.then(|| run.kernel.clone());
        Some(Encoded { watched, ..Work::Dispatch(run.launches.clone()).into() })
    }

    pub fn insert(
        &mut self,
        key: Key,
        kernel: &Arc<ComputeKernel>,
        scalars: &Scalars,
        encoded: &Encoded,
    ) {
        let Work::Dispatch(launches) = &encoded.work else { return };
        if launches.len() > MOST_LAUNCHES {
            return;
        }
        if self.0.len() == MOST_RUNS {
            self.clear();
        }
        let (kernel, scalars, launches) = (kernel.clone(), scalars.clone(), launches.clone());
        self.0
            .insert(key, Run { kernel, is_watched: encoded.watched.is_some(), scalars, launches });
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }
}
