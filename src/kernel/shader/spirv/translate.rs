//! For a device that takes no SPIR-V. naga reads some of it wrongly, without a word, so only what
//! is listed here goes to it.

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
        let module = spv::Frontend::new(self.words().into_iter(), &options).parse();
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
        let in_code = self.globals.values().chain(self.instructions()).find_map(|it| match it.op {
            op if !INSTRUCTIONS.contains(&op) => Some(format!("`Op{op:?}`")),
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
