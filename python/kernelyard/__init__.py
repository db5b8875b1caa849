"""A compute runtime that learns the fastest device, kernel and parameters while it serves."""

from ._job import Job
from ._log import QuarantineWarning
from ._native import (
    CallError,
    CancelledError,
    ConfigError,
    DeviceError,
    Error,
    KernelError,
    OutOfMemoryError,
    ShutDownError,
)
from ._profile import Profile
from ._quarantine import Quarantine
from ._runtime import Runtime
from ._selection import Candidate, Selection
from ._tensor import Tensor

__all__ = [
    "CallError",
    "CancelledError",
    "Candidate",
    "ConfigError",
    "DeviceError",
    "Error",
    "Job",
    "KernelError",
    "OutOfMemoryError",
    "Profile",
    "Quarantine",
    "QuarantineWarning",
    "Runtime",
    "Selection",
    "ShutDownError",
    "Tensor",
]
