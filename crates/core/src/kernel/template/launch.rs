//! The dispatches and the scratch memory that one job takes.

use super::{KernelTemplate, Pass};
use crate::error::{Error, Result};
use crate::kernel::expression::{Expression, Known, Scope};
use crate::kernel::source::Bound;
use crate::kernel::target::PASS_INDEX;
use crate::kernel::{ComputeKernel, Value, tensor_bytes};

const MAX_DISPATCHES: usize = 65_536;

/// The first axis of a CUDA grid. Kernels in C count on it, where a shader would use two axes.
const MAX_C_WORKGROUPS: usize = i32::MAX as usize;

/// One run of one pass.
pub struct Dispatch<'a> {
    pub pass: usize,
    pub workgroups: [u32; 3],
    /// The value of each name in this dispatch.
    pub frame: &'a [Value],
}

impl Pass {
    pub(super) fn depends_on_job(&self, scope: &Scope) -> bool {
        let slots = self.workgroups.iter().chain(&self.repeat).flat_map(|formula| formula.slots());
        slots.map(|slot| scope.known(slot)).any(|known| known == Known::PerJob)
    }
}

impl KernelTemplate {
    fn built_in(&self, name: &str) -> usize {
        self.scope.slot(name).expect("every template has the built-in names")
    }
}

impl ComputeKernel {
    /// The size of each scratch tensor, and whether it starts as zeros.
    #[doc(hidden)]
    pub fn scratch(&self) -> Result<Vec<(usize, bool)>> {
        let describe = |scratch: &super::Scratch| {
            let axes = scratch.shape.iter().map(|axis| axis.count(&self.frame, "elements"));
            let bytes =
                tensor_bytes(&axes.collect::<Result<Vec<_>>>()?, scratch.typed.dtype(&self.frame));
            Ok((bytes.map_err(|error| error.at(format!("`{}`", scratch.name)))?, scratch.zeroed))
        };
        let workspace = self.library_call.iter().map(|call| (call.workspace_bytes, false));
        let workspace = workspace.filter(|&(bytes, _)| bytes > 0).map(Ok);
        let mut all: Vec<_> =
            self.template.scratch.iter().map(describe).chain(workspace).collect::<Result<_>>()?;
        for member in &self.members {
            all.extend(member.kernel.scratch()?);
        }
        Ok(all)
    }

    /// The name of the buffer at a position. The tensor arguments come first, then the scratch
    /// tensors.
    #[doc(hidden)]
    pub fn buffer_name(&self, position: usize) -> &str {
        let tensors = self.problem.operation().tensors().iter().map(|arg| &arg.name);
        tensors
            .chain(self.template.scratch.iter().map(|scratch| &scratch.name))
            .nth(position)
            .map_or("", String::as_str)
    }

    /// The total workgroups in a job's dispatches. `None` if its launch sizes cannot be computed.
    pub(crate) fn workgroups(&self, scalars: &[Value]) -> Option<u64> {
        let mut all = 0u64;
        let counted = self.for_each_dispatch(scalars, |dispatch| {
            let [x, y, z] = dispatch.workgroups.map(u64::from);
            all = all.saturating_add((x * y).saturating_mul(z).max(1));
            Ok(())
        });
        counted.ok().map(|()| all)
    }

    /// Whether a job's scalars decide its launch sizes, or any value that it is passed.
    #[doc(hidden)]
    pub fn depends_on_job(&self) -> bool {
        let scope = &self.template.scope;
        self.template.passes().iter().any(|pass| {
            let mut bound = pass.bound().flat_map(Bound::values).flat_map(Expression::slots);
            pass.depends_on_job(scope) || bound.any(|slot| scope.known(slot) == Known::PerJob)
        })
    }

    /// Visits the dispatches of a job with these scalars, in order.
    #[doc(hidden)]
    pub fn for_each_dispatch(
        &self,
        scalars: &[Value],
        mut visit: impl FnMut(Dispatch<'_>) -> Result<()>,
    ) -> Result<()> {
        let template = &self.template;
        let (mut frame, mut left) = (self.frame_with(scalars), MAX_DISPATCHES);
        let index_slot = template.built_in(PASS_INDEX);
        let limit =
            frame[template.built_in("max_workgroups")].as_i64().unwrap_or_default() as usize;
        for (position, pass) in template.passes().iter().enumerate() {
            let mut times = 1;
            if let Some(repeat) = &pass.repeat {
                times = repeat.count(&frame, "times")?;
                left = left.checked_sub(times).ok_or_else(|| {
                    let complaint = format!(
                        "is {times} times, and a job takes {MAX_DISPATCHES} dispatches in all,"
                    );
                    Error::call(repeat.error(&frame, &complaint))
                })?;
            }
            for index in 0..times {
                frame[index_slot] = index.into();
                let mut workgroups = [1; 3];
                for (axis, formula) in pass.workgroups.iter().enumerate() {
                    let limit =
                        if axis == 0 && pass.call.is_some() { MAX_C_WORKGROUPS } else { limit };
                    let wanted = formula.count(&frame, "workgroups")?;
                    if wanted > limit {
                        let complaint = format!(
                            "is {wanted} workgroups, and an axis takes {limit} \
                             (spread them over a second axis, or give each thread more elements),"
                        );
                        return Err(Error::call(formula.error(&frame, &complaint)));
                    }
                    workgroups[axis] = wanted as u32;
                }
                visit(Dispatch { pass: position, workgroups, frame: &frame })?;
            }
        }
        Ok(())
    }
}
