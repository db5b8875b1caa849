"""The runtime's log, passed on to `logging`, and its quarantines to `warnings`."""

import logging
import os
import threading
import warnings
from collections import deque

from . import _native

_logger = logging.getLogger("kernelyard")
_lock = threading.RLock()
_thread: threading.Thread | None = None

unwarned: deque[str] = deque()
"""Quarantines that are logged, and that no caller has been warned of."""


class QuarantineWarning(RuntimeWarning):
    """A kernel that has served jobs was found wrong. `Runtime.quarantines` lists those jobs."""


def start() -> None:
    """Has records passed on as they come, even while the program makes no calls."""
    global _thread
    with _lock:
        if _thread is None:
            _thread = threading.Thread(target=_follow, name="kernelyard-log", daemon=True)
            _thread.start()


def stop() -> None:
    """Passes on what is left, at the interpreter's exit."""
    _native.close_log()
    if _thread is not None:
        _thread.join()
    flush()
    warn()


def flush() -> None:
    """Logs every record that the runtime has made so far."""
    with _lock:
        for level, is_quarantine, text in _native.take_log():
            if is_quarantine:
                unwarned.append(text)
            _logger.log(level, "%s", text)


def warn() -> None:
    """Warns on the caller's own thread, where a filter can make an exception of it."""
    while unwarned:
        try:
            text = unwarned.popleft()
        except IndexError:  # Another thread was first.
            return
        warnings.warn(text, QuarantineWarning, stacklevel=3)


def _follow() -> None:
    while _native.wait_for_log():
        flush()


def _forget_parent() -> None:
    global _lock, _thread
    _lock, _thread = threading.RLock(), None
    unwarned.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
