"""`@operation`, and the path of an ordinary call."""

import functools
import itertools
import math
import sys
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, ParamSpec, TypeVar, overload

from .. import _native
from .._runtime import Runtime
from .._selection import Selection
from . import tuning
from .definition import Definition, Range, name_of
from .index import ProblemIndex
from .kernel import Kernel, Tune

P = ParamSpec("P")
R = TypeVar("R")
Function = TypeVar("Function", bound=Callable[..., Any])

FUNCTIONS: "weakref.WeakValueDictionary[int, TunedFunction[..., Any]]"
FUNCTIONS = weakref.WeakValueDictionary()

_numbers = itertools.count()
_modules = sys.modules
_quick_key = _native.quick_key
_lock = threading.RLock()


class TunedFunction(Generic[P, R]):
    """A function from `operation`. Each call runs the fastest candidate that is proven for it.

    Any thread may call it.
    """

    def __init__(
        self,
        reference: Callable[P, R],
        runtime: Runtime | None,
        writes: str | Sequence[str],
        ranges: Mapping[str, Range],
        tolerance: float | None,
    ) -> None:
        if not callable(reference):
            raise TypeError(f"operation takes a function, not {type(reference).__name__}")
        if runtime is not None and not isinstance(runtime, Runtime):
            raise TypeError(f"`runtime` must be a Runtime, not {type(runtime).__name__}")
        functools.update_wrapper(self, reference, updated=())
        self._reference: Callable[..., Any] = reference
        self._name = name_of(reference)
        self._runtime = runtime
        written = (writes,) if isinstance(writes, str) else tuple(writes)
        kernels = (Kernel(reference, self._name),)
        self._index = ProblemIndex(Definition(kernels, written, dict(ranges), tolerance), runtime)
        self._number = next(_numbers)
        FUNCTIONS[self._number] = self

    @overload
    def candidate(
        self,
        function: Function,
        /,
        *,
        tune: Tune | None = None,
        when: Callable[..., Any] | None = None,
        any_shape: bool = False,
        name: str | None = None,
    ) -> Function: ...
    @overload
    def candidate(
        self,
        /,
        *,
        tune: Tune | None = None,
        when: Callable[..., Any] | None = None,
        any_shape: bool = False,
        name: str | None = None,
    ) -> Callable[[Function], Function]: ...
    def candidate(
        self,
        function: Any = None,
        /,
        *,
        tune: Tune | None = None,
        when: Callable[..., Any] | None = None,
        any_shape: bool = False,
        name: str | None = None,
    ) -> Any:
        """A decorator that adds another way to compute the operation, or replaces one of its name.

        The function gets the reference's arguments, and a keyword for each parameter in `tune`.
        That is a dict of each parameter's values, or a list of dicts or `triton.Config`s. `when`
        takes any of the arguments and parameters by name, and says whether the candidate applies.
        With `any_shape`, you vouch that it handles every size that `when` allows.
        """
        if function is None:
            return functools.partial(
                self.candidate, tune=tune, when=when, any_shape=any_shape, name=name
            )
        for what, given in (("a candidate", function), ("`when`", when or function)):
            if not callable(given):
                raise TypeError(f"{self._name}: {what} must be callable, not {given!r}")
        new = Kernel(function, name or name_of(function), tune, when, bool(any_shape))
        with _lock:
            self._index = ProblemIndex(self._index.definition.with_candidate(new), self._runtime)
        return function

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Runs the chosen candidate, on this thread and its current stream."""
        given: Any = args
        named: Any = kwargs
        torch = _modules.get("torch")
        if torch is not None and torch.compiler.is_dynamo_compiling():
            from . import compiled

            return compiled.call(self, given, named)  # type: ignore[no-any-return]
        index = self._index
        definition = index.definition
        if named or len(given) != definition.plain_count:
            given, named = definition.complete(given, named)
        key = _quick_key(given, named, definition.ranged_bits) or index.key(given, named)
        problem: Any = index.problems.get(key)
        result: R
        if problem is None:
            problem, made = index.add(key, (given, named))
            if made:
                result = made[0]
                return result

        usual, call, bindings = problem.usual
        for look_up, seen in bindings:
            if look_up() is not seen:
                return self._call_anew(given, named)
        launch = problem.choose(usual)
        if launch is not None:
            if not problem.signature.is_current():
                return self._call_anew(given, named)
            result = problem.serve(launch, given, named)
            return result
        try:
            result = call(*given, **named)
        except Exception as error:
            result = problem.recover(error, usual, call, given, named)
        return result

    def explain(self, /, *args: P.args, **kwargs: P.kwargs) -> Selection:
        """Which candidate serves such a call now, why, and what else was considered.

        The arguments are not changed.
        """
        return self._current_index().find(args, kwargs).explain()

    def tune(self, /, *args: Any, seconds: float | None = None, **kwargs: Any) -> Selection:
        """Learns such a call ahead of time, until the search ends or `seconds` have passed.

        It makes the call again and again, with no budget. The arguments are not changed.
        """
        if seconds is not None and not seconds >= 0:
            raise ValueError(f"`seconds` is {seconds}, but must be 0 or more")
        deadline = time.monotonic() + (math.inf if seconds is None else seconds)
        return tuning.tune(self, self._current_index(), (args, kwargs), deadline)

    def __reduce__(self) -> str:
        """It is pickled and copied by its name, as a function is."""
        return str(getattr(self, "__qualname__", self._name))

    def __repr__(self) -> str:
        return f"<operation {self._name}>"

    def _forget(self) -> None:
        """After an edit. What was learned of the kernels that it has not changed still holds."""
        with _lock:
            self._index = ProblemIndex(self._index.definition, self._runtime)

    def _call_anew(self, args: Any, kwargs: Any) -> R:
        self._forget()
        return self(*args, **kwargs)

    def _current_index(self) -> ProblemIndex:
        if not self._index.is_current():
            self._forget()
        return self._index


@overload
def operation(
    reference: Callable[P, R],
    /,
    *,
    runtime: Runtime | None = None,
    writes: str | Sequence[str] = (),
    ranges: Mapping[str, Range] | None = None,
    tolerance: float | None = None,
) -> TunedFunction[P, R]: ...
@overload
def operation(
    *,
    runtime: Runtime | None = None,
    writes: str | Sequence[str] = (),
    ranges: Mapping[str, Range] | None = None,
    tolerance: float | None = None,
) -> Callable[[Callable[P, R]], TunedFunction[P, R]]: ...
def operation(
    reference: Any = None,
    /,
    *,
    runtime: Runtime | None = None,
    writes: str | Sequence[str] = (),
    ranges: Mapping[str, Range] | None = None,
    tolerance: float | None = None,
) -> Any:
    """A decorator: the function becomes the reference of an operation, which can have candidates.

    With no `runtime`, one for the whole process starts at the first call. `writes` names the
    arguments that it changes in place. `ranges` gives an argument's least and greatest value, or a
    function of the arguments that returns those. `tolerance` replaces the default relative one.
    """
    if reference is None:
        return functools.partial(
            operation, runtime=runtime, writes=writes, ranges=ranges, tolerance=tolerance
        )
    return TunedFunction(reference, runtime, writes, ranges or {}, tolerance)
