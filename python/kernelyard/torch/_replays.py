"""Replays a part's recording. On CUDA, a call that keeps coming is served by one launch.

A replay costs the host a few microseconds for each job, and the GPU waits meanwhile. A capture
costs nothing for each job, but always runs on the same memory, and teaches the runtime nothing. So
inputs and results are copied, and some calls are still replayed.
"""

import threading
import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .. import _native
from .._runtime import Runtime
from .._tensor import Tensor
from ._shapes import Sizes

# A call is captured once it has come this often. If it cannot be, it waits for so many more.
MIN_CALLS, CALLS_AFTER_REFUSAL = 8, 256

# Each has its own temporaries. One makes room for another after so many calls without a use.
MAX_CAPTURES, MAX_UNUSED_CALLS = 4, 256

# Beyond this many kinds of call, the counts start again.
MAX_COUNTED = 64

# A larger input is not copied, so a capture serves only while it is at the same address.
MAX_COPIED_BYTES = 16 << 20

# The share of the time that the host may spend on capturing. The same for the replays between
# launches, while a trial is waiting for one, and otherwise.
CAPTURE_SHARE, TRIAL_SHARE, REPLAY_SHARE = 0.05, 0.05, 0.01

# So that one slow replay does not put off audits for long.
MAX_COUNTED_SECONDS = 5e-3


@dataclass
class _Captured:
    capture: _native.Capture
    inputs: list[torch.Tensor | None]
    """Where each is copied to, if it is."""
    outputs: list[torch.Tensor]
    latest_call: int
    replayed_at: float
    replay_seconds: float = 0.0
    launches: int = 0
    """Since that replay."""

    def is_replay_due(self) -> bool:
        if not self.launches:
            return False
        seconds, waited = self.replay_seconds, time.monotonic() - self.replayed_at
        if seconds > TRIAL_SHARE * waited:
            return False
        return seconds <= REPLAY_SHARE * waited or self.capture.has_trial()


class Replays:
    def __init__(
        self,
        runtime: Runtime,
        device: torch.device,
        graph: _native.Graph,
        constants: Sequence[torch.Tensor],
        is_written: Sequence[bool],
        waits: bool,
    ) -> None:
        """`is_written` is for each input. If it `waits`, a call ends only with its jobs."""
        self.graph, self._constants = graph, constants
        self._handle, self._options = runtime._handle, runtime._options
        self._device, self._is_written, self._waits = device, is_written, waits
        self._counts: dict[Hashable, int] = {}
        self._captured: dict[Hashable, _Captured] = {}
        # Their latest launches may yet fail.
        self._retired: list[_native.Capture] = []
        self._calls, self._next_capture = 0, 0.0
        self._lock = threading.Lock()

    def replay(
        self, inputs: Sequence[torch.Tensor], scalars: Sequence[Any], weight: int
    ) -> list[torch.Tensor]:
        """It counts as `weight` calls. At 0, the runtime times no job and runs no trial in it."""
        given = [*inputs, *scalars]
        return self._lent(
            self.graph.replay(self._handle, given, self._options, weight, self._waits)
        )

    def serve(
        self, inputs: Sequence[torch.Tensor], scalars: Sequence[Any], weight: int, sizes: Sizes
    ) -> list[torch.Tensor]:
        """The same, for a call whose results go to the caller."""
        if self._device.type != "cuda" or not self._lock.acquire(blocking=False):
            return self.replay(inputs, scalars, weight)
        try:
            return self._serve(inputs, scalars, weight, sizes)
        finally:
            self._lock.release()

    def _serve(
        self, inputs: Sequence[torch.Tensor], scalars: Sequence[Any], weight: int, sizes: Sizes
    ) -> list[torch.Tensor]:
        self._calls += 1
        self._raise_failures()
        stays = [
            is_written or x.nbytes > MAX_COPIED_BYTES
            for x, is_written in zip(inputs, self._is_written, strict=True)
        ]
        stream = _native.current_stream(self._device.index or 0)
        staying = [x for x, it in zip(inputs, stays, strict=True) if it]
        key = sizes, stream, _native.addresses(staying), *map(torch.Tensor.stride, staying)
        found = self._captured.get(key)
        if found and not found.capture.is_current():
            self._retired.append(self._captured.pop(key).capture)
            found = None
        if found is None:
            if self._may_capture(key):
                return self._capture(key, inputs, stays, scalars)
            return self.replay(inputs, scalars, weight)

        # A replay takes the copies too, so that its audits are of the same problems.
        given, found.latest_call = _copied(inputs, found.inputs), self._calls
        if weight and found.is_replay_due():
            calls, found.launches, found.replayed_at = found.launches + 1, 0, time.monotonic()
            results = self.replay(given, scalars, weight * calls)
            found.replay_seconds = min(time.monotonic() - found.replayed_at, MAX_COUNTED_SECONDS)
            return results
        found.launches += 1
        found.capture.launch(stream)
        results = [it.clone() for it in found.outputs]
        if self._waits:
            torch.cuda.current_stream(self._device).synchronize()
            found.capture.raise_failure()
        return results

    def _raise_failures(self) -> None:
        for it in self._captured.values():
            it.capture.raise_failure()
        while self._retired and self._retired[0].is_idle():
            self._retired.pop(0).raise_failure()

    def _may_capture(self, key: Hashable) -> bool:
        if key not in self._counts and len(self._counts) >= MAX_COUNTED:
            self._counts.clear()
        count = self._counts[key] = self._counts.get(key, 0) + 1
        if count < MIN_CALLS or time.monotonic() < self._next_capture:
            return False
        for other, it in list(self._captured.items()):
            if self._calls - it.latest_call > MAX_UNUSED_CALLS:
                self._retired.append(self._captured.pop(other).capture)
        return len(self._captured) < MAX_CAPTURES

    def _capture(
        self,
        key: Hashable,
        inputs: Sequence[torch.Tensor],
        stays: Sequence[bool],
        scalars: Sequence[Any],
    ) -> list[torch.Tensor]:
        started = time.monotonic()
        # A later call outside that mode could not write its tensors.
        with torch.inference_mode(False):
            copies = [
                None if it else torch.empty(x.shape, dtype=x.dtype, device=x.device)
                for x, it in zip(inputs, stays, strict=True)
            ]
        made, capture = self.graph.capture(
            self._handle, [*_copied(inputs, copies), *scalars], self._options, self._waits
        )
        outputs = self._lent(made)
        self._next_capture = started + (time.monotonic() - started) / CAPTURE_SHARE
        if capture is None or not all(capture.writes(it.data_ptr()) for it in outputs):
            self._counts[key] = -CALLS_AFTER_REFUSAL
            return outputs
        # They were made on another stream, and may be freed while a launch still reads them.
        for constant in self._constants:
            constant.record_stream(torch.cuda.current_stream(self._device))
        self._captured[key] = _Captured(capture, copies, outputs, self._calls, started)
        return [it.clone() for it in outputs]

    def _lent(self, results: Sequence[_native.Tensor]) -> list[torch.Tensor]:
        return [torch.from_dlpack(Tensor(it, self._handle)) for it in results]


def _copied(
    inputs: Sequence[torch.Tensor], places: Sequence[torch.Tensor | None]
) -> list[torch.Tensor]:
    return [x if it is None else it.copy_(x) for x, it in zip(inputs, places, strict=True)]
