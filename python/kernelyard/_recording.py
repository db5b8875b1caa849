"""One run of a graph's function, on stand-ins for its arguments."""

import gc
import inspect
import operator
from collections.abc import Callable, Hashable
from enum import Enum
from typing import Any

import numpy as np

from . import _native
from ._dlpack import import_array, is_foreign
from ._nesting import flatten, leaf_names, rebuild
from ._symbol import Symbol
from ._symbol_guard import guard_symbols
from ._tensor import ArrayCopy, Tensor, copy_to_tensor

# Arguments of these types are part of a recording, so another value records again.
_CONSTANTS = (type(None), bool, str, Enum, type, np.dtype)
_NUMBERS = (int, float)


class Arguments:
    """A call's arguments, taken apart. Arrays are copied, and NumPy's numbers made Python's."""

    __slots__ = ("_function", "_given", "leaves", "nesting")

    def __init__(
        self,
        runtime: _native.Runtime,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        self._function, self._given = function, (args, kwargs)
        self.leaves: list[Any] = []
        self.nesting = flatten(self._given, self.leaves)
        for place, leaf in enumerate(self.leaves):
            if type(leaf) is not Tensor and type(leaf) not in _NUMBERS:
                try:
                    self.leaves[place] = _converted(runtime, leaf)
                except (TypeError, _native.CallError) as error:
                    where = f"the graph `{name_of(function)}`: `{self.names()[place]}`"
                    raise type(error)(f"{where}: {error}") from None

    def split(self) -> tuple[Hashable, list[Any]]:
        """What must be the same for a recording to serve, and the inputs that may change."""
        fixed: list[object] = [self.nesting]
        inputs = []
        for leaf in self.leaves:
            kind = type(leaf)
            if isinstance(leaf, Tensor):
                handle = leaf._handle
                layout = *handle.shape(), handle.is_contiguous()
                fixed.append((kind, layout, handle.dtype(), leaf._struct))
                inputs.append(handle)
            elif kind in _NUMBERS:
                fixed.append(kind)
                inputs.append(leaf)
            elif kind is Symbol:
                raise _native.CallError("a symbol can be used only in the recording that made it")
            else:
                fixed.append((kind, leaf))
        return tuple(fixed), inputs

    def names(self) -> list[str]:
        """The name of each leaf, for errors."""
        args, kwargs = self._given
        parameters = inspect.signature(self._function).parameters.values()
        known = [it.name for it in parameters if it.kind <= it.POSITIONAL_OR_KEYWORD]
        names = [known[at] if at < len(known) else f"argument {at + 1}" for at in range(len(args))]
        named = [*zip(names, args, strict=True), *kwargs.items()]
        return [each for name, value in named for each in leaf_names(value, name)]

    def call_with(self, leaves: list[Any]) -> Any:
        """Calls the function, with these leaves in place of the caller's."""
        args, kwargs = given = rebuild(self.nesting, iter(leaves))
        result = self._function(*args, **kwargs)
        after: list[Any] = []
        if flatten(given, after) != self.nesting or not all(map(operator.is_, leaves, after)):
            raise TypeError(
                f"the graph `{name_of(self._function)}` changed a list or a dict that it was "
                "given, which a replay cannot do; return the new values, or write into the tensors"
            )
        return result


class Recording:
    """A function's jobs for one kind of arguments, and the form of its result."""

    __slots__ = ("_leaves", "_nesting", "_outputs", "_runtime", "graph", "last_use")

    def __init__(self, runtime: _native.Runtime, name: str, arguments: Arguments) -> None:
        self._runtime = runtime
        self.last_use = 0
        self._leaves: list[Any] = []
        # The place of each tensor among the leaves, and its struct.
        self._outputs: list[tuple[int, np.dtype[Any] | None]] = []
        self.graph = self._record(name, arguments)
        if self.graph.has_survivors():
            gc.collect()
        if self.graph.has_survivors():
            raise _native.CallError(
                f"the graph `{name}` kept a tensor that it made or was given, which a replay "
                "cannot do; make state before the first call, and write into it with `out=`"
            )

    def _record(self, name: str, arguments: Arguments) -> _native.Graph:
        with self._runtime.record(name) as recording:
            named = zip(arguments.names(), arguments.leaves, strict=True)
            leaves = [_stand_in(recording, *each) for each in named]
            with guard_symbols():
                result = arguments.call_with(leaves)
            self._nesting = flatten(result, self._leaves)
            outputs = []
            for place, output in enumerate(leaf_names(result, "result")):
                leaf = self._leaves[place]
                if isinstance(leaf, Tensor):
                    outputs.append((output, leaf._handle))
                    self._outputs.append((place, leaf._struct))
                    self._leaves[place] = None
                elif type(leaf) is Symbol or not isinstance(leaf, (*_CONSTANTS, *_NUMBERS)):
                    raise TypeError(f"the graph `{name}`: `{output}`: {_why_not_a_result(leaf)}")
            return recording.finish(outputs)

    def replay(self, inputs: list[Any], options: _native.Options) -> Any:
        """Queues the jobs, and returns what the function would."""
        leaves, handles = self._leaves.copy(), self.graph.replay(self._runtime, inputs, options)
        for (place, struct), handle in zip(self._outputs, handles, strict=True):
            leaves[place] = Tensor(handle, self._runtime, struct)
        return rebuild(self._nesting, iter(leaves))


def name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _converted(runtime: _native.Runtime, leaf: object) -> object:
    if isinstance(leaf, (Tensor, Symbol, *_CONSTANTS)):
        return leaf
    if isinstance(leaf, np.ndarray):
        copy = copy_to_tensor(runtime, leaf)
        return ArrayCopy(copy._handle, runtime, copy._struct)
    if is_foreign(leaf):
        return Tensor(import_array(runtime, leaf), runtime)
    if isinstance(leaf, np.generic) and type(number := leaf.item()) in (bool, *_NUMBERS):
        return number
    raise TypeError(
        f"it cannot be a {type(leaf).__name__}, since a replay would not see that change. Pass "
        "tensors, arrays, numbers, strings, types or None, alone or in tuples, lists and dicts"
    )


def _stand_in(recording: _native.Recording, name: str, leaf: object) -> object:
    if isinstance(leaf, Tensor):
        return leaf._like(recording.tensor(name, leaf._handle, ()))
    if type(leaf) in _NUMBERS:
        return Symbol(recording.scalar(name, leaf), type(leaf))
    return leaf


def _why_not_a_result(leaf: object) -> str:
    if isinstance(leaf, Symbol):
        return "a scalar that may change cannot be returned; compute it outside the function"
    return (
        f"a {type(leaf).__name__} cannot be returned; return tensors, "
        "alone or in tuples, lists and dicts"
    )
