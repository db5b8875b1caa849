//! The owner of imported memory gets a say in each call that uses it.

use std::sync::Arc;

use crate::error::Result;
use crate::runtime::{Argument, JobBuilder, Tensor};

/// It is told whether the call writes the tensor. An error refuses the call.
pub(super) type Guard = Arc<dyn Fn(bool) -> Result<()> + Send + Sync>;

impl Tensor {
    /// Has the submitting thread call `guard` before each use of a new import or of its views. That is
    /// for a library that can move its arrays, or that counts the writes to them.
    #[doc(hidden)]
    pub fn set_guard(&self, guard: impl Fn(bool) -> Result<()> + Send + Sync + 'static) {
        self.sharing_state().guards.get_or_init(|| vec![Arc::new(guard)]);
    }

    /// Gives a new tensor the guards of the imports that it spans.
    pub(super) fn inherit_guards<'a>(&self, parts: impl Iterator<Item = &'a Self>) {
        self.sharing_state().guards.get_or_init(|| parts.flat_map(Self::guards).cloned().collect());
    }

    pub(in crate::runtime) fn is_guarded(&self) -> bool {
        !self.guards().is_empty()
    }

    pub(in crate::runtime) fn ask_guards(&self, is_written: bool) -> Result<()> {
        self.guards().iter().try_for_each(|guard| guard(is_written))
    }

    fn guards(&self) -> &[Guard] {
        self.sharing_state().guards.get().map_or(&[], Vec::as_slice)
    }
}

impl JobBuilder<'_> {
    pub(in crate::runtime) fn ask_guards(&self) -> Result<()> {
        if !self.tensors().any(Tensor::is_guarded) {
            return Ok(());
        }
        let operation = self.runtime.operation(self.operation)?;
        for (name, argument) in &self.args {
            if let Argument::Tensor(tensor) = argument {
                let is_written = operation.outputs().any(|arg| arg.name == *name);
                let located = format_args!("{}: `{name}`", self.operation);
                tensor.ask_guards(is_written).map_err(|error| error.at(located))?;
            }
        }
        Ok(())
    }
}
