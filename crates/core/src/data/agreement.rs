//! Which of a candidate's outputs are within a fixed tolerance of the reference's.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::sync::Arc;

use super::poison;
use crate::error::Result;
use crate::host::{Bytes, HostBuffer};
use crate::kernel::dtype::{Field, Layout};
use crate::kernel::expression::Expression;
use crate::kernel::operation::Count;
use crate::kernel::{DType, Problem, TensorArg};

/// What one run wrote.
#[derive(Clone)]
pub struct Outputs {
    pub(super) problem: Problem,
    /// The written arguments, in the signature's order.
    tensors: Vec<Arc<Bytes>>,
}

/// The numbers of an output, or of one field of its structs, in the order that they are compared.
#[derive(Clone, Copy)]
pub(super) struct Column<'a> {
    pub bytes: &'a [u8],
    pub field: &'a Field,
    pub stride: usize,
}

/// Integers must be equal. A float may be off by `tolerance * max(|expected|, scale)`.
#[derive(Clone, Copy)]
pub(super) struct AgreementRule {
    pub dtype: DType,
    pub tolerance: f64,
    pub scale: f64,
    /// Whether its integers are a texture's fractions, which are rounded floats.
    pub is_normalized: bool,
}

impl Outputs {
    pub fn load(problem: &Problem, written: &[HostBuffer]) -> Result<Self> {
        let tensors = written.iter().map(HostBuffer::load).collect::<Result<_>>()?;
        Ok(Self { problem: problem.clone(), tensors })
    }

    /// Whether any output has an ordinary non-zero number. Nearly any kernel turns zeros into zeros
    /// and NaN into NaN, so agreeing on those proves nothing.
    pub fn are_informative(&self) -> bool {
        self.any_column(|_, column| column.is_informative())
    }

    /// The name of an output whose size differs from another run's. Only an external kernel's can,
    /// since it makes its own outputs.
    pub fn other_size(&self, other: &Self) -> Option<&str> {
        let mut all =
            self.problem.operation().outputs().zip(self.tensors.iter().zip(&other.tensors));
        all.find(|(_, (own, others))| own.len() != others.len()).map(|(arg, _)| arg.name.as_str())
    }

    /// Whether every element that was written is finite.
    pub fn are_finite(&self) -> bool {
        !self.any_column(|_, column| {
            (0..column.len()).any(|at| !column.value(at).is_finite() && !column.is_unwritten(at))
        })
    }

    /// Whether each output is nearly a constant multiple of another run's. That is expected if
    /// inputs that are already far from 1 are scaled further, and nothing overflows.
    pub fn are_multiples_of(&self, other: &Self) -> bool {
        /// As a logarithm. It leaves room for an f16's rounding.
        const MAX_LOG_RATIO: f64 = 0.05;

        self.other_size(other).is_none()
            && !self.any_column(|index, column| {
                let earlier = Column { bytes: &other.tensors[index], ..column };
                let pairs = (0..column.len()).map(|at| (column.value(at), earlier.value(at)));
                let moved = pairs.filter(|&pair| pair != (0.0, 0.0));
                let mut ratios = Vec::from_iter(moved.map(|(now, then)| (now / then).ln()));
                ratios.sort_unstable_by(f64::total_cmp);
                let usual = ratios.get(ratios.len() / 2).copied().unwrap_or_default();
                let near =
                    ratios.iter().filter(|ratio| (*ratio - usual).abs() < MAX_LOG_RATIO).count();
                10 * near < 9 * ratios.len()
            })
    }

    /// The bytes of an output that are compared with the reference's. With `any_order`, the rows
    /// are sorted.
    pub(super) fn compared(
        &self,
        index: usize,
        arg: &TensorArg,
        reference: &Self,
    ) -> Result<Cow<'_, [u8]>> {
        let (valid, row) = reference.valid_bytes(index, arg)?;
        Ok(match &self.tensors[index][..valid] {
            bytes if arg.compare.any_order && valid > 0 && row > 0 => {
                Cow::Owned(sorted(bytes, row, &arg.typed.layout(self.problem.frame())))
            }
            bytes => Cow::Borrowed(bytes),
        })
    }

    /// How many bytes of an output are valid, and how many are in one row.
    pub(super) fn valid_bytes(&self, index: usize, arg: &TensorArg) -> Result<(usize, usize)> {
        let (operation, all) = (self.problem.operation(), self.tensors[index].len());
        let rows = self.problem.shape(arg)?.first().copied().unwrap_or(1);
        let row = all / rows.max(1);
        let count = match &arg.compare.count {
            None => return Ok((all, row)),
            Some(Count::Formula(formula)) => formula.count(self.problem.frame(), "rows")?,
            &Some(Count::Tensor(position)) => {
                let before =
                    operation.tensors()[..position].iter().filter(|arg| arg.access.writes());
                let (bytes, counter) =
                    (&self.tensors[before.count()], &operation.tensors()[position]);
                if bytes.is_empty() {
                    rows
                } else {
                    self.problem.dtype(counter).load(bytes) as usize
                }
            }
        };
        Ok((count.min(rows) * row, row))
    }

    /// Whether `test` holds for any field of any output. It gets the output's index and the field's
    /// column.
    fn any_column(&self, test: impl Fn(usize, Column<'_>) -> bool) -> bool {
        self.problem.operation().outputs().zip(&self.tensors).enumerate().any(
            |(index, (arg, bytes))| {
                let layout = arg.typed.layout(self.problem.frame());
                let stride = layout.dtype.size();
                layout.fields.iter().any(|field| test(index, Column { bytes, field, stride }))
            },
        )
    }
}

/// The rows of `bytes`, sorted lexicographically by their numbers.
fn sorted(bytes: &[u8], row: usize, layout: &Layout) -> Vec<u8> {
    let compare = |a: &&[u8], b: &&[u8]| {
        let starts = (0..row).step_by(layout.dtype.size());
        let fields =
            starts.flat_map(|start| layout.fields.iter().map(move |f| (f.dtype, start + f.offset)));
        let mut orders = fields.map(|(dtype, at)| {
            let (a, b) = (&a[at..], &b[at..]);
            dtype
                .load(a)
                .total_cmp(&dtype.load(b))
                .then(dtype.remainder(a).cmp(&dtype.remainder(b)))
        });
        orders.find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
    };
    let mut rows = Vec::from_iter(bytes.chunks_exact(row));
    rows.sort_unstable_by(compare);
    rows.concat()
}

impl Column<'_> {
    pub fn len(&self) -> usize {
        self.bytes.len() / self.stride
    }

    #[inline]
    pub fn value(&self, index: usize) -> f64 {
        self.field.dtype.load(&self.bytes[index * self.stride + self.field.offset..])
    }

    /// See [`DType::remainder`].
    #[inline]
    pub fn remainder(&self, index: usize) -> i16 {
        self.field.dtype.remainder(&self.bytes[index * self.stride + self.field.offset..])
    }

    /// The indices in each short block whose bytes differ from another column's.
    pub fn unequal_blocks(self, other: Self) -> impl Iterator<Item = usize> {
        const BLOCK: usize = 16;

        let [own, others] = [self, other].map(|it| it.bytes.chunks(BLOCK * self.stride));
        let unequal = (0..).step_by(BLOCK).zip(own.zip(others)).filter(|(_, (a, b))| a != b);
        unequal.flat_map(move |(first, _)| first..self.len().min(first + BLOCK))
    }

    /// Whether an element still holds poison. It is never true of one-byte types, where a real
    /// value is too likely to equal the poison.
    pub fn is_unwritten(&self, index: usize) -> bool {
        let (mut pattern, size) = ([0; 8], self.field.dtype.size());
        poison(&mut pattern);
        size > 1 && self.bytes[index * self.stride + self.field.offset..][..size] == pattern[..size]
    }

    pub fn is_informative(&self) -> bool {
        // `false` is as much an answer as `true`: random floats are never equal.
        let is_answer = |value: f64| value.is_normal() || self.field.dtype == DType::Bool;
        (0..self.len()).any(|index| is_answer(self.value(index)) && !self.is_unwritten(index))
    }
}

/// Whether an output's rule surely accepts all of its elements, given only their distance from the
/// reference's. That is 0 for equal bytes, and otherwise at least the greatest
/// `|got - expected| / max(|expected|, median)`, with the median that [`typical_size`] rounds up.
pub fn accepts_distance(arg: &TensorArg, problem: &Problem, distance: f64) -> Result<bool> {
    /// Leaves room for the rounding of a distance that was computed in f32.
    const MARGIN: f64 = 1.0 - 1e-5;

    let (compare, dtype) = (&arg.compare, problem.dtype(arg));
    let tolerance = match &compare.tolerance {
        Some(formula) => formula.number(problem.frame())?,
        None => default_tolerance(dtype),
    };
    // These change the scale, or which elements are paired.
    let is_plain = compare.scale.is_none() && compare.count.is_none() && !compare.any_order;
    let is_within = (0.0..=tolerance * MARGIN).contains(&distance);
    Ok(distance == 0.0 || (dtype.is_float() && is_plain && is_within))
}

impl AgreementRule {
    pub fn new(arg: &TensorArg, problem: &Problem, wanted: Column<'_>) -> Result<Self> {
        let (compare, dtype) = (&arg.compare, wanted.field.dtype);
        let number = |formula: &Option<Expression>| {
            formula.as_ref().map(|formula| formula.number(problem.frame())).transpose()
        };
        let typical = || typical_size((0..wanted.len()).map(|index| wanted.value(index)));
        let scale = number(&compare.scale)?.unwrap_or_else(typical);
        Ok(Self {
            dtype,
            tolerance: number(&compare.tolerance)?.unwrap_or(default_tolerance(dtype)),
            scale: scale.max(number(&compare.min_scale)?.unwrap_or(0.0)),
            is_normalized: arg.format.is_some_and(|format| format.is_normalized()),
        })
    }

    /// The rule for a kernel that may compute floats in this type.
    pub fn relaxed_to(self, precision: Option<DType>) -> Self {
        match precision {
            Some(dtype) if self.dtype.is_float() && self.tolerance > 0.0 => {
                Self { tolerance: self.tolerance.max(default_tolerance(dtype)), ..self }
            }
            _ => self,
        }
    }

    /// The magnitude that the tolerance is relative to.
    pub fn size(&self, wanted: f64) -> f64 {
        wanted.abs().max(self.scale)
    }

    #[inline]
    pub fn accepts(&self, got: Column<'_>, wanted: Column<'_>, index: usize) -> bool {
        let (a, b) = (got.value(index), wanted.value(index));
        // A device may flush tiny values to zero.
        let allowed = || (self.tolerance * self.size(b)).max(self.dtype.min_normal());
        (a == b && got.remainder(index) == wanted.remainder(index))
            || (self.dtype.is_float() && b.is_finite() && (a - b).abs() <= allowed())
            || (self.is_normalized && (a - b).abs() <= (self.tolerance * f64::from(u8::MAX)).ceil())
            || (a.is_nan() && b.is_nan() && got.is_unwritten(index) <= wanted.is_unwritten(index))
    }

    /// The factor on the allowance for rounding. A tolerance below the default shrinks it in
    /// proportion.
    pub fn leniency(&self) -> f64 {
        (self.tolerance / default_tolerance(self.dtype)).min(1.0)
    }
}

fn default_tolerance(dtype: DType) -> f64 {
    match dtype {
        DType::F16 => 1e-2,
        // A little over two units in the last place.
        DType::BF16 => 2e-2,
        DType::F32 => 1e-4,
        DType::F64 => 1e-10,
        // Integers must be equal whatever this is. It is not 0, because `leniency` divides by it.
        DType::I8 | DType::U8 | DType::I32 | DType::U32 | DType::I64 => 1e-10,
        DType::Bool | DType::Struct(_) => 1e-10,
    }
}

/// The median magnitude of the finite, non-zero numbers, to within a factor of two. With a mean, a
/// few huge values, such as a mask's, would hide any error in the rest.
pub(super) fn typical_size(numbers: impl Iterator<Item = f64>) -> f64 {
    let mut by_exponent = [0usize; 2048];
    numbers.for_each(|number| by_exponent[(number.to_bits() >> 52) as usize % 2048] += 1);
    let normal = &by_exponent[1..2047];
    let mut to_skip = normal.iter().sum::<usize>() / 2;
    for (index, &count) in normal.iter().enumerate() {
        if to_skip < count {
            return 2f64.powi((index as i32 - 1021).min(1023));
        }
        to_skip -= count;
    }
    0.0
}
