//! For a device that takes no SPIR-V. naga reads some of it wrongly, without a word, so only what
//! is listed here goes to it.

use std::collections::HashMap;

use naga::front::spv;
use naga::proc::Layouter;
use naga::{Module, TypeInner};
use spirv::{Decoration, GlslStd450Op, Op};

use super::{Instruction, Spirv};
use crate::kernel::shader::wgsl::causes;

#[rustfmt::skip]
const INSTRUCTIONS: &[Op] = {
    use Op::*;
    &[
        TypeVoid, TypeBool, TypeInt, TypeFloat, TypeVector, TypeMatrix, TypeArray, TypeRuntimeArray,
        TypeStruct, TypePointer, TypeFunction, ConstantTrue, ConstantFalse, Constant,
        ConstantComposite, ConstantNull, Variable, Load, Store, AccessChain, ArrayLength,
        Function, FunctionParameter, FunctionCall, Return, ReturnValue, Unreachable,
        Branch, BranchConditional, SelectionMerge, LoopMerge, Phi, Select, ControlBarrier,
        CompositeConstruct, CompositeExtract, VectorShuffle, ExtInst,
        ConvertFToU, ConvertFToS, ConvertSToF, ConvertUToF, FConvert, Bitcast,
        SNegate, IAdd, ISub, IMul, UDiv, SDiv, UMod, SMod, FNegate, FAdd, FSub, FMul, FDiv,
        VectorTimesScalar, MatrixTimesVector, VectorTimesMatrix, MatrixTimesMatrix, Transpose, Dot,
        ShiftLeftLogical, ShiftRightLogical, ShiftRightArithmetic, BitwiseAnd, BitwiseOr,
        BitwiseXor, Not, BitCount, BitReverse, LogicalAnd, LogicalOr, LogicalNot, Any, All,
        IEqual, INotEqual, ULessThan, ULessThanEqual, UGreaterThan, UGreaterThanEqual,
        SLessThan, SLessThanEqual, SGreaterThan, SGreaterThanEqual,
        FOrdEqual, FOrdLessThan, FOrdLessThanEqual, FOrdGreaterThan, FOrdGreaterThanEqual,
        AtomicLoad, AtomicIAdd, AtomicUMin, AtomicUMax, AtomicAnd, AtomicOr,
    ]
};

#[rustfmt::skip]
const FUNCTIONS: &[GlslStd450Op] = {
    use GlslStd450Op::*;
    &[
        FAbs, SAbs, Floor, Ceil, Trunc, Fract, RoundEven, Sqrt, InverseSqrt, Exp, Exp2, Log, Log2,
        Pow, Sin, Cos, Tanh, FMin, FMax, FClamp, UMin, UMax, SMin, SMax, FMix, Step, Fma,
        Length, Distance, Normalize, Cross,
    ]
};

/// The one distance between a matrix's columns that every language has.
const MATRIX_STRIDE: u32 = 16;

impl Spirv {
    pub(crate) fn translate(&self) -> Result<Module, String> {
        let refuse = |what: String| {
            format!(
                "it has {what}, which may not survive translation for this device; \
                 do without, or write the shader in WGSL"
            )
        };
        if let Some(what) = self.doubt() {
            return Err(refuse(what));
        }
        let options = spv::Options {
            adjust_coordinate_space: false,
            strict_capabilities: false,
            ..Default::default()
        };
        let module =
            spv::Frontend::new(self.clone().without_modulo()?.words().into_iter(), &options)
                .parse();
        let module =
            module.map_err(|error| format!("it cannot be translated: {}", causes(&error)))?;
        let mut layouts = Layouter::default();
        layouts.update(module.to_ctx()).map_err(|error| causes(&error))?;
        let odd = module.types.iter().find_map(|(_, ty)| match ty.inner {
            TypeInner::Array { base, stride, .. } => {
                Some(stride).filter(|&it| it != layouts[base].to_stride())
            }
            _ => None,
        });
        odd.map_or(Ok(module), |stride| Err(refuse(format!("an `ArrayStride` of {stride}"))))
    }

    /// naga would compute `OpSMod` in floats.
    fn without_modulo(mut self) -> Result<Self, String> {
        self.rewrite(|writer, it| {
            let (Op::SMod, &[ty, id, a, b]) = (it.op, &it.operands[..]) else {
                writer.open().push(it);
                return Ok(());
            };
            let whole = writer.code.global(ty).clone();
            let is_vector = whole.op == Op::TypeVector;
            let bits = if is_vector { writer.code.global(whole.at(1)).at(1) } else { whole.at(1) };
            let (word, mut top) = (writer.code.word_type(), writer.code.word(bits.max(1) - 1));
            if is_vector {
                let words = writer.code.declare(Op::TypeVector, &[word, whole.at(2)]);
                let parts = vec![top; whole.at(2).min(4) as usize];
                top = writer.value(Op::CompositeConstruct, words, &parts);
            }
            let mut value = |op, operands: &[u32]| writer.value(op, ty, operands);
            let quotient = value(Op::SDiv, &[a, b]);
            let product = value(Op::IMul, &[quotient, b]);
            let rest = value(Op::ISub, &[a, product]);
            // It takes the divisor's sign, unless it is 0.
            let (negated, differ) =
                (value(Op::SNegate, &[rest]), value(Op::BitwiseXor, &[rest, b]));
            let is_some = value(Op::BitwiseOr, &[rest, negated]);
            let both = value(Op::BitwiseAnd, &[differ, is_some]);
            let mask = value(Op::ShiftRightArithmetic, &[both, top]);
            let added = value(Op::BitwiseAnd, &[b, mask]);
            writer.emit(Op::IAdd, &[ty, id, rest, added]);
            Ok(())
        })?;
        Ok(self)
    }

    /// naga goes by the sign of a value's type, where SPIR-V goes by the instruction.
    fn has_other_sign(&self, it: &Instruction, types: &HashMap<u32, u32>) -> bool {
        use GlslStd450Op::{SAbs, SMax, SMin, UMax, UMin};

        let function = GlslStd450Op::from_u32(it.at(3)).filter(|_| it.op == Op::ExtInst);
        let (is_signed, values) = match (it.op, function) {
            (Op::SDiv | Op::SMod, _) => (true, it.rest(1)),
            (Op::UDiv | Op::UMod, _) => (false, it.rest(1)),
            (Op::ShiftRightArithmetic | Op::ConvertSToF, _) => (true, &[it.at(2)][..]),
            (Op::ShiftRightLogical | Op::ConvertUToF, _) => (false, &[it.at(2)][..]),
            (Op::ConvertFToS, _) => (true, &[it.at(1)][..]),
            (_, Some(SAbs | SMin | SMax)) => (true, it.rest(4)),
            (_, Some(UMin | UMax)) => (false, it.rest(4)),
            _ => return false,
        };
        values.iter().filter_map(|id| types.get(id)).any(|&ty| {
            let ty = self.global(ty);
            let scalar = if ty.op == Op::TypeVector { self.global(ty.at(1)) } else { ty };
            (scalar.at(2) == 1) != is_signed
        })
    }

    fn doubt(&self) -> Option<String> {
        let in_layout = self.decorations.keys().find_map(|&subject| {
            let stride = self
                .decoration(subject, Decoration::MatrixStride)
                .filter(|&it| it != MATRIX_STRIDE);
            let order = self
                .decoration(subject, Decoration::RowMajor)
                .map(|_| "a `RowMajor` matrix".into());
            order.or(stride.map(|stride| format!("a `MatrixStride` of {stride}")))
        });
        let mut blocks = self.functions.values().flat_map(|function| function.blocks.values());
        let has = |block: &[Instruction], op: Op| block.iter().any(|it| it.op == op);
        let in_loop = blocks.any(|block| has(block, Op::LoopMerge) && has(block, Op::Phi));
        let types = self.types();
        let in_code = self.globals.values().chain(self.instructions()).find_map(|it| match it.op {
            op if !INSTRUCTIONS.contains(&op) => Some(format!("`Op{op:?}`")),
            op if self.has_other_sign(it, &types) => {
                Some(format!("`Op{op:?}` on a type of the other sign"))
            }
            Op::TypeMatrix if self.global(it.at(1)).at(2) == 2 => {
                Some("a matrix of two rows".into())
            }
            Op::ExtInst => match GlslStd450Op::from_u32(it.at(3)) {
                Some(function) if FUNCTIONS.contains(&function) => None,
                Some(function) => Some(format!("the function `{function:?}`")),
                None => Some(format!("the function {}", it.at(3))),
            },
            _ => None,
        });
        in_layout
            .or(in_code)
            .or(in_loop.then(|| "an `OpPhi` in a loop, as optimised SPIR-V does".into()))
    }
}
