//! What a module's code does to each variable.

use std::collections::{HashMap, HashSet};

use naga::Span;
use spirv::{GlslStd450Op, Op};

use super::module::{Function, Instruction, Spirv};
use crate::access::Effect;

#[derive(Clone, Copy, PartialEq)]
enum PointerUse {
    /// Takes its address or its length.
    Address,
    Read,
    Write,
    Update,
}

/// The operands of an instruction that can be pointers, and what it does through each.
fn pointer_uses(it: &Instruction) -> Vec<(u32, PointerUse)> {
    use PointerUse::{Address, Read, Update, Write};

    let has_output =
        [GlslStd450Op::Modf, GlslStd450Op::Frexp].map(|op| op as u32).contains(&it.at(3));
    match it.op {
        Op::Load | Op::AtomicLoad => vec![(it.at(2), Read)],
        Op::Store | Op::AtomicStore => vec![(it.at(0), Write)],
        Op::CopyMemory => vec![(it.at(1), Read), (it.at(0), Write)],
        // These can set bits whatever the old value was, so they do not count as reads.
        Op::AtomicAnd | Op::AtomicExchange | Op::AtomicCompareExchange => vec![(it.at(2), Write)],
        _ if is_atomic(it) => vec![(it.at(2), Update)],
        Op::ExtInst if has_output => vec![(it.at(5), Write)],
        Op::FunctionCall => it.rest(3).iter().map(|&argument| (argument, Write)).collect(),
        Op::ArrayLength | Op::ImageTexelPointer => vec![(it.at(2), Address)],
        _ if derives_pointer(it) => vec![(it.at(2), Address)],
        _ => Vec::new(),
    }
}

fn is_atomic(it: &Instruction) -> bool {
    (Op::AtomicLoad as u32..=Op::AtomicXor as u32).contains(&(it.op as u32))
        || it.op == Op::AtomicFAddEXT
}

fn derives_pointer(it: &Instruction) -> bool {
    matches!(it.op, Op::AccessChain | Op::InBoundsAccessChain | Op::CopyObject)
}

impl Spirv {
    /// The global variable that each pointer leads into.
    fn roots(&self) -> HashMap<u32, u32> {
        let mut roots = HashMap::from_iter(self.variables().map(|(id, ..)| (id, id)));
        for it in self.instructions().filter(|it| derives_pointer(it)) {
            let root = roots.get(&it.at(2)).copied();
            roots.extend(root.map(|root| (it.at(1), root)));
        }
        roots
    }

    fn variables_of(&self, is_wanted: fn(&Instruction) -> bool) -> HashSet<u32> {
        let (roots, all) = (self.roots(), self.instructions().filter(|it| is_wanted(it)));
        all.flat_map(pointer_uses).filter_map(|(pointer, _)| roots.get(&pointer).copied()).collect()
    }

    pub(crate) fn used_variables(&self) -> HashSet<u32> {
        self.variables_of(|_| true)
    }

    pub(super) fn atomic_variables(&self) -> HashSet<u32> {
        self.variables_of(is_atomic)
    }

    /// Each struct member that the code accesses, as the struct's name and the member's.
    pub(crate) fn accessed_members(&self) -> HashSet<(Option<String>, String)> {
        let (types, mut accessed) = (self.types(), HashSet::new());
        for it in self.instructions() {
            let base = types.get(&it.at(2)).copied().unwrap_or(0);
            let (mut ty, indices): (u32, Vec<Option<u32>>) = match it.op {
                Op::CompositeExtract => {
                    (base, it.rest(3).iter().map(|&index| Some(index)).collect())
                }
                Op::AccessChain | Op::InBoundsAccessChain => (
                    self.global(base).at(2),
                    it.rest(3).iter().map(|&id| self.constant_u32(id)).collect(),
                ),
                _ => continue,
            };
            for index in indices {
                let member = index.and_then(|index| self.name(ty, Some(index)));
                accessed.extend(member.map(|member| (self.name(ty, None), member)));
                ty = self.member_type(ty, index);
            }
        }
        accessed
    }

    /// The type of a struct's member, or of the elements of any other composite.
    pub(super) fn member_type(&self, ty: u32, index: Option<u32>) -> u32 {
        let ty = self.global(ty);
        let position = if ty.op == Op::TypeStruct { index.unwrap_or(0) } else { 0 };
        ty.at(1 + position as usize)
    }

    /// What the entry point does to each of these variables, which are declared at these places.
    pub(crate) fn effects(&self, variables: impl Iterator<Item = (u32, Span)>) -> Vec<Effect> {
        let (roots, types) = (&self.roots(), &self.types());
        let walk = |(variable, span)| Walk {
            code: self,
            roots,
            types,
            variable,
            span,
            callees: HashMap::new(),
        };
        variables.map(|it| walk(it).function(self.entries[0].function)).collect()
    }
}

struct Walk<'a> {
    code: &'a Spirv,
    roots: &'a HashMap<u32, u32>,
    types: &'a HashMap<u32, u32>,
    variable: u32,
    span: Span,
    callees: HashMap<u32, Effect>,
}

impl Walk<'_> {
    fn function(&mut self, id: u32) -> Effect {
        if let Some(&effect) = self.callees.get(&id) {
            return effect;
        }
        self.callees.insert(id, Effect::default());
        let function = &self.code.functions[&id];
        let first = function.blocks.keys().next().copied().unwrap_or(0);
        let effect = self.region(function, first, &mut HashSet::new());
        self.callees.insert(id, effect);
        effect
    }

    /// The effect of the blocks from `label` on. The walk ends at any of `stops`, which holds the
    /// blocks already visited and the merge blocks of the enclosing constructs.
    fn region(&mut self, function: &Function, mut label: u32, stops: &mut HashSet<u32>) -> Effect {
        let mut effect = Effect::default();
        while let Some(block) = function.blocks.get(&label)
            && stops.insert(label)
        {
            let own =
                block.iter().fold(Effect::default(), |own, it| own.then(self.instruction(it)));
            let merge =
                block.iter().rfind(|it| matches!(it.op, Op::LoopMerge | Op::SelectionMerge));
            let targets = block.last().map(|last| self.targets(last)).unwrap_or_default();
            if let (None, &[next]) = (merge, &targets[..]) {
                (effect, label) = (effect.then(own), next);
                continue;
            }
            label =
                merge.map(|merge| merge.at(0)).filter(|&after| stops.insert(after)).unwrap_or(0);
            let branches = targets.iter().map(|&target| self.region(function, target, stops));
            let whole = own.then(Effect::of_branches(branches));
            let is_loop = merge.is_some_and(|merge| merge.op == Op::LoopMerge);
            effect = effect.then(if is_loop { Effect::in_any_order([whole]) } else { whole });
            stops.remove(&label);
        }
        effect
    }

    /// Where a block's last instruction may lead.
    fn targets(&self, it: &Instruction) -> Vec<u32> {
        match it.op {
            Op::Branch => vec![it.at(0)],
            Op::BranchConditional => vec![it.at(1), it.at(2)],
            Op::Switch => {
                let width = self.types.get(&it.at(0)).map_or(0, |&ty| self.code.global(ty).at(1));
                it.rest(1).iter().step_by(if width > 32 { 3 } else { 2 }).copied().collect()
            }
            _ => Vec::new(),
        }
    }

    fn instruction(&mut self, it: &Instruction) -> Effect {
        let own = pointer_uses(it)
            .into_iter()
            .filter(|(pointer, _)| self.roots.get(pointer) == Some(&self.variable));
        let effects = own.map(|(_, pointer_use)| match pointer_use {
            PointerUse::Address => Effect::default(),
            PointerUse::Read => Effect::read(self.span),
            PointerUse::Write => Effect::STORE,
            PointerUse::Update => Effect::read(self.span).then(Effect::STORE),
        });
        let effect = effects.fold(Effect::default(), Effect::then);
        if it.op == Op::FunctionCall { effect.then(self.function(it.at(2))) } else { effect }
    }
}
