"""CuPy's arrays."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from .. import _background
from .cuda import CYCLES_PER_SECOND, CudaDevice
from .device import Array, Device, Mark

ARRAY_TYPES = (cupy.ndarray,)
CONSTANT_TYPES = ()

_SPIN = """
extern "C" __global__ void spin(long long cycles) {
    for (long long start = clock64(); clock64() - start < cycles;) {}
}
"""


def key(array: Array) -> Hashable:
    memory = array.data
    return array.shape, array.strides, array.dtype, memory.device_id, memory.ptr & 15


def device_of(array: Array) -> Device:
    return _device(array.data.device_id)


@cache
def _device(index: int) -> Device:
    return CupyDevice(index)


class CupyDevice(CudaDevice):
    library = "cupy"

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._spin: Any = None
        _background.run(self._compile_spin)

    def _compile_spin(self) -> None:
        with self.in_background():
            spin = cupy.RawKernel(_SPIN, "spin")
            spin((1,), (1,), (np.int64(0),))
        self._spin = spin

    def misalignment(self, array: Array) -> int:
        return self.address(array) & 15

    def address(self, array: Array) -> int:
        return int(array.data.ptr)

    def is_read_only(self, array: Array) -> bool:
        return False

    def buffer(self, size: int) -> Array:
        return cupy.empty(size, np.uint8)

    def view(
        self, buffer: Array, dtype: Any, shape: list[int], strides: list[int], offset: int
    ) -> Array:
        in_bytes = tuple(stride * dtype.itemsize for stride in strides)
        return cupy.ndarray(tuple(shape), dtype, buffer.data + offset, in_bytes)

    def packed(self, array: Array) -> Array:
        return array.copy(order="C").reshape(-1).view(np.uint8)

    def upload(self, host: NDArray[np.uint8]) -> Array:
        return cupy.asarray(host, blocking=True)

    def download(self, buffer: Array) -> NDArray[np.uint8]:
        return np.asarray(buffer.get())

    def count_non_zero(self, floats: Array) -> Array:
        # As floats, CuPy would take subnormal numbers for zeros.
        return (floats.view(f"u{floats.itemsize}") != 0).sum()

    def is_capturing(self) -> bool:
        return bool(self.current_stream().is_capturing())

    def mark(self) -> Mark:
        with cupy.cuda.Device(self.index):
            event = cupy.cuda.Event(block=True)
            event.record()
        return event

    def has_passed(self, mark: Mark) -> bool:
        return bool(mark.done)

    def wait(self, mark: Mark) -> None:
        mark.synchronize()

    def seconds(self, start: Mark, end: Mark) -> float:
        return max(0.0, float(cupy.cuda.get_elapsed_time(start, end)) / 1e3)

    def is_idle(self) -> bool:
        return bool(self.current_stream().done)

    def delay(self, seconds: float) -> None:
        if self._spin is not None:
            self._spin((1,), (1,), (np.int64(seconds * CYCLES_PER_SECOND),))

    def current_stream(self) -> Any:
        return cupy.cuda.get_current_stream(self.index)

    def adopt_stream(self, handle: int) -> Any:
        if hasattr(cupy.cuda.Stream, "from_external"):
            return cupy.cuda.Stream.from_external(_ForeignStream(handle))
        return cupy.cuda.ExternalStream(handle, self.index)

    @contextmanager
    def using(self, stream: Any) -> Iterator[None]:
        with cupy.cuda.Device(self.index), stream:
            yield


class _ForeignStream:
    def __init__(self, handle: int) -> None:
        self._handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle
