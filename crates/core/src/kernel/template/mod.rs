//! A template: one implementation, with its parameters still open.

mod control;
mod entry_points;
mod identity;
mod jobs;
mod launch;
mod library_call;
mod parameter;
mod parse;
mod space;
mod strides;
mod support;

use std::fmt;
use std::sync::Arc;

use indexmap::IndexMap;

use super::expression::{Expression, Scope};
use super::function::Function;
use super::operation::{TypeVariable, Typed};
use super::source::{Bound, CCall, Source};
use super::target::built_in_values;
use super::texture::Format;
use super::{Backend, ComputeKernel, DType, DeviceInfo, Feature, Fingerprint, Limits, Operation};
use super::{CodeKind, Problem, Target, Value};
use crate::error::{Error, Result, suggest};
use crate::view::ViewKind;
use control::Control;
use library_call::LibraryCall;
use strides::StridedArg;
use support::Requirements;

pub use parameter::{Parameter, ParameterType};

pub use jobs::Member;
pub use launch::Dispatch;
pub use space::{Coordinate, Point, Space};
pub use strides::stride_names;

pub(super) use parse::FileContext;

pub enum Code {
    Passes(Vec<Pass>),
    Function(Function),
    /// Other operations' references of this kind, one by one.
    Jobs(CodeKind, Vec<jobs::Job>),
    /// The application launches it, and gives it this version.
    External(String),
}

pub(super) struct Pass {
    pub source: Arc<dyn Source>,
    entry: Option<String>,
    workgroups: Vec<Expression>,
    repeat: Option<Expression>,
    control: Control,
    bind: IndexMap<String, Bound>,
    call: Option<CCall>,
}

impl Pass {
    /// The entries of its `bind` table, and its positional arguments.
    fn bound(&self) -> impl Iterator<Item = &Bound> {
        self.bind.values().chain(self.call.iter().flat_map(|call| &call.arguments))
    }

    /// The expressions that say how many workgroups it has, and how often it runs.
    fn launch_formulas(&self) -> impl Iterator<Item = &Expression> {
        let loops = self.control.loops.iter().map(|(_, times)| times);
        self.workgroups.iter().chain(&self.repeat).chain(loops)
    }

    /// Whether its `entry` is a C++ template's instance that has this name among its arguments.
    fn instantiates_with(&self, name: &str) -> bool {
        let instance = self.entry.as_ref().and_then(|entry| entry.split_once('<'));
        instance.is_some_and(|(_, arguments)| {
            arguments.split(|c: char| !c.is_alphanumeric() && c != '_').any(|word| word == name)
        })
    }
}

/// A tensor that only a kernel's own passes see.
#[derive(Debug)]
pub(super) struct Scratch {
    name: String,
    typed: Typed,
    shape: Vec<Expression>,
    zeroed: bool,
    format: Option<Format>,
}

/// An implementation's source, its parameters, its constraints and its launch size.
pub struct KernelTemplate {
    name: String,
    pub(super) operation: Arc<Operation>,
    pub(crate) version: u32,
    /// The revision of the operation's signature that it is written for.
    revision: usize,
    any_shape: bool,
    pub(super) is_reference: bool,
    reduced_precision: Option<DType>,
    call: Option<LibraryCall>,
    pub(super) code: Code,
    /// The operation's names, the built-in ones, those of strides, the parameters, what is derived,
    /// then the counters of loops.
    pub(super) scope: Scope,
    pub(super) strides: Vec<StridedArg>,
    parameters: Vec<Parameter>,
    /// The tuned parameters.
    #[doc(hidden)]
    pub space: Space,
    derived: Vec<Expression>,
    /// The slots whose values are fixed when it is compiled.
    constants: Vec<usize>,
    conditions: Vec<Expression>,
    /// The operation's type variables, each narrowed to the types that this kernel supports.
    pub(super) types: Vec<TypeVariable>,
    features: Vec<Feature>,
    /// One for each choice of those types.
    requirements: Vec<Requirements>,
    backends: Vec<Backend>,
    scratch: Vec<Scratch>,
    /// Identifies all that its results and its speed depend on, except the values of its constants.
    #[doc(hidden)]
    pub fingerprint: Fingerprint,
    /// Whether it ships with this library. Tests show that such a kernel's shaders are valid, that
    /// their loops end, and that they read no uninitialised workgroup memory. So they are not
    /// parsed until they are needed.
    #[doc(hidden)]
    pub is_built_in: bool,
    /// The kernel's version when its function was last replaced by another with the same version
    /// string, or 0 if that never happened. It is hashed into the fingerprint.
    salt: u32,
    /// Identifies all that its author wrote.
    pub(super) definition: Fingerprint,
}

impl KernelTemplate {
    /// Its name, which is unique within its operation.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What runs it: [`Target::Gpu`] for device code, [`Target::Cpu`] for a function, or
    /// [`Target::External`].
    pub fn target(&self) -> Target {
        match self.code_kind() {
            CodeKind::Shader | CodeKind::Cuda | CodeKind::OpenCl | CodeKind::Library => Target::Gpu,
            CodeKind::Function => Target::Cpu,
            CodeKind::External => Target::External,
        }
    }

    #[doc(hidden)]
    pub fn code_kind(&self) -> CodeKind {
        if self.call.is_some() {
            return CodeKind::Library;
        }
        match self.code {
            Code::Jobs(kind, _) => kind,
            Code::External(_) => CodeKind::External,
            _ => self.passes().first().map_or(CodeKind::Function, |pass| pass.source.kind()),
        }
    }

    /// The value of its key `external`, if the application launches it.
    pub fn external_version(&self) -> Option<&str> {
        if let Code::External(version) = &self.code { Some(version) } else { None }
    }

    /// Whether the application's own work can delay its runs in a proof by milliseconds.
    pub(crate) fn shares_its_time(&self) -> bool {
        matches!(
            self.code,
            Code::External(_) | Code::Function(Function { is_interpreted: true, .. })
        )
    }

    /// Whether its author declares that it handles all sizes alike. If so, a proof at small shapes
    /// covers every shape that it accepts.
    pub fn any_shape(&self) -> bool {
        self.any_shape
    }

    /// If it serves only where [constraints allow it](super::Constraints::reduced_precision), the type
    /// whose tolerance it is held to.
    pub fn reduced_precision(&self) -> Option<DType> {
        self.reduced_precision
    }

    /// The source of its first pass, as it was written. `None` for a CPU kernel and for SPIR-V.
    pub fn source(&self) -> Option<&str> {
        self.passes().first()?.source.text()
    }

    /// Its fixed parameters, then its tuned ones.
    pub fn parameters(&self) -> &[Parameter] {
        &self.parameters
    }

    /// The features that its file requires of a device.
    pub fn features(&self) -> &[Feature] {
        &self.features
    }

    /// The back ends that its file restricts it to. With none, it runs on any.
    pub fn backends(&self) -> &[Backend] {
        &self.backends
    }

    /// How many combinations its tuned parameters have, before any constraint.
    pub fn variants(&self) -> u64 {
        self.space.len()
    }

    /// Fills in the template for a problem on a device. Parameters left out take their defaults.
    /// A tuned parameter takes one of its listed values, and a fixed one any value of its type.
    ///
    /// Fails if a constraint does not hold, and says which.
    pub fn instantiate(
        self: &Arc<Self>,
        problem: &Problem,
        device: &DeviceInfo,
        parameters: &[(&str, Value)],
    ) -> Result<ComputeKernel> {
        if !Arc::ptr_eq(problem.operation(), &self.operation) || !device.accepts(self.code_kind()) {
            return Err(Error::call(format!(
                "{self} is no kernel for {problem} on {}",
                device.name
            )));
        }
        let (mut point, mut fixed) = (Point::DEFAULT, Vec::new());
        for &(name, ref value) in parameters {
            let parameter =
                self.parameters.iter().find(|known| known.name == name).ok_or_else(|| {
                    let hint =
                        suggest(name, self.parameters.iter().map(|known| known.name.as_str()));
                    Error::call(format!("{self} has no parameter `{name}`{hint}"))
                })?;
            let value = parameter.cast(value).map_err(|why| Error::call(why).at(self))?;
            match self.space.with(point, name, &value) {
                Some(moved) => point = moved,
                None if !parameter.tuned => fixed.push((name, value)),
                None => {
                    let listed =
                        Vec::from_iter(parameter.values.iter().map(Value::to_string)).join(", ");
                    return Err(Error::call(format!(
                        "{self}: `{name}` is one of [{listed}], not {value}"
                    )));
                }
            }
        }
        self.fill(point, &fixed, problem, device)
    }

    /// The variant at `point`, for a problem on a device. An error of the kind `Call` means that
    /// the variant does not apply there. Any other error is a bug in the kernel.
    #[doc(hidden)]
    pub fn at(
        self: &Arc<Self>,
        point: Point,
        problem: &Problem,
        device: &DeviceInfo,
    ) -> Result<ComputeKernel> {
        self.fill(point, &[], problem, device)
    }

    fn fill(
        self: &Arc<Self>,
        point: Point,
        fixed: &[(&str, Value)],
        problem: &Problem,
        device: &DeviceInfo,
    ) -> Result<ComputeKernel> {
        self.check_support(problem, device)?;
        if self.space.listed().is_some_and(|listed| !listed.contains(&point)) {
            return Err(Error::call("`only` does not list this variant"));
        }
        // Conditions are checked before the derived values that follow them, because a condition
        // may guard a division by zero.
        let frame = self.frame(
            problem.frame(),
            |position| problem.view_kind(position),
            (&device.limits, &device.features),
            point,
            fixed,
            &self.conditions,
        )?;
        // So a kernel that learns to read strides keeps its proofs for contiguous tensors.
        let has_views = problem.view_kinds().next().is_some();
        let varies = |slot: &&usize| has_views || !self.is_fixed_if_contiguous(**slot);
        let constants = self.constants.iter().filter(varies);
        let fingerprint = constants.fold(self.fingerprint, |all, &slot| all.and(&frame[slot]));
        let mut kernel = ComputeKernel {
            template: self.clone(),
            problem: problem.clone(),
            point,
            frame,
            fingerprint,
            is_guarded: false,
            origin: self.fingerprint,
            library_call: None,
            members: Vec::new(),
        };

        let tensors = problem.arguments().map(|(arg, bytes)| (&arg.name, &arg.typed, bytes));
        let scratch = kernel.scratch()?.into_iter().zip(&self.scratch);
        let scratch = scratch.map(|((bytes, _), it)| (&it.name, &it.typed, bytes));
        if self.code_kind() != CodeKind::External {
            for (name, typed, bytes) in tensors.chain(scratch) {
                check_size(name, typed.dtype(&kernel.frame), bytes as u64, device)?;
            }
        }
        kernel.check_textures(device)?;
        for call in self.passes().iter().flat_map(|pass| &pass.call) {
            let threads: u128 = call.local_size(&kernel.frame)?.map(u128::from).iter().product();
            let max = device.limits.max_threads;
            if threads > max.into() {
                let why = format!("a workgroup has {threads} threads, and the device takes {max}");
                return Err(Error::call(why));
            }
        }
        if !self.passes().iter().any(|pass| pass.depends_on_job(&self.scope)) {
            kernel.for_each_dispatch(&[], |_| Ok(()))?;
        }
        self.prepare_call(&mut kernel, device)?;
        self.fill_members(&mut kernel, device)?;
        Ok(kernel)
    }

    /// A value for each name in its scope. Each condition is checked as soon as it can be.
    fn frame(
        &self,
        problem: &[Value],
        view_kind: impl Fn(usize) -> Option<ViewKind>,
        (limits, features): (&Limits, &[Feature]),
        point: Point,
        fixed: &[(&str, Value)],
        conditions: &[Expression],
    ) -> Result<Vec<Value>> {
        let mut frame = Vec::with_capacity(self.scope.names().len());
        frame.extend(problem.iter().cloned().chain(built_in_values(limits, features)));
        for arg in &self.strides {
            frame.extend(arg.values(&self.operation, problem, view_kind(arg.position)));
        }
        for Parameter { name, values, .. } in
            self.parameters.iter().filter(|parameter| !parameter.tuned)
        {
            let given = fixed.iter().find(|(key, _)| key == name).map(|(_, value)| value);
            frame.push(given.or(values.first()).cloned().ok_or_else(|| {
                Error::call(format!("the parameter `{name}` is required; give it in `kernels.params`, or with --param"))
            })?);
        }
        frame.extend(self.space.values(point).map(|(_, value)| value));

        let (mut waiting, mut derived) = (Vec::from_iter(conditions), self.derived.iter());
        loop {
            let is_ready =
                |condition: &mut &Expression| condition.slots().all(|slot| slot < frame.len());
            waiting.extract_if(.., is_ready).try_for_each(|condition| condition.require(&frame))?;
            match derived.next() {
                Some(formula) => frame.push(formula.value(&frame)?),
                None => break,
            }
        }
        frame.resize(self.scope.names().len(), Value::Int(0));
        Ok(frame)
    }

    /// Its operation's signature, at the revision that it is written for.
    fn signature(&self) -> &Operation {
        self.operation.at_revision(self.revision)
    }

    pub(super) fn passes(&self) -> &[Pass] {
        match &self.code {
            Code::Passes(passes) => passes,
            Code::Function(_) | Code::Jobs(..) | Code::External(_) => &[],
        }
    }

    /// The types that its first output can have.
    pub(super) fn precisions(&self) -> Vec<DType> {
        let narrowed = |slot: usize| self.types.iter().find(|variable| variable.slot == slot);
        let output = self.operation.outputs().next();
        output.map_or(Vec::new(), |arg| match arg.typed {
            Typed::Variable(slot) => {
                narrowed(slot).map_or(Vec::new(), |variable| variable.choices.clone())
            }
            Typed::Fixed(_) => arg.dtypes.clone(),
        })
    }

    /// Takes its version and its salt from the kernel that it replaces.
    pub(super) fn inherit_from(&mut self, earlier: &Self, always_new: bool) {
        let is_same = self.definition == earlier.definition;
        self.version = earlier.version + u32::from(always_new || !is_same);
        if let (Code::Function(new), Code::Function(old)) = (&self.code, &earlier.code)
            && new.version == old.version
        {
            // A different closure must not inherit proofs, even if its author kept the version
            // string.
            self.salt = if Arc::ptr_eq(&new.body, &old.body) { earlier.salt } else { self.version };
            if self.salt > 0 {
                self.fingerprint = self.fingerprint.and(self.salt);
            }
        }
    }

    /// Whether both could apply to the same problem on the same device.
    pub(super) fn overlaps(&self, other: &Self) -> bool {
        let share = |(a, b): (&TypeVariable, &TypeVariable)| {
            a.choices.iter().any(|t| b.choices.contains(t))
        };
        // Shaders run on the devices of CUDA and OpenCL too.
        let share_devices = match [self.code_kind(), other.code_kind()] {
            // No candidate is compared with a library, so it stands beside any other reference.
            [CodeKind::Library, _] | [_, CodeKind::Library] => false,
            [CodeKind::Shader, kind] | [kind, CodeKind::Shader] => {
                kind == CodeKind::Shader || kind.is_c()
            }
            [own, others] => own == others,
        };
        share_devices && self.types.iter().zip(&other.types).all(share)
    }

    /// The [`ComputeKernel::identity`] of its default variant.
    pub(super) fn default_fingerprint(&self) -> Fingerprint {
        self.fingerprint.and(Vec::from_iter(
            self.parameters.iter().filter_map(|parameter| parameter.values.first()),
        ))
    }
}

/// Fails if a tensor is too large for a device, or for its shaders' indices.
fn check_size(name: &str, dtype: DType, bytes: u64, device: &DeviceInfo) -> Result<()> {
    let (limit, reach) = (device.limits.max_tensor_bytes, device.max_shader_elements);
    if bytes > limit {
        return Err(Error::call(format!(
            "`{name}` has {bytes} bytes, and the device takes {limit} in a tensor"
        )));
    }
    let is_struct = matches!(dtype, DType::Struct(_));
    let (size, unit) = if is_struct { (4, "words") } else { (dtype.size() as u64, "elements") };
    if bytes / size > reach {
        return Err(Error::call(format!(
            "`{name}` has {} {unit}, and a shader's 32-bit indices are safe up to {reach}",
            bytes / size
        )));
    }
    Ok(())
}

/// `operation/kernel`.
impl fmt::Display for KernelTemplate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.operation.name(), self.name)
    }
}

impl fmt::Debug for KernelTemplate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "KernelTemplate({self})")
    }
}
