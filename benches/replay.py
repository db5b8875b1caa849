"""Runs `kernelyard replay` over folders of tables, and prints the means over some seeds.

Every figure is worked out here, from the tables and from the rows that the command lists.
"""

import argparse
import csv
import json
import math
import subprocess
from pathlib import Path
from statistics import fmean, geometric_mean, median
from typing import Any

BUDGET = 0.05
JOBS = 20_000


def replay(binary: Path, kind: str, table: Path, seed: int, *flags: str) -> Any:
    command = [str(binary), "replay", kind, str(table), "--seed", str(seed), "--json", *flags]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


def read(table: Path) -> list[dict[str, str]]:
    with table.open(newline="") as file:
        return list(csv.DictReader(file))


def search(binary: Path, table: Path, seed: int, times: list[float]) -> list[float]:
    """The share of the optimum after 50, 100 and 200 trials, and the slowest choice in ms."""
    result = replay(binary, "search", table, seed, "--trials", "200")
    best = [min(times[row] for row in result["rows"][:count]) for count in (50, 100, 200)]
    return [min(times) / time for time in best] + [1e3 * result["slowest_decision_seconds"]]


def live(binary: Path, table: Path, seed: int, times: list[float]) -> list[float]:
    """The share at job 1,000, the total slowdown, and 1 if the budget was ever broken."""
    result = replay(binary, "live", table, seed, "--jobs", str(JOBS))
    extra: list[list[float]] = [[] for _ in range(JOBS)]
    for job, row in result["trials"]:
        extra[job] += [times[row]] if math.isfinite(times[row]) else []
    frozen, total, longest_run, broken = times[result["served"][0]], 0.0, 0.0, False
    for job, row in enumerate(result["served"]):
        total += times[row] + sum(extra[job])
        longest_run = max([longest_run, *extra[job]])
        broken |= total > (1 + BUDGET) * frozen * (job + 1) + longest_run
    return [min(times) / times[result["served"][999]], total / JOBS / min(times), float(broken)]


def shapes(binary: Path, table: Path, seed: int) -> float:
    rows = read(table)
    choices = replay(binary, "shapes", table, seed)["choices"]
    return geometric_mean(
        float(rows[row][column])
        / min(float(time) for name, time in rows[row].items() if name.endswith("_ms") and time)
        for row, column in choices[len(choices) // 2 :]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--search", type=Path, nargs="*", default=[], help="tables of variants")
    parser.add_argument("--shapes", type=Path, nargs="*", default=[], help="tables of shapes")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--binary", type=Path, default=Path("target/release/kernelyard"))
    args = parser.parse_args()
    seeds = range(args.first_seed, args.first_seed + args.seeds)

    print("| table | 50 | 100 | 200 | slowest choice, ms | at job 1,000 | total | over budget |")
    print("|---" * 8 + "|")
    lines = []
    for table in args.search:
        times = [float(row["time_ms"] or math.inf) for row in read(table)]
        runs = [
            search(args.binary, table, seed, times) + live(args.binary, table, seed, times)
            for seed in seeds
        ]
        # A slowest choice is now and then a pause of the whole process.
        lines.append(
            [
                (median if at == 3 else fmean)(each)
                for at, each in enumerate(zip(*runs, strict=True))
            ]
        )
        print(f"| {table.stem} |", " | ".join(f"{figure:.3f}" for figure in lines[-1]), "|")
    if lines:
        print(
            "| mean |", " | ".join(f"{fmean(each):.3f}" for each in zip(*lines, strict=True)), "|"
        )
    for table in args.shapes:
        slowdown = fmean(shapes(args.binary, table, seed) for seed in seeds)
        print(f"{table.stem}: {slowdown:.3f}")


if __name__ == "__main__":
    main()
