//! Shaders: their files, their expansion, and what each of their variables is bound to.
//!
//! Only this folder, `elementwise` and `device/gpu` name naga.

mod access;
mod bind;
mod bounds;
mod conditions;
mod expand;
mod guard;
mod layout;
mod macros;
mod parse;
mod source;
mod tokens;

use naga::back::PipelineConstants;
use naga::valid::{Capabilities, ModuleInfo};
use naga::{AddressSpace, Module, ShaderStage, Span};

use super::target::FEATURES;
use super::{Feature, Limits, Value};
use crate::error::{Error, Result, suggest};
use expand::Expansion;

pub(crate) use bind::{Binding, Extent, Resource};

pub(super) use access::Use;
pub(super) use bind::{Bound, Buffer, Links};
pub(super) use layout::Structs;
pub(super) use source::Source;

/// A mistake in a shader, at a place in its expanded text.
pub(super) type Fault = (Span, String);

/// Plain WGSL that needs no feature.
pub(super) fn read_wgsl(text: &str) -> Result<(Module, ModuleInfo), Fault> {
    parse::with_room(|| {
        let module = parse::text(source::Language::Wgsl, text, std::iter::empty())?;
        parse::validate(&module, Capabilities::empty()).map(|info| (module, info))
    })
}

/// One entry point of a shader, parsed, validated and bound.
pub(crate) struct Shader {
    /// The text after expansion. SPIR-V has none.
    pub source: String,
    /// The size of that text, or of the SPIR-V.
    pub source_bytes: usize,
    /// The entry point alone, with [`Self::bindings`] numbered in order in group 0.
    pub module: Module,
    pub overrides: Vec<(String, f64)>,
    pub bindings: Vec<Binding>,
    pub local_size: [u32; 3],
    pub workgroup_bytes: u32,
    pub warnings: Vec<String>,
    /// Where its entry point is in the user's files.
    pub place: String,
    pub(super) uses: Vec<Use>,
    /// Every key that a `bind` table could have for it.
    pub(super) keys: Vec<String>,
}

impl Shader {
    pub(super) fn reflect(source: &Source, entry: Option<&str>, links: &Links<'_>) -> Result<Self> {
        let expansion = Expansion::new(source, links.constants())?;
        let reflected = parse::with_room(|| Self::read(&expansion, entry, links));
        let shader = reflected.map_err(|(span, message)| expansion.error(span, &message))?;
        Ok(Self { source: expansion.text, ..shader })
    }

    fn read(
        expansion: &Expansion<'_>,
        entry: Option<&str>,
        links: &Links<'_>,
    ) -> Result<Self, Fault> {
        let mut module = parse::module(expansion)?;
        conditions::check(expansion, links.scope)?;
        let for_other_passes = used_by_other_entry_points(&module, entry);
        keep_entry_point(&mut module, entry)?;
        // GLSL's `writeonly`, which naga takes only for textures.
        for (_, variable) in module.global_variables.iter_mut() {
            if let AddressSpace::Storage { access } = &mut variable.space {
                *access |= naga::StorageAccess::LOAD;
            }
        }
        let declared = bind::declared(&module);
        let (keys, shared) = (bind::keys(&module), bind::shared_names(&module));
        parse::validate(&module, Capabilities::all())?;
        naga::compact::compact(&mut module, naga::compact::KeepUnused::No);

        let kept = bind::declared(&module);
        let unused = declared
            .iter()
            .filter(|variable| !kept.contains(variable) && !for_other_passes.contains(&variable.0));
        let warnings = unused.map(|(span, name)| {
            expansion.error(*span, &format!("the entry point never uses `{name}`")).to_string()
        });
        let bindings = bind::variables(&mut module, &shared, links)?;
        let overrides = bind::overrides(&module, links)?;
        let info = parse::validate(&module, Capabilities::all())?;
        let entry = expansion.entry_span(&module.entry_points[0].name);
        let (local_size, workgroup_bytes) =
            sizes(&module, &info, &overrides).map_err(|why| (entry, why))?;
        Ok(Self {
            source: String::new(),
            source_bytes: expansion.bytes().len(),
            warnings: warnings.collect(),
            place: expansion.place(entry),
            uses: access::uses(&module, &bindings, links, |span| expansion.place(span)),
            module,
            overrides,
            bindings,
            local_size,
            workgroup_bytes,
            keys,
        })
    }

    pub fn entry_point(&self) -> &str {
        &self.module.entry_points[0].name
    }

    /// Fails if a workgroup asks for more than a device has.
    pub fn check_limits(&self, limits: &Limits) -> Result<()> {
        let threads: u128 = self.local_size.iter().map(|&axis| u128::from(axis)).product();
        let asked = [
            (threads, limits.max_threads, "threads", "max_threads"),
            (
                self.workgroup_bytes.into(),
                limits.max_workgroup_bytes,
                "bytes of memory",
                "max_workgroup_bytes",
            ),
        ];
        match asked.into_iter().find(|&(asked, most, ..)| asked > most.into()) {
            None => Ok(()),
            Some((asked, most, things, limit)) => Err(Error::kernel(format!(
                "a workgroup has {asked} {things}, and the device takes {most}; \
                 a `when` on `{limit}` keeps such variants out"
            ))
            .at(&self.place)),
        }
    }

    /// The features without which it does not validate.
    pub(super) fn features(&self) -> Vec<Feature> {
        let capability = |feature: &Feature| match feature {
            Feature::F16 => Capabilities::SHADER_FLOAT16,
            Feature::F64 => Capabilities::FLOAT64,
            Feature::Subgroups => Capabilities::SUBGROUP,
            Feature::CooperativeMatrices => Capabilities::COOPERATIVE_MATRIX,
        };
        let needs = |withheld: Capabilities| parse::validate(&self.module, !withheld).is_err();
        if !needs(FEATURES.iter().map(capability).collect()) {
            return Vec::new();
        }
        FEATURES.into_iter().filter(|feature| needs(capability(feature))).collect()
    }
}

/// Where the variables are declared that other entry points name, or the functions that they may call.
fn used_by_other_entry_points(module: &naga::Module, entry: Option<&str>) -> Vec<naga::Span> {
    let others =
        module.entry_points.iter().filter(|other| entry.is_some_and(|own| own != other.name));
    let callable = module
        .functions
        .iter()
        .map(|(_, function)| function)
        .filter(|_| module.entry_points.len() > 1);
    let expressions = others
        .map(|other| &other.function)
        .chain(callable)
        .flat_map(|function| function.expressions.iter());
    Vec::from_iter(expressions.filter_map(|(_, expression)| match *expression {
        naga::Expression::GlobalVariable(variable) => {
            Some(module.global_variables.get_span(variable))
        }
        _ => None,
    }))
}

fn keep_entry_point(module: &mut Module, wanted: Option<&str>) -> Result<(), Fault> {
    module.entry_points.retain(|entry| entry.stage == ShaderStage::Compute);
    let names = Vec::from_iter(module.entry_points.iter().map(|entry| entry.name.as_str()));
    let message = match (wanted, &names[..]) {
        (_, []) => "the shader has no compute entry point".into(),
        (None, [_]) => return Ok(()),
        (None, _) => format!("choose among `{}` with `entry`", names.join("`, `")),
        (Some(name), _) if !names.contains(&name) => {
            format!("there is no compute entry point `{name}`{}", suggest(name, names))
        }
        (Some(name), _) => {
            module.entry_points.retain(|entry| entry.name == name);
            return Ok(());
        }
    };
    Err((Span::UNDEFINED, message))
}

/// The threads in a workgroup and the bytes of its memory, which overrides may decide.
fn sizes(
    module: &Module,
    info: &ModuleInfo,
    overrides: &[(String, f64)],
) -> Result<([u32; 3], u32), String> {
    let values: PipelineConstants = overrides.iter().cloned().collect();
    let entry = Some((ShaderStage::Compute, module.entry_points[0].name.as_str()));
    let (resolved, _) =
        naga::back::pipeline_constants::process_overrides(module, info, entry, &values)
            .map_err(|error| parse::causes(&error))?;
    let shared =
        resolved.global_variables.iter().filter(|(_, v)| v.space == AddressSpace::WorkGroup);
    let bytes = shared
        .map(|(_, v)| resolved.types[v.ty].inner.try_size(resolved.to_ctx()).unwrap_or(u32::MAX));
    Ok((resolved.entry_points[0].workgroup_size, bytes.fold(0, u32::saturating_add)))
}

/// The names that are fixed when a shader is compiled, with their values.
type Constants<'a> = Vec<(&'a str, &'a Value)>;
