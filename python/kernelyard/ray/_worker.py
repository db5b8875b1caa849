"""One actor: a runtime, and the profile file through which it hears and tells news."""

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
from ._card import reserved_card

Task = Callable[[Runtime, Any], Any]

# To hear news a runtime must be reopened, and then compiles its shaders again.
SECONDS_BETWEEN_NEWS = 10.0


@dataclass(frozen=True)
class Recipe:
    """How each worker opens its runtime."""

    config: StrPath | None
    settings: Settings
    setup: Callable[[Runtime], object] | None


@dataclass(frozen=True)
class Shared:
    """The pool's profile, which a worker fetches only if it has use for it."""

    profile: "ray.ObjectRef[Profile]"
    call: int
    """Which of the pool's calls this comes with."""


class Worker:
    def __init__(self, recipe: Recipe, name: str) -> None:
        self._recipe = recipe
        # The name passes to its successor, so a worker that dies leaves no folder behind.
        self._path = Path(tempfile.gettempdir(), f"kernelyard-{name}", "profile.json")
        self._runtime: Runtime | None = None
        self._heard: Shared | None = None
        self._heard_at = 0.0
        self._known: set[tuple[str, ...]] = set()
        self._told: tuple[int, int] | None = None

    def run(
        self, task: Task, batch: Any, shared: Shared, flush: bool
    ) -> tuple[Any, Profile | None]:
        """Gives the task's result, and the worker's profile if that has changed."""
        result = task(self._runtime_with(shared), batch)
        return result, self.flush() if flush else self._unshared()

    def flush(self) -> Profile | None:
        """Closes the runtime, since only then has it saved all that it knows."""
        if self._runtime is not None:
            self._runtime.close()
            self._runtime = None
        self._told = None  # A result that could not be sent took its news with it.
        return self._unshared()

    def close(self) -> Profile | None:
        learned = self.flush()
        shutil.rmtree(self._path.parent, ignore_errors=True)
        return learned

    def _runtime_with(self, shared: Shared) -> Runtime:
        if self._runtime is not None and not self._is_due(shared):
            return self._runtime
        profile = ray.get(shared.profile)
        self._heard, self._heard_at = shared, time.monotonic()
        if self._runtime is not None:
            own = self._runtime._handle.own_devices(profile._text)
            if not any(device in own for device, *_ in _lessons(profile) - self._known):
                return self._runtime
            self._runtime.close()
            self._runtime = None
        self._path.parent.mkdir(mode=0o700, exist_ok=True)
        profile.save(self._path)
        self._known |= _lessons(profile)
        self._runtime = self._open()
        return self._runtime

    def _is_due(self, shared: Shared) -> bool:
        if self._heard is None or shared.profile == self._heard.profile:
            return self._heard is None
        waited = time.monotonic() - self._heard_at
        return shared.call != self._heard.call or waited >= SECONDS_BETWEEN_NEWS

    def _open(self) -> Runtime:
        settings: Settings = {**self._recipe.settings}
        settings.update({"profile": self._path, "read_only_profile": False})
        if ray.get_gpu_ids():
            wanted = settings.get("devices") or ["cpu", "gpu"]
            settings["devices"] = [self._card() if name == "gpu" else name for name in wanted]
        runtime = Runtime(self._recipe.config, **settings)
        if self._recipe.setup is not None:
            self._recipe.setup(runtime)
        return runtime

    def _card(self) -> str:
        return reserved_card(str(ray.get_gpu_ids()[0]))

    def _unshared(self) -> Profile | None:
        if not self._path.exists():
            return None
        about = self._path.stat()
        if (version := (about.st_ino, about.st_mtime_ns)) == self._told:
            return None
        self._told, profile = version, Profile(self._path)
        self._known |= _lessons(profile)
        return profile


def _lessons(profile: Profile) -> set[tuple[str, ...]]:
    """What is worth a reopening, each after its device. New times for an old choice are not."""
    entries, quarantines = profile._summary()
    contested = (entry for entry in entries if entry["choice"] and len(entry["candidates"]) > 1)
    choices = {(entry["device"], entry["problem"], entry["choice"]) for entry in contested}
    return choices | {(barred["device"], barred["candidate"]) for barred in quarantines}
