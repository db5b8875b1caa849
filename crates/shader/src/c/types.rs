//! C types that lie in memory as WGSL's do.
//!
//! Every composite is a struct, so that it can be copied and returned. A vector's components are
//! `c[i]`, an array's elements and a matrix's columns `e[i]`, and a struct's members `m0`, `m1` and
//! so on. A `vec3` has no padding, since a member may follow it closely. As an element it is
//! wrapped in a *slot* that has.

use std::collections::{HashMap, HashSet};

use naga::proc::{IndexableLength, TypeResolution};
use naga::{ArraySize, CooperativeSize, Handle, Module, Scalar, StructMember, Type};
use naga::{TypeInner, VectorSize};

use super::text::{Text, emit, join};
use super::{Translated, scalar, unsupported, unsupported_case};

pub(super) struct Types<'a> {
    module: &'a Module,
    /// By handle. A type that ends in a runtime-sized array has no name.
    names: Vec<Option<String>>,
    /// Arrays by element and length. naga keeps an alias apart from the type that it stands for.
    arrays: HashMap<(String, u32), String>,
    declared: HashSet<String>,
    /// The types that contain padding. Each has a `store_NAME` that leaves the padding alone.
    padded: HashSet<String>,
    pub declarations: Text,
}

impl<'a> Types<'a> {
    pub fn new(module: &'a Module) -> Translated<Self> {
        let (names, arrays, declared, padded, declarations) = Default::default();
        let mut types = Self { module, names, arrays, declared, padded, declarations };
        for (handle, ty) in module.types.iter() {
            let name = types.declare(format!("t{}", handle.index()), &ty.inner)?;
            types.names.push(name);
        }
        Ok(types)
    }

    pub fn is_sized(&self, ty: Handle<Type>) -> bool {
        self.names[ty.index()].is_some()
    }

    pub fn name(&self, ty: Handle<Type>) -> Translated<String> {
        self.names[ty.index()].clone().map_or_else(|| unsupported("a value of no fixed size"), Ok)
    }

    pub fn resolved_name(&mut self, ty: &TypeResolution) -> Translated<String> {
        match ty {
            TypeResolution::Handle(ty) => self.name(*ty),
            TypeResolution::Value(inner) => self.unnamed(inner),
        }
    }

    /// What an array of this type is made of.
    pub fn element_name(&self, base: Handle<Type>) -> Translated<String> {
        let suffix = if is_vec3(&self.module.types[base].inner) { "_slot" } else { "" };
        Ok(self.name(base)? + suffix)
    }

    pub fn length(&self, size: ArraySize) -> Translated<Option<u32>> {
        match size.resolve(self.module.to_ctx()) {
            Ok(IndexableLength::Known(length)) => Ok(Some(length)),
            Ok(IndexableLength::Dynamic) => Ok(None),
            Err(error) => unsupported(format!("an array's size ({error})")),
        }
    }

    /// The statement that stores a value to a buffer.
    pub fn store(&self, name: &str, place: &str, value: &str) -> String {
        if self.padded.contains(name) {
            format!("store_{name}(&{place}, {value});")
        } else {
            format!("{place} = {value};")
        }
    }

    /// The initializer of a struct, an array or a matrix, from its members, elements or columns.
    pub fn initializer(&self, ty: &TypeInner, parts: Vec<String>) -> String {
        if let TypeInner::Struct { members, span } = ty {
            let with_gap = |(part, gap)| if gap > 0 { format!("{part}, {{0}}") } else { part };
            let parts = parts.into_iter().zip(self.gaps(members, *span)).map(with_gap);
            return format!("{{{}}}", join(parts, ", "));
        }
        let is_in_slots = self.has_slots(ty);
        let wrap = |part| if is_in_slots { format!("{{{part}}}") } else { part };
        format!("{{{{{}}}}}", join(parts.into_iter().map(wrap), ", "))
    }

    /// The initializer of a scalar, a vector or a matrix, from its scalars in column-major order.
    pub fn initializer_from_scalars(&self, ty: &TypeInner, scalars: &[String]) -> String {
        let vector = |scalars: &[String]| format!("{{{{{}}}}}", scalars.join(", "));
        match *ty {
            TypeInner::Scalar(_) => scalars.concat(),
            TypeInner::Matrix { rows, .. } => {
                self.initializer(ty, scalars.chunks(rows as usize).map(vector).collect())
            }
            _ => vector(scalars),
        }
    }

    /// A component, a column or an element of `whole`.
    pub fn element(&self, ty: &TypeInner, whole: &str, index: &str) -> String {
        match ty {
            TypeInner::Vector { .. } => format!("{whole}.c[{index}]"),
            _ if self.has_slots(ty) => format!("{whole}.e[{index}].v"),
            _ => format!("{whole}.e[{index}]"),
        }
    }

    pub fn has_slots(&self, ty: &TypeInner) -> bool {
        match *ty {
            TypeInner::Matrix { rows, .. } => rows == VectorSize::Tri,
            TypeInner::Array { base, .. } => is_vec3(&self.module.types[base].inner),
            _ => false,
        }
    }

    fn declare(&mut self, name: String, ty: &TypeInner) -> Translated<Option<String>> {
        match *ty {
            TypeInner::Array { base, size, .. } => {
                let Some(length) = self.length(size)? else { return Ok(None) };
                let key = (self.name(base)?, length);
                let name = self.arrays.entry(key).or_insert(name).clone();
                self.declare_array(&name, ty, &self.name(base)?, length);
                Ok(Some(name))
            }
            TypeInner::Struct { ref members, span } => {
                if !members.iter().all(|member| self.is_sized(member.ty)) {
                    return Ok(None);
                }
                self.declare_struct(&name, members, span).map(|()| Some(name))
            }
            TypeInner::Pointer { base, .. } => {
                Ok(self.names[base.index()].as_ref().map(|base| format!("{base}*")))
            }
            _ => self.unnamed(ty).map(Some),
        }
    }

    /// Names a type that needs no handle, and declares it on first use.
    fn unnamed(&mut self, ty: &TypeInner) -> Translated<String> {
        use CooperativeSize::Sixteen;

        Ok(match *ty {
            TypeInner::Scalar(scalar) | TypeInner::Atomic(scalar) => scalar::name(scalar),
            TypeInner::Vector { size, scalar } => self.vector(size, scalar),
            TypeInner::Matrix { columns, rows, scalar } => {
                let column = self.vector(rows, scalar);
                let name = format!("{column}x{}", columns as u32);
                self.declare_array(&name, ty, &column, columns as u32);
                name
            }
            TypeInner::CooperativeMatrix { columns: Sixteen, rows: Sixteen, scalar, .. } => {
                format!("Fragment<{}>", scalar::name(scalar))
            }
            TypeInner::CooperativeMatrix { .. } => {
                return unsupported("a cooperative matrix that is not 16×16");
            }
            _ => return unsupported_case("type", ty),
        })
    }

    /// Vectors are aligned to their size, so that each load or store is one instruction.
    fn vector(&mut self, size: VectorSize, scalar: Scalar) -> String {
        let (component, count) = (scalar::name(scalar), size as u32);
        let name = format!("{component}x{count}");
        if self.declared.insert(name.clone()) {
            let text = &mut self.declarations;
            let align = (count.next_power_of_two() * u32::from(scalar.width)).min(16);
            if size == VectorSize::Tri {
                emit!(text, "typedef struct {{ {component} c[3]; }} {name};");
                emit!(
                    text,
                    "typedef struct ALIGN({align}) {{ {name} v; {component} gap; }} {name}_slot;"
                );
            } else {
                emit!(text, "typedef struct ALIGN({align}) {{ {component} c[{count}]; }} {name};");
            }
        }
        name
    }

    fn declare_array(&mut self, name: &str, ty: &TypeInner, base: &str, length: u32) {
        if !self.declared.insert(name.into()) {
            return;
        }
        let suffix = if self.has_slots(ty) { "_slot" } else { "" };
        emit!(self.declarations, "typedef struct {{ {base}{suffix} e[{length}]; }} {name};");
        if self.has_slots(ty) || self.padded.contains(base) {
            let store =
                self.store(base, &self.element(ty, "(*to)", "i"), &self.element(ty, "from", "i"));
            self.declare_store(name, &format!("for (u32 i = 0; i < {length}u; i++) {store}"));
        }
    }

    fn declare_struct(&mut self, name: &str, members: &[StructMember], span: u32) -> Translated {
        let (mut fields, mut stores, mut is_padded) = (String::new(), String::new(), false);
        for (at, (member, gap)) in members.iter().zip(self.gaps(members, span)).enumerate() {
            let ty = self.name(member.ty)?;
            fields += &format!("{ty} m{at}; ");
            if gap > 0 {
                fields += &format!("char gap{at}[{gap}]; ");
            }
            stores += &self.store(&ty, &format!("to->m{at}"), &format!("from.m{at}"));
            is_padded |= gap > 0 || self.padded.contains(&ty);
        }
        emit!(self.declarations, "typedef struct {{ {fields}}} {name};");
        if is_padded {
            self.declare_store(name, &stores);
        }
        Ok(())
    }

    fn declare_store(&mut self, name: &str, body: &str) {
        emit!(
            self.declarations,
            "FUNCTION void store_{name}(GLOBAL {name}* to, {name} from) {{ {body} }}"
        );
        self.padded.insert(name.into());
    }

    /// The bytes of padding after each member.
    fn gaps(&self, members: &[StructMember], span: u32) -> Vec<u32> {
        let ends = members.iter().skip(1).map(|next| next.offset).chain([span]);
        let gap = |(member, end): (&StructMember, u32)| {
            let size = self.module.types[member.ty].inner.size(self.module.to_ctx());
            end.saturating_sub(member.offset + size)
        };
        members.iter().zip(ends).map(gap).collect()
    }
}

fn is_vec3(ty: &TypeInner) -> bool {
    matches!(ty, TypeInner::Vector { size: VectorSize::Tri, .. })
}
