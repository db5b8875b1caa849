//! Which tensor or value each of a shader's variables takes: the one of its name, or the one that
//! the `bind` table gives.

use std::cell::LazyCell;
use std::collections::HashSet;
use std::sync::Arc;

use indexmap::IndexMap;
use naga::{AddressSpace, ArraySize, GlobalVariable, Handle, Module, Override};
use naga::{Span, StorageAccess, Type, TypeInner};

use super::{Constants, Fault, layout};
use crate::error::{Error, Result, suggest};
use crate::kernel::dtype::{Field, Layout};
use crate::kernel::expression::{Expression, Known, Scope};
use crate::kernel::{Access, DType, Value, padded};

/// What a shader can be bound to.
pub(in crate::kernel) struct Links<'a> {
    pub scope: &'a Scope,
    pub frame: &'a [Value],
    /// The slots whose values are fixed when it is compiled.
    pub constants: &'a [usize],
    /// The operation's tensors, then the kernel's scratch.
    pub buffers: &'a [Buffer<'a>],
    pub table: &'a IndexMap<String, Bound>,
}

pub(in crate::kernel) struct Buffer<'a> {
    pub name: &'a str,
    pub access: Access,
    pub layout: Arc<Layout>,
    /// The length of its last axis, where the signature gives a number.
    pub row: Option<usize>,
}

/// An entry of a `bind` table.
#[derive(Debug, Clone)]
pub(in crate::kernel) enum Bound {
    Buffer(usize),
    Values(Vec<Expression>),
}

impl Bound {
    /// Its expressions. A buffer has none.
    pub fn values(&self) -> &[Expression] {
        match self {
            Self::Values(list) => list,
            Self::Buffer(_) => &[],
        }
    }
}

pub(crate) struct Binding {
    pub resource: Resource,
    /// How it is declared: as a uniform, or as storage with this access.
    pub space: AddressSpace,
}

impl Binding {
    pub fn is_writable(&self) -> bool {
        matches!(self.space, AddressSpace::Storage { access } if access.contains(StorageAccess::STORE))
    }
}

pub(crate) enum Resource {
    /// One of the operation's tensors, or past those, of the kernel's scratch.
    Buffer {
        position: usize,
        extent: Extent,
    },
    Values(Values),
    /// The device's words, of which the first says that a loop was cut short.
    Alarm,
}

/// The sizes that a storage variable can have: a fixed part, then any number of elements.
#[derive(Clone, Copy)]
pub(crate) struct Extent {
    pub fixed: usize,
    /// 0 where no array of open length follows.
    pub stride: usize,
}

impl Extent {
    /// The bytes of a variable with one element.
    pub fn least(self) -> usize {
        (self.fixed + self.stride).next_multiple_of(4)
    }

    /// The bytes that hold every element of a tensor of `len`, if its padding has room for them.
    pub fn covering(self, len: usize) -> Result<usize> {
        let Self { fixed, stride } = self;
        let elements = len.saturating_sub(fixed).checked_next_multiple_of(stride).unwrap_or(0);
        let size = (fixed + elements).next_multiple_of(4).max(self.least());
        if (len..=padded(len)).contains(&size) {
            return Ok(size);
        }
        let takes = if stride == 0 { format!("{fixed}") } else { format!("elements of {stride}") };
        Err(Error::kernel(format!("it has {len} bytes, and the shader's variable takes {takes}")))
    }
}

/// A struct of numbers that each dispatch is given.
pub(crate) struct Values {
    size: usize,
    members: Vec<(Field, Expression)>,
}

impl Values {
    pub fn pack(&self, frame: &[Value]) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.size.next_multiple_of(16)];
        for (field, expression) in &self.members {
            let number = number(expression, field.dtype, frame)?;
            field.dtype.store(number, &mut bytes[field.offset..]);
        }
        Ok(bytes)
    }
}

fn number(expression: &Expression, dtype: DType, frame: &[Value]) -> Result<f64> {
    let value = expression.value(frame)?;
    let value = value.as_i64().map_or(value, Value::Int);
    let number = value.cast(dtype).ok().and(value.as_f64());
    number.ok_or_else(|| expression.error(frame, &format!("does not fit the shader's {dtype}")))
}

impl<'a> Links<'a> {
    pub(super) fn constants(&self) -> Constants<'a> {
        self.constants.iter().map(|&slot| (self.scope.name(slot), &self.frame[slot])).collect()
    }

    fn bound<'k>(&self, keys: impl IntoIterator<Item = &'k String>) -> Option<&Bound> {
        keys.into_iter().find_map(|key| self.table.get(key))
    }

    fn named(&self, name: &str) -> Option<Expression> {
        self.scope.slot(name)?;
        self.scope.parse(name, "the shader".into(), Known::PerDispatch).ok()
    }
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

/// Gives the names of the members that any code picks out of a struct which a type is or holds.
type Picked<'a> = dyn Fn(Handle<Type>) -> HashSet<&'a str> + 'a;

/// What a variable can be called: its name, its only member's, its type's, and `GROUP.BINDING`.
/// A GLSL block may have no name of its own, and SPIR-V may have none at all.
fn names(module: &Module, variable: &GlobalVariable) -> Vec<String> {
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

/// The names that several variables answer to, as those of one struct do.
pub(super) fn shared_names(module: &Module) -> HashSet<String> {
    let mut seen = HashSet::new();
    // The last is its number, which aliases of one buffer share on purpose.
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

pub(super) fn keys(module: &Module) -> Vec<String> {
    let mut keys =
        Vec::from_iter(module.overrides.iter().flat_map(|(_, item)| override_names(item)));
    for (_, variable) in resources(module) {
        keys.extend(names(module, variable));
        if let TypeInner::Struct { members, .. } = &module.types[variable.ty].inner {
            keys.extend(members.iter().filter_map(|member| member.name.clone()));
        }
    }
    keys
}

/// What each of the [`resources`] is bound to.
pub(super) fn variables(
    module: &Module,
    shared: &HashSet<String>,
    links: &Links<'_>,
    picked: &Picked<'_>,
) -> Result<Vec<Binding>, Fault> {
    let bind = |(handle, variable)| {
        binding(module, variable, shared, links, picked)
            .map_err(|message| (module.global_variables.get_span(handle), message))
    };
    resources(module).map(bind).collect()
}

const READ_ONLY: AddressSpace = AddressSpace::Storage { access: StorageAccess::LOAD };

fn binding(
    module: &Module,
    variable: &GlobalVariable,
    shared: &HashSet<String>,
    links: &Links<'_>,
    picked: &Picked<'_>,
) -> Result<Binding, String> {
    let mut names = names(module, variable);
    names.extract_if(1.., |name| shared.contains(name)).for_each(drop);
    let name = &names[0];
    let position = match links.bound(&names) {
        Some(&Bound::Buffer(position)) => Some(position),
        Some(Bound::Values(_)) => None,
        None => names
            .iter()
            .find_map(|name| links.buffers.iter().position(|buffer| buffer.name == name)),
    };
    let extent = extent(module, variable.ty);
    let values = |space| {
        Ok(Binding {
            resource: Resource::Values(values(module, variable, &names, links, picked)?),
            space,
        })
    };
    let is_array =
        matches!(module.types[unwrapped(module, variable.ty)].inner, TypeInner::Array { .. });
    match (variable.space, position) {
        (AddressSpace::Storage { access }, Some(position)) => {
            let buffer = &links.buffers[position];
            check_type(module, variable.ty, buffer).map_err(|why| format!("`{name}` {why}"))?;
            // One buffer cannot be bound both ways at once, and only a writable one has atomics.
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
        (AddressSpace::Handle, _) => Err(format!(
            "`{name}` is a texture, a sampler or an array of buffers, which no argument can be"
        )),
        (AddressSpace::Storage { .. }, None) => Err(format!(
            "`{name}` is no tensor argument or scratch tensor{} (a `bind` table can say which it is)",
            suggest(name, links.buffers.iter().map(|buffer| buffer.name))
        )),
        (_, Some(_)) => {
            Err(format!("`{name}` is a tensor that is written, so it must be in storage"))
        }
        (_, None) => Err(format!("`{name}` is neither a storage nor a uniform variable")),
    }
}

/// A type without the structs of one member around it, as GLSL and SPIR-V have.
fn unwrapped(module: &Module, ty: Handle<Type>) -> Handle<Type> {
    match &module.types[ty].inner {
        TypeInner::Struct { members, .. } if members.len() == 1 => unwrapped(module, members[0].ty),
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

/// Whether the shader would read a tensor's bytes as what they are.
fn check_type(module: &Module, ty: Handle<Type>, buffer: &Buffer<'_>) -> Result<(), String> {
    let (Buffer { name, layout: held, .. }, inner) = (buffer, unwrapped(module, ty));
    let (element, stride) = match module.types[inner].inner {
        TypeInner::Array { base, stride, .. } => (base, stride as usize),
        ref single => (inner, single.size(module.to_ctx()) as usize),
    };
    let scalars = layout::scalars(module, element);
    let is_word = |dtype: Option<DType>| matches!(dtype, Some(DType::I32 | DType::U32));
    let declared = || scalars[0].0.map_or("another type".into(), |dtype| dtype.to_string());
    if let DType::Struct(size) = held.dtype {
        if !matches!(module.types[element].inner, TypeInner::Struct { .. }) {
            let (dtype, mut fields) = (scalars[0].0, held.fields.iter());
            return match is_word(dtype) || fields.any(|field| Some(field.dtype) == dtype) {
                true => Ok(()),
                false => Err(format!(
                    "holds {} in the shader, but the structs of the argument `{name}` hold none",
                    declared()
                )),
            };
        }
        let places = |layout: &Layout| {
            Vec::from_iter(layout.fields.iter().map(|field| (field.offset, field.dtype)))
        };
        let is_same =
            stride == size && places(&layout::of_struct(module, element)?) == places(held);
        return if is_same {
            Ok(())
        } else {
            Err(format!(
                "holds structs that are laid out otherwise than those of the argument `{name}`"
            ))
        };
    }

    // Words serve for a type that a shader lacks, and atomics for a float that it cannot add to.
    let fits = |&(dtype, atomic): &(Option<DType>, bool)| {
        dtype == Some(held.dtype) || (is_word(dtype) && (atomic || held.dtype != DType::F32))
    };
    if !scalars.iter().any(fits) {
        return Err(format!(
            "holds {} in the shader, but the argument `{name}` holds {}",
            declared(),
            held.dtype
        ));
    }
    let packed = layout::fields(module, element)
        .map_or(stride, |all| all.iter().map(|field| field.dtype.size()).sum());
    let is_plain = module.types[element].inner.scalar().is_some();
    match buffer.row.map(|row| row.saturating_mul(held.dtype.size())) {
        row if is_plain && 2 * packed <= stride && row != Some(stride) => Err(format!(
            "has elements of {packed} bytes that are {stride} apart, as `std140` pads them, but the argument `{name}` is dense"
        )),
        Some(row) if row == packed && row != stride => Err(format!(
            "has elements {stride} bytes apart, as a `vec3` is padded, but the rows of `{name}` are {row} bytes long"
        )),
        _ => Ok(()),
    }
}

fn values(
    module: &Module,
    variable: &GlobalVariable,
    names: &[String],
    links: &Links<'_>,
    picked: &Picked<'_>,
) -> Result<Values, String> {
    let fields =
        layout::fields(module, variable.ty).map_err(|why| format!("`{}`: {why}", names[0]))?;
    let is_struct = matches!(module.types[variable.ty].inner, TypeInner::Struct { .. });
    // Each group of fields takes one entry of the table: the whole variable's, or a member's.
    let whole = links.bound(names);
    let member = |field: &Field| match field.path.split(['.', '[']).nth(1) {
        Some(member) if is_struct && whole.is_none() => member.to_owned(),
        _ => names[0].clone(),
    };
    let picked = LazyCell::new(|| picked(variable.ty));
    let mut members = Vec::new();
    for group in fields.chunk_by(|a, b| member(a) == member(b)) {
        let name = member(&group[0]);
        let expressions = match whole.or(links.table.get(&name)) {
            Some(Bound::Values(list)) if list.len() <= group.len() => list.clone(),
            Some(_) => {
                return Err(format!("`bind` must give `{name}` at most {} numbers", group.len()));
            }
            None => Vec::new(),
        };
        for (index, field) in group.iter().enumerate() {
            let last =
                field.path.rsplit('.').next().filter(|last| !last.is_empty()).unwrap_or(&name);
            let is_axis = matches!(last, "x" | "y" | "z" | "w") && group.len() > 1;
            let by_name = || links.named(last).filter(|_| expressions.is_empty() && !is_axis);
            match expressions.get(index).cloned().or_else(by_name) {
                Some(expression) => members.push((field.clone(), expression)),
                None if layout::padding_names(field).any(|name| !picked.contains(name)) => {}
                None if group.len() > 1 || last.parse::<usize>().is_ok() => {
                    let (key, count) = if name.parse::<usize>().is_ok() {
                        (&names[names.len() - 1], fields.len())
                    } else {
                        (&name, group.len())
                    };
                    return Err(format!("`bind` must give `{key}` a list of {count} numbers"));
                }
                None => {
                    return Err(format!(
                        "the uniform `{last}` is no dimension, scalar or parameter{} (a `bind` table can give its value)",
                        suggest(last, links.scope.names())
                    ));
                }
            }
        }
    }
    Ok(Values { size: extent(module, variable.ty).fixed, members })
}

/// The value of each override that the kernel sets, under the key that wgpu knows it by.
pub(super) fn overrides(module: &Module, links: &Links<'_>) -> Result<Vec<(String, f64)>, Fault> {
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
                Ok(Some((key.clone(), number(&expression, dtype, links.frame)?)))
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
