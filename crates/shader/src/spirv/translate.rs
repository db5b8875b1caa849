//! Translating SPIR-V through naga, for a device that does not accept it. naga silently misreads
//! some instructions, so only those listed here are allowed.

use std::collections::HashMap;

use naga::front::spv;
use naga::proc::Layouter;
use naga::{Module, TypeInner};
use spirv::{Decoration, GlslStd450Op, Op};

use super::module::{Instruction, Spirv};
use crate::wgsl::causes;

#[rustfmt::skip]
const ALLOWED_INSTRUCTIONS: &[Op] = {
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
const ALLOWED_FUNCTIONS: &[GlslStd450Op] = {
    use GlslStd450Op::*;
    &[
        FAbs, SAbs, Floor, Ceil, Trunc, Fract, RoundEven, Sqrt, InverseSqrt, Exp, Exp2, Log, Log2,
        Pow, Sin, Cos, Tanh, FMin, FMax, FClamp, UMin, UMax, SMin, SMax, FMix, Step, Fma,
        Length, Distance, Normalize, Cross,
    ]
};

/// The only column stride that every target language can express.
const MATRIX_STRIDE: u32 = 16;

impl Spirv {
    pub fn translate(&self) -> Result<Module, String> {
        let refuse = |what: String| {
            format!(
                "it has {what}, which may not survive translation for this device; \
                 do without, or write the shader in WGSL"
            )
        };
        if let Some(what) = self.first_unsupported() {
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
        let odd_stride = module.types.iter().find_map(|(_, ty)| match ty.inner {
            TypeInner::Array { base, stride, .. } => {
                Some(stride).filter(|&it| it != layouts[base].to_stride())
            }
            _ => None,
        });
        odd_stride.map_or(Ok(module), |stride| Err(refuse(format!("an `ArrayStride` of {stride}"))))
    }

    /// Rewrites `OpSMod` as integer arithmetic, since naga would compute it in floats.
    fn without_modulo(mut self) -> Result<Self, String> {
        self.rewrite(|writer, it| {
            let (Op::SMod, &[ty, id, a, b]) = (it.op, &it.operands[..]) else {
                writer.current_block().push(it);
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
            // The result must have the divisor's sign, so add `b` to a nonzero remainder of the
            // other sign.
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

    /// Whether a signed instruction has an unsigned operand, or the reverse. SPIR-V takes the sign
    /// from the instruction, but naga takes it from the type.
    fn has_sign_mismatch(&self, it: &Instruction, types: &HashMap<u32, u32>) -> bool {
        use GlslStd450Op::{SAbs, SMax, SMin, UMax, UMin};

        let function = if it.op == Op::ExtInst { GlslStd450Op::from_u32(it.at(3)) } else { None };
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

    fn first_unsupported(&self) -> Option<String> {
        let in_layout = self.decorations.keys().find_map(|&target| {
            let stride =
                self.decoration(target, Decoration::MatrixStride).filter(|&it| it != MATRIX_STRIDE);
            let order =
                self.decoration(target, Decoration::RowMajor).map(|_| "a `RowMajor` matrix".into());
            order.or(stride.map(|stride| format!("a `MatrixStride` of {stride}")))
        });
        let mut blocks = self.functions.values().flat_map(|function| function.blocks.values());
        let has = |block: &[Instruction], op: Op| block.iter().any(|it| it.op == op);
        let has_phi_in_loop = blocks.any(|block| has(block, Op::LoopMerge) && has(block, Op::Phi));
        let types = self.types();
        let in_code = self.globals.values().chain(self.instructions()).find_map(|it| match it.op {
            op if !ALLOWED_INSTRUCTIONS.contains(&op) => Some(format!("`Op{op:?}`")),
            op if self.has_sign_mismatch(it, &types) => {
                Some(format!("`Op{op:?}` on a type of the other sign"))
            }
            Op::TypeMatrix if self.global(it.at(1)).at(2) == 2 => {
                Some("a matrix of two rows".into())
            }
            Op::ExtInst => match GlslStd450Op::from_u32(it.at(3)) {
                Some(function) if ALLOWED_FUNCTIONS.contains(&function) => None,
                Some(function) => Some(format!("the function `{function:?}`")),
                None => Some(format!("the function {}", it.at(3))),
            },
            _ => None,
        });
        match in_layout.or(in_code) {
            None if has_phi_in_loop => {
                Some("an `OpPhi` in a loop, as optimised SPIR-V does".into())
            }
            found => found,
        }
    }
}
