//! The host's side of a helper process: it limits a run's time, and says why a helper ended.
//!
//! The kind of each error tells the scheduler whom to blame. `Device` means that the kernel crashed
//! or hung the helper, and `Config` that there was no helper to run it.

use std::io;
use std::sync::Once;
use std::time::Duration;

use kernelyard_core::error::{Error, Result};
use kernelyard_core::kernel::DeviceInfo;
use kernelyard_core::proof::StrayWrite;

use super::process::Process;
use super::protocol::{Answer, Failure, Open, Role, Run, read_frame, receive, send, write_frame};

/// How long a helper may be silent while no kernel runs, as when it starts a driver.
const PATIENCE: Duration = Duration::from_secs(30);

pub(crate) struct Helper {
    open: Open,
    process: Option<Process>,
    /// Whether the process has said that its device is open.
    is_ready: bool,
}

/// Why an exchange ended early.
enum Stop {
    Failure(Failure),
    /// The helper is gone or silent, and had not been given the kernel to run.
    Unavailable(io::Error),
    /// Likewise, while the kernel ran or afterwards.
    Lost(io::Error),
}

impl Helper {
    pub fn new(device: &DeviceInfo) -> Self {
        let index = device.name.trim_start_matches(char::is_alphabetic).parse().unwrap_or_default();
        let open = Open { backend: device.backend, index, model: device.model.clone() };
        Self { open, process: None, is_ready: false }
    }

    /// Starts the process unless it is running, and does not wait. A run reports any failure.
    pub fn start(&mut self) {
        let _ = self.process();
    }

    fn process(&mut self) -> io::Result<&mut Process> {
        let process = match self.process.take() {
            Some(process) => process,
            None => {
                let mut process = Process::start()?;
                send(&mut process.socket, &self.open)?;
                self.is_ready = false;
                process
            }
        };
        Ok(self.process.insert(process))
    }

    /// Makes a run, which may take `limit`. `frames` has its modules and then its tensors. Returns
    /// the outputs and the run's time.
    pub fn run(
        &mut self,
        run: &Run,
        frames: &[Vec<u8>],
        limit: Duration,
    ) -> Result<(Vec<Vec<u8>>, Option<Duration>)> {
        let stop = match self.exchange(run, frames, limit) {
            Ok(result) => return Ok(result),
            Err(Stop::Failure(Failure::Refused(why))) => return Err(Error::kernel(why)),
            Err(Stop::Failure(Failure::OutOfMemory(why))) => return Err(Error::out_of_memory(why)),
            Err(Stop::Failure(Failure::StrayWrite(why))) => {
                // On a CPU, it may have written the helper's own memory too.
                self.restart();
                return Err(Error::kernel(why).with_source(StrayWrite));
            }
            Err(stop) => stop,
        };
        let cause = self.process.take().and_then(|mut process| process.end());
        let why = match (stop, cause) {
            (Stop::Failure(Failure::Fatal(why)), _) => {
                format!("it crashed in a helper process: {why}")
            }
            (Stop::Lost(error), _) if is_timeout(&error) => format!(
                "it did not end within {limit:.1?} in a helper process (see `selector.max_trial`)"
            ),
            (Stop::Lost(_), Some(cause)) => format!("it crashed a helper process, with {cause}"),
            (Stop::Unavailable(error), _) => return Err(unavailable(&error)),
            _ => return Err(Error::config("its helper process was killed")),
        };
        self.restart();
        Err(Error::device(why))
    }

    /// The next process starts at once, so that jobs run while it opens its device.
    fn restart(&mut self) {
        self.process = None;
        self.start();
    }

    fn exchange(
        &mut self,
        run: &Run,
        frames: &[Vec<u8>],
        limit: Duration,
    ) -> Result<(Vec<Vec<u8>>, Option<Duration>), Stop> {
        let process = self.ready().map_err(Stop::Unavailable)?;
        let mut request = || {
            send(&mut process.socket, run)?;
            frames.iter().try_for_each(|frame| write_frame(&mut process.socket, frame))?;
            receive::<Answer>(&mut process.socket)
        };
        request().map_err(Stop::Unavailable)?.map_err(|failure| match failure {
            Failure::Fatal(why) => Stop::Unavailable(io::Error::other(why)),
            failure => Stop::Failure(failure),
        })?;

        let mut answer = |timeout| {
            let answer =
                process.set_timeout(timeout).and_then(|()| receive::<Answer>(&mut process.socket));
            answer.map_err(Stop::Lost)?.map_err(Stop::Failure)
        };
        let time = answer(limit)?;
        answer(PATIENCE)?;
        let tensors = run.tensors.iter().zip(&frames[run.options.len()..]);
        let outputs = tensors.filter(|(tensor, _)| tensor.role == Role::Output).map(|(_, sent)| {
            let output = read_frame(&mut process.socket)?;
            if output.len() == sent.len() {
                Ok(output)
            } else {
                Err(io::ErrorKind::InvalidData.into())
            }
        });
        Ok((outputs.collect::<io::Result<_>>().map_err(Stop::Lost)?, time))
    }

    /// The process, once it has opened its device.
    fn ready(&mut self) -> io::Result<&mut Process> {
        // One that was killed between runs, say for its memory, is no sign that none can start.
        if self.is_ready {
            self.process.take_if(|process| process.has_ended());
        }
        self.process()?.set_timeout(PATIENCE)?;
        let was_ready = std::mem::replace(&mut self.is_ready, true);
        let process = self.process()?;
        if !was_ready && let Err(failure) = receive::<Answer>(&mut process.socket)? {
            let (Failure::Refused(why)
            | Failure::OutOfMemory(why)
            | Failure::Fatal(why)
            | Failure::StrayWrite(why)) = failure;
            return Err(io::Error::other(why));
        }
        Ok(process)
    }
}

fn is_timeout(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut)
}

fn unavailable(cause: &io::Error) -> Error {
    static WARNING: Once = Once::new();

    let message =
        format!(".cu and .cl variants are not tried, since no helper process starts: {cause}");
    WARNING.call_once(|| tracing::warn!("{message}"));
    Error::config(message)
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;
    use crate::{opencl, tests::settings};

    #[test]
    fn a_helper_that_is_killed_between_runs_is_replaced() {
        let card = opencl::cards(opencl::LOADER, &settings()).remove(0).unwrap();
        let mut helper = Helper::new(&card.info);
        let nothing = Run { options: Vec::new(), tensors: Vec::new(), dispatches: Vec::new() };
        for _ in 0..2 {
            assert!(helper.run(&nothing, &[], PATIENCE).unwrap().0.is_empty());
            helper.process.as_mut().unwrap().end();
        }
    }
}
