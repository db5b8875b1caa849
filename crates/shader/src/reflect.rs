//! Reflection: reading an entry point from a shader's source, and binding its variables.

use kernelyard_core::error::{Result, suggest};
use kernelyard_core::kernel::CodeKind;
use kernelyard_core::kernel::Fingerprint;
use kernelyard_core::kernel::dtype::Layout;
use kernelyard_core::kernel::source::{BindingContext, EntryPoint, Interface, Source, Use};
use naga::valid::Capabilities;
use naga::{AddressSpace, Module, ResourceBinding, ShaderStage, Span};

use super::bind::{self, Resource};
use super::expand::Expansion;
use super::fault::Fault;
use super::shader::{Code, Shader};
use super::source::ShaderSource;
use super::spirv::Spirv;
use super::stack::try_with_stack_for;
use super::tokens::Language;
use super::{access, conditions, layout, scatter, structs, wgsl};

impl Source for ShaderSource {
    fn kind(&self) -> CodeKind {
        CodeKind::Shader
    }

    fn name(&self) -> &str {
        &self.name
    }

    fn fingerprint(&self) -> Fingerprint {
        self.fingerprint
    }

    fn text(&self) -> Option<&str> {
        self.documents.values().next().map(|document| document.text.as_str())
    }

    fn fixes(&self, name: &str) -> bool {
        self.fixed_names.contains(name)
    }

    fn defines(&self, name: &str) -> bool {
        match self.language {
            Language::Glsl => self.mentioned.contains(name) && !self.declared.contains(name),
            _ => self.wgsl.undeclared.contains(name),
        }
    }

    fn may_declare(&self, name: &str) -> bool {
        (self.engine.is_some() || self.wgsl.has_directives) && self.mentioned.contains(name)
    }

    fn may_use(&self, name: &str) -> bool {
        self.mentioned.contains(name)
            || memchr::memmem::find(&self.spirv, name.as_bytes()).is_some()
    }

    fn struct_names(&self) -> Vec<&str> {
        structs::names(self).collect()
    }

    fn struct_layout(&self, name: &str) -> Result<Option<Layout>> {
        structs::layout(self, name)
    }

    fn entry_point(
        &self,
        name: Option<&str>,
        links: &BindingContext<'_>,
    ) -> Result<Box<dyn EntryPoint>> {
        Ok(Box::new(reflect(self, name, links)?))
    }
}

pub(super) fn reflect(
    source: &ShaderSource,
    entry: Option<&str>,
    links: &BindingContext<'_>,
) -> Result<Shader> {
    let expansion = Expansion::new(source, links.constants())?;
    let reflected = try_with_stack_for(expansion.bytes().len(), || read(&expansion, entry, links));
    let mut shader = reflected.map_err(|(span, message)| expansion.error(span, &message))?;
    shader.interface.text = expansion.text;
    Ok(shader)
}

fn read(
    expansion: &Expansion<'_>,
    entry: Option<&str>,
    links: &BindingContext<'_>,
) -> Result<Shader, Fault> {
    let source = expansion.source;
    let code = match source.language {
        Language::Wgsl => return read_wgsl(expansion, entry, links),
        Language::Spirv => Spirv::parse(&source.spirv).map_err(|why| (Span::UNDEFINED, why))?,
        Language::Glsl => {
            let code = source.glsl.compile(source.path(), &expansion.text, expansion.defines())?;
            conditions::check(expansion, links.scope)?;
            code
        }
    };
    read_spirv(code, expansion, entry, links)
}

/// [`reflect`] fills in its `text`.
fn interface(
    expansion: &Expansion<'_>,
    name: String,
    local_size: [u32; 3],
    uses: Vec<Use>,
    keys: Vec<String>,
) -> Interface {
    let place = expansion.place(expansion.entry_span(&name));
    Interface { name, text: String::new(), local_size, place, uses, keys }
}

fn read_wgsl(
    expansion: &Expansion<'_>,
    entry: Option<&str>,
    links: &BindingContext<'_>,
) -> Result<Shader, Fault> {
    conditions::check_wgsl(expansion, links.scope)?;
    let mut module = wgsl::parse_linked(&expansion.text)?;
    let for_other_passes = wgsl::used_by_other_entry_points(&module, entry);
    module.entry_points.retain(|entry| entry.stage == ShaderStage::Compute);
    let position =
        choose_entry_point(module.entry_points.iter().map(|it| it.name.as_str()).collect(), entry)?;
    module.entry_points = vec![module.entry_points.swap_remove(position)];
    let mut unused = bind::declared(&module);
    let (keys, ambiguous) = (bind::keys(&module), bind::ambiguous_names(&module));
    wgsl::validate(&module, Capabilities::all())?;
    naga::compact::compact(&mut module, naga::compact::KeepUnused::No);
    let kept = bind::declared(&module);
    unused.retain(|variable| !kept.contains(variable) && !for_other_passes.contains(&variable.0));

    let bindings =
        bind::variables(&module, &ambiguous, links, &|ty| access::accessed_members(&module, ty))?;
    let variables = Vec::from_iter(bind::resources(&module).map(|(handle, _)| handle));
    let effects = Vec::from_iter(variables.iter().map(|&it| access::effect(&module, it)));
    // Bindings are renumbered in order in group 0, so the author's numbers need not fit the device.
    for (number, (&handle, binding)) in variables.iter().zip(&bindings).enumerate() {
        let variable = &mut module.global_variables[handle];
        variable.binding = Some(ResourceBinding { group: 0, binding: number as u32 });
        // An input that the shader writes stays writable here. It is reported later as a written
        // input, which is clearer than naga's validation error.
        let is_buffer = matches!(binding.resource, Resource::Buffer { .. });
        if !is_buffer || binding.is_writable() || !effects[number].stores {
            variable.space = binding.space;
        }
    }
    let overrides = bind::overrides(&module, links)?;
    let info = wgsl::validate(&module, Capabilities::all())?;
    let entry_point = module.entry_points[0].name.clone();
    let entry = expansion.entry_span(&entry_point);
    let (local_size, memory) =
        wgsl::sizes(&module, &info, &overrides).map_err(|why| (entry, why))?;
    let uses = access::uses(&module, &bindings, effects, links, |span| expansion.place(span));
    let interface = interface(expansion, entry_point, local_size, uses, keys);
    let mut warnings = warnings(unused, expansion);
    let scatter = scatter::warning(&module, &bindings, links);
    warnings.extend(scatter.map(|(span, why)| format!("{}: {why}", expansion.place(span))));
    Ok(Shader {
        interface,
        source_bytes: expansion.bytes().len(),
        warnings,
        code: Code::Naga(module.into(), overrides),
        bindings,
        memory,
    })
}

fn read_spirv(
    mut code: Spirv,
    expansion: &Expansion<'_>,
    entry: Option<&str>,
    links: &BindingContext<'_>,
) -> Result<Shader, Fault> {
    let position = choose_entry_point(code.entry_points(), entry)?;
    let entry_point = code.entry_points()[position].to_owned();
    let (entry, locate) =
        (expansion.entry_span(&entry_point), |name: &str| expansion.name_span(name));
    let fault = |why: String| (entry, why);

    // These modules hold only declarations, so that `bind` can treat SPIR-V as it does WGSL.
    let [mut declared, mut unused, mut module] = [(); 3].map(|()| Module::default());
    code.describe_constants(&mut declared, locate).map_err(fault)?;
    let unset = code.specialize(&bind::overrides(&declared, links)?).map_err(fault)?;
    code.describe_variables(&mut declared, |_| true, locate).map_err(fault)?;
    let used_anywhere = code.used_variables();
    code.describe_variables(&mut unused, |id| !used_anywhere.contains(&id), locate)
        .map_err(fault)?;
    code.keep_entry_point(position);
    let used = code.used_variables();
    let variables =
        code.describe_variables(&mut module, |id| used.contains(&id), locate).map_err(fault)?;

    if let Some((handle, _)) =
        bind::resources(&module).find(|it| it.1.space == AddressSpace::Handle)
    {
        let why = "only WGSL can take a texture or a sampler, and no shader an array of buffers";
        return Err((module.global_variables.get_span(handle), why.into()));
    }

    let accessed = code.accessed_members();
    let accessed_within = |ty| {
        let types = layout::types_within(&module, ty);
        let is_within =
            |name: &Option<String>| types.iter().any(|&ty| module.types[ty].name == *name);
        accessed
            .iter()
            .filter(|(whole, _)| is_within(whole))
            .map(|(_, member)| member.as_str())
            .collect()
    };
    let bindings =
        bind::variables(&module, &bind::ambiguous_names(&declared), links, &accessed_within)?;
    let places = bind::declared(&module).into_iter().map(|(span, _)| span);
    let effects = code.effects(variables.iter().copied().zip(places));
    code.bind(&variables, &bindings);
    let (local_size, memory) =
        (code.resolve_local_size(&unset).map_err(fault)?, code.memory().map_err(fault)?);
    code.clamp_indices().and_then(|()| code.zero_variables(local_size)).map_err(fault)?;
    let uses = access::uses(&module, &bindings, effects, links, |span| expansion.place(span));
    let interface = interface(expansion, entry_point, local_size, uses, bind::keys(&declared));
    Ok(Shader {
        interface,
        source_bytes: expansion.bytes().len(),
        warnings: warnings(bind::declared(&unused), expansion),
        code: Code::Spirv(code.into()),
        bindings,
        memory,
    })
}

/// The position of the wanted entry point, or of the only one.
fn choose_entry_point(names: Vec<&str>, wanted: Option<&str>) -> Result<usize, Fault> {
    let message = match (wanted, &names[..]) {
        (_, []) => "the shader has no compute entry point".into(),
        (None, [_]) => return Ok(0),
        (None, _) => format!("choose among `{}` with `entry`", names.join("`, `")),
        (Some(name), _) => match names.iter().position(|&it| it == name) {
            Some(position) => return Ok(position),
            None => format!("there is no compute entry point `{name}`{}", suggest(name, names)),
        },
    };
    Err((Span::UNDEFINED, message))
}

fn warnings(unused: Vec<(Span, String)>, expansion: &Expansion<'_>) -> Vec<String> {
    let warn =
        |(span, name)| expansion.error(span, &format!("the entry point never uses `{name}`"));
    unused.into_iter().map(|it| warn(it).to_string()).collect()
}
