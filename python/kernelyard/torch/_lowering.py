"""What a mapping makes its jobs with."""

import hashlib
import math
import re
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import _native
from .._operation.device import Unsupported
from .._operation.registration import toml
from .._operation.torch_device import TYPE_NAMES
from .._runtime import Runtime
from .._tensor import Tensor

Shape = Sequence[Any]
"""In a recording, a length that may change is a `Symbol`."""

Mapping = Callable[..., Tensor]
"""Takes a `Lowering` and then the arguments of torch's operation, with our tensors for torch's."""

_DTYPES = {name: dtype for dtype, name in TYPE_NAMES.items()}

_ANY_SHAPE = ["..elements"]

_lock = threading.Lock()
_formulas: weakref.WeakKeyDictionary[Runtime, set[str]] = weakref.WeakKeyDictionary()


class Lowering:
    """Before each mapping is called, its first three attributes are set to the result's."""

    shape: Shape
    dtype: torch.dtype
    index: int | None
    """Which result is wanted, of an operation that has several."""

    def __init__(self, runtime: Runtime, device: torch.device) -> None:
        self.runtime = runtime
        self.jobs = 0
        self._device = device
        self._constants: dict[tuple[str, torch.dtype], Tensor] = {}

    def call(self, operation: str, /, **arguments: Any) -> Tensor:
        self.jobs += 1
        result: Tensor = self.runtime.call(operation, **arguments)
        return result

    def formula(self, text: str, dtype: torch.dtype | None = None, /, **operands: Any) -> Tensor:
        """An elementwise job, whose result has the step's type unless another is given.

        Every operand but a `condition` is converted to the widest kind among them and the result.
        """
        dtype = dtype or self.dtype
        kinds = {dtype, *map(dtype_of, operands.values())}
        if kinds & {torch.float64, torch.uint32} or dtype in (torch.int8, torch.uint8):
            raise Unsupported("no formula computes in its type")
        is_float = any(kind.is_floating_point for kind in kinds)
        wide = "f32" if is_float else "i64" if torch.int64 in kinds else "i32"
        arguments: list[dict[str, Any]] = []
        for name, value in operands.items():
            if isinstance(value, Tensor):
                own = TYPE_NAMES[dtype_of(value)]
                arguments.append({"name": name, "access": "read", "type": own, "shape": _ANY_SHAPE})
                if own != wide and name != "condition":
                    text = re.sub(rf"\b{name}\b", f"{wide}({name})", text)
            else:
                arguments.append({"name": name, "type": wide, "role": "value"})
                operands[name] = int(value) if type(value) is bool else value
        result = {"name": "out", "access": "write", "type": TYPE_NAMES[dtype], "shape": _ANY_SHAPE}
        return self.call(self._registered(text, [*arguments, result]), **operands)

    def constant(self, value: Any, dtype: torch.dtype | None = None) -> Tensor:
        """A tensor with no axes."""
        dtype = dtype or self.dtype
        if type(value) not in (bool, int, float):
            return self.formula("zero + value", dtype, zero=self.constant(0, dtype), value=value)
        key = repr(value), dtype
        if key not in self._constants:
            tensor = torch.full((), value, dtype=dtype, device=self._device)
            self._constants[key] = self.runtime.from_dlpack(tensor)
        return self._constants[key]

    def cast(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or self.dtype
        if dtype_of(x) == dtype:
            return x
        return self.formula("x != 0" if dtype == torch.bool else "x", dtype, x=x)

    def contiguous(self, x: Tensor) -> Tensor:
        return x if x.is_contiguous() else self.call("copy", x=x)

    def reshape(self, x: Tensor, shape: Shape | None = None) -> Tensor:
        """It copies if it must, since our results may not lie in memory as torch's do."""
        shape = self.shape if shape is None else shape
        try:
            return x.reshape(shape)
        except _native.CallError:
            return self.call("copy", x=x).reshape(shape)

    def flatten(self, x: Tensor, axis: int) -> Tensor:
        """Joins an axis and all that follow it."""
        shape = x.shape
        if axis == len(shape) - 1:
            return x
        return self.reshape(x, [*shape[:axis], math.prod(shape[axis:])])

    def _registered(self, text: str, arguments: list[dict[str, Any]]) -> str:
        digest = hashlib.sha256(repr((text, arguments)).encode()).hexdigest()
        name = f"torch_formula_{digest[:12]}"
        with _lock:
            known = _formulas.setdefault(self.runtime, set())
            if name not in known:
                operation = toml({"name": name, "args": arguments})
                file = f"operation = {operation}\nelementwise = {toml({'out': text})}"
                self.runtime.register(text=file, replace=True)
                known.add(name)
        return name


def dtype_of(value: Any) -> torch.dtype:
    """For a number, the type that it counts as in a formula."""
    if isinstance(value, Tensor):
        return _DTYPES[value._handle.dtype()[0]]
    if not isinstance(value, int | float):
        raise Unsupported(f"no formula takes a {type(value).__name__}")
    return torch.float32 if isinstance(value, float) else torch.int32


def require(condition: bool, why: str) -> None:
    """Leaves the step to torch, unless the condition holds."""
    if not condition:
        raise Unsupported(why)
