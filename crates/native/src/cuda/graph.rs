//! Commands that come again and again, kept as CUDA graphs.
//!
//! A graph is captured once the same commands have come twice. After that, a launch whose arguments
//! differ is changed in place. Any other difference drops the graph, until the commands repeat again.

use std::collections::HashMap;
use std::sync::Arc;

use kernelyard_core::error::{Error, Result};

use super::context::{Cuda, Function, Stream, start};
use super::driver::{STREAM_CAPTURE_MODE_RELAXED, SUCCESS};
use super::launch::Target;
use crate::api::{Command, Parameter, Pattern};
use crate::library::Handle;

/// Fewer commands are launched as quickly one by one.
const MIN_COMMANDS: usize = 4;

/// Beyond this many batches, the half that were used longest ago are dropped.
const MAX_BATCHES: usize = 512;

pub(super) struct Graphs {
    /// Another thread may wait on the device's own stream, and that would spoil a capture.
    capturing: Arc<Stream>,
    overlaps: bool,
    /// By their place, and the address of each command's function.
    batches: HashMap<(usize, Vec<usize>), Batch>,
    calls: u64,
}

#[derive(Default)]
struct Batch {
    /// All that each command depended on at the latest call. These are plain addresses, so that a
    /// graph keeps no buffer alive.
    descriptions: Vec<Vec<u8>>,
    graph: Option<Graph>,
    has_failed: bool,
    last_call: u64,
    /// Held, so that no other function can get the address in the key.
    _functions: Vec<Arc<Function>>,
}

struct Graph {
    stream: Arc<Stream>,
    captured: Handle,
    executable: Handle,
    /// The node of each launch.
    nodes: Vec<Option<Handle>>,
}

impl Graphs {
    pub fn new(capturing: Stream, overlaps: bool) -> Self {
        Self { capturing: capturing.into(), overlaps, batches: HashMap::new(), calls: 0 }
    }

    /// [`Api::enqueue_again`](crate::api::Api::enqueue_again), on this stream.
    ///
    /// # Safety
    ///
    /// As for that, and the context must be current. No command may be empty.
    pub unsafe fn launch(&mut self, place: usize, commands: &[&Command<Cuda>], on: Handle) -> bool {
        if commands.len() < MIN_COMMANDS {
            return false;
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
            return false;
        }
        let (driver, stream) = (&*self.capturing.driver, self.capturing.handle);
        let target = Target { driver, stream, overlaps: self.overlaps };
        // SAFETY: the caller vouches for the commands, which have the functions of the batch's key.
        let launched = unsafe { batch.follow(commands, &target, &self.capturing) }.and_then(|it| {
            // SAFETY: the graph now does just what the commands do.
            let launch = |graph: &Graph| unsafe { driver.cuGraphLaunch(graph.executable, on) };
            it.map_or(Ok(false), |it| driver.check("launching a graph", launch(it)).map(|()| true))
        });
        launched.unwrap_or_else(|error| {
            tracing::debug!("{} commands are launched one by one: {error}", commands.len());
            (batch.graph, batch.has_failed) = (None, true);
            false
        })
    }
}

impl Batch {
    /// Takes in a call's commands, and returns a graph of them if it has one.
    ///
    /// # Safety
    ///
    /// As for [`Graphs::launch`]. The commands must have the functions of every earlier call.
    unsafe fn follow(
        &mut self,
        commands: &[&Command<Cuda>],
        target: &Target<'_>,
        capturing: &Arc<Stream>,
    ) -> Result<Option<&Graph>> {
        let (mut repeats, mut description) = (!self.descriptions.is_empty(), Vec::new());
        self.descriptions.resize(commands.len(), Vec::new());
        for (index, (command, known)) in commands.iter().zip(&mut self.descriptions).enumerate() {
            describe(command, &mut description)?;
            if description == *known {
                continue;
            }
            std::mem::swap(known, &mut description);
            match (command, &self.graph) {
                (Command::Launch(launch), Some(graph)) => {
                    let node = graph.nodes[index].ok_or_else(|| Error::device("it has no node"))?;
                    // SAFETY: the caller vouches for the launch, and `describe` refuses constants.
                    unsafe { target.update(graph.executable, node, launch) }?;
                }
                (Command::Launch(_), None) => {}
                _ => (repeats, self.graph) = (false, None),
            }
        }
        if repeats && self.graph.is_none() {
            // SAFETY: the caller vouches for the commands.
            self.graph = Some(unsafe { Graph::capture(commands, target, capturing) }?);
        }
        Ok(self.graph.as_ref())
    }
}

impl Graph {
    /// # Safety
    ///
    /// As for [`Graphs::launch`]. `target` must be the stream `capturing`.
    unsafe fn capture(
        commands: &[&Command<Cuda>],
        target: &Target<'_>,
        capturing: &Arc<Stream>,
    ) -> Result<Self> {
        let (Target { driver, stream, .. }, none) = (*target, Handle::NULL);
        let mut graph =
            Self { stream: capturing.clone(), captured: none, executable: none, nodes: Vec::new() };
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
