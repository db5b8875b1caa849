//! Running an external tool such as `glslc`. It has its own process, so bad input cannot crash or
//! hang the runtime.

use std::fs::{self, File};
use std::io::{self, Read};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use tempfile::TempDir;

const TIMEOUT: Duration = Duration::from_secs(10);
const LOG: &str = "log";
const MAX_LOG_BYTES: u64 = 64 << 10;

/// A temporary folder, with a tool's inputs and outputs.
pub(super) struct ToolDir(TempDir);

impl ToolDir {
    pub fn new() -> io::Result<Self> {
        // Callers take `NotFound` to mean that the tool is missing, so this error must not have
        // that kind.
        tempfile::tempdir().map(Self).map_err(io::Error::other)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> io::Result<()> {
        fs::write(self.0.path().join(name), contents)
    }

    pub fn read(&self, name: &str) -> io::Result<Vec<u8>> {
        fs::read(self.0.path().join(name))
    }

    /// Runs a tool in this folder. The inner `Err` holds its messages if it rejected the input.
    pub fn run(&self, program: &str, arguments: &[&str]) -> io::Result<Result<(), String>> {
        let (mut command, log) = (Command::new(program), self.0.path().join(LOG));
        command.args(arguments).current_dir(self.0.path());
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(File::create(&log)?);
        // Its own process group shields it from Ctrl-C, which would look like an error in the
        // shader.
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        let (mut child, started) = (command.spawn()?, Instant::now());
        #[cfg(target_os = "linux")]
        limit_resources(child.id());
        let status = loop {
            match child.try_wait() {
                Ok(Some(status)) => break Some(status),
                // If this process ignores SIGCHLD, there is no exit status, and the log decides.
                Err(_) => break None,
                Ok(None) if started.elapsed() < TIMEOUT => {
                    std::thread::sleep(Duration::from_millis(1))
                }
                Ok(None) => {
                    let _ = child.kill().and_then(|()| child.wait());
                    return Ok(Err(format!("`{program}` takes over {TIMEOUT:?} on it")));
                }
            }
        };
        let mut stderr = Vec::new();
        File::open(log)?.take(MAX_LOG_BYTES).read_to_end(&mut stderr)?;
        let stderr = String::from_utf8_lossy(&stderr);
        Ok(match status {
            Some(status) if !status.success() => {
                Err(format!("{stderr}`{program}` ended with {status}"))
            }
            None if stderr.contains("error: ") => Err(stderr.into()),
            _ => Ok(()),
        })
    }
}

/// Caps a tool's CPU time and memory, so that a runaway one ends even if this process dies first.
#[cfg(target_os = "linux")]
fn limit_resources(process: u32) {
    const MAX_MEMORY_BYTES: libc::rlim_t = 2 << 30;

    let seconds = 2 * TIMEOUT.as_secs() as libc::rlim_t;
    for (resource, max) in [(libc::RLIMIT_CPU, seconds), (libc::RLIMIT_AS, MAX_MEMORY_BYTES)] {
        let limit = libc::rlimit { rlim_cur: max, rlim_max: max };
        // SAFETY: one pointer is to a value that outlives the call, and the other may be null.
        unsafe { libc::prlimit(process as libc::pid_t, resource, &limit, std::ptr::null_mut()) };
    }
}
