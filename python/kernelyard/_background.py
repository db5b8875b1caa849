"""The threads on which an operation's candidates are compiled and proven."""

import logging
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# A thread that wants the GIL back waits for this long, which by default is 5 ms. A caller gives the
# GIL up at each of torch's operations, so beside a compile it would wait that long for each.
SWITCH_INTERVAL = 200e-6

# How long the interpreter's exit waits for a candidate that does not return.
JOIN_SECONDS = 30

_changed = threading.Condition()
_tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
_threads: list[threading.Thread] = []
_unfinished = 0
_sharing = 0
_usual_interval = 0.0

is_stopping = False


def run(task: Callable[[], None]) -> None:
    """Starts a task at once, on a thread that has no other."""
    global _unfinished
    with _changed:
        _unfinished += 1
        if _unfinished > len(_threads):
            _threads.append(threading.Thread(target=_work, name="kernelyard-trial", daemon=True))
            _threads[-1].start()
    _tasks.put(task)


def wait(seconds: float) -> bool:
    """Waits until every task has ended, but no longer than this. Returns whether they have."""
    with _changed:
        return _changed.wait_for(lambda: _unfinished == 0, seconds)


@contextmanager
def sharing_the_gil() -> Iterator[None]:
    """Makes threads take short turns, while a task runs a kernel."""
    global _sharing, _usual_interval
    with _changed:
        if _sharing == 0:
            _usual_interval = sys.getswitchinterval()
            sys.setswitchinterval(min(_usual_interval, SWITCH_INTERVAL))
        _sharing += 1
    try:
        yield
    finally:
        with _changed:
            _sharing -= 1
            if _sharing == 0:
                # Python keeps whole microseconds, and rounds down.
                sys.setswitchinterval(_usual_interval + 0.5e-6)


def is_sharing() -> bool:
    """Whether a task is running a kernel, and so takes turns with the other threads."""
    return _sharing > 0


def stop() -> None:
    """Ends the threads at exit, since Python aborts if it must kill one inside a library's code."""
    global is_stopping
    is_stopping, deadline = True, time.monotonic() + JOIN_SECONDS
    for _ in _threads:
        _tasks.put(None)
    for thread in _threads:
        thread.join(max(0, deadline - time.monotonic()))


def _work() -> None:
    global _unfinished
    while task := _tasks.get():
        try:
            task()
        except Exception:
            logging.getLogger("kernelyard").exception("a trial could not be run")
        # Its copies of the caller's tensors must not wait for the next task.
        del task
        with _changed:
            _unfinished -= 1
            _changed.notify_all()
