"""Learns one call ahead of time, by making it again and again with no budget."""

import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from .. import _background, _native
from .._selection import Selection
from .form import Call
from .index import ProblemIndex
from .problem import Problem, ReferenceOnly

# How often it asks whether the search has ended.
PROGRESS_SECONDS = 0.02

# It gives up after this many with no progress, as when the reference fails on another thread.
MAX_IDLE_CHECKS = 250


def tune(
    function: Callable[..., Any], index: ProblemIndex, call: Call, deadline: float
) -> Selection:
    # In the caller's own mode too, since a capture cannot find out whether autograd is needed.
    index.find(*call)
    torch = sys.modules.get("torch")
    with nullcontext() if torch is None else torch.no_grad():
        problem = index.find(*call)
        if isinstance(problem, ReferenceOnly):
            return problem.explain()
        if problem.signature.device.is_capturing():
            raise _native.CallError("nothing can be tuned while a CUDA graph is captured")

        def make_call() -> None:
            args, kwargs = index.expendable(*call)
            function(*args, **kwargs)

        return tune_problem(problem, make_call, deadline)


def tune_problem(problem: Problem, make_call: Callable[[], object], deadline: float) -> Selection:
    problem.selector.set_tuning(True)
    try:
        return _search(problem, make_call, deadline)
    finally:
        problem.selector.set_tuning(False)


def _search(problem: Problem, make_call: Callable[[], object], deadline: float) -> Selection:
    device, selection, idle_checks = problem.signature.device, problem.explain(), 0
    while selection.searching and idle_checks < MAX_IDLE_CHECKS and time.monotonic() < deadline:
        pause, is_idle = min(deadline, time.monotonic() + PROGRESS_SECONDS), True
        while time.monotonic() < pause:
            make_call()
            device.wait(device.mark())
            is_idle = _background.wait(PROGRESS_SECONDS)
        earlier, selection = selection, problem.explain()
        has_moved = selection.alternatives != earlier.alternatives
        idle_checks = 0 if has_moved else idle_checks + is_idle
    return selection
