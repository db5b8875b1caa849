//! Commands that come again and again, kept as CUDA graphs.
//!
//! A graph is captured once the same commands have come twice. After that, a launch whose arguments
//! differ is changed in place. Any other difference drops the graph, until the commands repeat again.
//! A copy or a library's call that keeps moving is left out, with a graph on each side of it.

use std::collections::HashMap;
use std::sync::Arc;

use kernelyard_core::error::{Error, Result};
use parking_lot::Mutex;

use super::context::{Cuda, Event, Function, Stream, start};
use super::driver::{Driver, NOT_READY, STREAM_CAPTURE_MODE_RELAXED, SUCCESS};
use super::green::Green;
use super::interop::handle_of;
use super::launch::Target;
use crate::api::{Command, Executable, Parameter, Pattern};
use crate::library::Handle;

/// Fewer commands are launched as quickly one by one.
const MIN_COMMANDS: usize = 4;

/// Beyond this many batches, the half that were used longest ago are dropped.
const MAX_BATCHES: usize = 512;

/// A command counts as moving once it has been new three times within a few hundred calls. It then
/// stays so for hundreds more, since a capture takes as long as many launches.
const UNREST_PER_MOVE: u32 = 256;
const MOVING: u32 = 2 * UNREST_PER_MOVE + 1;
const MAX_UNREST: u32 = 4 * UNREST_PER_MOVE;

pub(super) struct Graphs {
    green: &'static Mutex<Green>,
    overlaps: bool,
    /// By their place, and the address of each command's function.
    batches: HashMap<(usize, Vec<usize>), Batch>,
    calls: u64,
}

#[derive(Default)]
struct Batch {
    known: Vec<Known>,
    /// In order. None has a command that is moving.
    graphs: Vec<Graph>,
    has_failed: bool,
    last_call: u64,
    /// Held, so that no other function can get the address in the key.
    _functions: Vec<Arc<Function>>,
}

/// One of a batch's commands.
#[derive(Default)]
struct Known {
    /// All that it depended on at the latest call. These are plain addresses, so that a graph keeps
    /// no buffer alive.
    description: Vec<u8>,
    /// It rises when a command that cannot be changed in place differs, and falls by one otherwise.
    unrest: u32,
}

pub(super) struct Graph {
    /// The place in the batch of its first command.
    first: usize,
    stream: Arc<Stream>,
    captured: Handle,
    executable: Handle,
    /// For each command, its node if it is a launch.
    nodes: Vec<Option<Handle>>,
}

/// A graph that the application launches, and an event behind its latest launch.
pub(super) struct Standalone {
    pub graph: Graph,
    pub end: Event,
}

impl Graphs {
    pub fn new(green: &'static Mutex<Green>, overlaps: bool) -> Self {
        Self { green, overlaps, batches: HashMap::new(), calls: 0 }
    }

    /// [`Api::enqueue_again`](crate::api::Api::enqueue_again), on this stream.
    ///
    /// # Safety
    ///
    /// As for that, and the context must be current. No command may be empty.
    pub unsafe fn launch(
        &mut self,
        place: usize,
        commands: &[&Command<Cuda>],
        on: Handle,
    ) -> usize {
        if commands.len() < MIN_COMMANDS {
            return 0;
        }
        self.calls += 1;
        if self.batches.len() >= MAX_BATCHES {
            let mut calls = Vec::from_iter(self.batches.values().map(|batch| batch.last_call));
            let (_, &mut middle, _) = calls.select_nth_unstable(MAX_BATCHES / 2);
            self.batches.retain(|_, batch| batch.last_call >= middle);
        }
        let functions = || commands.iter().map(|command| function(command));
        let key = functions().map(|it| it.map_or(0, |it| Arc::as_ptr(it).addr())).collect();
        let batch = self.batches.entry((place, key)).or_insert_with(|| Batch {
            _functions: functions().flatten().cloned().collect(),
            ..Batch::default()
        });
        batch.last_call = self.calls;
        if batch.has_failed {
            return 0;
        }
        let green = self.green.lock();
        let (driver, stream) = (&*green.stream.driver, green.stream.handle);
        let target = Target { driver, stream, overlaps: self.overlaps };
        let mut enqueued = 0;
        // SAFETY: the caller vouches for the commands, which have the functions of the batch's key.
        // Each graph then does just what its commands do.
        let result = unsafe {
            batch.follow(commands, &target, &green).and_then(|()| {
                let direct = Target { driver, stream: on, overlaps: false };
                batch.graphs.iter().try_for_each(|graph| {
                    while enqueued < graph.first {
                        direct.submit(commands[enqueued])?;
                        enqueued += 1;
                    }
                    driver
                        .check("launching a graph", driver.cuGraphLaunch(graph.executable, on))?;
                    enqueued += graph.nodes.len();
                    Ok(())
                })
            })
        };
        if let Err(error) = result {
            tracing::debug!("{} commands are launched one by one: {error}", commands.len());
            (batch.graphs, batch.has_failed) = (Vec::new(), true);
        }
        enqueued
    }

    /// One graph of all these commands, which is never changed.
    ///
    /// # Safety
    ///
    /// As for [`Self::launch`].
    pub unsafe fn instantiate(&mut self, commands: &[&Command<Cuda>]) -> Result<Graph> {
        commands.iter().try_for_each(|command| describe(command, &mut Vec::new()))?;
        let green = self.green.lock();
        let (driver, stream) = (&*green.stream.driver, green.stream.handle);
        let target = Target { driver, stream, overlaps: self.overlaps };
        // SAFETY: the caller vouches for the commands.
        unsafe { Graph::capture(0, commands, &target, &green) }
    }
}

impl Batch {
    /// Takes in a call's commands, and brings its graphs up to date with them.
    ///
    /// # Safety
    ///
    /// As for [`Graphs::launch`]. The commands must have the functions of every earlier call.
    unsafe fn follow(
        &mut self,
        commands: &[&Command<Cuda>],
        target: &Target<'_>,
        green: &Green,
    ) -> Result<()> {
        let (mut repeats, mut description) = (!self.known.is_empty(), Vec::new());
        self.known.resize_with(commands.len(), Known::default);
        for (index, (command, known)) in commands.iter().zip(&mut self.known).enumerate() {
            describe(command, &mut description)?;
            let was_moving = known.unrest >= MOVING;
            if description == known.description {
                known.unrest = known.unrest.saturating_sub(1);
            } else {
                std::mem::swap(&mut known.description, &mut description);
                let graph = self.graphs.iter().rfind(|graph| graph.first <= index);
                let node = graph.and_then(|it| Some((it, *it.nodes.get(index - it.first)?)));
                match (command, node) {
                    (Command::Launch(launch), Some((graph, node))) => {
                        let node = node.ok_or_else(|| Error::device("it has no node"))?;
                        // SAFETY: the caller vouches for the launch, and `describe` refuses constants.
                        green.enter(|| unsafe { target.update(graph.executable, node, launch) })?;
                    }
                    (Command::Launch(_), None) => {}
                    _ => {
                        repeats &= was_moving;
                        known.unrest = (known.unrest + UNREST_PER_MOVE).min(MAX_UNREST);
                    }
                }
            }
            repeats &= was_moving == (known.unrest >= MOVING);
        }
        if !repeats {
            self.graphs.clear();
        } else if self.graphs.is_empty() {
            let mut first = 0;
            for still in self.known.split(|it| it.unrest >= MOVING) {
                if still.len() >= MIN_COMMANDS {
                    let own = &commands[first..][..still.len()];
                    // SAFETY: the caller vouches for the commands.
                    self.graphs.push(unsafe { Graph::capture(first, own, target, green) }?);
                }
                first += still.len() + 1;
            }
        }
        Ok(())
    }
}

impl Graph {
    /// # Safety
    ///
    /// As for [`Graphs::launch`]. `target` must be the stream of `green`.
    unsafe fn capture(
        first: usize,
        commands: &[&Command<Cuda>],
        target: &Target<'_>,
        green: &Green,
    ) -> Result<Self> {
        let (Target { driver, stream, .. }, none) = (*target, Handle::NULL);
        let (kept, nodes) = (green.stream.clone(), Vec::new());
        let mut graph = Self { first, stream: kept, captured: none, executable: none, nodes };
        // SAFETY: only this thread uses the stream, and the caller vouches for the commands. The list
        // of last nodes lives until the next call on the stream.
        unsafe {
            let began = driver.cuStreamBeginCapture_v2(stream, STREAM_CAPTURE_MODE_RELAXED);
            driver.check("beginning a capture", began)?;
            let captured = commands.iter().try_for_each(|command| {
                target.submit(command)?;
                let (mut state, mut last, mut count) = (0, std::ptr::null(), 0);
                let (id, whole) = (std::ptr::null_mut(), std::ptr::null_mut());
                let status = driver.cuStreamGetCaptureInfo_v2(
                    stream, &mut state, id, whole, &mut last, &mut count,
                );
                graph.nodes.push(if (status, count) == (SUCCESS, 1) { Some(*last) } else { None });
                Ok(())
            });
            let ended = driver.cuStreamEndCapture(stream, &mut graph.captured);
            captured.and(driver.check("ending a capture", ended))?;
            let made = driver.cuGraphInstantiateWithFlags(&mut graph.executable, graph.captured, 0);
            driver.check("making a graph", made).map(|()| graph)
        }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: nothing else holds these, and the driver keeps a graph until its launches have
        // ended. It refuses a null handle.
        let _ = self.stream.call("dropping a graph", |driver| unsafe {
            driver.cuGraphExecDestroy(self.executable);
            driver.cuGraphDestroy(self.captured)
        });
    }
}

impl Executable for Standalone {
    unsafe fn launch(&self, stream: usize) -> Result<()> {
        let stream = handle_of(stream);
        // SAFETY: the caller vouches for the stream, and whoever made the graph for its commands.
        self.graph.stream.call("launching a graph", |driver| unsafe {
            match driver.cuGraphLaunch(self.graph.executable, stream) {
                SUCCESS => driver.cuEventRecord(self.end.handle, stream),
                failure => failure,
            }
        })
    }

    fn is_idle(&self) -> bool {
        let mut status = SUCCESS;
        let _ = self.graph.stream.call("a graph", |driver| {
            // SAFETY: the event is of the current context.
            status = unsafe { driver.cuEventQuery(self.end.handle) };
            SUCCESS
        });
        status != NOT_READY
    }

    fn wait(&self) {
        // SAFETY: the event is of the current context.
        let wait = |driver: &Driver| unsafe { driver.cuEventSynchronize(self.end.handle) };
        let _ = self.graph.stream.call("a graph", wait);
    }
}

impl Drop for Standalone {
    fn drop(&mut self) {
        self.wait();
    }
}

fn function(command: &Command<Cuda>) -> Option<&Arc<Function>> {
    if let Command::Launch(launch) = command { Some(&launch.function) } else { None }
}

/// Writes down all that a command depends on but its function. Fails if it cannot be in a graph.
fn describe(command: &Command<Cuda>, to: &mut Vec<u8>) -> Result<()> {
    to.clear();
    let mut add = |numbers: &[u64]| numbers.iter().for_each(|it| to.extend(it.to_ne_bytes()));
    match command {
        Command::Launch(launch) if launch.call.constants.is_empty() => {
            let call = &launch.call;
            add(&call.workgroups.map(u64::from));
            add(&call.local_size.map(u64::from));
            add(&[call.shared_bytes.into()]);
            for parameter in &call.parameters {
                match parameter {
                    Parameter::Pointer(slice) => to.extend(start(slice).to_ne_bytes()),
                    Parameter::Value(bytes) => to.extend(bytes),
                    Parameter::Number(bytes, _) => to.extend(bytes),
                    Parameter::Local(_) => {}
                }
            }
        }
        Command::Library(call) => [&[0], &call.identity[..]].into_iter().for_each(add),
        Command::Fill(slice, Pattern::Byte(byte)) => {
            add(&[1, start(slice), slice.bytes.len() as u64, (*byte).into()])
        }
        Command::Fill(slice, Pattern::Word(word)) => {
            add(&[2, start(slice), slice.bytes.len() as u64, (*word).into()])
        }
        Command::Copy { from, to } => add(&[3, start(from), start(to), to.bytes.len() as u64]),
        _ => return Err(Error::device("it has a transfer or constants")),
    }
    Ok(())
}
