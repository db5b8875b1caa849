"""Measures tuned built-in operations beside torch on CUDA. docs/performance.md has the method.

    python3 benches/library.py large
    python3 benches/library.py matmul deepbench-gemm.csv --type bf16 --device-clock
    python3 benches/library.py matmul deepbench-gemm.csv --untuned --device-clock
    python3 benches/library.py llm --type bf16 --device-clock
    python3 benches/library.py tensor-cores --type bf16 --device-clock
    python3 benches/library.py conv2d deepbench-conv.csv --sets inference

It needs the package installed, and ml_dtypes.
"""

import argparse
import csv
import math
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import ProfilerActivity

import kernelyard as ky

Shape = tuple[int, ...]
Call = Callable[[], Any]
Settings = dict[str, Any]

ROWS, COLS = 16384, 4096

# The elements of the largest input, and of the largest output that is quick to prove.
LARGEST = 2**29 - 64
PROVABLE = 2**26

DTYPES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}

# Llama-3.2-1B's weights, as outputs by inputs: the fused q, k and v projections, the output
# projection, the fused gate and up projections, the down projection, and the head.
LLM_WEIGHTS = [(3072, 2048), (2048, 2048), (16384, 2048), (2048, 8192), (128256, 2048)]
LLM_ROWS = [1, 4, 16, 64, 256, 1024, 4096]

# Batch, heads, queries, keys and the size of a head: a long prompt, two short ones, and decoding.
ATTENTION_SHAPES = [
    (4, 32, 4096, 4096, 128),
    (8, 12, 512, 512, 64),
    (64, 12, 77, 77, 64),
    (1, 32, 1, 8192, 128),
]

# Those of kernelyard's own that may serve them, and a large product.
OWN_KERNELS = ["wgmma", "mma", "split", "online", "plain"]

# What one might hard-code for every product.
SINGLE_VARIANTS = [
    ("tiled", "BM = 128, BN = 64, BK = 16, TM = 8, TN = 8"),
    ("tiled", "BM = 64, BN = 64, BK = 32, TM = 8, TN = 8, SLICES = 2"),
    ("tiled", "BM = 32, BN = 32, BK = 32, TM = 4, TN = 8, SLICES = 4"),
]


@dataclass(frozen=True)
class Effort:
    seconds: float
    """To time one case."""
    compared: int
    """The elements that are checked at each end of its output."""
    device_clock: bool = False
    """Whether only the time that the device spends in kernels counts."""


@dataclass(frozen=True)
class Outcome:
    ends: Any
    seconds: float
    variant: str


@dataclass(frozen=True, eq=False)
class Case:
    op: str
    problem: dict[str, Any]
    inputs: Mapping[str, Shape]
    peer: Callable[..., Call]
    """Takes the inputs, and gives a call that returns the result."""
    result: str = "out"
    scalars: dict[str, Any] = field(default_factory=dict)
    flops: int = 0
    passes: int = 0
    """How often `ROWS` by `COLS` floats are read or written."""
    note: str = ""

    def __str__(self) -> str:
        values = (f"{name}={value}" for name, value in self.problem.items())
        return " ".join([self.op, *values]) + self.note

    @property
    def dtype(self) -> str:
        return DTYPES[self.problem.get("T", "f32")]

    def speed(self, seconds: float) -> str:
        if self.flops:
            return f"{self.flops / seconds / 1e12:.2f} TFLOP/s"
        return f"{4 * ROWS * COLS * self.passes / seconds / 1e9:.0f} GB/s"


def matmul(m: int, n: int, k: int, a_t: int = 0, b_t: int = 0, **types: str) -> Case:
    return Case(
        "matmul",
        {"m": m, "n": n, "k": k, "a_t": bool(a_t), "b_t": bool(b_t), **types},
        {"a": (k, m) if a_t else (m, k), "b": (n, k) if b_t else (k, n)},
        lambda a, b: partial(torch.matmul, a.T if a_t else a, b.T if b_t else b),
        result="c",
        scalars={"a_t": bool(a_t), "b_t": bool(b_t)},
        flops=2 * m * n * k,
    )


def conv2d(**problem: Any) -> Case:
    n, c, h, w, k, r, s = (problem[name] for name in "nchwkrs")
    stride, pad = ([problem[f"{name}_h"], problem[f"{name}_w"]] for name in ("stride", "pad"))
    pixels = ((h + 2 * pad[0] - r) // stride[0] + 1) * ((w + 2 * pad[1] - s) // stride[1] + 1)
    return Case(
        "conv2d",
        problem,
        {"x": (n, c, h, w), "weight": (k, c, r, s)},
        lambda x, weight: partial(functional.conv2d, x, weight, None, stride, pad),
        scalars={name: value for name, value in problem.items() if name.endswith(("_h", "_w"))},
        flops=2 * n * k * pixels * c * r * s,
    )


def attention(shape: Shape, backend: SDPBackend, **types: str) -> Case:
    batch, heads, queries, keys, dim = shape
    causal, cache = queries == keys, (batch, heads, keys, dim)

    def attend(q: Any, k: Any, v: Any) -> Any:
        with sdpa_kernel(backend):
            return functional.scaled_dot_product_attention(q, k, v, is_causal=causal)

    sizes = dict(zip(["batch", "heads", "queries", "keys", "dim"], shape, strict=True))
    return Case(
        "attention",
        sizes | {"kv_heads": heads, "causal": causal, **types},
        {"q": (batch, heads, queries, dim), "k": cache, "v": cache},
        lambda q, k, v: partial(attend, q, k, v),
        scalars={"causal": causal},
        flops=(2 if causal else 4) * math.prod(shape),
        note=f", beside {backend.name}",
    )


def adam(param: Any, grad: Any, m: Any, v: Any) -> Call:
    param.grad = grad
    optimiser = torch.optim.Adam([param], lr=0.5, fused=True, capturable=True)
    optimiser.state[param] = {"step": param.new_zeros(()), "exp_avg": m, "exp_avg_sq": v}

    def step() -> Any:
        optimiser.step()
        return param

    return step


def large_cases() -> list[Case]:
    all_, rows, flat = (ROWS, COLS), {"rows": ROWS, "cols": COLS}, {"n": ROWS * COLS}
    x, norm = {"x": all_}, {"x": all_, "weight": (COLS,), "bias": (COLS,)}
    return [
        matmul(4096, 4096, 4096),
        matmul(4096, 4096, 4096, T="f16"),
        Case("add", flat, {"a": all_, "b": all_}, lambda a, b: partial(torch.add, a, b), passes=3),
        Case("sum", flat, x, lambda x: x.sum, passes=1),
        Case("softmax", rows, x, lambda x: partial(x.softmax, -1), passes=2),
        Case(
            "layer_norm",
            rows | {"has_weight": True, "has_bias": True},
            norm,
            lambda x, weight, bias: partial(functional.layer_norm, x, [COLS], weight, bias),
            passes=2,
        ),
        Case("transpose", rows, x, lambda x: x.T.contiguous, passes=2),
        # Last, since it changes its input.
        Case(
            "adam",
            flat,
            dict.fromkeys(["param", "grad", "m", "v"], all_),
            adam,
            result="param",
            scalars={"step": 1, "lr": 0.5},
            passes=7,
        ),
    ]


@cache
def numbers(argument: int, dtype: str) -> tuple[Any, Any]:
    """Signed numbers, in torch and on the host. Every case takes an argument from their start."""
    seeded = torch.Generator("cuda").manual_seed(argument)
    values = 2 * torch.rand(LARGEST, generator=seeded, device="cuda") - 1
    # Only Adam has a fourth, which is a sum of squares.
    values = (values.abs() if argument == 3 else values).to(getattr(torch, dtype))
    if dtype != "bfloat16":
        return values, values.cpu().numpy()
    bits = values.view(torch.int16).cpu().numpy()
    return values, bits.view(ml_dtypes.bfloat16)


def seconds_each(call: Call, finish: Call, time_each: float) -> float:
    """The wall-clock time for each call of a stream: the median of three, after a warm-up."""

    def stream(calls: int) -> float:
        started = time.perf_counter()
        for _ in range(calls):
            call()
        finish()
        return (time.perf_counter() - started) / calls

    calls = 1
    # The least of two, so that a stall does not leave the streams too short.
    while (seconds := min(stream(calls), stream(calls))) * calls < time_each / 32:
        calls *= 4
    return median(stream(math.ceil(time_each / 3 / seconds)) for _ in range(3))


def device_seconds_each(call: Call, finish: Call) -> float:
    """The time in kernels for each call of a stream. torch's profiler sees the whole process's."""
    calls = 16
    call()
    finish()
    with torch.profiler.profile(activities=[ProfilerActivity.CUDA]) as profile:
        for _ in range(calls):
            call()
        finish()
    events = [event for event in profile.events() if event.device_type.name == "CUDA"]
    # `finish` may read a result back.
    times = [event.time_range.elapsed_us() for event in events if "DtoH" not in event.name]
    if len(times) < calls:
        raise SystemExit("the profiler missed some kernels; --device-clock needs a CUDA device")
    return float(sum(times)) / calls / 1e6


class Ours:
    """A runtime that serves with what a profile has, and tries nothing new."""

    def __init__(self, settings: Settings, config: Path | None = None) -> None:
        self.rt = ky.Runtime(config, mode="frozen", read_only_profile=True, **settings)
        self.wholes: dict[tuple[int, str], ky.Tensor] = {}

    def input(self, argument: int, shape: Shape, dtype: str) -> ky.Tensor:
        host, count = numbers(argument, dtype)[1], math.prod(shape)
        # A view spares an upload, but one that ends inside a vector would be copied for each job.
        if count % 8:
            return self.rt.tensor(host[:count].reshape(shape))
        if (argument, dtype) not in self.wholes:
            self.wholes[argument, dtype] = self.rt.tensor(host)
        return self.wholes[argument, dtype][:count].reshape(shape)

    def run(self, case: Case, effort: Effort) -> Outcome:
        arguments = dict(case.scalars)
        for argument, (name, shape) in enumerate(case.inputs.items()):
            arguments[name] = self.input(argument, shape, case.dtype)
        written = self.rt.call(case.op, **arguments)
        flat = arguments.setdefault(case.result, written).reshape(-1)
        ends = np.concatenate([flat[: effort.compared].numpy(), flat[-effort.compared :].numpy()])

        submit = partial(self.rt.submit, case.op, **arguments)
        if effort.device_clock:
            seconds = device_seconds_each(submit, flat[:1].numpy)
        else:
            seconds = seconds_each(submit, flat[:1].numpy, effort.seconds)
        return Outcome(ends.astype(np.float32), seconds, str(submit().selection().chosen))


def check(case: Case, got: Any, wanted: Any) -> float:
    """The relative error, which must be no more than rounding."""
    got, wanted = (torch.from_numpy(each).to("cuda").double() for each in (got, wanted))
    error = float((got - wanted).norm() / wanted.norm())
    if not error < (5e-4 if case.dtype == "float32" else 1e-2):
        raise SystemExit(f"{case}: the result is off by {error:.0e}")
    return error


def run_torch(case: Case, effort: Effort) -> tuple[Any, float, float]:
    """The ends of the first result, and each call's seconds: from Python, and at its best."""
    inputs = {
        name: numbers(argument, case.dtype)[0][: math.prod(shape)].view(shape)
        for argument, (name, shape) in enumerate(case.inputs.items())
    }
    call = case.peer(**inputs)
    flat = call().flatten()
    ends = torch.cat([flat[: effort.compared], flat[-effort.compared :]]).float().cpu().numpy()
    if effort.device_clock:
        seconds = device_seconds_each(call, torch.cuda.synchronize)
        return ends, seconds, seconds
    eager = seconds_each(call, torch.cuda.synchronize, effort.seconds)
    if eager > 200e-6:
        return ends, eager, eager

    graph, calls = torch.cuda.CUDAGraph(), 32
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        for _ in range(calls):
            call()
        graph.capture_end()
    return ends, eager, seconds_each(graph.replay, torch.cuda.synchronize, effort.seconds) / calls


def tune(cases: list[Case], settings: Settings, seconds: float) -> None:
    """Twice over, as `kernelyard tune` does, so that each case meets the later ones' winners."""
    with ky.Runtime(**settings) as rt:
        started = time.perf_counter()
        for end in started + 0.7 * seconds, started + seconds:
            for done, case in enumerate(cases):
                share = max(0.0, end - time.perf_counter()) / (len(cases) - done)
                rt.tune(case.op, seconds=share, **case.problem)


def compare(cases: list[Case], settings: Settings, effort: Effort) -> dict[Case, Outcome]:
    """Prints each case beside torch."""
    # All of ours come first, since a stream that follows one of torch's searches can stall.
    ours, ratios = Ours(settings), []
    with ours.rt:
        outcomes = {case: ours.run(case, effort) for case in cases}
    print("| case | kernelyard | torch | ratio | to torch from Python | error | variant |")
    print("|---" * 7 + "|")
    for case, own in outcomes.items():
        wanted, eager, graph = run_torch(case, effort)
        error, peer = check(case, own.ends, wanted), min(eager, graph)
        ratios.append((peer / own.seconds, eager / own.seconds))
        cells = [str(case), case.speed(own.seconds), case.speed(peer)]
        cells += [*(f"{ratio:.2f}" for ratio in ratios[-1]), f"{error:.0e}", own.variant]
        print(f"| {' | '.join(cells)} |", flush=True)
    best, eager = (geometric_mean(each) for each in zip(*ratios, strict=True))
    aside = "" if effort.device_clock else f"; from Python, {eager:.3f}"
    print(f"The geometric mean of {len(cases)} ratios is {best:.3f}{aside}.")
    worst, name = min(zip((ratio for ratio, _ in ratios), map(str, outcomes), strict=True))
    print(f"The worst is {worst:.2f}, for {name}.")
    return outcomes


def compare_single(
    learned: dict[Case, Outcome],
    settings: Settings,
    kernel: str,
    values: str,
    effort: Effort,
) -> None:
    """Prints what learning gains over one variant. A shape that this refuses counts as no gain."""
    pin = f'{{ operation = "matmul", kernel = "{kernel}", params = {{ {values} }} }}'
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "config.toml")
        config.write_text(f"[selector]\npins = [{pin}]")
        ours, gains, refused = Ours(settings, config), [], 0

    def turn(case: Case) -> tuple[bool, int]:
        """Large ones come first, so that their proofs cover the rest."""
        return case.problem["m"] * case.problem["n"] > PROVABLE, -case.flops

    with ours.rt:
        for case in sorted(learned, key=turn):
            try:
                single = ours.run(case, effort)
            except ky.KernelError:
                single, refused = learned[case], refused + 1
            check(case, single.ends, learned[case].ends)
            gains.append(single.seconds / learned[case].seconds)
    print(f"Learning is {geometric_mean(gains):.3f}× {kernel} {values} ({refused} refused).")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", choices=["large", "llm", "tensor-cores", "matmul", "conv2d"])
    parser.add_argument("table", type=Path, nargs="?", help="DeepBench's shapes, as CSV")
    parser.add_argument("--sets", default="", help="only the rows whose `set` starts with this")
    parser.add_argument("--seconds", type=float, default=120, help="to tune, in all")
    parser.add_argument("--untuned", action="store_true", help="serve as from an empty profile")
    parser.add_argument("--type", choices=DTYPES, default="f32", help="for all but `large`")
    parser.add_argument("--device-clock", action="store_true", help="time kernels, not calls")
    parser.add_argument("--device", default="gpu", help="such as cuda0 or gpu0")
    parser.add_argument("--profile", type=Path, default=Path("target/library.json"))
    args = parser.parse_args()
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True

    effort = Effort(0.02, 2**18, args.device_clock)
    settings: Settings = {"devices": args.device, "profile": args.profile}
    if args.cases == "large":
        cases, effort = large_cases(), Effort(0.6, ROWS * COLS // 2, args.device_clock)
    elif args.cases == "llm":
        cases = [matmul(m, n, k, b_t=1, T=args.type) for n, k in LLM_WEIGHTS for m in LLM_ROWS]
    elif args.cases == "tensor-cores":
        peers = [SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION]
        cases = [matmul(4096, 4096, 4096, T=args.type)]
        cases += [attention(each, peer, T=args.type) for peer in peers for each in ATTENTION_SHAPES]
        settings["constraints"] = ky.Constraints(kernels=OWN_KERNELS)
    elif args.table is None:
        parser.error(f"{args.cases} needs a table")
    else:
        with args.table.open(newline="") as file:
            rows = [row for row in csv.DictReader(file) if row.pop("set").startswith(args.sets)]
        make: Callable[..., Case] = matmul if args.cases == "matmul" else conv2d
        sizes = [{name: int(value) for name, value in row.items()} for row in rows]
        cases = [make(**each, T=args.type) for each in sizes]

    if args.untuned:
        with tempfile.TemporaryDirectory() as folder:
            compare(cases, settings | {"profile": Path(folder, "empty.json")}, effort)
        return
    if args.seconds:
        tune(cases, settings, args.seconds)
    learned = compare(cases, settings, effort)
    if args.cases == "matmul" and not args.device_clock:
        for kernel, values in SINGLE_VARIANTS:
            compare_single(learned, settings, kernel, values, effort)


if __name__ == "__main__":
    main()
