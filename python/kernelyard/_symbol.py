"""A scalar that has no value while a graph is recorded."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NoReturn

import numpy as np

from . import _native

# Those of the recording that is in progress.
refusals: ContextVar[list[TypeError]] = ContextVar("refusals")


def _operator(sign: str, is_reflected: bool = False) -> Callable[["Symbol", object], Any]:
    def apply(self: "Symbol", other: object) -> Any:
        if isinstance(other, np.generic):
            other = other.item()
        if not isinstance(other, Symbol | int | float):
            return NotImplemented
        a, b = (other, self) if is_reflected else (self, other)
        kind = float if sign == "/" or isinstance(a, float) or isinstance(b, float) else int
        return from_native(_native.calculate(to_native(a), sign, to_native(b)), kind)

    return apply


def refuse(message: str) -> NoReturn:
    """Raises an error that fails the recording, even if the function catches it."""
    error = TypeError(f"a graph's scalar cannot be {message}")
    refusals.get([]).append(error)
    raise error


def _refusal(use: str) -> Callable[..., NoReturn]:
    return lambda *_, **__: refuse(
        f"{use}, since it may change at each call and the function runs only once. Use it in "
        "arithmetic, an index, a reshape or a job; or, if it is fixed, let the function take it "
        "from outside and not as an argument"
    )


class Symbol:
    """What a graph's function sees in place of a number that may change between calls.

    It takes arithmetic, and serves as an index, a length or a job's scalar. Its value cannot be
    read, so that no one call's value becomes part of the graph.
    """

    __slots__ = ("_handle", "_kind")

    # Makes NumPy's numbers defer to the symbol's operators.
    __array_priority__ = 1000

    def __init__(self, handle: _native.Symbol, kind: type) -> None:
        self._handle = handle
        self._kind = kind

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` takes the branch that it would take for the number."""
        return self._kind

    __add__, __radd__ = _operator("+"), _operator("+", is_reflected=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", is_reflected=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", is_reflected=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", is_reflected=True)
    __floordiv__, __rfloordiv__ = _operator("//"), _operator("//", is_reflected=True)
    __mod__, __rmod__ = _operator("%"), _operator("%", is_reflected=True)
    __pow__, __rpow__ = _operator("**"), _operator("**", is_reflected=True)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __neg__(self) -> Any:
        return self * -1

    def __pos__(self) -> Any:
        return self * 1

    __bool__ = _refusal("a condition")
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __abs__ = _refusal("compared")
    __int__ = __index__ = __float__ = __complex__ = _refusal("converted to a number")
    __round__ = __trunc__ = __floor__ = __ceil__ = _refusal("rounded")
    __array__ = _refusal("put in an array")
    __str__ = __format__ = _refusal("converted to text")
    __hash__ = _refusal("hashed")

    def __repr__(self) -> str:
        return "<Symbol>"


def to_native(number: Any) -> Any:
    """A symbol's handle. Anything else stays as it is."""
    return number._handle if type(number) is Symbol else number


def from_native(number: int | _native.Symbol, kind: type = int) -> Any:
    """An `int` or a `Symbol`. To a type checker, a symbol is the number that it stands for."""
    return number if isinstance(number, int) else Symbol(number, kind)
