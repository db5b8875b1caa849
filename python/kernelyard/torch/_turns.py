"""Keeps trials out of the way of calls.

On the CPU they take turns. Each thread that runs torch has a pool for all the cores, and two such
pools at once make both about ten times slower. Calls do not wait for each other, and nothing waits
past `max_trial`.

On a GPU only the GIL is shared. An eager call must win it back after each of its operations, so
beside Python's code it is ten times slower too. There a trial pauses once a call has taken long.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.overrides import TorchFunctionMode

from .._operation.registration import Registration

# A trial pauses while a call is between these ages. An older call may be waiting for the trial.
SHARED_SECONDS, MAX_PAUSED_SECONDS = 10e-3, 0.2

_changed = threading.Condition()

# The thread of each. A custom operator in either may call another compiled graph.
_calls: list[int] = []
_trials: list[int] = []

# When each thread began its call on a GPU.
_gpu_calls: dict[int, float] = {}


@contextmanager
def turn(operation: Registration, *, is_trial: bool) -> Iterator[None]:
    thread = threading.get_ident()
    if operation.device.is_asynchronous and is_trial:
        yield
        return
    if operation.device.is_asynchronous:
        _gpu_calls[thread] = time.monotonic()
        try:
            yield
        finally:
            _gpu_calls.pop(thread, None)
        return
    own = _trials if is_trial else _calls
    patience = min(operation.max_trial, threading.TIMEOUT_MAX)
    with _changed:
        if not is_trial and thread not in _calls + _trials:
            _changed.wait_for(lambda: not _trials, patience)
        own.append(thread)
        # A trial is listed while it waits, or a stream of calls would never let it in.
        if is_trial:
            _changed.wait_for(lambda: not _calls, patience)
    try:
        yield
    finally:
        with _changed:
            own.remove(thread)
            _changed.notify_all()


def give_way() -> None:
    """Comes between the steps of any work that may be in the background."""
    if not _gpu_calls or threading.get_ident() in _gpu_calls:
        return
    for thread, began in list(_gpu_calls.items()):
        while _gpu_calls.get(thread) == began:
            if not SHARED_SECONDS < time.monotonic() - began < MAX_PAUSED_SECONDS:
                break
            # A lock for it would cost every call more than this costs a slow one.
            time.sleep(SHARED_SECONDS / 10)


class GivingWay(TorchFunctionMode):  # type: ignore[misc, unused-ignore]
    """Gives way before each of torch's operations, whose first run may hold the driver."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        give_way()
        return function(*args, **(kwargs or {}))
