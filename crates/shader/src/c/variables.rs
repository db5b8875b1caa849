//! The module's variables, and the kernel's parameters.
//!
//! OpenCL has no variables outside functions. So the kernel declares them all, and passes a struct
//! of pointers to them, `Globals`, which vanishes once every function is inlined.

use naga::AddressSpace;

use super::constants::{self, Initializers};
use super::program::Program;
use super::text::{Text, emit};
use super::types::Types;
use super::{Dialect, Translated, unsupported, unsupported_case};
use crate::bind::Resource;

/// CUDA's limit for all of a kernel's parameters.
const MAX_PARAMETER_BYTES: usize = 4096;

/// A pointer and a `u32`, with padding.
const BUFFER_PARAMETER_BYTES: usize = 16;

pub(super) struct Variables {
    pub parameters: Vec<String>,
    /// The statements that set them up, given the `thread`. The last declares `globals`.
    pub statements: Vec<String>,
}

impl Variables {
    /// Writes the types that they need to `text`.
    pub fn declare(
        program: &Program<'_>,
        types: &Types<'_>,
        initializers: &mut Initializers<'_>,
        text: &mut Text,
    ) -> Translated<Self> {
        let module = program.module;
        let mut all = Self { parameters: parameters(program)?, statements: Vec::new() };
        let (mut members, mut values, mut is_zeroing) = (String::new(), String::new(), false);
        for (handle, variable) in module.global_variables.iter() {
            let (id, inner) = (handle.index(), &module.types[variable.ty].inner);
            let ty =
                if types.is_sized(variable.ty) { types.name(variable.ty)? } else { "char".into() };
            let (member, value) = match (program.binding(variable), variable.space) {
                (Some((at, _)), _) if program.is_buffer(variable) => (
                    format!("GLOBAL {ty}* x{id}; u32 last{id}"),
                    format!("(GLOBAL {ty}*)p{at}, last{at}"),
                ),
                (Some((at, _)), _) => {
                    emit!(text, "typedef struct ALIGN(16) {{ {ty} v; }} Values{at};");
                    (format!("{ty}* x{id}"), format!("&p{at}.v"))
                }
                (None, AddressSpace::WorkGroup) => {
                    let size = inner.size(module.to_ctx());
                    let align = 1 << size.trailing_zeros().min(4);
                    all.statements.push(format!("SHARED {ty} x{id} ALIGN({align});"));
                    if !program.options.is_built_in {
                        all.statements.push(zero_shared(id, size, program.threads()));
                        is_zeroing = true;
                    }
                    (format!("LOCAL {ty}* x{id}"), format!("&x{id}"))
                }
                (None, AddressSpace::Private) => {
                    let initial = match variable.init {
                        Some(init) => initializers.of(types, init)?,
                        None => constants::zero(inner).into(),
                    };
                    all.statements.push(format!("{ty} x{id} = {initial};"));
                    (format!("{ty}* x{id}"), format!("&x{id}"))
                }
                (None, other) => return unsupported_case("address space", &other),
            };
            members += &format!("{member}; ");
            values += &format!(", {value}");
        }
        emit!(text, "typedef struct {{ u32 thread; {members}}} Globals;");
        if is_zeroing {
            all.statements.push("workgroup_barrier();".into());
        }
        all.statements.push(format!("Globals globals = {{thread{values}}};"));
        Ok(all)
    }
}

/// They follow the bindings and not the variables, since naga drops a variable that nothing uses,
/// such as a guard's buffer where there is no loop.
fn parameters(program: &Program<'_>) -> Translated<Vec<String>> {
    let (mut parameters, mut bytes) = (Vec::new(), 0usize);
    for (at, binding) in program.bindings.iter().enumerate() {
        let (parameter, size) = match &binding.resource {
            Resource::Values(values) => (format!("Values{at} p{at}"), values.packed_size()),
            // `restrict` on a writable buffer would let its loads move across barriers.
            _ if binding.is_writable() => {
                (format!("GLOBAL char* p{at}, u32 last{at}"), BUFFER_PARAMETER_BYTES)
            }
            _ => {
                (format!("const GLOBAL char* RESTRICT p{at}, u32 last{at}"), BUFFER_PARAMETER_BYTES)
            }
        };
        parameters.push(parameter);
        bytes = bytes.saturating_add(size);
    }
    if program.options.dialect == Dialect::Cuda {
        parameters.push("u32 most_prefetched".into());
        bytes = bytes.saturating_add(size_of::<u32>());
    }
    if bytes > MAX_PARAMETER_BYTES {
        return unsupported(format!(
            "uniforms and buffers that take over {MAX_PARAMETER_BYTES} bytes to pass"
        ));
    }
    Ok(parameters)
}

/// The loop in which all threads clear a workgroup variable.
fn zero_shared(id: usize, size: u32, threads: u32) -> String {
    let (word, count) = if size.is_multiple_of(4) { ("u32", size / 4) } else { ("char", size) };
    format!("for (u32 i = thread; i < {count}u; i += {threads}u) ((LOCAL {word}*)&x{id})[i] = 0;")
}
