//! From a `[[kernel]]` table to a template.

use std::collections::HashMap;
use std::sync::Arc;

use indexmap::IndexMap;
use toml::Spanned;

use super::control::{Control, declare_counters};
use super::jobs::Job;
use super::{Code, KernelTemplate, LibraryCall, Parameter, ParameterType};
use super::{Pass, Scratch, Space, StridedArg};
use crate::document::Document;
use crate::error::{Error, Result, suggest};
use crate::kernel::expression::{Expression, Known, Scope, is_name};
use crate::kernel::function::Function;
use crate::kernel::library::{ALGORITHM, DEFAULT_ALGORITHM};
use crate::kernel::operation::{TypeVariable, Typed, either};
use crate::kernel::schema::{BindEntry, CallTable, Formula, JobTable, KernelTable};
use crate::kernel::schema::{PassTable, RepeatEntry};
use crate::kernel::source::{Bound, CCall, Source, Structs};
use crate::kernel::target::with_built_ins;
use crate::kernel::texture::Format;
use crate::kernel::{CodeKind, DType, Fingerprint, Implementations, Operation, Target, Value};

/// One kernel's limit on each of: passes, parameters, derived values, conditions and scratch
/// tensors.
const MAX_ENTRIES: usize = 256;

/// All that is needed to parse a kernel file's tables, besides the tables themselves.
pub(crate) struct FileContext {
    pub file: Document,
    /// By their path, and whether they may be templates.
    pub sources: HashMap<(String, bool), Arc<dyn Source>>,
    pub structs: Structs,
    pub functions: HashMap<String, Function>,
    /// The operations that its kernels' `jobs` name.
    pub operations: HashMap<String, Arc<Implementations>>,
    /// The application's values for fixed parameters.
    pub parameters: HashMap<String, Value>,
    /// Whether the file only adds kernels to an operation.
    pub extends: bool,
    pub is_built_in: bool,
}

impl KernelTemplate {
    pub(crate) fn parse(
        table: &KernelTable,
        operation: &Arc<Operation>,
        context: &FileContext,
    ) -> Result<Self> {
        let (file, latest) = (&context.file, operation.revision());
        // A user's file that only adds kernels may be older than the signature.
        let may_be_older = context.extends && !context.is_built_in;
        let revision = table.revision.unwrap_or(if may_be_older { 1 } else { latest });
        if !(1..=latest).contains(&revision) {
            let why = format!("`revision` is {revision}, and the operation's latest is {latest}");
            return Err(file.error(table.name.span(), format!("`{}`: {why}", table.name)));
        }
        let signature = operation.at_revision(revision);
        let mut scope = with_built_ins(&operation.scope).map_err(Error::kernel)?;
        operation.added_since(signature).for_each(|slot| scope.hide(slot));
        Reader { table, operation, revision, signature, context, file, scope }.template()
    }
}

struct Reader<'a> {
    table: &'a KernelTable,
    operation: &'a Arc<Operation>,
    revision: usize,
    /// The operation at that revision.
    signature: &'a Operation,
    context: &'a FileContext,
    file: &'a Document,
    scope: Scope,
}

impl Reader<'_> {
    fn template(mut self) -> Result<KernelTemplate> {
        let table = self.table;
        let counts = [
            table.pass.len(),
            table.params.len() + table.tune.len(),
            table.derive.len(),
            table.when.len(),
            table.scratch.len(),
        ];
        if counts.iter().any(|&count| count > MAX_ENTRIES) {
            return Err(self.kernel_error(format!(
                "a list or a table of a kernel takes {MAX_ENTRIES} entries"
            )));
        }
        let reduced_precision = if table.reduced_precision { table.precision } else { None };
        // Candidates are compared with any reference but a library's.
        let is_compared_with = table.reference && table.call.is_none();
        if table.reduced_precision
            && (is_compared_with || !reduced_precision.is_some_and(|dtype| dtype.is_float()))
        {
            return Err(self.kernel_error(
                "`reduced_precision` needs a float type as `precision`, and is not for a reference",
            ));
        }
        let first_own = self.scope.names().len();
        let strided = |entry| StridedArg::parse(entry, self.operation, &mut self.scope, self.file);
        let strides = table.strides.iter().map(strided).collect::<Result<Vec<_>>>()?;
        let first_parameter = self.scope.names().len();
        let parameters = self.parameters()?;
        let mut space = Space::new(&parameters).map_err(|why| self.kernel_error(why))?;
        if table.call.is_some() {
            space = space.with_any_name(DEFAULT_ALGORITHM);
        }
        if let Some(only) = &table.only {
            let fail = |index: usize| {
                let why =
                    format!("entry {index} of `only` has a name or a value that `tune` lacks");
                self.file.error(only.span(), why)
            };
            let point = |(index, values): (usize, &IndexMap<String, Value>)| {
                let values = values.iter().map(|(name, value)| (name.as_str(), value));
                space.point_of(values).ok_or_else(|| fail(index))
            };
            let listed = only.get_ref().iter().enumerate().map(point).collect::<Result<_>>()?;
            space = space.with_only(listed);
        }
        let mut derived = Vec::new();
        for (name, formula) in &table.derive {
            derived.push(self.scope.read(formula, self.file, Known::Early)?);
            self.scope
                .declare(name, Known::Early)
                .map_err(|why| self.file.error(formula.span(), why))?;
        }
        declare_counters(table, &mut self.scope, self.file)?;
        let conditions = self.formulas(&table.when, Known::Early)?;
        let scratch = self.scratch(&parameters)?;
        let call = table.call.as_ref().map(|call| self.library_call(call, &scratch)).transpose()?;
        let code = self.code(&scratch)?;
        let types = self.types(&code)?;

        let is_constant = |&slot: &usize| {
            let is_parameter =
                (first_parameter..first_parameter + parameters.len()).contains(&slot);
            let is_type = types.iter().any(|variable| variable.slot == slot);
            let is_compiled_in = |pass: &Pass| {
                pass.fixes(slot, &self.scope)
                    || ((slot >= first_own || self.scope.name(slot).starts_with("has_"))
                        && pass.source.defines(self.scope.name(slot)))
            };
            let in_shader =
                matches!(&code, Code::Passes(passes) if passes.iter().any(is_compiled_in));
            self.scope.known(slot) == Known::Early && (is_parameter || is_type || in_shader)
        };
        let constants = Vec::from_iter((0..self.scope.names().len()).filter(is_constant));

        let mut template = KernelTemplate {
            name: table.name.to_string(),
            operation: self.operation.clone(),
            version: 1,
            revision: self.revision,
            is_reference: table.reference,
            any_shape: table.any_shape || self.context.is_built_in,
            reduced_precision,
            call,
            code,
            scope: self.scope,
            strides,
            parameters,
            space,
            derived,
            constants,
            conditions,
            types,
            features: table.features.clone(),
            requirements: Vec::new(),
            backends: table.backends.clone(),
            scratch,
            fingerprint: Fingerprint::default(),
            salt: 0,
            is_built_in: self.context.is_built_in,
            definition: Fingerprint::default(),
        };
        template.fingerprint = template.identify();
        // `definition` is never stored, so the unstable `Debug` text is good enough for it.
        let KernelTemplate { parameters, conditions, types, features, backends, .. } = &template;
        let labels = (table.reference, table.any_shape, &table.tags, table.target, table.precision);
        let limits =
            (conditions, types, features, backends, &template.strides, template.space.listed());
        let rest = format!("{:?}", (parameters, limits, labels));
        template.definition = template.fingerprint.and(rest);
        if !template.is_built_in {
            template.requirements = template.read_defaults(&self.file.place(table.name.span()))?;
        }
        Ok(template)
    }

    fn parameters(&mut self) -> Result<Vec<Parameter>> {
        let fixed = self.table.params.iter().map(|(name, entry)| {
            (
                entry.span(),
                Parameter::fixed(name, entry.get_ref(), self.context.parameters.get(name)),
            )
        });
        let tuned = self
            .table
            .tune
            .iter()
            .map(|(name, list)| (list.span(), Parameter::tuned(name, list.get_ref())));
        let algorithm = self.table.call.as_ref().map(|_| {
            (self.table.name.span(), Parameter::tuned(ALGORITHM, &[DEFAULT_ALGORITHM.into()]))
        });
        let declare = |(span, parameter): (_, Result<Parameter, String>)| {
            let declared =
                parameter.and_then(|p| self.scope.declare(&p.name, Known::Early).map(|_| p));
            declared.map_err(|why| self.file.error(span, why))
        };
        fixed.chain(tuned).chain(algorithm).map(declare).collect()
    }

    fn types(&self, code: &Code) -> Result<Vec<TypeVariable>> {
        let mut types = self.operation.types[..self.signature.types.len()].to_vec();
        for (variable, known) in types.iter_mut().zip(&self.signature.types) {
            variable.choices.clone_from(&known.choices);
        }
        // A shader that is added to an existing operation, and ignores a type variable, is taken to
        // support only that variable's first type.
        for TypeVariable { slot, choices, .. } in &mut types {
            let name = self.scope.name(*slot);
            let takes = |pass: &Pass| match pass.call {
                Some(_) => pass.source.defines(name) || pass.instantiates_with(name),
                None => pass.source.fixes(name),
            };
            let ignores = matches!(code, Code::Passes(passes) if !passes.iter().any(takes));
            let is_listed = self.table.types.contains_key(name) || self.table.call.is_some();
            if self.context.extends && ignores && !is_listed {
                choices.truncate(1);
            }
        }
        for (name, narrowed) in &self.table.types {
            let fail = |message: String| self.file.error(narrowed.span(), message);
            let Some(variable) =
                types.iter_mut().find(|variable| self.scope.name(variable.slot) == name)
            else {
                let hint = suggest(
                    name,
                    self.operation.types.iter().map(|variable| self.scope.name(variable.slot)),
                );
                return Err(fail(format!("the operation has no type variable `{name}`{hint}")));
            };
            let narrowed = narrowed.get_ref();
            if narrowed.is_empty() || narrowed.iter().any(|dtype| !variable.choices.contains(dtype))
            {
                return Err(fail(format!(
                    "the operation's `{name}` is {}{}",
                    either(&variable.choices),
                    match self.operation.revision() {
                        latest if latest == self.revision => String::new(),
                        latest => format!(" before `revision = {latest}`"),
                    }
                )));
            }
            variable.choices.clone_from(narrowed);
        }
        Ok(types)
    }

    fn scratch(&self, parameters: &[Parameter]) -> Result<Vec<Scratch>> {
        let chosen = parameters.iter().filter(|parameter| parameter.kind == ParameterType::DType);
        let slots = chosen.filter_map(|parameter| self.scope.slot(&parameter.name));
        let slots = slots.chain(self.operation.types.iter().map(|variable| variable.slot));
        let variables = Vec::from_iter(slots.map(|slot| (self.scope.name(slot), slot)));

        let (mut taken, mut all) = (self.scope.clone(), Vec::new());
        for arg in self.signature.tensors() {
            taken.declare(&arg.name, Known::Early).map_err(|why| self.kernel_error(why))?;
        }
        for table in &self.table.scratch {
            taken
                .declare(table.name.get_ref(), Known::Early)
                .map_err(|why| self.file.error(table.name.span(), why))?;
            let typed =
                Typed::read(&table.type_name, &variables, &self.context.structs, self.file)?;
            let dtype = DType::named(table.type_name.get_ref());
            let format = |name| Format::read(name, dtype.as_slice(), &table.shape, self.file);
            all.push(Scratch {
                name: table.name.to_string(),
                typed,
                format: table.format.as_ref().map(format).transpose()?,
                shape: self.formulas(&table.shape, Known::Early)?,
                zeroed: table.zeroed,
            });
        }
        Ok(all)
    }

    fn library_call(&self, call: &CallTable, scratch: &[Scratch]) -> Result<LibraryCall> {
        if !self.context.is_built_in || !self.table.tune.is_empty() {
            return Err(self.kernel_error("`call` is for built-in kernels, which have no `tune`"));
        }
        let (buffers, mut bind) = (self.buffers(scratch), IndexMap::new());
        for (key, entry) in &call.bind {
            bind.insert(key.clone(), self.bound(entry, &buffers)?);
        }
        Ok(LibraryCall { library: call.library.clone(), function: call.function.clone(), bind })
    }

    fn jobs(&self, scratch: &[Scratch]) -> Result<Code> {
        let buffers = self.buffers(scratch);
        let job = |table: &JobTable| {
            let kernels = self.context.operations.get(&table.operation).cloned();
            let kernels =
                kernels.ok_or_else(|| self.kernel_error("`jobs` is the runtime's own key"))?;
            let bind =
                table.bind.iter().map(|(key, it)| Ok((key.clone(), self.bound(it, &buffers)?)));
            Ok(Job { kernels, bind: bind.collect::<Result<_>>()? })
        };
        let is_on_cpu = self.table.target == Some(Target::Cpu);
        let kind = if is_on_cpu { CodeKind::Function } else { CodeKind::Shader };
        Ok(Code::Jobs(kind, self.table.jobs.iter().map(job).collect::<Result<_>>()?))
    }

    /// The names of the operation's tensors, and then of the scratch tensors.
    fn buffers<'s>(&'s self, scratch: &'s [Scratch]) -> Vec<&'s str> {
        let tensors = self.operation.tensors().iter().map(|arg| arg.name_in(self.signature));
        tensors.chain(scratch.iter().map(|scratch| scratch.name.as_str())).collect()
    }

    fn code(&self, scratch: &[Scratch]) -> Result<Code> {
        let KernelTable { source, function, entry, workgroups, bind, pass, .. } = self.table;
        let is_launched =
            entry.is_some() || !workgroups.is_empty() || self.table.indirect.is_some();
        if !self.table.jobs.is_empty() {
            return self.jobs(scratch);
        }
        if function.is_some() || self.table.external.is_some() {
            self.refuse_c_keys(&PassTable::default())?;
            let has_launch = is_launched || !pass.is_empty();
            if source.is_some() || has_launch || !bind.is_empty() || !scratch.is_empty() {
                let kind = if function.is_some() { "a `function`" } else { "an `external` kernel" };
                return Err(self.kernel_error(format!(
                    "{kind} takes no `source`, `entry`, `workgroups`, `bind`, `scratch` or `pass`"
                )));
            }
        }
        if let Some(version) = &self.table.external {
            if function.is_some() || !self.table.strides.is_empty() {
                return Err(
                    self.kernel_error("an `external` kernel takes no `function` or `strides`")
                );
            }
            return Ok(Code::External(version.clone()));
        }
        if let Some(name) = function {
            let functions = &self.context.functions;
            return functions.get(name).cloned().map(Code::Function).ok_or_else(|| {
                let hint = suggest(name, functions.keys().map(String::as_str));
                self.kernel_error(format!(
                    "its function `{name}` must come from Rust, with `KernelFile::function`, or from Python, with `functions`{hint}"
                ))
            });
        }
        if self.table.call.is_some() && source.is_none() && pass.is_empty() {
            return Ok(Code::Passes(Vec::new()));
        }
        if !pass.is_empty() && is_launched {
            return Err(self.kernel_error(
                "with passes, `entry` and `workgroups` go in each `[[kernel.pass]]`",
            ));
        }
        let only = PassTable {
            entry: entry.clone(),
            workgroups: workgroups.clone(),
            indirect: self.table.indirect.clone(),
            ..Default::default()
        };
        let only = [Spanned::new(self.table.name.span(), only)];
        let tables = if pass.is_empty() { &only[..] } else { pass };
        let passes = tables.iter().map(|table| self.pass(table, scratch));
        let passes: Vec<_> = passes.collect::<Result<_>>()?;
        if passes.iter().any(|pass| pass.source.kind() != passes[0].source.kind()) {
            return Err(self.kernel_error("its passes must be all shaders, all .cu or all .cl"));
        }
        Ok(Code::Passes(passes))
    }

    fn pass(&self, table: &Spanned<PassTable>, scratch: &[Scratch]) -> Result<Pass> {
        let fail = |message: &str| {
            self.file.error(table.span(), format!("`{}`: {message}", self.table.name))
        };
        let PassTable { source, entry, workgroups, repeat, bind, .. } = table.get_ref();
        let path = source
            .as_ref()
            .or(self.table.source.as_ref())
            .ok_or_else(|| fail("a kernel needs either `source` or `function`"))?;
        let buffers = self.buffers(scratch);
        let tensors = (self.operation.tensors(), &buffers[..]);
        let control = Control::parse(table.get_ref(), tensors, &self.scope, self.file)?;
        if !matches!((workgroups.len(), control.indirect), (1..=3, None) | (0, Some(_))) {
            return Err(fail("a shader needs one to three `workgroups`, or else `indirect`"));
        }
        let bind = self
            .table
            .bind
            .iter()
            .chain(bind)
            .map(|(key, entry)| Ok((key.clone(), self.bound(entry, &buffers)?)));
        let source = &self.context.sources[&(path.to_string(), self.table.template != Some(false))];
        let call = if source.kind().is_c() {
            if control.swap.is_some() || control.indirect.is_some() {
                return Err(fail("`swap` and `indirect` are for shaders"));
            }
            Some(self.call(table, source.kind(), &buffers)?)
        } else {
            self.refuse_c_keys(table.get_ref())?;
            None
        };
        Ok(Pass {
            source: source.clone(),
            call,
            entry: entry.as_ref().map(Spanned::to_string),
            workgroups: self.formulas(workgroups, Known::PerDispatch)?,
            repeat: match repeat.as_ref().map(|entry| (entry.span(), entry.get_ref())) {
                Some((span, RepeatEntry::Times(times))) => {
                    let formula = Spanned::new(span, times.clone());
                    Some(self.scope.read(&formula, self.file, Known::PerJob)?)
                }
                _ => None,
            },
            control,
            bind: bind.collect::<Result<IndexMap<_, _>>>()?,
        })
    }

    /// A pass takes from its kernel each key that it lacks.
    fn call(&self, table: &Spanned<PassTable>, kind: CodeKind, buffers: &[&str]) -> Result<CCall> {
        let (kernel, pass) = (self.table, table.get_ref());
        let fail = |why: &str| self.file.error(table.span(), format!("`{}`: {why}", kernel.name));
        let (Some(_), Some(arguments), Some(sizes @ ([_] | [_, _] | [_, _, _]))) = (
            &pass.entry,
            pass.arguments.as_ref().or(kernel.arguments.as_ref()),
            pass.workgroup_size.as_deref().or(kernel.workgroup_size.as_deref()),
        ) else {
            return Err(fail(
                "a .cu or .cl source needs `entry`, `arguments` and a `workgroup_size` of one to three axes",
            ));
        };
        let shared_bytes = pass.shared_bytes.as_ref().or(kernel.shared_bytes.as_ref());
        let is_shared = shared_bytes.is_some_and(|bytes| *bytes.get_ref() != Value::Int(0));
        if kind == CodeKind::OpenCl && is_shared {
            return Err(fail(
                "`shared_bytes` is for CUDA; give a `__local` pointer its bytes in `arguments`",
            ));
        }
        let read = |formula: Option<&Formula>, default: &str| match formula {
            Some(formula) => self.scope.read(formula, self.file, Known::Early),
            None => self.scope.parse(default, self.file.place(table.span()), Known::Early),
        };
        let argument = |formula: &Formula| {
            let entry = BindEntry::One(formula.get_ref().clone());
            self.bound(&Spanned::new(formula.span(), entry), buffers)
        };
        let [x, y, z] = [0, 1, 2].map(|axis| read(sizes.get(axis), "1"));
        Ok(CCall {
            arguments: arguments.iter().map(argument).collect::<Result<_>>()?,
            workgroup_size: [x?, y?, z?],
            shared_bytes: read(shared_bytes, "0")?,
            options: kernel.options.clone(),
        })
    }

    fn refuse_c_keys(&self, pass: &PassTable) -> Result<()> {
        let kernel = self.table;
        let keys = [
            ("arguments", kernel.arguments.is_some() || pass.arguments.is_some()),
            ("workgroup_size", kernel.workgroup_size.is_some() || pass.workgroup_size.is_some()),
            ("shared_bytes", kernel.shared_bytes.is_some() || pass.shared_bytes.is_some()),
            ("options", !kernel.options.is_empty()),
        ];
        match keys.into_iter().find(|&(_, is_given)| is_given) {
            Some((key, _)) => Err(self.kernel_error(format!("`{key}` is for .cu and .cl sources"))),
            None => Ok(()),
        }
    }

    fn bound(&self, entry: &Spanned<BindEntry>, buffers: &[&str]) -> Result<Bound> {
        let values = match entry.get_ref() {
            BindEntry::One(Value::Text(name))
                if is_name(name) && self.scope.slot(name).is_none() =>
            {
                let mut samplers = self.signature.samplers.iter();
                if let Some(&(_, sampler)) = samplers.find(|(own, _)| **own == **name) {
                    return Ok(Bound::Sampler(sampler));
                }
                return buffers
                    .iter()
                    .position(|buffer| **buffer == **name)
                    .map(Bound::Buffer)
                    .ok_or_else(|| {
                        let hint = suggest(name, buffers.iter().copied().chain(self.scope.names()));
                        self.file.error(
                            entry.span(),
                            format!("there is no argument, dimension or parameter `{name}`{hint}"),
                        )
                    });
            }
            BindEntry::One(value) => std::slice::from_ref(value),
            BindEntry::Many(values) => values,
        };
        let parse = |value: &Value| {
            self.scope.parse(&value.to_string(), self.file.place(entry.span()), Known::PerDispatch)
        };
        values.iter().map(parse).collect::<Result<_>>().map(Bound::Values)
    }

    fn formulas(&self, list: &[Formula], latest: Known) -> Result<Vec<Expression>> {
        list.iter().map(|formula| self.scope.read(formula, self.file, latest)).collect()
    }

    fn kernel_error(&self, message: impl std::fmt::Display) -> Error {
        self.file.error(self.table.name.span(), format!("`{}`: {message}", self.table.name))
    }
}

impl Pass {
    /// Whether its shader takes this slot's value as a template's variable or as an override.
    fn fixes(&self, slot: usize, scope: &Scope) -> bool {
        let feeds_override = |(key, bound): (&String, &Bound)| {
            let is_override = self.source.fixes(key) || key.parse::<u16>().is_ok();
            is_override
                && bound.values().iter().flat_map(Expression::slots).any(|used| used == slot)
        };
        let name = scope.name(slot);
        self.source.fixes(name)
            || self.instantiates_with(name)
            || self.bind.iter().any(feeds_override)
    }
}
