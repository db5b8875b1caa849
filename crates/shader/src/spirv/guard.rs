//! The code that [`guard`](crate::guard) describes, in SPIR-V.

use std::collections::HashMap;

use indexmap::IndexMap;
use spirv::{Capability, Op, Scope, StorageClass};

use super::module::{Function, Spirv};
use super::writer::Writer;
use crate::guard::CHECK_PERIOD;

impl Spirv {
    /// At the limit, a loop returns from its function.
    pub(crate) fn guard_loops(&mut self, binding: u32) {
        let mut functions = std::mem::take(&mut self.functions);
        let is_at_limit = self.add_limit_check(binding);
        functions.values_mut().for_each(|function| self.guard(function, is_at_limit));
        self.functions.extend(functions);
    }

    pub(crate) fn watch_loops(&mut self, binding: u32) {
        let (flags, [zero, one]) = (self.add_buffer(binding), [0, 1].map(|it| self.word(it)));
        self.wrap(
            |_| (),
            |writer| {
                let wanted = writer.word(Op::ArrayLength, &[flags, 0]);
                let iterations = writer.for_loop([zero, wanted, one], |_, _| ());
                let is_truncated = writer.flag(Op::ULessThan, &[iterations, wanted]);
                writer.if_then(is_truncated, |writer| {
                    let word = writer.word_in(flags, 0);
                    writer.emit(Op::Store, &[word, one]);
                });
            },
        );
    }

    /// Adds a function that returns true at the limit, and otherwise counts one iteration.
    fn add_limit_check(&mut self, binding: u32) -> u32 {
        let (buffer, word, flag) =
            (self.add_buffer(binding), self.word_type(), self.declare(Op::TypeBool, &[]));
        let counter = self.add_variable(StorageClass::Private, word);
        let is_vulkan_model = self.capabilities.contains(&Capability::VulkanMemoryModel);
        let scope = if is_vulkan_model { Scope::QueueFamily } else { Scope::Device };
        let [zero, one, mask, scope] =
            [0, 1, CHECK_PERIOD - 1, scope as u32].map(|it| self.word(it));
        let [yes, no] = [Op::ConstantTrue, Op::ConstantFalse].map(|op| self.declare(op, &[flag]));
        self.add_function(flag, [], |writer, []| {
            let count = writer.word(Op::Load, &[counter]);
            let below = writer.word(Op::ISub, &[count, one]);
            let shared = writer.word(Op::BitwiseAnd, &[count, below]);
            let low = writer.word(Op::BitwiseAnd, &[shared, mask]);
            let is_due = writer.flag(Op::IEqual, &[low, zero]);
            writer.if_then(is_due, |writer| {
                let pointers = [0, 1].map(|index| writer.word_in(buffer, index));
                let [limit, highest] =
                    pointers.map(|it| writer.word(Op::AtomicLoad, &[it, scope, zero]));
                let is_new = writer.flag(Op::UGreaterThan, &[count, highest]);
                writer.if_then(is_new, |writer| {
                    writer.word(Op::AtomicUMax, &[pointers[1], scope, zero, count]);
                });
                let is_at_limit = writer.flag(Op::UGreaterThanEqual, &[count, limit]);
                writer.if_then(is_at_limit, |writer| writer.emit(Op::ReturnValue, &[yes]));
            });
            let next = writer.word(Op::IAdd, &[count, one]);
            writer.emit(Op::Store, &[counter, next]);
            writer.emit(Op::ReturnValue, &[no]);
        })
    }

    /// Inserts the check between each loop's header and its branch. The branch moves to a new
    /// block, so each `OpPhi` that named the header is updated.
    fn guard(&mut self, function: &mut Function, is_at_limit: u32) {
        let result = function.head[0].at(0);
        let (mut blocks, mut moved) = (IndexMap::new(), HashMap::new());
        for (label, mut block) in std::mem::take(&mut function.blocks) {
            if let [.., merge, branch] = &mut block[..]
                && merge.op == Op::LoopMerge
            {
                let [check, last] = [(); 2].map(|()| self.new_id());
                let mut writer = Writer::new(self, check);
                let condition = writer.flag(Op::FunctionCall, &[is_at_limit]);
                writer.if_then(condition, |writer| match writer.code.global(result).op {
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
                // In a loop of one block the header is also the continue target, which must follow
                // the branch.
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
