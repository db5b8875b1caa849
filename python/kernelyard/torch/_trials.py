"""A graph as an operation of the runtime, and the runs of its trials."""

import math
import random
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import cycle, islice
from typing import Any

import torch

from .. import _native
from .._operation.device import Array, Unsupported
from .._operation.form import Call
from .._operation.registration import (
    MAX_ARGUMENTS,
    Failure,
    Inconclusive,
    Registration,
    Runner,
    Variant,
)
from .._operation.timing import attempt, timed_run
from .._operation.torch_device import TYPE_NAMES, device_at
from .._operation.trials import is_compiling
from ._inspection import Inspection
from ._practice import Practice
from ._program import Program, Weights, copied, memory_of
from ._shapes import Sizes
from ._turns import GivingWay, turn
from ._variation import Variation

OPERATION, REFERENCE, CANDIDATE = "torch_graph", "torch", "kernelyard"

# For a whole graph's outputs, by the narrowest floats in it. They have only to show that the steps
# are put together rightly, since each step is held to its own type's tolerance.
_RULES = {4: {"tolerance": 2e-3}, 2: {"tolerance": 0.25, "outliers": 0.02}}

# The share of a computed graph's integers that may differ, since near ties may fall either way.
MAX_FLIPPED = 0.02

# The elements of each weight that are watched for a change that its version does not count.
WATCHED = 8

# On a GPU, at most one call in so many is timed whole. Its kernels learn from the others.
CALLS_PER_TIMED = 8

Arguments = Sequence[Any]


class GraphOperation(Registration):
    """For the calls in which the same sizes are equal. Those count as one, as a cache's all do.

    The runtime sees no inputs, since it could not generate valid ones. It picks a round's sizes and
    judges the outputs, and `GraphRunner` makes the round's arguments from a real call's.
    """

    def __init__(
        self,
        program: Program,
        variation: Variation,
        reference: Callable[..., Any],
        outputs: Sequence[Any],
        pattern: tuple[int, ...],
    ) -> None:
        """`outputs` are torch's stand-ins. `pattern` has each symbol's place among the sizes."""
        device = device_at(program.target.device)
        mode, mode_text = device.mode()
        super().__init__(program.target.runtime._handle, device, mode)
        self.program, self.variation, self.pattern = program, variation, pattern
        self.size_names = [f"d{it}" for it in range(len(set(pattern)))]
        sizes = ", ".join(self.size_names)
        if len(pattern) > len(self.size_names):
            sizes += f" as {'.'.join(map(str, pattern))}"
        place = f"{program.target.device.type}{mode_text}"
        self.name = f"{OPERATION}({sizes}) on {place} #{program.version[:8]}"
        self.has_served, self.is_whole_model = False, True
        self.has_writes = bool(program.written)
        self.is_repeatable = not program.partition.updates
        self.reference = Variant(lambda _, args: reference(*args), [], True, True)
        self._candidate = Variant(partial(program.run, calls=0), [], variation.is_possible, False)
        self.practice, self._turns = Practice(self, program), cycle(range(CALLS_PER_TIMED))

        written = [program.inputs[at].meta["val"] for at in program.written]
        groups: dict[str, list[int]] = {}
        for at, it in enumerate([*outputs, *written]):
            if isinstance(it, torch.Tensor):
                if it.dtype not in TYPE_NAMES or it.device != program.target.device:
                    raise Unsupported(f"a result of {it.dtype} on {it.device} cannot be compared")
                groups.setdefault(f"{it.dtype}{it.shape}", []).append(at)
        self.groups = list(groups.values())
        """Outputs of one type and shape are compared as one, since an operation has few."""
        self.output_dtypes = [[*outputs, *written][it[0]].dtype for it in self.groups]
        if not 0 < len(groups) <= MAX_ARGUMENTS - len(self.size_names):
            raise Unsupported(f"it has no result, or over {MAX_ARGUMENTS} kinds of result and size")
        self._operation = {
            "args": [
                *(self._output(at, it) for at, it in enumerate(self.output_dtypes)),
                *({"name": it, "type": "i64", "role": "size"} for it in self.size_names),
            ],
            "require": [f"{it} > 0" for it in self.size_names],
        }
        version = {"external": program.version}
        self._kernels = [
            {"name": REFERENCE, **version, "reference": True, "any_shape": True},
            {"name": CANDIDATE, **version, "any_shape": variation.is_possible},
        ]
        self.register()

    def compile_key(self, variant: Variant, sizes: Sequence[int]) -> Hashable:
        """One recording takes every size, but a GPU's kernels follow magnitudes and alignments."""
        kinds = [(it.bit_length(), math.gcd(it, 8)) for it in sizes]
        return variant, *(kinds if self.device.is_asynchronous else ())

    def serving(self, variant: Variant, sizes: Sequence[int]) -> Callable[..., Any]:
        self.has_served = True
        self.practice.end()
        return self._serving(calls=1)

    def timed(self, call: Callable[..., Any]) -> Callable[..., Any] | None:
        if call is self.reference.call or not self.device.is_asynchronous:
            return call
        return None if next(self._turns) else self._serving(calls=0)

    def is_callers_fault(self, error: Exception) -> bool:
        """On a GPU a bad index may be an earlier call's, and in torch it would end the process."""
        is_untested = self.device.is_asynchronous or not self.is_repeatable
        return is_untested and isinstance(error, _native.BadIndexError)

    def puts_off_trial(self, args: Any) -> bool:
        """A first run may keep the device's actor for long, and the call would wait behind it."""
        return (self.device.is_asynchronous and is_compiling()) or self.practice.goes_on(*args)

    def giving_way(self) -> GivingWay:
        return GivingWay()

    def _serving(self, calls: int) -> Callable[..., Any]:
        return self.device.serving(partial(self.program.run, calls=calls, serves=True))

    def _bind(self, name: str, version: str, labels: dict[str, Any]) -> Variant | None:
        return self.reference if name == REFERENCE else self._candidate

    def _output(self, number: int, dtype: torch.dtype) -> dict[str, Any]:
        steps = self.program.partition.steps.values()
        widths = [it.type.dtype.itemsize for it in steps if it.type.dtype.is_floating_point]
        # On a GPU, torch may multiply f32 in TF32, which is as coarse as f16.
        has_tf32 = self.device.is_asynchronous and (
            torch.backends.cuda.matmul.fp32_precision == "tf32"
            or any("convolution" in str(it.target) for it in self.program.graph.nodes)
        )
        is_coarse = min(widths, default=4) == 2 or has_tf32
        rule = (
            _RULES[2 if is_coarse else 4] if dtype.is_floating_point else {"outliers": MAX_FLIPPED}
        )
        entry = {"name": f"result{number}", "access": "write", "type": TYPE_NAMES[dtype]}
        # Its shape only prices a trial.
        return {**entry, "shape": self.size_names[:2], "compare": rule}


class GraphRunner(Runner):
    """Its data is a list of calls' arguments, which are run in turn and compared as one.

    At the call's own sizes that is the call and a variation of it. So each audit has one too.
    """

    def __init__(self, operation: GraphOperation, sizes: Sizes, call: Call) -> None:
        self._operation, self._program, self._sizes = operation, operation.program, sizes
        self._device = operation.device
        self._weights: Weights = call[0][0]
        self._args: Arguments = call[0][1]
        self._seed = random.SystemRandom().getrandbits(32)
        self._data: dict[Sizes, list[Arguments]] = {}
        self._outputs: dict[Variant, list[Array]] = {}
        self._inspected: set[Sizes] = set()
        self._inspection: Inspection | None = None
        self._state: Any = None

    def copied_call(self) -> Call:
        return (self._weights, self._program.writable(self._args)), {}

    def keep(self) -> None:
        weights = dict(zip(self._program.weights, self._weights.tensors, strict=True))
        self._args = [
            weights[at] if at in weights else copied(it) if isinstance(it, torch.Tensor) else it
            for at, it in enumerate(self._args)
        ]

    def job(self) -> list[Arguments]:
        return self._at(self._sizes)

    def arguments(self) -> tuple[list[Any], dict[str, Any]]:
        return [], {}

    def generated(self, run: _native.TrialRun) -> tuple[Sizes, list[Arguments]]:
        values = run.values()
        sizes = tuple(values[name] for name in self._operation.size_names)
        return sizes, self._at(sizes)

    def time(
        self, variant: Variant, sizes: Sizes, data: list[Arguments], repeats: int
    ) -> list[float]:
        """It runs once, since no data makes a graph much slower."""
        call: Call = (self._weights, self._program.writable(_required(data)[0])), {}
        with turn(self._operation, is_trial=True):
            self._require_weights_in_place()
            start, end = timed_run(self._device, variant.call, call)
        self._device.wait(end)
        return [self._device.seconds(start, end)]

    def run(
        self, variant: Variant, sizes: Sizes, data: list[Arguments]
    ) -> tuple[float, list[Array]]:
        """Rounds at the call's own sizes all have the same data, so only the first is run."""
        if sizes == self._sizes and variant in self._outputs:
            return 0.0, self._outputs[variant]
        device, groups, results = self._device, self._operation.groups, []
        with turn(self._operation, is_trial=True):
            start = device.mark()
            for args in map(self._program.writable, _required(data)):
                self._require_weights_in_place()
                outputs = attempt(device, variant.call, (self._weights, args), {})
                results.append([*outputs, *(args[at] for at in self._program.written)])
            end = device.mark()
        buffers = [
            torch.cat([device.packed(each[at]) for each in results for at in group])
            for group in groups
        ]
        device.wait(device.mark())
        self._require_same_weights()
        if sizes == self._sizes:
            self._outputs[variant] = buffers
        return device.seconds(start, end), buffers

    def is_inspection_charged(self) -> bool:
        """A GPU's proof is made once, as a compile is. Its debt would delay the takeover."""
        return self._operation.has_served or not self._device.is_asynchronous

    def inspect(self, sizes: Sizes, data: list[Arguments]) -> None:
        if sizes in self._inspected:
            return
        self._inspected.add(sizes)
        self._inspection = self._inspection or Inspection(self._program, self._seed)
        try:
            for args in data:
                with turn(self._operation, is_trial=True):
                    self._inspection.compare(args, is_thorough=args is self._args)
        except Failure as failure:
            self._require_same_weights()
            self._program.faults.append(str(failure))
            raise

    def _at(self, sizes: Sizes) -> list[Arguments]:
        """It is empty if no valid arguments are found."""
        if self._state is None:
            self._state = self._weights_state()
        if sizes not in self._data:
            variation, pattern = self._operation.variation, self._operation.pattern
            wanted, own = (tuple(each[at] for at in pattern) for each in (sizes, self._sizes))
            is_own = sizes == self._sizes
            near = [own] if is_own else variation.sizes_near(wanted, own)
            found = (variation.vary(self._args, it, self._seed + sum(sizes)) for it in near)
            with GivingWay():
                varied: list[Arguments] = list(islice(filter(None, found), 1))
            self._data[sizes] = [self._args, *varied] if is_own else varied
        return self._data[sizes]

    def _weights_state(self) -> tuple[list[int], bytes]:
        tensors = self._weights.tensors
        versions = [it._version for it in tensors if not it.is_inference()]
        memories = [memory_of(it) for it in tensors if it.device == self._program.target.device]
        samples = [self._device.packed(it[:: len(it) // WATCHED + 1]) for it in memories]
        return versions, self._device.download(torch.cat(samples)).tobytes() if samples else b""

    def _require_weights_in_place(self) -> None:
        """torch may have moved one since the call, and recordings would read its old memory."""
        if _native.addresses(self._weights.tensors) != self._weights.addresses:
            self._weights.has_moved = True
            raise Inconclusive

    def _require_same_weights(self) -> None:
        """They are not copied, so the program may change them between two runs."""
        if self._weights_state() != self._state:
            raise Inconclusive


def _required(data: list[Arguments]) -> list[Arguments]:
    if not data:
        raise Failure("the graph takes no such sizes", is_broken_rule=False)
    return data
