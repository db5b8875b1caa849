//! Whether rounding explains the elements that are outside the tolerance.
//!
//! Only the reference is probed, so a candidate cannot excuse itself by being noisy.
//! [`allowance`] has the rule.

mod allowance;
#[cfg(test)]
mod tests;

use super::agreement::{Column, Rule};
use super::probe::{Amplitudes, Probe, STEPS};
use super::{Outputs, Pattern, Seeded};
use crate::error::Result;
use crate::kernel::dtype::Field;
use crate::kernel::{Problem, TensorArg};
use allowance::{Conditions, Element, Excuse, Typical};

/// Of one column, this many of the elements that differ most are followed, and this many others to
/// tell what is typical.
const MAX_FOLLOWED: usize = 1 << 18;
const SAMPLED: usize = 1024;

/// Jitters in the first probes, which are enough for most right kernels, and in all.
const FIRST_JITTERS: u64 = 2;
const JITTERS: u64 = 8;

/// Where two results differ by more than their tolerance.
pub(crate) struct Discrepancy {
    wanted: Outputs,
    conditions: Conditions,
    columns: Vec<Disputed>,
    /// Whether a column that is within its tolerance tells something.
    has_other_evidence: bool,
}

pub(crate) enum Ruling {
    /// Rounding explains it all. The reference is `rough` if its own rounding is needed for that.
    Rounding {
        rough: bool,
    },
    /// Rounding could explain nearly anything here, so the round shows nothing.
    Vague,
    Wrong(Mismatch),
}

/// The first element that nothing excuses.
pub(crate) struct Mismatch {
    pub text: String,
    /// How far through its output it is, from 0 to 1.
    pub place: f64,
    pub is_unwritten: bool,
}

/// A column with elements outside its tolerance.
struct Disputed {
    /// Its output's index among the outputs.
    output: usize,
    field: Field,
    stride: usize,
    len: usize,
    rule: Rule,
    /// How many of `differing` may be left unexplained.
    outliers: usize,
    differing: Vec<Element>,
    sample: Vec<Element>,
    is_repeatable: bool,
}

impl Discrepancy {
    /// Compares the results of a round on `data`, which has a `pattern` unless it is a job's.
    pub fn find(
        got: &Outputs,
        wanted: &Outputs,
        data: &Seeded,
        pattern: Option<Pattern>,
    ) -> Result<Option<Self>> {
        let (problem, mut columns, mut has_other_evidence) = (&wanted.problem, Vec::new(), false);
        let mut outputs = Vec::from_iter(problem.operation().outputs().enumerate());
        // A count that differs explains more than the rows that it counts.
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
                match Disputed::find(index, arg, problem, got, wanted)? {
                    Some(column) => columns.push(column),
                    None => has_other_evidence = has_other_evidence || wanted.is_telling(),
                }
            }
        }
        if columns.is_empty() {
            return Ok(None);
        }
        let conditions = Conditions::new(problem, data, pattern)?;
        Ok(Some(Self { wanted: wanted.clone(), conditions, columns, has_other_evidence }))
    }

    /// The probes that might explain it, in groups. A ruling may follow each group.
    pub fn probes(&self) -> Vec<Vec<Probe>> {
        let jitters = |draws: std::ops::Range<u64>| draws.map(Probe::Jitter);
        let scales = |wide| {
            let side = move |up| (0..STEPS.len()).map(move |step| Probe::Scale { wide, up, step });
            side(true).chain(side(false)).collect()
        };
        let is_rounded =
            |column: &Disputed| column.rule.dtype.is_float() && column.rule.tolerance > 0.0;
        if self.columns.iter().flat_map(|column| &column.differing).any(|each| each.is_unwritten) {
            Vec::new()
        } else if self.columns.iter().any(is_rounded) {
            vec![
                jitters(0..FIRST_JITTERS).chain([Probe::Reach]).collect(),
                jitters(FIRST_JITTERS..JITTERS).chain([Probe::Repeat]).collect(),
                scales(false),
                scales(true),
            ]
        } else {
            let count = if self.conditions.may_tip_integers() { JITTERS } else { 0 };
            vec![jitters(0..count).chain([Probe::Repeat]).collect()]
        }
    }

    /// The round's data, changed for a probe.
    pub fn probed(&self, data: &Seeded, probe: Probe) -> Result<Seeded> {
        data.probed(&self.wanted.problem, probe, self.conditions.amplitudes)
    }

    /// Takes in what the reference gave for a probe.
    pub fn observe(&mut self, probe: Probe, outputs: &Outputs) -> Result<()> {
        let args = Vec::from_iter(self.wanted.problem.operation().outputs());
        for column in &mut self.columns {
            let (index, arg) = (column.output, args[column.output]);
            // Another count of rows has nothing to be held against.
            if outputs.valid_bytes(index, arg)? == self.wanted.valid_bytes(index, arg)? {
                column.observe(
                    probe,
                    &outputs.compared(index, arg, &self.wanted)?,
                    self.conditions.amplitudes,
                );
            }
        }
        Ok(())
    }

    /// What the probes so far make of it.
    pub fn ruling(&self) -> Ruling {
        let (mut rough, mut tells, mut mismatches) = (false, self.has_other_evidence, Vec::new());
        for column in &self.columns {
            let typical = Typical::of(&column.sample);
            let excuse = |element: &Element| {
                self.conditions.excuse(element, column.rule, &typical, column.is_repeatable)
            };
            let (mut unexplained, mut first) = (0, None);
            for element in &column.differing {
                match excuse(element) {
                    Some(excuse) => rough |= excuse == Excuse::RoughReference,
                    None if element.is_unwritten || unexplained == column.outliers => {
                        first = Some(element);
                        break;
                    }
                    None => unexplained += 1,
                }
            }
            mismatches.extend(first.map(|element| (column, element)));
            let is_sharp =
                |element: &&Element| self.conditions.is_sharp(element, column.rule, &typical);
            let sharp = column.sample.iter().filter(is_sharp).count();
            tells |= column.is_repeatable && 2 * sharp >= column.sample.len();
        }
        let output = mismatches.first().map(|(column, _)| column.output);
        mismatches.retain(|(column, _)| Some(column.output) == output);
        match mismatches.into_iter().min_by_key(|(_, element)| element.index) {
            Some((column, element)) => Ruling::Wrong(self.describe(column, element)),
            None if tells => Ruling::Rounding { rough },
            None => Ruling::Vague,
        }
    }

    fn describe(&self, column: &Disputed, element: &Element) -> Mismatch {
        let arg = self.wanted.problem.operation().outputs().nth(column.output);
        let (name, any_order) = arg.map_or(("", false), |arg| (&*arg.name, arg.compare.any_order));
        let show = |value, is_unwritten| match is_unwritten {
            true => "unwritten".into(),
            false => column.rule.dtype.show(value),
        };
        let text = format!(
            "{}`{name}`[{}]{} is {} where the reference's is {}",
            if any_order { "in sorted order, " } else { "" },
            element.index,
            column.field.path,
            show(element.got, element.is_unwritten),
            show(element.wanted, element.is_unwanted),
        );
        let place = element.index as f64 / column.len as f64;
        Mismatch { text, place, is_unwritten: element.is_unwritten }
    }
}

impl Disputed {
    fn find(
        output: usize,
        arg: &TensorArg,
        problem: &Problem,
        got: Column<'_>,
        wanted: Column<'_>,
    ) -> Result<Option<Self>> {
        if got.bytes == wanted.bytes {
            return Ok(None);
        }
        let (rule, len) = (Rule::new(arg, problem, wanted)?, wanted.len());
        let mut differing = Vec::from_iter((0..len).filter(|&at| !rule.admits(got, wanted, at)));
        let outliers = (arg.compare.outliers * len as f64) as usize;
        if differing.len() <= outliers && !differing.iter().any(|&at| got.is_unwritten(at)) {
            return Ok(None);
        }
        let followed = MAX_FOLLOWED + outliers;
        if differing.len() > followed {
            // NaN sorts above every number, and so comes first.
            let error = |at: usize| {
                ((got.value(at) - wanted.value(at)) / rule.size(wanted.value(at))).abs()
            };
            differing.select_nth_unstable_by(followed, |&a, &b| error(b).total_cmp(&error(a)));
            differing.truncate(followed);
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
            is_unwritten: got.is_unwritten(index),
            is_unwanted: wanted.is_unwritten(index),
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
            let is_same = value == element.wanted || (value.is_nan() && element.wanted.is_nan());
            self.is_repeatable &= probe != Probe::Repeat || is_same || is_rounded;
            element.observe(probe, value, self.rule.dtype, amplitudes);
        }
    }
}
