//! The kinds of hard data, and the numbers that each is made of.

use std::fmt;

use fastrand::Rng;

use super::chance;
use crate::kernel::DType;

/// A step of size. At 0 numbers are of the ordinary size.
pub(super) type Level = usize;

/// The last step up. There a float's square overflows, and an integer has its whole range. At the
/// one before, a float's fourth power overflows.
pub(super) const LARGEST: Level = 7;

/// The last step down. There a float's square vanishes.
pub(super) const SMALLEST: Level = 5;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Sign {
    Both,
    Negative,
    Positive,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pattern {
    /// Drawn evenly from the argument's range.
    Ordinary,
    Large(Level, Sign),
    Small(Level),
    /// Values that differ little, far from zero.
    Offset(Sign),
    /// A few simple values. The least and the greatest are rare, but come more than once in a row.
    Ties,
    /// One value in each row.
    Constant,
    /// Zeros but for a few elements, with some rows of nothing else. A term that is lost shows here
    /// however long the sum is.
    Sparse,
    Zeros,
    /// Rows that descend and ascend in turn.
    Runs(Level),
    Ascending(Level),
    /// Stretches and whole rows of minus infinity.
    Masked,
    Infinities,
    Nans,
    /// With every float scalar at zero, as when BLAS is told to ignore what its output holds.
    NansTimesZero,
}

/// The numbers of one tensor, or of one field of its structs.
#[derive(Clone, Copy)]
pub(super) struct Numbers {
    pub dtype: DType,
    /// The bounds of ordinary data.
    pub range: [f64; 2],
    /// The bounds of all data, if the argument has any.
    pub limits: Option<[f64; 2]>,
    pub len: usize,
    /// The length of the last axis.
    pub cols: usize,
    /// See [`Problem::terms`](crate::kernel::Problem::terms).
    pub terms: f64,
}

impl Pattern {
    /// Whether the terms of a sum are alike in size and come in no order. Their rounding errors
    /// then mostly cancel.
    pub(super) fn is_shuffled(self) -> bool {
        matches!(self, Self::Ordinary | Self::Large(0, _) | Self::Offset(_))
    }

    /// Whether its numbers are of another size than ordinary ones.
    pub fn is_scaled(self) -> bool {
        use Pattern::{Ascending, Large, Offset, Runs, Small};
        matches!(self, Large(1.., _) | Small(_) | Offset(_) | Runs(1..) | Ascending(1..))
    }

    /// Whether it is so far out that a reference may overflow inside, and yet give finite results.
    pub fn is_extreme(self) -> bool {
        matches!(self, Self::Large(level, _) if level + 1 >= LARGEST)
            || self == Self::Small(SMALLEST)
    }

    pub fn is_small(self) -> bool {
        matches!(self, Self::Small(_))
    }

    /// The same pattern, a step nearer to ordinary data.
    pub fn narrower(self) -> Option<Self> {
        match self {
            Self::Large(level, sign) => Some(Self::Large(level.checked_sub(1)?, sign)),
            Self::Small(level) => Some(Self::Small(level.checked_sub(1)?)),
            _ => None,
        }
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Ordinary => "ordinary values",
            Self::Large(_, Sign::Both) => "large values",
            Self::Large(0, Sign::Negative) => "only negative values",
            Self::Large(0, Sign::Positive) => "only positive values",
            Self::Large(_, Sign::Negative) => "large negative values",
            Self::Large(_, Sign::Positive) => "large positive values",
            Self::Small(_) => "small values",
            Self::Offset(_) => "a large common offset",
            Self::Ties => "ties",
            Self::Constant => "constant rows",
            Self::Sparse => "mostly zeros",
            Self::Zeros => "zeros",
            Self::Runs(_) | Self::Ascending(_) => "sorted runs",
            Self::Masked => "masks of -inf",
            Self::Infinities => "infinities",
            Self::Nans => "NaN",
            Self::NansTimesZero => "scalars of zero, and NaN",
        })
    }
}

impl Numbers {
    /// Makes the element at each index, in a pattern.
    pub fn generator(self, pattern: Pattern) -> impl Fn(usize, &mut Rng) -> f64 {
        let (bounds, Self { dtype, len, cols, .. }) = (self.bounds(pattern), self);
        let ramp = move |share: f64| self.rounded(bounds[0] + (bounds[1] - bounds[0]) * share);
        let zero = self.clamp(0.0);
        move |index, random| {
            let (row, col, drawn) = (index / cols, index % cols, within(bounds, dtype, random));
            // One element in every third row. It is at neither end, where a running maximum starts.
            let is_odd_one = || {
                row % 3 == (len / cols - 1).min(1)
                    && col == (1 + (row + cols / 2) % cols.saturating_sub(2).max(1)) % cols
            };
            let number = match pattern {
                Pattern::Large(LARGEST, _) if !dtype.is_float() && random.u8(..4) == 0 => {
                    let ends = [bounds[0], bounds[0] + 1.0, bounds[1] - 1.0, bounds[1], 0.0, -1.0];
                    ends[random.usize(..ends.len())].min(bounds[1]).max(bounds[0])
                }
                Pattern::Ties => self.tie(bounds, random),
                Pattern::Constant => ramp(chance(row as u64 + 1)),
                Pattern::Sparse => {
                    let is_empty_row = row % 3 == 1 && row + 1 < len / cols;
                    // The same places in every tensor, so that their products are not all zero.
                    let is_kept =
                        col + 1 == cols || chance(index as u64) * (cols as f64).sqrt() < 2.0;
                    if is_kept && !is_empty_row { drawn } else { zero }
                }
                Pattern::Zeros => zero,
                Pattern::Runs(_) => {
                    let share = (col as f64 + random.f64()) / cols as f64;
                    ramp(if row.is_multiple_of(2) { 1.0 - share } else { share })
                }
                Pattern::Ascending(_) => ramp((index as f64 + random.f64()) / len as f64),
                _ if self.limits.is_some() || !dtype.is_float() => drawn,
                Pattern::Masked => {
                    let masks = [col < cols / 2, col % 2 == 1, false, true];
                    if masks[row % masks.len()] { f64::NEG_INFINITY } else { drawn }
                }
                Pattern::Infinities if is_odd_one() => f64::INFINITY.copysign(drawn),
                Pattern::Nans | Pattern::NansTimesZero if is_odd_one() => f64::NAN,
                _ => drawn,
            };
            // A device may flush a subnormal number to zero, and another not.
            if number.abs() < dtype.least_normal() { zero } else { number }
        }
    }

    /// A scalar in a pattern. It is of the pattern's own size, since there is only the one.
    pub fn scalar(self, pattern: Pattern, random: &mut Rng) -> f64 {
        let [least, most] = self.bounds(pattern);
        match pattern {
            Pattern::Zeros => self.clamp(0.0),
            Pattern::Constant => self.clamp(1.0),
            Pattern::Ties => self.clamp(self.rounded(0.5)),
            // The end of a range is a special case of its own.
            Pattern::Large(4.., _) if self.limits.is_some_and(|limits| limits[1] == most) => most,
            Pattern::Large(_, Sign::Negative) => {
                self.clamp(within([least, least / 2.0], self.dtype, random))
            }
            _ => self.clamp(within([most / 2.0, most], self.dtype, random)),
        }
    }

    /// The least and the greatest number in a pattern.
    pub fn bounds(&self, pattern: Pattern) -> [f64; 2] {
        let signed = |size: f64, sign| match sign {
            Sign::Both => [-size, size],
            Sign::Negative => [-size, 0.0],
            Sign::Positive => [0.0, size],
        };
        self.fit(match pattern {
            Pattern::Large(level, sign) => signed(self.large(level), sign),
            Pattern::Runs(level @ 1..) | Pattern::Ascending(level @ 1..) => {
                signed(self.large(level), Sign::Both)
            }
            Pattern::Small(level) if self.dtype.is_float() => signed(self.small(level), Sign::Both),
            Pattern::Offset(sign) if self.dtype.is_float() => self.offset(sign),
            Pattern::Ties => [-4.0, 4.0],
            _ => self.range,
        })
    }

    pub fn clamp(&self, number: f64) -> f64 {
        let [least, most] = self.widest();
        number.min(most).max(least)
    }

    /// These pass where the square of `exp` overflows, and `exp`, and an f16, and an f32's whole
    /// numbers.
    fn large(&self, level: Level) -> f64 {
        let exponents = match self.dtype {
            DType::F16 => [0, 2, 3, 4, 6, 7, 10, 13],
            DType::F32 => [0, 4, 6, 7, 12, 22, 40, 72],
            DType::F64 => [0, 4, 6, 7, 12, 22, 300, 600],
            _ => [7, 10, 12, 14, 20, 26, 30, 32],
        };
        2f64.powi(exponents[level])
    }

    /// These pass the sizes that an epsilon has.
    fn small(&self, level: Level) -> f64 {
        let exponents = match self.dtype {
            DType::F16 => [0, -2, -4, -6, -7, -12],
            DType::F32 => [0, -4, -8, -14, -24, -80],
            _ => [0, -4, -8, -14, -24, -600],
        };
        2f64.powi(exponents[level])
    }

    /// As far from zero as a plain sum of them allows: past that it would lose their differences
    /// too, and no round could tell it from a variance in one pass.
    fn offset(&self, sign: Sign) -> [f64; 2] {
        let farthest = match self.dtype {
            DType::F16 => 32.0,
            DType::F32 => 16_384.0,
            _ => 2f64.powi(34),
        };
        let sum_allows = 0.25 / (self.terms * self.dtype.roundoff().min(DType::F32.roundoff()));
        let ratio = sum_allows.clamp(16.0, farthest);
        let centre = self.clamp(0.77 * if sign == Sign::Negative { -ratio } else { ratio });
        let spread = centre.abs() / (0.77 * ratio);
        if spread > 0.0 { [centre - spread, centre + spread] } else { self.range }
    }

    fn tie(&self, [least, most]: [f64; 2], random: &mut Rng) -> f64 {
        let rare = (6.0 / self.cols as f64).min(0.125);
        // A power of two, so that arithmetic on the values is exact.
        let step = ((most - least) / 16.0).max(f64::MIN_POSITIVE).log2().floor().exp2();
        match random.f64() {
            share if share < rare => least,
            share if share < 2.0 * rare => most,
            _ => {
                let inner = least + (most - least) * (0.25 + 0.5 * random.f64());
                self.clamp(self.rounded((inner / step).round() * step))
            }
        }
    }

    /// The part of some bounds that the limits allow. If there is none, the nearest that they do.
    fn fit(&self, [least, most]: [f64; 2]) -> [f64; 2] {
        let ([lowest, highest], width) = (self.widest(), most - least);
        let bounds = match (most <= lowest, least >= highest) {
            (true, _) => [lowest, lowest + width],
            (_, true) => [highest - width, highest],
            _ => [least, most],
        };
        bounds.map(|bound| self.clamp(bound))
    }

    fn widest(&self) -> [f64; 2] {
        let [least, most] = self.dtype.bounds();
        self.limits.map_or([least, most], |limits| [limits[0].max(least), limits[1].min(most)])
    }

    fn rounded(&self, number: f64) -> f64 {
        if self.dtype.is_float() { number } else { number.round() }
    }
}

/// A number between two bounds, which are both included.
#[inline]
pub(super) fn within([least, most]: [f64; 2], dtype: DType, random: &mut Rng) -> f64 {
    match dtype.is_float() {
        true => least + (most - least) * random.f64(),
        false => random.i64(least as i64..=(most as i64).max(least as i64)) as f64,
    }
}
