"""A language model's product on the CPU, with f32 activations and each type of weights.

pip install ./python ml_dtypes
python3 benches/cpu_weights.py

As in a model, the jobs go round more weights than the caches hold. The types take turns, and each
figure is the median of its rounds. The runtime is frozen with no profile, so the references serve.
"""

import argparse
import time
from statistics import median
from typing import Any

import ml_dtypes
import numpy as np

import kernelyard as ky

GROUP = 32

Layer = tuple[str, dict[str, Any]]
"""An operation, and its arguments other than `a` and `c`."""


def layers(rt: ky.Runtime, size: int, total_bytes: int, b_t: bool) -> dict[str, list[Layer]]:
    """For each type, square weights that take `total_bytes` in all."""
    random = np.random.default_rng(0)
    weights = random.standard_normal((size, size), np.float32)
    scales = random.random((size, size // GROUP), np.float32)
    found: dict[str, list[Layer]] = {}
    for name, dtype in [("f32", np.float32), ("f16", np.float16), ("bf16", ml_dtypes.bfloat16)]:
        b = weights.astype(dtype)
        count = max(1, total_bytes // b.nbytes)
        found[name] = [("matmul", {"b": rt.tensor(b), "b_t": b_t}) for _ in range(count)]
    for bits in [8, 4] if b_t else []:
        q = random.integers(0, 256, (size, size * bits // 8), np.uint8)
        found[f"{bits} bits"] = [
            (
                "matmul_quantized",
                {"weights": rt.tensor(q), "scales": rt.tensor(scales), "bits": bits},
            )
            for _ in range(max(1, total_bytes // q.nbytes))
        ]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 4, 16, 64, 512])
    parser.add_argument("--size", type=int, default=2048, help="both n and k")
    parser.add_argument("--mebibytes", type=int, default=128, help="of each type's weights")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=0.05, help="for each type in a round")
    parser.add_argument("--by-columns", action="store_true", help="store weights as [k, n]")
    args = parser.parse_args()

    with ky.Runtime(devices=["cpu"], profile=None, mode="frozen") as rt:
        types = layers(rt, args.size, args.mebibytes << 20, not args.by_columns)

        def milliseconds(queue: list[Layer], a: ky.Tensor, c: ky.Tensor) -> float:
            started, jobs = time.perf_counter(), 0
            while time.perf_counter() - started < args.seconds:
                queue.append(queue.pop(0))
                operation, arguments = queue[-1]
                rt.submit(operation, a=a, c=c, **arguments).wait()
                jobs += 1
            return 1e3 * (time.perf_counter() - started) / jobs

        print("rows", *(f"{name:>8}" for name in types), " (ms a job)")
        for rows in args.rows:
            a = rt.tensor(np.random.default_rng(1).standard_normal((rows, args.size), np.float32))
            c = rt.zeros(a.shape)
            rounds = [[milliseconds(it, a, c) for it in types.values()] for _ in range(args.rounds)]
            print(f"{rows:4}", *(f"{median(times):8.2f}" for times in zip(*rounds, strict=True)))


if __name__ == "__main__":
    main()
