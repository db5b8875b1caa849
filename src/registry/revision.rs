//! Computes an operation's kernels after a change. Nothing is published here, so a change with an
//! error has no effect.

use std::collections::HashSet;
use std::sync::Arc;

use super::index::Index;
use crate::error::{Error, Result};
use crate::kernel::{Implementations, KernelDescriptor, KernelId, ParsedFile};

/// Which existing kernels a file may replace.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Change {
    /// None.
    Register,
    /// Any.
    Replace,
    /// Those that came from the same file, or from a deleted one, since it may have been renamed.
    Edit,
}

pub(super) fn with_file(
    index: &Index,
    parsed: &Arc<ParsedFile>,
    change: Change,
    is_deleted: impl Fn(&str) -> bool,
    mut next_id: impl FnMut() -> KernelId,
) -> Result<Implementations> {
    let earlier = index.find(parsed.operation_name());
    let mut kernels = earlier.as_ref().map(|earlier| earlier.kernels.clone()).unwrap_or_default();
    // A user's operation shadows a built-in one of the same name, so that adding a built-in breaks
    // no program.
    let is_built_in = |kernel: &KernelDescriptor| kernel.template().is_built_in;
    let shadows_built_in = change != Change::Replace
        && parsed.defines_operation()
        && kernels.values().any(is_built_in);
    if shadows_built_in {
        kernels.retain(|_, kernel| !is_built_in(kernel));
    }
    let may_replace = |kernel: &KernelDescriptor| match change {
        Change::Register => false,
        Change::Replace => true,
        Change::Edit => kernel.file() == parsed.name() || is_deleted(kernel.file()),
    };

    let operation = match (parsed.operation()?, &earlier) {
        (None, None) => {
            let unknown = index.unknown(parsed.operation_name());
            return Err(
                parsed.error(format!("{unknown} (the file that defines it must be given too)"))
            );
        }
        (None, Some(earlier)) => earlier.operation.clone(),
        (Some(new), Some(_)) if !shadows_built_in && !kernels.values().any(may_replace) => {
            return Err(parsed.error(format!("`{}` is already registered", new.name())));
        }
        (Some(new), Some(earlier)) if new.is_same_as(&earlier.operation) => {
            earlier.operation.clone()
        }
        (Some(new), _) => Arc::new(new),
    };

    let names: HashSet<&str> = parsed.kernel_names().collect();
    let is_superseded = |kernel: &KernelDescriptor| match change {
        Change::Replace => {
            parsed.defines_operation()
                && (kernel.origin().0.defines_operation() || is_built_in(kernel))
        }
        Change::Register | Change::Edit => kernel.file() == parsed.name(),
    };
    if change != Change::Register {
        kernels.retain(|name, kernel| names.contains(&**name) || !is_superseded(kernel));
    }
    // Kernels from other files must fit a new signature too.
    let has_new_signature =
        earlier.is_some_and(|earlier| !Arc::ptr_eq(&earlier.operation, &operation));
    for (_, kernel) in
        kernels.iter_mut().filter(|(name, _)| has_new_signature && !names.contains(&***name))
    {
        let (file, position) = kernel.origin();
        *kernel =
            KernelDescriptor::read(file, position, &operation, kernel.id(), Some(kernel), true)?;
    }

    for (position, name) in parsed.kernel_names().enumerate() {
        let earlier = kernels.get(name);
        if let Some(other) = earlier.filter(|other| !may_replace(other)) {
            return Err(parsed.kernel_error(
                position,
                format!("{} has a kernel of this name already", other.file()),
            ));
        }
        let id = earlier.map_or_else(&mut next_id, KernelDescriptor::id);
        let always_new = change == Change::Replace || has_new_signature;
        kernels.insert(
            name.into(),
            KernelDescriptor::read(parsed, position, &operation, id, earlier, always_new)?,
        );
    }
    let all = Implementations::new(operation, kernels)?;
    if all.references.is_empty() {
        return Err(parsed.error("no kernel has `reference = true`"));
    }
    Ok(all)
}

pub(super) fn without(index: &Index, kernel: &KernelDescriptor) -> Result<Implementations> {
    let earlier = index.get(kernel.operation().name())?;
    let mut kernels = earlier.kernels.clone();
    kernels.shift_remove(kernel.name());
    let all = Implementations::new(earlier.operation.clone(), kernels)?;
    if all.references.is_empty() && !all.kernels.is_empty() {
        return Err(Error::call(format!(
            "{} is the only reference that its operation's other kernels have; remove those first",
            kernel.template()
        )));
    }
    Ok(all)
}
