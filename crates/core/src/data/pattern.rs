//! The kinds of hard data, and the numbers that each is made of.

use std::fmt;

use fastrand::Rng;

use super::hash_to_unit;
use crate::kernel::{DType, Value};

/// How far a pattern's magnitude is from ordinary data, in steps. Level 0 is the ordinary
/// magnitude.
pub(super) type Level = usize;

/// The last level of large values. Here a float's square overflows, and an integer spans its whole
/// range. One level below, a float's fourth power overflows.
pub(super) const LARGEST: Level = 7;

/// The level of an outlier. Beside it, a float keeps only a few bits of a value of order 1.
const OUTLIER: Level = 5;

/// The last level of small values. Here a float's square underflows to zero.
pub(super) const SMALLEST: Level = 5;

/// The common offset of 64-bit integers. An f64 cannot tell its neighbours apart, and their low
/// words straddle a carry.
const WHOLE_OFFSET: i64 = 0x4d2f_19a7_0000_0000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Sign {
    Both,
    Negative,
    Positive,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pattern {
    /// Drawn evenly from the argument's range.
    Ordinary,
    Large(Level, Sign),
    Small(Level),
    /// Values that differ little, far from zero.
    Offset(Sign),
    /// Values of order 1, and a few huge ones. A sum that slides past one has lost the others.
    Outliers,
    /// A few round values, often repeated. The minimum and the maximum are rare, but still occur
    /// several times in each row.
    Ties,
    /// One value in each row.
    Constant,
    /// Mostly zeros, with some rows of only zeros. A dropped term shows here, however long the sum
    /// is.
    Sparse,
    Zeros,
    /// Rows that descend and ascend in turn.
    Runs(Level),
    Ascending(Level),
    /// Stretches and whole rows of infinity, with this sign.
    Masked(Sign),
    Infinities,
    Nans,
    /// NaN, with every float scalar at zero. BLAS uses `beta = 0` to ignore what the output holds.
    NansTimesZero,
}

/// What is needed to generate the numbers of one tensor, or of one field of its structs.
#[derive(Clone, Copy)]
pub(super) struct NumberSpec {
    pub dtype: DType,
    /// The bounds of ordinary data.
    pub range: [f64; 2],
    /// The bounds of all data, if the argument has any.
    pub limits: Option<[f64; 2]>,
    /// The same bounds for an i64, which an f64 may have rounded.
    pub whole_limits: [i64; 2],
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

    /// Whether its magnitude differs from that of ordinary data.
    pub fn is_scaled(self) -> bool {
        use Pattern::{Ascending, Large, Offset, Outliers, Runs, Small};
        matches!(self, Large(1.., _) | Small(_) | Offset(_) | Outliers | Runs(1..) | Ascending(1..))
    }

    /// Whether it is so large or small that a reference may overflow or underflow internally, and
    /// still give finite results.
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
            Self::Outliers => "outliers",
            Self::Ties => "ties",
            Self::Constant => "constant rows",
            Self::Sparse => "mostly zeros",
            Self::Zeros => "zeros",
            Self::Runs(_) | Self::Ascending(_) => "sorted runs",
            Self::Masked(Sign::Negative) => "masks of -inf",
            Self::Masked(_) => "masks of inf",
            Self::Infinities => "infinities",
            Self::Nans => "NaN",
            Self::NansTimesZero => "scalars of zero, and NaN",
        })
    }
}

impl NumberSpec {
    /// A function that generates the element at each index, in a pattern.
    pub fn generator(self, pattern: Pattern) -> impl Fn(usize, &mut Rng) -> f64 {
        let (bounds, Self { dtype, len, cols, .. }) = (self.bounds(pattern), self);
        let ramp = move |share: f64| self.rounded(bounds[0] + (bounds[1] - bounds[0]) * share);
        let zero = self.clamp(0.0);
        move |index, random| {
            let (row, col, drawn) = (index / cols, index % cols, within(bounds, dtype, random));
            // Picks one element in every third row. It avoids both ends of the row, where a running
            // maximum starts.
            let is_special = || {
                row % 3 == (len / cols - 1).min(1)
                    && col == (1 + (row + cols / 2) % cols.saturating_sub(2).max(1)) % cols
            };
            let number = match pattern {
                Pattern::Large(LARGEST, _) if !dtype.is_float() && random.u8(..4) == 0 => {
                    let ends = [bounds[0], bounds[0] + 1.0, bounds[1] - 1.0, bounds[1], 0.0, -1.0];
                    ends[random.usize(..ends.len())].min(bounds[1]).max(bounds[0])
                }
                Pattern::Outliers if is_special() => {
                    self.clamp(self.large(OUTLIER).copysign(drawn))
                }
                Pattern::Ties => self.tie(bounds, random),
                Pattern::Constant => ramp(hash_to_unit(row as u64 + 1)),
                Pattern::Sparse => {
                    let is_empty_row = row % 3 == 1 && row + 1 < len / cols;
                    // The same places in every tensor, so that their products are not all zero.
                    let is_kept =
                        col + 1 == cols || hash_to_unit(index as u64) * (cols as f64).sqrt() < 2.0;
                    if is_kept && !is_empty_row { drawn } else { zero }
                }
                Pattern::Zeros => zero,
                Pattern::Runs(_) => {
                    let share = (col as f64 + random.f64()) / cols as f64;
                    ramp(if row.is_multiple_of(2) { 1.0 - share } else { share })
                }
                Pattern::Ascending(_) => ramp((index as f64 + random.f64()) / len as f64),
                _ if self.limits.is_some() || !dtype.is_float() => drawn,
                Pattern::Masked(sign) => {
                    let mask =
                        if sign == Sign::Negative { f64::NEG_INFINITY } else { f64::INFINITY };
                    let masks = [col < cols / 2, col % 2 == 1, false, true];
                    if masks[row % masks.len()] { mask } else { drawn }
                }
                Pattern::Infinities if is_special() => f64::INFINITY.copysign(drawn),
                Pattern::Nans | Pattern::NansTimesZero if is_special() => f64::NAN,
                _ => drawn,
            };
            // Subnormal numbers are avoided, since some devices flush them to zero and others do
            // not.
            if number.abs() < dtype.min_normal() { zero } else { number }
        }
    }

    /// Writes a number that was generated in a pattern, at the start of `bytes`.
    #[inline]
    pub fn store(&self, number: f64, pattern: Pattern, bytes: &mut [u8]) {
        if self.dtype != DType::I64 {
            return self.dtype.store(number, bytes);
        }
        let offset = match pattern {
            Pattern::Offset(_) if self.limits.is_some() => 0,
            Pattern::Offset(Sign::Negative) => -WHOLE_OFFSET,
            Pattern::Offset(_) => WHOLE_OFFSET,
            _ => 0,
        };
        let whole = self.with_low_bits(number).saturating_add(offset);
        bytes[..size_of::<i64>()].copy_from_slice(&whole.to_ne_bytes());
    }

    /// A generated number as a scalar's value.
    pub fn value(&self, number: f64) -> Value {
        match self.dtype {
            DType::I64 => Value::Int(self.with_low_bits(number)),
            dtype if dtype.is_float() => Value::Float(number),
            _ => Value::Int(number as i64),
        }
    }

    /// Fills in the low bits of an i64 that an f64 has no room for. They are a hash of the number,
    /// and stay short of its neighbours, so ties and order are kept. The limits are hit exactly.
    fn with_low_bits(&self, number: f64) -> i64 {
        let ([low, high], gap) = (self.whole_limits, number.abs() - number.abs().next_down());
        if number <= low as f64 {
            return low;
        }
        if number >= high as f64 {
            return high;
        }
        let step =
            if gap > 1.0 { (gap * (hash_to_unit(number.to_bits()) - 0.5)).floor() } else { 0.0 };
        (number as i64).saturating_add((step * number.signum()) as i64).max(low).min(high)
    }

    /// A scalar in a pattern. It is drawn from the outer half of the bounds, because a single value
    /// must have the pattern's magnitude by itself.
    pub fn scalar(self, pattern: Pattern, random: &mut Rng) -> f64 {
        let [low, high] = self.bounds(pattern);
        match pattern {
            Pattern::Zeros => self.clamp(0.0),
            Pattern::Constant => self.clamp(1.0),
            Pattern::Ties => self.clamp(self.rounded(0.5)),
            // The upper limit itself is an edge case, so it is tested exactly.
            Pattern::Large(4.., _) if self.limits.is_some_and(|limits| limits[1] == high) => high,
            Pattern::Large(_, Sign::Negative) => {
                self.clamp(within([low, low / 2.0], self.dtype, random))
            }
            _ => self.clamp(within([high / 2.0, high], self.dtype, random)),
        }
    }

    /// The minimum and the maximum of the numbers in a pattern.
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
            Pattern::Offset(sign) => self.offset(sign),
            Pattern::Outliers => [-1.0, 1.0],
            Pattern::Ties => [-4.0, 4.0],
            _ => self.range,
        })
    }

    pub fn clamp(&self, number: f64) -> f64 {
        let [low, high] = self.widest();
        number.min(high).max(low)
    }

    /// The magnitude of large values at a level. The levels cross, in turn, the points where
    /// `exp(x)²` overflows, where `exp(x)` overflows, where an f16 overflows, and where an f32
    /// stops holding every integer.
    fn large(&self, level: Level) -> f64 {
        let exponents = match self.dtype {
            DType::F16 => [0, 2, 3, 4, 6, 7, 10, 13],
            DType::BF16 | DType::F32 => [0, 4, 6, 7, 12, 22, 40, 72],
            DType::F64 => [0, 4, 6, 7, 12, 22, 300, 600],
            DType::I64 => [7, 10, 14, 26, 33, 40, 56, 63],
            DType::I8 | DType::U8 | DType::I32 | DType::U32 | DType::Bool | DType::Struct(_) => {
                [7, 10, 12, 14, 20, 26, 30, 32]
            }
        };
        2f64.powi(exponents[level])
    }

    /// The magnitude of small values at a level. The levels cross the usual values of an epsilon.
    fn small(&self, level: Level) -> f64 {
        let exponents = match self.dtype {
            DType::F16 => [0, -2, -4, -6, -7, -12],
            DType::BF16 | DType::F32 => [0, -4, -8, -14, -24, -80],
            DType::F64 => [0, -4, -8, -14, -24, -600],
            // Only floats are made small.
            DType::I8 | DType::U8 | DType::I32 | DType::U32 | DType::I64 => [0; SMALLEST + 1],
            DType::Bool | DType::Struct(_) => [0; SMALLEST + 1],
        };
        2f64.powi(exponents[level])
    }

    /// Bounds that lie close together and far from zero, which expose a one-pass variance. The
    /// offset is limited to what a plain sum can take. Beyond that, a correct kernel would lose the
    /// differences between the values too.
    fn offset(&self, sign: Sign) -> [f64; 2] {
        let farthest = match self.dtype {
            // Any farther, and one rounding of the inputs would explain every result.
            DType::BF16 => 4.0,
            DType::F16 => 32.0,
            DType::F32 => 16_384.0,
            DType::F64 => 2f64.powi(34),
            // Its offset is added by `store`, since an f64 would lose the differences.
            DType::I64 => return self.range,
            // No other integer is given an offset.
            DType::I8 | DType::U8 | DType::I32 | DType::U32 | DType::Bool | DType::Struct(_) => {
                return self.range;
            }
        };
        let sum_allows = 0.25 / (self.terms * self.dtype.roundoff().min(DType::F32.roundoff()));
        let ratio = sum_allows.max(16.0).min(farthest);
        let centre = self.clamp(0.77 * if sign == Sign::Negative { -ratio } else { ratio });
        let spread = centre.abs() / (0.77 * ratio);
        if spread > 0.0 { [centre - spread, centre + spread] } else { self.range }
    }

    fn tie(&self, [low, high]: [f64; 2], random: &mut Rng) -> f64 {
        let rare = (6.0 / self.cols as f64).min(0.125);
        // A power of two, so that arithmetic on the values is exact.
        let step = ((high - low) / 16.0).max(f64::MIN_POSITIVE).log2().floor().exp2();
        match random.f64() {
            share if share < rare => low,
            share if share < 2.0 * rare => high,
            _ => {
                let inner = low + (high - low) * (0.25 + 0.5 * random.f64());
                self.clamp(self.rounded((inner / step).round() * step))
            }
        }
    }

    /// Clips bounds to the limits. If they lie wholly outside, they are first shifted to the
    /// nearest limit.
    fn fit(&self, [low, high]: [f64; 2]) -> [f64; 2] {
        let ([lowest, highest], width) = (self.widest(), high - low);
        let bounds = if high <= lowest {
            [lowest, lowest + width]
        } else if low >= highest {
            [highest - width, highest]
        } else {
            [low, high]
        };
        bounds.map(|bound| self.clamp(bound))
    }

    fn widest(&self) -> [f64; 2] {
        let [low, high] = self.dtype.bounds();
        self.limits.map_or([low, high], |limits| [limits[0].max(low), limits[1].min(high)])
    }

    fn rounded(&self, number: f64) -> f64 {
        if self.dtype.is_float() { number } else { number.round() }
    }
}

/// A number between two bounds, which are both included.
#[inline]
pub(super) fn within([low, high]: [f64; 2], dtype: DType, random: &mut Rng) -> f64 {
    if dtype.is_float() {
        low + (high - low) * random.f64()
    } else {
        random.i64(low as i64..=(high as i64).max(low as i64)) as f64
    }
}
