"""Serves the calls of one graph."""

import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch

from .. import _native
from .._operation.device import Unsupported
from .._operation.index import MAX_PROBLEMS, MAX_SIGNATURES
from .._operation.problem import NO_VARIANT, Problem
from .._operation.torch_device import device_at
from .._operation.trials import await_compile
from .._operation.tuning import tune_problem
from ._lowering import require
from ._program import WRITES_SHARED, Program, Weights, overlaps
from ._report import GraphReport, report_of
from ._shapes import Sizes
from ._trials import GraphOperation, GraphRunner
from ._turns import turn
from ._variation import Variation

# A model whose layers are compiled one by one calls one graph with each layer's weights.
MAX_WEIGHT_SETS = 256

# How long `tuning` waits for a recording, before it asks whether the search has ended.
MAX_RECORDING_SECONDS = 10

_deadline: ContextVar[float] = ContextVar("deadline", default=-math.inf)


@contextmanager
def tuning(seconds: float | None = None) -> Iterator[None]:
    """In this block, each graph learns a call before it serves it, with no budget.

    That goes on until the choice is settled, or until `seconds` have passed since the block began.
    """
    if seconds is not None and not seconds >= 0:
        raise ValueError(f"`seconds` is {seconds}, but must be 0 or more")
    token = _deadline.set(time.monotonic() + (math.inf if seconds is None else seconds))
    try:
        yield
    finally:
        _deadline.reset(token)


class TorchGraph:
    """A graph that only torch may run."""

    def __init__(self, name: str, reference: Callable[..., Any], why: str) -> None:
        self._name, self._reference, self._why = name, reference, why

    def __call__(self, *args: Any) -> Any:
        return self._reference(*args)

    def report(self) -> GraphReport:
        return GraphReport(self._name, self._why)


class CompiledGraph(TorchGraph):
    def __init__(
        self, name: str, reference: Callable[..., Any], outputs: Sequence[Any], program: Program
    ) -> None:
        """`outputs` are torch's stand-ins for the results."""
        super().__init__(name, reference, "it has had too few calls")
        self._program, self._device = program, device_at(program.target.device)
        self._operation = partial(GraphOperation, program, Variation(program), reference, outputs)
        self._operations: dict[tuple[int, ...], GraphOperation] = {}
        # By the addresses of the weights.
        self._weights: dict[bytes, tuple[Weights, dict[Sizes, Problem]]] = {}
        self._latest: Problem | None = None
        values = enumerate(it.meta.get("val") for it in program.inputs)
        tensors = {at for at, it in values if isinstance(it, torch.Tensor)}
        self._others = sorted(tensors - set(program.weights))
        self._lock = threading.Lock()
        if not program.partition.parts:
            self._why = "none of its work is worth a part"

    def __call__(self, *args: Any) -> Any:
        try:
            problem, weights = self._find(args)
            if time.monotonic() < _deadline.get():
                self._tune(problem, weights, args)
            launch = self._choose(problem)
        # The runtime may have been closed, or this may be a forked process.
        except (Unsupported, _native.Error) as why:
            self._why, self._latest = str(why), None
        else:
            self._latest = problem
            with turn(problem.signature, is_trial=False):
                return problem.serve(launch, (weights, args), {})
        return self._reference(*args)

    def report(self) -> GraphReport:
        try:
            selection = self._latest.explain() if self._latest else None
        except _native.Error as error:
            self._why, selection = str(error), None
        why = selection.why if selection else self._why
        return report_of(self._name, why, selection, self._program)

    def _find(self, args: Sequence[Any]) -> tuple[Problem, Weights]:
        program, sizes = self._program, self._program.shapes.read(args)
        require(bool(program.partition.parts), self._why)
        require(not self._device.is_capturing(), "a CUDA graph is being captured")
        require(min(sizes, default=1) > 0, "an integer argument is below 1")
        weights, problems = self._weights_of(args)
        if program.written:
            self._require_apart(args, sizes, weights)
        problem = problems.get(sizes)
        if problem is None:
            with self._lock:
                if len(problems) >= MAX_PROBLEMS:
                    del problems[next(iter(problems))]
                problem = problems[sizes] = self._problem(weights, sizes)
        return problem, weights

    def _require_apart(self, args: Sequence[Any], sizes: Sizes, weights: Weights) -> None:
        key = sizes, _native.addresses([args[at] for at in self._others])
        if key not in weights.apart:
            others = {at: args[at] for at in self._others}
            require(not overlaps(others, self._program.written, weights.storages), WRITES_SHARED)
            if len(weights.apart) >= MAX_PROBLEMS:
                weights.apart.clear()
            weights.apart.add(key)

    def _weights_of(self, args: Sequence[Any]) -> tuple[Weights, dict[Sizes, Problem]]:
        tensors = [args[at] for at in self._program.weights]
        key, known = _native.addresses(tensors), self._weights
        found = known.get(key)
        if found is not None and not found[0].has_moved:
            return found
        with self._lock:
            moved = [old for old, (it, _) in list(known.items()) if it.is_of(tensors)]
            for old in [*moved, *list(known)[: 1 - MAX_WEIGHT_SETS]]:
                known.pop(old, None)
            found = known[key] = Weights(tensors, lambda _: known.pop(key, None)), {}
        # Recording is worth nothing if each call brings other weights.
        require(not tensors or time.monotonic() < _deadline.get(), "its weights are new")
        return found

    def _problem(self, weights: Weights, values: Sizes) -> Problem:
        sizes = tuple(dict.fromkeys(values))
        pattern = tuple(map(sizes.index, values))
        if pattern not in self._operations:
            require(len(self._operations) < MAX_SIGNATURES, "it has had too many kinds of call")
            self._operations[pattern] = self._operation(pattern)
        operation = self._operations[pattern]
        runner = partial(GraphRunner, operation, sizes)
        return Problem(operation, sizes, runner, weights.first_runs)

    def _choose(self, problem: Problem) -> _native.Launch:
        launch, faults = problem.choose(NO_VARIANT), self._program.faults
        assert launch is not None
        variant = problem.signature.variant_of(launch)
        # An audit that finds a wrong step rejects it only at its own sizes.
        if faults and variant and not variant.is_reference:
            launch.reject(faults[0])
            raise Unsupported(faults[0])
        return launch

    def _tune(self, problem: Problem, weights: Weights, args: Sequence[Any]) -> None:
        def make_call() -> None:
            with suppress(Unsupported):
                call = weights, self._program.writable(args)
                problem.serve(self._choose(problem), call, {})

        # A choice that comes from the profile needs its recording too.
        make_call()
        await_compile(min(_deadline.get() - time.monotonic(), MAX_RECORDING_SECONDS))
        if problem.explain().searching:
            assert isinstance(problem.signature, GraphOperation)
            problem.signature.practice.is_hurried = True
            try:
                tune_problem(problem, make_call, _deadline.get())
            finally:
                problem.signature.practice.is_hurried = False
