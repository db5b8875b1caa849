"""Makes a variant's first run, and the runs of proofs and audits, in the background."""

import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from .. import _background, _native
from .device import Array
from .distance import distance
from .registration import Failure, Inconclusive, Registration, Runner, Variant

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


def is_compiling() -> bool:
    return _compiling.locked()


def await_compile(seconds: float) -> None:
    """Waits for any first run that is under way, but no longer than this."""
    if _compiling.acquire(timeout=max(seconds, 0)):
        _compiling.release()


class Trials:
    """The work that one call's arguments are copied for. It begins on the caller's thread."""

    def __init__(self, signature: Registration, sizes: tuple[int, ...], runner: Runner) -> None:
        self._signature = signature
        self._device = signature.device
        self._sizes = sizes
        self._runner = runner

    def start_first_run(self, variant: Variant, runs: dict[Hashable, FirstRun]) -> None:
        """Has the variant run in the background, unless another is being compiled."""
        if len(runs) >= MAX_FIRST_RUNS:
            runs.clear()
        first = runs.setdefault(self._signature.compile_key(variant, self._sizes), FirstRun())
        if time.monotonic() < first.retry_at or not _compiling.acquire(blocking=False):
            return

        def end() -> None:
            first.retry_at = time.monotonic() + RETRY_SECONDS
            _compiling.release()

        self._in_background(lambda: self._first_run(variant, first), end)

    def start_comparison(self, trial: _native.Trial) -> None:
        self._in_background(lambda: self._compare(trial), trial.close)

    def _in_background(self, work: Callable[[], None], end: Callable[[], None]) -> None:
        """Copies the call's tensors now, for work that comes later. `end` is called in any case."""
        device = self._device

        def task() -> None:
            try:
                with device.in_background(), device.in_mode(self._signature.mode):
                    device.wait(copied)
                    work()
            except Inconclusive:
                pass
            except device.out_of_memory:
                pass
            finally:
                end()

        try:
            self._runner.keep()
            copied = device.mark()
            _background.run(task)
        except BaseException as error:
            end()
            if not isinstance(error, device.out_of_memory):
                raise

    def _first_run(self, variant: Variant, first: FirstRun) -> None:
        signature, runner, data = self._signature, self._runner, self._runner.job()
        with _background.sharing_the_gil():
            try:
                expected = runner.run(signature.reference, self._sizes, data)[1]
            except Failure as failure:
                # If it raised, the fault lies with this call's arguments.
                if failure.is_broken_rule:
                    first.failure = str(failure)
                return
            try:
                outputs = runner.run(variant, self._sizes, data)[1]
                # A library may compile or load code to compare, and no proof should pay for that.
                if not signature.has_compared:
                    for output in outputs:
                        output[...] = 0
                    with signature.giving_way():
                        self._distances([expected, outputs])
                    signature.has_compared = True
                first.seconds = runner.time(variant, self._sizes, data, 1)[0]
            except Failure as failure:
                first.failure = str(failure)

    def _compare(self, trial: _native.Trial) -> None:
        """Makes every run of a proof or an audit."""
        runner, compiled = self._runner, set()
        if not self._compare_on_job(trial):
            return
        while (run := _next_run(trial)) and (variant := self._signature.variant(run.variant())):
            with _background.sharing_the_gil():
                sizes, data = runner.generated(run)
                key = self._signature.compile_key(variant, sizes)
                try:
                    # No compile is charged to the budget, and no time may include one.
                    if not (variant.is_reference or key in compiled):
                        compiled.add(key)
                        runner.time(variant, sizes, data, 1)
                    self._report(trial, _make_run(trial, run, runner, variant, sizes, data))
                except Failure as failure:
                    trial.report_failure(str(failure))

    def _compare_on_job(self, trial: _native.Trial) -> bool:
        """Returns whether the trial can go on.

        A job may be large, so it is downloaded only if its outputs do not plainly agree.
        """
        runner, job = self._runner, self._runner.job()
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
            trial.set_arguments(*runner.arguments())
        if not made:
            return True
        started = time.perf_counter()
        distances = self._distances([outputs for _, outputs in made])
        trial.charge(time.perf_counter() - started)
        if not trial.report_distances([times[0] for times, _ in made], distances):
            if not has_arguments:
                trial.set_arguments(*runner.arguments())
            for each in made:
                self._report(trial, each)
        return True

    def _distances(self, runs: list[list[Array]]) -> list[float]:
        """Takes each run's outputs, the reference's first."""
        by_output = zip(self._signature.output_dtypes, *runs, strict=True)
        return [distance(self._device, dtype, first, rest) for dtype, first, *rest in by_output]

    def _report(self, trial: _native.Trial, made: Made) -> None:
        times, outputs = made
        trial.report(times, [self._device.download(output) for output in outputs])


def _make_run(
    trial: _native.Trial,
    run: _native.TrialRun,
    runner: Runner,
    variant: Variant,
    sizes: tuple[int, ...],
    data: Any,
) -> Made:
    """The budget pays for the run, and for the work around it, which needs the GIL."""
    started = time.thread_time()
    if run.is_compared:
        seconds, outputs = runner.run(variant, sizes, data)
        times = [seconds]
    else:
        times, outputs = runner.time(variant, sizes, data, run.repeats), []
    trial.charge(time.thread_time() - started - sum(times))
    if run.is_compared and not variant.is_reference:
        started = time.perf_counter()
        try:
            runner.inspect(sizes, data)
        finally:
            if runner.is_inspection_charged():
                trial.charge(time.perf_counter() - started)
    return times, outputs


def _next_run(trial: _native.Trial) -> _native.TrialRun | None:
    while not _background.is_stopping:
        try:
            return trial.next_run(POLL_SECONDS)
        except TimeoutError:
            pass
    return None
