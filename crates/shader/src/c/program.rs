//! What the parts of the translation need to know of the whole module.

use naga::{Barrier, Function, GlobalVariable, Handle, Module, Statement, TypeInner};

use super::subgroups::{self, WARP_SIZE};
use super::{Dialect, Options, Translated, cooperative, flow, unsupported};
use crate::bind::{Binding, Resource};
use crate::shader::Shader;

/// Inlining can grow a short shader exponentially, and so keep a compiler busy for hours.
const MAX_INLINED_EXPRESSIONS: usize = 1 << 21;

pub(super) struct Program<'a> {
    pub module: &'a Module,
    pub options: Options,
    pub bindings: &'a [Binding],
    pub source: &'a str,
    /// By handle. A function comes after all that it calls.
    callees: Vec<Callee>,
}

struct Callee {
    uses_subgroups: bool,
    has_barrier: bool,
    inlined_expressions: usize,
}

impl<'a> Program<'a> {
    pub fn new(module: &'a Module, shader: &'a Shader, options: Options) -> Translated<Self> {
        let (bindings, source) = (&shader.bindings, &shader.interface.text);
        let mut program = Self { module, options, bindings, source, callees: Vec::new() };
        for (_, function) in module.functions.iter() {
            let uses_subgroups = program.uses_subgroups(&function.body);
            let inlined_expressions = program.inlined_expressions(function);
            let has_barrier = function.body.iter().any(|it| program.has_barrier(it));
            program.callees.push(Callee { uses_subgroups, has_barrier, inlined_expressions });
        }
        if program.inlined_expressions(program.entry()) > MAX_INLINED_EXPRESSIONS {
            return unsupported(format!(
                "a shader that inlines to over {MAX_INLINED_EXPRESSIONS} expressions"
            ));
        }
        Ok(program)
    }

    pub fn entry(&self) -> &'a Function {
        &self.module.entry_points[0].function
    }

    pub fn size(&self) -> [u32; 3] {
        self.module.entry_points[0].workgroup_size
    }

    pub fn threads(&self) -> u32 {
        self.size().into_iter().fold(1, u32::saturating_mul)
    }

    pub fn binding(&self, variable: &GlobalVariable) -> Option<(u32, &Binding)> {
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

    pub fn has_barrier(&self, statement: &Statement) -> bool {
        match *statement {
            Statement::ControlBarrier(_) | Statement::WorkGroupUniformLoad { .. } => true,
            Statement::Call { function, .. } => self.callees[function.index()].has_barrier,
            _ => flow::blocks(statement).into_iter().flatten().any(|it| self.has_barrier(it)),
        }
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
    pub fn preludes(&self) -> Translated<Vec<&'static str>> {
        let mut preludes = vec![self.options.dialect.prelude(), include_str!("prelude/shared.h")];
        if self.options.dialect == Dialect::Cuda {
            preludes.push(include_str!("prelude/overlap.cuh"));
        }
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

    pub fn require_cuda(&self, what: &str) -> Translated {
        if self.options.dialect == Dialect::Cuda { Ok(()) } else { unsupported(what) }
    }
}
