//! Cooperative matrices of 16 × 16, on CUDA's tensor cores.

use naga::{AddressSpace, CooperativeData, CooperativeRole, Expression, Handle, Scalar};
use naga::{TypeInner, VectorSize};

use super::function::FunctionWriter;
use super::subgroups::LANE;
use super::text::emit;
use super::{Translated, scalar, unsupported};

pub(super) const PRELUDE: &str = include_str!("prelude/cooperative.cuh");

/// Where a matrix lies in memory.
struct Tile {
    /// The array, the `Tile` and the lane, as the prelude's functions take them.
    arguments: String,
    ty: Scalar,
    /// Whether the array is a whole workgroup variable, of a multiple of 16 bytes.
    is_aligned_shared: bool,
}

impl FunctionWriter<'_, '_> {
    pub fn load_fragment(
        &mut self,
        result: Handle<Expression>,
        role: CooperativeRole,
        data: CooperativeData,
    ) -> Translated {
        let Tile { arguments, ty, is_aligned_shared } = self.tile(role, data)?;
        let function = if is_aligned_shared && ty == Scalar::F16 {
            "load_shared_fragment"
        } else {
            "load_fragment"
        };
        self.define(result, &format!("{function}({arguments})")).map(drop)
    }

    pub fn store_fragment(
        &mut self,
        matrix: Handle<Expression>,
        data: CooperativeData,
    ) -> Translated {
        let TypeInner::CooperativeMatrix { role, scalar, .. } = *self.ty(matrix) else {
            return unsupported("`coopStore` of anything but a cooperative matrix");
        };
        let Tile { arguments, ty, .. } = self.tile(role, data)?;
        if ty != scalar {
            return unsupported("`coopStore` to an array of another type");
        }
        emit!(self.text, "store_fragment({arguments}, {});", self.value(matrix)?);
        Ok(())
    }

    pub fn multiply_add(
        &mut self,
        result: Handle<Expression>,
        [a, b, c]: [Handle<Expression>; 3],
    ) -> Translated {
        let types = [self.scalar_type(a)?, self.scalar_type(b)?, self.scalar_type(c)?];
        if !matches!(types, [Scalar::F16, Scalar::F16, Scalar::F16 | Scalar::F32]) {
            return unsupported("a product of cooperative matrices whose factors are not f16");
        }
        let call =
            format!("multiply_add({}, {}, {})", self.value(a)?, self.value(b)?, self.value(c)?);
        self.define(result, &call).map(drop)
    }

    /// The pointer's own array gives the bounds. The stride counts that array's elements.
    fn tile(&mut self, role: CooperativeRole, data: CooperativeData) -> Translated<Tile> {
        let refusal =
            || unsupported("a cooperative matrix that is not in an array of scalars, vec2 or vec4");
        let (array, index) = match self.function.expressions[data.pointer] {
            Expression::Access { base, index } => (base, self.value(index)?),
            Expression::AccessIndex { base, index } => (base, format!("{index}u")),
            _ => return refusal(),
        };
        let (whole, pointer) = (self.pointee(array), self.pointer(array)?);
        let TypeInner::Array { base, size, stride } = *whole.inner_with(&self.module.types) else {
            return refusal();
        };
        let (ty, width) = match self.module.types[base].inner {
            TypeInner::Scalar(scalar) => (scalar, 1),
            TypeInner::Vector { size, scalar } if size != VectorSize::Tri => (scalar, size as u32),
            _ => return refusal(),
        };
        let length = self.types.length(size)?;
        let last = length.map_or(pointer.last, |length| format!("{}u", length - 1));
        let tile = format!(
            "Tile{{(u32){index} * {width}, (u32){} * {width}, {last} * {width} + {}, {}, {}}}",
            self.value(data.stride)?,
            width - 1,
            data.row_major != (role == CooperativeRole::B),
            length.is_none() && !self.program.options.is_built_in,
        );
        let is_shared = self.ty(array).pointer_space() == Some(AddressSpace::WorkGroup)
            && matches!(self.function.expressions[array], Expression::GlobalVariable(_));
        Ok(Tile {
            arguments: format!("({}*)&{}, {tile}, {LANE}", scalar::name(ty), pointer.place),
            is_aligned_shared: is_shared
                && length.is_some_and(|length| length.wrapping_mul(stride) % 16 == 0),
            ty,
        })
    }
}
