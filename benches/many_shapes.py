"""What learning costs a program whose jobs are short and have thousands of shapes.

    python3 benches/many_shapes.py [--shapes 20 2000 20000] [--device cpu]

A run submits 40,000 products with sizes under 128, to a new runtime with no profile, taking the
shapes in turn. Each round has one run that learns and one in frozen mode, and which goes first
alternates. The figures are the quartiles of the rounds' ratios.
"""

import argparse
import statistics
import time
from typing import Literal

import numpy as np

import kernelyard as ky

MAX_SIZE = 128


def run(mode: Literal["learn", "frozen"], device: str, shapes: int, jobs: int) -> list[float]:
    """The seconds on the clock and of the whole process's CPU time, and the number of trials."""
    random = np.random.default_rng(shapes)
    with ky.Runtime(devices=[device], profile=None, mode=mode) as rt:
        a, b, c = (rt.tensor(random.random(MAX_SIZE**2, np.float32)) for _ in range(3))
        calls = [
            (a[: m * k].reshape((m, k)), b[: k * n].reshape((k, n)), c[: m * n].reshape((m, n)))
            for m, k, n in random.integers(8, MAX_SIZE, (shapes, 3)).tolist()
        ]
        wall, cpu = time.perf_counter(), time.process_time()
        for job in range(jobs):
            left, right, out = calls[job % shapes]
            rt.submit("matmul", a=left, b=right, c=out)
        c.numpy()
        # This waits for the selector, so work that it has put off counts too.
        trials = rt.statistics().trials
        return [time.perf_counter() - wall, time.process_time() - cpu, trials]


def quartiles(values: list[float]) -> str:
    low, median, high = statistics.quantiles(values)
    return f"{median:.2f} ({low:.2f} to {high:.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", type=int, nargs="+", default=[20, 2000, 20_000])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=40_000)
    parser.add_argument("--rounds", type=int, default=12)
    args = parser.parse_args()

    print("| Shapes | Frozen, s | Learning over frozen: time | CPU time | Trials |")
    print("|---|---|---|---|---|")
    for shapes in args.shapes:
        rounds = []
        for number in range(args.rounds):
            modes: list[Literal["learn", "frozen"]] = ["learn", "frozen"]
            runs = {
                mode: run(mode, args.device, shapes, args.jobs)
                for mode in (modes[::-1] if number % 2 else modes)
            }
            rounds.append((runs["learn"], runs["frozen"]))
        seconds = statistics.median(frozen[0] for _, frozen in rounds)
        wall, cpu = (quartiles([one[at] / other[at] for one, other in rounds]) for at in (0, 1))
        trials = statistics.median(learning[2] for learning, _ in rounds)
        print(f"| {shapes:,} | {seconds:.2f} | {wall} | {cpu} | {trials:.0f} |", flush=True)


if __name__ == "__main__":
    main()
