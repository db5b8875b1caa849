//! The arguments that a shader's variables suggest.

use std::collections::HashSet;

use indexmap::IndexMap;
use kernelyard_core::kernel::DType;
use kernelyard_core::kernel::expression::{Known, Scope};
use kernelyard_core::kernel::target::with_built_ins;
use kernelyard_core::kernel::texture::Format;
use naga::{AddressSpace, ArraySize, GlobalVariable, Handle, ImageClass, Module, ScalarKind};
use naga::{StorageAccess, Type, TypeInner};

use super::outline::Entry;
use crate::access::Effect;
use crate::preprocess::original_names;
use crate::texture::Dimension;
use crate::{bind, layout, uniform};

/// A uniform of which more numbers than this are read is taken to be a tensor.
const MAX_SCALARS: usize = 24;

#[derive(Default)]
pub(super) struct Signature {
    /// Each argument's table, and what its author must check.
    pub args: Vec<(String, &'static str)>,
    pub bind: IndexMap<String, String>,
    /// The dimensions of its first output, from the last axis.
    pub grid: Vec<String>,
    /// The dimension that is guessed for each buffer's length.
    length: String,
    /// The names that are taken.
    scope: Scope,
    dimensions: HashSet<String>,
}

/// A variable, and what all the entry points do to it.
struct Variable<'a> {
    entry: &'a Entry,
    declared: &'a GlobalVariable,
    effect: Effect,
}

impl Variable<'_> {
    /// Whether it takes numbers by their names, and is no tensor.
    fn takes_values(&self, accessed: &HashSet<&str>) -> bool {
        let (module, ty) = (&self.entry.module, self.declared.ty);
        let is_read = |field: &_| {
            !uniform::is_unread(module, field, &uniform::members(module, ty, field), accessed)
        };
        let count = layout::fields(module, ty).map(|all| all.into_iter().filter(is_read).count());
        match self.declared.space {
            AddressSpace::Uniform => count.is_ok_and(|count| count <= MAX_SCALARS),
            space => space == AddressSpace::Immediate,
        }
    }
}

impl Signature {
    /// `parameters` are names that no argument may have.
    pub fn of<'a>(entries: &[Entry], parameters: impl Iterator<Item = &'a String>) -> Self {
        let mut variables = IndexMap::<String, Variable<'_>>::new();
        for entry in entries {
            let ambiguous = bind::ambiguous_names(&entry.module);
            for ((_, declared), &effect) in bind::resources(&entry.module).zip(&entry.effects) {
                let mut names = bind::names(&entry.module, declared).into_iter();
                let name = names.find(|name| !ambiguous.contains(name)).unwrap_or_default();
                let variable = Variable { entry, declared, effect: Effect::default() };
                let variable = variables.entry(name).or_insert(variable);
                variable.effect = variable.effect.then(effect);
            }
        }
        let accessed = entries.iter().flat_map(|entry| &entry.accessed_members);
        let accessed = HashSet::from_iter(accessed.map(String::as_str));
        let (values, tensors): (Vec<_>, Vec<_>) =
            variables.iter().partition(|(_, variable)| variable.takes_values(&accessed));

        let members = accessed.iter().copied().chain(values.iter().map(|(name, _)| name.as_str()));
        let mut own = Self {
            length: members.filter(|name| is_length(name)).min().unwrap_or("n").into(),
            scope: with_built_ins(&Scope::default()).unwrap_or_default(),
            ..Self::default()
        };
        parameters.for_each(|name| _ = own.scope.declare(name, Known::Early));
        tensors.iter().for_each(|(name, variable)| own.add_tensor(name, variable));
        values.iter().for_each(|(name, variable)| own.add_scalars(name, variable, &accessed));
        own
    }

    /// Takes the nearest name to this that is free.
    fn declare(&mut self, wanted: &str) -> String {
        let is_valid = |c: char| c.is_ascii_alphanumeric() || c == '_';
        let parts = Vec::from_iter(wanted.split(|c| !is_valid(c)).filter(|part| !part.is_empty()));
        let mut name = parts.join("_");
        if !name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_') {
            name.insert_str(0, "arg_");
        }
        while self.scope.declare(&name, Known::Early).is_err() {
            name.push('_');
        }
        name
    }

    fn dimension(&mut self, name: &str) -> String {
        if self.dimensions.contains(name) {
            return name.into();
        }
        let name = self.declare(name);
        self.dimensions.insert(name.clone());
        name
    }

    fn add_tensor(&mut self, key: &str, Variable { entry, declared, effect }: &Variable<'_>) {
        let (module, name) = (&entry.module, self.declare(key));
        if name != key {
            self.bind.insert(key.into(), format!("{name:?}"));
        }
        let mut access = match (effect.stores, effect.may_read_first) {
            (false, _) => "read",
            (true, false) => "write",
            (true, true) => "read_write",
        };
        let (mut dimensions, mut keys, mut todo) = (Vec::new(), String::new(), "its shape");
        if access == "write" {
            todo = "its shape, and `read_write` if only a part is written";
        }
        let (ty, fixed) = match module.types[declared.ty].inner {
            TypeInner::Sampler { .. } => {
                let keys = "type = \"sampler\", filter = \"linear\", address = \"clamp_to_edge\"";
                return self
                    .args
                    .push((format!("name = {name:?}, {keys}"), "its filter and address"));
            }
            TypeInner::Image { dim, arrayed, class } => {
                let axes = Dimension::of(dim, arrayed).unwrap_or(Dimension::Two).axes();
                dimensions.extend(axes.iter().map(|axis| self.dimension(axis)));
                if matches!(class, ImageClass::Storage { access, .. } if access.contains(StorageAccess::LOAD | StorageAccess::STORE))
                {
                    access = "read_write";
                }
                if !matches!(class, ImageClass::Storage { .. }) {
                    todo = "its shape and format";
                }
                let format = format_of(class);
                keys = format!(", format = {:?}", format.name);
                (format.dtype.to_string(), vec![format.channels])
            }
            _ => {
                let (ty, fixed, has_length) = element(module, declared.ty);
                if has_length {
                    dimensions.push(self.dimension(&self.length.clone()));
                }
                (ty, fixed)
            }
        };
        if effect.stores && self.grid.is_empty() {
            self.grid = dimensions.iter().rev().cloned().collect();
        }
        let axes = dimensions.iter().map(|name| format!("{name:?}"));
        let shape = Vec::from_iter(axes.chain(fixed.iter().map(usize::to_string))).join(", ");
        let table =
            format!("name = {name:?}, access = {access:?}, type = {ty:?}, shape = [{shape}]{keys}");
        self.args.push((table, todo));
    }

    /// A scalar for each number that the code reads, unless a dimension has its name.
    fn add_scalars(&mut self, key: &str, variable: &Variable<'_>, accessed: &HashSet<&str>) {
        let (module, ty) = (&variable.entry.module, variable.declared.ty);
        let mut lists = IndexMap::<String, (String, Vec<String>)>::new();
        for field in layout::fields(module, ty).unwrap_or_default() {
            let members = uniform::members(module, ty, &field);
            if uniform::is_unread(module, &field, &members, accessed) {
                continue;
            }
            let (own, part) = members.last().map_or((key, ""), |it| (it.name, it.path));
            let wanted =
                if part.is_empty() { format!("{key}{}", field.path) } else { field.path.clone() };
            let is_dimension = part == field.path && self.dimensions.contains(own);
            let name = if is_dimension { own.into() } else { self.declare(&wanted) };
            if !is_dimension {
                let todo = match field.dtype {
                    DType::I32 | DType::U32 => {
                        "a dimension? If it changes with each job, add `role = \"value\"`"
                    }
                    _ => "",
                };
                self.args.push((format!("name = {name:?}, type = \"{}\"", field.dtype), todo));
            }
            let path = part.strip_prefix('.').map_or(format!("{key}{part}"), String::from);
            lists.entry(path).or_insert((own.into(), Vec::new())).1.push(name);
        }
        for (path, (own, list)) in lists {
            match &list[..] {
                [name] if *name == own => None,
                [name] => self.bind.insert(path, format!("{name:?}")),
                _ => self.bind.insert(path, format!("{list:?}")),
            };
        }
    }
}

fn is_length(name: &str) -> bool {
    let name = name.to_lowercase();
    matches!(&*name, "n" | "len" | "length" | "ne")
        || name.ends_with("count")
        || name.starts_with("num")
}

fn format_of(class: ImageClass) -> Format {
    let name = match class {
        ImageClass::Storage { format, .. } => format!("{format:?}"),
        ImageClass::Sampled { kind: ScalarKind::Uint, .. } => "r32uint".into(),
        ImageClass::Sampled { kind: ScalarKind::Sint, .. } => "r32sint".into(),
        _ => String::new(),
    };
    Format::named(&name).or(Format::named("rgba8unorm")).expect("there is such a format")
}

/// A buffer's type as a kernel file names it, the axes that it fixes, and whether one is left open.
fn element(module: &Module, ty: Handle<Type>) -> (String, Vec<usize>, bool) {
    let (mut ty, mut fixed, mut has_length) = (bind::innermost_type(module, ty), Vec::new(), false);
    let mut bytes = module.types[ty].inner.size(module.to_ctx());
    while let TypeInner::Array { base, size, stride } = module.types[ty].inner {
        match size {
            ArraySize::Constant(size) => fixed.push(size.get() as usize),
            _ => has_length = true,
        }
        (ty, bytes) = (base, stride);
    }
    let Type { name, inner } = &module.types[ty];
    let is_open = inner.is_dynamically_sized(&module.types);
    // A block of GLSL has a name, but is no struct that could be looked up.
    let is_block = fixed.is_empty() && !has_length && module.entry_points.is_empty();
    if let (Some(name), TypeInner::Struct { .. }, false) = (name, inner, is_open || is_block) {
        return (original_names(name), fixed, has_length);
    }
    let dtype = layout::scalars(module, ty).last().and_then(|it| it.0).unwrap_or(DType::U32);
    if !is_open && bytes as usize > dtype.size() {
        fixed.push(bytes as usize / dtype.size());
    }
    (dtype.to_string(), fixed, has_length || is_open)
}
