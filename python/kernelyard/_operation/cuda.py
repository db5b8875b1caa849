"""What the array libraries on CUDA have in common: streams of the trials' own."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .device import Device

# About the clock of recent cards. A delay need not be exact.
CYCLES_PER_SECOND = 1.8e9

# While the driver copies pageable memory, no other thread can launch. So it gets small pieces.
PIECE_BYTES = 1 << 20

_L2_CACHE_SIZE = 38
_NON_BLOCKING = 1
_RELAXED_CAPTURE = 2
# The driver takes any number beyond its range as the highest.
_HIGHEST_PRIORITY = -100


class CudaDevice(Device):
    """Trials have their own streams, since a library reuses freed memory only on its own stream.

    So a candidate that writes late cannot reach a tensor of the caller's.
    """

    is_asynchronous = True

    def __init__(self, index: int) -> None:
        super().__init__()
        self.index = index
        self.name = f"cuda{index}"

    def current_stream(self) -> Any:
        raise NotImplementedError

    def adopt_stream(self, handle: int) -> Any:
        raise NotImplementedError

    def using(self, stream: Any) -> AbstractContextManager[Any]:
        """Makes a stream and its device the current ones."""
        raise NotImplementedError

    def cache_bytes(self) -> int:
        size = ctypes.c_int()
        _call("cuDeviceGetAttribute", ctypes.byref(size), _L2_CACHE_SIZE, self._handle)
        return size.value

    @contextmanager
    def in_line(self) -> Iterator[None]:
        callers, own = self.current_stream(), self._timing_stream
        own.wait_event(self.mark())
        with self.using(own):
            try:
                yield
            finally:
                callers.wait_event(self.mark())

    @contextmanager
    def in_background(self) -> Iterator[None]:
        # Otherwise this thread's allocations and waits would spoil a graph that another captures.
        _call("cuThreadExchangeStreamCaptureMode", ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE)))
        _call("cuCtxSetCurrent", self._context)
        with self.using(self._proving_stream):
            try:
                yield
            finally:
                self.wait(self.mark())

    @cached_property
    def _handle(self) -> ctypes.c_int:
        device = ctypes.c_int()
        _call("cuDeviceGet", ctypes.byref(device), self.index)
        return device

    @cached_property
    def _context(self) -> ctypes.c_void_p:
        context = ctypes.c_void_p()
        _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), self._handle)
        return context

    @cached_property
    def _timing_stream(self) -> Any:
        return self._new_stream(0)

    @cached_property
    def _proving_stream(self) -> Any:
        # Its runs are short, and many. They would each wait behind the caller's long ones.
        return self._new_stream(_HIGHEST_PRIORITY)

    def _new_stream(self, priority: int) -> Any:
        """It comes from the driver, since torch hands out the same few streams again and again."""
        stream = ctypes.c_void_p()
        _call("cuCtxPushCurrent_v2", self._context)
        try:
            _call("cuStreamCreateWithPriority", ctypes.byref(stream), _NON_BLOCKING, priority)
        finally:
            _call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))
        return self.adopt_stream(stream.value or 0)


def pieces(size: int) -> list[slice]:
    return [slice(start, start + PIECE_BYTES) for start in range(0, size, PIECE_BYTES)]


def mapped_memory(size: int) -> NDArray[np.uint8]:
    """Memory on the host whose pages have been touched, so that no copy waits for their faults."""
    host = np.empty(size, np.uint8)
    host.fill(0)
    return host


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_driver(), function)(*arguments):
        raise _native.DeviceError(f"{function} failed with CUDA's error {status}")
