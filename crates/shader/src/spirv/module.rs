//! A SPIR-V module in memory.

use std::collections::{HashMap, HashSet};

use indexmap::IndexMap;
use kernelyard_core::kernel::Feature;
use spirv::{Capability, Decoration, Op, StorageClass};

/// The kinds of number and of instruction that a device may lack.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Requirement {
    Feature(Feature),
    Int16,
    Int64,
    Int64Atomics,
    Float32Atomics,
}

/// What a device needs for a capability, or `None` if every device has it.
pub(super) fn need(capability: Capability) -> Result<Option<Requirement>, String> {
    use Capability as C;

    Ok(Some(match capability {
        C::Matrix | C::Shader | C::Int8 => return Ok(None),
        C::VulkanMemoryModel | C::VulkanMemoryModelDeviceScope => return Ok(None),
        C::DotProduct | C::DotProductInput4x8BitPacked => return Ok(None),
        C::Float16 | C::StorageBuffer16BitAccess | C::UniformAndStorageBuffer16BitAccess => {
            Requirement::Feature(Feature::F16)
        }
        C::Float64 => Requirement::Feature(Feature::F64),
        C::GroupNonUniform
        | C::GroupNonUniformVote
        | C::GroupNonUniformArithmetic
        | C::GroupNonUniformBallot
        | C::GroupNonUniformShuffle
        | C::GroupNonUniformShuffleRelative
        | C::GroupNonUniformQuad => Requirement::Feature(Feature::Subgroups),
        C::Int16 => Requirement::Int16,
        C::Int64 => Requirement::Int64,
        C::Int64Atomics => Requirement::Int64Atomics,
        C::AtomicFloat32AddEXT => Requirement::Float32Atomics,
        other => return Err(format!("no device here offers the capability `{other:?}`")),
    }))
}

#[derive(Clone)]
pub struct Spirv {
    pub(super) version: u32,
    /// Every id is below this.
    pub(super) bound: u32,
    pub(super) capabilities: Vec<Capability>,
    pub(super) extensions: Vec<String>,
    /// Imports, and then the memory model.
    pub(super) preamble: Vec<Instruction>,
    pub(super) entries: Vec<Entry>,
    /// Debug names, which are not written back out.
    pub(super) names: HashMap<Target, String>,
    /// Each decoration is its kind, followed by its operands.
    pub(super) decorations: IndexMap<Target, Vec<Vec<u32>>>,
    /// Types, constants and variables.
    pub(super) globals: IndexMap<u32, Instruction>,
    /// The ids of types and constants, so that [`Self::declare`] does not repeat one.
    pub(super) declared: HashMap<(Op, Vec<u32>), u32>,
    pub(super) functions: IndexMap<u32, Function>,
}

/// What a name or a decoration applies to: an id, and a position if it is a member of that struct.
pub type Target = (u32, Option<u32>);

/// A compute entry point.
#[derive(Clone)]
pub(super) struct Entry {
    pub(super) function: u32,
    pub(super) name: String,
    pub(super) interface: Vec<u32>,
    /// Each execution mode is its kind, followed by its operands.
    pub(super) modes: Vec<Vec<u32>>,
}

#[derive(Clone, Default)]
pub struct Function {
    /// Its `OpFunction` and its parameters.
    pub(super) head: Vec<Instruction>,
    /// By their labels.
    pub(super) blocks: IndexMap<u32, Vec<Instruction>>,
}

#[derive(Clone)]
pub(super) struct Instruction {
    pub(super) op: Op,
    pub(super) operands: Vec<u32>,
}

impl Instruction {
    pub(super) fn new(op: Op, operands: &[u32]) -> Self {
        Self { op, operands: operands.into() }
    }

    /// An operand, or 0 if it is missing. No id is 0.
    pub(super) fn at(&self, index: usize) -> u32 {
        self.operands.get(index).copied().unwrap_or(0)
    }

    pub(super) fn rest(&self, from: usize) -> &[u32] {
        self.operands.get(from..).unwrap_or_default()
    }

    pub(super) fn is_type(&self) -> bool {
        (Op::TypeVoid as u32..=Op::TypePipe as u32).contains(&(self.op as u32))
    }
}

impl Function {
    pub(super) fn instructions(&self) -> impl Iterator<Item = &Instruction> {
        self.head.iter().chain(self.blocks.values().flatten())
    }
}

impl Spirv {
    pub(crate) fn entry_points(&self) -> Vec<&str> {
        self.entries.iter().map(|entry| entry.name.as_str()).collect()
    }

    /// Drops the other entry points, and the functions that this one never calls.
    pub(crate) fn keep_entry_point(&mut self, position: usize) {
        self.entries = vec![self.entries.swap_remove(position)];
        let (mut called, mut pending) = (HashSet::new(), vec![self.entries[0].function]);
        while let Some(id) = pending.pop() {
            if let Some(function) = self.functions.get(&id)
                && called.insert(id)
            {
                let calls = function.instructions().filter(|it| it.op == Op::FunctionCall);
                pending.extend(calls.map(|call| call.at(2)));
            }
        }
        self.functions.retain(|id, _| called.contains(id));
    }

    pub fn needs(&self) -> impl Iterator<Item = Requirement> {
        self.capabilities.iter().filter_map(|&capability| need(capability).ok()?)
    }

    pub(crate) fn has_loops(&self) -> bool {
        self.instructions().any(|it| it.op == Op::LoopMerge)
    }

    pub(super) fn instructions(&self) -> impl Iterator<Item = &Instruction> {
        self.functions.values().flat_map(Function::instructions)
    }

    /// The instruction that defines a global, or an `OpNop` for any other id.
    pub(super) fn global(&self, id: u32) -> &Instruction {
        static NOP: Instruction = Instruction { op: Op::Nop, operands: Vec::new() };
        self.globals.get(&id).unwrap_or(&NOP)
    }

    /// The type of each value. Only an instruction with a result has a type as its first operand.
    pub(super) fn types(&self) -> HashMap<u32, u32> {
        let all = self.globals.values().filter(|it| !it.is_type()).chain(self.instructions());
        all.filter(|it| self.global(it.at(0)).is_type()).map(|it| (it.at(1), it.at(0))).collect()
    }

    /// Each global variable's id, its class and the type that it holds.
    pub(super) fn variables(&self) -> impl Iterator<Item = (u32, StorageClass, u32)> {
        self.globals.values().filter(|it| it.op == Op::Variable).filter_map(|it| {
            Some((it.at(1), StorageClass::from_u32(it.at(2))?, self.global(it.at(0)).at(2)))
        })
    }

    /// A decoration's first operand, or 0 if it has none.
    pub(super) fn decoration(&self, target: Target, kind: Decoration) -> Option<u32> {
        let all = self.decorations.get(&target)?;
        let found = all.iter().find(|operands| operands.first() == Some(&(kind as u32)))?;
        Some(found.get(1).copied().unwrap_or(0))
    }

    pub(super) fn decorate(&mut self, target: Target, kind: Decoration, operands: &[u32]) {
        self.decorations.entry(target).or_default().push([&[kind as u32], operands].concat());
    }

    pub(super) fn undecorate_all(&mut self, kinds: &[Decoration]) {
        for all in self.decorations.values_mut() {
            all.retain(|operands| {
                kinds.iter().all(|&kind| operands.first() != Some(&(kind as u32)))
            });
        }
    }
}
