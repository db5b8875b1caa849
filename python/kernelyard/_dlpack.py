"""Sharing memory with torch, CuPy, JAX and NumPy, none of which is imported for that."""

import sys
from typing import Any, Protocol

import numpy as np

from . import _native
from ._arrays import plain_array

CPU, CUDA, CUDA_MANAGED = 1, 2, 13
"""DLPack's types of device."""

_LEGACY_STREAM = 1
_ANY_STREAM = -1

_found: set[str] = set()


class SupportsDLPack(Protocol):
    """An array of any library that can share its memory."""

    def __dlpack_device__(self) -> tuple[Any, int]: ...


def is_foreign(value: object) -> bool:
    """Whether an argument's memory is shared. NumPy's arrays are copied instead."""
    return hasattr(type(value), "__dlpack__") and not isinstance(value, np.ndarray)


def import_array(runtime: _native.Runtime, array: Any, is_guarded: bool = True) -> _native.Tensor:
    """A tensor in an array's memory. With no guard, the caller checks that it has not moved."""
    if not hasattr(array, "__dlpack__"):
        raise TypeError(f"a {type(array).__name__} has no `__dlpack__`, so it cannot share memory")
    find_libraries()
    is_bf16 = False
    if isinstance(array, np.ndarray):
        array = plain_array(array)
        # NumPy does not export the types of ml_dtypes.
        if is_bf16 := array.dtype.name == "bfloat16" and array.dtype.isnative:
            array = array.view(np.uint16)
    torch = sys.modules.get("torch")
    is_torchs = torch is not None and isinstance(array, torch.Tensor)
    try:
        if is_torchs:
            array = _detached(array)
        capsule = _capsule_of(array, is_torchs)
    # JAX raises the last two for a tracer, and for an array that has been deleted.
    except (BufferError, RuntimeError, AttributeError, TypeError) as error:
        raise _native.CallError(f"its memory cannot be shared: {error}") from error
    # JAX's arrays never change, though their capsules do not say so.
    is_read_only = type(array).__module__.partition(".")[0] in ("jax", "jaxlib")
    tensor = runtime.import_capsule(capsule, is_read_only, is_bf16)
    if is_torchs and is_guarded:
        tensor.guard(array)
    return tensor


def export_tensor(
    handle: _native.Tensor, device: tuple[int, int], stream: int | None, is_versioned: bool
) -> object:
    """A capsule with a tensor's memory, which is ready on the consumer's stream."""
    find_libraries()
    kind, card = device
    if kind not in (CPU, CUDA) or card < 0:
        raise BufferError(f"only the CPU's and CUDA's memory is shared, and not that of {device}")
    if kind == CPU:
        return handle.to_capsule(None, is_versioned)
    if stream == _ANY_STREAM:
        stream = _native.current_stream(card)
    return handle.to_capsule((card, stream or 0), is_versioned)


def _detached(tensor: Any) -> Any:
    """A tensor of its own keeps this memory, even if the caller's is given other `data`."""
    torch = sys.modules["torch"]
    if tensor.requires_grad and torch.is_grad_enabled():
        raise _native.CallError(
            "it requires a gradient, which no job records; use its detach(), or torch.no_grad()"
        )
    if tensor.is_neg():
        raise _native.CallError("its memory holds its negative; use its resolve_neg()")
    if tensor.layout == torch.strided and tensor.numel() and not _has_memory(tensor):
        raise _native.CallError(
            "its memory cannot be shared: it has none, as a fake, wrapped or freed tensor does"
        )
    return tensor.detach()


def _capsule_of(array: Any, is_torchs: bool) -> object:
    if is_torchs:
        # Jobs go on torch's current stream, so there is nothing to wait for.
        return sys.modules["torch"].utils.dlpack.to_dlpack(array)
    kind, card = array.__dlpack_device__()
    stream = None
    if kind in (CUDA, CUDA_MANAGED):
        stream = _native.current_stream(card) or _LEGACY_STREAM
    try:
        return array.__dlpack__(stream=stream, max_version=(1, 0), copy=False)
    except TypeError:  # It is from before DLPack 1.0.
        return array.__dlpack__(stream=stream)


def _has_memory(tensor: Any) -> bool:
    storage = tensor.untyped_storage()
    return storage.device.type != "meta" and bool(storage.data_ptr())


def find_libraries() -> None:
    """Tells the native module of each library that the program has newly imported."""
    if "torch" not in _found and (torch := sys.modules.get("torch")):
        _found.add("torch")
        if not _native.set_torch(torch) and torch.cuda.is_available():
            _native.add_stream_source(torch.cuda.current_stream, "cuda_stream")
    if "cupy" not in _found and (cupy := sys.modules.get("cupy")):
        _found.add("cupy")
        _native.add_stream_source(cupy.cuda.get_current_stream, "ptr")
