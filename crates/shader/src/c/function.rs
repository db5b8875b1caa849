//! One WGSL function as a C function, and the variables that hold its expressions.

use naga::proc::TypeResolution;
use naga::valid::FunctionInfo;
use naga::{Expression, Function, Handle, Module, Scalar, TypeInner};

use super::flow::Flow;
use super::memory::Pointer;
use super::program::Program;
use super::text::{Text, emit, join};
use super::types::Types;
use super::{Translated, constants, scalar, unsupported};
use crate::memory::Memory;

/// The comment before a generated function that WGSL must spell out, and for which a prelude may have a
/// faster macro of the same name. Any other function keeps its body, whatever its name.
const INTRINSIC: &str = "/* intrinsic */ fn kernelyard_";

pub(super) struct FunctionWriter<'a, 'b> {
    pub program: &'b Program<'a>,
    pub module: &'a Module,
    pub function: &'a Function,
    pub types: &'b mut Types<'a>,
    pub text: &'b mut Text,
    pub flow: Flow,
    info: &'a FunctionInfo,
    /// What each expression that is in scope stands for.
    evaluated: Vec<Option<Evaluated>>,
    /// The expressions in the order of their evaluation, so that a scope can forget its own.
    history: Vec<Handle<Expression>>,
    next_id: u32,
}

#[derive(Clone)]
pub(super) enum Evaluated {
    /// A variable or a literal.
    Value(String),
    Pointer(Pointer),
}

/// The scalars of a scalar, a vector or a matrix, in column-major order.
pub(super) struct Scalars {
    pub ty: Scalar,
    pub all: Vec<String>,
}

impl Scalars {
    /// A single scalar stands for every component.
    pub fn at(&self, index: usize) -> &str {
        &self.all[index % self.all.len()]
    }
}

/// Each function takes the module's variables as `g`. One that uses subgroups also takes `active`.
pub(super) fn write<'a>(
    name: &str,
    (function, info): (&'a Function, &'a FunctionInfo),
    program: &Program<'a>,
    types: &mut Types<'a>,
    text: &mut Text,
) -> Translated {
    let (module, uses_subgroups) = (program.module, program.uses_subgroups(&function.body));
    let mut parameters = vec!["const Globals* g".to_owned()];
    if uses_subgroups {
        parameters.push("u32 active".into());
    }
    for (at, argument) in function.arguments.iter().enumerate() {
        parameters.push(format!("{} a{at}", types.name(argument.ty)?));
    }
    let result = function.result.as_ref().map(|result| result.ty);
    let returns = result.map_or(Ok("void".into()), |ty| types.name(ty))?;
    emit!(text, "FUNCTION {returns} {name}({}) {{", join(parameters, ", "));
    if let Some(own) = &function.name
        && let Some(rest) = own.strip_prefix("kernelyard_")
        && program.source.contains(&format!("{INTRINSIC}{rest}("))
    {
        let arguments = join((0..function.arguments.len()).map(|at| format!("a{at}")), ", ");
        emit!(text, "#ifdef {own}");
        emit!(text, "return {own}({arguments});");
        emit!(text, "#endif");
    }
    if let Some(ty) = result {
        emit!(text, "{returns} result = {};", constants::zero(&module.types[ty].inner));
    }
    let mut writer = FunctionWriter {
        flow: Flow::new(uses_subgroups, text),
        evaluated: vec![None; function.expressions.len()],
        history: Vec::new(),
        next_id: 0,
        program,
        module,
        function,
        info,
        types,
        text,
    };
    writer.declare_variables()?;
    writer.block(&function.body)?;
    emit!(writer.text, "{}", writer.return_statement());
    emit!(text, "}}");
    Ok(())
}

impl<'a> FunctionWriter<'a, '_> {
    fn declare_variables(&mut self) -> Translated {
        for (handle, expression) in self.function.expressions.iter() {
            if expression.needs_pre_emit() {
                self.evaluate(handle)?;
            }
        }
        for (handle, variable) in self.function.local_variables.iter() {
            let initial = match variable.init {
                Some(init) => self.evaluate_constant(init).and_then(|()| self.value(init))?,
                None => constants::zero(&self.module.types[variable.ty].inner).into(),
            };
            emit!(self.text, "{} v{} = {initial};", self.types.name(variable.ty)?, handle.index());
        }
        Ok(())
    }

    /// A variable's initial value is needed before any statement has evaluated it.
    fn evaluate_constant(&mut self, handle: Handle<Expression>) -> Translated {
        if self.is_evaluated(handle) {
            return Ok(());
        }
        match self.function.expressions[handle] {
            Expression::Compose { ref components, .. } => {
                components.iter().try_for_each(|&part| self.evaluate_constant(part))?;
            }
            Expression::Splat { value, .. } => self.evaluate_constant(value)?,
            _ => {}
        }
        self.evaluate(handle)
    }

    pub fn is_evaluated(&self, handle: Handle<Expression>) -> bool {
        self.evaluated[handle.index()].is_some()
    }

    pub fn record(&mut self, handle: Handle<Expression>, evaluated: Evaluated) {
        self.evaluated[handle.index()] = Some(evaluated);
        self.history.push(handle);
    }

    /// Writes a C block. The expressions that it evaluates go out of scope with it.
    pub fn scoped(
        &mut self,
        opening: &str,
        body: impl FnOnce(&mut Self) -> Translated,
    ) -> Translated {
        let start = self.history.len();
        emit!(self.text, "{opening}{{");
        body(self)?;
        emit!(self.text, "}}");
        self.history.drain(start..).for_each(|handle| self.evaluated[handle.index()] = None);
        Ok(())
    }

    pub fn lookup(&self, handle: Handle<Expression>) -> Translated<Evaluated> {
        // WGSL forbids this, but naga does not check.
        let skipped = "a `continue` that skips a declaration which `continuing` uses";
        self.evaluated[handle.index()].clone().map_or_else(|| unsupported(skipped), Ok)
    }

    pub fn value(&self, handle: Handle<Expression>) -> Translated<String> {
        Ok(match self.lookup(handle)? {
            Evaluated::Value(value) => value,
            Evaluated::Pointer(pointer) => format!("&{}", pointer.place),
        })
    }

    pub fn resolution(&self, handle: Handle<Expression>) -> &'a TypeResolution {
        &self.info[handle].ty
    }

    pub fn ty(&self, handle: Handle<Expression>) -> &'a TypeInner {
        self.resolution(handle).inner_with(&self.module.types)
    }

    pub fn scalar_type(&self, handle: Handle<Expression>) -> Translated<Scalar> {
        match *self.ty(handle) {
            TypeInner::CooperativeMatrix { scalar, .. } => Ok(scalar),
            ref ty => ty.scalar().map_or_else(|| unsupported("arithmetic on a composite"), Ok),
        }
    }

    /// A value's scalars, as they are stored.
    pub fn stored(&self, handle: Handle<Expression>) -> Translated<Scalars> {
        let components =
            |vector: String, count| (0..count).map(move |at| format!("{vector}.c[{at}]"));
        let (value, ty) = (self.value(handle)?, self.ty(handle));
        let all = match *ty {
            TypeInner::Vector { size, .. } => components(value, size as u32).collect(),
            TypeInner::CooperativeMatrix { .. } => components(value, 8).collect(),
            TypeInner::Matrix { columns, rows, .. } => (0..columns as u32)
                .map(|column| self.types.element(ty, &value, &column.to_string()))
                .flat_map(|column| components(column, rows as u32))
                .collect(),
            _ => vec![value],
        };
        Ok(Scalars { ty: self.scalar_type(handle)?, all })
    }

    /// A value's scalars, ready for arithmetic.
    pub fn operand(&self, handle: Handle<Expression>) -> Translated<Scalars> {
        let Scalars { ty, all } = self.stored(handle)?;
        Ok(Scalars { ty, all: all.iter().map(|x| scalar::widen(ty, x)).collect() })
    }

    /// Declares the variable of an expression, and returns its name.
    pub fn define(&mut self, handle: Handle<Expression>, initializer: &str) -> Translated<String> {
        let max = Memory::MAX_PRIVATE_BYTES;
        if self.ty(handle).try_size(self.module.to_ctx()).is_none_or(|size| size > max) {
            return unsupported(format!("a value of over {max} bytes"));
        }
        let (ty, name) =
            (self.types.resolved_name(self.resolution(handle))?, format!("e{}", handle.index()));
        emit!(self.text, "{ty} {name} = {initializer};");
        self.record(handle, Evaluated::Value(name.clone()));
        Ok(name)
    }

    /// Defines an expression by its scalars as they are stored.
    pub fn define_stored(&mut self, handle: Handle<Expression>, scalars: &[String]) -> Translated {
        let initializer = self.types.initializer_from_scalars(self.ty(handle), scalars);
        self.define(handle, &initializer).map(drop)
    }

    /// Defines an expression by the results of arithmetic.
    pub fn define_computed(
        &mut self,
        handle: Handle<Expression>,
        scalars: &[String],
    ) -> Translated {
        let ty = self.scalar_type(handle)?;
        self.define_stored(handle, &Vec::from_iter(scalars.iter().map(|x| scalar::narrow(ty, x))))
    }

    /// Holds an intermediate result in a new variable.
    pub fn temporary(&mut self, ty: Scalar, value: &str) -> String {
        let name = format!("s{}", self.new_id());
        emit!(self.text, "{} {name} = {value};", scalar::name(scalar::computed(ty)));
        name
    }

    pub fn new_id(&mut self) -> u32 {
        self.next_id += 1;
        self.next_id
    }

    pub fn return_statement(&self) -> &'static str {
        if self.function.result.is_some() { "return result;" } else { "return;" }
    }
}
