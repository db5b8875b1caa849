"""`@ky.operation` beside `triton.autotune`, and what the decorator adds to a call.

    python3 benches/operation.py                  # all of it, which needs Triton and a CUDA card
    python3 benches/operation.py --every 3        # Triton's tuner gets only every third shape
    python3 benches/operation.py overhead         # needs only torch

Each part runs alone, in a process of its own, with an empty cache of Triton's and no profile.
"""

import argparse
import gc
import itertools
import json
import operator
import os
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

import kernelyard as ky

if find_spec("triton"):
    import triton
    from operation_kernels import CONFIGS, OPERATIONS

ROWS = (512, 1000, 2048, 3000, 4096)
COLS = (768, 1024, 1536, 2048, 2560, 3072, 3584, 4096, 5120, 6144)
SHAPES = [(rows, cols) for rows in ROWS for cols in COLS]

# The rows of calls whose lengths never repeat, at one width.
LENGTHS = range(8192, 24_576)
WIDTH = 4096

# Calls between two waits for the GPU, as in one step of a model.
STEP = len(SHAPES)

# The most seconds that each part learns for. The peer takes as long as it needs.
PARTS = {"peer": 0.0, "lengths": 30.0, "shapes": 40.0, "exact": 90.0}

# When each collection of garbage began and ended. It stops every thread.
COLLECTIONS: list[float] = []

Arguments = tuple[torch.Tensor, ...]


def overhead() -> None:
    """The time of a call through the decorator, less that of the same function by itself."""

    def reference(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return [x * weight for _ in range(10)][0]

    def multiply(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return x * weight

    for place in ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]:
        with ky.Runtime(devices=[place], profile=None) as rt:
            operation = ky.operation(reference, runtime=rt)
            operation.candidate(multiply)
            x, weight = torch.randn(8, 64, device=place), torch.randn(64, device=place)
            assert operation.tune(x, weight).chosen.kernel == "multiply"
            pairs: list[list[float]] = []
            for _ in range(31):
                pairs.append([])
                for function in (multiply, operation):
                    started = time.perf_counter()
                    for _ in range(5000):
                        function(x, weight)
                    pairs[-1].append((time.perf_counter() - started) / 5000 * 1e6)
            alone = statistics.median(pair[0] for pair in pairs)
            added = statistics.median(pair[1] - pair[0] for pair in pairs)
            print(f"{place}: a call takes {alone:.2f} µs, and the decorator adds {added:.2f} µs")


def arguments(name: str, shapes: Iterable[tuple[int, int]]) -> list[Arguments]:
    return [OPERATIONS[name].arguments(*shape) for shape in shapes]


def step(function: Callable[..., Any], calls: Iterable[Arguments]) -> float:
    """Makes some calls and waits for them. Returns the longest that one kept the host."""
    longest, clock = 0.0, time.perf_counter
    for each in calls:
        started = clock()
        function(*each)
        longest = max(longest, clock() - started)
    torch.cuda.current_stream().synchronize()
    return longest


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def describe_stalls(steps: list[tuple[float, float]]) -> str:
    """Takes each step's longest call, and when the step ended."""
    (longest, when), count = max(steps), sum(it > 0.05 for it, _ in steps)
    collection = max(map(operator.sub, COLLECTIONS[1::2], COLLECTIONS[::2]), default=0)
    return (
        f"longest call {1e3 * longest:.1f} ms (at {when:.1f} s; {count} steps had one over 50; "
        f"Python's longest collection took {1e3 * collection:.1f} ms)"
    )


def on_device(functions: Iterable[Callable[[], object]], repeats: int) -> list[float]:
    """The time of each on the GPU alone, from graphs that repeat it, and that take turns."""
    graphs, stream, pool = [], torch.cuda.Stream(), torch.cuda.graph_pool_handle()
    for function in functions:
        function()
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.stream(stream):
            graphs[-1].capture_begin(pool)
            for _ in range(repeats):
                function()
            graphs[-1].capture_end()

    def replay(graph: Any) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # The first keeps the GPU busy while the host launches the second.
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / repeats

    rounds = [[replay(graph) for graph in graphs] for _ in range(9)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def peer(name: str, folder: Path, every: int) -> None:
    """Takes `triton.autotune` through the shapes once, and saves its choices."""
    case, calls, chosen = OPERATIONS[name], arguments(name, SHAPES[::every]), []
    tuned = partial(case.launch, tuner := triton.autotune(CONFIGS, ["rows", "cols"])(case.kernel))
    started, longest = time.perf_counter(), 0.0
    for each in calls:
        longest = max(longest, step(tuned, [each]))
        chosen.append(tuner.best_config.all_kwargs())
    elapsed = time.perf_counter() - started
    rounds = [seconds(lambda: step(tuned, calls)) for _ in range(101)]
    tuned(*case.arguments(LENGTHS[len(LENGTHS) // 2], WIDTH))
    saved = {"every": every, "shapes": chosen, "lengths": tuner.best_config.all_kwargs()}
    (folder / f"{name}.json").write_text(json.dumps(saved))
    print(
        f"{name}, triton.autotune: {elapsed:.1f} s for {len(calls)} shapes, longest call "
        f"{longest:.2f} s. A round of those then takes {1e3 * statistics.median(rounds):.2f} ms"
    )


def operation_for(
    name: str, rt: ky.Runtime, any_shape: bool, unserved: threading.local
) -> ky.TunedFunction[..., Any]:
    """`unserved.calls` counts each thread's calls of the reference."""
    case, unserved.calls = OPERATIONS[name], 0

    def reference(*tensors: torch.Tensor) -> torch.Tensor:
        unserved.calls = getattr(unserved, "calls", 0) + 1
        return case.reference(*tensors)

    operation = ky.operation(reference, runtime=rt)
    operation.candidate(case.candidate, tune=CONFIGS, any_shape=any_shape)
    # The imports have left a full collection due, which would stall some call or other.
    gc.collect()
    gc.callbacks.append(lambda *_: COLLECTIONS.append(time.perf_counter()))
    return operation


def shapes(name: str, folder: Path, any_shape: bool, limit: float) -> None:
    """Serves all the shapes in turn, until the searches end or the time is up."""
    case, calls, unserved = OPERATIONS[name], arguments(name, SHAPES), threading.local()
    saved = json.loads((folder / f"{name}.json").read_text())
    step(case.reference, calls)
    with ky.Runtime(devices=["cuda"], profile=None) as rt:
        operation, started = operation_for(name, rt, any_shape, unserved), time.perf_counter()
        stalls, all_served, searching = [], None, len(calls)
        while searching and time.perf_counter() - started < limit:
            pause = time.perf_counter() + 1
            while time.perf_counter() < pause:
                unserved.calls = 0
                stalls.append((step(operation, calls), time.perf_counter() - started))
                if all_served is None and not unserved.calls:
                    all_served = time.perf_counter() - started
            selections = [operation.explain(*each) for each in calls]
            served = sum(it.chosen.kernel == "candidate" for it in selections)
            searching = sum(it.searching for it in selections)
        elapsed = time.perf_counter() - started
        when = "not all" if all_served is None else f"all after {all_served:.1f} s"
        print(
            f"{name}, {any_shape=}: Triton serves {served} shapes ({when}), "
            f"{describe_stalls(stalls)}. After {elapsed:.0f} s and {rt.statistics().trials} "
            f"trials, {searching} searches are left."
        )
        compare(case, operation, calls[:: saved["every"]], saved["shapes"])


def compare(
    case: Any, operation: Callable[..., Any], calls: list[Arguments], configs: list[Any]
) -> None:
    """The peer's choices are launched directly, so it pays nothing for its own wrapper."""
    pairs = zip(calls, configs, strict=True)
    peers = [partial(case.candidate, *each, **config) for each, config in pairs]
    ours = [partial(operation, *each) for each in calls]
    plain = [partial(case.reference, *each) for each in calls]

    def in_turn(functions: list[Any]) -> None:
        for function in functions:
            function()

    in_turn(peers)
    wall = statistics.median(seconds(lambda: step(operation, calls)) for _ in range(101))
    peer, own, reference = on_device([partial(in_turn, it) for it in (peers, ours, plain)], 4)
    alone = [on_device(pair, 20) for pair in zip(peers, ours, strict=True)]
    ratios = [peers / ours for peers, ours in alone]
    print(
        f"  Of the peer's speed on the device: {peer / own:.3f} in a round of its shapes, and "
        f"{statistics.geometric_mean(ratios):.3f} with each alone (worst {min(ratios):.2f}). "
        f"The reference is {reference / peer:.1f} times slower. "
        f"With the host, a round takes {1e3 * wall:.2f} ms"
    )


def lengths(name: str, folder: Path, limit: float) -> None:
    """Serves lengths that it has never seen, beside the peer's choice for a middle length.

    It learns on the other lengths first, until the searches end or the time is up. Those lengths
    come round again only after 13,000 calls.
    """
    saved = json.loads((folder / f"{name}.json").read_text())
    case, config = OPERATIONS[name], saved["lengths"]
    whole, rows = case.arguments(LENGTHS.stop, WIDTH), list(LENGTHS)
    random.Random(0).shuffle(rows)

    def steps(rows: list[int]) -> Iterator[list[Arguments]]:
        for first in range(0, len(rows), STEP):
            yield [
                tuple(it[:count] if it.ndim > 1 else it for it in whole)
                for count in rows[first : first + STEP]
            ]

    direct = partial(case.candidate, **config)
    step(case.reference, [whole])
    with ky.Runtime(devices=["cuda"], profile=None) as rt:
        operation, started = operation_for(name, rt, True, threading.local()), time.perf_counter()
        learned, measured = rows[:-3000], rows[-3000:]
        watched, endless = next(steps(sorted(learned)[1000::2000])), itertools.count()
        learning = (calls for _ in endless for calls in steps(learned))
        stalls, searching = [], len(watched)
        while searching and time.perf_counter() - started < limit:
            for calls in itertools.islice(learning, 50):
                stalls.append((step(operation, calls), time.perf_counter() - started))
            searching = sum(operation.explain(*each).searching for each in watched)
        elapsed, peers, ours = time.perf_counter() - started, 0.0, 0.0
        step(direct, [*next(steps(learned)), whole])
        for calls in steps(measured):
            peers += seconds(partial(step, direct, calls))
            before = time.perf_counter()
            stalls.append((step(operation, calls), time.perf_counter() - started))
            ours += time.perf_counter() - before
        print(
            f"{name}, lengths that never repeat: {peers / ours:.3f} of the peer's speed after "
            f"{elapsed:.0f} s, with {searching} searches left, {describe_stalls(stalls)}. "
            f"A call takes {1e6 * ours / len(measured):.0f} µs"
        )


def run_part(part: str, name: str, folder: Path, given: argparse.Namespace) -> None:
    limit = given.scale * PARTS[part]
    torch.zeros(1, device="cuda").item()
    print(flush=True)
    if not sys.stdin.readline():
        return
    if part == "peer":
        peer(name, folder, given.every)
    elif part == "lengths":
        lengths(name, folder, limit)
    else:
        shapes(name, folder, part == "shapes", limit)


def run_parts(parts: list[str], folder: str) -> None:
    """The processes start together, since that is slow. Each then waits for its turn."""
    children = []
    for part, name in itertools.product(parts, OPERATIONS):
        command = [sys.executable, *sys.argv, "--child", part, name, folder]
        environment = {**os.environ, "TRITON_CACHE_DIR": f"{folder}/{name}-{part}"}
        pipe = subprocess.PIPE
        children.append(subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment))
    for child in children:
        assert child.stdout is not None
        child.stdout.readline()
    for child in children:
        print(child.communicate(b"\n")[0].decode(), end="", flush=True)
        if child.returncode:
            sys.exit("a part has failed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="any of overhead, shapes, lengths and exact")
    parser.add_argument("--every", type=int, default=1, help="the peer tunes one shape in so many")
    parser.add_argument("--scale", type=float, default=1, help="a factor on the time to learn")
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if unknown := set(given.parts) - {"overhead", *PARTS}:
        parser.error(f"there is no part {unknown.pop()}")
    if given.child:
        part, name, folder = given.child
        return run_part(part, name, Path(folder), given)
    wanted = given.parts or ["overhead", *PARTS]
    if "overhead" in wanted:
        overhead()
    if set(wanted) & set(PARTS):
        with tempfile.TemporaryDirectory() as folder:
            run_parts([it for it in PARTS if it == "peer" or it in wanted], folder)


if __name__ == "__main__":
    main()
