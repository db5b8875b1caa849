//! From an `[operation]` table to an operation.

use std::sync::Arc;

use indexmap::IndexSet;
use toml::Spanned;

use super::{
    Access, Axis, Compare, Count, Data, Operation, Role, ScalarArg, TensorArg, TypeVariable, Typed,
    identity,
};
use crate::document::Document;
use crate::error::{Error, Result, suggest};
use crate::kernel::dtype::NAMED;
use crate::kernel::expression::{Expression, Known, Scope, is_name};
use crate::kernel::schema::{ArgTable, CompareTable, Formula, OperationTable, TypesTable};
use crate::kernel::source::Structs;
use crate::kernel::target::with_built_ins;
use crate::kernel::texture::{Format, Sampler};
use crate::kernel::{DType, Value};

/// The limit on each of: arguments, axes of a shape, type variables and earlier revisions.
const MAX_ENTRIES: usize = 64;

impl Operation {
    #[doc(hidden)]
    pub fn parse(table: &OperationTable, structs: &Structs, file: &Document) -> Result<Self> {
        let fail = |message: String| file.error(table.name.span(), message);
        if table.name.get_ref().is_empty() {
            return Err(fail("the operation's name is empty".into()));
        }
        if table.earlier.len() > MAX_ENTRIES {
            return Err(fail(format!("`earlier` takes {MAX_ENTRIES} entries")));
        }
        let signature = |types, args, before: &[Self]| {
            let mut operation =
                Self::signature(&table.name, types, args, before.first(), structs, file)?;
            if let Some((earlier, place)) = before.iter().zip(&table.earlier).next_back() {
                operation.check_follows(earlier).map_err(|why| {
                    file.error(
                        place.span(),
                        format!("the next signature does not extend this one: {why}"),
                    )
                })?;
                operation.link_types(earlier);
            }
            Ok(operation)
        };
        let mut earlier = Vec::new();
        for table in table.earlier.iter().map(Spanned::get_ref) {
            earlier.push(signature(&table.types, &table.args, &earlier)?);
        }
        let mut operation = signature(&table.types, &table.args, &earlier)?;
        for text in &table.require {
            operation.requirements.push(operation.scope.read(text, file, Known::PerJob)?);
        }
        for (name, size) in &table.buckets {
            let dimensions = || operation.extent_slots().map(|slot| operation.scope.name(slot));
            let extent = dimensions().position(|known| known == name).ok_or_else(|| {
                let hint = suggest(name, dimensions());
                file.error(size.span(), format!("`buckets`: there is no dimension `{name}`{hint}"))
            })?;
            operation.buckets.push((extent, operation.scope.read(size, file, Known::PerJob)?));
        }
        if let Some(text) = &table.flops_per_element {
            operation.flops_per_element = operation.scope.read(text, file, Known::Early)?;
        }
        Ok(Self { earlier, ..operation })
    }

    /// Reads only an operation's types and arguments. If this is a later revision, `first` is the
    /// first.
    fn signature(
        name: &Spanned<String>,
        type_table: &TypesTable,
        args: &[ArgTable],
        first: Option<&Self>,
        structs: &Structs,
        file: &Document,
    ) -> Result<Self> {
        let fail = |message: String| file.error(name.span(), message);
        let ranks = args.iter().flat_map(|arg| &arg.shape).map(Vec::len);
        if ranks.chain([args.len(), type_table.len()]).any(|count| count > MAX_ENTRIES) {
            return Err(fail(format!(
                "`args`, `types` and a shape take {MAX_ENTRIES} entries each"
            )));
        }

        let samplers = samplers(args, file)?;
        let others = args.iter().filter(|arg| !is_sampler(arg));
        let (tensors, scalars): (Vec<_>, Vec<_>) = others.partition(|arg| arg.shape.is_some());
        let mut scope = Scope::default();
        let dimensions = dimensions(&tensors, &scalars);
        for name in &dimensions {
            scope.declare(name, Known::Early).map_err(fail)?;
        }
        for arg in &scalars {
            let known = if role(arg) == Role::Value { Known::PerJob } else { Known::Early };
            scope.declare(arg.name.get_ref(), known).map_err(|why| arg_error(arg, file, why))?;
        }
        let mut types = Vec::new();
        for (name, choices) in type_table {
            let fail = |message: String| file.error(choices.span(), message);
            if choices.get_ref().is_empty() {
                return Err(fail(format!("`{name}` needs at least one type")));
            }
            let slot = scope.declare(name, Known::Early).map_err(fail)?;
            types.push(TypeVariable { slot, choices: choices.get_ref().clone(), follows: None });
        }
        // Older kernels support only the default of a scalar that was added later. Kernels are
        // chosen by problem, so the problem gets a `has_NAME` that says whether the scalar is in
        // use.
        let is_added = |arg: &&&ArgTable| {
            role(arg) == Role::Value
                && first.is_some_and(|first| !first.has_argument(arg.name.get_ref()))
        };
        let added = Vec::from_iter(scalars.iter().filter(is_added).copied());
        for arg in tensors.iter().filter(|arg| arg.optional).chain(&added) {
            scope
                .declare(&format!("has_{}", arg.name), Known::Early)
                .map_err(|why| arg_error(arg, file, why))?;
        }
        let mut taken = with_built_ins(&scope).map_err(fail)?;
        for arg in tensors.iter().copied().chain(args.iter().filter(|arg| is_sampler(arg))) {
            taken
                .declare(arg.name.get_ref(), Known::Early)
                .map_err(|why| arg_error(arg, file, why))?;
        }

        let reader = Reader {
            scope: &scope,
            types: &types,
            tensors: &tensors,
            scalars: &scalars,
            added: &added,
            structs,
            file,
        };
        let scalars: Vec<_> =
            scalars.iter().map(|arg| reader.scalar(arg)).collect::<Result<_>>()?;
        let tensors: Vec<_> =
            tensors.iter().map(|arg| reader.tensor(arg)).collect::<Result<_>>()?;
        if !tensors.iter().any(|arg| arg.access.writes()) {
            return Err(fail("the operation writes no tensor".into()));
        }
        let fingerprint = identity::fingerprint(name.get_ref(), &scope, &tensors, &scalars);
        Ok(Self {
            name: name.to_string(),
            fingerprint: samplers.iter().fold(fingerprint, |all, (name, it)| all.and(name).and(it)),
            flops_per_element: scope.parse("1", file.place(name.span()), Known::Early)?,
            tensors,
            scalars,
            samplers,
            dimensions,
            types,
            scope,
            requirements: Vec::new(),
            buckets: Vec::new(),
            is_elementwise: false,
            is_group: false,
            earlier: Vec::new(),
        })
    }
}

impl Typed {
    /// Looks `name` up as a plain type, then among `variables` (each a name and a slot), then as a
    /// struct.
    pub(crate) fn read(
        name: &Spanned<String>,
        variables: &[(&str, usize)],
        structs: &Structs,
        file: &Document,
    ) -> Result<Self> {
        let text = name.get_ref().as_str();
        if let Some(dtype) = DType::named(text) {
            return Ok(Self::Fixed(Arc::new(dtype.into())));
        }
        if let Some(&(_, slot)) = variables.iter().find(|(variable, _)| *variable == text) {
            return Ok(Self::Variable(slot));
        }
        structs.get(text)?.map(Self::Fixed).ok_or_else(|| {
            let known =
                NAMED.iter().map(|&(name, _)| name).chain(variables.iter().map(|&(name, _)| name));
            let hint = suggest(text, known.chain(structs.names()));
            file.error(name.span(), format!("there is no type `{text}`{hint}"))
        })
    }
}

/// The dimensions: each name that is a whole axis of some shape. The outputs' come first, which
/// gives matmul its customary m, n, k.
fn dimensions(tensors: &[&ArgTable], scalars: &[&ArgTable]) -> Vec<String> {
    let outputs = tensors.iter().filter(|arg| arg.access.is_some_and(Access::writes));
    let entries = outputs.chain(tensors).flat_map(|arg| arg.shape.iter().flatten());
    let names = entries.map(|entry| entry.to_string().trim().trim_start_matches("..").to_owned());
    let is_scalar = |name: &String| scalars.iter().any(|arg| arg.name.get_ref() == name);
    Vec::from_iter(names.filter(|name| is_name(name) && !is_scalar(name)).collect::<IndexSet<_>>())
}

fn is_sampler(arg: &ArgTable) -> bool {
    arg.type_name.get_ref() == "sampler" && arg.shape.is_none()
}

fn samplers(args: &[ArgTable], file: &Document) -> Result<Vec<(String, Sampler)>> {
    let mut all = Vec::new();
    for arg in args {
        if is_sampler(arg) {
            let (filter, address) =
                (arg.filter.unwrap_or_default(), arg.address.unwrap_or_default());
            all.push((arg.name.to_string(), Sampler { filter, address }));
        } else if arg.filter.is_some() || arg.address.is_some() {
            return Err(arg_error(arg, file, "only a `sampler` has a `filter` or an `address`"));
        }
        if arg.format.is_some() && arg.shape.is_none() {
            return Err(arg_error(arg, file, "a texture needs a `shape`"));
        }
    }
    Ok(all)
}

fn role(scalar: &ArgTable) -> Role {
    scalar.role.unwrap_or(if is_integer(scalar) { Role::Mode } else { Role::Value })
}

fn is_integer(arg: &ArgTable) -> bool {
    DType::named(arg.type_name.get_ref()).is_some_and(|dtype| !dtype.is_float())
}

fn arg_error(arg: &ArgTable, file: &Document, message: impl std::fmt::Display) -> Error {
    file.error(arg.name.span(), format!("`{}`: {message}", arg.name))
}

/// Reads arguments, once every name is declared.
struct Reader<'a> {
    scope: &'a Scope,
    types: &'a [TypeVariable],
    tensors: &'a [&'a ArgTable],
    scalars: &'a [&'a ArgTable],
    /// The scalars that have a `has_NAME`.
    added: &'a [&'a ArgTable],
    structs: &'a Structs,
    file: &'a Document,
}

impl Reader<'_> {
    fn scalar(&self, arg: &ArgTable) -> Result<ScalarArg> {
        let fail = |message: &str| Err(arg_error(arg, self.file, message));
        let (typed, dtypes) = self.typed(arg)?;
        let is_struct = matches!(dtypes[0], DType::Struct(_));
        if arg.access.is_some() || arg.transposed_if.is_some() || arg.compare.is_some() || is_struct
        {
            return fail("a tensor needs a `shape`");
        }
        if arg.data.is_some() {
            return fail("only a tensor has `data`; give a scalar a `range`");
        }
        if arg.below.is_some() {
            return fail("only a tensor has `below`; bound a scalar with `require`");
        }
        if arg.broadcast {
            return fail("only a tensor can be `broadcast`");
        }
        if arg.optional {
            return fail("a scalar is optional when it has a `default`");
        }
        if role(arg) != Role::Value && !is_integer(arg) {
            return fail("only an integer or a `bool` can be a `mode` or a `size`");
        }
        let (default, default_formula) = match &arg.default {
            Some(text @ Value::Text(_)) => {
                (None, Some(self.formula(&Spanned::new(arg.name.span(), text.clone()))?))
            }
            constant => (constant.as_ref(), None),
        };
        let default = default.map(|value| match typed {
            Typed::Fixed(_) => value.cast(dtypes[0]),
            Typed::Variable(_) => value.cast(dtypes[0]).map(|_| value.clone()),
        });
        let default = default.transpose().map_err(|why| arg_error(arg, self.file, why))?;
        Ok(ScalarArg {
            name: arg.name.to_string(),
            default,
            default_formula,
            typed,
            role: role(arg),
            range: self.range(&arg.range)?,
            limits: self.limits(arg)?,
            presence: self.presence(arg, self.added.iter().any(|added| added.name == arg.name)),
        })
    }

    fn tensor(&self, arg: &ArgTable) -> Result<TensorArg> {
        let fail = |message: &str| arg_error(arg, self.file, message);
        let access = arg
            .access
            .ok_or_else(|| fail("a tensor needs `access`: `read`, `write` or `read_write`"))?;
        let (typed, dtypes) = self.typed(arg)?;
        if arg.default.is_some() || arg.role.is_some() {
            return Err(fail("only a scalar can have a `default` or a `role`"));
        }
        if arg.compare.is_some() && !access.writes() {
            return Err(fail("only an output has a `compare`"));
        }
        if arg.broadcast && access.writes() {
            return Err(fail("a tensor that is written cannot be `broadcast`"));
        }
        if arg.data.is_some() && !access.reads() {
            return Err(fail("only a tensor that is read has `data`"));
        }
        let are_indices = dtypes.iter().all(|it| [DType::I32, DType::U32, DType::I64].contains(it));
        if arg.below.is_some() && !(access.reads() && are_indices) {
            return Err(fail("only a tensor of `i32`, `u32` or `i64` that is read has `below`"));
        }
        if matches!((arg.data, dtypes[0]), (Some(Data::Sorted | Data::Distinct), DType::Struct(_)))
        {
            return Err(fail("structs cannot be `sorted` or `distinct`; use `data = \"real\"`"));
        }

        let shape = arg.shape.as_deref().unwrap_or_default();
        let folds = shape.first().is_some_and(|entry| entry.to_string().trim().starts_with(".."));
        let axis = |(position, entry): (usize, &Formula)| {
            let text = entry.to_string();
            let name = match text.trim().strip_prefix("..") {
                Some(folded) if position == 0 => folded,
                _ => text.trim(),
            };
            let is_scalar = self.scalars.iter().any(|scalar| scalar.name.get_ref() == name);
            match self.scope.slot(name) {
                Some(slot) if !is_scalar => Ok(Axis::Dimension(slot)),
                _ if text.contains("..") => {
                    Err(fail("`..` goes before a dimension's name, in the first axis"))
                }
                _ => self.formula(entry).map(Axis::Formula),
            }
        };
        let axes: Vec<Axis> = shape.iter().enumerate().map(axis).collect::<Result<_>>()?;

        let flag = |name: &String| {
            let is_flag = |scalar: &&ArgTable| {
                scalar.name.get_ref() == name
                    && scalar.type_name.get_ref() == "bool"
                    && role(scalar) == Role::Mode
            };
            match self.scope.slot(name) {
                Some(slot) if self.scalars.iter().any(is_flag) => {
                    if axes.len() < 2 + usize::from(folds) {
                        return Err(fail("`transposed_if` needs two axes to swap"));
                    }
                    Ok(slot)
                }
                _ => Err(fail(&format!("`transposed_if` names `{name}`, which is no `bool` mode"))),
            }
        };
        let format = arg.format.as_ref().map(|name| Format::read(name, &dtypes, shape, self.file));
        Ok(TensorArg {
            format: format.transpose()?,
            name: arg.name.to_string(),
            access,
            dtypes,
            typed,
            presence: self.presence(arg, arg.optional),
            transposed_if: arg.transposed_if.as_ref().map(flag).transpose()?,
            broadcasts: arg.broadcast,
            axes,
            folds,
            compare: arg
                .compare
                .as_ref()
                .map_or(Ok(Compare::default()), |table| self.compare(arg, table))?,
            range: self.range(&arg.range)?,
            limits: self.limits(arg)?,
            data: arg.data,
            below: arg.below.as_ref().map(|below| self.formula(below)).transpose()?,
        })
    }

    fn compare(&self, arg: &ArgTable, table: &CompareTable) -> Result<Compare> {
        let tolerance = table.tolerance.as_ref().and_then(|value| value.get_ref().as_f64());
        for (key, share) in [("tolerance", tolerance.unwrap_or(0.0)), ("outliers", table.outliers)]
        {
            if !(0.0..1.0).contains(&share) {
                return Err(arg_error(
                    arg,
                    self.file,
                    format!("`{key}` is {share}; it must be at least 0 and under 1"),
                ));
            }
        }
        let count = |entry: &Formula| {
            let is_named =
                |other: &&ArgTable| Value::from(other.name.get_ref().as_str()) == *entry.get_ref();
            match self.tensors.iter().position(is_named) {
                Some(at)
                    if self.tensors[at].access.is_some_and(Access::writes)
                        && is_integer(self.tensors[at])
                        && self.tensors[at].name != arg.name =>
                {
                    Ok(Count::Tensor(at))
                }
                Some(_) => Err(arg_error(
                    arg,
                    self.file,
                    "`count` names a tensor, so it must be another output, of integers",
                )),
                None => self.formula(entry).map(Count::Formula),
            }
        };
        Ok(Compare {
            tolerance: table.tolerance.as_ref().map(|entry| self.formula(entry)).transpose()?,
            scale: table.scale.as_ref().map(|entry| self.formula(entry)).transpose()?,
            min_scale: table.min_scale.as_ref().map(|entry| self.formula(entry)).transpose()?,
            count: table.count.as_ref().map(count).transpose()?,
            any_order: table.any_order,
            outliers: table.outliers,
        })
    }

    fn typed(&self, arg: &ArgTable) -> Result<(Typed, Vec<DType>)> {
        let variables =
            Vec::from_iter(self.types.iter().map(|t| (self.scope.name(t.slot), t.slot)));
        let typed = Typed::read(&arg.type_name, &variables, self.structs, self.file)?;
        let dtypes = match &typed {
            Typed::Fixed(layout) => vec![layout.dtype],
            Typed::Variable(slot) => self.types[slot - self.types[0].slot].choices.clone(),
        };
        Ok((typed, dtypes))
    }

    fn presence(&self, arg: &ArgTable, has_one: bool) -> Option<usize> {
        if has_one { self.scope.slot(&format!("has_{}", arg.name)) } else { None }
    }

    fn limits(&self, arg: &ArgTable) -> Result<Option<[Expression; 2]>> {
        Ok(self.range(&arg.limits)?.or(self.range(&arg.range)?))
    }

    fn range(&self, range: &Option<[Formula; 2]>) -> Result<Option<[Expression; 2]>> {
        range.as_ref().map(|[low, high]| Ok([self.formula(low)?, self.formula(high)?])).transpose()
    }

    fn formula(&self, entry: &Formula) -> Result<Expression> {
        self.scope.read(entry, self.file, Known::Early)
    }
}
