"""One node of a graph, with its mapping."""

import math
import operator
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch.fx import Node, map_arg

from .._operation.device import Unsupported
from .._operation.torch_device import TYPE_NAMES
from .._symbol import Symbol
from .._tensor import Tensor
from ._idioms import idiom_of
from ._lowering import Lowering, require
from ._mappings import mapping_of
from ._shapes import SYMBOLIC, Expression, Shapes, TensorType
from ._turns import give_way


class Step:
    """Raises `Unsupported` for a node that cannot be one."""

    def __init__(self, node: Node, shapes: Shapes, device: torch.device) -> None:
        self.node, self._shapes = node, shapes
        call, self.index = call_of(node)
        self.operation: Any = call.target
        found = mapping_of(self.operation)
        if found is None:
            raise Unsupported("it has no mapping")
        self.mapping, self.is_view = found
        self.type = _checked_type(node.meta.get("val"), shapes, device)
        self.operands: dict[Node, TensorType] = {}
        self.expressions = dict.fromkeys(it for it in self.type.shape if isinstance(it, Expression))

        def convert(argument: Any) -> Any:
            value = argument.meta.get("val") if isinstance(argument, Node) else argument
            if not isinstance(value, torch.Tensor):
                if isinstance(number := shapes.number(value), Expression):
                    self.expressions[number] = None
                return number
            self.operands[argument] = _checked_type(value, shapes, device)
            return argument

        given = _with_defaults(call)
        if self.operation is torch.ops.aten.cat.default:
            # A cache begins as a tensor with no elements, which may even have other axes.
            given[0] = [it for it in given[0] if 0 not in shapes.type_of(it.meta["val"]).shape]
        self._idiom = idiom_of(call, self.mapping, given, shapes)
        self.mapping, given = self._idiom or (self.mapping, given)
        self.args, self.kwargs = nested(convert, given), nested(convert, dict(call.kwargs))
        types = nested(lambda it: self.operands[it] if isinstance(it, Node) else it, self.args)
        names = {it.name for it in self.operation._schema.arguments}
        self.takes_indices = not self.is_view and not names.isdisjoint({"index", "indices"})
        self.kind = repr((self.operation, self.index, types, self.kwargs, self.type))
        """It is the same for steps that differ only in their data, as a model's layers do."""

    def arguments(self, tensors: Mapping[Node, Any], number: Callable[[Any], Any]) -> Any:
        def value(it: Any) -> Any:
            if isinstance(it, Node):
                return tensors[it]
            return number(it) if isinstance(it, Expression) else it

        return nested(value, self.args), nested(value, self.kwargs)

    def lower(
        self, out: Lowering, tensors: Mapping[Node, Tensor], number: Callable[[Any], Any]
    ) -> Tensor:
        """Makes its jobs. `number` gives each expression's value, or its symbol."""
        give_way()
        out.shape = [number(it) if isinstance(it, Expression) else it for it in self.type.shape]
        out.dtype, out.order, out.index = self.type.dtype, self.type.order, self.index
        args, kwargs = self.arguments(tensors, number)
        result = self.mapping(out, *args, **kwargs)
        # This also tells the runtime which lengths are fixed, where it could not see that.
        plain = [
            [None if type(it) is Symbol else it for it in x] for x in (result.shape, out.shape)
        ]
        return result if plain[0] == plain[1] else out.reshape(result)

    def in_torch(self, tensors: Mapping[Node, Any], number: Callable[[Any], Any]) -> Any:
        if self._idiom:
            return self._spell_out(self.node, tensors, number)
        args, kwargs = self.arguments(tensors, number)
        result = self.operation(*args, **kwargs)
        return result if self.index is None else result[self.index]

    def _spell_out(
        self, node: Node, tensors: Mapping[Node, Any], number: Callable[[Any], Any]
    ) -> Any:
        """Runs all the nodes between the operands and this one."""
        if node in tensors:
            return tensors[node]
        if isinstance(node.meta["val"], SYMBOLIC):
            return number(self._shapes.number(node.meta["val"]))
        target: Any = node.target
        value = partial(self._spell_out, tensors=tensors, number=number)
        return target(*map_arg(node.args, value), **map_arg(node.kwargs, value))


def call_of(node: Node) -> tuple[Node, int | None]:
    """The call that gives a node's value, and which of its results that is if it has several."""
    if node.target is operator.getitem and isinstance(call := node.args[0], Node):
        return call, int(str(node.args[1]))
    return node, None


def is_update(node: Node) -> bool:
    """Whether it overwrites an input with its new value. All such nodes come at a graph's end."""
    return node.target is torch.ops.aten.copy_.default


def nested(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [nested(function, it) for it in value]
    if isinstance(value, dict):
        return {key: nested(function, it) for key, it in value.items()}
    return function(value)


def arithmetic(node: Node, shape_of: Callable[[Any], list[int]]) -> int:
    """The operations that a node takes: two for each term of a product, else one an element."""
    call, index = call_of(node)
    if not isinstance(node.meta.get("val"), torch.Tensor) or index:
        return 0
    name, count = str(call.target), math.prod(shape_of(node))
    if name.split(".")[-2:][0] in ("mm", "bmm", "addmm", "baddbmm"):
        return 2 * count * shape_of(call.args[-1])[-2]
    if "convolution" in name:
        is_transposed = call.args[6]
        pixels = math.prod(shape_of(call.args[0])) if is_transposed else count
        return 2 * pixels * math.prod(shape_of(call.args[1])[1:])
    if "scaled_dot_product" in name:
        return 4 * count * shape_of(call.args[1])[-2]
    if getattr(call.target, "is_view", False) or "_unsafe_view" in name:
        return 0
    if torch.Tag.reduction in getattr(call.target, "tags", ()):
        return math.prod(shape_of(call.args[0]))
    return count


def _with_defaults(call: Node) -> list[Any]:
    operation: Any = call.target
    positional = [it for it in operation._schema.arguments if not it.kwarg_only]
    require(all(it.name not in call.kwargs for it in positional), "its arguments are out of order")
    return [*call.args, *(it.default_value for it in positional[len(call.args) :])]


def _checked_type(value: Any, shapes: Shapes, device: torch.device) -> TensorType:
    require(isinstance(value, torch.Tensor), "its result is no tensor")
    require(value.layout == torch.strided, "a tensor is sparse")
    require(value.device == device, f"a tensor is on {value.device}")
    require(value.dtype in TYPE_NAMES, f"a tensor is of {value.dtype}")
    found = shapes.type_of(value)
    require(0 not in found.shape, "a tensor is empty")
    return found
