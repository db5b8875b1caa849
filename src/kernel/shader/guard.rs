//! Counting a shader's loops, and ending them at a limit. With that, data which a shader was not
//! written for cannot hang its device.
//!
//! The shader gains a buffer of two words: the limit, and the most iterations that any thread has
//! been seen to reach. A thread counts the iterations of all its loops together.

use naga::{AddressSpace, AtomicFunction, BinaryOperator, Block, Expression, Function};
use naga::{GlobalVariable, Handle, Literal, Module, ResourceBinding, Scalar, Span, Statement};
use naga::{StorageAccess, Type, TypeInner};

use super::{Binding, Extent, Resource, Shader};

/// A thread looks at the buffer when its count is a power of two, or a multiple of this.
const PERIOD: u32 = 1024;

const NOWHERE: Span = Span::UNDEFINED;

impl Shader {
    pub fn has_loops(&self) -> bool {
        let functions = self.module.functions.iter().map(|(_, function)| function);
        let mut all = functions.chain(self.module.entry_points.iter().map(|entry| &entry.function));
        all.any(|function| {
            let mut found = false;
            for_each_loop(&mut function.body.clone(), &mut |_| found = true);
            found
        })
    }

    /// The new buffer is bound at `position`, and those from there on move up by one.
    pub(in crate::kernel) fn guard_loops(&mut self, position: usize) {
        let space = AddressSpace::Storage { access: StorageAccess::LOAD | StorageAccess::STORE };
        let binding = ResourceBinding { group: 0, binding: self.bindings.len() as u32 };
        for binding in &mut self.bindings {
            if let Resource::Buffer { position: other, .. } = &mut binding.resource {
                *other += usize::from(*other >= position);
            }
        }
        let resource = Resource::Buffer { position, extent: Extent { fixed: 0, stride: 4 } };
        self.bindings.push(Binding { resource, space });

        let module = &mut self.module;
        let atomic = add_type(module, TypeInner::Atomic(Scalar::U32));
        let words = TypeInner::Array { base: atomic, size: naga::ArraySize::Dynamic, stride: 4 };
        let buffer = add_variable(module, words, space, Some(binding));
        let count =
            add_variable(module, TypeInner::Scalar(Scalar::U32), AddressSpace::Private, None);
        let functions = module.functions.iter_mut().map(|(_, function)| function);
        for function in
            functions.chain(module.entry_points.iter_mut().map(|entry| &mut entry.function))
        {
            let mut body = std::mem::take(&mut function.body);
            for_each_loop(&mut body, &mut |body| body.splice(0..0, check(function, buffer, count)));
            function.body = body;
        }
    }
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

    // An expression is evaluated in the block that it is emitted in.
    let mut add = |block: &mut Block, expression: Expression| {
        let is_emitted = !expression.needs_pre_emit();
        let handle = function.expressions.append(expression, NOWHERE);
        if is_emitted {
            block.push(Statement::Emit(naga::Range::new_from_bounds(handle, handle)), NOWHERE);
        }
        handle
    };
    let binary = |op, left, right| Expression::Binary { op, left, right };
    let when = |condition, statement| {
        let accept = Block::from_vec(vec![statement]);
        Statement::If { condition, accept, reject: Block::new() }
    };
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
