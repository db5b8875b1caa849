"""Measures tables of shapes for `kernelyard replay shapes`, so that no one table decides the model.

    python3 benches/shape_tables.py FOLDER [TABLE...] [--shapes 1000]

Each row is a random shape, and each time is the least of a few runs. Most tables pin some variants
of a built-in operation. `sparse` has five ways to multiply by a sparse matrix in NumPy.
"""

import argparse
import csv
import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

import numpy as np

import kernelyard as ky

RUNS = 3

# A shape's dimensions, and a function for each column.
Row = tuple[dict[str, int], dict[str, Callable[[], object]]]

# The same dimensions, each tensor's shape, and the scalars.
Call = tuple[dict[str, int], dict[str, tuple[int, ...]], dict[str, int]]


def sizes(random: Random, work: tuple[float, float], **ranges: tuple[int, int]) -> dict[str, int]:
    """Sizes whose product is within `work`. As in real models, many are multiples of 8."""
    while True:
        drawn = {}
        for name, (low, high) in ranges.items():
            size = round(low * (high / low) ** random.random())
            drawn[name] = size - size % 8 if size > 8 and random.random() < 0.5 else size
        if work[0] <= math.prod(drawn.values()) <= work[1]:
            return drawn


def product(random: Random) -> Call:
    shape = sizes(random, (6e5, 3e7), m=(1, 2048), n=(1, 2048), k=(8, 2048))
    m, n, k = shape.values()
    return shape, {"a": (m, k), "b": (k, n), "c": (m, n)}, {}


def convolution(random: Random) -> Call:
    r, stride = random.choice([1, 3, 3, 5]), random.choice([1, 1, 2])
    most = 3e7 * stride**2 / r**2
    shape = sizes(random, (most / 50, most), n=(1, 8), c=(1, 256), k=(1, 256), h=(4, 96), w=(4, 96))
    n, c, k, h, w = shape.values()
    out = (n, k, (h - 1) // stride + 1, (w - 1) // stride + 1)
    scalars = {"stride_h": stride, "stride_w": stride, "pad_h": r // 2, "pad_w": r // 2}
    tensors: dict[str, tuple[int, ...]] = {"x": (n, c, h, w), "weight": (k, c, r, r), "out": out}
    return shape | {"r": r, "stride": stride}, tensors, scalars


def attention(random: Random) -> Call:
    ranges = {"heads": (1, 32), "queries": (1, 256), "keys": (8, 2048), "dim": (16, 128)}
    shape = sizes(random, (2e5, 1e7), **ranges)
    heads, queries, keys, dim = shape.values()
    own, cached = (heads, queries, dim), (heads, keys, dim)
    return shape, {"q": own, "k": cached, "v": cached, "out": own}, {}


def row_sums(random: Random) -> Call:
    shape = sizes(random, (4e3, 2e5), rows=(1, 2048), cols=(4, 16384))
    return shape, {"x": (shape["rows"], shape["cols"]), "out": (shape["rows"],)}, {}


def built_in(
    operation: str,
    device: str,
    draw: Callable[[Random], Call],
    variants: list[str],
    rt: ky.Runtime,
    random: Random,
) -> Row:
    shape, shapes, scalars = draw(random)
    tensors = {name: rt.tensor(np.ones(each, "f4")) for name, each in shapes.items()}

    def run(variant: str) -> Callable[[], object]:
        kernel, *values = variant.split()
        params: dict[str, Any] = {it.split("=")[0]: int(it.split("=")[1]) for it in values}
        pin = ky.Constraints(devices=device, kernel=kernel, params=params)
        submitter = rt.with_options(constraints=pin)
        return lambda: submitter.submit(operation, **tensors, **scalars).wait()

    return shape, {variant: run(variant) for variant in variants}


def sparse(_: ky.Runtime, random: Random) -> Row:
    shape = sizes(random, (1e4, 3e6), m=(16, 2048), k=(16, 2048), n=(1, 128))
    m, k, n = shape.values()
    generator = np.random.default_rng(random.getrandbits(32))
    mean = min(k * 10 ** random.uniform(-2.7, -0.7), 2e5 / (m * n))
    lengths = np.clip(mean * generator.lognormal(0, random.random(), m), 1, k).astype(int)
    starts, row = np.cumsum(lengths) - lengths, np.repeat(np.arange(m), lengths)
    column, value = generator.integers(k, size=len(row)), np.ones(len(row), "f4")
    b, slot = np.ones((k, n), "f4"), np.arange(len(row)) - starts[row]
    padded_column = np.zeros((m, lengths.max()), int)
    padded_value = np.zeros(padded_column.shape, "f4")
    padded_column[row, slot], padded_value[row, slot] = column, value

    def dense() -> object:
        a = np.zeros((m, k), "f4")
        np.add.at(a, (row, column), value)
        return a @ b

    return shape | {"nonzeros": len(row), "longest": int(lengths.max())}, {
        "dense": dense,
        "csr": lambda: np.add.reduceat(value[:, None] * b[column], starts),
        "coo": lambda: [np.bincount(row, value * each[column], m) for each in b.T],
        "ell": lambda: padded_value[:, None] @ b[padded_column],
        "diagonals": lambda: sum(
            values[:, None] * b[columns]
            for values, columns in zip(padded_value.T, padded_column.T, strict=True)
        ),
    }


PRODUCTS = ["packed", "packed STREAMED=48 PACKED=64", "packed PACKED=256", "dots", "dots ROWS=0"]
CONVOLUTIONS = ["unfolded", "unfolded STREAMED=48 PACKED=64", "winograd", "shifted"]
BLOCKS = ["simd", *(f"simd {it}" for it in ("HEADS=1", "HEADS=1024", "BLOCK=16", "BLOCK=256"))]
TEAMS = [f"teams LANES={lanes} TEAMS={max(64 // lanes, 1)}" for lanes in (1, 4, 16, 64, 256)]

TABLES: dict[str, Callable[[ky.Runtime, Random], Row]] = {
    "matmul-cpu": partial(built_in, "matmul", "cpu", product, PRODUCTS),
    "conv2d-cpu": partial(built_in, "conv2d", "cpu", convolution, CONVOLUTIONS),
    "attention-cpu": partial(built_in, "attention", "cpu", attention, BLOCKS),
    "sum_rows-gpu": partial(built_in, "sum_rows", "gpu0", row_sums, TEAMS),
    "sparse": sparse,
}


def milliseconds(run: Callable[[], object]) -> float | None:
    """`None` if the variant does not apply."""
    times = []
    for _ in range(RUNS):
        started = time.perf_counter()
        try:
            run()
        except (ky.CallError, ky.KernelError):
            return None
        times.append(time.perf_counter() - started)
    return round(1e3 * min(times), 4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("tables", nargs="*", default=list(TABLES), help=", ".join(TABLES))
    parser.add_argument("--shapes", type=int, default=1000)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in args.tables:
        random, rows = Random(0), {}
        with ky.Runtime(profile=None) as rt:
            for _ in range(args.shapes):
                shape, runs = TABLES[name](rt, random)
                times = {f"{column}_ms": milliseconds(run) for column, run in runs.items()}
                rows[tuple(shape.values())] = shape | times
        with (args.folder / f"{name}.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, list(next(iter(rows.values()))))
            writer.writeheader()
            writer.writerows(rows.values())


if __name__ == "__main__":
    main()
