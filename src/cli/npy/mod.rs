//! Tensors in NumPy's .npy files.

mod fortran;
mod header;

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use kernelyard::{DType, Result, Runtime, Tensor, TensorArg, bf16, f16};
use npyz::{Endianness, TypeChar, WriterBuilder};

use crate::error::{file_error, usage_error};
use crate::output::list;
use header::{Header, NUMBERS};

/// An array in row-major order, and in this machine's byte order.
pub struct Array {
    shape: Vec<usize>,
    dtype: DType,
    /// For an array of structs, the fields that its file declares.
    fields: Option<npyz::DType>,
    bytes: Vec<u8>,
}

impl Array {
    /// Reads a file in either axis order and either byte order, for this argument.
    pub fn read(path: &Path, arg: &TensorArg) -> Result<Self> {
        let fail = |error: io::Error| file_error(path, error);
        let mut file = File::open(path).map_err(fail)?;
        let Header { dtype: stored, is_fortran, shape } =
            Header::read(&mut file).map_err(|why| file_error(path, why))?;
        // The format has no bf16, so NumPy saves it as raw pairs of bytes.
        let is_raw_pair =
            matches!(&stored, npyz::DType::Plain(_)) && dtype_of(&stored) == Some(DType::Struct(2));
        let dtype = (dtype_of(&stored).into_iter().chain(is_raw_pair.then_some(DType::BF16)))
            .find(|dtype| arg.dtypes.contains(dtype))
            .ok_or_else(|| wrong_type(path, &stored, &arg.dtypes))?;
        if let npyz::DType::Record(fields) = &stored {
            let mut numbers = Vec::new();
            add_numbers(fields, None, 0, &mut numbers);
            arg.check_fields(&numbers)
                .map_err(|why| usage_error(format!("{}: {why}", path.display())))?;
        }

        // A header can claim any size, so memory grows only with the data that is really there.
        let claimed = shape
            .iter()
            .fold(dtype.size() as u64, |bytes, &axis| bytes.saturating_mul(axis as u64));
        let mut bytes = Vec::new();
        if (file.take(claimed).read_to_end(&mut bytes).map_err(fail)? as u64) < claimed {
            let stored = bytes.len();
            return Err(file_error(
                path,
                format!(
                    "the file is cut short: {stored} bytes of data cannot hold the shape {shape:?}"
                ),
            ));
        }
        to_native_order(&stored, &mut bytes);
        if is_fortran {
            bytes = fortran::to_row_major(bytes, &shape, dtype.size());
        }
        Ok(Self {
            shape,
            dtype,
            fields: matches!(stored, npyz::DType::Record(_)).then(|| native(&stored)),
            bytes,
        })
    }

    /// Structs take the fields of an input of the same type, if there is one.
    pub fn from_tensor<'a>(
        tensor: &Tensor,
        inputs: impl IntoIterator<Item = &'a Self>,
    ) -> Result<Self> {
        let same_type = inputs.into_iter().find(|input| input.dtype == tensor.dtype());
        let fields = same_type.and_then(|input| input.fields.clone());
        Ok(Self {
            shape: tensor.shape().into(),
            dtype: tensor.dtype(),
            fields,
            bytes: tensor.read_bytes()?,
        })
    }

    pub fn to_tensor(&self, runtime: &Runtime) -> Result<Tensor> {
        runtime.tensor_from_bytes(&self.shape, self.dtype, &self.bytes)
    }

    /// Drops the data, and keeps the type information that [`Self::from_tensor`] needs.
    pub fn without_values(self) -> Self {
        Self { bytes: Vec::new(), ..self }
    }

    /// The first few values, as text.
    pub fn preview(&self, limit: usize) -> String {
        fn show<T: bytemuck::Pod + std::fmt::Debug>(bytes: &[u8]) -> String {
            format!("{:?}", bytemuck::pod_read_unaligned::<T>(bytes))
        }
        let show = match self.dtype {
            DType::F16 => show::<f16>,
            DType::BF16 => show::<bf16>,
            DType::F32 => show::<f32>,
            DType::F64 => show::<f64>,
            DType::I8 => show::<i8>,
            DType::U8 => show::<u8>,
            DType::I32 => show::<i32>,
            DType::U32 => show::<u32>,
            DType::I64 => show::<i64>,
            DType::Bool => |bytes: &[u8]| (bytes[0] != 0).to_string(),
            _ => return "(save it with --out to see its fields)".into(),
        };
        let elements = self.bytes.chunks(self.dtype.size());
        let more = if elements.len() > limit { Some("...".into()) } else { None };
        Vec::from_iter(elements.take(limit).map(show).chain(more)).join(", ")
    }

    /// Replaces the file atomically.
    pub fn write(&self, path: &Path) -> Result<()> {
        let kind = NUMBERS
            .iter()
            .find(|(dtype, ..)| *dtype == self.dtype)
            .map_or(TypeChar::RawData, |&(_, kind, _)| kind);
        let dtype = self.fields.clone().unwrap_or_else(|| plain(kind, self.dtype.size() as u64));
        let shape = Vec::from_iter(self.shape.iter().map(|&axis| axis as u64));
        let write = || {
            let options = npyz::WriteOptions::new_header_only().dtype(dtype).shape(&shape);
            let mut file = options.writer(crate::replace::open(path)?).write_header_only()?;
            file.write_all(&self.bytes)?;
            file.commit()
        };
        write().map_err(|error| file_error(path, error))
    }
}

/// Appends the member name, offset and type of each number in these fields, for
/// [`TensorArg::check_fields`].
fn add_numbers(
    fields: &[npyz::Field],
    member: Option<&str>,
    mut offset: usize,
    all: &mut Vec<(String, usize, DType)>,
) {
    for npyz::Field { name, dtype } in fields {
        let (member, end) =
            (member.unwrap_or(name), offset + dtype.num_bytes().unwrap_or_default());
        let mut element = dtype;
        while let npyz::DType::Array(_, inner) = element {
            element = inner;
        }
        for start in (offset..end).step_by(element.num_bytes().unwrap_or_default().max(1)) {
            match (element, dtype_of(element)) {
                (npyz::DType::Record(inner), _) => add_numbers(inner, Some(member), start, all),
                (_, None | Some(DType::Struct(_))) => {}
                (_, Some(number)) => all.push((member.into(), start, number)),
            }
        }
        offset = end;
    }
}

fn dtype_of(stored: &npyz::DType) -> Option<DType> {
    if stored.uses_pickled_array() {
        return None;
    }
    let size = stored.num_bytes()?;
    match stored {
        npyz::DType::Plain(plain) if plain.type_char() != TypeChar::RawData => {
            let number = NUMBERS
                .iter()
                .find(|(dtype, kind, _)| (*kind, dtype.size()) == (plain.type_char(), size));
            number.map(|&(dtype, ..)| dtype)
        }
        _ => Some(DType::Struct(size)),
    }
}

fn wrong_type(path: &Path, stored: &npyz::DType, wanted: &[DType]) -> kernelyard::Error {
    let advice = match NUMBERS.iter().find(|(dtype, ..)| *dtype == wanted[0]) {
        Some((.., [name, ..])) => format!("save it with `.astype(np.{name})`"),
        None if wanted[0] == DType::BF16 => "save it with `.astype(ml_dtypes.bfloat16)`".into(),
        None => "give its dtype the offsets and the `itemsize` of the shader's struct".into(),
    };
    let (path, stored, wanted) =
        (path.display(), stored.descr(), list(wanted).replace(", ", " or "));
    usage_error(format!("{path} holds {stored}, but the argument must hold {wanted}; {advice}"))
}

/// A type in this machine's byte order.
fn plain(kind: TypeChar, size: u64) -> npyz::DType {
    let order = if size == 1 || kind == TypeChar::RawData {
        Endianness::Irrelevant
    } else {
        Endianness::of_machine()
    };
    npyz::DType::Plain(
        format!("{}{}{size}", order.to_str(), kind.to_str())
            .parse()
            .expect("these kinds take these sizes"),
    )
}

fn is_swapped(stored: &npyz::TypeStr) -> bool {
    let is_number = NUMBERS.iter().any(|&(_, kind, _)| kind == stored.type_char());
    is_number && ![Endianness::Irrelevant, Endianness::of_machine()].contains(&stored.endianness())
}

fn native(stored: &npyz::DType) -> npyz::DType {
    match stored {
        npyz::DType::Plain(number) if is_swapped(number) => {
            plain(number.type_char(), number.size_field())
        }
        npyz::DType::Plain(_) => stored.clone(),
        npyz::DType::Array(len, element) => npyz::DType::Array(*len, native(element).into()),
        npyz::DType::Record(fields) => npyz::DType::Record(
            fields
                .iter()
                .map(|field| npyz::Field { name: field.name.clone(), dtype: native(&field.dtype) })
                .collect(),
        ),
    }
}

/// Swaps the bytes of each number that needs it, in any count of elements of this type.
fn to_native_order(stored: &npyz::DType, bytes: &mut [u8]) {
    let size = |dtype: &npyz::DType| dtype.num_bytes().unwrap_or_default();
    match stored {
        _ if bytes.is_empty() || native(stored) == *stored => {}
        npyz::DType::Plain(_) => bytes.chunks_mut(size(stored)).for_each(<[u8]>::reverse),
        npyz::DType::Array(_, element) => to_native_order(element, bytes),
        npyz::DType::Record(fields) => {
            for mut rest in bytes.chunks_mut(size(stored)) {
                for field in fields {
                    to_native_order(
                        &field.dtype,
                        rest.split_off_mut(..size(&field.dtype)).unwrap_or_default(),
                    );
                }
            }
        }
    }
}
