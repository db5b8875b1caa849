//! The public handle on a recording.

use std::fmt;
use std::sync::Arc;

use super::recorder::Recorder;
use super::{Graph, Symbol};
use crate::error::{Error, Result};
use crate::kernel::Value;
use crate::runtime::wait::block_on;
use crate::runtime::{Runtime, Tensor};

/// A [`Graph`] in the making. Until it is finished or dropped, the jobs that its thread submits to
/// its runtime are recorded, and do not run.
///
/// Tensors that are made meanwhile belong to the graph, and each call gets them anew. Any other
/// tensor that the jobs use is captured, so every call reads or writes that very one.
///
/// In async code, do not hold it across an `.await` at which other tasks may run on its thread.
#[must_use = "dropping a recording discards it"]
pub struct Recording {
    name: String,
    recorder: Arc<Recorder>,
}

impl Runtime {
    /// Begins to record a graph on this thread. Errors and [`Graph::name`] call it `name`.
    pub fn record(&self, name: &str) -> Result<Recording> {
        Ok(Recording { name: name.into(), recorder: Recorder::begin(self)? })
    }

    /// Whether this thread is recording a graph on this runtime.
    pub fn is_recording(&self) -> bool {
        Recorder::of(self).is_some()
    }

    /// Fails if this thread is recording, since `what` needs jobs that really run.
    pub(in crate::runtime) fn refuse_while_recording(&self, what: &str) -> Result<()> {
        if Recorder::for_jobs(self)?.is_some() {
            return Err(Error::call(format!(
                "{what} while a graph is recorded, since no job runs then"
            )));
        }
        Ok(())
    }
}

impl Recording {
    /// Adds an input for which each call gives a tensor of the same shape and type as `like`.
    pub fn tensor(&self, name: &str, like: &Tensor) -> Result<Tensor> {
        self.varying_tensor(name, like, &[])
    }

    /// [`Self::tensor`], whose lengths along these axes may differ from call to call.
    pub fn varying_tensor(&self, name: &str, like: &Tensor, axes: &[usize]) -> Result<Tensor> {
        self.recorder.tensor_input(name, like, axes).map_err(|error| error.at(format!("`{name}`")))
    }

    /// Adds an input for which each call gives a number or a flag. The jobs are checked with
    /// `example` as they are recorded.
    pub fn scalar(&self, name: &str, example: impl Into<Value>) -> Result<Symbol> {
        self.recorder
            .scalar_input(name, example.into())
            .map_err(|error| error.at(format!("`{name}`")))
    }

    /// For the Python package: once the recording has ended, it tells whether one of its tensors is
    /// still alive.
    #[doc(hidden)]
    pub fn has_survivors(&self) -> impl Fn() -> bool + Send + Sync + use<> {
        let recorder = Arc::downgrade(&self.recorder);
        move || recorder.strong_count() > 0
    }

    /// Ends the recording. Each call of the graph will return these tensors, by these names.
    pub fn finish(self, outputs: &[(&str, &Tensor)]) -> Result<Graph> {
        block_on(self.finish_async(outputs))
    }

    /// [`Self::finish`], without blocking.
    pub async fn finish_async(self, outputs: &[(&str, &Tensor)]) -> Result<Graph> {
        let graph = async {
            Graph::new(&self.recorder.runtime, &self.name, self.recorder.finish(outputs)?).await
        };
        graph.await.map_err(|error| error.at(format!("the graph `{}`", self.name)))
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        self.recorder.abandon();
    }
}

impl fmt::Debug for Recording {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Recording").field(&self.name).finish()
    }
}
