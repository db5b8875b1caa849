"""One Ray actor: a runtime, and the profile file through which it shares what is learned."""

import shutil
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from .._profile import Profile
from .._runtime import Runtime
from .._settings import Settings, StrPath
from ._gpu import pci_address

Task = Callable[[Runtime, Any], Any]

# Seconds between checks of the pool's profile during one `map`. Loading that profile reopens the
# runtime, which then compiles its shaders again.
CHECK_INTERVAL = 10.0


@dataclass(frozen=True)
class WorkerConfig:
    """How each worker opens its runtime."""

    file: StrPath | None
    settings: Settings
    setup: Callable[[Runtime], object] | None


@dataclass(frozen=True)
class ProfileSnapshot:
    """The pool's profile, as a reference that a worker fetches only when it checks for changes."""

    profile: "ray.ObjectRef[Profile]"
    call: int
    """Numbers the pool's calls, so that a worker can tell when a new `map` starts."""


class Worker:
    def __init__(self, config: WorkerConfig, name: str) -> None:
        self._config = config
        # A replacement gets the same name, so it reuses and then removes a dead worker's folder.
        self._path = Path(tempfile.gettempdir(), f"kernelyard-{name}", "profile.json")
        self._runtime: Runtime | None = None
        self._last_checked: ProfileSnapshot | None = None
        self._checked_at = 0.0
        self._known_decisions: set[tuple[str, ...]] = set()
        self._sent_version: tuple[int, int] | None = None

    def run(
        self, task: Task, batch: Any, snapshot: ProfileSnapshot, flush: bool
    ) -> tuple[Any, Profile | None]:
        """Gives the task's result, and the worker's profile if that has changed."""
        result = task(self._up_to_date_runtime(snapshot), batch)
        return result, self.flush() if flush else self._profile_if_changed()

    def flush(self) -> Profile | None:
        """Closes the runtime, so that it saves all that it knows, and returns its profile."""
        if self._runtime is not None:
            self._runtime.close()
            self._runtime = None
        self._sent_version = None  # Send it again, in case an earlier reply never arrived.
        return self._profile_if_changed()

    def close(self) -> Profile | None:
        learned = self.flush()
        shutil.rmtree(self._path.parent, ignore_errors=True)
        return learned

    def _up_to_date_runtime(self, snapshot: ProfileSnapshot) -> Runtime:
        if self._runtime is not None and not self._should_check(snapshot):
            return self._runtime
        profile = ray.get(snapshot.profile)
        self._last_checked, self._checked_at = snapshot, time.monotonic()
        if self._runtime is not None:
            matching = self._runtime._handle.matching_devices(profile._text)
            if not any(
                device in matching for device, *_ in _decisions(profile) - self._known_decisions
            ):
                return self._runtime
            self._runtime.close()
            self._runtime = None
        self._path.parent.mkdir(mode=0o700, exist_ok=True)
        profile.save(self._path)
        self._known_decisions |= _decisions(profile)
        self._runtime = self._open()
        return self._runtime

    def _should_check(self, snapshot: ProfileSnapshot) -> bool:
        if self._last_checked is None:
            return True
        if snapshot.profile == self._last_checked.profile:
            return False
        waited = time.monotonic() - self._checked_at
        return snapshot.call != self._last_checked.call or waited >= CHECK_INTERVAL

    def _open(self) -> Runtime:
        settings: Settings = {**self._config.settings}
        settings.update({"profile": self._path, "read_only_profile": False})
        if ray.get_gpu_ids():
            wanted = settings.get("devices") or ["cpu", "gpu"]
            settings["devices"] = [
                self._reserved_gpu() if name == "gpu" else name for name in wanted
            ]
        runtime = Runtime(self._config.file, **settings)
        if self._config.setup is not None:
            self._config.setup(runtime)
        return runtime

    def _reserved_gpu(self) -> str:
        return pci_address(str(ray.get_gpu_ids()[0]))

    def _profile_if_changed(self) -> Profile | None:
        if not self._path.exists():
            return None
        stat = self._path.stat()
        if (version := (stat.st_ino, stat.st_mtime_ns)) == self._sent_version:
            return None
        self._sent_version, profile = version, Profile(self._path)
        self._known_decisions |= _decisions(profile)
        return profile


def _decisions(profile: Profile) -> set[tuple[str, ...]]:
    """The choices and quarantines in a profile, each as a tuple that starts with its device.

    A worker reopens its runtime only for a new one of these, and not for new times.
    """
    entries, quarantines = profile._summary()
    compared = (entry for entry in entries if entry["choice"] and len(entry["candidates"]) > 1)
    choices = {(entry["device"], entry["problem"], entry["choice"]) for entry in compared}
    return choices | {(each["device"], each["candidate"]) for each in quarantines}
