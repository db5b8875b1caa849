"""An operation inside `torch.compile`, where it becomes a custom operator of the graph.

The graph then makes an ordinary call each time that it runs, so the choice can still change.
"""

import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo import allow_in_graph
from torch.fx.experimental.symbolic_shapes import guard_scalar

from .._nesting import Nesting, flatten, rebuild
from .._version import Version

_library = torch.library.Library("kernelyard", "FRAGMENT")  # type: ignore[no-untyped-call, unused-ignore]
_numbers = itertools.count()
_latest = threading.local()
_operators: dict[tuple[Any, ...], Callable[[list[Any]], Any] | None] = {}

# A graph's own CUDA graph would freeze the choice, and hold the memory of trials' copies.
_TAGS = tuple(it for it in [getattr(torch.Tag, "cudagraph_unsafe", None)] if it is not None)


def call(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Dynamo traces this."""
    leaves: list[Any] = []
    flatten((args, kwargs), leaves)
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    if not tensors or (torch.is_grad_enabled() and any([it.requires_grad for it in tensors])):
        return operation._reference(*args, **kwargs)
    if _has_tensors(operation._reference):
        return operation._reference(*args, **kwargs)
    value = _opaque(operation._number, args, kwargs)
    return _with_dicts(value, _latest_keys())


@torch.compiler.assume_constant_result  # type: ignore[misc, untyped-decorator, unused-ignore]
def _has_tensors(reference: Callable[..., Any]) -> bool:
    """Whether it uses tensors besides its arguments. An operator would hide those."""
    return Version(reference).has_tensors


@torch.compiler.assume_constant_result  # type: ignore[misc, untyped-decorator, unused-ignore]
def _latest_keys() -> Any:
    """Those of the result that Dynamo has just traced."""
    return _latest.keys


@allow_in_graph  # type: ignore[misc, untyped-decorator, unused-ignore]
def _opaque(number: int, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Dynamo puts this in the graph as it is, and calls it first on tensors that hold no data."""
    from .decorator import FUNCTIONS

    operation = FUNCTIONS[guard_scalar(number)]
    definition = operation._index.definition
    leaves: list[Any] = []
    owners: list[str] = []
    for name, value in definition.named(args, kwargs):
        flatten(_plain(value), leaves)
        owners += [name] * (len(leaves) - len(owners))
    nesting = flatten((_plain(tuple(args)), _plain(kwargs)), [])
    # Each becomes an argument of the operator, with this type. Any other leaf is part of it.
    types = [_schema_type(leaf) for leaf in leaves]
    constants = tuple((type(it), it) for it, kind in zip(leaves, types, strict=True) if not kind)
    key = operation._number, nesting, tuple(types), constants
    if key not in _operators:
        written = [
            kind == "Tensor" and it in definition.writes
            for it, kind in zip(owners, types, strict=True)
        ]
        _operators[key] = _define(operation, nesting, leaves, types, written)
    operator = _operators[key]
    value = operator(leaves) if operator else operation._reference(*args, **kwargs)
    value, _latest.keys = _without_dicts(value)
    return value


def _without_dicts(value: Any) -> tuple[Any, Any]:
    """A graph's node can return no dict. Gives lists in their place, and what undoes that."""
    if type(value) not in (dict, list, tuple):
        return value, None
    parts = [_without_dicts(it) for it in (value.values() if type(value) is dict else value)]
    items, inner = [item for item, _ in parts], tuple(keys for _, keys in parts)
    if type(value) is dict:
        return items, (tuple(value), inner)
    return type(value)(items), (None, inner)


def _with_dicts(value: Any, keys: Any) -> Any:
    if keys is None:
        return value
    items = [_with_dicts(item, inner) for item, inner in zip(value, keys[1], strict=True)]
    if keys[0] is not None:
        return dict(zip(keys[0], items, strict=True))
    return tuple(items) if isinstance(value, tuple) else items


def _define(
    operation: Any, nesting: Nesting, examples: list[Any], types: list[str], written: list[bool]
) -> Callable[[list[Any]], Any] | None:
    """Defines an operator, and returns a function of a call's leaves that uses it.

    Returns `None` if the result holds more than an operator can return.
    """
    constants = [None if kind else leaf for leaf, kind in zip(examples, types, strict=True)]

    def run(function: Callable[..., Any], given: Sequence[Any]) -> tuple[Nesting, list[Any]]:
        rest = iter(given)
        leaves = (next(rest) if kind else it for it, kind in zip(constants, types, strict=True))
        args, kwargs = rebuild(nesting, leaves)
        value = function(*args, **kwargs)
        results: list[Any] = []
        return flatten(tuple(value) if hasattr(value, "n_fields") else value, results), results

    def passed(leaves: list[Any]) -> list[Any]:
        return [leaf for leaf, kind in zip(leaves, types, strict=True) if kind]

    result_nesting, results = run(operation._reference, passed(examples))
    tensors = [it for it in examples if isinstance(it, torch.Tensor)]
    sources = [
        next((at for at, it in enumerate(examples) if it is result), None) for result in results
    ]
    made = [at for at, it in enumerate(results) if it is not None and sources[at] is None]
    for result in (results[index] for index in made):
        if not isinstance(result, torch.Tensor):
            return None
        if any(torch._C._is_alias_of(result, tensor) for tensor in tensors):
            return None

    def implement(function: Callable[..., Any]) -> Callable[..., Any]:
        def implementation(*given: Any) -> Any:
            values = run(function, given)[1]
            # The graph counts on one layout, whichever candidate serves.
            outputs = [values[at].contiguous() for at in made]
            return outputs[0] if len(outputs) == 1 else tuple(outputs) or None

        return implementation

    name = f"operation_{next(_numbers)}"
    kinds = (f"Tensor(t{at}!)" if written[at] else kind for at, kind in enumerate(types))
    parameters = ", ".join(f"{kind} leaf{at}" for at, kind in enumerate(kinds) if kind)
    _library.define(f"{name}({parameters}) -> ({', '.join(['Tensor'] * len(made))})", tags=_TAGS)  # type: ignore[no-untyped-call, unused-ignore]
    _library.impl(name, implement(operation), "CompositeExplicitAutograd")  # type: ignore[no-untyped-call, unused-ignore]
    torch.library.register_fake(
        f"kernelyard::{name}", implement(operation._reference), lib=_library
    )
    operator = getattr(torch.ops.kernelyard, name).default

    def apply(leaves: list[Any]) -> Any:
        value = operator(*passed(leaves))
        outputs = dict(zip(made, [value] if len(made) == 1 else value or (), strict=True))
        parts = (
            outputs.get(at) if source is None else leaves[source]
            for at, source in enumerate(sources)
        )
        return rebuild(result_nesting, parts)

    return apply


def _schema_type(leaf: Any) -> str:
    if isinstance(leaf, torch.Tensor):
        return "Tensor"
    if isinstance(leaf, bool | torch.SymBool):
        return "bool"
    if isinstance(leaf, int | torch.SymInt):
        return "SymInt"
    return "float" if isinstance(leaf, float | torch.SymFloat) else ""


def _plain(value: Any) -> Any:
    """A graph has lists and dicts of its own kinds."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if type(value) is tuple or isinstance(value, torch.Size):
        return tuple(_plain(item) for item in value)
    return value
