//! Decides whether rounding explains the elements that are outside the tolerance.
//!
//! Only the reference is probed, so a noisy candidate gains no extra allowance. [`allowance`] has
//! the rule for one element.

mod allowance;
#[cfg(test)]
mod tests;

use super::agreement::{AgreementRule, Column};
use super::probe::{Amplitudes, Probe, RUNGS, STEPS};
use super::{JobData, Outputs, Pattern};
use crate::error::Result;
use crate::kernel::dtype::Field;
use crate::kernel::{DType, Problem, TensorArg};
use allowance::{ColumnStats, Element, Explanation, InputStats};

/// In each column, probes track this many of the elements that differ most, and a sample of this
/// many elements for the column's medians.
const MAX_TRACKED: usize = 1 << 18;
const SAMPLED: usize = 1024;

/// The jitters in the first group of probes, which is enough for most correct kernels, and in all
/// groups.
const FIRST_JITTERS: u64 = 2;
const JITTERS: u64 = 8;

/// Where two results differ by more than their tolerance.
pub struct Discrepancy {
    wanted: Outputs,
    input_stats: InputStats,
    columns: Vec<DifferingColumn>,
    /// Whether some column is within its tolerance, and has values on which agreement means
    /// something.
    has_informative_column: bool,
}

pub enum RoundingVerdict {
    /// Rounding explains every difference. `rough` means that some difference is explained only by
    /// the reference's own imprecision.
    Rounding {
        rough: bool,
    },
    /// Rounding could explain nearly anything here, so the round shows nothing.
    Indeterminate,
    Wrong(Mismatch),
}

/// The first element whose difference is not explained.
pub struct Mismatch {
    pub text: String,
    /// How far through its output it is, from 0 to 1.
    pub place: f64,
    pub is_unwritten: bool,
}

/// A column with elements outside its tolerance.
struct DifferingColumn {
    /// Its output's index among the outputs.
    output: usize,
    field: Field,
    stride: usize,
    len: usize,
    rule: AgreementRule,
    /// How many of `differing` may be left unexplained.
    outliers: usize,
    differing: Vec<Element>,
    sample: Vec<Element>,
    is_repeatable: bool,
}

impl Discrepancy {
    /// Compares the results of a round on `data`. `pattern` is `None` if the data came from a real
    /// job. `reduced_precision` is that of the kernel which gave `got`.
    pub fn find(
        got: &Outputs,
        wanted: &Outputs,
        data: &JobData,
        pattern: Option<Pattern>,
        reduced_precision: Option<DType>,
    ) -> Result<Option<Self>> {
        let (problem, mut columns, mut has_informative_column) =
            (&wanted.problem, Vec::new(), false);
        let mut outputs = Vec::from_iter(problem.operation().outputs().enumerate());
        // Outputs that have a `count` go last. If the count itself is wrong, that is the clearer
        // error.
        outputs.sort_by_key(|(_, arg)| arg.compare.count.is_some());
        for (index, arg) in outputs {
            let layout = arg.typed.layout(problem.frame());
            let both = [got.compared(index, arg, wanted)?, wanted.compared(index, arg, wanted)?];
            for field in &layout.fields {
                let [got, wanted] = both.each_ref().map(|bytes| Column {
                    bytes,
                    field,
                    stride: layout.dtype.size(),
                });
                match DifferingColumn::find(index, arg, problem, got, wanted, reduced_precision)? {
                    Some(column) => columns.push(column),
                    None => {
                        has_informative_column = has_informative_column || wanted.is_informative()
                    }
                }
            }
        }
        if columns.is_empty() {
            return Ok(None);
        }
        let input_stats = InputStats::new(problem, data, pattern)?;
        Ok(Some(Self { wanted: wanted.clone(), input_stats, columns, has_informative_column }))
    }

    /// The probes that might explain it, in groups. A caller may ask for the verdict after each
    /// group.
    pub fn probes(&self) -> Vec<Vec<Probe>> {
        let jitters =
            |draws: std::ops::Range<u64>| draws.map(|draw| Probe::Jitter { draw, mirrored: false });
        let flips = if self.input_stats.may_flip_ties() { JITTERS } else { 0 };
        let scales = |wide| {
            let side = move |up| (0..STEPS.len()).map(move |step| Probe::Scale { wide, up, step });
            side(true).chain(side(false))
        };
        let ladder = |up| (0..RUNGS).map(move |rung| Probe::Ladder { up, rung });
        let is_rounded =
            |column: &DifferingColumn| column.rule.dtype.is_float() && column.rule.tolerance > 0.0;
        if self.columns.iter().flat_map(|column| &column.differing).any(|each| each.is_unwritten) {
            Vec::new()
        } else if self.columns.iter().any(is_rounded) {
            vec![
                jitters(0..FIRST_JITTERS).chain([Probe::Reach]).collect(),
                jitters(FIRST_JITTERS..JITTERS).chain([Probe::Repeat]).collect(),
                scales(false).collect(),
                ladder(true).chain(ladder(false)).chain(scales(true)).collect(),
                (0..flips).map(|draw| Probe::Jitter { draw, mirrored: true }).collect(),
            ]
        } else {
            vec![jitters(0..flips).chain([Probe::Repeat]).collect()]
        }
    }

    /// The round's data, changed for a probe.
    pub fn probed(&self, data: &JobData, probe: Probe) -> Result<JobData> {
        data.probed(&self.wanted.problem, probe, self.input_stats.amplitudes)
    }

    /// Records the reference's outputs for a probe.
    pub fn observe(&mut self, probe: Probe, outputs: &Outputs) -> Result<()> {
        let args = Vec::from_iter(self.wanted.problem.operation().outputs());
        for column in &mut self.columns {
            let (index, arg) = (column.output, args[column.output]);
            // If the probe changed the number of valid rows, the outputs cannot be compared.
            if outputs.valid_bytes(index, arg)? == self.wanted.valid_bytes(index, arg)? {
                column.observe(
                    probe,
                    &outputs.compared(index, arg, &self.wanted)?,
                    self.input_stats.amplitudes,
                );
            }
        }
        Ok(())
    }

    /// The verdict, given the probes that have been observed so far.
    pub fn rounding_verdict(&self) -> RoundingVerdict {
        let (mut rough, mut is_informative, mut mismatches) =
            (false, self.has_informative_column, Vec::new());
        for column in &self.columns {
            let typical = ColumnStats::of(&column.sample);
            let explain = |element: &Element| {
                self.input_stats.explain(element, column.rule, &typical, column.is_repeatable)
            };
            let (mut unexplained, mut first) = (0, None);
            for element in &column.differing {
                match explain(element) {
                    Some(explanation) => rough |= explanation == Explanation::RoughReference,
                    None if element.is_unwritten || unexplained == column.outliers => {
                        first = Some(element);
                        break;
                    }
                    None => unexplained += 1,
                }
            }
            mismatches.extend(first.map(|element| (column, element)));
            let is_conclusive =
                |element: &&Element| self.input_stats.is_conclusive(element, column.rule, &typical);
            let conclusive = column.sample.iter().filter(is_conclusive).count();
            is_informative |= column.is_repeatable && 2 * conclusive >= column.sample.len();
        }
        let output = mismatches.first().map(|(column, _)| column.output);
        mismatches.retain(|(column, _)| Some(column.output) == output);
        match mismatches.into_iter().min_by_key(|(_, element)| element.index) {
            Some((column, element)) => RoundingVerdict::Wrong(self.describe(column, element)),
            None if is_informative => RoundingVerdict::Rounding { rough },
            None => RoundingVerdict::Indeterminate,
        }
    }

    fn describe(&self, column: &DifferingColumn, element: &Element) -> Mismatch {
        let arg = self.wanted.problem.operation().outputs().nth(column.output);
        let (name, any_order) = arg.map_or(("", false), |arg| (&*arg.name, arg.compare.any_order));
        let show = |value, remainder, is_unwritten| {
            if is_unwritten {
                "unwritten".into()
            } else {
                column.rule.dtype.show_exact(value, remainder)
            }
        };
        let text = format!(
            "{}`{name}`[{}]{} is {} where the reference's is {}",
            if any_order { "in sorted order, " } else { "" },
            element.index,
            column.field.path,
            show(element.got, element.remainders[0], element.is_unwritten),
            show(element.wanted, element.remainders[1], element.is_unwritten_by_reference),
        );
        let place = element.index as f64 / column.len as f64;
        Mismatch { text, place, is_unwritten: element.is_unwritten }
    }
}

impl DifferingColumn {
    fn find(
        output: usize,
        arg: &TensorArg,
        problem: &Problem,
        got: Column<'_>,
        wanted: Column<'_>,
        reduced_precision: Option<DType>,
    ) -> Result<Option<Self>> {
        if got.bytes == wanted.bytes {
            return Ok(None);
        }
        let rule_for = |wanted| {
            AgreementRule::new(arg, problem, wanted).map(|it| it.relaxed_to(reduced_precision))
        };
        // A typical size only widens the tolerance, and takes a whole pass to find.
        let strict = rule_for(Column { bytes: &[], ..wanted })?;
        let is_refused = |&at: &usize| !strict.accepts(got, wanted, at);
        let mut differing = Vec::from_iter(got.unequal_blocks(wanted).filter(is_refused));
        if differing.is_empty() {
            return Ok(None);
        }
        let (rule, len) = (rule_for(wanted)?, wanted.len());
        differing.retain(|&at| !rule.accepts(got, wanted, at));
        let outliers = (arg.compare.outliers * len as f64) as usize;
        if differing.len() <= outliers && !differing.iter().any(|&at| got.is_unwritten(at)) {
            return Ok(None);
        }
        let tracked = MAX_TRACKED + outliers;
        if differing.len() > tracked {
            // NaN sorts above every number, and so comes first.
            let error = |at: usize| {
                ((got.value(at) - wanted.value(at)) / rule.size(wanted.value(at))).abs()
            };
            differing.select_nth_unstable_by(tracked, |&a, &b| error(b).total_cmp(&error(a)));
            differing.truncate(tracked);
            differing.sort_unstable();
        }

        let shape = problem.shape(arg)?;
        let cols = if shape.len() > 1 { shape[shape.len() - 1].max(1) } else { 1 };
        let has_nan = |row: usize| {
            (row * cols..len.min((row + 1) * cols)).any(|at| wanted.value(at).is_nan())
        };
        let nan_rows = Vec::from_iter((0..len.div_ceil(cols)).map(has_nan));
        let element = |index: usize| Element {
            index,
            got: got.value(index),
            wanted: wanted.value(index),
            remainders: [got.remainder(index), wanted.remainder(index)],
            is_unwritten: got.is_unwritten(index),
            is_unwritten_by_reference: wanted.is_unwritten(index),
            is_beside_nan: nan_rows[index / cols],
            ..Element::default()
        };
        Ok(Some(Self {
            output,
            field: wanted.field.clone(),
            stride: wanted.stride,
            len,
            rule,
            outliers,
            differing: differing.into_iter().map(element).collect(),
            // An odd stride meets every column of rows whose length is a power of two.
            sample: (0..len).step_by((len / SAMPLED) | 1).map(element).collect(),
            is_repeatable: true,
        }))
    }

    fn observe(&mut self, probe: Probe, bytes: &[u8], amplitudes: Amplitudes) {
        let column = Column { bytes, field: &self.field, stride: self.stride };
        for element in self.differing.iter_mut().chain(&mut self.sample) {
            let value = column.value(element.index);
            let is_rounded = self.rule.dtype.is_float() && self.rule.tolerance > 0.0;
            let exact = (value, column.remainder(element.index));
            let is_same = exact == (element.wanted, element.remainders[1])
                || (value.is_nan() && element.wanted.is_nan());
            self.is_repeatable &= probe != Probe::Repeat || is_same || is_rounded;
            element.observe(probe, value, self.rule.dtype, amplitudes);
        }
    }
}
