"""On the CPU, calls and a trial's runs take turns.

Each thread that runs torch has a pool for all the cores, and two such pools at once make both
about ten times slower. Calls do not wait for each other, and nothing waits past `max_trial`.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from .._operation.registration import Registration

_changed = threading.Condition()

# The thread of each. A custom operator in either may call another compiled graph.
_calls: list[int] = []
_trials: list[int] = []


@contextmanager
def turn(operation: Registration, *, is_trial: bool) -> Iterator[None]:
    if operation.device.is_asynchronous:
        yield
        return
    thread, own = threading.get_ident(), _trials if is_trial else _calls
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
