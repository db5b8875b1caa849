"""What an operation needs of an array library on one device. The base class is NumPy's."""

import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._arrays import type_name

Array = Any
"""An array of the library. A buffer is one of bytes, with one axis."""

Mark = Any
"""A point in a device's work: a time on the CPU, and an event on a GPU."""


class Unsupported(Exception):
    """A call is right, but no candidate could be proven for it, so the reference serves."""


class Device:
    library = "numpy"
    name = "cpu"
    """The runtime's name for it."""
    is_asynchronous = False
    out_of_memory: tuple[type[Exception], ...] = (MemoryError, _native.OutOfMemoryError)

    def __init__(self) -> None:
        self._timed: deque[tuple[_native.Launch, Mark, Mark]] = deque()

    # Looking at arrays.

    def describe(self, array: Array) -> tuple[str, Sequence[int], int]:
        """The runtime's name for its type, its strides in elements, and its address modulo 16."""
        try:
            name = type_name(array.dtype)
        except _native.CallError:
            name = None
        size = array.itemsize
        if name is None or not array.dtype.isnative:
            raise Unsupported(f"results in {array.dtype} cannot be compared")
        if any(stride % size for stride in array.strides):
            raise Unsupported("an array's strides are not whole elements")
        return name, [stride // size for stride in array.strides], self.misalignment(array)

    def misalignment(self, array: Array) -> int:
        # NumPy promises no more than an element's alignment, so no kernel may count on more.
        return 0

    def address(self, array: Array) -> int:
        return int(array.__array_interface__["data"][0])

    def span(self, array: Array) -> range:
        """The addresses from its first byte to its last."""
        if 0 in array.shape:
            return range(0)
        strides = self.describe(array)[1]
        ends = [(size - 1) * stride for size, stride in zip(array.shape, strides, strict=True)]
        low, high = sum(end for end in ends if end < 0), sum(end for end in ends if end > 0)
        start = self.address(array)
        return range(start + low * array.itemsize, start + (high + 1) * array.itemsize)

    def is_read_only(self, array: Array) -> bool:
        return not array.flags.writeable

    # Making and moving them.

    def buffer(self, size: int) -> Array:
        return np.empty(size, np.uint8)

    def poison(self, buffer: Array) -> None:
        """Fills a buffer of an even size with the runtime's mark for what is unwritten."""
        buffer.view(np.int16).fill(0x7FFD)

    def view(
        self, buffer: Array, dtype: Any, shape: list[int], strides: list[int], offset: int
    ) -> Array:
        """`offset` is in bytes."""
        return np.ndarray(shape, dtype, buffer, offset, [it * dtype.itemsize for it in strides])

    def packed(self, array: Array) -> Array:
        """A new buffer with its elements, in row-major order."""
        return np.array(array, order="C").reshape(-1).view(np.uint8)

    def upload(self, host: NDArray[np.uint8]) -> Array:
        return host

    def download(self, buffer: Array) -> NDArray[np.uint8]:
        return np.asarray(buffer)

    def widened(self, floats: Array) -> Array:
        """The same numbers in f32, unless they are in f64."""
        return floats if floats.itemsize >= 4 else floats.astype(np.float32)

    def count_non_zero(self, floats: Array) -> Array:
        """It may count -0 too."""
        return (floats != 0).sum()

    # The library's own state.

    def tracks_gradients(self) -> bool:
        return False

    def needs_gradient(self, values: Sequence[Any]) -> bool:
        return False

    def mode(self) -> tuple[Hashable, str]:
        """What besides its arguments changes a call's results, and the same in words."""
        return None, ""

    @contextmanager
    def in_mode(self, mode: Hashable) -> Iterator[None]:
        """For a trial's runs."""
        with np.errstate(all="ignore"):
            yield

    def serving(self, call: Callable[..., Any]) -> Callable[..., Any]:
        """A candidate, with whatever must surround it when it serves."""
        return call

    def mark_written(self, array: Array) -> None:
        """Tells the library of a write that it may not have seen."""

    # Time and order. On the CPU, work is done once its call returns.

    def is_capturing(self) -> bool:
        return False

    def mark(self) -> Mark:
        return time.perf_counter()

    def has_passed(self, mark: Mark) -> bool:
        return True

    def is_late(self, start: Mark) -> bool:
        """Whether the device has begun what was just enqueued, and so may have waited for it."""
        return self.is_asynchronous and self.has_passed(start)

    def wait(self, mark: Mark) -> None:
        pass

    def seconds(self, start: Mark, end: Mark) -> float:
        return float(end - start)

    def is_idle(self) -> bool:
        return True

    def cache_bytes(self) -> int:
        """The size of the cache that is flushed before a trial's timed runs, if any is."""
        return 0

    def delay(self, seconds: float) -> None:
        """Holds back the work that is enqueued next, while the host goes on."""

    @contextmanager
    def in_line(self) -> Iterator[None]:
        """For a trial on the caller's thread, between the caller's earlier and later work."""
        yield

    @contextmanager
    def in_background(self) -> Iterator[None]:
        """For a trial on another thread, beside the caller's work."""
        yield

    def report_time(self, launch: _native.Launch, start: Mark, end: Mark) -> None:
        """Reports a job's time, now or at a later call, so that no call waits for the device."""
        if self.is_asynchronous:
            self._timed.append((launch, start, end))
        else:
            launch.report(self.seconds(start, end))

    def report_finished(self) -> None:
        while self._timed:
            try:
                launch, start, end = timed = self._timed.popleft()
            except IndexError:  # Another thread was first.
                return
            if not self.has_passed(end):
                return self._timed.appendleft(timed)
            launch.report(self.seconds(start, end))


NUMPY = Device()
