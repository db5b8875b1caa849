"""Runs variants on copies of their arguments, in ways that no known cheat survives."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import _native
from .device import Array
from .form import Call, Constant, Form, Output, Result, Variable, leaves_of, overlap, result_of
from .registration import Failure, Runner, Variant
from .signature import Signature
from .timing import attempt, timed_run

# Before and after each copy. A kernel that overruns its tensor a little then reads poison, and
# writes nothing that matters.
GUARD_BYTES = 512

# How long a device is held back while a compared run is enqueued.
RACE_SECONDS = 1e-3

# Freed memory is poisoned in up to this many blocks for each result, and this many bytes in all.
SCRUBBED_BLOCKS = 8
SCRUBBED_BYTES = 32 << 20

# A variant's results before its latest are held up to this many bytes.
HELD_BYTES = 32 << 20


class Copies:
    """Memory for a call's tensors, with their layouts at some sizes."""

    def __init__(self, form: Form, sizes: Sequence[int]) -> None:
        self._form = form
        self.sizes = sizes
        self.buffers: dict[int, Array] = {}
        self.tensors: dict[int, Array] = {}
        for index, layout in form.tensors():
            shape, strides = layout.shape(sizes), layout.strides(sizes)
            start = GUARD_BYTES + layout.misalignment
            size = start + layout.byte_length(sizes) + GUARD_BYTES
            self.buffers[index] = buffer = form.device.buffer(size + -size % 16)
            self.tensors[index] = form.device.view(buffer, layout.dtype, shape, strides, start)

    def fill(self, leaves: Sequence[Any]) -> list[Any]:
        """Copies the tensors among some leaves, and returns the leaves with the copies instead."""
        for index, layout in self._form.tensors():
            layout.stored(self.tensors[index])[...] = layout.stored(leaves[index])
        return [self.tensors.get(index, leaf) for index, leaf in enumerate(leaves)]


def unpacked(form: Form, sizes: Sequence[int], leaves: Sequence[Any]) -> list[Any]:
    """Leaves whose tensors were buffers of their stored elements, in row-major order."""
    unpacked = list(leaves)
    for index, layout in form.tensors():
        shape = layout.stored_shape(sizes)
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        unpacked[index] = form.device.view(leaves[index], layout.dtype, shape, strides, 0)
    return unpacked


class FunctionRunner(Runner):
    """Its data is a call's leaves."""

    def __init__(self, signature: Signature, sizes: tuple[int, ...], call: Call) -> None:
        self._sizes = sizes
        self._leaves = leaves_of(*call)
        self._signature = signature
        self._form = signature.form
        self._device = signature.form.device
        self._copies: Copies | None = None
        self._expected: dict[tuple[int, ...], Result] = {}
        # Each variant's latest results. While they live, no other result can have their memory.
        self._held: dict[Variant, list[Array]] = {}
        self._distinct_results = 0

    def copied_call(self) -> Call:
        return self._form.call(Copies(self._form, self._sizes).fill(self._leaves))

    def keep(self) -> None:
        for index, layout in self._form.tensors():
            self._leaves[index] = self._device.packed(layout.stored(self._leaves[index]))

    def job(self) -> list[Any]:
        return unpacked(self._form, self._sizes, self._leaves)

    def arguments(self) -> tuple[list[Any], dict[str, Any]]:
        kinds = zip(self._signature.names, self._form.leaves, self._leaves, strict=True)
        return (
            [self._device.download(self._leaves[index]) for index, _ in self._form.tensors()],
            {name: value for name, kind, value in kinds if isinstance(kind, Variable)},
        )

    def generated(self, run: _native.TrialRun) -> tuple[tuple[int, ...], list[Any]]:
        signature, values = self._signature, run.values()
        sizes = tuple(values[name] for name in signature.size_names)
        if sizes != self._sizes:
            # The runtime keeps only the elements few. A gap matters for how it aligns the rows.
            sizes = tuple(
                (it - 1) % 16 + 1 if at in signature.gaps else it for at, it in enumerate(sizes)
            )
        leaves: list[Any] = []
        for name, leaf in zip(signature.names, self._form.leaves, strict=True):
            if isinstance(leaf, Constant):
                leaves.append(leaf.value)
            elif isinstance(leaf, Variable):
                leaves.append(leaf.kind(values[name]))
            else:
                host = np.empty(math.prod(leaf.stored_shape(sizes)) * leaf.dtype.itemsize, np.uint8)
                run.read(name, host)
                leaves.append(self._device.upload(host))
        return sizes, unpacked(self._form, sizes, leaves)

    def time(
        self, variant: Variant, sizes: tuple[int, ...], leaves: Sequence[Any], repeats: int
    ) -> list[float]:
        call = self._form.call(self._copies_at(sizes).fill(leaves))
        marks = [timed_run(self._device, variant.call, call) for _ in range(repeats)]
        self._device.wait(marks[-1][1])
        return [self._device.seconds(*pair) for pair in marks]

    def run(
        self, variant: Variant, sizes: tuple[int, ...], leaves: Sequence[Any]
    ) -> tuple[float, list[Array]]:
        """Returns the time, and a buffer for each tensor that it wrote or made."""
        device, copies = self._device, self._copies_at(sizes)
        for buffer in copies.buffers.values():
            device.poison(buffer)
        own = copies.fill(leaves)
        before = {index: device.packed(buffer) for index, buffer in copies.buffers.items()}
        args, kwargs = self._form.call(own)
        if not variant.is_reference:
            self._scrub(sizes)
            if device.is_asynchronous:
                self._fill_late(copies, before)
        start = device.mark()
        value = attempt(device, variant.call, args, kwargs)
        end = device.mark()
        result, outputs = result_of(value, own)
        self._check_result(variant, sizes, result)
        # These copies race with any work that is left on another stream.
        written = [own[index] for index in self._signature.written]
        buffers = [device.packed(array) for array in (*written, *outputs)]

        read = [index for index in before if index not in self._signature.written]
        changes = [(copies.buffers[index] != before[index]).any() for index in read]
        device.wait(device.mark())
        for index, has_changed in zip(read, changes, strict=True):
            if has_changed:
                who = "the reference" if variant.is_reference else "it"
                raise Failure(f"{who} changes `{self._form.owners[index]}`, which `writes` lacks")
        self._check_memory(variant, outputs, copies)
        return device.seconds(start, end), buffers

    def _copies_at(self, sizes: tuple[int, ...]) -> Copies:
        """They are reused, so that a candidate fails if it keeps results by its inputs' ids."""
        if self._copies is None or self._copies.sizes != sizes:
            self._copies = None
            self._held.clear()
            self._copies = Copies(self._form, sizes)
        return self._copies

    def _fill_late(self, copies: Copies, contents: dict[int, Array]) -> None:
        """Leaves the inputs poisoned until after a delay. A stream that does not wait sees it."""
        for buffer in copies.buffers.values():
            self._device.poison(buffer)
        self._device.delay(RACE_SECONDS)
        for index, buffer in copies.buffers.items():
            buffer[...] = contents[index]

    def _scrub(self, sizes: tuple[int, ...]) -> None:
        """Poisons the memory that the next results will get, which may hold the reference's."""
        expected, blocks = self._expected.get(sizes), []
        for output in expected.leaves if expected else ():
            if isinstance(output, Output) and (
                size := math.prod(output.shape) * output.dtype.itemsize
            ):
                for _ in range(max(1, min(SCRUBBED_BLOCKS, SCRUBBED_BYTES // size))):
                    blocks.append(self._device.buffer(size + size % 2))
                    self._device.poison(blocks[-1])

    def _check_result(self, variant: Variant, sizes: tuple[int, ...], result: Result) -> None:
        expected = None if variant.is_reference else self._expected.get(sizes)
        if expected is not None and result != expected:
            raise Failure(f"it returns {result}, and the reference {expected}")
        if _without_shapes(result) != _without_shapes(self._signature.result):
            raise Failure(f"it returns {result}, unlike the reference at another shape")
        if variant.is_reference:
            self._expected[sizes] = result

    def _check_memory(self, variant: Variant, outputs: list[Array], copies: Copies) -> None:
        spans = [self._device.span(output) for output in outputs]
        others = {
            "an argument": copies.buffers.values(),
            "an earlier result": self._held.get(variant, []),
        }
        for what, arrays in others.items():
            shares = any(overlap(self._device.span(it), span) for it in arrays for span in spans)
            if shares and not variant.is_reference:
                raise Failure(f"its result shares memory with {what}")
        starts = {span.start or -at for at, span in enumerate(spans)}
        if variant.is_reference:
            self._distinct_results = len(starts)
        elif len(starts) < self._distinct_results:
            raise Failure("two of its results are the same memory")
        # A candidate may take turns with several buffers of its own.
        kept = len(outputs) * (HELD_BYTES // max(1, sum(map(len, spans))))
        self._held[variant] = outputs + self._held.get(variant, [])[:kept]


def _without_shapes(result: Result) -> Result:
    leaves = (it._replace(shape=()) if isinstance(it, Output) else it for it in result.leaves)
    return Result(result.nesting, tuple(leaves))
