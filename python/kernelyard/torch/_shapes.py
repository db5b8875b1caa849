"""A graph's sizes, and the expressions of them that torch has traced."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .._operation.device import Unsupported

Sizes = tuple[int, ...]
"""A value for each of a graph's symbols."""

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass(frozen=True)
class Expression:
    """A number that changes from call to call, as one of sympy's."""

    term: Any
    kind: type

    def __repr__(self) -> str:
        return str(self.term)


Length = int | Expression


@dataclass(frozen=True)
class TensorType:
    dtype: torch.dtype
    shape: tuple[Length, ...]
    order: tuple[int, ...]
    """Its axes as they lie in memory, from the outermost."""

    def stored(self) -> "TensorType":
        """With its axes in the order that they lie in."""
        shape = tuple(self.shape[axis] for axis in self.order)
        return TensorType(self.dtype, shape, tuple(range(len(shape))))

    def varying_axes(self) -> list[int]:
        return [axis for axis, length in enumerate(self.shape) if isinstance(length, Expression)]


class Shapes:
    """Its symbols are the lengths and the integers among a graph's inputs that may change."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        """Takes torch's stand-in for each input."""
        tensors = [it for it in inputs if isinstance(it, torch.Tensor)]
        lengths = _symbols_in([it for tensor in tensors for it in tensor.shape])
        strides = _symbols_in([it for x in tensors for it in (*x.stride(), x.storage_offset())])
        # Each symbol's input, and its axis if that is a tensor.
        self._sources: dict[Any, tuple[int, int | None]] = {}
        hints, environment = {}, None
        for index, value in enumerate(inputs):
            places = enumerate(value.shape) if isinstance(value, torch.Tensor) else [(None, value)]
            for axis, number in places:
                is_symbol = isinstance(number, torch.SymInt) and number.node.expr.is_Symbol
                if is_symbol and number.node.expr not in strides - lengths:
                    self._sources.setdefault(number.node.expr, (index, axis))
                    hints[number.node.expr], environment = number.node.hint, number.node.shape_env
        if not lengths <= self._sources.keys() or None in hints.values():
            raise Unsupported("the shapes of its inputs depend on data")
        self.traced: Sizes = tuple(map(int, hints.values()))
        self._ranges = [environment.var_to_range[it] for it in hints] if environment else []
        guards = [environment.replace(it.expr) for it in environment.guards] if environment else []
        self.guards = sorted({it for it in guards if it.free_symbols <= hints.keys()}, key=str)

    def read(self, args: Sequence[Any]) -> Sizes:
        places = self._sources.values()
        return tuple([args[at] if axis is None else args[at].shape[axis] for at, axis in places])

    def admits(self, sizes: Sizes) -> bool:
        """Whether torch would use this graph for them."""
        values = dict(zip(self._sources, sizes, strict=True))
        bounds = zip(sizes, self._ranges, strict=True)
        is_within = all(it.lower <= size <= it.upper for size, it in bounds)
        return is_within and all(guard.subs(values) for guard in self.guards)

    def number(self, value: Any) -> Any:
        """An `Expression` for one of torch's symbolic numbers. Anything else stays as it is."""
        if not isinstance(value, SYMBOLIC):
            return value
        term, kind = value.node.expr, value.node.pytype
        if not term.free_symbols:
            return kind(term)
        if kind is bool or not term.free_symbols <= self._sources.keys():
            raise Unsupported("a size or a number depends on data")
        return Expression(term, kind)

    def type_of(self, tensor: torch.Tensor) -> TensorType:
        shape = tuple(map(self.number, tensor.shape))
        strides = [getattr(getattr(it, "node", None), "hint", it) or 0 for it in tensor.stride()]
        # An axis of one element may have any stride, so it keeps its place.
        long = [axis for axis, length in enumerate(shape) if length != 1]
        by_stride = iter(sorted(long, key=lambda axis: -strides[axis]))
        order = tuple(next(by_stride) if axis in long else axis for axis in range(len(shape)))
        return TensorType(tensor.dtype, shape, order)

    def evaluate(self, number: Any, sizes: Sizes) -> Any:
        if not isinstance(number, Expression):
            return number
        return number.kind(_value(number.term, dict(zip(self._sources, sizes, strict=True))))

    def shape(self, of: TensorType, sizes: Sizes) -> list[int]:
        return [self.evaluate(length, sizes) for length in of.shape]


def _value(term: Any, values: dict[Any, int]) -> Any:
    """SymPy's own substitution is slow, so it gets only what is no sum or product of integers."""
    if term.is_Integer:
        return int(term)
    if term.is_Symbol:
        return values[term]
    if term.is_Add or term.is_Mul:
        operands = [_value(it, values) for it in term.args]
        return sum(operands) if term.is_Add else math.prod(operands)
    return term.xreplace(values)


def _symbols_in(numbers: Sequence[Any]) -> set[Any]:
    return {it for x in numbers if isinstance(x, SYMBOLIC) for it in x.node.expr.free_symbols}
