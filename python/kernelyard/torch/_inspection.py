"""Compares each step with torch's, on the same operands.

A whole model amplifies rounding, so its outputs need a tolerance that would hide a wrong mapping.
Here no error carries over from one step to the next.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from .._operation.registration import Failure
from .._operation.timing import attempt
from .._operation.torch_device import device_at
from ._lowering import Lowering
from ._program import Program, memory_of
from ._step import Step
from ._turns import GivingWay
from ._variation import HOLES, counts_from_the_end, evaluate, index_bounds

# Those of the runtime's own operations.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 2e-2}

# Where a sum cancels, torch's result is off too. Ours may be this many times as far from f64's.
MAX_ERROR_RATIO = 8

# The magnitudes of generated operands: near an epsilon, ordinary, and where activations saturate.
MAGNITUDES = (3e-3, 1.0, 6.0)

# A larger operand keeps its real values, since generating it would take longer than the model does.
MAX_GENERATED = 1 << 20

# The elements from which a typical magnitude is taken, and those that are compared at once.
SAMPLED = 4096
CHUNK = 1 << 18

# Anything larger stands for infinity, as in a mask.
SENTINEL = 1e30


class Inspection:
    def __init__(self, program: Program, seed: int) -> None:
        self._program, self._target = program, program.target
        self._random = torch.Generator().manual_seed(seed)
        self._generated: set[str] = set()
        self._last_uses: dict[Node, Node] = {}
        for node in program.graph.nodes:
            step = program.partition.steps.get(node)
            inputs = [*node.all_input_nodes, *(step.operands if step else ())]
            self._last_uses |= dict.fromkeys(inputs, node)

    def compare(self, args: Sequence[Any], is_thorough: bool) -> None:
        """Raises `Failure` for the first wrong step.

        Unless it `is_thorough`, it takes only the first of each kind. That one is also given
        generated operands, once, since real masks may hide nothing and real biases may be zero.
        """
        program, seen = self._program, set()
        number = partial(program.shapes.evaluate, sizes=program.shapes.read(args))
        values = dict(zip(program.inputs, args, strict=True))
        with torch.autocast(self._target.device.type, enabled=False), GivingWay():
            for node in (
                it for it in program.graph.nodes if it.op not in ("placeholder", "output")
            ):
                values[node] = evaluate(program, node, values)
                step = program.partition.steps.get(node)
                if step and (step.kind not in seen or (is_thorough and not step.is_view)):
                    seen.add(step.kind)
                    operands = {it: values[it] for it in step.operands}
                    self._compare(step, operands, number, values[node], "the model's own")
                    if step.kind not in self._generated:
                        self._generated.add(step.kind)
                        self._compare_generated(step, operands, number)
                for used in [*node.all_input_nodes, *(step.operands if step else ())]:
                    if self._last_uses[used] is node:
                        values.pop(used, None)

    def _compare_generated(
        self, step: Step, real: dict[Node, torch.Tensor], number: Callable[[Any], Any]
    ) -> None:
        found = index_bounds(step.operation, step.args, lambda it: real[it].shape)
        bounds = {} if step.is_view else dict(found or ())
        for magnitude in MAGNITUDES[1:2] if step.is_view else MAGNITUDES:
            operands = {
                node: self._generate(step, node, it, bounds.get(node), magnitude)
                for node, it in real.items()
            }
            try:
                expected = step.in_torch(operands, number)
            except (RuntimeError, IndexError):
                continue
            self._compare(step, operands, number, expected, "generated")

    def _generate(
        self, step: Step, node: Node, like: torch.Tensor, bound: int | None, magnitude: float
    ) -> torch.Tensor:
        count, random = len(memory_of(like)), self._random
        is_mask = "scaled_dot_product" in str(step.operation) and node not in step.args[:3]
        if bound is not None:
            values = torch.randperm(bound, generator=random)[torch.arange(count) % bound]
            if counts_from_the_end(step.operation):
                values[::2] -= bound
        elif like.dtype == torch.bool:
            values = torch.rand(count, generator=random) < 0.5
        elif count > MAX_GENERATED and not is_mask:
            return like
        elif like.is_floating_point():
            values = torch.randn(count, generator=random) * magnitude
        else:
            values = torch.randint(-3, 50, (count,), generator=random)
        if is_mask:
            values[torch.rand(count, generator=random) < HOLES] = -math.inf
        generated = values.to(like.device, like.dtype).as_strided(like.shape, like.stride())
        if is_mask:
            # torch's kernels do not agree on a query that sees no key.
            generated[..., 0].fill_(0)
        return generated

    def _compare(
        self,
        step: Step,
        operands: dict[Node, torch.Tensor],
        number: Callable[[Any], Any],
        expected: torch.Tensor,
        source: str,
    ) -> None:
        runtime, device = self._target.runtime, self._target.device

        def ours() -> torch.Tensor:
            tensors = {node: runtime.from_dlpack(it) for node, it in operands.items()}
            return torch.from_dlpack(step.lower(Lowering(runtime, device), tensors, number))

        where = f"`{step.node.name}` ({step.operation}), on {source} operands,"
        try:
            got = attempt(device_at(device), ours, (), {})
        except Failure as failure:
            raise Failure(f"{where} fails: {failure}") from None
        if (got.shape, got.dtype) != (expected.shape, expected.dtype):
            raise Failure(f"{where} is {got.dtype} {list(got.shape)}, and torch's is not")
        if (got.data_ptr(), got.stride()) == (expected.data_ptr(), expected.stride()):
            return
        tolerance = TOLERANCES.get(expected.dtype, 0.0)
        error, at = _error(got, expected)
        if error > tolerance and not _is_rounding(step, operands, number, got, expected):
            ours, theirs = got.flatten()[at].item(), expected.flatten()[at].item()
            raise Failure(f"{where} has {ours} as element {at}, where torch has {theirs}")


def _is_rounding(
    step: Step,
    operands: dict[Node, torch.Tensor],
    number: Callable[[Any], Any],
    got: torch.Tensor,
    expected: torch.Tensor,
) -> bool:
    if expected.dtype not in TOLERANCES:
        return False
    wide = {node: it.double() if it.is_floating_point() else it for node, it in operands.items()}
    try:
        exact = step.in_torch(wide, number)
    except RuntimeError:
        return False
    own = _error(expected, exact)[0]
    allowed = MAX_ERROR_RATIO * own if math.isfinite(own) else 0.0
    return _error(got, exact)[0] <= max(TOLERANCES[expected.dtype], allowed)


def _error(got: torch.Tensor, expected: torch.Tensor) -> tuple[float, int]:
    """The greatest relative difference, and its place. Small elements count as typical ones."""
    if torch.equal(got, expected):
        return 0.0, 0
    got, expected = got.flatten(), expected.flatten()
    if not expected.is_floating_point():
        return math.inf, int((got != expected).byte().argmax())
    sample = expected[:: len(expected) // SAMPLED | 1].double().abs()
    sample = sample[(sample > 0) & (sample < SENTINEL)]
    typical = max(float(sample.mean()) if len(sample) else 0.0, torch.finfo(got.dtype).tiny)
    worst, wide = (0.0, 0), torch.promote_types(expected.dtype, torch.float32)
    chunk = CHUNK if expected.is_cpu else len(expected)
    for start in range(0, len(expected), chunk):
        a, b = (it[start : start + chunk].to(wide) for it in (got, expected))
        errors = (a - b).abs_().div_(b.abs().clamp_(min=typical))
        if not errors.sum().isfinite():
            is_same = (a == b) | (a.isnan() & b.isnan())
            errors = errors.nan_to_num_(math.inf, math.inf).masked_fill_(is_same, 0)
        if (error := float(errors.max())) > worst[0]:
            worst = error, start + int(errors.argmax())
    return worst
