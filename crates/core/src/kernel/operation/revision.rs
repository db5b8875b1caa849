//! Revisions, which let a signature gain arguments and types without breaking existing kernels.
//!
//! A kernel is written for one revision. It sees only that revision's names, its identity hashes
//! that revision, and it gets only the jobs that were possible in that revision.

use super::{Operation, Role, TensorArg};
use crate::kernel::Value;

impl TensorArg {
    /// Its name in a revision of the signature. It is empty if a later revision added the argument.
    pub(crate) fn name_in(&self, signature: &Operation) -> &str {
        if signature.has_argument(&self.name) { &self.name } else { "" }
    }
}

impl Operation {
    /// The number of its present signature, counted from 1.
    pub(crate) fn revision(&self) -> usize {
        self.earlier.len() + 1
    }

    /// Its signature as it was at a revision.
    #[doc(hidden)]
    pub fn at_revision(&self, revision: usize) -> &Self {
        self.earlier.get(revision - 1).unwrap_or(self)
    }

    pub(crate) fn has_argument(&self, name: &str) -> bool {
        self.argument_names().any(|known| known == name)
    }

    /// The slots of the names that an earlier signature lacks, each with the value that means "not
    /// used": a scalar's default, or `false` for a `has_NAME`.
    pub(crate) fn added_since(&self, earlier: &Self) -> impl Iterator<Item = (usize, Value)> {
        let names = self.scope.names().enumerate();
        names.filter(|(_, name)| earlier.scope.slot(name).is_none()).map(|(slot, _)| {
            let default = self.scalar_at(slot).and_then(|arg| arg.default.clone());
            (slot, default.unwrap_or(Value::Bool(false)))
        })
    }

    /// Checks that this signature is a compatible extension of an earlier one.
    pub(super) fn check_follows(&self, earlier: &Self) -> Result<(), String> {
        let kept = self.argument_names().filter(|name| earlier.has_argument(name));
        if !kept.eq(earlier.argument_names()) || self.dimensions != earlier.dimensions {
            return Err("it must keep every argument and dimension, in their order".into());
        }
        let is_widened = self.types.len() == earlier.types.len()
            && self.types.iter().zip(&earlier.types).all(|(now, then)| {
                self.scope.name(now.slot) == earlier.scope.name(then.slot)
                    && now.choices.starts_with(&then.choices)
            });
        if !is_widened {
            return Err("it must keep every type variable, and add types only at the end".into());
        }
        let fits = |now: &TensorArg| match earlier.tensor(&now.name) {
            Ok((_, then)) => {
                (now.access, now.is_optional()) == (then.access, then.is_optional())
                    && now.dtypes.starts_with(&then.dtypes)
            }
            Err(_) => now.is_optional() && !now.access.writes(),
        };
        let tensors = self.tensors.iter().map(|arg| (&arg.name, fits(arg)));
        let scalars = self.scalars.iter().map(|now| {
            let fits = match earlier.scalars.iter().find(|then| then.name == now.name) {
                Some(then) => (now.role, &now.default) == (then.role, &then.default),
                None => now.default.is_some() && now.role != Role::Size,
            };
            (&now.name, fits)
        });
        match tensors.chain(scalars).find(|(_, fits)| !fits) {
            None => Ok(()),
            Some((name, _)) => Err(format!(
                "`{name}` must be as it was, or be a new optional input, or a new `mode` or `value` \
                 with a default"
            )),
        }
    }

    fn argument_names(&self) -> impl Iterator<Item = &str> {
        let tensors = self.tensors.iter().map(|arg| arg.name.as_str());
        tensors.chain(self.scalars.iter().map(|arg| arg.name.as_str()))
    }
}
