//! Finds the groups of jobs that one kernel could do, and makes each an operation.
//!
//! That operation's reference runs the jobs one by one, and its other kernels are generated. So the
//! selector times, proves and chooses them like any others, and nothing is rewritten on trust.
//!
//! [`search`] finds the groups, and [`order`] brings each one's jobs together. [`signature`] gives a
//! group its arguments and its reference, and [`chain`] joins its formulas. Its kernels come from
//! [`elementwise`], or through [`hooks`] from [`anchored`] or [`thin`].

mod anchored;
mod chain;
mod elementwise;
mod hooks;
mod order;
mod search;
mod signature;
mod thin;

use foldhash::HashMap;

use super::Symbol;
use super::dataflow::Dataflow;
use super::program::{Bindings, VariableId};
use crate::error::Result;
use crate::kernel::{KernelFile, Target};
use crate::runtime::{JobBuilder, Runtime, Tensor};
use signature::Signature;

/// Jobs that one kernel could do, by their roles. Each list is in the order that its jobs run.
#[derive(Clone, Default)]
struct Group {
    /// Formulas that compute the anchor's input.
    prologue: Vec<usize>,
    /// A norm before thin products.
    norm: Option<usize>,
    /// The job that the formulas surround, or several thin products of one input.
    anchors: Vec<usize>,
    /// Formulas on the anchors' results. With no anchor, these are the whole group.
    epilogue: Vec<usize>,
}

/// A group as one job of its operation.
#[derive(Clone)]
pub(super) struct FusedJob {
    operation: String,
    tensors: Vec<(String, FusedTensor)>,
    scalars: Vec<(String, Symbol)>,
    /// Whether only shaders fuse it, though it has a chain that the CPU could fuse by itself.
    pub hides_a_chain: bool,
}

/// A variable, in the shape that a group's signature wants.
#[derive(Clone, PartialEq)]
struct FusedTensor {
    id: VariableId,
    /// It is broadcast to this first.
    broadcast: Option<Vec<usize>>,
    shape: Vec<usize>,
}

/// What a group's operation is made from.
struct Generated<'a> {
    signature: Signature<'a>,
    /// Makes a kernel file with the fused kernels, and any part of the signature that they need.
    /// It is slow, so it runs only once a group is complete.
    file: Box<dyn FnOnce() -> Result<KernelFile> + Send + 'a>,
    /// All that `file` depends on, besides the signature.
    key: String,
}

/// Every job in an order that they may run in, in steps. A step of several has its fused job.
pub(super) async fn group(
    runtime: &Runtime,
    flow: &Dataflow<'_>,
    target: Target,
) -> Vec<(Vec<usize>, Option<FusedJob>)> {
    // A model's layers have the same few groups.
    let mut operations = HashMap::<String, Option<String>>::default();
    let mut steps = Vec::new();
    for (jobs, group) in search::steps(flow, target) {
        let mut fused = None;
        let hides_a_chain = group.as_ref().is_some_and(|it| {
            !it.anchors.is_empty() && it.prologue.len().max(it.epilogue.len()) > 1
        });
        if let Some(Generated { signature, file, key }) =
            group.and_then(|group| group.generate(flow))
        {
            let key = key + &signature.key();
            if !operations.contains_key(&key) {
                let registered = register(runtime, &signature, file).await;
                // Its jobs still run one by one.
                let log =
                    |error| tracing::warn!("a graph's jobs {jobs:?} cannot be fused: {error}");
                operations.insert(key.clone(), registered.map_err(log).ok());
            }
            fused = operations[&key]
                .clone()
                .map(|operation| signature.into_job(operation, hides_a_chain));
        }
        steps.push((jobs, fused));
    }
    steps
}

/// Returns the operation's name. It follows from the operation's text, so an earlier graph may have
/// registered it, and a profile knows it again.
async fn register(
    runtime: &Runtime,
    signature: &Signature<'_>,
    file: impl FnOnce() -> Result<KernelFile>,
) -> Result<String> {
    let (name, file) = signature.complete(file()?)?;
    let is_known = || runtime.core.index.find(&name).is_some();
    if !is_known()
        && let Err(error) = runtime.register_async(file).await
        && !is_known()
    {
        return Err(error);
    }
    Ok(name)
}

impl Group {
    fn jobs(&self) -> impl Iterator<Item = usize> {
        let (before, after) =
            (self.prologue.iter().chain(&self.norm), self.anchors.iter().chain(&self.epilogue));
        before.chain(after).copied()
    }

    /// `None` if no kernel can be generated for it.
    fn generate<'a>(&self, flow: &'a Dataflow<'a>) -> Option<Generated<'a>> {
        let signature = Signature::new(flow, self.jobs().collect());
        match (self.norm, self.anchors.len()) {
            (None, 0) => elementwise::generate(self, signature),
            (None, 1) => anchored::generate(self, signature),
            _ => thin::generate(self, signature),
        }
    }
}

impl FusedTensor {
    /// Takes its variable's tensor.
    fn view(&self, tensor: &Tensor) -> Result<Tensor> {
        match &self.broadcast {
            Some(wide) => tensor.broadcast_to(wide)?.reshape(&self.shape),
            None if tensor.shape() == self.shape => Ok(tensor.clone()),
            None => tensor.reshape(&self.shape),
        }
    }
}

impl FusedJob {
    /// Its tensors in one call. Fails if one is a view that cannot take its shape.
    pub fn views(&self, bindings: &Bindings) -> Result<Vec<Tensor>> {
        self.tensors.iter().map(|(_, it)| it.view(&bindings.tensors[it.id])).collect()
    }

    pub fn builder<'a>(
        &'a self,
        runtime: &'a Runtime,
        bindings: &Bindings,
        views: &'a [Tensor],
    ) -> Result<JobBuilder<'a>> {
        let tensors = self.tensors.iter().zip(views);
        let mut job = runtime.job(&self.operation);
        job.args.reserve_exact(self.tensors.len() + self.scalars.len());
        let job = tensors.fold(job, |job, ((name, _), view)| job.arg(name, view));
        self.scalars
            .iter()
            .try_fold(job, |job, (name, symbol)| Ok(job.arg(name, symbol.evaluate(bindings)?)))
    }

    pub fn tensors(&self) -> impl Iterator<Item = VariableId> {
        self.tensors.iter().map(|(_, tensor)| tensor.id)
    }

    pub fn scalars(&self) -> impl Iterator<Item = &Symbol> {
        self.scalars.iter().map(|(_, symbol)| symbol)
    }
}
