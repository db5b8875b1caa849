"""Measures tuned built-in operations beside torch on CUDA. docs/performance.md has the method.

    python3 benches/library.py large
    python3 benches/library.py matmul deepbench-gemm.csv --every 8 --type bf16 --device-clock
    python3 benches/library.py matmul deepbench-gemm.csv --untuned --device-clock
    python3 benches/library.py llm --type bf16 --device-clock
    python3 benches/library.py attention --type bf16 --device-clock
    python3 benches/library.py tensor-cores --type bf16 --device-clock
    python3 benches/library.py quantized --type bf16 --device-clock
    python3 benches/library.py conv2d deepbench-conv.csv --sets inference

It needs the package installed, and ml_dtypes.
"""

import argparse
import csv
import itertools
import math
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import ml_dtypes
import numpy as np
import torch
from library_cases import (
    ATTENTION_SHAPES,
    COLS,
    DTYPES,
    LLM_ROWS,
    LLM_WEIGHTS,
    QUANTIZED_ROWS,
    QUANTIZED_WEIGHTS,
    ROWS,
    Call,
    Case,
    Shape,
    attention,
    conv2d,
    large_cases,
    matmul,
    quantized,
)
from torch.nn.attention import SDPBackend
from torch.profiler import ProfilerActivity

import kernelyard as ky

Settings = dict[str, Any]

# The elements of the largest input, and of the largest output that is quick to prove.
LARGEST = 2**29 - 64
PROVABLE = 2**26

# Those of kernelyard's own that may serve them, and a large product.
OWN_KERNELS = ["wgmma", "mma", "split", "online", "plain"]

# What one might hard-code for every product.
SINGLE_VARIANTS = [
    ("tiled", "BM = 128, BN = 64, BK = 16, TM = 8, TN = 8"),
    ("tiled", "BM = 64, BN = 64, BK = 32, TM = 8, TN = 8, SLICES = 2"),
    ("tiled", "BM = 32, BN = 32, BK = 32, TM = 4, TN = 8, SLICES = 4"),
]


@dataclass(frozen=True)
class Effort:
    seconds: float
    """To time one case."""
    compared: int
    """The elements that are checked at each end of its output."""


@dataclass(frozen=True)
class Outcome:
    ends: Any
    seconds: float
    variant: str


@cache
def numbers(argument: int, dtype: str) -> Any:
    """Signed numbers, or any bytes. Every case takes an argument from their start."""
    seeded = torch.Generator("cuda").manual_seed(argument)
    values = torch.rand(LARGEST, generator=seeded, device="cuda")
    # Only Adam has a fourth, which is a sum of squares.
    values = 256 * values if dtype == "uint8" else values if argument == 3 else 2 * values - 1
    return values.to(getattr(torch, dtype))


def on_host(values: Any) -> Any:
    if values.dtype == torch.bfloat16:
        return values.view(torch.int16).cpu().numpy().view(ml_dtypes.bfloat16)
    return values.cpu().numpy()


def in_turn(calls: Sequence[Call]) -> Call:
    turns = itertools.cycle(calls)
    return calls[0] if len(calls) == 1 else lambda: next(turns)()


def seconds_each(call: Call, finish: Call, time_each: float) -> float:
    """The wall-clock time for each call of a stream: the median of three, after a warm-up."""

    def stream(calls: int) -> float:
        started = time.perf_counter()
        for _ in range(calls):
            call()
        finish()
        return (time.perf_counter() - started) / calls

    calls = 1
    # The least of two, so that a stall does not leave the streams too short.
    while (seconds := min(stream(calls), stream(calls))) * calls < time_each / 32:
        calls *= 4
    return median(stream(math.ceil(time_each / 3 / seconds)) for _ in range(3))


class DeviceClock:
    """Adds up the kernels' times in each section. torch's profiler sees the whole process's."""

    def __init__(self) -> None:
        self.profile = torch.profiler.profile(activities=[ProfilerActivity.CUDA])
        self.calls: list[int] = []

    def time(self, call: Call, finish: Call, calls: int) -> None:
        with self.section():
            for _ in range(calls):
                call()
            finish()
        self.calls.append(calls)

    @contextmanager
    def section(self) -> Iterator[None]:
        """It has a `spin_kernel` at each end."""
        torch.cuda._sleep(1)
        torch.cuda.synchronize()
        yield
        torch.cuda._sleep(1)
        torch.cuda.synchronize()

    def seconds_each(self) -> list[float]:
        """For each section, once the profiler has stopped."""
        events = self.profile.profiler.kineto_results.events()
        on_device = [event for event in events if event.device_type().name == "CUDA"]
        between: list[list[int]] = [[]]
        for event in sorted(on_device, key=lambda event: event.start_ns()):
            name = event.name()
            if "spin_kernel" in name:
                between.append([])
            # `finish` may read a result back, and a gate only waits for the host.
            elif "DtoH" not in name and name != "kernelyard_gate":
                between[-1].append(event.duration_ns())
        sections = list(zip(between[1::2], self.calls, strict=True))
        if any(len(times) < calls for times, calls in sections):
            raise SystemExit("the profiler missed some kernels; --device-clock needs a CUDA device")
        return [sum(times) / calls / 1e9 for times, calls in sections]


class Ours:
    """A runtime that serves with what a profile has, and tries nothing new."""

    def __init__(self, cases: list[Case], settings: Settings, config: Path | None = None) -> None:
        self.rt = ky.Runtime(config, mode="frozen", read_only_profile=True, **settings)
        ends: dict[tuple[int, str], int] = {}
        for case in cases:
            for _, argument, dtype, part, _ in case.arguments(case.copies - 1):
                ends[argument, dtype] = max(part.stop, ends.get((argument, dtype), 0))
        self.wholes = {
            key: self.rt.tensor(on_host(numbers(*key)[:end])) for key, end in ends.items()
        }

    def input(self, argument: int, dtype: str, part: slice, shape: Shape) -> ky.Tensor:
        # A view spares an upload, but one that ends inside a vector would be copied for each job.
        if part.stop % 8:
            return self.rt.tensor(on_host(numbers(argument, dtype)[part]).reshape(shape))
        return self.wholes[argument, dtype][part].reshape(shape)

    def start(self, case: Case, effort: Effort) -> tuple[Any, Call, Call]:
        """The ends of a first result, a call that submits a job, and one that waits for all."""
        turns = [dict(case.scalars) for _ in range(case.copies)]
        for turn, arguments in enumerate(turns):
            for name, argument, dtype, part, shape in case.arguments(turn):
                arguments[name] = self.input(argument, dtype, part, shape)
        written = self.rt.call(case.op, **turns[0])
        result = turns[0].get(case.result, written)
        flat = result.reshape(-1)
        ends = np.concatenate([flat[: effort.compared].numpy(), flat[-effort.compared :].numpy()])
        calls = [partial(self.rt.submit, case.op, **turn | {case.result: result}) for turn in turns]
        return ends.astype(np.float32), in_turn(calls), flat[:1].numpy

    def run(self, case: Case, effort: Effort) -> Outcome:
        ends, submit, finish = self.start(case, effort)
        seconds = seconds_each(submit, finish, effort.seconds)
        return Outcome(ends, seconds, str(submit().selection().chosen))


def check(case: Case, got: Any, wanted: Any) -> float:
    """The relative error, which must be no more than rounding."""
    got, wanted = (torch.from_numpy(each).to("cuda").double() for each in (got, wanted))
    error = float((got - wanted).norm() / wanted.norm())
    if not error < (5e-4 if case.dtype == "float32" else 1e-2):
        raise SystemExit(f"{case}: the result is off by {error:.0e}")
    return error


def start_torch(case: Case, effort: Effort) -> tuple[Any, Call]:
    """The ends of a first result, and a call."""

    def inputs(turn: int) -> dict[str, Any]:
        return {
            name: numbers(argument, dtype)[part].view(shape)
            for name, argument, dtype, part, shape in case.arguments(turn)
        }

    call = in_turn([case.peer(**inputs(turn)) for turn in range(case.copies)])
    flat = call().flatten()
    ends = torch.cat([flat[: effort.compared], flat[-effort.compared :]])
    return ends.float().cpu().numpy(), call


def run_torch(case: Case, effort: Effort) -> tuple[Any, float, float]:
    """The ends of the first result, and each call's seconds: from Python, and at its best."""
    ends, call = start_torch(case, effort)
    eager = seconds_each(call, torch.cuda.synchronize, effort.seconds)
    if eager > 200e-6:
        return ends, eager, eager

    graph, calls = torch.cuda.CUDAGraph(), 32
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        for _ in range(calls):
            call()
        graph.capture_end()
    return ends, eager, seconds_each(graph.replay, torch.cuda.synchronize, effort.seconds) / calls


def tune(cases: list[Case], settings: Settings, seconds: float) -> None:
    """Twice over, as `kernelyard tune` does, so that each case meets the later ones' winners."""
    with ky.Runtime(**settings) as rt:
        started, is_searching = time.perf_counter(), dict.fromkeys(cases, True)
        for end in started + 0.7 * seconds, started + seconds:
            for done, case in enumerate(sorted(cases, key=is_searching.__getitem__)):
                share = max(0.0, end - time.perf_counter()) / (len(cases) - done)
                is_searching[case] = rt.tune(case.op, seconds=share, **case.problem).searching


def report(header: list[str], rows: list[tuple[Case, float, list[str]]]) -> None:
    """Prints each case with its ratio to torch and its other cells."""
    print(f"| case | ratio | {' | '.join(header)} |")
    print("|---" * (2 + len(header)) + "|")
    for case, ratio, cells in rows:
        print(f"| {case} | {ratio:.2f} | {' | '.join(cells)} |")
    mean = geometric_mean(ratio for _, ratio, _ in rows)
    case, worst, _ = min(rows, key=lambda row: row[1])
    print(f"The geometric mean of {len(rows)} ratios is {mean:.3f}.")
    print(f"The worst is {worst:.2f}, for {case}.", flush=True)


def compare_on_device(cases: list[Case], settings: Settings, effort: Effort) -> None:
    """By the time in kernels. The two take turns twice, since a card slows down as it warms up."""
    ours, clock, notes = Ours(cases, settings), DeviceClock(), []
    with ours.rt, clock.profile:
        for case in cases:
            got, submit, finish = ours.start(case, effort)
            wanted, peer = start_torch(case, effort)
            notes.append([f"{check(case, got, wanted):.0e}", str(submit().selection().chosen)])
            finish()
            # A long product needs only one call.
            calls = max(1, min(12, int(1e12 / max(case.flops, 1))))
            for _ in range(2):
                clock.time(submit, finish, calls)
                clock.time(peer, torch.cuda.synchronize, calls)
    times = np.reshape(clock.seconds_each(), (-1, 2, 2)).min(axis=1)
    rows = [
        (case, peer / own, [f"{own * 1e6:.1f}", f"{peer * 1e6:.1f}", *note])
        for case, (own, peer), note in zip(cases, times, notes, strict=True)
    ]
    report(["kernelyard, µs", "torch, µs", "error", "variant"], rows)


def compare_streams(cases: list[Case], settings: Settings, effort: Effort) -> dict[Case, Outcome]:
    """By the wall clock."""
    # All of ours come first, since a stream that follows one of torch's searches can stall.
    ours, rows = Ours(cases, settings), []
    with ours.rt:
        outcomes = {case: ours.run(case, effort) for case in cases}
    for case, own in outcomes.items():
        wanted, eager, graph = run_torch(case, effort)
        error, peer = check(case, own.ends, wanted), min(eager, graph)
        cells = [case.speed(own.seconds), case.speed(peer), f"{eager / own.seconds:.2f}"]
        rows.append((case, peer / own.seconds, [*cells, f"{error:.0e}", own.variant]))
    report(["kernelyard", "torch", "to torch from Python", "error", "variant"], rows)
    return outcomes


def compare_single(
    learned: dict[Case, Outcome],
    settings: Settings,
    kernel: str,
    values: str,
    effort: Effort,
) -> None:
    """Prints what learning gains over one variant. A shape that this refuses counts as no gain."""
    pin = f'{{ operation = "matmul", kernel = "{kernel}", params = {{ {values} }} }}'
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "config.toml")
        config.write_text(f"[selector]\npins = [{pin}]")
        ours, gains, refused = Ours(list(learned), settings, config), [], 0

    def turn(case: Case) -> tuple[bool, int]:
        """Large ones come first, so that their proofs cover the rest."""
        return case.problem["m"] * case.problem["n"] > PROVABLE, -case.flops

    with ours.rt:
        for case in sorted(learned, key=turn):
            try:
                single = ours.run(case, effort)
            except ky.KernelError:
                single, refused = learned[case], refused + 1
            check(case, single.ends, learned[case].ends)
            gains.append(single.seconds / learned[case].seconds)
    print(f"Learning is {geometric_mean(gains):.3f}× {kernel} {values} ({refused} refused).")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    suites = ["large", "llm", "attention", "tensor-cores", "quantized", "matmul", "conv2d"]
    parser.add_argument("cases", choices=suites)
    parser.add_argument("table", type=Path, nargs="?", help="DeepBench's shapes, as CSV")
    parser.add_argument("--sets", default="", help="only the rows whose `set` starts with this")
    parser.add_argument("--every", type=int, default=1, help="only every Nth case")
    parser.add_argument("--seconds", type=float, default=120, help="to tune, in all")
    parser.add_argument("--untuned", action="store_true", help="serve as from an empty profile")
    parser.add_argument("--type", choices=DTYPES, default="f32", help="for all but `large`")
    parser.add_argument("--device-clock", action="store_true", help="time kernels, not calls")
    parser.add_argument("--device", default="gpu", help="such as cuda0 or gpu0")
    parser.add_argument("--profile", type=Path, default=Path("target/library.json"))
    args = parser.parse_args(arguments)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True

    effort = Effort(0.02, 2**18)
    settings: Settings = {"devices": args.device, "profile": args.profile}
    if args.cases == "large":
        cases, effort = large_cases(), Effort(0.6, ROWS * COLS // 2)
    elif args.cases == "llm":
        cases = [matmul(m, n, k, b_t=1, T=args.type) for n, k in LLM_WEIGHTS for m in LLM_ROWS]
    elif args.cases == "attention":
        cases = [attention(shape, None, T=args.type) for shape in ATTENTION_SHAPES]
    elif args.cases == "quantized":
        cases = [matmul(1, *QUANTIZED_WEIGHTS, b_t=1, T=args.type)]
        cases += [quantized(m, *QUANTIZED_WEIGHTS, T=args.type) for m in QUANTIZED_ROWS]
        cases = [replace(case, copies=4) for case in cases]
    elif args.cases == "tensor-cores":
        flash = SDPBackend.FLASH_ATTENTION
        cases = [matmul(4096, 4096, 4096, T=args.type)]
        cases += [attention(shape, flash, T=args.type) for shape in ATTENTION_SHAPES]
        settings["constraints"] = ky.Constraints(kernels=OWN_KERNELS)
    elif args.table is None:
        parser.error(f"{args.cases} needs a table")
    else:
        with args.table.open(newline="") as file:
            rows = [row for row in csv.DictReader(file) if row.pop("set").startswith(args.sets)]
        make: Callable[..., Case] = matmul if args.cases == "matmul" else conv2d
        sizes = [{name: int(value) for name, value in row.items()} for row in rows]
        cases = [make(**each, T=args.type) for each in sizes]

    cases = cases[:: args.every]
    with tempfile.TemporaryDirectory() as folder:
        if args.untuned:
            settings["profile"] = Path(folder, "empty.json")
        elif args.seconds:
            tune(cases, settings, args.seconds)
        if args.device_clock:
            compare_on_device(cases, settings, effort)
            return
        learned = compare_streams(cases, settings, effort)
    if args.cases == "matmul" and not args.untuned:
        for kernel, values in SINGLE_VARIANTS:
            compare_single(learned, settings, kernel, values, effort)


if __name__ == "__main__":
    main()
