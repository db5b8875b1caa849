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
    """Before each mapping is called, its first four attributes are set to the result's."""

    shape: Shape
    dtype: torch.dtype
    order: Sequence[int]
    """Its axes as they lie in torch's memory, from the outermost."""
    index: int | None
    """Which result is wanted, of an operation that has several."""
    disposable: Tensor | None = None
    """An operand that the result replaces, and that nothing reads any more."""

    def __init__(self, runtime: Runtime, device: torch.device) -> None:
        self.runtime = runtime
        self.jobs = 0
        self.device = device
        self.hides_bad_index = False
        """Whether an index may be out of range with no NaN to show it."""
        self.borrowed: list[torch.Tensor] = []
        """The constants that are in torch's memory."""
        self._constants: dict[str, Tensor] = {}
        self._checked: list[tuple[Tensor, int]] = []
        self._is_out_of_range: Tensor | None = None

    def call(self, operation: str, /, **arguments: Any) -> Tensor:
        self.jobs += 1
        if operation == "gather" and not dtype_of(arguments["table"]).is_floating_point:
            self.hides_bad_index = True
        result: Tensor = self.runtime.call(operation, **arguments)
        return result

    def elementwise(self, operation: str, /, **operands: Any) -> Tensor:
        """If an operand lies in memory as torch's result would, so does this result."""
        order, rank = self.order, len(self.order)
        tensors = {name: it for name, it in operands.items() if isinstance(it, Tensor)}
        whole = [it for it in tensors.values() if len(it.shape) == rank and not it.is_contiguous()]
        has_order = any(it.permute(order).is_contiguous() for it in whole)
        if not has_order or any(len(it.shape) > rank for it in tensors.values()):
            return self.call(operation, **operands)
        for name, x in tensors.items():
            operands[name] = self.reshape(x, [*[1] * (rank - len(x.shape)), *x.shape]).permute(
                order
            )
        return self.call(operation, **operands).permute(inverse(order))

    def formula(self, text: str, dtype: torch.dtype | None = None, /, **operands: Any) -> Tensor:
        """An elementwise job, whose result has the step's type unless another is given.

        The operands are converted to the widest kind among them and the result. A `condition` and
        those that end in `_index` are left as they are. An operand `out` is updated in place.
        """
        dtype = dtype or self.dtype
        exact = {name for name in operands if name == "condition" or name.endswith("_index")}
        kinds = {dtype, *(dtype_of(it) for name, it in operands.items() if name not in exact)}
        if kinds & {torch.float64, torch.uint32} or dtype in (torch.int8, torch.uint8):
            raise Unsupported("no formula computes in its type")
        is_float = any(kind.is_floating_point for kind in kinds)
        wide = "f32" if is_float else "i64" if torch.int64 in kinds else "i32"
        arguments: list[dict[str, Any]] = []
        for name, value in operands.items():
            if isinstance(value, Tensor):
                own = TYPE_NAMES[dtype_of(value)]
                access = "read_write" if name == "out" else "read"
                arguments.append({"name": name, "access": access, "type": own, "shape": _ANY_SHAPE})
                if own != wide and name not in exact:
                    text = re.sub(rf"\b{name}\b", f"{wide}({name})", text)
            else:
                own = "i64" if name in exact else wide
                arguments.append({"name": name, "type": own, "role": "value"})
                operands[name] = int(value) if type(value) is bool else value
        if isinstance(updated := operands.get("out"), Tensor):
            self.call(self._registered(text, arguments), **operands)
            return updated
        result = {"name": "out", "access": "write", "type": TYPE_NAMES[dtype], "shape": _ANY_SHAPE}
        return self.elementwise(self._registered(text, [*arguments, result]), **operands)

    def constant(self, value: Any, dtype: torch.dtype | None = None) -> Tensor:
        """A tensor with no axes."""
        dtype = dtype or self.dtype
        if type(value) not in (bool, int, float):
            return self.formula("zero + value", dtype, zero=self.constant(0, dtype), value=value)
        handle = self.runtime._handle
        if not handle.is_recording():
            return self._made_once(torch.full, (), value, dtype=dtype)
        # Shared memory has no padding, so a shader would need a copy of it at every call.
        key = repr((value, dtype))
        if key not in self._constants:
            data = torch.full([1], value, dtype=dtype, device="cpu").view(torch.uint8).numpy().data
            own = handle.tensor((), TYPE_NAMES[dtype], dtype.itemsize, data)
            self._constants[key] = Tensor(own, handle)
        return self._constants[key]

    def arange(self, *bounds: Any, dtype: torch.dtype = torch.int64) -> Tensor:
        require(all(type(it) in (int, float) for it in bounds), "its length changes")
        return self._made_once(torch.arange, *bounds, dtype=dtype)

    def check_index(self, index: Tensor, size: int) -> None:
        """Has `finish` fail if this one i64 is out of range.

        A job that checks indices cuts a CUDA graph in two, so there is one for all of them.
        """
        if any(it is index and bound == size for it, bound in self._checked):
            return
        self._checked.append((index, size))
        self._is_out_of_range = self.formula(
            "select(earlier, 1, (own_index < 0) | (own_index >= end_index))",
            torch.int64,
            earlier=0 if self._is_out_of_range is None else self._is_out_of_range,
            own_index=index,
            end_index=size,
        )

    def finish(self) -> None:
        if self._is_out_of_range is not None:
            one_row = self.constant(0, torch.int32).reshape([1, 1])
            self.runtime.call("gather", table=one_row, indices=self._is_out_of_range)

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

    def _made_once(self, make: Callable[..., Any], *args: Any, dtype: torch.dtype) -> Tensor:
        key = repr((make, args, dtype))
        if key not in self._constants:
            tensor = make(*args, dtype=dtype, device=self.device)
            self._constants[key] = self.runtime.from_dlpack(tensor)
            self.borrowed.append(tensor)
        return self._constants[key]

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


def inverse(order: Sequence[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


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
