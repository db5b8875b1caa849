"""torch's tensors, on the CPU and on CUDA."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.autograd import forward_ad

from .._dlpack import find_libraries
from .cuda import CYCLES_PER_SECOND, CudaDevice, mapped_memory, pieces
from .device import Array, Device, Mark, Unsupported

TYPE_NAMES = {
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.int32: "i32",
    torch.uint32: "u32",
    torch.int64: "i64",
    torch.bool: "bool",
}

ARRAY_TYPES = (torch.Tensor, torch.nn.Parameter)
CONSTANT_TYPES = (torch.dtype, torch.device, torch.Size, torch.memory_format)

_is_grad_enabled = torch.is_grad_enabled
_is_autocasting = torch._C._is_any_autocast_enabled

find_libraries()


def key(tensor: Array) -> Hashable:
    try:
        if _is_traced() or tensor.is_neg() or (not tensor.data_ptr() and tensor.numel()):
            return None
        return (
            tensor.shape,
            tensor.stride(),
            tensor.dtype,
            tensor.device,
            tensor.data_ptr() & 15,
            tensor.requires_grad,
        )
    except RuntimeError:  # It is sparse, or inside a transform such as `vmap`.
        return None


def state_key() -> Any:
    """All of torch's state that decides how a call is served."""
    if _is_autocasting() or forward_ad._current_level >= 0:
        return _is_grad_enabled(), _autocast("cpu"), _autocast("cuda"), forward_ad._current_level
    return _is_grad_enabled()


def device_of(tensor: Array) -> Device:
    if _is_traced():
        raise Unsupported("torch is tracing, and would not see what a candidate does")
    if key(tensor) is None:
        raise Unsupported("a tensor's memory does not hold its values")
    return device_at(tensor.device)


@cache
def device_at(device: Any) -> Device:
    if device.type == "cpu":
        return TorchDevice()
    if device.type == "cuda" and torch.version.cuda:
        return TorchCudaDevice(device.index)
    raise Unsupported(f"candidates are not timed on {device}")


def _is_traced() -> bool:
    """As by `jit.trace` or `make_fx`."""
    return bool(torch._C._is_tracing() or torch._C._len_torch_dispatch_stack())


def _autocast(kind: str) -> Any:
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


class TorchDevice(Device):
    library = "torch"
    out_of_memory = (*Device.out_of_memory, torch.OutOfMemoryError)
    _place: Any = torch.device("cpu")

    def describe(self, array: Array) -> tuple[str, Sequence[int], int]:
        if array.dtype not in TYPE_NAMES:
            raise Unsupported(f"results in {array.dtype} cannot be compared")
        return TYPE_NAMES[array.dtype], array.stride(), array.data_ptr() & 15

    def address(self, array: Array) -> int:
        return int(array.data_ptr())

    def is_read_only(self, array: Array) -> bool:
        return False

    def buffer(self, size: int) -> Array:
        return torch.empty(size, dtype=torch.uint8, device=self._place)

    def poison(self, buffer: Array) -> None:
        buffer.view(torch.int16).fill_(0x7FFD)

    def view(
        self, buffer: Array, dtype: Any, shape: list[int], strides: list[int], offset: int
    ) -> Array:
        return buffer.view(dtype).as_strided(shape, strides, offset // dtype.itemsize)

    def packed(self, array: Array) -> Array:
        copy = array.detach().clone(memory_format=torch.contiguous_format)
        return copy.as_strided([copy.numel()], [1]).view(torch.uint8)

    def upload(self, host: NDArray[np.uint8]) -> Array:
        return torch.from_numpy(host).to(self._place)

    def download(self, buffer: Array) -> NDArray[np.uint8]:
        return np.asarray(buffer.cpu().numpy())

    def widened(self, floats: Array) -> Array:
        return floats if floats.itemsize >= 4 else floats.float()

    def tracks_gradients(self) -> bool:
        return bool(_is_grad_enabled())

    def needs_gradient(self, values: Sequence[Any]) -> bool:
        if forward_ad._current_level >= 0:
            return True
        return _is_grad_enabled() and any(getattr(it, "requires_grad", False) for it in values)

    def mode(self) -> tuple[Hashable, str]:
        dtype = _autocast(self._place.type) if _is_autocasting() else None
        return dtype, "" if dtype is None else f" with autocast to {dtype}"

    @contextmanager
    def in_mode(self, mode: Any) -> Iterator[None]:
        with super().in_mode(mode), torch.no_grad():
            if mode is None:
                yield
            else:
                with torch.autocast(self._place.type, mode, cache_enabled=False):
                    yield

    def mark_written(self, array: Array) -> None:
        # Autograd then refuses to use a saved tensor that a kernel has changed through its pointer.
        torch.autograd.graph.increment_version(array)


class TorchCudaDevice(CudaDevice, TorchDevice):
    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._place = torch.device("cuda", index)

    def serving(self, call: Callable[..., Any]) -> Callable[..., Any]:
        if torch.cuda.device_count() == 1:
            return call

        # Triton launches on the current device, wherever its tensors are.
        def on_own_device(*args: Any, **kwargs: Any) -> Any:
            if torch.cuda.current_device() == self.index:
                return call(*args, **kwargs)
            with torch.cuda.device(self.index):
                return call(*args, **kwargs)

        return on_own_device

    def upload(self, host: NDArray[np.uint8]) -> Array:
        buffer = self.buffer(len(host))
        for part in pieces(len(host)):
            buffer[part].copy_(torch.from_numpy(host[part]))
        return buffer

    def download(self, buffer: Array) -> NDArray[np.uint8]:
        host = mapped_memory(len(buffer))
        for part in pieces(len(host)):
            torch.from_numpy(host[part]).copy_(buffer[part])
        return host

    def is_capturing(self) -> bool:
        return bool(torch.cuda.is_current_stream_capturing())

    def mark(self) -> Mark:
        event = torch.cuda.Event(enable_timing=True, blocking=True)  # type: ignore[no-untyped-call, unused-ignore]
        event.record(self.current_stream())
        return event

    def has_passed(self, mark: Mark) -> bool:
        return bool(mark.query())

    def wait(self, mark: Mark) -> None:
        mark.synchronize()

    def seconds(self, start: Mark, end: Mark) -> float:
        return max(0.0, float(start.elapsed_time(end)) / 1e3)

    def is_idle(self) -> bool:
        return bool(self.current_stream().query())

    def delay(self, seconds: float) -> None:
        if torch.cuda.current_device() == self.index:
            torch.cuda._sleep(int(seconds * CYCLES_PER_SECOND))

    def current_stream(self) -> Any:
        return torch.cuda.current_stream(self.index)

    def adopt_stream(self, handle: int) -> Any:
        return torch.cuda.ExternalStream(handle, self._place)

    @contextmanager
    def using(self, stream: Any) -> Iterator[None]:
        with torch.cuda.device(self.index), torch.cuda.stream(stream):
            yield
