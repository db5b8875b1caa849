//! The dispatches and the scratch memory that one job takes.

use super::{KernelTemplate, Pass};
use crate::error::{Error, Result};
use crate::kernel::expression::{Expression, Known, Scope};
use crate::kernel::source::Bound;
use crate::kernel::target::PASS_INDEX;
use crate::kernel::{ComputeKernel, DeviceInfo, Value, tensor_bytes};

const MAX_DISPATCHES: usize = 65_536;

/// The first axis of a CUDA grid. Kernels in C count on it, where a shader would use two axes.
const MAX_C_WORKGROUPS: usize = i32::MAX as usize;

/// One run of one pass.
pub struct Dispatch<'a> {
    pub pass: usize,
    pub workgroups: [u32; 3],
    /// In place of `workgroups`, the position of the tensor that holds them.
    pub indirect: Option<usize>,
    /// The positions of two tensors that each take the other's place in this dispatch.
    pub swapped: Option<[usize; 2]>,
    /// If set, the first of these tensors must be given the second's contents afterwards.
    pub copied_back: Option<[usize; 2]>,
    /// The value of each name in this dispatch.
    pub frame: &'a [Value],
}

impl Pass {
    pub(super) fn depends_on_job(&self, scope: &Scope) -> bool {
        let slots = self.launch_formulas().flat_map(Expression::slots);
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

    /// The shape of the buffer that a run has at a position.
    #[doc(hidden)]
    pub fn buffer_shape(&self, position: usize) -> Result<Vec<usize>> {
        let args = self.problem.operation().tensors();
        if let Some(arg) = args.get(position) {
            return Ok(self.problem.shape(arg)?.to_vec());
        }
        let scratch = self.template.scratch.get(position - self.bound_position(args.len()));
        let axes = scratch.into_iter().flat_map(|scratch| &scratch.shape);
        axes.map(|axis| axis.count(&self.frame, "elements")).collect()
    }

    /// Fails if a tensor that has a format is too large to be a texture on a device.
    pub(super) fn check_textures(&self, device: &DeviceInfo) -> Result<()> {
        let args = self.problem.operation().tensors().iter().map(|arg| arg.format);
        let formats = args.chain(self.template.scratch.iter().map(|scratch| scratch.format));
        let [side, layers] = device.max_texture_size;
        for (position, _) in formats.enumerate().filter(|(_, format)| format.is_some()) {
            let shape = self.buffer_shape(position)?;
            let mut axes = shape.iter().rev().skip(1).zip([side, side, layers]);
            if let Some((_, limit)) = axes.find(|&(&size, limit)| size > limit as usize) {
                return Err(Error::call(format!(
                    "`{}` is {shape:?}, and the device's textures take {limit} along an axis",
                    self.buffer_name(position)
                )));
            }
        }
        Ok(())
    }

    /// Where a run has the buffer at a position. A guarded kernel has its counter before its scratch.
    fn bound_position(&self, position: usize) -> usize {
        position
            + usize::from(self.is_guarded && position >= self.problem.operation().tensors().len())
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
            let mut turns = Vec::new();
            if !pass.control.loops.is_empty() {
                turns = pass.control.turns(&mut frame, &mut left)?;
                times = turns.len();
            }
            let indirect = pass.control.indirect.map(|it| self.bound_position(it));
            let swap = pass.control.swap.map(|pair| pair.map(|it| self.bound_position(it)));
            for index in 0..times {
                frame[index_slot] = index.into();
                if let Some(counters) = turns.get(index) {
                    pass.control.set(counters, &mut frame);
                }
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
                let is_odd = index % 2 == 1;
                let swapped = if is_odd { swap } else { None };
                let copied_back = if !is_odd && index + 1 == times { swap } else { None };
                let (pass, frame) = (position, &frame[..]);
                visit(Dispatch { pass, workgroups, indirect, swapped, copied_back, frame })?;
            }
        }
        Ok(())
    }
}
