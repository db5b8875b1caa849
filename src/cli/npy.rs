//! Tensors in NumPy's .npy files.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::Path;

use atomic_write_file::AtomicWriteFile;
use kernelyard::{DType, Element, Result, Runtime, Tensor};
use npyz::{NpyFile, NpyHeader, Order, TypeChar, WriterBuilder};

use crate::{bad_file, wrong_call};

/// NumPy itself reads no longer header.
const MAX_HEADER_BYTES: u64 = 10_240;

/// An array in row-major order.
pub struct Array {
    shape: Vec<usize>,
    values: Values,
}

enum Values {
    F32(Vec<f32>),
    I32(Vec<i32>),
    U32(Vec<u32>),
}

impl Array {
    /// Reads a file in either axis order and either byte order, for an argument of this type.
    pub fn read(path: &Path, dtype: DType) -> Result<Self> {
        let fail = |error: io::Error| bad_file(path, error);
        let mut file = BufReader::new(File::open(path).map_err(fail)?);
        let header = NpyHeader::from_reader(file.by_ref().take(MAX_HEADER_BYTES))
            .map_err(|error| bad_file(path, format!("this is not a .npy file ({error})")))?;

        let (kind, numpy_name) = match dtype {
            DType::I32 => (TypeChar::Int, "int32"),
            DType::U32 => (TypeChar::Uint, "uint32"),
            _ => (TypeChar::Float, "float32"),
        };
        if !matches!(header.dtype(), npyz::DType::Plain(t) if t.type_char() == kind && t.size_field() == 4)
        {
            let (path, held) = (path.display(), header.dtype().descr());
            let advice = format!("save it with `.astype(np.{numpy_name})`");
            return Err(wrong_call(format!(
                "{path} holds {held}, but the argument must hold {dtype}; {advice}"
            )));
        }

        // A header can claim any size, so memory grows only with the data that is really there.
        let claimed = header.shape().iter().fold(4, |bytes: u64, &axis| bytes.saturating_mul(axis));
        let mut data = Vec::new();
        if (file.take(claimed).read_to_end(&mut data).map_err(fail)? as u64) < claimed {
            let (held, shape) = (data.len(), header.shape());
            return Err(bad_file(
                path,
                format!(
                    "the file is cut short: {held} bytes of data cannot hold the shape {shape:?}"
                ),
            ));
        }

        let shape: Vec<usize> = header.shape().iter().map(|&axis| axis as usize).collect();
        let file = NpyFile::with_header(header, &data[..]);
        let values = match dtype {
            DType::I32 => row_major(file, &shape).map(Values::I32),
            DType::U32 => row_major(file, &shape).map(Values::U32),
            _ => row_major(file, &shape).map(Values::F32),
        };
        Ok(Self { shape, values: values.map_err(fail)? })
    }

    pub fn from_tensor(tensor: &Tensor) -> Result<Self> {
        let values = match tensor.dtype() {
            DType::I32 => Values::I32(tensor.read()?),
            DType::U32 => Values::U32(tensor.read()?),
            _ => Values::F32(tensor.read()?),
        };
        Ok(Self { shape: tensor.shape().into(), values })
    }

    pub fn to_tensor(&self, runtime: &Runtime) -> Result<Tensor> {
        match &self.values {
            Values::F32(values) => runtime.tensor(&self.shape, values),
            Values::I32(values) => runtime.tensor(&self.shape, values),
            Values::U32(values) => runtime.tensor(&self.shape, values),
        }
    }

    /// The first few values, as text.
    pub fn preview(&self, most: usize) -> String {
        fn list<T: std::fmt::Debug>(values: &[T], most: usize) -> String {
            let shown = values.iter().take(most).map(|value| format!("{value:?}"));
            Vec::from_iter(shown.chain((values.len() > most).then(|| "...".into()))).join(", ")
        }
        match &self.values {
            Values::F32(values) => list(values, most),
            Values::I32(values) => list(values, most),
            Values::U32(values) => list(values, most),
        }
    }

    /// Replaces the file whole, or not at all.
    pub fn write(&self, path: &Path) -> Result<()> {
        let written = match &self.values {
            Values::F32(values) => write(path, &self.shape, values),
            Values::I32(values) => write(path, &self.shape, values),
            Values::U32(values) => write(path, &self.shape, values),
        };
        written.map_err(|error| bad_file(path, error))
    }
}

fn row_major<T: Element + npyz::Deserialize>(
    file: NpyFile<impl Read>,
    shape: &[usize],
) -> io::Result<Vec<T>> {
    let (order, strides) = (file.order(), file.strides().to_vec());
    let stored: Vec<T> = file.into_vec()?;
    if order == Order::C {
        return Ok(stored);
    }
    let offset = |mut index: usize| {
        let mut offset = 0;
        for (&axis, &stride) in shape.iter().zip(&strides).rev() {
            (offset, index) = (offset + index % axis * stride as usize, index / axis);
        }
        offset
    };
    Ok((0..stored.len()).map(|index| stored[offset(index)]).collect())
}

fn write<T: Element + npyz::AutoSerialize>(
    path: &Path,
    shape: &[usize],
    values: &[T],
) -> io::Result<()> {
    let mut file = AtomicWriteFile::open(path)?;
    let mut buffered = BufWriter::new(&mut file);
    let shape: Vec<u64> = shape.iter().map(|&axis| axis as u64).collect();
    let mut writer =
        npyz::WriteOptions::new().default_dtype().shape(&shape).writer(&mut buffered).begin_nd()?;
    writer.extend(values.iter().copied())?;
    writer.finish()?;
    buffered.flush()?;
    drop(buffered);
    file.commit()
}
