//! Renumbering a module's bindings, and clamping each index to its array, as WGSL does. Indices
//! into a runtime-sized array are left to the device's robust buffer access.

use spirv::{Decoration, Op, StorageClass};

use super::module::{Instruction, Spirv};
use super::writer::Writer;
use crate::bind::Binding;

const STORAGE_BUFFERS: &str = "SPV_KHR_storage_buffer_storage_class";
const VERSION_1_3: u32 = 0x1_03_00;

impl Spirv {
    /// Drops the variables that no code uses, and makes each of `variables` a storage buffer in
    /// group 0.
    pub(crate) fn bind(&mut self, variables: &[u32], bindings: &[Binding]) {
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
            self.set_binding(variable, number);
            if !binding.is_writable() {
                self.decorate((variable, None), Decoration::NonWritable, &[]);
            }
        }
    }

    pub(crate) fn clamp_indices(&mut self) -> Result<(), String> {
        let types = self.types();
        self.rewrite(|writer, mut it| {
            if matches!(it.op, Op::AccessChain | Op::InBoundsAccessChain) {
                writer.clamp(&mut it, |id| types.get(&id).copied().unwrap_or(0))?;
            }
            writer.current_block().push(it);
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
            let constant = self.code.constant_u32(*index);
            let length = match self.code.global(ty).op {
                Op::TypeArray => Some(self.code.length(ty)?.get()),
                Op::TypeVector | Op::TypeMatrix => Some(self.code.global(ty).at(2)),
                _ => None,
            };
            ty = self.code.member_type(ty, constant);
            if let Some(length) = length
                && constant.is_none_or(|it| it >= length)
            {
                // An index counts as signed, whatever its type.
                let index_type = type_of(*index);
                let max = i64::MAX as u64 >> (64 - self.code.global(index_type).at(1).clamp(1, 64));
                let last = self.code.literal(index_type, max.min(length.saturating_sub(1).into()));
                let last = self.code.declare(Op::Constant, &[&[index_type], &*last].concat());
                let is_inside = self.flag(Op::ULessThan, &[*index, last]);
                *index = self.value(Op::Select, index_type, &[is_inside, *index, last]);
            }
        }
        Ok(())
    }
}
