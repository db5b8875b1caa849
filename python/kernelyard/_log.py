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

pending_warnings: deque[str] = deque()
"""Quarantines that have been logged, but not yet raised as warnings."""


class QuarantineWarning(RuntimeWarning):
    """A kernel that has served jobs was found wrong. `Runtime.quarantines` lists those jobs."""


def start() -> None:
    """Starts the thread that forwards records, so that they show while the program is idle."""
    global _thread
    with _lock:
        if _thread is None:
            _thread = threading.Thread(target=_forward_records, name="kernelyard-log", daemon=True)
            _thread.start()


def stop() -> None:
    """Forwards the remaining records, at the interpreter's exit."""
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
                pending_warnings.append(text)
            _logger.log(level, "%s", text)


def warn() -> None:
    """Raises pending warnings on the caller's thread, where a filter can turn them into errors."""
    while pending_warnings:
        try:
            text = pending_warnings.popleft()
        except IndexError:  # Another thread was first.
            return
        warnings.warn(text, QuarantineWarning, stacklevel=3)


def _forward_records() -> None:
    while _native.wait_for_log():
        flush()


def _reset_after_fork() -> None:
    global _lock, _thread
    _lock, _thread = threading.RLock(), None
    pending_warnings.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
