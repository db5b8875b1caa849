//! Formulas as typed expressions: a list of steps, each of which fills a register of its own.

use naga::valid::ModuleInfo;
use naga::{Block, Expression, Function, Handle, Literal, Module, Span, Statement};

use super::lanes::{self, Kind, Operator};
use crate::kernel::Target;
use crate::kernel::shader::{Fault, read_wgsl};

/// The functions that are written as formulas.
const LIBRARY: &str = include_str!("functions.wgsl");

#[derive(Default)]
pub(super) struct Program {
    /// The name and the type of each input, in the signature's order.
    pub arguments: Vec<(String, Kind)>,
    pub steps: Vec<Step>,
    /// The type of each register.
    pub kinds: Vec<Kind>,
    /// The register of each output.
    pub results: Vec<usize>,
}

pub(super) enum Step {
    /// The tensor or the scalar of this name.
    Argument(String),
    /// The bits of a number. One of 32 bits is in the low half.
    Constant(u64),
    /// Its operands are earlier registers. It reads as many as it needs.
    Apply(Operator, [usize; 3]),
}

impl Program {
    /// `text` has one function, `formulas_`, which takes numbers and returns a struct of them.
    pub fn compile(text: &str, target: Target) -> Result<Self, Fault> {
        // Most formulas call none of the library, and parsing it would slow every start.
        let mut names =
            LIBRARY.split("\nfn ").skip(1).filter_map(|rest| Some(rest.split_once('(')?.0));
        let library = if names.any(|name| text.contains(name)) { LIBRARY } else { "" };
        let (module, info) = read_wgsl(&[text, library].concat())?;
        let (handle, function) = (module.functions.iter())
            .find(|(_, function)| function.name.as_deref() == Some("formulas_"))
            .ok_or(unsupported(Span::UNDEFINED))?;

        let (mut program, mut arguments) = (Self::default(), Vec::new());
        for argument in &function.arguments {
            let kind = module.types[argument.ty].inner.scalar().and_then(Kind::of);
            let (name, kind) =
                argument.name.clone().zip(kind).ok_or(unsupported(Span::UNDEFINED))?;
            arguments.push(program.push(Step::Argument(name.clone()), kind));
            program.arguments.push((name, kind));
        }
        program.results = program.inline(&module, &info, handle, &arguments, target)?;
        Ok(program.without_unused_steps())
    }

    /// Adds a function's steps, given the registers of its arguments. Returns those of its results.
    fn inline(
        &mut self,
        module: &Module,
        info: &ModuleInfo,
        handle: Handle<Function>,
        arguments: &[usize],
        target: Target,
    ) -> Result<Vec<usize>, Fault> {
        let (function, mut calls) = (&module.functions[handle], Vec::new());
        let returned = returned(&function.body, &mut calls).map_err(unsupported)?;
        // The register of each expression so far.
        let mut registers: Vec<usize> = Vec::new();
        for (own, expression) in function.expressions.iter() {
            let refusal = || unsupported(function.expressions.get_span(own));
            let register = |operand: &Handle<Expression>| registers[operand.index()];
            if let Expression::Compose { components, .. } = expression
                && own == returned
            {
                return Ok(components.iter().map(register).collect());
            }
            let ty = info[handle][own].ty.inner_with(&module.types);
            let &naga::TypeInner::Scalar(scalar) = ty else { return Err(refusal()) };
            let kind = Kind::of(scalar).ok_or_else(refusal)?;
            let next = match *expression {
                Expression::FunctionArgument(at) => arguments[at as usize],
                Expression::CallResult(callee) => {
                    let (_, given) = calls.iter().find(|call| call.0 == own).ok_or_else(refusal)?;
                    let given = Vec::from_iter(given.iter().map(register));
                    match (target, module.functions[callee].name.as_deref()) {
                        (Target::Cpu, Some("erfc")) => {
                            self.push(Step::Apply(Operator::Erfc, [given[0]; 3]), kind)
                        }
                        (Target::Gpu, Some("as_bf16_")) => {
                            self.push(Step::Apply(Operator::AsBf16, [given[0]; 3]), kind)
                        }
                        _ => self.inline(module, info, callee, &given, target)?[0],
                    }
                }
                _ => {
                    let step = self.step(expression, kind, |operand| register(&operand));
                    self.push(step.ok_or_else(refusal)?, kind)
                }
            };
            registers.push(next);
        }
        Ok(vec![registers[returned.index()]])
    }

    /// The step for an expression of this kind, if a formula may have it.
    fn step(
        &self,
        expression: &Expression,
        kind: Kind,
        register: impl Fn(Handle<Expression>) -> usize,
    ) -> Option<Step> {
        let of = |operand| self.kinds[register(operand)];
        let (operator, operands) = match *expression {
            Expression::Literal(literal) => {
                return Some(Step::Constant(match literal {
                    Literal::F32(number) => number.to_bits().into(),
                    Literal::I32(number) => (number as u32).into(),
                    Literal::U32(number) => number.into(),
                    Literal::I64(number) => number as u64,
                    Literal::Bool(flag) => flag.into(),
                    _ => return None,
                }));
            }
            Expression::Unary { op, expr } => (Operator::Unary(op, kind), [expr; 3]),
            Expression::Binary { op, left, right } => {
                (Operator::Binary(op, of(left)), [left, right, right])
            }
            Expression::Math { fun, arg, arg1, arg2, .. } => {
                (Operator::Math(fun, of(arg)), [arg, arg1.unwrap_or(arg), arg2.unwrap_or(arg)])
            }
            Expression::Select { condition, accept, reject } => {
                (Operator::Select(kind), [condition, accept, reject])
            }
            Expression::As { expr, .. } => (Operator::Convert(of(expr), kind), [expr; 3]),
            Expression::Bitcast { expr, .. } if of(expr) == kind => {
                (Operator::Convert(kind, kind), [expr; 3])
            }
            Expression::Bitcast { expr, .. } => (Operator::Bitcast(kind), [expr; 3]),
            _ => return None,
        };
        lanes::apply(operator, [&[]; 3], &mut [])
            .then(|| Step::Apply(operator, operands.map(&register)))
    }

    /// Adds a step, and returns the register of its value. A choice that depends only on constants
    /// is made here, so that a formula pays nothing for a case that its types rule out.
    fn push(&mut self, mut step: Step, kind: Kind) -> usize {
        if let Step::Apply(operator, operands) = step {
            let constant = |at: usize| match self.steps[at] {
                Step::Constant(bits) => Some([bits as u32, (bits >> 32) as u32]),
                _ => None,
            };
            match (operator, operands.map(constant)) {
                (Operator::Convert(from, to), _) if from == to => return operands[0],
                (Operator::Select(_), [Some([flag, _]), ..]) => {
                    return operands[if flag == 0 { 2 } else { 1 }];
                }
                (_, [Some(a), Some(b), Some(c)]) if kind == Kind::Bool => {
                    let mut flag = [0];
                    lanes::apply(operator, [&a, &b, &c], &mut flag);
                    step = Step::Constant(flag[0].into());
                }
                _ => {}
            }
        }
        self.steps.push(step);
        self.kinds.push(kind);
        self.steps.len() - 1
    }

    fn without_unused_steps(self) -> Self {
        let mut is_used = vec![false; self.steps.len()];
        self.results.iter().for_each(|&result| is_used[result] = true);
        for (register, step) in self.steps.iter().enumerate().rev() {
            if let (true, Step::Apply(_, operands)) = (is_used[register], step) {
                operands.iter().for_each(|&operand| is_used[operand] = true);
            }
        }
        let (mut kept, mut moved) =
            (Self { arguments: self.arguments, ..Self::default() }, Vec::new());
        for ((mut step, kind), is_used) in self.steps.into_iter().zip(self.kinds).zip(is_used) {
            moved.push(kept.steps.len());
            if is_used {
                if let Step::Apply(_, operands) = &mut step {
                    *operands = operands.map(|operand| moved[operand]);
                }
                kept.steps.push(step);
                kept.kinds.push(kind);
            }
        }
        Self { results: self.results.iter().map(|&result| moved[result]).collect(), ..kept }
    }
}

fn unsupported(span: Span) -> Fault {
    let rule = "a formula takes numbers, arithmetic, comparisons, shifts, `&`, `|`, `^`, `~`, `!`, `select` and";
    (span, format!("{rule} {}", lanes::FUNCTIONS))
}

/// The result of a call, and its arguments.
type Call<'a> = (Handle<Expression>, &'a [Handle<Expression>]);

/// What a body of nothing but `let` returns, or where it has anything else. Its calls are added to
/// `calls`.
fn returned<'a>(block: &'a Block, calls: &mut Vec<Call<'a>>) -> Result<Handle<Expression>, Span> {
    for (statement, &span) in block.span_iter() {
        match *statement {
            Statement::Emit(_) => {}
            Statement::Call { ref arguments, result: Some(result), .. } => {
                calls.push((result, arguments))
            }
            Statement::Block(ref inner) => return returned(inner, calls),
            Statement::Return { value: Some(value) } => return Ok(value),
            _ => return Err(span),
        }
    }
    Err(Span::UNDEFINED)
}
