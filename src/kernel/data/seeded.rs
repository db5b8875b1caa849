//! Generated arguments: signed, with no symmetry, and within any `range`.

use fastrand::Rng;
use rayon::ThreadPoolBuilder;
use rayon::prelude::*;

use crate::error::{Error, Result};
use crate::host::{Bytes, HostBuffer};
use crate::kernel::expression::Expression;
use crate::kernel::operation::Role;
use crate::kernel::{DType, Problem, ScalarArg, Scalars, TensorArg, Value};

/// Draws of the scalars before a `require` is given up on. The usual bounds double every few.
const DRAWS: i32 = 256;
const DRAWS_TO_DOUBLE: i32 = 16;

/// A large tensor can be drawn on several threads, in pieces of this many elements.
const PIECE: usize = 1 << 19;
const FEWEST_THREADED: usize = 8;

/// Arguments for one job, in the signature's order. A tensor that is only written holds zeros.
#[derive(Clone)]
pub(crate) struct Seeded {
    pub tensors: Vec<HostBuffer>,
    pub scalars: Scalars,
}

impl Seeded {
    pub fn new(problem: &Problem, random: &mut Rng) -> Result<Self> {
        Self::on_threads(problem, random, 1)
    }

    /// The same values on any number.
    pub fn on_threads(problem: &Problem, random: &mut Rng, threads: usize) -> Result<Self> {
        let (frame, scalars) = (problem.frame(), scalars(problem, random)?);
        let tensor = |(arg, bytes): (&TensorArg, usize)| match arg.access.reads() && bytes > 0 {
            true => arg.draw(bytes, frame, &mut random.fork(), threads).map(HostBuffer::from),
            false => Ok(HostBuffer::zeros(bytes)),
        };
        Ok(Self { tensors: problem.arguments().map(tensor).collect::<Result<_>>()?, scalars })
    }

    /// The same arguments, with poison in each tensor that is only written.
    pub fn poisoned(&self, problem: &Problem) -> Result<Self> {
        let mut data = self.clone();
        for ((_, len), tensor) in
            problem.arguments().zip(&mut data.tensors).filter(|((arg, _), _)| !arg.access.reads())
        {
            let mut bytes = Bytes::zeroed(len)?;
            super::poison(&mut bytes);
            *tensor = bytes.into();
        }
        Ok(data)
    }
}

/// Scalars that the operation admits.
fn scalars(problem: &Problem, random: &mut Rng) -> Result<Scalars> {
    let (operation, mut frame, mut draws) = (problem.operation(), problem.frame().to_vec(), 0);
    loop {
        for (slot, arg) in operation.scalar_slots().zip(operation.scalars()) {
            if arg.role == Role::Value {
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

impl TensorArg {
    fn draw(&self, len: usize, frame: &[Value], random: &mut Rng, threads: usize) -> Result<Bytes> {
        let (layout, mut bytes) = (self.typed.layout(frame), Bytes::zeroed(len)?);
        for field in &layout.fields {
            let usual = match field.dtype {
                DType::I8 => [-128.0, 127.0],
                DType::U8 => [0.0, 255.0],
                DType::I32 => [-100.0, 100.0],
                DType::U32 => [0.0, 100.0],
                _ => [-1.0, 1.0],
            };
            let range = bounds(&self.range, frame)?.unwrap_or(usual);
            let fill = |(piece, mut random): (&mut [u8], Rng)| {
                for element in piece.chunks_exact_mut(layout.dtype.size()) {
                    let number = within(range, field.dtype, &mut random);
                    field.dtype.store(number, &mut element[field.offset..]);
                }
            };
            let pieces = bytes.chunks_mut(PIECE.saturating_mul(layout.dtype.size()));
            let pieces = Vec::from_iter(pieces.map(|piece| (piece, random.fork())));
            if threads == 1 || pieces.len() < FEWEST_THREADED {
                pieces.into_iter().for_each(fill);
            } else {
                // Not the global pool, whose threads a forked process lacks.
                let pool = ThreadPoolBuilder::new().num_threads(threads).build();
                pool.map_err(Error::out_of_memory)?
                    .install(|| pieces.into_par_iter().for_each(fill));
            }
        }
        Ok(bytes)
    }
}

impl ScalarArg {
    /// Without a `range`, the usual bounds are each `wider` further out.
    pub(in crate::kernel) fn draw(
        &self,
        frame: &[Value],
        wider: f64,
        random: &mut Rng,
    ) -> Result<Value> {
        let dtype = self.typed.dtype(frame);
        let usual = match (dtype, self.default.as_ref().and_then(Value::as_f64)) {
            (DType::Bool, _) => [0.0, 1.0],
            // Between 0 and 1, which suits a scale, a rate and a decay alike.
            _ if dtype.is_float() => [0.25, 0.75],
            (_, Some(default)) => [default; 2],
            (_, None) => [1.0, 3.0],
        };
        let held = |bound: f64| {
            let mut bytes = [0; 8];
            dtype.store(bound, &mut bytes);
            dtype.load(&bytes)
        };
        let usual = if dtype == DType::Bool {
            usual
        } else {
            [held(usual[0] - wider), held(usual[1] + wider)]
        };
        let number = within(bounds(&self.range, frame)?.unwrap_or(usual), dtype, random);
        let value = if dtype.is_float() { Value::Float(number) } else { Value::Int(number as i64) };
        value.cast(dtype).map_err(|error| error.at(format!("the `range` of `{}`", self.name)))
    }
}

fn bounds(range: &Option<[Expression; 2]>, frame: &[Value]) -> Result<Option<[f64; 2]>> {
    range.as_ref().map(|[least, most]| Ok([least.number(frame)?, most.number(frame)?])).transpose()
}

#[inline]
fn within([least, most]: [f64; 2], dtype: DType, random: &mut Rng) -> f64 {
    match dtype.is_float() {
        true => least + (most - least) * random.f64(),
        false => random.i64(least as i64..=(most as i64).max(least as i64)) as f64,
    }
}
