//! Giving a module its bindings, and the safety that WGSL has: no index leaves its array, and no
//! variable starts with what an earlier run left. The device keeps each access inside its buffer.

use spirv::{BuiltIn, Decoration, Op, StorageClass};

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

    pub(in crate::kernel::shader) fn confine(
        &mut self,
        local_size: [u32; 3],
    ) -> Result<(), String> {
        let (types, mut functions) = (self.types(), std::mem::take(&mut self.functions));
        for it in functions.values_mut().flat_map(|function| function.blocks.values_mut()) {
            let mut writer = Writer::new(self, 0);
            for mut it in std::mem::take(it) {
                match it.op {
                    Op::AccessChain | Op::InBoundsAccessChain => {
                        writer.clamp(&mut it, |id| types.get(&id).copied().unwrap_or(0))?
                    }
                    Op::Variable => writer.code.start_as_zero(&mut it),
                    _ => {}
                }
                writer.open().push(it);
            }
            *it = std::mem::take(writer.open());
        }
        self.functions = functions;

        let (mut shared, variables) = (Vec::new(), Vec::from_iter(self.variables()));
        for (id, class, ty) in variables {
            let mut variable = self.global(id).clone();
            match class {
                StorageClass::Private => self.start_as_zero(&mut variable),
                StorageClass::Workgroup => shared.push((id, ty)),
                _ => {}
            }
            self.globals.insert(id, variable);
        }
        if !shared.is_empty() {
            let threads = local_size.into_iter().fold(1, u32::saturating_mul);
            self.wrap(|writer| writer.clear(&shared, threads), |_| ());
        }
        Ok(())
    }

    fn start_as_zero(&mut self, variable: &mut Instruction) {
        let held = self.global(variable.at(0)).at(2);
        if variable.operands.len() == 3 {
            variable.operands.push(self.declare(Op::ConstantNull, &[held]));
        }
    }

    /// The variable with a thread's index in its workgroup, and its type.
    fn local_index(&mut self) -> (u32, u32) {
        let kind = BuiltIn::LocalInvocationIndex as u32;
        let is_it = |id: u32| self.decoration((id, None), Decoration::BuiltIn) == Some(kind);
        let found = self.variables().find(|&(id, ..)| is_it(id)).map(|(id, _, ty)| (id, ty));
        found.unwrap_or_else(|| {
            let word = self.word_type();
            let id = self.add_variable(StorageClass::Input, word);
            self.decorate((id, None), Decoration::BuiltIn, &[kind]);
            (id, word)
        })
    }
}

impl Writer<'_> {
    fn clamp(
        &mut self,
        chain: &mut Instruction,
        type_of: impl Fn(u32) -> u32,
    ) -> Result<(), String> {
        let pointer = self.code.global(type_of(chain.at(2)));
        let (is_buffer, mut ty) =
            (pointer.at(1) == StorageClass::StorageBuffer as u32, pointer.at(2));
        for index in chain.operands.iter_mut().skip(3).filter(|_| !is_buffer) {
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

    /// Has the threads of a workgroup fill these variables, of these types, with zeros.
    fn clear(&mut self, variables: &[(u32, u32)], threads: u32) {
        const ACQUIRE_AND_RELEASE_WORKGROUP_MEMORY: u32 = 0x108;

        let (variable, ty) = self.code.local_index();
        let mut thread = self.value(Op::Load, ty, &[variable]);
        if ty != self.code.word_type() {
            thread = self.word(Op::Bitcast, &[thread]);
        }
        for &(variable, ty) in variables {
            let length =
                self.code.length(ty).ok().filter(|_| self.code.global(ty).op == Op::TypeArray);
            let element = length.map_or(ty, |_| self.code.part(ty, None));
            let pointer =
                self.code.declare(Op::TypePointer, &[StorageClass::Workgroup as u32, element]);
            let zero = self.code.declare(Op::ConstantNull, &[element]);
            let [end, step] = [length.map_or(1, u32::from), threads].map(|it| self.code.word(it));
            self.count([thread, end, step], |writer, index| {
                let place =
                    length.map(|_| writer.value(Op::AccessChain, pointer, &[variable, index]));
                writer.emit(Op::Store, &[place.unwrap_or(variable), zero]);
            });
        }
        let [scope, memory] =
            [spirv::Scope::Workgroup as u32, ACQUIRE_AND_RELEASE_WORKGROUP_MEMORY]
                .map(|it| self.code.word(it));
        self.emit(Op::ControlBarrier, &[scope, scope, memory]);
    }
}
