//! Finds stores whose place comes from an input. If that input's values repeat, threads race to
//! one element, and the operation has no single right answer.
//!
//! It is read from the code, since a driver may well run the threads in one order every time.

use std::collections::HashMap;

use kernelyard_core::kernel::source::BindingContext;
use naga::{Block, Expression, Function, GlobalVariable, Handle, Module, Span, Statement};

use super::bind::{self, Binding, Resource};

/// A warning for the first such store, with its place.
pub(super) fn warning(
    module: &Module,
    bindings: &[Binding],
    links: &BindingContext<'_>,
) -> Option<(Span, String)> {
    let position = |((variable, _), binding): (_, &Binding)| match binding.resource {
        Resource::Buffer { position, .. } => Some((variable, position)),
        _ => None,
    };
    let positions: HashMap<Handle<GlobalVariable>, usize> =
        bind::resources(module).zip(bindings).filter_map(position).collect();
    if !positions.values().any(|&position| links.buffers[position].may_repeat) {
        return None;
    }
    let functions = module.functions.iter().map(|(_, function)| function);
    functions.chain([&module.entry_points[0].function]).find_map(|function| {
        let buffer = |pointer| match function.expressions[root(function, pointer)] {
            Expression::GlobalVariable(variable) => {
                Some(&links.buffers[*positions.get(&variable)?])
            }
            _ => None,
        };
        let stores = stores(&function.body);
        let sources = sources(function, &stores, |pointer| {
            buffer(pointer).filter(|it| it.may_repeat).map(|it| it.name)
        });
        stores.iter().find_map(|&(pointer, value, span)| {
            let (output, indices) = (buffer(pointer)?.name, *sources.get(&pointer)?);
            // Threads that all store one constant agree.
            if matches!(
                function.expressions[value],
                Expression::Literal(_) | Expression::Constant(_)
            ) {
                return None;
            }
            let message = format!(
                "`{output}` is written at indices from `{indices}`. If those repeat, the reference \
                 disagrees with itself, so give `{indices}` `data = \"distinct\"`"
            );
            Some((span, message))
        })
    })
}

/// A store's pointer, its value and its place.
type Store = (Handle<Expression>, Handle<Expression>, Span);

fn stores(body: &Block) -> Vec<Store> {
    let (mut all, mut blocks) = (Vec::new(), vec![body]);
    while let Some(block) = blocks.pop() {
        for (statement, &span) in block.span_iter() {
            match statement {
                &Statement::Store { pointer, value } => all.push((pointer, value, span)),
                Statement::Block(inner) => blocks.push(inner),
                Statement::If { accept, reject, .. } => blocks.extend([accept, reject]),
                Statement::Loop { body, continuing, .. } => blocks.extend([body, continuing]),
                Statement::Switch { cases, .. } => blocks.extend(cases.iter().map(|it| &it.body)),
                _ => {}
            }
        }
    }
    all
}

/// The variable that a pointer is into.
fn root(function: &Function, mut pointer: Handle<Expression>) -> Handle<Expression> {
    while let Expression::Access { base, .. } | Expression::AccessIndex { base, .. } =
        function.expressions[pointer]
    {
        pointer = base;
    }
    pointer
}

/// The input that each expression is computed from, if any. `input` names the one that a pointer is into.
fn sources<'a>(
    function: &Function,
    stores: &[Store],
    input: impl Fn(Handle<Expression>) -> Option<&'a str>,
) -> HashMap<Handle<Expression>, &'a str> {
    let is_local = |it| matches!(function.expressions[it], Expression::LocalVariable(_));
    let mut sources = HashMap::new();
    // The second round follows the values that the first has seen stored to local variables.
    for _ in 0..2 {
        for (handle, expression) in function.expressions.iter() {
            let of = |operand| sources.get(&operand).copied();
            let source = match *expression {
                Expression::Load { pointer } if is_local(root(function, pointer)) => of(pointer),
                Expression::Load { pointer } => input(pointer),
                Expression::Access { base, index } => of(index).or(of(base)),
                Expression::Binary { left, right, .. } => of(left).or(of(right)),
                Expression::Math { arg, arg1, .. } => of(arg).or(arg1.and_then(of)),
                Expression::AccessIndex { base: inner, .. }
                | Expression::As { expr: inner, .. } => of(inner),
                _ => None,
            };
            sources.extend(source.map(|source| (handle, source)));
        }
        for &(pointer, value, _) in stores.iter().filter(|store| is_local(store.0)) {
            if let Some(&source) = sources.get(&value) {
                sources.insert(pointer, source);
            }
        }
    }
    sources
}
