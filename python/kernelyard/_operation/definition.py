"""All that an operation's author has given, and how a call's arguments fit it."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from .. import _native
from .form import Call
from .kernel import Kernel

Range = tuple[float, float] | Callable[..., tuple[Any, Any]]


class Definition:
    def __init__(
        self,
        kernels: tuple[Kernel, ...],
        writes: tuple[str, ...],
        ranges: Mapping[str, Range],
        tolerance: float | None,
    ) -> None:
        self.kernels = kernels
        """The reference is first."""
        self.writes = writes
        self.ranges = ranges
        self.tolerance = tolerance
        self.name = kernels[0].name
        self.reference = kernels[0].function
        self.parameters = _parameters_of(self.reference)
        self._check()

        listed = self.parameters.parameters.values()
        self._positional = [(it.name, it.default) for it in listed if it.kind < it.VAR_POSITIONAL]
        self._keywords = {it.name: it.default for it in listed if it.kind == it.KEYWORD_ONLY}
        self._names = [name for name, _ in self._positional]
        self._defaults = tuple(default for _, default in self._positional)
        rest = next((it.name for it in listed if it.kind == it.VAR_POSITIONAL), None)
        self._rest = rest or "args"

        self.plain_count = -1 if self._keywords else len(self._positional)
        """A call with this many arguments and no keywords needs nothing filled in."""
        in_order = [*self._names, *([] if rest else self._keywords)]
        self.ranged_bits = sum(1 << at for at, name in enumerate(in_order[:64]) if name in ranges)
        """A bit for each of the first arguments that has a range."""

    def with_candidate(self, new: Kernel) -> "Definition":
        """It replaces any candidate of its name."""
        known = {kernel.name: kernel for kernel in self.kernels}
        if new.name == self.name or (new.name == "<lambda>" and new.name in known):
            raise _native.ConfigError(f"{self.name}: `{new.name}` is taken; give a `name`")
        kernels = tuple({**known, new.name: new}.values())
        return Definition(kernels, self.writes, self.ranges, self.tolerance)

    def complete(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Call:
        """Fills in the reference's defaults, and passes by position all that can be.

        So a candidate is called in one way, in its proof and when it serves.
        """
        if not kwargs:
            return args + self._defaults[len(args) :], self._keywords.copy()
        named = {**self._keywords, **kwargs}
        missing = self._positional[len(args) :]
        given = (*args, *[named.pop(name, default) for name, default in missing])
        return given, named

    def named(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[tuple[str, Any]]:
        """Each argument with its name. Those that `*args` takes all have that one."""
        names = self._names + [self._rest] * (len(args) - len(self._names))
        return [*zip(names, args, strict=False), *kwargs.items()]

    def _check(self) -> None:
        name, parameters = self.name, self.parameters.parameters
        for setting, names in (("writes", self.writes), ("ranges", self.ranges)):
            for unknown in (it for it in names if it not in parameters):
                known = ", ".join(parameters)
                raise _native.ConfigError(
                    f"{name}: `{setting}` names `{unknown}`, which is none of {known}"
                )
        for argument, given in self.ranges.items():
            if not callable(given) and not _are_bounds(given):
                why = f"must be a least and a greatest number, or a function, and is {given!r}"
                raise _native.ConfigError(f"{name}: the range of `{argument}` {why}")
        if self.tolerance is not None and not 0 <= self.tolerance < 1:
            raise _native.ConfigError(
                f"{name}: `tolerance` is {self.tolerance}; it must be from 0 to under 1"
            )


def name_of(function: Callable[..., Any]) -> str:
    inner = function.func if isinstance(function, partial) else function
    return str(getattr(inner, "__name__", type(inner).__name__))


def _parameters_of(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except ValueError:  # It is written in C, and does not say.
        return inspect.signature(lambda *args, **kwargs: None)


def _are_bounds(given: Any) -> bool:
    is_pair = isinstance(given, tuple | list) and len(given) == 2
    are_numbers = is_pair and all(type(it) in (int, float) and math.isfinite(it) for it in given)
    return are_numbers and given[0] <= given[1]
