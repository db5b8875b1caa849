"""A function that computes an operation, and its variants."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from .. import _native
from .._version import Version
from .device import Unsupported

Tune = Mapping[str, Iterable[Any]] | Iterable[Any]

# Stands for a parameter that one of a list's entries leaves out.
_OMITTED = "default"

# Each edit registers an operation, so a variable that keeps changing must not count for ever.
MAX_EDITS = 256


class Kernel:
    """The reference, or a candidate."""

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        tune: Tune | None = None,
        when: Callable[..., Any] | None = None,
        any_shape: bool = True,
    ) -> None:
        self.function = function
        self.name = name
        self.when = when
        self.any_shape = any_shape
        self._version: Version | None = None
        self._edits = 0

        listed = None
        if tune is None or isinstance(tune, Mapping):
            choices = {key: _listed(name, key, values) for key, values in (tune or {}).items()}
        else:
            listed = [_keywords(name, entry) for entry in _listed(name, "tune", tune)]
            keys = dict.fromkeys(key for entry in listed for key in entry)
            choices = {key: [entry.get(key, ...) for entry in listed] for key in keys}
        labels = {key: _labels(name, key, values) for key, values in choices.items()}

        self.parameters = {
            key: dict(zip(labels[key], choices[key], strict=True)) for key in choices
        }
        """Each parameter's values, by the number or the text that the runtime knows each as."""
        self.only = None
        """If not every combination is wanted, those that are."""
        if listed and labels:
            rows = zip(*labels.values(), strict=True)
            self.only = [dict(zip(labels, row, strict=True)) for row in rows]

    def version(self) -> Version:
        """It is first needed at a call, by when all that the function refers to is defined."""
        if self._version is None or not self._version.is_current():
            if self._edits > MAX_EDITS:
                why = f"something that `{self.name}` refers to has changed {MAX_EDITS} times"
                raise Unsupported(f"{why}; pass that as an argument")
            tuned = (it for values in self.parameters.values() for it in values.values())
            self._version = Version(self.function, *filter(callable, tuned))
            self._edits += 1
        return self._version

    def bind(self, labels: Mapping[str, Any]) -> Callable[..., Any] | None:
        """The function with its parameters. `None` if it has no such values."""
        if labels.keys() != self.parameters.keys():
            return None
        if any(label not in self.parameters[key] for key, label in labels.items()):
            return None
        values = {key: self.parameters[key][label] for key, label in labels.items()}
        values = {key: value for key, value in values.items() if value is not ...}
        return partial(self.function, **values) if values else self.function


def _listed(kernel: str, name: str, values: Any) -> list[Any]:
    listed = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else []
    if not listed:
        raise _native.ConfigError(f"{kernel}: `{name}` must list some values, not be {values!r}")
    return listed


def _keywords(kernel: str, entry: Any) -> dict[str, Any]:
    if isinstance(entry, Mapping):
        return dict(entry)
    if not hasattr(entry, "all_kwargs"):
        why = f"an entry of `tune` must be a dict or a triton.Config, not {entry!r}"
        raise _native.ConfigError(f"{kernel}: {why}")
    if entry.pre_hook is not None:
        raise _native.ConfigError(f"{kernel}: do the work of a `pre_hook` in the candidate itself")
    return dict(entry.all_kwargs())


def _labels(kernel: str, name: str, values: list[Any]) -> list[Any]:
    """The values themselves if they are numbers of one type, and otherwise a text for each."""
    kinds = set(map(type, values))
    if kinds == {bool} or (kinds == {int} and all(abs(it) < 2**63 for it in values)):
        return values
    if kinds <= {int, float} and all(math.isfinite(it) and float(it) == it for it in values):
        return [float(value) for value in values]
    labels = [_OMITTED if it is ... else getattr(it, "__name__", None) or str(it) for it in values]
    by_label = dict(zip(labels, values, strict=True))
    for label, value in zip(labels, values, strict=True):
        if by_label[label] is not value and by_label[label] != value:
            raise _native.ConfigError(f"{kernel}: two values of `{name}` are both shown as {label}")
    return labels
