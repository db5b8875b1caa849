//! Subgroup operations, on CUDA's warps. `flow.rs` keeps the mask of `active` lanes.

use naga::SubgroupOperation;
use naga::{BinaryOperator, CollectiveOperation, Direction, Expression, GatherMode, Handle};

use super::expression::each;
use super::function::FunctionWriter;
use super::{Translated, scalar};

pub(super) const PRELUDE: &str = include_str!("prelude/subgroups.cuh");

pub(super) const WARP_SIZE: u32 = 32;

/// This thread's index in its warp.
pub(super) const LANE: &str = "(g->thread % 32)";

impl FunctionWriter<'_, '_> {
    pub fn ballot(
        &mut self,
        result: Handle<Expression>,
        predicate: Option<Handle<Expression>>,
    ) -> Translated {
        let predicate = predicate.map_or(Ok("true".into()), |it| self.value(it))?;
        self.define(result, &format!("{{{{__ballot_sync(active, {predicate}), 0, 0, 0}}}}"))
            .map(drop)
    }

    pub fn gather(
        &mut self,
        result: Handle<Expression>,
        mode: GatherMode,
        argument: Handle<Expression>,
    ) -> Translated {
        let source = match mode {
            GatherMode::BroadcastFirst => "__ffs(active) - 1".into(),
            GatherMode::Broadcast(lane) | GatherMode::Shuffle(lane) => self.value(lane)?,
            GatherMode::ShuffleDown(by) => format!("{LANE} + {}", self.value(by)?),
            GatherMode::ShuffleUp(by) => format!("{LANE} - {}", self.value(by)?),
            GatherMode::ShuffleXor(mask) => format!("{LANE} ^ {}", self.value(mask)?),
            GatherMode::QuadBroadcast(at) => format!("({LANE} & 28) + ({} & 3)", self.value(at)?),
            GatherMode::QuadSwap(Direction::X) => format!("{LANE} ^ 1"),
            GatherMode::QuadSwap(Direction::Y) => format!("{LANE} ^ 2"),
            GatherMode::QuadSwap(Direction::Diagonal) => format!("{LANE} ^ 3"),
        };
        let x = self.stored(argument)?;
        let shuffle =
            |at| format!("({})__shfl_sync(active, {}, {source})", scalar::name(x.ty), x.at(at));
        self.define_stored(result, &each(&[&x], shuffle))
    }

    pub fn collective(
        &mut self,
        result: Handle<Expression>,
        op: SubgroupOperation,
        collective: CollectiveOperation,
        argument: Handle<Expression>,
    ) -> Translated {
        let x = self.operand(argument)?;
        let (ty, number) =
            (scalar::name(scalar::computed(x.ty)), |value| scalar::number(x.ty, value));
        let binary = |op| scalar::binary(op, x.ty, "a", "b");
        // A lane's own value can start an operation that ignores repeats, as WGSL has no scans of those.
        let (combine, identity) = match op {
            SubgroupOperation::All => {
                return self.define_computed(result, &[format!("__all_sync(active, {})", x.at(0))]);
            }
            SubgroupOperation::Any => {
                return self.define_computed(result, &[format!("__any_sync(active, {})", x.at(0))]);
            }
            SubgroupOperation::Add => (binary(BinaryOperator::Add), Some(number(0.0))),
            SubgroupOperation::Mul => (binary(BinaryOperator::Multiply), Some(number(1.0))),
            SubgroupOperation::Xor => (binary(BinaryOperator::ExclusiveOr), Some(number(0.0))),
            SubgroupOperation::And => (binary(BinaryOperator::And), None),
            SubgroupOperation::Or => (binary(BinaryOperator::InclusiveOr), None),
            SubgroupOperation::Min => (scalar::min(x.ty, "a", "b"), None),
            SubgroupOperation::Max => (scalar::max(x.ty, "a", "b"), None),
        };
        let function = match collective {
            CollectiveOperation::Reduce => "reduce",
            CollectiveOperation::InclusiveScan => "inclusive_scan",
            CollectiveOperation::ExclusiveScan => "exclusive_scan",
        };
        let combine = format!("[]({ty} a, {ty} b) {{ return ({ty})({combine}); }}");
        let call = |at| {
            let (value, identity) = (x.at(at), identity.as_deref().unwrap_or(x.at(at)));
            format!("{function}<{ty}>(active, {LANE}, {value}, {identity}, {combine})")
        };
        self.define_computed(result, &each(&[&x], call))
    }
}
