"""The candidate: a graph in ATen's operations, whose parts kernelyard runs."""

import hashlib
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import RestartAnalysis
from torch._guards import TracingContext
from torch.fx import GraphModule, Node

from .. import _native
from .._function import describe_failure
from .._operation.device import Unsupported
from .._operation.trials import FirstRun
from .._runtime import Runtime
from .._version import Version
from ._lowering import require
from ._mappings import DECOMPOSED
from ._part import Part, Target
from ._partition import Partition
from ._replays import Replays
from ._shapes import Shapes, Sizes
from ._step import is_update, nested

NEEDS_GRADIENT = "it needs gradients, and kernelyard is for inference; use torch.no_grad()"
NEEDS_RANDOM = "it draws random numbers, and kernelyard is for inference; use model.eval()"
WRITES_SHARED = "it writes an input that shares another's memory"


class Weights:
    """The tensors that stay where they are from call to call, and what was recorded on them.

    Recordings read their memory, so they see any change of their values.
    """

    def __init__(self, tensors: list[torch.Tensor], forget: Callable[[Any], object]) -> None:
        """`forget` is called when one of them dies, since this keeps its memory."""
        self.tensors = [it.detach() for it in tensors]
        self.addresses = _native.addresses(tensors)
        self.storages = {it.untyped_storage().data_ptr() for it in tensors}
        self.apart: set[tuple[Sizes, bytes]] = set()
        """The sizes and addresses of other inputs, with which no written one overlapped."""
        self.recordings: dict[Part, Replays] = {}
        self.first_runs: dict[Hashable, FirstRun] = {}
        self.has_moved = False
        """Whether a trial has found one elsewhere. Other weights may have its old address."""
        self._owners = [weakref.ref(it, forget) for it in tensors]

    def is_of(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Whether it was made for these very tensors, wherever their memory is now."""
        return all(own() is it for own, it in zip(self._owners, tensors, strict=True))


# torch's wrapper passes on only the graph's own inputs.
_call: ContextVar[tuple[Weights, int, bool]] = ContextVar("call")


class Program:
    """Raises `Unsupported` for a graph that only torch may run."""

    def __init__(
        self, module: GraphModule, examples: Sequence[Any], runtime: Runtime, device: torch.device
    ) -> None:
        traced, self.written = self._trace(module, examples)
        self.module, self.graph = traced, traced.graph
        self.graph.eliminate_dead_code()
        for node in self.graph.nodes:
            _require_repeatable(node)
        self.inputs = [it for it in self.graph.nodes if it.op == "placeholder"]
        self.shapes = Shapes([it.meta.get("val") for it in self.inputs])
        self.target = Target(runtime, device, self.shapes)

        sources = [it for it in module.graph.nodes if it.op == "placeholder"]
        self.weights = [
            at
            for at, (source, example) in enumerate(zip(sources, examples, strict=True))
            if _is_static(source, example)
            and at not in self.written
            and not self.shapes.type_of(self.inputs[at].meta["val"]).varying_axes()
        ]
        """The places of the weights among the inputs."""
        places = {self.inputs[at]: place for place, at in enumerate(self.weights)}
        self.partition = Partition(self.graph, self.target, places)
        self._in_torch = self.partition.module(traced)
        self.version = self._version(module)
        self.faults: list[str] = []
        """The steps that have been found wrong."""

    def run(self, weights: Weights, args: Sequence[Any], calls: int, serves: bool = False) -> Any:
        """Unless its last part has `updates`, it changes an argument only once all have run.

        It stands for so many `calls`. That is 0 for a run that is timed whole, since what the
        runtime does to learn would spoil the time. It `serves` if its results go to the caller.
        """
        token = _call.set((weights, calls, serves))
        try:
            return self._wrapped(*args)
        finally:
            _call.reset(token)

    def writable(self, args: Sequence[Any]) -> list[Any]:
        """The same arguments, with copies of those that a call changes."""
        written = set(self.written)
        return [copied(it) if at in written else it for at, it in enumerate(args)]

    def _trace(self, module: GraphModule, examples: Sequence[Any]) -> tuple[GraphModule, list[int]]:
        """The graph as a pure function with any updates at its end, and the inputs that change."""
        found: list[Any] = []

        def for_inference(traced: GraphModule, _: Any) -> Callable[[list[Any]], Any]:
            found.extend([traced, TracingContext.get().fw_metadata])
            return _boxed(self._run)

        def for_training(traced: GraphModule, _: Any) -> Callable[[list[Any]], Any]:
            return _boxed(lambda args: traced(*args))

        compile = aot_autograd(
            fw_compiler=for_training,
            inference_compiler=for_inference,
            decompositions=get_decompositions(DECOMPOSED),
            keep_inference_input_mutations=True,
        )
        try:
            self._wrapped = compile(module, examples)
        except RestartAnalysis:
            raise
        except Exception as error:
            why = describe_failure(error).partition("\n")[0]
            raise Unsupported(f"torch cannot trace it down to its operators: {why}") from None
        require(bool(found), NEEDS_GRADIENT)
        traced, metadata = found
        count = sum(it.op == "placeholder" for it in traced.graph.nodes)
        require(not metadata.tokens, "it has side effects, which a trial would repeat")
        require(count == len(examples), "it has inputs that torch merges or adds")
        require(not any(it.mutates_metadata for it in metadata.input_info), "it resizes an input")
        written = [at for at, it in enumerate(metadata.input_info) if it.mutates_data]
        require(not overlaps(dict(enumerate(examples)), written), WRITES_SHARED)
        return traced, written

    def _run(self, args: list[Any]) -> Any:
        weights, calls, serves = _call.get()
        sizes, parts = self.shapes.read(args), self.partition.parts

        def run_part(number: int, *inputs: torch.Tensor) -> list[torch.Tensor]:
            part = parts[number]
            return part.run(weights.recordings, weights.tensors, sizes, inputs, calls, serves)

        return self._in_torch(run_part, *args)

    def _version(self, module: GraphModule) -> str:
        """A hash of all that a proof depends on. It is the same in another process."""
        steps = self.partition.steps
        facts: list[object] = [torch.__version__, _source_hash(), self.weights, self.written]
        facts += [Version(it).text for it in dict.fromkeys(it.mapping for it in steps.values())]
        numbers = {node: number for number, node in enumerate(self.graph.nodes)}
        for node in self.graph.nodes:
            value, given = node.meta.get("val"), [node.args, dict(node.kwargs)]
            if isinstance(value, torch.Tensor):
                value = value.dtype, value.shape, value.stride()
            given = nested(lambda it: numbers[it] if isinstance(it, Node) else repr(it), given)
            target = None if node.op == "placeholder" else str(node.target)
            facts.append(
                (target, given, node in steps, value if node.op == "placeholder" else None)
            )
        facts += [self.shapes.guards, len(module.graph.nodes)]
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def overlaps(
    args: Mapping[int, Any], written: Sequence[int], others: Set[int] = frozenset()
) -> bool:
    """Whether a written input has the storage of another. A pure function would not show that."""
    tensors = ((at, it) for at, it in args.items() if isinstance(it, torch.Tensor))
    storages = {at: it.untyped_storage().data_ptr() for at, it in tensors}
    counts = Counter(storages.values())
    return any(storages[at] in others or counts[storages[at]] > 1 for at in written)


def copied(x: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides."""
    return memory_of(x).clone().as_strided(x.shape, x.stride())


def memory_of(x: torch.Tensor) -> torch.Tensor:
    """From its first element to its last."""
    last = sum((length - 1) * stride for length, stride in zip(x.shape, x.stride(), strict=True))
    return x.detach().as_strided([last + 1 if x.numel() else 0], [1])


def _boxed(function: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    def call(args: list[Any]) -> Any:
        return function(args)

    call._boxed_call = True  # type: ignore[attr-defined]
    return call


def _is_static(source: Node, example: Any) -> bool:
    """Dynamo marks a module's buffers, and whatever `mark_static_address` was given."""
    is_marked = source.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return isinstance(example, torch.nn.Parameter) or bool(is_marked)


def _require_repeatable(node: Node) -> None:
    """Trials run a graph again, on another thread."""
    operation: Any = node.target
    require(not isinstance(operation, torch._ops.HigherOrderOperator), f"it uses {operation}")
    if not isinstance(operation, torch._ops.OpOverload):
        return
    require("c10d" not in operation.namespace, "it communicates with other processes")
    if torch.Tag.nondeterministic_seeded in operation.tags:
        names = [it.name for it in operation._schema.arguments]
        given = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
        require("dropout_p" in names and not given.get("dropout_p"), NEEDS_RANDOM)
    require(is_update(node) or not operation._schema.is_mutable, f"it uses {operation}")
    is_known = operation.namespace in ("aten", "prims")
    require(is_known or bool(node.users), "it has side effects, which a trial would repeat")


@cache
def _source_hash() -> str:
    files = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(it.read_bytes() for it in files)).hexdigest()
