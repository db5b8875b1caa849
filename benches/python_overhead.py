"""What a small job costs from Python, beside Rust, and on a GPU beside torch if that has CUDA.

    python3 benches/python_overhead.py [cpu|gpu0]

It needs the package installed, and builds its Rust half, python/benches/stream.rs.
"""

import argparse
import os
import statistics
import subprocess
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import kernelyard as ky

ROUNDS = 15
ELEMENTS = 256

Case = Callable[[int], float]
"""Runs a chain of this many additions to its end, and gives the microseconds for each."""


def from_rust(process: "subprocess.Popen[str]") -> Case:
    def run(jobs: int) -> float:
        assert process.stdin and process.stdout
        print(jobs, file=process.stdin, flush=True)
        return float(process.stdout.readline())

    return run


def from_python(rt: ky.Runtime, makes_outputs: bool) -> Case:
    a, b, c = (rt.tensor(np.ones(ELEMENTS, np.float32)) for _ in range(3))

    def run(jobs: int) -> float:
        started, last = time.perf_counter(), a
        if makes_outputs:
            for _ in range(jobs):
                last = rt.call("add", a=last, b=b)
        else:
            for _ in range(jobs // 2):
                rt.submit("add", a=a, b=b, out=c)
                rt.submit("add", a=c, b=b, out=a)
        last.numpy()
        return 1e6 * (time.perf_counter() - started) / jobs

    return run


def from_torch() -> Case | None:
    if find_spec("torch") is None:
        return None
    import torch

    if not torch.cuda.is_available():
        return None
    a, b, c = (torch.ones(ELEMENTS, device="cuda") for _ in range(3))

    def run(jobs: int) -> float:
        started = time.perf_counter()
        for _ in range(jobs // 2):
            torch.add(a, b, out=c)
            torch.add(c, b, out=a)
        a.cpu()
        return 1e6 * (time.perf_counter() - started) / jobs

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("device", nargs="?", default="cpu")
    parser.add_argument("--jobs", type=int, default=50_000, help="in each round")
    parser.add_argument("--binary", type=Path, help="the Rust half, if it is built already")
    options = parser.parse_args()

    build = ["cargo", "bench", "--quiet", "-p", "kernelyard-python", "--bench", "stream", "--"]
    command = [str(options.binary.resolve())] if options.binary else build
    with (
        ky.Runtime(devices=[options.device], profile=None) as rt,
        subprocess.Popen(
            [*command, options.device, str(ELEMENTS)],
            cwd=Path(__file__).parent,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as rust,
    ):
        cases = {
            "Rust, submit": from_rust(rust),
            "Python, submit": from_python(rt, makes_outputs=False),
            "Python, call": from_python(rt, makes_outputs=True),
        }
        if options.device != "cpu" and (torch := from_torch()):
            cases["torch on CUDA"] = torch
        # Each round has every case, so that a change of the machine's speed touches all alike.
        # The first only warms them up.
        rounds = [[case(options.jobs) for case in cases.values()] for _ in range(1 + ROUNDS)][1:]
        print(f"{rt.devices[0]['model']}, {os.cpu_count()} cores, add of {ELEMENTS} floats")

    base = statistics.median(each[0] for each in rounds)
    for name, times in zip(cases, zip(*rounds, strict=True), strict=True):
        median, spread = statistics.median(times), f"({min(times):.2f} to {max(times):.2f})"
        print(f"{name:<15} {median:6.2f} µs {spread}, {median - base:+.2f} µs beside Rust")


if __name__ == "__main__":
    main()
