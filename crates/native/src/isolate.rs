//! Runs of users' CUDA and OpenCL kernels, which check no bounds themselves.
//!
//! Every run in a trial is made in the helper process, on copies of its tensors. So such a kernel
//! runs in this process only to serve a job, which takes a proof.

use std::sync::Arc;
use std::time::Duration;

use kernelyard_core::data::POISON;
use kernelyard_core::error::{Error, ErrorKind, Result};
use kernelyard_core::kernel::{ComputeKernel, DeviceInfo, DeviceKind, Fingerprint};
use kernelyard_core::message::{Operand, TensorId};
use kernelyard_shader::{Argument, Pass, Resource, Run};
use parking_lot::Mutex;

use super::adapter::Settings;
use super::api::{Api, Slice};
use super::compile::Pipeline;
use super::gpu::Gpu;
use super::helper::Helper;
use super::helper::protocol::{self, Role, Tensor};
use super::memory::WORD;

/// A run counts as endless once it has taken this many times `max_trial`.
const HANG_FACTOR: u32 = 2;

/// A driver for the CPU compiles again at a launch, and shares its cores with other programs.
const SOFTWARE_ALLOWANCE: Duration = Duration::from_secs(8);

pub(crate) struct Isolation {
    pub helper: Arc<Mutex<Helper>>,
    /// How long a candidate's run may take, and a reference's.
    limits: [Duration; 2],
    /// The kernel that has just crashed or hung. The rest of its trial fails without running it,
    /// until the trial ends and frees this output.
    fault: Option<(Fingerprint, TensorId, Error)>,
}

impl Isolation {
    pub fn new(device: &DeviceInfo, settings: &Settings) -> Self {
        let is_software = device.kind == DeviceKind::SoftwareGpu;
        let allowance = if is_software { SOFTWARE_ALLOWANCE } else { Duration::ZERO };
        // With a tiny `max_trial`, a mere pause of the helper would count as a hang.
        let trial = settings.max_trial.max(Duration::from_secs(1));
        let limit = trial.saturating_mul(HANG_FACTOR).saturating_add(allowance);
        // `tune` lets a reference run for longer than a trial.
        let limits = [limit, limit.max(settings.watchdog / 2)];
        Self { helper: Arc::new(Mutex::new(Helper::new(device))), limits, fault: None }
    }

    pub fn free(&mut self, tensor: TensorId) {
        self.fault.take_if(|(_, output, _)| *output == tensor);
    }
}

impl<A: Api> Gpu<A> {
    /// Fails if an index is out of range. It waits, since the kernel must not run then.
    pub(crate) fn check_indices(
        &mut self,
        kernel: &ComputeKernel,
        tensors: &[Operand],
    ) -> Result<()> {
        for (position, limit) in kernel.problem().index_limits()? {
            let bytes = self.read(&tensors[position])?;
            kernel.problem().check_indices(position, limit, &bytes)?;
        }
        Ok(())
    }

    /// Makes a run in the helper process, and stores its outputs. Returns the kernel's time.
    pub(crate) fn run_isolated(&mut self, run: &Run<'_>) -> Result<Option<Duration>> {
        let (kernel, problem) = (run.kernel, run.kernel.problem());
        if let Some((faulty, _, error)) = &self.isolation.fault
            && *faulty == kernel.fingerprint
        {
            return Err(error.clone());
        }
        let (mut contents, mut roles, mut outputs) = (Vec::new(), Vec::new(), Vec::new());
        for (arg, operand) in problem.operation().tensors().iter().zip(run.tensors) {
            contents.push(self.read(operand)?);
            roles.push(if arg.access.writes() { Role::Output } else { Role::Input });
            if arg.access.writes() {
                outputs.push(operand);
            }
        }
        for (len, is_zeroed) in kernel.scratch()? {
            let mut bytes =
                if is_zeroed { 0 } else { POISON }.to_ne_bytes().repeat(len.div_ceil(WORD));
            bytes.truncate(len);
            contents.push(bytes);
            roles.push(Role::Scratch);
        }
        let (request, mut frames) =
            request(run, &self.kernels.get(kernel)?.passes, &roles, &contents)
                .map_err(|error| error.at(kernel))?;
        frames.append(&mut contents);

        let limit = self.isolation.limits[usize::from(kernel.is_known_correct())];
        let outcome = self.isolation.helper.lock().run(&request, &frames, limit);
        let outcome = outcome.map_err(|error| error.at(format!("{kernel} for {problem}")));
        if let Err(error) = &outcome
            && matches!(error.kind(), ErrorKind::Device | ErrorKind::Config)
            && let Some(output) = outputs.iter().find(|output| output.part.len > 0)
        {
            self.isolation.fault = Some((kernel.fingerprint, output.part.tensor, error.clone()));
        }
        let (results, time) = outcome?;
        for (output, values) in outputs.into_iter().zip(results) {
            let buffer = self.memory.tensor(output)?;
            // SAFETY: the values have the length of the part, which lies within its tensor.
            unsafe { self.transfers.write(&values, &buffer, output.part.start) }?;
        }
        Ok(time)
    }

    fn read(&mut self, operand: &Operand) -> Result<Vec<u8>> {
        let slice = Slice { buffer: self.memory.tensor(operand)?, bytes: operand.part.range() };
        self.clear_new_buffers()?;
        // SAFETY: the scheduler keeps each part within its tensor.
        unsafe { self.transfers.read(&slice) }
    }
}

/// What the helper is asked to run, and the module of each pass.
fn request<A: Api>(
    run: &Run<'_>,
    passes: &[Pass<Pipeline<A>>],
    roles: &[Role],
    contents: &[Vec<u8>],
) -> Result<(protocol::Run, Vec<Vec<u8>>)> {
    let pipelines = Vec::from_iter(passes.iter().filter_map(|pass| match &pass.pipeline {
        Pipeline::C(pipeline) => Some(pipeline),
        Pipeline::Translated { .. } => None,
    }));
    let mut dispatches = Vec::new();
    run.kernel.for_each_dispatch(run.scalars, |dispatch| {
        let arguments = passes[dispatch.pass].bindings.iter().map(|it| match it.resource {
            Resource::Values(ref values) => values.pack(dispatch.frame).map(Argument::Values),
            Resource::Buffer { position, extent } => Ok(Argument::Buffer {
                buffer: position,
                bytes: 0..contents[position].len(),
                extent,
            }),
            Resource::ErrorFlags => Ok(Argument::ErrorFlags),
            Resource::Texture { .. } | Resource::Sampler(_) => {
                Err(Error::kernel("C has no textures"))
            }
        });
        let call = pipelines[dispatch.pass]
            .call(arguments.collect::<Result<_>>()?, dispatch.workgroups)?;
        dispatches.push((dispatch.pass, call.map(|(position, bytes)| (*position, bytes.len()))));
        Ok(())
    })?;
    let tensor = |(position, &role)| Tensor { name: run.kernel.buffer_name(position).into(), role };
    let request = protocol::Run {
        options: pipelines.iter().map(|pipeline| pipeline.options.clone()).collect(),
        tensors: roles.iter().enumerate().map(tensor).collect(),
        dispatches,
    };
    Ok((request, pipelines.iter().map(|pipeline| pipeline.module.to_bytes()).collect()))
}
