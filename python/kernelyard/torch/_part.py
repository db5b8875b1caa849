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
from ._lowering import Lowering, inverse
from ._replays import Replays
from ._shapes import Shapes, Sizes, TensorType
from ._step import Step, is_update, nested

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
        updates: Mapping[Node, Step],
        hides_bad_index: bool = False,
    ) -> None:
        """`weights` has the place of each of the graph's weights among them. `updates` has the
        inputs that it overwrites, each with the step that gives its new value. It `hides_bad_index`
        if the graph may lose the NaN that shows one.
        """
        self._updates = updates
        self._hides_bad_index = hides_bad_index
        self._target = target
        self._steps = steps
        self.outputs = outputs
        made = {step.node for step in steps}
        given = {
            node: it for step in steps for node, it in step.operands.items() if node not in made
        }
        given |= {node: target.shapes.type_of(node.meta["val"]) for node in updates}
        self.inputs: dict[Node, TensorType] = {n: it for n, it in given.items() if n not in weights}
        self._weights = {node: weights[node] for node in given if node in weights}
        # A recording takes each input for contiguous, so it gets their axes in that order.
        self._stored = [it.stored() for it in self.inputs.values()]
        self._varying = [it.varying_axes() for it in self._stored]
        orders = (it.order for it in self.inputs.values())
        self._orders = [None if list(it) == sorted(it) else it for it in orders]
        self._expressions = list({it: None for step in steps for it in step.expressions})
        self._scalars = lru_cache(MAX_REMEMBERED)(
            lambda sizes: [target.shapes.evaluate(it, sizes) for it in self._expressions]
        )

    def run(
        self,
        recordings: dict["Part", Replays],
        weights: Sequence[torch.Tensor],
        sizes: Sizes,
        inputs: Sequence[torch.Tensor],
        weight: int,
        serves: bool,
    ) -> list[torch.Tensor]:
        """Its results are new at each call, and lie in memory as torch's own would."""
        given, scalars = [], self._scalars(sizes)
        for x, order, axes in zip(inputs, self._orders, self._varying, strict=True):
            x = x.permute(order) if order else x
            # Where lengths change, so may the gaps between rows, and so which views can be made.
            given.append(x.contiguous() if axes else x)
        if self not in recordings:
            recordings[self] = self._recorded(weights, given, scalars)
        if serves:
            return recordings[self].serve(given, scalars, weight, sizes)
        return recordings[self].replay(given, scalars, weight)

    def try_out(self) -> None:
        """Raises whatever recording it would. It needs no data, and so takes no weights."""
        target, sizes = self._target, self._target.shapes.traced
        out, outside = (Lowering(target.runtime, target.device) for _ in range(2))
        examples = [
            outside.constant(0, it.dtype).broadcast_to(target.shapes.shape(it, sizes))._handle
            for it in self._stored
        ]
        with target.runtime._handle.record("torch") as recording:
            self._record(out, recording, (), examples, self._scalars(sizes))

    def _recorded(
        self, weights: Sequence[torch.Tensor], given: Sequence[torch.Tensor], scalars: Sequence[Any]
    ) -> Replays:
        runtime, device = self._target.runtime, self._target.device
        out, examples = Lowering(runtime, device), [import_array(runtime._handle, x) for x in given]
        with runtime._handle.record("torch") as recording:
            outputs = self._record(out, recording, weights, examples, scalars)
            named = [(it.node.name, x._handle) for it, x in zip(self.outputs, outputs, strict=True)]
            graph = recording.finish(named)
        # A GPU reports a bad index late. Unless NaN shows it meanwhile, a call waits for that.
        waits = self._hides_bad_index or out.hides_bad_index
        is_written = [it in self._updates for it in self.inputs]
        return Replays(runtime, device, graph, out.borrowed, is_written, waits)

    def _record(
        self,
        out: Lowering,
        recording: _native.Recording,
        weights: Sequence[torch.Tensor],
        examples: Sequence[_native.Tensor],
        scalars: Sequence[Any],
    ) -> list[Tensor]:
        runtime = self._target.runtime
        # Each run begins by checking the addresses of all the weights at once.
        tensors = {
            node: Tensor(import_array(runtime._handle, weights[at], False), runtime._handle)
            for node, at in self._weights.items()
        }
        for node, like, axes in zip(self.inputs, examples, self._varying, strict=True):
            stored = Tensor(recording.tensor(node.name, like, axes), runtime._handle)
            tensors[node] = stored.permute(inverse(self.inputs[node].order))
        symbols = {
            it: Symbol(recording.scalar(str(it), value), it.kind)
            for it, value in zip(self._expressions, scalars, strict=True)
        }
        with_memory = self._lower(out, tensors, symbols)

        def result(step: Step) -> Tensor:
            stored = tensors[step.node].permute(step.type.order)
            if not (step.node in with_memory and stored.is_contiguous()):
                stored = out.call("copy", x=stored)
            return stored.permute(inverse(step.type.order))

        results = [result(step) for step in self.outputs]
        # A new value may be a view of another input, so all are taken before any is written.
        changes = [
            (tensors[node], result(step))
            for node, step in self._updates.items()
            if tensors[step.node] is not tensors[node]
        ]
        for old, new in changes:
            out.call("copy", x=new, out=old)
        out.finish()
        return results

    def _lower(
        self, out: Lowering, tensors: dict[Node, Tensor], symbols: Mapping[Any, Symbol]
    ) -> set[Node]:
        """Adds each step's result to `tensors`. Returns those whose result has its own memory."""
        replaced = {step: node for node, step in self._updates.items()}
        with_memory: set[Node] = set()
        # Each of a model's layers may compute the same mask again.
        firsts: dict[str, Node] = {}
        same: dict[Node, Node] = {}
        for step in self._steps:
            operands = nested(
                lambda it: same.get(it, it) if isinstance(it, Node) else it,
                [step.args, step.kwargs],
            )
            first = same[step.node] = firsts.setdefault(f"{step.kind} {operands}", step.node)
            if first is not step.node:
                tensors[step.node] = tensors[first]
                continue
            old, jobs, out.disposable = replaced.get(step), out.jobs, None
            if old is not None and old in step.operands:
                # An idiom reads past the nodes that spell it.
                users = [*old.users, *(it.node for it in self._steps if old in it.operands)]
                readers = (it for it in users if it is not step.node and not is_update(it))
                out.disposable = tensors[old] if with_memory.issuperset(readers) else None
            tensors[step.node] = step.lower(out, tensors, symbols.__getitem__)
            if out.jobs > jobs and tensors[step.node] is not out.disposable:
                with_memory.add(step.node)
        return with_memory
