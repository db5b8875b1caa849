//! A kernel's call of a vendor's library, which runs before any passes.

use std::sync::Arc;

use indexmap::IndexMap;

use super::{KernelTemplate, Point};
use crate::error::{Error, Result};
use crate::kernel::expression::{Expression, Known};
use crate::kernel::library::{ALGORITHM, Library, Request, RequestTensor};
use crate::kernel::source::Bound;
use crate::kernel::{ComputeKernel, DeviceInfo, Problem, Value, tensor_bytes};

pub(super) struct LibraryCall {
    pub library: String,
    pub function: String,
    pub bind: IndexMap<String, Bound>,
}

impl LibraryCall {
    pub fn binds(&self, position: usize) -> bool {
        self.bind.values().any(|bound| matches!(*bound, Bound::Buffer(own) if own == position))
    }

    fn library_on<'a>(&self, device: &'a DeviceInfo) -> Result<&'a Arc<dyn Library>> {
        let found = device.vendor_libraries.iter().find(|library| library.name() == self.library);
        found.ok_or_else(|| Error::call(format!("{} has no {}", device.name, self.library)))
    }
}

impl ComputeKernel {
    /// What its library is passed that only a job knows, in the order of `bind`.
    #[doc(hidden)]
    pub fn library_values(&self, scalars: &[Value]) -> Result<Vec<Value>> {
        let bound = self.template.call.iter().flat_map(|call| call.bind.values());
        let late = bound.flat_map(Bound::values).filter(|it| it.known != Known::Early);
        late.map(|expression| expression.value(&self.frame_with(scalars))).collect()
    }
}

impl KernelTemplate {
    /// The vendor's library that it calls, if it calls one.
    pub fn library(&self) -> Option<&str> {
        self.call.as_ref().map(|call| call.library.as_str())
    }

    /// The values of `algorithm` that its library suggests for a problem, the most promising first.
    #[doc(hidden)]
    pub fn algorithms(&self, problem: &Problem, device: &DeviceInfo) -> Vec<String> {
        let (Some(call), Some(algorithm)) = (&self.call, self.scope.slot(ALGORITHM)) else {
            return Vec::new();
        };
        let is_about_problem =
            |condition: &&Expression| condition.slots().all(|it| it != algorithm);
        let conditions = Vec::from_iter(self.conditions.iter().filter(is_about_problem).cloned());
        let ask = || {
            self.check_support(problem, device)?;
            let (views, on) = (|at| problem.view_kind(at), (&device.limits, &*device.features));
            let frame = self.frame(problem.frame(), views, on, Point::DEFAULT, &[], &conditions)?;
            call.library_on(device)?.algorithms(&self.request(call, problem, &frame)?)
        };
        ask().unwrap_or_default()
    }

    /// Has its library prepare a variant's call. A refusal only means that the variant does not
    /// apply, so other kernels serve whatever the library cannot, or if it is not installed.
    pub(super) fn prepare_call(&self, kernel: &mut ComputeKernel, on: &DeviceInfo) -> Result<()> {
        let Some(call) = &self.call else { return Ok(()) };
        let (library, request) =
            (call.library_on(on)?, self.request(call, &kernel.problem, &kernel.frame)?);
        let algorithm = String::from_iter(kernel.tuned().map(|(_, name)| name.to_string()));
        let version = library.version().map_err(Error::call)?;
        let prepared = library.prepare(&request, &algorithm).map_err(Error::call)?;
        kernel.fingerprint = kernel.fingerprint.and(version);
        if prepared.compile.is_some() {
            kernel.fingerprint = kernel.fingerprint.and(kernel.problem.to_string());
        }
        kernel.origin = kernel.origin.and(version);
        kernel.library_call = Some(prepared);
        Ok(())
    }

    fn request<'a>(
        &self,
        call: &'a LibraryCall,
        problem: &Problem,
        frame: &[Value],
    ) -> Result<Request<'a>> {
        let arguments = problem.arguments();
        let mut buffers = Vec::from_iter(
            arguments.map(|(arg, bytes)| (arg.is_present(frame), arg.typed.dtype(frame), bytes)),
        );
        for scratch in &self.scratch {
            let axes = scratch.shape.iter().map(|axis| axis.count(frame, "elements"));
            let dtype = scratch.typed.dtype(frame);
            buffers.push((true, dtype, tensor_bytes(&axes.collect::<Result<Vec<_>>>()?, dtype)?));
        }
        let (mut tensors, mut values) = (Vec::new(), Vec::new());
        for (name, bound) in &call.bind {
            if let Bound::Buffer(position) = *bound
                && let (true, dtype, bytes) = buffers[position]
            {
                tensors.push((name.as_str(), RequestTensor { position, dtype, bytes }));
            }
            for expression in bound.values().iter().filter(|it| it.known == Known::Early) {
                values.push((name.as_str(), expression.value(frame)?));
            }
        }
        Ok(Request { function: &call.function, tensors, values })
    }
}
