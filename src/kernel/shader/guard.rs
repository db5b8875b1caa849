//! Two additions to a shader with loops.
//!
//! A *guard* counts them and ends them at a limit, so that data which a shader was not written for
//! cannot hang its device. The shader gains a buffer of two words: the limit, and the most
//! iterations that any thread has been seen to reach. A thread counts all its loops together.
//!
//! A *watch* is for a driver that gives each thread so many iterations, and then ends every loop
//! after one. Each thread ends with a short loop of ours, and raises the alarm if that is cut short.

use naga::{AddressSpace, AtomicFunction, BinaryOperator, Block, Expression, Function};
use naga::{GlobalVariable, Handle, Literal, Module, ResourceBinding, Scalar, Span, Statement};
use naga::{StorageAccess, Type, TypeInner};

use super::{Binding, Code, Extent, Resource, Shader};

/// A thread looks at the buffer when its count is a power of two, or a multiple of this.
pub(super) const PERIOD: u32 = 1024;

const NOWHERE: Span = Span::UNDEFINED;

const WRITABLE: AddressSpace =
    AddressSpace::Storage { access: StorageAccess::LOAD.union(StorageAccess::STORE) };

impl Shader {
    pub fn has_loops(&self) -> bool {
        let module = match &self.code {
            Code::Naga(module, _) => module,
            Code::Spirv(code) => return code.has_loops(),
        };
        let functions = module.functions.iter().map(|(_, function)| function);
        let mut all = functions.chain(module.entry_points.iter().map(|entry| &entry.function));
        all.any(|function| {
            let mut found = false;
            for_each_loop(&mut function.body.clone(), &mut |_| found = true);
            found
        })
    }

    /// The new buffer is bound at `position`, and those from there on move up by one.
    pub(in crate::kernel) fn guard_loops(&mut self, position: usize) {
        for binding in &mut self.bindings {
            if let Resource::Buffer { position: other, .. } = &mut binding.resource {
                *other += usize::from(*other >= position);
            }
        }
        let binding =
            self.add_binding(Resource::Buffer { position, extent: Extent { fixed: 0, stride: 4 } });
        match &mut self.code {
            Code::Naga(module, _) => guard(module, binding),
            Code::Spirv(code) => code.guard_loops(binding),
        }
    }

    pub fn watch_loops(&mut self) {
        let binding = self.add_binding(Resource::Alarm);
        match &mut self.code {
            Code::Naga(module, _) => watch(module, binding),
            Code::Spirv(code) => code.watch_loops(binding),
        }
    }

    fn add_binding(&mut self, resource: Resource) -> u32 {
        self.bindings.push(Binding { resource, space: WRITABLE });
        self.bindings.len() as u32 - 1
    }
}

fn guard(module: &mut Module, binding: u32) {
    let buffer = add_buffer(module, TypeInner::Atomic(Scalar::U32), binding);
    let count = add_variable(module, TypeInner::Scalar(Scalar::U32), AddressSpace::Private, None);
    let functions = module.functions.iter_mut().map(|(_, function)| function);
    for function in functions.chain(module.entry_points.iter_mut().map(|entry| &mut entry.function))
    {
        let mut body = std::mem::take(&mut function.body);
        for_each_loop(&mut body, &mut |body| body.splice(0..0, check(function, buffer, count)));
        function.body = body;
    }
}

/// The entry point becomes a function, which a new one calls before this:
///
/// ```text
/// while turns < arrayLength(&alarm) { turns += 1; }
/// if turns < arrayLength(&alarm) { alarm[0] = 1; }
/// ```
fn watch(module: &mut Module, binding: u32) {
    let alarm = add_buffer(module, TypeInner::Scalar(Scalar::U32), binding);
    let turns = add_variable(module, TypeInner::Scalar(Scalar::U32), AddressSpace::Private, None);
    let mut inner = std::mem::take(&mut module.entry_points[0].function);
    let mut outer = Function { arguments: inner.arguments.clone(), ..Function::default() };
    inner.arguments.iter_mut().for_each(|argument| argument.binding = None);

    let (mut body, mut turn, count) = (Block::new(), Block::new(), outer.arguments.len() as u32);
    let mut add = |block: &mut Block, expression| append(&mut outer, block, expression);
    let arguments =
        (0..count).map(|index| add(&mut body, Expression::FunctionArgument(index))).collect();
    let function = module.functions.append(inner, NOWHERE);
    body.push(Statement::Call { function, arguments, result: None }, NOWHERE);

    let one = add(&mut body, Expression::Literal(Literal::U32(1)));
    let [base, pointer] = [alarm, turns].map(|it| add(&mut body, Expression::GlobalVariable(it)));
    let wanted = add(&mut body, Expression::ArrayLength(base));
    let so_far = add(&mut turn, Expression::Load { pointer });
    let is_done = add(&mut turn, binary(BinaryOperator::GreaterEqual, so_far, wanted));
    turn.push(when(is_done, Statement::Break), NOWHERE);
    let value = add(&mut turn, binary(BinaryOperator::Add, so_far, one));
    turn.push(Statement::Store { pointer, value }, NOWHERE);
    body.push(Statement::Loop { body: turn, continuing: Block::new(), break_if: None }, NOWHERE);

    let taken = add(&mut body, Expression::Load { pointer });
    let is_cut = add(&mut body, binary(BinaryOperator::Less, taken, wanted));
    let pointer = add(&mut body, Expression::AccessIndex { base, index: 0 });
    body.push(when(is_cut, Statement::Store { pointer, value: one }), NOWHERE);
    body.push(Statement::Return { value: None }, NOWHERE);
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

/// What starts each iteration. At the limit the count stays, so every later loop ends at once too.
///
/// ```text
/// if count & (count - 1) & (PERIOD - 1) == 0 {
///     if count > buffer[1] { atomicMax(&buffer[1], count); }
///     if count >= buffer[0] { break; }
/// }
/// count += 1;
/// ```
fn check(
    function: &mut Function,
    buffer: Handle<GlobalVariable>,
    count: Handle<GlobalVariable>,
) -> Block {
    use BinaryOperator::{Add, And, Equal, Greater, GreaterEqual, Subtract};

    let mut add = |block: &mut Block, expression| append(function, block, expression);
    let (mut outer, mut inner) = (Block::new(), Block::new());
    let [zero, one, mask] =
        [0, 1, PERIOD - 1].map(|value| add(&mut outer, Expression::Literal(Literal::U32(value))));
    let [base, counter] = [buffer, count].map(|it| add(&mut outer, Expression::GlobalVariable(it)));
    let count = add(&mut outer, Expression::Load { pointer: counter });
    let below = add(&mut outer, binary(Subtract, count, one));
    let shared = add(&mut outer, binary(And, count, below));
    let low = add(&mut outer, binary(And, shared, mask));
    let is_due = add(&mut outer, binary(Equal, low, zero));

    let pointers = [0, 1].map(|index| add(&mut inner, Expression::AccessIndex { base, index }));
    let [limit, most] = pointers.map(|pointer| add(&mut inner, Expression::Load { pointer }));
    let is_new = add(&mut inner, binary(Greater, count, most));
    let is_spent = add(&mut inner, binary(GreaterEqual, count, limit));
    let fun = AtomicFunction::Max;
    let note = Statement::Atomic { pointer: pointers[1], fun, value: count, result: None };
    inner.push(when(is_new, note), NOWHERE);
    inner.push(when(is_spent, Statement::Break), NOWHERE);

    outer.push(when(is_due, Statement::Block(inner)), NOWHERE);
    let value = add(&mut outer, binary(Add, count, one));
    outer.push(Statement::Store { pointer: counter, value }, NOWHERE);
    outer
}

/// An expression is evaluated in the block that it is emitted in.
fn append(
    function: &mut Function,
    block: &mut Block,
    expression: Expression,
) -> Handle<Expression> {
    let is_emitted = !expression.needs_pre_emit();
    let handle = function.expressions.append(expression, NOWHERE);
    if is_emitted {
        block.push(Statement::Emit(naga::Range::new_from_bounds(handle, handle)), NOWHERE);
    }
    handle
}

fn binary(op: BinaryOperator, left: Handle<Expression>, right: Handle<Expression>) -> Expression {
    Expression::Binary { op, left, right }
}

fn when(condition: Handle<Expression>, statement: Statement) -> Statement {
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
    module.types.insert(Type { name: None, inner }, NOWHERE)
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
    module.global_variables.append(variable, NOWHERE)
}
