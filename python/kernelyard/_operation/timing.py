"""Times jobs and trials on the caller's thread, so that a GPU's times leave out the host's.

A timed run waits behind a delay, the gate, until all of it is enqueued. It is late if the gate has
opened before then, since its time may include a wait for the host.
"""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import cache
from typing import Any

from .. import _background, _native
from .._function import describe_failure
from .device import Array, Device, Mark
from .form import Call
from .registration import Failure, Registration, Runner, Variant

# The gate covers a launch or two, so that their host time is not counted.
GATE_SECONDS = 80e-6

# The host is up to this much slower while another thread takes turns with it.
SHARED_SLOWDOWN = 3

# On a GPU, a short kernel is timed this many times as often as the selector asks. Its times are
# noisy, and cost little beside the rest of a trial.
OVERSAMPLING = 3

# A buffer this many times a GPU's cache is written before each run. A trial's copies would
# otherwise be in the cache, where a job's data seldom is, and other variants are fastest then.
FLUSH_FACTOR = 3

# A late run is made up to this many times.
MAX_TRIES = 3

# A kernel that takes longer gets only the runs that the selector asks for.
MAX_REPEATED_SECONDS = 5e-3

# Once its runs have kept the caller for this long, a trial starts no more repeats.
MAX_HOST_SECONDS = 5e-3

# The repeats, the tries and the host's seconds for a whole model on a GPU. Its first run in a while
# finds the host's caches cold, and a win takes several samples in a row.
MODEL_TIMING = 4, 2, 15e-3

# A model that takes longer gets only the runs that the selector asks for.
MAX_MODEL_SECONDS = 50e-3

Sample = list[tuple[Mark, Mark]]
"""Each try of one repeat. The shortest counts."""


def gate_seconds() -> float:
    return GATE_SECONDS * (SHARED_SLOWDOWN if _background.is_sharing() else 1)


def attempt(device: Device, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    try:
        return call(*args, **kwargs)
    except device.out_of_memory:
        raise
    except (Exception, SystemExit) as error:
        raise Failure(describe_failure(error), is_broken_rule=False) from None


def timed_run(
    device: Device, function: Callable[..., Any], call: Call, flushed: Array | None = None
) -> tuple[Mark, Mark]:
    """Enqueues a call on copies. Before it, the buffer `flushed` pushes those out of the cache."""
    device.delay(gate_seconds())
    if flushed is not None:
        device.poison(flushed)
    start = device.mark()
    # It is freed only after the mark, as a job's is.
    _result = attempt(device, function, *call)
    return start, device.mark()


class JobTimer:
    """Times one problem's jobs. If one is late, the next is timed in its place."""

    def __init__(self, signature: Registration) -> None:
        self._device = signature.device
        self._was_late = False
        # A kernel that always keeps the host for long is always late, and that counts against it.
        self._usual_host_seconds = math.inf if signature.is_whole_model else gate_seconds()

    def run(self, launch: _native.Launch, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        device = self._device
        is_gated = self._was_late or device.is_idle()
        if is_gated:
            device.delay(gate_seconds())
        began, start = time.perf_counter(), device.mark()
        result = call(*args, **kwargs)
        end, host_seconds = device.mark(), time.perf_counter() - began

        usual = self._usual_host_seconds
        self._usual_host_seconds = min(2 * usual, 1.5 * host_seconds)
        self._was_late = device.is_late(start) and not (is_gated and host_seconds <= usual)
        if self._was_late:
            launch.report(None)
        else:
            device.report_time(launch, start, end)
        return result


def run_timing(
    trial: _native.Trial,
    signature: Registration,
    runner: Runner,
    variants: Sequence[Variant | None],
    first_seconds: float,
) -> None:
    """Makes a trial's runs in line with the caller's work, which would spoil them from beside it.

    `variants` has one for each run, or `None` if that must be left out. The last is the candidate,
    whose first run took `first_seconds`.
    """
    device, started = signature.device, time.perf_counter()
    repeats, tries, patience = trial.job_runs()[-1].repeats, 1, MAX_HOST_SECONDS
    if first_seconds * repeats > signature.max_trial:
        return _report(trial, len(variants), [first_seconds])
    if device.is_asynchronous and signature.is_whole_model and first_seconds <= MAX_MODEL_SECONDS:
        repeats, tries, patience = MODEL_TIMING
    elif device.is_asynchronous and first_seconds <= MAX_REPEATED_SECONDS:
        repeats, tries = repeats * OVERSAMPLING if repeats > 1 else 1, MAX_TRIES
    samples: list[list[Sample]] = [[] for _ in variants]
    try:
        with device.in_line(), device.in_mode(signature.mode):
            began = device.mark()
            # A run may leave its arguments invalid for the next, as by filling a cache.
            copied_call = runner.copied_call if signature.has_writes else cache(runner.copied_call)
            size = FLUSH_FACTOR * device.cache_bytes()
            flushed = device.buffer(size) if size else None
            deadline = time.perf_counter() + patience
            # They take turns, so that whatever disturbs one disturbs both.
            for _ in range(repeats):
                for variant, own in zip(variants, samples, strict=True):
                    if variant is not None:
                        own.append([timed_run(device, variant.call, copied_call(), flushed)])
                        while len(own[-1]) < tries and device.is_late(own[-1][-1][0]):
                            if signature.is_whole_model and time.perf_counter() > deadline:
                                break
                            own[-1].append(timed_run(device, variant.call, copied_call(), flushed))
                if time.perf_counter() > deadline:
                    break
    except BaseException as error:
        if isinstance(error, Failure) and variant is variants[-1]:
            return _report(trial, len(variants), str(error))
        trial.close()
        if isinstance(error, (Failure, *device.out_of_memory)):
            return None
        raise
    host_seconds, ended = time.perf_counter() - started, samples[-1][-1][-1][1]

    def report() -> None:
        with closing(trial), device.in_background():
            device.wait(ended)
            times = [
                [min(device.seconds(*it) for it in sample) for sample in own] for own in samples
            ]
            trial.charge(max(host_seconds, device.seconds(began, ended)) - sum(map(sum, times)))
            for own in times:
                trial.report(own, [])

    if device.is_asynchronous:
        _background.run(report)
    else:
        report()


def refuse_timing(trial: _native.Trial, why: str) -> None:
    """For a candidate whose first run has failed."""
    _report(trial, len(trial.job_runs()), why)


def _report(trial: _native.Trial, runs: int, outcome: list[float] | str) -> None:
    """Ends a trial with the candidate's times or its failure, and nothing for any other run."""
    with closing(trial):
        for _ in range(runs - 1):
            trial.report([], [])
        if isinstance(outcome, str):
            trial.report_failure(outcome)
        else:
            trial.report(outcome, [])
