//! WGSL, which naga reads and validates.

use naga::back::PipelineConstants;
use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};
use naga::{AddressSpace, Expression, Function, Module, ShaderStage, Span};

use super::complexity;
use super::fault::{Fault, with_suggestion};
use super::memory::Memory;
use super::preprocess::original_names;
use super::stack::try_with_stack_for;
use super::tokens::words;
use kernelyard_core::kernel::Feature;
use kernelyard_core::kernel::target::FEATURES;

/// Parses and validates plain WGSL, which may use no optional feature but 64-bit integers.
pub fn read_wgsl(text: &str) -> Result<(Module, ModuleInfo), Fault> {
    try_with_stack_for(text.len(), || {
        let module = parse(text)?;
        validate(&module, Capabilities::SHADER_INT64).map(|info| (module, info))
    })
}

pub(super) fn parse(text: &str) -> Result<Module, Fault> {
    const ABOUT_NAMES: [&str; 3] = ["no definition", "invalid field", "unknown "];

    /// What other compilers and older wgpu take, and naga's spelling of it. No offset may move.
    const SPELLINGS: [[&str; 2]; 2] =
        [["enable subgroups;", ""], ["var<push_constant>", "var<immediate>"]];

    complexity::check(text)?;
    let respelled = SPELLINGS.iter().fold(text.to_owned(), |text, [theirs, ours]| {
        text.replace(theirs, &format!("{ours:0$}", theirs.len()))
    });
    naga::front::wgsl::parse_str(&respelled).map_err(|error| {
        let notes = error.notes().map(|note| format!(" ({})", note.trim_end_matches('.')));
        let message = error.message().to_owned() + &String::from_iter(notes);
        let span = error.labels().next().map_or(Span::UNDEFINED, |(span, _)| span);
        let name = span.to_range().and_then(|range| words(text.get(range)?).last());
        let is_about_name = ABOUT_NAMES.iter().any(|it| message.to_lowercase().starts_with(it));
        match name {
            Some(name) if is_about_name => (span, with_suggestion(message, name, text)),
            _ => (span, message),
        }
    })
}

/// Parses what the preprocessor has made. An imported variable is bound by the name that its own file
/// gives it, and an imported entry point is none.
pub(super) fn parse_linked(text: &str) -> Result<Module, Fault> {
    let mut module = parse(text)?;
    module.entry_points.retain(|entry| entry.name == original_names(&entry.name));
    let variables = module.global_variables.iter_mut().map(|(_, it)| &mut it.name);
    let overrides = module.overrides.iter_mut().map(|(_, it)| &mut it.name);
    variables.chain(overrides).flatten().for_each(|name| *name = original_names(name));
    Ok(module)
}

pub(super) fn validate(module: &Module, capabilities: Capabilities) -> Result<ModuleInfo, Fault> {
    // The bindings are renumbered later, so two that share a number do no harm.
    let flags = ValidationFlags::all() - ValidationFlags::BINDINGS;
    Validator::new(flags, capabilities).validate(module).map_err(|error| {
        (error.spans().last().map_or(Span::UNDEFINED, |(span, _)| *span), causes(error.as_inner()))
    })
}

pub(super) fn causes(error: &dyn std::error::Error) -> String {
    let chain = std::iter::successors(Some(error), |error| error.source());
    Vec::from_iter(chain.map(|error| error.to_string())).join(": ")
}

/// The features without which it does not validate.
pub(super) fn features(module: &Module) -> Vec<Feature> {
    let capability = |feature: &Feature| match feature {
        Feature::F16 => Capabilities::SHADER_FLOAT16,
        Feature::F64 => Capabilities::FLOAT64,
        Feature::Subgroups | Feature::SubgroupsOf32 => Capabilities::SUBGROUP,
        Feature::CooperativeMatrices => Capabilities::COOPERATIVE_MATRIX,
        // No other feature is one that WGSL can ask for.
        _ => Capabilities::empty(),
    };
    let needs = |withheld: Capabilities| validate(module, !withheld).is_err();
    if !needs(FEATURES.iter().map(capability).collect()) {
        return Vec::new();
    }
    FEATURES.into_iter().filter(|feature| needs(capability(feature))).collect()
}

/// The declarations of the variables that other entry points may use, directly or through any
/// function.
pub(super) fn used_by_other_entry_points(module: &Module, entry: Option<&str>) -> Vec<Span> {
    let mut functions: Vec<&Function> = Vec::new();
    if let Some(own) = entry {
        let others = module.entry_points.iter().filter(|other| other.name != own);
        functions.extend(others.map(|other| &other.function));
    }
    if module.entry_points.len() > 1 {
        functions.extend(module.functions.iter().map(|(_, function)| function));
    }
    let expressions = functions.into_iter().flat_map(|function| function.expressions.iter());
    Vec::from_iter(expressions.filter_map(|(_, expression)| match *expression {
        naga::Expression::GlobalVariable(variable) => {
            Some(module.global_variables.get_span(variable))
        }
        _ => None,
    }))
}

/// The threads in a workgroup and the memory that they take, which overrides may decide.
pub(super) fn sizes(
    module: &Module,
    info: &ModuleInfo,
    overrides: &[(String, f64)],
) -> Result<([u32; 3], Memory), String> {
    let values: PipelineConstants = overrides.iter().cloned().collect();
    let entry = Some((ShaderStage::Compute, module.entry_points[0].name.as_str()));
    let (resolved, info) =
        naga::back::pipeline_constants::process_overrides(module, info, entry, &values)
            .map_err(|error| causes(&error))?;
    let bytes = |ty| resolved.types[ty].inner.try_size(resolved.to_ctx()).unwrap_or(u32::MAX);
    let mut memory = Memory::default();
    for (_, variable) in resolved.global_variables.iter() {
        match variable.space {
            AddressSpace::WorkGroup => memory.add_shared(bytes(variable.ty)),
            AddressSpace::Private => memory.add_private(bytes(variable.ty)),
            _ => {}
        }
    }
    let functions = resolved.functions.iter().map(|(handle, function)| (function, &info[handle]));
    let entry = (&resolved.entry_points[0].function, info.get_entry_point(0));
    for (function, info) in functions.chain([entry]) {
        function.local_variables.iter().for_each(|(_, it)| memory.add_private(bytes(it.ty)));
        for (handle, expression) in function.expressions.iter() {
            if !matches!(expression, Expression::Constant(_) | Expression::ZeroValue(_))
                && let Some(ty) = info[handle].ty.handle()
            {
                memory.add_value(bytes(ty));
            }
        }
    }
    Ok((resolved.entry_points[0].workgroup_size, memory))
}
