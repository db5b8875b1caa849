"""Submitting jobs and asking what serves them, under a priority and constraints."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from . import _log, _native
from ._arguments import Scalar, native_arguments, native_scalars
from ._constraints import Constraints, native_constraints
from ._dlpack import SupportsDLPack
from ._graph import Graph, P, Result
from ._job import Job
from ._prepared import PreparedJob
from ._selection import Selection, read_selection
from ._tensor import WRITTEN_ARRAY, Tensor, copy_to_tensor

Priority = Literal["low", "normal", "high", "critical"]


class Submitter:
    """Submits jobs to a runtime, all with one priority and one set of constraints.

    A `Runtime` is one with the defaults, and `with_options` returns others.
    """

    def __init__(
        self,
        handle: _native.Runtime,
        priority: Priority = "normal",
        constraints: _native.Constraints | None = None,
    ) -> None:
        self._handle = handle
        self._priority = priority
        self._constraints = constraints
        self._options = _native.Options(priority, constraints)

    # These are not keywords of `call`, because an operation's arguments may have any name.
    def with_options(
        self, *, priority: Priority | None = None, constraints: Constraints | None = None
    ) -> "Submitter":
        """Returns a submitter for the same runtime, with these options in place of this one's.

        The constraints that the runtime was started with always apply too.
        """
        return Submitter(
            self._handle,
            self._priority if priority is None else priority,
            self._constraints if constraints is None else native_constraints(constraints),
        )

    def call(self, operation: str, /, **arguments: SupportsDLPack | Scalar | None) -> Any:
        """Queues a job, and returns the `Tensor` that it writes, or a tuple if it writes several.

        Outputs that are left out are made, and one that is given is returned as it is. NumPy's
        arrays are copied, and cannot be outputs. Any other library's are shared.
        """
        if _log.pending_warnings:
            _log.warn()
        runtime = self._handle
        outputs = runtime.call(operation, arguments, self._options, False)
        if outputs is None:
            for name, value in arguments.items():
                if isinstance(value, np.ndarray):
                    arguments[name] = self._copy_input(operation, name, value)
            native = native_arguments(runtime, operation, arguments)
            outputs = runtime.call(operation, native, self._options, True)
        if type(outputs) is _native.Tensor:
            return Tensor(outputs, runtime)
        if isinstance(outputs, str):
            return arguments[outputs]
        return tuple(_output(it, arguments, runtime) for it in outputs)

    def submit(self, operation: str, /, **arguments: SupportsDLPack | Scalar | None) -> Job:
        """Queues a job on tensors that exist, which may be those of torch, CuPy or JAX."""
        if _log.pending_warnings:
            _log.warn()
        job = self._handle.submit(operation, arguments, self._options, False)
        if job is None:
            native = native_arguments(self._handle, operation, arguments)
            job = self._handle.submit(operation, native, self._options, True)
        return Job(job)

    def prepare(
        self, operation: str, /, **arguments: SupportsDLPack | Scalar | None
    ) -> PreparedJob:
        """Checks a job once, to be submitted many times. Takes the arguments of `submit`."""
        native = native_arguments(self._handle, operation, arguments)
        handle = self._handle.prepare(operation, native, self._options)
        return PreparedJob(handle, self._handle, operation)

    def graph(self, function: Callable[P, Result]) -> Graph[P, Result]:
        """A decorator: the function's jobs are recorded at its first call, and replayed at each.

        Tensors, arrays and numbers among its arguments may change from call to call.
        """
        if self._constraints is not None:
            raise _native.ConfigError(
                "a graph has no constraints of its own; give them to the jobs in its function"
            )
        return Graph(function, self._handle, self._options)

    def explain(self, operation: str, /, **problem: Scalar) -> Selection:
        """Which candidate serves these dimensions now, why, and what else was considered."""
        values = native_scalars(problem)
        return read_selection(self._handle.explain(operation, values, self._options))

    def tune(self, operation: str, /, seconds: float | None = None, **problem: Scalar) -> Selection:
        """Learns these dimensions ahead of time, until the search ends or `seconds` have passed."""
        values = native_scalars(problem)
        return read_selection(self._handle.tune(operation, values, self._options, seconds))

    def _copy_input(self, operation: str, name: str, array: NDArray[Any]) -> Tensor:
        is_written = name in self._handle.output_names(operation)
        try:
            if is_written:
                raise _native.CallError(WRITTEN_ARRAY)
            return copy_to_tensor(self._handle, array)
        except _native.CallError as error:
            raise _native.CallError(f"{operation}: `{name}`: {error}") from None


def _output(
    output: _native.Tensor | str, arguments: dict[str, Any], runtime: _native.Runtime
) -> Any:
    return arguments[output] if isinstance(output, str) else Tensor(output, runtime)
