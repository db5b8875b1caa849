//! torch's tensors and state, read through its table of functions with no call of Python code.

use std::mem::MaybeUninit;
use std::slice;
use std::sync::OnceLock;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyList;
use smallvec::SmallVec;

use super::abi::{self, Array, Describe, Exchange};

pub struct Torch {
    pub(super) exchange: &'static Exchange,
    describe: Describe,
    /// Its plain tensor, and its parameter.
    types: [Py<PyAny>; 2],
    is_grad_enabled: Py<PyAny>,
    /// Each is true while autocast is on, or while operations are traced.
    modes: [Py<PyAny>; 3],
    forward_ad: Py<PyAny>,
}

static TORCH: OnceLock<Torch> = OnceLock::new();

/// Where a tensor's elements are, and what they are.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Layout {
    pub address: usize,
    /// DLPack's type and number of its device.
    pub device: (i32, i32),
    /// DLPack's code, bits and lanes.
    pub dtype: (u8, u8, u16),
    /// The length and the stride of each.
    pub axes: SmallVec<[(i64, i64); 4]>,
}

/// Takes the module, and returns whether it has a table of a known version.
#[pyfunction]
pub fn set_torch(torch: &Bound<PyAny>) -> PyResult<bool> {
    let find = |path: &str| path.split('.').try_fold(torch.clone(), |it, name| it.getattr(name));
    let keep = |path| find(path).map(Bound::unbind);
    let table = find("Tensor.__dlpack_c_exchange_api__").and_then(|it| Exchange::of(&it));
    let Ok(Some(exchange @ &Exchange { describe: Some(describe), .. })) = table else {
        return Ok(false);
    };
    let found = Torch {
        exchange,
        describe,
        types: [keep("Tensor")?, keep("nn.Parameter")?],
        is_grad_enabled: keep("is_grad_enabled")?,
        modes: [
            keep("_C._is_any_autocast_enabled")?,
            keep("_C._is_tracing")?,
            keep("_C._len_torch_dispatch_stack")?,
        ],
        forward_ad: keep("autograd.forward_ad")?,
    };
    TORCH.get_or_init(|| found);
    Ok(true)
}

impl Torch {
    pub fn get() -> Option<&'static Self> {
        TORCH.get()
    }

    /// A subclass's tensor is not, since it may behave in any way.
    pub fn is_tensor(&self, given: &Bound<PyAny>) -> bool {
        self.types.iter().any(|known| known.as_ptr() == given.get_type_ptr().cast())
    }

    pub fn requires_grad(&self, tensor: &Bound<PyAny>) -> Option<bool> {
        is_true(tensor.getattr(intern!(tensor.py(), "requires_grad")))
    }

    pub fn is_grad_enabled(&self, py: Python) -> Option<bool> {
        is_true(self.is_grad_enabled.bind(py).call0())
    }

    /// Whether autocast, tracing and forward differentiation are all off.
    pub fn is_in_plain_mode(&self, py: Python) -> bool {
        let level = self.forward_ad.bind(py).getattr(intern!(py, "_current_level"));
        level.and_then(|it| it.extract::<i64>()).is_ok_and(|level| level < 0)
            && self.modes.iter().all(|mode| is_true(mode.bind(py).call0()) == Some(false))
    }

    /// Its shape and strides stay valid until Python code runs again.
    fn array(&self, tensor: &Bound<PyAny>) -> Option<Array> {
        if !self.is_tensor(tensor) {
            return None;
        }
        let mut array = MaybeUninit::<Array>::uninit();
        // SAFETY: the function is that of the tensor's type. If it returns 0 it has filled in the array.
        unsafe {
            if (self.describe)(tensor.as_ptr(), array.as_mut_ptr()) != 0 {
                drop(PyErr::take(tensor.py()));
                return None;
            }
            Some(array.assume_init())
        }
    }

    /// `None` unless this is a tensor whose memory holds its values.
    pub fn layout(&self, tensor: &Bound<PyAny>) -> Option<Layout> {
        let (py, array) = (tensor.py(), self.array(tensor)?);
        // SAFETY: its shape and strides have `rank` entries, and no Python code has run since.
        let [shape, strides] = unsafe {
            let entries = |start: *const i64| match array.rank {
                0 => Some(&[][..]),
                _ if start.is_null() => None,
                rank => Some(slice::from_raw_parts(start, rank as usize)),
            };
            [entries(array.shape)?, entries(array.strides)?]
        };
        let layout = Layout {
            address: array.address(),
            device: (array.device_type, array.device_id),
            dtype: (array.code, array.bits, array.lanes),
            axes: shape.iter().copied().zip(strides.iter().copied()).collect(),
        };
        // The imaginary part of a conjugate is negated only when it is read. No two of its elements are
        // adjacent, so most tensors need not be asked, which would give up the GIL.
        let is_plain = layout.axes.iter().any(|&(length, stride)| length > 1 && stride == 1)
            || !is_true(tensor.call_method0(intern!(py, "is_neg")))?;
        if is_plain && !array.data.is_null() { Some(layout) } else { None }
    }

    /// This thread's stream on a card.
    pub(super) fn current_stream(&self, py: Python, card: i32) -> PyResult<usize> {
        let mut stream = 0;
        // SAFETY: this thread has the GIL, which the function needs to set an exception.
        match unsafe { (self.exchange.current_stream)(abi::CUDA, card, &mut stream) } {
            0 => Ok(stream),
            _ => Err(PyErr::fetch(py)),
        }
    }
}

/// Where a tensor's first element is.
pub(super) fn address(tensor: &Bound<PyAny>) -> PyResult<usize> {
    match Torch::get().and_then(|torch| torch.array(tensor)) {
        Some(array) => Ok(array.address()),
        None => tensor.call_method0(intern!(tensor.py(), "data_ptr"))?.extract(),
    }
}

/// The addresses of some tensors, as a key. A model has hundreds, and `data_ptr` is slow.
#[pyfunction]
pub fn addresses(tensors: &Bound<PyList>) -> PyResult<Vec<u8>> {
    let mut key = Vec::with_capacity(tensors.len() * size_of::<usize>());
    for tensor in tensors {
        key.extend(address(&tensor)?.to_ne_bytes());
    }
    Ok(key)
}

fn is_true(value: PyResult<Bound<PyAny>>) -> Option<bool> {
    value.ok()?.is_truthy().ok()
}
