"""Makes a variant's first run, and the runs of proofs and audits, in the background."""

import math
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import _background, _native
from .device import Array
from .distance import distance
from .form import Constant, Variable
from .runner import Failure, Runner, unpacked
from .signature import Signature, Variant

# After a first run that showed nothing, as when memory ran out.
RETRY_SECONDS = 1.0

# How often a thread that waits for the selector checks whether Python is exiting.
POLL_SECONDS = 0.1

# At this many, a signature forgets its first runs, and repeats those that it still needs.
MAX_FIRST_RUNS = 1 << 16

# Each compile slows the caller's thread through the GIL, so there is one at a time.
_compiling = threading.Lock()

Made = tuple[list[float], list[Array]]
"""A run's times, and a buffer for each output that is compared."""


@dataclass
class FirstRun:
    """It has not ended while both `seconds` and `failure` are `None`."""

    seconds: float | None = None
    failure: str | None = None
    retry_at: float = 0.0


def compile_key(variant: Variant, sizes: Sequence[int]) -> Hashable:
    """Equal for sizes at which a variant should need no other compile.

    Kernels are commonly specialised for a size's next power of two, and for what divides it.
    """
    if not variant.kernel.any_shape:
        return variant, *sizes
    return variant, *[((size - 1).bit_length(), min(size & -size, 16)) for size in sizes]


class Trials:
    """The work that one call's arguments are copied for. It begins on the caller's thread."""

    def __init__(self, signature: Signature, sizes: tuple[int, ...], leaves: list[Any]) -> None:
        self._signature = signature
        self._form = signature.form
        self._device = signature.form.device
        self._sizes = sizes
        self._leaves = leaves

    def start_first_run(self, variant: Variant) -> None:
        """Has the variant run in the background, unless another is being compiled."""
        runs, key = self._signature.first_runs, compile_key(variant, self._sizes)
        if len(runs) >= MAX_FIRST_RUNS:
            runs.clear()
        first = runs.setdefault(key, FirstRun())
        if time.monotonic() < first.retry_at or not _compiling.acquire(blocking=False):
            return

        def end() -> None:
            first.retry_at = time.monotonic() + RETRY_SECONDS
            _compiling.release()

        self._in_background(lambda buffers: self._first_run(variant, first, buffers), end)

    def start_comparison(self, trial: _native.Trial) -> None:
        self._in_background(lambda buffers: self._compare(trial, buffers), trial.close)

    def _in_background(self, work: Callable[[list[Any]], None], end: Callable[[], None]) -> None:
        """Copies the call's tensors now, for work that comes later. `end` is called in any case."""
        device, buffers = self._device, list(self._leaves)
        # The caller's tensors must not be kept alive.
        self._leaves = []

        def task() -> None:
            try:
                with device.in_background(), device.in_mode(self._form.mode[0]):
                    device.wait(copied)
                    work(buffers)
            except device.out_of_memory:
                pass
            finally:
                end()

        try:
            for index, layout in self._form.tensors():
                buffers[index] = device.packed(layout.stored(buffers[index]))
            copied = device.mark()
            _background.run(task)
        except BaseException as error:
            end()
            if not isinstance(error, device.out_of_memory):
                raise

    def _first_run(self, variant: Variant, first: FirstRun, buffers: list[Any]) -> None:
        signature = self._signature
        runner, leaves = Runner(signature), unpacked(self._form, self._sizes, buffers)
        with _background.sharing_the_gil():
            try:
                expected = runner.run(signature.reference, self._sizes, leaves)[1]
            except Failure as failure:
                # If it raised, the fault lies with this call's arguments.
                if failure.is_broken_rule:
                    first.failure = str(failure)
                return
            try:
                outputs = runner.run(variant, self._sizes, leaves)[1]
                # A library may compile or load code to compare, and no proof should pay for that.
                if not signature.has_compared:
                    for output in outputs:
                        output[...] = 0
                    self._distances([expected, outputs])
                    signature.has_compared = True
                first.seconds = runner.time(variant, self._sizes, leaves, 1)[0]
            except Failure as failure:
                first.failure = str(failure)

    def _compare(self, trial: _native.Trial, buffers: list[Any]) -> None:
        """Makes every run of a proof or an audit."""
        runner, compiled = Runner(self._signature), set()
        if not self._compare_on_job(trial, runner, buffers):
            return
        while (run := _next_run(trial)) and (variant := self._signature.variant(run.variant())):
            with _background.sharing_the_gil():
                sizes, leaves = self._generated(run)
                key = compile_key(variant, sizes)
                try:
                    # No compile is charged to the budget, and no time may include one.
                    if not (variant.is_reference or key in compiled):
                        compiled.add(key)
                        runner.time(variant, sizes, leaves, 1)
                    self._report(trial, _make_run(trial, run, runner, variant, sizes, leaves))
                except Failure as failure:
                    trial.report_failure(str(failure))

    def _compare_on_job(self, trial: _native.Trial, runner: Runner, buffers: list[Any]) -> bool:
        """Returns whether the trial can go on.

        A job may be large, so it is downloaded only if its outputs do not plainly agree.
        """
        job = unpacked(self._form, self._sizes, buffers)
        made: list[Made] = []
        for run in trial.job_runs():
            if (variant := self._signature.variant(run.variant())) is None:
                return False
            try:
                with _background.sharing_the_gil():
                    made.append(_make_run(trial, run, runner, variant, self._sizes, job))
            except Failure as failure:
                if not variant.is_reference:
                    for earlier in made:
                        self._report(trial, earlier)
                    trial.report_failure(str(failure))
                return False

        if has_arguments := trial.needs_arguments():
            self._set_arguments(trial, buffers)
        if not made:
            return True
        started = time.perf_counter()
        distances = self._distances([outputs for _, outputs in made])
        trial.charge(time.perf_counter() - started)
        if not trial.report_distances([times[0] for times, _ in made], distances):
            if not has_arguments:
                self._set_arguments(trial, buffers)
            for each in made:
                self._report(trial, each)
        return True

    def _distances(self, runs: list[list[Array]]) -> list[float]:
        """Takes each run's outputs, the reference's first."""
        by_output = zip(self._signature.output_dtypes, *runs, strict=True)
        return [distance(self._device, dtype, first, rest) for dtype, first, *rest in by_output]

    def _set_arguments(self, trial: _native.Trial, buffers: list[Any]) -> None:
        kinds = zip(self._signature.names, self._form.leaves, buffers, strict=True)
        trial.set_arguments(
            [self._device.download(buffers[index]) for index, _ in self._form.tensors()],
            {name: value for name, kind, value in kinds if isinstance(kind, Variable)},
        )

    def _report(self, trial: _native.Trial, made: Made) -> None:
        times, outputs = made
        trial.report(times, [self._device.download(output) for output in outputs])

    def _generated(self, run: _native.TrialRun) -> tuple[tuple[int, ...], list[Any]]:
        signature, values = self._signature, run.values()
        sizes = tuple(values[name] for name in signature.size_names)
        if sizes != self._sizes:
            # The runtime keeps only the elements few. A gap matters for how it aligns the rows.
            sizes = tuple(
                (it - 1) % 16 + 1 if at in signature.gaps else it for at, it in enumerate(sizes)
            )
        leaves: list[Any] = []
        for name, leaf in zip(signature.names, self._form.leaves, strict=True):
            if isinstance(leaf, Constant):
                leaves.append(leaf.value)
            elif isinstance(leaf, Variable):
                leaves.append(leaf.kind(values[name]))
            else:
                host = np.empty(math.prod(leaf.stored_shape(sizes)) * leaf.dtype.itemsize, np.uint8)
                run.read(name, host)
                leaves.append(self._device.upload(host))
        return sizes, unpacked(self._form, sizes, leaves)


def _make_run(
    trial: _native.Trial,
    run: _native.TrialRun,
    runner: Runner,
    variant: Variant,
    sizes: tuple[int, ...],
    leaves: list[Any],
) -> Made:
    """The budget pays for the run, and for the work around it, which needs the GIL."""
    started = time.thread_time()
    if run.is_compared:
        seconds, outputs = runner.run(variant, sizes, leaves)
        times = [seconds]
    else:
        times, outputs = runner.time(variant, sizes, leaves, run.repeats), []
    trial.charge(time.thread_time() - started - sum(times))
    return times, outputs


def _next_run(trial: _native.Trial) -> _native.TrialRun | None:
    while not _background.is_stopping:
        try:
            return trial.next_run(POLL_SECONDS)
        except TimeoutError:
            pass
    return None
