"""A function whose jobs are recorded once, and then submitted as one."""

import functools
import itertools
import weakref
from collections.abc import Callable, Hashable
from types import MethodType
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

from . import _log, _native
from ._explanation import Explanation, read_explanation
from ._recording import Arguments, Recording, name_of

P = ParamSpec("P")
Bound = ParamSpec("Bound")
Result = TypeVar("Result")

# Each recording holds the memory of its temporaries, so shapes that never repeat must not pile up.
MAX_RECORDINGS = 32

_uses = itertools.count(1)


class Graph(Generic[P, Result]):
    """A function from `Runtime.graph`, which any thread may call.

    It is recorded once for its arguments' shapes and types, and replayed at every call.
    """

    def __init__(
        self, function: Callable[P, Result], runtime: _native.Runtime, options: _native.Options
    ) -> None:
        if not callable(function):
            raise TypeError(f"graph takes a function, not {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._runtime = runtime
        self._options = options
        self._recordings: dict[Hashable, Recording] = {}
        # As a method, it captures each instance's own tensors. These are by the instance's id.
        self._recordings_of: dict[int, dict[Hashable, Recording]] = {}

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Result:
        """Queues the function's jobs as one, and returns its result without waiting for them."""
        if _log.pending_warnings:
            _log.warn()
        arguments = Arguments(self._runtime, self._function, args, kwargs)
        result: Result
        if self._runtime.is_recording():
            result = arguments.call_with(arguments.leaves)
        else:
            key, inputs = arguments.split()
            result = self._recording(key, arguments).replay(inputs, self._options)
        return result

    def explain(self, /, *args: P.args, **kwargs: P.kwargs) -> Explanation:
        """The groups of jobs for such arguments, what serves each and what it saves.

        Nothing runs. If the function has been called with such arguments, the scalars are those of
        the latest call.
        """
        if self._runtime.is_recording():
            raise _native.CallError("a graph cannot be explained while one is recorded")
        arguments = Arguments(self._runtime, self._function, args, kwargs)
        key, _ = arguments.split()
        return read_explanation(self._recording(key, arguments).graph.explain())

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "Graph[Concatenate[Any, Bound], Result]", instance: object, owner: type | None = None
    ) -> "Graph[Bound, Result]": ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        if id(instance) not in self._recordings_of:
            weakref.finalize(instance, self._recordings_of.pop, id(instance), None)
        method = Graph(MethodType(self._function, instance), self._runtime, self._options)
        method._recordings = self._recordings_of.setdefault(id(instance), {})
        return method

    def __repr__(self) -> str:
        return f"<Graph {name_of(self._function)}>"

    def _recording(self, key: Hashable, arguments: Arguments) -> Recording:
        # There is no lock: at worst, two threads both record, and one recording is kept.
        recording = self._recordings.get(key)
        if recording is None:
            recording = Recording(self._runtime, name_of(self._function), arguments)
            by_age = sorted(self._recordings.copy().items(), key=lambda item: item[1].last_use)
            for stale, _ in by_age[: 1 - MAX_RECORDINGS]:
                self._recordings.pop(stale, None)
            self._recordings[key] = recording
        recording.last_use = next(_uses)
        return recording
