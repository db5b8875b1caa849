//! Pointers, indexing, loads, stores and atomics.
//!
//! Every index is clamped, so no address is ever out of bounds. Past the end of a buffer, a user's
//! shader also reads zeros and writes nothing, as it does under Vulkan's robust buffer access.

use naga::{AddressSpace, AtomicFunction, Expression, GlobalVariable, Handle, MemoryDecorations};
use naga::{Scalar, ScalarKind, TypeInner, proc::TypeResolution};

use super::function::{Evaluated, FunctionWriter};
use super::text::emit;
use super::{Translated, constants, scalar, unsupported};

/// An address space of OpenCL. In CUDA the qualifiers are empty.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Space {
    Private,
    Workgroup,
    Buffer,
}

impl Space {
    pub fn qualifier(self) -> &'static str {
        match self {
            Self::Private => "PRIVATE",
            Self::Workgroup => "LOCAL",
            Self::Buffer => "GLOBAL",
        }
    }
}

#[derive(Clone)]
pub(super) struct Pointer {
    /// An lvalue. If its type has no fixed size, this is its first byte.
    pub place: String,
    pub space: Space,
    /// The last index of the runtime-sized array in its buffer.
    pub last: String,
    /// The variable that says whether the index into that array was in bounds.
    in_bounds: Option<String>,
}

impl Pointer {
    pub fn private(place: String) -> Self {
        Self { place, space: Space::Private, last: String::new(), in_bounds: None }
    }

    fn cast(&self, ty: &str) -> String {
        format!("({} {ty}*)&{}", self.space.qualifier(), self.place)
    }

    /// What goes before a statement that must not run out of bounds.
    fn guard(&self) -> String {
        self.in_bounds.as_ref().map_or(String::new(), |in_bounds| format!("if ({in_bounds}) "))
    }
}

impl FunctionWriter<'_, '_> {
    pub fn global(&self, handle: Handle<GlobalVariable>) -> Translated<Pointer> {
        let (variable, id) = (&self.module.global_variables[handle], handle.index());
        if variable.memory_decorations != MemoryDecorations::empty() {
            return unsupported("a `@coherent` or `@volatile` variable");
        }
        let space = match variable.space {
            AddressSpace::WorkGroup => Space::Workgroup,
            _ if self.program.is_buffer(variable) => Space::Buffer,
            _ => Space::Private,
        };
        Ok(Pointer {
            place: format!("(*g->x{id})"),
            space,
            last: format!("g->last{id}"),
            in_bounds: None,
        })
    }

    pub fn pointer(&self, handle: Handle<Expression>) -> Translated<Pointer> {
        match self.lookup(handle)? {
            Evaluated::Pointer(pointer) => Ok(pointer),
            Evaluated::Value(_) => unsupported("a pointer that is not to a variable"),
        }
    }

    /// The type that a pointer points to, or a value's own.
    pub fn pointee(&self, handle: Handle<Expression>) -> TypeResolution {
        self.ty(handle).pointer_base_type().unwrap_or_else(|| self.resolution(handle).clone())
    }

    fn is_sized(&self, ty: &TypeResolution) -> bool {
        ty.handle().is_none_or(|ty| self.types.is_sized(ty))
    }

    pub fn access_constant(
        &mut self,
        handle: Handle<Expression>,
        base: Handle<Expression>,
        index: u32,
    ) -> Translated {
        let whole = self.pointee(base);
        let TypeInner::Struct { members, .. } = whole.inner_with(&self.module.types) else {
            return self.access(handle, base, &format!("{index}u"));
        };
        match self.lookup(base)? {
            Evaluated::Value(value) => self.define(handle, &format!("{value}.m{index}")).map(drop),
            Evaluated::Pointer(pointer) if self.is_sized(&whole) => {
                self.define_pointer(handle, &format!("&{}.m{index}", pointer.place), pointer)
            }
            Evaluated::Pointer(pointer) => {
                let offset = members[index as usize].offset;
                self.define_pointer(handle, &format!("(&{} + {offset}u)", pointer.place), pointer)
            }
        }
    }

    pub fn access(
        &mut self,
        handle: Handle<Expression>,
        base: Handle<Expression>,
        index: &str,
    ) -> Translated {
        let whole = self.pointee(base);
        let whole = whole.inner_with(&self.module.types);
        let length = match *whole {
            TypeInner::Vector { size, .. } | TypeInner::Matrix { columns: size, .. } => size as u32,
            TypeInner::Array { base: element, size, .. } => match self.types.length(size)? {
                Some(length) => length,
                None => {
                    let array = self.pointer(base)?;
                    let first = array.cast(&self.types.element_name(element)?);
                    return self.access_buffer(handle, array, &first, index);
                }
            },
            _ => return unsupported("an index into this type"),
        };
        let constant = index.strip_suffix('u').and_then(|digits| digits.parse::<u32>().ok());
        let clamped = match constant {
            Some(index) => index.min(length - 1).to_string(),
            None => format!("clamp_index({index}, {}u)", length - 1),
        };
        let value = match self.lookup(base)? {
            Evaluated::Pointer(pointer) => {
                let element = self.types.element(whole, &pointer.place, &clamped);
                return self.define_pointer(handle, &format!("&{element}"), pointer);
            }
            // Selecting keeps the vector in registers, and indexing would move it to memory.
            Evaluated::Value(vector)
                if constant.is_none() && matches!(whole, TypeInner::Vector { .. }) =>
            {
                let cases =
                    (0..length - 1).map(|at| format!("{index} == {at} ? {vector}.c[{at}] : "));
                format!("{}{vector}.c[{}]", String::from_iter(cases), length - 1)
            }
            Evaluated::Value(value) => self.types.element(whole, &value, &clamped),
        };
        self.define(handle, &value).map(drop)
    }

    /// An element of a runtime-sized array. A slot has the address of its `vec3`.
    fn access_buffer(
        &mut self,
        handle: Handle<Expression>,
        mut array: Pointer,
        first: &str,
        index: &str,
    ) -> Translated {
        if !self.program.options.is_built_in {
            array.in_bounds =
                Some(self.temporary(Scalar::BOOL, &format!("(u32){index} <= {}", array.last)));
        }
        self.define_pointer(
            handle,
            &format!("({first} + clamp_index({index}, {}))", array.last),
            array,
        )
    }

    fn define_pointer(
        &mut self,
        handle: Handle<Expression>,
        address: &str,
        whole: Pointer,
    ) -> Translated {
        let part = self.pointee(handle);
        let name =
            if self.is_sized(&part) { self.types.resolved_name(&part)? } else { "char".into() };
        let (ty, id) = (format!("{} {name}*", whole.space.qualifier()), handle.index());
        emit!(self.text, "{ty} e{id} = ({ty}){address};");
        self.record(handle, Evaluated::Pointer(Pointer { place: format!("(*e{id})"), ..whole }));
        Ok(())
    }

    /// The lvalue to load or store. An atomic is volatile, so that it is never kept in a register.
    fn place(&self, handle: Handle<Expression>) -> Translated<String> {
        let pointer = self.pointer(handle)?;
        Ok(match *self.pointee(handle).inner_with(&self.module.types) {
            TypeInner::Atomic(ty) => {
                format!("*{}", pointer.cast(&format!("volatile {}", scalar::name(ty))))
            }
            _ => pointer.place,
        })
    }

    pub fn load(&mut self, handle: Handle<Expression>, pointer: Handle<Expression>) -> Translated {
        let name = self.define(handle, &self.place(pointer)?)?;
        // Loading first leaves no branch between one load and the next.
        if let Some(in_bounds) = self.pointer(pointer)?.in_bounds {
            let (ty, zero) = (
                self.types.resolved_name(self.resolution(handle))?,
                constants::zero(self.ty(handle)),
            );
            emit!(self.text, "if (!{in_bounds}) {{ {ty} zero = {zero}; {name} = zero; }}");
        }
        Ok(())
    }

    pub fn store(&mut self, to: Handle<Expression>, value: Handle<Expression>) -> Translated {
        let (pointer, place) = (self.pointer(to)?, self.place(to)?);
        let (ty, value) = (self.types.resolved_name(self.resolution(value))?, self.value(value)?);
        if pointer.space == Space::Buffer {
            emit!(self.text, "{}{}", pointer.guard(), self.types.store(&ty, &place, &value));
        } else {
            emit!(self.text, "{place} = {value};");
        }
        Ok(())
    }

    pub fn atomic(
        &mut self,
        pointer: Handle<Expression>,
        function: AtomicFunction,
        value: Handle<Expression>,
        result: Option<Handle<Expression>>,
    ) -> Translated {
        let (pointer, ty, mut value) =
            (self.pointer(pointer)?, self.scalar_type(value)?, self.value(value)?);
        let (name, compare) = match function {
            AtomicFunction::Add => ("Add", None),
            AtomicFunction::Subtract => {
                value = self.temporary(ty, &scalar::unary(naga::UnaryOperator::Negate, ty, &value));
                ("Add", None)
            }
            AtomicFunction::And => ("And", None),
            AtomicFunction::InclusiveOr => ("Or", None),
            AtomicFunction::ExclusiveOr => ("Xor", None),
            AtomicFunction::Min => ("Min", None),
            AtomicFunction::Max => ("Max", None),
            AtomicFunction::Exchange { compare: None } => ("Exch", None),
            AtomicFunction::Exchange { compare: Some(compare) } => {
                ("CAS", Some(self.value(compare)?))
            }
        };
        let (old, guard) = (self.temporary(ty, "0"), pointer.guard());
        let call = format!("ATOMIC_{}({name})", scalar::bits(ty));
        match name {
            "Add" if ty.kind == ScalarKind::Float => {
                let space = pointer.space.qualifier();
                emit!(
                    self.text,
                    "{guard}atomic_add_f32({space}, &{}, {value}, {old});",
                    pointer.place
                );
            }
            "Min" | "Max" => {
                emit!(self.text, "{guard}{old} = {call}(&{}, {value});", pointer.place)
            }
            // The others depend only on the bits, and not every type has its own.
            _ => {
                let operands = compare.iter().chain([&value]).map(|x| scalar::to_bits(ty, x));
                let address = pointer.cast(&scalar::name(scalar::word(ty)));
                let call = format!("{call}({address}, {})", super::text::join(operands, ", "));
                emit!(self.text, "{guard}{old} = {};", scalar::from_bits(ty, &call));
            }
        }
        let Some(result) = result else { return Ok(()) };
        let initializer = match compare {
            Some(compare) => self
                .types
                .initializer(self.ty(result), vec![old.clone(), format!("{old} == {compare}")]),
            None => old,
        };
        self.define(result, &initializer).map(drop)
    }
}
