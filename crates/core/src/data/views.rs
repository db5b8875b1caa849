//! Test data for strided arguments.
//!
//! Data is generated and compared in row-major order. It is spread out into views just before a
//! run, and the outputs are gathered just after.

use fastrand::Rng;

use super::{JobData, poison};
use crate::error::Result;
use crate::host::{Bytes, HostBuffer};
use crate::kernel::{Access, Problem, TensorArg};
use crate::view::View;

/// One strided argument of a job.
struct StridedTensor<'a> {
    position: usize,
    arg: &'a TensorArg,
    view: View,
    element_bytes: usize,
}

impl JobData {
    /// Draws a view for each strided argument, unless its scalars already have a real job's.
    pub(super) fn draw_views(&mut self, problem: &Problem, random: &mut Rng) -> Result<()> {
        let args = problem.operation().tensors();
        if self.scalars.len() == problem.operation().scalars().len() {
            for (position, kind) in problem.view_kinds() {
                let (shape, dtype) =
                    (problem.shape(&args[position])?, problem.dtype(&args[position]));
                self.scalars.extend(kind.draw_view(&shape, dtype, random).values());
            }
        }
        // The elements that a broadcast view repeats must be equal.
        for strided in self.strided(problem).into_iter().filter(|it| it.view.is_broadcast()) {
            let tensor = &mut self.tensors[strided.position];
            *tensor = strided.gather(&strided.spread(tensor, false)?.into())?;
        }
        Ok(())
    }

    /// The tensors that a kernel is given. The gaps in a view hold poison, so a stray read shows.
    pub fn spread(&self, problem: &Problem) -> Result<Self> {
        let mut data = self.clone();
        for strided in self.strided(problem) {
            let tensor = &mut data.tensors[strided.position];
            *tensor = match strided.arg.access {
                Access::Write => HostBuffer::zeros(strided.tensor_bytes()),
                _ => strided.spread(tensor, true)?.into(),
            };
        }
        Ok(data)
    }

    /// Puts a real job's strided inputs in row-major order.
    pub fn gather_inputs(&mut self, problem: &Problem) -> Result<()> {
        for strided in self.strided(problem).into_iter().filter(|it| it.arg.access.reads()) {
            self.tensors[strided.position] = strided.gather(&self.tensors[strided.position])?;
        }
        Ok(())
    }

    /// Puts the strided outputs of a run with these arguments in row-major order.
    pub fn gather_outputs(&self, problem: &Problem, outputs: &mut [HostBuffer]) -> Result<()> {
        for strided in self.strided(problem) {
            if let Some(index) = strided.among_outputs(problem, outputs) {
                outputs[index] = strided.gather(&outputs[index])?;
            }
        }
        Ok(())
    }

    /// A view that a run on [`Self::spread`] data wrote outside of, if there is one. The run's pure
    /// outputs began as poison if `is_poisoned`, and otherwise as zeros.
    pub fn overrun_view<'a>(
        &self,
        problem: &'a Problem,
        outputs: &[HostBuffer],
        is_poisoned: bool,
    ) -> Result<Option<&'a str>> {
        for strided in self.strided(problem) {
            let Some(index) = strided.among_outputs(problem, outputs) else { continue };
            let elements = strided.gather(&outputs[index])?;
            let mut expected =
                strided.spread(&elements, is_poisoned || strided.arg.access.reads())?;
            // A CPU kernel's flags are made 0 or 1 before it runs, and those in the gaps with them.
            let mut actual = Bytes::copied(&outputs[index].load()?)?;
            for bytes in [&mut actual, &mut expected] {
                problem.dtype(strided.arg).normalize(bytes);
            }
            if *actual != *expected {
                return Ok(Some(&strided.arg.name));
            }
        }
        Ok(None)
    }

    fn strided<'a>(&self, problem: &'a Problem) -> Vec<StridedTensor<'a>> {
        let describe = |(position, _)| {
            let arg = &problem.operation().tensors()[position];
            let (view, element_bytes) =
                (problem.view(position, &self.scalars)?, problem.dtype(arg).size());
            Some(StridedTensor { position, arg, view, element_bytes })
        };
        problem.view_kinds().filter_map(describe).collect()
    }
}

impl StridedTensor<'_> {
    /// It has a few elements after the view's last, where a kernel that overruns a row would write.
    fn tensor_bytes(&self) -> usize {
        (self.view.span().end + 3) * self.element_bytes
    }

    /// Its index among a run's outputs, if it is one and they were kept.
    fn among_outputs(&self, problem: &Problem, outputs: &[HostBuffer]) -> Option<usize> {
        let mut written = problem.operation().outputs().filter(|arg| problem.has(arg));
        written.position(|arg| arg.name == self.arg.name).filter(|&index| index < outputs.len())
    }

    fn spread(&self, elements: &HostBuffer, is_poisoned: bool) -> Result<Bytes> {
        let mut tensor = Bytes::zeroed(self.tensor_bytes())?;
        if is_poisoned {
            poison(&mut tensor);
        }
        self.view.scatter(self.element_bytes, &elements.load()?, &mut tensor);
        Ok(tensor)
    }

    fn gather(&self, tensor: &HostBuffer) -> Result<HostBuffer> {
        let mut elements = Bytes::zeroed(self.view.len() * self.element_bytes)?;
        self.view.gather(self.element_bytes, 0, &tensor.load()?, &mut elements);
        Ok(elements.into())
    }
}
