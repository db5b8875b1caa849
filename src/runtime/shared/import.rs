//! The application's memory becomes a tensor.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{SharedMemory, Sharing};
use crate::error::{Error, Result};
use crate::kernel::{DType, tensor_bytes};
use crate::runtime::shared::Protection;
use crate::runtime::{Runtime, Tensor};
use crate::shared::{Home, Region, Shared};
use crate::view::{Axis, View};

impl Runtime {
    /// A tensor in the application's own memory, with no copy.
    ///
    /// It is never evicted, moved or padded. A job on CUDA's memory goes on the location's stream. The
    /// application may use the memory between jobs, once [`Job::enqueued`](crate::Job::enqueued) has
    /// returned: on the host at once, and on CUDA in that stream's order.
    ///
    /// ```
    /// use kernelyard::{DType, MemoryLocation, Runtime, SharedMemory};
    ///
    /// let rt = Runtime::builder().devices(["cpu"]).without_profile().build()?;
    /// let mut values = vec![1.0f32, -2.0, 3.0];
    /// let address = values.as_mut_ptr().expose_provenance();
    /// // SAFETY: `values` outlives the job, and is left alone until that has ended.
    /// let x = unsafe { rt.import(SharedMemory::new(MemoryLocation::Host, address, DType::F32, [3])) }?;
    /// rt.job("relu").arg("x", &x).arg("out", &x).submit()?.enqueued()?;
    /// assert_eq!(values, [1.0, 0.0, 3.0]);
    /// # Ok::<(), kernelyard::Error>(())
    /// ```
    ///
    /// # Safety
    ///
    /// From its first element to its last, the memory must be in that location and initialised, and be
    /// writable unless it is marked read-only. It must stay so until its last job has ended, which an
    /// [`owner`](SharedMemory::owner) can see to. From a job's submit until `enqueued` returns, the
    /// stream must live, and nothing else may write that memory, nor read it if the job writes it.
    pub unsafe fn import(&self, memory: SharedMemory) -> Result<Tensor> {
        let SharedMemory { location, address, dtype, shape, strides, is_read_only, owner } = memory;
        let (home, stream) = self.home_at(location)?;
        if tensor_bytes(&shape, dtype)? == 0 {
            return self.zeros_of(&shape, dtype).inspect(|empty| empty.set_origin(home));
        }
        let view = layout(&shape, strides.as_deref(), dtype)?;
        let len = view.span().end * dtype.size();
        let start = address.checked_sub(view.offset * dtype.size());
        let Some(start) = start.filter(|&start| start > 0 && start.checked_add(len).is_some())
        else {
            return Err(Error::call(format!("no memory can be at the address {address:#x}")));
        };
        // No number needs more, and a struct needs no more than its largest.
        let alignment = 1 << dtype.size().trailing_zeros().min(3);
        if !address.is_multiple_of(alignment) {
            return Err(Error::call(format!(
                "the address {address:#x} is misaligned: {dtype} needs a multiple of {alignment}"
            )));
        }
        let protection = match (is_read_only, has_overlap(&view)) {
            (true, _) => Protection::ReadOnly,
            (false, true) => Protection::Overlapping,
            (false, false) => Protection::None,
        };
        let region = Region { resource: None, address: start, len, owner };
        self.tensor_in(home, region, stream, view, dtype, protection)
    }

    /// A view of a new tensor that is this region.
    pub(super) fn tensor_in(
        &self,
        home: Home,
        region: Region,
        stream: usize,
        view: View,
        dtype: DType,
        protection: Protection,
    ) -> Result<Tensor> {
        let (len, shared) = (region.len, Arc::new(Shared { home, region: region.into() }));
        let id = self.core.driver.create_tensor(|world| world.import(shared.clone()))?;
        let sharing = Sharing { shared, stream: stream.into() };
        Ok(Tensor::imported(self, id, len, sharing.into(), view, dtype, protection))
    }
}

/// Where the elements of a shape that is not empty lie, counted from the first in memory.
fn layout(shape: &[usize], strides: Option<&[isize]>, dtype: DType) -> Result<View> {
    let Some(strides) = strides else { return Ok(View::contiguous(0, shape)) };
    if strides.len() != shape.len() {
        return Err(Error::call(format!(
            "the shape {shape:?} cannot have the strides {strides:?}"
        )));
    }
    let axes = shape.iter().zip(strides).map(|(&size, &stride)| Axis { size, stride });
    let mut view = View { offset: 0, axes: axes.collect() }.normalised();
    let mut elements = 1usize;
    for axis in &view.axes {
        let reach = (axis.size - 1).saturating_mul(axis.stride.unsigned_abs());
        elements = elements.saturating_add(reach);
        if axis.stride < 0 {
            view.offset = view.offset.saturating_add(reach);
        }
    }
    tensor_bytes(&[elements], dtype)
        .map_err(|error| error.at(format!("the strides {strides:?}")))?;
    Ok(view)
}

/// Whether two indices may give one element, other than by a stride of 0. Sliding windows do.
fn has_overlap(view: &View) -> bool {
    let moving = view.axes.iter().filter(|axis| axis.size > 1 && axis.stride != 0);
    let mut axes =
        SmallVec::<[_; 4]>::from_iter(moving.map(|it| (it.stride.unsigned_abs(), it.size)));
    axes.sort_unstable();
    let mut reach = 0;
    axes.into_iter().any(|(stride, size)| {
        let overlaps = stride <= reach;
        reach += stride * (size - 1);
        overlaps
    })
}
