//! Zero-initializing every variable, as WGSL does, so that none holds data from an earlier run.

use spirv::{BuiltIn, Decoration, Op, StorageClass};

use super::module::{Instruction, Spirv};
use super::writer::Writer;

/// A larger variable is cleared by a loop. A driver unrolls an initializer, which can take minutes.
const MAX_INITIALIZED_BYTES: u32 = 512;

const MAX_LEAVES: usize = 4096;

/// An innermost member of a variable, and the path to it. It stands for that member in every
/// element of the arrays on the path.
#[derive(Clone)]
struct Leaf {
    ty: u32,
    path: Vec<Step>,
}

#[derive(Clone, Copy)]
enum Step {
    Member(u32),
    /// Into every element of an array of this length.
    Array(u32),
}

impl Spirv {
    pub(crate) fn zero_variables(&mut self, local_size: [u32; 3]) -> Result<(), String> {
        let (mut private, mut shared) = (Vec::new(), Vec::new());
        for (id, class, ty) in Vec::from_iter(self.variables()) {
            let mut variable = self.global(id).clone();
            match class {
                StorageClass::Private => private.push((id, self.initialize(&mut variable)?)),
                StorageClass::Workgroup => shared.push((id, self.leaves(ty)?)),
                _ => {}
            }
            self.globals.insert(id, variable);
        }

        let (void, mut calls) = (self.declare(Op::TypeVoid, &[]), Vec::new());
        self.rewrite(|writer, mut it| {
            if it.op != Op::Variable {
                // A function's variables must all come first, so the calls wait until after them.
                for call in std::mem::take::<Vec<[u32; 2]>>(&mut calls) {
                    writer.value(Op::FunctionCall, void, &call);
                }
            } else if let leaves @ [_, ..] = &writer.code.initialize(&mut it)?[..] {
                let clear = writer.code.add_function(void, [it.at(0)], |writer, [variable]| {
                    writer.clear(variable, StorageClass::Function, leaves, None);
                    writer.emit(Op::Return, &[]);
                });
                calls.push([clear, it.at(1)]);
            }
            writer.current_block().push(it);
            Ok(())
        })?;

        if !shared.is_empty() || private.iter().any(|(_, leaves)| !leaves.is_empty()) {
            let clear = |writer: &mut Writer<'_>| {
                for (variable, leaves) in &private {
                    writer.clear(*variable, StorageClass::Private, leaves, None);
                }
                writer.clear_together(&shared, local_size.into_iter().fold(1, u32::saturating_mul));
            };
            self.wrap(clear, |_| ());
        }
        Ok(())
    }

    /// Gives a small variable an initializer. For a large one, returns the leaves that a loop must
    /// clear.
    fn initialize(&mut self, variable: &mut Instruction) -> Result<Vec<Leaf>, String> {
        let held = self.global(variable.at(0)).at(2);
        if variable.operands.len() == 3 {
            if self.size_of(held)? > MAX_INITIALIZED_BYTES {
                return self.leaves(held);
            }
            variable.operands.push(self.declare(Op::ConstantNull, &[held]));
        }
        Ok(Vec::new())
    }

    fn leaves(&self, ty: u32) -> Result<Vec<Leaf>, String> {
        let (mut leaves, mut pending) = (Vec::new(), vec![Leaf { ty, path: Vec::new() }]);
        while let Some(leaf) = pending.pop() {
            let it = self.global(leaf.ty);
            let inner = |ty, part| Leaf { ty, path: [&leaf.path[..], &[part]].concat() };
            match it.op {
                Op::TypeArray => {
                    pending.push(inner(it.at(1), Step::Array(self.length(leaf.ty)?.get())))
                }
                Op::TypeStruct if !it.rest(1).is_empty() => pending
                    .extend((0..).zip(it.rest(1)).map(|(at, &ty)| inner(ty, Step::Member(at)))),
                _ => leaves.push(leaf),
            }
            if leaves.len() > MAX_LEAVES {
                return Err(format!("one of its variables has over {MAX_LEAVES} members"));
            }
        }
        Ok(leaves)
    }

    /// The variable with a thread's index in its workgroup, and its type.
    fn local_index(&mut self) -> (u32, u32) {
        let kind = BuiltIn::LocalInvocationIndex as u32;
        let is_it = |id: u32| self.decoration((id, None), Decoration::BuiltIn) == Some(kind);
        let found = self.variables().find(|&(id, ..)| is_it(id)).map(|(id, _, ty)| (id, ty));
        found.unwrap_or_else(|| {
            let word = self.word_type();
            let id = self.add_variable(StorageClass::Input, word);
            self.decorate((id, None), Decoration::BuiltIn, &[kind]);
            (id, word)
        })
    }
}

impl Writer<'_> {
    /// Has the threads of a workgroup clear its variables.
    fn clear_together(&mut self, variables: &[(u32, Vec<Leaf>)], threads: u32) {
        const ACQUIRE_AND_RELEASE_WORKGROUP_MEMORY: u32 = 0x108;

        if variables.is_empty() {
            return;
        }
        let (variable, ty) = self.code.local_index();
        let mut thread = self.value(Op::Load, ty, &[variable]);
        if ty != self.code.word_type() {
            thread = self.word(Op::Bitcast, &[thread]);
        }
        let slice = [thread, self.code.word(threads)];
        for (variable, leaves) in variables {
            self.clear(*variable, StorageClass::Workgroup, leaves, Some(slice));
        }
        let [scope, memory] =
            [spirv::Scope::Workgroup as u32, ACQUIRE_AND_RELEASE_WORKGROUP_MEMORY]
                .map(|it| self.code.word(it));
        self.emit(Op::ControlBarrier, &[scope, scope, memory]);
    }

    /// Emits loops that clear a variable. `slice` is this thread's first element and its stride.
    /// Without it, the thread clears every element.
    fn clear(
        &mut self,
        variable: u32,
        class: StorageClass,
        leaves: &[Leaf],
        slice: Option<[u32; 2]>,
    ) {
        let [first, step] = slice.unwrap_or_else(|| [0, 1].map(|it| self.code.word(it)));
        for Leaf { ty, path } in leaves {
            let pointer = self.code.declare(Op::TypePointer, &[class as u32, *ty]);
            let zero = self.code.declare(Op::ConstantNull, &[*ty]);
            let lengths =
                path.iter().map(|part| if let Step::Array(len) = part { *len } else { 1 });
            let end = self.code.word(lengths.fold(1, u32::saturating_mul));
            self.for_loop([first, end, step], |writer, mut rest| {
                let mut chain = Vec::from_iter(path.iter().rev().map(|part| match *part {
                    Step::Member(position) => writer.code.word(position),
                    Step::Array(length) => {
                        let length = writer.code.word(length);
                        let index = writer.word(Op::UMod, &[rest, length]);
                        rest = writer.word(Op::UDiv, &[rest, length]);
                        index
                    }
                }));
                chain.push(variable);
                chain.reverse();
                let target = if path.is_empty() {
                    variable
                } else {
                    writer.value(Op::AccessChain, pointer, &chain)
                };
                writer.emit(Op::Store, &[target, zero]);
            });
        }
    }
}
