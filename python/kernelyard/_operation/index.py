"""Finds the problem of each call, and registers a signature for each new form."""

import inspect
import itertools
import logging
import sys
import threading
from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any

from .. import _native
from .._runtime import Runtime
from . import keys
from .definition import Definition
from .device import Unsupported
from .form import Call, Form, check_writable, form_of, leaves_of, result_of
from .keys import KEYS
from .layout import EMPTY, Sizes
from .problem import Problem, ReferenceOnly
from .runner import Copies, FunctionRunner
from .signature import Signature

# At this many an operation forgets them, and finds them again. The runtime keeps what was learned.
MAX_PROBLEMS = 4096

# Each is an operation of the runtime, so plain arguments that never repeat must not add more.
MAX_SIGNATURES = 256

_NEEDS_GRADIENT = "autograd needs a gradient"
_IS_CAPTURING = "it is the first of its kind, and a CUDA graph is being captured"
_lock = threading.RLock()
_process_runtime: Runtime | None = None


class ProblemIndex:
    """It is for one definition, and for its functions' code as that is now."""

    def __init__(self, definition: Definition, runtime: Runtime | None) -> None:
        self.definition = definition
        self.problems: dict[Hashable, Problem | ReferenceOnly] = {}
        self._runtime = runtime
        self._signatures: dict[tuple[Form, bool], Signature | str] = {}
        self._by_quick_form: dict[bytes, Signature] = {}
        self._warned = {EMPTY}

    def is_current(self) -> bool:
        known = list(self._signatures.values())
        return all(it.is_current() for it in known if isinstance(it, Signature))

    def key(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
        """For a call that has no quick key. Raises `TypeError` for an argument of another type."""
        parts: list[Any] = [KEYS[type(it)](it) for it in (*args, *kwargs.values())]
        if ranges := self.definition.ranges:
            for index, (name, value) in enumerate(self.definition.named(args, kwargs)):
                if name in ranges and type(value) in (int, float):
                    parts[index] = type(value)
        return *parts, *kwargs, keys.state_key()

    def expendable(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Call:
        """The same call, completed, and on copies if it writes any argument."""
        call, name = self.definition.complete(args, kwargs), self.definition.name
        if not self.definition.writes:
            return call
        try:
            form, sizes, leaves = self._form_of(call)
        except Unsupported as why:
            raise _native.CallError(f"{name}: only the reference can serve: {why}") from None
        return form.call(Copies(form, sizes.values).fill(leaves))

    def find(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Problem | ReferenceOnly:
        """The problem of a call that is not to be made."""
        call = self.expendable(args, kwargs)
        key = _native.quick_key(*call, self.definition.ranged_bits) or self.key(*call)
        return self.problems.get(key) or self.add(key, call)[0]

    def add(self, key: Hashable, call: Call) -> tuple[Problem | ReferenceOnly, list[Any]]:
        """Also returns the call's result, if the reference had to run to show what that is like."""
        made: list[Any] = []
        problem: Problem | ReferenceOnly
        quick = _native.quick_form(*call, self.definition.ranged_bits)
        if quick and (signature := self._by_quick_form.get(quick[0])):
            problem = _problem(signature, tuple(quick[1]))
        else:
            try:
                signature, sizes = self._signature_of(call, made)
                problem = _problem(signature, sizes)
                if quick:
                    self._by_quick_form[quick[0]] = signature
            except Unsupported as why:
                problem = self._reference_only(str(why))
                if str(why) == _IS_CAPTURING:
                    return problem, made
        with _lock:
            if len(self.problems) >= MAX_PROBLEMS:
                # Only a few, since freeing them all would stall this call.
                for old in list(itertools.islice(self.problems, 16)):
                    del self.problems[old]
            self.problems[key] = problem
        return problem, made

    def _form_of(self, call: Call) -> tuple[Form, Sizes, list[Any]]:
        definition = self.definition
        # It also loads what is needed for each type of array.
        self.key(*call)
        form, sizes, leaves = form_of(definition.named(*call), tuple(call[1]), definition.ranges)
        try:
            check_writable(form, leaves, definition.writes)
        except _native.CallError as error:
            raise _native.CallError(f"{definition.name}: {error}") from None
        return form, sizes, leaves

    def _signature_of(self, call: Call, made: list[Any]) -> tuple[Signature, tuple[int, ...]]:
        """A call's signature and sizes. For a new one it runs the reference, into `made`."""
        signatures, definition, (args, kwargs) = self._signatures, self.definition, call
        for name, value in definition.named(args, kwargs):
            if value is inspect.Parameter.empty:
                raise TypeError(f"{definition.name}() is missing the argument `{name}`")
        form, sizes, leaves = self._form_of(call)
        if form.device.needs_gradient(leaves):
            raise Unsupported(_NEEDS_GRADIENT)
        key = form, form.device.tracks_gradients()
        if key not in signatures:
            if len(signatures) >= MAX_SIGNATURES:
                advice = "give a range to any number that keeps changing"
                raise Unsupported(f"it has had {MAX_SIGNATURES} kinds of call; {advice}")
            if form.device.is_capturing():
                raise Unsupported(_IS_CAPTURING)
            runtime = self._runtime_with(form.device.name)
            # A version must not depend on what the kernels have left in their globals.
            for kernel in definition.kernels:
                kernel.version()
            made.append(definition.reference(*args, **kwargs))
            try:
                if form.device.needs_gradient(result_of(made[0], leaves)[1]):
                    raise Unsupported(_NEEDS_GRADIENT)
                new = Signature(runtime, definition, form, sizes, leaves, made[0])
                signatures[key] = self._register(new)
            except Unsupported as why:
                signatures[key] = str(why)
        signature = signatures[key]
        if isinstance(signature, str):
            raise Unsupported(signature)
        return signature, tuple(sizes.values)

    def _register(self, signature: Signature) -> Signature:
        """Calls that differ only in whether autograd is on share one signature."""
        for known in list(self._signatures.values()):
            if isinstance(known, Signature) and known.form == signature.form:
                return known
        signature.register()
        return signature

    def _reference_only(self, why: str) -> ReferenceOnly:
        name = self.definition.name
        if why == _NEEDS_GRADIENT:
            return ReferenceOnly(name, self._differentiable, why)
        if why not in self._warned:
            self._warned.add(why)
            message = "%s: only the reference can serve a call, since %s"
            logging.getLogger("kernelyard").warning(message, name, why)
        return ReferenceOnly(name, self.definition.reference, why)

    def _differentiable(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the reference, which may itself be a kernel that autograd knows nothing of."""
        result = self.definition.reference(*args, **kwargs)
        leaves = leaves_of(args, kwargs)
        if (
            any(getattr(it, "requires_grad", False) for it in leaves)
            and sys.modules["torch"].is_grad_enabled()
        ):
            floats = [it for it in result_of(result, leaves)[1] if it.dtype.is_floating_point]
            if floats and not any(it.requires_grad for it in floats):
                raise _native.CallError(
                    f"{self.definition.name}: an argument requires a gradient, but the reference's "
                    "result has none. Write the reference in torch's operations, or use no_grad()"
                )
        return result

    def _runtime_with(self, device: str) -> _native.Runtime:
        self._runtime = self._runtime or process_runtime()
        runtime = self._runtime._handle
        if device not in (names := runtime.device_names()):
            raise _native.CallError(
                f"{self.definition.name}: its arrays are on {device}, and its runtime has only "
                f"{', '.join(names)}. `kernelyard devices` says what a missing one needs"
            )
        return runtime


def process_runtime() -> Runtime:
    """For all that is given no runtime of its own. It starts at its first use."""
    global _process_runtime
    with _lock:
        _process_runtime = _process_runtime or Runtime()
        return _process_runtime


def _problem(signature: Signature, sizes: tuple[int, ...]) -> Problem:
    runner = partial(FunctionRunner, signature, sizes)
    return Problem(signature, sizes, runner, signature.first_runs)
