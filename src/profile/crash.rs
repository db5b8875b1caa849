//! Leaving a file behind if this process crashes, and not if it is told to end, or is killed.
//!
//! Only Unix is covered.

use std::ffi::CString;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

/// A file that a crash makes. They are never freed, since a handler may be reading them.
pub(super) struct Mark {
    path: CString,
    process: u32,
    is_made: AtomicBool,
    next: OnceLock<Box<Mark>>,
}

static FIRST: OnceLock<Box<Mark>> = OnceLock::new();

impl Mark {
    pub fn at(path: &Path) -> Option<&'static Self> {
        let (path, mut link) = (CString::new(path.as_os_str().as_encoded_bytes()).ok()?, &FIRST);
        #[cfg(unix)]
        signals::listen();
        loop {
            let mark = link.get_or_init(|| {
                let (path, process) = (path.clone(), std::process::id());
                Box::new(Self {
                    path,
                    process,
                    is_made: AtomicBool::new(false),
                    next: OnceLock::new(),
                })
            });
            if mark.path == path {
                return Some(mark);
            }
            link = &mark.next;
        }
    }

    /// Whether it was made since this was last asked, by a fault that the process has outlived.
    /// Some hosts, such as a JVM, handle their own.
    pub fn was_premature(&self) -> bool {
        self.is_made.swap(false, Ordering::Relaxed)
    }
}

#[cfg(unix)]
mod signals {
    use std::ffi::{c_int, c_void};
    use std::ptr::null_mut;
    use std::sync::atomic::Ordering;
    use std::sync::{Once, OnceLock};

    use libc::{sigaction, siginfo_t};

    const CRASHES: [c_int; 5] =
        [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGABRT];

    /// What each of those did before.
    static EARLIER: [OnceLock<sigaction>; 5] = [const { OnceLock::new() }; 5];

    type Handler = extern "C" fn(c_int, *mut siginfo_t, *mut c_void);

    pub fn listen() {
        static ONCE: Once = Once::new();

        ONCE.call_once(|| {
            for (signal, kept) in CRASHES.into_iter().zip(&EARLIER) {
                // SAFETY: all zeros is a valid `sigaction`, both pointers are valid or null, and
                // `on_crash` is of the type that `SA_SIGINFO` asks for.
                unsafe {
                    let mut earlier: sigaction = std::mem::zeroed();
                    sigaction(signal, null_mut(), &mut earlier);
                    let mut ours = *kept.get_or_init(|| earlier);
                    ours.sa_sigaction = on_crash as Handler as usize;
                    ours.sa_flags |= libc::SA_SIGINFO | libc::SA_ONSTACK;
                    sigaction(signal, &ours, null_mut());
                }
            }
        });
    }

    /// Makes the marks, and then does what the signal did before. It takes no lock and no memory.
    extern "C" fn on_crash(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
        let marks = std::iter::successors(super::FIRST.get(), |mark| mark.next.get());
        // A child of a fork has its parent's.
        for mark in marks.filter(|mark| mark.process == std::process::id()) {
            mark.is_made.store(true, Ordering::Relaxed);
            // SAFETY: the path is a C string that is never freed, and a handler may make both calls.
            unsafe {
                libc::close(libc::open(mark.path.as_ptr(), libc::O_CREAT | libc::O_WRONLY, 0o666))
            };
        }
        let position = CRASHES.iter().position(|&it| it == signal);
        let Some(earlier) = position.and_then(|position| EARLIER[position].get()) else { return };
        // SAFETY: `earlier` is as the system gave it, so its flags tell its handler's type. A handler
        // may call `sigaction` and `raise`.
        unsafe {
            match earlier.sa_sigaction {
                libc::SIG_DFL | libc::SIG_IGN => {
                    sigaction(signal, earlier, null_mut());
                    libc::raise(signal);
                }
                handler if earlier.sa_flags & libc::SA_SIGINFO != 0 => {
                    std::mem::transmute::<usize, Handler>(handler)(signal, info, context)
                }
                handler => std::mem::transmute::<usize, extern "C" fn(c_int)>(handler)(signal),
            }
        }
    }
}
