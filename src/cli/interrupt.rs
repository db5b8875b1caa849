//! Ctrl-C and SIGTERM. The first signal stops the work cleanly, so that the profile is saved. A
//! second one ends the process.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

use kernelyard::{Error, ErrorKind, Result};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

static IS_INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

pub fn install_handlers() {
    for signal in [SIGINT, SIGTERM] {
        // If either fails, the signal ends the process as it would have anyway.
        let _ = flag::register_conditional_default(signal, IS_INTERRUPTED.clone());
        let _ = flag::register(signal, IS_INTERRUPTED.clone());
    }
}

/// Fails once a signal has arrived.
pub fn check() -> Result<()> {
    if IS_INTERRUPTED.load(Ordering::Relaxed) {
        Err(Error::new(ErrorKind::ShutDown, "interrupted"))
    } else {
        Ok(())
    }
}
