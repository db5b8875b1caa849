"""Runs of nodes with which models spell out what is one operation here.

A step takes the place of such a run's last node. Its reference is still those nodes.
"""

from typing import Any

import torch
from torch.fx import Node

from .._tensor import Tensor
from ._layouts import halves
from ._lowering import Lowering, Mapping
from ._shapes import Shapes

aten = torch.ops.aten

Idiom = tuple[Mapping, list[Any]]
"""A mapping, and the arguments that it takes."""


def idiom_of(call: Node, mapping: Mapping, args: list[Any], shapes: Shapes) -> Idiom | None:
    """`mapping` and `args` are those of the call alone."""
    if "scaled_dot_product" in str(call.target):
        k, v = (_before_repeat(it, shapes) for it in args[1:3])
        if k and v and _shape(k, shapes)[1] == _shape(v, shapes)[1]:
            return mapping, [args[0], k, v, *args[3:]]
    if call.target is aten.as_strided.default and _keeps_every_place(call, shapes):
        return (lambda _, x: x), args[:1]
    if call.target is aten.cat.default and (found := _rotated_halves(args, shapes)):
        return (lambda out, a, b: halves(out, a, b, "-")), found
    found = _rms_norm_arguments(call, shapes)
    return (_rms_norm, found) if found else None


def _rms_norm(out: Lowering, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return out.call("rms_norm", x=x, weight=weight, eps=eps)


def _rms_norm_arguments(node: Node, shapes: Shapes) -> list[Any] | None:
    """`weight * (x * rsqrt(x.pow(2).mean(-1, keepdim=True) + eps))`, in f32 inside the brackets."""
    weight, scaled = _arguments(node, aten.mul.Tensor, 2)
    wide, factor = _arguments(_before_cast(scaled), aten.mul.Tensor, 2)
    [total] = _arguments(factor, aten.rsqrt.default, 1)
    mean, eps = _arguments(total, aten.add.Tensor, 2)
    squares, axes, keeps_axis = _arguments(mean, aten.mean.dim, 3)
    base, exponent = _arguments(squares, aten.pow.Tensor_Scalar, 2)
    if (base, exponent, axes, keeps_axis, type(eps)) != (wide, 2, [-1], True, float):
        return None
    if not isinstance(weight, Node):
        return None
    x = _before_cast(wide)
    types = {getattr(it.meta["val"], "dtype", None) for it in (x, weight, scaled)}
    is_plain = len(types) == 1 and wide.meta["val"].dtype == torch.float32
    is_row = is_plain and _shape(weight, shapes) == _shape(x, shapes)[-1:]
    return [x, weight, eps] if is_row else None


def _keeps_every_place(node: Node, shapes: Shapes) -> bool:
    """Whether `as_strided` changes only the strides of axes of one element, as a pool's does."""
    source, shape, strides = _arguments(node, aten.as_strided.default, 3)
    if source is None or list(_shape(source, shapes)) != list(shape):
        return False
    own = map(shapes.number, source.meta["val"].stride())
    return all(length == 1 or a == b for length, a, b in zip(shape, own, strides, strict=True))


def _rotated_halves(args: list[Any], shapes: Shapes) -> list[Any] | None:
    """`cat([-a, b], -1)`, as in a rotary embedding."""
    tensors, axis = args
    [a] = _arguments(tensors[0], aten.neg.default, 1) if len(tensors) == 2 else [None]
    if a is None or axis not in (-1, len(_shape(a, shapes)) - 1):
        return None
    own, other = (shapes.type_of(it.meta["val"]) for it in (a, tensors[1]))
    is_alike = (own.dtype, own.shape) == (other.dtype, other.shape) and type(own.shape[-1]) is int
    return [a, tensors[1]] if is_alike and own.dtype.is_floating_point else None


def _before_repeat(node: Node, shapes: Shapes) -> Node | None:
    """The keys or values, if each of their heads has been repeated for a group of queries."""
    copy, _ = _arguments(node, aten._unsafe_view.default, 2)
    [repeated] = _arguments(copy, aten.clone.default, 1, "memory_format")
    spread, _ = _arguments(repeated, aten.expand.default, 2)
    source, axis = _arguments(spread, aten.unsqueeze.default, 2)
    if axis != 2 or len(own := _shape(source, shapes)) != 4:
        return None
    wide, joined = _shape(repeated, shapes), _shape(node, shapes)
    is_repeat = wide[:2] + wide[3:] == own and joined[:1] + joined[2:] == own[:1] + own[2:]
    return source if is_repeat else None


def _arguments(node: Any, operation: Any, count: int, *keywords: str) -> list[Any]:
    """All `None`, unless it is such a call with no other keywords."""
    is_such = isinstance(node, Node) and node.target is operation and len(node.args) == count
    return list(node.args) if is_such and node.kwargs.keys() <= {*keywords} else [None] * count


def _before_cast(node: Any) -> Any:
    return _arguments(node, aten._to_copy.default, 1, "dtype")[0] or node


def _shape(node: Node, shapes: Shapes) -> tuple[Any, ...]:
    return shapes.type_of(node.meta["val"]).shape
