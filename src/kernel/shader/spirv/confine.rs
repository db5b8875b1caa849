//! Giving a module its bindings, and keeping each index inside its array, as WGSL does. Where an
//! array is as long as its buffer, the device does that.

use spirv::{Decoration, Op, StorageClass};

use super::writer::Writer;
use super::{Instruction, Spirv};
use crate::kernel::shader::Binding;

const STORAGE_BUFFERS: &str = "SPV_KHR_storage_buffer_storage_class";
const VERSION_1_3: u32 = 0x1_03_00;

impl Spirv {
    /// Drops the variables that no code uses, and makes each of these a storage buffer in group 0.
    pub(in crate::kernel::shader) fn bind(&mut self, variables: &[u32], bindings: &[Binding]) {
        let used = self.used_variables();
        self.globals.retain(|id, it| it.op != Op::Variable || used.contains(id));
        self.entries[0].interface.retain(|id| used.contains(id));

        for it in self.globals.values_mut() {
            let position = match it.op {
                Op::TypePointer => 1,
                Op::Variable => 2,
                _ => continue,
            };
            if let Some(class) = it.operands.get_mut(position)
                && [StorageClass::Uniform as u32, StorageClass::PushConstant as u32].contains(class)
            {
                *class = StorageClass::StorageBuffer as u32;
            }
        }
        for operands in self.decorations.values_mut().flatten() {
            if *operands == [Decoration::BufferBlock as u32] {
                *operands = vec![Decoration::Block as u32];
            }
        }
        if self.version < VERSION_1_3 && !self.extensions.iter().any(|it| it == STORAGE_BUFFERS) {
            self.extensions.push(STORAGE_BUFFERS.into());
        }

        self.undecorate_all(&[
            Decoration::DescriptorSet,
            Decoration::Binding,
            Decoration::NonReadable,
            Decoration::NonWritable,
            Decoration::RelaxedPrecision,
        ]);
        for (number, (&variable, binding)) in (0..).zip(variables.iter().zip(bindings)) {
            self.number(variable, number);
            if !binding.is_writable() {
                self.decorate((variable, None), Decoration::NonWritable, &[]);
            }
        }
    }

    pub(in crate::kernel::shader) fn confine(&mut self) -> Result<(), String> {
        let types = self.types();
        self.rewrite(|writer, mut it| {
            if matches!(it.op, Op::AccessChain | Op::InBoundsAccessChain) {
                writer.clamp(&mut it, |id| types.get(&id).copied().unwrap_or(0))?;
            }
            writer.open().push(it);
            Ok(())
        })
    }
}

impl Writer<'_> {
    fn clamp(
        &mut self,
        chain: &mut Instruction,
        type_of: impl Fn(u32) -> u32,
    ) -> Result<(), String> {
        let mut ty = self.code.global(type_of(chain.at(2))).at(2);
        for index in chain.operands.iter_mut().skip(3) {
            let constant = self.code.count(*index);
            let length = match self.code.global(ty).op {
                Op::TypeArray => Some(self.code.length(ty)?.get()),
                Op::TypeVector | Op::TypeMatrix => Some(self.code.global(ty).at(2)),
                _ => None,
            };
            ty = self.code.part(ty, constant);
            if let Some(length) = length.filter(|&length| constant.is_none_or(|it| it >= length)) {
                // An index counts as signed, whatever its type.
                let own = type_of(*index);
                let most = i64::MAX as u64 >> (64 - self.code.global(own).at(1).clamp(1, 64));
                let last = self.code.literal(own, most.min(length.saturating_sub(1).into()));
                let last = self.code.declare(Op::Constant, &[&[own], &*last].concat());
                let is_inside = self.flag(Op::ULessThan, &[*index, last]);
                *index = self.value(Op::Select, own, &[is_inside, *index, last]);
            }
        }
        Ok(())
    }
}
