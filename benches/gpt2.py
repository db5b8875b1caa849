"""GPT-2 small in f32, one sequence, beside torch. docs/performance.md has the method.

cargo build --release --example gpt2
python3 benches/gpt2.py gpu    # beside transformers on CUDA, and torch with a CUDA graph
python3 benches/gpt2.py cpu    # beside transformers on the same cores
"""

import argparse
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch.nn import functional
from transformers import GPT2Config, GPT2LMHeadModel

BINARY = Path(__file__).resolve().parent.parent / "target/release/examples/gpt2"
TOKENS = 128


def ours(binary: Path, devices: list[str], rounds: int, cache: str) -> list[float]:
    """Each round's tokens a second. The prompt is one token, so that every step has a head."""
    flags = ["--random-weights", "1", "--prompt", "a", "--tokens", str(TOKENS)]
    flags += ["--repeat", str(rounds), *(f"--device={device}" for device in devices)]
    environment = os.environ | {"XDG_CACHE_HOME": cache}
    run = subprocess.run([binary, *flags], env=environment, check=True, capture_output=True)
    return [float(line.split()[0]) for line in run.stderr.splitlines() if b"tokens/s" in line]


def speed(generate: Callable[[], object]) -> float:
    """The median of three rounds, after a warm-up."""
    speeds = []
    for _ in range(4):
        started = time.perf_counter()
        generate()
        speeds.append(TOKENS / (time.perf_counter() - started))
    return median(speeds[1:])


def with_transformers(model: Any) -> Callable[[], object]:
    prompt = torch.zeros(1, 1, dtype=torch.long, device=model.device)
    lengths = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
    return lambda: model.generate(prompt, do_sample=False, pad_token_id=1, **lengths).cpu()


def with_graph(model: Any) -> Callable[[], object]:
    """Replays one token's step, whose cache is no longer than the sequence."""
    body, heads = model.transformer, model.config.n_head
    token, position = (torch.zeros(1, dtype=torch.long, device=model.device) for _ in range(2))
    shape = (len(body.h), 2, heads, TOKENS, model.config.n_embd // heads)
    caches, places = (
        torch.zeros(shape, device=model.device),
        torch.arange(TOKENS, device=model.device),
    )

    def step() -> None:
        x, seen = body.wte(token) + body.wpe(position), (places <= position)[None]
        for block, cache in zip(body.h, caches, strict=True):
            qkv = block.attn.c_attn(block.ln_1(x)).view(3, heads, 1, -1)
            cache.index_copy_(2, position, qkv[1:])
            attended = functional.scaled_dot_product_attention(qkv[:1], cache[:1], cache[1:], seen)
            x = x + block.attn.c_proj(attended.reshape(1, -1))
            wide = functional.gelu(block.mlp.c_fc(block.ln_2(x)), approximate="tanh")
            x = x + block.mlp.c_proj(wide)
        token.copy_(model.lm_head(body.ln_f(x)).argmax(-1))
        position.add_(1)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()

    def generate() -> object:
        position.zero_()
        for _ in range(TOKENS):
            graph.replay()
        return token.cpu()

    return generate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("device", choices=["gpu", "cpu"])
    parser.add_argument("--rounds", type=int, default=100, help=f"of {TOKENS} tokens")
    parser.add_argument("--binary", type=Path, default=BINARY)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as cache:
        speeds = ours(args.binary, [] if args.device == "gpu" else ["cpu"], args.rounds, cache)
    quarter = max(1, len(speeds) // 4)
    medians = [f"{median(speeds[at : at + quarter]):.1f}" for at in range(0, len(speeds), quarter)]
    print(f"kernelyard, by quarters from an empty profile: {', '.join(medians)} tokens/s")

    torch.backends.cuda.matmul.allow_tf32 = False
    model = GPT2LMHeadModel(GPT2Config()).eval().to("cuda" if args.device == "gpu" else "cpu")
    with torch.no_grad():
        print(f"transformers: {speed(with_transformers(model)):.1f} tokens/s")
        if args.device == "gpu":
            print(f"torch with a CUDA graph: {speed(with_graph(model)):.1f} tokens/s")


if __name__ == "__main__":
    main()
