"""Runs `kernelyard replay` over folders of tables, and prints the means over some seeds.

Every figure is worked out here, from the tables and from the rows that the command lists.
"""

import argparse
import csv
import json
import math
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import fmean, geometric_mean, median
from typing import Any

import numpy as np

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


def with_history(binary: Path, tables: list[Path], seed: int) -> list[float]:
    """The share of the first table's optimum after 10, 25 and 50 trials: from nothing, with the
    other tables as history, and with its own inverse as history."""
    times = [float(row["time_ms"] or math.inf) for row in read(tables[0])]
    shares = []
    with tempfile.TemporaryDirectory() as folder:
        inverse = Path(folder, "inverse.csv")
        write_inverse(tables[0], inverse)
        for history in ([], tables[1:], [inverse]):
            flags = [f"--history={other}" for other in history]
            rows = replay(binary, "search", tables[0], seed, "--trials", "50", *flags)["rows"]
            shares += [min(times) / min(times[row] for row in rows[:n]) for n in (10, 25, 50)]
    return shares


def write_inverse(table: Path, path: Path) -> None:
    """Writes the most misleading history, in which the table's slowest variant is the fastest."""
    rows = read(table)
    for row in rows:
        row.pop("stddev_ms", None)
        if row["time_ms"]:
            row["time_ms"] = str(1 / float(row["time_ms"]))
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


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


def shapes(binary: Path, table: Path, seed: int) -> list[float]:
    """The slowdown over the second half of the shapes: the selector's, and three neighbours'."""
    rows, choices = read(table), replay(binary, "shapes", table, seed)["choices"]
    served = [rows[row] for row, _ in choices]
    return [
        geometric_mean(
            times_of(row)[column] / min(times_of(row).values())
            for row, column in list(zip(served, columns, strict=True))[len(served) // 2 :]
        )
        for columns in ([column for _, column in choices], nearest_neighbours(served))
    ]


def times_of(row: dict[str, str]) -> dict[str, float]:
    return {name: float(time) for name, time in row.items() if name.endswith("_ms") and time}


def nearest_neighbours(rows: list[dict[str, str]]) -> list[str]:
    """Serves each shape with the kernel whose three nearest runs so far were the fastest."""
    places = np.log1p([[float(row[it]) for it in row if not it.endswith("_ms")] for row in rows])
    runs: dict[str, list[int]] = defaultdict(list)
    chosen = []
    for at, row in enumerate(rows):
        predicted = {}
        for kernel in times_of(row):
            own = runs[kernel]
            nearest = np.argsort(np.square(places[own] - places[at]).sum(axis=1))[:3]
            times = [float(rows[own[it]][kernel]) for it in nearest]
            predicted[kernel] = geometric_mean(times) if len(times) == 3 else 0.0
        chosen.append(min(predicted, key=predicted.__getitem__))
        runs[chosen[-1]].append(at)
    return chosen


def print_table(titles: list[str], lines: list[tuple[str, list[float]]]) -> None:
    if not lines:
        return
    means = [fmean(each) for each in zip(*(figures for _, figures in lines), strict=True)]
    print("| table |", " | ".join(titles), "|")
    print("|---" * (1 + len(titles)) + "|")
    for name, figures in [*lines, ("mean", means)]:
        print(f"| {name} |", " | ".join(f"{figure:.3f}" for figure in figures), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--search", type=Path, nargs="*", default=[], help="tables of variants")
    parser.add_argument(
        "--history",
        type=Path,
        nargs="+",
        action="append",
        default=[],
        help="tables of one kernel, each searched with the others as history (repeatable)",
    )
    parser.add_argument("--shapes", type=Path, nargs="*", default=[], help="tables of shapes")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--binary", type=Path, default=Path("target/release/kernelyard"))
    args = parser.parse_args()
    seeds = range(args.first_seed, args.first_seed + args.seeds)

    lines = []
    for table in args.search:
        times = [float(row["time_ms"] or math.inf) for row in read(table)]
        runs = [
            search(args.binary, table, seed, times) + live(args.binary, table, seed, times)
            for seed in seeds
        ]
        # A slowest choice is now and then a pause of the whole process.
        columns = enumerate(zip(*runs, strict=True))
        lines.append((table.stem, [(median if at == 3 else fmean)(each) for at, each in columns]))
    titles = ["50", "100", "200", "slowest choice, ms", "at job 1,000", "total", "over budget"]
    print_table(titles, lines)

    lines = []
    for group in args.history:
        for at, table in enumerate(group):
            tables = [table, *group[:at], *group[at + 1 :]]
            runs = [with_history(args.binary, tables, seed) for seed in seeds]
            lines.append((table.stem, [fmean(each) for each in zip(*runs, strict=True)]))
    print_table(["10", "25", "50", "10 with history", "25", "50", "10 misled", "25", "50"], lines)

    lines = []
    for table in args.shapes:
        runs = [shapes(args.binary, table, seed) for seed in seeds]
        lines.append((table.stem, [fmean(each) for each in zip(*runs, strict=True)]))
    print_table(["first choices", "three nearest neighbours"], lines)


if __name__ == "__main__":
    main()
