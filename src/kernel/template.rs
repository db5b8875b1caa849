//! A template: one implementation, with its parameters still open.

use std::fmt;
use std::sync::Arc;

use toml::Spanned;

use super::expression::{Expression, Scope};
use super::function::Function;
use super::operation::check_names;
use super::schema::{Formula, KernelTable};
use super::{ComputeKernel, DeviceInfo, Fingerprint, Limits, Operation, Point, Problem, Space};
use super::{Target, Value};
use crate::document::Document;
use crate::error::{Error, Result, suggest};

/// The code of a kernel.
#[derive(Clone)]
pub(super) enum Code {
    Shader(Document),
    Function { version: String, function: Function },
}

/// A value computed from the dimensions and parameters.
struct Derived {
    name: String,
    expression: Expression,
    /// Whether the shader names it. Only then does each value need a compile of its own.
    in_source: bool,
}

/// An implementation's source, its parameters, its constraints and its launch size.
pub struct KernelTemplate {
    name: String,
    pub(super) operation: Arc<Operation>,
    pub(super) code: Code,
    pub(crate) space: Space,
    derived: Vec<Derived>,
    conditions: Vec<Expression>,
    workgroups: Vec<Expression>,
    pub(crate) fingerprint: Fingerprint,
}

impl KernelTemplate {
    /// Its name, which is unique within its operation.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The devices that it is written for.
    pub fn target(&self) -> Target {
        match self.code {
            Code::Shader(_) => Target::Gpu,
            Code::Function { .. } => Target::Cpu,
        }
    }

    /// A shader's source as it was written. A CPU kernel has none.
    pub fn source(&self) -> Option<&str> {
        match &self.code {
            Code::Shader(source) => Some(&source.text),
            Code::Function { .. } => None,
        }
    }

    /// Each tuned parameter with its values, of which the first is its default.
    pub fn parameters(&self) -> impl Iterator<Item = (&str, Vec<Value>)> {
        let listed = |values: &[i64]| values.iter().copied().map(Value::Int).collect();
        self.space.parameters().map(move |(name, values)| (name, listed(values)))
    }

    /// Fills in the template for a problem on a device. Parameters left out take their defaults.
    ///
    /// Fails if a constraint does not hold, and says which.
    pub fn instantiate(
        self: &Arc<Self>,
        problem: &Problem,
        device: &DeviceInfo,
        parameters: &[(&str, Value)],
    ) -> Result<ComputeKernel> {
        if !Arc::ptr_eq(problem.operation(), &self.operation) || device.target != self.target() {
            return Err(Error::call(format!(
                "{self} is no kernel for {problem} on {}",
                device.name
            )));
        }
        let mut point = Point::DEFAULT;
        for (name, value) in parameters {
            let moved = value.as_i64().and_then(|value| self.space.with(point, name, value));
            point = moved.ok_or_else(|| {
                match self.space.parameters().find(|(key, _)| key == name) {
                    Some((_, values)) => {
                        Error::call(format!("{self}: `{name}` is one of {values:?}, not {value}"))
                    }
                    None => {
                        let hint = suggest(name, self.space.parameters().map(|(name, _)| name));
                        Error::call(format!("{self} has no parameter `{name}`{hint}"))
                    }
                }
            })?;
        }
        self.at(point, problem, &device.limits)
    }

    pub(crate) fn at(
        self: &Arc<Self>,
        point: Point,
        problem: &Problem,
        limits: &Limits,
    ) -> Result<ComputeKernel> {
        for arg in self.operation.tensors() {
            let (bytes, most) = (problem.bytes_of(arg) as u64, limits.max_tensor_bytes);
            if bytes > most {
                let name = &arg.name;
                return Err(Error::call(format!(
                    "`{name}` has {bytes} bytes, and the device takes {most} in a tensor"
                )));
            }
        }
        let (scope, constants) = self.evaluate(point, problem, limits)?;
        for condition in &self.conditions {
            if condition.evaluate(&scope)? == 0 {
                return Err(condition.error(&scope, "does not hold"));
            }
        }
        let mut workgroups = [1; 3];
        for (count, expression) in workgroups.iter_mut().zip(&self.workgroups) {
            let (value, most) = (expression.evaluate(&scope)?, limits.max_workgroups);
            *count = u32::try_from(value).ok().filter(|&count| count <= most).ok_or_else(|| {
                let advice = if value < 0 { "" } else { " (spread them over a second axis)" };
                let complaint =
                    format!("is {value} workgroups, and an axis takes 0 to {most}{advice},");
                expression.error(&scope, &complaint)
            })?;
        }
        Ok(ComputeKernel::new(self.clone(), problem.clone(), point, constants, workgroups))
    }

    /// Every name that an expression can use, and the values of those that the code can use.
    fn evaluate(
        &self,
        point: Point,
        problem: &Problem,
        limits: &Limits,
    ) -> Result<(Scope, Vec<i64>)> {
        let mut values: Vec<_> = problem.values().chain(self.space.values(point)).collect();
        values.extend(limits.named());
        let mut constants: Vec<i64> = self.space.values(point).map(|(_, value)| value).collect();
        for derived in &self.derived {
            let value = derived.expression.evaluate(&Scope::new(values.iter().copied()))?;
            values.push((&derived.name, value));
            constants.extend(derived.in_source.then_some(value));
        }
        Ok((Scope::new(values), constants))
    }

    /// The names that the code can use: tuned parameters, then derived ones.
    pub(super) fn constant_names(&self) -> impl Iterator<Item = &str> {
        let derived = self.derived.iter().filter(|derived| derived.in_source);
        self.space.parameters().map(|(name, _)| name).chain(derived.map(|d| d.name.as_str()))
    }

    pub(super) fn parse(
        table: &KernelTable,
        code: Code,
        operation: &Arc<Operation>,
        file: &Document,
    ) -> Result<Arc<Self>> {
        let fail =
            |message: String| file.error(table.name.span(), format!("`{}`: {message}", table.name));
        let space = Space::new(&table.tune).map_err(fail)?;
        let parameters = table.tune.keys().chain(table.derive.keys()).map(String::as_str);
        check_names(operation.keys().chain(parameters)).map_err(fail)?;
        let text = match (&code, table.workgroups.len()) {
            (Code::Shader(source), 1..=3) => &source.text,
            (Code::Function { version, .. }, 0) => version,
            (Code::Shader(_), _) => {
                return Err(fail("a shader needs one to three `workgroups`".into()));
            }
            _ => return Err(fail("a `function` takes no `workgroups`".into())),
        };

        let mut known: Vec<&str> =
            operation.keys().chain(table.tune.keys().map(String::as_str)).collect();
        known.extend(Limits::NONE.named().map(|(name, _)| name));
        let parse = |formula: &Spanned<Formula>, known: &[&str]| {
            Expression::parse(&formula.to_string(), file.place(formula.span()), known)
        };
        let mut derived = Vec::new();
        for (name, formula) in &table.derive {
            let mut words = text.split(|c: char| !c.is_alphanumeric() && c != '_');
            let in_source = matches!(code, Code::Function { .. }) || words.any(|word| word == name);
            derived.push(Derived {
                name: name.clone(),
                expression: parse(formula, &known)?,
                in_source,
            });
            known.push(name);
        }
        let parse_all = |list: &[Spanned<Formula>]| -> Result<Vec<Expression>> {
            list.iter().map(|formula| parse(formula, &known)).collect()
        };
        let (conditions, workgroups) = (parse_all(&table.when)?, parse_all(&table.workgroups)?);

        let name = table.name.to_string();
        let formulas = derived.iter().map(|derived| &derived.expression).chain(&workgroups);
        let formulas: Vec<&str> = formulas.map(|expression| expression.text.as_str()).collect();
        let names: Vec<&String> = table.tune.keys().chain(table.derive.keys()).collect();
        let fingerprint =
            operation.fingerprint.and(&format!("{name:?}{names:?}{formulas:?}{text}"));
        let operation = operation.clone();
        let template =
            Self { name, operation, code, space, derived, conditions, workgroups, fingerprint };
        let template = Arc::new(template);
        template.check_shader()?;
        Ok(template)
    }

    /// Reads the default variant, so that a mistake shows at registration and not in a job.
    fn check_shader(self: &Arc<Self>) -> Result<()> {
        let problem = Problem::example(&self.operation);
        // A formula may rightly fail at a shape that its kernel is not meant for.
        if let (Target::Gpu, Ok((_, constants))) =
            (self.target(), self.evaluate(Point::DEFAULT, &problem, &Limits::NONE))
        {
            ComputeKernel::new(self.clone(), problem, Point::DEFAULT, constants, [1; 3])
                .shader()?;
        }
        Ok(())
    }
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
