//! Which problems and devices a template supports, whatever its parameters.

use std::sync::OnceLock;

use super::KernelTemplate;
use crate::error::{Error, Result};
use crate::kernel::operation::{TypeVariable, either};
use crate::kernel::{Backend, CodeKind, DType, DeviceInfo, Feature, Problem, Value};

/// What a template's shaders turn out to need, with one choice of types.
pub(super) struct Requirements {
    pub types: Vec<Value>,
    pub features: Vec<Feature>,
    /// The frame with which they were read.
    pub frame: Vec<Value>,
    /// Whether they translate for CUDA and for OpenCL. That is found out only for a device that asks.
    pub translations: [OnceLock<Result<()>>; 2],
}

impl KernelTemplate {
    /// Whether it is written for one of these devices, which is in use or which it needs.
    #[doc(hidden)]
    pub fn is_for(&self, device: &DeviceInfo, devices: &[DeviceInfo]) -> bool {
        device.accepts(self.code_kind())
            && (!device.is_standby || self.needs(device, devices, None))
    }

    /// Whether a standby device must be used for this kernel, because no device before it could run
    /// it. Only those of the same card count, if it has any. With no `problem`, any one will do.
    ///
    /// Every built-in operation can run on the CPU, so a built-in kernel never brings in a card
    /// that would otherwise go unused. Nor does a library or a .cu file bring in an API, since shaders
    /// can do its work.
    pub(crate) fn needs(
        &self,
        standby: &DeviceInfo,
        devices: &[DeviceInfo],
        problem: Option<&Problem>,
    ) -> bool {
        let earlier = || devices.iter().take_while(|device| device.name != standby.name);
        let is_shared = earlier().any(|device| device.shares_card_with(standby));
        if self.is_built_in && (!is_shared || self.code_kind() != CodeKind::Shader) {
            return false;
        }
        let rivals = || earlier().filter(|device| !is_shared || device.shares_card_with(standby));
        let is_only_one = |runs: &dyn Fn(&DeviceInfo) -> Result<()>| {
            let runs = |it: &DeviceInfo| it.accepts(self.code_kind()) && runs(it).is_ok();
            !rivals().any(runs) && runs(standby)
        };
        let with_types = |types: &[Value]| is_only_one(&|it| self.check_device(types, it));
        match problem {
            Some(problem) => is_only_one(&|device| self.check_support(problem, device)),
            None if self.requirements.is_empty() => with_types(&[]),
            None => self.requirements.iter().any(|it| with_types(&it.types)),
        }
    }

    pub(super) fn check_support(&self, problem: &Problem, device: &DeviceInfo) -> Result<()> {
        let refuse = |why: String| Err(Error::call(why));
        let mut added = self.operation.added_since(self.signature());
        let unused = |slot| self.operation.unused_value(slot, problem.frame());
        if let Some(slot) = added.find(|&slot| problem.frame()[slot] != unused(slot)) {
            let (name, value) = (self.operation.scope.name(slot), &problem.frame()[slot]);
            return refuse(format!("{name}={value} came after its `revision`, {}", self.revision));
        }
        let chosen = self.types.iter().map(|variable| problem.frame()[variable.slot].clone());
        let chosen = smallvec::SmallVec::<[Value; 2]>::from_iter(chosen);
        for (TypeVariable { slot, choices, .. }, value) in self.types.iter().zip(&chosen) {
            if value.as_dtype().is_none_or(|dtype| !choices.contains(&dtype)) {
                return refuse(format!(
                    "it takes {} as `{}`, and not {value}",
                    either(choices),
                    self.scope.name(*slot)
                ));
            }
        }
        self.check_views(problem)?;
        self.check_device(&chosen, device)
    }

    /// Fails if a device cannot run it with these values for its type variables.
    fn check_device(&self, types: &[Value], device: &DeviceInfo) -> Result<()> {
        let backend = device.backend;
        if !self.backends.is_empty() && !self.backends.contains(&backend) {
            return Err(Error::call(format!("its `backends` do not include {backend}")));
        }
        if backend.needs_translation()
            && self.passes().iter().any(|it| it.control.indirect.is_some())
        {
            return Err(Error::call(format!("{backend} has no `indirect`; use a wgpu device")));
        }
        let found = self.requirements.iter().find(|it| it.types == types);
        let mut needed = self.features.clone();
        needed.extend(found.iter().flat_map(|it| &it.features));
        if self.is_built_in {
            needed.extend(types.iter().filter_map(Value::as_dtype).filter_map(built_in_feature));
        }
        if let Some(feature) = needed.iter().find(|feature| !device.features.contains(feature)) {
            let message = format!("it needs the feature {feature}, which the device lacks");
            return Err(Error::call(message));
        }
        match found {
            Some(Requirements { frame, translations, .. }) if backend.needs_translation() => {
                let translate = || {
                    let entries = self.entry_points(frame)?;
                    entries.iter().try_for_each(|entry| entry.check_translation(backend))
                };
                let outcome = &translations[usize::from(backend == Backend::OpenCl)];
                outcome.get_or_init(translate).clone().map_err(Error::call)
            }
            _ => Ok(()),
        }
    }
}

/// The feature that a built-in kernel needs for a type. Its shaders are not read at registration,
/// so this cannot be found from them.
fn built_in_feature(dtype: DType) -> Option<Feature> {
    match dtype {
        DType::F16 => Some(Feature::F16),
        // No built-in operation takes f64.
        DType::F32 | DType::F64 => None,
        // These are read and written as words.
        DType::BF16 | DType::I64 => None,
        DType::I8 | DType::U8 | DType::I32 | DType::U32 | DType::Bool | DType::Struct(_) => None,
    }
}
