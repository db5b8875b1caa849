"""NumPy's types and layouts, as the runtime's."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ._native import CallError

DTYPES: dict[str, np.dtype[Any]] = {
    "f16": np.dtype(np.float16),
    "f32": np.dtype(np.float32),
    "f64": np.dtype(np.float64),
    "i8": np.dtype(np.int8),
    "u8": np.dtype(np.uint8),
    "i32": np.dtype(np.int32),
    "u32": np.dtype(np.uint32),
}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def type_name(dtype: DTypeLike) -> str | None:
    """The runtime's name for a type. A struct has none."""
    dtype = np.dtype(dtype)
    if dtype.kind == "V" and not dtype.hasobject:
        return None
    if dtype.kind in "fiu" and (name := _NAMES.get(dtype.newbyteorder("="))):
        return name
    choices = ", ".join(map(str, _NAMES))
    raise CallError(f"a tensor cannot hold {dtype}; convert it with astype() to one of {choices}")


def packed(array: NDArray[Any]) -> memoryview:
    """The bytes in row-major order and this machine's byte order, copied only if they are not."""
    dtype = array.dtype.newbyteorder("=")
    return np.frombuffer(np.ascontiguousarray(array, dtype).reshape(-1), np.uint8).data
