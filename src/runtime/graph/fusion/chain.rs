//! Joins the formulas of several jobs into one table of formulas.

use indexmap::IndexMap;
use toml::{Spanned, Table, Value as Toml};

use super::FusedTensor;
use super::signature::{Shape, Signature};
use crate::kernel::schema::{ArgTable, OperationKey};
use crate::kernel::{Access, DType, MAX_FORMULAS, MAX_STRIDED_RANK, Role, TensorArg, Value};
use crate::runtime::graph::dataflow::Dataflow;
use crate::runtime::graph::program::{RecordedArgument, VariableId};

/// A job's `[elementwise]` table, and its arguments as they are written.
pub(super) struct Formulas<'a> {
    entries: &'a IndexMap<String, Spanned<String>>,
    args: &'a [ArgTable],
}

/// How an input's elements line up with the outputs'.
#[derive(Clone, Copy, PartialEq, Debug)]
pub(super) enum Kind {
    Full,
    /// One row, for every row.
    Row,
    /// One element for each row.
    Column,
    One,
    Scalar,
    /// The result of an anchor.
    Result,
}

pub(super) struct Chain {
    shape: Shape,
    /// Whether its kernels can read any view, so that every input is broadcast to the full shape.
    reads_views: bool,
    /// Keys for the arguments that it writes.
    output_keys: Table,
    pub entries: Vec<(String, String)>,
    pub inputs: Vec<(String, DType, Kind)>,
    /// Each argument that it writes, and the entry with its value.
    pub outputs: Vec<(String, DType, String)>,
    /// The entry with the value of each buffer that it computes.
    values: Vec<(String, String)>,
    /// The arguments that it only reads, so that none is passed twice.
    read: Vec<(FusedTensor, String)>,
}

impl<'a> Formulas<'a> {
    /// `None` unless a job is of an operation that is nothing but formulas.
    pub fn of(flow: &'a Dataflow<'_>, job: usize) -> Option<Self> {
        let mut tables = flow.jobs[job].kernels.references.iter().map(|it| it.origin().0.table());
        let file = tables.find(|file| !file.elementwise.is_empty())?;
        let OperationKey::New(operation) = file.operation.get_ref() else { return None };
        let is_plain = |arg: &ArgTable| {
            let has_rules =
                arg.compare.as_ref().is_some_and(|it| it.count.is_some() || it.any_order);
            arg.data.is_none() && arg.below.is_none() && !has_rules
        };
        let is_plain = operation.require.is_empty() && operation.args.iter().all(is_plain);
        is_plain.then_some(Self { entries: &file.elementwise, args: &operation.args })
    }
}

impl Chain {
    pub fn new(shape: Shape, reads_views: bool, output_keys: Table) -> Self {
        let (entries, inputs, outputs, values, read) = Default::default();
        Self { shape, reads_views, output_keys, entries, inputs, outputs, values, read }
    }

    /// Takes in what an anchor computes as this variable. Returns the references' buffer for it.
    pub fn add_result(&mut self, id: VariableId, signature: &mut Signature<'_>) -> String {
        let input = format!("result{}", self.inputs.len());
        self.inputs.push((input.clone(), DType::F32, Kind::Result));
        self.store(&input, id, signature)
    }

    /// The entry with a value that it computes.
    pub fn value(&self, id: VariableId, signature: &Signature<'_>) -> Option<&str> {
        let buffer = signature.result(id)?;
        self.values.iter().find(|(own, _)| own == buffer).map(|(_, entry)| entry.as_str())
    }

    /// Appends a job. `None` if it does not fit, after which the chain is of no use.
    pub fn add_job(&mut self, job: usize, signature: &mut Signature<'_>) -> Option<()> {
        let flow = signature.flow;
        let (formulas, tensors) = (Formulas::of(flow, job)?, &flow.program.examples.tensors);
        let (_, output) = flow.jobs[job].given().find(|(arg, _)| arg.access.writes())?;
        let full = tensors[output].shape();
        if elements(full) != elements(&self.shape.actual) {
            return None;
        }
        // What each word of the job's formulas becomes.
        let (mut words, mut bind) = (IndexMap::<&str, String>::new(), Table::new());
        for (name, value) in flow.jobs[job].problem.values() {
            if let Value::Type(dtype) = value {
                words.insert(name, dtype.lane_type()?.to_string());
            }
        }
        let written = |name: &str| formulas.args.iter().find(|arg| arg.name.get_ref() == name);
        for (arg, id) in flow.jobs[job].given().filter(|(arg, _)| arg.access.reads()) {
            let (buffer, word) = if signature.is_computed(id) {
                let is_full = arg.rank() > 0 && elements(tensors[id].shape()) == elements(full);
                let value = self.value(id, signature).filter(|_| is_full)?;
                (signature.result(id)?.to_owned(), value.to_owned())
            } else {
                let name = self.add_input(arg, id, full, bounds(written(&arg.name)?), signature)?;
                (name.clone(), name)
            };
            bind.insert(arg.name.clone(), buffer.into());
            words.insert(&arg.name, word);
        }
        for arg in flow.jobs[job].kernels.operation.scalars() {
            let value = match flow.program.jobs[job].argument(&arg.name) {
                Some(RecordedArgument::Scalar(symbol)) => symbol.clone(),
                _ => arg.default.clone()?.into(),
            };
            let (name, table) = (signature.new_name("scalar"), written(&arg.name)?);
            let fixed = DType::named(table.type_name.get_ref());
            let mut values = flow.jobs[job].problem.values();
            let dtype = fixed.or_else(|| {
                values.find(|(own, _)| own == table.type_name.get_ref())?.1.as_dtype()
            })?;
            let mut keys = bounds(table);
            keys.insert(
                "role".into(),
                if arg.role == Role::Value { "value" } else { "mode" }.into(),
            );
            signature.add_scalar(&name, dtype, value, keys);
            self.inputs.push((name.clone(), dtype, Kind::Scalar));
            bind.insert(arg.name.clone(), name.as_str().into());
            // A formula sees a scalar of the fixed type `bool` as a u32.
            let is_flag_now = dtype == DType::Bool && fixed.is_none();
            words.insert(&arg.name, if is_flag_now { format!("({name} != 0u)") } else { name });
        }

        for (name, text) in formulas.entries {
            let mut formula = rename(text.get_ref(), &words);
            let output = flow.jobs[job].given().find(|(arg, _)| arg.name == *name);
            if let Some((_, id)) = output {
                formula = format!("{}({formula})", signature.dtype(id).lane_type()?);
            }
            let entry = self.push(formula);
            match output {
                Some((arg, id)) if arg.access == Access::ReadWrite => {
                    let buffer = bind.get(name)?.as_str()?.to_owned();
                    self.outputs.push((buffer, signature.dtype(id), entry.clone()));
                }
                Some((_, id)) => {
                    _ = bind.insert(name.clone(), self.store(&entry, id, signature).into())
                }
                None => {}
            }
            words.insert(name, entry);
        }
        signature.add_job(job, bind);
        // One more entry may be needed for a prologue's result.
        (self.entries.len() + self.outputs.len() < MAX_FORMULAS).then_some(())
    }

    /// Every formula, with those of the outputs last.
    pub fn formulas(&self) -> Vec<(String, String)> {
        let outputs = self.outputs.iter().map(|(name, _, entry)| (name.clone(), entry.clone()));
        self.entries.iter().cloned().chain(outputs).collect()
    }

    fn push(&mut self, formula: String) -> String {
        let name = format!("v{}", self.entries.len());
        self.entries.push((name.clone(), formula));
        name
    }

    /// Makes `value` that of a variable, and returns the references' buffer for it.
    fn store(&mut self, value: &str, id: VariableId, signature: &mut Signature<'_>) -> String {
        let (buffer, dtype) =
            (signature.add_result(id, &self.shape, self.output_keys.clone()), signature.dtype(id));
        if signature.escapes(id) {
            self.outputs.push((buffer.clone(), dtype, value.into()));
        }
        if signature.is_computed(id) {
            let entry = as_stored(value, dtype).map_or(value.into(), |formula| self.push(formula));
            self.values.push((buffer.clone(), entry));
        }
        buffer
    }

    /// Makes a tensor from outside the group an argument, and returns its name.
    fn add_input(
        &mut self,
        arg: &TensorArg,
        id: VariableId,
        full: &[usize],
        keys: Table,
        signature: &mut Signature<'_>,
    ) -> Option<String> {
        let example = &signature.flow.program.examples.tensors[id];
        let (kind, shape) = self.kind_of(arg, example.shape(), full)?;
        let is_view = self.reads_views && kind == Kind::Full && arg.access == Access::Read;
        if !is_view && !example.is_contiguous() {
            return None;
        }
        let broadcast = if is_view && example.shape() != full { Some(full.to_vec()) } else { None };
        let tensor = FusedTensor { id, broadcast, shape: shape.actual };
        tensor.view(example).ok()?;
        if let Some((_, name)) =
            self.read.iter().find(|(known, _)| *known == tensor && arg.access == Access::Read)
        {
            return Some(name.clone());
        }
        let name = signature.new_name("in");
        if is_view {
            signature.strides.insert(name.clone(), (MAX_STRIDED_RANK as i64).into());
        }
        if arg.access == Access::Read {
            self.read.push((tensor.clone(), name.clone()));
        }
        signature.add_tensor(&name, arg.access, tensor, &shape.symbolic, keys);
        self.inputs.push((name.clone(), example.dtype(), kind));
        Some(name)
    }

    /// How an argument of this shape lines up, in a job whose outputs have the shape `full`.
    fn kind_of(&self, arg: &TensorArg, shape: &[usize], full: &[usize]) -> Option<(Kind, Shape)> {
        let Shape { symbolic, actual } = &self.shape;
        if arg.is_one_element() {
            return Some((Kind::One, Shape::new(&["1"][..arg.rank()], &[1][..arg.rank()])));
        }
        let count = elements(shape);
        let is_only_row = !arg.folds() && arg.rank() == 1 && full.len() > 1;
        if !is_only_row && count == elements(full) {
            return Some((Kind::Full, self.shape.clone()));
        }
        if arg.folds() && count == 1 {
            return Some((Kind::One, Shape::new(&["1"], &[1])));
        }
        if self.reads_views {
            return Some((Kind::Full, self.shape.clone()));
        }
        let ([leading @ .., _], [rows @ .., cols]) = (&symbolic[..], &actual[..]) else {
            return None;
        };
        let mut padded = vec![1; full.len().checked_sub(shape.len())?];
        padded.extend(shape);
        // The axes before `split` are the rows, and the others make up one row.
        let split = (0..=full.len()).find(|&split| elements(&full[split..]) == *cols)?;
        let is_only =
            |ones: &[usize], own: &[usize], full: &[usize]| elements(ones) == 1 && own == full;
        if leading.is_empty() {
            None
        } else if is_only(&padded[..split], &padded[split..], &full[split..]) {
            Some((
                Kind::Row,
                Shape { symbolic: symbolic[leading.len()..].into(), actual: vec![*cols] },
            ))
        } else if arg.folds() && is_only(&padded[split..], &padded[..split], &full[..split]) {
            let symbolic = [leading, &["1".into()]].concat();
            Some((Kind::Column, Shape { symbolic, actual: [rows, &[1]].concat() }))
        } else {
            None
        }
    }
}

pub(super) fn elements(shape: &[usize]) -> usize {
    shape.iter().product()
}

/// The keys that bound an argument's test data, where they are plain numbers.
fn bounds(arg: &ArgTable) -> Table {
    let numbers = |bounds: &Option<[Spanned<Value>; 2]>| {
        let number = |bound: &Spanned<Value>| {
            bound.get_ref().as_f64().and(Toml::try_from(bound.get_ref()).ok())
        };
        bounds.as_ref()?.iter().map(number).collect::<Option<Vec<_>>>()
    };
    let keys = [("range", numbers(&arg.range)), ("limits", numbers(&arg.limits))];
    keys.into_iter().filter_map(|(key, bounds)| Some((key.into(), bounds?.into()))).collect()
}

/// A formula for what a tensor of this type would give back, if that can differ from the value. So a
/// fused kernel rounds exactly where the jobs would.
fn as_stored(value: &str, dtype: DType) -> Option<String> {
    match dtype {
        DType::BF16 => Some(format!("as_bf16_({value})")),
        DType::F16 => {
            let bits = format!("bitcast<u32>({value})");
            // To nearest even, dropping 13 bits.
            let rounded =
                format!("bitcast<f32>(({bits} + 0xfffu + (({bits} >> 13u) & 1u)) & 0xffffe000u)");
            let infinity = format!("bitcast<f32>(({bits} & 0x80000000u) | 0x7f800000u)");
            let normal = format!("select({rounded}, {infinity}, abs({value}) >= 65520.0)");
            let subnormal = format!("round({value} * 16777216.0) / 16777216.0");
            Some(format!("select({subnormal}, {normal}, abs({value}) >= 0.00006103515625)"))
        }
        DType::I8 => Some(format!("clamp({value}, -128, 127)")),
        DType::U8 => Some(format!("min({value}, 255u)")),
        _ => None,
    }
}

/// Replaces each of these words in a formula.
fn rename(formula: &str, words: &IndexMap<&str, String>) -> String {
    let is_apart = |letter: char| !letter.is_alphanumeric() && letter != '_';
    // After a point, a word is the end of a number, as in `2.f`.
    let mut follows_point = false;
    let replace = |piece: &str| {
        let (word, rest) = piece.split_at(piece.trim_end_matches(is_apart).len());
        let is_name = !std::mem::replace(&mut follows_point, rest == ".");
        [words.get(word).filter(|_| is_name).map_or(word, String::as_str), rest].concat()
    };
    formula.split_inclusive(is_apart).map(replace).collect()
}
