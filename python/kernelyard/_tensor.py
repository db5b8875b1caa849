"""An array that the runtime holds."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NoReturn, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from . import _log, _native
from ._arrays import numpy_type, packed, plain_array, type_name
from ._dlpack import export_tensor
from ._indexing import Index, index
from ._symbol import Symbol, from_native, to_native

WRITTEN_ARRAY = "it is written, so it must be a tensor, not an array"


class Tensor:
    """An array that stays on the device where it was last needed, or a view of one.

    `Runtime.tensor`, `Runtime.from_dlpack` and `Runtime.call` make them.
    """

    __slots__ = ("_handle", "_runtime", "_struct")

    # Makes NumPy defer to the tensor in `array + tensor`, so that it raises and does not download.
    __array_priority__ = 1000

    def __init__(
        self, handle: _native.Tensor, runtime: _native.Runtime, struct: np.dtype[Any] | None = None
    ) -> None:
        self._handle = handle
        self._runtime = runtime  # Keeps the runtime from closing.
        self._struct = struct  # The runtime knows a struct's size, but not its fields.

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis. One that varies between a graph's calls is a `Symbol`."""
        return tuple(map(from_native, self._handle.shape()))

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of its elements."""
        return numpy_type(*self._handle.dtype()) if self._struct is None else self._struct

    def numpy(self) -> NDArray[Any]:
        """A copy of its values. Waits for the jobs that write it, and raises their error."""
        values = np.asarray(self._handle.read())
        _log.warn()
        return np.ndarray(self.shape, self.dtype, values)

    def write(self, values: ArrayLike) -> None:
        """Overwrites it with values of its shape and type, in order with the jobs."""
        array = plain_array(values)
        if array.shape != self.shape or not np.can_cast(array.dtype, self.dtype, "equiv"):
            raise _native.CallError(
                f"the tensor is {self.dtype} {self.shape}, "
                f"but the values are {array.dtype} {array.shape}"
            )
        self._handle.write(packed(array.astype(self.dtype, copy=False)))

    def reshape(self, shape: int | Sequence[int]) -> "Tensor":
        """A view of the same elements in another shape. One axis may be -1, for the rest.

        It never copies. If no view can have that shape, reshape `contiguous()` instead.
        """
        axes = _lengths(shape)
        fixed = [axis for axis in axes if type(axis) is int]
        if fixed.count(-1) == 1 and math.prod(fixed) < 0:
            rest = math.prod(self.shape) // -math.prod(axes)
            axes = [rest if type(axis) is int and axis == -1 else axis for axis in axes]
        return self._like(self._handle.reshape(_native_shape(axes)))

    def permute(self, *axes: int | Sequence[int]) -> "Tensor":
        """A view with the axes in this order. A negative axis counts from the last."""
        given, rank = [axis for each in axes for axis in _integers(each)], len(self.shape)
        if not all(-rank <= axis < rank for axis in given):
            raise _native.CallError(f"the shape {self.shape} lacks one of the axes {given}")
        return self._like(self._handle.permute([axis % rank for axis in given]))

    def broadcast_to(self, shape: int | Sequence[int]) -> "Tensor":
        """A view that repeats its elements to fill a shape, as `np.broadcast_to` does."""
        return self._like(self._handle.broadcast_to(_native_shape(_lengths(shape))))

    def is_contiguous(self) -> bool:
        """Whether its elements lie in row-major order with no gaps."""
        return self._handle.is_contiguous()

    def contiguous(self) -> "Tensor":
        """Itself if it is contiguous, and otherwise a copy that is."""
        if self.is_contiguous():
            return self
        return Tensor(self._handle.contiguous(), self._runtime, self._struct)

    def __getitem__(self, key: Index | tuple[Index, ...]) -> "Tensor":
        """A view, by NumPy's basic indexing: integers, slices, `...` and `None`."""
        return self._like(index(self._handle, key))

    def _like(self, handle: _native.Tensor) -> "Tensor":
        return type(self)(handle, self._runtime, self._struct)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a tensor cannot be read without a copy")
        return np.asarray(self.numpy(), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        """DLPack's type and number of the device on which it is shared, or would be."""
        return self._handle.device()

    def __dlpack__(
        self,
        /,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Shares its memory, as for `torch.from_dlpack`. It stays on that device from then on."""
        handle, own = self._handle, self._handle.device()
        device = own if dl_device is None else (int(dl_device[0]), int(dl_device[1]))
        if device != own and handle.is_shared():
            if copy is False:
                raise BufferError(f"it is shared on the device {own}, and cannot move to {device}")
            copy = True
        if copy:
            name, size = handle.dtype()
            values = np.asarray(handle.read()).data
            handle = self._runtime.tensor(self.shape, None if self._struct else name, size, values)
        is_versioned = max_version is not None and max_version[0] >= 1
        return export_tensor(handle, device, stream, is_versioned)

    def __iter__(self) -> NoReturn:
        # Python would otherwise iterate by index, and a loop would download each element alone.
        raise TypeError("a tensor cannot be iterated; index it, or use its numpy()")

    def _refuse(self, other: object) -> NoReturn:
        raise TypeError(
            "a tensor has no operators; use call() to compute where it is, "
            "or its numpy() to download it"
        )

    __add__ = __sub__ = __mul__ = __matmul__ = __truediv__ = __floordiv__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rmatmul__ = __rtruediv__ = __rfloordiv__ = _refuse
    __mod__ = __divmod__ = __pow__ = __lshift__ = __rshift__ = __and__ = __or__ = _refuse
    __rmod__ = __rdivmod__ = __rpow__ = __rlshift__ = __rrshift__ = __rand__ = __ror__ = _refuse
    __xor__ = __rxor__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse

    def __eq__(self, other: object) -> bool:
        if isinstance(other, np.ndarray):
            self._refuse(other)
        return self is other

    def __hash__(self) -> int:
        return id(self)

    def __bool__(self) -> NoReturn:
        raise TypeError("a tensor has no truth value; use its numpy()")

    def __reduce__(self) -> NoReturn:
        raise TypeError("a tensor cannot leave its runtime; use its numpy()")

    def __repr__(self) -> str:
        # A bf16 tensor can be shown without ml_dtypes.
        dtype = "bfloat16" if self._handle.dtype()[0] == "bf16" else self.dtype
        return f"Tensor({dtype}, {self.shape})"


_native.set_tensor_class(Tensor)


class ArrayCopy(Tensor):
    """A graph's argument that was an array, or a view of one. A write to it would be lost."""

    __slots__ = ()

    def write(self, values: ArrayLike) -> None:
        raise _native.CallError(f"the graph's argument: {WRITTEN_ARRAY}")


def _integers(given: int | Sequence[int]) -> tuple[int, ...]:
    return tuple(map(operator.index, [given] if isinstance(given, SupportsIndex) else given))


def _lengths(shape: int | Sequence[int]) -> list[Any]:
    given: Sequence[Any] = [shape] if isinstance(shape, SupportsIndex) else shape
    return [it if type(it) is Symbol else operator.index(it) for it in given]


def _native_shape(axes: list[Any]) -> list[Any]:
    if not all(type(axis) is Symbol or 0 <= axis < 2**63 for axis in axes):
        raise _native.CallError(f"the shape {tuple(axes)} has an axis that is negative or too long")
    return list(map(to_native, axes))


def copy_to_tensor(runtime: _native.Runtime, values: ArrayLike) -> Tensor:
    array = plain_array(values)
    name = type_name(array.dtype)
    handle = runtime.tensor(array.shape, name, array.itemsize, packed(array))
    return Tensor(handle, runtime, None if name else array.dtype.newbyteorder("="))
