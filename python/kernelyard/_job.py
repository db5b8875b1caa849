"""A submitted job."""

from . import _native
from ._selection import Selection, read_selection


class Job:
    """What `Runtime.submit` gives. It runs whether or not this is kept."""

    __slots__ = ("_handle",)

    def __init__(self, handle: _native.Job) -> None:
        self._handle = handle

    def wait(self, timeout: float | None = None) -> None:
        """Waits for its end, and raises its error. After a `TimeoutError`, the job goes on."""
        self._handle.wait(timeout)

    def selection(self) -> Selection:
        """Waits for its end, and says which kernel served it and why."""
        return read_selection(self._handle.selection())

    def cancel(self) -> bool:
        """Stops it, unless its device already has it. Returns whether it is stopped."""
        return self._handle.cancel()
