//! Imports that overlap in memory, such as an array and a slice of it.
//!
//! Each import is a tensor of its own. So within one call, those that overlap become views of one tensor,
//! and the usual rules for views then hold for them.

use std::ops::Range;
use std::sync::atomic::Ordering;

use super::Sharing;
use super::export::Lease;
use crate::error::{Error, Result};
use crate::kernel::{DType, Operation};
use crate::runtime::broadcast::Replacements;
use crate::runtime::shared::Protection;
use crate::runtime::{Argument, JobBuilder, Tensor};
use crate::shared::Region;
use crate::view::View;

/// One of a call's tensors.
#[derive(Clone, Copy)]
pub(in crate::runtime) struct Alias<'a> {
    pub tensor: &'a Tensor,
    pub is_written: bool,
    /// Whether it cannot be replaced, as a tensor that a graph has captured cannot.
    pub is_fixed: bool,
}

/// The GPU that some memory is on, and the object that holds it there.
type AddressSpace = (Option<usize>, Option<u64>);

/// The memory of the whole tensor behind a view, if that is shared.
struct Span<'a> {
    space: AddressSpace,
    bytes: Range<usize>,
    sharing: &'a Sharing,
}

impl<'a> Span<'a> {
    fn of(tensor: &'a Tensor) -> Option<Self> {
        let sharing = tensor.sharing()?;
        let (gpu, region) = (sharing.shared.home.gpu(), sharing.shared.region.get()?);
        let bytes = region.address..region.address + region.len;
        Some(Self { space: (gpu.map(|it| it.0), region.resource_id()), bytes, sharing })
    }

    fn overlaps(&self, space: AddressSpace, bytes: &Range<usize>) -> bool {
        self.space == space && self.bytes.start.max(bytes.start) < self.bytes.end.min(bytes.end)
    }
}

/// The views that must replace some of these tensors, each with its index. Imports that are only read
/// may overlap as they are.
pub(in crate::runtime) fn merge(all: &[Alias<'_>]) -> Result<Vec<(usize, Tensor)>> {
    let spans =
        all.iter().enumerate().filter_map(|(index, it)| Some((index, Span::of(it.tensor)?)));
    let mut spans = Vec::from_iter(spans);
    spans.sort_by_key(|(_, span)| (span.space, span.bytes.start));
    let (mut rest, mut replacements) = (&spans[..], Vec::new());
    while let Some((_, first)) = rest.first() {
        let (mut union, mut count) = (first.bytes.clone(), 1);
        while let Some((_, next)) = rest.get(count).filter(|it| it.1.overlaps(first.space, &union))
        {
            (union.end, count) = (union.end.max(next.bytes.end), count + 1);
        }
        let (group, later) = rest.split_at(count);
        let is_one = group.iter().all(|(_, it)| std::ptr::eq(it.sharing, first.sharing));
        if !is_one && group.iter().any(|&(index, _)| all[index].is_written) {
            replacements.extend(merge_group(all, group, union)?);
        }
        rest = later;
    }
    Ok(replacements)
}

fn merge_group(
    all: &[Alias<'_>],
    group: &[(usize, Span<'_>)],
    union: Range<usize>,
) -> Result<Vec<(usize, Tensor)>> {
    let members = || group.iter().map(|(index, span)| (*index, &all[*index], span));
    let covering = members().filter(|(.., span)| span.bytes == union);
    let whole = match covering.max_by_key(|(_, alias, _)| alias.is_fixed) {
        Some((_, alias, _)) => alias.tensor.clone(),
        None => {
            let leases = members().map(|(_, alias, _)| Lease::of(alias.tensor));
            let owner = Box::new(leases.collect::<Result<Vec<_>>>()?);
            let (runtime, sharing) = (all[group[0].0].tensor.runtime(), group[0].1.sharing);
            let resource = sharing.shared.region.get().and_then(|it| it.resource.clone());
            let region = Region { resource, address: union.start, len: union.len(), owner };
            let (home, stream) = (sharing.shared.home, sharing.stream.load(Ordering::Relaxed));
            let view = View::contiguous(0, &[union.len()]);
            let whole =
                runtime.tensor_in(home, region, stream, view, DType::U8, Protection::None)?;
            whole.inherit_guards(members().map(|(_, alias, _)| alias.tensor));
            whole
        }
    };
    let mut replacements = Vec::new();
    for (index, &Alias { tensor, is_fixed, .. }, span) in members() {
        if tensor.part().tensor == whole.part().tensor {
            continue;
        }
        let (offset, size) = (span.bytes.start - union.start, tensor.dtype().size());
        if is_fixed {
            return Err(Error::call(
                "an input overlaps a captured tensor in part, and one of them is written; \
                 import the memory once, and take views of that",
            ));
        }
        if !offset.is_multiple_of(size) {
            return Err(Error::call(format!(
                "two tensors of different types overlap {offset} bytes apart, and one of them is written"
            )));
        }
        let mut view = tensor.view();
        view.offset += offset / size;
        replacements
            .push((index, whole.with_protected_view(view, tensor.dtype(), tensor.protection())));
    }
    Ok(replacements)
}

impl JobBuilder<'_> {
    pub(in crate::runtime) fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.args.iter().filter_map(|(_, argument)| match argument {
            Argument::Tensor(tensor) => Some(*tensor),
            _ => None,
        })
    }

    /// Whether two of its tensors are different imports that overlap.
    pub(in crate::runtime) fn has_aliases(&self) -> bool {
        let spans = || self.tensors().filter_map(Span::of);
        spans().enumerate().any(|(index, own)| {
            let mut earlier = spans().take(index);
            earlier.any(|it| {
                it.overlaps(own.space, &own.bytes) && !std::ptr::eq(it.sharing, own.sharing)
            })
        })
    }

    /// The views that must replace some of its tensors.
    pub(in crate::runtime) fn merged_aliases(&self, operation: &Operation) -> Result<Replacements> {
        let (_, tensors) = self.split_args(operation)?;
        let given =
            operation.tensors().iter().zip(tensors).filter_map(|(arg, it)| Some((arg, it?)));
        // A tensor of another runtime is left for the usual error.
        let given = Vec::from_iter(given.filter(|(_, tensor)| tensor.is_in(self.runtime)));
        let aliases = given.iter().map(|&(arg, tensor)| Alias {
            tensor,
            is_written: arg.access.writes(),
            is_fixed: false,
        });
        let merged = merge(&Vec::from_iter(aliases))?.into_iter();
        Ok(merged.map(|(index, view)| (given[index].0.name.clone(), view)).collect())
    }
}
