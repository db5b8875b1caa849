//! A replay as one launch, for the back end of `torch.compile`.

use pyo3::prelude::*;

use crate::error::raise;
use crate::process::ProcessLocal;

#[pyclass(frozen, module = "kernelyard._native")]
pub struct Capture(ProcessLocal<kernelyard::Capture>);

impl From<kernelyard::Capture> for Capture {
    fn from(capture: kernelyard::Capture) -> Self {
        Self(ProcessLocal::new(capture))
    }
}

#[pymethods]
impl Capture {
    fn is_current(&self) -> PyResult<bool> {
        Ok(self.0.get()?.is_current())
    }

    fn has_trial(&self) -> PyResult<bool> {
        Ok(self.0.get()?.has_trial())
    }

    /// A full queue makes a launch wait, so it gives up the GIL.
    fn launch(&self, py: Python, stream: usize) -> PyResult<()> {
        let capture = self.0.get()?;
        // SAFETY: its only caller, `_replays.py`, finds it by the stream, and by the address and the layout
        // of each input that it has not copied. torch frees those in the stream's order.
        py.detach(|| unsafe { capture.launch(stream) }).map_err(raise)
    }

    fn writes(&self, address: usize) -> PyResult<bool> {
        Ok(self.0.get()?.writes(address))
    }

    fn is_idle(&self) -> PyResult<bool> {
        Ok(self.0.get()?.is_idle())
    }

    fn raise_failure(&self) -> PyResult<()> {
        self.0.get()?.take_failure().map_err(raise)
    }
}
