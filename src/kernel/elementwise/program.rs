//! Formulas as typed expressions: a list of steps, each of which fills a register of its own.

use naga::{Block, Expression, Handle, Literal, ScalarKind, Span, Statement};

use super::lanes::{self, Operator};
use crate::kernel::shader::{Fault, read_wgsl};

pub(super) struct Program {
    /// The name and the type of each input, in the signature's order.
    pub arguments: Vec<(String, ScalarKind)>,
    pub steps: Vec<Step>,
    /// The type of each register.
    pub kinds: Vec<ScalarKind>,
    /// The register of each output.
    pub results: Vec<usize>,
}

pub(super) enum Step {
    /// The tensor or the scalar of this name.
    Argument(String),
    Constant(u32),
    /// Its operands are earlier registers. It reads as many as it needs.
    Apply(Operator, [usize; 3]),
}

impl Program {
    /// `text` has one function, which takes numbers and returns a struct of them.
    pub fn compile(text: &str) -> Result<Self, Fault> {
        let (module, info) = read_wgsl(text)?;
        let unsupported = |span| {
            let rule =
                "a formula takes numbers, arithmetic, comparisons, `&`, `|`, `!`, `select` and";
            (span, format!("{rule} {}", lanes::FUNCTIONS))
        };
        let (handle, function) =
            module.functions.iter().next().ok_or(unsupported(Span::UNDEFINED))?;
        let kind = |operand: Handle<Expression>| {
            info[handle][operand].ty.inner_with(&module.types).scalar_kind()
        };
        let returned = returned(&function.body).map_err(unsupported)?;

        let declare = |argument: &naga::FunctionArgument| {
            Some((argument.name.clone()?, module.types[argument.ty].inner.scalar_kind()?))
        };
        let arguments: Option<_> = function.arguments.iter().map(declare).collect();
        let arguments = arguments.ok_or(unsupported(Span::UNDEFINED))?;

        let (steps, kinds, results) = Default::default();
        let mut program = Self { arguments, steps, kinds, results };
        for (own, expression) in function.expressions.iter() {
            let apply = |operator: Option<Operator>, operands: [Handle<Expression>; 3]| {
                Some(Step::Apply(
                    operator.filter(|&operator| lanes::apply(operator, [&[]; 3], &mut []))?,
                    operands.map(|operand| operand.index()),
                ))
            };
            let step = match *expression {
                Expression::Compose { ref components, .. } if own == returned => {
                    program.results.extend(components.iter().map(|result| result.index()));
                    Some(Step::Constant(0))
                }
                Expression::FunctionArgument(at) => {
                    Some(Step::Argument(program.arguments[at as usize].0.clone()))
                }
                Expression::Literal(Literal::F32(number)) => Some(Step::Constant(number.to_bits())),
                Expression::Literal(Literal::I32(number)) => Some(Step::Constant(number as u32)),
                Expression::Literal(Literal::U32(number)) => Some(Step::Constant(number)),
                Expression::Literal(Literal::Bool(flag)) => Some(Step::Constant(flag.into())),
                Expression::Unary { op, expr } => {
                    apply(kind(expr).map(|kind| Operator::Unary(op, kind)), [expr; 3])
                }
                Expression::Binary { op, left, right } => {
                    apply(kind(left).map(|kind| Operator::Binary(op, kind)), [left, right, right])
                }
                Expression::Math { fun, arg, arg1, arg2, .. } => apply(
                    kind(arg).map(|kind| Operator::Math(fun, kind)),
                    [arg, arg1.unwrap_or(arg), arg2.unwrap_or(arg)],
                ),
                Expression::Select { condition, accept, reject } => {
                    apply(Some(Operator::Select), [condition, accept, reject])
                }
                Expression::As { expr, target } => {
                    apply(kind(expr).map(|from| Operator::Convert(from, target.kind)), [expr; 3])
                }
                _ => None,
            };
            program
                .steps
                .push(step.ok_or_else(|| unsupported(function.expressions.get_span(own)))?);
            program.kinds.push(kind(own).unwrap_or(ScalarKind::Uint));
        }
        Ok(program)
    }
}

/// What a body of nothing but `let` returns, or where it has anything else.
fn returned(block: &Block) -> Result<Handle<Expression>, Span> {
    match block.span_iter().find(|(statement, _)| !matches!(statement, Statement::Emit(_))) {
        Some((Statement::Block(inner), _)) => returned(inner),
        Some((&Statement::Return { value: Some(value) }, _)) => Ok(value),
        other => Err(other.map_or(Span::UNDEFINED, |(_, &span)| span)),
    }
}
