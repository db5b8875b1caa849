"""A Llama model with random weights, one sequence, beside torch. docs/llama.md has the method.

cargo build --release --example llama
python3 benches/llama.py cuda0                                             # SmolLM2-135M's shape
python3 benches/llama.py cuda0 --model examples/llama/shapes/llama-3.2-1b
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import torch
from generation import (
    ROOT,
    TOKENS,
    Generate,
    check,
    run_example,
    speed,
    with_steps,
    with_transformers,
)
from torch.nn import functional
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

EXAMPLE = ROOT / "examples/llama"
sys.path.append(str(EXAMPLE))
from reference import seeded_model  # noqa: E402

SEED = 1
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


def report(name: str, tokens_a_second: float, tokens: list[int], wanted: list[int]) -> None:
    same = next((at for at in range(TOKENS) if tokens[at] != wanted[at]), TOKENS)
    print(f"{name}: {tokens_a_second:.1f} tokens/s; its first {same} tokens are those of f32")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("device", help="cpu, gpu, or a GPU's name such as cuda0")
    add("--model", type=Path, default=EXAMPLE / "shapes/smollm2-135m", help="has config.json")
    add("--rounds", type=int, default=30, help=f"of {TOKENS} tokens")
    add("--example", type=Path, default=ROOT / "target/release/examples/llama")
    add("--python", type=Path, default=sys.executable, help="that runs the Python example")
    args = parser.parse_args()

    torch.set_grad_enabled(False)
    torch.backends.cuda.matmul.allow_tf32 = False
    model = seeded_model(json.loads((args.model / "config.json").read_text()), SEED)
    model.to("cpu" if args.device == "cpu" else "cuda")
    wanted = with_transformers(model, FIRST)()
    print(f"In f32, every output must be these tokens, of which {len(set(wanted))} differ.")
    check("torch's step", with_torch(model, is_compiled=False)(), wanted)

    programs = {"Rust": [args.example], "Python": [args.python, EXAMPLE / "main.py"]}
    for language, program in programs.items():
        command = [*program, f"--model={args.model}", f"--random-weights={SEED}"]
        for precision, flags in [("f32", ["--f32"]), ("bf16", []), ("4 bits", ["--q4"])]:
            name = f"kernelyard from {language}, {precision}"
            with tempfile.TemporaryDirectory() as empty:
                count = 1 if precision == "f32" else args.rounds
                rounds = run_example([*command, *flags], args.device, count, Path(empty))
            if precision == "f32":
                check(name, rounds.tokens, wanted)
            else:
                report(name, median(rounds.speeds), rounds.tokens, wanted)

    # Not `model.to`, which would round the rotary frequencies too.
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    generate = with_torch(model, is_compiled=True)
    name = "torch, compiled" if args.device == "cpu" else "torch, compiled and in a CUDA graph"
    report(f"{name}, bf16", speed(generate), generate(), wanted)


if __name__ == "__main__":
    main()
