"""The back end's options, and the graphs that only torch may run."""

import itertools
import logging
import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from .. import _native
from .._operation.device import Unsupported
from .._operation.index import process_runtime
from .._operation.torch_device import ARRAY_TYPES, device_at
from .._runtime import Runtime
from ._compiled import CompiledGraph, TorchGraph
from ._lowering import require
from ._program import NEEDS_GRADIENT, NEEDS_RANDOM, Program
from ._report import Report

# Dynamo's functions that change what all threads see.
_GLOBAL_STATE = re.compile(r"sdpa_kernel|deterministic|stream", re.IGNORECASE)

_numbers = itertools.count(1)
_graphs: weakref.WeakValueDictionary[int, TorchGraph] = weakref.WeakValueDictionary()
_said: set[str] = set()


def backend(
    module: GraphModule,
    examples: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """What `torch.compile(model, backend="kernelyard")` calls with each graph.

    The option `runtime` takes the place of the one for the whole process.
    """
    runtime = _read(options or {}, mode)
    number = next(_numbers)
    name = f"graph {number}{_origin(module)}"
    # Dynamo leaves its code to be generated at the first call, which may be on any thread.
    _ = module.code
    outputs = [_example(it) for it in module.graph.output_node().args[0]]
    try:
        require(
            not any(getattr(it, "requires_grad", False) for it in _made(module)), NEEDS_GRADIENT
        )
        device = _device(module, examples)
        runtime = runtime or process_runtime()
        own = device_at(device).name
        require(own in runtime._handle.device_names(), f"its runtime lacks the device {own}")
        program = Program(module, examples, runtime, device)
        graph: TorchGraph = CompiledGraph(name, module.forward, outputs, program)
    except (Unsupported, _native.ShutDownError) as why:
        graph = TorchGraph(name, module.forward, str(why))
        if str(why) in {NEEDS_GRADIENT, NEEDS_RANDOM} - _said:
            _said.add(str(why))
            logging.getLogger("kernelyard").warning("torch runs a compiled graph, since %s", why)
    _graphs[number] = graph
    return graph


def explain() -> Report:
    """For each graph that torch has compiled: what serves it, what stays in torch, and why."""
    return Report(graph.report() for _, graph in sorted(_graphs.items()))


def _read(options: Mapping[str, Any], mode: str | None) -> Runtime | None:
    runtime = options.get("runtime")
    if mode is not None:
        raise _native.ConfigError(f"the back end `kernelyard` has no modes, such as `{mode}`")
    for name in options.keys() - {"runtime"}:
        raise _native.ConfigError(f"there is no option `{name}`; there is only `runtime`")
    if runtime is not None and not isinstance(runtime, Runtime):
        raise TypeError(f"the option `runtime` must be a Runtime, not {type(runtime).__name__}")
    return runtime


def _device(module: GraphModule, examples: Sequence[Any]) -> torch.device:
    """The one that the graph's work is on. A card's graph may have numbers on the host too."""
    for it in examples:
        is_plain = type(it) in ARRAY_TYPES and it.layout == torch.strided and not it.is_neg()
        is_number = isinstance(it, int | float | torch.SymInt | torch.SymFloat)
        require(is_plain or is_number, f"an input is a {type(it).__name__} of no plain memory")
    require(not torch._C._are_functorch_transforms_active(), "it is inside a transform")
    for node in module.graph.nodes:
        name = getattr(node.target, "__name__", "")
        require(not _GLOBAL_STATE.search(name), f"it calls {name}, which a trial must not")
    values = map(_example, module.graph.nodes)
    found = {it.device for it in values if isinstance(it, torch.Tensor)}
    found = found - {torch.device("cpu")} or {torch.device("cpu")}
    require(len(found) == 1, "its tensors are on several cards")
    device: torch.device = found.pop()
    return device


def _made(module: GraphModule) -> list[Any]:
    """The results that are not simply inputs."""
    results = module.graph.output_node().all_input_nodes
    return [_example(it) for it in results if it.op != "placeholder"]


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def _origin(module: GraphModule) -> str:
    traces = (it.meta.get("stack_trace") or "" for it in module.graph.nodes)
    places = (re.search(r'([^/\\"]+)", line (\d+), in (\S+)', it) for it in traces)
    return next((f" ({it[3]} at {it[1]}:{it[2]})" for it in places if it), "")
