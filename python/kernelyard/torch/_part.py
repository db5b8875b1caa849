"""Steps that are recorded once for each set of weights, and replayed as one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch.fx import Node

from .. import _native
from .._dlpack import import_array
from .._runtime import Runtime
from .._symbol import Symbol
from .._tensor import Tensor
from ._lowering import Lowering
from ._shapes import Shapes, Sizes, TensorType
from ._step import Step

# The sizes for which a part remembers the values of its expressions.
MAX_REMEMBERED = 1024


@dataclass(frozen=True)
class Target:
    """Where a graph runs, and what its sizes are."""

    runtime: Runtime
    device: torch.device
    shapes: Shapes


class Part:
    def __init__(
        self,
        target: Target,
        steps: Sequence[Step],
        outputs: Sequence[Step],
        weights: Mapping[Node, int],
    ) -> None:
        """`weights` has the place of each of the graph's weights among them."""
        self._target = target
        self._steps = steps
        self.outputs = outputs
        made = {step.node for step in steps}
        given = {
            node: it for step in steps for node, it in step.operands.items() if node not in made
        }
        self.inputs: dict[Node, TensorType] = {n: it for n, it in given.items() if n not in weights}
        self._weights = {node: weights[node] for node in given if node in weights}
        self._varying = [it.varying_axes() for it in self.inputs.values()]
        self._expressions = list({it: None for step in steps for it in step.expressions})
        self._scalars = lru_cache(MAX_REMEMBERED)(
            lambda sizes: [target.shapes.evaluate(it, sizes) for it in self._expressions]
        )

    def run(
        self,
        recordings: dict["Part", _native.Graph],
        weights: Sequence[torch.Tensor],
        sizes: Sizes,
        inputs: Sequence[torch.Tensor],
    ) -> list[torch.Tensor]:
        """Its results are new at each call, and lie in memory as torch's own would."""
        runtime, scalars = self._target.runtime, self._scalars(sizes)
        handle = runtime._handle
        # Where lengths change, so may the gaps between rows, and with them which views can be made.
        handles = [
            import_array(handle, it.contiguous() if axes else it)
            for it, axes in zip(inputs, self._varying, strict=True)
        ]
        if self not in recordings:
            with handle.record("torch") as recording:
                outputs = self._record(recording, weights, handles, scalars)
                named = [
                    (it.node.name, x._handle) for it, x in zip(self.outputs, outputs, strict=True)
                ]
                recordings[self] = recording.finish(named)
        results = recordings[self].replay([*handles, *scalars], runtime._options)
        return [torch.from_dlpack(Tensor(it, handle)) for it in results]

    def try_out(self) -> None:
        """Raises whatever recording it would. It needs no data, and so takes no weights."""
        target, sizes = self._target, self._target.shapes.traced
        out = Lowering(target.runtime, target.device)
        examples = [
            out.constant(0, it.dtype).broadcast_to(target.shapes.shape(it, sizes))._handle
            for it in self.inputs.values()
        ]
        with target.runtime._handle.record("torch") as recording:
            self._record(recording, (), examples, self._scalars(sizes))

    def _record(
        self,
        recording: _native.Recording,
        weights: Sequence[torch.Tensor],
        examples: Sequence[_native.Tensor],
        scalars: Sequence[Any],
    ) -> list[Tensor]:
        runtime = self._target.runtime
        out = Lowering(runtime, self._target.device)
        tensors = {node: runtime.from_dlpack(weights[at]) for node, at in self._weights.items()}
        for node, like, axes in zip(self.inputs, examples, self._varying, strict=True):
            tensors[node] = Tensor(recording.tensor(node.name, like, axes), runtime._handle)
        symbols = {
            it: Symbol(recording.scalar(str(it), value), it.kind)
            for it, value in zip(self._expressions, scalars, strict=True)
        }
        has_own_memory = {}
        for step in self._steps:
            jobs = out.jobs
            tensors[step.node] = step.lower(out, tensors, symbols.__getitem__)
            has_own_memory[step] = out.jobs > jobs

        results = []
        for step in self.outputs:
            order = step.type.order
            stored = tensors[step.node].permute(order)
            if not (has_own_memory[step] and stored.is_contiguous()):
                stored = out.call("copy", x=stored)
            results.append(stored.permute([order.index(axis) for axis in range(len(order))]))
        return results
