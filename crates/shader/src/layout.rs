//! How a shader's types lie in memory.

use indexmap::IndexSet;
use naga::{ArraySize, Handle, Module, Scalar, Type, TypeInner};

use kernelyard_core::kernel::DType;
use kernelyard_core::kernel::dtype::{Field, Layout};

/// The most scalars in one struct or one uniform.
const MAX_FIELDS: usize = 4096;

/// Every scalar in a type, including members that are only padding.
pub(super) fn fields(module: &Module, ty: Handle<Type>) -> Result<Vec<Field>, String> {
    let mut fields = Vec::new();
    add_fields(module, ty, String::new(), 0, &mut fields).map(|()| fields)
}

fn add_fields(
    module: &Module,
    ty: Handle<Type>,
    path: String,
    offset: u32,
    all: &mut Vec<Field>,
) -> Result<(), String> {
    let mut add = |path: String, offset: u32, scalar: Scalar| {
        let dtype = dtype(scalar)
            .ok_or_else(|| format!("`{path}` is of a type that no argument can have"))?;
        all.push(Field { path, offset: offset as usize, dtype });
        if all.len() > MAX_FIELDS {
            Err(format!("it holds over {MAX_FIELDS} numbers"))
        } else {
            Ok(())
        }
    };
    match module.types[ty].inner {
        TypeInner::Scalar(scalar) | TypeInner::Atomic(scalar) => add(path, offset, scalar),
        TypeInner::Vector { size, scalar } => {
            ('x'..='z').chain(['w']).zip(0..size as u32).try_for_each(|(axis, at)| {
                add(format!("{path}.{axis}"), offset + at * u32::from(scalar.width), scalar)
            })
        }
        TypeInner::Matrix { columns, rows, scalar } => {
            let (rows, stride) = (rows as u32, (rows as u32).next_power_of_two());
            (0..columns as u32 * rows).map(|at| (at / rows, at % rows)).try_for_each(
                |(column, row)| {
                    add(
                        format!("{path}[{column}][{row}]"),
                        offset + (column * stride + row) * u32::from(scalar.width),
                        scalar,
                    )
                },
            )
        }
        TypeInner::Array { base, size, stride } => {
            let count = if let ArraySize::Constant(count) = size { count.get() } else { 1 };
            (0..count).try_for_each(|at| {
                add_fields(module, base, format!("{path}[{at}]"), offset + at * stride, all)
            })
        }
        TypeInner::Struct { ref members, .. } => {
            members.iter().enumerate().try_for_each(|(at, member)| {
                let name = member.name.clone().unwrap_or_else(|| at.to_string());
                add_fields(module, member.ty, format!("{path}.{name}"), offset + member.offset, all)
            })
        }
        _ => Err("only numbers, and arrays and structs of them, can be bound".into()),
    }
}

/// A type and all the types nested in it, each listed once.
pub(super) fn types_within(module: &Module, ty: Handle<Type>) -> IndexSet<Handle<Type>> {
    let (mut types, mut next) = (IndexSet::from([ty]), 0);
    while let Some(&ty) = types.get_index(next) {
        next += 1;
        match module.types[ty].inner {
            TypeInner::Array { base, .. } => _ = types.insert(base),
            TypeInner::Struct { ref members, .. } => {
                types.extend(members.iter().map(|member| member.ty))
            }
            _ => {}
        }
    }
    types
}

/// The scalar types within a type, and whether each is atomic. Unlike [`fields`], this does not
/// unroll arrays, so it has no size limit.
pub(super) fn scalars(module: &Module, ty: Handle<Type>) -> Vec<(Option<DType>, bool)> {
    let describe = |ty: Handle<Type>| match module.types[ty].inner {
        TypeInner::Array { .. } | TypeInner::Struct { .. } => None,
        TypeInner::Atomic(scalar) => Some((dtype(scalar), true)),
        // Shaders have no bf16, and hold its bits in a `u16`.
        ref other if other.scalar() == Some(Scalar::U16) => Some((Some(DType::BF16), false)),
        ref other => Some((other.scalar().and_then(dtype), false)),
    };
    types_within(module, ty).into_iter().filter_map(describe).collect()
}

pub(super) fn dtype(scalar: Scalar) -> Option<DType> {
    match scalar {
        Scalar::F16 => Some(DType::F16),
        Scalar::F32 => Some(DType::F32),
        Scalar::F64 => Some(DType::F64),
        Scalar::I32 => Some(DType::I32),
        Scalar::U32 => Some(DType::U32),
        Scalar::I64 => Some(DType::I64),
        Scalar::BOOL => Some(DType::Bool),
        _ => None,
    }
}

/// The members on a field's path whose names mark them as padding, such as `_unused` or `pad2`.
pub(super) fn padding_names(field: &Field) -> impl Iterator<Item = &str> {
    field.path.split(['.', '[']).filter(|name| {
        let stem = name.trim_matches(|c: char| c.is_ascii_digit() || c == '_').to_lowercase();
        (name.starts_with('_') && stem.is_empty())
            || matches!(&*stem, "pad" | "padding" | "unused" | "reserved")
    })
}

pub(super) fn of_struct(module: &Module, ty: Handle<Type>) -> Result<Layout, String> {
    let mut fields = fields(module, ty)?;
    fields.retain(|field| padding_names(field).next().is_none());
    Ok(Layout {
        dtype: DType::Struct(module.types[ty].inner.size(module.to_ctx()) as usize),
        fields,
    })
}
