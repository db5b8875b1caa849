//! Finds the types of a CUDA function's parameters with the compiler alone.
//!
//! Templates turn each type into a number. That number instantiates an empty function, whose
//! mangled name NVRTC reports.

use std::ffi::CString;

use kernelyard_shader::CFunction;

use crate::c_type::{CType, Class, Module, Passing};

/// The source to compile, and the expressions whose mangled names [`read`] takes.
pub(super) fn probe(function: &CFunction) -> (String, Vec<String>) {
    let (name, text) = (&function.interface.name, &function.interface.text);
    // The templates come first, so that the user's macros cannot change them.
    let source = format!(
        "{}\n{text}\n#line 1 \"entry\"\n\
         typedef decltype(kernelyard_signature::kernelyard_of(&{name})) kernelyard_parameters;\n",
        include_str!("signature.cuh")
    );
    let types = (0..function.arguments.len())
        .map(|index| format!("kernelyard_parameters::kernelyard_nth<{index}>::kernelyard_code"));
    let numbers = ["kernelyard_parameters::kernelyard_count".into()].into_iter().chain(types);
    let numbers = numbers.map(|number: String| format!("kernelyard_number<{number}>"));
    (source, [name.clone()].into_iter().chain(numbers).collect())
}

pub(super) fn read(binary: Vec<u8>, names: &[CString]) -> Option<Module> {
    let (symbol, numbers) = names.split_first()?;
    // As in `_Z17kernelyard_numberILy1234EEvv`.
    let number =
        |name: &CString| name.to_str().ok()?.split_once("ILy")?.1.split_once('E')?.0.parse().ok();
    let numbers: Vec<u64> = numbers.iter().map(number).collect::<Option<_>>()?;
    let (&count, codes) = numbers.split_first()?;
    let decode = |&code: &u64| {
        let classes = [
            Class::Other,
            Class::Bool,
            Class::Signed,
            Class::Unsigned,
            Class::Float,
            Class::BFloat,
        ];
        Some(CType {
            passing: if code & 1 == 1 { Passing::Pointer } else { Passing::Value },
            bytes: (code >> 32) as usize,
            class: *classes.get((code >> 4 & 0xf) as usize)?,
            part_bytes: (code as u32 >> 8) as usize,
        })
    };
    let parameters = codes.iter().map(decode).collect::<Option<_>>()?;
    Some(Module {
        binary,
        is_source: false,
        symbol: symbol.clone(),
        parameter_count: count as usize,
        parameters,
    })
}
