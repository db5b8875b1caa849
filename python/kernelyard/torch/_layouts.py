"""The mappings that move elements: views, joins and indexing.

A length may be a symbol, so none of them branches on one.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from .._operation.device import Unsupported
from .._symbol import to_native
from .._tensor import Tensor
from ._lowering import Lowering, dtype_of, require

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def moved(x: Tensor, source: int, destination: int) -> Tensor:
    rank = len(x.shape)
    if rank == 0 or source % rank == destination % rank:
        return x
    axes = [axis for axis in range(rank) if axis != source % rank]
    axes.insert(destination % rank, source)
    return x.permute(axes)


def transpose(_: Lowering, x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    axes = list(range(len(x.shape)))
    if axes:
        axes[first], axes[second] = axes[second], axes[first]
    return x.permute(axes)


def slice_of(out: Lowering, x: Tensor, axis: int, start: Any, _: Any, step: int) -> Tensor:
    start = _position(0 if start is None else start, x.shape[axis])
    return _narrow(x, axis, start, (out.shape[axis] - 1) * step + 1, step)


def select(out: Lowering, x: Tensor, axis: int, index: Any) -> Tensor:
    return out.reshape(_narrow(x, axis, _position(index, x.shape[axis]), 1))


def split(out: Lowering, x: Tensor, lengths: Any, axis: int) -> Tensor:
    index = out.index or 0
    start = sum(lengths[:index]) if isinstance(lengths, list) else lengths * index
    return _narrow(x, axis, start, out.shape[axis])


def as_strided(*_: Any) -> Tensor:
    raise Unsupported("it depends on how torch lays out its memory")


def cat(out: Lowering, tensors: Sequence[Tensor], axis: int) -> Tensor:
    return _joined(out, [out.cast(it) for it in tensors], axis)


def halves(out: Lowering, a: Tensor, b: Tensor, sign: str = "") -> Tensor:
    """Joins the halves of each row in a formula, which reads views in place and can be fused."""
    *rows, length = a.shape
    a, b = (out.reshape(it, [*rows, 1, length]) for it in (a, b))
    half_index = out.reshape(out.arange(2), [2, 1])
    both = out.formula(f"select({sign}a, b, half_index == 1)", a=a, b=b, half_index=half_index)
    return out.reshape(both, [*rows, 2 * length])


def pad(out: Lowering, x: Tensor, widths: Sequence[Any], value: Any) -> Tensor:
    require(all(type(it) is int and it >= 0 for it in widths), "it crops, or its widths change")
    for axis in range(-1, -1 - len(widths) // 2, -1):
        before, after = widths[-2 * axis - 2], widths[-2 * axis - 1]
        sides = [
            [out.constant(value).broadcast_to(_with(x.shape, axis, it))] if it else []
            for it in (before, after)
        ]
        x = _joined(out, [*sides[0], x, *sides[1]], axis)
    return x


def repeat(out: Lowering, x: Tensor, counts: Sequence[Any]) -> Tensor:
    lengths = [1] * (len(counts) - len(x.shape)) + list(x.shape)
    spread = out.reshape(x, [it for length in lengths for it in (1, length)])
    pairs = zip(counts, lengths, strict=True)
    return out.reshape(spread.broadcast_to([it for pair in pairs for it in pair]))


def slice_scatter(
    out: Lowering, x: Tensor, new: Tensor, axis: int, start: Any, _: Any = None, step: int = 1
) -> Tensor:
    size, length = x.shape[axis], new.shape[axis]
    require(step == 1, "it has a step")
    start = _position(0 if start is None else start, size)
    stop = start + length
    pieces = [_narrow(x, axis, 0, start), out.cast(new), _narrow(x, axis, stop, size - stop)]
    kept = [it for it in pieces if type(it.shape[axis]) is not int or it.shape[axis]]
    return _joined(out, kept, axis)


def select_scatter(out: Lowering, x: Tensor, new: Tensor, axis: int, index: Any) -> Tensor:
    return slice_scatter(out, x, out.reshape(new, _with(x.shape, axis, 1)), axis, index)


def index_select(out: Lowering, x: Tensor, axis: int, indices: Tensor) -> Tensor:
    """`indices` may have any number of axes, which take the place of that one."""
    axis, rank = axis % len(x.shape), len(indices.shape)
    table = moved(x, axis, 0)
    rows = out.call("gather", table=out.flatten(table, 1), indices=indices)
    rows = out.reshape(rows, [*indices.shape, *table.shape[1:]])
    if axis == 0:
        return rows
    return rows.permute(
        [*range(rank, rank + axis), *range(rank), *range(rank + axis, len(rows.shape))]
    )


def index(out: Lowering, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return index_select(out, x, *_only_index(out, x, indices))


def index_copy(out: Lowering, x: Tensor, axis: int, indices: Tensor, new: Tensor) -> Tensor:
    """Each row of the result is chosen between the old one, and the last new one that names it."""
    size, indices = x.shape[axis], out.flatten(indices, 0)
    count = indices.shape[0]
    if type(count) is type(size) is int and count == 1 and out.dtype in _FLOATS:
        return _with_row(out, x, axis, out.cast(indices, torch.int64), new)
    rows = out.reshape(_count_to(out, size), [size, 1])
    # As in torch, an index that is out of range is an error.
    named = out.reshape(out.call("gather", table=rows, indices=indices), [1, count])
    order = _count_to(out, count)
    hits = out.formula("select(0, k, row == i)", torch.int32, k=order, row=rows, i=named)
    last = out.call("max_rows", x=hits)
    if type(count) is not int or count > 1:
        new = index_select(out, new, axis, out.formula("max(k - 1, 0)", torch.int32, k=last))
    is_new = out.formula("k > 0", torch.bool, k=last)
    is_new = out.reshape(is_new, _with([1] * len(x.shape), axis, size))
    return out.call("where", condition=is_new, a=new, b=x)


def index_put(
    out: Lowering, x: Tensor, indices: Sequence[Tensor | None], new: Tensor, accumulates: bool
) -> Tensor:
    require(not accumulates, "it accumulates")
    axis, positions = _only_index(out, x, indices)
    require(len(positions.shape) == 1, "its index has not one axis")
    new = out.cast(new).broadcast_to(_with(x.shape, axis, positions.shape[0]))
    return index_copy(out, x, axis, positions, new)


def _with_row(out: Lowering, x: Tensor, axis: int, index: Tensor, new: Tensor) -> Tensor:
    """One job, as a cache needs for each token. A GPU reports a bad index late, so it gives NaN."""
    size, old = x.shape[axis], "out" if x is out.disposable else "x"
    out.check_index(index, size)
    chosen = f"select({old}, row, row_index == new_index)"
    return out.formula(
        f"select({chosen}, spoilt, (new_index < 0) | (new_index >= end_index))",
        row=new,
        spoilt=math.nan,
        row_index=out.reshape(out.arange(size), _with([1] * len(x.shape), axis, size)),
        new_index=index,
        end_index=size,
        **{old: x},
    )


def _only_index(out: Lowering, x: Tensor, indices: Sequence[Tensor | None]) -> tuple[int, Tensor]:
    given = [(axis, it) for axis, it in enumerate(indices) if it is not None]
    require(len(given) == 1, "it indexes several axes at once")
    axis, index = given[0]
    require(dtype_of(index) in (torch.int32, torch.int64), "its index is a mask")
    return axis, out.formula("select(i, i + n, i < 0)", torch.int64, i=index, n=x.shape[axis])


def _count_to(out: Lowering, count: Any) -> Tensor:
    """The numbers from 1 on."""
    return out.call("cumsum", x=out.constant(1, torch.int32).broadcast_to([count]))


def _joined(out: Lowering, tensors: Sequence[Tensor], axis: int) -> Tensor:
    if len(tensors) == 1:
        return tensors[0]
    half, axis = len(tensors) // 2, axis % len(tensors[0].shape)
    a, b = _joined(out, tensors[:half], axis), _joined(out, tensors[half:], axis)
    are_halves = axis == len(a.shape) - 1 and type(a.shape[-1]) is type(b.shape[-1]) is int
    if are_halves and a.shape[-1] == b.shape[-1] and out.dtype in _FLOATS:
        return halves(out, a, b)
    both = out.call("concat", a=out.flatten(a, axis), b=out.flatten(b, axis))
    return out.reshape(both, _with(a.shape, axis, a.shape[axis] + b.shape[axis]))


def _narrow(x: Tensor, axis: int, start: Any, length: Any, step: int = 1) -> Tensor:
    handle = x._handle.narrow(axis % len(x.shape), to_native(start), to_native(length))
    return x._like(handle if step == 1 else handle.step_by(axis % len(x.shape), step))


def _position(index: Any, size: Any) -> Any:
    """An index from the start, for one that may count from the end, and may pass the start."""
    if type(index) is int and index >= 0:
        return index
    # Dividing by this gives -1 for a negative number, and otherwise 0.
    huge = 1 << 62
    position = index - index // huge * size
    return position + position // huge * position


def _with(shape: Sequence[Any], axis: int, length: Any) -> list[Any]:
    return [length if at == axis % len(shape) else it for at, it in enumerate(shape)]
