//! A program over a job's tensors, on the CPU.

use bytemuck::{cast_slice, cast_slice_mut};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use kernelyard_simd::vectorized;
use rayon::prelude::*;
use smallvec::{SmallVec, smallvec};

use super::lanes;
use super::program::{Program, Step};
use crate::error::Result;
use crate::kernel::{CpuCall, DType, Slot};

/// The elements in a register. A few dozen of them fit in the first cache.
const BLOCK: usize = 512;

type Outputs<'a> = SmallVec<[(DType, &'a mut [u8]); 3]>;

/// Where a register's values come from.
#[derive(Clone, Copy)]
enum Source<'a> {
    /// A tensor, which repeats if it is shorter than the outputs.
    Input(DType, &'a [u8]),
    /// The output at this position, as it was.
    Output(usize),
    Scalar(u64),
    /// A step that is the same for every element, and so is taken once.
    Uniform,
    Varying,
}

pub(super) fn run(program: &Program, call: &mut CpuCall<'_>) -> Result<()> {
    let problem = call.kernel.problem();
    let (operation, mut sources) = (problem.operation(), SmallVec::<[Source<'_>; 8]>::new());
    for step in &program.steps {
        let varies = |&at: &usize| !matches!(sources[at], Source::Scalar(_) | Source::Uniform);
        sources.push(match step {
            &Step::Constant(bits) => Source::Scalar(bits),
            Step::Apply(_, operands) if operands.iter().any(varies) => Source::Varying,
            Step::Apply(..) => Source::Uniform,
            Step::Argument(name) => {
                match operation.tensors().iter().position(|arg| arg.name == *name) {
                    Some(at) => match call.slots[at] {
                        Slot::Input(bytes) => {
                            Source::Input(problem.dtype(&operation.tensors()[at]), bytes)
                        }
                        Slot::Output(_) => Source::Output(
                            operation.outputs().take_while(|arg| arg.name != *name).count(),
                        ),
                    },
                    None => Source::Scalar(match call.value(name)?.as_i64() {
                        Some(whole) => whole as u64,
                        None => (call.float(name)? as f32).to_bits().into(),
                    }),
                }
            }
        });
    }
    let slots = operation.tensors().iter().zip(&mut call.slots);
    let mut outputs = Outputs::from_iter(slots.filter_map(|(arg, slot)| match slot {
        Slot::Output(bytes) => Some((problem.dtype(arg), bytes.take()?)),
        Slot::Input(_) => None,
    }));

    let (len, chunk) = (outputs[0].1.len() / outputs[0].0.size(), call.integer("CHUNK")?);
    let task = |start, outputs: &mut Outputs<'_>| {
        vectorized(
            #[inline(always)]
            || blocks(program, &sources, start, outputs),
        );
    };
    if chunk == 0 || len <= chunk {
        task(0, &mut outputs);
        return Ok(());
    }
    let mut tasks = Vec::from_iter((0..len.div_ceil(chunk)).map(|_| Outputs::new()));
    for (dtype, bytes) in outputs {
        let pieces = tasks.iter_mut().zip(bytes.chunks_mut(chunk * dtype.size()));
        pieces.for_each(|(task, piece)| task.push((dtype, piece)));
    }
    tasks.par_iter_mut().enumerate().for_each(|(index, outputs)| task(index * chunk, outputs));
    Ok(())
}

/// Fills these pieces of the outputs, which begin at the element `start`.
#[inline(always)]
fn blocks(program: &Program, sources: &[Source<'_>], start: usize, outputs: &mut Outputs<'_>) {
    let len = outputs[0].1.len() / outputs[0].0.size();
    let width = len.min(BLOCK);
    // Where each register starts, and then where the last ends.
    let mut starts: SmallVec<[usize; 16]> = smallvec![0];
    for (index, kind) in program.kinds.iter().enumerate() {
        starts.push(starts[index] + width * kind.lanes());
    }
    let mut registers: SmallVec<[u32; 64]> = smallvec![0; starts[sources.len()]];
    for first in (0..len).step_by(BLOCK) {
        let count = width.min(len - first);
        for (index, (source, step)) in sources.iter().zip(&program.steps).enumerate() {
            let (earlier, own) = registers.split_at_mut(starts[index]);
            let size = program.kinds[index].lanes();
            let own = &mut own[..count * size];
            match (*source, step) {
                (Source::Scalar(_) | Source::Uniform, _) if first > 0 => {}
                (Source::Scalar(bits), _) => {
                    repeat(&[bits as u32, (bits >> 32) as u32][..size], own)
                }
                (Source::Input(dtype, bytes), _) => {
                    let period = bytes.len() / dtype.size();
                    let from = (start + first) % period;
                    let (head, rest) = own.split_at_mut(count.min(period - from) * size);
                    load(dtype, &bytes[from * dtype.size()..], head);
                    rest.chunks_mut(period * size).for_each(|again| load(dtype, bytes, again));
                }
                (Source::Output(at), _) => {
                    let (dtype, bytes) = &outputs[at];
                    load(*dtype, &bytes[first * dtype.size()..], own);
                }
                (_, &Step::Apply(operator, [a, b, c])) => {
                    let taken = if matches!(source, Source::Uniform) { size } else { own.len() };
                    lanes::apply(
                        operator,
                        [&earlier[starts[a]..], &earlier[starts[b]..], &earlier[starts[c]..]],
                        &mut own[..taken],
                    );
                    let (value, rest) = own.split_at_mut(taken);
                    repeat(value, rest);
                }
                _ => {}
            }
        }
        for ((dtype, bytes), result) in outputs.iter_mut().zip(&program.results) {
            store(
                *dtype,
                &registers[starts[*result]..][..count * program.kinds[*result].lanes()],
                &mut bytes[first * dtype.size()..],
            );
        }
    }
}

/// Fills the lanes with copies of the number that `value` starts with. It may take one lane or two.
#[inline(always)]
fn repeat(value: &[u32], lanes: &mut [u32]) {
    match *value {
        [low, high] => lanes.as_chunks_mut().0.fill([low, high]),
        _ => lanes.fill(value[0]),
    }
}

#[inline(always)]
fn load(dtype: DType, bytes: &[u8], lanes: &mut [u32]) {
    let bytes = &bytes[..lanes.len() * dtype.size().min(size_of::<u32>())];
    match dtype {
        DType::F16 => cast_slice::<_, f16>(bytes).convert_to_f32_slice(cast_slice_mut(lanes)),
        DType::BF16 => {
            let halves = lanes.iter_mut().zip(cast_slice::<_, u16>(bytes));
            halves.for_each(|(lane, &bits)| *lane = u32::from(bits) << 16)
        }
        DType::Bool => {
            lanes.iter_mut().zip(bytes).for_each(|(lane, &byte)| *lane = byte.min(1).into())
        }
        DType::I8 => {
            lanes.iter_mut().zip(bytes).for_each(|(lane, &byte)| *lane = byte as i8 as u32)
        }
        DType::U8 => lanes.iter_mut().zip(bytes).for_each(|(lane, &byte)| *lane = byte.into()),
        _ => cast_slice_mut(lanes).copy_from_slice(bytes),
    }
}

#[inline(always)]
fn store(dtype: DType, lanes: &[u32], bytes: &mut [u8]) {
    let bytes = &mut bytes[..lanes.len() * dtype.size().min(size_of::<u32>())];
    match dtype {
        DType::F16 => cast_slice_mut::<_, f16>(bytes).convert_from_f32_slice(cast_slice(lanes)),
        DType::BF16 => cast_slice_mut::<_, bf16>(bytes).convert_from_f32_slice(cast_slice(lanes)),
        DType::I8 => bytes
            .iter_mut()
            .zip(lanes)
            .for_each(|(byte, &lane)| *byte = (lane as i32).clamp(-128, 127) as u8),
        DType::U8 | DType::Bool => {
            bytes.iter_mut().zip(lanes).for_each(|(byte, &lane)| *byte = lane.min(255) as u8)
        }
        _ => bytes.copy_from_slice(cast_slice(lanes)),
    }
}
