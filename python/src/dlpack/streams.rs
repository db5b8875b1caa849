//! The current streams of torch and CuPy.

use std::sync::{Mutex, PoisonError};

use kernelyard::{Error, ErrorKind, Runtime};
use pyo3::prelude::*;
use pyo3::types::PyString;

use super::torch::Torch;

/// Each is a function from a card to its current stream, and the attribute that has the stream's handle.
static STREAM_SOURCES: Mutex<Vec<(Py<PyAny>, Py<PyString>)>> = Mutex::new(Vec::new());

#[pyfunction]
pub fn add_stream_source(function: Py<PyAny>, attribute: Py<PyString>) {
    STREAM_SOURCES.lock().unwrap_or_else(PoisonError::into_inner).push((function, attribute));
}

/// This thread's stream on a card: the first library's that is not the default one, or else 0.
#[pyfunction]
pub fn current_stream(py: Python, card: i32) -> PyResult<usize> {
    let mut stream = Torch::get().map_or(Ok(0), |torch| torch.current_stream(py, card))?;
    for index in 0.. {
        // The lock is not held during a call, which may give up the GIL.
        let sources = STREAM_SOURCES.lock().unwrap_or_else(PoisonError::into_inner);
        let (0, Some((function, attribute))) = (stream, sources.get(index)) else { break };
        let (function, attribute) = (function.bind(py).clone(), attribute.bind(py).clone());
        drop(sources);
        stream = function.call1((card,))?.getattr(attribute)?.extract()?;
    }
    Ok(stream)
}

pub fn follow_streams(runtime: &Runtime) -> kernelyard::Result<()> {
    let current = |card: usize| {
        let stream =
            Python::attach(|py| current_stream(py, card as i32).map_err(|it| it.to_string()));
        stream.map_err(|why| {
            Error::new(ErrorKind::Call, format!("there is no current stream: {why}"))
        })
    };
    // SAFETY: both libraries use the primary context. A stream lives while it is a thread's current one,
    // and every call from Python waits for its handover, or cancels its job.
    unsafe { runtime.follow_streams(current) }
}
