//! cuDNN 9, NVIDIA's library of convolutions, through its graph API.

mod convolution;
mod descriptor;
mod engine;

use std::ffi::c_int;
use std::sync::Arc;

use kernelyard_core::error::{Error, Result};
use kernelyard_core::kernel::DType;
use kernelyard_core::kernel::library::{DEFAULT_ALGORITHM, PreparedCall, Request};
use parking_lot::Mutex;

use super::vendor::{self, Addresses, Site, Vendor};
use super::{Cuda, cublaslt};
use crate::library::{self, Handle};
use convolution::Convolution;
use descriptor::*;
use engine::{Configuration, Notes};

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

pub(super) struct Cudnn {
    functions: Arc<Functions>,
    /// Only one thread at a time may use a handle. There are two, so that no launch waits while a
    /// plan is made.
    planner: Mutex<Handle>,
    runner: Mutex<Handle>,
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
        let (planner, runner) = Default::default();
        let cudnn = Self { functions, planner, runner, version, context: site.context()? };
        for handle in [&cudnn.planner, &cudnn.runner] {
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
        self.with_graph(request, |graph| {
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
        let (descriptor, workspace_bytes) = self.with_graph(request, |graph| {
            if algorithm != DEFAULT_ALGORITHM {
                return graph.plan(&algorithm.parse()?);
            }
            let first = graph.suggestions().find_map(|it| graph.plan(&it).ok());
            first.ok_or_else(|| Error::call("it has no algorithm for this at full precision"))
        })?;
        let ids = request.tensors.iter().map(|(_, tensor)| tensor.position as i64).collect();
        let plan = Arc::new(Plan { descriptor: Some(descriptor), ids, library: self.clone() });
        Ok(vendor::prepared(workspace_bytes, move |addresses| plan.bind(addresses)))
    }
}

impl Cudnn {
    fn with_graph<T>(
        &self,
        request: &Request<'_>,
        work: impl FnOnce(&Graph<'_>) -> Result<T>,
    ) -> Result<T> {
        let (convolution, cudnn) = (Convolution::new(request)?, &self.functions);
        let tensors = convolution.tensors.map(|(tensor, _)| tensor);
        let bytes: usize = tensors.iter().map(|tensor| tensor.bytes).sum();
        let handle = self.planner.lock();
        self.context.enter(|| {
            let descriptor = Descriptor::new(cudnn, Kind::Graph)?
                .with_parts(GRAPH_OPERATIONS, &[convolution.operation(cudnn)?])?
                .with(GRAPH_HANDLE, &[*handle])?
                .finish()?;
            work(&Graph {
                cudnn,
                handle: *handle,
                descriptor: [descriptor],
                is_f32: tensors[0].dtype == DType::F32,
                max_workspace_bytes: 2 * bytes + SPARE_WORKSPACE_BYTES,
            })
        })
    }
}

impl Drop for Cudnn {
    fn drop(&mut self) {
        for handle in [*self.planner.get_mut(), *self.runner.get_mut()] {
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
    is_f32: bool,
    max_workspace_bytes: usize,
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
            notes(&engine)?.check(self.is_f32)?;
            let knobs = config.parts(CONFIG_KNOBS, Kind::KnobChoice, MAX_ELEMENTS)?;
            let knobs = knobs.iter().map(|it| Ok((it.get(KNOB_TYPE)?, it.get(KNOB_VALUE)?)));
            let mut knobs = knobs.collect::<Result<Vec<_>>>()?;
            knobs.sort_unstable();
            Ok::<_, Error>(Configuration { engine: index, knobs })
        };
        HEURISTICS_MODES.into_iter().flat_map(ask).flatten().flat_map(read)
    }

    /// An execution plan, and the bytes of its workspace.
    fn plan(&self, configuration: &Configuration) -> Result<(Arc<Descriptor>, usize)> {
        let engine = Descriptor::new(self.cudnn, Kind::Engine)?
            .with_parts(ENGINE_GRAPH, &self.descriptor)?
            .with(ENGINE_INDEX, &[configuration.engine])?
            .finish()?;
        notes(&engine)?.check(self.is_f32)?;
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
            Ok(bytes) if bytes <= self.max_workspace_bytes => Ok((plan, bytes)),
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
    fn bind(
        self: &Arc<Self>,
        Addresses { tensors, workspace }: Addresses,
    ) -> Result<impl Fn(Handle) -> Result<()> + use<>> {
        let addresses = Vec::from_iter(self.ids.iter().map(|&id| tensors[id as usize]));
        let pack = Descriptor::new(&self.library.functions, Kind::VariantPack)?
            .with(PACK_IDS, &self.ids)?
            .with(PACK_ADDRESSES, &addresses)?
            .with(PACK_WORKSPACE, &[workspace])?
            .finish()?;
        let plan = self.clone();
        Ok(move |stream| {
            let (cudnn, handle) = (&plan.library.functions, plan.library.runner.lock());
            let descriptor = plan.descriptor.as_ref().map_or(Handle::NULL, |it| it.handle);
            // SAFETY: this thread has the handle to itself. `Convolution::new` has checked each
            // tensor's size against its shape, and the workspace is as large as the plan asked for.
            unsafe {
                cudnn.check("giving cuDNN the stream", cudnn.cudnnSetStream(*handle, stream))?;
                let status = cudnn.cudnnBackendExecute(*handle, descriptor, pack.handle);
                cudnn.check("cuDNN's convolution", status)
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
