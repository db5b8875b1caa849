//! Two ways to instrument a shader's loops.
//!
//! A *guard* stops the loops at a limit, so that unexpected data cannot hang the device. Each
//! thread keeps one count of iterations for all of its loops. The shader gains a buffer of two
//! words: the limit, and the highest count that any thread has reported.
//!
//! A *watch* detects a driver that cuts loops short. Such a driver gives each thread a budget of
//! iterations, and once that is spent it silently ends every loop after one iteration. So each
//! thread finishes with a short probe loop, and sets an error flag if the probe ends early.

use naga::{AddressSpace, AtomicFunction, BinaryOperator, Block, Expression, Function};
use naga::{GlobalVariable, Handle, Literal, Module, ResourceBinding, Scalar, Span, Statement};
use naga::{StorageAccess, Type, TypeInner};

/// A thread checks the buffer only when its count is a power of two, or a multiple of this.
pub(super) const CHECK_PERIOD: u32 = 1024;

const NO_SPAN: Span = Span::UNDEFINED;

pub(super) const WRITABLE: AddressSpace =
    AddressSpace::Storage { access: StorageAccess::LOAD.union(StorageAccess::STORE) };

pub(super) fn has_loops(module: &Module) -> bool {
    let functions = module.functions.iter().map(|(_, function)| function);
    let mut all = functions.chain(module.entry_points.iter().map(|entry| &entry.function));
    all.any(|function| {
        let mut found = false;
        for_each_loop(&mut function.body.clone(), &mut |_| found = true);
        found
    })
}

pub(super) fn guard_loops(module: &mut Module, binding: u32) {
    let buffer = add_buffer(module, TypeInner::Atomic(Scalar::U32), binding);
    let count = add_variable(module, TypeInner::Scalar(Scalar::U32), AddressSpace::Private, None);
    let functions = module.functions.iter_mut().map(|(_, function)| function);
    for function in functions.chain(module.entry_points.iter_mut().map(|entry| &mut entry.function))
    {
        let mut body = std::mem::take(&mut function.body);
        for_each_loop(&mut body, &mut |body| {
            body.splice(0..0, limit_check(function, buffer, count))
        });
        function.body = body;
    }
}

/// Wraps the entry point in a new one, which calls it and then runs this probe:
///
/// ```text
/// while iterations < arrayLength(&flags) { iterations += 1; }
/// if iterations < arrayLength(&flags) { flags[0] = 1; }
/// ```
pub(super) fn watch_loops(module: &mut Module, binding: u32) {
    let flags = add_buffer(module, TypeInner::Scalar(Scalar::U32), binding);
    let iterations =
        add_variable(module, TypeInner::Scalar(Scalar::U32), AddressSpace::Private, None);
    let mut inner = std::mem::take(&mut module.entry_points[0].function);
    let mut outer = Function { arguments: inner.arguments.clone(), ..Function::default() };
    inner.arguments.iter_mut().for_each(|argument| argument.binding = None);

    let (mut body, mut loop_body, count) =
        (Block::new(), Block::new(), outer.arguments.len() as u32);
    let mut add = |block: &mut Block, expression| append(&mut outer, block, expression);
    let arguments =
        (0..count).map(|index| add(&mut body, Expression::FunctionArgument(index))).collect();
    let function = module.functions.append(inner, NO_SPAN);
    body.push(Statement::Call { function, arguments, result: None }, NO_SPAN);

    let one = add(&mut body, Expression::Literal(Literal::U32(1)));
    let [base, pointer] =
        [flags, iterations].map(|it| add(&mut body, Expression::GlobalVariable(it)));
    let wanted = add(&mut body, Expression::ArrayLength(base));
    let so_far = add(&mut loop_body, Expression::Load { pointer });
    let is_done = add(&mut loop_body, binary(BinaryOperator::GreaterEqual, so_far, wanted));
    loop_body.push(if_then(is_done, Statement::Break), NO_SPAN);
    let value = add(&mut loop_body, binary(BinaryOperator::Add, so_far, one));
    loop_body.push(Statement::Store { pointer, value }, NO_SPAN);
    body.push(
        Statement::Loop { body: loop_body, continuing: Block::new(), break_if: None },
        NO_SPAN,
    );

    let taken = add(&mut body, Expression::Load { pointer });
    let is_truncated = add(&mut body, binary(BinaryOperator::Less, taken, wanted));
    let pointer = add(&mut body, Expression::AccessIndex { base, index: 0 });
    body.push(if_then(is_truncated, Statement::Store { pointer, value: one }), NO_SPAN);
    body.push(Statement::Return { value: None }, NO_SPAN);
    module.entry_points[0].function = Function { body, ..outer };
}

fn for_each_loop(block: &mut Block, visit: &mut impl FnMut(&mut Block)) {
    for statement in block.iter_mut() {
        match statement {
            Statement::Block(inner) => for_each_loop(inner, visit),
            Statement::If { accept, reject, .. } => {
                [accept, reject].into_iter().for_each(|inner| for_each_loop(inner, visit))
            }
            Statement::Switch { cases, .. } => {
                cases.iter_mut().for_each(|case| for_each_loop(&mut case.body, visit))
            }
            Statement::Loop { body, continuing, .. } => {
                for_each_loop(continuing, visit);
                for_each_loop(body, visit);
                visit(body);
            }
            _ => {}
        }
    }
}

/// The check that starts each iteration. The count stops growing at the limit, so every later loop
/// ends at once too.
///
/// ```text
/// if count & (count - 1) & (CHECK_PERIOD - 1) == 0 {
///     if count > buffer[1] { atomicMax(&buffer[1], count); }
///     if count >= buffer[0] { break; }
/// }
/// count += 1;
/// ```
fn limit_check(
    function: &mut Function,
    buffer: Handle<GlobalVariable>,
    count: Handle<GlobalVariable>,
) -> Block {
    use BinaryOperator::{Add, And, Equal, Greater, GreaterEqual, Subtract};

    let mut add = |block: &mut Block, expression| append(function, block, expression);
    let (mut outer, mut inner) = (Block::new(), Block::new());
    let [zero, one, mask] = [0, 1, CHECK_PERIOD - 1]
        .map(|value| add(&mut outer, Expression::Literal(Literal::U32(value))));
    let [base, counter] = [buffer, count].map(|it| add(&mut outer, Expression::GlobalVariable(it)));
    let count = add(&mut outer, Expression::Load { pointer: counter });
    let below = add(&mut outer, binary(Subtract, count, one));
    let shared = add(&mut outer, binary(And, count, below));
    let low = add(&mut outer, binary(And, shared, mask));
    let is_due = add(&mut outer, binary(Equal, low, zero));

    let pointers = [0, 1].map(|index| add(&mut inner, Expression::AccessIndex { base, index }));
    let [limit, highest] = pointers.map(|pointer| add(&mut inner, Expression::Load { pointer }));
    let is_new = add(&mut inner, binary(Greater, count, highest));
    let is_at_limit = add(&mut inner, binary(GreaterEqual, count, limit));
    let fun = AtomicFunction::Max;
    let report = Statement::Atomic { pointer: pointers[1], fun, value: count, result: None };
    inner.push(if_then(is_new, report), NO_SPAN);
    inner.push(if_then(is_at_limit, Statement::Break), NO_SPAN);

    outer.push(if_then(is_due, Statement::Block(inner)), NO_SPAN);
    let value = add(&mut outer, binary(Add, count, one));
    outer.push(Statement::Store { pointer: counter, value }, NO_SPAN);
    outer
}

/// Adds an expression to a function, to be evaluated at the end of `block`.
fn append(
    function: &mut Function,
    block: &mut Block,
    expression: Expression,
) -> Handle<Expression> {
    let is_emitted = !expression.needs_pre_emit();
    let handle = function.expressions.append(expression, NO_SPAN);
    if is_emitted {
        block.push(Statement::Emit(naga::Range::new_from_bounds(handle, handle)), NO_SPAN);
    }
    handle
}

fn binary(op: BinaryOperator, left: Handle<Expression>, right: Handle<Expression>) -> Expression {
    Expression::Binary { op, left, right }
}

fn if_then(condition: Handle<Expression>, statement: Statement) -> Statement {
    Statement::If { condition, accept: Block::from_vec(vec![statement]), reject: Block::new() }
}

fn add_buffer(module: &mut Module, word: TypeInner, binding: u32) -> Handle<GlobalVariable> {
    let words = TypeInner::Array {
        base: add_type(module, word),
        size: naga::ArraySize::Dynamic,
        stride: 4,
    };
    add_variable(module, words, WRITABLE, Some(ResourceBinding { group: 0, binding }))
}

fn add_type(module: &mut Module, inner: TypeInner) -> Handle<Type> {
    module.types.insert(Type { name: None, inner }, NO_SPAN)
}

fn add_variable(
    module: &mut Module,
    ty: TypeInner,
    space: AddressSpace,
    binding: Option<ResourceBinding>,
) -> Handle<GlobalVariable> {
    let ty = add_type(module, ty);
    let memory_decorations = Default::default();
    let variable =
        GlobalVariable { name: None, space, binding, ty, init: None, memory_decorations };
    module.global_variables.append(variable, NO_SPAN)
}
