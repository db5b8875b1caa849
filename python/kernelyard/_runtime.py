"""Starting a runtime, giving it work, and asking what it chose."""

import atexit
import json
import signal
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self, Unpack

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from . import _log, _native
from ._arrays import numbers_in, packed, plain_array, type_name
from ._job import Job
from ._quarantine import Quarantine, read_quarantines
from ._selection import Selection, read_selection
from ._settings import Settings, StrPath
from ._tensor import Tensor

Scalar = bool | int | float | str | np.generic | np.dtype[Any] | type[np.generic]


class Runtime:
    """A running kernelyard, which any thread may use.

    It runs until it is closed, or until it and its tensors are gone.
    """

    def __init__(self, config: StrPath | None = None, **settings: Unpack[Settings]) -> None:
        """Starts with the settings in a TOML file, or the defaults. Keywords override both."""
        self._handle = _native.Runtime(config, settings)
        self._has_structs = False
        _log.start()
        _log.flush()

    def close(self) -> None:
        """Waits for every job, saves the profile and ends the runtime's threads."""
        self._handle.close()
        _log.flush()
        _log.warn()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def devices(self) -> list[dict[str, Any]]:
        """The devices in use, each with its `name`, `kind`, `model`, `driver` and `features`."""
        return list(json.loads(self._handle.devices()))

    @property
    def profile_path(self) -> Path | None:
        """The profile's file, unless profiles are off."""
        return self._handle.profile_path()

    def tensor(self, values: ArrayLike) -> Tensor:
        """A tensor with a copy of an array, whatever its strides and byte order."""
        array = plain_array(values)
        name = type_name(array.dtype)
        self._has_structs |= name is None
        handle = self._handle.tensor(array.shape, name, array.itemsize, packed(array))
        return Tensor(handle, self._handle, None if name else array.dtype.newbyteorder("="))

    def zeros(self, shape: int | Sequence[int], dtype: DTypeLike = np.float32) -> Tensor:
        """A tensor of zeros, such as an output for `submit`."""
        return self.tensor(np.zeros(shape, dtype))

    def call(self, operation: str, /, **arguments: Tensor | NDArray[Any] | Scalar | None) -> Any:
        """Queues a job, and returns the `Tensor` that it writes, or a tuple if it writes several.

        Inputs may be arrays, and outputs that are left out are made.
        """
        given: dict[str, Any] = {name: each for name, each in arguments.items() if each is not None}
        signature = self._handle.signature(operation)
        written = [name for name, _, writes, _ in signature if writes]
        for name, value in arguments.items():
            if not isinstance(value, np.ndarray):
                continue
            try:
                if name in written:
                    raise _native.CallError("it is written, so it must be a tensor, not an array")
                given[name] = self.tensor(value)
            except _native.CallError as error:
                raise _native.CallError(f"{operation}: `{name}`: {error}") from None
        for name, reads, _, is_optional in signature:
            if is_optional or name in given:
                continue
            if reads:
                break  # `submit` says whether it is missing or misspelt.
            handle = self._handle.output(operation, _unwrapped(given), name)
            given[name] = Tensor(handle, self._handle)
        self.submit(operation, **given)
        outputs = tuple(given[name] for name in written if name in given)
        return outputs[0] if len(outputs) == 1 else outputs

    def submit(self, operation: str, /, **arguments: Tensor | Scalar | None) -> Job:
        """Queues a job on tensors that exist. Waits only at the admission limit."""
        if _log.unwarned:
            _log.warn()
        if self._has_structs:
            self._check_structs(operation, arguments)
        return Job(self._handle.submit(operation, _unwrapped(arguments)))

    def register(
        self,
        path: StrPath | None = None,
        *,
        text: str | None = None,
        sources: Mapping[str, str | bytes] | None = None,
        replace: bool = False,
    ) -> list[str]:
        """Adds a kernel file, from its path or its text, and returns its kernels' names.

        `sources` has shaders by the names that the file gives them, in place of files on disk.
        With `replace`, it takes the place of what has the same names.
        """
        if (path is None) == (text is None):
            raise TypeError("register takes either a kernel file's path, or its `text`")
        shaders = {
            name: source.encode() if isinstance(source, str) else source
            for name, source in (sources or {}).items()
        }
        return self._handle.register("<text>" if path is None else path, text, shaders, replace)

    def explain(self, operation: str, /, **problem: Scalar) -> Selection:
        """Which candidate serves these dimensions now, why, and what else was considered."""
        return read_selection(self._handle.explain(operation, _unwrapped(problem)))

    def tune(self, operation: str, /, seconds: float | None = None, **problem: Scalar) -> Selection:
        """Learns these dimensions ahead of time, until the search ends or `seconds` have passed."""
        return read_selection(self._handle.tune(operation, _unwrapped(problem), seconds))

    def statistics(self) -> dict[str, Any]:
        """How often each candidate served, and what learning has cost and saved."""
        return dict(json.loads(self._handle.statistics()))

    def quarantines(self) -> list[Quarantine]:
        """Each variant that has disagreed with a reference, with the jobs that it served."""
        return read_quarantines(self._handle.quarantines())

    def _check_structs(self, operation: str, arguments: Mapping[str, object]) -> None:
        """The runtime knows only a struct's size. Bytes with no fields are taken as they are."""
        for name, value in arguments.items():
            if type(value) is Tensor and value._struct is not None and value._struct.names:
                try:
                    self._handle.check_fields(operation, name, numbers_in(value._struct))
                except _native.CallError as error:
                    raise _native.CallError(f"{operation}: `{name}`: {error}") from None


def _unwrapped(arguments: Mapping[str, object]) -> dict[str, Any]:
    return {
        name: value._handle if type(value) is Tensor else _scalar(name, value)
        for name, value in arguments.items()
        if value is not None
    }


def _scalar(name: str, value: object) -> object:
    if isinstance(value, np.generic):
        return value.item()
    if not isinstance(value, (type, np.dtype)):
        return value
    try:
        return type_name(value)
    except _native.CallError as error:
        raise _native.CallError(f"`{name}`: {error}") from None


@atexit.register
def _close_all() -> None:
    try:
        _native.close_all()
        _log.stop()
    except KeyboardInterrupt:
        # A normal exit would unload the GPU's driver under the jobs that still run.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        try:
            sys.stdout.flush()
        finally:
            signal.raise_signal(signal.SIGINT)
