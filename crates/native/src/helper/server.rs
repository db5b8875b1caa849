//! The helper process's side: it runs each kernel on copies of its tensors, between guard bands.

use std::io::{self, Read, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use kernelyard_core::error::{Error, ErrorKind, Result};
use kernelyard_core::kernel::Backend;

use super::protocol::{Answer, Failure, Open, Role, Run, read_frame, receive, send, write_frame};
use crate::api::{Api, Command, Launch, Slice};
use crate::blocking::BlockingTransfers;
use crate::c_type::Module;
use crate::{c_pipeline, cuda, opencl};

/// On each side of a tensor. It holds a workgroup's overrun, and keeps any device's alignment.
const GUARD_BYTES: usize = 64 << 10;

/// Serves until the host closes the stream.
pub(super) fn serve(stream: &mut (impl Read + Write)) -> io::Result<()> {
    let Open { backend, index, model } = receive(stream)?;
    match backend {
        Backend::Cuda => serve_on(cuda::connect_without_compiler(index), stream),
        _ => serve_on(opencl::connect(index, &model), stream),
    }
}

fn serve_on<A: Api>(api: Result<A>, stream: &mut (impl Read + Write)) -> io::Result<()> {
    let api = match api {
        Ok(api) => Arc::new(api),
        Err(error) => return send(stream, &Answer::Err(error.into())),
    };
    send(stream, &Answer::Ok(None))?;
    let transfers = BlockingTransfers::new(api.clone());
    let mut server = Server { api, transfers, loaded: Vec::new() };
    loop {
        let run: Run = receive(stream)?;
        let mut frames =
            |count| (0..count).map(|_| read_frame(stream)).collect::<io::Result<Vec<_>>>();
        let (modules, tensors) = (frames(run.options.len())?, frames(run.tensors.len())?);
        let mut report = |time| _ = send(stream, &Answer::Ok(time));
        match server.run(&run, modules, &tensors, &mut report) {
            Ok(outputs) => {
                send(stream, &Answer::Ok(None))?;
                outputs.iter().try_for_each(|output| write_frame(stream, output))?;
            }
            Err(failure) => send(stream, &Answer::Err(failure))?,
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error.kind() {
            ErrorKind::OutOfMemory => Self::OutOfMemory(error.to_string()),
            // The host has no need to restart, whatever the message advises.
            ErrorKind::Device => {
                Self::Fatal(error.to_string().replace(cuda::driver::RESTART_ADVICE, ""))
            }
            _ => Self::Refused(error.to_string()),
        }
    }
}

struct Server<A: Api> {
    api: Arc<A>,
    transfers: BlockingTransfers<A>,
    /// The modules of the latest runs, and their functions.
    loaded: Vec<(Vec<u8>, Arc<A::Function>)>,
}

impl<A: Api> Server<A> {
    /// Returns the outputs. It calls `report` just before the run, and just after it.
    fn run(
        &mut self,
        run: &Run,
        modules: Vec<Vec<u8>>,
        tensors: &[Vec<u8>],
        report: &mut dyn FnMut(Option<Duration>),
    ) -> Result<Vec<Vec<u8>>, Failure> {
        let passes = modules.into_iter().zip(&run.options);
        let functions = passes.map(|(module, options)| self.function(module, options));
        let functions: Vec<_> = functions.collect::<Result<_>>()?;
        let mut buffers = Vec::new();
        for (position, values) in tensors.iter().enumerate() {
            let [before, after] = guards(position, values.len());
            let image = [&before[..], values, &after].concat();
            let buffer = Arc::new(self.api.allocate(image.len())?);
            // SAFETY: the buffer has the image's size.
            unsafe { self.transfers.write(&image, &buffer, 0) }?;
            buffers.push(buffer);
        }
        let locate = |&(position, len): &(usize, usize)| {
            Slice::new(&buffers[position], GUARD_BYTES..GUARD_BYTES + len.max(1))
        };
        let commands = Vec::from_iter(run.dispatches.iter().map(|(pass, call)| {
            Command::Launch(Launch { function: functions[*pass].clone(), call: call.map(locate) })
        }));

        report(None);
        let started = Instant::now();
        // SAFETY: the host has checked the parameters' types, and each range is within its buffer.
        // The kernel may still stray, which is what this process is for.
        let interval = unsafe { self.api.enqueue_timed(&commands) }?;
        self.api.wait(&self.api.record()?)?;
        let time = interval.and_then(|interval| self.api.elapsed(&interval));
        report(Some(time.unwrap_or(started.elapsed())));

        let mut outputs = Vec::new();
        for (position, (tensor, values)) in run.tensors.iter().zip(tensors).enumerate() {
            let whole = Slice::new(&buffers[position], 0..values.len() + 2 * GUARD_BYTES);
            // SAFETY: that is the size of the buffer.
            let image = unsafe { self.transfers.read(&whole) }?;
            let (before, rest) = image.split_at(GUARD_BYTES);
            let (inside, after) = rest.split_at(values.len());
            let expected = guards(position, values.len());
            let place = if before != expected[0] {
                "before the start of"
            } else if after != expected[1] {
                "past the end of"
            } else if tensor.role == Role::Input && inside != values {
                "into its input"
            } else {
                if tensor.role == Role::Output {
                    outputs.push(inside.to_vec());
                }
                continue;
            };
            return Err(Failure::StrayWrite(format!("it writes {place} `{}`", tensor.name)));
        }
        Ok(outputs)
    }

    fn function(&mut self, bytes: Vec<u8>, options: &[String]) -> Result<Arc<A::Function>> {
        /// Enough for the passes of a candidate and of a reference.
        const MAX_LOADED: usize = 32;

        if let Some((_, function)) = self.loaded.iter().find(|(known, _)| *known == bytes) {
            return Ok(function.clone());
        }
        let module =
            Module::from_bytes(&bytes).ok_or_else(|| Error::device("a module is damaged"))?;
        // SAFETY: the host compiled it for this device, with these options.
        let function = Arc::new(unsafe { c_pipeline::load(&*self.api, &module, options) }?);
        self.loaded.truncate(MAX_LOADED - 1);
        self.loaded.insert(0, (bytes, function.clone()));
        Ok(function)
    }
}

/// The bands before and after a tensor of `len` bytes.
///
/// Their word is a signalling NaN as an f32, and so is its lower half as an f16. So a stray read
/// spoils a result, and arithmetic in place changes the band. Each tensor has its own word, so that
/// a copy from one band to another shows too.
fn guards(position: usize, len: usize) -> [Vec<u8>; 2] {
    let word = (0x7fa5_7d01 + (position % 255) as u32).to_le_bytes();
    let mut after = word;
    after.rotate_left(len % word.len());
    [word, after].map(|word| word.repeat(GUARD_BYTES / word.len()))
}
