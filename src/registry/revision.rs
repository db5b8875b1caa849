//! What an operation's kernels would be after a change. Nothing here publishes anything, so a
//! change with a mistake anywhere leaves all as it was.

use std::collections::HashSet;
use std::sync::Arc;

use super::Index;
use crate::error::{Error, Result};
use crate::kernel::{Draft, Implementations, KernelDescriptor, KernelId};

/// What a file may do to the kernels that are there.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Change {
    /// Nothing.
    Register,
    /// Replace any of them.
    Replace,
    /// Replace those that it had when it was last read, perhaps under another name.
    Edit,
}

pub(super) fn with_file(
    index: &Index,
    draft: &Arc<Draft>,
    change: Change,
    is_deleted: impl Fn(&str) -> bool,
    mut next_id: impl FnMut() -> KernelId,
) -> Result<Implementations> {
    let earlier = index.find(draft.operation_name());
    let mut kernels = earlier.as_ref().map(|earlier| earlier.kernels.clone()).unwrap_or_default();
    // A host's own operation hides a built-in one, so that a new built-in breaks no program.
    let is_built_in = |kernel: &KernelDescriptor| kernel.template().is_built_in;
    let hides =
        change != Change::Replace && draft.defines_operation() && kernels.values().any(is_built_in);
    kernels.retain(|_, kernel| !(hides && is_built_in(kernel)));
    let may_replace = |kernel: &KernelDescriptor| match change {
        Change::Register => false,
        Change::Replace => true,
        Change::Edit => kernel.file() == draft.name() || is_deleted(kernel.file()),
    };

    let operation = match (draft.operation()?, &earlier) {
        (None, None) => {
            let unknown = index.unknown(draft.operation_name());
            return Err(
                draft.error(format!("{unknown} (the file that defines it must be given too)"))
            );
        }
        (None, Some(earlier)) => earlier.operation.clone(),
        (Some(new), Some(_)) if !hides && !kernels.values().any(may_replace) => {
            return Err(draft.error(format!("`{}` is already registered", new.name())));
        }
        (Some(new), Some(earlier)) if new.is_same_as(&earlier.operation) => {
            earlier.operation.clone()
        }
        (Some(new), _) => Arc::new(new),
    };

    let names: HashSet<&str> = draft.kernel_names().collect();
    let is_superseded = |kernel: &KernelDescriptor| match change {
        Change::Replace => draft.defines_operation() && kernel.origin().0.defines_operation(),
        Change::Register | Change::Edit => kernel.file() == draft.name(),
    };
    if change != Change::Register {
        kernels.retain(|name, kernel| names.contains(&**name) || !is_superseded(kernel));
    }
    // Kernels from other files must fit a new signature too.
    let is_resigned = earlier.is_some_and(|earlier| !Arc::ptr_eq(&earlier.operation, &operation));
    for (_, kernel) in
        kernels.iter_mut().filter(|(name, _)| is_resigned && !names.contains(&***name))
    {
        let (file, position) = kernel.origin();
        *kernel =
            KernelDescriptor::read(file, position, &operation, kernel.id(), Some(kernel), true)?;
    }

    for (position, name) in draft.kernel_names().enumerate() {
        let earlier = kernels.get(name);
        if let Some(other) = earlier.filter(|other| !may_replace(other)) {
            return Err(draft
                .mistake(position, format!("{} has a kernel of this name already", other.file())));
        }
        let id = earlier.map_or_else(&mut next_id, KernelDescriptor::id);
        let always_new = change == Change::Replace || is_resigned;
        kernels.insert(
            name.into(),
            KernelDescriptor::read(draft, position, &operation, id, earlier, always_new)?,
        );
    }
    let all = Implementations::new(operation, kernels)?;
    if all.references.is_empty() {
        return Err(draft.error("no kernel has `reference = true`"));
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
