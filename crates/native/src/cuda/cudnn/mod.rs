//! cuDNN 9, NVIDIA's library of convolutions and attention, through its graph API.

mod attention;
mod convolution;
mod descriptor;
mod engine;
mod tensor;

use std::ffi::c_int;
use std::ptr::from_ref;
use std::sync::{Arc, OnceLock};

use kernelyard_core::error::{Error, Result};
use kernelyard_core::kernel::DType;
use kernelyard_core::kernel::library::{DEFAULT_ALGORITHM, PreparedCall, Request};
use parking_lot::Mutex;

use super::vendor::{self, Arguments, Site, Vendor};
use super::{Cuda, cublaslt};
use crate::library::{self, Handle};
use attention::Attention;
use convolution::Convolution;
use descriptor::*;
use engine::{Allowed, Configuration, Notes};

const FILE_NAME: &str = if cfg!(windows) { "cudnn64_9.dll" } else { "libcudnn.so.9" };

/// The quick heuristics, and then the engines that take whatever those leave.
const HEURISTICS_MODES: [c_int; 2] = [3, 2];

/// The algorithms that a search is offered. Later ones seldom win.
const MAX_ALGORITHMS: usize = 16;

/// More than there are types of knob, or of note.
const MAX_ELEMENTS: usize = 64;

/// A workspace may hold two copies of each tensor, as engines that change its layout need, and this
/// much more. Those that want more unfold the images, and could exhaust the card.
const SPARE_WORKSPACE_BYTES: usize = 64 << 20;

/// Attention needs a few counters at most. The size must be known before its plan is compiled.
const ATTENTION_WORKSPACE_BYTES: usize = 64 << 10;

pub(super) struct Cudnn {
    functions: Arc<Functions>,
    /// Only one thread at a time may use a handle. There are three, so that no launch waits while a
    /// plan is made, and neither waits for a compile.
    planner: Mutex<Handle>,
    runner: Mutex<Handle>,
    compiler: Mutex<Handle>,
    version: String,
    context: Cuda,
}

impl Vendor for Cudnn {
    const NAME: &str = "cuDNN";
    const PACKAGES: [&str; 2] = ["nvidia-cudnn-cu12", "nvidia-cudnn-cu13"];

    fn open(site: &Site) -> Result<Option<Self>> {
        let names = [FILE_NAME.into()];
        let found = library::copies(&names, "cudnn", &site.roots).find_map(|(library, _)| {
            let functions = Functions::load(library).ok()?;
            // SAFETY: it needs no context.
            let cuda = (unsafe { functions.cudnnGetCudartVersion() } / 1000) as u32;
            if cuda > site.newest_cuda {
                return None;
            }
            // cuDNN loads this by its bare name, and ends the process if that fails.
            cublaslt::find([cuda].into_iter(), site, Some).map(|_| Arc::new(functions))
        });
        let Some(functions) = found else { return Ok(None) };
        // SAFETY: it needs no context.
        let number = unsafe { functions.cudnnGetVersion() };
        let version = format!("{}.{}.{}", number / 10_000, number / 100 % 100, number % 100);
        let ((planner, runner, compiler), context) = (Default::default(), site.context()?);
        let cudnn = Self { functions, planner, runner, compiler, version, context };
        for handle in [&cudnn.planner, &cudnn.runner, &cudnn.compiler] {
            // SAFETY: the context is current.
            let create = || unsafe { cudnn.functions.cudnnCreate(&mut handle.lock()) };
            cudnn.context.enter(|| cudnn.functions.check("starting it", create()))?;
        }
        Ok(Some(cudnn))
    }

    fn version(&self) -> &str {
        &self.version
    }

    fn algorithms(self: &Arc<Self>, request: &Request<'_>) -> Result<Vec<String>> {
        // Each would need a compile and a proof at every shape.
        if request.function == "attention" {
            return Ok(Vec::new());
        }
        self.with_convolution(request, |graph| {
            let mut names = Vec::new();
            for configuration in graph.suggestions() {
                let name = configuration.to_string();
                if !names.contains(&name) {
                    names.push(name);
                }
                if names.len() == MAX_ALGORITHMS {
                    break;
                }
            }
            Ok(names)
        })
    }

    fn prepare(self: &Arc<Self>, request: &Request<'_>, algorithm: &str) -> Result<PreparedCall> {
        let ids = request.tensors.iter().map(|(_, tensor)| tensor.position as i64).collect();
        if request.function == "attention" {
            return self.prepare_attention(Attention::new(request)?, ids);
        }
        let (descriptor, workspace_bytes) =
            self.with_convolution(request, |graph| match algorithm {
                DEFAULT_ALGORITHM => graph.default_plan(),
                name => graph.plan(&name.parse()?),
            })?;
        let plan = Arc::new(Plan { descriptor: Some(descriptor), ids, library: self.clone() });
        Ok(vendor::prepared(workspace_bytes, move |arguments| plan.bind(arguments, Vec::new())))
    }
}

impl Cudnn {
    /// cuDNN compiles attention for each shape. Its cache of kernels for dynamic shapes is no way
    /// out: in 9.19, a kernel from it reads out of bounds at another number of heads.
    fn prepare_attention(
        self: &Arc<Self>,
        attention: Attention,
        ids: Vec<i64>,
    ) -> Result<PreparedCall> {
        let allowed = Allowed {
            tensor_cores: true,
            compiling: true,
            workspace_bytes: ATTENTION_WORKSPACE_BYTES,
        };
        let operations = move |cudnn: &Arc<Functions>| attention.operations(cudnn);
        self.with_graph(&self.planner, allowed, operations, |graph| {
            graph.suggestions().next().map(drop).ok_or_else(no_algorithm)
        })?;
        let (library, compiled) = (self.clone(), OnceLock::new());
        let plan = Arc::new(move || {
            let compile = || {
                let (descriptor, _) =
                    library.with_graph(&library.compiler, allowed, operations, |it| {
                        it.default_plan()
                    })?;
                let (descriptor, ids) = (Some(descriptor), ids.clone());
                Ok::<_, Error>(Arc::new(Plan { descriptor, ids, library: library.clone() }))
            };
            compiled.get_or_init(compile).clone()
        });
        let compile = plan.clone();
        let call = vendor::prepared(ATTENTION_WORKSPACE_BYTES, move |arguments| {
            let numbers = attention.numbers(&arguments.values)?;
            plan()?.bind(arguments, numbers)
        });
        Ok(PreparedCall { compile: Some(Arc::new(move || compile().map(drop))), ..call })
    }

    fn with_convolution<T>(
        &self,
        request: &Request<'_>,
        work: impl FnOnce(&Graph<'_>) -> Result<T>,
    ) -> Result<T> {
        let convolution = Convolution::new(request)?;
        let tensors = convolution.tensors.map(|(tensor, _)| tensor);
        let bytes: usize = tensors.iter().map(|tensor| tensor.bytes).sum();
        let allowed = Allowed {
            tensor_cores: tensors[0].dtype != DType::F32 || request.flag("tf32"),
            compiling: false,
            workspace_bytes: 2 * bytes + SPARE_WORKSPACE_BYTES,
        };
        self.with_graph(&self.planner, allowed, |it| Ok(vec![convolution.operation(it)?]), work)
    }

    fn with_graph<T>(
        &self,
        handle: &Mutex<Handle>,
        allowed: Allowed,
        operations: impl FnOnce(&Arc<Functions>) -> Result<Vec<Arc<Descriptor>>>,
        work: impl FnOnce(&Graph<'_>) -> Result<T>,
    ) -> Result<T> {
        let (cudnn, handle) = (&self.functions, handle.lock());
        self.context.enter(|| {
            let descriptor = Descriptor::new(cudnn, Kind::Graph)?
                .with_parts(GRAPH_OPERATIONS, &operations(cudnn)?)?
                .with(GRAPH_HANDLE, &[*handle])?
                .finish()?;
            work(&Graph { cudnn, handle: *handle, descriptor: [descriptor], allowed })
        })
    }
}

fn no_algorithm() -> Error {
    Error::call("it has no algorithm for this at full precision")
}

impl Drop for Cudnn {
    fn drop(&mut self) {
        for handle in [*self.planner.get_mut(), *self.runner.get_mut(), *self.compiler.get_mut()] {
            if handle != Handle::NULL {
                // SAFETY: every plan holds the library, so nothing uses the handle any more.
                let _ = self.context.enter(|| Ok(unsafe { self.functions.cudnnDestroy(handle) }));
            }
        }
    }
}

/// A request that has been described to the library, while the context is current.
struct Graph<'a> {
    cudnn: &'a Arc<Functions>,
    handle: Handle,
    descriptor: [Arc<Descriptor>; 1],
    allowed: Allowed,
}

impl Graph<'_> {
    /// The library's best guesses that may run, in order. It may still refuse to plan some.
    fn suggestions(&self) -> impl Iterator<Item = Configuration> {
        let ask = |mode| {
            let heuristics = Descriptor::new(self.cudnn, Kind::Heuristics)?
                .with_parts(HEURISTICS_GRAPH, &self.descriptor)?
                .with(HEURISTICS_MODE, &[mode])?
                .finish()?;
            let count = heuristics.count(HEURISTICS_RESULTS)?;
            heuristics.parts(HEURISTICS_RESULTS, Kind::EngineConfig, count)
        };
        let read = move |config: Descriptor| {
            let engine = config.parts(CONFIG_ENGINE, Kind::Engine, 1)?.pop();
            let engine = engine.ok_or_else(|| Error::kernel("a suggestion has no engine"))?;
            let index = engine.get(ENGINE_INDEX)?;
            notes(&engine)?.check(self.allowed)?;
            let knobs = config.parts(CONFIG_KNOBS, Kind::KnobChoice, MAX_ELEMENTS)?;
            let knobs = knobs.iter().map(|it| Ok((it.get(KNOB_TYPE)?, it.get(KNOB_VALUE)?)));
            let mut knobs = knobs.collect::<Result<Vec<_>>>()?;
            knobs.sort_unstable();
            Ok::<_, Error>(Configuration { engine: index, knobs })
        };
        HEURISTICS_MODES.into_iter().flat_map(ask).flatten().flat_map(read)
    }

    /// That of the first suggestion which it agrees to plan.
    fn default_plan(&self) -> Result<(Arc<Descriptor>, usize)> {
        let mut refusal = no_algorithm();
        for configuration in self.suggestions() {
            match self.plan(&configuration) {
                Ok(plan) => return Ok(plan),
                Err(error) => refusal = error,
            }
        }
        Err(refusal)
    }

    /// An execution plan, and the bytes of its workspace.
    fn plan(&self, configuration: &Configuration) -> Result<(Arc<Descriptor>, usize)> {
        let engine = Descriptor::new(self.cudnn, Kind::Engine)?
            .with_parts(ENGINE_GRAPH, &self.descriptor)?
            .with(ENGINE_INDEX, &[configuration.engine])?
            .finish()?;
        notes(&engine)?.check(self.allowed)?;
        let knobs = configuration.knobs.iter().map(|&(knob, value)| {
            let choice = Descriptor::new(self.cudnn, Kind::KnobChoice)?;
            choice.with(KNOB_TYPE, &[knob])?.with(KNOB_VALUE, &[value])?.finish()
        });
        let knobs = knobs.collect::<Result<Vec<_>>>()?;
        let mut config = Descriptor::new(self.cudnn, Kind::EngineConfig)?
            .with_parts(CONFIG_ENGINE, &[engine])?;
        if !knobs.is_empty() {
            config = config.with_parts(CONFIG_KNOBS, &knobs)?;
        }
        let plan = Descriptor::new(self.cudnn, Kind::Plan)?
            .with(PLAN_HANDLE, &[self.handle])?
            .with_parts(PLAN_CONFIG, &[config.finish()?])?
            .finish()?;
        match usize::try_from(plan.get(PLAN_WORKSPACE_BYTES)?) {
            Ok(bytes) if bytes <= self.allowed.workspace_bytes => Ok((plan, bytes)),
            _ => Err(Error::call("the algorithm needs too large a workspace")),
        }
    }
}

fn notes(engine: &Descriptor) -> Result<Notes> {
    Ok(Notes {
        numerical: engine.list(ENGINE_NUMERICAL_NOTES, MAX_ELEMENTS)?,
        behavior: engine.list(ENGINE_BEHAVIOR_NOTES, MAX_ELEMENTS)?,
    })
}

struct Plan {
    /// It is taken only to be dropped, with the context current.
    descriptor: Option<Arc<Descriptor>>,
    /// The positions of its tensors.
    ids: Vec<i64>,
    library: Arc<Cudnn>,
}

impl Plan {
    /// `numbers` has the id and the value of each tensor on the host.
    fn bind(
        self: &Arc<Self>,
        Arguments { tensors, workspace, .. }: Arguments,
        numbers: Vec<(i64, f32)>,
    ) -> Result<impl Fn(Handle) -> Result<()> + use<>> {
        let on_device = self.ids.iter().map(|&id| (id, tensors[id as usize]));
        let on_host =
            numbers.iter().map(|(id, value)| (*id, from_ref(value).expose_provenance() as u64));
        let (ids, addresses): (Vec<_>, Vec<_>) = on_device.chain(on_host).unzip();
        let pack = Descriptor::new(&self.library.functions, Kind::VariantPack)?
            .with(PACK_IDS, &ids)?
            .with(PACK_ADDRESSES, &addresses)?
            .with(PACK_WORKSPACE, &[workspace])?
            .finish()?;
        let plan = self.clone();
        Ok(move |stream| {
            let _kept_alive = &numbers;
            let (cudnn, handle) = (&plan.library.functions, plan.library.runner.lock());
            let descriptor = plan.descriptor.as_ref().map_or(Handle::NULL, |it| it.handle);
            // SAFETY: this thread has the handle to itself. Each tensor's size was checked against
            // its shape in the graph, and the workspace is as large as the plan asked for.
            unsafe {
                cudnn.check("giving cuDNN the stream", cudnn.cudnnSetStream(*handle, stream))?;
                let status = cudnn.cudnnBackendExecute(*handle, descriptor, pack.handle);
                cudnn.check("cuDNN's call", status)
            }
        })
    }
}

impl Drop for Plan {
    fn drop(&mut self) {
        let descriptor = self.descriptor.take();
        let _ = self.library.context.enter(|| {
            drop(descriptor);
            Ok(())
        });
    }
}
