"""A Python function as a kernel file's CPU kernel."""

import inspect
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ._arrays import numpy_type, packed, plain_array
from ._version import Version

_Tensor = tuple[str, tuple[str, int], list[int], bytearray | None, bool]
"""An argument's name, type and shape, its bytes if it is read, and whether it is written."""


def cpu_kernel(name: str, function: Callable[..., Any]) -> tuple[str, str, Callable[..., Any]]:
    """What the native module takes for a function: its name, its version and an adapter."""
    if not callable(function):
        raise TypeError(f"`functions`: `{name}` must be callable, not {type(function).__name__}")

    def adapter(tensors: list[_Tensor], values: dict[str, Any]) -> list[memoryview]:
        try:
            with np.errstate(all="ignore"):
                return _run(function, tensors, values)
        except Exception as error:
            raise RuntimeError(describe_failure(error)) from None

    return name, Version(function).text, adapter


def call_by_name(function: Callable[..., Any], values: Mapping[str, Any]) -> Any:
    """Calls a function with those of the values that its parameters name."""
    parameters = inspect.signature(function).parameters
    if any(each.kind == each.VAR_KEYWORD for each in parameters.values()):
        return function(**values)
    return function(**{name: values[name] for name in parameters if name in values})


def describe_failure(error: BaseException) -> str:
    """An exception, and then its traceback from where it left this package."""
    max_length = 4000
    frames = traceback.extract_tb(error.__traceback__)
    folder = __file__.removesuffix("_function.py")
    foreign = [frame for frame in frames if not frame.filename.startswith(folder)]
    summary = "".join(traceback.format_exception_only(error)).strip()[:max_length]
    if not foreign:
        return summary
    lines = "".join(traceback.format_list(foreign)).rstrip()[:max_length]
    return f"{summary}\nTraceback (most recent call last):\n{lines}"


def _run(
    function: Callable[..., Any], tensors: list[_Tensor], values: dict[str, Any]
) -> list[memoryview]:
    for name, dtype, shape, contents, _ in tensors:
        if contents is not None:
            values[name] = np.frombuffer(contents, numpy_type(*dtype)).reshape(shape)
    result = call_by_name(function, values)

    made = [name for name, _, _, contents, _ in tensors if contents is None]
    results = result if isinstance(result, tuple) else () if result is None else (result,)
    if made and len(results) != len(made):
        raise ValueError(f"it returns {len(results)} results, and must return {', '.join(made)}")
    if not made and any(all(it is not known for known in values.values()) for it in results):
        raise ValueError("it returns a new array, and must change its `read_write` ones in place")
    values.update(zip(made, results, strict=False))

    outputs = []
    for name, dtype, shape, _, is_written in tensors:
        if is_written:
            output, wanted = plain_array(values[name]), numpy_type(*dtype)
            if list(output.shape) != shape and not (output.ndim == 0 and shape == [1]):
                raise ValueError(f"`{name}` has the shape {output.shape}, not {tuple(shape)}")
            if output.dtype.kind == "c" or (output.dtype.kind == "f" and wanted.kind in "iub"):
                raise ValueError(f"`{name}` holds {output.dtype}, not {wanted}")
            outputs.append(packed(output.astype(wanted, copy=False)))
    return outputs
