//! Revisions, which let a signature gain arguments and types without breaking existing kernels.
//!
//! A kernel is written for one revision. It sees only that revision's names, its identity hashes
//! that revision, and it gets only the jobs that were possible in that revision.

use super::{Operation, Role, TensorArg, Typed};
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

    /// The slots of the names that an earlier signature lacks, in order.
    pub(crate) fn added_since(&self, earlier: &Self) -> impl Iterator<Item = usize> {
        let names = self.scope.names().enumerate();
        names.filter(|(_, name)| earlier.scope.slot(name).is_none()).map(|(slot, _)| slot)
    }

    /// The value that means that an added name is not used: a scalar's or a type variable's
    /// default, or `false` for a `has_NAME`.
    pub(crate) fn unused_value(&self, slot: usize, frame: &[Value]) -> Value {
        match self.type_at(slot) {
            Some(variable) => variable.default(frame),
            None => {
                self.scalar_at(slot).and_then(|arg| arg.default.clone()).unwrap_or(false.into())
            }
        }
    }

    /// Makes each type variable that was split off from another follow it. The earlier signature
    /// must have passed [`Self::check_follows`].
    pub(super) fn link_types(&mut self, earlier: &Self) {
        for index in 0..self.types.len() {
            let then = match earlier.types.get(index) {
                Some(variable) => variable.follows,
                None => self.replaced_variables(self.types[index].slot, earlier).next().flatten(),
            };
            self.types[index].follows = then.and_then(|it| self.scope.slot(earlier.scope.name(it)));
        }
    }

    /// For each older argument that now has the type variable in `slot`, the slot of the variable
    /// that it had in `earlier`, if its type was not fixed.
    fn replaced_variables(
        &self,
        slot: usize,
        earlier: &Self,
    ) -> impl Iterator<Item = Option<usize>> {
        let variable = |typed: &Typed| match *typed {
            Typed::Variable(slot) => Some(slot),
            Typed::Fixed(_) => None,
        };
        let now = self.typed_arguments().filter(move |(_, typed)| variable(typed) == Some(slot));
        let then = now.filter_map(|(name, _)| earlier.typed_arguments().find(|it| it.0 == name));
        then.map(move |(_, typed)| variable(typed))
    }

    /// Checks that this signature is a compatible extension of an earlier one.
    pub(super) fn check_follows(&self, earlier: &Self) -> Result<(), String> {
        let kept = self.argument_names().filter(|name| earlier.has_argument(name));
        if !kept.eq(earlier.argument_names()) || self.dimensions != earlier.dimensions {
            return Err("it must keep every argument and dimension, in their order".into());
        }
        let is_widened = self.types.len() >= earlier.types.len()
            && self.types.iter().zip(&earlier.types).all(|(now, then)| {
                self.scope.name(now.slot) == earlier.scope.name(then.slot)
                    && now.choices.starts_with(&then.choices)
            });
        if !is_widened {
            return Err("it must keep every type variable, and add types only at the end".into());
        }
        for added in &self.types[earlier.types.len()..] {
            let replaced = Vec::from_iter(self.replaced_variables(added.slot, earlier));
            let followed = replaced.first().copied().flatten();
            let followed =
                followed.and_then(|it| self.type_at(self.scope.slot(earlier.scope.name(it))?));
            if replaced.windows(2).any(|pair| pair[0] != pair[1])
                || followed.is_some_and(|followed| !added.choices.starts_with(&followed.choices))
            {
                let name = self.scope.name(added.slot);
                return Err(format!("`{name}` must replace one type, and begin with its choices"));
            }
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
                Some(then) => {
                    (now.role, &now.default, now.default_formula_text())
                        == (then.role, &then.default, then.default_formula_text())
                }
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
        self.typed_arguments().map(|(name, _)| name)
    }

    fn typed_arguments(&self) -> impl Iterator<Item = (&str, &Typed)> {
        let tensors = self.tensors.iter().map(|arg| (arg.name.as_str(), &arg.typed));
        tensors.chain(self.scalars.iter().map(|arg| (arg.name.as_str(), &arg.typed)))
    }
}
