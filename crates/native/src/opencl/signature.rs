//! Finds the types of an OpenCL function's parameters, from the names that the driver reports.
//!
//! The driver leaves a `typedef` or a struct as its name. The compiler is asked about those, with
//! empty functions whose `reqd_work_group_size` depends on the type.

use std::ffi::CString;
use std::fmt::Write;

use kernelyard_core::error::{Error, Result};

use crate::c_type::{CType, Class, Passing};

/// Each scalar type, and the extension that it needs.
const SCALARS: [(&str, Class, usize, Option<&str>); 11] = [
    ("char", Class::Signed, 1, None),
    ("uchar", Class::Unsigned, 1, None),
    ("short", Class::Signed, 2, None),
    ("ushort", Class::Unsigned, 2, None),
    ("int", Class::Signed, 4, None),
    ("uint", Class::Unsigned, 4, None),
    ("long", Class::Signed, 8, None),
    ("ulong", Class::Unsigned, 8, None),
    ("half", Class::Float, 2, Some("cl_khr_fp16")),
    ("float", Class::Float, 4, None),
    ("double", Class::Float, 8, Some("cl_khr_fp64")),
];

/// The suffix of each vector type, and how many scalars it has room for.
const WIDTHS: [(&str, usize); 6] = [("", 1), ("2", 2), ("3", 4), ("4", 4), ("8", 8), ("16", 16)];

/// A number is reported as three digits in this base, so that each size is one that a GPU allows.
const BASE: usize = 8;

/// `declarations` has each type's name, and whether it points to `__local` memory. `ask` compiles
/// more text behind the source, and gives the required sizes of the functions that it is named.
pub(super) fn resolve(
    declarations: &[(String, bool)],
    ask: impl FnOnce(&str, &[CString]) -> Result<Vec<[usize; 3]>>,
) -> Result<Vec<CType>> {
    let (mut types, mut unknown) = (Vec::new(), Vec::new());
    for (name, is_local) in declarations {
        let pointee = name.strip_suffix('*').map(str::trim);
        let passing = match pointee {
            _ if *is_local => Passing::Local,
            Some(_) => Passing::Pointer,
            None => Passing::Value,
        };
        let name = pointee.unwrap_or(name);
        let (class, part_bytes, bytes) = built_in(name).unwrap_or_else(|| {
            if !is_local {
                unknown.push((types.len(), name));
            }
            (Class::Other, 0, 0)
        });
        types.push(CType { passing, bytes, class, part_bytes });
    }
    if unknown.is_empty() {
        return Ok(types);
    }

    let (mut text, mut functions) = (String::new(), Vec::new());
    for extension in SCALARS.iter().filter_map(|scalar| scalar.3) {
        let _ = writeln!(
            text,
            "#ifdef {extension}\n#pragma OPENCL EXTENSION {extension} : enable\n#endif"
        );
    }
    for (index, name) in &unknown {
        let _ = writeln!(text, "enum {{ kernelyard_scalar_{index} = 0\n{}}};", scalar_terms(name));
        let size = format!("sizeof({name})");
        for number in [
            format!("kernelyard_scalar_{index}"),
            size.clone(),
            format!("{size} / {}", BASE.pow(3)),
        ] {
            let digits =
                [1, BASE, BASE * BASE].map(|unit| format!("1 + {number} / {unit} % {BASE}"));
            let function = format!("kernelyard_number_{}", functions.len());
            let attribute = format!("__attribute__((reqd_work_group_size({})))", digits.join(", "));
            let _ = writeln!(
                text,
                "__kernel {attribute} void {function}(__global int* kernelyard_unused) {{}}"
            );
            functions.push(CString::new(function).map_err(Error::kernel)?);
        }
    }
    let number =
        |digits: &[usize; 3]| digits.iter().rfold(0, |sum, it| sum * BASE + it.saturating_sub(1));
    let numbers = Vec::from_iter(ask(&text, &functions)?.iter().map(number));
    for (&(index, _), &[scalar, low, high]) in unknown.iter().zip(numbers.as_chunks().0) {
        let bytes = low + high * BASE.pow(3);
        let scalar = scalar.checked_sub(1).and_then(|position| SCALARS.get(position));
        let (class, part_bytes) = scalar.map_or((Class::Other, bytes), |it| (it.1, it.2));
        types[index] = CType { bytes, class, part_bytes, ..types[index] };
    }
    Ok(types)
}

/// The class, the size of a part and the whole size of one of the language's own types.
fn built_in(name: &str) -> Option<(Class, usize, usize)> {
    if name == "void" {
        return Some((Class::Other, 0, 0));
    }
    let name = name.replace("unsigned ", "u");
    let (scalar, suffix) = name.split_at(name.trim_end_matches(char::is_numeric).len());
    let &(_, class, bytes, _) = SCALARS.iter().find(|known| known.0 == scalar)?;
    Some((class, bytes, bytes * WIDTHS.iter().find(|width| width.0 == suffix)?.1))
}

/// Terms whose sum is 0, or 1 more than the position in [`SCALARS`] of a type's parts.
fn scalar_terms(name: &str) -> String {
    let terms = (1..).zip(SCALARS).map(|(number, (scalar, .., extension))| {
        let test = |(suffix, _)| {
            format!("+ {number} * __builtin_types_compatible_p({name}, {scalar}{suffix})")
        };
        let terms = WIDTHS.map(test).join(" ");
        match extension {
            Some(it) => format!("#ifdef {it}\n{terms}\n#endif\n"),
            None => terms + "\n",
        }
    });
    terms.collect()
}
