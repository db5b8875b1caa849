//! Takes the place of `process.rs` on systems where no helper process can be started.

use std::ffi::OsString;
use std::io;
use std::time::Duration;

pub fn set_helper_command(_: Vec<OsString>) {}

pub fn serve_as_helper() {}

pub(super) struct Process {
    pub socket: io::Empty,
}

impl Process {
    pub fn start() -> io::Result<Self> {
        Err(io::Error::other("only Unix has them"))
    }

    pub fn set_timeout(&self, _: Duration) -> io::Result<()> {
        Ok(())
    }

    pub fn has_ended(&mut self) -> bool {
        true
    }

    pub fn end(&mut self) -> Option<String> {
        None
    }
}
