//! Which trial's kernel to compile next.
//!
//! Those compiles take turns. If the next job took the turn, problems with many short jobs would
//! starve one with a few long ones, which has far more to gain.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;

use crate::kernel::{ComputeKernel, Fingerprint};

/// Past this many kernels the counts start again, since most are of problems that have ended.
const MAX_KERNELS: usize = 4096;

#[derive(Default)]
pub struct CompileDemand {
    /// For each kernel, the time of the jobs that were served while its trial waited for it.
    served: HashMap<Fingerprint, Duration>,
    leader: Option<(Arc<ComputeKernel>, Duration)>,
}

impl CompileDemand {
    /// Counts a job whose trial waits for `kernel`. Returns the kernel in the greatest demand.
    pub fn add(&mut self, kernel: &Arc<ComputeKernel>, job: Duration) -> Arc<ComputeKernel> {
        if self.served.len() == MAX_KERNELS {
            self.served.clear();
        }
        let served = self.served.entry(kernel.fingerprint).or_default();
        *served = served.saturating_add(job);
        self.leader.take_if(|(_, most)| most < served);
        self.leader.get_or_insert_with(|| (kernel.clone(), *served)).0.clone()
    }

    /// Forgets a kernel whose compile has started.
    pub fn remove(&mut self, kernel: Fingerprint) {
        self.served.remove(&kernel);
        self.leader.take_if(|(leader, _)| leader.fingerprint == kernel);
    }
}
