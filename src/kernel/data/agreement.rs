//! Whether a candidate's outputs agree with the reference's.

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
pub(crate) struct Outputs {
    problem: Problem,
    /// The written arguments, in the signature's order.
    tensors: Vec<Arc<Bytes>>,
}

impl Outputs {
    pub fn load(problem: &Problem, written: &[HostBuffer]) -> Result<Self> {
        let tensors = written.iter().map(HostBuffer::load).collect::<Result<_>>()?;
        Ok(Self { problem: problem.clone(), tensors })
    }

    /// Where these first disagree with the reference's, if they do.
    pub fn difference(&self, reference: &Self) -> Result<Option<String>> {
        let mut outputs = Vec::from_iter(self.problem.operation().outputs().enumerate());
        // A count that differs explains more than the rows that it counts.
        outputs.sort_by_key(|(_, arg)| arg.compare.count.is_some());
        for (index, arg) in outputs {
            let (frame, compare) = (self.problem.frame(), &arg.compare);
            let number = |formula: &Option<Expression>| {
                formula.as_ref().map(|f| f.number(frame)).transpose()
            };
            let rule = Rule {
                layout: &arg.typed.layout(frame),
                tolerance: number(&compare.tolerance)?,
                scale: number(&compare.scale)?,
                min_scale: number(&compare.min_scale)?.unwrap_or(0.0),
                outliers: compare.outliers,
            };
            let (valid, row) = reference.valid_bytes(index, arg)?;
            let [got, wanted] = [self, reference].map(|run| match &run.tensors[index][..valid] {
                bytes if compare.any_order && valid > 0 => {
                    Cow::Owned(sorted(bytes, row, rule.layout))
                }
                bytes => Cow::Borrowed(bytes),
            });
            if let Some(difference) = rule.first_difference(&got, &wanted) {
                let order = if compare.any_order { "in sorted order, " } else { "" };
                return Ok(Some(format!("{order}`{}`{difference}", arg.name)));
            }
        }
        Ok(None)
    }

    /// Nearly any kernel turns zeros into zeros and NaN into NaN, so agreeing on those proves
    /// nothing.
    pub fn are_telling(&self) -> bool {
        self.problem.operation().outputs().zip(&self.tensors).any(|(arg, bytes)| {
            let layout = arg.typed.layout(self.problem.frame());
            let tells = |element: &[u8], field: &Field| {
                let bytes = &element[field.offset..];
                field.dtype.load(bytes).is_normal() && !is_poison(field.dtype, bytes)
            };
            let mut elements = bytes.chunks_exact(layout.dtype.size());
            elements.any(|element| layout.fields.iter().any(|field| tells(element, field)))
        })
    }

    /// The bytes of an output that mean anything, and the bytes in one of its rows.
    fn valid_bytes(&self, index: usize, arg: &TensorArg) -> Result<(usize, usize)> {
        let (operation, all) = (self.problem.operation(), self.tensors[index].len());
        let rows = self.problem.shape(arg)?.first().copied().unwrap_or(1);
        let count = match &arg.compare.count {
            None => rows,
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
        let row = all / rows.max(1);
        Ok((count.min(rows) * row, row))
    }
}

/// The rows of `bytes`, by their first number, then by their second, and so on.
fn sorted(bytes: &[u8], row: usize, layout: &Layout) -> Vec<u8> {
    let compare = |a: &&[u8], b: &&[u8]| {
        let starts = (0..row).step_by(layout.dtype.size());
        let fields =
            starts.flat_map(|start| layout.fields.iter().map(move |f| (f.dtype, start + f.offset)));
        let mut orders =
            fields.map(|(dtype, at)| dtype.load(&a[at..]).total_cmp(&dtype.load(&b[at..])));
        orders.find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
    };
    let mut rows = Vec::from_iter(bytes.chunks_exact(row));
    rows.sort_unstable_by(compare);
    rows.concat()
}

/// Integers must be equal. A float may be off by the tolerance, times the larger of its own size
/// and the scale.
struct Rule<'a> {
    layout: &'a Layout,
    tolerance: Option<f64>,
    scale: Option<f64>,
    min_scale: f64,
    /// The share of elements that may disagree, in each field.
    outliers: f64,
}

impl Rule<'_> {
    fn first_difference(&self, got: &[u8], wanted: &[u8]) -> Option<String> {
        if got == wanted {
            return None;
        }
        let differences =
            self.layout.fields.iter().filter_map(|field| self.in_field(field, got, wanted));
        differences.min_by_key(|&(index, _)| index).map(|(_, message)| message)
    }

    fn in_field(&self, field: &Field, got: &[u8], wanted: &[u8]) -> Option<(usize, String)> {
        let (dtype, stride) = (field.dtype, self.layout.dtype.size());
        let [got, wanted] = [got, wanted].map(|bytes| {
            bytes.chunks_exact(stride).map(|element| &element[field.offset..][..dtype.size()])
        });
        // Room for a long sum in another order, and for a device that flushes tiny values to zero.
        let (usual_tolerance, tiny) = match dtype {
            DType::F16 => (1e-2, half::f16::MIN_POSITIVE.into()),
            DType::F32 => (1e-4, f32::MIN_POSITIVE.into()),
            _ => (1e-10, f64::MIN_POSITIVE),
        };
        let tolerance = self.tolerance.unwrap_or(usual_tolerance);
        let scale = self
            .scale
            .unwrap_or_else(|| typical_size(wanted.clone().map(|bytes| dtype.load(bytes))))
            .max(self.min_scale);
        let agree = |got: &[u8], wanted: &[u8]| {
            let (a, b) = (dtype.load(got), dtype.load(wanted));
            let near = b.is_finite() && (a - b).abs() <= (tolerance * b.abs().max(scale)).max(tiny);
            match dtype.is_float() {
                true => {
                    near || a == b
                        || (a.is_nan()
                            && b.is_nan()
                            && is_poison(dtype, got) <= is_poison(dtype, wanted))
                }
                false => a == b,
            }
        };

        let mut excused = (self.outliers * got.len() as f64) as usize;
        let mut wrong =
            got.zip(wanted).enumerate().filter(|(_, (got, wanted))| !agree(got, wanted));
        let (index, (got, wanted)) = wrong.find(|(_, (got, _))| {
            is_poison(dtype, got) || excused.checked_sub(1).map(|left| excused = left).is_none()
        })?;
        let show = |bytes: &[u8]| match dtype {
            _ if is_poison(dtype, bytes) => "unwritten".into(),
            DType::F16 | DType::F32 => format!("{:?}", dtype.load(bytes) as f32),
            DType::F64 => format!("{:?}", dtype.load(bytes)),
            _ => dtype.load(bytes).to_string(),
        };
        let (path, got, wanted) = (&field.path, show(got), show(wanted));
        Some((index, format!("[{index}]{path} is {got} where the reference's is {wanted}")))
    }
}

/// A single byte of poison is too likely a value to be called unwritten.
fn is_poison(dtype: DType, bytes: &[u8]) -> bool {
    let mut pattern = [0; 8];
    poison(&mut pattern);
    dtype.size() > 1 && bytes[..dtype.size()] == pattern[..dtype.size()]
}

/// The median size of the finite, non-zero numbers, to within a factor of two. A mean would let a
/// few huge values, such as a mask's, excuse any error in the rest.
fn typical_size(numbers: impl Iterator<Item = f64>) -> f64 {
    let mut by_exponent = [0usize; 2048];
    numbers.for_each(|number| by_exponent[(number.to_bits() >> 52) as usize % 2048] += 1);
    let normal = &by_exponent[1..2047];
    let mut to_skip = normal.iter().sum::<usize>() / 2;
    let median = normal
        .iter()
        .position(|&count| to_skip.checked_sub(count).map(|left| to_skip = left).is_none());
    median.map_or(0.0, |index| 2f64.powi((index as i32 - 1021).min(1023)))
}

#[cfg(test)]
mod tests {
    use super::super::POISON;
    use super::*;

    fn difference<T: bytemuck::Pod>(got: &[T], wanted: &[T]) -> Option<String> {
        let rule = Rule {
            layout: &DType::of::<T>().into(),
            tolerance: None,
            scale: None,
            min_scale: 0.0,
            outliers: 0.0,
        };
        rule.first_difference(bytemuck::cast_slice(got), bytemuck::cast_slice(wanted))
    }

    #[test]
    fn a_value_near_zero_is_judged_by_the_typical_size() {
        assert_eq!(difference(&[100.001f32, -100.0, 0.002], &[100.0, -100.0, -0.001]), None);
        assert_eq!(
            difference(&[100.0f32, -100.0, 0.5], &[100.0, -100.0, 0.25]).unwrap(),
            "[2] is 0.5 where the reference's is 0.25"
        );
    }

    #[test]
    fn a_few_huge_values_excuse_no_error_in_the_rest() {
        assert!(difference(&[1e30f32, 1.0, 2.5, 3.0], &[1e30, 1.0, 2.0, 3.0]).is_some());
    }

    #[test]
    fn nan_and_infinity_agree_with_themselves_alone() {
        let (nan, infinity) = (f32::NAN, f32::INFINITY);
        assert_eq!(difference(&[-nan, infinity, 1.0], &[nan, infinity, 1.0]), None);
        for (got, wanted) in
            [(nan, 1.0), (1.0, nan), (-infinity, infinity), (1.0, infinity), (infinity, 1.0)]
        {
            assert!(difference(&[got], &[wanted]).is_some(), "{got} for {wanted}");
        }
    }

    #[test]
    fn an_unwritten_element_is_no_nan() {
        let message = difference(&[f32::from_bits(POISON)], &[f32::NAN]).unwrap();
        assert_eq!(message, "[0] is unwritten where the reference's is NaN");
    }

    #[test]
    fn each_type_has_its_own_tolerance_and_integers_have_none() {
        assert_eq!(difference(&[half::f16::from_f32(1.004)], &[half::f16::ONE]), None);
        assert!(difference(&[1.004f32], &[1.0]).is_some());
        assert!(difference(&[1.000_001f64], &[1.0]).is_some());
        assert!(difference(&[1_000_000_001u32], &[1_000_000_000]).is_some());
    }

    #[test]
    fn a_share_of_outliers_is_excused_but_no_unwritten_element() {
        let rule = Rule {
            layout: &DType::F32.into(),
            tolerance: None,
            scale: None,
            min_scale: 0.0,
            outliers: 0.25,
        };
        let agrees = |got: [f32; 4]| {
            rule.first_difference(bytemuck::cast_slice(&got), bytemuck::cast_slice(&[1.0f32; 4]))
                .is_none()
        };
        assert!(agrees([1.0, 9.0, 1.0, 1.0]));
        assert!(!agrees([1.0, 9.0, 1.0, 9.0]));
        assert!(!agrees([1.0, f32::from_bits(POISON), 1.0, 1.0]));
    }
}
