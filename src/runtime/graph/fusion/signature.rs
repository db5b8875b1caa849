//! A group's operation: its arguments, and the references that run its jobs one by one.

use toml::{Table, Value as Toml};

use super::{FusedJob, FusedTensor};
use crate::error::{Error, Result};
use crate::kernel::{Access, DType, Fingerprint, KernelFile};
use crate::message::UNFUSED;
use crate::runtime::graph::Symbol;
use crate::runtime::graph::dataflow::Dataflow;
use crate::runtime::graph::program::VariableId;

pub(super) struct Signature<'a> {
    pub flow: &'a Dataflow<'a>,
    members: Vec<usize>,
    /// The arguments that it adds to those of the kernels' own file.
    args: Vec<Table>,
    /// Where the references keep the values that a fused kernel never stores.
    scratch: Vec<Table>,
    jobs: Vec<Table>,
    /// The arguments that may be strided views, with their most axes.
    pub strides: Table,
    has_f16: bool,
    tensors: Vec<(String, FusedTensor)>,
    scalars: Vec<(String, Symbol)>,
    /// Each value that a member computes, by its root, and the buffer that the references keep it in.
    results: Vec<(VariableId, String)>,
}

/// The shape of some of a group's tensors: in its signature, and in its job.
#[derive(Clone)]
pub(super) struct Shape {
    pub symbolic: Vec<String>,
    pub actual: Vec<usize>,
}

impl Shape {
    pub fn new(symbolic: &[&str], actual: &[usize]) -> Self {
        Self { symbolic: symbolic.iter().map(|&axis| axis.into()).collect(), actual: actual.into() }
    }
}

/// A TOML table with these entries.
pub(super) fn table<const N: usize>(entries: [(&str, Toml); N]) -> Table {
    entries.into_iter().map(|(key, value)| (key.into(), value)).collect()
}

impl<'a> Signature<'a> {
    pub fn new(flow: &'a Dataflow<'a>, members: Vec<usize>) -> Self {
        let (args, scratch, jobs, strides, tensors, scalars, results) = Default::default();
        Self {
            flow,
            members,
            args,
            scratch,
            jobs,
            strides,
            has_f16: false,
            tensors,
            scalars,
            results,
        }
    }

    pub fn dtype(&self, id: VariableId) -> DType {
        self.flow.program.examples.tensors[id].dtype()
    }

    /// Whether one of its jobs computes this tensor.
    pub fn is_computed(&self, id: VariableId) -> bool {
        self.flow.producer(id).is_some_and(|job| self.members.contains(&job))
    }

    /// The buffer of a value that a job added so far has computed.
    pub fn result(&self, id: VariableId) -> Option<&str> {
        let root = self.flow.root(id);
        self.results.iter().find(|(own, _)| *own == root).map(|(_, name)| name.as_str())
    }

    /// Whether anything outside the group may see a tensor that one of its jobs writes.
    pub fn escapes(&self, id: VariableId) -> bool {
        let readers = &self.flow.readers[self.flow.root(id)];
        !self.is_computed(id)
            || self.flow.is_returned[self.flow.root(id)]
            || readers.is_empty()
            || readers.iter().any(|reader| !self.members.contains(reader))
    }

    /// A name that no argument has yet, nor anything in a built-in shader.
    pub fn new_name(&self, kind: &str) -> String {
        format!("fused_{kind}{}", self.args.len() + self.scratch.len())
    }

    /// Passes a tensor as an argument that the kernels' own file declares.
    pub fn pass_tensor(&mut self, name: &str, tensor: FusedTensor) {
        self.has_f16 |= self.dtype(tensor.id) == DType::F16;
        self.tensors.push((name.into(), tensor));
    }

    pub fn pass_scalar(&mut self, name: &str, value: Symbol) {
        self.scalars.push((name.into(), value));
    }

    /// Declares a tensor argument, with any more `keys`, and passes it.
    pub fn add_tensor(
        &mut self,
        name: &str,
        access: Access,
        tensor: FusedTensor,
        shape: &[String],
        keys: Table,
    ) {
        let access = match access {
            Access::Read => "read",
            Access::Write => "write",
            _ => "read_write",
        };
        let mut arg = self.buffer(name, tensor.id, shape.into());
        arg.insert("access".into(), access.into());
        arg.extend(keys);
        self.args.push(arg);
        self.pass_tensor(name, tensor);
    }

    pub fn add_scalar(&mut self, name: &str, dtype: DType, value: Symbol, keys: Table) {
        let mut arg = table([("name", name.into()), ("type", dtype.to_string().into())]);
        arg.extend(keys);
        self.args.push(arg);
        self.pass_scalar(name, value);
    }

    /// Gives a buffer to what a job writes, and returns its name. It is an argument with these `keys`
    /// if the value [escapes](Self::escapes), and otherwise the references' scratch.
    pub fn add_result(&mut self, id: VariableId, shape: &Shape, keys: Table) -> String {
        let name = self.new_name(if self.escapes(id) { "out" } else { "value" });
        if self.escapes(id) {
            let tensor = FusedTensor { id, broadcast: None, shape: shape.actual.clone() };
            self.add_tensor(&name, Access::Write, tensor, &shape.symbolic, keys);
        } else {
            let axes = shape.symbolic.iter().map(|axis| axis.trim_start_matches("..").into());
            let mut scratch = self.buffer(&name, id, axes.collect());
            // Kernels that read whole vectors rely on the padding.
            scratch.insert("zeroed".into(), true.into());
            self.scratch.push(scratch);
        }
        self.results.push((self.flow.root(id), name.clone()));
        name
    }

    /// Adds a job to the references. `bind` gives each of its arguments a buffer or an expression.
    pub fn add_job(&mut self, job: usize, bind: Table) {
        let operation = self.flow.program.jobs[job].operation.as_str();
        self.jobs.push(table([("operation", operation.into()), ("bind", bind.into())]));
    }

    pub fn tensor_count(&self) -> usize {
        self.tensors.len()
    }

    /// Equal for two groups of one graph if their signatures are.
    pub fn key(&self) -> String {
        format!("{:?}", (&self.args, &self.scratch, &self.jobs, &self.strides, self.has_f16))
    }

    /// Adds its arguments and its references to a file of fused kernels. Returns the operation's
    /// name too.
    pub fn complete(&self, kernels: KernelFile) -> Result<(String, KernelFile)> {
        let mut keys = kernels.keys()?;
        let mut fused = take_array(&mut keys, "kernel");
        if self.has_f16 {
            for kernel in fused.iter_mut().filter_map(Toml::as_table_mut) {
                let features = [take_array(kernel, "features"), vec!["f16".into()]].concat();
                kernel.insert("features".into(), features.into());
            }
        }
        let references = [("gpu", UNFUSED.to_owned()), ("cpu", format!("{UNFUSED}_cpu"))].map(
            |(target, name)| {
                Toml::from(table([
                    ("name", name.into()),
                    ("target", target.into()),
                    ("reference", true.into()),
                    ("strides", self.strides.clone().into()),
                    ("scratch", self.scratch.clone().into()),
                    ("jobs", self.jobs.clone().into()),
                ]))
            },
        );
        keys.insert("kernel".into(), [references.into(), fused].concat().into());

        let mut operation =
            keys.remove("operation").and_then(|it| it.try_into().ok()).unwrap_or_else(Table::new);
        let own = self.args.iter().cloned().map(Toml::from);
        let args = Vec::from_iter(take_array(&mut operation, "args").into_iter().chain(own));
        operation.insert("args".into(), args.into());

        let members = || self.members.iter().map(|&job| &self.flow.jobs[job].kernels);
        let identities = members().flat_map(|it| &it.reference_identities);
        let start =
            kernels.sources_fingerprint().and_bytes(format!("{keys}{operation}").as_bytes());
        let Fingerprint(hash) =
            identities.fold(start, |all, it| all.and_bytes(&it.0.to_le_bytes()));
        let names = Vec::from_iter(members().map(|it| it.operation.name()));
        let name = format!("kernelyard.fused.{}.{hash:016x}", names.join("."));
        operation.insert("name".into(), name.as_str().into());
        keys.insert("operation".into(), operation.into());

        let toml = toml::to_string(&keys).map_err(Error::kernel)?;
        let file = kernels.with_text(&format!("(generated {name})"), &toml);
        Ok((name, members().fold(file, KernelFile::operation)))
    }

    pub fn into_job(self, operation: String, hides_a_chain: bool) -> FusedJob {
        FusedJob { operation, hides_a_chain, tensors: self.tensors, scalars: self.scalars }
    }

    fn buffer(&mut self, name: &str, id: VariableId, shape: Vec<String>) -> Table {
        let dtype = self.dtype(id);
        self.has_f16 |= dtype == DType::F16;
        table([("name", name.into()), ("type", dtype.to_string().into()), ("shape", shape.into())])
    }
}

/// Removes an array from a table. It is empty if the table has none.
pub(super) fn take_array(table: &mut Table, key: &str) -> Vec<Toml> {
    if let Some(Toml::Array(array)) = table.remove(key) { array } else { Vec::new() }
}
