//! A kernel file's `[elementwise]` table: formulas in WGSL, from which its kernels are generated.
//!
//! The formulas become a WGSL function, which naga parses into a typed [`program`]. On the CPU,
//! [`run`] interprets that on a block of elements at a time. For a GPU, [`portable`] writes it out
//! as the function of a shader. [`views`] extends both to strided inputs.

mod first_release;
mod lanes;
mod long;
mod portable;
mod program;
mod run;
mod tables;
mod views;

use std::fmt::Write;
use std::ops::Range;
use std::sync::OnceLock;

use indexmap::IndexMap;
use toml::Spanned;

use super::schema::{ArgTable, BindEntry, KernelTable, OperationTable};
use super::{Access, DType, Function, Operation};
use crate::document::Document;
use crate::error::{Error, Result};
use program::Program;
use tables::Tables;

pub(crate) use lanes::exp;
pub(crate) use portable::library as formula_library;
pub(super) use portable::rewrite;
pub(super) use tables::{FUNCTION, SHADER};
pub(crate) use views::MAX_RANK as MAX_STRIDED_RANK;

/// The file that [`exp`] is in, for the versions of the kernels that call it.
pub(crate) const EXP_SOURCE: &str = include_str!("lanes.rs");

/// The limits on the formulas in one table, and on the combinations of types.
pub(crate) const MAX_FORMULAS: usize = 64;
const MAX_CHOICES: usize = 128;

/// The kernels that are generated from the table.
pub(super) struct Kernels {
    pub tables: [KernelTable; 3],
    pub shader: String,
    /// The text that identifies the shader.
    pub shader_version: String,
    pub function: Function,
}

struct Formulas {
    args: Vec<Arg>,
    /// Each name that is given a value, and its expression.
    assignments: Vec<(String, String)>,
    /// Each type variable, and its choices.
    types: Vec<(String, Vec<DType>)>,
}

struct Arg {
    name: String,
    /// A type's name, or a variable's.
    type_name: String,
    /// `None` for a scalar.
    access: Option<Access>,
    shape: Vec<String>,
}

/// Generates the kernels. For a built-in operation, only the first combination of types is compiled
/// here, and each other one is compiled by its first job.
pub(super) fn kernels(
    operation: &OperationTable,
    signature: &Operation,
    table: &IndexMap<String, Spanned<String>>,
    file: &Document,
    is_built_in: bool,
) -> Result<Kernels> {
    let formulas = Formulas::new(operation, table, file)?;
    let programs = Vec::from_iter((0..formulas.choices()).map(|_| OnceLock::new()));
    let compiled_now = if is_built_in { 1 } else { MAX_CHOICES };
    for (choice, program) in programs.iter().enumerate().take(compiled_now) {
        let compiled = formulas.compile(choice).map_err(|(line, why)| {
            let entry = line.and_then(|line| table.get_index(line));
            file.error(entry.map_or(operation.name.span(), |(_, text)| text.span()), why)
        })?;
        program.get_or_init(|| Ok(compiled));
    }
    let (mut tables, shader) = (
        formulas.tables(operation.name.span()).kernels(),
        formulas.shader(include_str!("strided.wgsl")),
    );
    let (inputs, max_rank) =
        (views::strided_inputs(signature), Spanned::new(operation.name.span(), views::MAX_RANK));
    for table in &mut tables {
        table.strides = inputs.iter().map(|name| (name.clone(), max_rank.clone())).collect();
    }
    let as_released = formulas.shader(first_release::STRIDED);
    let version = first_release::function_version(&as_released);
    let body = move |call: &mut super::CpuCall<'_>| {
        let mut choice = 0;
        for (name, choices) in formulas.types.iter().rev() {
            let dtype = call.value(name)?.as_dtype();
            let index = choices.iter().position(|&known| Some(known) == dtype);
            choice = choice * choices.len() + index.unwrap_or_default();
        }
        let compile = || formulas.compile(choice).map_err(|(_, why)| Error::kernel(why));
        views::run(programs[choice].get_or_init(compile).as_ref().map_err(Error::clone)?, call)
    };
    let function = Function::new(version, body);
    Ok(Kernels {
        tables,
        shader: views::shader(&shader, &inputs),
        shader_version: first_release::shader_version(&as_released),
        function,
    })
}

/// Formulas as a WGSL function `name` for another shader, which must have [`formula_library`]. It
/// returns a struct with an f32 for each of `outputs`.
pub(crate) fn formula_function(
    name: &str,
    inputs: &[(&str, DType)],
    outputs: &[&str],
    formulas: &[(String, String)],
) -> Result<String> {
    let arg = |name: &str, dtype: DType, access| Arg {
        name: name.into(),
        type_name: dtype.to_string(),
        access,
        shape: Vec::new(),
    };
    let inputs = inputs.iter().map(|&(name, dtype)| arg(name, dtype, None));
    let outputs = outputs.iter().map(|name| arg(name, DType::F32, Some(Access::Write)));
    let assignments = formulas
        .iter()
        .map(|(name, text)| (name.clone(), text.replace(['\n', '\r'], " ")))
        .collect();
    let formulas =
        Formulas { args: inputs.chain(outputs).collect(), assignments, types: Vec::new() };
    let (text, _) =
        portable::translate(&formulas.text(0)).map_err(|(_, why)| Error::kernel(why))?;
    Ok(text.replace("formulas_", name).replace("Results_", &format!("Results_{name}")))
}

impl Formulas {
    fn new(
        operation: &OperationTable,
        table: &IndexMap<String, Spanned<String>>,
        file: &Document,
    ) -> Result<Self> {
        let arg = |arg: &ArgTable| Arg {
            name: arg.name.to_string(),
            type_name: arg.type_name.to_string(),
            access: arg.access,
            shape: Vec::from_iter(
                arg.shape.iter().flatten().map(|axis| axis.to_string().trim().into()),
            ),
        };
        let formulas = Self {
            args: operation.args.iter().map(arg).collect(),
            assignments: Vec::from_iter(
                table
                    .iter()
                    .map(|(name, text)| (name.clone(), text.get_ref().replace(['\n', '\r'], " "))),
            ),
            types: Vec::from_iter(
                operation.types.iter().map(|(name, all)| (name.clone(), all.get_ref().clone())),
            ),
        };
        let refuse = |span: Range<usize>, why: String| Err(file.error(span, why));
        if formulas.assignments.len() > MAX_FORMULAS || formulas.choices() > MAX_CHOICES {
            let why = format!(
                "`[elementwise]` takes {MAX_FORMULAS} formulas, and {MAX_CHOICES} choices of types"
            );
            return refuse(operation.name.span(), why);
        }
        if let Some(text) = table
            .values()
            .find(|text| ["//", "/*", "**"].iter().any(|sign| text.get_ref().contains(sign)))
        {
            return refuse(
                text.span(),
                "a formula has no `//`, `**` or comment; use `/` and `pow`".into(),
            );
        }
        for (arg, written) in formulas.args.iter().zip(&operation.args) {
            let has_lane_type =
                |choice| formulas.dtype(arg, choice).and_then(DType::lane_type).is_some();
            let why = match (arg.writes(), table.contains_key(&arg.name)) {
                _ if written.optional || written.transposed_if.is_some() => {
                    "cannot be optional or transposed"
                }
                _ if !(0..formulas.choices()).all(has_lane_type) => "cannot be an f64 or a struct",
                (true, false) => "is an output, and has no formula",
                (false, true) => "is no output, and cannot have a formula",
                (true, _) if arg.shape != formulas.shape() => "must have the first output's shape",
                _ if !formulas.shape().ends_with(&arg.shape) && arg.shape != ["1"] => {
                    "must have the first output's shape, or its last axes"
                }
                _ => continue,
            };
            return refuse(
                written.name.span(),
                format!("with `[elementwise]`, `{}` {why}", arg.name),
            );
        }
        Ok(formulas)
    }

    fn outputs(&self) -> impl Iterator<Item = &Arg> {
        self.args.iter().filter(|arg| arg.writes())
    }

    /// The arguments of the WGSL function.
    fn inputs(&self) -> impl Iterator<Item = &Arg> {
        self.args.iter().filter(|arg| arg.access.is_none_or(Access::reads))
    }

    fn shape(&self) -> &[String] {
        self.outputs().next().map_or(&[], |arg| &arg.shape)
    }

    fn choices(&self) -> usize {
        self.types.iter().fold(1, |all, (_, choices)| choices.len().saturating_mul(all))
    }

    /// An argument's type in one of the [`Self::choices`], unless it is a struct.
    fn dtype(&self, arg: &Arg, mut choice: usize) -> Option<DType> {
        for (name, choices) in &self.types {
            if *name == arg.type_name {
                return Some(choices[choice % choices.len()]);
            }
            choice /= choices.len();
        }
        DType::named(&arg.type_name)
    }

    fn may_be(&self, arg: &Arg, dtype: DType) -> bool {
        (0..self.choices()).any(|choice| self.dtype(arg, choice) == Some(dtype))
    }

    /// Whether it is a scalar that a shader is given as two numbers, since it may be an i64.
    fn is_pair(&self, arg: &Arg) -> bool {
        arg.access.is_none() && self.may_be(arg, DType::I64)
    }

    /// Compiles the formulas for one combination of types. An error has the index of the formula at
    /// fault, if there is one.
    fn compile(&self, choice: usize) -> Result<Program, (Option<usize>, String)> {
        let text = self.text(choice);
        Program::compile(&text, super::Target::Cpu).map_err(|(span, why)| {
            let before = span.to_range().and_then(|range| text.get(..range.start));
            (before.and_then(|text| text.matches('\n').count().checked_sub(1)), why)
        })
    }

    /// [`Self::function`], for one combination of types.
    fn text(&self, choice: usize) -> String {
        self.function(|arg| {
            if arg.is_flag() {
                return DType::U32.to_string();
            }
            // `new` has refused every argument that has no lane type.
            self.dtype(arg, choice).and_then(DType::lane_type).unwrap_or(DType::U32).to_string()
        })
    }

    /// The formulas as a WGSL function, with formula `i` on line `i + 1`. Each opens a block, so
    /// that it can shadow an earlier name.
    fn function(&self, lane_type: impl Fn(&Arg) -> String) -> String {
        let declare = |arg: &Arg| format!("{}: {}, ", arg.name, lane_type(arg));
        let mut text = format!(
            "struct Results_ {{ {} }} fn formulas_({}) -> Results_ {{\n",
            String::from_iter(self.outputs().map(declare)),
            String::from_iter(self.inputs().map(declare)),
        );
        for (name, expression) in &self.assignments {
            let cast = self.outputs().find(|arg| arg.name == *name).map(&lane_type);
            let expression = self.with_lane_types(expression, &lane_type);
            let _ = writeln!(text, "{{ let {name} = {}({expression});", cast.unwrap_or_default());
        }
        let results = String::from_iter(self.outputs().map(|arg| format!("{}, ", arg.name)));
        format!("{text}return Results_({results});{}\n", " }".repeat(self.assignments.len() + 1))
    }

    /// Replaces each type variable in a formula with the type that it is computed in.
    fn with_lane_types(&self, formula: &str, lane_type: impl Fn(&Arg) -> String) -> String {
        let is_apart = |letter: char| !letter.is_alphanumeric() && letter != '_';
        let replace = |piece: &str| {
            let (word, rest) = piece.split_at(piece.trim_end_matches(is_apart).len());
            let is_variable = self.types.iter().any(|(name, _)| name == word);
            let typed = self.args.iter().find(|arg| is_variable && arg.type_name == word);
            typed.map_or(word.into(), &lane_type) + rest
        };
        formula.split_inclusive(is_apart).map(replace).collect()
    }

    fn shader(&self, template: &str) -> String {
        let describe = |arg: &Arg| {
            let (name, dtype, writes) = (&arg.name, arg.type_in_template(), arg.writes());
            let (is_tensor, reads) = (arg.access.is_some(), arg.access.is_none_or(Access::reads));
            let repeats = arg.shape != self.shape();
            let is_pair = if self.is_pair(arg) { ", 'is_pair': true" } else { "" };
            format!(
                "{{ 'name': '{name}', 'type': {dtype}, 'is_tensor': {is_tensor}, 'reads': {reads}, 'writes': {writes}, 'repeats': {repeats}{is_pair} }}, "
            )
        };
        format!(
            "{{% set ARGS = [{}] %}}\n{}{}",
            String::from_iter(self.args.iter().map(describe)),
            template,
            self.function(|arg| {
                let dtype = arg.type_in_template();
                if self.may_be(arg, DType::Bool) && !arg.is_flag() {
                    format!("{{{{ 'bool' if {dtype} == 'bool' else LANE_TYPES[{dtype}] }}}}")
                } else {
                    format!("{{{{ LANE_TYPES[{dtype}] }}}}")
                }
            }),
        )
    }

    fn tables(&self, span: Range<usize>) -> Tables {
        let length = |shape: &[String]| {
            let factors =
                shape.iter().map(|axis| format!(" * ({})", axis.trim_start_matches("..")));
            format!("1{}", String::from_iter(factors))
        };
        let mut bindings = Vec::new();
        for arg @ Arg { name, type_name, access, shape } in &self.args {
            let word = |formula: &str, otherwise: &str| {
                format!("{formula} % 4_294_967_296 if {type_name} == i64 else {otherwise}").into()
            };
            let bound = if self.is_pair(arg) {
                BindEntry::Many(vec![
                    word(name, name),
                    word(&format!("{name} // 4_294_967_296"), "0"),
                ])
            } else {
                BindEntry::One(name.as_str().into())
            };
            bindings.push((format!("arg_{name}"), bound));
            if access.is_some() && shape != self.shape() {
                bindings.push((format!("length_{name}"), BindEntry::One(length(shape).into())));
            }
        }
        Tables { elements: length(self.shape()), bindings, span }
    }
}

impl Arg {
    fn writes(&self) -> bool {
        self.access.is_some_and(Access::writes)
    }

    /// Whether it is a scalar of the fixed type `bool`. A formula sees that as a `u32`.
    fn is_flag(&self) -> bool {
        self.access.is_none() && DType::named(&self.type_name) == Some(DType::Bool)
    }

    fn type_in_template(&self) -> String {
        DType::named(&self.type_name).map_or(self.type_name.clone(), |dtype| format!("'{dtype}'"))
    }
}
