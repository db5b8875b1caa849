//! Starting a helper process with no set-up, and making sure that it ends.
//!
//! A program that has this library linked in runs its own executable again, and a constructor takes
//! that process over before `main`. If the library was loaded at run time, as Python's module is,
//! whatever loaded it must name a command.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt, parent_id};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use parking_lot::Mutex;

use super::server;
use crate::library::FIRST_ENVIRONMENT;

/// Set only in a helper, to its parent's id.
const PARENT_VARIABLE: &str = "KERNELYARD_HELPER_OF";

/// How often a helper looks whether its parent is still there.
const PARENT_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// The program and its arguments, or nothing if none is known.
static COMMAND: Mutex<Vec<OsString>> = Mutex::new(Vec::new());

/// Names a command that calls [`serve_as_helper`], for all later helper processes.
pub fn set_helper_command(command: Vec<OsString>) {
    *COMMAND.lock() = command;
}

/// If this process was started as a helper, serves its parent and exits. Otherwise does nothing.
pub fn serve_as_helper() {
    let parent = parent_id();
    if std::env::var_os(PARENT_VARIABLE).is_none() {
        return;
    }
    // A helper whose parent has already died must not go on to run the program's `main`.
    if std::env::var(PARENT_VARIABLE) == Ok(parent.to_string()) {
        // SAFETY: it only lowers this process's own limit. An expected crash needs no dump.
        unsafe { libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 }) };
        // Linux can signal a parent's death, but does so when the thread that spawned us ends.
        let watcher = std::thread::Builder::new().spawn(move || {
            while parent_id() == parent {
                std::thread::sleep(PARENT_POLL_INTERVAL);
            }
            exit()
        });
        if let (Ok(_), Ok(socket)) = (watcher, io::stdin().as_fd().try_clone_to_owned()) {
            let _ = server::serve(&mut UnixStream::from(socket));
        }
    }
    exit()
}

/// Exits without the drivers' exit handlers, which would wait for an endless kernel.
fn exit() -> ! {
    // SAFETY: a helper holds nothing that must be saved.
    unsafe { libc::_exit(0) }
}

#[cfg(target_os = "linux")]
#[used]
// SAFETY: the section holds pointers to functions, which may ignore the loader's arguments.
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = {
    extern "C" fn before_main() {
        let object = |address: usize| {
            let mut found = std::mem::MaybeUninit::<libc::Dl_info>::zeroed();
            // SAFETY: the address is only looked up, and zeros are a valid `Dl_info`.
            unsafe {
                libc::dladdr(std::ptr::without_provenance(address), found.as_mut_ptr());
                found.assume_init().dli_fbase
            }
        };
        // SAFETY: these only read what the kernel passed to the process.
        let [headers, is_privileged] =
            [libc::AT_PHDR, libc::AT_SECURE].map(|key| unsafe { libc::getauxval(key) });
        let is_in_executable = object((&raw const COMMAND).addr()) == object(headers as usize);
        // A privileged program must not load code at the word of whoever starts it.
        if is_in_executable && is_privileged == 0 {
            serve_as_helper();
            // This path works even if the file has been replaced since.
            set_helper_command(vec!["/proc/self/exe".into()]);
        }
    }
    before_main
};

/// A running helper, which is killed when this is dropped.
pub(super) struct Process {
    child: Child,
    pub socket: UnixStream,
}

impl Process {
    pub fn start() -> io::Result<Self> {
        let command = COMMAND.lock().clone();
        let Some((program, arguments)) = command.split_first() else {
            return Err(io::Error::other("this program cannot be started again as one"));
        };
        let (socket, theirs) = UnixStream::pair()?;
        let child = Command::new(program)
            .args(arguments)
            .env_clear()
            .envs(FIRST_ENVIRONMENT.iter().cloned())
            .env(PARENT_VARIABLE, std::process::id().to_string())
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            // Ctrl-C must not look like a kernel's crash.
            .process_group(0)
            .spawn()?;
        Ok(Self { child, socket })
    }

    /// Makes a read or a write fail once it has waited this long.
    pub fn set_timeout(&self, timeout: Duration) -> io::Result<()> {
        self.socket.set_read_timeout(Some(timeout))?;
        self.socket.set_write_timeout(Some(timeout))
    }

    pub fn has_ended(&mut self) -> bool {
        !matches!(self.child.try_wait(), Ok(None))
    }

    /// Kills it. If it had already ended by a fault of its own, says how.
    pub fn end(&mut self) -> Option<String> {
        let _ = self.child.kill();
        // A host that ignores or reaps its children leaves no status.
        let Ok(status) = self.child.wait() else { return Some("an unknown cause".into()) };
        match status.signal() {
            Some(libc::SIGKILL | libc::SIGTERM) => None,
            _ => Some(status.to_string()),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.end();
    }
}
