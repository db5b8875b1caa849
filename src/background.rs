//! The one thread for slow work that no job waits for: compiling trials and comparing outputs.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use crossbeam_channel::Sender;

use crate::error::Result;
use crate::thread::spawn;

type Chore = Box<dyn FnOnce() + Send>;

#[derive(Clone)]
pub(crate) struct Background {
    chores: Sender<Chore>,
    stopped: Arc<AtomicBool>,
}

impl Background {
    pub fn start() -> Result<(Self, JoinHandle<()>)> {
        let (chores, queue) = crossbeam_channel::unbounded::<Chore>();
        let background = Self { chores, stopped: Arc::default() };
        let stopped = background.stopped.clone();
        let thread = spawn("kernelyard-background", move || {
            for chore in queue.iter().take_while(|_| !stopped.load(Ordering::Acquire)) {
                // A chore that panics drops its reply channel, which tells whoever asked.
                let _ = catch_unwind(AssertUnwindSafe(chore));
            }
        })?;
        Ok((background, thread))
    }

    pub fn run(&self, chore: impl FnOnce() + Send + 'static) {
        let _ = self.chores.send(Box::new(chore));
    }

    /// Ends the thread after the chore in hand.
    pub fn stop(&self) {
        self.stopped.store(true, Ordering::Release);
        self.run(|| ());
    }
}
