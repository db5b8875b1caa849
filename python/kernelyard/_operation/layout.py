"""How a tensor lies in memory, whatever its sizes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from .device import Array, Device, Unsupported

EMPTY = "an array is empty"


class Sizes:
    """The numbers in which the problems of one form differ: lengths, and gaps between rows.

    Equal lengths are taken to be one dimension. If they are equal by chance, that only gives the
    call a form of its own.
    """

    def __init__(self) -> None:
        self.values: list[int] = []
        self._dimensions: dict[int, int] = {}

    def dimension(self, length: int) -> int:
        index = self._dimensions.get(length)
        if index is None:
            index = self._dimensions[length] = self.add(length)
        return index

    def find(self, length: int) -> int | None:
        return self._dimensions.get(length)

    def add(self, value: int) -> int:
        self.values.append(value)
        return len(self.values) - 1


class Layout(NamedTuple):
    dtype: Any
    type_name: str
    axes: tuple[int | None, ...]
    """Each length, as its index among the sizes. A length of 1 is `None`, as it may broadcast."""
    order: tuple[int, ...]
    """The axes that take memory, from the innermost."""
    gaps: tuple[tuple[int, int], ...]
    """Each axis whose stride is more than it need be, with the index of that excess."""
    misalignment: int

    def shape(self, sizes: Sequence[Any]) -> list[Any]:
        return [1 if index is None else sizes[index] for index in self.axes]

    def stored_shape(self, sizes: Sequence[Any]) -> list[Any]:
        """Its shape before any axis is broadcast."""
        return [it if axis in self.order else 1 for axis, it in enumerate(self.shape(sizes))]

    def strides(self, sizes: Sequence[Any]) -> list[Any]:
        shape, gaps, filled = self.shape(sizes), dict(self.gaps), 1
        strides: list[Any] = [0] * len(shape)
        for axis in self.order:
            strides[axis] = filled + sizes[gaps[axis]] if axis in gaps else filled
            filled = strides[axis] * shape[axis]
        following = 1
        for axis in reversed(range(len(shape))):
            if self.axes[axis] is None:
                strides[axis] = following
            following = strides[axis] * shape[axis]
        return strides

    def byte_length(self, sizes: Sequence[int]) -> int:
        """From its first byte to its last."""
        axes = zip(self.shape(sizes), self.strides(sizes), strict=True)
        return int(
            (sum((length - 1) * stride for length, stride in axes) + 1) * self.dtype.itemsize
        )

    def stored(self, array: Array) -> Array:
        """A view of an array with this layout, without the elements that are only repeats."""
        if not self.is_broadcast():
            return array
        kept = (slice(None if axis in self.order else 1) for axis in range(len(self.axes)))
        return array[tuple(kept)]

    def is_broadcast(self) -> bool:
        return len(self.order) + self.axes.count(None) < len(self.axes)

    def is_contiguous(self) -> bool:
        in_order = list(self.order) == sorted(self.order, reverse=True)
        return in_order and not self.gaps and not self.is_broadcast()

    def describe(self, names: Sequence[str]) -> str:
        """Such as `f32[d0, d1]`, with its strides unless it is contiguous."""
        text = f"{self.type_name}[{', '.join(map(str, self.shape(names)))}]"
        if not self.is_contiguous():
            gaps = dict(self.gaps)
            axes = (f"{it}+{names[gaps[it]]}" if it in gaps else str(it) for it in self.order[::-1])
            text += f" in order ({', '.join(axes)})"
        return text + (f" at {self.misalignment}" if self.misalignment else "")


def layout_of(array: Array, device: Device, sizes: Sizes) -> Layout:
    """Adds the array's sizes to those of its call."""
    shape, (name, strides, misalignment) = array.shape, device.describe(array)
    if 0 in shape:
        raise Unsupported(EMPTY)
    axes = tuple([None if length == 1 else sizes.dimension(length) for length in shape])
    order = [axis for axis, stride in enumerate(strides) if stride and axes[axis] is not None]
    order.sort(key=strides.__getitem__)
    gaps, filled = [], 1
    for axis in order:
        if strides[axis] < filled:
            raise Unsupported("an array is reversed, or its rows overlap")
        if strides[axis] > filled:
            gaps.append((axis, sizes.add(strides[axis] - filled)))
        filled = strides[axis] * shape[axis]
    return Layout(array.dtype, name, axes, tuple(order), tuple(gaps), misalignment)
