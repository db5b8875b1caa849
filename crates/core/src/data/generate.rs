//! Generates a job's arguments: signed, asymmetric, and within each argument's `range` and `data`.

use fastrand::Rng;

use super::pattern::{NumberSpec, Pattern, within};
use super::spec::{DataSpec, PatternTarget};
use crate::error::{Error, Result};
use crate::host::{Bytes, HostBuffer};
use crate::kernel::dtype::Field;
use crate::kernel::expression::Expression;
use crate::kernel::operation::{Data, Role};
use crate::kernel::{DType, Problem, ScalarArg, Scalars, TensorArg, Value};

/// How often the scalars are drawn to satisfy a `require`, and after how many draws the default
/// bounds widen again.
const DRAWS: i32 = 256;
const DRAWS_TO_DOUBLE: i32 = 16;

/// A large tensor can be drawn on several threads, in pieces of this many elements.
const PIECE: usize = 1 << 19;

/// Draws one piece of a tensor.
pub type Piece<'a> = Box<dyn FnOnce() + Send + 'a>;

/// Runs each piece once, in any order and on any threads.
pub type Executor = dyn Fn(Vec<Piece<'_>>) -> Result<()> + Send + Sync;

/// Arguments for one job, in the signature's order. A tensor that is only written holds zeros.
///
/// A strided argument is here in row-major order, until it is [spread](Self::spread) for a run.
#[derive(Clone)]
pub struct JobData {
    pub tensors: Vec<HostBuffer>,
    pub scalars: Scalars,
}

impl JobData {
    /// A tensor whose `data` is `real` is taken from `job`, which is of the same problem. The data is the
    /// same with any executor.
    pub fn new(
        problem: &Problem,
        spec: DataSpec,
        job: Option<&Self>,
        seed: u64,
        executor: &Executor,
    ) -> Result<Self> {
        let random = &mut Rng::with_seed(seed);
        let mut scalars = ordinary_scalars(problem, random)?;
        let tensor = |(position, (arg, bytes)): (usize, (&TensorArg, usize))| match (arg.data, job)
        {
            _ if !arg.access.reads() || bytes == 0 => Ok(HostBuffer::zeros(bytes)),
            (Some(Data::Real), Some(job)) => Ok(job.tensors[position].clone()),
            (Some(Data::Real), None) => Err(Error::call(format!(
                "`{}` has `data = \"real\"`, so only a real job can give its values",
                arg.name
            ))),
            _ => {
                let pattern = |dtype| {
                    if spec.covers(position, dtype) { spec.pattern } else { Pattern::Ordinary }
                };
                arg.draw(problem, bytes, pattern, &mut random.fork(), executor)
                    .map(HostBuffer::from)
            }
        };
        let tensors = problem.arguments().enumerate().map(tensor).collect::<Result<_>>()?;
        let job = if problem.needs_real_data() { job } else { None };
        adjust_scalars(problem, &mut scalars, spec, job, random)?;
        let mut data = Self { tensors, scalars };
        data.draw_views(problem, random)?;
        Ok(data)
    }

    /// An [`Input`] for each field of each tensor that is read and is not empty.
    pub(super) fn inputs<'a>(&'a self, problem: &'a Problem) -> Result<Vec<Input<'a>>> {
        let mut inputs = Vec::new();
        for (position, (arg, len)) in problem.arguments().enumerate() {
            if !arg.access.reads() || len == 0 {
                continue;
            }
            let layout = arg.typed.layout(problem.frame());
            for field in &layout.fields {
                inputs.push(Input {
                    position,
                    arg,
                    field: field.clone(),
                    stride: layout.dtype.size(),
                    numbers: arg.numbers(problem, field.dtype)?,
                    bytes: self.tensors[position].load()?,
                });
            }
        }
        Ok(inputs)
    }
}

/// A tensor that is read, or one field of its structs.
pub(super) struct Input<'a> {
    pub position: usize,
    pub arg: &'a TensorArg,
    pub field: Field,
    pub stride: usize,
    pub numbers: NumberSpec,
    bytes: std::sync::Arc<Bytes>,
}

impl Input<'_> {
    pub fn values(&self) -> impl Iterator<Item = f64> + Clone {
        let elements = self.bytes.chunks_exact(self.stride);
        elements.map(|element| self.field.dtype.load(&element[self.field.offset..]))
    }

    /// Each value with its [remainder](DType::remainder). The pairs are in the numbers' order.
    pub fn exact_values(&self) -> impl Iterator<Item = (f64, i16)> {
        let Field { offset, dtype, .. } = self.field;
        let elements = self.bytes.chunks_exact(self.stride);
        self.values().zip(elements.map(move |element| dtype.remainder(&element[offset..])))
    }
}

/// Random scalars that meet the operation's requirements.
fn ordinary_scalars(problem: &Problem, random: &mut Rng) -> Result<Scalars> {
    let (operation, mut frame, mut draws) = (problem.operation(), problem.frame().to_vec(), 0);
    loop {
        for (slot, arg) in operation.scalar_slots().zip(operation.scalars()) {
            if arg.role == Role::Value && arg.is_present(problem.frame()) {
                frame[slot] =
                    arg.draw(problem.frame(), 2f64.powi(draws / DRAWS_TO_DOUBLE) - 1.0, random)?;
            }
        }
        draws += 1;
        match operation.check_job(&frame) {
            Ok(()) => return Ok(frame[operation.scalar_slots()].into()),
            Err(error) if draws == DRAWS => {
                return Err(Error::kernel(format!(
                    "{error}; give the scalars a `range` in which it does"
                )));
            }
            Err(_) => {}
        }
    }
}

/// Adjusts random scalars to a [`DataSpec`], and to the real tensors of `job`. Fails if the spec
/// targets a scalar, and the operation's requirements forbid the value that the pattern gives it.
fn adjust_scalars(
    problem: &Problem,
    scalars: &mut Scalars,
    DataSpec { pattern, target }: DataSpec,
    job: Option<&JobData>,
    random: &mut Rng,
) -> Result<()> {
    let (operation, frame) = (problem.operation(), problem.frame());
    if let Some(job) = job {
        // The job's scalars may be counts or indices into its real tensors, so they are kept.
        scalars.clone_from(&job.scalars);
    }
    for (index, arg) in operation.scalars().iter().enumerate() {
        let (dtype, is_target) = (arg.typed.dtype(frame), target == PatternTarget::Scalar(index));
        let is_free = arg.role == Role::Value && arg.is_present(frame) && dtype != DType::Bool;
        if !is_free || pattern == Pattern::Ordinary || (job.is_some() && !dtype.is_float()) {
            continue;
        }
        let numbers = arg.numbers(frame)?;
        let number = match arg.default.as_ref().and_then(Value::as_f64) {
            _ if is_target => numbers.scalar(pattern, random),
            _ if pattern == Pattern::NansTimesZero && dtype.is_float() => numbers.clamp(0.0),
            // A non-zero default is kept. It may be an epsilon, and a random value would be far too
            // large.
            Some(default) if default != 0.0 && dtype.is_float() && pattern != Pattern::Ties => {
                numbers.clamp(default)
            }
            _ if pattern == Pattern::Ties && dtype.is_float() => numbers.scalar(pattern, random),
            _ => continue,
        };
        let drawn = std::mem::replace(&mut scalars[index], numbers.value(number));
        if let Err(refusal) = problem.check_scalars(scalars) {
            scalars[index] = drawn;
            if is_target {
                return Err(refusal);
            }
        }
    }
    Ok(())
}

impl TensorArg {
    pub(super) fn numbers(&self, problem: &Problem, dtype: DType) -> Result<NumberSpec> {
        let (frame, shape) = (problem.frame(), problem.shape(self)?);
        let (len, cols) = (shape.iter().product::<usize>(), shape.last().copied().unwrap_or(1));
        let min_high = if self.data == Some(Data::Distinct) { len as f64 - 1.0 } else { 0.0 };
        let usual = match dtype {
            DType::I8 | DType::U8 | DType::Bool => dtype.bounds(),
            DType::I32 | DType::I64 => [-100.0, min_high.max(100.0)],
            DType::U32 => [0.0, min_high.max(100.0)],
            DType::F16 | DType::BF16 | DType::F32 | DType::F64 | DType::Struct(_) => [-1.0, 1.0],
        };
        let (mut range, mut limits) = (bounds(&self.range, frame)?, bounds(&self.limits, frame)?);
        let mut whole_limits = whole_bounds(&self.limits, frame)?;
        if let Some(below) = &self.below {
            let last =
                (below.number(frame)? - 1.0).clamp(0.0, dtype.bounds()[1].min(u32::MAX.into()));
            whole_limits = whole_limits.map(|it| it.clamp(0, last as i64));
            let inside = |given: Option<[f64; 2]>| {
                Some(given.map_or([0.0, last], |it| it.map(|it| it.clamp(0.0, last))))
            };
            (range, limits) = (inside(range), inside(limits));
        }
        let range = range.unwrap_or(usual);
        Ok(NumberSpec {
            dtype,
            range,
            limits,
            whole_limits,
            len,
            cols: cols.max(1),
            terms: problem.terms(),
        })
    }

    fn draw(
        &self,
        problem: &Problem,
        len: usize,
        pattern: impl Fn(DType) -> Pattern,
        random: &mut Rng,
        executor: &Executor,
    ) -> Result<Bytes> {
        let (layout, mut bytes) = (self.typed.layout(problem.frame()), Bytes::zeroed(len)?);
        let stride = layout.dtype.size();
        for Field { offset, dtype, .. } in &layout.fields {
            let (numbers, pattern) = (self.numbers(problem, *dtype)?, pattern(*dtype));
            let mut store = |values: Vec<f64>| {
                for (element, number) in bytes.chunks_exact_mut(stride).zip(values) {
                    numbers.store(number, pattern, &mut element[*offset..]);
                }
            };
            match (self.data, pattern) {
                (Some(Data::Sorted), _) => store(sorted(numbers, pattern, random)),
                (Some(Data::Distinct), _) => {
                    let values = distinct(numbers, pattern, random)
                        .map_err(|error| error.at(format!("`{}`", self.name)))?;
                    store(values)
                }
                (_, Pattern::Ordinary) => {
                    in_pieces(&mut bytes, stride, random, executor, |_, it, random| {
                        numbers.store(
                            within(numbers.range, *dtype, random),
                            pattern,
                            &mut it[*offset..],
                        )
                    })?
                }
                _ => {
                    let number = numbers.generator(pattern);
                    in_pieces(&mut bytes, stride, random, executor, |index, it, random| {
                        numbers.store(number(index, random), pattern, &mut it[*offset..])
                    })?
                }
            }
        }
        Ok(bytes)
    }
}

/// Has each element drawn by a function, which also gets its index.
fn in_pieces(
    bytes: &mut [u8],
    stride: usize,
    random: &mut Rng,
    executor: &Executor,
    draw: impl Fn(usize, &mut [u8], &mut Rng) + Sync,
) -> Result<()> {
    let pieces = (0..).step_by(PIECE).zip(bytes.chunks_mut(PIECE.saturating_mul(stride)));
    let pieces = pieces.map(|(first, piece)| {
        let (draw, mut random) = (&draw, random.fork());
        let elements = (first..).zip(piece.chunks_exact_mut(stride));
        Box::new(move || elements.for_each(|(index, it)| draw(index, it, &mut random))) as Piece<'_>
    });
    executor(pieces.collect())
}

/// The [`Executor`] that uses the calling thread alone.
pub fn in_order(pieces: Vec<Piece<'_>>) -> Result<()> {
    pieces.into_iter().for_each(|piece| piece());
    Ok(())
}

/// Values that ascend along each row. They are often offsets, where a wide gap means a long loop.
/// So a pattern sets only their bounds, and ties are made by repeating a neighbour.
fn sorted(numbers: NumberSpec, pattern: Pattern, random: &mut Rng) -> Vec<f64> {
    let bounds = if pattern == Pattern::Ties { numbers.range } else { numbers.bounds(pattern) };
    let mut values =
        Vec::from_iter((0..numbers.len).map(|_| within(bounds, numbers.dtype, random)));
    for row in values.chunks_mut(numbers.cols) {
        row.sort_unstable_by(f64::total_cmp);
        for col in 1..row.len() {
            if pattern == Pattern::Ties && random.bool() {
                row[col] = row[col - 1];
            }
        }
    }
    values
}

/// Values that are distinct across the whole tensor if the bounds allow that, or else within each
/// row.
fn distinct(numbers: NumberSpec, pattern: Pattern, random: &mut Rng) -> Result<Vec<f64>> {
    let NumberSpec { dtype, len, cols, .. } = numbers;
    // Evenly spaced values that the type holds exactly: the first, the spacing, and their count.
    let grid = |[low, high]: [f64; 2]| {
        let largest = low.abs().max(high.abs()).max(dtype.min_normal());
        let spacing = |dtype: DType| largest.log2().ceil().exp2() * dtype.roundoff();
        let step = if dtype.is_float() { spacing(dtype) } else { spacing(DType::F64).max(1.0) };
        let first = (low / step).ceil();
        (first * step, step, (high / step).floor() - first + 1.0)
    };
    let grids = [grid(numbers.bounds(pattern)), grid(numbers.range)];
    let (count, (first, step, room)) = [len, cols]
        .into_iter()
        .find_map(|count| Some((count, grids.into_iter().find(|grid| grid.2 >= count as f64)?)))
        .ok_or_else(|| Error::call(format!("its range holds fewer than {cols} distinct values")))?;
    let stratum = |index: usize| (room * (index % count) as f64 / count as f64).floor();
    let mut values = Vec::from_iter((0..len).map(|index| {
        let end = if (index + 1).is_multiple_of(count) { room } else { stratum(index + 1) };
        first + step * (stratum(index) + ((end - stratum(index)) * random.f64()).floor())
    }));
    if !matches!(pattern, Pattern::Ascending(_)) {
        values.chunks_mut(count).for_each(|values| random.shuffle(values));
    }
    Ok(values)
}

impl ScalarArg {
    pub(super) fn numbers(&self, frame: &[Value]) -> Result<NumberSpec> {
        let dtype = self.typed.dtype(frame);
        let usual = match dtype {
            DType::Bool => [0.0, 1.0],
            // Between 0 and 1, which suits a scale, a rate and a decay alike.
            DType::F16 | DType::BF16 | DType::F32 | DType::F64 => [0.25, 0.75],
            DType::I8 | DType::U8 | DType::I32 | DType::U32 | DType::I64 | DType::Struct(_) => {
                let default = self.default.as_ref().and_then(Value::as_f64);
                default.map_or([1.0, 3.0], |default| [default; 2])
            }
        };
        let (range, limits) = (bounds(&self.range, frame)?, bounds(&self.limits, frame)?);
        let (range, whole_limits) = (range.unwrap_or(usual), whole_bounds(&self.limits, frame)?);
        Ok(NumberSpec { dtype, range, limits, whole_limits, len: 1, cols: 1, terms: 1.0 })
    }

    /// Draws a value. If it has no `range`, each default bound is moved outwards by `wider`.
    pub(crate) fn draw(&self, frame: &[Value], wider: f64, random: &mut Rng) -> Result<Value> {
        let numbers @ NumberSpec { dtype, range: [low, high], .. } = self.numbers(frame)?;
        let range = match self.range {
            None => [low - wider, high + wider].map(|bound| numbers.clamp(bound)),
            Some(_) => [low, high],
        };
        let value = numbers.value(within(range, dtype, random)).cast(dtype);
        value.map_err(|error| error.at(format!("the `range` of `{}`", self.name)))
    }
}

fn bounds(range: &Option<[Expression; 2]>, frame: &[Value]) -> Result<Option<[f64; 2]>> {
    range.as_ref().map(|[low, high]| Ok([low.number(frame)?, high.number(frame)?])).transpose()
}

/// The same bounds as i64, with no rounding of those that are integers.
fn whole_bounds(range: &Option<[Expression; 2]>, frame: &[Value]) -> Result<[i64; 2]> {
    let Some([low, high]) = range else { return Ok([i64::MIN, i64::MAX]) };
    let whole = |bound: &Expression| match bound.value(frame)? {
        Value::Int(whole) => Ok(whole),
        _ => bound.number(frame).map(|number| number as i64),
    };
    Ok([whole(low)?, whole(high)?])
}
