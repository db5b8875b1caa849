//! One variant of a function of CUDA or OpenCL: its text, and what it is called with.

use kernelyard_core::error::{Error, Result, suggest_nearest};
use kernelyard_core::kernel::expression::is_name;
use kernelyard_core::kernel::source::{BindingContext, Bound, EntryPoint, Interface, Source, Use};
use kernelyard_core::kernel::{Backend, CodeKind, DType, Feature, Value};
use naga::{AddressSpace, StorageAccess};

use super::{CSource, inline};
use crate::bind::{Binding, Extent, Resource, Values};
use crate::guard::WRITABLE;
use crate::tokens::words;

pub struct CFunction {
    /// Its `name` has the values of any template's arguments, and its `text` is ready to compile.
    pub interface: Interface,
    pub options: Vec<String>,
    pub arguments: Vec<CArgument>,
    /// The `__constant__` arrays that are filled from tensors.
    pub constants: Vec<String>,
    /// First the workgroup's size and the shared bytes, then each argument, then each constant
    /// array. A [`CArgument::Integer`] is packed as an i64 and any other number as an f64, since
    /// only the compiler can tell their parameters' types.
    pub bindings: Vec<Binding>,
}

/// An entry of `arguments`, as it is written.
pub enum CArgument {
    Tensor(String, DType),
    Integer(String),
    Float(String),
    /// An expression whose type is unknown, since it has no value without a job's scalars.
    Number(String),
}

impl CFunction {
    pub(super) fn new(source: &CSource, entry: &str, links: &BindingContext<'_>) -> Result<Self> {
        let call = links.call.ok_or_else(|| Error::kernel("it needs `arguments`"))?;
        let [x, y, z] = call.workgroup_size.clone();
        let sizes = [x, y, z, call.shared_bytes.clone()];
        let mut bindings = vec![numbers(Values::array(DType::F64, &sizes))];
        let (mut arguments, mut constants) = (Vec::new(), Vec::new());
        for bound in &call.arguments {
            if let Bound::Buffer(position) = *bound {
                let buffer = &links.buffers[position];
                arguments.push(CArgument::Tensor(buffer.name.into(), buffer.layout.dtype));
                bindings.push(tensor(position, buffer.access.writes()));
            }
            for expression in bound.values() {
                let text = expression.text.clone();
                let (argument, dtype) = match expression.value(links.frame) {
                    Ok(Value::Int(_) | Value::Bool(_)) => (CArgument::Integer(text), DType::I64),
                    Ok(Value::Float(_)) => (CArgument::Float(text), DType::F64),
                    Err(_) => (CArgument::Number(text), DType::F64),
                    Ok(_) => return Err(expression.error(links.frame, "is not a number")),
                };
                arguments.push(argument);
                bindings.push(numbers(Values::array(dtype, std::slice::from_ref(expression))));
            }
        }
        for (name, bound) in links.table {
            let (&Bound::Buffer(position), CodeKind::Cuda) = (bound, source.kind) else {
                return Err(Error::kernel(format!(
                    "`bind` has `{name}`, but it only fills CUDA's `__constant__` arrays from tensors; \
                     pass anything else in `arguments`"
                )));
            };
            if source.mentioned.contains(name) && is_name(name) {
                constants.push(name.clone());
                bindings.push(tensor(position, false));
            }
        }

        let used = |binding: &Binding| match binding.resource {
            Resource::Buffer { position, .. } => Some(Use {
                position,
                written_input: None,
                writes: binding.is_writable(),
                early_read: None,
            }),
            _ => None,
        };
        let interface = Interface {
            name: instance(source, entry, links)?,
            text: definitions(source, links)? + &code(source, links),
            local_size: call.local_size(links.frame).unwrap_or([1; 3]),
            place: source.name().into(),
            uses: bindings.iter().filter_map(used).collect(),
            keys: constants.clone(),
        };
        Ok(Self { interface, options: call.options.clone(), arguments, constants, bindings })
    }

    /// Whether its compiler may read files of the user's that are no part of its text.
    pub fn may_read_other_files(&self) -> bool {
        let names_path = |option: &str| {
            ["-I", "-i", "--include", "--pre-include"].iter().any(|it| option.starts_with(it))
        };
        self.options.iter().flat_map(|option| option.split_whitespace()).any(names_path)
            || inline::has_quoted_include(&self.interface.text)
    }
}

/// The source without its own values for the constants. A compiler would let those win with a mere
/// warning, while the launch was sized by the kernel file's.
fn code(source: &CSource, links: &BindingContext<'_>) -> String {
    let constants = links.constants();
    let is_set = |name: &str| source.defines(name) && constants.iter().any(|it| it.0 == name);
    inline::without_macros(&source.inlined, is_set)
}

fn numbers(values: Values) -> Binding {
    Binding { resource: Resource::Values(values), space: AddressSpace::Uniform }
}

fn tensor(position: usize, is_writable: bool) -> Binding {
    let space =
        if is_writable { WRITABLE } else { AddressSpace::Storage { access: StorageAccess::LOAD } };
    Binding {
        resource: Resource::Buffer { position, extent: Extent { fixed: 0, stride: 1 } },
        space,
    }
}

/// A `#define` for each constant that the source uses.
fn definitions(source: &CSource, links: &BindingContext<'_>) -> Result<String> {
    let used = links.constants().into_iter().filter(|(name, _)| source.defines(name));
    used.map(|(name, value)| Ok(format!("#define {name} {}\n", spell(source.kind, name, value)?)))
        .collect()
}

/// The function's name, with each constant among a template's arguments replaced by its value.
fn instance(source: &CSource, entry: &str, links: &BindingContext<'_>) -> Result<String> {
    let (function, arguments) = entry.split_at(entry.find('<').unwrap_or(entry.len()));
    let is_in_word = |c: char| c.is_ascii_alphanumeric() || c == '_';
    let (constants, mut instance) = (links.constants(), function.trim().to_owned());
    for piece in arguments.split_inclusive(|c| !is_in_word(c)) {
        let word = piece.trim_end_matches(|c| !is_in_word(c));
        match constants.iter().find(|(name, _)| *name == word) {
            Some((name, value)) => {
                instance += &(spell(source.kind, name, value)? + &piece[word.len()..])
            }
            None => instance += piece,
        }
    }
    // It is written into generated source, where it must stay one expression.
    let punctuation = if source.kind == CodeKind::Cuda { ":<>, +-*" } else { "" };
    if function.is_empty() || !instance.chars().all(|c| is_in_word(c) || punctuation.contains(c)) {
        return Err(Error::kernel(format!("`entry` is {instance:?}, which is no function's name")));
    }
    // A macro can paste a name together.
    if let Some(missing) = words(function).find(|word| !source.mentioned.contains(*word))
        && !source.inlined.contains("##")
    {
        let hint = suggest_nearest(missing, source.mentioned.iter().map(String::as_str));
        return Err(Error::kernel(format!("it has no function `{missing}`{hint}")));
    }
    Ok(instance)
}

/// A value as C writes it.
fn spell(kind: CodeKind, name: &str, value: &Value) -> Result<String> {
    let either =
        |cuda: &str, opencl: &str| if kind == CodeKind::Cuda { cuda } else { opencl }.into();
    let text = match value {
        Value::Bool(flag) => u8::from(*flag).to_string(),
        Value::Type(DType::F16) => "half".into(),
        Value::Type(DType::F32) => "float".into(),
        Value::Type(DType::F64) => "double".into(),
        Value::Type(DType::I8) => "signed char".into(),
        Value::Type(DType::U8) => "unsigned char".into(),
        Value::Type(DType::I32) => "int".into(),
        Value::Type(DType::U32) => "unsigned int".into(),
        Value::Type(DType::I64) => either("long long", "long"),
        // OpenCL has no bf16, and no `bool` in global memory.
        Value::Type(DType::BF16) => either("__nv_bfloat16", "ushort"),
        Value::Type(DType::Bool) => either("bool", "uchar"),
        other => other.to_string(),
    };
    let could_escape = |c: char| c.is_control() || c == '\\';
    if text.contains(could_escape) || ["/*", "??/"].iter().any(|it| text.contains(it)) {
        return Err(Error::kernel(format!("`{name}` is {text:?}, which does not fit a `#define`")));
    }
    Ok(text)
}

impl EntryPoint for CFunction {
    fn interface(&self) -> &Interface {
        &self.interface
    }

    fn features(&self) -> Vec<Feature> {
        Vec::new()
    }

    /// Its loops cannot be found or counted. The helper process's time limit bounds them.
    fn has_loops(&self) -> bool {
        false
    }

    fn check_translation(&self, _: Backend) -> Result<()> {
        Ok(())
    }
}
