"""Measures kernelyard beside its peer, in one run. docs/performance.md has the method.

python3 benches/compare.py gpu    # beside torch on CUDA
python3 benches/compare.py cpu    # beside NumPy's OpenBLAS
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

BINARY = Path(__file__).resolve().parent.parent / "target/release/kernelyard"


@dataclass(frozen=True)
class Case:
    op: str
    shape: dict[str, int]

    def __str__(self) -> str:
        return f"{self.op} {'x'.join(map(str, self.shape.values()))}"


GPU_CASES = [
    Case("matmul", {"m": 4096, "n": 4096, "k": 4096}),
    Case("matmul", {"m": 128, "n": 768, "k": 3072}),
    Case("add", {"n": 16384 * 4096}),
    Case("softmax", {"rows": 16384, "cols": 4096}),
]
CPU_CASES = [Case("matmul", {"m": 1024, "n": 1024, "k": 1024})]


def serve(binary: Path, device: str, case: Case, seconds: int) -> dict[str, Any]:
    """Serves one shape in a new process, with no profile and with the driver's cache off."""
    values = "".join(f"{name} = {value}\n" for name, value in case.shape.items())
    with tempfile.TemporaryDirectory() as folder:
        workload = Path(folder, "workload.toml")
        workload.write_text(f'[[shape]]\nop = "{case.op}"\n{values}')
        flags = ["--device", device, "--for", f"{seconds}s", "--no-profile", "--json"]
        environment = os.environ | {"__GL_SHADER_DISK_CACHE": "0"}
        output = subprocess.check_output([binary, "run", workload, *flags], env=environment)
    line: dict[str, Any] = json.loads(output)["shapes"][0]
    return line


def time_per_call(
    call: Callable[[], object], finish: Callable[[], object], seconds: float
) -> float:
    """The wall-clock time for each call in a stream, after as long a warm-up."""
    for _warm_up_then_measure in range(2):
        calls, started = 0, time.perf_counter()
        while time.perf_counter() - started < seconds:
            for _ in range(20):
                call()
            calls += 20
            finish()
        elapsed = time.perf_counter() - started
    return elapsed / calls


def torch_seconds(case: Case, seconds: float) -> float:
    import torch

    torch.backends.cuda.matmul.allow_tf32 = False

    def signed(*shape: int) -> Any:
        return 2 * torch.rand(shape, device="cuda") - 1

    if case.op == "matmul":
        m, n, k = case.shape.values()
        call = partial(torch.matmul, signed(m, k), signed(k, n), out=signed(m, n))
    elif case.op == "add":
        n = case.shape["n"]
        call = partial(torch.add, signed(n), signed(n), out=signed(n))
    else:
        call = partial(torch.softmax, signed(*case.shape.values()), -1)
    return time_per_call(call, torch.cuda.synchronize, seconds)


def numpy_seconds(case: Case, seconds: float) -> float:
    import numpy as np

    m, n, k = case.shape.values()
    random = np.random.default_rng(0)
    a, b, c = (random.uniform(-1, 1, shape).astype("f4") for shape in [(m, k), (k, n), (m, n)])
    return time_per_call(partial(np.matmul, a, b, out=c), lambda: None, seconds)


def speed(line: dict[str, Any], seconds: float) -> str:
    if line["operation"] != "matmul":
        return f"{line['bytes'] / seconds / 1e9:.0f} GB/s"
    rate = line["flops"] / seconds
    return f"{rate / 1e12:.1f} TFLOP/s" if rate >= 2e12 else f"{rate / 1e9:.0f} GFLOP/s"


def main() -> None:
    parser = argparse.ArgumentParser(description="Measures kernelyard beside its peer.")
    parser.add_argument("device", help="cpu, gpu, or a GPU's name such as cuda0")
    parser.add_argument("--seconds", type=int, default=20, help="to serve each shape")
    parser.add_argument("--rounds", type=int, default=1, help="the one of median ratio is shown")
    parser.add_argument("--binary", type=Path, default=BINARY)
    args = parser.parse_args()
    cases, peer = (CPU_CASES, numpy_seconds) if args.device == "cpu" else (GPU_CASES, torch_seconds)

    print("| shape | first | learned | sustained | peer | ratio | learning | error | variant |")
    print("|---" * 9 + "|")
    for case in cases:
        rounds = {}
        for _ in range(args.rounds):
            line = serve(args.binary, args.device, case, args.seconds)
            theirs = peer(case, min(2, args.seconds / 4))
            rounds[theirs / line["sustained_seconds"]] = (line, theirs)
        ratio = statistics.median_low(rounds)
        line, theirs = rounds[ratio]
        learned = line["learned"]
        times = [line["first"]["seconds"], learned["seconds"], line["sustained_seconds"], theirs]
        spread = f" ({min(rounds):.2f} to {max(rounds):.2f})" if args.rounds > 1 else ""
        parameters = [f"{name}={value}" for name, value in learned["parameters"].items()]
        cells = [
            str(case),
            *(speed(line, seconds) for seconds in times),
            f"{ratio:.2f}{spread}",
            f"{line['learning_share']:.1%}",
            f"{line['error']:.0e}",
            " ".join([learned["kernel"], *parameters]),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
