//! The whole program, and the kernel that sets up its variables and calls the entry point.
//!
//! OpenCL has no variables outside functions. So the kernel declares them all, and passes a struct
//! of pointers to them, `Globals`, which vanishes once every function is inlined.

use naga::valid::ModuleInfo;
use naga::{AddressSpace, Barrier, BuiltIn, Function, GlobalVariable, Handle, Module};
use naga::{Statement, Type, TypeInner};

use super::constants::{self, Initializers};
use super::subgroups::{self, WARP_SIZE};
use super::text::{Text, emit, join};
use super::types::Types;
use super::{Dialect, Options, Translated, cooperative, flow, function};
use super::{unsupported, unsupported_case};
use crate::bind::{Binding, Resource};

/// The name of every translated kernel.
pub const ENTRY: &str = "kernelyard_main";

/// CUDA's limit for all of a kernel's parameters.
const MAX_PARAMETER_BYTES: u32 = 4096;

/// Inlining can grow a short shader exponentially, and so keep a compiler busy for hours.
const MAX_INLINED_EXPRESSIONS: usize = 1 << 21;

/// What every function needs to know of its module.
pub(super) struct Program<'a> {
    pub module: &'a Module,
    pub options: Options,
    bindings: &'a [Binding],
    /// By handle. A function comes after all that it calls.
    callees: Vec<Callee>,
}

struct Callee {
    uses_subgroups: bool,
    inlined_expressions: usize,
}

pub(super) fn write(
    module: &Module,
    info: &ModuleInfo,
    bindings: &[Binding],
    options: Options,
) -> Translated<String> {
    let program = Program::new(module, bindings, options)?;
    let (mut types, mut text) = (Types::new(module)?, Text::default());
    let mut initializers = Initializers::new(module);
    for (handle, constant) in module.constants.iter() {
        let (ty, value) = (types.name(constant.ty)?, initializers.of(&types, constant.init)?);
        emit!(text, "CONSTANT {ty} k{} = {value};", handle.index());
    }
    let variables = program.variables(&types, &mut initializers)?;
    text.source += &variables.types.source;
    emit!(text, "typedef struct {{ u32 thread; {}}} Globals;", variables.members);
    for (handle, callee) in module.functions.iter() {
        let name = format!("fn{}", handle.index());
        function::write(&name, (callee, &info[handle]), &program, &mut types, &mut text)?;
    }
    let entry = (program.entry(), info.get_entry_point(0));
    function::write("entry", entry, &program, &mut types, &mut text)?;
    program.write_kernel(variables, &types, &mut text)?;
    Ok(program.preludes()?.concat() + &types.declarations.source + &text.source)
}

/// The parts of the text that the module's variables take.
#[derive(Default)]
struct Variables {
    types: Text,
    /// The kernel's parameters, by binding.
    parameters: Vec<(u32, String)>,
    parameter_bytes: u32,
    /// Statements at the start of the kernel.
    declarations: Vec<String>,
    /// The members of `Globals`, and their values.
    members: String,
    values: String,
}

impl<'a> Program<'a> {
    fn new(module: &'a Module, bindings: &'a [Binding], options: Options) -> Translated<Self> {
        let mut program = Self { module, options, bindings, callees: Vec::new() };
        for (_, function) in module.functions.iter() {
            let uses_subgroups = program.uses_subgroups(&function.body);
            let inlined_expressions = program.inlined_expressions(function);
            program.callees.push(Callee { uses_subgroups, inlined_expressions });
        }
        if program.inlined_expressions(program.entry()) > MAX_INLINED_EXPRESSIONS {
            return unsupported(format!(
                "a shader that inlines to over {MAX_INLINED_EXPRESSIONS} expressions"
            ));
        }
        Ok(program)
    }

    fn entry(&self) -> &'a Function {
        &self.module.entry_points[0].function
    }

    fn size(&self) -> [u32; 3] {
        self.module.entry_points[0].workgroup_size
    }

    fn threads(&self) -> u32 {
        self.size().into_iter().fold(1, u32::saturating_mul)
    }

    fn binding(&self, variable: &GlobalVariable) -> Option<(u32, &Binding)> {
        let number = variable.binding?.binding;
        Some((number, self.bindings.get(number as usize)?))
    }

    pub fn is_buffer(&self, variable: &GlobalVariable) -> bool {
        self.binding(variable).is_some_and(|(_, it)| !matches!(it.resource, Resource::Values(_)))
    }

    pub fn callee_uses_subgroups(&self, function: Handle<Function>) -> bool {
        self.callees[function.index()].uses_subgroups
    }

    pub fn uses_subgroups(&self, statements: &[Statement]) -> bool {
        statements.iter().any(|statement| match *statement {
            Statement::SubgroupBallot { .. }
            | Statement::SubgroupGather { .. }
            | Statement::SubgroupCollectiveOperation { .. }
            | Statement::ControlBarrier(Barrier::SUB_GROUP) => true,
            Statement::Call { function, .. } => self.callee_uses_subgroups(function),
            _ => flow::blocks(statement).into_iter().any(|block| self.uses_subgroups(block)),
        })
    }

    fn inlined_expressions(&self, function: &Function) -> usize {
        let (mut count, mut blocks) = (1 + function.expressions.len(), vec![&function.body]);
        while let Some(block) = blocks.pop() {
            for statement in block {
                blocks.extend(flow::blocks(statement));
                if let Statement::Call { function, .. } = statement {
                    count =
                        count.saturating_add(self.callees[function.index()].inlined_expressions);
                }
            }
        }
        count
    }

    /// Fails if the shader needs a prelude that the dialect lacks.
    fn preludes(&self) -> Translated<Vec<&'static str>> {
        let mut preludes = vec![self.options.dialect.prelude(), include_str!("prelude/shared.h")];
        if self.uses_subgroups(&self.entry().body) {
            self.require_cuda("subgroups")?;
            preludes.push(subgroups::PRELUDE);
        }
        let functions = self.module.functions.iter().map(|(_, it)| it).chain([self.entry()]);
        let mut expressions = functions.flat_map(|function| function.expressions.iter());
        // A matrix that is only loaded has no entry among the types.
        if self
            .module
            .types
            .iter()
            .any(|(_, ty)| matches!(ty.inner, TypeInner::CooperativeMatrix { .. }))
            || expressions.any(|(_, it)| matches!(it, naga::Expression::CooperativeLoad { .. }))
        {
            self.require_cuda("cooperative matrices")?;
            if !self.threads().is_multiple_of(WARP_SIZE) {
                return unsupported("cooperative matrices in a workgroup that is not whole warps");
            }
            preludes.push(cooperative::PRELUDE);
        }
        Ok(preludes)
    }

    fn require_cuda(&self, what: &str) -> Translated {
        if self.options.dialect == Dialect::Cuda { Ok(()) } else { unsupported(what) }
    }

    fn variables(
        &self,
        types: &Types<'_>,
        initializers: &mut Initializers<'_>,
    ) -> Translated<Variables> {
        let mut all = Variables::default();
        for (handle, variable) in self.module.global_variables.iter() {
            let (id, inner) = (handle.index(), &self.module.types[variable.ty].inner);
            let ty =
                if types.is_sized(variable.ty) { types.name(variable.ty)? } else { "char".into() };
            let size = inner.try_size(self.module.to_ctx()).unwrap_or(u32::MAX);
            let (member, value) = match (self.binding(variable), variable.space) {
                (Some((number, Binding { resource: Resource::Values(_), .. })), _) => {
                    emit!(all.types, "typedef struct ALIGN(16) {{ {ty} v; }} Values{id};");
                    all.add_parameter(
                        number,
                        format!("Values{id} x{id}"),
                        size.next_multiple_of(16),
                    );
                    (format!("{ty}* x{id}"), format!("&x{id}.v"))
                }
                (Some((number, binding)), _) => {
                    // `restrict` on a writable buffer would let its loads move across barriers.
                    let (qualifier, restrict) =
                        if binding.is_writable() { ("", "") } else { ("const ", " RESTRICT") };
                    all.add_parameter(
                        number,
                        format!("{qualifier}GLOBAL char*{restrict} x{id}, u32 last{id}"),
                        16,
                    );
                    (
                        format!("GLOBAL {ty}* x{id}; u32 last{id}"),
                        format!("(GLOBAL {ty}*)x{id}, last{id}"),
                    )
                }
                (None, AddressSpace::WorkGroup) => {
                    self.declare_shared(&format!("x{id}"), &ty, size, &mut all.declarations);
                    (format!("LOCAL {ty}* x{id}"), format!("&x{id}"))
                }
                (None, AddressSpace::Private) => {
                    let zero = || Ok(constants::zero(inner).into());
                    let initial =
                        variable.init.map_or_else(zero, |init| initializers.of(types, init))?;
                    all.declarations.push(format!("{ty} x{id} = {initial};"));
                    (format!("{ty}* x{id}"), format!("&x{id}"))
                }
                (None, other) => return unsupported_case("address space", &other),
            };
            all.members += &format!("{member}; ");
            all.values += &format!(", {value}");
        }
        if all.parameter_bytes > MAX_PARAMETER_BYTES {
            return unsupported(format!(
                "uniforms and buffers that take over {MAX_PARAMETER_BYTES} bytes to pass"
            ));
        }
        if all.parameters.len() != self.bindings.len() {
            self.add_unused_parameters(&mut all)?;
        }
        all.parameters.sort();
        Ok(all)
    }

    /// naga drops a variable that nothing uses, such as a guard's buffer where there is no loop.
    fn add_unused_parameters(&self, all: &mut Variables) -> Translated {
        let used =
            std::collections::HashSet::<u32>::from_iter(all.parameters.iter().map(|it| it.0));
        for (number, binding) in (0..).zip(self.bindings).filter(|(it, _)| !used.contains(it)) {
            if let Resource::Values(_) = binding.resource {
                return unsupported("a uniform that is bound but not declared");
            }
            all.add_parameter(
                number,
                format!("GLOBAL char* unused{number}, u32 unused_last{number}"),
                16,
            );
        }
        Ok(())
    }

    fn declare_shared(&self, name: &str, ty: &str, size: u32, statements: &mut Vec<String>) {
        let align = 1 << size.trailing_zeros().min(4);
        statements.push(format!("SHARED {ty} {name} ALIGN({align});"));
        if !self.options.is_built_in {
            let (word, count) = if align >= 4 { ("u32", size / 4) } else { ("char", size) };
            let threads = self.threads();
            statements.push(format!(
                "for (u32 i = thread; i < {count}u; i += {threads}u) ((LOCAL {word}*)&{name})[i] = 0;"
            ));
        }
    }

    fn write_kernel(&self, variables: Variables, types: &Types<'_>, text: &mut Text) -> Translated {
        let ([x, y, z], parameters) =
            (self.size(), variables.parameters.into_iter().map(|it| it.1));
        emit!(text, "KERNEL({x}, {y}, {z}) {ENTRY}({}) {{", join(parameters, ", "));
        // Knowing the ids' ranges lets the compiler drop clamps.
        for (axis, size) in self.size().into_iter().enumerate() {
            let id = if size == 1 { "0".into() } else { format!("local_id({axis})") };
            emit!(text, "u32 id{axis} = {id}; ASSUME(id{axis} < {size}u);");
        }
        emit!(text, "u32 thread = id0 + {x}u * (id1 + {y}u * id2);");
        variables.declarations.iter().for_each(|statement| text.line(statement));
        let mut spaces = self.module.global_variables.iter().map(|(_, variable)| variable.space);
        if !self.options.is_built_in && spaces.any(|space| space == AddressSpace::WorkGroup) {
            emit!(text, "workgroup_barrier();");
        }
        emit!(text, "Globals globals = {{thread{}}};", variables.values);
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

impl Variables {
    fn add_parameter(&mut self, binding: u32, declaration: String, bytes: u32) {
        self.parameters.push((binding, declaration));
        self.parameter_bytes = self.parameter_bytes.saturating_add(bytes);
    }
}
