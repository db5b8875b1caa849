"""Limits on the candidates that may serve."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from . import _native
from ._arguments import Scalar, native_scalars


@dataclass(frozen=True, kw_only=True)
class Constraints:
    """Limits on the candidates that may serve, for a `Runtime` or its `with_options`.

    A candidate must meet every field that is set. The fields are the config file's keys.
    """

    devices: str | Sequence[str] | None = None
    """Only these devices: `cpu`, `gpu` for every GPU, `cuda`, `opencl`, or devices' names."""
    precision: str | np.dtype[Any] | type[np.generic] | None = None
    """Only variants that compute in a type at least this wide, such as `np.float32` or `"f32"`."""
    tags: str | Sequence[str] | None = None
    """Only kernels that have all of these tags."""
    kernels: str | Sequence[str] | None = None
    """Only the kernels of these names, in any of their variants."""
    max_scratch_bytes: int | None = None
    """Only variants whose scratch tensors take no more than this in all."""
    kernel: str | None = None
    """Pins one variant of this kernel: the one with `params`, and defaults for the rest."""
    params: Mapping[str, Scalar] | None = field(default=None, hash=False)
    operation: str | None = None
    """Applies the other fields only to this operation, and only where it has `shape`."""
    shape: Mapping[str, Scalar] | None = field(default=None, hash=False)
    reduced_precision: bool = False
    """Also allows kernels that trade precision for speed, such as products of f32 in TF32."""

    def __post_init__(self) -> None:
        if self.params is not None and self.kernel is None:
            raise _native.ConfigError("`params` needs a `kernel`")
        if self.shape is not None and self.operation is None:
            raise _native.ConfigError("`shape` needs an `operation`")
        native_constraints(self)  # So that a mistake is raised on the line that makes it.


def native_constraints(constraints: object) -> _native.Constraints:
    if not isinstance(constraints, Constraints):
        raise _native.ConfigError(f"`constraints` cannot be {constraints!r}: expected Constraints")
    try:
        fields = native_scalars(vars(constraints))
        for name, value in fields.items():
            if isinstance(value, Mapping):
                fields[name] = native_scalars(value)
    except _native.CallError as error:
        raise _native.ConfigError(str(error)) from None
    return _native.Constraints(fields)
