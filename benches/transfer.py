"""Tunes half of a table's matrix products, and measures what that gives the other half.

New processes say what would serve the first job of each unseen shape. Those shapes are then tuned
themselves. Where that changes the choice, both choices are timed in the same way, in frozen mode.
"""

import argparse
import csv
import json
import random
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import geometric_mean, quantiles
from typing import Any

COLUMNS = ["m", "n", "k", "a_t", "b_t"]

# A GPU that has idled while a shape's data was made takes a while to raise its clock.
MILLISECONDS_EACH = 400

Shape = tuple[str, ...]


def write(table: Path, shapes: list[Shape]) -> Path:
    with table.open("w", newline="") as file:
        csv.writer(file).writerows([COLUMNS, *shapes])
    return table


def measure(binary: Path, shapes: list[Shape], seconds: int, folder: Path) -> list[float]:
    """For every second shape, its first choice's time over that of its own tuned choice."""
    before, after = folder / "before.json", folder / "after.json"

    def kernelyard(profile: Path, *words: str | Path) -> Any:
        line = [binary, *words, "--device", "gpu", "--json", "--profile", profile]
        return json.loads(subprocess.run(line, check=True, stdout=subprocess.PIPE).stdout)

    def choices(command: str, profile: Path, shapes: list[Shape], *flags: str) -> list[Any]:
        table = write(folder / "shapes.csv", shapes)
        result = kernelyard(profile, command, table, "--op", "matmul", *flags)
        if command == "run":
            print(f"The largest error is {max(shape['error'] for shape in result['shapes']):.0e}.")
        return [shape["learned"] for shape in result["shapes"]]

    def first_choice(shape: Shape) -> Any:
        values = [f"{name}={value}" for name, value in zip(COLUMNS, shape, strict=True)]
        return kernelyard(before, "explain", "matmul", *values, "--frozen")["chosen"]

    choices("tune", before, shapes[::2], "--for", f"{seconds}s")
    unseen = shapes[1::2]
    with ThreadPoolExecutor(8) as pool:
        first = list(pool.map(first_choice, unseen))
    shutil.copy(before, after)
    own = choices("tune", after, unseen, "--for", f"{seconds}s")

    changed = [
        shape
        for shape, a, b in zip(unseen, first, own, strict=True)
        if (a["kernel"], a["parameters"]) != (b["kernel"], b["parameters"])
    ]
    flags = ["--frozen", "--for", f"{MILLISECONDS_EACH * len(changed)}ms"]
    timed = [choices("run", profile, changed, *flags) for profile in (before, after) if changed]
    ratios = {
        shape: a["seconds"] / b["seconds"] for shape, a, b in zip(changed, *timed, strict=True)
    }
    for shape, ratio in sorted(ratios.items(), key=lambda item: -item[1]):
        print(*shape, f"{ratio:.2f}", sep="\t")
    return [ratios.get(shape, 1.0) for shape in unseen]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help=f"a CSV file with the columns {COLUMNS}")
    parser.add_argument("--seconds", type=int, default=160, help="to tune each half")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--binary", type=Path, default=Path("target/release/kernelyard"))
    parser.add_argument("--keep", type=Path, help="an empty folder, to keep the profiles in")
    args = parser.parse_args()

    with args.table.open(newline="") as file:
        shapes = sorted({tuple(row[name] for name in COLUMNS) for row in csv.DictReader(file)})
    random.Random(args.seed).shuffle(shapes)
    with tempfile.TemporaryDirectory() as temporary:
        ratios = measure(args.binary, shapes, args.seconds, args.keep or Path(temporary))
    deciles = quantiles(ratios, n=10)
    print(
        f"{len(ratios)} unseen shapes took {geometric_mean(ratios):.3f}× their own tuned times "
        f"(geometric mean). Median {deciles[4]:.2f}, last decile {deciles[8]:.2f}, "
        f"most {max(ratios):.2f}."
    )


if __name__ == "__main__":
    main()
