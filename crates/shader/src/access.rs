//! What an entry point does to each tensor, as far as its code shows.

use std::collections::HashSet;

use naga::front::Typifier;
use naga::proc::ResolveContext;
use naga::{AtomicFunction, Block, Expression, Function, GlobalVariable, Handle, Module};
use naga::{ImageClass, Span, Statement, StorageAccess, Type, TypeInner};

use super::bind::{self, Binding};
use super::layout;
use kernelyard_core::kernel::source::{BindingContext, Use};

/// What a stretch of code does to one variable.
#[derive(Clone, Copy, Default)]
pub struct Effect {
    /// The first read that is sure to come before any store.
    early_read: Option<Span>,
    /// Whether any read may come before every store.
    pub may_read_first: bool,
    pub stores: bool,
}

impl Effect {
    pub const STORE: Self = Self { early_read: None, may_read_first: false, stores: true };

    pub fn read(span: Span) -> Self {
        Self { early_read: Some(span), may_read_first: true, stores: false }
    }

    pub fn then(self, next: Self) -> Self {
        let early_read =
            if self.stores { self.early_read } else { self.early_read.or(next.early_read) };
        let may_read_first = self.may_read_first || (!self.stores && next.may_read_first);
        Self { early_read, may_read_first, stores: self.stores || next.stores }
    }

    /// For the parts of a loop. A store late in the body still precedes the next iteration's reads.
    pub fn in_any_order(parts: impl IntoIterator<Item = Self>) -> Self {
        let all = parts.into_iter().fold(Self::default(), Self::then);
        if all.stores { Self { early_read: None, ..all } } else { all }
    }

    /// For the arms of a branch. Threads may take different arms, so a store in one arm may precede
    /// a read in another.
    pub fn of_branches(branches: impl IntoIterator<Item = Self>) -> Self {
        let mut effects = Vec::from_iter(branches);
        effects.sort_by_key(|effect| effect.early_read.is_some());
        let may_read_first = effects.iter().any(|effect| effect.may_read_first);
        Self { may_read_first, ..effects.into_iter().fold(Self::default(), Self::then) }
    }
}

/// The names of the struct members that the code accesses, in this type and the types inside it.
/// Accesses are matched by type and not by variable, since a struct may be copied or passed on.
pub(super) fn accessed_members(module: &Module, ty: Handle<Type>) -> HashSet<&str> {
    let (within, mut accessed) = (layout::types_within(module, ty), HashSet::new());
    let functions = module.functions.iter().map(|(_, function)| function);
    for function in functions.chain([&module.entry_points[0].function]) {
        let Function { expressions, local_variables, arguments, .. } = function;
        let context = ResolveContext::with_locals(module, local_variables, arguments);
        let mut types = Typifier::new();
        for (_, expression) in expressions.iter() {
            let &Expression::AccessIndex { base, index } = expression else { continue };
            types.grow(base, expressions, &context).expect("the module is valid");
            let whole = match *types.get(base, &module.types) {
                TypeInner::Pointer { base, .. } => Some(base),
                _ => types[base].handle(),
            };
            if let Some(whole) = whole.filter(|whole| within.contains(whole))
                && let TypeInner::Struct { members, .. } = &module.types[whole].inner
            {
                accessed.extend(members[index as usize].name.as_deref());
            }
        }
    }
    accessed
}

/// How each tensor is used. `effects` has one entry for each binding.
pub(super) fn uses(
    module: &Module,
    bindings: &[Binding],
    effects: Vec<Effect>,
    links: &BindingContext<'_>,
    place: impl Fn(Span) -> String,
) -> Vec<Use> {
    let describe = |((binding, effect), (span, _)): ((&Binding, Effect), (Span, String))| {
        let position = binding.position()?;
        let access = links.buffers[position].access;
        let written_input =
            if effect.stores && !access.writes() { Some(place(span)) } else { None };
        let early_read = if access.reads() { None } else { effect.early_read.map(&place) };
        Some(Use { position, written_input, writes: effect.stores, early_read })
    };
    bindings.iter().zip(effects).zip(bind::declared(module)).filter_map(describe).collect()
}

pub(super) fn effect(module: &Module, variable: Handle<GlobalVariable>) -> Effect {
    if let TypeInner::Image { class, .. } = module.types[module.global_variables[variable].ty].inner
    {
        let stores = matches!(class, ImageClass::Storage { access, .. } if access.contains(StorageAccess::STORE));
        let read = Effect::read(module.global_variables.get_span(variable));
        return if stores { Effect::STORE } else { read };
    }
    // naga lists each function after those that it calls, so their effects are known by then.
    let mut callees = Vec::new();
    for (_, function) in module.functions.iter() {
        callees.push(Walk { function, variable, callees: &callees }.block(&function.body));
    }
    let function = &module.entry_points[0].function;
    Walk { function, variable, callees: &callees }.block(&function.body)
}

struct Walk<'a> {
    function: &'a Function,
    variable: Handle<GlobalVariable>,
    callees: &'a [Effect],
}

impl Walk<'_> {
    fn block(&self, block: &Block) -> Effect {
        block
            .span_iter()
            .map(|(statement, &span)| self.statement(statement, span))
            .fold(Effect::default(), Effect::then)
    }

    fn statement(&self, statement: &Statement, span: Span) -> Effect {
        let expressions = &self.function.expressions;
        match statement {
            Statement::Emit(range) => {
                let is_load = |&handle: &Handle<Expression>| match expressions[handle] {
                    Expression::Load { pointer } => self.points_into(pointer),
                    Expression::CooperativeLoad { data, .. } => self.points_into(data.pointer),
                    _ => false,
                };
                // `_ = y[0]` only keeps a binding alive.
                let is_phony = |handle: &Handle<Expression>| {
                    self.function.named_expressions.get(handle).is_some_and(|name| name == "phony")
                };
                range
                    .clone()
                    .filter(|handle| !is_phony(handle))
                    .find(is_load)
                    .map_or(Effect::default(), |load| Effect::read(expressions.get_span(load)))
            }
            Statement::Store { pointer, .. } if self.points_into(*pointer) => Effect::STORE,
            Statement::CooperativeStore { data, .. } if self.points_into(data.pointer) => {
                Effect::STORE
            }
            Statement::Atomic { pointer, fun, .. } if self.points_into(*pointer) => match fun {
                // These can set bits whatever the old value was, so they do not count as reads.
                AtomicFunction::And | AtomicFunction::Exchange { .. } => Effect::STORE,
                _ => Effect::read(span).then(Effect::STORE),
            },
            Statement::Call { arguments, .. } if arguments.iter().any(|&a| self.points_into(a)) => {
                Effect::STORE
            }
            Statement::Call { function, .. } => {
                self.callees.get(function.index()).copied().unwrap_or_default()
            }
            Statement::Block(block) => self.block(block),
            Statement::If { accept, reject, .. } => self.branches([accept, reject]),
            Statement::Switch { cases, .. } => self.branches(cases.iter().map(|case| &case.body)),
            Statement::Loop { body, continuing, .. } => {
                Effect::in_any_order([body, continuing].map(|part| self.block(part)))
            }
            _ => Effect::default(),
        }
    }

    fn branches<'b>(&self, blocks: impl IntoIterator<Item = &'b Block>) -> Effect {
        Effect::of_branches(blocks.into_iter().map(|block| self.block(block)))
    }

    fn points_into(&self, mut pointer: Handle<Expression>) -> bool {
        loop {
            match self.function.expressions[pointer] {
                Expression::Access { base, .. } | Expression::AccessIndex { base, .. } => {
                    pointer = base
                }
                Expression::GlobalVariable(variable) => return variable == self.variable,
                _ => return false,
            }
        }
    }
}
