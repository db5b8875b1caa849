//! The calls that record a timeline.

use std::path::Path;

use super::Runtime;
use crate::error::{Error, Result};
use crate::scheduler::Event;
use crate::telemetry::Trace;

impl Runtime {
    /// Begins a timeline of each device's jobs, trials, transfers and compiles. It keeps the latest
    /// 100,000, and one that is under way goes on.
    ///
    /// Every job is timed meanwhile, which slows very short ones.
    pub fn start_trace(&self) {
        self.core.driver.trace.lock().get_or_insert_with(Trace::new);
        self.core.driver.tell([Event::Trace(true)]);
    }

    /// Ends the timeline, and writes it as a file that Perfetto opens. It has what has ended by now.
    ///
    /// If the file cannot be written, the timeline goes on.
    pub fn finish_trace(&self, path: impl AsRef<Path>) -> Result<()> {
        let (driver, path) = (&self.core.driver, path.as_ref());
        // A copy, so that no job waits for the disk.
        let trace = driver.trace.lock().clone();
        trace
            .ok_or_else(|| Error::call("no trace has been started"))?
            .save(path, self.devices())
            .map_err(|error| {
            Error::config(format!("cannot write the trace {}: {error}", path.display()))
        })?;
        driver.tell([Event::Trace(false)]);
        let _ended = driver.trace.lock().take();
        Ok(())
    }
}
