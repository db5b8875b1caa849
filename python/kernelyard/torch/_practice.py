"""Runs the candidate on copies until it is faster than torch, so that its kernels can learn.

Its kernels are tuned and fused only while it runs, and it serves only once it is faster. So a
candidate that starts behind would otherwise stay there.
"""

import threading
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from .._operation.device import Mark
from .._operation.registration import Failure, Registration
from .._operation.timing import timed_run
from ._program import Program, Weights

# On the CPU the references are vector kernels, which start near their best.
PRACTICE_DEVICES = {"cuda"}

# Then it is timed as it is. `tuning` would give up after somewhat more.
MAX_ROUNDS = 200

# One round in so many compares the two, each by the best of a few runs.
ROUNDS_PER_COMPARISON, COMPARED_RUNS = 20, 3

# Once they have kept the caller for this long, no more of those runs start.
MAX_COMPARISON_SECONDS = 15e-3

# Practice ends once the candidate takes this share of torch's time, which wins beyond doubt.
GOAL = 0.85

Interval = tuple[Mark, Mark]


class Practice:
    """Its rounds come with calls, in line with the caller's work, and take the budget's share."""

    def __init__(self, operation: Registration, program: Program) -> None:
        self.is_hurried = False
        """Whether there is no budget."""
        self._operation, self._program, self._device = operation, program, operation.device
        self._failures: tuple[type[BaseException], ...] = Failure, *self._device.out_of_memory
        self._budget = operation.runtime.budget()
        self._rounds_left = MAX_ROUNDS if program.target.device.type in PRACTICE_DEVICES else 0
        self._next_round = 0.0
        # The latest round on the host and on the device, until its times have been read.
        self._latest: tuple[float, float, Interval] | None = None
        self._compared: list[list[Interval]] = []
        self._lock = threading.Lock()

    def end(self) -> None:
        self._rounds_left = 0

    def goes_on(self, weights: Weights, args: Sequence[Any]) -> bool:
        """Makes a round if one is due. It never waits for the device."""
        if self._rounds_left > 0 and self._lock.acquire(blocking=False):
            try:
                if self._has_read_latest() and self._is_due():
                    self._make_round(weights, args)
            # A trial will report it.
            except self._failures:
                self.end()
            finally:
                self._lock.release()
        return self._rounds_left > 0

    def _is_due(self) -> bool:
        return self._rounds_left > 0 and (self.is_hurried or time.monotonic() >= self._next_round)

    def _has_read_latest(self) -> bool:
        device = self._device
        if self._latest is None:
            return True
        started, ended, interval = self._latest
        if not device.has_passed(interval[1]):
            return False
        seconds, self._latest = max(ended - started, device.seconds(*interval)), None
        self._next_round = started + seconds / self._budget if self._budget else float("inf")
        if self._compared:
            theirs, ours = (min(device.seconds(*it) for it in runs) for runs in self._compared)
            if ours <= GOAL * theirs:
                self.end()
        return True

    def _make_round(self, weights: Weights, args: Sequence[Any]) -> None:
        device, program, started = self._device, self._program, time.monotonic()

        def run(call: Any) -> Interval:
            return timed_run(device, call, ((weights, program.writable(args)), {}))

        with device.in_line(), device.in_mode(self._operation.mode):
            began, self._compared = device.mark(), []
            if self._rounds_left % ROUNDS_PER_COMPARISON == 0:
                both = self._operation.reference.call, partial(program.run, calls=0)
                self._compared = [[], []]
                for _ in range(COMPARED_RUNS):
                    for runs, call in zip(self._compared, both, strict=True):
                        runs.append(run(call))
                    if time.monotonic() > started + MAX_COMPARISON_SECONDS:
                        break
            else:
                # It stands for the calls that paid for it, so its kernels earn as if they served.
                run(partial(program.run, calls=round(1 / max(self._budget, 0.01))))
            self._latest = started, time.monotonic(), (began, device.mark())
        self._rounds_left -= 1
