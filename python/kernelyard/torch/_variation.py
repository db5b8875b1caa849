"""Other valid arguments, made from a call's: other sizes, masks, positions and token ids.

On a GPU, an index out of range ends the process. So each is checked before torch gets it.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node, map_arg

from .._operation.device import Unsupported
from ._program import Program, copied
from ._shapes import Sizes
from ._step import is_update

aten = torch.ops.aten

# The share of a varied mask's elements that are hidden, besides its padding.
HOLES = 0.2

# Positions move by up to this.
MAX_SHIFT = 7

# The sizes that are tried from a wanted one on, so that a multiple of 8 is among them.
MAX_STEPS = 8

_INDEX_NAMES = {"index", "indices", "offsets", "repeats", "target"}
_LISTED = (aten.index.Tensor, aten.index_put.default)


def index_bounds(
    operation: Any, args: Sequence[Any], shape_of: Callable[[Any], Sequence[int]]
) -> list[tuple[Any, int]] | None:
    """Each argument that holds indices, with their bound. `None` if that cannot be known."""
    if operation is aten.embedding.default:
        return [(args[1], shape_of(args[0])[0])]
    if operation in _LISTED:
        lengths = zip(args[1], shape_of(args[0]), strict=False)
        return [(index, length) for index, length in lengths if index is not None]
    names = [it.name for it in operation._schema.arguments]
    if names[:3] == ["self", "dim", "index"] and not isinstance(args[2], int):
        return [(args[2], (shape_of(args[0]) or [1])[args[1]])]
    is_known = operation.namespace in ("aten", "prims") and not _INDEX_NAMES & set(names)
    return [] if is_known else None


def counts_from_the_end(operation: Any) -> bool:
    return operation in _LISTED


class Variation:
    def __init__(self, program: Program) -> None:
        self._program, self._shapes = program, program.shapes
        preliminary, nodes = program.partition.preliminary, list(program.graph.nodes)
        self._indexing: list[Node] = []
        self.is_possible = True
        """False if an operation takes integers that could be invalid in ways unknown."""
        for node in (it for it in nodes if isinstance(it.target, torch._ops.OpOverload)):
            integers = [it for it in node.all_input_nodes if _holds_integers(it)]
            if not integers or node.target is aten.select.int:
                continue
            try:
                bounds = self._bounds(node, self._shapes.traced)
            except Unsupported:
                bounds = None
            if bounds is None or node.target is aten._assert_async.msg:
                self.is_possible = False
            elif any(index not in preliminary and _uses_integers(index) for index, _ in bounds):
                self.is_possible = False
            elif bounds:
                self._indexing.append(node)
        self._needed = _ancestors(nodes, self._indexing, preliminary)

    def sizes_near(self, wanted: Sizes, own: Sizes) -> Iterator[Sizes]:
        """Sizes that the graph takes, and that cost no more than the call's own, or very little."""
        limits = [max(size, MAX_STEPS) for size in own]
        folded = [
            size if size <= limit else 2 + size % (limit - 1)
            for size, limit in zip(wanted, limits, strict=True)
        ]
        steps = range(MAX_STEPS if own else 1)
        candidates = [tuple(size + step for size in folded) for step in steps]
        # Sizes that depend on each other often differ by a constant.
        candidates += [tuple(size - 1 - (sum(wanted) + it) % 16 for size in own) for it in steps]
        return (it for it in candidates if min(it, default=1) > 0 and self._shapes.admits(it))

    def vary(self, args: Sequence[Any], sizes: Sizes, seed: int) -> list[Any] | None:
        """Arguments of these sizes. `None` if no valid ones are found."""
        if not self.is_possible:
            return None
        weights, random = set(self._program.weights), torch.Generator().manual_seed(seed)
        varied = [
            it if at in weights else self._resized(it, node.meta.get("val"), sizes)
            for at, (it, node) in enumerate(zip(args, self._program.inputs, strict=True))
        ]
        places = [
            at
            for at, node in enumerate(self._program.inputs)
            if at not in weights and _holds_integers(node) and 0 not in varied[at].stride()
        ]
        rows = self._rows(sizes)
        changed = list(varied)
        for at in places:
            changed[at] = _other_values(varied[at], rows.get(self._program.inputs[at]), random)
        if self._is_valid(changed, sizes):
            return changed
        # A call's positions may lie outside a smaller tensor.
        is_valid = self._is_valid(varied, sizes)
        for at in places if is_valid else ():
            if self._is_valid([*varied[:at], changed[at], *varied[at + 1 :]], sizes):
                varied[at] = changed[at]
        return varied if is_valid else None

    def _resized(self, value: Any, example: Any, sizes: Sizes) -> Any:
        """A tensor is cut short, or repeated."""
        if isinstance(example, torch.SymInt):
            try:
                return self._shapes.evaluate(self._shapes.number(example), sizes)
            except Unsupported:  # It is only a stride.
                return value
        if not isinstance(value, torch.Tensor):
            return value
        kind = self._shapes.type_of(example)
        shape = self._shapes.shape(kind, sizes)
        if shape == list(value.shape):
            return copied(value)
        for axis in kind.varying_axes():
            rows = torch.arange(shape[axis], device=value.device) % value.shape[axis]
            value = value.index_select(axis, rows)
        empty = torch.empty_permuted(shape, kind.order, dtype=value.dtype, device=value.device)
        return empty.copy_(value)

    def _bounds(self, node: Node, sizes: Sizes) -> list[tuple[Any, int]] | None:
        def shape_of(it: Node) -> list[int]:
            return self._shapes.shape(self._shapes.type_of(it.meta["val"]), sizes)

        return index_bounds(node.target, node.args, shape_of)

    def _rows(self, sizes: Sizes) -> dict[Node, int]:
        """For each input that is used directly as indices, as token ids are, their bound."""
        rows: dict[Node, int] = {}
        for node in self._indexing:
            for index, bound in self._bounds(node, sizes) or ():
                while getattr(index.target, "is_view", False):
                    index = index.args[0]
                if index.meta["val"].dtype != torch.bool:
                    rows[index] = min(bound, rows.get(index, bound))
        return rows

    def _is_valid(self, args: Sequence[Any], sizes: Sizes) -> bool:
        """Computes the indices alone, and checks each before it is used."""
        values = dict(zip(self._program.inputs, args, strict=True))
        for node in self._program.graph.nodes:
            for index, bound in self._bounds(node, sizes) or () if node in self._indexing else ():
                x = values.get(index)
                if x is not None and x.dtype != torch.bool and x.numel():
                    least = -bound if counts_from_the_end(node.target) else 0
                    if not least <= x.min() <= x.max() < bound:
                        return False
                    # Which of two writes to one place is kept is left open.
                    is_write = any(it in str(node.target) for it in ("put", "copy"))
                    if is_write and len((x % bound).unique()) < x.numel():
                        return False
            if node in self._needed and node.op != "placeholder":
                try:
                    values[node] = evaluate(self._program, node, values)
                except (RuntimeError, IndexError):
                    return False
        return True


def evaluate(program: Program, node: Node, values: dict[Node, Any]) -> Any:
    """Runs one node in torch, and changes no input."""
    target: Any = node.target
    if node.op == "get_attr":
        return getattr(program.module, target)
    if is_update(node):
        return values[node.all_input_nodes[-1]]
    return target(
        *map_arg(node.args, values.__getitem__), **map_arg(node.kwargs, values.__getitem__)
    )


def _other_values(x: torch.Tensor, rows: int | None, random: torch.Generator) -> torch.Tensor:
    if not x.numel():
        return x
    if rows is not None:
        values = torch.randperm(rows, generator=random)[torch.arange(x.numel()) % rows]
    elif x.dtype == torch.bool or (x.numel() > 1 and 0 <= x.min() <= x.max() <= 1):
        values = _mask(x.shape[-1] if x.dim() else 1, x.numel(), random)
    else:
        values = x + int(torch.randint(1, MAX_SHIFT + 1, (), generator=random))
    return copied(x).copy_(values.reshape(x.shape))


def _mask(length: int, count: int, random: torch.Generator) -> torch.Tensor:
    """Rows with holes, which are padded on the right and on the left in turn."""
    kept = torch.randint(1, max(length, 2), (count // length, 1), generator=random)
    mask = (torch.arange(length) < kept) & (torch.rand(len(kept), length, generator=random) > HOLES)
    mask[:, 0] = True
    mask[1::2] = mask[1::2].flip(1)
    return mask


def _holds_integers(node: Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, torch.Tensor) and not (value.is_floating_point() or value.is_complex())


def _uses_integers(node: Node) -> bool:
    """Whether an input's integers reach it as integers, and not through floats."""
    seen, left = {node}, [node]
    while left:
        if (each := left.pop()).op == "placeholder" and each.meta["val"].dtype != torch.bool:
            return True
        left += (it for it in each.all_input_nodes if it not in seen and _holds_integers(it))
        seen.update(each.all_input_nodes)
    return False


def _ancestors(nodes: list[Node], indexing: list[Node], preliminary: set[Node]) -> set[Node]:
    """The preliminary nodes that some indices come from."""
    found = {it for node in indexing for it in node.all_input_nodes if it in preliminary}
    for node in reversed(nodes):
        if node in found:
            found.update(node.all_input_nodes)
    return found
