//! Translates WGSL, as naga's IR, to CUDA C++ and to OpenCL C.
//!
//! Both get the same text, in the subset of C that they share, after a prelude that hides their
//! differences. Each expression becomes a variable, which fixes the order of evaluation. Every
//! name is generated, so nothing of the author's text reaches the compiler.

mod constants;
mod cooperative;
mod dialect;
mod expression;
mod flow;
mod function;
mod kernel;
mod math;
mod memory;
mod program;
mod scalar;
mod subgroups;
#[cfg(test)]
mod tests;
mod text;
mod types;
mod variables;

use kernelyard_core::error::{Error, Result};
use naga::back::pipeline_constants::process_overrides;
use naga::valid::Capabilities;
use naga::{Module, ShaderStage, Statement};

use super::shader::{Code, Shader};
use super::stack::with_stack_for;
use super::wgsl;

pub use dialect::Dialect;
pub use kernel::ENTRY;

/// How to [`translate`] a shader.
#[derive(Debug, Clone, Copy)]
pub struct Options {
    pub dialect: Dialect,
    /// A built-in shader is trusted to end its loops, to write workgroup memory before reading it,
    /// and to stay within its buffers. Its indices are still clamped.
    pub is_built_in: bool,
}

/// Names what cannot be translated.
struct Unsupported(String);

type Translated<T = ()> = Result<T, Unsupported>;

fn unsupported<T>(what: impl Into<String>) -> Translated<T> {
    Err(Unsupported(what.into()))
}

/// Refuses a case of one of naga's enums by its name.
fn unsupported_case<T>(kind: &str, case: &impl std::fmt::Debug) -> Translated<T> {
    let name = String::from_iter(format!("{case:?}").chars().take_while(|c| c.is_alphanumeric()));
    unsupported(format!("the {kind} `{name}`"))
}

/// The source of a kernel named [`ENTRY`], which needs no headers.
///
/// Its parameters follow the shader's bindings. [`Values`](crate::Values) are one parameter, their
/// packed bytes. A buffer is two: a pointer aligned to 16 bytes, and its
/// [`last_index`](crate::Extent::last_index) as a `u32`. Nothing may write to a buffer that is not
/// [writable](crate::bind::Binding::is_writable) while the kernel runs.
///
/// On CUDA a last `u32` gives the size of the largest input to prefetch. The kernel
/// touches no memory before the one ahead of it has ended, so it may be launched to overlap.
pub fn translate(shader: &Shader, options: Options) -> Result<String> {
    let translated = match &shader.code {
        _ if shader.bindings.iter().any(|it| it.space == naga::AddressSpace::Handle) => {
            unsupported("a texture")
        }
        Code::Naga(module, overrides) => with_stack_for(shader.source_bytes, || {
            translate_module(module, overrides, shader, options)
        })?,
        Code::Spirv(_) => unsupported("GLSL or SPIR-V"),
    };
    translated.map_err(|Unsupported(what)| {
        let dialect = options.dialect;
        let message = format!("{what} cannot be translated to {dialect}; use a wgpu device");
        Error::kernel(message).at(&shader.interface.place)
    })
}

/// Where a shader's own code has barriers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Barriers {
    None,
    OutsideBranches,
    /// One is inside an `if` or a `switch`.
    InABranch,
}

pub fn barriers(shader: &Shader) -> Barriers {
    let Code::Naga(module, _) = &shader.code else { return Barriers::None };
    let functions = module.functions.iter().map(|(_, function)| function);
    // A function comes after all that it calls.
    let mut found: Vec<Barriers> = Vec::new();
    for function in functions.chain(module.entry_points.iter().map(|entry| &entry.function)) {
        let (mut most, mut blocks) = (Barriers::None, vec![(&function.body, false)]);
        while let Some((block, is_in_branch)) = blocks.pop() {
            for statement in block {
                let own = match statement {
                    Statement::ControlBarrier(_) | Statement::WorkGroupUniformLoad { .. } => {
                        Barriers::OutsideBranches
                    }
                    Statement::Call { function, .. } => found[function.index()],
                    _ => Barriers::None,
                };
                most = most.max(if is_in_branch && own > Barriers::None {
                    Barriers::InABranch
                } else {
                    own
                });
                let branches = matches!(statement, Statement::If { .. } | Statement::Switch { .. });
                blocks.extend(
                    flow::blocks(statement).into_iter().map(|it| (it, is_in_branch || branches)),
                );
            }
        }
        found.push(most);
    }
    found.into_iter().max().unwrap_or(Barriers::None)
}

fn translate_module(
    module: &Module,
    overrides: &[(String, f64)],
    shader: &Shader,
    options: Options,
) -> Translated<String> {
    let invalid = |why| Unsupported(format!("an invalid shader ({why})"));
    let info = wgsl::validate(module, Capabilities::all()).map_err(|(_, why)| invalid(why))?;
    let entry = Some((ShaderStage::Compute, module.entry_points[0].name.as_str()));
    let (module, info) =
        process_overrides(module, &info, entry, &overrides.iter().cloned().collect())
            .map_err(|error| invalid(wgsl::causes(&error)))?;
    kernel::write(&module, &info, shader, options)
}
