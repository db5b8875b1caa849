//! The code that [`guard`](crate::kernel::shader::guard) describes, in SPIR-V.

use std::collections::HashMap;

use indexmap::IndexMap;
use spirv::{Capability, Op, Scope, StorageClass};

use super::writer::Writer;
use super::{Function, Spirv};
use crate::kernel::shader::guard::PERIOD;

impl Spirv {
    /// At the limit, a loop returns from its function.
    pub(in crate::kernel::shader) fn guard_loops(&mut self, binding: u32) {
        let mut functions = std::mem::take(&mut self.functions);
        let is_spent = self.add_count(binding);
        functions.values_mut().for_each(|function| self.guard(function, is_spent));
        self.functions.extend(functions);
    }

    pub(in crate::kernel::shader) fn watch_loops(&mut self, binding: u32) {
        let (alarm, [zero, one]) = (self.add_buffer(binding), [0, 1].map(|it| self.word(it)));
        self.wrap(
            |_| (),
            |writer| {
                let wanted = writer.word(Op::ArrayLength, &[alarm, 0]);
                let turns = writer.count([zero, wanted, one], |_, _| ());
                let is_cut = writer.flag(Op::ULessThan, &[turns, wanted]);
                writer.when(is_cut, |writer| {
                    let word = writer.word_in(alarm, 0);
                    writer.emit(Op::Store, &[word, one]);
                });
            },
        );
    }

    /// A function that counts an iteration, unless the limit is reached, and says whether it is.
    fn add_count(&mut self, binding: u32) -> u32 {
        let (buffer, word, flag) =
            (self.add_buffer(binding), self.word_type(), self.declare(Op::TypeBool, &[]));
        let counter = self.add_variable(StorageClass::Private, word);
        let is_vulkan_model = self.capabilities.contains(&Capability::VulkanMemoryModel);
        let scope = if is_vulkan_model { Scope::QueueFamily } else { Scope::Device };
        let [zero, one, mask, scope] = [0, 1, PERIOD - 1, scope as u32].map(|it| self.word(it));
        let [yes, no] = [Op::ConstantTrue, Op::ConstantFalse].map(|op| self.declare(op, &[flag]));
        self.add_function(flag, [], |writer, []| {
            let count = writer.word(Op::Load, &[counter]);
            let below = writer.word(Op::ISub, &[count, one]);
            let shared = writer.word(Op::BitwiseAnd, &[count, below]);
            let low = writer.word(Op::BitwiseAnd, &[shared, mask]);
            let is_due = writer.flag(Op::IEqual, &[low, zero]);
            writer.when(is_due, |writer| {
                let pointers = [0, 1].map(|index| writer.word_in(buffer, index));
                let [limit, most] =
                    pointers.map(|it| writer.word(Op::AtomicLoad, &[it, scope, zero]));
                let is_new = writer.flag(Op::UGreaterThan, &[count, most]);
                writer.when(is_new, |writer| {
                    writer.word(Op::AtomicUMax, &[pointers[1], scope, zero, count]);
                });
                let is_spent = writer.flag(Op::UGreaterThanEqual, &[count, limit]);
                writer.when(is_spent, |writer| writer.emit(Op::ReturnValue, &[yes]));
            });
            let next = writer.word(Op::IAdd, &[count, one]);
            writer.emit(Op::Store, &[counter, next]);
            writer.emit(Op::ReturnValue, &[no]);
        })
    }

    /// Puts the check between each loop's header and its branch, which so moves to another block.
    fn guard(&mut self, function: &mut Function, is_spent: u32) {
        let result = function.head[0].at(0);
        let (mut blocks, mut moved) = (IndexMap::new(), HashMap::new());
        for (label, mut block) in std::mem::take(&mut function.blocks) {
            if let [.., merge, branch] = &mut block[..]
                && merge.op == Op::LoopMerge
            {
                let [check, last] = [(); 2].map(|()| self.new_id());
                let mut writer = Writer::new(self, check);
                let condition = writer.flag(Op::FunctionCall, &[is_spent]);
                writer.when(condition, |writer| match writer.code.global(result).op {
                    Op::TypeVoid => writer.emit(Op::Return, &[]),
                    _ => {
                        let zero = writer.code.declare(Op::ConstantNull, &[result]);
                        writer.emit(Op::ReturnValue, &[zero]);
                    }
                });
                writer.emit(Op::Branch, &[last]);
                writer.start(last);
                writer.emit(branch.op, &branch.operands);
                (branch.op, branch.operands) = (Op::Branch, vec![check]);
                // A loop of one block goes on from wherever its branch is.
                if merge.at(1) == label {
                    merge.operands[1] = last;
                }
                moved.insert(label, last);
                blocks.insert(label, block);
                blocks.extend(writer.blocks);
            } else {
                blocks.insert(label, block);
            }
        }
        for phi in blocks.values_mut().flatten().filter(|it| it.op == Op::Phi) {
            for parent in phi.operands.iter_mut().skip(3).step_by(2) {
                *parent = moved.get(parent).copied().unwrap_or(*parent);
            }
        }
        function.blocks = blocks;
    }
}
