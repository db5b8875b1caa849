//! From words to a module, and back.

use std::collections::HashSet;
use std::io;

use spirv::{Capability, ExecutionModel, MAGIC_NUMBER, Op};

use super::module::{Entry, Function, Instruction, Spirv, need};
use crate::tool::ToolDir;

const HEADER_WORDS: usize = 5;

/// The specification's limit on a module's ids.
const MAX_IDS: u32 = 4_194_303;

/// Checks a file with `spirv-val`. If that is not installed, the file is accepted.
pub(crate) fn validate(bytes: &[u8]) -> Result<(), String> {
    let check = || {
        let dir = ToolDir::new()?;
        dir.write("shader.spv", bytes)?;
        dir.run("spirv-val", &["--target-env", "spv1.6", "shader.spv"])
    };
    match check() {
        Ok(outcome) => outcome.map_err(|stderr| {
            format!("it is not valid SPIR-V: {}", stderr.lines().next().unwrap_or_default())
        }),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        Err(error) => Err(format!("cannot run `spirv-val`: {error}")),
    }
}

impl Spirv {
    pub(crate) fn parse(bytes: &[u8]) -> Result<Self, String> {
        let malformed = |why: &str| format!("cannot read it as SPIR-V: {why}");
        let (words, rest) = bytes.as_chunks::<4>();
        let words = Vec::from_iter(words.iter().map(|&word| u32::from_le_bytes(word)));
        let (&[MAGIC_NUMBER, version, _, bound @ 1..=MAX_IDS, _], mut words) = words
            .split_first_chunk::<HEADER_WORDS>()
            .ok_or_else(|| malformed("it is cut short"))?
        else {
            return Err(malformed("it lacks the header"));
        };
        let mut module = Self {
            version,
            bound,
            capabilities: Vec::new(),
            extensions: Vec::new(),
            preamble: Vec::new(),
            entries: Vec::new(),
            names: Default::default(),
            decorations: Default::default(),
            globals: Default::default(),
            declared: Default::default(),
            functions: Default::default(),
        };
        let (mut non_semantic_sets, mut function) = (HashSet::new(), None::<Function>);
        while let Some(&first) = words.first() {
            let whole = words.split_off(..(first >> 16) as usize);
            let operands = whole.and_then(|it| it.get(1..));
            let operands = operands.ok_or_else(|| malformed("it is cut short"))?;
            let op = Op::from_u32(first & 0xffff)
                .ok_or_else(|| malformed(&format!("there is no opcode {}", first & 0xffff)))?;
            let it = Instruction::new(op, operands);
            match (op, &mut function) {
                (Op::Line | Op::NoLine | Op::Nop, _) => {}
                (Op::ExtInstImport, _) if text(it.rest(1)).0.starts_with("NonSemantic.") => {
                    non_semantic_sets.insert(it.at(0));
                }
                (Op::ExtInst | Op::ExtInstWithForwardRefsKHR, _)
                    if non_semantic_sets.contains(&it.at(2)) => {}
                (Op::Function, None) => {
                    function = Some(Function { head: vec![it], ..Function::default() })
                }
                (_, None) => module.add(it)?,
                (Op::FunctionEnd, open) => {
                    module.functions.extend(open.take().map(|done| (done.head[0].at(1), done)))
                }
                (Op::Label, Some(open)) => _ = open.blocks.insert(it.at(0), Vec::new()),
                (_, Some(open)) => {
                    open.blocks.values_mut().next_back().unwrap_or(&mut open.head).push(it)
                }
            }
        }
        let calls = module.instructions().filter(|it| it.op == Op::FunctionCall);
        let mut named = calls.map(|it| it.at(2)).chain(module.entries.iter().map(|it| it.function));
        let is_whole = named.all(|id| module.functions.contains_key(&id));
        drop(named);
        if !is_whole || function.is_some() || !rest.is_empty() {
            return Err(malformed("it is cut short"));
        }
        Ok(module)
    }

    /// Adds an instruction that is outside any function.
    fn add(&mut self, it: Instruction) -> Result<(), String> {
        const TOOL_EXTENSIONS: [&str; 3] =
            ["SPV_GOOGLE_", "SPV_KHR_non_semantic_info", "SPV_KHR_relaxed_extended_instruction"];

        match it.op {
            Op::Capability => {
                let capability = match Capability::from_u32(it.at(0)) {
                    // Push constants become a buffer, and a kernel has no other inputs.
                    Some(Capability::StoragePushConstant16 | Capability::StorageInputOutput16) => {
                        Capability::StorageBuffer16BitAccess
                    }
                    known => known.ok_or(format!("there is no capability {}", it.at(0)))?,
                };
                need(capability)?;
                self.capabilities.push(capability);
            }
            Op::Extension => {
                let (name, _) = text(&it.operands);
                if !TOOL_EXTENSIONS.iter().any(|prefix| name.starts_with(prefix)) {
                    self.extensions.push(name);
                }
            }
            Op::ExtInstImport | Op::MemoryModel => self.preamble.push(it),
            Op::EntryPoint if it.at(0) == ExecutionModel::GLCompute as u32 => {
                let (name, interface) = text(it.rest(2));
                let (function, interface) = (it.at(1), interface.into());
                self.entries.push(Entry { function, name, interface, modes: Vec::new() });
            }
            Op::ExecutionMode | Op::ExecutionModeId => {
                let entries = self.entries.iter_mut().filter(|entry| entry.function == it.at(0));
                entries.for_each(|entry| entry.modes.push(it.rest(1).into()));
            }
            Op::Name => _ = self.names.insert((it.at(0), None), text(it.rest(1)).0),
            Op::MemberName => _ = self.names.insert((it.at(0), Some(it.at(1))), text(it.rest(2)).0),
            Op::Decorate => {
                self.decorations.entry((it.at(0), None)).or_default().push(it.rest(1).into())
            }
            Op::MemberDecorate => self
                .decorations
                .entry((it.at(0), Some(it.at(1))))
                .or_default()
                .push(it.rest(2).into()),
            Op::EntryPoint | Op::String | Op::ModuleProcessed => {}
            Op::Source | Op::SourceContinued | Op::SourceExtension => {}
            Op::DecorateId | Op::DecorateString | Op::MemberDecorateString => {}
            _ => return self.add_global(it),
        }
        Ok(())
    }

    fn add_global(&mut self, it: Instruction) -> Result<(), String> {
        // A type may refer only to earlier types, so that no walk over them can loop forever.
        let types = match it.op {
            Op::TypeVector | Op::TypeMatrix | Op::TypeArray | Op::TypeRuntimeArray => {
                vec![it.at(1)]
            }
            Op::TypeStruct => it.rest(1).into(),
            Op::TypePointer => vec![it.at(2)],
            _ if it.is_type() => Vec::new(),
            Op::DecorationGroup | Op::GroupDecorate | Op::GroupMemberDecorate => {
                return Err("decoration groups are not supported".into());
            }
            _ => vec![it.at(0)],
        };
        let id = it.at(usize::from(!it.is_type()));
        if !(1..self.bound).contains(&id)
            || self.globals.contains_key(&id)
            || types.iter().any(|&ty| !self.global(ty).is_type())
        {
            return Err(format!("cannot read it as SPIR-V: an `Op{:?}` is out of place", it.op));
        }
        // These may be declared only once.
        if matches!(it.op, Op::TypeVoid | Op::TypeBool | Op::TypeInt | Op::TypeFunction) {
            self.declared.insert((it.op, it.rest(1).into()), id);
        }
        self.globals.insert(id, it);
        Ok(())
    }

    pub fn words(&self) -> Vec<u32> {
        let mut words = vec![MAGIC_NUMBER, self.version, 0, self.bound, 0];
        let mut put = |op: Op, parts: &[&[u32]]| {
            let operands = parts.concat();
            words.push((operands.len() as u32 + 1) << 16 | op as u32);
            words.extend(operands);
        };
        self.capabilities.iter().for_each(|&it| put(Op::Capability, &[&[it as u32]]));
        self.extensions.iter().for_each(|name| put(Op::Extension, &[&literal(name)]));
        self.preamble.iter().for_each(|it| put(it.op, &[&it.operands]));
        for Entry { function, name, interface, modes } in &self.entries {
            let model = ExecutionModel::GLCompute as u32;
            put(Op::EntryPoint, &[&[model, *function], &literal(name), interface]);
            modes.iter().for_each(|mode| put(Op::ExecutionMode, &[&[*function], mode]));
        }
        let values = self.types();
        for (&(id, member), all) in &self.decorations {
            // What it decorated may have been dropped.
            if !values.contains_key(&id) && !self.globals.contains_key(&id) {
                continue;
            }
            for operands in all {
                match member {
                    None => put(Op::Decorate, &[&[id], operands]),
                    Some(member) => put(Op::MemberDecorate, &[&[id, member], operands]),
                }
            }
        }
        // Variables go last, since one may have gained an initializer that was declared after it.
        let (variables, others): (Vec<_>, Vec<_>) =
            self.globals.values().partition(|it| it.op == Op::Variable);
        others.iter().chain(&variables).for_each(|it| put(it.op, &[&it.operands]));
        for Function { head, blocks } in self.functions.values() {
            head.iter().for_each(|it| put(it.op, &[&it.operands]));
            for (&label, block) in blocks {
                put(Op::Label, &[&[label]]);
                block.iter().for_each(|it| put(it.op, &[&it.operands]));
            }
            put(Op::FunctionEnd, &[]);
        }
        words
    }
}

/// The string that some operands start with, and the operands after it.
fn text(operands: &[u32]) -> (String, &[u32]) {
    let bytes = operands.iter().flat_map(|word| word.to_le_bytes());
    let bytes = Vec::from_iter(bytes.take_while(|&byte| byte != 0));
    (
        String::from_utf8_lossy(&bytes).into(),
        operands.get(bytes.len() / 4 + 1..).unwrap_or_default(),
    )
}

fn literal(text: &str) -> Vec<u32> {
    let padded = [text.as_bytes(), &[0; 4]].concat();
    padded.as_chunks::<4>().0.iter().map(|&word| u32::from_le_bytes(word)).collect()
}
