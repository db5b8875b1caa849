"""A Llama model with random weights, beside torch. docs/performance.md has the method.

cargo build --release --example llama
python3 benches/llama.py cuda0                                             # SmolLM2-135M's shape
python3 benches/llama.py cuda0 --model examples/llama/shapes/llama-3.2-1b
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from generation import (
    ROOT,
    TOKENS,
    Generate,
    check,
    run_example,
    settled,
    speed,
    with_steps,
    with_transformers,
)
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

EXAMPLE = ROOT / "examples/llama"
sys.path.append(str(EXAMPLE))
from reference import seeded_model  # noqa: E402

PARTS = ("check", "bf16", "python", "q4", "torch")
# Enough rounds for fused kernels to take over.
CHECKED = 40
# Two logits this close may change places with the order of a sum.
TIE = 1e-3
# With random weights, the prompt's byte is its token.
FIRST = ord("0")


def with_torch(model: Any, is_compiled: bool) -> Generate:
    """One token's step, whose cache is no longer than the sequence."""
    body, config = model.model, model.config
    shape = (1, config.num_key_value_heads, TOKENS, config.head_dim)
    # Tensors of their own, since the compiler updates those in place, but may copy for a view.
    caches = [
        [torch.zeros(shape, dtype=model.dtype, device=model.device) for _ in range(2)]
        for _ in body.layers
    ]
    places = torch.arange(TOKENS, device=model.device)

    def predict(token: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        x, seen = body.embed_tokens(token[None]), (places <= position)[None]
        cos, sin = body.rotary_emb(x, position[None])
        for layer, (keys, values) in zip(body.layers, caches, strict=True):
            attention, normed = layer.self_attn, layer.input_layernorm(x)
            q, k, v = (
                product(normed).view(1, -1, 1, config.head_dim)
                for product in (attention.q_proj, attention.k_proj, attention.v_proj)
            )
            q, k = apply_rotary_pos_emb(q, k, cos, sin)
            keys.index_copy_(2, position, k)
            values.index_copy_(2, position, v)
            out = functional.scaled_dot_product_attention(q, keys, values, seen, enable_gqa=True)
            x = x + attention.o_proj(out.reshape(1, 1, -1))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        return torch.argmax(model.lm_head(body.norm(x))[0], -1)

    step = torch.compile(predict, fullgraph=True) if is_compiled else predict
    return with_steps(step, FIRST, model.device)


def without_a_tie(config: dict[str, Any], device: str) -> tuple[int, Any, list[int]]:
    """The first seed whose tokens rounding could not change, with its model and those tokens."""
    for seed in range(1, 20):
        model = seeded_model(config, seed).to(device)
        tokens = with_transformers(model, FIRST)()
        text = torch.tensor([[FIRST, *tokens[:-1]]], device=device)
        best, second = model(text).logits[0].topk(2).values.T
        if (best - second).min() > TIE:
            return seed, model, tokens
    raise SystemExit("every seed has a tie")


def ours(command: list[str | Path], device: str, rounds: int, cache: Path) -> str:
    """The speed in the last quarter of the rounds, and the time that they all took."""
    speeds = run_example(command, device, rounds, cache).speeds
    seconds = sum(TOKENS / speed for speed in speeds)
    return f"{settled(speeds):.0f} tokens/s, within {seconds:.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("device", help="cpu, gpu, or a GPU's name such as cuda0")
    add("parts", nargs="*", default=PARTS, help=f"some of {', '.join(PARTS)} (default: all)")
    add("--model", type=Path, default=EXAMPLE / "shapes/smollm2-135m", help="has config.json")
    add("--rounds", type=int, default=300, help=f"of {TOKENS} tokens")
    add("--example", type=Path, default=ROOT / "target/release/examples/llama")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")

    torch.set_grad_enabled(False)
    torch.backends.cuda.matmul.allow_tf32 = False
    config = json.loads((args.model / "config.json").read_text())
    device = "cpu" if args.device == "cpu" else "cuda"
    flags = [f"--model={args.model}", "--random-weights=1"]
    rust: list[str | Path] = [args.example, *flags]
    python: list[str | Path] = [sys.executable, EXAMPLE / "main.py", *flags]

    with tempfile.TemporaryDirectory() as folder:
        if "check" in args.parts:
            seed, model, wanted = without_a_tie(config, device)
            check("torch's step", with_torch(model, is_compiled=False)(), wanted)
            for name, command in [("Rust", rust), ("Python", python)]:
                command = [*command[:-1], f"--random-weights={seed}", "--f32"]
                run = run_example(command, args.device, CHECKED, Path(folder, "f32"))
                check(name, run.tokens, wanted)
                if run.alike < TOKENS:
                    raise SystemExit(f"{name}'s rounds differ after {run.alike} tokens")
            print(f"In f32 with seed {seed}, every round gives transformers' {TOKENS} tokens.")
        if "bf16" in args.parts:
            print("Rust, bf16:", ours(rust, args.device, args.rounds, Path(folder, "bf16")))
        if "python" in args.parts:
            for name, command in [("Python", python), ("Rust", rust)]:
                figure = ours(command, args.device, args.rounds // 8 + 1, Path(folder, "bf16"))
                print(f"{name}, from that profile: {figure}")
        if "q4" in args.parts:
            figure = ours([*rust, "--q4"], args.device, args.rounds, Path(folder, "q4"))
            print("Rust, 4 bits:", figure)

    if "torch" in args.parts:
        with torch.device(device):
            model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config)).eval()
        # Not `model.to`, which would round the rotary frequencies too.
        for parameter in model.parameters():
            parameter.data = parameter.data.bfloat16()
        name = "compiled" if device == "cpu" else "compiled and in a CUDA graph"
        print(f"torch, {name}, bf16: {speed(with_torch(model, is_compiled=True)):.0f} tokens/s")


if __name__ == "__main__":
    main()
