//! The whole text, and the kernel that calls the entry point.

use naga::valid::ModuleInfo;
use naga::{BuiltIn, Handle, Module, Type, TypeInner};

use super::constants::Initializers;
use super::program::Program;
use super::subgroups::WARP_SIZE;
use super::text::{Text, emit, join};
use super::types::Types;
use super::variables::Variables;
use super::{Dialect, Options, Translated, function, unsupported, unsupported_case};
use crate::bind::Resource;
use crate::shader::Shader;

/// The name of every translated kernel.
pub const ENTRY: &str = "kernelyard_main";

pub(super) fn write(
    module: &Module,
    info: &ModuleInfo,
    shader: &Shader,
    options: Options,
) -> Translated<String> {
    let program = Program::new(module, shader, options)?;
    let (mut types, mut text) = (Types::new(module)?, Text::default());
    let mut initializers = Initializers::new(module);
    for (handle, constant) in module.constants.iter() {
        let (ty, value) = (types.name(constant.ty)?, initializers.of(&types, constant.init)?);
        emit!(text, "CONSTANT {ty} k{} = {value};", handle.index());
    }
    let variables = Variables::declare(&program, &types, &mut initializers, &mut text)?;
    for (handle, callee) in module.functions.iter() {
        let name = format!("fn{}", handle.index());
        function::write(&name, (callee, &info[handle]), &program, &mut types, &mut text)?;
    }
    let entry = (program.entry(), info.get_entry_point(0));
    function::write("entry", entry, &program, &mut types, &mut text)?;
    program.write_kernel(variables, &types, &mut text)?;
    Ok(program.preludes()?.concat() + &types.declarations.source + &text.source)
}

impl Program<'_> {
    fn write_kernel(&self, variables: Variables, types: &Types<'_>, text: &mut Text) -> Translated {
        let ([x, y, z], parameters) = (self.size(), variables.parameters);
        emit!(text, "KERNEL({x}, {y}, {z}) {ENTRY}({}) {{", join(parameters, ", "));
        // Knowing the ids' ranges lets the compiler drop clamps.
        for (axis, size) in self.size().into_iter().enumerate() {
            let id = if size == 1 { "0".into() } else { format!("local_id({axis})") };
            emit!(text, "u32 id{axis} = {id}; ASSUME(id{axis} < {size}u);");
        }
        emit!(text, "u32 thread = id0 + {x}u * (id1 + {y}u * id2);");
        if self.options.dialect == Dialect::Cuda {
            self.write_overlap(text);
        }
        variables.statements.iter().for_each(|statement| text.line(statement));
        let mut arguments = vec!["&globals".to_owned()];
        if self.uses_subgroups(&self.entry().body) {
            // The last warp may be partial.
            let (whole, rest) =
                (self.threads() / WARP_SIZE * WARP_SIZE, self.threads() % WARP_SIZE);
            arguments.push(format!("thread < {whole}u ? ~0u : {}u", (1u32 << rest) - 1));
        }
        for (at, argument) in self.entry().arguments.iter().enumerate() {
            let value = self.input(argument.ty, argument.binding.as_ref(), types)?;
            emit!(text, "{} a{at} = {value};", types.name(argument.ty)?);
            arguments.push(format!("a{at}"));
        }
        emit!(text, "entry({});", join(arguments, ", "));
        emit!(text, "}}");
        Ok(())
    }

    /// What a kernel does before the one ahead of it has ended. See overlap.cuh.
    fn write_overlap(&self, text: &mut Text) {
        emit!(text, "if (thread == 0 && most_prefetched != 0) {{");
        for (at, binding) in self.bindings.iter().enumerate() {
            if let Resource::Buffer { extent, .. } = binding.resource
                && !binding.is_writable()
            {
                let stride = extent.stride;
                emit!(text, "prefetch(p{at}, (last{at} + 1ull) * {stride}, most_prefetched);");
            }
        }
        emit!(text, "}}");
        emit!(text, "follow();");
    }

    /// The initializer of an entry point's argument: a built-in value, or a struct of them.
    fn input(
        &self,
        ty: Handle<Type>,
        binding: Option<&naga::Binding>,
        types: &Types<'_>,
    ) -> Translated<String> {
        let ty = &self.module.types[ty].inner;
        let built_in = match (binding, ty) {
            (Some(naga::Binding::BuiltIn(built_in)), _) => built_in,
            (None, TypeInner::Struct { members, .. }) => {
                let parts = members.iter().map(|it| self.input(it.ty, it.binding.as_ref(), types));
                return Ok(types.initializer(ty, parts.collect::<Translated<_>>()?));
            }
            _ => return unsupported("an input that is not a built-in value"),
        };
        let axes = |each: &dyn Fn(usize) -> String| {
            Ok(types.initializer_from_scalars(ty, &[0, 1, 2].map(each)))
        };
        let of_warps = |value: String| self.require_cuda("subgroups").map(|()| value);
        match built_in {
            BuiltIn::LocalInvocationIndex => Ok("thread".into()),
            BuiltIn::LocalInvocationId => axes(&|axis| format!("id{axis}")),
            BuiltIn::WorkGroupId => axes(&|axis| format!("workgroup_id({axis})")),
            BuiltIn::NumWorkGroups => axes(&|axis| format!("workgroup_count({axis})")),
            BuiltIn::GlobalInvocationId => {
                axes(&|axis| format!("workgroup_id({axis}) * {}u + id{axis}", self.size()[axis]))
            }
            BuiltIn::SubgroupSize => of_warps(format!("{WARP_SIZE}u")),
            BuiltIn::SubgroupInvocationId => of_warps(format!("thread % {WARP_SIZE}")),
            BuiltIn::SubgroupId => of_warps(format!("thread / {WARP_SIZE}")),
            BuiltIn::NumSubgroups => of_warps(format!("{}u", self.threads().div_ceil(WARP_SIZE))),
            other => unsupported_case("built-in value", other),
        }
    }
}
