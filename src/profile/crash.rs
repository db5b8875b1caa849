//! Creates marker files if this process crashes, but not if it exits, is terminated or is killed.
//!
//! Only Unix is covered.

use std::ffi::CString;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

/// A file to create on a crash. Markers form a linked list and are never freed, since a signal
/// handler may be reading them.
pub(super) struct CrashMarker {
    path: CString,
    process: u32,
    is_created: AtomicBool,
    next: OnceLock<Box<CrashMarker>>,
}

static FIRST_MARKER: OnceLock<Box<CrashMarker>> = OnceLock::new();

impl CrashMarker {
    pub fn at(path: &Path) -> Option<&'static Self> {
        let (path, mut link) =
            (CString::new(path.as_os_str().as_encoded_bytes()).ok()?, &FIRST_MARKER);
        #[cfg(unix)]
        signals::install_handlers();
        loop {
            let marker = link.get_or_init(|| {
                let (path, process) = (path.clone(), std::process::id());
                Box::new(Self {
                    path,
                    process,
                    is_created: AtomicBool::new(false),
                    next: OnceLock::new(),
                })
            });
            if marker.path == path {
                return Some(marker);
            }
            link = &marker.next;
        }
    }

    /// Whether a fault that the process survived has created the file since the last call. Some
    /// hosts, such as a JVM, handle their own faults.
    pub fn take_false_alarm(&self) -> bool {
        self.is_created.swap(false, Ordering::Relaxed)
    }
}

#[cfg(unix)]
mod signals {
    use std::ffi::{c_int, c_void};
    use std::ptr::null_mut;
    use std::sync::atomic::Ordering;
    use std::sync::{Once, OnceLock};

    use libc::{sigaction, siginfo_t};

    const CRASH_SIGNALS: [c_int; 5] =
        [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGABRT];

    /// Each signal's action before ours was installed.
    static PREVIOUS_ACTIONS: [OnceLock<sigaction>; 5] = [const { OnceLock::new() }; 5];

    type Handler = extern "C" fn(c_int, *mut siginfo_t, *mut c_void);

    pub fn install_handlers() {
        static ONCE: Once = Once::new();

        ONCE.call_once(|| {
            for (signal, slot) in CRASH_SIGNALS.into_iter().zip(&PREVIOUS_ACTIONS) {
                // SAFETY: all zeros is a valid `sigaction`, both pointers are valid or null, and
                // `on_crash` is of the type that `SA_SIGINFO` asks for.
                unsafe {
                    let mut previous: sigaction = std::mem::zeroed();
                    sigaction(signal, null_mut(), &mut previous);
                    let mut ours = *slot.get_or_init(|| previous);
                    ours.sa_sigaction = on_crash as Handler as usize;
                    ours.sa_flags |= libc::SA_SIGINFO | libc::SA_ONSTACK;
                    sigaction(signal, &ours, null_mut());
                }
            }
        });
    }

    /// Creates the markers, and then runs the signal's previous action. It neither locks nor
    /// allocates.
    extern "C" fn on_crash(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
        let markers = std::iter::successors(super::FIRST_MARKER.get(), |marker| marker.next.get());
        // A forked child inherits its parent's markers, and must not create them.
        for marker in markers.filter(|marker| marker.process == std::process::id()) {
            marker.is_created.store(true, Ordering::Relaxed);
            // SAFETY: the path is a C string that is never freed, and a handler may make both calls.
            unsafe {
                libc::close(libc::open(marker.path.as_ptr(), libc::O_CREAT | libc::O_WRONLY, 0o666))
            };
        }
        let position = CRASH_SIGNALS.iter().position(|&it| it == signal);
        let Some(previous) = position.and_then(|position| PREVIOUS_ACTIONS[position].get()) else {
            return;
        };
        // SAFETY: `previous` is as the system gave it, so its flags tell its handler's type. A handler
        // may call `sigaction` and `raise`.
        unsafe {
            match previous.sa_sigaction {
                libc::SIG_DFL | libc::SIG_IGN => {
                    sigaction(signal, previous, null_mut());
                    libc::raise(signal);
                }
                handler if previous.sa_flags & libc::SA_SIGINFO != 0 => {
                    std::mem::transmute::<usize, Handler>(handler)(signal, info, context)
                }
                handler => std::mem::transmute::<usize, extern "C" fn(c_int)>(handler)(signal),
            }
        }
    }
}
