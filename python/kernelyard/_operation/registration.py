"""An operation of `external` kernels as the runtime has it, and what runs them in its trials."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from .. import _native
from .._watch import Binding
from .device import Array, Device
from .form import Call

# Once a size has had more values than this, nearby ones share a plan. Making a plan takes far
# longer than a short kernel does, and lengths that never repeat would each need one.
MAX_EXACT_VALUES = 64

# A kernel file's limit.
MAX_ARGUMENTS = 64


@dataclass(frozen=True, eq=False)
class Variant:
    call: Callable[..., Any]
    bindings: list[Binding]
    """The names that it calls code by."""
    any_shape: bool
    is_reference: bool


class Failure(Exception):
    """A run has raised an exception, or has broken a rule. The message says how."""

    def __init__(self, message: str, is_broken_rule: bool = True) -> None:
        super().__init__(message)
        self.is_broken_rule = is_broken_rule


class Inconclusive(Exception):
    """A trial can show nothing, through no fault of its candidate."""


class Registration(ABC):
    """A subclass sets the attributes that are only declared here, and then calls `register`."""

    name: str
    size_names: list[str]
    reference: Variant
    output_dtypes: list[Any]
    """The type of each buffer that a compared run gives."""
    is_whole_model = False
    """Whether a call is hundreds of launches, and so takes the host far longer than a gate does."""
    has_writes: bool
    """Whether a call changes any of its arguments."""
    is_repeatable: bool
    """Whether the reference can still serve a call in which a candidate has raised."""
    _operation: dict[str, Any]
    _kernels: list[dict[str, Any]]
    """With `_operation`, the tables of its kernel file."""

    def __init__(self, runtime: _native.Runtime, device: Device, mode: Hashable) -> None:
        self.runtime = runtime
        self.device = device
        self.mode = mode
        self.max_trial = runtime.max_trial()
        self.has_compared = False
        """Whether any outputs have been compared on the device."""
        self._variants: dict[Hashable, Variant | None] = {}
        self._values_seen: dict[str, set[int]] = {}
        self._bucketed: list[str] = []

    def register(self) -> None:
        # Up to the next of four steps between powers of two.
        step = "max(1, pow(2, ceil_log({0}, 2)) // 8)"
        rounded = f"ceil_div({{0}}, {step}) * {step}"
        buckets = {name: rounded.format(name) for name in self._bucketed}
        operation = {"name": self.name, **self._operation, "buckets": buckets}
        text = f"operation = {toml(operation)}\nkernel = {toml(self._kernels)}"
        self.runtime.register(self.name.partition("(")[0], text, {}, [], True)

    def selector(self, sizes: Sequence[int]) -> _native.Selector:
        values = dict(zip(self.size_names, sizes, strict=True))
        for name, size in values.items():
            if len(seen := self._values_seen.setdefault(name, set())) <= MAX_EXACT_VALUES:
                seen.add(size)
                is_shared = len(seen) > MAX_EXACT_VALUES
                if is_shared and all(kernel["any_shape"] for kernel in self._kernels):
                    self._bucketed.append(name)
                    self.register()
        return self.runtime.selector(self.name, values, self.device.name)

    def variant(self, named: tuple[str, str, dict[str, Any]] | None) -> Variant | None:
        """The code for what the selector names.

        `None` if this operation has no such code, since a later definition has taken its place.
        """
        if named is None:
            return None
        name, version, labels = named
        key = name, version, *labels.items()
        if key not in self._variants:
            self._variants[key] = self._bind(name, version, labels)
        return self._variants[key]

    def variant_of(self, launch: _native.Launch) -> Variant | None:
        if launch.id not in self._variants:
            self._variants[launch.id] = self.variant(launch.variant())
        return self._variants[launch.id]

    def is_current(self) -> bool:
        """False once any of its code has been edited."""
        return True

    def timed(self, call: Callable[..., Any]) -> Callable[..., Any] | None:
        """What serves in place of `call` when the selector wants a time. `None` gives it none."""
        return call

    def is_callers_fault(self, error: Exception) -> bool:
        """Whether a candidate is blameless for an error that the reference has not raised."""
        return False

    def puts_off_trial(self, args: Any) -> bool:
        """Whether a candidate that has run is still to be left alone, at a call with `args`."""
        return False

    def giving_way(self) -> AbstractContextManager[Any]:
        """Surrounds background work whose time nothing depends on."""
        return nullcontext()

    @abstractmethod
    def compile_key(self, variant: Variant, sizes: Sequence[int]) -> Hashable:
        """Equal for sizes at which a variant should need no other compile."""

    @abstractmethod
    def serving(self, variant: Variant, sizes: Sequence[int]) -> Callable[..., Any]:
        """A candidate, with whatever must surround it when it serves."""

    @abstractmethod
    def _bind(self, name: str, version: str, labels: dict[str, Any]) -> Variant | None: ...


class Runner(ABC):
    """Makes the runs of one trial, which comes with a call. At each shape the reference is first.

    `data` is whatever `job` or `generated` gave.
    """

    @abstractmethod
    def copied_call(self) -> Call:
        """The call's arguments, in a form that a timing on the caller's thread may change."""

    @abstractmethod
    def keep(self) -> None:
        """On the caller's thread, copies what the rest needs. It keeps no argument alive."""

    @abstractmethod
    def job(self) -> Any:
        """The data that was kept."""

    @abstractmethod
    def arguments(self) -> tuple[list[Any], dict[str, Any]]:
        """The same for `Trial.set_arguments`."""

    @abstractmethod
    def generated(self, run: _native.TrialRun) -> tuple[tuple[int, ...], Any]:
        """The sizes and the data of a run that is not on the job."""

    @abstractmethod
    def time(
        self, variant: Variant, sizes: tuple[int, ...], data: Any, repeats: int
    ) -> list[float]: ...

    @abstractmethod
    def run(self, variant: Variant, sizes: tuple[int, ...], data: Any) -> tuple[float, list[Array]]:
        """Returns the time, and a buffer for each output that is compared."""

    def is_inspection_charged(self) -> bool:
        """Whether the budget pays for `inspect`."""
        return True

    def inspect(self, sizes: tuple[int, ...], data: Any) -> None:  # noqa: B027
        """Raises `Failure` for any fault of the candidate's that its outputs might not show."""


def toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{toml(key)} = {toml(it)}" for key, it in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False)
