"""What the benchmarks of language models share."""

import os
import re
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch

ROOT = Path(__file__).resolve().parent.parent
TOKENS = 128

Generate = Callable[[], list[int]]
"""Gives the tokens that follow a prompt of one token."""


class Rounds(NamedTuple):
    tokens: list[int]
    """Those of the first round."""
    alike: int
    """How many of those begin every round."""
    speeds: list[float]


def run_example(command: list[str | Path], device: str, rounds: int, cache: Path) -> Rounds:
    """The prompt is one token, so that every step is alike. `cache` holds the profile."""
    flags = ["--prompt=0", f"--tokens={TOKENS}", f"--repeat={rounds}"]
    flags += [] if device == "all" else [f"--device={device}"]
    env = {**os.environ, "XDG_CACHE_HOME": str(cache)}
    run = subprocess.run([*command, *flags], env=env, capture_output=True, text=True)
    if run.returncode != 0:
        raise SystemExit(f"{command[0]} failed: {run.stderr}")
    speeds = [float(line.split()[0]) for line in run.stderr.splitlines() if "tokens/s" in line]
    tokens = [int(word) for word in re.findall(r"\d+", run.stdout)[-TOKENS:]]
    alike = min(map(int, re.findall(r"differ .* after (\d+)", run.stderr)), default=TOKENS)
    return Rounds(tokens, alike, speeds)


def settled(speeds: list[float]) -> float:
    """The median of the last quarter of the rounds."""
    return median(speeds[3 * len(speeds) // 4 :])


def check(name: str, tokens: list[int], wanted: list[int]) -> None:
    if tokens != wanted:
        raise SystemExit(f"{name} gave {tokens}, and transformers {wanted}")


def speed(generate: Generate) -> float:
    """The median of three rounds."""
    speeds = []
    for _ in range(3):
        started = time.perf_counter()
        generate()
        speeds.append(TOKENS / (time.perf_counter() - started))
    return median(speeds)


def with_transformers(model: Any, first: int) -> Generate:
    prompt = torch.full((1, 1), first, device=model.device)
    settings = {"do_sample": False, "pad_token_id": 1, "max_new_tokens": TOKENS}
    return lambda: list(model.generate(prompt, **settings)[0, 1:].tolist())


def with_steps(
    predict: Callable[[torch.Tensor, torch.Tensor], torch.Tensor], first: int, device: torch.device
) -> Generate:
    """`predict` gives the token after a token at a position. On CUDA, a graph replays it."""
    token, position = (torch.zeros(1, dtype=torch.long, device=device) for _ in range(2))
    tokens = torch.zeros(TOKENS, dtype=torch.long, device=device)

    def step() -> None:
        token.copy_(predict(token, position))
        tokens.index_copy_(0, position, token)
        position.add_(1)

    # Compiling, and a library's first call, must come before the capture.
    for _ in range(3):
        step()
    replay = step
    if device.type == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        replay = graph.replay

    def generate() -> list[int]:
        token.fill_(first)
        position.zero_()
        for _ in range(TOKENS):
            replay()
        return list(tokens.tolist())

    return generate
