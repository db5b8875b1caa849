//! Running a shader tool of the system's. In a process of its own, no input can crash or hang ours.

use std::fs::{self, File};
use std::io::{self, Read};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use tempfile::TempDir;

const LONGEST_RUN: Duration = Duration::from_secs(10);
const LOG: &str = "log";
const MOST_LOG_BYTES: u64 = 64 << 10;

/// A temporary folder, with a tool's inputs and outputs.
pub(super) struct Workshop(TempDir);

impl Workshop {
    pub fn new() -> io::Result<Self> {
        // Only a program that is missing is `NotFound`.
        tempfile::tempdir().map(Self).map_err(io::Error::other)
    }

    pub fn put(&self, name: &str, contents: impl AsRef<[u8]>) -> io::Result<()> {
        fs::write(self.0.path().join(name), contents)
    }

    pub fn take(&self, name: &str) -> io::Result<Vec<u8>> {
        fs::read(self.0.path().join(name))
    }

    /// Gives what the tool said, if it refused its input.
    pub fn run(&self, program: &str, arguments: &[&str]) -> io::Result<Result<(), String>> {
        let (mut command, log) = (Command::new(program), self.0.path().join(LOG));
        command.args(arguments).current_dir(self.0.path());
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(File::create(&log)?);
        // A Ctrl-C that ended it would be taken for a fault of the shader.
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        let (mut child, started) = (command.spawn()?, Instant::now());
        #[cfg(target_os = "linux")]
        limit(child.id());
        let status = loop {
            match child.try_wait() {
                Ok(Some(status)) => break Some(status),
                // A process that ignores SIGCHLD is told nothing of how its children end.
                Err(_) => break None,
                Ok(None) if started.elapsed() < LONGEST_RUN => {
                    std::thread::sleep(Duration::from_millis(1))
                }
                Ok(None) => {
                    let _ = child.kill().and_then(|()| child.wait());
                    return Ok(Err(format!("`{program}` takes over {LONGEST_RUN:?} on it")));
                }
            }
        };
        let mut said = Vec::new();
        File::open(log)?.take(MOST_LOG_BYTES).read_to_end(&mut said)?;
        let said = String::from_utf8_lossy(&said);
        Ok(match status {
            Some(status) if !status.success() => {
                Err(format!("{said}`{program}` ended with {status}"))
            }
            None if said.contains("error: ") => Err(said.into()),
            _ => Ok(()),
        })
    }
}

/// So that a tool which never ends does not outlive this process, or take all of the memory.
#[cfg(target_os = "linux")]
fn limit(process: u32) {
    const MOST_BYTES: libc::rlim_t = 2 << 30;

    let seconds = 2 * LONGEST_RUN.as_secs() as libc::rlim_t;
    for (resource, most) in [(libc::RLIMIT_CPU, seconds), (libc::RLIMIT_AS, MOST_BYTES)] {
        let limit = libc::rlimit { rlim_cur: most, rlim_max: most };
        // SAFETY: one pointer is to a value that outlives the call, and the other may be null.
        unsafe { libc::prlimit(process as libc::pid_t, resource, &limit, std::ptr::null_mut()) };
    }
}
