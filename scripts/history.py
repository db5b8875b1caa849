"""Searches the built-in kernels on a GPU, and writes the history that ships with them.

pip install ./python
python3 scripts/history.py cuda0

No benchmark has any of these shapes.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

import kernelyard as ky

OUTPUT = Path(__file__).resolve().parents[1] / "src/ops/history/searches.json"

# A library's algorithms differ from version to version, and tensor cores have few variants.
KERNELS = ["plain", "direct", "online", "teams", "thin", "tiled", "implicit", "split"]

# A kernel that gets fewer trials is far from the best at that shape.
MIN_VARIANTS = 12

HEADS = {"batch": 2, "heads": 10, "kv_heads": 5, "dim": 96}
IMAGES = {"n": 6, "c": 96, "h": 40, "w": 40, "k": 160, "r": 3, "s": 3, "pad_h": 1, "pad_w": 1}
ROWS = {"rows": 6000, "cols": 1280}

# Each operation, its type, its sizes, and its share of the time.
PROBLEMS: list[tuple[str, str, dict[str, Any], int]] = [
    ("matmul", "f32", {"m": 1536, "n": 1280, "k": 1920}, 3),
    ("matmul", "f32", {"m": 80, "n": 96, "k": 30_000}, 2),
    ("matmul", "bf16", {"m": 2, "n": 5120, "k": 2560, "b_t": True}, 2),
    ("conv2d", "f32", IMAGES, 3),
    ("attention", "f32", {**HEADS, "queries": 640, "keys": 640}, 3),
    ("attention", "bf16", {**HEADS, "queries": 1, "keys": 3072}, 2),
    *((name, "f32", ROWS, 1) for name in ("softmax", "layer_norm", "sum_rows", "transpose")),
    *((name, "bf16", ROWS, 1) for name in ("layer_norm", "rms_norm")),
]


def searches(operation: str, dtype: str, profile: Path) -> list[dict[str, Any]]:
    """Of a profile with one shape, a search for each kernel that has had enough trials."""
    [device] = json.loads(profile.read_text())["devices"].values()
    [shape] = (it for family in device["families"].values() for it in family["shapes"].values())
    timed = [it for it in shape["candidates"] if it["nanoseconds"] and "failure" not in it]
    timed.sort(key=lambda it: (not it.get("serving"), statistics.median(it["nanoseconds"])))
    found = []
    for kernel in sorted({it["kernel"] for it in timed}):
        own = [it["parameters"] for it in timed if it["kernel"] == kernel]
        if len(own) >= MIN_VARIANTS:
            place = {"operation": operation, "kernel": kernel, "dtype": dtype}
            variants = {"parameters": list(own[0]), "variants": [[*it.values()] for it in own]}
            found.append({**place, "extents": shape["extents"], **variants})
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device")
    parser.add_argument("--seconds", type=float, default=60, help="to tune, in all")
    parser.add_argument("--output", type=Path, default=OUTPUT)
    given = parser.parse_args()
    share, found = given.seconds / sum(it[-1] for it in PROBLEMS), []
    own = ky.Constraints(kernels=KERNELS)
    for operation, dtype, sizes, shares in PROBLEMS:
        with tempfile.TemporaryDirectory() as folder:
            profile = Path(folder, "profile.json")
            with ky.Runtime(devices=[given.device], profile=profile, constraints=own) as rt:
                print(rt.tune(operation, seconds=shares * share, T=dtype, **sizes).chosen)
            found += searches(operation, dtype, profile)
    lines = (json.dumps(it, separators=(",", ":")) for it in found)
    given.output.write_text("[\n" + ",\n".join(lines) + "\n]\n")


if __name__ == "__main__":
    main()
