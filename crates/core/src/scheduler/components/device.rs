//! What the scheduler knows of each device: its health, its queue and its link to the host.

use std::collections::VecDeque;
use std::time::Duration;

use foldhash::HashMap;

use super::Task;
use super::per_device::PerDevice;
use super::runnable::Runnable;
use super::tensor::Memory;
use crate::device::link::Link;
use crate::error::Error;
use crate::kernel::{DeviceInfo, DeviceKind, Fingerprint};
use crate::message::{DeviceId, TaskId, Traffic};

pub type Devices = PerDevice<Device>;

impl Devices {
    /// Those with memory of their own.
    pub fn gpus(&self) -> impl Iterator<Item = DeviceId> {
        self.iter().filter_map(|device| device.memory.device())
    }
}

pub struct Device {
    pub id: DeviceId,
    pub info: DeviceInfo,
    /// The memory that its kernels work in.
    pub memory: Memory,
    pub queue: Queue,
    pub link: Link,
    /// Uploads, then downloads.
    pub traffic: [Traffic; 2],
    pub health: Health,
    /// A fault that the scheduler has yet to recover from.
    pub fault: Option<Fault>,
    /// How often it has been lost. This also tells its current actor from earlier ones.
    pub losses: u64,
    /// [`Queue::reported`] at the time of the last loss.
    pub reported_at_loss: u64,
    /// For each kernel, the losses during its runs since a run of it last finished.
    pub losses_by_kernel: HashMap<Fingerprint, u8>,
}

impl Device {
    pub fn new(id: DeviceId, info: &DeviceInfo) -> Self {
        Self {
            id,
            info: info.clone(),
            memory: if info.kind == DeviceKind::Cpu { Memory::Host } else { Memory::Device(id) },
            queue: Queue::default(),
            link: Link::default(),
            traffic: Default::default(),
            health: Health::Up,
            fault: None,
            losses: 0,
            reported_at_loss: 0,
            losses_by_kernel: HashMap::default(),
        }
    }

    pub fn is_host(&self) -> bool {
        self.memory == Memory::Host
    }
}

pub enum Health {
    Up,
    /// It is lost, and tasks that can run nowhere else wait for it.
    Reopening(Error),
    /// It is lost, and tasks that can run nowhere else fail.
    Down(Error),
}

impl Health {
    pub fn error(&self) -> Option<&Error> {
        match self {
            Self::Up => None,
            Self::Reopening(error) | Self::Down(error) => Some(error),
        }
    }
}

/// Why a device will never report the orders that it has.
pub enum Fault {
    Lost(Error),
    OutOfMemory,
}

/// The tasks that are placed on a device, and their predicted times.
#[derive(Default)]
pub struct Queue {
    pub runnable: Runnable,
    /// How many tasks are placed here and have not retired.
    pub placed: usize,
    /// The predicted time of every task ever placed here.
    placed_time: Duration,
    /// The predicted time of those that have finished.
    finished_time: Duration,
    /// The tasks that are dispatched and have not finished, the oldest first.
    pub in_flight: VecDeque<TaskId>,
    pub in_flight_time: Duration,
    /// How many of those [are long](Task::is_long).
    pub long_in_flight: usize,
    /// When the oldest of them began: at the last report, or when it was sent to an idle device.
    oldest_began: Duration,
    /// How many orders the device has reported, over all of its actors.
    pub reported: u64,
    /// When a replay may next take routine samples.
    pub next_sampled_replay: Duration,
    /// The latest task that was admitted for one of the application's streams on this device. Each
    /// stream that is followed has its own, by its handle.
    pub last_on_stream: Vec<(Option<usize>, TaskId)>,
}

impl Queue {
    pub fn record_placement(&mut self, predicted: Duration) {
        self.placed += 1;
        self.placed_time += predicted;
    }

    /// Returns the [`Self::progress`] at which the task should end.
    pub fn record_dispatch<W>(&mut self, id: TaskId, task: &Task<W>, now: Duration) -> Duration {
        if self.in_flight.is_empty() {
            self.oldest_began = now;
        }
        self.in_flight.push_back(id);
        self.in_flight_time += task.predicted;
        self.long_in_flight += usize::from(task.is_long());
        self.finished_time + self.in_flight_time
    }

    /// Records the end of the oldest task in flight.
    pub fn record_finish<W>(&mut self, task: &Task<W>, now: Duration) {
        self.placed -= 1;
        self.in_flight.pop_front();
        self.in_flight_time -= task.predicted;
        self.long_in_flight -= usize::from(task.is_long());
        self.finished_time += task.predicted;
        self.oldest_began = now;
        self.reported += 1;
    }

    /// Forgets every task.
    pub fn clear(&mut self) {
        *self = Self { reported: self.reported, ..Self::default() };
    }

    /// The predicted time of the tasks that are placed here and have not retired.
    pub fn backlog(&self) -> Duration {
        self.placed_time - self.finished_time
    }

    /// How much predicted time the device should have worked through by now.
    pub fn progress(&self, now: Duration) -> Duration {
        self.finished_time + self.in_flight_time.min(now.saturating_sub(self.oldest_began))
    }

    /// How long from now the device should need for all that is placed on it.
    pub fn time_until_idle(&self, now: Duration) -> Duration {
        self.placed_time - self.progress(now)
    }
}
