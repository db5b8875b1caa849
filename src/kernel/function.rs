//! What a CPU kernel is, and what it sees of a job.

use std::sync::Arc;

use super::{ComputeKernel, Element, Value};
use crate::error::{Error, Result};

pub(super) type Function = Arc<dyn Fn(&mut CpuCall<'_>) -> Result<()> + Send + Sync>;

/// One tensor argument's bytes.
pub(crate) enum Slot<'a> {
    Input(&'a [u8]),
    /// Empty once the kernel has taken it.
    Output(Option<&'a mut [u8]>),
}

/// The arguments of one run of a CPU kernel.
///
/// The kernel runs inside the CPU device's thread pool, so `rayon` spreads its work over that
/// device's threads. It is not called when every output is empty.
pub struct CpuCall<'a> {
    kernel: &'a ComputeKernel,
    slots: Vec<Slot<'a>>,
    scalars: &'a [Value],
}

impl<'a> CpuCall<'a> {
    pub(super) fn new<'b: 'a>(
        kernel: &'a ComputeKernel,
        slots: Vec<Slot<'b>>,
        scalars: &'a [Value],
    ) -> Self {
        Self { kernel, slots, scalars }
    }

    /// The elements of a `read` argument, in row-major order.
    pub fn input<T: Element>(&self, name: &str) -> Result<&'a [T]> {
        match self.slots[self.slot::<T>(name)?] {
            Slot::Input(bytes) => Ok(bytemuck::cast_slice(bytes)),
            Slot::Output(_) => {
                Err(Error::kernel(format!("`{name}` is written: take it with `output`")))
            }
        }
    }

    /// The elements of a `write` or `read_write` argument. Each can be taken once.
    pub fn output<T: Element>(&mut self, name: &str) -> Result<&'a mut [T]> {
        let slot = self.slot::<T>(name)?;
        match &mut self.slots[slot] {
            Slot::Output(bytes) => (bytes.take().map(bytemuck::cast_slice_mut))
                .ok_or_else(|| Error::kernel(format!("`{name}` was taken twice"))),
            Slot::Input(_) => {
                Err(Error::kernel(format!("`{name}` is only read: take it with `input`")))
            }
        }
    }

    /// A dimension, a parameter, or an integer or boolean scalar, as any integer type.
    pub fn integer<T: TryFrom<i64>>(&self, name: &str) -> Result<T> {
        let value = self.value(name)?;
        value.as_i64().and_then(|number| T::try_from(number).ok()).ok_or_else(|| {
            Error::kernel(format!(
                "`{name}` is {value}, which is no {}",
                std::any::type_name::<T>()
            ))
        })
    }

    /// A float scalar.
    pub fn float(&self, name: &str) -> Result<f64> {
        self.value(name)?.as_f64().ok_or_else(|| Error::kernel(format!("`{name}` is not a number")))
    }

    fn value(&self, name: &str) -> Result<Value> {
        let unknown =
            || Error::kernel(format!("there is no dimension, scalar or parameter `{name}`"));
        self.kernel.value(name, self.scalars).ok_or_else(unknown)
    }

    fn slot<T: Element>(&self, name: &str) -> Result<usize> {
        let (index, arg) = self.kernel.problem().operation().tensor(name).map_err(Error::kernel)?;
        if arg.dtype != T::DTYPE {
            return Err(Error::kernel(format!("`{name}` holds {}, not {}", arg.dtype, T::DTYPE)));
        }
        Ok(index)
    }
}
