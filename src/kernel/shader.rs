//! Reflection: which argument each of a shader's bindings takes, by name.

use std::panic::{AssertUnwindSafe, catch_unwind};

use naga::valid::{Capabilities, GlobalUse, ModuleInfo, ValidationFlags, Validator};
use naga::{AddressSpace, GlobalVariable, Module, Scalar, ShaderStage, TypeInner};

use super::{ComputeKernel, DType};
use crate::document::Document;
use crate::error::{Error, Result, panic_message, suggest};

/// A parsed and validated shader.
pub(crate) struct Shader {
    pub source: String,
    pub module: Module,
    info: ModuleInfo,
    /// The value of each `override` that a parameter names.
    pub overrides: Vec<(String, f64)>,
    /// The bindings that the entry point uses.
    pub bindings: Vec<Binding>,
}

pub(crate) struct Binding {
    pub group: u32,
    pub index: u32,
    pub resource: Resource,
}

pub(crate) enum Resource {
    /// The tensor argument at this position.
    Tensor(usize),
    Uniform {
        size: usize,
        members: Vec<Member>,
    },
}

/// A number in a uniform, which takes the dimension, scalar or parameter of its name.
pub(crate) struct Member {
    pub name: String,
    pub offset: usize,
    pub dtype: DType,
}

impl Shader {
    /// Reads `source`, which is `template` expanded for `kernel`.
    pub(super) fn reflect(
        source: String,
        template: &Document,
        kernel: &ComputeKernel,
    ) -> Result<Self> {
        let fail = |span: naga::Span, message: String| {
            let Some(range) = span.to_range() else {
                return Error::kernel(message).at(&template.name);
            };
            if source == template.text {
                return template.error(range, message);
            }
            // The expansion's line numbers are not the template's, so quote the line instead.
            let line = source.lines().nth(span.location(&source).line_number as usize - 1);
            Error::kernel(format!("{message}, in `{}`", line.unwrap_or_default().trim()))
                .at(&template.name)
        };
        let (module, info) = catch_unwind(AssertUnwindSafe(|| parse(&source)))
            .unwrap_or_else(|panic| Err((naga::Span::UNDEFINED, panic_message(&*panic).into())))
            .map_err(|(span, message)| fail(span, message))?;
        if !matches!(&module.entry_points[..], [only] if only.stage == ShaderStage::Compute) {
            return Err(fail(
                naga::Span::UNDEFINED,
                "a shader needs exactly one entry point, a `@compute` one".into(),
            ));
        }

        let mut bindings = Vec::new();
        for (handle, variable) in module.global_variables.iter() {
            let usage = info.get_entry_point(0)[handle];
            if let Some(slot) = variable.binding.filter(|_| !usage.is_empty()) {
                let resource = resource(&module, variable, usage, kernel)
                    .map_err(|message| fail(module.global_variables.get_span(handle), message))?;
                bindings.push(Binding { group: slot.group, index: slot.binding, resource });
            }
        }

        let mut overrides = Vec::new();
        for (handle, constant) in module.overrides.iter() {
            let name = constant.name.as_deref().unwrap_or_default();
            if let Some((_, value)) = kernel.constants().find(|(key, _)| *key == name) {
                overrides
                    .push((constant.id.map_or(name.into(), |id| id.to_string()), value as f64));
            } else if constant.init.is_none() {
                let hint = suggest(name, kernel.constants().map(|(name, _)| name));
                let message = format!(
                    "the override `{name}` has no value, and no parameter gives it one{hint}"
                );
                return Err(fail(module.overrides.get_span(handle), message));
            }
        }
        Ok(Self { source, module, info, overrides, bindings })
    }

    pub fn entry_point(&self) -> &naga::EntryPoint {
        &self.module.entry_points[0]
    }

    pub(super) fn workgroup_size(&self) -> Result<[u32; 3]> {
        let values = self.overrides.iter().cloned().collect();
        let entry = Some((ShaderStage::Compute, self.entry_point().name.as_str()));
        let resolved = naga::back::pipeline_constants::process_overrides(
            &self.module,
            &self.info,
            entry,
            &values,
        );
        Ok(resolved.map_err(Error::kernel)?.0.entry_points[0].workgroup_size)
    }
}

fn parse(source: &str) -> Result<(Module, ModuleInfo), (naga::Span, String)> {
    let module = naga::front::wgsl::parse_str(source).map_err(|error| {
        (
            error.labels().next().map_or(naga::Span::UNDEFINED, |(span, _)| span),
            error.message().to_owned(),
        )
    })?;
    // What a device supports is checked when the shader is compiled for it.
    let validated = Validator::new(ValidationFlags::all(), Capabilities::all()).validate(&module);
    let info = validated.map_err(|error| {
        let first: &dyn std::error::Error = error.as_inner();
        let causes: Vec<String> =
            std::iter::successors(Some(first), |e| e.source()).map(|e| e.to_string()).collect();
        (error.spans().last().map_or(naga::Span::UNDEFINED, |(span, _)| *span), causes.join(": "))
    })?;
    Ok((module, info))
}

fn resource(
    module: &Module,
    variable: &GlobalVariable,
    usage: GlobalUse,
    kernel: &ComputeKernel,
) -> Result<Resource, String> {
    let name = variable.name.as_deref().unwrap_or_default();
    match (variable.space, &module.types[variable.ty].inner) {
        (AddressSpace::Storage { .. }, _) => {
            let (index, arg) =
                kernel.problem().operation().tensor(name).map_err(|e| e.to_string())?;
            if usage.intersects(GlobalUse::WRITE | GlobalUse::ATOMIC) && !arg.access.writes() {
                return Err(format!("the shader writes `{name}`, but its `access` is `read`"));
            }
            Ok(Resource::Tensor(index))
        }
        (AddressSpace::Uniform, TypeInner::Struct { members, span }) => {
            let named = members.iter().filter_map(|member| Some((member.name.as_deref()?, member)));
            let members = named.filter(|(name, _)| !name.starts_with('_')).map(|(name, member)| {
                uniform_member(name, &module.types[member.ty].inner, member.offset, kernel)
            });
            Ok(Resource::Uniform {
                size: *span as usize,
                members: members.collect::<Result<_, _>>()?,
            })
        }
        (AddressSpace::Uniform, other) => Ok(Resource::Uniform {
            size: 4,
            members: vec![uniform_member(name, other, 0, kernel)?],
        }),
        _ => Err(format!("`{name}` is neither a storage nor a uniform variable")),
    }
}

fn uniform_member(
    name: &str,
    ty: &TypeInner,
    offset: u32,
    kernel: &ComputeKernel,
) -> Result<Member, String> {
    let dtype = match *ty {
        TypeInner::Scalar(Scalar::F32) => DType::F32,
        TypeInner::Scalar(Scalar::I32) => DType::I32,
        TypeInner::Scalar(Scalar::U32) => DType::U32,
        _ => return Err(format!("the uniform `{name}` must be an f32, i32 or u32")),
    };
    let operation = kernel.problem().operation();
    let scalars = operation.scalars().iter().map(|arg| &arg.name);
    let mut known: Vec<&str> =
        operation.dimensions().iter().chain(scalars).map(String::as_str).collect();
    known.extend(kernel.constants().map(|(name, _)| name));
    if !known.contains(&name) {
        return Err(format!(
            "the uniform `{name}` is no dimension, scalar or parameter{}",
            suggest(name, known)
        ));
    }
    Ok(Member { name: name.into(), offset: offset as usize, dtype })
}
