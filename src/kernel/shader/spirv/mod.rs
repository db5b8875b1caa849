//! SPIR-V, which is read here and changed as little as it can be, for the driver to compile.

mod access;
mod confine;
mod constants;
mod guard;
mod parse;
mod reflect;
#[cfg(test)]
mod tests;
mod translate;
mod writer;
mod zero;

use std::collections::{HashMap, HashSet};

use indexmap::IndexMap;
use spirv::{Capability, Decoration, Op, StorageClass};

use crate::kernel::Feature;

pub(super) use parse::validate;

/// The kinds of number and of instruction that a device may lack.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Need {
    Feature(Feature),
    Int16,
    Int64,
    Int64Atomics,
    Float32Atomics,
}

#[derive(Clone)]
pub(crate) struct Spirv {
    version: u32,
    /// Every id is below this.
    bound: u32,
    capabilities: Vec<Capability>,
    extensions: Vec<String>,
    /// Imports, and then the memory model.
    preamble: Vec<Instruction>,
    entries: Vec<Entry>,
    /// By id, and for a member by its position too. They are not written out.
    names: HashMap<Subject, String>,
    /// The operands of each, from its kind on.
    decorations: IndexMap<Subject, Vec<Vec<u32>>>,
    /// Types, constants and variables.
    globals: IndexMap<u32, Instruction>,
    /// The globals that [`Self::declare`] gives again.
    declared: HashMap<(Op, Vec<u32>), u32>,
    functions: IndexMap<u32, Function>,
}

type Subject = (u32, Option<u32>);

/// A compute entry point.
#[derive(Clone)]
struct Entry {
    function: u32,
    name: String,
    interface: Vec<u32>,
    /// The operands of each execution mode, from its kind on.
    modes: Vec<Vec<u32>>,
}

#[derive(Clone, Default)]
struct Function {
    /// Its `OpFunction` and its parameters.
    head: Vec<Instruction>,
    /// By their labels.
    blocks: IndexMap<u32, Vec<Instruction>>,
}

#[derive(Clone)]
struct Instruction {
    op: Op,
    operands: Vec<u32>,
}

impl Instruction {
    fn new(op: Op, operands: &[u32]) -> Self {
        Self { op, operands: operands.into() }
    }

    /// One that is missing is 0, which is no id.
    fn at(&self, index: usize) -> u32 {
        self.operands.get(index).copied().unwrap_or(0)
    }

    fn rest(&self, from: usize) -> &[u32] {
        self.operands.get(from..).unwrap_or_default()
    }

    fn is_type(&self) -> bool {
        (Op::TypeVoid as u32..=Op::TypePipe as u32).contains(&(self.op as u32))
    }
}

impl Function {
    fn instructions(&self) -> impl Iterator<Item = &Instruction> {
        self.head.iter().chain(self.blocks.values().flatten())
    }
}

impl Spirv {
    pub(super) fn entry_points(&self) -> Vec<&str> {
        self.entries.iter().map(|entry| entry.name.as_str()).collect()
    }

    /// Drops the other entry points, and the functions that this one never calls.
    pub(super) fn keep_entry_point(&mut self, position: usize) {
        self.entries = vec![self.entries.swap_remove(position)];
        let (mut called, mut pending) = (HashSet::new(), vec![self.entries[0].function]);
        while let Some(id) = pending.pop() {
            let body = self.functions.get(&id).filter(|_| called.insert(id));
            let all = body.into_iter().flat_map(Function::instructions);
            pending.extend(all.filter(|it| it.op == Op::FunctionCall).map(|call| call.at(2)));
        }
        self.functions.retain(|id, _| called.contains(id));
    }

    pub(crate) fn needs(&self) -> impl Iterator<Item = Need> {
        self.capabilities.iter().filter_map(|&capability| parse::need(capability).ok()?)
    }

    pub(super) fn has_loops(&self) -> bool {
        self.instructions().any(|it| it.op == Op::LoopMerge)
    }

    fn instructions(&self) -> impl Iterator<Item = &Instruction> {
        self.functions.values().flat_map(Function::instructions)
    }

    /// A global, or for any other id an instruction that is nothing.
    fn global(&self, id: u32) -> &Instruction {
        static NOTHING: Instruction = Instruction { op: Op::Nop, operands: Vec::new() };
        self.globals.get(&id).unwrap_or(&NOTHING)
    }

    /// The type of each value. Only an instruction with a result has a type as its first operand.
    fn types(&self) -> HashMap<u32, u32> {
        let all = self.globals.values().filter(|it| !it.is_type()).chain(self.instructions());
        all.filter(|it| self.global(it.at(0)).is_type()).map(|it| (it.at(1), it.at(0))).collect()
    }

    /// Each global variable's id, its class and the type that it holds.
    fn variables(&self) -> impl Iterator<Item = (u32, StorageClass, u32)> {
        self.globals.values().filter(|it| it.op == Op::Variable).filter_map(|it| {
            Some((it.at(1), StorageClass::from_u32(it.at(2))?, self.global(it.at(0)).at(2)))
        })
    }

    /// A decoration's first operand, or 0 if it has none.
    fn decoration(&self, subject: Subject, kind: Decoration) -> Option<u32> {
        let all = self.decorations.get(&subject)?;
        let found = all.iter().find(|operands| operands.first() == Some(&(kind as u32)))?;
        Some(found.get(1).copied().unwrap_or(0))
    }

    fn decorate(&mut self, subject: Subject, kind: Decoration, operands: &[u32]) {
        self.decorations.entry(subject).or_default().push([&[kind as u32], operands].concat());
    }

    fn undecorate_all(&mut self, kinds: &[Decoration]) {
        for all in self.decorations.values_mut() {
            all.retain(|operands| {
                kinds.iter().all(|&kind| operands.first() != Some(&(kind as u32)))
            });
        }
    }
}
