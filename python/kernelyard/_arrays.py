"""Converting NumPy's types and layouts to the runtime's."""

from collections.abc import Iterator, MutableSequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from ._native import CallError

_DTYPES: dict[str, np.dtype[Any]] = {
    "f16": np.dtype(np.float16),
    "f32": np.dtype(np.float32),
    "f64": np.dtype(np.float64),
    "i8": np.dtype(np.int8),
    "u8": np.dtype(np.uint8),
    "i32": np.dtype(np.int32),
    "u32": np.dtype(np.uint32),
    "i64": np.dtype(np.int64),
    "bool": np.dtype(np.bool),
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def numpy_type(name: str, size: int) -> np.dtype[Any]:
    """NumPy's type for one of the runtime's. A struct is raw bytes."""
    if name != "bf16":
        return _DTYPES.get(name, np.dtype((np.void, size)))
    try:
        import ml_dtypes
    except ImportError:
        raise CallError("NumPy has no bfloat16 of its own; pip install ml_dtypes") from None
    bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return bfloat16


def type_name(dtype: DTypeLike) -> str | None:
    """The runtime's name for a type. A struct has none."""
    dtype = np.dtype(dtype)
    # `kind` cannot tell a struct from a type of ml_dtypes, such as bfloat16: both have "V".
    if issubclass(dtype.type, np.void) and not dtype.hasobject:
        return None
    # Told by its name, so that ml_dtypes need not be imported.
    if dtype.name == "bfloat16" and dtype.isnative:
        return "bf16"
    if dtype.kind in "fiub" and (name := _NAMES.get(dtype.newbyteorder("="))):
        return name
    choices = ", ".join([*map(str, _NAMES), "bfloat16"])
    raise CallError(f"a tensor cannot hold {dtype}; convert it with astype() to one of {choices}")


def plain_array(values: ArrayLike) -> NDArray[Any]:
    """The values as an array. A masked array is refused, since its mask would be lost."""
    array = np.asarray(values)
    if _holds_masked_array(values, array.ndim):
        raise CallError("a tensor has no mask; say what stands for masked values with filled()")
    return array


def _holds_masked_array(values: object, axes: int) -> bool:
    # A list on the last axis holds only numbers, so it is not searched.
    if axes > 1 and isinstance(values, MutableSequence | tuple):
        return any(_holds_masked_array(item, axes - 1) for item in values)
    return isinstance(values, np.ma.MaskedArray)


@lru_cache(maxsize=256)
def numbers_in(struct: np.dtype[Any]) -> tuple[tuple[str, int, str], ...]:
    """Each number in a struct, with its outermost member's name, its offset and its type."""
    fields: Any = struct.fields
    return tuple(
        (name, *each) for name in struct.names or () for each in _numbers_at(*fields[name][:2])
    )


def _numbers_at(dtype: np.dtype[Any], start: int) -> Iterator[tuple[int, str]]:
    element = dtype.base
    for offset in range(start, start + dtype.itemsize, element.itemsize or 1):
        if element in _NAMES:
            yield offset, _NAMES[element]
        yield from ((offset + inner, name) for _, inner, name in numbers_in(element))


def packed(array: NDArray[Any]) -> memoryview:
    """The bytes in row-major order and this machine's byte order, copied only if they are not."""
    dtype = array.dtype.newbyteorder("=")
    return np.frombuffer(np.ascontiguousarray(array, dtype).reshape(-1), np.uint8).data
