//! Graphs: jobs that are recorded once, and then submitted as one.
//!
//! 1. While a thread has a [`recording`], its [`recorder`] takes down tensors, views and jobs as a
//!    [`program`], with a [`symbol`] wherever a number may change.
//! 2. The [`plan`] follows the program's [`dataflow`]. It has the groups that [`fusion`] finds, and
//!    the [`memory`] of the temporaries.
//! 3. Each [`replay`] has a [`resolver`] check only the jobs whose [`version`] has changed.
//! 4. A [`capture`] keeps one replay, for a caller that repeats it exactly.

mod capture;
mod contiguity;
mod dataflow;
mod explain;
mod fusion;
mod memory;
mod outside;
mod plan;
mod program;
mod recorder;
mod recording;
mod replay;
mod resolver;
mod symbol;
mod version;

use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;

use super::Runtime;
use crate::error::{Error, Result};
use crate::kernel::Target;
use plan::Plan;
use program::Program;
use replay::Latest;

pub use capture::Capture;
pub use explain::GraphStep;
pub use recording::Recording;
pub use replay::ReplayBuilder;
pub use symbol::Symbol;

pub(super) use program::ViewOperation;
pub(super) use recorder::{Recorder, Trace};

/// Jobs that were [recorded](Runtime::record) once, and are submitted as one at each
/// [replay](Self::replay). Clones share it, and any thread may call it.
///
/// It keeps alive the tensors that it captured, and the memory of its temporaries.
#[derive(Clone)]
pub struct Graph(Arc<Shared>);

struct Shared {
    runtime: Runtime,
    name: Arc<str>,
    program: Program,
    cpu_plan: Mutex<Option<Arc<Plan>>>,
    gpu_plan: Mutex<Option<Arc<Plan>>>,
    latest: Mutex<Latest>,
}

impl Graph {
    async fn new(runtime: &Runtime, name: &str, mut program: Program) -> Result<Self> {
        outside::merge_captured(&mut program)?;
        let mut latest = Latest::default();
        latest.scalars.clone_from(&program.examples.scalars);
        let graph = Self(Arc::new(Shared {
            runtime: runtime.clone(),
            name: name.into(),
            program,
            cpu_plan: None.into(),
            gpu_plan: None.into(),
            latest: latest.into(),
        }));
        graph.plan().await?;
        Ok(graph)
    }

    /// The name that it was recorded under.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    fn locate(&self, error: Error) -> Error {
        error.at(format!("the graph `{}`", self.name()))
    }

    /// The plan for its next replay. Jobs are grouped for a GPU if there is one, unless the CPU ran the
    /// latest replay and would lose by that.
    async fn plan(&self) -> Result<Arc<Plan>> {
        let devices = self.0.runtime.devices();
        if devices.iter().any(|device| device.target == Target::Gpu) {
            let plan = self.plan_for(Target::Gpu).await?;
            let latest = self.0.latest.lock().device();
            let is_on_cpu =
                latest.and_then(|id| devices.get(id.0)).is_some_and(|it| it.target == Target::Cpu);
            if !(is_on_cpu && plan.hides_a_chain()) {
                return Ok(plan);
            }
        }
        self.plan_for(Target::Cpu).await
    }

    /// It is made at its first use, and again if one of its operations has been redefined.
    async fn plan_for(&self, target: Target) -> Result<Arc<Plan>> {
        let Shared { runtime, program, cpu_plan, gpu_plan, .. } = &*self.0;
        let kept = if target == Target::Gpu { gpu_plan } else { cpu_plan };
        let latest = kept.lock().clone();
        if let Some(plan) = latest.filter(|plan| plan.is_current(runtime)) {
            return Ok(plan);
        }
        // Boxed, to keep the future small in the common case above.
        let new = Arc::new(Box::pin(Plan::new(runtime, program, target)).await?);
        *kept.lock() = Some(new.clone());
        Ok(new)
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Graph").field(&self.0.name).finish()
    }
}
