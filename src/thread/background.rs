//! Threads for slow work that must stay out of the actors: compiling, and comparing outputs.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use crossbeam_channel::Sender;

use crate::error::Result;
use crate::thread::spawn;

type Task = Box<dyn FnOnce() + Send>;

#[derive(Clone)]
pub(crate) struct ThreadPool {
    tasks: Sender<Task>,
    stopped: Arc<AtomicBool>,
    threads: usize,
}

impl ThreadPool {
    /// Starts its threads, and adds them to `handles`.
    pub fn start(name: &str, threads: usize, handles: &mut Vec<JoinHandle<()>>) -> Result<Self> {
        let (tasks, queue) = crossbeam_channel::unbounded::<Task>();
        let background = Self { tasks, stopped: Arc::default(), threads };
        for _ in 0..threads {
            let (queue, stopped) = (queue.clone(), background.stopped.clone());
            handles.push(spawn(name, move || {
                for task in queue.iter().take_while(|_| !stopped.load(Ordering::Acquire)) {
                    // A task that panics drops its reply channel, so its caller sees the failure.
                    let _ = catch_unwind(AssertUnwindSafe(task));
                }
            })?);
        }
        Ok(background)
    }

    pub fn run(&self, task: impl FnOnce() + Send + 'static) {
        let _ = self.tasks.send(Box::new(task));
    }

    /// Ends each thread once its current task is done.
    pub fn stop(&self) {
        self.stopped.store(true, Ordering::Release);
        (0..self.threads).for_each(|_| self.run(|| ()));
    }
}
