//! From an expanded shader to one entry point, with its variables bound.

use naga::valid::Capabilities;
use naga::{Module, ResourceBinding, ShaderStage, Span};

use super::expand::Expansion;
use super::source::Language;
use super::spirv::Spirv;
use super::{Code, Fault, Links, Resource, Shader, access, bind, conditions, layout, wgsl};
use crate::error::suggest;

pub(super) fn read(
    expansion: &Expansion<'_>,
    entry: Option<&str>,
    links: &Links<'_>,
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

fn read_wgsl(
    expansion: &Expansion<'_>,
    entry: Option<&str>,
    links: &Links<'_>,
) -> Result<Shader, Fault> {
    let mut module = wgsl::parse(&expansion.text)?;
    let for_other_passes = wgsl::used_by_other_entry_points(&module, entry);
    module.entry_points.retain(|entry| entry.stage == ShaderStage::Compute);
    let position = choose(module.entry_points.iter().map(|it| it.name.as_str()).collect(), entry)?;
    module.entry_points = vec![module.entry_points.swap_remove(position)];
    let mut unused = bind::declared(&module);
    let (keys, shared) = (bind::keys(&module), bind::shared_names(&module));
    wgsl::validate(&module, Capabilities::all())?;
    naga::compact::compact(&mut module, naga::compact::KeepUnused::No);
    let kept = bind::declared(&module);
    unused.retain(|variable| !kept.contains(variable) && !for_other_passes.contains(&variable.0));

    let bindings =
        bind::variables(&module, &shared, links, &|ty| access::picked_members(&module, ty))?;
    let variables = Vec::from_iter(bind::resources(&module).map(|(handle, _)| handle));
    let effects = Vec::from_iter(variables.iter().map(|&it| access::effect(&module, it)));
    // They are numbered anew, so that any group and binding numbers fit any device.
    for (number, (&handle, binding)) in variables.iter().zip(&bindings).enumerate() {
        let variable = &mut module.global_variables[handle];
        variable.binding = Some(ResourceBinding { group: 0, binding: number as u32 });
        // A write to an input is reported by what it is, and not as a failure to validate.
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
    Ok(Shader {
        source: String::new(),
        source_bytes: expansion.bytes().len(),
        warnings: warnings(unused, expansion),
        place: expansion.place(entry),
        uses: access::uses(&module, &bindings, effects, links, |span| expansion.place(span)),
        code: Code::Naga(module.into(), overrides),
        entry_point,
        bindings,
        local_size,
        memory,
        keys,
    })
}

fn read_spirv(
    mut code: Spirv,
    expansion: &Expansion<'_>,
    entry: Option<&str>,
    links: &Links<'_>,
) -> Result<Shader, Fault> {
    let position = choose(code.entry_points(), entry)?;
    let entry_point = code.entry_points()[position].to_owned();
    let (entry, locate) =
        (expansion.entry_span(&entry_point), |name: &str| expansion.name_span(name));
    let fault = |why: String| (entry, why);

    // Each of these has declarations, and no code.
    let [mut declared, mut unused, mut module] = [(); 3].map(|()| Module::default());
    code.describe_constants(&mut declared, locate).map_err(fault)?;
    code.specialize(&bind::overrides(&declared, links)?).map_err(fault)?;
    code.describe_variables(&mut declared, |_| true, locate).map_err(fault)?;
    let used_anywhere = code.used_variables();
    code.describe_variables(&mut unused, |id| !used_anywhere.contains(&id), locate)
        .map_err(fault)?;
    code.keep_entry_point(position);
    let used = code.used_variables();
    let variables =
        code.describe_variables(&mut module, |id| used.contains(&id), locate).map_err(fault)?;

    let picked = code.picked_members();
    let picked_within = |ty| {
        let types = layout::types_within(&module, ty);
        let is_within =
            |name: &Option<String>| types.iter().any(|&ty| module.types[ty].name == *name);
        picked
            .iter()
            .filter(|(whole, _)| is_within(whole))
            .map(|(_, member)| member.as_str())
            .collect()
    };
    let bindings = bind::variables(&module, &bind::shared_names(&declared), links, &picked_within)?;
    let places = bind::declared(&module).into_iter().map(|(span, _)| span);
    let effects = code.effects(variables.iter().copied().zip(places));
    code.bind(&variables, &bindings);
    let (local_size, memory) =
        (code.settle_local_size().map_err(fault)?, code.memory().map_err(fault)?);
    code.confine().and_then(|()| code.zero(local_size)).map_err(fault)?;
    Ok(Shader {
        source: String::new(),
        source_bytes: expansion.bytes().len(),
        warnings: warnings(bind::declared(&unused), expansion),
        place: expansion.place(entry),
        uses: access::uses(&module, &bindings, effects, links, |span| expansion.place(span)),
        code: Code::Spirv(code.into()),
        entry_point,
        bindings,
        local_size,
        memory,
        keys: bind::keys(&declared),
    })
}

/// The position of the wanted entry point, or of the only one.
fn choose(names: Vec<&str>, wanted: Option<&str>) -> Result<usize, Fault> {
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
