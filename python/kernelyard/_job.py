"""A submitted job."""

from . import _log, _native
from ._selection import Selection, read_selection


class Job:
    """A submitted job. Dropping this handle does not cancel it."""

    __slots__ = ("_handle",)

    def __init__(self, handle: _native.Job) -> None:
        self._handle = handle

    @property
    def id(self) -> int:
        """Its number. A runtime counts its jobs from 1, and a `Quarantine` lists them."""
        return self._handle.id()

    def wait(self, timeout: float | None = None) -> None:
        """Waits for its end, and raises its error. After a `TimeoutError`, the job goes on."""
        self._handle.wait(timeout)
        _log.warn()

    def is_suspect(self) -> bool:
        """Waits for its end, and says whether its kernel has since been found wrong, on any job."""
        return self._handle.is_suspect()

    def selection(self) -> Selection:
        """Waits for its end, and says which kernel served it and why."""
        return read_selection(self._handle.selection())

    def cancel(self) -> bool:
        """Stops it, unless its device already has it. Returns whether it is stopped."""
        return self._handle.cancel()
