//! The methods that record a trace.

use std::path::Path;

use super::handle::Runtime;
use crate::error::{Error, Result};
use crate::scheduler::Event;
use crate::telemetry::Trace;

impl Runtime {
    /// Starts recording a timeline of each device's jobs, trials, transfers and compiles. The
    /// latest 100,000 are kept. If a trace is already being recorded, it continues.
    ///
    /// Every job is timed during a trace, which slows very short ones.
    pub fn start_trace(&self) {
        self.core.driver.trace.lock().get_or_insert_with(Trace::new);
        self.core.driver.send([Event::Trace(true)]);
    }

    /// Stops recording, and writes a file that Perfetto opens. Work that is still running is left
    /// out.
    ///
    /// If the file cannot be written, recording continues.
    pub fn finish_trace(&self, path: impl AsRef<Path>) -> Result<()> {
        let (driver, path) = (&self.core.driver, path.as_ref());
        // The trace is cloned, so that its lock is not held while the file is written.
        let trace = driver.trace.lock().clone();
        trace
            .ok_or_else(|| Error::call("no trace has been started"))?
            .save(path, self.all_devices())
            .map_err(|error| {
                Error::config(format!("cannot write the trace {}: {error}", path.display()))
                    .with_source(error)
            })?;
        driver.send([Event::Trace(false)]);
        let _ended = driver.trace.lock().take();
        Ok(())
    }
}
