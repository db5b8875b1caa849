"""Continues a prompt with a Llama model, greedily, from built-in operations alone.

main.rs is the same program in Rust.
"""

import argparse
import operator
import sys
import time
from itertools import takewhile, tee
from pathlib import Path

from decoder import Decoder
from model import Llama
from text import stream_text
from weights import Precision, load_weights, random_weights

import kernelyard as ky
from config import Config, end_tokens
from files import Files, InputError

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# That model's shape, so that random weights need no download.
SHAPE = str(Path(__file__).parent / "shapes/smollm2-135m")


def natural(text: str) -> int:
    if not 0 <= (number := int(text)) < 2**64:
        raise ValueError(text)
    return number


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--prompt", default="The fastest way to multiply two matrices is", help="the text so far")
    add("--tokens", type=natural, default=20, help="how many tokens to add")
    add("--model", help=f"a folder, or OWNER/NAME on Hugging Face (default: {MODEL})")
    add(
        "--random-weights",
        type=natural,
        metavar="SEED",
        help="for speed runs: weights from this seed, and the prompt's bytes as tokens",
    )
    add("--repeat", type=natural, default=1, help="generate this many times over")
    add("--explain", action="store_true", help="at the end, show what serves each job of a step")
    add("--device", action="append", help="cpu, gpu or a device's name (default: every device)")
    add("--f32", action="store_true", help="compute in f32, and not in bf16")
    add("--q4", action="store_true", help="quantise the products' weights to 4 bits")
    return parser.parse_args()


def run(rt: ky.Runtime, args: argparse.Namespace) -> None:
    seed, precision = args.random_weights, Precision(args.f32, args.q4)
    if not args.prompt:
        raise InputError("the prompt is empty")
    files = Files(args.model or (MODEL if seed is None else SHAPE))
    config = Config(files.json("config.json"))
    tokenizer = files.tokenizer() if seed is None else None
    prompt = tokenizer.encode(args.prompt).ids if tokenizer else list(args.prompt.encode())
    length = config.check_prompt(prompt, args.tokens)
    if seed is None:
        weights, ends = load_weights(rt, config, precision, files), end_tokens(files)
    else:
        # A speed run goes on to its last token.
        weights, ends = random_weights(rt, config, precision, seed), []
    decoder = Decoder(rt, Llama(rt, config, weights, length), length)

    first = None
    for _ in range(args.repeat):
        started = time.perf_counter()
        streamed, kept = tee(decoder.generate(prompt, args.tokens, ends))
        if first is None and tokenizer:
            print(args.prompt, end="", flush=True)
            for piece in stream_text(tokenizer, prompt, streamed):
                print(piece, end="", flush=True)
        tokens = list(kept)
        speed = len(tokens) / (time.perf_counter() - started)
        if first is None:
            first = tokens
            print("" if tokenizer else tokens, flush=True)
        print(f"{speed:.1f} tokens/s, with the prompt's time", file=sys.stderr)
        if tokens != first:
            same = sum(takewhile(bool, map(operator.eq, first, tokens)))
            print(f"These tokens differ from the first round's after {same}.", file=sys.stderr)
    if args.explain:
        print(decoder.step.explain(0), file=sys.stderr)


def main() -> None:
    args = parse()
    try:
        with ky.Runtime(devices=args.device or []) as rt:
            run(rt, args)
    except (InputError, ky.Error, MemoryError, BrokenPipeError, UnicodeError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
