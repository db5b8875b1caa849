//! Tensors in NumPy's .npy files.

mod fortran;
mod header;

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use kernelyard::{DType, Result, Runtime, Tensor, TensorArg, f16};
use npyz::{Endianness, TypeChar, WriterBuilder};

use crate::output::list;
use crate::{bad_file, wrong_call};
use header::Header;

/// Each number type, with its kind in a header, and its name and its letter in NumPy.
const NUMBERS: [(DType, TypeChar, [&str; 3]); 7] = [
    (DType::F16, TypeChar::Float, ["float16", "half", "e"]),
    (DType::F32, TypeChar::Float, ["float32", "single", "f"]),
    (DType::F64, TypeChar::Float, ["float64", "double", "d"]),
    (DType::I8, TypeChar::Int, ["int8", "byte", "b"]),
    (DType::U8, TypeChar::Uint, ["uint8", "ubyte", "B"]),
    (DType::I32, TypeChar::Int, ["int32", "intc", "i"]),
    (DType::U32, TypeChar::Uint, ["uint32", "uintc", "I"]),
];

/// An array in row-major order, and in this machine's byte order.
pub struct Array {
    shape: Vec<usize>,
    dtype: DType,
    /// For structs, the fields that their file gave them.
    fields: Option<npyz::DType>,
    bytes: Vec<u8>,
}

impl Array {
    /// Reads a file in either axis order and either byte order, for this argument.
    pub fn read(path: &Path, arg: &TensorArg) -> Result<Self> {
        let fail = |error: io::Error| bad_file(path, error);
        let mut file = File::open(path).map_err(fail)?;
        let Header { dtype: held, is_fortran, shape } =
            Header::read(&mut file).map_err(|why| bad_file(path, why))?;
        let dtype = dtype_of(&held)
            .filter(|dtype| arg.dtypes.contains(dtype))
            .ok_or_else(|| wrong_type(path, &held, &arg.dtypes))?;
        if let npyz::DType::Record(fields) = &held {
            let mut numbers = Vec::new();
            add_numbers(fields, None, 0, &mut numbers);
            arg.check_fields(&numbers)
                .map_err(|why| wrong_call(format!("{}: {why}", path.display())))?;
        }

        // A header can claim any size, so memory grows only with the data that is really there.
        let claimed = shape
            .iter()
            .fold(dtype.size() as u64, |bytes, &axis| bytes.saturating_mul(axis as u64));
        let mut bytes = Vec::new();
        if (file.take(claimed).read_to_end(&mut bytes).map_err(fail)? as u64) < claimed {
            let held = bytes.len();
            return Err(bad_file(
                path,
                format!(
                    "the file is cut short: {held} bytes of data cannot hold the shape {shape:?}"
                ),
            ));
        }
        to_native_order(&held, &mut bytes);
        if is_fortran {
            bytes = fortran::to_row_major(bytes, &shape, dtype.size());
        }
        Ok(Self {
            shape,
            dtype,
            fields: matches!(held, npyz::DType::Record(_)).then(|| native(&held)),
            bytes,
        })
    }

    /// Structs take the fields of an input of the same type, if there is one.
    pub fn from_tensor<'a>(
        tensor: &Tensor,
        inputs: impl IntoIterator<Item = &'a Self>,
    ) -> Result<Self> {
        let alike = inputs.into_iter().find(|input| input.dtype == tensor.dtype());
        let fields = alike.and_then(|input| input.fields.clone());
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

    /// Only what [`Self::from_tensor`] asks of an input.
    pub fn without_values(self) -> Self {
        Self { bytes: Vec::new(), ..self }
    }

    /// The first few values, as text.
    pub fn preview(&self, most: usize) -> String {
        fn show<T: bytemuck::Pod + std::fmt::Debug>(bytes: &[u8]) -> String {
            format!("{:?}", bytemuck::pod_read_unaligned::<T>(bytes))
        }
        let show = match self.dtype {
            DType::F16 => show::<f16>,
            DType::F32 => show::<f32>,
            DType::F64 => show::<f64>,
            DType::I8 => show::<i8>,
            DType::U8 => show::<u8>,
            DType::I32 => show::<i32>,
            DType::U32 => show::<u32>,
            _ => return "(save it with --out to see its fields)".into(),
        };
        let elements = self.bytes.chunks(self.dtype.size());
        let more = (elements.len() > most).then(|| "...".into());
        Vec::from_iter(elements.take(most).map(show).chain(more)).join(", ")
    }

    /// Replaces the file whole, or not at all.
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
        write().map_err(|error| bad_file(path, error))
    }
}

/// Each number in some fields, as [`TensorArg::check_fields`] takes it.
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

fn dtype_of(held: &npyz::DType) -> Option<DType> {
    let size = held.num_bytes().filter(|_| !held.uses_pickled_array())?;
    match held {
        npyz::DType::Plain(plain) if plain.type_char() != TypeChar::RawData => {
            let number = NUMBERS
                .iter()
                .find(|(dtype, kind, _)| (*kind, dtype.size()) == (plain.type_char(), size));
            number.map(|&(dtype, ..)| dtype)
        }
        _ => Some(DType::Struct(size)),
    }
}

fn wrong_type(path: &Path, held: &npyz::DType, wanted: &[DType]) -> kernelyard::Error {
    let advice = match NUMBERS.iter().find(|(dtype, ..)| *dtype == wanted[0]) {
        Some((.., [name, ..])) => format!("save it with `.astype(np.{name})`"),
        None => "give its dtype the offsets and the `itemsize` of the shader's struct".into(),
    };
    let (path, held, wanted) = (path.display(), held.descr(), list(wanted).replace(", ", " or "));
    wrong_call(format!("{path} holds {held}, but the argument must hold {wanted}; {advice}"))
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

fn is_swapped(held: &npyz::TypeStr) -> bool {
    let is_number = NUMBERS.iter().any(|&(_, kind, _)| kind == held.type_char());
    is_number && ![Endianness::Irrelevant, Endianness::of_machine()].contains(&held.endianness())
}

fn native(held: &npyz::DType) -> npyz::DType {
    match held {
        npyz::DType::Plain(number) if is_swapped(number) => {
            plain(number.type_char(), number.size_field())
        }
        npyz::DType::Plain(_) => held.clone(),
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
fn to_native_order(held: &npyz::DType, bytes: &mut [u8]) {
    let size = |dtype: &npyz::DType| dtype.num_bytes().unwrap_or_default();
    match held {
        _ if bytes.is_empty() || native(held) == *held => {}
        npyz::DType::Plain(_) => bytes.chunks_mut(size(held)).for_each(<[u8]>::reverse),
        npyz::DType::Array(_, element) => to_native_order(element, bytes),
        npyz::DType::Record(fields) => {
            for mut rest in bytes.chunks_mut(size(held)) {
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
