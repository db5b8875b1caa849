//! Adding types, variables and code to a module.

use indexmap::IndexMap;
use spirv::{Decoration, Op, StorageClass};

use super::module::{Function, Instruction, Spirv};

/// From this version on, an entry point lists every global variable that it uses.
const VERSION_1_4: u32 = 0x1_04_00;

/// Appends instructions to the last of its blocks.
pub(super) struct Writer<'a> {
    pub code: &'a mut Spirv,
    pub blocks: IndexMap<u32, Vec<Instruction>>,
}

impl Spirv {
    pub(super) fn new_id(&mut self) -> u32 {
        self.bound += 1;
        self.bound - 1
    }

    /// The id of a type or a constant, which is added if it is new. `operands` leaves out the
    /// result id.
    pub(super) fn declare(&mut self, op: Op, operands: &[u32]) -> u32 {
        if let Some(&id) = self.declared.get(&(op, operands.into())) {
            return id;
        }
        let (id, mut it) = (self.new_id(), Instruction::new(op, operands));
        it.operands.insert(usize::from(!it.is_type()), id);
        self.globals.insert(id, it);
        self.declared.insert((op, operands.into()), id);
        id
    }

    pub(super) fn word_type(&mut self) -> u32 {
        self.declare(Op::TypeInt, &[32, 0])
    }

    pub(super) fn word(&mut self, value: u32) -> u32 {
        let ty = self.word_type();
        self.declare(Op::Constant, &[ty, value])
    }

    /// Adds a global variable. A private one starts as zero.
    pub(super) fn add_variable(&mut self, class: StorageClass, ty: u32) -> u32 {
        let (pointer, id) = (self.declare(Op::TypePointer, &[class as u32, ty]), self.new_id());
        let mut variable = Instruction::new(Op::Variable, &[pointer, id, class as u32]);
        if class == StorageClass::Private {
            variable.operands.push(self.declare(Op::ConstantNull, &[ty]));
        }
        self.globals.insert(id, variable);
        if class == StorageClass::Input || self.version >= VERSION_1_4 {
            self.entries[0].interface.push(id);
        }
        id
    }

    /// A storage buffer of words.
    pub(super) fn add_buffer(&mut self, binding: u32) -> u32 {
        let (word, [words, block]) = (self.word_type(), [(); 2].map(|()| self.new_id()));
        self.globals.insert(words, Instruction::new(Op::TypeRuntimeArray, &[words, word]));
        self.globals.insert(block, Instruction::new(Op::TypeStruct, &[block, words]));
        self.decorate((words, None), Decoration::ArrayStride, &[4]);
        self.decorate((block, None), Decoration::Block, &[]);
        self.decorate((block, Some(0)), Decoration::Offset, &[0]);
        let buffer = self.add_variable(StorageClass::StorageBuffer, block);
        self.set_binding(buffer, binding);
        buffer
    }

    pub(super) fn set_binding(&mut self, variable: u32, binding: u32) {
        self.decorate((variable, None), Decoration::DescriptorSet, &[0]);
        self.decorate((variable, None), Decoration::Binding, &[binding]);
    }

    /// A function with parameters of these types. Its body gets their ids, and must end in a
    /// return.
    pub(super) fn add_function<const N: usize>(
        &mut self,
        result: u32,
        parameters: [u32; N],
        body: impl FnOnce(&mut Writer<'_>, [u32; N]),
    ) -> u32 {
        let ty = self.declare(Op::TypeFunction, &[&[result][..], &parameters].concat());
        let (id, label, ids) = (self.new_id(), self.new_id(), parameters.map(|_| self.new_id()));
        let mut head = vec![Instruction::new(Op::Function, &[result, id, 0, ty])];
        let parameter = |(ty, id)| Instruction::new(Op::FunctionParameter, &[ty, id]);
        head.extend(parameters.into_iter().zip(ids).map(parameter));
        let mut writer = Writer::new(self, label);
        body(&mut writer, ids);
        let blocks = writer.blocks;
        self.functions.insert(id, Function { head, blocks });
        id
    }

    /// Replaces each instruction with what `write` emits for it. `write` must not start a new
    /// block.
    pub(super) fn rewrite(
        &mut self,
        mut write: impl FnMut(&mut Writer<'_>, Instruction) -> Result<(), String>,
    ) -> Result<(), String> {
        let mut functions = std::mem::take(&mut self.functions);
        for block in functions.values_mut().flat_map(|function| function.blocks.values_mut()) {
            let mut writer = Writer::new(self, 0);
            std::mem::take(block).into_iter().try_for_each(|it| write(&mut writer, it))?;
            *block = std::mem::take(writer.current_block());
        }
        self.functions.extend(functions);
        Ok(())
    }

    /// Replaces the entry point with one that runs `before`, the old entry point, and `after`.
    pub(super) fn wrap(
        &mut self,
        before: impl FnOnce(&mut Writer<'_>),
        after: impl FnOnce(&mut Writer<'_>),
    ) {
        let (void, inner) = (self.declare(Op::TypeVoid, &[]), self.entries[0].function);
        self.entries[0].function = self.add_function(void, [], |writer, []| {
            before(writer);
            writer.value(Op::FunctionCall, void, &[inner]);
            after(writer);
            writer.emit(Op::Return, &[]);
        });
    }
}

impl<'a> Writer<'a> {
    pub fn new(code: &'a mut Spirv, label: u32) -> Self {
        Self { code, blocks: IndexMap::from([(label, Vec::new())]) }
    }

    pub fn emit(&mut self, op: Op, operands: &[u32]) {
        self.current_block().push(Instruction::new(op, operands));
    }

    pub fn value(&mut self, op: Op, ty: u32, operands: &[u32]) -> u32 {
        let id = self.code.new_id();
        self.emit(op, &[&[ty, id], operands].concat());
        id
    }

    /// Emits an instruction whose result is a `u32`.
    pub fn word(&mut self, op: Op, operands: &[u32]) -> u32 {
        let ty = self.code.word_type();
        self.value(op, ty, operands)
    }

    /// Emits an instruction whose result is a `bool`.
    pub fn flag(&mut self, op: Op, operands: &[u32]) -> u32 {
        let ty = self.code.declare(Op::TypeBool, &[]);
        self.value(op, ty, operands)
    }

    /// A pointer to a word in a buffer from [`Spirv::add_buffer`].
    pub fn word_in(&mut self, buffer: u32, index: u32) -> u32 {
        let (word, [member, index]) =
            (self.code.word_type(), [0, index].map(|it| self.code.word(it)));
        let pointer =
            self.code.declare(Op::TypePointer, &[StorageClass::StorageBuffer as u32, word]);
        self.value(Op::AccessChain, pointer, &[buffer, member, index])
    }

    pub fn start(&mut self, label: u32) {
        self.blocks.insert(label, Vec::new());
    }

    /// `if condition { body }`.
    pub fn if_then(&mut self, condition: u32, body: impl FnOnce(&mut Self)) {
        let [then, after] = [(); 2].map(|()| self.code.new_id());
        self.emit(Op::SelectionMerge, &[after, 0]);
        self.emit(Op::BranchConditional, &[condition, then, after]);
        self.start(then);
        body(self);
        if !self
            .current_block()
            .last()
            .is_some_and(|it| matches!(it.op, Op::Return | Op::ReturnValue))
        {
            self.emit(Op::Branch, &[after]);
        }
        self.start(after);
    }

    /// `for (i = first; i < end; i += step) { body(i) }`, which gives the last `i`.
    pub fn for_loop(
        &mut self,
        [first, end, step]: [u32; 3],
        body: impl FnOnce(&mut Self, u32),
    ) -> u32 {
        let word = self.code.word_type();
        let counter = self.code.add_variable(StorageClass::Private, word);
        let [header, test, loop_body, next, after] = [(); 5].map(|()| self.code.new_id());
        self.emit(Op::Store, &[counter, first]);
        self.emit(Op::Branch, &[header]);
        self.start(header);
        self.emit(Op::LoopMerge, &[after, next, 0]);
        self.emit(Op::Branch, &[test]);
        self.start(test);
        let index = self.word(Op::Load, &[counter]);
        let is_in_range = self.flag(Op::ULessThan, &[index, end]);
        self.emit(Op::BranchConditional, &[is_in_range, loop_body, after]);
        self.start(loop_body);
        body(self, index);
        let following = self.word(Op::IAdd, &[index, step]);
        self.emit(Op::Store, &[counter, following]);
        self.emit(Op::Branch, &[next]);
        self.start(next);
        self.emit(Op::Branch, &[header]);
        self.start(after);
        self.word(Op::Load, &[counter])
    }

    pub fn current_block(&mut self) -> &mut Vec<Instruction> {
        self.blocks.values_mut().next_back().expect("it began with a block")
    }
}
