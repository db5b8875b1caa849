"""A compute runtime that learns the fastest device, kernel and parameters while it serves."""

from . import _helper
from ._constraints import Constraints
from ._device import DeviceInfo, Limits
from ._explanation import Explanation, GraphStep
from ._graph import Graph
from ._job import Job
from ._log import QuarantineWarning
from ._native import (
    BadIndexError,
    CallError,
    CancelledError,
    ConfigError,
    DeviceError,
    Error,
    KernelError,
    OutOfMemoryError,
    ShutDownError,
)
from ._operation import TunedFunction, operation
from ._prepared import PreparedJob, submit_all
from ._profile import Profile, Sample
from ._quarantine import Quarantine
from ._runtime import Runtime
from ._selection import Candidate, Selection
from ._statistics import ChoiceCount, Statistics
from ._submitter import Priority, Submitter
from ._symbol import Symbol
from ._tensor import Tensor

__all__ = [
    "BadIndexError",
    "CallError",
    "CancelledError",
    "Candidate",
    "ChoiceCount",
    "ConfigError",
    "Constraints",
    "DeviceError",
    "DeviceInfo",
    "Error",
    "Explanation",
    "Graph",
    "GraphStep",
    "Job",
    "KernelError",
    "Limits",
    "OutOfMemoryError",
    "PreparedJob",
    "Priority",
    "Profile",
    "Quarantine",
    "QuarantineWarning",
    "Runtime",
    "Sample",
    "Selection",
    "ShutDownError",
    "Statistics",
    "Submitter",
    "Symbol",
    "Tensor",
    "TunedFunction",
    "operation",
    "submit_all",
]

_helper.set_command()
