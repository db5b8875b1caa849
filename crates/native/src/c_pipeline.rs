//! A user's function that is loaded, and how a dispatch's arguments become its parameters.

use std::ffi::CString;
use std::ops::Range;
use std::sync::Arc;

use kernelyard_core::error::{Error, Result};
use kernelyard_core::kernel::Value;
use kernelyard_shader::{Argument, Arguments, CArgument, CFunction};

use super::api::{Api, Build, Call, Parameter};
use super::c_type::{Module, Passing};

pub(crate) struct CPipeline<A: Api> {
    pub function: Arc<A::Function>,
    /// A helper process loads this same module, so what it has tried is what serves.
    pub module: Module,
    pub options: Vec<String>,
    arguments: Vec<CArgument>,
    /// Each `__constant__` array that is filled, with its size.
    constants: Vec<(CString, usize)>,
}

impl<A: Api> CPipeline<A> {
    /// # Safety
    ///
    /// `module` must be `source`, as compiled for this model of device.
    pub unsafe fn new(api: &A, module: Module, source: CFunction) -> Result<Self> {
        module.check(&source)?;
        let CFunction { interface, options, arguments, constants, .. } = source;
        // SAFETY: the caller vouches for the module.
        let function = unsafe { load(api, &module, &options) }?;
        let measure = |name: String| {
            let missing = |error: Error| {
                Error::kernel(format!("`{name}` is no `__constant__` array: {error}"))
                    .at(&interface.place)
            };
            let symbol = CString::new(&*name).map_err(Error::kernel)?;
            api.constant_bytes(&function, &symbol).map(|bytes| (symbol, bytes)).map_err(missing)
        };
        let constants = constants.into_iter().map(measure).collect::<Result<_>>()?;
        Ok(Self { function: Arc::new(function), module, options, arguments, constants })
    }

    /// `given` has an entry for each of [`CFunction::bindings`].
    pub fn call<B>(
        &self,
        given: Arguments<B>,
        workgroups: [u32; 3],
    ) -> Result<Call<(B, Range<usize>)>> {
        let mut given = given.into_iter();
        let sizes = given.next().map(|sizes| numbers(&sizes)).unwrap_or_default();
        let (local_size, shared_bytes) = match sizes[..] {
            [x, y, z, shared] if shared == f64::from(shared as u32) => {
                ([x, y, z].map(|threads| threads as u32), shared as u32)
            }
            _ => return Err(Error::kernel("`shared_bytes` is no number of bytes")),
        };

        let (mut parameters, mut constants) =
            (Vec::with_capacity(self.arguments.len()), Vec::new());
        for ((parameter, written), given) in
            self.module.parameters.iter().zip(&self.arguments).zip(&mut given)
        {
            if let Argument::Buffer { buffer, bytes, .. } = given {
                parameters.push(Parameter::Pointer((buffer, bytes)));
                continue;
            }
            let bytes = words(&given).first().copied().unwrap_or_default();
            let value = match written {
                CArgument::Integer(_) => Value::Int(i64::from_ne_bytes(bytes)),
                _ => Value::Float(f64::from_ne_bytes(bytes)),
            };
            let number = value.as_f64().unwrap_or(f64::NAN);
            let packed = match parameter.passing {
                // OpenCL refuses a size of 0.
                Passing::Local if number >= 0.0 => Some(Parameter::Local((number as usize).max(1))),
                Passing::Local | Passing::Pointer => None,
                Passing::Value => parameter.pack(&value).map(|bytes| Parameter::value(&bytes)),
            };
            let (CArgument::Tensor(text, _)
            | CArgument::Integer(text)
            | CArgument::Float(text)
            | CArgument::Number(text)) = written;
            parameters.push(packed.ok_or_else(|| {
                Error::kernel(format!("`{text}` is {value}, and its parameter is {parameter}"))
            })?);
        }
        for ((name, room), given) in self.constants.iter().zip(given) {
            let Argument::Buffer { buffer, bytes, .. } = given else { continue };
            // The range may include padding, up to a whole word.
            if bytes.len() > room.next_multiple_of(4) {
                let (name, len) = (name.to_string_lossy(), bytes.len());
                return Err(Error::kernel(format!(
                    "the `__constant__` array `{name}` has {room} bytes, and its tensor has {len}"
                )));
            }
            constants
                .push((name.clone(), (buffer, bytes.start..bytes.end.min(bytes.start + room))));
        }
        Ok(Call {
            parameters,
            workgroups,
            local_size,
            shared_bytes,
            constants,
            is_translated: false,
        })
    }
}

/// # Safety
///
/// `module` must have been compiled with these options, for this model of device.
pub(crate) unsafe fn load<A: Api>(
    api: &A,
    module: &Module,
    options: &[String],
) -> Result<A::Function> {
    let options = Vec::from_iter(options.iter().map(String::as_str));
    let build = Build { options: &options, entry: &module.symbol };
    if module.is_source {
        return api.compile(&String::from_utf8_lossy(&module.binary), build, None);
    }
    // SAFETY: the caller vouches for the binary.
    unsafe { api.load(&module.binary, build) }
}

fn numbers<B>(argument: &Argument<B>) -> Vec<f64> {
    words(argument).iter().copied().map(f64::from_ne_bytes).collect()
}

fn words<B>(argument: &Argument<B>) -> &[[u8; 8]] {
    let Argument::Values(bytes) = argument else { return &[] };
    bytes.as_chunks().0
}
