//! A device's buffers, and the commands that work on them.

use std::ops::Range;
use std::sync::Arc;

use kernelyard_core::device::{Allocator, Buffers};
use kernelyard_core::error::{Error, Result};
use kernelyard_core::kernel::Value;
use kernelyard_core::kernel::library::PreparedCall;
use kernelyard_core::shared::Region;
use kernelyard_shader::{Argument, Arguments, Encoder, FlagWords};

use super::api::{Api, Call, Command, Launch, Launcher, Parameter, Pattern, Slice};
use super::c_pipeline::CPipeline;
use super::compile::Pipeline;

pub(crate) const WORD: usize = size_of::<u32>();
pub(crate) const FLAG_BYTES: usize = size_of::<FlagWords>();

pub(crate) type Memory<A> = Buffers<Binder<A>>;

/// Allocates buffers, and binds them to functions.
pub(crate) struct Binder<A: Api> {
    api: Arc<A>,
    /// Where the commands that are made next set their error flags.
    pub flags: Arc<A::Buffer>,
}

impl<A: Api> Binder<A> {
    pub fn new(api: Arc<A>) -> Result<Self> {
        Ok(Self { flags: Arc::new(api.allocate(FLAG_BYTES)?), api })
    }

    pub fn error_flags(&self) -> Slice<A> {
        Slice::new(&self.flags, 0..FLAG_BYTES)
    }

    fn dispatch_c(
        &self,
        pipeline: &CPipeline<A>,
        arguments: Arguments<Arc<A::Buffer>>,
        workgroups: [u32; 3],
    ) -> Result<Command<A>> {
        let call = pipeline.call(arguments, workgroups)?;
        let call = call.map(|(buffer, bytes)| Slice::new(buffer, bytes.clone()));
        Ok(Command::Launch(Launch { function: pipeline.function.clone(), call }))
    }
}

/// Fills whole words with `word`, and any other range with its lowest byte.
pub(crate) fn fill<A: Api>(slice: Slice<A>, word: u32) -> Command<A> {
    let is_words = slice.bytes.start.is_multiple_of(WORD) && slice.bytes.end.is_multiple_of(WORD);
    Command::Fill(slice, if is_words { Pattern::Word(word) } else { Pattern::Byte(word as u8) })
}

impl<A: Api> Allocator for Binder<A> {
    type Buffer = Arc<A::Buffer>;

    const ZEROES: bool = false;

    fn allocate(&mut self, size: u64) -> Result<Self::Buffer> {
        self.api.allocate(size as usize).map(Arc::new)
    }

    fn import(&mut self, region: &Region) -> Result<Self::Buffer> {
        Ok(Arc::new(self.api.interop()?.import(region.address)))
    }

    /// OpenCL frees a buffer only once the commands that use it have run.
    fn reclaim(&mut self) {
        let _ = self.api.record().and_then(|event| self.api.wait(&event));
    }
}

impl<A: Api> Encoder for Binder<A> {
    type Pipeline = Pipeline<A>;
    type Command = Command<A>;

    fn checks_bounds(pipeline: &Pipeline<A>) -> bool {
        matches!(pipeline, Pipeline::Translated { .. })
    }

    fn alignment(&self, pipeline: Option<&Pipeline<A>>) -> usize {
        self.api.alignment(pipeline.is_some_and(Self::checks_bounds))
    }

    fn fill(&mut self, to: &Self::Buffer, bytes: Range<usize>, word: u32) -> Result<Command<A>> {
        Ok(fill(Slice::new(to, bytes), word))
    }

    fn copy(
        &mut self,
        (from, start): (&Self::Buffer, usize),
        (to, bytes): (&Self::Buffer, Range<usize>),
    ) -> Result<Command<A>> {
        let from = Slice::new(from, start..start + bytes.len());
        Ok(Command::Copy { from, to: Slice::new(to, bytes) })
    }

    fn call(
        &mut self,
        call: &PreparedCall,
        tensors: impl Iterator<Item = (Self::Buffer, Range<usize>)>,
        values: Vec<Value>,
    ) -> Result<Command<A>> {
        let Some(Launcher::<A>(launch)) = call.launcher.downcast_ref() else {
            return Err(Error::kernel("its call was prepared for another API"));
        };
        launch(tensors.map(|(buffer, bytes)| Slice { buffer, bytes }).collect(), values)
    }

    /// A translated shader takes each buffer as a pointer, and then the last index that it may use.
    fn dispatch(
        &mut self,
        pipeline: &Pipeline<A>,
        arguments: Arguments<Self::Buffer>,
        workgroups: [u32; 3],
    ) -> Result<Command<A>> {
        let (function, local_size) = match pipeline {
            Pipeline::Translated { function, local_size } => (function.clone(), *local_size),
            Pipeline::C(pipeline) => return self.dispatch_c(pipeline, arguments, workgroups),
        };
        let mut parameters = Vec::with_capacity(2 * arguments.len());
        for argument in arguments {
            let (last_index, slice) = match argument {
                Argument::Buffer { buffer, bytes, extent } => {
                    (extent.last_index(bytes.len()), Slice { buffer, bytes })
                }
                Argument::ErrorFlags => ((FLAG_BYTES / WORD - 1) as u32, self.error_flags()),
                Argument::Texture(_) | Argument::Sampler(_) => {
                    return Err(Error::kernel("this device has no textures"));
                }
                Argument::Values(bytes) => {
                    parameters.push(Parameter::Value(bytes.into_vec()));
                    continue;
                }
            };
            parameters.push(Parameter::Pointer(slice));
            parameters.push(Parameter::value(&last_index.to_ne_bytes()));
        }
        let call = Call {
            parameters,
            workgroups,
            local_size,
            shared_bytes: 0,
            constants: Vec::new(),
            is_translated: true,
        };
        Ok(Command::Launch(Launch { function, call }))
    }
}
