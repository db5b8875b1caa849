"""Keeping a number of workers alive, and giving each one task at a time.

Ray restarts nothing here, since it would wait for ever for a node or a GPU that is gone.
"""

import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import ray
from ray import exceptions

from .._native import DeviceError
from .._profile import Profile
from .._runtime import Runtime
from ._worker import Recipe, Shared, Task, Worker

Hardware = frozenset[tuple[str, str]]

# A batch that loses its worker this many times more is taken to be the cause.
RETRIES = 3

# The seconds that batches wait for a new worker, when there is no other.
PATIENCE = 60.0

_LOSSES = (
    exceptions.RayActorError,
    exceptions.NodeDiedError,
    exceptions.ObjectLostError,
    exceptions.OutOfMemoryError,
)


@dataclass(eq=False)
class Errand:
    """A task on one batch, and what has come of it."""

    task: Task
    batch: Any
    flush: bool = False
    is_running: bool = False
    is_done: bool = False
    losses: int = 0
    result: Any = None
    error: Exception | None = None


@dataclass(eq=False)
class _Member:
    actor: Any
    name: str
    errand: Errand | None = None
    hardware: Hardware | None = None
    """None until it has started."""
    since: float = field(default_factory=time.monotonic)


class Crew:
    def __init__(
        self,
        recipe: Recipe,
        needs_gpus: bool,
        shared: Callable[[], Shared],
        hear: Callable[[Profile], None],
    ) -> None:
        """A worker starts from what is `shared`, and what it learns goes to `hear`."""
        self._recipe, self._shared, self._hear = recipe, shared, hear
        self._needs_gpus = needs_gpus
        self._members: list[_Member] = []
        self._replies: dict[ray.ObjectRef[Any], _Member] = {}
        self._failure: Exception | None = None

    def __len__(self) -> int:
        return len(self._members)

    def kinds(self) -> set[Hardware]:
        return {each.hardware for each in self._members if each.hardware is not None}

    def grow(self, count: int) -> None:
        """Waits until they have all started."""
        shared = self._shared()
        new = [self._hire(uuid.uuid4().hex, shared) for _ in range(count)]
        try:
            ray.get([reply for reply, member in self._replies.items() if member in new])
        except BaseException:
            # One that is still waiting for a GPU would never answer.
            ray.wait([each.actor.close.remote() for each in new], num_returns=len(new), timeout=2)
            for each in new:
                self._dismiss(each)
            raise
        while any(each.hardware is None and each in self._members for each in new):
            self._wait(None)

    def is_free(self, kind: Hardware | None) -> bool:
        """Whether a worker of this kind, or with none of any, could start an errand now."""
        if any(each.hardware is None for each in self._members):
            self._wait(0)
        return any(each.errand is None for each in self._able(kind))

    def start(self, errand: Errand, kind: Hardware | None, shared: Shared) -> None:
        self._send(next(each for each in self._able(kind) if each.errand is None), errand, shared)

    def wait(self, kind: Hardware | None) -> None:
        """Waits for some news, and fails if no worker of this kind is there or on its way."""
        if self._able(kind):
            return self._wait(None)
        starts = [each.since for each in self._members if each.hardware is None]
        left = max(starts, default=-PATIENCE) + PATIENCE - time.monotonic()
        if left <= 0 or self._needs_gpus and not ray.cluster_resources().get("GPU"):
            cause = self._failure or "the cluster has no room for another"
            raise DeviceError(f"the pool has no worker left for this work: {cause}")
        self._wait(min(left, 1))

    def gather(self, method: str) -> None:
        """Waits for the errands under way, and has each worker send what it has learned."""
        while any(each.errand is not None for each in self._able(None)):
            self._wait(None)
        for reply in [getattr(each.actor, method).remote() for each in self._able(None)]:
            try:
                news = ray.get(reply)
            except exceptions.RayError:
                continue  # A worker that is lost is replaced at its next errand.
            if news is not None:
                self._hear(news)

    def dismiss(self) -> None:
        for member in list(self._members):
            self._dismiss(member)

    def _able(self, kind: Hardware | None) -> list[_Member]:
        started = (each for each in self._members if each.hardware is not None)
        return [each for each in started if kind in (None, each.hardware)]

    def _hire(self, name: str, shared: Shared, losses: int = 0) -> _Member:
        gpus = int(self._needs_gpus)
        actor = ray.remote(Worker).options(num_cpus=0, num_gpus=gpus, scheduling_strategy="SPREAD")
        member = _Member(actor.remote(self._recipe, name), name)
        self._members.append(member)
        self._send(member, Errand(_hardware, None, losses=losses), shared)
        return member

    def _dismiss(self, member: _Member) -> None:
        self._members.remove(member)
        self._replies = {reply: its for reply, its in self._replies.items() if its is not member}
        ray.kill(member.actor)

    def _send(self, member: _Member, errand: Errand, shared: Shared) -> None:
        reply = member.actor.run.remote(errand.task, errand.batch, shared, errand.flush)
        self._replies[reply], member.errand, errand.is_running = member, errand, True

    def _wait(self, seconds: float | None) -> None:
        for reply in ray.wait(list(self._replies), timeout=seconds)[0]:
            self._receive(reply)

    def _receive(self, reply: "ray.ObjectRef[Any]") -> None:
        """A result is fetched at once, so that it does not go with its node."""
        member = self._replies[reply]
        errand, news, is_lost = member.errand, None, False
        assert errand is not None
        try:
            (errand.result, news), errand.error = ray.get(reply), None
        except exceptions.RayError as error:
            errand.error = error
            is_lost = isinstance(error, _LOSSES) and not isinstance(error, exceptions.RayTaskError)
        del self._replies[reply]
        errand.losses += is_lost
        member.errand, errand.is_running = None, False
        errand.is_done = not is_lost or errand.losses > RETRIES
        if member.hardware is not None:
            if is_lost:
                self._dismiss(member)
                self._hire(member.name, shared := self._shared())
                # Others may have gone with it, and must not cost a batch its tries.
                for idle in [each for each in self._able(None) if each.errand is None]:
                    self._send(idle, Errand(_hardware, None), shared)
        elif errand.error is None:
            member.hardware = errand.result
        else:
            self._dismiss(member)
            self._failure = errand.error
            if not errand.is_done:
                self._hire(member.name, self._shared(), errand.losses)
        if news is not None:
            self._hear(news)


def _hardware(runtime: Runtime, _: None) -> Hardware:
    return frozenset((device["model"], device["driver"]) for device in runtime.devices)
