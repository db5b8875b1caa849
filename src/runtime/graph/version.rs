//! Lets a call reuse an earlier call's check of each job whose arguments have not changed since.
//!
//! A tensor's or a scalar's version is the number of the call that last changed it. A job's is the
//! latest among its arguments', so it is the same exactly while none of them changes.

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::Symbol;
use super::program::{Bindings, Definition, Input, Program, VariableId};
use crate::error::Result;
use crate::kernel::Value;
use crate::runtime::staging::Resolved;
use crate::runtime::tensor::WeakTensor;

pub(super) type Version = u64;

/// Every call uses the same view of the same tensor.
pub(super) const FIXED: Version = 0;

/// No other call has it.
pub(super) const NEW: Version = Version::MAX;

/// The inputs of a graph's latest call.
#[derive(Default)]
pub(super) struct Inputs {
    call: Version,
    tensors: Vec<(WeakTensor, Version)>,
    scalars: Vec<Value>,
    /// That of every symbol, which may follow any scalar and any length that varies.
    symbols: Version,
}

impl Inputs {
    /// Takes in a call's inputs, and gives them and their views their versions.
    pub fn update(&mut self, program: &Program, bindings: &mut Bindings) {
        self.call += 1;
        let mut scalars = self.scalars.iter().zip(&bindings.scalars);
        if self.call == 1 || !scalars.all(|(old, new)| old.is_identical(new)) {
            self.scalars.clone_from(&bindings.scalars);
            self.symbols = self.call;
        }
        self.tensors.resize(program.inputs.len(), Default::default());
        for ((_, input), (known, version)) in program.inputs.iter().zip(&mut self.tensors) {
            let &Input::Tensor(id) = input else { continue };
            if !known.is(&bindings.tensors[id]) {
                (*known, *version) = (bindings.tensors[id].downgrade(), self.call);
                if !program.has_fixed_shape(id) {
                    self.symbols = self.call;
                }
            }
            bindings.versions[id] = *version;
        }
        bindings.symbol_version = self.symbols;
        for id in 0..bindings.versions.len() {
            if bindings.versions[id] == NEW
                && let Definition::View(of, view) = &program.variables[id].definition
            {
                let own = if view.is_fixed() { FIXED } else { self.symbols };
                bindings.versions[id] = own.max(bindings.versions[*of]);
            }
        }
    }
}

/// A job as it was last checked.
pub(super) struct Memo {
    /// Those of its tensors that are not fixed.
    variables: SmallVec<[VariableId; 2]>,
    has_symbols: bool,
    latest: Mutex<Option<(Version, Resolved)>>,
}

impl Memo {
    /// For a job with these arguments, in a plan with these bindings.
    pub fn new<'a>(
        tensors: impl Iterator<Item = VariableId>,
        mut scalars: impl Iterator<Item = &'a Symbol>,
        planned: &Bindings,
    ) -> Self {
        Self {
            variables: tensors.filter(|&id| planned.versions[id] != FIXED).collect(),
            has_symbols: scalars.any(|it| it.constant().is_none()),
            latest: None.into(),
        }
    }

    pub fn is_fixed(&self) -> bool {
        self.variables.is_empty() && !self.has_symbols
    }

    /// Calls `check` only if an argument has changed, or if the job's route is out of date.
    pub async fn get_or_check(
        &self,
        bindings: &Bindings,
        check: impl Future<Output = Result<Resolved>>,
    ) -> Result<Resolved> {
        let symbols = if self.has_symbols { bindings.symbol_version } else { FIXED };
        let version =
            self.variables.iter().fold(symbols, |all, &id| all.max(bindings.versions[id]));
        if let Some((known, job)) = &*self.latest.lock()
            && *known == version
            && !job.is_retired()
        {
            return Ok(job.clone());
        }
        let job = check.await?;
        // A staged job holds its copies, which would outlive the call's tensors.
        if version == FIXED || (version != NEW && matches!(job, Resolved::Single(_))) {
            *self.latest.lock() = Some((version, job.clone()));
        }
        Ok(job)
    }
}
