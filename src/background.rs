//! Threads for slow work that must stay out of the actors: compiling, and comparing outputs.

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
    threads: usize,
}

impl Background {
    /// Starts its threads, and adds them to `handles`.
    pub fn start(name: &str, threads: usize, handles: &mut Vec<JoinHandle<()>>) -> Result<Self> {
        let (chores, queue) = crossbeam_channel::unbounded::<Chore>();
        let background = Self { chores, stopped: Arc::default(), threads };
        for _ in 0..threads {
            let (queue, stopped) = (queue.clone(), background.stopped.clone());
            handles.push(spawn(name, move || {
                for chore in queue.iter().take_while(|_| !stopped.load(Ordering::Acquire)) {
                    // A chore that panics drops its reply channel, which tells whoever asked.
                    let _ = catch_unwind(AssertUnwindSafe(chore));
                }
            })?);
        }
        Ok(background)
    }

    pub fn run(&self, chore: impl FnOnce() + Send + 'static) {
        let _ = self.chores.send(Box::new(chore));
    }

    /// Ends each thread after the chore in hand.
    pub fn stop(&self) {
        self.stopped.store(true, Ordering::Release);
        (0..self.threads).for_each(|_| self.run(|| ()));
    }
}
