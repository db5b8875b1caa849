//! Which tensor or value each of a shader's variables takes: the one of its name, or the one that
//! the `bind` table gives.

use std::collections::HashSet;

use naga::{AddressSpace, ArraySize, GlobalVariable, Handle, Module, Override};
use naga::{Span, StorageAccess, Type, TypeInner};

use super::encode::Bytes;
use super::fault::Fault;
use super::layout;
use super::texture::TextureVariable;
use super::uniform::{self, AccessedMembers};
use kernelyard_core::error::{Error, Result, suggest};
use kernelyard_core::kernel::dtype::{Field, Layout};
use kernelyard_core::kernel::expression::Expression;
use kernelyard_core::kernel::source::{BindingContext, Bound, Buffer};
use kernelyard_core::kernel::texture::Sampler;
use kernelyard_core::kernel::{DType, Value};

pub struct Binding {
    pub resource: Resource,
    /// How it is declared: as a uniform, or as storage with this access.
    pub space: AddressSpace,
}

impl Binding {
    pub fn is_writable(&self) -> bool {
        match (&self.resource, self.space) {
            (Resource::Texture { variable, .. }, _) => variable.is_writable(),
            (_, AddressSpace::Storage { access }) => access.contains(StorageAccess::STORE),
            _ => false,
        }
    }

    /// The position of its tensor, if it takes one.
    pub(super) fn position(&self) -> Option<usize> {
        match self.resource {
            Resource::Buffer { position, .. } | Resource::Texture { position, .. } => {
                Some(position)
            }
            _ => None,
        }
    }
}

pub enum Resource {
    /// A tensor. Positions count the operation's tensors first, then the kernel's scratch tensors.
    Buffer {
        position: usize,
        extent: Extent,
    },
    /// A tensor that it takes as a texture.
    Texture {
        position: usize,
        variable: TextureVariable,
    },
    Sampler(Sampler),
    Values(Values),
    /// The device's error flags. The shader sets the first word if the driver cut a loop short.
    ErrorFlags,
}

/// A shader sees a tensor that ends in zeros up to a multiple of this, which is one `vec4`.
pub const PADDING: usize = 16;

pub fn padded(len: usize) -> usize {
    len.max(1).next_multiple_of(PADDING)
}

/// The sizes that a storage variable can have: a fixed part, then any number of elements.
#[derive(Clone, Copy)]
pub struct Extent {
    pub fixed: usize,
    /// 0 if the variable does not end in a runtime-sized array.
    pub stride: usize,
}

impl Extent {
    /// The bytes of a variable with one element.
    pub fn min_size(self) -> usize {
        (self.fixed + self.stride).next_multiple_of(4)
    }

    /// The last index of the runtime-sized array, in a variable of this many bytes. It saturates, so
    /// that `arrayLength` fits a `u32`.
    pub fn last_index(self, bytes: usize) -> u32 {
        let length = bytes.saturating_sub(self.fixed).checked_div(self.stride).unwrap_or(0);
        u32::try_from(length).unwrap_or(u32::MAX).saturating_sub(1)
    }

    /// The size to bind so that the shader sees all `len` bytes of a tensor. Fails if that size
    /// would reach past the tensor's padding.
    pub fn covering(self, len: usize) -> Result<usize> {
        let Self { fixed, stride } = self;
        let elements = len.saturating_sub(fixed).checked_next_multiple_of(stride).unwrap_or(0);
        let size = (fixed + elements).next_multiple_of(4).max(self.min_size());
        if (len..=padded(len)).contains(&size) {
            return Ok(size);
        }
        let takes = if stride == 0 { format!("{fixed}") } else { format!("elements of {stride}") };
        Err(Error::kernel(format!("it has {len} bytes, and the shader's variable takes {takes}")))
    }
}

/// A struct of numbers that each dispatch is given.
pub struct Values {
    size: usize,
    members: Vec<(Field, Expression)>,
}

impl Values {
    /// A struct of this size whose numbers the device supplies, and no expression does.
    pub(super) fn unbound(size: usize) -> Self {
        Self { size, members: Vec::new() }
    }

    /// An array with the value of each expression.
    pub(super) fn array(dtype: DType, expressions: &[Expression]) -> Self {
        let member = |(index, expression): (usize, &Expression)| {
            (Field { path: String::new(), offset: index * dtype.size(), dtype }, expression.clone())
        };
        let members = expressions.iter().enumerate().map(member).collect();
        Self { size: expressions.len() * dtype.size(), members }
    }

    pub(crate) fn packed_size(&self) -> usize {
        self.size.next_multiple_of(16)
    }

    pub fn pack(&self, frame: &[Value]) -> Result<Bytes> {
        let mut bytes = Bytes::from_elem(0, self.packed_size());
        for (field, expression) in &self.members {
            let place = &mut bytes[field.offset..];
            match number(expression, field.dtype, frame)? {
                (_, Some(whole)) if field.dtype == DType::I64 => {
                    place[..size_of::<i64>()].copy_from_slice(&whole.to_ne_bytes())
                }
                (number, _) => field.dtype.store(number, place),
            }
        }
        Ok(bytes)
    }
}

/// An expression's value, which must fit the type: as a float, and exactly if it is an integer.
fn number(expression: &Expression, dtype: DType, frame: &[Value]) -> Result<(f64, Option<i64>)> {
    let value = expression.value(frame)?;
    let value = value.as_i64().map_or(value, Value::Int);
    let number = value.cast(dtype).ok().and(value.as_f64()).map(|it| (it, value.as_i64()));
    number.ok_or_else(|| expression.error(frame, &format!("does not fit the shader's {dtype}")))
}

/// The variables that take a binding.
pub(super) fn resources(
    module: &Module,
) -> impl Iterator<Item = (Handle<GlobalVariable>, &GlobalVariable)> {
    let all = module.global_variables.iter();
    all.filter(|(_, variable)| {
        variable.binding.is_some() || variable.space == AddressSpace::Immediate
    })
}

/// What a variable can be called: its name, its only member's, its type's, and `GROUP.BINDING`.
/// A GLSL block may have no name of its own, and SPIR-V may have none at all.
pub(super) fn names(module: &Module, variable: &GlobalVariable) -> Vec<String> {
    let ty = &module.types[variable.ty];
    let member = match &ty.inner {
        TypeInner::Struct { members, .. } if members.len() == 1 => members[0].name.clone(),
        _ => None,
    };
    let number = variable
        .binding
        .map_or("push_constants".into(), |at| format!("{}.{}", at.group, at.binding));
    let all = [variable.name.clone(), member, ty.name.clone(), Some(number)];
    all.into_iter().flatten().filter(|name| !name.is_empty()).collect()
}

/// The names that fit more than one variable, such as the name of a struct type that two have.
pub(super) fn ambiguous_names(module: &Module) -> HashSet<String> {
    let mut seen = HashSet::new();
    // The last name is `GROUP.BINDING`. It is skipped, since aliases of one buffer share it on
    // purpose.
    let all = resources(module).flat_map(|(_, variable)| {
        HashSet::<String>::from_iter(names(module, variable).into_iter().rev().skip(1))
    });
    all.filter(|name| !seen.insert(name.clone())).collect()
}

fn override_names(item: &Override) -> Vec<String> {
    item.name.clone().into_iter().chain(item.id.map(|id| id.to_string())).collect()
}

/// The place and the name of each variable that takes a binding.
pub(super) fn declared(module: &Module) -> Vec<(Span, String)> {
    resources(module)
        .map(|(handle, variable)| {
            (module.global_variables.get_span(handle), names(module, variable).remove(0))
        })
        .collect()
}

/// Every key that a `bind` table could use for this module.
pub(super) fn keys(module: &Module) -> Vec<String> {
    let mut keys =
        Vec::from_iter(module.overrides.iter().flat_map(|(_, item)| override_names(item)));
    for (_, variable) in resources(module) {
        keys.extend(names(module, variable));
        if let TypeInner::Struct { members, .. } = &module.types[variable.ty].inner {
            keys.extend(members.iter().filter_map(|member| member.name.clone()));
            if extent(module, variable.ty).stride > 0 {
                continue;
            }
        } else if variable.space != AddressSpace::Uniform {
            continue;
        }
        let mut parts =
            Vec::from_iter(uniform::part_keys(module, variable, &names(module, variable)[0]));
        parts.sort_unstable();
        keys.extend(parts);
    }
    keys
}

/// What each of the [`resources`] is bound to.
pub(super) fn variables(
    module: &Module,
    ambiguous: &HashSet<String>,
    links: &BindingContext<'_>,
    accessed: &AccessedMembers<'_>,
) -> Result<Vec<Binding>, Fault> {
    let bind = |(handle, variable)| {
        binding(module, variable, ambiguous, links, accessed)
            .map_err(|message| (module.global_variables.get_span(handle), message))
    };
    let bindings: Vec<Binding> = resources(module).map(bind).collect::<Result<_, _>>()?;
    for (binding, (span, name)) in bindings.iter().zip(declared(module)) {
        if let Resource::Texture { position, variable } = binding.resource
            && variable.is_writable()
            && bindings.iter().filter(|other| other.position() == Some(position)).count() > 1
        {
            let why =
                format!("`{name}` is a texture that is written, so no other variable can be it");
            return Err((span, why));
        }
    }
    Ok(bindings)
}

const READ_ONLY: AddressSpace = AddressSpace::Storage { access: StorageAccess::LOAD };

fn binding(
    module: &Module,
    variable: &GlobalVariable,
    ambiguous: &HashSet<String>,
    links: &BindingContext<'_>,
    accessed: &AccessedMembers<'_>,
) -> Result<Binding, String> {
    let mut names = names(module, variable);
    names.extract_if(1.., |name| ambiguous.contains(name)).for_each(drop);
    let name = &names[0];
    let position = match links.bound(&names) {
        Some(&Bound::Buffer(position)) => Some(position),
        Some(_) => None,
        None => names
            .iter()
            .find_map(|name| links.buffers.iter().position(|buffer| buffer.name == name)),
    };
    let (extent, ty) = (extent(module, variable.ty), &module.types[variable.ty].inner);
    let values = |space| {
        let members = uniform::expressions(module, variable, &names, links, accessed)?;
        Ok(Binding { resource: Resource::Values(Values { size: extent.fixed, members }), space })
    };
    let is_array =
        matches!(module.types[innermost_type(module, variable.ty)].inner, TypeInner::Array { .. });
    match (variable.space, position) {
        (AddressSpace::Storage { access }, Some(position)) => {
            let buffer = &links.buffers[position];
            check_type(module, variable.ty, buffer).map_err(|why| format!("`{name}` {why}"))?;
            // The argument decides the access, since one buffer cannot be bound both read-only and
            // writable. Atomics always need a writable binding.
            let is_atomic = layout::scalars(module, variable.ty).iter().any(|&(_, atomic)| atomic);
            let writable = AddressSpace::Storage {
                access: access | StorageAccess::LOAD | StorageAccess::STORE,
            };
            let space = if buffer.access.writes() || is_atomic { writable } else { READ_ONLY };
            Ok(Binding { resource: Resource::Buffer { position, extent }, space })
        }
        (AddressSpace::Uniform, Some(position)) if !links.buffers[position].access.writes() => {
            check_type(module, variable.ty, &links.buffers[position])
                .map_err(|why| format!("`{name}` {why}"))?;
            Ok(Binding { resource: Resource::Buffer { position, extent }, space: READ_ONLY })
        }
        (AddressSpace::Uniform, None) => values(AddressSpace::Uniform),
        (AddressSpace::Immediate, None) => values(READ_ONLY),
        (READ_ONLY, None) if extent.stride == 0 && !is_array => values(READ_ONLY),
        (AddressSpace::Handle, _) if matches!(ty, TypeInner::Sampler { .. }) => {
            let resource = Resource::Sampler(sampler(ty, &names, links)?);
            Ok(Binding { resource, space: AddressSpace::Handle })
        }
        (AddressSpace::Handle, Some(position)) => {
            let variable = TextureVariable::new(ty, &links.buffers[position])
                .map_err(|why| format!("`{name}` {why}"))?;
            Ok(Binding {
                resource: Resource::Texture { position, variable },
                space: AddressSpace::Handle,
            })
        }
        (AddressSpace::Storage { .. } | AddressSpace::Handle, None) => Err(format!(
            "`{name}` is no tensor argument or scratch tensor{} (a `bind` table can say which it is)",
            suggest(name, links.buffers.iter().map(|buffer| buffer.name))
        )),
        (_, Some(_)) => {
            Err(format!("`{name}` is a tensor that is written, so it must be in storage"))
        }
        (_, None) => Err(format!("`{name}` is neither a storage nor a uniform variable")),
    }
}

fn sampler(
    ty: &TypeInner,
    names: &[String],
    links: &BindingContext<'_>,
) -> Result<Sampler, String> {
    let named = links.samplers.iter().find(|(name, _)| names.contains(name));
    match (links.bound(names), named) {
        _ if *ty != (TypeInner::Sampler { comparison: false }) => {
            Err(format!("`{}` is a sampler for depths, which no argument can be", names[0]))
        }
        (Some(&Bound::Sampler(sampler)), _) | (None, Some(&(_, sampler))) => Ok(sampler),
        _ => Err(format!("`{}` needs an argument with `type = \"sampler\"`", names[0])),
    }
}

/// Strips the single-member structs in which GLSL and SPIR-V wrap a buffer's contents.
pub(super) fn innermost_type(module: &Module, ty: Handle<Type>) -> Handle<Type> {
    match &module.types[ty].inner {
        TypeInner::Struct { members, .. } if members.len() == 1 => {
            innermost_type(module, members[0].ty)
        }
        _ => ty,
    }
}

fn extent(module: &Module, ty: Handle<Type>) -> Extent {
    let whole =
        || Extent { fixed: module.types[ty].inner.size(module.to_ctx()) as usize, stride: 0 };
    match &module.types[ty].inner {
        &TypeInner::Array { size: ArraySize::Dynamic, stride, .. } => {
            Extent { fixed: 0, stride: stride as usize }
        }
        TypeInner::Struct { members, .. } => {
            match members.last().map(|last| (last.offset, extent(module, last.ty))) {
                Some((offset, Extent { fixed, stride: stride @ 1.. })) => {
                    Extent { fixed: offset as usize + fixed, stride }
                }
                _ => whole(),
            }
        }
        _ => whole(),
    }
}

/// Fails if the shader's type for a buffer does not match the tensor's elements.
fn check_type(module: &Module, ty: Handle<Type>, buffer: &Buffer<'_>) -> Result<(), String> {
    let (Buffer { name, layout: expected, .. }, inner) = (buffer, innermost_type(module, ty));
    let (element, stride) = match module.types[inner].inner {
        TypeInner::Array { base, stride, .. } => (base, stride as usize),
        ref single => (inner, single.size(module.to_ctx()) as usize),
    };
    let scalars = layout::scalars(module, element);
    let is_32_bit_integer = |dtype: Option<DType>| matches!(dtype, Some(DType::I32 | DType::U32));
    let declared = || scalars[0].0.map_or("another type".into(), |dtype| dtype.to_string());
    if let DType::Struct(size) = expected.dtype {
        if !matches!(module.types[element].inner, TypeInner::Struct { .. }) {
            let (dtype, mut fields) = (scalars[0].0, expected.fields.iter());
            if is_32_bit_integer(dtype) || fields.any(|field| Some(field.dtype) == dtype) {
                return Ok(());
            }
            return Err(format!(
                "holds {} in the shader, but the structs of the argument `{name}` hold none",
                declared()
            ));
        }
        let places = |layout: &Layout| {
            Vec::from_iter(layout.fields.iter().map(|field| (field.offset, field.dtype)))
        };
        let is_same =
            stride == size && places(&layout::of_struct(module, element)?) == places(expected);
        return if is_same {
            Ok(())
        } else {
            Err(format!(
                "holds structs that are laid out otherwise than those of the argument `{name}`"
            ))
        };
    }

    // 32-bit integers may stand in for a type that shaders lack, such as `i8`. They may stand in
    // for `f32` only as atomics, which is how a shader adds floats atomically.
    let fits = |&(dtype, atomic): &(Option<DType>, bool)| {
        dtype == Some(expected.dtype)
            || (is_32_bit_integer(dtype) && (atomic || expected.dtype != DType::F32))
    };
    if !scalars.iter().any(fits) {
        return Err(format!(
            "holds {} in the shader, but the argument `{name}` holds {}",
            declared(),
            expected.dtype
        ));
    }
    let packed = layout::fields(module, element)
        .map_or(stride, |all| all.iter().map(|field| field.dtype.size()).sum());
    let is_plain = module.types[element].inner.scalar().is_some();
    match buffer.row.map(|row| row.saturating_mul(expected.dtype.size())) {
        row if is_plain && 2 * packed <= stride && row != Some(stride) => Err(format!(
            "has elements of {packed} bytes that are {stride} apart, as `std140` pads them, but the argument `{name}` is dense"
        )),
        Some(row) if row == packed && row != stride => Err(format!(
            "has elements {stride} bytes apart, as a `vec3` is padded, but the rows of `{name}` are {row} bytes long"
        )),
        _ => Ok(()),
    }
}

/// The value of each override that the kernel sets, under the key that wgpu knows it by.
pub(super) fn overrides(
    module: &Module,
    links: &BindingContext<'_>,
) -> Result<Vec<(String, f64)>, Fault> {
    let value = |item: &Override| -> Result<Option<(String, f64)>> {
        let names = override_names(item);
        let (Some(name), Some(key)) = (names.first(), names.last()) else { return Ok(None) };
        let expression = match links.bound(&names) {
            Some(Bound::Values(list)) if list.len() == 1 => Some(list[0].clone()),
            Some(_) => {
                return Err(Error::kernel(format!(
                    "`bind` must give the override `{name}` one number"
                )));
            }
            None => links.named(name),
        };
        match expression {
            None if item.init.is_some() => Ok(None),
            None => Err(Error::kernel(format!(
                "the override `{name}` has no value, and no parameter gives it one{}",
                suggest(name, links.constants().into_iter().map(|(name, _)| name))
            ))),
            Some(expression) if expression.slots().any(|slot| !links.constants.contains(&slot)) => {
                Err(Error::kernel(format!(
                    "the override `{name}` is fixed when the shader is compiled, and `{}` is not known by then; make it a uniform",
                    expression.text
                )))
            }
            Some(expression) => {
                let dtype = module.types[item.ty]
                    .inner
                    .scalar()
                    .and_then(layout::dtype)
                    .unwrap_or(DType::F64);
                Ok(Some((key.clone(), number(&expression, dtype, links.frame)?.0)))
            }
        }
    };
    let located = |(handle, item)| {
        value(item)
            .map_err(|error| (module.overrides.get_span(handle), error.to_string()))
            .transpose()
    };
    module.overrides.iter().filter_map(located).collect()
}
