//! The key of an operation's call on torch's tensors. Asking for their shapes and strides from Python
//! would take most of the time that the decorator may add.

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyString, PyTuple};

use crate::dlpack::Torch;

/// Bytes that are equal only for calls of the same problem, or `None` if the package must make the key.
/// `free` has a bit for each argument that counts only by its type, if it is a number.
#[pyfunction]
pub fn quick_key<'py>(
    args: &Bound<'py, PyTuple>,
    kwargs: &Bound<'py, PyDict>,
    free: u64,
) -> Option<Bound<'py, PyBytes>> {
    Key::new(None).finish(args, kwargs, free).map(|(key, _)| key)
}

/// The same for calls that may differ in their lengths, with those lengths. Each that is not 1 is
/// listed once. `None` unless every tensor is contiguous, and none is empty.
#[pyfunction]
pub fn quick_form<'py>(
    args: &Bound<'py, PyTuple>,
    kwargs: &Bound<'py, PyDict>,
    free: u64,
) -> Option<(Bound<'py, PyBytes>, Vec<i64>)> {
    Key::new(Some(Vec::new())).finish(args, kwargs, free)
}

struct Key {
    bytes: Vec<u8>,
    /// If lengths are left out, those so far.
    lengths: Option<Vec<i64>>,
}

impl Key {
    fn new(lengths: Option<Vec<i64>>) -> Self {
        Self { bytes: Vec::with_capacity(512), lengths }
    }

    fn finish<'py>(
        mut self,
        args: &Bound<'py, PyTuple>,
        kwargs: &Bound<'py, PyDict>,
        mut free: u64,
    ) -> Option<(Bound<'py, PyBytes>, Vec<i64>)> {
        let (py, torch) = (args.py(), Torch::get()?);
        for value in args.iter_borrowed() {
            self.add(torch, &value, free & 1 == 1)?;
            free >>= 1;
        }
        for (name, value) in kwargs {
            self.bytes.push(b'=');
            self.add(torch, &name, false)?;
            self.add(torch, &value, free & 1 == 1)?;
            free >>= 1;
        }
        if !torch.is_in_plain_mode(py) {
            return None;
        }
        self.bytes.push(torch.is_grad_enabled(py)?.into());
        Some((PyBytes::new(py, &self.bytes), self.lengths.unwrap_or_default()))
    }

    fn add(&mut self, torch: &Torch, value: &Bound<PyAny>, is_free: bool) -> Option<()> {
        if torch.is_tensor(value) {
            return self.add_tensor(torch, value);
        }
        if value.is_none() {
            self.bytes.push(b'n');
        } else if let Ok(flag) = value.cast_exact::<PyBool>() {
            self.bytes.extend([b'b', flag.is_true().into()]);
        } else if let Ok(number) = value.cast_exact::<PyFloat>() {
            self.add_word(b'f', if is_free { 0 } else { number.value().to_bits() as i64 });
        } else if let Ok(number) = value.cast_exact::<PyInt>() {
            self.add_word(b'i', if is_free { 0 } else { number.extract().ok()? });
        } else {
            let text = value.cast_exact::<PyString>().ok()?.to_str().ok()?;
            self.add_word(b's', text.len() as i64);
            self.bytes.extend(text.as_bytes());
        }
        Some(())
    }

    fn add_tensor(&mut self, torch: &Torch, tensor: &Bound<PyAny>) -> Option<()> {
        let layout = torch.layout(tensor)?;
        let (code, bits, lanes) = layout.dtype;
        self.bytes.extend([b't', torch.requires_grad(tensor)?.into(), bits]);
        self.add_word(layout.address as u8 & 15, i64::from(lanes) << 32 | layout.axes.len() as i64);
        self.add_word(code, i64::from(layout.device.0) << 32 | i64::from(layout.device.1));

        let Some(lengths) = &mut self.lengths else {
            for (length, stride) in &layout.axes {
                self.bytes.extend(length.to_ne_bytes());
                self.bytes.extend(stride.to_ne_bytes());
            }
            return Some(());
        };
        let mut filled = 1i64;
        for &(length, stride) in layout.axes.iter().rev() {
            if length == 0 || (length > 1 && stride != filled) {
                return None;
            }
            filled = filled.checked_mul(length)?;
        }
        for &(length, _) in &layout.axes {
            if length > 1 && !lengths.contains(&length) {
                lengths.push(length);
            }
            let index = lengths.iter().position(|&known| known == length);
            self.bytes.extend(index.unwrap_or(usize::MAX).to_ne_bytes());
        }
        Some(())
    }

    fn add_word(&mut self, tag: u8, word: i64) {
        self.bytes.push(tag);
        self.bytes.extend(word.to_ne_bytes());
    }
}
