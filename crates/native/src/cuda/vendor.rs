//! What NVIDIA's libraries have in common. Each is loaded when a problem first needs it.

use std::collections::HashMap;
use std::ffi::c_int;
use std::fmt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use kernelyard_core::error::{Error, Result};
use kernelyard_core::kernel::Value;
use kernelyard_core::kernel::library::{Library, PreparedCall, Request};
use parking_lot::Mutex;

use super::context::{Cuda, start};
use super::driver::{Address, Driver};
use crate::api::{Command, Launcher, LibraryCall, Slice};
use crate::library::Handle;

/// The answers that are remembered. The thread that submits, the selector and a proof all ask for
/// the same calls, and cuDNN takes milliseconds over each.
const MAX_ANSWERS: usize = 1024;

/// A library that has been loaded for one card.
pub(super) trait Vendor: Sized + Send + Sync + 'static {
    const NAME: &str;
    /// Its packages on PyPI, for CUDA 12 and 13.
    const PACKAGES: [&str; 2];

    /// `None` if no copy that suits the card is installed.
    fn open(site: &Site) -> Result<Option<Self>>;

    fn version(&self) -> &str;

    fn algorithms(self: &Arc<Self>, request: &Request<'_>) -> Result<Vec<String>>;

    fn prepare(self: &Arc<Self>, request: &Request<'_>, algorithm: &str) -> Result<PreparedCall>;
}

/// A card, and where to look for its libraries.
#[derive(Clone)]
pub(super) struct Site {
    pub driver: Arc<Driver>,
    pub device: c_int,
    /// The newest major version of CUDA that is known to suit both the card and its driver.
    pub newest_cuda: u32,
    pub roots: Vec<PathBuf>,
    pub memory_limit: u64,
}

impl Site {
    pub fn library<V: Vendor>(&self) -> Arc<dyn Library> {
        let (loaded, answers) = Default::default();
        Arc::new(OnDemand::<V> { site: self.clone(), loaded, answers })
    }

    /// The card's context. It is the one that every device of this card uses.
    pub fn context(&self) -> Result<Cuda> {
        Cuda::open(self.driver.clone(), None, self.device)
    }
}

struct OnDemand<V> {
    site: Site,
    loaded: OnceLock<Result<Arc<V>>>,
    answers: Mutex<HashMap<String, Result<PreparedCall>>>,
}

impl<V: Vendor> OnDemand<V> {
    fn get(&self) -> Result<&Arc<V>> {
        let load = || match V::open(&self.site) {
            Ok(Some(library)) => Ok(Arc::new(library)),
            Ok(None) => Err(Error::device(format!(
                "{} was not found, so kernelyard's own kernels do its work; `pip install {}` in an \
                 active environment, or add its folder to `devices.library_paths`",
                V::NAME,
                V::PACKAGES[usize::from(self.site.newest_cuda >= 13)]
            ))),
            Err(error) => Err(error.at(V::NAME)),
        };
        self.loaded.get_or_init(load).as_ref().map_err(Error::clone)
    }

    fn ask(&self, request: &Request<'_>, algorithm: &str) -> Result<PreparedCall> {
        let call = self.get()?.prepare(request, algorithm).map_err(|error| error.at(V::NAME))?;
        let tensors: usize = request.tensors.iter().map(|(_, tensor)| tensor.bytes).sum();
        // The job would fail for want of memory, where a shader might not.
        if (tensors + call.workspace_bytes) as u64 > self.site.memory_limit {
            return Err(Error::call("its tensors and its workspace exceed `memory_limit`"));
        }
        Ok(call)
    }
}

impl<V: Vendor> Library for OnDemand<V> {
    fn name(&self) -> &str {
        V::NAME
    }

    fn version(&self) -> Result<&str> {
        Ok(self.get()?.version())
    }

    fn algorithms(&self, request: &Request<'_>) -> Result<Vec<String>> {
        self.get()?.algorithms(request)
    }

    fn prepare(&self, request: &Request<'_>, algorithm: &str) -> Result<PreparedCall> {
        let key = format!("{request:?} {algorithm}");
        if let Some(answer) = self.answers.lock().get(&key) {
            return answer.clone();
        }
        let answer = self.ask(request, algorithm);
        let mut answers = self.answers.lock();
        if answers.len() == MAX_ANSWERS {
            answers.clear();
        }
        answers.insert(key, answer.clone());
        answer
    }
}

impl<V: Vendor> fmt::Debug for OnDemand<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(V::NAME)
    }
}

/// What a job adds to a prepared call.
pub(super) struct Arguments {
    /// Each starts at a multiple of 256 bytes, since any other view is copied.
    pub tensors: Vec<Address>,
    /// 0 if the call has none.
    pub workspace: Address,
    pub values: Vec<Value>,
}

/// A call whose `bind` does all that can be done ahead for a job's tensors, and gives what enqueues
/// it on a stream. That is cached with the launch, and runs with the context current.
pub(super) fn prepared<Enqueue: Fn(Handle) -> Result<()> + Send + Sync + 'static>(
    workspace_bytes: usize,
    bind: impl Fn(Arguments) -> Result<Enqueue> + Send + Sync + 'static,
) -> PreparedCall {
    static LAST_ID: AtomicU64 = AtomicU64::new(0);

    let id = LAST_ID.fetch_add(1, Ordering::Relaxed);
    let launch = move |slices: Vec<Slice<Cuda>>, values: Vec<Value>| {
        let tensors = Vec::from_iter(slices.iter().map(start));
        let workspace = if workspace_bytes > 0 { tensors[tensors.len() - 1] } else { 0 };
        let bits = values.iter().filter_map(Value::as_f64).map(f64::to_bits);
        let identity = [id].into_iter().chain(tensors.iter().copied()).chain(bits).collect();
        let enqueue = bind(Arguments { tensors, workspace, values })?;
        let enqueue = Arc::new(move |stream| {
            let _kept_alive = &slices;
            enqueue(stream)
        });
        Ok(Command::Library(LibraryCall { enqueue, identity }))
    };
    let launcher = Arc::new(Launcher::<Cuda>(Box::new(launch)));
    PreparedCall { workspace_bytes, launcher, compile: None }
}
