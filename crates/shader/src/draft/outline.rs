//! What a shader declares, read with no kernel file to say what its macros are.

use std::collections::HashSet;

use indexmap::IndexMap;
use kernelyard_core::error::{Error, Result};
use kernelyard_core::kernel::source::Source;
use kernelyard_core::kernel::{DType, Value};
use naga::valid::Capabilities;
use naga::{Expression, Literal, Module, ShaderStage, Span};

use crate::access::{self, Effect};
use crate::expand::Expansion;
use crate::fault::Fault;
use crate::source::ShaderSource;
use crate::stack::try_with_stack_for;
use crate::tokens::{Language, tokens};
use crate::{bind, wgsl};

/// A size that suits most workgroups and tiles, on one axis or on each of three.
pub(super) const GUESSED_SIZE: i64 = 8;

/// The most macros that are guessed.
const MAX_GUESSES: usize = 64;

pub(super) struct Outline {
    pub entries: Vec<Entry>,
    /// The macros that it needs, each with a value that it compiles with.
    pub macros: IndexMap<String, Value>,
}

pub(super) struct Entry {
    pub name: String,
    /// It has only what the entry point uses.
    pub module: Module,
    /// One for each of the module's resources.
    pub effects: Vec<Effect>,
    pub accessed_members: HashSet<String>,
    pub local_size: [Axis; 3],
}

#[derive(Clone)]
pub(super) enum Axis {
    Fixed(u32),
    /// A macro, an override or the number of a specialization constant, and any default that it has.
    Named(String, Option<u32>),
}

impl Outline {
    /// Reads the shader again and again, each time with a guess for a name that it has found missing.
    pub fn read(source: &ShaderSource) -> Result<Self> {
        if source.language == Language::Spirv {
            return Err(Error::call("it must be WGSL or GLSL").at(&source.name));
        }
        let mut macros = IndexMap::<String, Value>::new();
        loop {
            let constants = macros.iter().map(|(name, value)| (name.as_str(), value)).collect();
            let outcome = Expansion::new(source, constants).and_then(|expansion| {
                try_with_stack_for(expansion.bytes().len(), || entries(&expansion))
                    .map_err(|(span, why)| expansion.error(span, &why))
            });
            let error = match outcome {
                Ok(entries) => return Ok(Self { entries, macros }),
                Err(error) => error,
            };
            match missing_name(source, &error.to_string()) {
                Some(name) if !macros.contains_key(name) && macros.len() < MAX_GUESSES => {
                    macros.insert(name.into(), guess(source, name));
                }
                _ => return Err(error),
            }
        }
    }
}

/// The name that an error says is not defined, if a kernel file could define it.
fn missing_name<'a>(source: &ShaderSource, error: &'a str) -> Option<&'a str> {
    const SIGNS: [&str; 3] = ["no definition in scope", "undeclared identifier", "is no parameter"];

    let name = error.split(['`', '\'']).nth(1)?;
    let is_missing = SIGNS.iter().any(|sign| error.contains(sign));
    if is_missing && (source.defines(name) || source.fixes(name)) { Some(name) } else { None }
}

/// A type if the name stands where only a type can, and otherwise a size.
fn guess(source: &ShaderSource, name: &str) -> Value {
    let mut texts = source.documents.values().chain(source.included().map(|(_, it)| it));
    let is_type = texts.any(|document| {
        let all = tokens(source.language, &document.text).map(|token| token.text);
        let all = Vec::from_iter(all.filter(|text| !matches!(*text, "#" | "{" | "}")));
        all.windows(3).any(|it| match it[..2] {
            [_, ":"] | ["-", ">"] | ["array" | "vec2" | "vec3" | "vec4", "<"] => it[2] == name,
            _ => false,
        })
    });
    if is_type && source.language == Language::Wgsl {
        DType::F32.into()
    } else {
        GUESSED_SIZE.into()
    }
}

fn entries(expansion: &Expansion<'_>) -> Result<Vec<Entry>, Fault> {
    if expansion.source.language == Language::Glsl {
        return Ok(vec![in_glsl(expansion)?]);
    }
    let mut whole = wgsl::parse_linked(&expansion.text)?;
    whole.entry_points.retain(|entry| entry.stage == ShaderStage::Compute);
    if whole.entry_points.is_empty() {
        return Err((Span::UNDEFINED, "the shader has no compute entry point".into()));
    }
    wgsl::validate(&whole, Capabilities::all())?;
    let entry = |entry: &naga::EntryPoint| {
        let mut module = Module { entry_points: vec![entry.clone()], ..whole.clone() };
        naga::compact::compact(&mut module, naga::compact::KeepUnused::No);
        let (mut effects, mut accessed_members) = (Vec::new(), HashSet::new());
        for (handle, variable) in bind::resources(&module) {
            effects.push(access::effect(&module, handle));
            let accessed = access::accessed_members(&module, variable.ty);
            accessed_members.extend(accessed.into_iter().map(String::from));
        }
        let axis = |axis: usize| {
            let size = entry.workgroup_size_overrides.and_then(|all| all[axis]);
            size.and_then(|size| override_axis(&whole, size))
                .or_else(|| macro_axis(expansion, &entry.name, axis))
                .unwrap_or(Axis::Fixed(entry.workgroup_size[axis]))
        };
        let local_size = [0, 1, 2].map(axis);
        Entry { name: entry.name.clone(), module, effects, accessed_members, local_size }
    };
    Ok(whole.entry_points.iter().map(entry).collect())
}

fn override_axis(module: &Module, size: naga::Handle<Expression>) -> Option<Axis> {
    let Expression::Override(item) = module.global_expressions[size] else { return None };
    let item = &module.overrides[item];
    let default = item.init.and_then(|init| match module.global_expressions[init] {
        Expression::Literal(Literal::U32(size)) => Some(size),
        Expression::Literal(Literal::I32(size)) => size.try_into().ok(),
        _ => None,
    });
    Some(Axis::Named(item.name.clone()?, default))
}

/// The guessed macro that is all of one axis of a workgroup's size, as the source has it.
fn macro_axis(expansion: &Expansion<'_>, entry: &str, axis: usize) -> Option<Axis> {
    let source = expansion.source;
    let all = tokens(source.language, &source.documents.first()?.1.text).map(|token| token.text);
    let all = Vec::from_iter(all.filter(|text| !matches!(*text, "#" | "{" | "}" | "\n")));
    let list = if source.language == Language::Glsl {
        let key = ["local_size_x", "local_size_y", "local_size_z"][axis];
        &all[all.windows(2).position(|it| it == [key, "="])? + 2..]
    } else {
        let before = &all[..all.windows(2).position(|it| it == ["fn", entry])?];
        &all[before.windows(2).rposition(|it| it == ["workgroup_size", "("])? + 2..]
    };
    let mut items = list.split(|text| *text == ")").next()?.split(|text| *text == ",");
    let &[name] = items.nth(if source.language == Language::Glsl { 0 } else { axis })? else {
        return None;
    };
    let is_guessed = expansion.constants.iter().any(|(guessed, _)| *guessed == name);
    if is_guessed { Some(Axis::Named(name.into(), None)) } else { None }
}

fn in_glsl(expansion: &Expansion<'_>) -> Result<Entry, Fault> {
    let (source, fault) = (expansion.source, |why| (Span::UNDEFINED, why));
    let mut code = source.glsl.compile(source.path(), &expansion.text, expansion.defines())?;
    let (mut module, nowhere) = (Module::default(), |_: &str| Span::UNDEFINED);
    code.specialize(&[]).map_err(fault)?;
    code.keep_entry_point(0);
    let used = code.used_variables();
    let ids =
        code.describe_variables(&mut module, |id| used.contains(&id), nowhere).map_err(fault)?;
    let effects = code.effects(ids.into_iter().map(|id| (id, Span::UNDEFINED)));
    let accessed_members = code.accessed_members().into_iter().map(|(_, name)| name).collect();
    let sizes = code.resolve_local_size(&Default::default()).map_err(fault)?;
    let words = Vec::from_iter(tokens(Language::Glsl, &expansion.text).map(|token| token.text));
    let axis = |axis: usize| {
        let key = ["local_size_x_id", "local_size_y_id", "local_size_z_id"][axis];
        let constant = words.windows(3).find(|it| it[..2] == [key, "="]);
        let default = if sizes[axis] > 1 { Some(sizes[axis]) } else { None };
        constant
            .map(|it| Axis::Named(it[2].into(), default))
            .or_else(|| macro_axis(expansion, "main", axis))
            .unwrap_or(Axis::Fixed(sizes[axis]))
    };
    let local_size = [0, 1, 2].map(axis);
    Ok(Entry { name: "main".into(), module, effects, accessed_members, local_size })
}
