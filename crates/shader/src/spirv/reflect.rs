//! A module's constants and variables in naga's terms, so that they are bound as WGSL's are.

use std::collections::HashMap;
use std::num::NonZero;

use naga::{AddressSpace, ArraySize, Expression, GlobalVariable, Handle, Module, Override};
use naga::{ResourceBinding, Scalar, ScalarKind, Span, StorageAccess, StructMember};
use naga::{Type, TypeInner, VectorSize};
use spirv::{Decoration, Op, StorageClass};

use super::module::Spirv;
use crate::memory::Memory;

/// A type, with its bytes and its alignment.
type SizedType = (Handle<Type>, u32, u32);

/// What a type inherits from the variable or the struct member that holds it.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct Decorations {
    is_atomic: bool,
    matrix_stride: Option<u32>,
    is_row_major: bool,
}

struct Types<'a> {
    code: &'a Spirv,
    module: &'a mut Module,
    known: HashMap<(u32, Decorations), SizedType>,
}

impl Spirv {
    /// Adds an override for each specialization constant. `locate` finds a name in the source.
    pub(crate) fn describe_constants(
        &self,
        module: &mut Module,
        locate: impl Fn(&str) -> Span,
    ) -> Result<(), String> {
        for (number, (ty, name)) in self.specializations() {
            let (ty, ..) = Types::new(self, module).get(ty, Decorations::default())?;
            // This only records that a default exists. Its value is never read.
            let init = module.global_expressions.append(Expression::ZeroValue(ty), Span::UNDEFINED);
            let item =
                Override { name: name.cloned(), id: number.try_into().ok(), ty, init: Some(init) };
            module.overrides.append(item, name.map_or(Span::UNDEFINED, |name| locate(name)));
        }
        Ok(())
    }

    /// Adds each variable that takes a binding and is wanted, and returns their ids.
    pub(crate) fn describe_variables(
        &self,
        module: &mut Module,
        is_wanted: impl Fn(u32) -> bool,
        locate: impl Fn(&str) -> Span,
    ) -> Result<Vec<u32>, String> {
        let (mut types, mut ids, atomic) =
            (Types::new(self, module), Vec::new(), self.atomic_variables());
        for (id, class, held) in self.variables().filter(|&(id, ..)| is_wanted(id)) {
            let Some(space) = self.space(id, class, held) else { continue };
            let (ty, ..) = types.get(
                held,
                Decorations { is_atomic: atomic.contains(&id), ..Decorations::default() },
            )?;
            let number = |kind| self.decoration((id, None), kind).unwrap_or(0);
            let (group, binding) = (number(Decoration::DescriptorSet), number(Decoration::Binding));
            let name = self.name(id, None);
            let span =
                name.clone().or(self.name(held, None)).map_or(Span::UNDEFINED, |it| locate(&it));
            let variable = GlobalVariable {
                name,
                space,
                binding: (space != AddressSpace::Immediate)
                    .then_some(ResourceBinding { group, binding }),
                ty,
                init: None,
                memory_decorations: Default::default(),
            };
            types.module.global_variables.append(variable, span);
            ids.push(id);
        }
        Ok(ids)
    }

    pub(crate) fn memory(&self) -> Result<Memory, String> {
        let mut memory = Memory::default();
        let all = self.globals.values().chain(self.instructions());
        for variable in all.filter(|it| it.op == Op::Variable) {
            let add = match StorageClass::from_u32(variable.at(2)) {
                Some(StorageClass::Workgroup) => Memory::add_shared,
                Some(StorageClass::Private | StorageClass::Function) => Memory::add_private,
                _ => continue,
            };
            add(&mut memory, self.size_of(self.global(variable.at(0)).at(2))?);
        }
        Ok(memory)
    }

    pub(super) fn size_of(&self, ty: u32) -> Result<u32, String> {
        Ok(Types::new(self, &mut Module::default()).get(ty, Decorations::default())?.1)
    }

    pub(super) fn name(&self, id: u32, member: Option<u32>) -> Option<String> {
        self.names.get(&(id, member)).filter(|name| !name.is_empty()).cloned()
    }

    /// A variable's address space, or `None` if it takes no binding.
    fn space(&self, id: u32, class: StorageClass, held: u32) -> Option<AddressSpace> {
        let has = |target, kind| self.decoration(target, kind).is_some();
        let block = self.global(held);
        Some(match class {
            StorageClass::PushConstant => AddressSpace::Immediate,
            StorageClass::Uniform | StorageClass::StorageBuffer if block.op == Op::TypeStruct => {
                if class == StorageClass::Uniform && !has((held, None), Decoration::BufferBlock) {
                    return Some(AddressSpace::Uniform);
                }
                let mut members =
                    (0..block.rest(1).len() as u32).map(|member| (held, Some(member)));
                let is_read_only = has((id, None), Decoration::NonWritable)
                    || members.all(|member| has(member, Decoration::NonWritable));
                let store =
                    if is_read_only { StorageAccess::empty() } else { StorageAccess::STORE };
                AddressSpace::Storage { access: StorageAccess::LOAD | store }
            }
            // Arrays of buffers, images and samplers.
            StorageClass::Uniform | StorageClass::StorageBuffer | StorageClass::UniformConstant => {
                AddressSpace::Handle
            }
            _ => return None,
        })
    }
}

impl<'a> Types<'a> {
    fn new(code: &'a Spirv, module: &'a mut Module) -> Self {
        Self { code, module, known: HashMap::new() }
    }

    /// Converts a type. Offsets and strides that have no decoration follow `std430`.
    fn get(&mut self, id: u32, inherited: Decorations) -> Result<SizedType, String> {
        if let Some(&sized) = self.known.get(&(id, inherited)) {
            return Ok(sized);
        }
        let (code, it) = (self.code, self.code.global(id));
        let sized = match it.op {
            Op::TypeBool | Op::TypeInt | Op::TypeFloat => {
                let (scalar, bytes) = self.scalar(id);
                let inner = if inherited.is_atomic {
                    TypeInner::Atomic(scalar)
                } else {
                    TypeInner::Scalar(scalar)
                };
                (self.add(None, inner), bytes, bytes)
            }
            Op::TypeVector => {
                let ((scalar, bytes), size) = (self.scalar(it.at(1)), vector_size(it.at(2))?);
                let handle = self.add(None, TypeInner::Vector { size, scalar });
                (handle, bytes * it.at(2), bytes * it.at(2).next_power_of_two())
            }
            Op::TypeMatrix => self.matrix(id, inherited)?,
            Op::TypeArray | Op::TypeRuntimeArray => {
                let (base, bytes, alignment) = self.get(it.at(1), inherited)?;
                let stride = code.decoration((id, None), Decoration::ArrayStride);
                let stride =
                    stride.or(bytes.checked_next_multiple_of(alignment)).ok_or(TOO_LARGE)?;
                let count = if it.op == Op::TypeArray { Some(code.length(id)?) } else { None };
                let size = count.map_or(ArraySize::Dynamic, ArraySize::Constant);
                let bytes = stride.checked_mul(count.map_or(1, u32::from)).ok_or(TOO_LARGE)?;
                (self.add(None, TypeInner::Array { base, size, stride }), bytes, alignment)
            }
            Op::TypeStruct => self.structure(id, inherited)?,
            _ => (self.add(None, TypeInner::Sampler { comparison: false }), 0, 1),
        };
        self.known.insert((id, inherited), sized);
        Ok(sized)
    }

    fn scalar(&self, id: u32) -> (Scalar, u32) {
        let it = self.code.global(id);
        let kind = match (it.op, it.at(2)) {
            (Op::TypeFloat, _) => ScalarKind::Float,
            (Op::TypeInt, 0) => ScalarKind::Uint,
            (Op::TypeInt, _) => ScalarKind::Sint,
            _ => return (Scalar::BOOL, 4),
        };
        let bytes = (it.at(1) / 8).clamp(1, 8);
        (Scalar { kind, width: bytes as u8 }, bytes)
    }

    /// A matrix whose layout differs from WGSL's becomes an array of columns, with matching
    /// strides.
    fn matrix(&mut self, id: u32, inherited: Decorations) -> Result<SizedType, String> {
        let (it, column) = (self.code.global(id), self.code.global(self.code.global(id).at(1)));
        let ((scalar, bytes), columns, rows) =
            (self.scalar(column.at(1)), vector_size(it.at(2))?, vector_size(column.at(2))?);
        let usual = bytes * (rows as u32).next_power_of_two();
        let stride = inherited.matrix_stride.unwrap_or(usual);
        if stride == usual && !inherited.is_row_major {
            let handle = self.add(None, TypeInner::Matrix { columns, rows, scalar });
            return Ok((handle, usual * columns as u32, usual));
        }
        let (strides, lines) = if inherited.is_row_major {
            ([stride, bytes], rows)
        } else {
            ([bytes, stride], columns)
        };
        let mut base = self.add(None, TypeInner::Scalar(scalar));
        for (count, stride) in [rows, columns].into_iter().zip(strides) {
            let size = NonZero::new(count as u32).map_or(ArraySize::Dynamic, ArraySize::Constant);
            base = self.add(None, TypeInner::Array { base, size, stride });
        }
        stride.checked_mul(4).ok_or(TOO_LARGE)?;
        Ok((base, stride * lines as u32, bytes))
    }

    fn structure(&mut self, id: u32, inherited: Decorations) -> Result<SizedType, String> {
        let (code, mut members, mut end, mut widest) = (self.code, Vec::new(), 0u32, 1);
        for (index, &ty) in (0..).zip(code.global(id).rest(1)) {
            let decoration = |kind| code.decoration((id, Some(index)), kind);
            let matrix_stride = decoration(Decoration::MatrixStride);
            let is_row_major = decoration(Decoration::RowMajor).is_some();
            let (ty, bytes, alignment) =
                self.get(ty, Decorations { matrix_stride, is_row_major, ..inherited })?;
            let offset = decoration(Decoration::Offset).or(end.checked_next_multiple_of(alignment));
            let offset = offset.ok_or(TOO_LARGE)?;
            (end, widest) =
                (end.max(offset.checked_add(bytes).ok_or(TOO_LARGE)?), widest.max(alignment));
            members.push(StructMember {
                name: code.name(id, Some(index)),
                ty,
                binding: None,
                offset,
            });
        }
        let span = end.checked_next_multiple_of(widest).ok_or(TOO_LARGE)?;
        Ok((self.add(code.name(id, None), TypeInner::Struct { members, span }), span, widest))
    }

    fn add(&mut self, name: Option<String>, inner: TypeInner) -> Handle<Type> {
        self.module.types.insert(Type { name, inner }, Span::UNDEFINED)
    }
}

const TOO_LARGE: &str = "one of its types takes 4 GiB or more";

impl Spirv {
    pub(super) fn length(&self, array: u32) -> Result<NonZero<u32>, String> {
        let length = self.global(array).at(2);
        self.constant_u32(length).and_then(NonZero::new).ok_or_else(|| {
            let name =
                self.name(length, None).map(|name| format!(", `{name}`,")).unwrap_or_default();
            format!("the length of an array{name} must be a whole number from 1 up")
        })
    }
}

fn vector_size(count: u32) -> Result<VectorSize, String> {
    match count {
        2 => Ok(VectorSize::Bi),
        3 => Ok(VectorSize::Tri),
        4 => Ok(VectorSize::Quad),
        _ => Err(format!("a vector or a matrix cannot have {count} parts")),
    }
}
