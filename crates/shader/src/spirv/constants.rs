//! Specialization constants, which are given their values before anything else is read.

use std::collections::HashMap;

use half::f16;
use indexmap::IndexMap;
use spirv::{BuiltIn, Decoration, ExecutionMode, Op};

use super::module::{Instruction, Spirv};

/// The `SpecId` of each constant that has no name and was given no value, by its id.
type Unset = HashMap<u32, u32>;

impl Spirv {
    /// The type and the name, if any, for each `SpecId`. Several constants may share one id.
    pub(super) fn specializations(&self) -> IndexMap<u32, (u32, Option<&String>)> {
        let mut all = IndexMap::new();
        for (&id, constant) in &self.globals {
            if let Some(number) = self.decoration((id, None), Decoration::SpecId) {
                let (_, name) = all.entry(number).or_insert((constant.at(0), None));
                *name = name.or(self.names.get(&(id, None)));
            }
        }
        all
    }

    pub(crate) fn constant_names(&self) -> Vec<String> {
        self.specializations().into_values().filter_map(|(_, name)| name.cloned()).collect()
    }

    /// Turns specialization constants, and integers computed from them, into plain constants. Each
    /// of `values` is keyed by a `SpecId` or by a name.
    pub(crate) fn specialize(&mut self, values: &[(String, f64)]) -> Result<Unset, String> {
        self.check_layouts()?;
        let declared = self.specializations();
        let given: IndexMap<u32, f64> = (declared.iter())
            .filter_map(|(&number, &(_, name))| {
                let is_own = |key: &String| *key == number.to_string() || Some(key) == name;
                Some((number, values.iter().find(|(key, _)| is_own(key))?.1))
            })
            .collect();
        let unset = Unset::from_iter(self.globals.keys().filter_map(|&id| {
            let number = self.decoration((id, None), Decoration::SpecId)?;
            (declared[&number].1.is_none() && !given.contains_key(&number)).then_some((id, number))
        }));
        for index in 0..self.globals.len() {
            let it = &self.globals[index];
            let (ty, id) = (it.at(0), it.at(1));
            let value =
                self.decoration((id, None), Decoration::SpecId).and_then(|it| given.get(&it));
            let is_fixed = |&part: &u32| {
                !matches!(self.global(part).op, Op::SpecConstantOp | Op::SpecConstantComposite)
            };
            self.globals[index] = match (it.op, value) {
                (Op::SpecConstant | Op::SpecConstantTrue | Op::SpecConstantFalse, Some(&value)) => {
                    self.scalar_constant(ty, id, self.bits_of(ty, value))
                }
                (Op::SpecConstant, _) => Instruction::new(Op::Constant, &it.operands),
                (Op::SpecConstantTrue, _) => Instruction::new(Op::ConstantTrue, &it.operands),
                (Op::SpecConstantFalse, _) => Instruction::new(Op::ConstantFalse, &it.operands),
                (Op::SpecConstantComposite, _) if it.rest(2).iter().all(is_fixed) => {
                    Instruction::new(Op::ConstantComposite, &it.operands)
                }
                (Op::SpecConstantOp, _) if it.at(2) == Op::VectorShuffle as u32 => {
                    let Some(parts) = self.shuffled(it) else { continue };
                    Instruction::new(Op::ConstantComposite, &[&[ty, id], &*parts].concat())
                }
                (Op::SpecConstantOp, _) => match self.evaluate(it) {
                    Some(bits) => self.scalar_constant(ty, id, bits),
                    // The driver computes it.
                    None => continue,
                },
                _ => continue,
            };
        }
        self.undecorate_all(&[Decoration::SpecId]);
        Ok(unset)
    }

    /// Fails if a specialization constant sizes an array that is not last in its block. The offsets
    /// after such an array were computed from the constant's default, and would be wrong.
    fn check_layouts(&self) -> Result<(), String> {
        let mut lengths = HashMap::new();
        for (&id, it) in &self.globals {
            let has = |member, kind| self.decoration((id, member), kind).is_some();
            let (fixed, last) = match it.op {
                Op::TypeArray | Op::TypeRuntimeArray if has(None, Decoration::ArrayStride) => {
                    if matches!(self.global(it.at(2)).op, Op::SpecConstant | Op::SpecConstantOp) {
                        lengths.insert(id, it.at(2));
                    }
                    (&[it.at(1)][..], None)
                }
                Op::TypeStruct if has(Some(0), Decoration::Offset) => it
                    .rest(1)
                    .split_last()
                    .map_or((&[][..], None), |(last, rest)| (rest, Some(last))),
                _ => continue,
            };
            if let Some(&length) = fixed.iter().find_map(|part| lengths.get(part)) {
                let name = self.name(length, None).map(|it| format!(" `{it}`")).unwrap_or_default();
                return Err(format!(
                    "the specialization constant{name} sizes an array that is not at the end of its \
                     block, whose layout would not follow it; use a `#define`"
                ));
            }
            if let Some(&length) = last.and_then(|last| lengths.get(last)) {
                lengths.insert(id, length);
            }
        }
        Ok(())
    }

    fn shuffled(&self, it: &Instruction) -> Option<Vec<u32>> {
        let parts = |id| Some(self.global(id)).filter(|it| it.op == Op::ConstantComposite);
        let all = [parts(it.at(3))?.rest(2), parts(it.at(4))?.rest(2)].concat();
        it.rest(5).iter().map(|&index| all.get(index as usize).copied()).collect()
    }

    /// Returns the workgroup's size, and declares it as a plain `LocalSize`, which every driver
    /// accepts.
    pub(crate) fn resolve_local_size(&mut self, unset: &Unset) -> Result<[u32; 3], String> {
        const MODES: [u32; 2] =
            [ExecutionMode::LocalSize as u32, ExecutionMode::LocalSizeId as u32];

        let axes = |ids: &[u32]| {
            let sizes = ids.iter().map(|&id| self.constant_u32(id)).collect::<Option<Vec<_>>>()?;
            Some((sizes, ids.iter().find_map(|id| unset.get(id))))
        };
        let built_in = self.globals.iter().find(|&(&id, _)| {
            self.decoration((id, None), Decoration::BuiltIn) == Some(BuiltIn::WorkgroupSize as u32)
        });
        let declared = self.entries[0].modes.iter().find_map(|mode| match mode.split_first()? {
            (&kind, numbers) if kind == MODES[0] => Some((numbers.into(), None)),
            (&kind, ids) if kind == MODES[1] => axes(ids),
            _ => None,
        });
        let (size, unset) = built_in.map_or(declared, |(_, vector)| axes(vector.rest(2))).unzip();
        let Some(&[x @ 1..=u32::MAX, y @ 1..=u32::MAX, z @ 1..=u32::MAX]) = size.as_deref() else {
            return Err("its local size must be a whole number from 1 up on each axis".into());
        };
        // Such a constant is 1 by default. With a single thread, most of the work would be skipped.
        if let ([1, 1, 1], Some(Some(number))) = ([x, y, z], unset) {
            return Err(format!(
                "its local size is the specialization constant {number}, which has no value; \
                 give it one, as in `bind = {{ \"{number}\" = 64 }}`"
            ));
        }
        let modes = &mut self.entries[0].modes;
        modes.retain(|mode| mode.first().is_some_and(|kind| !MODES.contains(kind)));
        modes.push(vec![MODES[0], x, y, z]);
        Ok([x, y, z])
    }

    /// A constant's value, if it is an integer that fits a `u32`.
    pub(super) fn constant_u32(&self, id: u32) -> Option<u32> {
        let (unsigned, signed) = self.integer(id)?;
        let is_signed = self.global(self.global(id).at(0)).at(2) == 1;
        if is_signed && signed < 0 { None } else { unsigned.try_into().ok() }
    }

    /// An integer or boolean constant, read as unsigned and as signed.
    fn integer(&self, id: u32) -> Option<(u64, i64)> {
        let (it, ty) = (self.global(id), self.global(self.global(id).at(0)));
        match (it.op, ty.op) {
            (Op::ConstantTrue, _) => Some((1, 1)),
            (Op::ConstantFalse | Op::ConstantNull, Op::TypeBool | Op::TypeInt) => Some((0, 0)),
            (Op::Constant, Op::TypeInt) => {
                Some(narrowed(u64::from(it.at(2)) | u64::from(it.at(3)) << 32, ty.at(1)))
            }
            _ => None,
        }
    }

    fn evaluate(&self, it: &Instruction) -> Option<u64> {
        let op = Op::from_u32(it.at(2))?;
        if op == Op::CompositeExtract {
            let part = it.rest(4).iter().try_fold(it.at(3), |whole, &index| {
                let whole = Some(self.global(whole)).filter(|it| it.op == Op::ConstantComposite)?;
                whole.rest(2).get(index as usize).copied()
            });
            return Some(self.integer(part?)?.0);
        }
        let operands: Vec<_> =
            it.rest(3).iter().map(|&id| self.integer(id)).collect::<Option<_>>()?;
        let (&(a, i), &(b, j)) = (operands.first()?, operands.last()?);
        Some(match op {
            Op::UConvert => a,
            Op::SConvert => i as u64,
            Op::SNegate => a.wrapping_neg(),
            Op::Not => !a,
            Op::LogicalNot => a ^ 1,
            Op::IAdd => a.wrapping_add(b),
            Op::ISub => a.wrapping_sub(b),
            Op::IMul => a.wrapping_mul(b),
            Op::UDiv => a.checked_div(b)?,
            Op::UMod => a.checked_rem(b)?,
            Op::SDiv => i.checked_div(j)? as u64,
            Op::SRem => i.checked_rem(j)? as u64,
            Op::SMod => i.checked_rem(j)?.checked_add(j)?.checked_rem(j)? as u64,
            Op::ShiftLeftLogical => a.checked_shl(b.try_into().ok()?)?,
            Op::ShiftRightLogical => a.checked_shr(b.try_into().ok()?)?,
            Op::ShiftRightArithmetic => i.checked_shr(b.try_into().ok()?)? as u64,
            Op::BitwiseAnd | Op::LogicalAnd => a & b,
            Op::BitwiseOr | Op::LogicalOr => a | b,
            Op::BitwiseXor | Op::LogicalNotEqual => a ^ b,
            Op::IEqual | Op::LogicalEqual => (a == b).into(),
            Op::INotEqual => (a != b).into(),
            Op::ULessThan => (a < b).into(),
            Op::ULessThanEqual => (a <= b).into(),
            Op::UGreaterThan => (a > b).into(),
            Op::UGreaterThanEqual => (a >= b).into(),
            Op::SLessThan => (i < j).into(),
            Op::SLessThanEqual => (i <= j).into(),
            Op::SGreaterThan => (i > j).into(),
            Op::SGreaterThanEqual => (i >= j).into(),
            Op::Select => operands.get(if a == 0 { 2 } else { 1 })?.0,
            _ => return None,
        })
    }

    fn bits_of(&self, ty: u32, value: f64) -> u64 {
        match (self.global(ty).op, self.global(ty).at(1)) {
            (Op::TypeFloat, 16) => f16::from_f64(value).to_bits().into(),
            (Op::TypeFloat, 32) => (value as f32).to_bits().into(),
            (Op::TypeFloat, _) => value.to_bits(),
            _ => value as i64 as u64,
        }
    }

    fn scalar_constant(&self, ty: u32, id: u32, bits: u64) -> Instruction {
        match self.global(ty).op {
            Op::TypeBool if bits == 0 => Instruction::new(Op::ConstantFalse, &[ty, id]),
            Op::TypeBool => Instruction::new(Op::ConstantTrue, &[ty, id]),
            _ => Instruction::new(Op::Constant, &[&[ty, id], &*self.literal(ty, bits)].concat()),
        }
    }

    /// The words of a number of this type.
    pub(super) fn literal(&self, ty: u32, bits: u64) -> Vec<u32> {
        let ty = self.global(ty);
        let (unsigned, signed) = narrowed(bits, ty.at(1));
        let bits = if ty.op == Op::TypeInt && ty.at(2) == 1 { signed as u64 } else { unsigned };
        [bits as u32, (bits >> 32) as u32][..if ty.at(1) > 32 { 2 } else { 1 }].into()
    }
}

/// The low bits of a number, as unsigned and as signed.
fn narrowed(bits: u64, width: u32) -> (u64, i64) {
    let spare = 64 - width.clamp(1, 64);
    (bits << spare >> spare, (bits << spare) as i64 >> spare)
}
