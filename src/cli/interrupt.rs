//! Ctrl-C and SIGTERM. The first ends the work in hand, so that what was learned is saved, and a
//! second ends the process.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

use kernelyard::{Error, ErrorKind, Result};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

static CAME: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

pub fn listen() {
    for signal in [SIGINT, SIGTERM] {
        // If either fails, the signal ends the process as it would have anyway.
        let _ = flag::register_conditional_default(signal, CAME.clone());
        let _ = flag::register(signal, CAME.clone());
    }
}

/// Fails once a signal has come.
pub fn check() -> Result<()> {
    if CAME.load(Ordering::Relaxed) {
        Err(Error::new(ErrorKind::ShutDown, "interrupted"))
    } else {
        Ok(())
    }
}
