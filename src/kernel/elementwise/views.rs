//! Lets the generated kernels read strided inputs in place.
//!
//! All of this wraps the code for contiguous tensors, and is no part of a kernel's identity.

use rayon::prelude::*;

use super::program::Program;
use super::run;
use crate::error::Result;
use crate::kernel::{Access, CpuCall, Operation, Slot, stride_names};
use crate::view::{Axis, View};

/// The most axes in an input, once those that can be are merged.
pub(crate) const MAX_RANK: usize = 6;

/// The elements that the CPU gathers at a time. They stay in its first cache.
const PIECE: usize = 4096;

/// The inputs whose strides the kernels read. An input is left out if a name that it would need is
/// taken.
pub(super) fn strided_inputs(operation: &Operation) -> Vec<String> {
    let tensors = || operation.tensors().iter().map(|arg| arg.name.as_str());
    let is_taken = |name: &str| tensors().chain(operation.variables()).any(|own| own == name);
    let inputs = operation.tensors().iter().filter(|arg| {
        let is_plain = arg.access == Access::Read && arg.below.is_none() && !arg.is_one_element();
        is_plain
            && arg.rank() <= MAX_RANK
            && !stride_names(&arg.name, MAX_RANK).any(|(name, _)| is_taken(&name))
    });
    inputs.map(|arg| arg.name.clone()).collect()
}

/// Puts loads that follow strides in front of a generated shader's own.
pub(super) fn shader(contiguous: &str, inputs: &[String]) -> String {
    let rank = |name: &String| format!("'{name}': 0 if {name}_contiguous else {name}_rank, ");
    let ranks =
        format!("{{% set RANKS = {{ {} }} %}}\n", String::from_iter(inputs.iter().map(rank)));
    let renamed = contiguous.replacen("fn load_", "fn contiguous_", 1);
    let (template, formulas) = renamed.split_at(renamed.rfind("struct Results_").unwrap_or(0));
    [template, &ranks, include_str!("views.wgsl"), formulas].concat()
}

/// Runs a program on the CPU. If the job has views, it runs on one piece of them at a time.
pub(super) fn run(program: &Program, call: &mut CpuCall<'_>) -> Result<()> {
    let problem = call.kernel.problem();
    if problem.view_kinds().next().is_none() {
        return run::run(program, call);
    }
    let sizes = Vec::from_iter(problem.arguments().map(|(arg, _)| problem.dtype(arg).size()));
    let lengths =
        Vec::from_iter(problem.arguments().zip(&sizes).map(|((_, bytes), size)| bytes / size));
    let len = lengths.iter().copied().max().unwrap_or(0);
    // An input that is shorter than the outputs repeats.
    let views = Vec::from_iter(lengths.iter().enumerate().map(|(position, &own)| {
        let mut view = call.view(position).unwrap_or_else(|| View::contiguous(0, &[own]));
        view.axes.insert(0, Axis { size: len / own, stride: 0 });
        if view.is_contiguous() && view.offset == 0 { None } else { Some(view) }
    }));

    let chunk = match call.integer("CHUNK")? {
        0 => len,
        chunk => chunk,
    };
    let mut tasks = split(std::mem::take(&mut call.slots), &sizes, len, chunk);
    let call = &*call;
    let task = |(index, slots): (usize, &mut Vec<Slot<'_>>)| {
        let (first, count) = (index * chunk, chunk.min(len - index * chunk));
        let mut buffers = vec![Vec::<u64>::new(); sizes.len()];
        for (index, piece) in
            split(std::mem::take(slots), &sizes, count, PIECE).into_iter().enumerate()
        {
            let (first, count) = (first + index * PIECE, PIECE.min(count - index * PIECE));
            let arguments = piece.into_iter().zip(&mut buffers).zip(views.iter().zip(&sizes));
            let slots = arguments.map(|((slot, buffer), (view, &size))| match (slot, view) {
                (Slot::Input(tensor), Some(view)) => {
                    buffer.resize((count * size).div_ceil(size_of::<u64>()), 0);
                    let elements = &mut bytemuck::cast_slice_mut(buffer)[..count * size];
                    view.gather(size, first, tensor, elements);
                    Slot::Input(elements)
                }
                (Slot::Input(tensor), None) => Slot::Input(&tensor[first * size..][..count * size]),
                (output, _) => output,
            });
            run::run(program, &mut call.with_slots(slots.collect()))?;
        }
        Ok(())
    };
    match &mut tasks[..] {
        [only] => task((0, only)),
        tasks => tasks.par_iter_mut().enumerate().try_for_each(task),
    }
}

/// Cuts the outputs of `len` elements into pieces. Each piece has the whole of every input.
fn split<'a>(
    slots: Vec<Slot<'a>>,
    sizes: &[usize],
    len: usize,
    piece: usize,
) -> Vec<Vec<Slot<'a>>> {
    let mut pieces = Vec::from_iter((0..len.div_ceil(piece)).map(|_| Vec::new()));
    for (slot, size) in slots.into_iter().zip(sizes) {
        match slot {
            Slot::Input(tensor) => pieces.iter_mut().for_each(|it| it.push(Slot::Input(tensor))),
            Slot::Output(tensor) => {
                let parts = tensor.unwrap_or_default().chunks_mut(piece * size);
                pieces
                    .iter_mut()
                    .zip(parts)
                    .for_each(|(it, part)| it.push(Slot::Output(Some(part))));
            }
        }
    }
    pieces
}
