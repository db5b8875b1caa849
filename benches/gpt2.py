"""GPT-2 small in f32, one sequence, beside torch. docs/performance.md has the method.

cargo build --release --bins --example gpt2
python3 benches/gpt2.py gpu    # beside transformers on CUDA, and torch with a CUDA graph
python3 benches/gpt2.py cpu    # beside transformers on the same cores
"""

import argparse
import os
import subprocess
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
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torch.nn import functional
from transformers import GPT2Config, GPT2LMHeadModel


def save(model: Any, folder: Path) -> None:
    """As a folder for the example, in which each token is spelt as its number."""
    model.save_pretrained(folder)
    words = {str(token): token for token in range(model.config.vocab_size)}
    Tokenizer(WordLevel(words, "0")).save(str(folder / "tokenizer.json"))


def ours(binary: Path, folder: Path, device: str, rounds: int, wanted: list[int]) -> list[float]:
    """Each round's tokens a second."""
    run = run_example([binary, "--model", folder], device, rounds, folder)
    check("kernelyard", run.tokens, wanted)
    if run.alike < TOKENS:
        raise SystemExit("kernelyard's rounds gave different tokens")
    return run.speeds


def with_graph(model: Any) -> Generate:
    """Replays one token's step, whose cache is no longer than the sequence."""
    body, heads = model.transformer, model.config.n_head
    shape = (len(body.h), 2, heads, TOKENS, model.config.n_embd // heads)
    caches = torch.zeros(shape, device=model.device)
    places = torch.arange(TOKENS, device=model.device)

    def predict(token: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        x, seen = body.wte(token) + body.wpe(position), (places <= position)[None]
        for block, cache in zip(body.h, caches, strict=True):
            qkv = block.attn.c_attn(block.ln_1(x)).view(3, heads, 1, -1)
            cache.index_copy_(2, position, qkv[1:])
            attended = functional.scaled_dot_product_attention(qkv[:1], cache[:1], cache[1:], seen)
            x = x + block.attn.c_proj(attended.reshape(1, -1))
            wide = functional.gelu(block.mlp.c_fc(block.ln_2(x)), approximate="tanh")
            x = x + block.mlp.c_proj(wide)
        return torch.argmax(model.lm_head(body.ln_f(x)), -1)

    return with_steps(predict, 0, model.device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("device", help="cpu, gpu, or a GPU's name such as cuda0")
    parser.add_argument("--rounds", type=int, default=600, help=f"of {TOKENS} tokens")
    parser.add_argument("--seconds", type=int, default=15, help="to tune")
    parser.add_argument("--example", type=Path, default=ROOT / "target/release/examples/gpt2")
    parser.add_argument("--binary", type=Path, default=ROOT / "target/release/kernelyard")
    args = parser.parse_args()

    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch.backends.cuda.matmul.allow_tf32 = False
    # With the usual small weights, it would repeat one token.
    model = GPT2LMHeadModel(GPT2Config(initializer_range=0.08, eos_token_id=None)).eval()
    model.to("cpu" if args.device == "cpu" else "cuda")
    wanted = with_transformers(model, 0)()
    print(f"Every output must be these {len(wanted)} tokens, of which {len(set(wanted))} differ.")

    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        save(model, Path(folder))

        def serve(name: str, device: str) -> None:
            speeds = ours(args.example, Path(folder), device, args.rounds, wanted)
            print(f"kernelyard, {name}: {settled(speeds):.0f} tokens/s")
            Path(folder, "kernelyard/profile.db").unlink()

        serve("learning from an empty profile", args.device)
        serve("the same with every device", "all")
        flags = [f"--device={args.device}", f"--for={args.seconds}s"]
        tune = [args.binary, "tune", ROOT / "examples/gpt2/shapes.toml", *flags]
        subprocess.run(tune, check=True, capture_output=True)
        serve("after `tune`", args.device)

    print(f"transformers: {speed(with_transformers(model, 0)):.1f} tokens/s")
    if args.device != "cpu":
        generate = with_graph(model)
        check("the graph", generate(), wanted)
        print(f"torch with a CUDA graph: {speed(generate):.1f} tokens/s")


if __name__ == "__main__":
    main()
