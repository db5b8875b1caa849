//! Which value each number of a uniform takes.

use std::cell::LazyCell;
use std::collections::{HashMap, HashSet};

use kernelyard_core::error::suggest;
use kernelyard_core::kernel::dtype::Field;
use kernelyard_core::kernel::expression::Expression;
use kernelyard_core::kernel::source::{BindingContext, Bound};
use naga::{AddressSpace, GlobalVariable, Handle, Module, StorageAccess, Type, TypeInner};

use super::layout;

/// Gives the names of the struct members that the code accesses, in a type and the types inside it.
pub(super) type AccessedMembers<'a> = dyn Fn(Handle<Type>) -> HashSet<&'a str> + 'a;

/// The expression for each of a variable's numbers that has one. `names` are what it can be called.
pub(super) fn expressions(
    module: &Module,
    variable: &GlobalVariable,
    names: &[String],
    links: &BindingContext<'_>,
    accessed: &AccessedMembers<'_>,
) -> Result<Vec<(Field, Expression)>, String> {
    let fields =
        layout::fields(module, variable.ty).map_err(|why| format!("`{}`: {why}", names[0]))?;
    // For each part of the variable, the index of its first number and how many it has.
    let mut parts = HashMap::<&str, (usize, usize)>::new();
    for (index, field) in fields.iter().enumerate() {
        prefixes(&field.path).for_each(|part| parts.entry(part).or_insert((index, 0)).1 += 1);
    }
    let (accessed, whole) = (LazyCell::new(|| accessed(variable.ty)), links.bound(names));
    let mut all = Vec::new();
    for (index, field) in fields.iter().enumerate() {
        let members = members(module, variable.ty, field);
        let by_path = || {
            let entry = |part| keys(&names[0], part).find_map(|key| links.table.get(&key));
            prefixes(&field.path).find_map(|part| Some((part, entry(part)?)))
        };
        // A nested member answers to its own name too, unless one at the top has that.
        let by_name = || {
            let mut nested = members.iter().rev();
            nested.find_map(|it| match links.table.get(it.name)? {
                bound @ Bound::Values(_) if !parts.contains_key(&*format!(".{}", it.name)) => {
                    Some((it.path, bound))
                }
                _ => None,
            })
        };
        let entry = whole.map(|bound| ("", bound)).or_else(by_path).or_else(by_name);
        let part = entry.map_or(members.last().map_or("", |it| it.path), |(part, _)| part);
        let (first, count) = parts[part];
        let name = if part.is_empty() { &names[0] } else { part.trim_start_matches('.') };
        let own = members.last().map_or(&*names[0], |it| it.name);
        let expression = match entry {
            Some((_, Bound::Values(list))) if list.len() <= count => {
                list.get(index - first).cloned()
            }
            Some(_) => return Err(format!("`bind` must give `{name}` at most {count} numbers")),
            None if part == field.path => links.named(own),
            None => None,
        };
        match expression {
            Some(expression) => all.push((field.clone(), expression)),
            None if is_unread(module, field, &members, &accessed) => {}
            None if own.parse::<usize>().is_ok() && entry.is_none() => {
                let (key, count) = (&names[names.len() - 1], fields.len());
                return Err(format!("`bind` must give `{key}` a list of {count} numbers"));
            }
            None if count > 1 => {
                return Err(format!("`bind` must give `{name}` a list of {count} numbers"));
            }
            None => {
                return Err(format!(
                    "the uniform `{name}` is no dimension, scalar or parameter{} (a `bind` table can give its value)",
                    suggest(own, links.scope.names())
                ));
            }
        }
    }
    Ok(all)
}

/// Every key that a `bind` table could have for a part of this variable.
pub(super) fn part_keys(module: &Module, variable: &GlobalVariable, name: &str) -> HashSet<String> {
    let mut all = HashSet::new();
    for field in layout::fields(module, variable.ty).unwrap_or_default() {
        all.extend(prefixes(&field.path).flat_map(|part| keys(name, part)));
        all.extend(members(module, variable.ty, &field).iter().map(|it| it.name.to_owned()));
    }
    all
}

/// A path such as `.lights[1].color.x`, and then each part that contains it, up to the empty path.
fn prefixes(path: &str) -> impl Iterator<Item = &str> {
    [path].into_iter().chain(path.rmatch_indices(['.', '[']).map(|(at, _)| &path[..at]))
}

/// What a `bind` table may call a part: its path with the variable's name, and without.
fn keys(variable: &str, part: &str) -> impl Iterator<Item = String> {
    [format!("{variable}{part}")].into_iter().chain(part.strip_prefix('.').map(String::from))
}

/// A struct's member that holds some number.
pub(super) struct Member<'a> {
    /// Its index, if it has no name.
    pub name: &'a str,
    /// The start of the number's path that ends with it.
    pub path: &'a str,
    holder: Handle<Type>,
}

/// The members on the way to a field of a type, from the outermost.
pub(super) fn members<'a>(
    module: &Module,
    mut ty: Handle<Type>,
    field: &'a Field,
) -> Vec<Member<'a>> {
    let (mut all, mut parts) = (Vec::new(), Vec::from_iter(prefixes(&field.path)));
    let mut outer = parts.pop().unwrap_or_default();
    while let Some(path) = parts.pop() {
        let name = &path[outer.len() + 1..];
        ty = match &module.types[ty].inner {
            &TypeInner::Array { base, .. } => base,
            TypeInner::Struct { members, .. } => {
                all.push(Member { name, path, holder: ty });
                let named = members.iter().find(|member| member.name.as_deref() == Some(name));
                let numbered = || members.get(name.parse::<usize>().ok()?);
                let Some(member) = named.or_else(numbered) else { break };
                member.ty
            }
            _ => break,
        };
        outer = path;
    }
    all
}

/// Whether the code never reads a field, since it accesses not every member on the way there.
pub(super) fn is_unread(
    module: &Module,
    field: &Field,
    members: &[Member<'_>],
    accessed: &HashSet<&str>,
) -> bool {
    // A struct can be copied to a buffer as a whole, with no access to any member.
    let may_be_stored = |ty: Handle<Type>| {
        let is_same = |other: &Handle<Type>| module.types[*other].name == module.types[ty].name;
        module.global_variables.iter().any(|(_, it)| {
            matches!(it.space, AddressSpace::Storage { access } if access.contains(StorageAccess::STORE))
                && layout::types_within(module, it.ty).iter().any(is_same)
        })
    };
    let is_named = |member: &Member<'_>| member.name.parse::<usize>().is_err();
    layout::padding_names(field).any(|name| !accessed.contains(name))
        || members
            .iter()
            .any(|it| is_named(it) && !accessed.contains(it.name) && !may_be_stored(it.holder))
}
