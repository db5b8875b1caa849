"""NumPy's basic indexing, which always gives a view."""

import operator
from types import EllipsisType
from typing import SupportsIndex

import numpy as np

from . import _native

Index = SupportsIndex | slice | EllipsisType | None


def index(tensor: _native.Tensor, key: Index | tuple[Index, ...]) -> _native.Tensor:
    """The view `tensor[key]`."""
    sizes, shape = tensor.shape(), []
    axis = 0
    for entry in _with_every_axis(key if isinstance(key, tuple) else (key,), len(sizes)):
        if entry is None:
            shape.append(1)
            continue
        if isinstance(entry, slice):
            picked = range(sizes[axis])[entry]
            shape.append(len(picked))
        elif -sizes[axis] <= entry < sizes[axis]:
            picked = range(entry % sizes[axis], entry % sizes[axis] + 1)
        else:
            raise IndexError(f"the index {entry} is not among the {sizes[axis]} of axis {axis}")
        if picked != range(sizes[axis]):
            tensor = tensor.slice(axis, *_bounds_and_step(picked))
        axis += 1
    return tensor.reshape(tuple(shape))


def _with_every_axis(key: tuple[Index, ...], rank: int) -> list[int | slice | None]:
    """Replaces `...` with whole slices. If the key has none, it stands at the end."""
    ellipses = [place for place, entry in enumerate(key) if entry is ...]
    entries = [_plain(entry) for entry in key if entry is not ...]
    indexed = sum(entry is not None for entry in entries)
    if len(ellipses) > 1:
        raise IndexError("an index can have only one `...`")
    if indexed > rank:
        raise IndexError(f"the tensor has {rank} axes, but {indexed} are indexed")
    place = ellipses[0] if ellipses else len(entries)
    return [*entries[:place], *[slice(None)] * (rank - indexed), *entries[place:]]


def _plain(entry: object) -> int | slice | None:
    if entry is None or isinstance(entry, slice):
        return entry
    # To NumPy, a flag or an array is a mask or a list of indices, and gives a copy.
    if isinstance(entry, SupportsIndex) and not isinstance(entry, bool | np.bool_ | np.ndarray):
        return operator.index(entry)
    raise TypeError(
        f"a tensor's index takes integers, slices, `...` and None, not {entry!r}; "
        "to pick rows by their indices, call gather"
    )


def _bounds_and_step(picked: range) -> tuple[int, int, int]:
    if not picked:
        return 0, 0, 1
    low, high = sorted((picked[0], picked[-1]))
    return low, high + 1, picked.step if len(picked) > 1 else 1
