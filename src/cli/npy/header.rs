//! Parses a .npy file's header. npyz's own parser accepts less than NumPy does.

use std::io::Read;

use npyz::{DType, Endianness, Field, TypeChar};
use py_literal::Value;

/// Each number type, with its kind in a header, and its name and its letter in NumPy.
pub const NUMBERS: [(kernelyard::DType, TypeChar, [&str; 3]); 9] = [
    (kernelyard::DType::F16, TypeChar::Float, ["float16", "half", "e"]),
    (kernelyard::DType::F32, TypeChar::Float, ["float32", "single", "f"]),
    (kernelyard::DType::F64, TypeChar::Float, ["float64", "double", "d"]),
    (kernelyard::DType::I8, TypeChar::Int, ["int8", "byte", "b"]),
    (kernelyard::DType::U8, TypeChar::Uint, ["uint8", "ubyte", "B"]),
    (kernelyard::DType::I32, TypeChar::Int, ["int32", "intc", "i"]),
    (kernelyard::DType::U32, TypeChar::Uint, ["uint32", "uintc", "I"]),
    (kernelyard::DType::I64, TypeChar::Int, ["int64", "longlong", "q"]),
    (kernelyard::DType::Bool, TypeChar::Bool, ["bool", "bool_", "?"]),
];

/// NumPy's own limit.
const MAX_BYTES: usize = 10_240;

/// The parser's time doubles with each level of brackets.
const MAX_DEPTH: i32 = 10;

pub struct Header {
    pub dtype: DType,
    pub is_fortran: bool,
    pub shape: Vec<usize>,
}

impl Header {
    pub fn read(file: &mut impl Read) -> Result<Self, String> {
        let not_npy = |why: String| format!("this is not a .npy file ({why})");
        let mut take = |count: usize| {
            let mut bytes = vec![0; count];
            file.read_exact(&mut bytes).map(|()| bytes)
        };
        let version =
            match take(8).map_err(|error| not_npy(error.to_string()))?.strip_prefix(b"\x93NUMPY") {
                Some(&[version @ 1..=3, _]) => version,
                _ => return Err(not_npy("it does not start as one".into())),
            };
        let length = take(if version == 1 { 2 } else { 4 }).ok();
        let length =
            length.map(|bytes| bytes.iter().rfold(0, |all, &byte| all << 8 | usize::from(byte)));
        let bytes =
            (length.filter(|&length| length <= MAX_BYTES).and_then(|length| take(length).ok()))
                .ok_or("its header is cut short, or is over 10 KiB")?;
        let text = match version {
            3 => String::from_utf8_lossy(&bytes),
            _ => encoding_rs::mem::decode_latin1(&bytes),
        };
        let step = |byte: &u8| i32::from(b"([{".contains(byte)) - i32::from(b")]}".contains(byte));
        let deepen =
            |depth: i32, byte| Some((depth + step(byte)).max(0)).filter(|&it| it <= MAX_DEPTH);
        bytes
            .iter()
            .try_fold(0, deepen)
            .ok_or(format!("its header nests over {MAX_DEPTH} deep"))?;

        let table: Value =
            text.trim().parse().map_err(|_| not_npy("its header is no Python literal".into()))?;
        let entry = |key: &str| {
            let mut entries = table.as_dict().into_iter().flatten();
            entries.find(|(own, _)| own.as_string().is_some_and(|own| own == key)).map(|(_, it)| it)
        };
        let bad = |key: &str| not_npy(format!("its header's `{key}` is missing or cannot be read"));
        Ok(Self {
            dtype: entry("descr").and_then(dtype).ok_or_else(|| bad("descr"))?,
            is_fortran: entry("fortran_order")
                .and_then(Value::as_boolean)
                .ok_or_else(|| bad("fortran_order"))?,
            shape: entry("shape").and_then(shape).ok_or_else(|| bad("shape"))?,
        })
    }
}

fn items(value: &Value) -> Option<&[Value]> {
    value.as_tuple().or(value.as_list()).map(Vec::as_slice)
}

fn shape(value: &Value) -> Option<Vec<usize>> {
    let axes = items(value).unwrap_or(std::slice::from_ref(value));
    axes.iter().map(|axis| axis.as_integer()?.try_into().ok()).collect()
}

fn dtype(descr: &Value) -> Option<DType> {
    match descr {
        Value::String(text) => plain(text),
        _ => items(descr)?.iter().map(field).collect::<Option<_>>().map(DType::Record),
    }
}

fn field(entry: &Value) -> Option<Field> {
    let [name, descr, axes @ ..] = items(entry)? else { return None };
    // A field with a title is written as `(title, name)`.
    let name = items(name).map_or(Some(name), <[Value]>::last)?.as_string()?.clone();
    let axes = axes.first().map_or(Some(Vec::new()), shape)?;
    let dtype =
        axes.iter().rfold(dtype(descr)?, |element, &len| DType::Array(len as u64, element.into()));
    Some(Field { name, dtype })
}

/// Parses a number type, which may also be spelt by its name or its letter. The byte order defaults
/// to this machine's.
fn plain(text: &str) -> Option<DType> {
    let (order, spelling) = match text.split_at_checked(1)? {
        (order @ ("<" | ">"), rest) => (order, rest),
        ("=" | "|", rest) => (Endianness::of_machine().to_str(), rest),
        _ => (Endianness::of_machine().to_str(), text),
    };
    let known = NUMBERS.iter().find(|(.., names)| names.contains(&spelling));
    let spelling = known
        .map_or(spelling.into(), |(dtype, kind, _)| format!("{}{}", kind.to_str(), dtype.size()));
    // A type that needs no byte order is stored without one.
    ["|", order]
        .iter()
        .find_map(|order| format!("{order}{spelling}").parse().ok())
        .map(DType::Plain)
}
